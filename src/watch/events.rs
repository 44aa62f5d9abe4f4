//! The system's file events, boiled down to when to scan and which files were renamed into place.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use notify::event::{AccessKind, AccessMode, ModifyKind, RemoveKind, RenameMode};
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::scan::{Identity, is_wanted};
use super::writers::OpenFiles;

/// A scan follows the last of a burst of renames by this much, so that the burst makes one snapshot.
const RENAME_DELAY: Duration = Duration::from_millis(3);
/// A scan follows any event by at most this much. Waiting is what keeps a storm of events from being one of scans.
const EVENT_DELAY: Duration = Duration::from_millis(40);

/// What the events since the last scan say. Paths have their folder's links resolved.
#[derive(Default)]
pub struct Hints {
    /// Files and folders that were renamed into place, and not written since.
    pub renamed: BTreeSet<PathBuf>,
    /// Files that were created or written, and not replaced since.
    pub written: BTreeSet<PathBuf>,
    /// A watched folder may have gone, and its watch with it.
    pub lost_watch: bool,
}

impl Hints {
    pub fn is_renamed(&self, file: &Path) -> bool {
        !self.renamed.is_empty() && file.ancestors().any(|path| self.renamed.contains(path))
    }
}

/// Everything that wakes the follower's thread.
#[derive(Default)]
pub struct Inbox {
    mail: Mutex<Mail>,
    arrived: Condvar,
    /// The names of the files that topologies refer to.
    referenced: Mutex<BTreeSet<OsString>>,
    open: Mutex<OpenFiles>,
}

#[derive(Default)]
pub struct Mail {
    pub hints: Hints,
    /// Callers who wait for a scan.
    pub requests: Vec<oneshot::Sender<()>>,
    first_event: Option<Instant>,
    last_rename: Option<Instant>,
    is_closed: bool,
}

impl Inbox {
    pub fn request_scan(&self) -> oneshot::Receiver<()> {
        let (request, answer) = oneshot::channel();
        self.mail.lock().requests.push(request);
        self.arrived.notify_one();
        answer
    }

    pub fn close(&self) {
        self.mail.lock().is_closed = true;
        self.arrived.notify_one();
    }

    /// Waits until `deadline`, or until something calls for an earlier scan. None once the inbox is closed.
    pub fn wait(&self, deadline: Instant) -> Option<Mail> {
        let mut mail = self.mail.lock();
        while !mail.is_closed {
            let after_event = mail.first_event.map(|at| at + EVENT_DELAY);
            let after_rename = mail.last_rename.map(|at| at + RENAME_DELAY);
            let due = after_event.into_iter().chain(after_rename).fold(deadline, Instant::min);
            if !mail.requests.is_empty() || due <= Instant::now() {
                return Some(std::mem::take(&mut mail));
            }
            self.arrived.wait_until(&mut mail, due);
        }
        None
    }

    /// The files that have been written since the mail was last taken.
    pub fn written(&self) -> BTreeSet<PathBuf> {
        self.mail.lock().hints.written.clone()
    }

    /// The files that have been written, and that their writers have not closed.
    pub fn being_written(&self) -> BTreeSet<PathBuf> {
        self.open.lock().being_written()
    }

    /// Forgets which files are open in folders other than `watched`, since no event would tell when they close.
    pub fn keep_open_in(&self, watched: impl Fn(&Path) -> bool) {
        self.open.lock().keep_in(watched);
    }

    pub fn set_referenced<'a>(&self, paths: impl Iterator<Item = &'a PathBuf>) {
        *self.referenced.lock() = paths.filter_map(|path| Some(path.file_name()?.to_owned())).collect();
    }

    fn deliver(&self, event: notify::Result<Event>) {
        let now = Instant::now();
        let mut mail = self.mail.lock();
        match event {
            Ok(event) if !event.need_rescan() => {
                self.open.lock().note(&event);
                if !mail.note(event, now, &self.referenced.lock()) {
                    return;
                }
            }
            // Events were lost, so a rename may have been followed by a write, and a file may have been closed.
            _ => {
                self.keep_open_in(|_| false);
                mail.hints.renamed.clear();
                mail.hints.lost_watch = true;
            }
        }
        mail.first_event.get_or_insert(now);
        self.arrived.notify_one();
    }
}

