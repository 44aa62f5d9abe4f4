//! The progress that changes hands when the leader switches a rebuild, retains a removed step or renames a topology.
//!
//! No member holds a task that could commit meanwhile, and the records commit in one transaction with the catalog.

use std::collections::BTreeMap;

use super::version::Version;
use crate::RuntimeContext;
use crate::progress::{first_read, first_read_key};
use anabranch_coordination::{ProgressMove, TopologyEntry};
use anabranch_engine::task::Switch;
use anabranch_log::{LogError, Recovery, Result};
use anabranch_types::batch::Batch;
use anabranch_types::{InternalTopics, Name, Partition, Progress};

/// Changes to the progress topic. A record without progress is a deletion.
#[derive(Default)]
pub struct ProgressRecords(BTreeMap<(Name, Partition), Option<Progress>>);

impl ProgressRecords {
    pub fn put(&mut self, name: &Name, input: Partition, progress: Progress) {
        self.0.insert((name.clone(), input), Some(progress));
    }

    pub fn delete(&mut self, name: &Name, input: Partition) {
        self.0.insert((name.clone(), input), None);
    }

    pub fn into_batches(self, context: &RuntimeContext) -> Result<Vec<(Partition, Batch)>> {
        let records = self.0.iter().map(|((name, input), progress)| (name, input, progress.as_ref()));
        context.progress.batches(records, context.upgrade.level(), context.clock.now())
    }
}

/// The records that carry out `moves`.
pub async fn progress_after(context: &RuntimeContext, moves: &[ProgressMove]) -> Result<ProgressRecords> {
    let mut records = ProgressRecords::default();
    for change in moves {
        match change {
            ProgressMove::Switch { old, new } => switch(context, old, new, &mut records).await?,
            ProgressMove::Retain { from, to } => {
                let names = context.config.topics();
                for (input, progress) in context.progress.all_of(from).await? {
                    if !names.includes(&input.topic) {
                        records.put(to, input, progress);
                    }
                }
            }
            ProgressMove::Resume { from, to, topics } => {
                let marks: Vec<_> = topics.iter().map(InternalTopics::first_read).collect();
                for (input, progress) in context.progress.all_of(from).await? {
                    if topics.contains(&input.topic) || marks.contains(&input.topic) {
                        records.put(to, input, progress);
                    }
                }
            }
            ProgressMove::Rename { from, to } => {
                // B11: the inputs keep their names, since the new topology keeps the old one's storage.
                for (input, progress) in context.progress.all_of(from).await? {
                    records.delete(from, input.clone());
                    records.put(to, input, progress);
                }
            }
        }
    }
    Ok(records)
}

/// B5: the topology goes on at its own offsets, with the candidate's watermarks and repartition topics.
async fn switch(
    context: &RuntimeContext,
    old: &TopologyEntry,
    new: &TopologyEntry,
    records: &mut ProgressRecords,
) -> Result<()> {
    let layout = context.catalog(|catalog| catalog.layout(new.layout).cloned());
    let Some((rebuild, layout)) = old.rebuild.as_deref().zip(layout) else {
        return Err(LogError::new(Recovery::Retry, format!("the catalog lacks the rebuild of `{}`", old.name)));
    };
    let (own, candidate) =
        tokio::try_join!(Version::read(context, old), Version::read_any(context, rebuild.candidate.as_deref()))?;
    let switch = Switch {
        scope: &rebuild.scope,
        old_description: rebuild.old.as_deref(),
        old: own.as_progress(),
        new_layout: &layout,
    };
    let topics = context.config.topics_in(&new.storage());
    for (input, progress) in switch.merge(&new.sizing, &topics, candidate.as_ref().map(Version::as_progress).as_ref()) {
        records.put(&new.name, input, progress);
    }
    if let Some(candidate) = &candidate {
        move_first_reads(&own, candidate, rebuild.scope.is_forced, records);
    }
    Ok(())
}

/// B3: records from which offsets the state is now built, so that a later rebuild can tell whether that input is gone.
///
/// Only a forced rebuild gives up the input that it could not read. After any other, kept steps or old windows still hold
/// what was computed from it.
fn move_first_reads(own: &Version, candidate: &Version, is_forced: bool, records: &mut ProgressRecords) {
    for input in candidate.sources().into_iter().filter(|input| candidate.progress.contains_key(input)) {
        let mut first = candidate.first_offset(&input);
        if !is_forced && own.progress.contains_key(&input) {
            first = first.min(own.first_offset(&input));
        }
        match first_read(&input, first) {
            Some((key, progress)) => records.put(&own.name, key, progress),
            None => records.delete(&own.name, first_read_key(&input)),
        }
    }
}
