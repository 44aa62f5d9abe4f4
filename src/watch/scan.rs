//! Lists the folder's files. A file is read again only if it may have changed, so an idle scan is cheap.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::debounce::{Listing, ScannedFile};
use super::events::EventHints;
use super::{Content, WatchError};
use anabranch_engine::definition::reference::{self, References, read};

/// A file of this size or more is not read.
const FILE_LIMIT_BYTES: u64 = 4 << 20;
/// A tree with more entries than this is surely not the folder that was meant.
const ENTRY_LIMIT: usize = 200_000;
/// The coarsest resolution of file times in use. Until a fingerprint is this old, a second write could leave it the
/// same.
const FILE_TIME_RESOLUTION: Duration = Duration::from_secs(2);
/// Some file systems change a file's content but not its fingerprint, so each file is read at least this often.
const REREAD_AFTER: Duration = Duration::from_secs(30);

/// Whether a file belongs in a snapshot.
pub fn is_wanted(path: &Path) -> bool {
    path.extension().is_some_and(|extension| ["yaml", "yml"].iter().any(|yaml| extension.eq_ignore_ascii_case(yaml)))
}

/// Tells a file or folder from another that took its path.
#[derive(Clone, Copy, PartialEq)]
pub struct FileIdentity {
    created: Option<SystemTime>,
    #[cfg(unix)]
    inode: (u64, u64),
}

impl FileIdentity {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        Self {
            created: metadata.created().ok(),
            #[cfg(unix)]
            inode: (metadata.dev(), metadata.ino()),
        }
    }
}

/// The metadata that changes when a file is written.
#[derive(Clone, Copy, PartialEq)]
struct FileFingerprint {
    identity: FileIdentity,
    len: u64,
    modified: Option<SystemTime>,
    /// Unlike the time of modification, no program can set this back.
    #[cfg(unix)]
    changed: (i64, i64),
}

impl FileFingerprint {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        Self {
            identity: FileIdentity::of(metadata),
            len: metadata.len(),
            modified: metadata.modified().ok(),
            #[cfg(unix)]
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// What is remembered of a file between scans.
#[derive(Clone)]
struct KnownFile {
    file: ScannedFile,
    fingerprint: Option<FileFingerprint>,
    changed_at: Instant,
    read_at: Instant,
}

/// The result of one scan.
#[derive(Default)]
pub struct Scan {
    pub listing: Listing,
    /// The folders that were listed, with every link resolved.
    pub folders: BTreeMap<PathBuf, FileIdentity>,
    /// How many entries they have, wanted or not.
    pub entries: usize,
}

/// Scans one folder, and remembers its files from one scan to the next.
pub struct Scanner {
    root: PathBuf,
    references: References,
    known: BTreeMap<PathBuf, KnownFile>,
    versions: u64,
}

/// A scan under way.
struct Walk<'a> {
    now: Instant,
    hints: &'a EventHints,
    real_root: PathBuf,
    /// Relative paths. Links go to the back, so that a folder with two ways to it is listed under its own name.
    waiting: VecDeque<PathBuf>,
    found: BTreeMap<PathBuf, KnownFile>,
    scan: Scan,
}

impl Scanner {
    pub fn new(root: &Path, references: References) -> Self {
        Self { root: root.to_owned(), references, known: BTreeMap::new(), versions: 0 }
    }

    pub fn scan(&mut self, now: Instant, hints: &EventHints) -> Result<Scan, WatchError> {
        let real_root = fs::canonicalize(&self.root).map_err(|error| self.outage(&error))?;
        let (waiting, found) = (VecDeque::new(), BTreeMap::new());
        let mut walk = Walk { now, hints, real_root, waiting, found, scan: Scan::default() };
        self.list(&mut walk, Path::new("")).map_err(|error| self.outage(&error))?;
        while let Some(folder) = walk.waiting.pop_front() {
            match self.list(&mut walk, &folder) {
                Err(error) if walk.scan.entries > ENTRY_LIMIT => return Err(self.outage(&error)),
                Err(error) if error.kind() != ErrorKind::NotFound => self.keep_folder(&mut walk, &folder, &error),
                _ => {}
            }
        }
        self.visit_referenced(&mut walk);
        self.known = walk.found;
        walk.scan.listing = self.known.iter().map(|(path, known)| (path.clone(), known.file.clone())).collect();
        Ok(walk.scan)
    }