impl Mail {
    /// Whether the event calls for a scan.
    fn note(&mut self, mut event: Event, now: Instant, referenced: &BTreeSet<OsString>) -> bool {
        let Some(path) = event.paths.pop() else { return true };
        let matters = is_wanted(&path) || path.file_name().is_some_and(|name| referenced.contains(name));
        match event.kind {
            EventKind::Access(AccessKind::Close(AccessMode::Write)) => return matters,
            EventKind::Access(_) => return false,
            EventKind::Modify(ModifyKind::Data(_)) if !matters => return false,
            // It repeats the two halves, which have come already.
            EventKind::Modify(ModifyKind::Name(RenameMode::Both)) => return false,
            EventKind::Modify(ModifyKind::Name(RenameMode::To | RenameMode::Any)) => {
                self.hints.written.remove(&path);
                self.hints.renamed.insert(path);
                self.last_rename = Some(now);
            }
            EventKind::Modify(ModifyKind::Metadata(_)) => {}
            EventKind::Modify(ModifyKind::Name(_)) | EventKind::Remove(_) => {
                self.hints.lost_watch |= event.kind == EventKind::Remove(RemoveKind::Folder);
                self.hints.renamed.remove(&path);
            }
            _ => {
                self.hints.renamed.remove(&path);
                self.hints.written.insert(path);
            }
        }
        true
    }
}

/// Watches each folder that the scan lists, and no other: a recursive watch would enter dot folders, and link loops.
#[derive(Default)]
pub struct Events {
    /// None where the system gives no events.
    system: Option<RecommendedWatcher>,
    folders: BTreeMap<PathBuf, Identity>,
    has_warned: bool,
}

impl Events {
    pub fn connect(inbox: Arc<Inbox>) -> Self {
        let config = Config::default().with_event_kinds(EventKindMask::ALL);
        let mut events = Self::default();
        match RecommendedWatcher::new(move |event| inbox.deliver(event), config) {
            Ok(system) => events.system = Some(system),
            Err(error) => events.warn(&error),
        }
        events
    }

    /// Whether `folder` has a watch that a call of [`Self::watch`] with `folders` would keep.
    pub fn keeps(&self, folder: &Path, folders: &BTreeMap<PathBuf, Identity>) -> bool {
        self.folders.get(folder).is_some_and(|watched| folders.get(folder) == Some(watched))
    }

    /// Watches exactly `folders`, all of them anew with `renew`. Returns whether any watch is new: what happened
    /// between the scan and that watch fired no event.
    pub fn watch(&mut self, folders: BTreeMap<PathBuf, Identity>, renew: bool) -> bool {
        let Some(system) = &mut self.system else { return false };
        let old = std::mem::replace(&mut self.folders, folders);
        let is_kept = |path: &PathBuf| !renew && old.get(path) == self.folders.get(path);
        for path in old.keys().filter(|path| !is_kept(path)) {
            // The watch may have gone with its folder.
            let _ = system.unwatch(path);
        }
        let added = self.folders.keys().filter(|path| !is_kept(path));
        let outcomes: Vec<_> = added.map(|path| system.watch(path, RecursiveMode::NonRecursive)).collect();
        let mut failures = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        if let Some(error) = failures.find(|error| !matches!(error.kind, notify::ErrorKind::PathNotFound)) {
            self.warn(error);
        }
        !outcomes.is_empty()
    }

    fn warn(&mut self, error: &notify::Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("file events are not available, so edits are noticed more slowly, by scanning: {error}");
        }
    }
}
