//! What the API answers with, beside the library's own types.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ApiError;

/// What saving, deleting or steering a topology did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Change {
    /// The topology's name.
    pub name: String,
    /// The revision that was saved.
    pub revision: Option<String>,
    /// On the instance that was asked: `unparked`, `rebalanced`, `updated`, `unchanged`, `pending` or `saved`;
    /// `removed` or `absent`; `paused`, `resumed`, `restarted`, `skipped`, `rebuilding`, `reset` or `purged`.
    pub outcome: Option<String>,
    /// The entity tag of the text that the instance which was asked has saved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etag: Option<String>,
    /// The instances that do not answer. The change takes full effect once they do, or have been dropped from the group.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waits_for: Vec<String>,
    /// How many records a skip with `while_failing` has passed over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped: Option<u64>,
    /// With `all`, how it went on each instance.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<InstanceOutcome>,
    /// Why a saved text is not in effect or, with `all`, the worst of the instances' errors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ApiError>,
}

/// How a change went on one instance.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct InstanceOutcome {
    /// The instance's name.
    pub instance: String,
    /// What it did, unless it did nothing.
    pub outcome: Option<String>,
    /// Why it failed.
    pub error: Option<ApiError>,
}

impl Change {
    pub(crate) fn done(name: &str, outcome: &str) -> Self {
        Self { name: name.to_owned(), outcome: Some(outcome.to_owned()), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use crate::http::{Cluster, Member};
    use crate::{EditPlan, Event, EventKind, Fate};

    #[test]
    fn a_word_of_a_later_release_is_read_and_passed_on_as_unknown() {
        let topologies = json!([{"state": "novel", "tasks": [{"role": "novel", "state": "novel"}]}]);
        let member: Member = from_value(json!({"reachable": true, "topologies": topologies})).unwrap();
        let (topology, passed_on) = (&member.status.topologies[0], json!(member));
        let task = &topology.tasks[0];
        assert_eq!(format!("{} {} {}", topology.state, task.role, task.state), "unknown unknown unknown");
        assert_eq!(passed_on["topologies"][0]["state"], "unknown");
        assert_eq!(from_value::<Member>(passed_on).unwrap(), member);

        let plan: EditPlan = from_value(json!({"steps": [{"id": "n", "fate": "novel"}]})).unwrap();
        assert_eq!((plan.steps[0].fate, plan.steps[0].fate.to_string()), (Fate::Unknown, "unknown".to_owned()));
        let event: Event = from_value(json!({"time": 0, "kind": "novel", "message": ""})).unwrap();
        assert_eq!(event.kind, EventKind::Unknown);
    }

    #[test]
    fn the_schemas_do_not_list_unknown() {
        let schemas =
            json!([schemars::schema_for!(Cluster), schemars::schema_for!(EditPlan), schemars::schema_for!(Event)]);
        let text = schemas.to_string();
        assert!(text.contains(r#""warmup""#) && !text.contains(r#""unknown""#), "{text}");
    }
}