    fn outage(&self, error: &io::Error) -> WatchError {
        match error.kind() {
            ErrorKind::NotFound => WatchError::Missing(self.root.clone()),
            _ => WatchError::Unreadable { folder: self.root.clone(), cause: error.to_string() },
        }
    }

    fn list(&mut self, walk: &mut Walk<'_>, folder: &Path) -> io::Result<()> {
        let real = fs::canonicalize(walk.real_root.join(folder))?;
        let leads_above_root = real != walk.real_root && walk.real_root.starts_with(&real);
        if leads_above_root || walk.scan.folders.contains_key(&real) {
            return Ok(());
        }
        let mut entries = Vec::new();
        for entry in fs::read_dir(&real)? {
            walk.scan.entries += 1;
            if walk.scan.entries > ENTRY_LIMIT {
                return Err(io::Error::other(format!("it has more than {ENTRY_LIMIT} entries")));
            }
            entries.push(entry?);
        }
        walk.scan.folders.insert(real.clone(), FileIdentity::of(&fs::metadata(&real)?));
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        for entry in entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
            self.visit(walk, folder.join(entry.file_name()), entry);
        }
        Ok(())
    }

    fn visit(&mut self, walk: &mut Walk<'_>, path: PathBuf, entry: &fs::DirEntry) {
        let kind = entry.file_type().ok();
        if kind.is_some_and(|kind| kind.is_dir()) {
            return walk.waiting.push_front(path);
        }
        if kind.is_some_and(|kind| kind.is_file()) && !is_wanted(&path) {
            return;
        }
        let location = entry.path();
        let is_link = kind.is_some_and(|kind| kind.is_symlink());
        match fs::metadata(&location) {
            Ok(metadata) if metadata.is_dir() => walk.waiting.push_back(path),
            Err(error) if error.kind() == ErrorKind::NotFound && !is_link => {}
            Err(error) if self.below(&path).next().is_some() => self.keep_folder(walk, &path, &error),
            metadata if is_wanted(&path) => {
                if let Some(known) = self.examine(walk, &path, &location, metadata, false) {
                    walk.found.insert(path, known);
                }
            }
            _ => {}
        }
    }

    /// Adds the files that topologies refer to. Such a file may refer to further files, so a topology's references are
    /// computed again when any of them changes.
    fn visit_referenced(&mut self, walk: &mut Walk<'_>) {
        for path in Vec::from_iter(walk.found.keys().cloned()) {
            let mut refers_to = self.known.get(&path).map(|known| known.file.refers_to.clone()).unwrap_or_default();
            refers_to.iter().for_each(|path| drop(self.referenced(walk, path)));
            let version = |files: &BTreeMap<PathBuf, KnownFile>, path| files.get(path).map(|known| known.file.version);
            if refers_to.iter().chain([&path]).any(|path| version(&self.known, path) != version(&walk.found, path)) {
                // If the topology file does not parse, keep its old references: the running version still needs them.
                refers_to = self.references_of(walk, &path).unwrap_or(refers_to);
            }
            walk.found.entry(path).and_modify(|known| known.file.refers_to = refers_to);
        }
        let used: BTreeSet<_> = walk.found.values().flat_map(|known| known.file.refers_to.iter().cloned()).collect();
        walk.found.retain(|path, known| !known.file.is_referenced || used.contains(path));
    }

    fn references_of(&mut self, walk: &mut Walk<'_>, topology: &Path) -> Option<Arc<[PathBuf]>> {
        let (bytes, mut paths) = (walk.found.get(topology)?.file.content.clone().ok()?, Vec::new());
        self.references.clone()(&bytes, &mut |written| {
            let path = reference::resolve(topology, written)?;
            let content = self.referenced(walk, &path);
            paths.push(path);
            content.unwrap_or_else(|| Err(reference::MISSING.to_owned()))
        })?;
        Some(paths.into())
    }

