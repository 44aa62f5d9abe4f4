//! Watches a folder, and yields a snapshot of its files after each change.
//!
//! A snapshot never holds a half-written file, as far as that can be known. A file that is renamed into place counts at
//! once. A file that is written in place, or removed, counts after a quiet period of 300 ms. If the system shows that a
//! writer still has the file open, that period starts when the writer closes it.
//!
//! A file that cannot be read never counts as deleted. A topology and the files that it refers to come in one snapshot
//! if they were changed together.
//!
//! The content always comes from scanning. The system's file events only trigger an earlier scan, so a change that
//! fires no event is just noticed later. Compiling the files is the caller's job.

mod debounce;
mod events;
mod scan;
mod scan_loop;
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

use events::{EventQueue, FolderWatches};
pub(crate) use scan::is_wanted;
use scan_loop::ScanLoop;

/// How long a file that is written in place, or removed, must stay as it is.
const QUIET_PERIOD: Duration = Duration::from_millis(300);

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

type WatchResult = Result<Snapshot, WatchError>;

/// Follows one folder, on a thread of its own, until it is dropped.
pub struct Watcher {
    queue: Arc<EventQueue>,
    /// Holds only the latest result, so a slow reader skips the ones between. Its initial value is an error, which is
    /// seen only if the thread did not start.
    outcomes: watch::Receiver<WatchResult>,
    has_answered: bool,
}

impl Watcher {
    /// Starts to follow `folder`, which need not exist yet.
    pub fn start(folder: &Path, references: References) -> Self {
        Self::start_with(folder, references, QUIET_PERIOD, FolderWatches::connect)
    }

    fn start_with(
        folder: &Path,
        references: References,
        quiet: Duration,
        connect: fn(Arc<EventQueue>) -> FolderWatches,
    ) -> Self {
        let queue = Arc::new(EventQueue::default());
        let cause = "no thread could be started to watch it".to_owned();
        let (sender, outcomes) = watch::channel(Err(WatchError::Unreadable { folder: folder.to_owned(), cause }));
        let (scan_loop, shared) = (ScanLoop::new(folder, references, quiet), queue.clone());
        let run = move || scan_loop.run(&shared, connect(shared.clone()), &sender);
        if let Err(error) = std::thread::Builder::new().name("watch".to_owned()).spawn(run) {
            tracing::error!("cannot start a thread to watch `{}`: {error}", folder.display());
        }
        Self { queue, outcomes, has_answered: false }
    }

    /// Returns first the folder as it is, and then each stable change. Cancel-safe.
    ///
    /// While the folder cannot be read there is one error. When it can be read again there is a snapshot, even if
    /// nothing has changed.
    pub async fn next(&mut self) -> WatchResult {
        if self.outcomes.changed().await.is_err() && self.has_answered {
            std::future::pending::<()>().await;
        }
        self.latest()
    }

    /// The folder after a change that the caller made itself, which [`next`](Self::next) then does not repeat.
    ///
    /// Removals count at once. A file that is not known to have been renamed into place is waited for, but only for
    /// one quiet period.
    pub async fn scan_now(&mut self) -> WatchResult {
        if self.outcomes.has_changed().is_ok() {
            // No answer means that the thread has ended. Its last result is returned then.
            let _ = self.queue.request_scan().await;
        }
        self.latest()
    }

    fn latest(&mut self) -> WatchResult {
        self.has_answered = true;
        self.outcomes.borrow_and_update().clone()
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.queue.close();
    }
}
