//! Compiles a topology file, here or on an instance, and points at what is wrong with it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anabranch::extension::Extensions;
use anabranch::http::{ApiError, Remote};
use anabranch::{Diagnostic, Diff, DiffRange, Document, Topology, Variables};
use serde::de::DeserializeOwned;

use super::failure::{Failure, Outcome};
use super::{excerpt, logging, search};

/// More than any file that is accepted, so that a huge one is refused without being read.
const MAX_READ_BYTES: u64 = 8 << 20;

/// Compiles one file, and prints its warnings. The failure points at the mistake.
pub fn load(path: &Path, variables: &Variables) -> Outcome<Topology> {
    load_in(path, &search::folder_of(path), variables)
}

/// Likewise, for a file that may refer to any other in `folder`.
pub fn load_in(path: &Path, folder: &Path, variables: &Variables) -> Outcome<Topology> {
    let document = read(path)?;
    let shown = |found: &Diagnostic| shown(found, &document);
    let topology = Topology::compile_at(document.clone(), variables, &Extensions::new(), path, folder)
        .map_err(|mistake| Failure::failed(shown(&mistake)))?;
    topology.warnings().iter().map(shown).for_each(logging::warning);
    Ok(topology)
}

fn read(path: &Path) -> Outcome<Document> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_READ_BYTES).read_to_end(&mut bytes));
    read.map_err(|error| Failure::unreadable(path, &error))?;
    Ok(Document::from_bytes(path.display().to_string(), &bytes)?)
}

fn shown(found: &Diagnostic, document: &Document) -> String {
    format!("{found}{}", pointer(document, found.line, found.column))
}

fn pointer(document: &Document, line: u32, column: u32) -> String {
    excerpt::point_at(&document.text.replace("\r\n", "\n").replace('\r', "\n"), line as usize, column as usize)
}

/// A file for an instance to compile, since only that has the variables and the referenced files.
pub struct Upload {
    name: String,
    document: Document,
}

impl Upload {
    pub fn read(path: &Path) -> Outcome<Self> {
        let document = read(path)?;
        let name = document.name().map_err(|mistake| Failure::failed(shown(&mistake, &document)))?;
        Ok(Self { name, document })
    }

    pub async fn put<T: DeserializeOwned>(&self, remote: &Remote, (flag, is_set): (&str, bool)) -> Outcome<T> {
        let (path, text) = (["v1", "topologies", &self.name], self.document.text.clone().into_bytes());
        remote.call("PUT", &path, &[(flag, is_set.to_string())], text).await.map_err(|error| self.failure(&error))
    }

    pub async fn diff(&self, remote: &Remote, range: DiffRange) -> Outcome<Diff> {
        remote.diff(&self.name, &self.document.text, range).await.map_err(|error| self.failure(&error))
    }

    fn failure(&self, error: &ApiError) -> Failure {
        let place = error.line.zip(error.column).map(|(line, column)| pointer(&self.document, line, column));
        Failure::failed(format!("{error}{}", place.unwrap_or_default()))
    }
}
