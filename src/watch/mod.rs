//! A folder as a stream of stable snapshots.
//!
//! A snapshot never holds a half-written file, as far as that can be known: a file renamed into place counts at once,
//! while one written in place, or removed, counts after 300 ms without a change. Where the system tells that a
//! writer still has a file open, that time starts when it closes it. What cannot be read is never taken for deleted.
//! The truth always comes from scanning; the system's events only say when to scan sooner, so a change that fires none
//! is just noticed later. A topology and the files that it refers to, changed together, come in one snapshot.

mod events;
mod follower;
mod scan;
mod settle;
#[cfg(test)]
#[cfg(unix)]
mod tests;
mod writers;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anabranch_engine::definition::reference::{Content, References};
use tokio::sync::watch;

use events::{Events, Inbox};
use follower::Follower;

/// How long a file that is written in place, or removed, must stay as it is.
const QUIET: Duration = Duration::from_millis(300);

/// The `.yaml` and `.yml` files of a folder and its subfolders, and those that they refer to. Links are followed
/// and dot entries skipped.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// By path relative to the folder. A subfolder that cannot be read is listed as an error under its own path, and
    /// its files stay as they were last seen.
    pub files: BTreeMap<PathBuf, Content>,
    /// Those of the files that are here only because a topology refers to them.
    pub referenced: BTreeSet<PathBuf>,
    /// The files whose next version waits for a writer to close them, or a file that they refer to. Until then, each is
    /// in `files` as it was before, or not at all.
    pub awaited: BTreeSet<PathBuf>,
}

/// The folder as a whole cannot be read. The last snapshot still stands.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WatchError {
    #[error("the folder `{}` does not exist", .0.display())]
    Missing(PathBuf),
    #[error("cannot read the folder `{}`: {cause}", .folder.display())]
    Unreadable { folder: PathBuf, cause: String },
}

type Outcome = Result<Snapshot, WatchError>;

/// Follows one folder, on a thread of its own, until it is dropped.
pub struct Watcher {
    inbox: Arc<Inbox>,
    /// Holds only the latest, so a slow reader skips to the present. Until the first scan, an error that nobody sees
    /// unless the thread did not start.
    outcomes: watch::Receiver<Outcome>,
    has_answered: bool,
}

impl Watcher {
    /// Starts to follow `folder`, which need not exist yet.
    pub fn start(folder: &Path, references: References) -> Self {
        Self::start_with(folder, references, QUIET, Events::connect)
    }

    fn start_with(folder: &Path, references: References, quiet: Duration, connect: fn(Arc<Inbox>) -> Events) -> Self {
        let inbox = Arc::new(Inbox::default());
        let cause = "no thread could be started to watch it".to_owned();
        let (sender, outcomes) = watch::channel(Err(WatchError::Unreadable { folder: folder.to_owned(), cause }));
        let (follower, shared) = (Follower::new(folder, references, quiet), inbox.clone());
        let run = move || follower.run(&shared, connect(shared.clone()), &sender);
        if let Err(error) = std::thread::Builder::new().name("watch".to_owned()).spawn(run) {
            tracing::error!("cannot start a thread to watch `{}`: {error}", folder.display());
        }
        Self { inbox, outcomes, has_answered: false }
    }

    /// First the folder as it is, then each stable change. Cancel-safe.
    ///
    /// An outage gives one error, and its end a snapshot even if nothing changed meanwhile.
    pub async fn next(&mut self) -> Outcome {
        if self.outcomes.changed().await.is_err() && self.has_answered {
            std::future::pending::<()>().await;
        }
        self.latest()
    }

    /// The folder after a change that the caller made itself, which [`next`](Self::next) then does not repeat.
    ///
    /// Removals count at once. A file that is not known to have been renamed into place is waited for, but only for
    /// one quiet period.
    pub async fn scan_now(&mut self) -> Outcome {
        if self.outcomes.has_changed().is_ok() {
            // With no answer the thread has ended, and its last word stands.
            let _ = self.inbox.request_scan().await;
        }
        self.latest()
    }

    fn latest(&mut self) -> Outcome {
        self.has_answered = true;
        self.outcomes.borrow_and_update().clone()
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.inbox.close();
    }
}
