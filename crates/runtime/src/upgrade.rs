//! This instance's part in a rolling upgrade: the [`FormatLevel`] that its tasks write, the wait for an older member
//! that may come back, and the definitions that must wait for a higher level.
//!
//! The leader raises the level: see [`Negotiation`](anabranch_coordination::Negotiation). It does so only while no
//! member holds a task, so a task can take the level when it opens and keep it until it closes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    DefinitionChange, EventKind, EventLog, InstanceState, RuntimeContext, Status, TopologyState, TopologyStatus,
};
use anabranch_coordination::{Assignment, AssignmentTags, Catalog, Subscription, SubscriptionTags, TopologyEntry};
use anabranch_engine::plan::Plan;
use anabranch_types::{FormatLevel, Name, ReplayFacts, Request, SizedLayout, Topic, Version, judge};

const SHARING: &str = "share work with every instance";

/// The state of an upgrade, as this instance knows it. Its lock is taken after the instance state's and the catalog's.
pub struct Upgrade(Mutex<UpgradeState>);

struct UpgradeState {
    level: FormatLevel,
    older_members: OlderMembers,
    /// A new application also begins at level 1, and its rise is no news.
    has_met_older_member: bool,
    /// The definitions that wait for a higher level, each with the reason. The previous definition runs meanwhile.
    waiting: BTreeMap<Name, (Arc<Plan>, String)>,
    /// The current definitions whose layouts have yet to get the ids of the level that judges logic. Below that level
    /// these are all, and from then on only the outdated ones.
    held: BTreeMap<Name, Arc<Plan>>,
}

/// Whether members of an earlier release share the group. The level cannot fall, so it must not rise while the last
/// of them is only restarting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OlderMembers {
    /// This instance has never seen one, or has waited long enough.
    Gone,
    Present,
    ExpectedUntil(Instant),
}

impl OlderMembers {
    fn after_round(self, are_present: bool, now: Instant, wait: Duration) -> Self {
        match self {
            _ if are_present => Self::Present,
            Self::Present => Self::ExpectedUntil(now + wait),
            unchanged => unchanged,
        }
    }
}

impl Upgrade {
    pub(super) fn new(level: FormatLevel) -> Self {
        Self(Mutex::new(UpgradeState {
            level,
            older_members: OlderMembers::Gone,
            has_met_older_member: false,
            waiting: BTreeMap::new(),
            held: BTreeMap::new(),
        }))
    }

    /// The application's level, as of this instance's last assignment.
    pub fn level(&self) -> FormatLevel {
        self.0.lock().level
    }

    pub(super) fn subscription_tags(&self) -> SubscriptionTags {
        let expects_older_member = self.0.lock().older_members != OlderMembers::Gone;
        SubscriptionTags { known_level: FormatLevel::LATEST, expects_older_member }
    }

    /// Returns the changes that may take effect now, with the layouts of the present level, and keeps the definitions that need a higher level.
    pub(super) fn admit(
        &self,
        changes: Vec<DefinitionChange>,
        catalog: &Catalog,
        event_log: &EventLog,
    ) -> Vec<DefinitionChange> {
        let mut state = self.0.lock();
        // An application that has never run gets the latest level in its first round.
        let level =
            if catalog.roster().is_empty() { FormatLevel::LATEST } else { state.level.max(catalog.format_level()) };
        let retired = |name: &Name| {
            changes.iter().find_map(|change| match change {
                DefinitionChange::Retire(plan) if plan.name() == name => Some(plan.clone()),
                _ => None,
            })
        };
        let mut admitted = Vec::new();
        for change in &changes {
            match change {
                DefinitionChange::Define(plan) => {
                    let name = plan.name();
                    state.waiting.remove(name);
                    let (held, retired) = (state.held.get(name).cloned(), retired(name));
                    let Some(reason) = reason_to_wait(plan, held.as_ref().or(retired.as_ref()), level, catalog) else {
                        admitted.push(state.define(plan, level));
                        continue;
                    };
                    event_log.emit(EventKind::Waiting, Some(name), format!("`{name}`: {reason}"));
                    state.waiting.insert(name.clone(), (plan.clone(), reason));
                    // An instance that starts with such an edit runs the definition that it had before.
                    admitted.extend(retired.filter(|_| held.is_none()).map(|plan| state.define(&plan, level)));
                }
                DefinitionChange::Outdated(plan) => {
                    state.held.insert(plan.name().clone(), plan.clone());
                    admitted.push(DefinitionChange::Define(without_logic(plan)));
                }
                DefinitionChange::Remove(name) => {
                    state.waiting.remove(name);
                    state.held.remove(name);
                    admitted.push(DefinitionChange::Remove(name.clone()));
                }
                DefinitionChange::Retire(plan) => {
                    let is_running = catalog.entry(plan.name()).is_some_and(|entry| entry.layout == plan.layout_id());
                    admitted.push(DefinitionChange::Retire(if is_running {
                        plan.clone()
                    } else {
                        without_logic(plan)
                    }));
                }
            }
        }
        admitted
    }

