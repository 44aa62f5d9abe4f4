//! Finds the files that a program still has open for writing. Only Linux shows this, in two ways that each have a gap.
//!
//! File events come for a writer of any user or container, but only once the file's folder is watched. `/proc` lists a
//! file however long ago it was opened, but only for the processes that this one may inspect.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use notify::event::{AccessKind, AccessMode, ModifyKind, RenameMode};
use notify::{Event, EventKind};

/// The files that are open, according to the file events.
#[derive(Default)]
pub struct OpenFiles {
    by_path: BTreeMap<PathBuf, Opened>,
    /// The file between the two events of a rename, with the number that they share.
    moving: Option<(Option<usize>, Opened)>,
}

#[derive(Default)]
struct Opened {
    /// An event does not say whether a file was opened for writing, so readers count too.
    handles: usize,
    is_written: bool,
}

impl OpenFiles {
    pub fn note(&mut self, event: &Event) {
        let Some(path) = event.paths.last() else { return };
        match event.kind {
            EventKind::Access(AccessKind::Open(_)) => self.by_path.entry(path.clone()).or_default().handles += 1,
            EventKind::Access(AccessKind::Close(mode)) => {
                let Some(file) = self.by_path.get_mut(path) else { return };
                file.handles -= 1;
                file.is_written &= mode != AccessMode::Write;
                if file.handles == 0 {
                    self.by_path.remove(path);
                }
            }
            // Truncating a file by its path fires this too. No close follows that, so it must not count.
            EventKind::Modify(ModifyKind::Data(_)) => {
                if let Some(file) = self.by_path.get_mut(path) {
                    file.is_written = true;
                }
            }
            EventKind::Modify(ModifyKind::Name(RenameMode::From)) => {
                self.moving = self.by_path.remove(path).map(|file| (event.tracker(), file));
                // The files of a folder that has moved are closed under other paths.
                self.by_path.retain(|other, _| !other.starts_with(path));
            }
            EventKind::Modify(ModifyKind::Name(RenameMode::To)) => {
                self.by_path.retain(|other, _| !other.starts_with(path));
                if let Some((_, file)) = self.moving.take_if(|(tracker, _)| *tracker == event.tracker()) {
                    self.by_path.insert(path.clone(), file);
                }
            }
            EventKind::Remove(_) => drop(self.by_path.remove(path)),
            _ => {}
        }
    }

    pub fn keep_in(&mut self, folders: impl Fn(&Path) -> bool) {
        self.by_path.retain(|path, _| path.parent().is_some_and(&folders));
    }

    /// Those that have been written, and not closed since.
    pub fn being_written(&self) -> BTreeSet<PathBuf> {
        self.by_path.iter().filter(|(_, file)| file.is_written).map(|(path, _)| path.clone()).collect()
    }
}

/// Those of `files` that another process has open for writing. The paths have their links resolved.
pub fn open_elsewhere(files: &BTreeSet<&Path>) -> BTreeSet<PathBuf> {
    let mut open = BTreeSet::new();
    if files.is_empty() {
        return open;
    }
    // A process may end at any moment, and most may not be inspected, so errors are passed over.
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let id = process.file_name().to_str().and_then(|name| name.parse::<u32>().ok());
        // This process may have inherited the writer's handle, and would wait for itself.
        if id.is_none_or(|id| id == std::process::id()) {
            continue;
        }
        for handle in fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten() {
            // The link's own permissions are the mode in which the file was opened.
            if let Ok(file) = fs::read_link(handle.path())
                && files.contains(file.as_path())
                && handle.metadata().is_ok_and(|link| !link.permissions().readonly())
            {
                open.insert(file);
            }
        }
    }
    open
}
