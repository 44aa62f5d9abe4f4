//! A topology file, reduced to what coordination sees of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::commands::{Options, Result, parse};
use crate::instance::Plan;
use anabranch_coordination::member::Definition;
use anabranch_types::{
    Description, Input, Layout, Logic, LogicDigest, Name, OnEdit, OutputLogic, Revision, StageLayout, StateSignature,
    Topic, digest_of,
};

pub struct File {
    pub name: Arc<Plan>,
    pub layout: Arc<Layout>,
    logic: Logic,
    revision: Revision,
    standbys: Option<u32>,
}

impl File {
    /// A file called `revenue` or `revenue.v2` defines the topology `revenue`.
    pub fn parse(name: &str, options: &mut Options<'_>) -> Result<Self> {
        let steps: Vec<_> = options.0.remove("state").into_iter().flat_map(|steps| steps.split(',')).collect();
        let topology = Name::new(name.split_once('.').map_or(name, |(topology, _)| topology));
        let mut layout = Layout { topology, stages: parse_stages(&steps, options)?, logic: None };
        let logic = parse_logic(&layout, steps.last().map(Name::new), options)?;
        layout.logic = logic.layout_digest();

        let standbys = options.0.remove("standbys").map(parse).transpose()?;
        let revision = Revision(digest_of(&(layout.id(), options.or("revision", 1_u32)?, standbys, &logic)));
        Ok(Self { name: Arc::new(name.into()), layout: Arc::new(layout), logic, revision, standbys })
    }

    pub fn definition(&self) -> Definition<Plan> {
        let description = Description::new(self.layout.id(), self.revision, BTreeMap::new());
        Definition {
            plan: self.name.clone(),
            layout: self.layout.clone(),
            layout_id: self.layout.id(),
            revision: self.revision,
            description: Arc::new(description.with_logic(self.logic.clone())),
            allows_state_loss: self.logic.allows_state_loss,
            standbys: self.standbys,
        }
    }
}

/// The stateful `steps` are in the last stage, and the one that `first` names is in the first.
fn parse_stages(steps: &[&str], options: &mut Options<'_>) -> Result<BTreeMap<Name, StageLayout>> {
    let (topic, repartition) = (options.required("reads")?, options.0.remove("repartition").map(Name::new));
    let by_topic = StateSignature {
        kind: "aggregate".into(),
        keyed_by: "key".into(),
        partitioned_by: format!("topic {topic}"),
        window: String::new(),
    };
    let signature = StateSignature {
        keyed_by: options.or("keyed-by", "key".to_owned())?,
        partitioned_by: repartition.as_ref().map_or(format!("topic {topic}"), |id| format!("repartition {id}")),
        window: options.or("window", String::new())?,
        ..by_topic.clone()
    };
    let state = steps.iter().map(|step| (Name::new(step), signature.clone()));

    let mut source = StageLayout { inputs: [Input::Topic(Topic::new(topic))].into(), ..StageLayout::default() };
    source.state.extend(options.0.remove("first").map(|step| (Name::new(step), by_topic)));
    let mut stages = BTreeMap::new();
    if let Some(id) = repartition {
        let inputs = [Input::Repartition(id.clone())].into();
        source.feeds.insert(id.clone());
        stages.insert(id, StageLayout { inputs, state: state.collect(), ..StageLayout::default() });
    } else {
        source.state.extend(state);
    }
    stages.insert(Name::new(topic), source);
    Ok(stages)
}

/// The options that change the logic all concern the `last` stateful step.
fn parse_logic(layout: &Layout, last: Option<Name>, options: &mut Options<'_>) -> Result<Logic> {
    let mut logic = Logic::sketch(layout);
    logic.allows_state_loss = options.or("on_state_loss", String::new())? == "allow";
    logic.renamed_from = options.0.remove("renamed_from").map(Name::new);
    logic.on_edit = match options.0.remove("on_edit") {
        None => OnEdit::Auto,
        Some("rebuild") => OnEdit::Rebuild,
        Some("forward") => OnEdit::Forward,
        Some(other) => return Err(format!("`on_edit` cannot be `{other}`")),
    };
    logic.event_topics = layout.topics().cloned().collect();

    let Some((step, last)) = last.and_then(|last| Some((logic.steps.get_mut(&last)?, last))) else { return Ok(logic) };
    let mut digest_of = |key| options.0.remove(key).map(|text| LogicDigest::of(&text)).unwrap_or_default();
    (step.stores, step.before) = (digest_of("sums"), digest_of("filter"));
    step.feed = step.before;
    let output = OutputLogic { writers: [(last, digest_of("map"))].into(), obstacle: None };
    logic.outputs.extend(options.0.remove("to").map(|topic| (Topic::new(topic), output)));
    Ok(logic)
}
