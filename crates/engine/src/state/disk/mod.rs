//! The on-disk store: one log-structured merge tree (LSM tree) for each state.
//!
//! A tree is a list of immutable sorted files, called SSTables. A write adds one, a read tries them from newest to
//! oldest, and background merges (compactions) keep them few.
//!
//! There is no write-ahead log and no memtable here, because the changelog and the layers above already do those jobs.
//! So a write never waits for a sync, and merges only if the background threads have fallen far behind.
//!
//! Each SSTable records the changelog offset that it reflects. After a crash, a state consists of its SSTables up to
//! the first incomplete one. Only large merges are synced, so a power loss may leave none, and the state is then
//! restored from its changelog.

mod cursor;
mod files;
mod merge;
mod merge_threads;
mod page;
mod sstable;
#[cfg(test)]
mod tests;
mod tree;
mod writer;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

pub use files::{FORMAT_VERSION, Files, is_damage};
use merge_threads::MergeThreads;
pub use sstable::Checkpoint;
use sstable::SsTable;
pub use tree::{LsmTree, ObsoleteFiles};

use super::StateId;

/// All the LSM trees of one store, and the threads that merge their SSTables.
pub struct Disk {
    files: Arc<Files>,
    merge_threads: MergeThreads,
    trees: Mutex<BTreeMap<StateId, Arc<LsmTree>>>,
}

impl Disk {
    /// Finds the states in `files`, and deletes whatever belongs to none.
    pub fn open(files: Files) -> io::Result<Self> {
        let (files, mut found) = (Arc::new(files), BTreeMap::<StateId, Vec<SsTable>>::new());
        for file in files.list()? {
            match SsTable::open(&files, file) {
                Ok(sstable) => found.entry(sstable.footer.state.clone()).or_default().push(sstable),
                Err(error) if is_damage(&error) => {
                    tracing::debug!(target: "anabranch::state::disk", "state file {error}, as after a stop in mid-write, and is deleted");
                    files.remove(file)?;
                }
                Err(error) => return Err(error),
            }
        }
        let recover =
            |(id, sstables): (StateId, _)| Ok((id.clone(), Arc::new(LsmTree::recover(&files, id, sstables)?)));
        let trees: BTreeMap<_, _> = found.into_iter().map(recover).collect::<io::Result<_>>()?;
        let merge_threads = MergeThreads::threads()?;
        trees.values().for_each(|tree| merge_threads.schedule_merges(tree));
        Ok(Self { merge_threads, trees: Mutex::new(trees), files })
    }

    /// A store in memory. It has no threads, so whoever writes also merges.
    pub fn in_memory() -> Self {
        Self { files: Arc::new(Files::in_memory()), merge_threads: MergeThreads::default(), trees: Mutex::default() }
    }

    /// The tree of `id`, which is empty if it has never been written.
    pub fn tree(&self, id: &StateId) -> Arc<LsmTree> {
        let new = || Arc::new(LsmTree::empty(&self.files, id.clone()));
        self.trees.lock().entry(id.clone()).or_insert_with(new).clone()
    }

    /// The trees that are not empty, in order of id.
    pub fn trees(&self) -> Vec<Arc<LsmTree>> {
        let mut trees = self.trees.lock();
        trees.retain(|_, tree| Arc::strong_count(tree) > 1 || tree.checkpoint().is_some());
        trees.values().filter(|tree| tree.checkpoint().is_some()).cloned().collect()
    }

    /// Schedules the merges that are due in `tree`. Call it after each write.
    pub fn schedule_merges(&self, tree: &Arc<LsmTree>) {
        self.merge_threads.schedule_merges(tree);
    }

    /// Lets go of the directory. Every later use fails.
    pub fn close(&self) {
        self.files.refuse_use();
        self.merge_threads.join();
        self.files.unlock();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.close();
    }
}
