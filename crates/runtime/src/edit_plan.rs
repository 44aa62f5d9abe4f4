//! Predicts what the leader would do with a definition, from the catalog and the log. It changes nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::RuntimeContext;
use super::replay_facts::recorded_facts;
use anabranch_coordination::{Catalog, TopologyEntry};
use anabranch_engine::plan::{EditBaseline, EditCase, EditPlan, Plan};
use anabranch_types::{Name, ReplayFacts, SizedLayout, Topic, Version, refuse_copy};

/// How long a check waits for the log. After that the cached catalog has to do, as an edit may be what ends the outage.
pub const LOG_TIMEOUT: Duration = Duration::from_secs(1);

/// The same for the facts about the input, which take several requests.
const FACTS_TIMEOUT: Duration = Duration::from_secs(5);

impl RuntimeContext {
    /// What would happen if this instance defined `plan`.
    pub async fn plan_edit(&self, plan: &Plan) -> EditPlan {
        if self.catalog(|catalog| predecessor(catalog, plan).is_some()) || plan.description().renamed_from().is_some() {
            let _ = timeout(LOG_TIMEOUT, self.refresh_catalog()).await;
        }
        let Some(entry) = self.catalog(|catalog| predecessor(catalog, plan).cloned()) else {
            return self.catalog(|catalog| plan_addition(catalog, plan));
        };
        let counts = match entry.layout == plan.layout_id() {
            true => BTreeMap::new(),
            false => self.partition_counts([plan]).await,
        };

        // Most edits read no input again, and so need not ask the log what is left of it.
        let recorded = self.catalog(|catalog| recorded_facts(catalog, &entry));
        let mut edit = self.catalog(|catalog| plan_change(catalog, &entry, plan, &counts, &recorded));
        if edit.reads.is_empty() && !edit.cases.contains(&EditCase::Return) {
            return edit;
        }
        match timeout(FACTS_TIMEOUT, self.replay_facts_with(&entry.name, Some(plan))).await {
            Ok(Ok(facts)) => edit = self.catalog(|catalog| plan_change(catalog, &entry, plan, &counts, &facts)),
            _ => edit
                .warnings
                .push("the log did not say whether all the input is still there; the leader will check".into()),
        }
        edit
    }

    /// The partition counts of the existing topics that `plans` read. Empty if the log does not answer in time.
    pub async fn partition_counts<'a>(&self, plans: impl IntoIterator<Item = &'a Plan>) -> BTreeMap<Topic, u32> {
        let mut topics: Vec<_> = plans.into_iter().flat_map(|plan| plan.layout().topics().cloned()).collect();
        topics.sort_unstable();
        topics.dedup();
        let infos = timeout(LOG_TIMEOUT, self.log.describe_topics(&topics)).await.ok().and_then(|infos| infos.ok());
        let counts = topics.into_iter().zip(infos.unwrap_or_default());
        counts.filter_map(|(topic, info)| Some((topic, info.ok()?.partitions))).collect()
    }
}

/// The topology whose state `plan` would take: the one of its name, or else the one that it is renamed from (B11).
fn predecessor<'a>(catalog: &'a Catalog, plan: &Plan) -> Option<&'a Arc<TopologyEntry>> {
    let with_state = |name: &Name| catalog.entry(name).filter(|entry| entry.renamed_to.is_none());
    with_state(plan.name()).or_else(|| with_state(plan.description().renamed_from()?))
}

/// The plan for a name that has no state.
fn plan_addition(catalog: &Catalog, plan: &Plan) -> EditPlan {
    let (mut edit, name) = (EditPlan::of(None, plan), plan.name());
    let others = catalog.entries().filter(|entry| entry.renamed_to.is_none());
    let others = others.filter_map(|entry| Some((&entry.name, &**catalog.description(entry.wanted())?)));
    edit.refusal = match catalog.entry(name).and_then(|entry| entry.renamed_to.as_ref()) {
        Some(new_name) => Some(format!(
            "`{name}` has been renamed to `{new_name}`. To take the name back, set `renamed_from: {new_name}`. To use it \
             for another topology, run `anabranch purge {name}` first"
        )),
        None => refuse_copy(plan.description(), others),
    };
    if let Some(old) = plan.description().renamed_from() {
        edit.warnings.push(format!("`renamed_from` names `{old}`, which has no state, so this starts from nothing"));
    }
    edit
}

fn plan_change(
    catalog: &Catalog,
    entry: &TopologyEntry,
    plan: &Plan,
    counts: &BTreeMap<Topic, u32>,
    facts: &ReplayFacts,
) -> EditPlan {
    let is_wiped = entry.next.as_ref().is_some_and(|next| next.wipe.is_some());
    let Some(running) = catalog.running(entry).filter(|_| !is_wiped) else { return EditPlan::of(None, plan) };

    // If the application is already changing to this definition, the leader has judged that change.
    let building = entry.rebuild.as_ref().filter(|rebuild| !rebuild.has_switched());
    let built = building.filter(|it| it.layout == plan.layout_id() && it.lineage == plan.description().lineage());
    let next = entry.next.as_ref().filter(|next| plan.has_layout(next.layout));
    let decided = next.map(|next| (next.layout, &next.sizing)).or(built.map(|it| (it.layout, &it.sizing)));
    let sized =
        decided.and_then(|(id, sizing)| Some(SizedLayout { layout: catalog.layout(id)?, sizing })).unwrap_or(running);
    let description = catalog.description(sized.layout.id()).map(|description| &**description);

    let count =
        |topic: &Topic| Some(counts.get(topic).or_else(|| sized.sizing.topics.get(topic)).copied().unwrap_or(1));
    let new_sizing = &sized.size_next(plan.layout(), count).unwrap_or_default();
    let mut edit = EditPlan::of(Some(EditBaseline { old: Version { sized, description }, new_sizing, facts }), plan);
    if edit.refusal.is_none() {
        if building.is_some() && built.is_none() {
            let effect = if edit.rebuilds { "replaces" } else { "cancels" };
            edit.warnings.push(format!("this {effect} the rebuild that is under way"));
        }
        let readers = readers_of_events(catalog, plan, &edit.publishes);
        edit.warnings.extend(readers);
    }
    edit
}

/// B6: a warning for each topology that would take the difference in one of `outputs` for events.
fn readers_of_events(catalog: &Catalog, plan: &Plan, outputs: &[String]) -> Vec<String> {
    let others = catalog.entries().filter(|entry| entry.target.is_some() && entry.name != *plan.name());
    let others = others.filter_map(|entry| Some((&entry.name, catalog.description(entry.wanted())?)));
    let mut warnings = Vec::new();
    for (name, description) in others.chain([(plan.name(), plan.description())]) {
        let topics = description.logic.iter().flat_map(|logic| &logic.event_topics);
        for topic in topics.filter(|topic| outputs.iter().any(|output| output == topic.as_str())) {
            warnings
                .push(format!("`{name}` reads `{topic}` as events, and will get one for each row that changes there"));
        }
    }
    warnings
}
