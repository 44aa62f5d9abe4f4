//! Typed access to the values in a lookup's state. Reading or taking from an empty slot does not count as a change, so
//! it writes nothing to the changelog.

use std::marker::PhantomData;

use crate::operator::stored::PostcardValue;
use crate::record::Value;
use crate::state::{CacheSlot, State, StateError};

/// A slot of a state whose value, if there is one, has the type `T`.
pub struct TypedSlot<T>(CacheSlot, PhantomData<T>);

impl<T: PostcardValue> TypedSlot<T> {
    /// Finds the key that is `kind` and then `parts`, and leaves that key in `buffer`.
    #[inline]
    pub fn at(kind: u8, parts: &[&[u8]], buffer: &mut Vec<u8>, state: &mut State) -> Result<Self, StateError> {
        buffer.clear();
        buffer.push(kind);
        parts.iter().for_each(|part| buffer.extend_from_slice(part));
        Self::find(buffer, state)
    }

    #[inline]
    pub fn find(key: &[u8], state: &mut State) -> Result<Self, StateError> {
        let slot = state.find(key, T::decode)?;
        Ok(Self(slot, PhantomData))
    }

    pub fn get<'a>(&self, state: &'a State) -> Option<&'a T> {
        state.get(self.0)
    }

    /// The value, which from now on counts as changed.
    pub fn get_mut<'a>(&self, state: &'a mut State) -> Option<&'a mut T> {
        self.get(state)?;
        state.get_mut(self.0)
    }

    pub fn put(&self, value: T, state: &mut State) {
        state.put(self.0, value);
    }

    pub fn take(&self, state: &mut State) -> Option<T> {
        self.get(state)?;
        state.take(self.0).map(|value| *value)
    }
}

impl TypedSlot<Value> {
    /// Stores a row's new value, or with null deletes it. Returns whether there was or is a row.
    pub fn replace(&self, value: Value, state: &mut State) -> bool {
        if value.is_null() {
            return self.take(state).is_some();
        }
        self.put(value, state);
        true
    }
}

/// Counts up from 1 under the key `kind`.
pub fn next_number(kind: u8, state: &mut State) -> Result<u64, StateError> {
    let slot = TypedSlot::<u64>::find(&[kind], state)?;
    if let Some(number) = slot.get_mut(state) {
        *number += 1;
        return Ok(*number);
    }
    slot.put(1, state);
    Ok(1)
}

/// A key's length, to go before it where more follows, so that no key is the start of another.
pub fn length_of(key: &[u8]) -> [u8; 2] {
    (key.len() as u16).to_be_bytes()
}
