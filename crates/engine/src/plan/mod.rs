//! The planner: compiles a [`Definition`] into an immutable [`Plan`], which tasks then run.
//!
//! 1. `dependencies` sorts the sources and flows, so that each is planned after everything that it reads.
//! 2. `planner` adds their operators to one logical graph. It inserts a repartition only where a step needs its records
//!    partitioned by a key that they are not partitioned by yet. Each kind of stateful step is planned in its own file.
//! 3. `split` cuts that graph at the repartitions. Each connected component is a [`Stage`], which Kafka Streams calls a
//!    sub-topology.
//!
//! A plan has two digests. The *layout* id covers the stages, their inputs, the signatures of their state, and the part
//! of their `logic` whose change needs a rebuild. The *revision* covers the whole definition. Stages, state and internal
//! topics are named after sources and step ids, never after positions, so adding, moving or changing a stateless step
//! on events gives a new revision of the same layout. `edit` says what an edit does to each step's state.
//!
//! Every mistake that can be found without data is refused here, with its place in the file. The planner never talks to
//! the log, so it knows no partition counts: what depends on them is checked when a task starts.

mod aggregate;
mod call;
mod consumers;
mod copartition;
mod dependencies;
mod describe;
mod diff_plan;
mod edit;
mod event_order;
mod extensions;
mod file_table;
mod files;
mod flow;
mod formats;
mod graph;
mod join;
mod keyed;
mod level;
mod load_order;
mod logic;
mod lookup;
mod lower;
mod planner;
mod publisher;
mod reach;
mod redrive;
mod route;
mod row_holders;
mod source;
mod split;
mod stage;
mod stream;
mod switch_facts;
mod table;
#[cfg(test)]
mod tests;
mod topology;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use diff_plan::DiffPlan;
pub use edit::{EditBaseline, EditCase, EditPlan, Fate, StepPlan};
pub use event_order::OrderedStepInputs;
pub use extensions::{Extensions, Function};
pub use files::{Read, read_files, text_of};
pub use formats::{TopicEncoding, codec, key_codec};
pub use graph::{Graph, GraphEdge, GraphNode};
pub use load_order::LoadOrder;
pub use reach::{PlanLinks, PlanNode};
pub use redrive::{Delivery, LetterFate, RedriveFacts};
pub(crate) use row_holders::RowHolder;
pub use stage::{EntryPoint, Output, PortPlan, SourcePlan, Stage, Target};
pub use table::{ReplicatedTable, TableState};
pub use topology::Topology;

use crate::definition::{self, Definition, Diagnostic, Origin};
use crate::expr::Secrets;
use crate::operator::table::GlobalSpec;
use anabranch_types::batch::Compression;
use anabranch_types::{Description, FormatLevel, Input, Layout, LayoutId, Name, Revision, Sizing, Topic};
use copartition::CopartitionCheck;
use dependencies::SourceOrFlow;
use planner::Planner;
use route::DynamicOutput;

type Result<T> = std::result::Result<T, Diagnostic>;

/// A compiled topology: everything that its tasks need in order to run. All of them share one plan.
pub struct Plan {
    level: FormatLevel,
    other_levels: level::OtherLevels,
    layout: Arc<Layout>,
    layout_id: LayoutId,
    revision: Revision,
    description: Arc<Description>,
    allows_state_loss: bool,
    standbys: Option<u32>,
    stages: BTreeMap<Name, Arc<Stage>>,
    sources: Vec<Arc<SourcePlan>>,
    copartition_checks: Vec<CopartitionCheck>,
    loading: LoadOrder,
    upstreams: Vec<OrderedStepInputs>,
    globals: Vec<Arc<GlobalSpec>>,
    table_states: BTreeMap<Name, TableState>,
    shared: BTreeMap<Name, ReplicatedTable>,
    dynamic_outputs: Vec<DynamicOutput>,
    compression: Compression,
    secrets: Arc<Secrets>,
    max_records_per_second: Option<u32>,
}

impl Plan {
    /// Returns the plan and its warnings, or the first mistake.
    pub fn compile(definition: &Definition, extensions: &Extensions) -> Result<(Self, Vec<Diagnostic>)> {
        Self::compile_for(FormatLevel::LATEST, true, definition, extensions)
    }

