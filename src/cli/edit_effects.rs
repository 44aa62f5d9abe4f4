//! What an edit does, in words: beforehand for `plan`, and afterwards for `add` and `rollback`.

use anabranch::{EditPlan, Fate, StepPlan};

use super::failure::Outcome;
use super::output::Output;
use super::terminal::DOUBTFUL;

/// Such as "revenue: nothing changes".
pub fn headline(plan: &EditPlan) -> String {
    let effect = match plan {
        EditPlan { refusal: Some(_), .. } => "would be refused",
        EditPlan { changes_nothing: true, .. } => "nothing changes",
        EditPlan { rebuilds: true, .. } => "a rebuild, while the running version goes on",
        EditPlan { rebalances: true, .. } if plan.cases.is_empty() => "a new topology, which takes one rebalance",
        EditPlan { rebalances: true, .. } => "a new layout, which takes one rebalance",
        _ => "takes effect in place, with no rebalance",
    };
    format!("{}: {effect}", plan.name)
}

pub fn show_planned(plan: &EditPlan, output: &mut Output) -> Outcome {
    output.line(headline(plan))?;
    show_details(plan, output)
}

/// For an edit that has been saved. It prints nothing if the edit simply goes on with the state that there is.
pub fn show_made(plan: &EditPlan, output: &mut Output) -> Outcome {
    let touches_state = plan.steps.iter().any(|step| !matches!(step.fate, Fate::Kept | Fate::New));
    if plan.changes_nothing || plan.refusal.is_some() {
        return Ok(());
    }
    if plan.rebuilds {
        let name = &plan.name;
        output.line(format_args!(
            "this starts a rebuild, while the running version goes on; `anabranch status {name}` shows its progress"
        ))?;
    }
    match plan.rebuilds || touches_state || plan.renames.is_some() {
        true => show_details(plan, output),
        false => show_warnings(plan, output),
    }
}

fn show_details(plan: &EditPlan, output: &mut Output) -> Outcome {
    if let Some(old) = &plan.renames {
        output.line(format_args!("it takes over the state and progress of `{old}`"))?;
    }
    for case in plan.cases.iter().filter(|_| !plan.changes_nothing) {
        output.line(format_args!("the edit {case}"))?;
    }
    if !plan.steps.is_empty() && !plan.changes_nothing {
        output.line("")?;
        output.table(["STEP", "STATE", "WHY"], &plan.steps.iter().map(row).collect::<Vec<_>>())?;
    }
    if plan.rebuilds && plan.refusal.is_none() {
        output.line("")?;
        match plan.reads.is_empty() {
            true => output.line("reads no input again, only the stored rows")?,
            false => output.line(format_args!("reads again: {}", plan.reads.join(", ")))?,
        }
        if !plan.publishes.is_empty() {
            output.line(format_args!("writes the difference to: {}", plan.publishes.join(", ")))?;
        }
    }
    for id in plan.drains.iter().filter(|_| plan.refusal.is_none() && !plan.rebuilds) {
        output.line(format_args!("the repartition topic of `{id}` is drained first"))?;
    }
    show_warnings(plan, output)
}

fn show_warnings(plan: &EditPlan, output: &mut Output) -> Outcome {
    plan.warnings.iter().try_for_each(|warning| output.labelled(DOUBTFUL, "warning: ", warning))
}

fn row(step: &StepPlan) -> [String; 3] {
    [step.id.clone(), step.fate.to_string(), step.reason.clone().unwrap_or_default()]
}
