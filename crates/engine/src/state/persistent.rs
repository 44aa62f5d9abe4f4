//! The bottom layer of one state: its LSM tree on disk. If any part of the tree is damaged, all of it is wiped.

use std::io;
use std::sync::Arc;

use super::disk::{Checkpoint, LsmTree, is_damage};
use super::{Blob, StateError, StateId, Store};
use anabranch_types::{Millis, Offset, TopicId};

/// A state's entries on disk, and the changelog offset that they reflect.
pub(super) struct PersistentStore {
    store: Store,
    tree: Arc<LsmTree>,
    changelog: TopicId,
    checkpoint: Option<Checkpoint>,
    was_from_other_changelog: bool,
    /// Set once damage has wiped the tree, and returned by every later read and write. The layers above still rely on
    /// the wiped entries, so their next write would store a part of the state as if it were the whole.
    corruption: Option<StateError>,
}

impl PersistentStore {
    /// Opens the tree of `id`, and wipes it if it was not built from the topic `changelog`.
    pub fn open(store: &Store, id: StateId, changelog: TopicId) -> Result<Self, StateError> {
        // The state's previous owner may be stuck in a write, which would move the checkpoint that is read below.
        store.0.revoked.wait_for_writes();
        let tree = store.0.disk.tree(&id);
        let checkpoint = tree.checkpoint();
        let was_from_other_changelog = checkpoint.is_some_and(|checkpoint| checkpoint.changelog != changelog);
        let mut persistent =
            Self { store: store.clone(), tree, changelog, checkpoint, was_from_other_changelog, corruption: None };
        if was_from_other_changelog {
            persistent.wipe()?;
        }
        Ok(persistent)
    }

    /// The [`Checkpoint::caught_up_at`] of the last write, or 0.
    pub fn caught_up_at(&self) -> Millis {
        self.checkpoint.map_or(0, |checkpoint| checkpoint.caught_up_at)
    }

    pub fn was_from_other_changelog(&self) -> bool {
        self.was_from_other_changelog
    }

    pub fn offset(&self) -> Option<Offset> {
        self.checkpoint.map(|checkpoint| checkpoint.offset)
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<Blob>, StateError> {
        self.read(|tree| tree.get(key))
    }

    /// The first `limit` keys in `from..to`.
    pub fn keys(&mut self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<Blob>, StateError> {
        self.read(|tree| tree.keys(from, to, limit))
    }

    fn read<T: Default>(&mut self, read: impl FnOnce(&LsmTree) -> io::Result<T>) -> Result<T, StateError> {
        self.corruption.clone().map_or(Ok(()), Err)?;
        match self.checkpoint {
            Some(_) => read(&self.tree).map_err(|error| self.handle_error("read", error)),
            None => Ok(T::default()),
        }
    }

    /// Applies the changes that lead up to `offset`, all or none.
    pub fn write<'a>(
        &mut self,
        changes: impl Iterator<Item = (&'a Blob, Option<&'a Blob>)>,
        offset: Offset,
        caught_up_at: Millis,
    ) -> Result<(), StateError> {
        self.corruption.clone().map_or(Ok(()), Err)?;
        let checkpoint = Checkpoint { changelog: self.changelog, offset, caught_up_at };
        let written = self.store.permit().map(|_permit| self.tree.write(changes, checkpoint))?;
        written.map_err(|error| self.handle_error("write", error))?;
        self.checkpoint = Some(checkpoint);
        self.store.0.disk.schedule_merges(&self.tree);
        Ok(())
    }

    pub fn wipe(&mut self) -> Result<(), StateError> {
        let _permit = self.store.permit()?;
        self.checkpoint = None;
        self.tree.wipe().map_err(|error| self.store.disk_error("delete", error))
    }

    /// Wipes the tree because one of its values cannot be decoded, so that the state is restored from its changelog.
    pub fn wipe_undecodable(&mut self) -> StateError {
        let (topology, step, partition) = &self.tree.id;
        self.wipe_corrupt(format!("a value of step `{step}` of `{topology}`, partition {partition}, cannot be decoded"))
    }

    fn handle_error(&mut self, action: &'static str, error: io::Error) -> StateError {
        if is_damage(&error) { self.wipe_corrupt(error.to_string()) } else { self.store.disk_error(action, error) }
    }

    /// F3: deletes a tree that cannot be read. The error that this returns fails the task as corrupted, so the worker
    /// reopens the task and restores the state from its changelog.
    fn wipe_corrupt(&mut self, cause: String) -> StateError {
        let error = self.wipe().err().unwrap_or(StateError::Unreadable { dir: self.store.0.dir.clone(), cause });
        self.corruption.insert(error).clone()
    }
}