    /// Adds the file at `path` to the scan, if there is one.
    fn referenced(&mut self, walk: &mut Walk<'_>, path: &Path) -> Option<Content> {
        if !walk.found.contains_key(path) {
            let location = fs::canonicalize(walk.real_root.join(path.parent()?)).ok()?.join(path.file_name()?);
            let known = self.examine(walk, path, &location, fs::metadata(&location), true)?;
            walk.found.insert(path.to_owned(), known);
        }
        Some(walk.found[path].file.content.clone())
    }

    /// Reads the file at `location`, unless the last scan's content can be reused. None if the file has just vanished.
    fn examine(
        &mut self,
        walk: &Walk<'_>,
        path: &Path,
        location: &Path,
        metadata: io::Result<Metadata>,
        is_referenced: bool,
    ) -> Option<KnownFile> {
        let fingerprint = metadata.as_ref().ok().map(FileFingerprint::of);
        let is_renamed = walk.hints.is_renamed(location);
        let is_written = walk.hints.written.contains(location);
        if let Some(known) =
            self.known.get(path).filter(|known| known.fingerprint == fingerprint && known.file.content.is_ok())
        {
            let is_fingerprint_reliable = known.read_at >= known.changed_at + FILE_TIME_RESOLUTION;
            if is_fingerprint_reliable && !is_renamed && !is_written && walk.now < known.read_at + REREAD_AFTER {
                return Some(known.clone());
            }
        }
        let content = metadata.and_then(|metadata| match is_referenced {
            true => reference::read_inside(&walk.real_root, location, &metadata),
            false => read(location, &metadata, FILE_LIMIT_BYTES),
        });
        let content = match content {
            Ok(content) => content,
            Err(error) if error.kind() != ErrorKind::NotFound => Err(format!("cannot read the file: {error}")),
            Err(_) if location.is_symlink() => Err("this link leads to no file".to_owned()),
            Err(_) => return None,
        };
        let target = if location.is_symlink() { fs::canonicalize(location).ok() } else { Some(location.to_owned()) };
        // A link is pointed elsewhere in one step, as when Kubernetes updates a mounted folder.
        let is_repointed =
            self.known.get(path).is_some_and(|known| known.file.target.is_some() && known.file.target != target);
        let is_atomic = content.is_ok() && !is_written && (is_renamed || is_repointed);
        let mut known = self.remember(walk.now, path, content, fingerprint, is_written);
        (known.file.is_atomic, known.file.is_referenced) = (is_atomic, is_referenced);
        known.file.target = target;
        Some(known)
    }

    /// Gives `content` a new version, unless nothing has touched it since the last scan.
    fn remember(
        &mut self,
        now: Instant,
        path: &Path,
        content: Content,
        fingerprint: Option<FileFingerprint>,
        is_written: bool,
    ) -> KnownFile {
        match self.known.get(path) {
            Some(known) if !is_written && known.fingerprint == fingerprint && known.file.content == content => {
                KnownFile { read_at: now, ..known.clone() }
            }
            _ => {
                self.versions += 1;
                let file = ScannedFile::new(content, self.versions, false);
                KnownFile { file, fingerprint, changed_at: now, read_at: now }
            }
        }
    }

    /// The known files inside `folder`.
    fn below<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a KnownFile)> {
        let from_folder = self.known.range(folder.to_owned()..).skip_while(move |(path, _)| *path == folder);
        from_folder.take_while(move |(path, _)| path.starts_with(folder))
    }

    /// Lists an unreadable subfolder as an error, and its files as they were.
    fn keep_folder(&mut self, walk: &mut Walk<'_>, folder: &Path, error: &io::Error) {
        walk.found.extend(self.below(folder).map(|(path, known)| (path.clone(), known.clone())));
        let content = Err(format!("cannot read the folder: {error}"));
        walk.found.insert(folder.to_owned(), self.remember(walk.now, folder, content, None, false));
    }
}
