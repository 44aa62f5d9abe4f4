//! Schedules a worker's tasks: which get a slice of work, which are sealed, and when to wake them.
//!
//! Tasks are indexed by what they need, so an idle task costs nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use tokio::time::Instant;

use anabranch_coordination::TaskKey;

/// While other tasks have work, those that yield get one turn in this many, so that a rebuild still ends.
const YIELDING_TURN_EVERY: u32 = 4;

/// What a task needs from its worker next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct TaskNeeds {
    /// The task has records or timers to process now.
    pub work: bool,
    /// B4: that work is a rebuild's, and gives way to the work of other tasks.
    pub yields: bool,
    /// The task's open epoch is due to be committed.
    pub seal: bool,
    /// The task is nearly due, and should join another task's commit rather than need its own soon.
    pub join_commit: bool,
    /// The task is closing and has nothing left to commit.
    pub release: bool,
    /// When to drive the task again, if nothing else happens.
    pub wake_at: Option<Instant>,
    pub unsealed_bytes: usize,
}

/// The needs of all of a worker's tasks.
#[derive(Default)]
pub struct TaskScheduler {
    needs: BTreeMap<TaskKey, TaskNeeds>,
    /// Tasks that have just got work. They go first, so that a quiet topology never queues behind a backlog.
    woken: VecDeque<TaskKey>,
    /// Tasks that still had work after their last slice.
    busy: VecDeque<TaskKey>,
    /// Tasks that have work and yield.
    yielding: VecDeque<TaskKey>,
    /// How many turns have passed since one of those had a slice.
    turns_yielded: u32,
    /// The tasks in `woken`, `busy` and `yielding`.
    queued: BTreeSet<TaskKey>,
    due: BTreeSet<TaskKey>,
    nearly_due: BTreeSet<TaskKey>,
    timers: BTreeSet<(Instant, TaskKey)>,
    unsealed_bytes: usize,
    /// The memory that each task's state takes, and their sum.
    states: BTreeMap<TaskKey, usize>,
    state_bytes: usize,
}

impl TaskScheduler {
    pub fn set(&mut self, task: TaskKey, needs: TaskNeeds) {
        let old = self.needs.insert(task, needs).unwrap_or_default();
        self.unsealed_bytes = self.unsealed_bytes - old.unsealed_bytes + needs.unsealed_bytes;
        if old.wake_at != needs.wake_at {
            old.wake_at.map(|at| self.timers.remove(&(at, task)));
            self.timers.extend(needs.wake_at.map(|at| (at, task)));
        }
        if needs.work && self.queued.insert(task) {
            let queue = match (needs.yields, old.work) {
                (true, _) => &mut self.yielding,
                (false, true) => &mut self.busy,
                (false, false) => &mut self.woken,
            };
            queue.push_back(task);
        }
        for (tasks, belongs) in [(&mut self.due, needs.seal), (&mut self.nearly_due, needs.join_commit)] {
            if belongs {
                tasks.insert(task);
            } else {
                tasks.remove(&task);
            }
        }
    }

    pub fn remove(&mut self, task: TaskKey) {
        self.set(task, TaskNeeds::default());
        self.needs.remove(&task);
        self.note_state_bytes(task, 0);
    }

    pub fn note_state_bytes(&mut self, task: TaskKey, bytes: usize) {
        let old = if bytes > 0 { self.states.insert(task, bytes) } else { self.states.remove(&task) };
        self.state_bytes = self.state_bytes - old.unwrap_or(0) + bytes;
    }

    pub fn state_bytes(&self) -> usize {
        self.state_bytes
    }

    pub fn has_work(&self) -> bool {
        !self.queued.is_empty()
    }

    /// The tasks that get a slice now: up to `most` that have just woken, one with a backlog, and at times one that
    /// yields.
    pub fn take_turns(&mut self, most: usize) -> Vec<TaskKey> {
        let woken = self.woken.len().min(most);
        let mut turns: Vec<_> = self.woken.drain(..woken).chain(self.busy.pop_front()).collect();
        if !self.yielding.is_empty() {
            self.turns_yielded += 1;
            if turns.is_empty() || self.turns_yielded >= YIELDING_TURN_EVERY {
                turns.extend(self.yielding.pop_front());
                self.turns_yielded = 0;
            }
        }
        turns.retain(|task| self.queued.remove(task) && self.needs.get(task).is_some_and(|needs| needs.work));
        turns
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// The tasks to seal: those that are due or nearly due and, if the worker's epoch `is_full`, those with at least
    /// half the average of unsealed bytes.
    pub fn to_seal(&self, is_full: bool) -> Vec<TaskKey> {
        if !is_full {
            return self.due.union(&self.nearly_due).copied().collect();
        }
        let open = || self.needs.iter().filter(|(_, needs)| needs.unsealed_bytes > 0);
        let much = self.unsealed_bytes / open().count().max(1) / 2;
        let goes = |needs: &TaskNeeds| needs.seal || needs.join_commit || needs.unsealed_bytes >= much;
        open().filter(|(_, needs)| goes(needs)).map(|(task, _)| *task).collect()
    }

    pub fn unsealed_bytes(&self) -> usize {
        self.unsealed_bytes
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub fn expired(&self, now: Instant) -> Vec<TaskKey> {
        self.timers.iter().take_while(|(at, _)| *at <= now).map(|(_, task)| *task).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use anabranch_coordination::TopologyIndex;

    #[test]
    fn b4_a_rebuild_gets_the_turns_that_live_work_leaves_and_is_never_starved() {
        let [live, rebuild] = [0, 1].map(|index| TaskKey { topology: TopologyIndex(index), stage: 0, partition: 0 });
        let mut scheduler = TaskScheduler::default();
        let mut turn = |has_live_work| {
            scheduler.set(rebuild, TaskNeeds { work: true, yields: true, ..TaskNeeds::default() });
            scheduler.set(live, TaskNeeds { work: has_live_work, ..TaskNeeds::default() });
            scheduler.take_turns(8)
        };
        assert_eq!([(); 4].map(|()| turn(true)), [vec![live], vec![live], vec![live], vec![live, rebuild]]);
        assert_eq!([(); 2].map(|()| turn(false)), [[rebuild], [rebuild]]);
    }

    #[test]
    fn a_task_that_is_nearly_due_joins_a_commit_and_never_causes_one() {
        let [due, nearly, young] =
            [0, 1, 2].map(|partition| TaskKey { topology: TopologyIndex(1), stage: 0, partition });
        let (mut scheduler, open) = (TaskScheduler::default(), TaskNeeds { unsealed_bytes: 1, ..TaskNeeds::default() });
        scheduler.set(young, open);
        scheduler.set(nearly, TaskNeeds { join_commit: true, ..open });
        assert!(!scheduler.has_due());
        scheduler.set(due, TaskNeeds { seal: true, ..open });
        assert_eq!(scheduler.to_seal(false), [due, nearly]);
        scheduler.remove(nearly);
        assert_eq!(scheduler.to_seal(false), [due]);
    }
}
