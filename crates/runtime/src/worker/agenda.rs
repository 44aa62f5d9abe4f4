//! Which of a worker's tasks need something, kept so that an idle task costs nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use tokio::time::Instant;

use anabranch_coordination::TaskKey;

/// What a slot needs from its worker next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Needs {
    pub work: bool,
    pub seal: bool,
    /// It would rather be sealed with another task now than alone soon.
    pub seal_along: bool,
    pub release: bool,
    /// When to be asked again, if nothing else happens.
    pub wake_at: Option<Instant>,
    pub unsealed_bytes: usize,
}

#[derive(Default)]
pub struct Agenda {
    needs: BTreeMap<TaskKey, Needs>,
    /// Tasks that have just got work. They go first, so that a quiet topology never queues behind a backlog.
    woken: VecDeque<TaskKey>,
    /// Tasks that still had work after their last slice.
    busy: VecDeque<TaskKey>,
    queued: BTreeSet<TaskKey>,
    due: BTreeSet<TaskKey>,
    nearly_due: BTreeSet<TaskKey>,
    timers: BTreeSet<(Instant, TaskKey)>,
    unsealed_bytes: usize,
    /// The memory that each task's state takes, and their sum.
    states: BTreeMap<TaskKey, usize>,
    state_bytes: usize,
}

impl Agenda {
    pub fn set(&mut self, task: TaskKey, needs: Needs) {
        let old = self.needs.insert(task, needs).unwrap_or_default();
        self.unsealed_bytes = self.unsealed_bytes - old.unsealed_bytes + needs.unsealed_bytes;
        if old.wake_at != needs.wake_at {
            old.wake_at.map(|at| self.timers.remove(&(at, task)));
            self.timers.extend(needs.wake_at.map(|at| (at, task)));
        }
        if needs.work && self.queued.insert(task) {
            if old.work { &mut self.busy } else { &mut self.woken }.push_back(task);
        }
        for (tasks, belongs) in [(&mut self.due, needs.seal), (&mut self.nearly_due, needs.seal_along)] {
            if belongs {
                tasks.insert(task);
            } else {
                tasks.remove(&task);
            }
        }
    }

    pub fn remove(&mut self, task: TaskKey) {
        self.set(task, Needs::default());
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

    /// The tasks that get a slice now: those that were woken, and one that is busy.
    pub fn take_turns(&mut self, most: usize) -> Vec<TaskKey> {
        let woken = self.woken.len().min(most);
        let mut turns: Vec<_> = self.woken.drain(..woken).chain(self.busy.pop_front()).collect();
        turns.retain(|task| self.queued.remove(task) && self.needs.get(task).is_some_and(|needs| needs.work));
        turns
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// The tasks to seal: those that asked for it or soon would and, if the worker `is_full`, those that take much room.
    pub fn to_seal(&self, is_full: bool) -> Vec<TaskKey> {
        if !is_full {
            return self.due.union(&self.nearly_due).copied().collect();
        }
        let open = || self.needs.iter().filter(|(_, needs)| needs.unsealed_bytes > 0);
        let much = self.unsealed_bytes / open().count().max(1) / 2;
        let goes = |needs: &Needs| needs.seal || needs.seal_along || needs.unsealed_bytes >= much;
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
    fn a_task_that_is_nearly_due_joins_a_commit_and_never_causes_one() {
        let [due, nearly, young] =
            [0, 1, 2].map(|partition| TaskKey { topology: TopologyIndex(1), stage: 0, partition });
        let (mut agenda, open) = (Agenda::default(), Needs { unsealed_bytes: 1, ..Needs::default() });
        agenda.set(young, open);
        agenda.set(nearly, Needs { seal_along: true, ..open });
        assert!(!agenda.has_due());
        agenda.set(due, Needs { seal: true, ..open });
        assert_eq!(agenda.to_seal(false), [due, nearly]);
        agenda.remove(nearly);
        assert_eq!(agenda.to_seal(false), [due]);
    }
}
