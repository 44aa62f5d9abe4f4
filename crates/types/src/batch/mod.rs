//! Record batches in Kafka's format (magic 2), which both logs store.
//!
//! Reading borrows every record from its batch, and writing copies each record once. No input, however damaged, causes
//! a panic, or takes more memory than twice the bound that the caller gives and a codec's window (zstd's may be 128
//! MiB). Any `i64` is a valid timestamp, in any order.

mod chunk;
mod compression;
mod header;
mod nullable;
mod records;
#[cfg(test)]
mod tests;
mod writer;

use bytes::{Buf, Bytes};

pub use chunk::{Chunk, ChunkCursor};
pub use compression::Compression;
pub use header::{BatchHeader, HEADER_BYTES, ProducerState};
pub use records::{HeadersBuf, WireHeaders, WireRecord};
pub use writer::BatchWriter;

use crate::Offset;
use records::RecordCursor;

/// One whole record batch with a valid checksum. Clones share its bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    header: BatchHeader,
    /// The records, compressed as the header says.
    body: Bytes,
}

/// How a control batch ends its producer's transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    Abort,
    Commit,
}

/// A batch that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the record batch at offset {offset} {flaw}")]
pub struct BatchError {
    pub offset: Offset,
    pub flaw: BatchErrorKind,
}

/// What is wrong with a batch.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchErrorKind {
    #[error("is in message format v{0}, from before Kafka 0.11; only v2 can be read")]
    OldFormat(u8),
    #[error("is in message format v{0}, which is newer than this release; only v2 can be read")]
    NewFormat(u8),
    #[error("is damaged: {0}")]
    Damaged(&'static str),
    #[error("cannot be decompressed with {0}: {1}")]
    Undecodable(Compression, Box<str>),
    #[error("holds more than {0} bytes once decompressed")]
    Oversized(usize),
}

/// Splits a fetch response into batches. A broker may cut the last batch off, so that is no error. The iterator also
/// ends after the first error.
pub fn split(mut bytes: Bytes) -> impl Iterator<Item = Result<Batch, BatchError>> {
    std::iter::from_fn(move || {
        let batch = Batch::take(&mut bytes).transpose();
        if !matches!(batch, Some(Ok(_))) {
            bytes.clear();
        }
        batch
    })
}

impl Batch {
    /// Takes the first batch off `bytes`, if all of it is there.
    fn take(bytes: &mut Bytes) -> Result<Option<Self>, BatchError> {
        let Some((header, body_bytes)) = BatchHeader::decode(bytes)? else { return Ok(None) };
        bytes.advance(HEADER_BYTES);
        Ok(Some(Self { header, body: bytes.split_to(body_bytes) }))
    }

    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    /// The encoded size, header included.
    pub fn len_bytes(&self) -> usize {
        HEADER_BYTES + self.body.len()
    }

    pub fn record_count(&self) -> usize {
        self.header.record_count as usize
    }

    /// The records of an uncompressed batch. It ends after the first error.
    pub fn records(&self) -> impl Iterator<Item = Result<WireRecord<'_>, BatchError>> {
        let mut cursor = RecordCursor::default();
        until_error(move || cursor.next(self))
    }

    /// The same batch as a log stores it, starting at `base_offset`.
    pub fn at(&self, base_offset: Offset) -> Self {
        Self { header: BatchHeader { base_offset, ..self.header }, body: self.body.clone() }
    }

    /// The encoded header and the records, to be written one after the other. The records are not copied.
    pub fn encoded(&self) -> ([u8; HEADER_BYTES], Bytes) {
        (self.header.encode(&self.body), self.body.clone())
    }

    /// Like [`Self::encoded`], with the producer's id, epoch and sequence number in the header.
    pub fn encoded_with(&self, producer: ProducerState) -> ([u8; HEADER_BYTES], Bytes) {
        (self.header.with_producer(producer).encode(&self.body), self.body.clone())
    }

    /// The same batch uncompressed, unless its records then take more than `max_bytes`.
    pub fn decompress(self, max_bytes: usize) -> Result<Self, BatchError> {
        let codec = self.header.compression;
        if codec == Compression::None {
            return Ok(self);
        }
        // Compaction can leave a batch with no records, whose body is then no valid stream.
        let body = match self.header.record_count {
            0 => Vec::new(),
            _ => codec.decompress(&self.body, max_bytes).map_err(|flaw| self.error(flaw))?,
        };
        Ok(Self { header: BatchHeader { compression: Compression::None, ..self.header }, body: body.into() })
    }

    /// The transaction marker in a control batch. Other batches have none, nor has one that compaction emptied.
    pub fn marker(&self) -> Result<Option<Marker>, BatchError> {
        if !self.header.control {
            return Ok(None);
        }
        let Some(record) = self.records().next().transpose()? else { return Ok(None) };
        // The key is a version, then a type. Later versions may add to it, and other types are not for clients.
        match record.key {
            Some([_, _, 0, 0, ..]) => Ok(Some(Marker::Abort)),
            Some([_, _, 0, 1, ..]) => Ok(Some(Marker::Commit)),
            Some([_, _, _, _, ..]) => Ok(None),
            _ => Err(self.error(BatchErrorKind::Damaged("its control record has no type"))),
        }
    }

    /// An uncompressed batch without the records that `keep` refuses. The others keep their offsets.
    pub fn retain(&self, mut keep: impl FnMut(&WireRecord<'_>) -> bool) -> Result<Self, BatchError> {
        let mut header = BatchHeader { record_count: 0, max_timestamp: i64::MIN, ..self.header };
        let mut body = Vec::new();
        let mut cursor = RecordCursor::default();
        loop {
            let start = cursor.position();
            let Some(record) = cursor.next(self).transpose()? else { break };
            if keep(&record) {
                body.extend_from_slice(&self.body[start..cursor.position()]);
                header.record_count += 1;
                header.max_timestamp = header.max_timestamp.max(record.timestamp);
            }
        }
        Ok(Self { header, body: body.into() })
    }

    #[cold]
    fn error(&self, flaw: BatchErrorKind) -> BatchError {
        BatchError { offset: self.header.base_offset, flaw }
    }
}

/// Ends an iteration after its first error. A cursor repeats its error, which would keep a careless loop going for
/// ever.
fn until_error<T, E>(mut next: impl FnMut() -> Option<Result<T, E>>) -> impl Iterator<Item = Result<T, E>> {
    let mut failed = false;
    std::iter::from_fn(move || if failed { None } else { next().inspect(|item| failed = item.is_err()) })
}
