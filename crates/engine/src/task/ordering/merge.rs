//! Works out, from snapshots, up to which key the records that wait for one step may leave.
//!
//! Each snapshot starts a [`Bound`]: a key below which the sources have nothing left to send. The bound then follows
//! those records from one repartition topic to the next, by waiting until each is read to where it ended. Once the
//! task has read its own inputs that far, every record below the key is in the queue.

use std::collections::VecDeque;

use super::snapshot::{Ends, Snapshot, Watched};
use crate::operator::ReorderControl;
use anabranch_types::{Name, Offset, OrderKey};

/// With this many under way, a further bound would only make the steps between two releases finer.
const MAX_BOUNDS: usize = 256;

struct Bound {
    limit: OrderKey,
    /// Above every record that had been read when the bound began. A partition that was read to its end then may have
    /// more by the next snapshot, so from then on the limit is no higher than this.
    ceiling: OrderKey,
    /// It waits until the partitions of this level are read to `ends`.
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

/// Partitions are known by their position among those that the task watches.
pub struct Merge {
    /// The position of the step's state in the task.
    pub state: usize,
    /// The sources, and then the repartition topics that other tasks read on the way here, each after its feeders.
    levels: Vec<Vec<usize>>,
    /// The ids of all repartition topics on the way here.
    repartitions: Vec<Name>,
    pub local: Vec<LocalInput>,
    /// Those that wait for other tasks.
    pending: Vec<Bound>,
    /// Those that wait only for this task, oldest first. The first `used` are kept until the seal, for a replay.
    ready: VecDeque<Bound>,
    used: usize,
    /// The partition that held records back at the last snapshot.
    pub waits_for: Option<usize>,
}

impl Merge {
    pub fn new(state: usize, levels: Vec<Vec<usize>>, repartitions: Vec<Name>, local: Vec<LocalInput>) -> Self {
        let (pending, ready) = Default::default();
        Self { state, levels, repartitions, local, pending, ready, used: 0, waits_for: None }
    }

    /// `position` tells how far the task has read an input.
    pub fn observe(
        &mut self,
        snapshot: &Snapshot,
        watched: &[Watched],
        queue: &ReorderControl,
        position: impl Fn(usize) -> Offset,
    ) {
        if queue.wanted.is_none() {
            self.pending.clear();
        }
        for bound in self.pending.iter_mut().chain(self.ready.range_mut(self.used..)) {
            bound.limit = bound.limit.min(bound.ceiling);
        }

        let sources = &self.levels[0];
        let slowest = snapshot.slowest(sources, watched);
        let read = sources.iter().map(|at| snapshot.next_key(*at, watched));
        let ceiling = read.chain(queue.range.map(|(_, highest)| highest.next())).max().unwrap_or(OrderKey::FIRST);
        let begin = |limit, level| Bound { limit, ceiling, level, ends: snapshot.ends.clone() };
        // Under steady load some partition always has a record in flight. If its watermark is behind, it would hold the
        // others for good. So one bound waits for the sources only as far as they go now.
        if slowest.is_some() && self.pending.iter().all(|bound| bound.level > 0) {
            self.pending.push(begin(ceiling, 0));
        }
        if self.pending.len() < MAX_BOUNDS {
            let unread = slowest.map_or(OrderKey::LAST, |(key, _)| key);
            self.pending.push(begin(unread.min(snapshot.held(sources, &self.repartitions)), 1));
        }

        self.waits_for = slowest.filter(|(key, _)| queue.wanted.is_some_and(|own| own >= *key)).map(|(_, at)| at);
        for mut bound in std::mem::take(&mut self.pending) {
            match self.follow(&mut bound, snapshot) {
                Some(unread) => {
                    self.waits_for = self.waits_for.or((bound.level > 0).then_some(unread));
                    self.pending.push(bound);
                }
                // One that would release nothing must not wake the task, which would then ask again.
                None if self.has_read(&bound, &position) && queue.wanted.is_none_or(|own| bound.limit <= own) => {}
                None => self.make_ready(bound),
            }
        }
    }

    /// Moves `bound` past each level that has been read. Gives the partition that stops it, if one does.
    fn follow(&self, bound: &mut Bound, snapshot: &Snapshot) -> Option<usize> {
        while let Some(level) = self.levels.get(bound.level) {
            if let Some(unread) = level.iter().find(|at| !snapshot.has_reached(**at, &bound.ends)) {
                return Some(*unread);
            }
            bound.limit = bound.limit.min(snapshot.held(level, &self.repartitions));
            (bound.level, bound.ends) = (bound.level + 1, snapshot.ends.clone());
        }
        None
    }

    fn make_ready(&mut self, bound: Bound) {
        if self.ready.len() >= self.used + MAX_BOUNDS {
            self.ready.pop_back();
        }
        self.ready.push_back(bound);
    }

    fn has_read(&self, bound: &Bound, position: impl Fn(usize) -> Offset) -> bool {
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

    /// The records that `count` due bounds let go have all left.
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
