//! `anabranch plan`

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anabranch::http::Remote;
use anabranch::{Document, EditPlan, Topology, Variables};
use serde::{Deserialize, Serialize};

use super::failure::{Failure, Outcome};
use super::problem::{Problem, Severity};
use super::remote::RemoteArgs;
use super::report::{Names, Report, ReportArgs};
use super::topology_file::{self, Upload};
use super::variables::VariableArgs;
use super::wording::{counted, first_few};
use super::{DEFAULT_FOLDER, edit_effects, logging, search};

const EXAMPLES: &str = "\
Examples:
  anabranch plan revenue.yaml
  anabranch plan revenue.yaml --against deployed/revenue.yaml
  anabranch plan topologies --against main/topologies --annotate github";

/// The errors of an instance that are about one file, so that the other files can still be planned.
const ABOUT_A_FILE: [&str; 4] = ["invalid", "refused", "conflict", "too_large"];

/// Show what edits would do to the topologies' state, and exit with 1 if any would be refused
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Plan {
    /// The edited files, or folders of .yaml and .yml files
    #[arg(value_name = "PATH", default_value = DEFAULT_FOLDER)]
    paths: Vec<PathBuf>,
    /// Compare with this file or folder, instead of the running application (which uses its own `--var`)
    #[arg(long, env = "ANABRANCH_AGAINST", value_name = "OLD")]
    against: Option<PathBuf>,
    /// Send only the texts to the running application, and plan with the referenced files that it has
    #[arg(long, env = "ANABRANCH_NO_FILES")]
    no_files: bool,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    variables: VariableArgs,
    #[command(flatten)]
    remote: RemoteArgs,
}

#[derive(Default, Serialize)]
struct Summary {
    /// The plan, if the command was given just one file.
    #[serde(flatten)]
    only: Option<EditPlan>,
    /// The topologies that exist now, and have no file in the given folders.
    absent: Vec<String>,
}

#[derive(Deserialize)]
struct Listing {
    topologies: Vec<Listed>,
}

#[derive(Deserialize)]
struct Listed {
    name: String,
}

impl Plan {
    pub async fn execute(self) -> Outcome {
        let (mut report, mut summary) = (self.report.begin("plan"), Summary::default());
        let outcome = self.plan_all(&mut report, &mut summary).await;
        report.end(outcome, summary)
    }

    fn is_one_file(&self) -> bool {
        matches!(&self.paths[..], [path] if !path.is_dir())
    }

    async fn plan_all(&self, report: &mut Report, summary: &mut Summary) -> Outcome {
        let existing = match &self.against {
            Some(old) => self.against_files(old, report)?,
            None if self.variables.is_given() => {
                return Err(Failure::usage("--var needs --against: a running application uses its own overrides"));
            }
            None => self.against_application(&self.remote.remote()?, report).await?,
        };
        let failed = report.failed_files();
        if self.is_one_file() {
            summary.only.clone_from(&report.file().plan);
            return if failed == 0 { Ok(()) } else { Err(Failure::Reported) };
        }

        // A file whose name could not be read may be that of any topology.
        if self.paths.iter().any(|path| path.is_dir()) && report.files.iter().all(|file| file.name.is_some()) {
            let renamed = report.files.iter().filter_map(|file| file.plan.as_ref()?.renames.as_ref());
            let given = BTreeSet::from_iter(report.files.iter().flat_map(|file| &file.name).chain(renamed));
            summary.absent = existing.into_iter().filter(|name| !given.contains(name)).collect();
        }
        let plans = report.files.iter().filter(|file| file.ok).filter_map(|file| file.plan.as_ref());
        let (total, same) = (report.files.len(), plans.filter(|plan| plan.changes_nothing).count());
        let removal = (!summary.absent.is_empty()).then(|| {
            format!(
                "no file here defines {}; deploying only these files removes such topologies",
                first_few(&summary.absent)
            )
        });
        if let Some((removal, folder)) = removal.as_ref().zip(self.paths.iter().find(|path| path.is_dir())) {
            report.annotate(&Problem::with(folder, removal).of_severity(Severity::Warning), None);
        }
        report.text(|output| {
            removal.iter().try_for_each(|removal| output.line(removal))?;
            let (files, changed) = (counted(total as u64, "file"), total - same - failed);
            output.line(format_args!("{files}: {changed} changed, {same} unchanged, {failed} refused or invalid"))
        });
        if failed == 0 { Ok(()) } else { Err(Failure::Reported) }
    }