    /// Each topology whose definition waits for a higher level, with the reason.
    pub fn waiting(&self) -> BTreeMap<Name, String> {
        self.0.lock().waiting.iter().map(|(name, (_, reason))| (name.clone(), reason.clone())).collect()
    }

    /// Adds the definitions that wait to `status`.
    pub fn explain(&self, status: &mut Status) {
        for (name, (plan, reason)) in &self.0.lock().waiting {
            match status.topologies.binary_search_by(|topology| topology.name.as_str().cmp(name.as_str())) {
                Ok(at) => status.topologies[at].reason = Some(reason.clone()),
                Err(at) => status.topologies.insert(
                    at,
                    TopologyStatus {
                        name: name.to_string(),
                        state: TopologyState::Waiting,
                        revision: Some(plan.revision().to_string()),
                        layout: plan.layout_id().to_string(),
                        error: Some(reason.clone()),
                        ..TopologyStatus::default()
                    },
                ),
            }
        }
    }
}

impl UpgradeState {
    /// The change that registers `plan` in an application at `level`.
    fn define(&mut self, plan: &Arc<Plan>, level: FormatLevel) -> DefinitionChange {
        if self.level.judges_logic() {
            self.held.remove(plan.name());
        } else {
            self.held.insert(plan.name().clone(), plan.clone());
        }
        DefinitionChange::Define(if level.judges_logic() { plan.clone() } else { without_logic(plan) })
    }

    /// The definitions to register again now that the level is known: those whose layout has another id at that level,
    /// and then those that wait.
    fn redefinitions(&mut self, instance: &InstanceState, catalog: &Catalog, has_risen: bool) -> Vec<DefinitionChange> {
        let judges_logic = self.level.judges_logic();
        let has_other_id = |plan: &Plan| {
            let has_logic = instance.plan(plan.name()).is_some_and(|registered| registered.layout().logic.is_some());
            plan.layout().logic.is_some() && has_logic != judges_logic
        };
        self.held.retain(|_, plan| !judges_logic || has_other_id(plan));
        let mut plans = BTreeMap::new();
        for (name, plan) in &self.held {
            // An outdated file must stay outdated, and under a new id it would count as an edit.
            let is_outdated = catalog.entry(name).is_some_and(|entry| is_seen_only_without_logic(plan, entry));
            if has_other_id(plan) && !is_outdated && !self.waiting.contains_key(name) {
                plans.insert(name.clone(), plan.clone());
            }
        }
        if has_risen {
            plans.extend(std::mem::take(&mut self.waiting).into_iter().map(|(name, (plan, _))| (name, plan)));
        }
        plans.into_values().map(DefinitionChange::Define).collect()
    }
}

impl RuntimeContext {
    /// E6, B8: whether the application had moved on from `plan` before its format level rose. The leader knows such a
    /// file only by its layout's id of level 1, and would take the new id for an edit.
    ///
    /// That id does not cover the logic. So if the topology has kept its stages, the file is known to be old only if it
    /// `is_unchanged` since release 0.1.0 saved it on this instance.
    pub fn predates_upgrade(&self, plan: &Plan, is_unchanged: bool) -> bool {
        self.catalog(|catalog| predates_upgrade(catalog, plan, is_unchanged))
    }
}

fn predates_upgrade(catalog: &Catalog, plan: &Plan, is_unchanged: bool) -> bool {
    let Some(entry) = catalog.entry(plan.name()).filter(|_| catalog.format_level().judges_logic()) else {
        return false;
    };
    let mut seen = entry.seen.iter().filter_map(|id| catalog.layout(*id));
    let has_kept_stages = seen.any(|layout| layout.logic.is_some() && layout.stages == plan.layout().stages);
    is_seen_only_without_logic(plan, entry) && (is_unchanged || !has_kept_stages && entry.target.is_some())
}

