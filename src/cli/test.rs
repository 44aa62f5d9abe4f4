//! `anabranch test`

use std::path::PathBuf;

use anabranch::testing::run_tests;
use anabranch::{Document, Topology, Variables};

use super::failure::{Failure, Outcome};
use super::output::Output;
use super::terminal::{BAD, GOOD, printable_line};
use super::variables::VariableArgs;
use super::{DEFAULT_FOLDER, logging, search, topology_file};

const EXAMPLES: &str = "\
Examples:
  anabranch test
  anabranch test revenue.yaml alerts.yaml --var minimum=10";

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
    variables: VariableArgs,
}

#[derive(Default)]
struct Tally {
    passed: u64,
    failed: u64,
    /// The text of each file that loaded.
    documents: Vec<Document>,
    has_invalid_file: bool,
}

impl Test {
    pub fn execute(self) -> Outcome {
        let mut tally = Tally::default();
        let printed = self.run_all(self.variables.variables()?.leave_to_tests(), &mut tally);
        // A mistyped override explains a failed test, and makes a passed one worthless.
        if printed.is_ok() && !tally.has_invalid_file {
            self.variables.refuse_unused(&tally.documents)?;
        }
        match tally {
            Tally { failed: 1.., .. } => Err(Failure::Reported),
            Tally { passed: 0, .. } => Err(Failure::failed("no test was found; add `tests` to a topology file")),
            _ => printed,
        }
    }

    fn run_all(&self, variables: &Variables, tally: &mut Tally) -> Outcome {
        let mut output = Output::new();
        for found in search::find(&self.paths) {
            match found.and_then(|found| topology_file::load_in(&found.path, &found.folder, variables)) {
                Ok(topology) => run_file(&topology, tally, &mut output)?,
                Err(failure) => {
                    failure.report();
                    tally.has_invalid_file = true;
                    tally.failed += 1;
                }
            }
        }
        output.line(format!("{} passed, {} failed", tally.passed, tally.failed))?;
        output.flush()
    }
}

fn run_file(topology: &Topology, tally: &mut Tally, output: &mut Output) -> Outcome {
    let file = &topology.document().file;
    tally.documents.push(Document::new(file, &topology.document().text));
    let outcomes = run_tests(topology);
    if outcomes.is_empty() {
        logging::note(format!("{file} has no tests"));
    }
    for outcome in outcomes {
        let title = format!(" {file}: {}", printable_line(&outcome.name));
        match outcome.failure {
            None => {
                tally.passed += 1;
                output.labelled(GOOD, "ok  ", title)?;
            }
            Some(failure) => {
                tally.failed += 1;
                output.labelled(BAD, "FAIL", title)?;
                failure.lines().try_for_each(|line| output.line(format!("       {line}")))?;
            }
        }
    }
    output.flush()
}
