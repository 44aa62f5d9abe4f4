//! Debounces the scans: decides when a change is stable enough to publish.
//!
//! There is no I/O and no clock here. Each call is given the time.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Content, Snapshot, WatchError, WatchResult};

/// Changes that become due at most this far apart go into one snapshot.
const BATCH_WINDOW: Duration = Duration::from_millis(100);
/// The longest that a change which is due waits for others to join its snapshot.
pub const HOLD_LIMIT: Duration = Duration::from_millis(300);

/// One file as a scan saw it.
#[derive(Clone, Debug)]
pub struct ScannedFile {
    pub content: Content,
    /// Changes with each write, even one that leaves the same bytes.
    pub version: u64,
    /// The file was put in place atomically, by a rename or a changed link, so it is complete.
    pub is_atomic: bool,
    /// A writer still has it open.
    pub is_open: bool,
    /// Where it is, with every link resolved.
    pub target: Option<PathBuf>,
    /// Of a topology file: the paths that it refers to.
    pub refers_to: Arc<[PathBuf]>,
    /// It is listed only because a topology file refers to it.
    pub is_referenced: bool,
}

impl ScannedFile {
    pub fn new(content: Content, version: u64, is_atomic: bool) -> Self {
        Self {
            content,
            version,
            is_atomic,
            is_open: false,
            target: None,
            refers_to: Arc::default(),
            is_referenced: false,
        }
    }
}

pub type Listing = BTreeMap<PathBuf, ScannedFile>;

/// A difference from the published snapshot.
struct PendingChange {
    /// None for a removal.
    version: Option<u64>,
    due: Instant,
    /// The change waits for a changed file that it refers to or that refers to it, even if it was atomic.
    is_grouped: bool,
    /// When its writer was first seen to have it open, if the latest scan saw that too.
    open_since: Option<Instant>,
}

/// Whether the folder itself can be read.
enum FolderHealth {
    Unknown,
    Readable,
    /// Not reported yet: the folder may be in the middle of being replaced.
    Failing {
        due: Instant,
    },
    Failed,
    /// The end of an outage waits for a quiet period like any change, together with the files that it brings.
    Recovering {
        due: Instant,
    },
}

/// Holds the published snapshot, and the changes that are waiting for their quiet period to end.
pub struct Debouncer {
    quiet: Duration,
    health: FolderHealth,
    published: Snapshot,
    changes: BTreeMap<PathBuf, PendingChange>,
}

impl Debouncer {
    pub fn new(quiet: Duration) -> Self {
        Self { quiet, health: FolderHealth::Unknown, published: Snapshot::default(), changes: BTreeMap::new() }
    }

    /// Takes the result of a scan, and returns what to publish, if anything. With `trust_removals`, removals do not
    /// wait.
    pub fn observe(
        &mut self,
        now: Instant,
        scan: Result<&Listing, WatchError>,
        trust_removals: bool,
    ) -> Option<WatchResult> {
        let listing = match scan {
            Ok(listing) => listing,
            Err(error) => return self.fail(now).then_some(Err(error)),
        };
        match self.health {
            FolderHealth::Unknown => {
                self.health = FolderHealth::Readable;
                self.publish_first(now, listing);
                return Some(Ok(self.published.clone()));
            }
            FolderHealth::Failing { .. } => self.health = FolderHealth::Readable,
            FolderHealth::Failed => self.health = FolderHealth::Recovering { due: now + self.quiet },
            FolderHealth::Readable | FolderHealth::Recovering { .. } => {}
        }
        // A change is ready if it needs no quiet period, or if its whole batch of changes is due.
        self.track(now, listing);
        let mut ready = self.immediate(listing, trust_removals);
        let is_due = self.wake_at().is_some_and(|at| at <= now);
        if is_due {
            ready.extend(self.changes.iter().filter(|(_, change)| change.due <= now).map(|(path, _)| path.clone()));
        }
        let has_recovered = matches!(self.health, FolderHealth::Recovering { due } if is_due && due <= now);
        let awaits_others = self.note_awaited(now, &ready);
        if ready.is_empty() && !has_recovered && !awaits_others {
            return None;
        }
        self.health = FolderHealth::Readable;
        for path in ready {
            self.changes.remove(&path);
            self.publish(path.clone(), listing.get(&path));
        }
        Some(Ok(self.published.clone()))
    }

