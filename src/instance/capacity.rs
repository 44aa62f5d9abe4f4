//! Whether the group has the capacity for more tasks. All its members' messages must fit in one record on the broker.

use std::collections::BTreeMap;

use anabranch_coordination::{Catalog, Growth, MAX_GROUP_BYTES, MAX_RECORD_BYTES, group_bytes};
use anabranch_engine::plan::{Plan, Topology};
use anabranch_runtime::RuntimeContext;
use anabranch_types::{Name, Topic};

/// If the group could carry topics with this many partitions, the log is not asked for the real counts.
const MOST_PARTITIONS: u32 = 10_000;

/// The group's load, including the topologies that this instance has accepted and the leader has yet to place. Counting
/// those makes the limit the same whether files arrive together or one by one.
#[derive(Default)]
pub struct GroupCapacity {
    /// What each accepted but unplaced topology adds.
    reserved: BTreeMap<Name, Growth>,
    /// The partition count of each topic. None if the group is too far from its limit for the counts to matter.
    partitions: Option<BTreeMap<Topic, u32>>,
}

impl GroupCapacity {
    /// Measures the capacity for `candidates`, on an instance that already has the topologies that `held` returns.
    pub async fn measure(
        context: &RuntimeContext,
        held: impl FnOnce() -> Vec<Topology>,
        candidates: &[&Topology],
    ) -> Self {
        let is_unplaced = |topology: &&Topology| context.catalog(|catalog| !is_placed(catalog, topology.plan()));
        let mut unplaced: Vec<_> = candidates.iter().copied().filter(is_unplaced).collect();
        if unplaced.is_empty() {
            return Self::default();
        }
        let held = held();
        unplaced.extend(held.iter().filter(is_unplaced));
        let is_far_from_limit = context.catalog(|catalog| {
            let widest = unplaced.iter().map(|topology| growth(context, catalog, topology.plan(), |_| MOST_PARTITIONS));
            group_bytes(catalog, context.config.standbys, widest.sum()) <= MAX_GROUP_BYTES
        });
        if is_far_from_limit {
            return Self::default();
        }
        let plans: Vec<&Plan> = unplaced.iter().map(|topology| &**topology.plan()).collect();
        let partitions = context.partition_counts(plans).await;
        let mut capacity = Self { reserved: BTreeMap::new(), partitions: Some(partitions) };
        held.iter().for_each(|topology| capacity.reserve(context, topology.plan()));
        capacity
    }

    /// Why the group cannot carry `plan`, if it cannot.
    pub fn refusal(&self, context: &RuntimeContext, plan: &Plan) -> Option<String> {
        let own = self.growth_by(context, plan).filter(|own| own.tasks > 0)?;
        let others: Growth = self.reserved.iter().filter(|(name, _)| *name != plan.name()).map(|(_, it)| *it).sum();
        context.catalog(|catalog| {
            let bytes = |growth| group_bytes(catalog, context.config.standbys, growth);
            if bytes(others) <= MAX_GROUP_BYTES && bytes([others, own].into_iter().sum()) <= MAX_RECORD_BYTES {
                return None;
            }
            let placed = || catalog.entries().filter(|entry| entry.target.is_some());
            let tasks = others.tasks + placed().map(|entry| entry.placements().count()).sum::<usize>();
            let (topologies, instances) = (others.topologies + placed().count(), catalog.roster().len().max(1));
            Some(format!(
                "the application has {topologies} topologies with {tasks} tasks on {instances} instances, and with {} \
                 more tasks the group's messages would outgrow 1 MiB; run further topologies under another `--app`",
                own.tasks
            ))
        })
    }

    /// Counts `plan` against the candidates that follow it.
    pub fn reserve(&mut self, context: &RuntimeContext, plan: &Plan) {
        if let Some(growth) = self.growth_by(context, plan) {
            self.reserved.insert(plan.name().clone(), growth);
        }
    }

    fn growth_by(&self, context: &RuntimeContext, plan: &Plan) -> Option<Growth> {
        let partitions = self.partitions.as_ref()?;
        // A topic that does not exist yet has at least one.
        Some(
            context
                .catalog(|catalog| growth(context, catalog, plan, |topic| partitions.get(topic).copied().unwrap_or(1))),
        )
    }
}

fn is_placed(catalog: &Catalog, plan: &Plan) -> bool {
    catalog.entry(plan.name()).is_some_and(|entry| entry.target.is_some() && plan.has_layout(entry.wanted()))
}

/// What `plan` adds to the tasks that are placed under its name.
fn growth(context: &RuntimeContext, catalog: &Catalog, plan: &Plan, partitions: impl Fn(&Topic) -> u32) -> Growth {
    if is_placed(catalog, plan) {
        return Growth::default();
    }
    let placed = catalog.entry(plan.name()).map_or(0, |entry| entry.placements().count());
    let sizing = plan.layout().size(|topic| Some(partitions(topic))).unwrap_or_default();
    let tasks = sizing.tasks.values().map(|count| *count as usize).sum::<usize>().saturating_sub(placed);
    let standbys = plan.standbys().unwrap_or(0).max(context.config.standbys) as usize;
    let copies = tasks * (1 + standbys).min(catalog.roster().len().max(1));
    Growth { topologies: usize::from(placed == 0), tasks, copies }
}
