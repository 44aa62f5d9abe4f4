//! Decides when what the scans see is stable. No I/O and no clock: each call is given the time.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Content, Outcome, Snapshot, WatchError};

/// Files that settle at most this far apart arrived together, and go into one snapshot.
const TOGETHER: Duration = Duration::from_millis(100);
/// The longest that a settled file waits for others.
pub const HOLD_LIMIT: Duration = Duration::from_millis(300);

/// One file as a scan saw it.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub content: Content,
    /// Changes with each write, even one that leaves the same bytes.
    pub version: u64,
    /// It was put in place in one step, so it is complete.
    pub is_whole: bool,
    /// A writer still has it open.
    pub is_open: bool,
    /// Where it is, with every link resolved.
    pub target: Option<PathBuf>,
    /// Of a topology file: the paths that it refers to.
    pub refers_to: Arc<[PathBuf]>,
    /// It is listed only because a topology file refers to it.
    pub is_referenced: bool,
}

impl Sighting {
    pub fn new(content: Content, version: u64, is_whole: bool) -> Self {
        Self {
            content,
            version,
            is_whole,
            is_open: false,
            target: None,
            refers_to: Arc::default(),
            is_referenced: false,
        }
    }
}

pub type Listing = BTreeMap<PathBuf, Sighting>;

/// A difference from the published snapshot.
struct Change {
    /// None for a removal.
    version: Option<u64>,
    due: Instant,
    /// It waits with a file that it refers to or that refers to it, even if it is whole.
    is_tied: bool,
    /// When its writer was first seen to have it open, if the latest scan saw that too.
    open_since: Option<Instant>,
}

enum Health {
    Unknown,
    Readable,
    /// Not reported yet: the folder may be in the middle of being replaced.
    Failing {
        due: Instant,
    },
    Failed,
    /// The end of an outage settles like a change, together with the files that it brings.
    Recovering {
        due: Instant,
    },
}

pub struct Settler {
    quiet: Duration,
    health: Health,
    published: Snapshot,
    changes: BTreeMap<PathBuf, Change>,
}

impl Settler {
    pub fn new(quiet: Duration) -> Self {
        Self { quiet, health: Health::Unknown, published: Snapshot::default(), changes: BTreeMap::new() }
    }

    /// Takes the result of a scan, and returns what to publish, if anything. With `trust_removals` they do not wait.
    pub fn observe(
        &mut self,
        now: Instant,
        scan: Result<&Listing, WatchError>,
        trust_removals: bool,
    ) -> Option<Outcome> {
        let listing = match scan {
            Ok(listing) => listing,
            Err(error) => return self.fail(now).then_some(Err(error)),
        };
        match self.health {
            Health::Unknown => {
                self.health = Health::Readable;
                self.publish_first(now, listing);
                return Some(Ok(self.published.clone()));
            }
            Health::Failing { .. } => self.health = Health::Readable,
            Health::Failed => self.health = Health::Recovering { due: now + self.quiet },
            Health::Readable | Health::Recovering { .. } => {}
        }
        self.track(now, listing);
        let mut ready = self.urgent(listing, trust_removals);
        let is_due = self.wake_at().is_some_and(|at| at <= now);
        if is_due {
            ready.extend(self.changes.iter().filter(|(_, change)| change.due <= now).map(|(path, _)| path.clone()));
        }
        let has_recovered = matches!(self.health, Health::Recovering { due } if is_due && due <= now);
        let awaits_others = self.note_awaited(now, &ready);
        if ready.is_empty() && !has_recovered && !awaits_others {
            return None;
        }
        self.health = Health::Readable;
        for path in ready {
            self.changes.remove(&path);
            self.publish(path.clone(), listing.get(&path));
        }
        Some(Ok(self.published.clone()))
    }

    /// Whether `file` differs from what was last published for `path`.
    pub fn is_new(&self, path: &Path, file: &Sighting) -> bool {
        self.published.files.get(path) != Some(&file.content)
    }

