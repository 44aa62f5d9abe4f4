//! Measures what a topology has yet to process and commit. It asks only the log, so any instance can do it.

use std::collections::BTreeMap;

use super::RuntimeContext;
use anabranch_log::{Fetch, Position, Recovery, Result};
use anabranch_types::{Name, Offset, Partition, Progress};

/// Where some partitions end, and how far a topology has committed them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unread {
    ends: Vec<Offset>,
    /// For each partition with records left, the first offset that is not committed.
    firsts: Vec<Offset>,
    /// By step: records that were read, and are still buffered for event-time order.
    waiting: BTreeMap<Name, u64>,
}

impl Unread {
    /// A topic that does not exist yet holds nothing.
    pub async fn of(context: &RuntimeContext, topology: &Name, partitions: &[Partition]) -> Result<Self> {
        // Read the progress first, so that the ends include every record that was committed with it.
        let progress = context.progress.read(topology, partitions).await?;
        let mut unread = Self { ends: Vec::new(), firsts: Vec::new(), waiting: BTreeMap::new() };
        unread.add_waiting(&progress);
        let ends = context.log.offsets(partitions, Position::End).await?;
        for ((partition, progress), end) in partitions.iter().zip(progress).zip(ends) {
            let end = match end {
                Err(error) if error.recovery == Recovery::MissingTopic => continue,
                end => end?,
            };
            let from = match progress {
                Some(progress) => progress.next,
                None => context.source.offset(partition, Position::Earliest).await?,
            };
            unread.ends.push(end);
            unread.firsts.extend(has_records(context, partition, from, end).await?.then_some(from));
        }
        Ok(unread)
    }

    pub fn add_waiting(&mut self, progress: &[Option<Progress>]) {
        for (step, count) in progress.iter().flatten().flat_map(|progress| &progress.waiting) {
            *self.waiting.entry(step.clone()).or_default() += count;
        }
    }

    /// Keeps the buffered records only of the steps for which `counts` is true.
    pub fn waiting_for(mut self, counts: impl Fn(&Name) -> bool) -> Self {
        self.waiting.retain(|step, _| counts(step));
        self
    }

    pub fn is_empty(&self) -> bool {
        self.firsts.is_empty() && self.waiting.is_empty()
    }
}

/// Whether `from..end` holds a record. Comparing offsets would not do, since transaction markers and aborted records
/// take up offsets too. A transaction that is still open counts as records.
pub async fn has_records(
    context: &RuntimeContext,
    partition: &Partition,
    mut from: Offset,
    end: Offset,
) -> Result<bool> {
    while from < end {
        let chunk =
            context.source.fetch(Fetch { partition: partition.clone(), from, max_bytes: 1, wait: false }).await?;
        if chunk.next == from {
            return Ok(true);
        }
        if let Some(first) = chunk.records().next() {
            return Ok(first.map_or(true, |record| record.offset < end));
        }
        from = chunk.next;
    }
    Ok(false)
}
