//! The events that a join buffers. Each is stored once and whole, under a key that sorts by time, and never changes.

use serde::{Deserialize, Serialize};

use super::{EVENTS, STRAGGLERS};
use crate::format::{RetainedValue, RetainedValueReader};
use crate::operator::stored::StoredTime;
use crate::operator::{Port, Record};
use crate::record::{ValueError, binary};
use crate::state::{CacheSlot, State, StateError, Stored, sortable_time, split_sortable_time};
use anabranch_types::Millis;
use anabranch_types::batch::HeadersBuf;

type Headers<'a> = Vec<(&'a [u8], Option<&'a [u8]>)>;

/// Identifies a buffered event. Ids sort by time, and then by number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EventId {
    pub time: Millis,
    pub number: u64,
}

impl EventId {
    const BYTES: usize = 16;
    /// A flag in the number of a straggler, so that other events need no read of a stored horizon.
    const STRAGGLER: u64 = 1 << 62;

    pub fn new(time: Millis, arrival: u64, is_straggler: bool) -> Self {
        Self { time, number: if is_straggler { arrival | Self::STRAGGLER } else { arrival } }
    }

    pub fn is_straggler(self) -> bool {
        self.number & Self::STRAGGLER != 0
    }

    /// For a straggler: the horizon that it was behind when it came.
    pub fn horizon(self, port: Port, state: &mut State) -> Result<Option<Millis>, StateError> {
        if !self.is_straggler() {
            return Ok(None);
        }
        let slot = self.find_horizon(port, state)?;
        Ok(state.get::<StoredTime>(slot).map(|horizon| horizon.0))
    }

    pub fn find_horizon(self, port: Port, state: &mut State) -> Result<CacheSlot, StateError> {
        state.find(&[&[STRAGGLERS + port.0][..], &self.to_bytes()].concat(), StoredTime::decode)
    }

    /// Bytes that sort as ids do.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&sortable_time(self.time));
        bytes[8..].copy_from_slice(&self.number.to_be_bytes());
        bytes
    }

    /// The id that a stored key ends with.
    pub fn of_key(key: &[u8]) -> Option<Self> {
        let (time, number) = split_sortable_time(key.last_chunk::<{ Self::BYTES }>()?)?;
        Some(Self { time, number: u64::from_be_bytes(number.try_into().ok()?) })
    }

    /// The stored key of this [`BufferedEvent`] of the side `port`.
    pub fn key(self, port: Port) -> [u8; 1 + Self::BYTES] {
        let mut key = [EVENTS + port.0; 1 + Self::BYTES];
        key[1..].copy_from_slice(&self.to_bytes());
        key
    }

    pub fn find(self, port: Port, state: &mut State) -> Result<CacheSlot, StateError> {
        state.find(&self.key(port), |bytes| Some(BufferedEvent(bytes.into())))
    }
}

/// The join key, the headers and the [`RetainedValue`] value of an event. They stay encoded, which takes a fraction of the
/// memory.
pub struct BufferedEvent(Box<[u8]>);

impl BufferedEvent {
    pub fn new(key: &[u8], record: &Record<'_>, buffer: &mut Vec<u8>) -> Result<Self, ValueError> {
        buffer.clear();
        let headers: Headers<'_> = record.headers.iter().collect();
        binary::put(&(key, headers), buffer);
        RetainedValue::write(&record.value, record.wire_key, buffer)?;
        Ok(Self(buffer[..].into()))
    }

    /// The stored `event`, under another join key.
    pub fn with_key(key: &[u8], event: &[u8]) -> Option<Self> {
        let ((_, rest), mut bytes): ((&[u8], _), _) = (postcard::take_from_bytes(event).ok()?, Vec::new());
        binary::put(&key, &mut bytes);
        Some(Self([&bytes, rest].concat().into()))
    }

    pub fn key(&self) -> Option<&[u8]> {
        postcard::from_bytes(&self.0).ok()
    }

    pub fn value(&self) -> Option<RetainedValue> {
        let (_, mut value): ((&[u8], Headers<'_>), _) = postcard::take_from_bytes(&self.0).ok()?;
        RetainedValue::read(&mut value).ok()
    }

    /// Loads the value into `reader`, and writes the headers over `headers`.
    pub fn load(&self, reader: &mut RetainedValueReader, headers: &mut HeadersBuf) -> Option<()> {
        let ((_, own), value): ((&[u8], Headers<'_>), _) = postcard::take_from_bytes(&self.0).ok()?;
        headers.clear();
        own.into_iter().for_each(|(name, value)| headers.push(name, value));
        reader.load(value).ok()
    }
}

impl Stored for BufferedEvent {
    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.0);
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.0.len()
    }
}