/// Whether `plan` is not what the topology should run, and the leader has seen its layout only under the id of level 1.
fn is_seen_only_without_logic(plan: &Plan, entry: &TopologyEntry) -> bool {
    !plan.has_layout(entry.wanted())
        && !entry.seen.contains(&plan.layout_id())
        && entry.seen.iter().any(|id| plan.has_layout(*id))
}

fn without_logic(plan: &Arc<Plan>) -> Arc<Plan> {
    // The definition has compiled once, so only a processor that is set up differently each time could fail now.
    plan.without_logic().unwrap_or_else(|_| plan.clone())
}

/// Why `plan` cannot run in an application at `level`, if it cannot. `last` is what this instance had before.
fn reason_to_wait(plan: &Plan, last: Option<&Arc<Plan>>, level: FormatLevel, catalog: &Catalog) -> Option<String> {
    if level == FormatLevel::LATEST {
        return None;
    }
    let entry = catalog.entry(plan.name());
    let running = entry.and_then(|entry| catalog.layout(entry.layout));
    let repartitioned = running.and_then(|running| running.step_repartitioned_in(plan.layout()));
    let cause = if let Some(option) = plan.option_unknown_at(level) {
        format!("does not know {option}")
    } else if let Some(step) = repartitioned.filter(|_| !level.keeps_state_when_repartitioned()) {
        format!("would delete the state of `{step}`, which the edit repartitions")
    } else if !level.judges_logic() && needs_judged_logic(plan, last, entry?, catalog)? {
        "cannot rebuild, or keep the state of a removed step".to_owned()
    } else {
        return None;
    };
    let revision = plan.revision();
    Some(format!(
        "revision {revision} waits until every instance is upgraded and one park timeout has passed, because the earlier \
         release {cause}"
    ))
}

/// Whether release 0.1.0 would do something else with the edit to `plan` than this release does.
fn needs_judged_logic(plan: &Plan, last: Option<&Arc<Plan>>, entry: &TopologyEntry, catalog: &Catalog) -> Option<bool> {
    // A file that the application is changing to, or has moved on from, is no edit.
    let is_known = !plan.has_layout(entry.layout) && entry.seen.iter().any(|id| plan.has_layout(*id));
    if is_known && (last.is_none() || plan.has_layout(entry.wanted())) {
        return Some(false);
    }
    // An instance of 0.1.0 may have replaced the description in the catalog with one that has no logic.
    let own = last.filter(|last| last.has_layout(entry.layout)).map(|last| last.description());
    let description = own.or(catalog.description(entry.layout)).map(|description| &**description);
    let old = Version { sized: catalog.running(entry)?, description };
    let count = |topic: &Topic| Some(entry.sizing.topics.get(topic).copied().unwrap_or(1));
    let sizing = &old.sized.size_next(plan.layout(), count).ok()?;
    let new = Version { sized: SizedLayout { layout: plan.layout(), sizing }, description: Some(plan.description()) };
    let verdict = judge(old, new, &ReplayFacts::default(), Request::Edit);
    let lost = old.sized.diff(new.sized).lost;
    let loses_more = verdict.lost.keys().any(|step| !lost.contains_key(step));
    Some(verdict.scope.is_some() || loses_more || !verdict.retained.is_empty() && !plan.allows_state_loss())
}

/// Learns the level from a round, and returns the assignment to act on. The catalog must have been read as far as
/// `assignment` asks.
pub fn on_assignment(
    context: &RuntimeContext,
    subscription: &Subscription,
    assignment: Assignment,
    tags: AssignmentTags,
) -> Assignment {
    let recorded = context.catalog(Catalog::format_level);
    if assignment.is_from_before_restart(subscription) && recorded < FormatLevel::LATEST {
        // The restart may have been the upgrade of the last older instance, which only a new round can show. An empty
        // assignment that answers nothing makes the member rejoin.
        return Assignment::default();
    }
    if tags.oldest_level < recorded {
        let cause = format!(
            "one runs an earlier release that cannot read {recorded}, so it gets no tasks; upgrade it or stop it"
        );
        context.event_log.trouble(SHARING, cause);
    } else {
        context.event_log.recovered(SHARING);
    }

    // The instance state stays locked, so that a definition which is released here cannot overtake a newer one.
    context.instance.update(|instance| {
        let changes = {
            let catalog = context.catalog.view.table();
            let mut state = context.upgrade.0.lock();
            let are_present = (recorded..FormatLevel::LATEST).contains(&tags.oldest_level);
            if are_present && state.older_members == OlderMembers::Gone {
                tracing::info!(target: "anabranch::runtime::upgrade", "keeping {recorded}, since an earlier release is in the group");
            }
            state.has_met_older_member |= are_present;
            state.older_members =
                state.older_members.after_round(are_present, Instant::now(), context.config.park_timeout);
            let has_risen = recorded > state.level;
            if has_risen && state.has_met_older_member {
                tracing::info!(target: "anabranch::runtime::upgrade", "the upgrade is complete: writing {recorded} from now on");
            }
            state.level = state.level.max(recorded);
            if catalog.roster().is_empty() { Vec::new() } else { state.redefinitions(instance, &catalog, has_risen) }
        };
        if !changes.is_empty() {
            context.apply_definitions(instance, changes);
        }
    });
    assignment
}

