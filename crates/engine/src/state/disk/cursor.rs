//! Reads runs in key order.

use std::io;

use bytes::Bytes;

use super::files::{Files, Keep};
use super::page::{Entry, Guide, Place};
use super::run::Run;

/// Stands at an entry of one run.
pub struct Cursor<'a> {
    files: &'a Files,
    run: &'a Run,
    /// Whether pages are worth caching. Those of a whole pass are not.
    keeps: bool,
    next_section: usize,
    guide: Guide,
    /// Where the next block's entry is in the guide, and where that block is in the file.
    next_block: (usize, u64),
    block: Bytes,
    entry: Entry,
}

impl<'a> Cursor<'a> {
    /// At the first entry from `key` on, if there is one.
    pub fn seek(files: &'a Files, run: &'a Run, key: &[u8]) -> io::Result<Option<Self>> {
        let mut cursor = Self::before(files, run, run.section_of(key), true);
        let mut is_found = cursor.enter_block(key)?;
        while is_found && cursor.key() < key {
            is_found = cursor.advance()?;
        }
        Ok(is_found.then_some(cursor))
    }

    /// At the first entry, to read them all.
    pub fn start(files: &'a Files, run: &'a Run) -> io::Result<Option<Self>> {
        let mut cursor = Self::before(files, run, 0, false);
        Ok(cursor.enter_block(&[])?.then_some(cursor))
    }

    fn before(files: &'a Files, run: &'a Run, next_section: usize, keeps: bool) -> Self {
        let (guide, next_block, block, entry) = Default::default();
        Self { files, run, keeps, next_section, guide, next_block, block, entry }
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
        let Some(entry) = Entry::read(&self.block, self.entry.end()) else { return self.enter_block(&[]) };
        self.entry = entry;
        Ok(true)
    }

    /// Moves to the start of the next block that has a key from `key` on. Returns false if there is none.
    fn enter_block(&mut self, key: &[u8]) -> io::Result<bool> {
        let (files, file, keeps) = (self.files, self.run.file, self.keeps);
        let page = |place, keep| files.page(file, place, if keeps { keep } else { Keep::Nowhere });
        loop {
            while let Some((last_key, len)) = self.guide.take_block(&mut self.next_block.0) {
                let place = Place { at: self.next_block.1, len };
                self.next_block.1 = place.end();
                if last_key >= key {
                    self.block = page(place, Keep::AsBlock)?;
                    self.entry = Entry::read(&self.block, 0).ok_or_else(|| super::files::damage(file))?;
                    return Ok(true);
                }
            }
            let Some(section) = self.run.sections().get(self.next_section) else { return Ok(false) };
            self.guide = Guide(page(section.guide, Keep::AsGuide)?);
            (self.next_block, self.next_section) = ((self.guide.first_block(), section.at), self.next_section + 1);
        }
    }
}

/// Several runs as one, in which each key has its latest entry.
pub struct Overlay<'a> {
    /// Oldest first.
    cursors: Vec<Cursor<'a>>,
    /// Those that have not ended, by key, and newest first for equal keys.
    order: Vec<usize>,
}

impl<'a> Overlay<'a> {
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
        while let [first, second, ..] = self.order[..]
            && self.cursors[first].key() == self.cursors[second].key()
        {
            self.advance_one(1)?;
        }
        self.advance_one(0)
    }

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