    /// Nothing waits for quiet at the start, but an open file and the topologies that refer to it do wait.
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
        let is_awaited = |(path, change): &(&PathBuf, &Change)| {
            let is_slow = change.open_since.is_some_and(|since| since + self.quiet <= now);
            (is_slow || self.published.awaited.contains(*path)) && !ready.contains(*path)
        };
        let awaited: BTreeSet<_> = self.changes.iter().filter(is_awaited).map(|(path, _)| path.clone()).collect();
        std::mem::replace(&mut self.published.awaited, awaited) != self.published.awaited
    }

    fn publish(&mut self, path: PathBuf, file: Option<&Sighting>) {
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
        if let Health::Failing { due } | Health::Recovering { due } = self.health {
            dues.push(due);
        }
        dues.sort_unstable();
        let limit = *dues.first()? + HOLD_LIMIT;
        dues.into_iter().reduce(|latest, due| if due <= limit.min(latest + TOGETHER) { due } else { latest })
    }

    /// Whether to report the outage now.
    fn fail(&mut self, now: Instant) -> bool {
        self.changes.clear();
        let (health, report) = match self.health {
            Health::Unknown => (Health::Failed, true),
            Health::Readable => (Health::Failing { due: now + self.quiet }, false),
            Health::Failing { due } if now < due => (Health::Failing { due }, false),
            Health::Failing { .. } => (Health::Failed, true),
            Health::Failed | Health::Recovering { .. } => (Health::Failed, false),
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
            (path.clone(), Change { version, due, is_tied: false, open_since })
        };
        self.changes = differences.map(change).collect();
        while self.tie(listing) {}
    }

    /// Makes a changed topology file and the changed files that it refers to wait for the slowest among them. Returns
    /// whether that has held one back, which may hold back more.
    fn tie(&mut self, listing: &Listing) -> bool {
        let mut has_tied = false;
        for (path, file) in listing {
            if !self.changes.contains_key(path) {
                continue;
            }
            let group: Vec<_> =
                file.refers_to.iter().chain([path]).filter(|path| self.changes.contains_key(*path)).collect();
            let waits = |path: &&&PathBuf| {
                self.changes[**path].is_tied || listing.get(**path).is_none_or(|file| !file.is_whole)
            };
            let due = group.iter().filter(waits).map(|path| self.changes[*path].due).max();
            let Some(due) = due.filter(|_| group.len() > 1) else { continue };
            for path in group {
                self.changes.entry(path.clone()).and_modify(|change| {
                    has_tied |= !change.is_tied || change.due < due;
                    (change.is_tied, change.due) = (true, due.max(change.due));
                });
            }
        }
        has_tied
    }

    /// The changes that need no quiet. A file that was renamed leaves its old path in the same snapshot, or its
    /// topology would seem to be defined twice.
    fn urgent(&self, listing: &Listing, trust_removals: bool) -> BTreeSet<PathBuf> {
        let whole = |path: &PathBuf| listing.get(path).filter(|file| file.is_whole);
        let arrived: BTreeSet<_> = self.changes.keys().filter_map(|path| whole(path)?.content.as_ref().ok()).collect();
        let has_moved = |path| matches!(self.published.files.get(path), Some(Ok(bytes)) if arrived.contains(bytes));
        let urgent = self.changes.iter().filter(|(path, change)| match change.version {
            Some(_) => whole(path).is_some() && !change.is_tied,
            None => !change.is_tied && (trust_removals || has_moved(*path)),
        });
        urgent.map(|(path, _)| path.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::watch::QUIET;

    /// A settler on a made-up folder, scanned every 10 ms of a made-up clock.
    struct Bench {
        settler: Settler,
        listing: Listing,
        start: Instant,
        millis: u64,
        is_readable: bool,
        /// Each outcome as `TIME: path=content ..`.
        outcomes: Vec<String>,
    }

    impl Bench {
        fn with(paths: &[&str]) -> Self {
            let (settler, start) = (Settler::new(QUIET), Instant::now());
            let mut bench =
                Self { settler, listing: Listing::new(), start, millis: 0, is_readable: true, outcomes: vec![] };
            paths.iter().for_each(|path| bench.write(path, path));
            bench.scan(false);
            assert_eq!(bench.outcomes.drain(..).count(), 1, "the first scan is published at once");
            bench
        }

        fn put(&mut self, path: &str, text: &str, is_whole: bool) {
            let file = Sighting::new(Ok(text.to_owned().into()), self.millis, is_whole);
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
            let outcome = self.settler.observe(now, scan, trust_removals).map(|outcome| match outcome {
                Ok(snapshot) => snapshot.files.into_iter().map(describe).collect(),
                Err(_) => " error".to_owned(),
            });
            self.outcomes.extend(outcome.map(|outcome| format!("{}:{outcome}", self.millis)));
            assert!(self.settler.wake_at().is_none_or(|at| at > now), "a wake in the past would spin");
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
        let mut bench = Bench::with(&["a", "b"]);
        bench.write("a", "half");
        bench.pass(290);
        bench.write("a", "all");
        bench.put("b", "new", true);
        bench.pass(1000);
        assert_eq!(bench.outcomes, ["290: a=a b=new", "590: a=all b=new"]);
        assert_eq!(bench.settler.wake_at(), None);
    }

    #[test]
    fn an_open_file_waits_until_it_is_closed_and_holds_back_no_other() {
        let mut bench = Bench::with(&["a"]);
        bench.write("a", "half");
        bench.listing.values_mut().for_each(|file| file.is_open = true);
        bench.pass(1000);
        assert_eq!(bench.settler.published.awaited, ["a".into()].into());
        bench.write("b", "new");
        bench.pass(1000);
        bench.write("a", "all");
        bench.pass(1000);
        assert_eq!(bench.outcomes, ["300: a=a", "1300: a=a b=new", "2300: a=all b=new"]);
        assert!(bench.settler.published.awaited.is_empty());
    }

    #[test]
    fn a_rename_that_was_scanned_before_its_event_came_applies_with_the_event() {
        let mut bench = Bench::with(&["a"]);
        bench.write("a", "new");
        bench.pass(20);
        bench.listing.values_mut().for_each(|file| file.is_whole = true);
        bench.pass(1000);
        assert_eq!(bench.outcomes, ["20: a=new"]);
    }

    #[test]
    fn a_file_that_is_written_all_the_time_holds_back_no_other() {
        for period in [10, 50, 250] {
            let mut bench = Bench::with(&["busy"]);
            bench.write("calm", "1");
            for _ in 0..2000 / period {
                bench.write("busy", "more");
                bench.pass(period);
            }
            assert_eq!(bench.outcomes, ["300: busy=busy calm=1"], "every {period} ms");
        }
    }

    #[test]
    fn files_that_arrive_together_come_in_one_snapshot() {
        let mut bench = Bench::with(&["old"]);
        bench.remove("old");
        for path in ["a", "b", "c"] {
            bench.pass(40);
            bench.write(path, "1");
        }
        bench.pass(1000);
        assert_eq!(bench.outcomes, ["420: a=1 b=1 c=1"]);
    }

    #[test]
    fn an_endless_trickle_of_files_delays_the_first_only_so_long() {
        let mut bench = Bench::with(&[]);
        for number in 0..9 {
            bench.write(&number.to_string(), "");
            bench.pass(100);
        }
        assert_eq!(bench.outcomes, ["600: 0= 1= 2= 3="]);
    }

    #[test]
    fn a_change_that_is_undone_in_time_is_never_seen() {
        let mut bench = Bench::with(&["a", "b"]);
        bench.write("a", "");
        bench.remove("b");
        bench.pass(200);
        bench.write("a", "a");
        bench.write("b", "b");
        bench.pass(1000);
        assert_eq!(bench.outcomes, [""; 0]);
    }

    #[test]
    fn a_renamed_file_is_never_under_both_names_or_neither() {
        let mut bench = Bench::with(&["a", "x"]);
        bench.remove("a");
        bench.remove("x");
        bench.put("b", "a", true);
        bench.pass(1000);
        assert_eq!(bench.outcomes, ["0: b=a x=x", "300: b=a"]);
    }

    #[test]
    fn trusting_removals_does_not_hurry_writes() {
        let mut bench = Bench::with(&["a", "b"]);
        bench.remove("a");
        bench.write("b", "half");
        bench.scan(true);
        assert_eq!(bench.outcomes, ["0: b=b"]);
    }

    #[test]
    fn an_outage_is_reported_once_and_a_blink_not_at_all() {
        let mut bench = Bench::with(&["a"]);
        for outage in [100, 1000] {
            bench.is_readable = false;
            bench.pass(outage);
            bench.is_readable = true;
            bench.pass(900);
        }
        assert_eq!(bench.outcomes, ["1300: error", "2300: a=a"]);
    }
}