/// Starts a round when the wait for an older member has run out, so that the leader can raise the level.
pub async fn watch(context: &RuntimeContext) {
    let deadline = || match context.upgrade.0.lock().older_members {
        OlderMembers::ExpectedUntil(deadline) => Some(deadline),
        OlderMembers::Gone | OlderMembers::Present => None,
    };
    loop {
        let awaited = context.instance.until(|_| deadline()).await;
        tokio::time::sleep_until(awaited).await;
        context.instance.update(|instance| {
            // An older member may have come back meanwhile.
            if deadline() == Some(awaited) {
                context.upgrade.0.lock().older_members = OlderMembers::Gone;
                tracing::info!(target: "anabranch::runtime::upgrade", "the earlier release has left the group, so the format level can rise");
                instance.start_round();
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use anabranch_coordination::{CatalogChange, Peer, TopologyIndex};
    use anabranch_engine::plan::Topology;
    use anabranch_log::clock::WallClock;
    use anabranch_types::ProcessId;

    #[test]
    fn the_wait_for_an_older_member_starts_anew_each_time_that_it_leaves() {
        let (start, wait) = (Instant::now(), Duration::from_secs(30));
        let mut members = OlderMembers::Gone;
        let mut round = |are_present, seconds| {
            members = members.after_round(are_present, start + Duration::from_secs(seconds), wait);
            members
        };
        assert_eq!(round(false, 0), OlderMembers::Gone);
        assert_eq!(round(true, 0), OlderMembers::Present);
        assert_eq!(round(false, 0), OlderMembers::ExpectedUntil(start + wait));
        assert_eq!(round(false, 10), OlderMembers::ExpectedUntil(start + wait));
        assert_eq!(round(true, 20), OlderMembers::Present);
        assert_eq!(round(false, 30), OlderMembers::ExpectedUntil(start + 2 * wait));
    }

    #[test]
    fn a_definition_that_the_earlier_release_rejects_waits_until_another_replaces_it() {
        let define = |to: &str| {
            let text = format!("{{name: t, sources: {{in: {{topic: in}}}}, flows: {{f: {{from: in, to: {to}}}}}}}");
            vec![DefinitionChange::Define(Topology::from_yaml(&text).unwrap().plan().clone())]
        };
        let (retained, event_log) = ("{topic: out, retention: 7d}", EventLog::new(WallClock::System));
        let (upgrade, mut catalog) = (Upgrade::new(FormatLevel::V1), Catalog::default());
        assert_eq!(upgrade.admit(define(retained), &catalog, &event_log).len(), 1, "the application is new");

        catalog.apply(CatalogChange::Roster([(ProcessId(1), Peer::default())].into()));
        assert_eq!(Upgrade::new(FormatLevel::V2).admit(define(retained), &catalog, &event_log).len(), 1);
        assert!(upgrade.admit(define(retained), &catalog, &event_log).is_empty());
        assert!(upgrade.waiting()[&Name::new("t")].ends_with("does not know the `retention` of topic `out`"));
        assert_eq!(upgrade.admit(define("out"), &catalog, &event_log).len(), 1);
        assert!(upgrade.waiting().is_empty());
    }

    #[test]
    fn the_first_level_gets_layouts_without_logic_and_an_edit_that_needs_a_rebuild_waits() {
        let plan = |steps: &str| {
            let flow = format!("{{from: in, to: out, steps: [{steps}]}}");
            let text = format!("{{name: t, sources: {{in: {{topic: in}}}}, flows: {{f: {flow}}}}}");
            Topology::from_yaml(&text).unwrap().plan().clone()
        };
        let sum = "aggregate: {id: n, fields: {n: sum(value.a)}}";
        let (running, mut catalog) = (plan(sum).without_logic().unwrap(), Catalog::default());
        let sizing = running.layout().size(|_| Some(1)).unwrap();
        let entry = TopologyEntry::new(Name::new("t"), 1, TopologyIndex(0), running.layout_id(), sizing);
        catalog.apply(CatalogChange::Roster([(ProcessId(1), Peer::default())].into()));
        catalog.apply(CatalogChange::Layout(running.layout().clone()));
        catalog.apply(CatalogChange::Description(running.description().clone()));
        catalog.apply(CatalogChange::Topology(entry.into()));

        let (upgrade, event_log) = (Upgrade::new(FormatLevel::V1), EventLog::new(WallClock::System));
        let admit = |steps: &str| upgrade.admit(vec![DefinitionChange::Define(plan(steps))], &catalog, &event_log);
        let admitted = admit(&format!("filter: value.a > 0, {sum}"));
        assert!(matches!(&admitted[..], [DefinitionChange::Define(plan)] if plan.layout() == running.layout()));
        for steps in [sum.replace("value.a", "value.b"), format!("{sum}, map: value.n"), String::new()] {
            assert!(admit(&steps).is_empty(), "{steps}");
            assert!(upgrade.waiting()[&Name::new("t")].contains("cannot rebuild"), "{steps}");
        }
    }

    #[test]
    fn b8_a_file_from_before_the_upgrade_is_outdated_and_no_edit() {
        let plan = |by: &str, field: &str| {
            let flow =
                format!("{{from: in, to: out, steps: [aggregate: {{id: n, by: {by}, fields: {{n: {field}}}}}]}}");
            let text = format!("{{name: t, sources: {{in: {{topic: in}}}}, flows: {{f: {flow}}}}}");
            Topology::from_yaml(&text).unwrap().plan().clone()
        };
        // Under release 0.1.0, one edit changed the stages and a later one only the field.
        let (first, second, running) =
            (plan("key", "count()"), plan("value.a", "count()"), plan("value.a", "max(value.b)"));
        let (mut catalog, sizing) = (Catalog::default(), running.layout().size(|_| Some(1)).unwrap());
        let mut entry = TopologyEntry::new(Name::new("t"), 1, TopologyIndex(0), running.layout_id(), sizing);
        entry.target = Some(Vec::new());
        for seen in [without_logic(&first), without_logic(&second), running.clone()] {
            entry.seen.insert(seen.layout_id());
            catalog.apply(CatalogChange::Layout(seen.layout().clone()));
        }
        catalog.apply(CatalogChange::Topology(entry.into()));
        catalog.apply(CatalogChange::FormatLevel(FormatLevel::V2));

        let predates = |plan: &Plan| [false, true].map(|is_unchanged| predates_upgrade(&catalog, plan, is_unchanged));
        assert_eq!(predates(&first), [true, true]);
        assert_eq!(predates(&second), [false, true], "a new file with this text would be an edit");
        assert_eq!(predates(&running), [false, false]);
        assert_eq!(predates(&plan("value.c", "count()")), [false, false]);

        let (changes, event_log) = (vec![DefinitionChange::Outdated(second.clone())], EventLog::new(WallClock::System));
        let admitted = Upgrade::new(FormatLevel::V2).admit(changes, &catalog, &event_log);
        let seen = &catalog.entry(second.name()).unwrap().seen;
        assert!(matches!(&admitted[..], [DefinitionChange::Define(plan)] if seen.contains(&plan.layout_id())));
    }

    #[test]
    fn an_edit_waits_if_only_this_release_would_keep_its_state() {
        let layout = |options: &str| {
            let flow = "{from: in, steps: [aggregate: {id: n, fields: {n: count()}}]}";
            let text = format!("{{name: t, sources: {{in: {{topic: in, {options}}}}}, flows: {{f: {flow}}}}}");
            Topology::from_yaml(&text).unwrap().plan().layout().clone()
        };
        let running = layout("");
        assert_eq!(running.step_repartitioned_in(&layout("repartition: true")), Some(&Name::new("n")));
        assert_eq!(running.step_repartitioned_in(&layout("start: latest")), None);
        assert_eq!(running.step_repartitioned_in(&layout("key: value.id")), None);
    }
}
