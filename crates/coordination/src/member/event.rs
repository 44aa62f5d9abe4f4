//! What the members of a process tell the code that drives them.

use std::sync::Arc;

use anabranch_types::{LayoutId, Name, Revision, Topic};

/// Something that has happened. [`DesiredTasksChanged`](Self::DesiredTasksChanged) needs acting on, and the others are
/// for the instance's event log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MemberEvent {
    /// Every worker must ask for its desired tasks again.
    DesiredTasksChanged,
    Added {
        topology: Name,
        revision: Revision,
    },
    Edited {
        topology: Name,
        revision: Revision,
        new_layout: Option<LayoutId>,
    },
    Removed {
        topology: Name,
    },
    Parked {
        topology: Name,
        tasks: usize,
        cause: ParkCause,
    },
    Unparked {
        topology: Name,
        tasks: usize,
    },
    /// The topology reads a topic that does not exist.
    TopicMissing {
        topology: Name,
        topic: Topic,
    },
    /// None of the topology's tasks may go on.
    Faulted {
        topology: Name,
        fault: Arc<str>,
    },
    /// Every member here has its assignment of this generation.
    Rebalanced {
        generation: i32,
        instances: usize,
        tasks: usize,
    },
    /// A worker has dropped all its tasks.
    Migrated {
        worker: u16,
        tasks: usize,
        cause: String,
    },
}

/// Why a task has no definition to run with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParkCause {
    NoDefinition,
    /// The definition here has another layout. The leader has heard of it, and does not want it.
    OutdatedLayout,
    /// The definition here has another layout, which the leader has yet to hear of.
    UnreportedLayout,
}
