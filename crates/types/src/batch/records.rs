//! The records inside a batch, and their headers.

use super::{Batch, BatchError, BatchErrorKind, BatchHeader, Compression, nullable};
use crate::{Millis, Offset, varint};

/// A record, borrowed from its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WireRecord<'a> {
    pub offset: Offset,
    pub timestamp: Millis,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: WireHeaders<'a>,
}

/// A record's headers, checked but still encoded, so that passing them on is one copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WireHeaders<'a> {
    pub(super) count: usize,
    pub(super) encoded: &'a [u8],
}

/// Reusable space in which to build headers.
#[derive(Clone, Debug, Default)]
pub struct HeadersBuf {
    count: usize,
    encoded: Vec<u8>,
}

impl<'a> WireHeaders<'a> {
    /// Names and values in their order. A name may come more than once.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + use<'a> {
        let mut rest = self.encoded;
        std::iter::from_fn(move || take_header(&mut rest))
    }

    #[inline]
    pub fn len_bytes(&self) -> usize {
        self.encoded.len()
    }

    /// Reads headers that fill `input` exactly.
    #[inline(always)]
    fn decode(mut input: &'a [u8]) -> Option<Self> {
        let count = usize::try_from(varint::take_signed(&mut input)?).ok()?;
        let encoded = input;
        for _ in 0..count {
            take_header(&mut input)?;
        }
        input.is_empty().then_some(Self { count, encoded })
    }
}

#[inline]
fn take_header<'a>(input: &mut &'a [u8]) -> Option<(&'a [u8], Option<&'a [u8]>)> {
    Some((nullable::take(input)??, nullable::take(input)?))
}

impl HeadersBuf {
    #[inline]
    pub fn clear(&mut self) {
        self.count = 0;
        self.encoded.clear();
    }

    #[inline]
    pub fn push(&mut self, name: &[u8], value: Option<&[u8]>) {
        self.count += 1;
        nullable::put(Some(name), &mut self.encoded);
        nullable::put(value, &mut self.encoded);
    }

    #[inline]
    pub fn as_wire(&self) -> WireHeaders<'_> {
        WireHeaders { count: self.count, encoded: &self.encoded }
    }
}

/// A position among one batch's records. It does not move past an error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct RecordCursor {
    position: usize,
    records_read: u32,
}

impl RecordCursor {
    /// Where the next record starts in the batch's body.
    pub fn position(self) -> usize {
        self.position
    }

    #[inline(always)]
    pub fn next<'a>(&mut self, batch: &'a Batch) -> Option<Result<WireRecord<'a>, BatchError>> {
        let damaged = |why| Some(Err(batch.error(BatchErrorKind::Damaged(why))));
        if batch.header.compression != Compression::None {
            return damaged("it was read while still compressed");
        }
        let mut rest = batch.body.get(self.position..)?;
        if self.records_read == batch.header.record_count {
            return if rest.is_empty() { None } else { damaged("it has bytes after its last record") };
        }
        let Some(record) = take_record(&mut rest, &batch.header) else {
            return damaged("one of its records is malformed");
        };
        self.position = batch.body.len() - rest.len();
        self.records_read += 1;
        Some(Ok(record))
    }
}

#[inline(always)]
fn take_record<'a>(input: &mut &'a [u8], batch: &BatchHeader) -> Option<WireRecord<'a>> {
    let (_unused_attributes, mut fields) = nullable::take(input)??.split_first()?;
    let own_timestamp = batch.base_timestamp.wrapping_add(varint::take_signed(&mut fields)?);
    let offset_delta =
        varint::take_signed(&mut fields).filter(|delta| (0..=batch.last_offset_delta.into()).contains(delta))?;
    Some(WireRecord {
        offset: Offset(batch.base_offset.0.checked_add(offset_delta)?),
        timestamp: if batch.log_append_time { batch.max_timestamp } else { own_timestamp },
        key: nullable::take(&mut fields)?,
        value: nullable::take(&mut fields)?,
        headers: WireHeaders::decode(fields)?,
    })
}
