//! Puts what the members report into words, for the instance's event log.

use std::time::Duration;

use crate::{EventKind, EventLog};
use anabranch_coordination::member::{MemberEvent, ParkCause};

pub(super) fn log(event: MemberEvent, park_timeout: Duration, event_log: &EventLog) {
    let (kind, topology, message) = match &event {
        MemberEvent::DesiredTasksChanged => return,
        MemberEvent::Added { topology, revision } => {
            (EventKind::Added, Some(topology), format!("added `{topology}`: revision {revision}"))
        }
        MemberEvent::Edited { topology, revision, new_layout } => {
            let layout = new_layout.map(|layout| format!(", with the new layout {layout}")).unwrap_or_default();
            (EventKind::Edited, Some(topology), format!("edited `{topology}`: revision {revision}{layout}"))
        }
        MemberEvent::Removed { topology } => (EventKind::Removed, Some(topology), format!("removed `{topology}`")),
        MemberEvent::Parked { topology, tasks, cause } => {
            let why = match cause {
                ParkCause::NoDefinition => "no file here defines it",
                ParkCause::OutdatedLayout => "the file here is outdated: the cluster runs another layout",
                ParkCause::UnreportedLayout => "the file here has a new layout, which the leader has yet to hear of",
            };
            let message = format!("parked {} of `{topology}` for up to {park_timeout:?}: {why}", counted(*tasks));
            (EventKind::Parked, Some(topology), message)
        }
        MemberEvent::Unparked { topology, tasks } => {
            let message = format!("unparked {} of `{topology}` without a rebalance", counted(*tasks));
            (EventKind::Unparked, Some(topology), message)
        }
        MemberEvent::TopicMissing { topology, topic } => {
            (EventKind::Waiting, Some(topology), format!("`{topology}` waits for topic `{topic}` to exist"))
        }
        MemberEvent::Faulted { topology, fault } => {
            (EventKind::Failed, Some(topology), format!("`{topology}` has stopped: {fault}"))
        }
        MemberEvent::Rebalanced { generation, instances, tasks } => {
            let here = counted(*tasks);
            let message = format!("rebalanced: generation {generation}, instances: {instances}, here: {here}");
            (EventKind::Rebalanced, None, message)
        }
        MemberEvent::Migrated { worker, tasks, cause } => {
            let tasks = counted(*tasks);
            let message = format!("worker {worker} dropped its {tasks} and rejoins, with nothing lost: {cause}");
            (EventKind::Migrated, None, message)
        }
    };
    // The others have only names and numbers to make a message of.
    match event {
        MemberEvent::Faulted { .. } | MemberEvent::Migrated { .. } => event_log.emit(kind, topology, message),
        MemberEvent::DesiredTasksChanged
        | MemberEvent::Added { .. }
        | MemberEvent::Edited { .. }
        | MemberEvent::Removed { .. }
        | MemberEvent::Parked { .. }
        | MemberEvent::Unparked { .. }
        | MemberEvent::TopicMissing { .. }
        | MemberEvent::Rebalanced { .. } => event_log.emit_plain(kind, topology, message, None),
    }
}

fn counted(tasks: usize) -> String {
    format!("{tasks} task{}", if tasks == 1 { "" } else { "s" })
}
