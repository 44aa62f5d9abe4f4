//! What the workers last said of their open tasks, for status and for those who wait for a change to take effect.

use std::collections::BTreeMap;

use super::{InstanceState, OffsetRange};
use crate::failed_input::WantedInput;
use crate::{InputSample, TaskStatus};
use anabranch_coordination::member::TaskProgress;
use anabranch_coordination::{Controls, TaskKey};
use anabranch_types::{Name, Offset, Partition, Revision};

/// A task as its worker last saw it.
#[derive(Clone, Default)]
pub struct TaskView {
    /// Without its id, worker, role and lag.
    pub status: TaskStatus,
    /// Its inputs as of its last commit and fetches, once it has started.
    pub ranges: Vec<OffsetRange>,
    /// Its state is restored.
    pub has_started: bool,
    /// A global table is still being loaded, so it could not work yet however small its lag.
    pub awaits_globals: bool,
    /// It only follows its changelogs, and every epoch that held it has ended.
    pub is_passive: bool,
    /// All that it knows of is processed and committed.
    pub is_settled: bool,
    /// It has stopped at something that `skip` passes over.
    pub can_skip: bool,
    /// The input record at which it has failed.
    pub failed_input: Option<(Partition, Offset)>,
    /// That record, once it has been fetched. `Some(None)` if it could not be.
    pub sample: Option<Option<Box<InputSample>>>,
    /// B9: why the file that is to replace the task's own cannot take its rows.
    pub next_plan_error: Option<String>,
    /// The revision and controls that have taken effect.
    pub revision: Option<Revision>,
    pub controls: Controls,
}

/// By worker, a view of each task that its member counts as open.
pub(super) type TaskViews = Vec<BTreeMap<TaskKey, TaskView>>;

impl TaskView {
    /// The part that bears on where the task is placed.
    pub(super) fn progress(&self) -> TaskProgress {
        TaskProgress {
            has_started: self.has_started,
            is_passive: self.is_passive,
            has_failed: self.status.error.is_some(),
            can_skip: self.can_skip,
            lag: self.status.restore_lag.filter(|_| !self.awaits_globals),
            restored: self.status.restored,
        }
    }

    /// Whether this view differs from `earlier` in something that a caller may be waiting for.
    pub(super) fn is_news(&self, earlier: &Self) -> bool {
        (self.status.state, self.revision, self.controls) != (earlier.status.state, earlier.revision, earlier.controls)
            || self.failed_input != earlier.failed_input
    }
}

impl InstanceState {
    /// The records at which tasks have failed, and that have yet to be fetched.
    pub(crate) fn wanted_inputs(&self) -> Vec<WantedInput> {
        let wanted = |&(worker, task): &(u16, TaskKey)| {
            let at = self.view(worker, task).filter(|view| view.sample.is_none())?.failed_input.clone()?;
            let plan = self.plan_for(self.members.member(worker).assigned().get(&task)?)?.clone();
            Some(WantedInput { worker, task, at, plan })
        };
        self.unsampled.iter().filter_map(wanted).collect()
    }

    /// The partitions in which tasks of `topology` have failed at a record.
    pub(crate) fn failed_inputs_of(&self, topology: &Name) -> Vec<Partition> {
        let open = self.members.members().flat_map(|(worker, member)| member.open().iter().map(move |it| (worker, it)));
        let own = open.filter(|(_, (_, open))| open.assigned.id.topology == *topology);
        own.filter_map(|(worker, (task, _))| Some(self.view(worker, *task)?.failed_input.clone()?.0)).collect()
    }

    pub(crate) fn note_input(&mut self, wanted: &WantedInput, sample: Option<InputSample>) {
        let view = self.views[usize::from(wanted.worker)].get_mut(&wanted.task);
        if let Some(view) = view.filter(|view| view.failed_input.as_ref() == Some(&wanted.at)) {
            view.sample = Some(sample.map(Box::new));
        }
        self.unsampled.retain(|(worker, task)| {
            let view = self.views[usize::from(*worker)].get(task);
            view.is_some_and(|view| view.failed_input.is_some() && view.sample.is_none())
        });
    }
}
