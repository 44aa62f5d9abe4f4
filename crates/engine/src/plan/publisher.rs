//! Plans the publisher of a rebuild, and says which staging topics the other tasks write.

use std::sync::Arc;

use super::row_holders::RowHolder;
use super::stage::StageNode;
use super::stream::WatermarkOrigin;
use super::{EntryPoint, Plan, SourcePlan, Stage, TopicEncoding};
use crate::definition::Start;
use crate::format::{self, KeyFormat};
use crate::operator::publisher::{DeadLetterPublisher, PUBLISHED, RowPublisher, STAGED};
use crate::operator::{NodeId, Operator, PassThrough, Policy, Wiring};
use crate::record::Encoding;
use anabranch_types::{Input, InternalTopics, Millis, Name, RebuildDuty, RebuildScope, Topic, publisher_id};

/// The node that compares. The entries of the output and of the staging topic come before it.
const COMPARING_NODE: NodeId = 2;

impl Plan {
    /// The plan of the publisher for a rebuild of this topology. Either version's plan gives one that will do.
    pub fn publisher(&self, scope: &RebuildScope) -> Result<Arc<Self>, String> {
        let layout = scope.publisher_layout(self.name());
        let stage = |output| {
            let stage = stage_for(output, scope.outputs.contains(output), self.writes_json_to(output));
            (publisher_id(output), Arc::new(stage))
        };
        Ok(Arc::new(Self {
            layout_id: layout.id(),
            layout: Arc::new(layout),
            stages: scope.published().map(stage).collect(),
            max_records_per_second: None,
            ..self.without_steps().map_err(|mistake| mistake.to_string())?
        }))
    }

    fn writes_json_to(&self, topic: &Topic) -> bool {
        let outputs = self.stages.keys().flat_map(|stage| self.outputs(stage)).filter(|output| output.topic == *topic);
        outputs
            .filter_map(|output| output.encoding.as_ref())
            .any(|encoding| encoding.value.name() == format::Json.name())
    }

    /// The staging topics that a task of `stage` writes under `duty`, each with its partition count. They are created
    /// as repartition topics.
    pub fn staging_topics(&self, stage: &Name, duty: &RebuildDuty, names: &InternalTopics) -> Vec<(Topic, u32)> {
        let staged = self.outputs(stage).filter(|output| duty.scope.published().any(|topic| *topic == output.topic));
        let partitions = |output| duty.publisher.tasks_of(&publisher_id(output));
        staged.map(|output| (names.staging(&duty.staging, &output.topic), partitions(&output.topic))).collect()
    }
}

fn stage_for(output: &Topic, has_rows: bool, is_json: bool) -> Stage {
    let id = publisher_id(output);
    let node = |operator: Box<dyn Operator>, wiring| StageNode {
        operator,
        wiring: Arc::new(Wiring { step: format!("the publisher of topic `{output}`"), ..wiring }),
        watermark_origin: WatermarkOrigin::Mixed,
    };
    let entry =
        |port| node(Box::new(PassThrough), Wiring { targets: vec![(COMPARING_NODE, port)], ..Wiring::default() });
    let publisher: Box<dyn Operator> = match has_rows {
        true => Box::new(RowPublisher::new(output.clone(), is_json)),
        false => Box::new(DeadLetterPublisher::new(output.clone())),
    };
    let comparing = node(publisher, Wiring { feeders: vec![0, 1], state: Some(0), ..Wiring::default() });

    // Both topics enter as sources do, so that their records arrive as they were read.
    let entry_point = |(entry, input): (NodeId, Input)| {
        let source = SourcePlan {
            name: id.clone(),
            is_table: false,
            inputs: vec![input.clone()],
            generator: None,
            encoding: TopicEncoding { key: KeyFormat::Plain, value: Arc::new(format::Bytes) },
            start: Start::Earliest,
            idle_after: Millis::MAX,
            advance_when_idle: false,
        };
        (input, EntryPoint::Source { source: Arc::new(source), entry })
    };
    let inputs = [Input::Topic(output.clone()), Input::Repartition(id.clone())];
    let holder = RowHolder { step: id.clone(), node: COMPARING_NODE, outlet: COMPARING_NODE, branches: Vec::new() };
    Stage {
        nodes: vec![entry(PUBLISHED), entry(STAGED), comparing],
        entry_points: inputs.into_iter().enumerate().map(entry_point).collect(),
        states: vec![id.clone()],
        globals: Vec::new(),
        targets: Vec::new(),
        policy: Policy::Fail,
        uses_time: false,
        timed_steps: Vec::new(),
        committed_watermarks: Vec::new(),
        ordered_senders: Vec::new(),
        row_holders: vec![holder],
    }
}
