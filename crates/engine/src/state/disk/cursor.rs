//! Iterates over one SSTable, or over several as if they were merged, in key order.

use std::io;

use bytes::Bytes;

use super::files::{CacheAs, Files};
use super::page::{IndexPage, PageEntry, PageExtent};
use super::sstable::SsTable;

/// A position at an entry of one SSTable.
pub struct Cursor<'a> {
    files: &'a Files,
    sstable: &'a SsTable,
    /// Whether to cache the pages that are read. A merge reads each page once, so it does not.
    caches_pages: bool,
    next_section: usize,
    index: IndexPage,
    /// Where the next block's entry is in the index page, and where that block is in the file.
    next_block: (usize, u64),
    block: Bytes,
    entry: PageEntry,
}

impl<'a> Cursor<'a> {
    /// At the first entry from `key` on, if there is one.
    pub fn seek(files: &'a Files, sstable: &'a SsTable, key: &[u8]) -> io::Result<Option<Self>> {
        let mut cursor = Self::before(files, sstable, sstable.section_of(key), true);
        let mut is_found = cursor.enter_block(key)?;
        while is_found && cursor.key() < key {
            is_found = cursor.advance()?;
        }
        Ok(is_found.then_some(cursor))
    }

    /// At the first entry, to read them all.
    pub fn start(files: &'a Files, sstable: &'a SsTable) -> io::Result<Option<Self>> {
        let mut cursor = Self::before(files, sstable, 0, false);
        Ok(cursor.enter_block(&[])?.then_some(cursor))
    }

    fn before(files: &'a Files, sstable: &'a SsTable, next_section: usize, caches_pages: bool) -> Self {
        let (index, next_block, block, entry) = Default::default();
        Self { files, sstable, caches_pages, next_section, index, next_block, block, entry }
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        &self.block[self.entry.key.clone()]
    }

    #[inline]
    pub fn value(&self) -> Option<&[u8]> {
        self.entry.value.clone().map(|value| &self.block[value])
    }

    /// Returns false at the end.
    #[inline]
    fn advance(&mut self) -> io::Result<bool> {
        let Some(entry) = PageEntry::read(&self.block, self.entry.end()) else { return self.enter_block(&[]) };
        self.entry = entry;
        Ok(true)
    }

    /// Moves to the start of the next block that has a key from `key` on. Returns false if there is none.
    fn enter_block(&mut self, key: &[u8]) -> io::Result<bool> {
        let (files, file, caches_pages) = (self.files, self.sstable.file, self.caches_pages);
        let page = |extent, cache_as| files.page(file, extent, if caches_pages { cache_as } else { CacheAs::Uncached });
        loop {
            while let Some((last_key, len)) = self.index.take_block(&mut self.next_block.0) {
                let extent = PageExtent { at: self.next_block.1, len };
                self.next_block.1 = extent.end();
                if last_key >= key {
                    self.block = page(extent, CacheAs::Block)?;
                    self.entry = PageEntry::read(&self.block, 0).ok_or_else(|| super::files::damage(file))?;
                    return Ok(true);
                }
            }
            let Some(section) = self.sstable.sections().get(self.next_section) else { return Ok(false) };
            self.index = IndexPage(page(section.index, CacheAs::Index)?);
            (self.next_block, self.next_section) = ((self.index.first_block(), section.at), self.next_section + 1);
        }
    }
}

/// A merge of several cursors, which yields each key once, with its newest entry.
pub struct MergingCursor<'a> {
    /// Oldest first.
    cursors: Vec<Cursor<'a>>,
    /// The indexes of the cursors that have not ended, sorted by key, and newest first for equal keys.
    order: Vec<usize>,
}

impl<'a> MergingCursor<'a> {
    /// `cursors` are oldest first.
    pub fn of(cursors: impl Iterator<Item = io::Result<Option<Cursor<'a>>>>) -> io::Result<Self> {
        let cursors: Vec<_> = cursors.filter_map(Result::transpose).collect::<Result<_, _>>()?;
        let mut order: Vec<_> = (0..cursors.len()).rev().collect();
        order.sort_by_key(|at| cursors[*at].key());
        Ok(Self { cursors, order })
    }

    pub fn peek(&self) -> Option<&Cursor<'a>> {
        self.order.first().map(|at| &self.cursors[*at])
    }

    /// Moves on to the next key.
    pub fn advance(&mut self) -> io::Result<()> {
        // Skip the older entries of the current key.
        while let [first, second, ..] = self.order[..]
            && self.cursors[first].key() == self.cursors[second].key()
        {
            self.advance_one(1)?;
        }
        self.advance_one(0)
    }

    /// Advances the cursor at `rank` in `order`, and moves it to its new rank.
    fn advance_one(&mut self, rank: usize) -> io::Result<()> {
        let Self { cursors, order } = self;
        let Some(&moved) = order.get(rank) else { return Ok(()) };
        if cursors[moved].advance()? {
            let key = cursors[moved].key();
            let passed = order[rank + 1..].partition_point(|&other| (cursors[other].key(), moved) < (key, other));
            order[rank..=rank + passed].rotate_left(1);
        } else {
            order.remove(rank);
        }
        Ok(())
    }
}
