//! A definition, compiled into immutable stages and their digests.
//!
//! Flows become one graph of operators. It is cut only where a step needs its records placed by a key that they are
//! not placed by, and each connected piece is a stage. Stages, state and internal topics are named after sources and
//! step ids, so adding, moving or changing stateless steps changes the revision but not the layout. Whatever can be
//! known to be wrong without data is refused here, with its place in the file.

mod aggregate;
mod align;
mod builder;
mod call;
mod consumers;
mod cut;
mod describe;
mod edit;
mod extensions;
mod file_table;
mod files;
mod flow;
mod formats;
mod graph;
mod join;
mod keyed;
mod loading;
mod lookup;
mod lower;
mod order;
mod ordering;
mod route;
mod source;
mod stage;
mod stream;
mod table;
#[cfg(test)]
mod tests;
mod topology;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use edit::{Baseline, EditPlan, Fate, StepPlan};
pub use extensions::{Extensions, Function};
pub use files::{Read, read_files, text_of};
pub use formats::{Encoding, codec, key_codec};
pub use graph::{Graph, GraphEdge, GraphNode};
pub use loading::Loading;
pub use ordering::Upstream;
pub use stage::{Inlet, Output, PortPlan, SourcePlan, Stage, Target};
pub use table::{Shared, TableState};
pub use topology::Topology;

use crate::definition::{self, Definition, Diagnostic, Origin};
use crate::expr::Secrets;
use crate::operator::table::GlobalSpec;
use align::Alignment;
use anabranch_types::batch::Compression;
use anabranch_types::{Description, Input, Layout, LayoutId, Name, Revision, Sizing, Topic, digest_of};
use builder::Builder;
use order::Part;
use route::Routed;

type Result<T> = std::result::Result<T, Diagnostic>;

pub struct Plan {
    layout: Arc<Layout>,
    layout_id: LayoutId,
    revision: Revision,
    description: Arc<Description>,
    allows_state_loss: bool,
    standbys: Option<u32>,
    stages: BTreeMap<Name, Arc<Stage>>,
    sources: Vec<Arc<SourcePlan>>,
    alignments: Vec<Alignment>,
    loading: Loading,
    upstreams: Vec<Upstream>,
    globals: Vec<Arc<GlobalSpec>>,
    table_states: BTreeMap<Name, TableState>,
    shared: BTreeMap<Name, Shared>,
    routed: Vec<Routed>,
    compression: Compression,
    secrets: Arc<Secrets>,
    max_records_per_second: Option<u32>,
}

impl Plan {
    /// Gives the plan and its warnings, or the first mistake.
    pub fn compile(definition: &Definition, extensions: &Extensions) -> Result<(Self, Vec<Diagnostic>)> {
        let settings = &definition.settings;
        let mut builder = Builder::new(definition, extensions)?;
        let mut sources = Vec::new();
        for part in order::sort(definition)? {
            match part {
                Part::Source(source) => match &source.origin.value {
                    Origin::File(path) => builder.file_table(source, path)?,
                    _ => sources.push(builder.source(source)?),
                },
                Part::Flow(flow) => builder.flow(flow)?,
            }
        }
        let loading = Loading::of(&builder.graph, &builder.lookups, builder.looked_up_in_place);
        let (layout, stages, upstreams) = cut::into_stages(definition, builder.graph, &builder.lookups);
        let (layout_id, revision) = (layout.id(), revision(definition));
        let plan = Self {
            layout_id,
            layout: Arc::new(layout),
            revision,
            description: Arc::new(Description::new(layout_id, revision, builder.accumulators)),
            allows_state_loss: definition.on_state_loss == definition::OnStateLoss::Allow,
            standbys: settings.standbys.map(|count| count.value),
            stages,
            sources,
            routed: builder.routed,
            alignments: builder.alignments,
            loading,
            upstreams,
            globals: builder.globals,
            table_states: builder.table_states,
            secrets: Arc::new(builder.scope.secrets()),
            shared: builder.shared,
            compression: match settings.compression {
                definition::Compression::None => Compression::None,
                definition::Compression::Gzip => Compression::Gzip,
                definition::Compression::Snappy => Compression::Snappy,
                definition::Compression::Lz4 => Compression::Lz4,
                definition::Compression::Zstd => Compression::Zstd,
            },
            max_records_per_second: settings.max_records_per_second.map(|rate| rate.value),
        };
        Ok((plan, [builder.warnings, order::unused(definition)].concat()))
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

    /// With none, the instance's own setting applies.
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

    /// How a `topic_from` would write `topic`, if any allows it.
    pub fn routed_encoding(&self, topic: &Topic) -> Option<&Encoding> {
        self.routed.iter().find(|routed| routed.allow.is_match(topic.as_str())).map(|routed| &routed.encoding)
    }

    pub fn stage(&self, name: &Name) -> Option<&Arc<Stage>> {
        self.stages.get(name)
    }

    /// A source comes after those whose flows write its topic.
    pub fn sources(&self) -> &[Arc<SourcePlan>] {
        &self.sources
    }

    /// Refuses partition counts with which a join would miss matches.
    pub fn check_alignment(&self, sizing: &Sizing) -> std::result::Result<(), String> {
        self.alignments.iter().try_for_each(|alignment| alignment.check(&self.layout, sizing))
    }

    pub fn loading(&self) -> &Loading {
        &self.loading
    }

    /// What feeds each step that depends on order.
    pub fn upstreams(&self) -> &[Upstream] {
        &self.upstreams
    }

    /// What its sources and tables read, in the order of their [ranks](Self::rank_of).
    pub fn ranked_inputs(&self) -> BTreeSet<&Input> {
        self.sources.iter().flat_map(|source| &source.inputs).collect()
    }

    /// The [`OrderKey::topic`](anabranch_types::OrderKey::topic) of the records of a source's `input`.
    pub fn rank_of(&self, input: &Input) -> u32 {
        self.ranked_inputs().range::<&Input, _>(..input).count() as u32
    }

    pub fn globals(&self) -> &[Arc<GlobalSpec>] {
        &self.globals
    }

    /// The table `name`, if every instance holds it whole.
    pub fn shared(&self, name: &Name) -> Option<&Shared> {
        self.shared.get(name)
    }

    /// Where the rows of `source` are kept, if it is a table and they are.
    pub fn table_state(&self, source: &Name) -> Option<&TableState> {
        self.table_states.get(source)
    }

    /// What no message about a record may show.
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

/// A definition serializes without positions, description and tests, and with its variables resolved and its files read.
fn revision(definition: &Definition) -> Revision {
    Revision(digest_of(&(Description::DIGEST_VERSION, definition)))
}