    /// Plans each file, and returns the names of the topologies that the instance has.
    async fn against_application(&self, remote: &Remote, report: &mut Report) -> Outcome<Vec<String>> {
        let mut names = Names::new();
        for found in search::find(&self.paths) {
            let Some(found) = report.begin_file(found) else { continue };
            let Ok(upload) = Upload::read(&found.path, self.no_files).map_err(|problem| report.tell(problem)) else {
                continue;
            };
            report.file().name = Some(upload.name.clone());
            if !report.claim_name(&found, &upload.name, &mut names) {
                continue;
            }
            match upload.plan(remote).await {
                Ok(plan) => self.show(plan, report),
                Err(error) if ABOUT_A_FILE.contains(&&*error.code) => report.tell(upload.problem(&error)),
                Err(error) => {
                    report.file().ok = false;
                    return Err(error.into());
                }
            }
        }
        if self.is_one_file() {
            return Ok(Vec::new());
        }
        let listing: Listing = remote.get(&["v1", "topologies"], &[]).await?;
        Ok(listing.topologies.into_iter().map(|listed| listed.name).collect())
    }

    /// Plans each file, and returns the names of the topologies at `old`.
    fn against_files(&self, old: &Path, report: &mut Report) -> Outcome<Vec<String>> {
        let variables = self.variables.variables()?;
        let olds =
            if old.is_dir() { load_folder(old, &variables) } else { vec![topology_file::load(old, &variables)?] };
        let mut documents = Vec::from_iter(olds.iter().map(|old| Document::new("", &old.document().text)));
        let (mut names, mut are_all_valid) = (Names::new(), true);
        for found in search::find(&self.paths) {
            let found = report.begin_file(found);
            let Some((new, found)) = found.and_then(|found| Some((report.compile(&found, &variables)?, found))) else {
                are_all_valid = false;
                continue;
            };
            documents.push(Document::new("", &new.document().text));
            if report.claim_name(&found, new.name(), &mut names) {
                let is_pair = self.is_one_file() && !old.is_dir();
                self.show(if is_pair { new.plan_against(&olds[0]) } else { plan_among(&new, &olds) }, report);
            }
        }
        if are_all_valid {
            self.variables.refuse_unused(&documents)?;
        }
        Ok(olds.iter().map(|old| old.name().to_owned()).collect())
    }

    fn show(&self, plan: EditPlan, report: &mut Report) {
        if self.is_one_file() {
            report.text(|output| edit_effects::show_planned(&plan, output));
        } else if !plan.changes_nothing || plan.refusal.is_some() || !plan.warnings.is_empty() {
            report.text(|output| edit_effects::show_planned(&plan, output).and_then(|()| output.line("")));
        }
        if let Some(refusal) = &plan.refusal {
            let mut problem = report.about_file(Severity::Error, refusal);
            if !self.is_one_file() {
                problem.shown = format!("{}: {refusal}", problem.file);
            }
            report.tell(problem);
        } else if !plan.changes_nothing {
            let mut lines = vec![edit_effects::headline(&plan)];
            lines.extend(plan.steps.iter().map(|step| format!("the state of `{}`: {}", step.id, step.fate)));
            let notice = report.about_file(Severity::Notice, &lines.join("\n"));
            report.annotate(&notice, None);
        }
        for warning in &plan.warnings {
            let problem = report.about_file(Severity::Warning, warning);
            report.record(problem);
        }
        report.file().plan = Some(plan);
    }
}

/// The valid files in `folder`. An invalid one fails nothing, since the edit may be what mends it.
fn load_folder(folder: &Path, variables: &Variables) -> Vec<Topology> {
    let mut topologies = Vec::new();
    for found in search::find(&[folder.to_owned()]) {
        match found.and_then(|found| topology_file::compile(&found.path, &found.folder, variables)) {
            Ok(topology) => topologies.push(topology),
            Err(problem) => logging::warning(format_args!("left out of the comparison: {}", problem.shown)),
        }
    }
    topologies
}

/// The plan against the topology whose state `new` would take, or else that of a new topology beside all of `olds`.
fn plan_among(new: &Topology, olds: &[Topology]) -> EditPlan {
    if let Some(old) = olds.iter().find(|old| old.name() == new.name()) {
        return new.plan_against(old);
    }
    let mut added = EditPlan::of(None, new.plan());
    added.rebalances = true;
    for plan in olds.iter().map(|old| new.plan_against(old)) {
        if plan.renames.is_some() {
            return plan;
        }
        // A copy of a topology under another name may be refused.
        added.refusal = added.refusal.or(plan.refusal);
    }
    added
}
