//! Trims repartition topics up to the committed offsets, and mirrors those offsets to consumer groups for lag tools.
//!
//! Both are best effort and happen after the commit. Recovery relies on neither.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::RuntimeContext;
use anabranch_connectors::CommittedPosition;
use anabranch_engine::task::InputKind;
use anabranch_log::{Recovery, Result};
use anabranch_types::{Name, Offset, Partition, Progress, TopicId};

/// The progress that this instance has committed since it last published any.
#[derive(Default)]
pub struct CommittedOffsets(Mutex<BTreeMap<Name, BTreeMap<Partition, CommittedOffset>>>);

struct CommittedOffset {
    topic_id: TopicId,
    next: Offset,
    kind: InputKind,
}

impl CommittedOffsets {
    pub fn note(&self, topology: &Name, input: Partition, kind: InputKind, progress: &Progress) {
        if kind != InputKind::Generator {
            let committed = CommittedOffset { topic_id: progress.topic_id, next: progress.next, kind };
            self.0.lock().entry(topology.clone()).or_default().insert(input, committed);
        }
    }

    /// Trims and mirrors up to the offsets noted since the last call.
    pub async fn publish(&self, context: &RuntimeContext) {
        let committed_offsets = std::mem::take(&mut *self.0.lock());
        // Only a repartition topic has a single reader, so that what is committed will never be read again.
        let mut read = Vec::new();
        for (input, &CommittedOffset { topic_id, next, kind }) in committed_offsets.values().flatten() {
            if kind == InputKind::Repartition {
                read.push(CommittedPosition { partition: input.clone(), topic_id, next });
            }
        }
        let trimmed = context.source.release(&read).await;
        let mirrors = committed_offsets.iter().map(|(topology, inputs)| async move {
            let offsets: Vec<_> = inputs.iter().map(|(input, committed)| (input.clone(), committed.next)).collect();
            mirror(context, topology, &offsets).await
        });
        let mirrored = join_all(mirrors).await;
        if let Some(error) = mirrored.into_iter().chain([trimmed]).find_map(Result::err) {
            tracing::debug!(target: "anabranch::runtime::advances", "cannot tidy up: {error}");
            if error.recovery == Recovery::Retry {
                // Put the offsets back for the next call, unless newer ones have been committed meanwhile.
                let mut newer = self.0.lock();
                for (topology, mut inputs) in committed_offsets {
                    inputs.extend(newer.remove(&topology).unwrap_or_default());
                    newer.insert(topology, inputs);
                }
            }
        }
    }
}

/// Publishes `offsets` in the consumer group of `topology`.
pub async fn mirror(context: &RuntimeContext, topology: &Name, offsets: &[(Partition, Offset)]) -> Result<()> {
    // A build that runs beside its topology gets no group, which would outlive it.
    if topology.as_str().contains('@') {
        return Ok(());
    }
    context.log.mirror_offsets(&format!("{}.{topology}", context.config.app), offsets).await
}
