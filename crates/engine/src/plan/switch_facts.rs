//! Works out the [`SwitchFacts`] of a plan.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::reach::{PlanLinks, PlanNode};
use super::{EntryPoint, Stage};
use crate::definition::{Definition, Emit, JoinKind, StepKind, WindowKind};
use anabranch_types::{Closing, Downstream, EventRoute, Layout, Name, StepTiming, SwitchFacts, WindowShape, digest_of};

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
    for (name, stage) in stages {
        for (input, point) in &stage.entry_points {
            if matches!(point, EntryPoint::Source { entry, .. } if before_events.contains(&(name, *entry))) {
                facts.topics_before_events.extend(input.topic().cloned());
            }
        }
    }
    for (node, step) in before_events.into_iter().filter_map(|node| Some((node, links.state(node)?))) {
        facts.before_events.insert(step.clone());
        facts.event_routes.extend(event_route(node, &links, layout).map(|route| (step.clone(), route)));
    }
    facts.flows = definition.flows.iter().map(|flow| flow.name.clone()).collect();
    facts
}

/// `None` if the results of `from` become events only through an aggregate, which then answers for them.
fn event_route<'a>(from: PlanNode<'a>, links: &PlanLinks<'a>, layout: &Layout) -> Option<EventRoute> {
    let is_aggregate = |node: PlanNode<'a>| {
        let signature = links.state(node).and_then(|step| layout.stages[node.0].state.get(step));
        signature.is_some_and(|signature| signature.kind.starts_with("aggregate"))
    };
    let after = links.downstream([from], |_, next| !is_aggregate(next));
    let before_outputs = links.upstream(after.iter().copied().filter(|node| links.sends_events(*node)));
    let between = || after.intersection(&before_outputs).copied().filter(|node| *node != from);
    before_outputs.contains(&from).then(|| EventRoute {
        passes_repartition: between().any(|node| node.0 != from.0),
        passes_state: between().any(|node| links.state(node).is_some() && links.wiring(node).side.is_none()),
    })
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