    /// Without `has_logic`, the layout is the one that release 0.1.0 gives the definition.
    fn compile_for(
        level: FormatLevel,
        has_logic: bool,
        definition: &Definition,
        extensions: &Extensions,
    ) -> Result<(Self, Vec<Diagnostic>)> {
        let settings = &definition.settings;
        let mut planner = Planner::new(level, definition, extensions)?;
        let mut sources = Vec::new();
        let parts = dependencies::sort(definition)?;
        for &part in &parts {
            match part {
                SourceOrFlow::Source(source) => match &source.origin.value {
                    Origin::File(path) => planner.file_table(source, path)?,
                    _ => sources.push(planner.source(source)?),
                },
                SourceOrFlow::Flow(flow) => planner.flow(flow)?,
            }
        }
        let loading = LoadOrder::of(&planner.graph, &planner.lookups, planner.looked_up_in_place);
        let (mut layout, stages, upstreams) = split::into_stages(definition, planner.graph, &planner.lookups);
        let logic = logic::describe(definition, &parts, &layout, &planner.exprs);
        layout.logic = logic.layout_digest().filter(|_| has_logic);
        let (layout_id, revision) = (layout.id(), definition.revision());
        let mut description = Description::new(layout_id, revision, planner.accumulators);
        description.switch = Some(switch_facts::of(definition, &layout, &stages));
        let plan = Self {
            level,
            other_levels: level::OtherLevels::new(definition, extensions),
            layout_id,
            layout: Arc::new(layout),
            revision,
            description: Arc::new(description.with_logic(logic)),
            allows_state_loss: definition.on_state_loss == definition::OnStateLoss::Allow,
            standbys: settings.standbys.map(|count| count.value),
            stages,
            sources,
            dynamic_outputs: planner.dynamic_outputs,
            copartition_checks: planner.copartition_checks,
            loading,
            upstreams,
            globals: planner.globals,
            table_states: planner.table_states,
            secrets: Arc::new(planner.scope.secrets()),
            shared: planner.shared,
            compression: match settings.compression {
                definition::Compression::None => Compression::None,
                definition::Compression::Gzip => Compression::Gzip,
                definition::Compression::Snappy => Compression::Snappy,
                definition::Compression::Lz4 => Compression::Lz4,
                definition::Compression::Zstd => Compression::Zstd,
            },
            max_records_per_second: settings.max_records_per_second.map(|rate| rate.value),
        };
        Ok((plan, [planner.warnings, dependencies::unused(definition)].concat()))
    }

    pub fn name(&self) -> &Name {
        &self.layout.topology
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub fn layout_id(&self) -> LayoutId {
        self.layout_id
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn description(&self) -> &Arc<Description> {
        &self.description
    }

    pub fn allows_state_loss(&self) -> bool {
        self.allows_state_loss
    }

    /// The number of standby replicas. With `None`, the instance's own setting applies.
    pub fn standbys(&self) -> Option<u32> {
        self.standbys
    }

    /// The user's topics that `stage` writes, each once, the dead-letter topic included.
    pub fn outputs(&self, stage: &Name) -> impl Iterator<Item = &Output> + use<'_> {
        self.stages.get(stage).into_iter().flat_map(|stage| &stage.targets).filter_map(|target| match target {
            Target::Topic(output) => Some(output),
            Target::Repartition(_) => None,
        })
    }

    /// The encoding with which a `topic_from` would write `topic`, if the `allow` pattern of one matches it.
    pub fn routed_encoding(&self, topic: &Topic) -> Option<&TopicEncoding> {
        self.dynamic_outputs.iter().find(|output| output.allow.is_match(topic.as_str())).map(|output| &output.encoding)
    }

    pub fn links(&self) -> PlanLinks<'_> {
        PlanLinks::of(&self.stages)
    }

    pub fn stage(&self, name: &Name) -> Option<&Arc<Stage>> {
        self.stages.get(name)
    }

    /// The sources and tables, except tables from files. If this topology writes the topic of a source, that source
    /// comes after the sources that feed the topic.
    pub fn sources(&self) -> &[Arc<SourcePlan>] {
        &self.sources
    }

    /// Refuses partition counts with which a join or a lookup would miss matches.
    pub fn check_copartitioning(&self, sizing: &Sizing) -> std::result::Result<(), String> {
        self.copartition_checks.iter().try_for_each(|check| check.check(&self.layout, sizing))
    }

    /// Which inputs must wait until a table is loaded.
    pub fn loading(&self) -> &LoadOrder {
        &self.loading
    }

    /// The inputs of each step that takes its records in event-time order.
    pub fn upstreams(&self) -> &[OrderedStepInputs] {
        &self.upstreams
    }

    /// The inputs of all sources and tables, in the order of their [ranks](Self::rank_of).
    pub fn ranked_inputs(&self) -> BTreeSet<&Input> {
        self.sources.iter().flat_map(|source| &source.inputs).collect()
    }

    /// The position of a source's `input` among all such inputs. Its records have that number as their
    /// [`OrderKey::topic`](anabranch_types::OrderKey::topic).
    pub fn rank_of(&self, input: &Input) -> u32 {
        self.ranked_inputs().range::<&Input, _>(..input).count() as u32
    }

    pub fn globals(&self) -> &[Arc<GlobalSpec>] {
        &self.globals
    }

    /// The table `name`, if every instance holds a full copy of it.
    pub fn shared(&self, name: &Name) -> Option<&ReplicatedTable> {
        self.shared.get(name)
    }

    /// The state that stores the rows of `source`, if that is a table which is stored in partitions.
    pub fn table_state(&self, source: &Name) -> Option<&TableState> {
        self.table_states.get(source)
    }

    /// The values that must be removed from any message about a record.
    pub fn secrets(&self) -> &Arc<Secrets> {
        &self.secrets
    }

    pub fn compression(&self) -> Compression {
        self.compression
    }

    pub fn max_records_per_second(&self) -> Option<u32> {
        self.max_records_per_second
    }
}
