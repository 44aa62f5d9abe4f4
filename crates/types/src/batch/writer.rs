//! Builds the record batches of one partition.

use super::{Batch, BatchHeader, Compression, HEADER_BYTES, WireHeaders, nullable};
use crate::{Millis, varint};

/// A batch is cut here even if its topic allows more, because a reader must take a batch whole.
const TARGET_BATCH_BYTES: usize = 1 << 20;

/// A record that no batch of its topic can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the record takes {bytes} bytes, and the topic accepts at most {limit}")]
pub struct TooLarge {
    pub bytes: usize,
    pub limit: usize,
}

/// The batches of one partition in one epoch.
///
/// Sizes are counted before compression, which happens in `finish`, so whether a record fits never depends on its
/// content.
#[derive(Debug)]
pub struct BatchWriter {
    compression: Compression,
    max_batch_bytes: usize,
    full: Vec<PendingBatch>,
    full_bytes: usize,
    open: PendingBatch,
    /// The size of the last batch. The next one starts with that much room, so that it seldom has to move.
    expected_bytes: usize,
}

/// A batch that is still uncompressed and has no header.
#[derive(Debug, Default)]
struct PendingBatch {
    body: Vec<u8>,
    count: u32,
    base_timestamp: Millis,
    max_timestamp: Millis,
}

impl BatchWriter {
    pub fn new(compression: Compression, max_batch_bytes: usize) -> Self {
        let max_batch_bytes = max_batch_bytes.min(i32::MAX as usize);
        Self {
            compression,
            max_batch_bytes,
            full: Vec::new(),
            full_bytes: 0,
            open: PendingBatch::default(),
            expected_bytes: 0,
        }
    }

    /// Adds a record. After an error the writer is as it was.
    #[inline]
    pub fn push(
        &mut self,
        timestamp: Millis,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: WireHeaders<'_>,
    ) -> Result<(), TooLarge> {
        let content = nullable::size(key)
            + nullable::size(value)
            + varint::signed_size(headers.count as i64)
            + headers.encoded.len();
        let mut timestamp_delta = timestamp.wrapping_sub(self.open.base_timestamp);
        let mut length = record_length(timestamp_delta, self.open.count, content);
        let room = self.max_batch_bytes.min(TARGET_BATCH_BYTES);
        // A record that opens a batch is its base, so both of its deltas are 0 and its length must be computed again.
        if self.open.count == 0 || self.open.size_bytes() + framed(length) > room {
            timestamp_delta = 0;
            length = record_length(0, 0, content);
            self.begin_batch(timestamp, framed(length))?;
        }

        let PendingBatch { body, count, max_timestamp, .. } = &mut self.open;
        body.reserve(framed(length));
        varint::put_signed(length as i64, body);
        body.push(0); // The record's attributes, of which none is defined.
        varint::put_signed(timestamp_delta, body);
        varint::put_signed(i64::from(*count), body);
        nullable::put(key, body);
        nullable::put(value, body);
        varint::put_signed(headers.count as i64, body);
        body.extend_from_slice(headers.encoded);
        *count += 1;
        *max_timestamp = timestamp.max(*max_timestamp);
        Ok(())
    }

    fn begin_batch(&mut self, timestamp: Millis, record_bytes: usize) -> Result<(), TooLarge> {
        if HEADER_BYTES + record_bytes > self.max_batch_bytes {
            return Err(TooLarge { bytes: HEADER_BYTES + record_bytes, limit: self.max_batch_bytes });
        }
        self.close_batch();
        self.open.body.reserve(self.expected_bytes);
        self.open.base_timestamp = timestamp;
        self.open.max_timestamp = timestamp;
        Ok(())
    }

    fn close_batch(&mut self) {
        if self.open.count > 0 {
            self.expected_bytes = self.open.body.len().min(TARGET_BATCH_BYTES);
            self.full_bytes += self.open.size_bytes();
            self.full.push(std::mem::take(&mut self.open));
        }
    }

    /// The size of the batches so far, before compression.
    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.full_bytes + self.open.size_bytes()
    }

    /// The batches, each starting at offset 0. The writer is left empty.
    pub fn finish(&mut self) -> Vec<Batch> {
        self.close_batch();
        self.full_bytes = 0;
        self.full.drain(..).map(|pending| pending.finish(self.compression)).collect()
    }
}

impl PendingBatch {
    #[inline]
    fn size_bytes(&self) -> usize {
        if self.count == 0 { 0 } else { HEADER_BYTES + self.body.len() }
    }

    fn finish(self, compression: Compression) -> Batch {
        let header = BatchHeader::unsent(self.count, self.base_timestamp, self.max_timestamp);
        // A batch that compression would enlarge stays as it is, and so within its topic's limit.
        match compression.compress(&self.body).filter(|packed| packed.len() < self.body.len()) {
            Some(packed) => Batch { header: BatchHeader { compression, ..header }, body: packed.into() },
            None => Batch { header, body: self.body.into() },
        }
    }
}

/// What a record's length field says: one byte of attributes, two deltas, and the content.
#[inline]
fn record_length(timestamp_delta: Millis, offset_delta: u32, content_bytes: usize) -> usize {
    1 + varint::signed_size(timestamp_delta) + varint::signed_size(offset_delta.into()) + content_bytes
}

/// The size of a record together with its length field.
#[inline]
fn framed(length: usize) -> usize {
    varint::signed_size(length as i64) + length
}
