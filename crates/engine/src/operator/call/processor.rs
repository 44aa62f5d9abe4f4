//! What a processor is, and all that it can reach. Nothing that it does takes effect before it has returned.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::store::entry_key;
use crate::format::{Json, encode, json};
use crate::operator::Record;
use crate::operator::stored::StoredBytes;
use crate::record::{Body, Unreadable, Value};
use crate::state::{State, StateError};
use anabranch_types::Millis;

const MAX_NAME_BYTES: usize = 1 << 10;

/// Why a function or a processor refuses a record. The topology's `errors` says what becomes of it.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// The logic of a `call` step. One value serves all the step's tasks, and keeps what it remembers in the [`Context`].
///
/// A record may be given to it again after a crash or an error, though its effects are committed only once. So it
/// should depend on nothing but its arguments, and it should not block: other tasks share its thread.
///
/// If a method returns an error, nothing that it did takes effect. If it panics, its task stops at that record whatever
/// `errors` says, and all others go on.
pub trait Processor: Send + Sync + 'static {
    /// Takes one event. Only what it emits goes on.
    fn process(&self, event: &Event<'_>, cx: &mut Context<'_>) -> Result<(), Error>;

    /// Called once the step's watermark is past a timer, whose key and time `cx` has.
    fn on_timer(&self, _cx: &mut Context<'_>) -> Result<(), Error> {
        Ok(())
    }
}

/// An event on its way into a [`Processor`]. Its key and time are in the [`Context`].
pub struct Event<'a>(pub(super) &'a Record<'a>);

impl Event<'_> {
    /// The value, read as if from its JSON. NaN, infinity or broken text is an error only in a field that `T` has.
    pub fn value<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let read = |value: &Value| -> Result<T, Error> {
            Ok(serde_json::from_slice(encode(&Json, &Body::Owned(value), &mut Vec::new())?.unwrap_or(b"null"))?)
        };
        // The bytes that were read may be framed.
        let value = self.0.value.to_value()?;
        read(&value).or_else(|error| {
            // serde_json passes over half a surrogate pair in a field that it ignores, and reads it as no type.
            let ignorable = |_: &str| Value::Unreadable(Unreadable(r#""\ud800""#.into()));
            read(&value.replacing_invalid(&ignorable)).map_err(|_| error)
        })
    }

    /// The last header called `name`.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.0.headers.iter().filter(|header| header.0 == name.as_bytes()).last()?.1
    }
}

/// What one call of a processor has asked for.
#[derive(Default)]
pub(super) struct Effects {
    /// By stored key. None deletes.
    pub writes: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    /// Whether each is to be set or cancelled.
    pub timers: BTreeMap<Millis, bool>,
    pub results: Vec<Value>,
    /// An error from the store. It is not the record's fault, so it stops the task even if the processor ignores it.
    pub store_error: Option<StateError>,
}

/// A processor's view of one key: its store, its timers, and the rest of the flow.
///
/// The store holds named values, as JSON. It and the timers need the step to have an `id`; they commit with the output,
/// and move and restore with the task.
pub struct Context<'a> {
    pub(super) key: Option<&'a [u8]>,
    pub(super) time: Millis,
    pub(super) is_timer: bool,
    pub(super) state: Option<&'a mut State>,
    pub(super) effects: &'a mut Effects,
}

impl Context<'_> {
    /// The key of the event or timer. In a step with an `id` it is None only for a key that is not UTF-8, which takes
    /// `key_format: bytes`.
    pub fn key(&self) -> Option<&str> {
        self.key.and_then(|key| str::from_utf8(key).ok())
    }

    /// The same key, whether or not it is text.
    pub fn key_bytes(&self) -> Option<&[u8]> {
        self.key
    }

    /// The time of the event or timer, in milliseconds since the Unix epoch.
    pub fn time(&self) -> i64 {
        self.time
    }

    /// Sends `value` on, with this key and time, and with the event's headers.
    pub fn emit<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.effects.results.push(json::parse(&serde_json::to_vec(value)?)?.within_limits()?);
        Ok(())
    }

    /// This key's value called `name`, if it has one.
    pub fn get<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Error> {
        let key = self.entry_key(name)?;
        let bytes = match (self.effects.writes.get(&key), &mut self.state) {
            (Some(written), _) => written.as_deref(),
            (None, Some(state)) => {
                let found = state.find(&key, StoredBytes::decode);
                let slot = found.inspect_err(|error| self.effects.store_error = Some(error.clone()))?;
                state.get::<StoredBytes>(slot).map(|entry| &entry.0[..])
            }
            (None, None) => None,
        };
        let value = bytes.map(serde_json::from_slice).transpose();
        value.map_err(|error| format!("cannot read the stored value `{name}`: {error}").into())
    }

    /// Sets this key's value called `name`. It stays until it is deleted.
    pub fn put<T: Serialize + ?Sized>(&mut self, name: &str, value: &T) -> Result<(), Error> {
        self.effects.writes.insert(self.entry_key(name)?, Some(serde_json::to_vec(value)?));
        Ok(())
    }

    /// Deletes this key's value called `name`, if it has one.
    pub fn delete(&mut self, name: &str) -> Result<(), Error> {
        self.effects.writes.insert(self.entry_key(name)?, None);
        Ok(())
    }

    /// Has [`Processor::on_timer`] called for this key once the step's watermark is past `time`.
    ///
    /// A key has up to 1,000 timers, and one for each time. A timer may set only later ones. One that is behind the
    /// watermark fires at once and, if a later step follows time, emits with the watermark's time.
    pub fn set_timer(&mut self, time: i64) -> Result<(), Error> {
        self.stateful_key()?;
        if self.is_timer && time <= self.time {
            return Err(format!("the timer for {} set one for {time}, which is not later", self.time).into());
        }
        self.effects.timers.insert(time, true);
        Ok(())
    }

    /// Cancels this key's timer for `time`, if it has one.
    pub fn cancel_timer(&mut self, time: i64) -> Result<(), Error> {
        self.stateful_key()?;
        self.effects.timers.insert(time, false);
        Ok(())
    }

    fn stateful_key(&self) -> Result<&[u8], Error> {
        self.key.filter(|_| self.state.is_some()).ok_or_else(|| "it keeps state, so give its step an `id`".into())
    }

    fn entry_key(&self, name: &str) -> Result<Vec<u8>, Error> {
        if name.len() > MAX_NAME_BYTES {
            return Err(format!("the name of a stored value is longer than the limit of {MAX_NAME_BYTES} bytes").into());
        }
        Ok(entry_key(self.stateful_key()?, name))
    }
}
