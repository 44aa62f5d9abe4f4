//! One state's part of the store, which is given up whole if any of it is damaged.

use std::io;
use std::sync::Arc;

use super::disk::{Checkpoint, Stack, is_damage};
use super::{Blob, StateError, StateId, Store};
use anabranch_types::{Millis, Offset, TopicId};

/// A state's entries on disk, and the changelog offset that they reflect.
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
