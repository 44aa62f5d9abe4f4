//! The one judgement of what needs an operator's attention. The commands, the page and the alerts all use it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AttentionKind, Status, TaskState, TopologyState, TopologyStatus};

/// Longer than a commit under a backlog or a failover takes, with the default settings.
const LAGGING_SECONDS: f64 = 15.0;
const STALLED_SECONDS: f64 = 60.0;

/// Something that an operator should look at.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Attention {
    /// How bad it is.
    pub kind: AttentionKind,
    /// The topology that it concerns, unless it concerns a whole instance or a file that defines none.
    pub topology: Option<String>,
    /// The instance on which it is so.
    pub instance: String,
    /// What is wrong, in a sentence. It has names and numbers, but never the text of an error, which may quote a record.
    pub message: String,
}

impl AttentionKind {
    /// Whether it takes a person to mend it: `failed`, `stuck` or `rejected`.
    pub fn is_fault(self) -> bool {
        matches!(self, Self::Failed | Self::Stuck | Self::Rejected)
    }
}

impl Status {
    /// Sets `attention`, here and in each topology, from the rest of the status.
    #[doc(hidden)]
    pub fn judge(&mut self) {
        let attention = |topology: Option<&String>, (kind, message): (AttentionKind, String)| Attention {
            kind,
            topology: topology.cloned(),
            instance: self.instance.clone(),
            message,
        };
        let mut own = Vec::new();
        if !self.troubles.is_empty() {
            own.push(attention(None, (AttentionKind::Stuck, format!("instance `{}` is in trouble", self.instance))));
        }
        for topology in &mut self.topologies {
            topology.attention = verdict(topology).map(|verdict| attention(Some(&topology.name), verdict));
        }
        let defined = self.topologies.iter_mut().filter(|it| it.revision.is_some() && !self.rejected.is_empty());
        let mut by_name = BTreeMap::from_iter(defined.map(|it| (&it.name, &mut it.attention)));
        for file in &self.rejected {
            let verdict = (AttentionKind::Rejected, format!("{} was rejected", file.file));
            match file.topology.as_ref().and_then(|name| by_name.get_mut(name)) {
                Some(Some(known)) if known.kind.is_fault() => {}
                Some(known) => **known = Some(attention(file.topology.as_ref(), verdict)),
                None => own.push(attention(None, verdict)),
            }
        }
        self.attention = own;
    }
}

/// The worst that can be said of `topology`, leaving its file aside.
fn verdict(topology: &TopologyStatus) -> Option<(AttentionKind, String)> {
    use AttentionKind::{Failed, Lagging, Stuck, Waiting};
    let TopologyStatus { name, measures, rebuild, .. } = topology;
    let failed = topology.tasks.iter().find(|task| task.state == TaskState::Failed);
    let has_stalled_step = || topology.tasks.iter().flat_map(|task| task.steps.values()).any(|step| step.is_stalled);
    Some(match topology.state {
        TopologyState::Removed => return None,
        _ if let Some(task) = failed => {
            let place = task.failed_at.as_ref().map(|point| format!(" at `{point}`")).unwrap_or_default();
            (Failed, format!("task {} has failed{place}", task.id))
        }
        TopologyState::Failed => (Failed, format!("`{name}` has failed")),
        _ if rebuild.as_ref().is_some_and(|it| it.error.is_some()) => {
            (Failed, format!("the rebuild of `{name}` has failed"))
        }
        TopologyState::Outdated => (Stuck, format!("the file of `{name}` is not the one that the cluster runs")),
        _ if !topology.paused && rebuild.as_ref().is_some_and(|it| it.is_held_up) => {
            (Stuck, format!("the rebuild of `{name}` is held up"))
        }
        TopologyState::Running if measures.stalled_seconds >= STALLED_SECONDS => {
            (Stuck, format!("`{name}` has input, and has read none for {}", duration(measures.stalled_seconds)))
        }
        _ if measures.lag_seconds >= LAGGING_SECONDS => {
            let paused = if topology.paused { "paused, and " } else { "" };
            (Lagging, format!("`{name}` is {paused}{} behind", duration(measures.lag_seconds)))
        }
        TopologyState::Waiting => (Waiting, format!("`{name}` waits for a topic, a schema or an upgrade")),
        TopologyState::Parked => (Waiting, format!("tasks of `{name}` wait for its file")),
        TopologyState::Running if has_stalled_step() => {
            (Waiting, format!("a step of `{name}` waits for a partition that is not being read"))
        }
        _ => return None,
    })
}

fn duration(seconds: f64) -> String {
    match seconds as u64 {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn judged(mut topology: Value, rejected: Value) -> (Option<String>, Vec<String>) {
        (topology["name"], topology["revision"]) = ("t".into(), "1".into());
        let mut status: Status = from_value(json!({"topologies": [topology], "rejected": rejected})).unwrap();
        status.judge();
        let words = |it: &Attention| format!("{}: {}", it.kind, it.message);
        (status.topologies[0].attention.as_ref().map(words), status.attention.iter().map(words).collect())
    }

    #[test]
    fn a_topology_is_judged_by_the_worst_that_holds() {
        let failed = json!([{"id": "t/s/0", "state": "failed", "failed_at": "f/map #1", "error": "a value"}]);
        let cases = [
            (json!({"state": "running", "measures": {"lag": 9000, "lag_seconds": 14}}), None),
            (json!({"state": "paused", "paused": true}), None),
            (json!({"state": "removed", "measures": {"lag_seconds": 900}}), None),
            (json!({"state": "running", "measures": {"lag_seconds": 15}}), Some("lagging: `t` is 15s behind")),
            (
                json!({"state": "paused", "paused": true, "measures": {"lag_seconds": 900}}),
                Some("lagging: `t` is paused, and 15m behind"),
            ),
            (
                json!({"state": "running", "measures": {"lag_seconds": 61, "stalled_seconds": 60}}),
                Some("stuck: `t` has input, and has read none for 60s"),
            ),
            (
                json!({"state": "running", "rebuild": {"is_held_up": true}}),
                Some("stuck: the rebuild of `t` is held up"),
            ),
            (json!({"state": "running", "rebuild": {"error": "x"}}), Some("failed: the rebuild of `t` has failed")),
            (json!({"state": "parked"}), Some("waiting: tasks of `t` wait for its file")),
            (json!({"state": "failed", "tasks": failed}), Some("failed: task t/s/0 has failed at `f/map #1`")),
        ];
        for (topology, expected) in cases {
            assert_eq!(judged(topology, json!([])).0.as_deref(), expected);
        }
    }

    #[test]
    fn a_rejected_file_counts_for_its_topology_or_else_for_the_instance() {
        let files = json!([{"file": "t.yaml", "error": "", "topology": "t"}, {"file": "new.yaml", "error": ""}]);
        let (topology, own) = judged(json!({"state": "waiting"}), files);
        assert_eq!(topology.as_deref(), Some("rejected: t.yaml was rejected"));
        assert_eq!(own, ["rejected: new.yaml was rejected"]);
    }
}