    /// Whether `file` differs from what was last published for `path`.
    pub fn is_new(&self, path: &Path, file: &ScannedFile) -> bool {
        self.published.files.get(path) != Some(&file.content)
    }

    /// Publishes the first scan with no quiet period. Only open files, and the topologies that refer to them, wait.
    fn publish_first(&mut self, now: Instant, listing: &Listing) {
        let is_open = |path: &PathBuf| listing.get(path).is_some_and(|file| file.is_open);
        for (path, file) in listing {
            if file.is_open || file.refers_to.iter().any(is_open) {
                self.published.awaited.insert(path.clone());
            } else {
                self.publish(path.clone(), Some(file));
            }
        }
        self.track(now, listing);
    }

    /// Lists the files that have been open for longer than an ordinary save takes, until they are `ready` or no longer
    /// differ. Returns whether that changed the list.
    fn note_awaited(&mut self, now: Instant, ready: &BTreeSet<PathBuf>) -> bool {
        let is_awaited = |(path, change): &(&PathBuf, &PendingChange)| {
            let is_slow = change.open_since.is_some_and(|since| since + self.quiet <= now);
            (is_slow || self.published.awaited.contains(*path)) && !ready.contains(*path)
        };
        let awaited: BTreeSet<_> = self.changes.iter().filter(is_awaited).map(|(path, _)| path.clone()).collect();
        std::mem::replace(&mut self.published.awaited, awaited) != self.published.awaited
    }

    fn publish(&mut self, path: PathBuf, file: Option<&ScannedFile>) {
        match file.is_some_and(|file| file.is_referenced) {
            true => self.published.referenced.insert(path.clone()),
            false => self.published.referenced.remove(&path),
        };
        match file {
            Some(file) => self.published.files.insert(path, file.content.clone()),
            None => self.published.files.remove(&path),
        };
    }

    /// When a scan that sees nothing new would publish something. None if nothing is waiting.
    pub fn wake_at(&self) -> Option<Instant> {
        let mut dues: Vec<_> = self.changes.values().map(|change| change.due).collect();
        if let FolderHealth::Failing { due } | FolderHealth::Recovering { due } = self.health {
            dues.push(due);
        }
        dues.sort_unstable();
        let limit = *dues.first()? + HOLD_LIMIT;
        dues.into_iter().reduce(|latest, due| if due <= limit.min(latest + BATCH_WINDOW) { due } else { latest })
    }

    /// Notes that the folder could not be read. Returns whether to report the outage now.
    fn fail(&mut self, now: Instant) -> bool {
        self.changes.clear();
        let (health, report) = match self.health {
            FolderHealth::Unknown => (FolderHealth::Failed, true),
            FolderHealth::Readable => (FolderHealth::Failing { due: now + self.quiet }, false),
            FolderHealth::Failing { due } if now < due => (FolderHealth::Failing { due }, false),
            FolderHealth::Failing { .. } => (FolderHealth::Failed, true),
            FolderHealth::Failed | FolderHealth::Recovering { .. } => (FolderHealth::Failed, false),
        };
        self.health = health;
        report
    }

    /// Notes how `listing` differs from the snapshot. A file's wait starts again whenever it changes or is open.
    fn track(&mut self, now: Instant, listing: &Listing) {
        let published = &self.published.files;
        let written = listing.iter().filter(|(path, file)| self.is_new(path, file));
        let removed = published.keys().filter(|path| !listing.contains_key(*path));
        let differences =
            written.map(|(path, file)| (path, Some(file.version))).chain(removed.map(|path| (path, None)));
        let change = |(path, version): (&PathBuf, _)| {
            let known = self.changes.get(path);
            let is_open = listing.get(path).is_some_and(|file| file.is_open);
            let open_since = is_open.then(|| known.and_then(|change| change.open_since).unwrap_or(now));
            // The scan that first finds it closed may have read it before the last write.
            let unchanged = known.filter(|change| change.version == version && change.open_since.is_none() && !is_open);
            let due = unchanged.map_or(now + self.quiet, |change| change.due);
            (path.clone(), PendingChange { version, due, is_grouped: false, open_since })
        };
        self.changes = differences.map(change).collect();
        while self.group_with_references(listing) {}
    }

