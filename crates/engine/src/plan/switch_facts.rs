//! Works out the [`SwitchFacts`] of a plan.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Stage;
use super::reach::PlanLinks;
use crate::definition::{Definition, Emit, JoinKind, StepKind, WindowKind};
use anabranch_types::{Closing, Downstream, Layout, Name, StepTiming, SwitchFacts, WindowShape, digest_of};

pub fn of(definition: &Definition, layout: &Layout, stages: &BTreeMap<Name, Arc<Stage>>) -> SwitchFacts {
    let steps = definition.flows.iter().flat_map(|flow| &flow.steps);
    let kinds: BTreeMap<_, _> = steps.filter_map(|step| Some((&step.kind.id()?.value, &step.kind))).collect();
    let (links, mut facts) = (PlanLinks::of(stages), SwitchFacts::default());
    for (name, stage) in &layout.stages {
        for (step, _) in &stages[name].timed_steps {
            let signature = &stage.state[step];
            let placement = digest_of(&(&signature.keyed_by, &signature.partitioned_by));
            let closing = kinds.get(step).map_or(Closing::Other, |kind| closing_of(kind));
            facts.timed.insert(step.clone(), StepTiming { placement, closing });
        }
        for id in stage.repartitions() {
            let after = links.downstream(links.receivers(id), |_, _| true);
            let steps = after.iter().filter_map(|node| links.state(*node)).cloned().collect();
            let has_events = after.iter().any(|node| links.sends_events(*node));
            facts.repartitions.insert(id.clone(), Downstream { steps, has_events });
        }
    }
    let before_events = links.upstream(links.nodes().filter(|node| links.sends_events(*node)));
    facts.before_events = before_events.into_iter().filter_map(|node| links.state(node)).cloned().collect();
    facts
}

/// For a step that follows a watermark.
fn closing_of(kind: &StepKind) -> Closing {
    match kind {
        StepKind::Aggregate(aggregate) => aggregate.window.as_ref().map_or(Closing::Other, |window| {
            let shape = match window.kind.clone() {
                WindowKind::Tumbling { size, zone } => WindowShape::Fixed { size, every: size, zone },
                WindowKind::Hopping { size, every, zone } => WindowShape::Fixed { size, every, zone },
                WindowKind::Session { gap } => WindowShape::Session { gap },
                WindowKind::Sliding { size } => WindowShape::Sliding { size },
            };
            Closing::Windows { shape, grace: window.grace, is_final: aggregate.emit == Emit::Final }
        }),
        StepKind::Join(join) => Closing::Join {
            reach: [join.after, join.before],
            grace: join.grace,
            emits_unmatched: [join.kind != JoinKind::Inner, join.kind == JoinKind::Outer],
        },
        StepKind::Fold(fold) if fold.on_timeout.is_some() => fold.timeout.map_or(Closing::Other, Closing::Timeout),
        StepKind::Lookup(_) => Closing::Lookup,
        _ => Closing::Other,
    }
}
