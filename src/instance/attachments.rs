//! The tables and schemas that a save takes along. They can land only where the topology could have read them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::state_dir::StagedFile;
use super::{Error, ErrorKind, Result};
use crate::http::{Save, may_go_along};
use anabranch_engine::definition::reference;
use anabranch_engine::plan::Topology;

/// Files by their paths in the watched folder.
pub struct Attachments(pub BTreeMap<PathBuf, Bytes>);

impl Attachments {
    /// The files of `save`, placed relative to the topology's `file` in `folder`. One that may not be written there is left
    /// out, so the topology reads what the folder has.
    pub fn of(save: &Save, folder: &Path, file: &Path) -> Self {
        let place = |(written, content): (&String, &Vec<u8>)| {
            let path = reference::resolve(file, Path::new(written)).ok()?;
            (may_go_along(&path) && !leaves(folder, &path)).then(|| (path, Bytes::from(content.clone())))
        };
        Self(save.files.iter().filter_map(place).collect())
    }

    /// Drops the files that `topology` does not refer to. The sender cannot tell, since it lacks the instance's variables.
    pub fn keep_used(&mut self, topology: &Topology) {
        let used = references_of(topology);
        self.0.retain(|path, _| used.contains(path));
    }

    /// Refuses to change a file in `folder`. The sender's copy may be a mere sample, and no rollback brings a file back.
    pub fn check_replaces_none(&self, folder: &Path) -> Result<()> {
        let Some((path, _)) = self.changed(folder).find(|(path, _)| folder.join(path).symlink_metadata().is_ok())
        else {
            return Ok(());
        };
        let message = format!(
            "{} exists on the instance with other content, so nothing was saved. `--replace-files` replaces it, and \
             `--no-files` keeps it and sends only the text",
            path.display()
        );
        Err(Error::new(ErrorKind::Conflict, message))
    }

    pub fn check_writable(&self, folder: &Path) -> Result<()> {
        self.changed(folder).try_for_each(|(path, _)| try_writing(&folder.join(path)))
    }

    /// Writes the files, and then the topology's `text` as `file`. None is replaced until all are on the disk.
    pub fn write_with(&self, folder: &Path, file: &Path, text: &[u8]) -> Result<()> {
        let files = self.changed(folder).map(|(path, content)| (folder.join(path), &content[..]));
        let stage = |(path, content): (PathBuf, &[u8])| {
            let created = refuse_folder(&path).and_then(|()| path.parent().map_or(Ok(()), std::fs::create_dir_all));
            let staged = created.and_then(|()| StagedFile::write(&path, content, true));
            Ok((staged.map_err(|error| cannot("save", &path, &error))?, path))
        };
        let staged = files.chain([(folder.join(file), text)]).map(stage).collect::<Result<Vec<_>>>()?;
        staged.into_iter().try_for_each(|(file, path)| file.rename().map_err(|error| cannot("save", &path, &error)))
    }

    fn changed(&self, folder: &Path) -> impl Iterator<Item = (&PathBuf, &Bytes)> {
        self.0.iter().filter(move |(path, content)| reference::read_within(folder, path).as_ref() != Ok(*content))
    }
}

/// Makes and deletes a file that watchers ignore, in the nearest folder above `path` that exists. Permissions alone do not
/// tell whether `path` can be saved, as on a read-only mount.
pub fn try_writing(path: &Path) -> Result<()> {
    let Some(folder) = path.ancestors().skip(1).find(|folder| folder.exists()) else { return Ok(()) };
    let probe = folder.join(format!(".probe.{:08x}", fastrand::u32(..)));
    let made = refuse_folder(path).and_then(|()| std::fs::File::create_new(&probe).map(drop));
    made.and_then(|()| std::fs::remove_file(&probe)).map_err(|error| cannot("save", path, &error))
}

/// A file cannot be renamed over a folder.
fn refuse_folder(path: &Path) -> std::io::Result<()> {
    match path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
        true => Err(std::io::ErrorKind::IsADirectory.into()),
        false => Ok(()),
    }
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
