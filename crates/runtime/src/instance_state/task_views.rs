//! What the workers last said of their open tasks, for status and for those who wait for a change to take effect.

use std::collections::BTreeMap;

use super::OffsetRange;
use crate::TaskStatus;
use anabranch_coordination::member::TaskProgress;
use anabranch_coordination::{Controls, TaskKey};
use anabranch_types::Revision;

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
    }
}
