//! What one read of a partition returns.

use super::records::RecordCursor;
use super::{Batch, BatchError, WireRecord, until_error};
use crate::{Offset, TopicId};

const CACHE_LINE_BYTES: usize = 64;
/// Prefetching more would push the first records out of the CPU's L1 cache.
const MAX_PREFETCH_BYTES: usize = 32 << 10;

/// The committed records of one partition in `from..next`.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub topic_id: TopicId,
    /// The offset that was asked for. The first batch may start earlier.
    pub from: Offset,
    /// The offset to read from next. It is past any markers, aborted records and gaps left by compaction.
    pub next: Offset,
    /// The partition's high watermark, which an open transaction may keep `next` from reaching.
    pub end: Offset,
    /// Checked and uncompressed, with no control or aborted batch among them.
    pub batches: Vec<Batch>,
}

impl Chunk {
    pub fn size_bytes(&self) -> usize {
        self.batches.iter().map(Batch::len_bytes).sum()
    }

    /// The records in `from..next`. It ends after the first error.
    pub fn records(&self) -> impl Iterator<Item = Result<WireRecord<'_>, BatchError>> {
        let mut cursor = ChunkCursor::default();
        until_error(move || cursor.next(self))
    }
}

/// A position inside a chunk, so that a reader can stop and go on. The default is the start; copy it to look ahead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChunkCursor {
    batch: usize,
    within: RecordCursor,
}

impl ChunkCursor {
    /// Loads roughly the next `records` records of the current batch into the CPU cache. Decoding would otherwise stall
    /// on memory at each record, whereas the CPU can overlap these reads.
    pub fn warm(self, chunk: &Chunk, records: usize) {
        let Some(batch) = chunk.batches.get(self.batch) else { return };
        let rest = batch.body.get(self.within.position()..).unwrap_or_default();
        let bytes = batch.body.len() / batch.header.record_count.max(1) as usize * records;
        let lines = rest[..rest.len().min(bytes).min(MAX_PREFETCH_BYTES)].iter().step_by(CACHE_LINE_BYTES);
        std::hint::black_box(lines.fold(0, |all, byte| all ^ byte));
    }

    /// The next record in `from..next`. It does not move past an error, so damage is never skipped.
    #[inline(always)]
    pub fn next<'a>(&mut self, chunk: &'a Chunk) -> Option<Result<WireRecord<'a>, BatchError>> {
        loop {
            match self.within.next(chunk.batches.get(self.batch)?) {
                None => *self = Self { batch: self.batch + 1, within: RecordCursor::default() },
                Some(Ok(record)) if record.offset < chunk.from || record.offset >= chunk.next => {}
                found => return found,
            }
        }
    }
}
