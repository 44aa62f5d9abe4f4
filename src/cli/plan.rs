//! `anabranch plan`

use std::path::PathBuf;

use anabranch::{EditPlan, StepPlan};

use super::failure::{Failure, Outcome};
use super::output::Output;
use super::remote::RemoteArgs;
use super::terminal::DOUBTFUL;
use super::topology_file::{self, Upload};
use super::variables::VariableArgs;

const EXAMPLES: &str = "\
Examples:
  anabranch plan revenue.yaml
  anabranch plan revenue.yaml --against deployed/revenue.yaml";

/// Show what an edit would do to a topology's state, and exit with 1 if it would be refused
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Plan {
    /// The edited file
    new: PathBuf,
    /// Compare with this file, instead of the running application (which uses its own `--var`)
    #[arg(long, env = "ANABRANCH_AGAINST", value_name = "OLD")]
    against: Option<PathBuf>,
    /// Print JSON instead of a table
    #[arg(long, env = "ANABRANCH_JSON")]
    json: bool,
    #[command(flatten)]
    variables: VariableArgs,
    #[command(flatten)]
    remote: RemoteArgs,
}

impl Plan {
    pub async fn execute(self) -> Outcome {
        let plan = match &self.against {
            Some(old) => {
                let variables = self.variables.variables()?;
                let (new, old) = (topology_file::load(&self.new, &variables)?, topology_file::load(old, &variables)?);
                self.variables.refuse_unused([new.document(), old.document()])?;
                new.plan_against(&old)
            }
            None if self.variables.is_given() => {
                return Err(Failure::usage("--var needs --against: a running application uses its own overrides"));
            }
            None => Upload::read(&self.new)?.put(&self.remote.remote()?, ("dry_run", true)).await?,
        };
        let mut output = Output::new();
        let printed = if self.json { output.json(&plan) } else { show(&plan, &mut output) }.and(output.flush());
        plan.refusal.map_or(printed, |refusal| Err(Failure::failed(refusal)))
    }
}

fn show(plan: &EditPlan, output: &mut Output) -> Outcome {
    let effect = match plan {
        EditPlan { refusal: Some(_), .. } => "would be refused",
        EditPlan { changes_nothing: true, .. } => "nothing changes",
        EditPlan { rebuilds: true, .. } => "a rebuild, while the running version goes on",
        EditPlan { rebalances: true, .. } => "a new layout, which takes one rebalance",
        _ => "takes effect in place, with no rebalance",
    };
    output.line(format_args!("{}: {effect}", plan.name))?;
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
    plan.warnings.iter().try_for_each(|warning| output.labelled(DOUBTFUL, "warning: ", warning))
}

fn row(step: &StepPlan) -> [String; 3] {
    [step.id.clone(), step.fate.to_string(), step.reason.clone().unwrap_or_default()]
}
