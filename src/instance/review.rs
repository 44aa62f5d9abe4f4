//! Checks a definition against what the catalog has under its name, and predicts what the edit would do.

use super::capacity::GroupCapacity;
use super::{Error, ErrorKind, Result};
use anabranch_engine::plan::{EditPlan, Topology};
use anabranch_runtime::RuntimeContext;

/// E9: refuses `new` if the edit cannot be carried out as its file asks, or if the group has no capacity for it. `last`
/// is what this instance had under the same name.
pub async fn admit(
    context: &RuntimeContext,
    capacity: &mut GroupCapacity,
    last: Option<&Topology>,
    new: &Topology,
) -> Result<()> {
    if last.is_some_and(|last| last.plan().revision() == new.plan().revision()) {
        return Ok(());
    }
    let plan = review(context, capacity, last, new).await;
    if let Some(refusal) = plan.refusal {
        return Err(Error::new(ErrorKind::Refused, refusal));
    }
    let name = new.plan().name();
    let was_here = context.instance.lock().members.registry().has_retired(name);
    let is_removed =
        context.catalog(|catalog| catalog.entry(name).is_some_and(|entry| was_here || entry.target.is_none()));
    if last.is_none() && is_removed && plan.renames.is_none() {
        tracing::info!(
            "`{name}` resumes the removed topology of that name, with its state and progress; to start afresh, remove \
             it and run `anabranch purge {name}`"
        );
    }
    plan.warnings.iter().for_each(|warning| tracing::warn!("`{name}`: {warning}"));
    capacity.reserve(context, new.plan());
    Ok(())
}

/// What replacing `last` by `new` would do. It changes nothing.
pub async fn review(
    context: &RuntimeContext,
    capacity: &GroupCapacity,
    last: Option<&Topology>,
    new: &Topology,
) -> EditPlan {
    let (plan, name) = (new.plan(), new.plan().name());
    let mut edit = context.plan_edit(plan).await;
    let (had_it, is_parked) = {
        let members = &context.instance.lock().members;
        (last.is_some() || members.registry().has_retired(name), members.parked().expects(plan.layout_id()))
    };

    // A layout that the application has moved on from, on an instance that did not have the topology, is a stale file
    // and not an edit.
    let is_stale = context.catalog(|catalog| {
        let level = catalog.format_level();
        let is_own = |id| id == plan.layout_id() || !level.judges_logic() && plan.has_layout(id);
        let entry = catalog.entry(name).filter(|entry| entry.next.as_ref().is_none_or(|next| next.wipe.is_none()));
        entry.is_some_and(|entry| {
            !is_own(entry.wanted()) && entry.seen.iter().any(|id| is_own(*id)) && entry.target.is_some()
        })
    });
    if !had_it && (is_stale || context.predates_upgrade(plan, false)) {
        edit = EditPlan::outdated(plan);
    }
    let is_same_layout = last.is_some_and(|last| last.plan().layout_id() == plan.layout_id());
    if !is_same_layout && edit.refusal.is_none() {
        edit.refusal = capacity.refusal(context, plan);
    }
    edit.rebalances = !is_same_layout && !is_parked;
    edit.changes_nothing = last.is_some_and(|last| last.plan().revision() == plan.revision());
    edit
}
