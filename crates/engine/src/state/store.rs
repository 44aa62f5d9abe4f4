//! The store: the committed local state of one instance, with one LSM tree for each step and partition.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::StateError;
use super::disk::{Disk, Files, ObsoleteFiles};
use super::lease::{RevokedLeases, WriteLease};
use anabranch_types::{Millis, Name};

/// A topology, one of its steps, and a partition.
pub type StateId = (Name, Name, u32);

/// A handle to the local state of one instance. Clones share both the state and the write lease.
#[derive(Clone)]
pub struct Store(pub(super) Arc<Shared>, Arc<WriteLease>);

pub(super) struct Shared {
    pub dir: PathBuf,
    pub disk: Disk,
    pub revoked: RevokedLeases,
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
        Self(Arc::new(Shared { dir: dir.into(), disk, revoked: RevokedLeases::default() }), Arc::default())
    }

    /// A handle to the same state, with a write lease that can be revoked separately.
    pub fn with_new_lease(&self) -> Self {
        Self(self.0.clone(), Arc::default())
    }

    /// Revokes the lease of this handle and its clones. A write already under way may finish, but opening a state waits
    /// for that.
    pub fn revoke_lease(&self) {
        self.0.revoked.add(&self.1);
    }

    pub(super) fn permit(&self) -> Result<MutexGuard<'_, ()>, StateError> {
        self.1.permit().ok_or_else(|| self.disk_error("write", "this worker's tasks were taken from it"))
    }

    /// Lets go of the directory. Every later use of it fails.
    pub fn close(&self) {
        self.0.disk.close();
    }

    /// The space that all its states take on disk.
    pub fn disk_bytes(&self) -> u64 {
        self.0.disk.trees().iter().map(|tree| tree.size_bytes()).sum()
    }

    /// The space that each state takes on disk.
    pub fn stored_sizes(&self) -> Vec<(StateId, u64)> {
        self.0.disk.trees().iter().map(|tree| (tree.id.clone(), tree.size_bytes())).collect()
    }

    /// The states of which the disk holds a copy, in order.
    pub fn stored_states(&self) -> Vec<StateId> {
        self.0.disk.trees().iter().map(|tree| tree.id.clone()).collect()
    }

    /// When the copy on disk was last known to be caught up with its changelog. None if there is no copy.
    pub fn caught_up_at(&self, id: &StateId) -> Option<Millis> {
        self.0.disk.tree(id).checkpoint().map(|checkpoint| checkpoint.caught_up_at)
    }

    /// Forgets a state that nobody has open, and returns its files for the caller to delete. Returns `None` rather than
    /// wait for the state's lock.
    pub fn try_forget(&self, id: &StateId) -> Option<ObsoleteFiles> {
        self.0.disk.tree(id).try_clear()
    }

    pub(super) fn disk_error(&self, action: &'static str, cause: impl ToString) -> StateError {
        StateError::Disk { action, dir: self.0.dir.clone(), cause: cause.to_string() }
    }
}