    /// Makes a changed topology file and the changed files that it refers to wait for the slowest among them. Returns
    /// whether that has held one back, which may hold back more.
    fn group_with_references(&mut self, listing: &Listing) -> bool {
        let mut has_delayed = false;
        for (path, file) in listing {
            if !self.changes.contains_key(path) {
                continue;
            }
            let group: Vec<_> =
                file.refers_to.iter().chain([path]).filter(|path| self.changes.contains_key(*path)).collect();
            let waits = |path: &&&PathBuf| {
                self.changes[**path].is_grouped || listing.get(**path).is_none_or(|file| !file.is_atomic)
            };
            let due = group.iter().filter(waits).map(|path| self.changes[*path].due).max();
            let Some(due) = due.filter(|_| group.len() > 1) else { continue };
            for path in group {
                self.changes.entry(path.clone()).and_modify(|change| {
                    has_delayed |= !change.is_grouped || change.due < due;
                    (change.is_grouped, change.due) = (true, due.max(change.due));
                });
            }
        }
        has_delayed
    }

    /// The changes that need no quiet period. These include the old path of a renamed file, or its topology would seem
    /// to be defined twice.
    fn immediate(&self, listing: &Listing, trust_removals: bool) -> BTreeSet<PathBuf> {
        let whole = |path: &PathBuf| listing.get(path).filter(|file| file.is_atomic);
        let arrived: BTreeSet<_> = self.changes.keys().filter_map(|path| whole(path)?.content.as_ref().ok()).collect();
        let has_moved = |path| matches!(self.published.files.get(path), Some(Ok(bytes)) if arrived.contains(bytes));
        let immediate = self.changes.iter().filter(|(path, change)| match change.version {
            Some(_) => whole(path).is_some() && !change.is_grouped,
            None => !change.is_grouped && (trust_removals || has_moved(*path)),
        });
        immediate.map(|(path, _)| path.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::watch::QUIET_PERIOD;

    /// A debouncer on a made-up folder, scanned every 10 ms of a made-up clock.
    struct Harness {
        debouncer: Debouncer,
        listing: Listing,
        start: Instant,
        millis: u64,
        is_readable: bool,
        /// Each outcome as `TIME: path=content ..`.
        outcomes: Vec<String>,
    }

    impl Harness {
        fn with(paths: &[&str]) -> Self {
            let (debouncer, start) = (Debouncer::new(QUIET_PERIOD), Instant::now());
            let mut harness =
                Self { debouncer, listing: Listing::new(), start, millis: 0, is_readable: true, outcomes: vec![] };
            paths.iter().for_each(|path| harness.write(path, path));
            harness.scan(false);
            assert_eq!(harness.outcomes.drain(..).count(), 1, "the first scan is published at once");
            harness
        }

        fn put(&mut self, path: &str, text: &str, is_atomic: bool) {
            let file = ScannedFile::new(Ok(text.to_owned().into()), self.millis, is_atomic);
            self.listing.insert(path.into(), file);
        }

        fn write(&mut self, path: &str, text: &str) {
            self.put(path, text, false);
        }

        fn remove(&mut self, path: &str) {
            self.listing.remove(&PathBuf::from(path));
        }

        fn scan(&mut self, trust_removals: bool) {
            let scan = if self.is_readable { Ok(&self.listing) } else { Err(WatchError::Missing("f".into())) };
            let now = self.start + Duration::from_millis(self.millis);
            let describe = |(path, content): (PathBuf, Content)| {
                format!(" {}={}", path.display(), String::from_utf8_lossy(&content.unwrap()))
            };
            let outcome = self.debouncer.observe(now, scan, trust_removals).map(|outcome| match outcome {
                Ok(snapshot) => snapshot.files.into_iter().map(describe).collect(),
                Err(_) => " error".to_owned(),
            });
            self.outcomes.extend(outcome.map(|outcome| format!("{}:{outcome}", self.millis)));
            assert!(self.debouncer.wake_at().is_none_or(|at| at > now), "a wake in the past would spin");
        }

        fn pass(&mut self, millis: u64) {
            for _ in 0..millis / 10 {
                self.scan(false);
                self.millis += 10;
            }
        }
    }

    #[test]
    fn a_write_in_place_waits_for_quiet_and_a_rename_does_not() {
        let mut harness = Harness::with(&["a", "b"]);
        harness.write("a", "half");
        harness.pass(290);
        harness.write("a", "all");
        harness.put("b", "new", true);
        harness.pass(1000);
        assert_eq!(harness.outcomes, ["290: a=a b=new", "590: a=all b=new"]);
        assert_eq!(harness.debouncer.wake_at(), None);
    }

    #[test]
    fn an_open_file_waits_until_it_is_closed_and_holds_back_no_other() {
        let mut harness = Harness::with(&["a"]);
        harness.write("a", "half");
        harness.listing.values_mut().for_each(|file| file.is_open = true);
        harness.pass(1000);
        assert_eq!(harness.debouncer.published.awaited, ["a".into()].into());
        harness.write("b", "new");
        harness.pass(1000);
        harness.write("a", "all");
        harness.pass(1000);
        assert_eq!(harness.outcomes, ["300: a=a", "1300: a=a b=new", "2300: a=all b=new"]);
        assert!(harness.debouncer.published.awaited.is_empty());
    }

    #[test]
    fn a_rename_that_was_scanned_before_its_event_came_applies_with_the_event() {
        let mut harness = Harness::with(&["a"]);
        harness.write("a", "new");
        harness.pass(20);
        harness.listing.values_mut().for_each(|file| file.is_atomic = true);
        harness.pass(1000);
        assert_eq!(harness.outcomes, ["20: a=new"]);
    }

    #[test]
    fn a_file_that_is_written_all_the_time_holds_back_no_other() {
        for period in [10, 50, 250] {
            let mut harness = Harness::with(&["busy"]);
            harness.write("calm", "1");
            for _ in 0..2000 / period {
                harness.write("busy", "more");
                harness.pass(period);
            }
            assert_eq!(harness.outcomes, ["300: busy=busy calm=1"], "every {period} ms");
        }
    }

    #[test]
    fn files_that_arrive_together_come_in_one_snapshot() {
        let mut harness = Harness::with(&["old"]);
        harness.remove("old");
        for path in ["a", "b", "c"] {
            harness.pass(40);
            harness.write(path, "1");
        }
        harness.pass(1000);
        assert_eq!(harness.outcomes, ["420: a=1 b=1 c=1"]);
    }

    #[test]
    fn an_endless_trickle_of_files_delays_the_first_only_so_long() {
        let mut harness = Harness::with(&[]);
        for number in 0..9 {
            harness.write(&number.to_string(), "");
            harness.pass(100);
        }
        assert_eq!(harness.outcomes, ["600: 0= 1= 2= 3="]);
    }

    #[test]
    fn a_change_that_is_undone_in_time_is_never_seen() {
        let mut harness = Harness::with(&["a", "b"]);
        harness.write("a", "");
        harness.remove("b");
        harness.pass(200);
        harness.write("a", "a");
        harness.write("b", "b");
        harness.pass(1000);
        assert_eq!(harness.outcomes, [""; 0]);
    }

    #[test]
    fn a_renamed_file_is_never_under_both_names_or_neither() {
        let mut harness = Harness::with(&["a", "x"]);
        harness.remove("a");
        harness.remove("x");
        harness.put("b", "a", true);
        harness.pass(1000);
        assert_eq!(harness.outcomes, ["0: b=a x=x", "300: b=a"]);
    }

    #[test]
    fn trusting_removals_does_not_hurry_writes() {
        let mut harness = Harness::with(&["a", "b"]);
        harness.remove("a");
        harness.write("b", "half");
        harness.scan(true);
        assert_eq!(harness.outcomes, ["0: b=b"]);
    }

    #[test]
    fn an_outage_is_reported_once_and_a_blink_not_at_all() {
        let mut harness = Harness::with(&["a"]);
        for outage in [100, 1000] {
            harness.is_readable = false;
            harness.pass(outage);
            harness.is_readable = true;
            harness.pass(900);
        }
        assert_eq!(harness.outcomes, ["1300: error", "2300: a=a"]);
    }
}
