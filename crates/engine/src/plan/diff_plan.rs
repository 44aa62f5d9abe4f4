//! A topology as `diff` runs it: no record stops it, and its output says which input it came from.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Plan, Result};
use crate::definition::{At, Definition, ErrorPolicy, Located, Origin, StepKind};
use crate::operator::Labelled;
use anabranch_types::{Name, Topic};

/// A plan that must only run in memory, and what a comparison needs to know of its definition.
pub struct DiffPlan {
    /// It labels its output, and writes every record that fails or is late to [`DiffPlan::FAILURES`].
    pub plan: Arc<Plan>,
    /// The definition's own `errors`.
    pub errors: ErrorPolicy,
    /// The topics that feed a table which is looked up. Reading only their latest records would make lookups miss.
    pub looked_up: BTreeSet<Topic>,
    /// Whether its records must not be shown: see [`Definition::may_write_overrides`].
    pub may_write_overrides: bool,
}

impl DiffPlan {
    /// The dead-letter topic. No real topic can have this name.
    pub const FAILURES: &str = "diff:failures";

    pub fn of(original: &Plan) -> Result<Self> {
        let (definition, extensions) = original.compiled_from();
        let payload = !matches!(definition.errors, ErrorPolicy::DeadLetter { payload: false, .. });
        let topic = Located { value: Topic::new(Self::FAILURES), at: At::START };
        let mut tolerant = definition.clone();
        let errors = std::mem::replace(&mut tolerant.errors, ErrorPolicy::DeadLetter { topic, payload });

        let (mut plan, _) = Plan::compile(&tolerant, extensions)?;
        for node in plan.stages.values_mut().filter_map(Arc::get_mut).flat_map(|stage| &mut stage.nodes) {
            // A step of the user's may have the id `to` as well, but then it has state.
            if node.wiring.step == "to" && node.wiring.targets.is_empty() && node.wiring.state.is_none() {
                node.operator = Box::new(Labelled::new(&*node.operator));
            }
        }
        Ok(Self {
            plan: Arc::new(plan),
            errors,
            looked_up: looked_up_topics(definition),
            may_write_overrides: definition.may_write_overrides(),
        })
    }
}

/// Follows each lookup's table upstream to the topics, also through the topics that the topology writes for itself.
fn looked_up_topics(definition: &Definition) -> BTreeSet<Topic> {
    let steps = definition.flows.iter().flat_map(|flow| &flow.steps);
    let mut waiting: Vec<&Name> = steps
        .filter_map(|step| if let StepKind::Lookup(lookup) = &step.kind { Some(&lookup.table.value) } else { None })
        .collect();
    let (mut seen, mut topics) = (BTreeSet::new(), BTreeSet::new());
    while let Some(name) = waiting.pop() {
        if !seen.insert(name) {
            continue;
        }
        if let Some(Origin::Topics(own)) = definition.source(name).map(|source| &source.origin.value) {
            for topic in own {
                topics.insert(topic.value.clone());
                let writers = definition.flows.iter().filter(|flow| flow.topics().any(|to| *to == topic.value));
                waiting.extend(writers.map(|flow| &flow.name));
            }
        }
        for flow in definition.flows.iter().filter(|flow| flow.name == *name) {
            waiting.extend(flow.from.iter().map(|from| &from.value));
            waiting.extend(flow.steps.iter().filter_map(|step| match &step.kind {
                StepKind::Join(join) => Some(&join.with.value),
                _ => None,
            }));
        }
    }
    topics
}
