//! `anabranch test`

use std::path::PathBuf;

use anabranch::testing::run_tests;
use anabranch::{Document, Topology};
use serde::Serialize;

use super::failure::{Failure, Outcome};
use super::problem::Problem;
use super::report::{Report, ReportArgs, TestReport};
use super::terminal::{BAD, GOOD, printable_line};
use super::variables::VariableArgs;
use super::{DEFAULT_FOLDER, logging, search};

const EXAMPLES: &str = "\
Examples:
  anabranch test
  anabranch test revenue.yaml alerts.yaml --var minimum=10
  anabranch test --json --annotate github > tests.json";

/// Run the `tests` of topology files
///
/// Tests run in memory on the real engine. A file that does not load counts as one failure, and finding no test at
/// all fails too.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Test {
    /// Files, or folders of .yaml and .yml files
    #[arg(value_name = "PATH", default_value = DEFAULT_FOLDER)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    variables: VariableArgs,
}

#[derive(Default, Serialize)]
struct Tally {
    passed: u64,
    failed: u64,
}

impl Test {
    pub fn execute(self) -> Outcome {
        let (mut report, mut tally) = (self.report.begin("test"), Tally::default());
        let outcome = self.run_all(&mut report, &mut tally);
        report.end(outcome, tally)
    }

    fn run_all(&self, report: &mut Report, tally: &mut Tally) -> Outcome {
        let mut variables = self.variables.variables()?;
        variables.leave_to_tests();
        let mut documents = Vec::new();
        for found in search::find(&self.paths) {
            match report.begin_file(found).and_then(|found| report.compile(&found, &variables)) {
                Some(topology) => {
                    documents.push(Document::new(&topology.document().file, &topology.document().text));
                    run_file(&topology, tally, report);
                }
                None => tally.failed += 1,
            }
        }
        report.text(|output| output.line(format!("{} passed, {} failed", tally.passed, tally.failed)));
        // A mistyped override explains a failed test, and makes a passed one worthless.
        if documents.len() == report.files.len() {
            self.variables.refuse_unused(&documents)?;
        }
        match tally {
            Tally { failed: 1.., .. } => Err(Failure::Reported),
            Tally { passed: 0, .. } => Err(Failure::failed("no test was found; add `tests` to a topology file")),
            _ => Ok(()),
        }
    }
}

fn run_file(topology: &Topology, tally: &mut Tally, report: &mut Report) {
    let document = topology.document();
    let outcomes = run_tests(topology);
    if outcomes.is_empty() {
        logging::note(format!("{} has no tests", document.file));
    }
    let mut tests = Vec::new();
    for outcome in outcomes {
        let title = format!(" {}: {}", document.file, printable_line(&outcome.name));
        match &outcome.failure {
            None => {
                tally.passed += 1;
                report.text(|output| output.labelled(GOOD, "ok  ", title));
            }
            Some(failure) => {
                tally.failed += 1;
                report.file().ok = false;
                report.text(|output| {
                    output.labelled(BAD, "FAIL", title)?;
                    failure.lines().try_for_each(|line| output.line(format!("       {line}")))
                });
            }
        }
        let problems = Vec::from_iter(outcome.diagnostics.iter().map(|found| Problem::at(found, document)));
        problems.iter().for_each(|problem| report.annotate(problem, Some(&outcome.name)));
        tests.push(TestReport { name: outcome.name, ok: outcome.failure.is_none(), problems });
    }
    report.file().tests = Some(tests);
}
