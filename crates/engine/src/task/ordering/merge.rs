//! Works out from snapshots up to which order key the records in one reorder queue may leave.
//!
//! Each snapshot starts a [`ReleaseBound`]: a key below which the sources have nothing left to send. Records below that
//! key may still be in repartition topics. So the bound follows them from one topic to the next, by waiting until each
//! topic has been read to where it ended. Once this task has read its own inputs that far, every record below the key
//! is in the queue.

use std::collections::VecDeque;

use super::snapshot::{Ends, LogSnapshot, WatchedPartition};
use crate::operator::ReorderControl;
use anabranch_types::{Name, Offset, OrderKey};

/// The most bounds under way. Any more would only make the releases finer.
const MAX_BOUNDS: usize = 256;

/// An order key on its way from the sources to this task.
struct ReleaseBound {
    /// The records below this key may leave once the bound has arrived.
    limit: OrderKey,
    /// A key above every record that had been read when the bound began. A partition that was at its end then may have
    /// more records by the next snapshot, so from then on the limit is capped at this key.
    ceiling: OrderKey,
    /// The bound waits until the partitions of this level have been read to `ends`.
    level: usize,
    ends: Ends,
}

/// One of the task's own inputs that leads to the step.
pub struct LocalInput {
    /// Its position among the task's inputs.
    pub input: usize,
    /// Its position among the watched partitions.
    pub watched: usize,
    pub is_source: bool,
}

/// The bounds of one reorder queue. Partitions are identified by their position among those that the task watches.
pub struct ReleaseTracker {
    /// The position of the step's state in the task.
    pub state: usize,
    /// The sources, and then the repartition topics that other tasks read on the way here, each after its feeders.
    levels: Vec<Vec<usize>>,
    /// The ids of all repartition topics on the way here.
    repartitions: Vec<Name>,
    pub local: Vec<LocalInput>,
    /// The bounds that wait for other tasks.
    pending: Vec<ReleaseBound>,
    /// The bounds that wait only for this task, oldest first. The first `used` of them are kept until the seal, for a
    /// replay.
    ready: VecDeque<ReleaseBound>,
    used: usize,
    /// The partition that held records back at the last snapshot.
    pub waits_for: Option<usize>,
}

impl ReleaseTracker {
    pub fn new(state: usize, levels: Vec<Vec<usize>>, repartitions: Vec<Name>, local: Vec<LocalInput>) -> Self {
        let (pending, ready) = Default::default();
        Self { state, levels, repartitions, local, pending, ready, used: 0, waits_for: None }
    }

    /// Starts new bounds from `snapshot`, and moves the pending ones on. `position` tells how far the task has read an
    /// input.
    pub fn observe(
        &mut self,
        snapshot: &LogSnapshot,
        watched: &[WatchedPartition],
        queue: &ReorderControl,
        position: impl Fn(usize) -> Offset,
    ) {
        if queue.first_blocked.is_none() {
            self.pending.clear();
        }
        for bound in self.pending.iter_mut().chain(self.ready.range_mut(self.used..)) {
            bound.limit = bound.limit.min(bound.ceiling);
        }

        // Start a bound at the next key of the slowest source that has unread records.
        let sources = &self.levels[0];
        let slowest = snapshot.slowest(sources, watched);
        let read = sources.iter().map(|at| snapshot.next_key(*at, watched));
        let ceiling = read.chain(queue.range.map(|(_, highest)| highest.next())).max().unwrap_or(OrderKey::FIRST);
        let begin = |limit, level| ReleaseBound { limit, ceiling, level, ends: snapshot.ends.clone() };
        // Under steady load, some partition always has an unread record. If that partition's watermark is behind, it
        // would hold the others back for ever. So one extra bound waits for the sources only up to their present ends.
        if slowest.is_some() && self.pending.iter().all(|bound| bound.level > 0) {
            self.pending.push(begin(ceiling, 0));
        }
        if self.pending.len() < MAX_BOUNDS {
            let unread = slowest.map_or(OrderKey::LAST, |(key, _)| key);
            self.pending.push(begin(unread.min(snapshot.held(sources, &self.repartitions)), 1));
        }

        self.waits_for =
            slowest.filter(|(key, _)| queue.first_blocked.is_some_and(|own| own >= *key)).map(|(_, at)| at);
        for mut bound in std::mem::take(&mut self.pending) {
            match self.follow(&mut bound, snapshot) {
                Some(unread) => {
                    self.waits_for = self.waits_for.or((bound.level > 0).then_some(unread));
                    self.pending.push(bound);
                }
                // A bound that would release nothing is dropped. It would wake the task, which would then ask for
                // another snapshot.
                None if self.has_read(&bound, &position)
                    && queue.first_blocked.is_none_or(|own| bound.limit <= own) => {}
                None => self.make_ready(bound),
            }
        }
    }

    /// Moves `bound` past each level that has been read. Gives the partition that stops it, if one does.
    fn follow(&self, bound: &mut ReleaseBound, snapshot: &LogSnapshot) -> Option<usize> {
        while let Some(level) = self.levels.get(bound.level) {
            if let Some(unread) = level.iter().find(|at| !snapshot.has_reached(**at, &bound.ends)) {
                return Some(*unread);
            }
            bound.limit = bound.limit.min(snapshot.held(level, &self.repartitions));
            (bound.level, bound.ends) = (bound.level + 1, snapshot.ends.clone());
        }
        None
    }

    fn make_ready(&mut self, bound: ReleaseBound) {
        if self.ready.len() >= self.used + MAX_BOUNDS {
            self.ready.pop_back();
        }
        self.ready.push_back(bound);
    }

    fn has_read(&self, bound: &ReleaseBound, position: impl Fn(usize) -> Offset) -> bool {
        self.local.iter().all(|local| local.is_source || position(local.input) >= bound.ends[local.watched])
    }

    /// How many bounds the task has read up to and not yet used, and the highest limit among them.
    pub fn due(&self, position: impl Fn(usize) -> Offset) -> Option<(usize, OrderKey)> {
        let due = self.ready.range(self.used..).take_while(|bound| self.has_read(bound, &position));
        due.fold(None, |sum, bound| {
            let (count, limit) = sum.unwrap_or((0, OrderKey::FIRST));
            Some((count + 1, limit.max(bound.limit)))
        })
    }

    /// Notes that all the records released by `count` due bounds have left the queue.
    pub fn use_up(&mut self, count: usize) {
        self.used += count;
    }

    /// Where to stop reading `input` until the next bound is used. A bound says nothing of the records past its ends.
    pub fn stop_of(&self, input: usize) -> Option<Offset> {
        let local = self.local.iter().find(|local| local.input == input && !local.is_source)?;
        self.ready.get(self.used).map(|bound| bound.ends[local.watched])
    }

    pub fn seal(&mut self) {
        self.ready.drain(..std::mem::take(&mut self.used));
    }

    pub fn rewind(&mut self) {
        self.used = 0;
    }
}
