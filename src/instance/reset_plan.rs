//! What a reset would do, and why it may be refused.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Instance, Result, parse_name};
use anabranch_coordination::ResetTo;
use anabranch_types::Name;

/// How many partitions with expired input a refusal names.
const NAMED_PARTITIONS: usize = 10;

/// What a reset of a topology would read and write again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ResetPlan {
    /// The topology's name.
    pub name: String,
    /// The topics that it has read from.
    pub inputs: Vec<ResetInput>,
    /// The topics that it writes by name, if this instance has its definition.
    pub outputs: Vec<ResetOutput>,
    /// The steps and tables whose state is emptied.
    pub state: Vec<String>,
    /// Why the reset is refused unless it is forced.
    pub refusal: Option<String>,
    /// The same in sentences.
    pub summary: String,
}

/// How a reset moves a topology in one topic. The numbers count offsets, as lag does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ResetInput {
    /// The topic's name.
    pub topic: String,
    /// The records that are read a second time.
    pub again: u64,
    /// The unread records that are never read.
    pub passed_over: u64,
}

/// A topic that gets the results of the records which a reset reads again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ResetOutput {
    /// The topic's name.
    pub topic: String,
    /// Whether it holds rows, which are overwritten. Events appear a second time.
    pub rows: bool,
}

impl Instance {
    /// What [`reset`](Self::reset) would do. It changes nothing.
    pub async fn plan_reset(&self, name: &str, to: Option<ResetTo>) -> Result<ResetPlan> {
        let name = parse_name(name)?;
        self.call(|core| async move {
            let context = &core.context;
            context.refresh_catalog().await?;
            let layout = context.catalog(|catalog| catalog.layout(catalog.entry(&name)?.layout).cloned());
            let held = core.definitions.get(&name).map(|held| held.topology);
            if layout.is_none() && held.is_none() {
                return Err(Error::not_found(&name));
            }
            let moves = context.moved_by_reset(&name, to).await?.into_iter();
            let input = |(topic, (again, passed_over))| ResetInput { topic: format!("{topic}"), again, passed_over };
            let mut outputs = BTreeMap::new();
            for plan in held.iter().map(|topology| topology.plan()) {
                let written = plan.layout().stages.keys().flat_map(|stage| plan.outputs(stage));
                outputs.extend(written.map(|output| (output.topic.to_string(), output.rows)));
            }
            let steps = layout.iter().flat_map(|layout| layout.stages.values()).flat_map(|stage| stage.state.keys());
            let plan = ResetPlan {
                name: name.to_string(),
                inputs: moves.map(input).collect(),
                outputs: outputs.into_iter().map(|(topic, rows)| ResetOutput { topic, rows }).collect(),
                // An id with a dot is that of a state which belongs to another step.
                state: steps.map(ToString::to_string).filter(|id| !id.contains('.')).collect(),
                refusal: refusal_to_reset(&name, context.expired_input(&name, to).await?),
                summary: String::new(),
            };
            Ok(ResetPlan { summary: plan.sentences().join(" "), ..plan })
        })
        .await
    }
}

impl ResetPlan {
    fn sentences(&self) -> Vec<String> {
        let records = |count: fn(&ResetInput) -> u64| {
            let moved = self.inputs.iter().filter(|input| count(input) > 0);
            let plural = |input| if count(input) == 1 { "" } else { "s" };
            list(moved.map(|input| format!("{} record{} of `{}`", count(input), plural(input), input.topic)))
        };
        let again = records(|input| input.again);
        let outputs = |rows: bool| {
            let written = self.outputs.iter().filter(|output| output.rows == rows && again.is_some());
            list(written.map(|output| format!("`{}`", output.topic)))
        };
        let sentences = [
            list(self.state.iter().map(|id| format!("`{id}`"))).map(|ids| format!("It empties the state of {ids}.")),
            Some(match &again {
                Some(records) => format!("It reads {records} again."),
                None => "It reads no record of a topic again.".to_owned(),
            }),
            records(|input| input.passed_over).map(|records| format!("It passes over {records}, unread.")),
            outputs(false).map(|topics| format!("Their events are written to {topics} a second time.")),
            outputs(true).map(|topics| format!("The rows in {topics} are written again, starting from empty state.")),
            Some("What is in the outputs stays there.".to_owned()),
        ];
        sentences.into_iter().flatten().collect()
    }
}

/// None if there are no `items`.
fn list(items: impl Iterator<Item = String>) -> Option<String> {
    Some(items.collect::<Vec<_>>().join(", ")).filter(|list| !list.is_empty())
}

/// None if no input has `expired`.
pub fn refusal_to_reset(name: &Name, mut expired: Vec<String>) -> Option<String> {
    if expired.len() > NAMED_PARTITIONS {
        let more = expired.drain(NAMED_PARTITIONS..).count();
        expired.push(format!("and likewise {more} more"));
    }
    (!expired.is_empty()).then(|| {
        format!(
            "a reset would lose state of `{name}` that its input can no longer give: {}. Nothing was changed. `--force` \
             resets it all the same",
            expired.join("; ")
        )
    })
}
