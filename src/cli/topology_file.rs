//! Compiles a topology file, here or on an instance, and points at what is wrong with it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anabranch::extension::Extensions;
use anabranch::http::{ApiError, Change, Remote, Save};
use anabranch::{Diff, DiffRange, Document, EditPlan, Topology, Variables};

use super::failure::Outcome;
use super::problem::{Problem, Severity};
use super::{logging, remote, search};

/// More than any file that is accepted, so that a huge one is refused without being read.
const MAX_READ_BYTES: u64 = 8 << 20;

/// Compiles one file, and prints its warnings. The failure points at the mistake.
pub fn load(path: &Path, variables: &Variables) -> Outcome<Topology> {
    let topology = compile(path, &search::folder_of(path), variables)?;
    warnings(&topology).for_each(|warning| logging::warning(warning.shown));
    Ok(topology)
}

/// Compiles a file that may refer to any other in `folder`.
pub fn compile(path: &Path, folder: &Path, variables: &Variables) -> Result<Topology, Problem> {
    let document = read(path)?;
    Topology::compile_at(document.clone(), variables, &Extensions::new(), path, folder)
        .map_err(|mistake| Problem::at(&mistake, &document))
}

pub fn warnings(topology: &Topology) -> impl Iterator<Item = Problem> {
    topology.warnings().iter().map(|found| Problem::at(found, topology.document()).of_severity(Severity::Warning))
}

fn read(path: &Path) -> Result<Document, Problem> {
    let (file, mut bytes) = (path.display().to_string(), Vec::new());
    let read = File::open(path).and_then(|file| file.take(MAX_READ_BYTES).read_to_end(&mut bytes));
    read.map_err(|error| Problem::unreadable(path, &error))?;
    Document::from_bytes(&file, &bytes).map_err(|mistake| Problem::at(&mistake, &Document::new(file, "")))
}

/// A file for an instance to compile, since only that has the variables.
pub struct Upload {
    pub name: String,
    document: Document,
    pub save: Save,
}

impl Upload {
    /// Reads the text and, unless `no_files`, the files that it refers to.
    pub fn read(path: &Path, no_files: bool) -> Result<Self, Problem> {
        let document = read(path)?;
        let name = document.name().map_err(|mistake| Problem::at(&mistake, &document))?;
        let mut save = Save::new(document.text.clone());
        // A pipe cannot be read again, and has no folder with other files.
        if !no_files && path.is_file() {
            save.files = Save::from_file(path).map_err(|error| Problem::with(path, error))?.files;
        }
        Ok(Self { name, document, save })
    }

    pub async fn plan(&self, remote: &Remote) -> Result<EditPlan, ApiError> {
        // A plan replaces nothing, and a changed lookup file is an edit like any other.
        let mut save = self.save.clone();
        save.replace_files = true;
        remote.put(&self.name, &save, &[("dry_run", true.to_string())]).await
    }

    pub async fn put(&self, remote: &Remote, all: bool) -> Result<Change, ApiError> {
        remote.put(&self.name, &self.save, &[("all", all.to_string())]).await
    }

    pub async fn diff(&self, remote: &Remote, range: DiffRange) -> Outcome<Diff> {
        Ok(remote.diff_with_files(&self.name, &self.save, range).await.map_err(|error| self.problem(&error))?)
    }

    /// Places the instance's objection in this file.
    pub fn problem(&self, error: &ApiError) -> Problem {
        let file = &self.document.file;
        let Some((line, column)) = error.line.zip(error.column) else {
            return Problem::with(Path::new(file), remote::explain(error));
        };
        // The instance names the file as it would save it.
        let place = format!(":{line}:{column}: ");
        let message = error.message.split_once(&place).map_or(&*error.message, |(_, message)| message);
        Problem::placed(&self.document, (line, column), message, format!("{file}{place}{message}"))
    }
}
