//! `anabranch validate`

use std::path::PathBuf;

use anabranch::Document;

use super::failure::{Failure, Outcome};
use super::report::{Names, Report, ReportArgs};
use super::terminal::GOOD;
use super::variables::VariableArgs;
use super::{DEFAULT_FOLDER, search};

const EXAMPLES: &str = "\
Examples:
  anabranch validate
  anabranch validate revenue.yaml --var minimum=10
  anabranch validate topologies --annotate github";

/// Check topology files without running them
///
/// Finds what `run` would reject: mistakes in the YAML, unknown names, bad expressions, and one name used twice in a
/// folder.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Validate {
    /// Files, or folders of .yaml and .yml files
    #[arg(value_name = "PATH", default_value = DEFAULT_FOLDER)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    variables: VariableArgs,
}

impl Validate {
    pub fn execute(self) -> Outcome {
        let mut report = self.report.begin("validate");
        let outcome = self.check_all(&mut report);
        report.end(outcome, ())
    }

    fn check_all(&self, report: &mut Report) -> Outcome {
        let variables = self.variables.variables()?;
        let (mut names, mut documents) = (Names::new(), Vec::new());
        for found in search::find(&self.paths) {
            let Some(found) = report.begin_file(found) else { continue };
            let Some(topology) = report.compile(&found, &variables) else { continue };
            // Only the text: the files that it refers to may be large.
            documents.push(Document::new("", &topology.document().text));
            if report.claim_name(&found, topology.name(), &mut names) {
                let line = format!(" {} ({})", found.path.display(), topology.name());
                report.text(|output| output.labelled(GOOD, "ok", line));
            }
        }
        match (report.failed_files(), report.files.len()) {
            (0, _) => self.variables.refuse_unused(&documents),
            (_, 1) => Err(Failure::Reported),
            (invalid, total) => Err(Failure::failed(format!("{invalid} of {total} files failed the check"))),
        }
    }
}
