//! The tables and schemas that a save takes along. They can land only where the topology could have read them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::state_dir::replace_file;
use super::{Error, ErrorKind, Result};
use crate::http::Save;
use anabranch_engine::definition::reference;
use anabranch_engine::plan::Topology;

/// Files by their paths in the watched folder.
pub struct Attachments(pub BTreeMap<PathBuf, Bytes>);

impl Attachments {
    /// The files of `save`, placed relative to the topology's `file` in `folder`.
    pub fn of(save: &Save, folder: &Path, file: &Path) -> Result<Self> {
        let place = |(written, content): (&String, &Vec<u8>)| {
            let invalid = |cause: &str| {
                Error::new(ErrorKind::Invalid, format!("cannot take along `{}`: {cause}", written.escape_debug()))
            };
            let path = reference::resolve(file, Path::new(written)).map_err(|cause| invalid(&cause))?;
            if crate::watch::is_wanted(&path) {
                return Err(invalid("a YAML file could be taken for a topology"));
            }
            if path.as_os_str().is_empty() || path.iter().any(|part| part.as_encoded_bytes().starts_with(b".")) {
                return Err(invalid("no part of its path may be hidden"));
            }
            if leaves(folder, &path) {
                return Err(invalid("a link leads it out of the watched folder"));
            }
            Ok((path, Bytes::from(content.clone())))
        };
        save.files.iter().map(place).collect::<Result<_>>().map(Self)
    }

    /// Refuses a file that `topology` does not refer to.
    pub fn check_used(&self, topology: &Topology) -> Result<()> {
        let used = references_of(topology);
        let Some(unused) = self.0.keys().find(|path| !used.contains(*path)) else { return Ok(()) };
        let message = format!("cannot take along {}: `{}` does not refer to it", unused.display(), topology.name());
        Err(Error::new(ErrorKind::Invalid, message))
    }

    /// Refuses to change a file in `folder`, unless among the topologies that are `held` only `name` uses it.
    pub fn check_unshared(&self, folder: &Path, name: &str, held: &[Topology]) -> Result<()> {
        for (path, _) in self.changed(folder).filter(|(path, _)| folder.join(path).symlink_metadata().is_ok()) {
            let users: Vec<_> = held.iter().filter(|it| references_of(it).contains(path)).map(Topology::name).collect();
            let whose = match users.iter().find(|user| **user != name) {
                Some(other) => format!("`{other}` uses it"),
                None if users.is_empty() => format!("`{name}` does not use it yet"),
                None => continue,
            };
            let message = format!(
                "{} exists with other content, and {whose}. Nothing was saved. Give the file another name, or replace it \
                 with `--replace-files`",
                path.display()
            );
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(())
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        self.changed(folder).try_for_each(|(path, content)| write_file(&folder.join(path), content))
    }

    fn changed(&self, folder: &Path) -> impl Iterator<Item = (&PathBuf, &Bytes)> {
        self.0.iter().filter(move |(path, content)| reference::read_within(folder, path).as_ref() != Ok(*content))
    }
}

/// Creates or replaces a file in the watched folder, with the folders that lead to it.
pub fn write_file(path: &Path, content: &[u8]) -> Result<()> {
    let created = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    created.and_then(|()| replace_file(path, content, true)).map_err(|error| cannot("save", path, &error))
}

/// `action` completes "cannot ...".
pub fn cannot(action: &str, path: &Path, error: &std::io::Error) -> Error {
    use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
    let advice = match error.kind() {
        PermissionDenied | ReadOnlyFilesystem => {
            "; the folder is read-only, so change the file where it is deployed from"
        }
        _ => "",
    };
    Error::io(format_args!("{action} {}", path.display()), format_args!("{error}{advice}"))
}

/// Whether a link leads the folder of `path`, as far as that exists, out of `folder`.
pub fn leaves(folder: &Path, path: &Path) -> bool {
    let Ok(root) = std::fs::canonicalize(folder) else { return false };
    let real = path.ancestors().skip(1).find_map(|parent| std::fs::canonicalize(root.join(parent)).ok());
    real.is_some_and(|real| !real.starts_with(&root))
}

fn references_of(topology: &Topology) -> BTreeSet<PathBuf> {
    let document = topology.document();
    document
        .referenced
        .keys()
        .filter_map(|written| reference::resolve(Path::new(&document.file), written).ok())
        .collect()
}
