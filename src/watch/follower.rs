//! The loop that waits, scans and publishes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};

use super::Outcome;
use super::events::{Events, Inbox};
use super::scan::{Scan, Scanner};
use super::settle::{HOLD_LIMIT, Listing, Settler};
use super::writers;
use anabranch_engine::definition::reference::References;

/// The time between scans when no event asks for one.
const SCAN_INTERVAL: Duration = Duration::from_secs(1);
/// A larger folder is scanned less often, so that an idle scan's share of a core stays the same.
const SCAN_INTERVAL_PER_ENTRY: Duration = Duration::from_millis(4);
const SCAN_INTERVAL_LIMIT: Duration = Duration::from_secs(60);

pub struct Follower {
    scanner: Scanner,
    settler: Settler,
    quiet: Duration,
    /// Callers who wait for the folder to settle, each with the time at which it stops waiting.
    requests: Vec<(oneshot::Sender<()>, Instant)>,
}

impl Follower {
    pub fn new(folder: &Path, references: References, quiet: Duration) -> Self {
        Self { scanner: Scanner::new(folder, references), settler: Settler::new(quiet), quiet, requests: Vec::new() }
    }

    /// Runs until the inbox is closed.
    pub fn run(mut self, inbox: &Inbox, mut events: Events, outcomes: &watch::Sender<Outcome>) {
        let mut next_scan = Instant::now();
        while let Some(mail) = inbox.wait(next_scan) {
            // Quiet counts from the end of the scan that saw a change, which a slow scan can only lengthen.
            let mut scan = self.scanner.scan(Instant::now(), &mail.hints);
            if let Ok(scan) = &mut scan {
                self.mark_open(&mut scan.listing, &inbox.being_written());
                distrust(scan, &inbox.written());
                inbox.set_referenced(scan.listing.values().flat_map(|file| file.refers_to.iter()));
            }
            let now = Instant::now();
            let listing = scan.as_ref().map(|scan| &scan.listing).map_err(Clone::clone);
            let outcome = self.settler.observe(now, listing, !mail.requests.is_empty());

            let Scan { folders, entries, .. } = scan.unwrap_or_default();
            inbox.keep_open_in(|folder| !mail.hints.lost_watch && events.keeps(folder, &folders));
            let has_new_watch = events.watch(folders, mail.hints.lost_watch);
            if let Some(outcome) = outcome {
                outcomes.send_modify(|latest| *latest = outcome);
            }
            self.answer(now, mail.requests);

            let interval = SCAN_INTERVAL.max(SCAN_INTERVAL_PER_ENTRY * entries as u32).min(SCAN_INTERVAL_LIMIT);
            let wakes = self.requests.iter().map(|(_, deadline)| *deadline).chain(self.settler.wake_at());
            next_scan = if has_new_watch { now } else { wakes.fold(now + interval, Instant::min) };
        }
    }

    /// Marks the changed files that a writer still has open, given those that the events tell of.
    fn mark_open(&self, listing: &mut Listing, being_written: &BTreeSet<PathBuf>) {
        let mut changed: Vec<_> = listing.iter_mut().filter(|(path, file)| self.settler.is_new(path, file)).collect();
        // Going through all processes takes a moment, which a file that was renamed into place is spared.
        let in_place = changed.iter().filter(|(_, file)| !file.is_whole).filter_map(|(_, file)| file.target.as_deref());
        let elsewhere = writers::open_elsewhere(&in_place.filter(|target| !being_written.contains(*target)).collect());
        for (_, file) in &mut changed {
            file.is_open = file.target.as_ref().is_some_and(|at| being_written.contains(at) || elsewhere.contains(at));
            file.is_whole &= !file.is_open;
        }
    }

    fn answer(&mut self, now: Instant, new_requests: Vec<oneshot::Sender<()>>) {
        let deadline = now + self.quiet + HOLD_LIMIT;
        self.requests.extend(new_requests.into_iter().map(|request| (request, deadline)));
        let is_settled = self.settler.wake_at().is_none();
        for (request, _) in self.requests.extract_if(.., |(_, deadline)| is_settled || *deadline <= now) {
            // The caller may have stopped waiting.
            let _ = request.send(());
        }
    }
}

/// A file that was renamed into place and then `written` while the scan ran may have been read half-way.
fn distrust(scan: &mut Scan, written: &BTreeSet<PathBuf>) {
    for (path, file) in scan.listing.iter_mut().filter(|(_, file)| file.is_whole) {
        file.is_whole = !written.iter().any(|written| written.file_name() == path.file_name());
    }
}
