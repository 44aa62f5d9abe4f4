//! Event-time order during a rebuild, when the sources are not read to their ends.
//!
//! A queue would wait for ever for records that nobody reads, so it is shown snapshots in which the sources end sooner.

use super::LogSnapshot;
use crate::operator::TaskContext;
use crate::task::Task;
use anabranch_types::{CatchUp, Name, Offset};

/// A snapshot with other ends for its sources.
pub struct LimitedSnapshot {
    /// Each source ends where reading stops for now.
    pub readable: LogSnapshot,
    /// Until the old version's sources have stopped and caught up with each other. The queues then wait for records that
    /// the old version has yet to read, as in a fresh run, but not for sources which that version lacks.
    awaited: Option<LogSnapshot>,
}

impl LimitedSnapshot {
    /// What the queue of `step` goes by, unless that is the real snapshot.
    pub fn for_queue(&self, step: &Name, shared: &TaskContext) -> Option<&LogSnapshot> {
        // B10: the old version's other queues keep their records, and so their order, through the switch.
        let scope = shared.duty.as_ref().map(|duty| &duty.scope);
        let must_empty =
            shared.following.is_some() || scope.is_some_and(|it| it.affects(step) || it.drained.contains(step));
        self.awaited.as_ref().or(must_empty.then_some(&self.readable))
    }
}

impl Task {
    /// None if the task's sources are read as usual.
    pub(super) fn limit_snapshot(&self, snapshot: &LogSnapshot) -> Option<LimitedSnapshot> {
        let is_switching = self.shared.is_switching();
        let (followed, has_caught_up) = match &self.follower {
            Some(follower) => (Some(follower.old.as_ref()?), follower.has_old_caught_up),
            None if is_switching => (None, !self.ordering.merged.is_pending()),
            None => return None,
        };
        let (mut readable, mut awaited) = (snapshot.ends.to_vec(), snapshot.ends.to_vec());
        for (at, watched) in self.ordering.watched.iter().enumerate().filter(|(_, watched)| watched.rank.is_some()) {
            let is_table = self.plan.source_of(&watched.partition.topic).is_some_and(|source| source.is_table);
            let has_failed = match followed {
                Some(old) => old.failed.contains(&watched.partition),
                None => snapshot.progress[at].as_ref().is_some_and(|it| it.catch_up == Some(CatchUp::Failed)),
            };
            match followed.and_then(|old| old.sources.get(&watched.partition)) {
                // B1: its unread records may be earlier than those in the queue.
                _ if has_failed => {}
                Some((next, _)) => readable[at] = readable[at].min(*next),
                None if is_table && !is_switching => {}
                None => {
                    let committed = snapshot.progress[at].as_ref().map_or(Offset(0), |progress| progress.next);
                    readable[at] = committed;
                    if followed.is_some() {
                        awaited[at] = committed;
                    }
                }
            }
        }
        let ending_at = |ends: Vec<Offset>| LogSnapshot { progress: snapshot.progress.clone(), ends: ends.into() };
        let awaited = (!is_switching || !has_caught_up).then(|| ending_at(awaited));
        Some(LimitedSnapshot { readable: ending_at(readable), awaited })
    }
}
