//! Writes an SSTable, one section at a time.

use std::io;

use super::files::{FileNumber, Files};
use super::page::{self, IndexPage, KeyHash, PageEntry, PageExtent};
use super::sstable::{Checkpoint, Contents, Footer, Section, SsTable, WriteRange};
use crate::state::StateId;

/// A read of one key loads one block.
const BLOCK_BYTES: usize = 2 << 10;
/// The blocks of a section share one index page.
const SECTION_BYTES: usize = 64 << 10;
/// A durable file is synced after this many bytes. One larger sync would hold up the embedded log's on the same disk.
const SYNC_BYTES: u64 = 4 << 20;

/// An SSTable that is being written. Dropping the writer before `finish` deletes the file.
pub struct SsTableWriter<'a> {
    files: &'a Files,
    pub file: FileNumber,
    is_durable: bool,
    is_finished: bool,
    contents: Contents,
    written_bytes: u64,
    /// The open section, and where its open block begins.
    section: Vec<u8>,
    block_start: usize,
    last_key: Vec<u8>,
    hashes: Vec<KeyHash>,
    blocks: Vec<u8>,
}

impl<'a> SsTableWriter<'a> {
    /// With `is_durable`, the finished SSTable survives a power loss.
    pub fn create(files: &'a Files, is_durable: bool) -> io::Result<Self> {
        Ok(Self {
            files,
            file: files.create()?,
            is_durable,
            is_finished: false,
            contents: Contents::default(),
            written_bytes: 0,
            section: Vec::new(),
            block_start: 0,
            last_key: Vec::new(),
            hashes: Vec::new(),
            blocks: Vec::new(),
        })
    }

    /// Keys must ascend.
    pub fn push(&mut self, key: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        if self.contents.entries == 0 {
            self.contents.first_key = key.into();
        }
        self.contents.entries += 1;
        key.clone_into(&mut self.last_key);
        self.hashes.push(KeyHash::of(key));
        PageEntry::put(&mut self.section, key, value);
        if self.section.len() - self.block_start >= BLOCK_BYTES {
            self.end_block();
        }
        if self.block_start >= SECTION_BYTES {
            self.end_section();
            self.flush()?;
        }
        Ok(())
    }

    fn end_block(&mut self) {
        if self.section.len() > self.block_start {
            page::seal(&mut self.section, self.block_start);
            IndexPage::put_block(&mut self.blocks, &self.last_key, (self.section.len() - self.block_start) as u32);
            self.block_start = self.section.len();
        }
    }

    fn end_section(&mut self) {
        self.end_block();
        let start = self.section.len();
        if start > 0 {
            IndexPage::put(&mut self.section, &self.hashes, &self.blocks);
            page::seal(&mut self.section, start);
            let index = PageExtent { at: self.written_bytes + start as u64, len: (self.section.len() - start) as u32 };
            self.contents.sections.push(Section { last_key: self.last_key.clone(), at: self.written_bytes, index });
            self.hashes.clear();
            self.blocks.clear();
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.files.append(self.file, &self.section)?;
        let before = self.written_bytes;
        (self.written_bytes, self.block_start) = (before + self.section.len() as u64, 0);
        self.section.clear();
        if self.is_durable && before / SYNC_BYTES < self.written_bytes / SYNC_BYTES {
            self.files.sync(self.file)?;
        }
        Ok(())
    }

    pub fn finish(mut self, state: StateId, writes: WriteRange, checkpoint: Checkpoint) -> io::Result<SsTable> {
        self.end_section();
        let footer = Footer { state, writes, checkpoint, contents: std::mem::take(&mut self.contents) };
        let footer_at = self.written_bytes + self.section.len() as u64;
        for content in [postcard::to_stdvec(&footer).map_err(io::Error::other)?, footer_at.to_le_bytes().into()] {
            let start = self.section.len();
            self.section.extend(content);
            page::seal(&mut self.section, start);
        }
        self.flush()?;
        if self.is_durable {
            self.files.sync(self.file)?;
            self.files.sync_names()?;
        }
        self.files.close_handle(self.file);
        self.is_finished = true;
        Ok(SsTable { file: self.file, size_bytes: self.written_bytes, footer })
    }
}

impl Drop for SsTableWriter<'_> {
    fn drop(&mut self) {
        if !self.is_finished {
            // If this fails, the next opening of the store deletes the file.
            let _ = self.files.remove(self.file);
        }
    }
}
