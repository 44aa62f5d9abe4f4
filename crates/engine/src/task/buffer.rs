//! The fetched records of one input. They are kept until their epoch is sealed, so that it can be done again,
//! unless they are forgotten: the epoch can then only be fetched again.

use std::collections::VecDeque;

use crate::operator::{Failure, Fault};
use anabranch_types::batch::{Chunk, ChunkCursor, WireRecord};
use anabranch_types::{Offset, Partition};

/// One chunk is fetched while another is read.
const MAX_UNREAD_CHUNKS: usize = 2;

#[derive(Default)]
pub struct Buffer {
    chunks: VecDeque<Chunk>,
    /// The chunk being read, and the place in it.
    current: usize,
    cursor: ChunkCursor,
    /// The place in the first chunk at the last seal.
    sealed: ChunkCursor,
    /// Chunks of the open epoch have been dropped.
    has_forgotten: bool,
    /// The offset after the last chunk.
    fetched: Offset,
    /// The high watermark that the last chunk told.
    end: Option<Offset>,
    /// The one that the first chunk told, or how far it had got before it was fetched again.
    first_end: Option<Offset>,
}

impl Buffer {
    pub fn starting_at(offset: Offset) -> Self {
        Self { fetched: offset, ..Self::default() }
    }

    pub fn wanted(&self) -> Option<Offset> {
        (self.chunks.len() - self.current < MAX_UNREAD_CHUNKS).then_some(self.fetched)
    }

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

    /// Whether it has been read to the high watermark.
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
        mut take: impl FnMut(&WireRecord<'_>) -> Result<bool, Fault>,
    ) -> Result<(), Fault> {
        let mut wants_more = true;
        while let Some(chunk) = self.chunks.get(self.current) {
            let mut ahead = self.cursor;
            match ahead.next(chunk) {
                None => (*next, self.current, self.cursor) = (chunk.next, self.current + 1, ChunkCursor::default()),
                Some(_) if !wants_more || *next >= limit => break,
                Some(Err(error)) => {
                    let record = Some((partition.clone(), *next));
                    return Err(Fault::Stop(Box::new(Failure { record, ..Failure::new(error) })));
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
