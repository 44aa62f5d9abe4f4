//! The fetched records of one input.
//!
//! Records that have been read are kept until their epoch is sealed, so that the epoch can be replayed after a failure.
//! A long epoch **forgets** them to save memory, and must then fetch them again for a replay.

use std::collections::VecDeque;

use crate::operator::{OperatorError, TaskFailure};
use anabranch_types::batch::{Chunk, ChunkCursor, WireRecord};
use anabranch_types::{Offset, Partition};

/// One chunk is fetched while another is read.
const MAX_UNREAD_CHUNKS: usize = 2;

#[derive(Default)]
pub struct InputBuffer {
    chunks: VecDeque<Chunk>,
    /// The chunk being read, and the position in it.
    current: usize,
    cursor: ChunkCursor,
    /// The position in the first chunk at the last seal.
    sealed: ChunkCursor,
    /// Chunks of the open epoch have been dropped.
    has_forgotten: bool,
    /// The offset after the last chunk.
    fetched: Offset,
    /// The end offset of the partition, according to the last chunk.
    end: Option<Offset>,
    /// The end offset according to the first chunk. After a rewind that must fetch again, it is at least the offset
    /// that had been fetched.
    first_end: Option<Offset>,
}

impl InputBuffer {
    pub fn starting_at(offset: Offset) -> Self {
        Self { fetched: offset, ..Self::default() }
    }

    /// The offset to fetch from, if there is room for another chunk.
    pub fn wanted(&self) -> Option<Offset> {
        (self.chunks.len() - self.current < MAX_UNREAD_CHUNKS).then_some(self.fetched)
    }

    /// Appends a chunk. One that does not follow the last is ignored: it may have been requested before a rewind.
    pub fn push(&mut self, chunk: Chunk) {
        if chunk.from == self.fetched {
            self.end = Some(chunk.end);
            self.first_end.get_or_insert(chunk.end);
            if chunk.next > chunk.from {
                self.fetched = chunk.next;
                self.chunks.push_back(chunk);
            }
        }
    }

    pub fn end(&self) -> Option<Offset> {
        self.end
    }

    pub fn first_end(&self) -> Option<Offset> {
        self.first_end
    }

    pub fn has_unread(&self) -> bool {
        self.current < self.chunks.len()
    }

    /// Whether the partition has been read to its last known end.
    pub fn is_at_end(&self) -> bool {
        !self.has_unread() && self.end.is_some_and(|end| self.fetched >= end)
    }

    /// The size of the chunks that are kept only for a replay.
    pub fn read_bytes(&self) -> usize {
        self.chunks.range(..self.current).map(Chunk::size_bytes).sum()
    }

    /// The keys of the next records, as far as their chunk goes.
    pub fn next_keys(&self, records: usize) -> impl Iterator<Item = &[u8]> {
        let (chunk, mut cursor) = (self.chunks.get(self.current), self.cursor);
        chunk.into_iter().for_each(|chunk| cursor.warm(chunk, records));
        std::iter::from_fn(move || cursor.next(chunk?)?.ok()).take(records).filter_map(|record| record.key)
    }

    /// Hands the records before `limit` to `take` for as long as it asks for another, and keeps `next` at the first
    /// offset that was not taken.
    #[inline]
    pub fn read(
        &mut self,
        partition: &Partition,
        next: &mut Offset,
        limit: Offset,
        mut take: impl FnMut(&WireRecord<'_>) -> Result<bool, OperatorError>,
    ) -> Result<(), OperatorError> {
        let mut wants_more = true;
        while let Some(chunk) = self.chunks.get(self.current) {
            // The cursor only moves once a record has been taken, so after an error it still points at that record.
            let mut ahead = self.cursor;
            match ahead.next(chunk) {
                None => (*next, self.current, self.cursor) = (chunk.next, self.current + 1, ChunkCursor::default()),
                Some(_) if !wants_more || *next >= limit => break,
                Some(Err(error)) => {
                    let record = Some((partition.clone(), *next));
                    return Err(OperatorError::Stop(Box::new(TaskFailure { record, ..TaskFailure::new(error) })));
                }
                Some(Ok(record)) => {
                    *next = record.offset;
                    if record.offset < limit {
                        wants_more = take(&record)?;
                        (*next, self.cursor) = (record.offset.next(), ahead);
                    }
                }
            }
        }
        Ok(())
    }

    pub fn seal(&mut self) {
        self.chunks.drain(..self.current);
        (self.current, self.sealed, self.has_forgotten) = (0, self.cursor, false);
    }

    /// Drops the chunks that have been read.
    pub fn forget(&mut self) {
        self.chunks.drain(..self.current);
        (self.current, self.has_forgotten) = (0, true);
    }

    pub fn has_forgotten(&self) -> bool {
        self.has_forgotten
    }

    /// Goes back to the last seal, which was at `sealed`.
    pub fn rewind(&mut self, sealed: Offset) {
        if self.has_forgotten {
            // A table must be back where it was before the events that wait for it are read again.
            *self =
                Self { end: self.end, first_end: self.first_end.max(Some(self.fetched)), ..Self::starting_at(sealed) };
        }
        (self.current, self.cursor) = (0, self.sealed);
    }
}
