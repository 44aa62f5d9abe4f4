//! Receives the system's file events, and reduces them to when to scan and which files were renamed into place.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use notify::event::{AccessKind, AccessMode, ModifyKind, RemoveKind, RenameMode};
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::scan::{FileIdentity, is_wanted};
use super::writers::OpenFiles;

/// A scan follows the last of a burst of renames by this much, so that the burst makes one snapshot.
const RENAME_DELAY: Duration = Duration::from_millis(3);
/// A scan follows any event by at most this much. The delay lets one scan serve a whole burst of events.
const EVENT_DELAY: Duration = Duration::from_millis(40);

/// What the events since the last scan say. Paths have their folder's links resolved.
#[derive(Default)]
pub struct EventHints {
    /// Files and folders that were renamed into place, and not written since.
    pub renamed: BTreeSet<PathBuf>,
    /// Files that were created or written, and not replaced since.
    pub written: BTreeSet<PathBuf>,
    /// A watched folder may have gone, and its watch with it.
    pub lost_watch: bool,
}

impl EventHints {
    pub fn is_renamed(&self, file: &Path) -> bool {
        !self.renamed.is_empty() && file.ancestors().any(|path| self.renamed.contains(path))
    }
}

/// Collects file events and scan requests, and wakes the scan loop's thread when a scan is due.
#[derive(Default)]
pub struct EventQueue {
    pending: Mutex<PendingEvents>,
    arrived: Condvar,
    /// The names of the files that topologies refer to.
    referenced: Mutex<BTreeSet<OsString>>,
    open: Mutex<OpenFiles>,
}

/// What has arrived since the last scan began.
#[derive(Default)]
pub struct PendingEvents {
    pub hints: EventHints,
    /// Callers who wait for a scan.
    pub requests: Vec<oneshot::Sender<()>>,
    first_event: Option<Instant>,
    last_rename: Option<Instant>,
    is_closed: bool,
}

impl EventQueue {
    pub fn request_scan(&self) -> oneshot::Receiver<()> {
        let (request, answer) = oneshot::channel();
        self.pending.lock().requests.push(request);
        self.arrived.notify_one();
        answer
    }

    pub fn close(&self) {
        self.pending.lock().is_closed = true;
        self.arrived.notify_one();
    }

    /// Waits until `deadline`, or until something calls for an earlier scan. None once the queue is closed.
    pub fn wait(&self, deadline: Instant) -> Option<PendingEvents> {
        let mut pending = self.pending.lock();
        while !pending.is_closed {
            let after_event = pending.first_event.map(|at| at + EVENT_DELAY);
            let after_rename = pending.last_rename.map(|at| at + RENAME_DELAY);
            let due = after_event.into_iter().chain(after_rename).fold(deadline, Instant::min);
            if !pending.requests.is_empty() || due <= Instant::now() {
                return Some(std::mem::take(&mut pending));
            }
            self.arrived.wait_until(&mut pending, due);
        }
        None
    }

    /// The files that have been written since [`Self::wait`] last returned.
    pub fn written(&self) -> BTreeSet<PathBuf> {
        self.pending.lock().hints.written.clone()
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
        let mut pending = self.pending.lock();
        match event {
            Ok(event) if !event.need_rescan() => {
                self.open.lock().note(&event);
                if !pending.note(event, now, &self.referenced.lock()) {
                    return;
                }
            }
            // Events were lost, so a rename may have been followed by a write, and a file may have been closed.
            _ => {
                self.keep_open_in(|_| false);
                pending.hints.renamed.clear();
                pending.hints.lost_watch = true;
            }
        }
        pending.first_event.get_or_insert(now);
        self.arrived.notify_one();
    }
}

impl PendingEvents {
    /// Records `event` in the hints. Returns whether it calls for a scan.
    fn note(&mut self, mut event: Event, now: Instant, referenced: &BTreeSet<OsString>) -> bool {
        let Some(path) = event.paths.pop() else { return true };
        let matters = is_wanted(&path) || path.file_name().is_some_and(|name| referenced.contains(name));
        match event.kind {
            EventKind::Access(AccessKind::Close(AccessMode::Write)) => return matters,
            EventKind::Access(_) => return false,
            EventKind::Modify(ModifyKind::Data(_)) if !matters => return false,
            // This event repeats the `From` and `To` events of a rename, which have already come.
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

/// The system's watches: one for each folder that the scan lists. A recursive watch would also enter dot folders and
/// loops of links.
#[derive(Default)]
pub struct FolderWatches {
    /// None where the system gives no events.
    system: Option<RecommendedWatcher>,
    folders: BTreeMap<PathBuf, FileIdentity>,
    has_warned: bool,
}

impl FolderWatches {
    pub fn connect(queue: Arc<EventQueue>) -> Self {
        let config = Config::default().with_event_kinds(EventKindMask::ALL);
        let mut events = Self::default();
        match RecommendedWatcher::new(move |event| queue.deliver(event), config) {
            Ok(system) => events.system = Some(system),
            Err(error) => events.warn(&error),
        }
        events
    }

    /// Whether `folder` has a watch that a call of [`Self::watch`] with `folders` would keep.
    pub fn keeps(&self, folder: &Path, folders: &BTreeMap<PathBuf, FileIdentity>) -> bool {
        self.folders.get(folder).is_some_and(|watched| folders.get(folder) == Some(watched))
    }

    /// Watches exactly `folders`; with `renew`, existing watches are set up again. Returns whether any watch is new.
    /// The caller must then scan again, because changes between its last scan and the new watch fired no event.
    pub fn watch(&mut self, folders: BTreeMap<PathBuf, FileIdentity>, renew: bool) -> bool {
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
