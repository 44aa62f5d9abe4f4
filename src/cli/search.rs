//! Finds the topology files that a command's arguments stand for.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::problem::Problem;

/// A file that an argument stands for.
pub struct Found {
    pub path: PathBuf,
    /// The folder that `run` would be given in order to run it, with links resolved.
    pub folder: PathBuf,
}

/// Each file once, in the order of the arguments. A folder stands for the files in it that `run` would take, by name.
pub fn find(arguments: &[PathBuf]) -> Vec<Result<Found, Problem>> {
    let mut search = Search::default();
    for path in arguments {
        if path.is_dir() {
            let before = search.entries_seen;
            search.folder(path, &resolved(path));
            if search.entries_seen == before {
                search.found.push(Err(Problem::with(path, format!("{} holds no .yaml or .yml file", path.display()))));
            }
        } else {
            search.file(path, &folder_of(path));
        }
    }
    search.found
}

#[derive(Default)]
struct Search {
    found: Vec<Result<Found, Problem>>,
    /// How many files and unreadable folders were met, repeats included.
    entries_seen: usize,
    files: BTreeSet<PathBuf>,
    /// Each folder that was listed, under the argument that led to it.
    folders: BTreeSet<(PathBuf, PathBuf)>,
}

impl Search {
    fn file(&mut self, path: &Path, root: &Path) {
        self.entries_seen += 1;
        if self.files.insert(resolved(path)) {
            self.found.push(Ok(Found { path: path.to_owned(), folder: root.to_owned() }));
        }
    }

    fn folder(&mut self, path: &Path, root: &Path) {
        let real = resolved(path);
        let is_above_root = real != root && root.starts_with(&real);
        if is_above_root || !self.folders.insert((root.to_owned(), real)) {
            return;
        }
        let entries = visible_entries(path).unwrap_or_else(|error| {
            self.entries_seen += 1;
            self.found.push(Err(Problem::unreadable(path, &error)));
            BTreeSet::new()
        });
        for entry in entries {
            if entry.is_dir() {
                self.folder(&entry, root);
            } else if is_yaml(&entry) && entry.exists() && !entry.is_file() {
                // Opening a pipe would wait for a writer.
                self.entries_seen += 1;
                self.found.push(Err(Problem::with(&entry, format!("{} is not a regular file", entry.display()))));
            } else if is_yaml(&entry) {
                self.file(&entry, root);
            }
        }
    }
}

/// The folder of a file that was named by itself, with links resolved.
pub fn folder_of(file: &Path) -> PathBuf {
    // Joined to `.`, because a bare name has no parent.
    resolved(Path::new(".").join(file).parent().unwrap_or(file))
}

fn visible_entries(folder: &Path) -> io::Result<BTreeSet<PathBuf>> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    Ok(entries.iter().map(fs::DirEntry::path).collect())
}

fn is_yaml(path: &Path) -> bool {
    path.extension().is_some_and(|extension| ["yaml", "yml"].iter().any(|yaml| extension.eq_ignore_ascii_case(yaml)))
}

/// What cannot be resolved stays as it is, and fails when it is read.
fn resolved(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}
