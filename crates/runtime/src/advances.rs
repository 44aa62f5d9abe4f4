//! What follows from committed progress, and need not be exact: trimming repartition topics, and offsets for lag tools.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::Node;
use anabranch_engine::task::InputKind;
use anabranch_log::{Recovery, Result};
use anabranch_types::{Name, Offset, Partition, Progress, TopicId};

/// The progress that this instance has committed since it last published any.
#[derive(Default)]
pub struct Advances(Mutex<BTreeMap<Name, BTreeMap<Partition, Advance>>>);

struct Advance {
    topic_id: TopicId,
    next: Offset,
    kind: InputKind,
}

impl Advances {
    pub fn note(&self, topology: &Name, input: Partition, kind: InputKind, progress: &Progress) {
        if kind != InputKind::Generator {
            let advance = Advance { topic_id: progress.topic_id, next: progress.next, kind };
            self.0.lock().entry(topology.clone()).or_default().insert(input, advance);
        }
    }

    pub async fn publish(&self, node: &Node) {
        let advances = std::mem::take(&mut *self.0.lock());
        let read = advances.values().flatten().filter(|(_, advance)| advance.kind == InputKind::Repartition);
        let trimmed = trim(node, read.collect()).await;
        let mirrors = advances.iter().map(|(topology, inputs)| async move {
            let offsets: Vec<_> = inputs.iter().map(|(input, advance)| (input.clone(), advance.next)).collect();
            node.log.mirror_offsets(&format!("{}.{topology}", node.config.app), &offsets).await
        });
        let mirrored = join_all(mirrors).await;
        if let Some(error) = mirrored.into_iter().chain([trimmed]).find_map(Result::err) {
            tracing::debug!(target: "anabranch::runtime::advances", "cannot tidy up: {error}");
            if error.recovery == Recovery::Retry {
                let mut newer = self.0.lock();
                for (topology, mut inputs) in advances {
                    inputs.extend(newer.remove(&topology).unwrap_or_default());
                    newer.insert(topology, inputs);
                }
            }
        }
    }
}

/// An edit or a reset may have made a topic anew, and its records are then unread.
async fn trim(node: &Node, read: Vec<(&Partition, &Advance)>) -> Result<()> {
    if read.is_empty() {
        return Ok(());
    }
    let mut topics: Vec<_> = read.iter().map(|(input, _)| input.topic.clone()).collect();
    topics.dedup();
    let infos = node.log.describe_topics(&topics).await?;
    let ids: BTreeMap<_, _> =
        topics.iter().zip(infos).filter_map(|(topic, info)| Some((topic, info.ok()?.id))).collect();
    let same = read.into_iter().filter(|(input, advance)| ids.get(&input.topic) == Some(&advance.topic_id));
    node.log.trim(&same.map(|(input, advance)| (input.clone(), advance.next)).collect::<Vec<_>>()).await
}
