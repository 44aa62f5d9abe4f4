//! An instance's committed state, with one shelf for each step and partition.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::StateError;
use super::disk::{Disk, Files, Remains};
use super::loan::{Loan, Recalled};
use anabranch_types::{Millis, Name};

/// A topology, one of its steps, and a partition.
pub type StateId = (Name, Name, u32);

/// The local state of one instance. Clones share it.
#[derive(Clone)]
pub struct Store(pub(super) Arc<Shared>, Arc<Loan>);

pub(super) struct Shared {
    pub dir: PathBuf,
    pub disk: Disk,
    pub recalled: Recalled,
}

impl Store {
    /// Opens or creates the store in `dir`. `memory_bytes` bounds what it caches of its files.
    pub fn open(dir: &Path, memory_bytes: usize) -> Result<Self, StateError> {
        let refused = |error: io::Error| StateError::Disk { action: "open", dir: dir.into(), cause: error.to_string() };
        Ok(Self::on(dir, Disk::open(Files::open(dir, memory_bytes)?).map_err(refused)?))
    }

    /// A store that touches no disk.
    pub fn in_memory() -> Self {
        Self::on(Path::new("memory"), Disk::in_memory())
    }

    fn on(dir: &Path, disk: Disk) -> Self {
        Self(Arc::new(Shared { dir: dir.into(), disk, recalled: Recalled::default() }), Arc::default())
    }

    /// A handle that can be recalled apart from this one.
    pub fn lend(&self) -> Self {
        Self(self.0.clone(), Arc::default())
    }

    /// Nothing is written through this handle or its clones once anyone has opened a state after this call.
    pub fn recall(&self) {
        self.0.recalled.add(&self.1);
    }

    pub(super) fn permit(&self) -> Result<MutexGuard<'_, ()>, StateError> {
        self.1.permit().ok_or_else(|| self.refusal("write", "this worker's tasks were taken from it"))
    }

    /// Lets go of the directory. Every later use of it fails.
    pub fn close(&self) {
        self.0.disk.close();
    }

    /// The space that all its states take on disk.
    pub fn disk_bytes(&self) -> u64 {
        self.0.disk.stacks().iter().map(|stack| stack.size_bytes()).sum()
    }

    /// The states of which the disk holds a copy, in order.
    pub fn holdings(&self) -> Vec<StateId> {
        self.0.disk.stacks().iter().map(|stack| stack.id.clone()).collect()
    }

    /// When the copy on disk last lacked nothing of its changelog. None if there is no copy.
    pub fn followed_at(&self, id: &StateId) -> Option<Millis> {
        self.0.disk.stack(id).checkpoint().map(|checkpoint| checkpoint.followed_at)
    }

    /// Forgets a state that nobody has open, and gives its files to delete. It never waits, and so may do nothing.
    pub fn try_forget(&self, id: &StateId) -> Option<Remains> {
        self.0.disk.stack(id).try_clear()
    }

    pub(super) fn refusal(&self, action: &'static str, cause: impl ToString) -> StateError {
        StateError::Disk { action, dir: self.0.dir.clone(), cause: cause.to_string() }
    }
}
