//! An instance's committed state, with one shelf for each step and partition.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::disk::{Checkpoint, Disk, Files, Remains, Stack, is_damage};
use super::loan::{Loan, Recalled};
use super::{Blob, StateError};
use crate::model::{Millis, Name, Offset, TopicId};

/// A topology, one of its steps, and a partition.
pub type StateId = (Name, Name, u32);

/// The local state of one instance. Clones share it.
#[derive(Clone)]
pub struct Store(Arc<Shared>, Arc<Loan>);

struct Shared {
    dir: PathBuf,
    disk: Disk,
    recalled: Recalled,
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

    fn permit(&self) -> Result<MutexGuard<'_, ()>, StateError> {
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

    fn refusal(&self, action: &'static str, cause: impl ToString) -> StateError {
        StateError::Disk { action, dir: self.0.dir.clone(), cause: cause.to_string() }
    }
}

/// One state's part of the disk: its entries, and the changelog offset that they reflect.
pub(super) struct Shelf {
    store: Store,
    stack: Arc<Stack>,
    changelog: TopicId,
    checkpoint: Option<Checkpoint>,
    was_foreign: bool,
    /// The layers above still count on what was wiped, so their next write would make a part look like the whole.
    condemned: Option<StateError>,
}

impl Shelf {
    /// Whatever does not come from the topic `changelog` is wiped.
    pub fn open(store: &Store, id: StateId, changelog: TopicId) -> Result<Self, StateError> {
        store.0.recalled.outwait();
        let stack = store.0.disk.stack(&id);
        let checkpoint = stack.checkpoint();
        let was_foreign = checkpoint.is_some_and(|checkpoint| checkpoint.changelog != changelog);
        let mut shelf = Self { store: store.clone(), stack, changelog, checkpoint, was_foreign, condemned: None };
        if was_foreign {
            shelf.wipe()?;
        }
        Ok(shelf)
    }

    /// As last written.
    pub fn followed_at(&self) -> Millis {
        self.checkpoint.map_or(0, |checkpoint| checkpoint.followed_at)
    }

    pub fn was_foreign(&self) -> bool {
        self.was_foreign
    }

    pub fn offset(&self) -> Option<Offset> {
        self.checkpoint.map(|checkpoint| checkpoint.offset)
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<Blob>, StateError> {
        self.read(|stack| stack.get(key))
    }

    /// The first `limit` keys in `from..to`.
    pub fn keys(&mut self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<Blob>, StateError> {
        self.read(|stack| stack.keys(from, to, limit))
    }

    fn read<T: Default>(&mut self, read: impl FnOnce(&Stack) -> io::Result<T>) -> Result<T, StateError> {
        self.condemned.clone().map_or(Ok(()), Err)?;
        match self.checkpoint {
            Some(_) => read(&self.stack).map_err(|error| self.explain("read", error)),
            None => Ok(T::default()),
        }
    }

    /// Applies the changes that lead up to `offset`, all or none.
    pub fn write<'a>(
        &mut self,
        changes: impl Iterator<Item = (&'a Blob, Option<&'a Blob>)>,
        offset: Offset,
        followed_at: Millis,
    ) -> Result<(), StateError> {
        self.condemned.clone().map_or(Ok(()), Err)?;
        let checkpoint = Checkpoint { changelog: self.changelog, offset, followed_at };
        let written = self.store.permit().map(|_permit| self.stack.write(changes, checkpoint))?;
        written.map_err(|error| self.explain("write", error))?;
        self.checkpoint = Some(checkpoint);
        self.store.0.disk.tidy(&self.stack);
        Ok(())
    }

    pub fn wipe(&mut self) -> Result<(), StateError> {
        let _permit = self.store.permit()?;
        self.checkpoint = None;
        self.stack.wipe().map_err(|error| self.store.refusal("delete", error))
    }

    /// Gives up a shelf that holds something undecodable, so that it is rebuilt.
    pub fn condemn(&mut self) -> StateError {
        let (topology, step, partition) = &self.stack.id;
        self.give_up(format!("a value of step `{step}` of `{topology}`, partition {partition}, cannot be decoded"))
    }

    fn explain(&mut self, action: &'static str, error: io::Error) -> StateError {
        if is_damage(&error) { self.give_up(error.to_string()) } else { self.store.refusal(action, error) }
    }

    fn give_up(&mut self, cause: String) -> StateError {
        let error = self.wipe().err().unwrap_or(StateError::Unreadable { dir: self.store.0.dir.clone(), cause });
        self.condemned.insert(error).clone()
    }
}
