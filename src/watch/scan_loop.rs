//! The watcher's thread: waits until a scan is due, scans the folder, and publishes the changes that are stable.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};

use super::WatchResult;
use super::debounce::{Debouncer, HOLD_LIMIT, Listing};
use super::events::{EventQueue, FolderWatches};
use super::scan::{Scan, Scanner};
use super::writers;
use anabranch_engine::definition::reference::References;

/// The time between scans when no event asks for one.
const SCAN_INTERVAL: Duration = Duration::from_secs(1);
/// A larger folder is scanned less often, so that an idle scan's share of a core stays the same.
const SCAN_INTERVAL_PER_ENTRY: Duration = Duration::from_millis(4);
const SCAN_INTERVAL_LIMIT: Duration = Duration::from_secs(60);

pub struct ScanLoop {
    scanner: Scanner,
    debouncer: Debouncer,
    quiet: Duration,
    /// Callers who wait for the folder to settle, each with the time at which it stops waiting.
    requests: Vec<(oneshot::Sender<()>, Instant)>,
}

impl ScanLoop {
    pub fn new(folder: &Path, references: References, quiet: Duration) -> Self {
        Self {
            scanner: Scanner::new(folder, references),
            debouncer: Debouncer::new(quiet),
            quiet,
            requests: Vec::new(),
        }
    }

    /// Runs until `queue` is closed.
    pub fn run(mut self, queue: &EventQueue, mut watches: FolderWatches, outcomes: &watch::Sender<WatchResult>) {
        let mut next_scan = Instant::now();
        while let Some(pending) = queue.wait(next_scan) {
            // Scan, and then correct the result by what is known about writers.
            let mut scan = self.scanner.scan(Instant::now(), &pending.hints);
            if let Ok(scan) = &mut scan {
                self.mark_open(&mut scan.listing, &queue.being_written());
                clear_atomic_if_written(scan, &queue.written());
                queue.set_referenced(scan.listing.values().flat_map(|file| file.refers_to.iter()));
            }
            // The quiet period counts from the end of the scan that saw a change, so a slow scan can only lengthen it.
            let now = Instant::now();
            let listing = scan.as_ref().map(|scan| &scan.listing).map_err(Clone::clone);
            let outcome = self.debouncer.observe(now, listing, !pending.requests.is_empty());

            // Update the watches before publishing, so that an edit made in response to a snapshot fires an event.
            let Scan { folders, entries, .. } = scan.unwrap_or_default();
            queue.keep_open_in(|folder| !pending.hints.lost_watch && watches.keeps(folder, &folders));
            let has_new_watch = watches.watch(folders, pending.hints.lost_watch);
            if let Some(outcome) = outcome {
                outcomes.send_modify(|latest| *latest = outcome);
            }
            self.answer(now, pending.requests);

            let interval = SCAN_INTERVAL.max(SCAN_INTERVAL_PER_ENTRY * entries as u32).min(SCAN_INTERVAL_LIMIT);
            let wakes = self.requests.iter().map(|(_, deadline)| *deadline).chain(self.debouncer.wake_at());
            next_scan = if has_new_watch { now } else { wakes.fold(now + interval, Instant::min) };
        }
    }

    /// Marks the changed files that a writer still has open. `being_written` has those that the file events reported.
    fn mark_open(&self, listing: &mut Listing, being_written: &BTreeSet<PathBuf>) {
        let mut changed: Vec<_> = listing.iter_mut().filter(|(path, file)| self.debouncer.is_new(path, file)).collect();
        // Searching all processes takes a moment, so that is skipped for files that were renamed into place.
        let in_place =
            changed.iter().filter(|(_, file)| !file.is_atomic).filter_map(|(_, file)| file.target.as_deref());
        let elsewhere = writers::open_elsewhere(&in_place.filter(|target| !being_written.contains(*target)).collect());
        for (_, file) in &mut changed {
            file.is_open = file.target.as_ref().is_some_and(|at| being_written.contains(at) || elsewhere.contains(at));
            file.is_atomic &= !file.is_open;
        }
    }

    /// Answers the scan requests once no change is pending, or their deadline has passed.
    fn answer(&mut self, now: Instant, new_requests: Vec<oneshot::Sender<()>>) {
        let deadline = now + self.quiet + HOLD_LIMIT;
        self.requests.extend(new_requests.into_iter().map(|request| (request, deadline)));
        let is_settled = self.debouncer.wake_at().is_none();
        for (request, _) in self.requests.extract_if(.., |(_, deadline)| is_settled || *deadline <= now) {
            // The caller may have stopped waiting.
            let _ = request.send(());
        }
    }
}

/// Stops trusting the files that were renamed into place and then `written` during the scan: it may have read half of
/// one.
fn clear_atomic_if_written(scan: &mut Scan, written: &BTreeSet<PathBuf>) {
    for (path, file) in scan.listing.iter_mut().filter(|(_, file)| file.is_atomic) {
        file.is_atomic = !written.iter().any(|written| written.file_name() == path.file_name());
    }
}
