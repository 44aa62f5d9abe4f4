//! What `validate`, `test` and `plan` find in each file: as text, as one JSON document, and as annotations.
//!
//! Errors and warnings go to standard error in every form, so a build log has them even if a script takes the JSON.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anabranch::{EditPlan, Topology, Variables};
use serde::Serialize;

use super::annotation::annotate;
use super::failure::{Failure, Outcome};
use super::output::Output;
use super::problem::{Problem, Severity};
use super::search::Found;
use super::{logging, terminal, topology_file};

/// Of the JSON. It rises only if a field is removed or changes its meaning.
const VERSION: u32 = 1;

/// The file that has each name, in each folder.
pub type Names = BTreeMap<(PathBuf, String), PathBuf>;

#[derive(clap::Args)]
pub struct ReportArgs {
    /// Print one JSON document instead of text
    #[arg(long, env = "ANABRANCH_JSON")]
    json: bool,
    /// Also mark each problem in the pull request that this CI system is checking
    #[arg(long, env = "ANABRANCH_ANNOTATE", value_name = "SYSTEM")]
    annotate: Option<System>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum System {
    Github,
}

pub struct Report {
    /// The command's name, for the titles of annotations.
    command: &'static str,
    is_json: bool,
    annotates: bool,
    output: Output,
    /// The first failure to print. The work goes on, since the exit status must tell of every file.
    printed: Outcome,
    pub files: Vec<FileReport>,
}

#[derive(Serialize)]
pub struct FileReport {
    pub file: String,
    /// The topology's name, if the file could be read that far.
    pub name: Option<String>,
    pub ok: bool,
    problems: Vec<Problem>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tests: Option<Vec<TestReport>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<EditPlan>,
}

#[derive(Serialize)]
pub struct TestReport {
    pub name: String,
    pub ok: bool,
    pub problems: Vec<Problem>,
}

#[derive(Serialize)]
struct Document<'a, T> {
    version: u32,
    ok: bool,
    error: Option<&'a str>,
    #[serde(flatten)]
    summary: T,
    files: &'a [FileReport],
}

impl ReportArgs {
    pub fn begin(&self, command: &'static str) -> Report {
        let annotates = self.annotate.is_some();
        if annotates {
            terminal::escape_workflow_commands();
        }
        Report { command, is_json: self.json, annotates, output: Output::new(), printed: Ok(()), files: Vec::new() }
    }
}

impl Report {
    /// Begins the report on a file. What follows is about that file, until the next begins.
    pub fn begin_file(&mut self, found: Result<Found, Problem>) -> Option<Found> {
        let file = found.as_ref().map_or_else(|problem| problem.file.clone(), |found| found.path.display().to_string());
        self.files.push(FileReport { file, name: None, ok: true, problems: Vec::new(), tests: None, plan: None });
        found.map_err(|problem| self.tell(problem)).ok()
    }

    pub fn file(&mut self) -> &mut FileReport {
        self.files.last_mut().expect("a file has begun")
    }

    /// Compiles the file, and tells of its mistake or its warnings.
    pub fn compile(&mut self, found: &Found, variables: &Variables) -> Option<Topology> {
        let compiled = topology_file::compile(&found.path, &found.folder, variables);
        let topology = compiled.map_err(|problem| self.tell(problem)).ok()?;
        self.file().name = Some(topology.name().to_owned());
        topology_file::warnings(&topology).for_each(|warning| self.tell(warning));
        Some(topology)
    }

    /// Whether the name of the file's topology is its own, among the files that have been found in its folder.
    pub fn claim_name(&mut self, Found { path, folder }: &Found, name: &str, names: &mut Names) -> bool {
        let owner = names.entry((folder.clone(), name.to_owned())).or_insert_with(|| path.clone());
        if owner != path {
            let mut problem = Problem::with(path, format!("the name `{name}` is already taken by {}", owner.display()));
            problem.shown = format!("{}: {}", path.display(), problem.message);
            self.tell(problem);
        }
        owner == path
    }

    /// Writes a problem on standard error, and records it.
    pub fn tell(&mut self, problem: Problem) {
        match problem.severity {
            Severity::Error => logging::error(&problem.shown),
            Severity::Warning | Severity::Notice => logging::warning(&problem.shown),
        }
        self.record(problem);
    }

    /// Records a problem that the command prints in its own way.
    pub fn record(&mut self, problem: Problem) {
        self.annotate(&problem, None);
        let file = self.file();
        file.ok &= problem.severity != Severity::Error;
        file.problems.push(problem);
    }

    /// A message about the present file as a whole.
    pub fn about_file(&mut self, severity: Severity, message: &str) -> Problem {
        Problem::with(Path::new(&self.file().file), message).of_severity(severity)
    }

    pub fn annotate(&self, problem: &Problem, subject: Option<&str>) {
        if self.annotates {
            let subject = subject.map(|subject| format!(": {subject}")).unwrap_or_default();
            annotate(problem, &format!("anabranch {}{subject}", self.command));
        }
    }

    /// Prints text, unless the report is JSON.
    pub fn text(&mut self, print: impl FnOnce(&mut Output) -> Outcome) {
        if !self.is_json && self.printed.is_ok() {
            self.printed = print(&mut self.output).and_then(|()| self.output.flush());
        }
    }

    pub fn failed_files(&self) -> usize {
        self.files.iter().filter(|file| !file.ok).count()
    }

    /// Ends the command with `outcome`. The fields of `summary` go into the JSON.
    pub fn end(mut self, outcome: Outcome, summary: impl Serialize) -> Outcome {
        if self.is_json {
            let error = match &outcome {
                Err(Failure::Failed(message) | Failure::Usage(message)) => Some(message.as_str()),
                _ => None,
            };
            let document = Document { version: VERSION, ok: outcome.is_ok(), error, summary, files: &self.files };
            self.printed = self.output.line(serde_json::to_string(&document)?).and_then(|()| self.output.flush());
        }
        outcome.and(self.printed)
    }
}
