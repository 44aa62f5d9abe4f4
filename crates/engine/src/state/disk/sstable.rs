//! One SSTable: an immutable file of entries sorted by key.
//!
//! The file is a series of sections, then a footer page, then a page with the footer's position. A section is some data
//! blocks followed by their index page.
//!
//! Only the footer stays in memory. It has one key for each section, and so about a thousandth of the file's size.

use std::io;

use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::files::{CacheAs, FileNumber, Files, damage};
use super::page::{CHECKSUM_BYTES, IndexPage, KeyHash, PageExtent};
use crate::state::{Blob, StateId};
use anabranch_types::{Millis, Offset, TopicId};

const TRAILER_BYTES: u32 = (size_of::<u64>() + CHECKSUM_BYTES) as u32;

/// The changelog topic that a state was built from, and the offset that it has reached there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub changelog: TopicId,
    pub offset: Offset,
    /// Every changelog record that the state lacks was written after this time.
    pub caught_up_at: Millis,
}

/// The consecutive writes that an SSTable holds, each identified by the number of the file that it made. Recovery
/// follows these ranges to put a tree's SSTables in order, so no manifest file is needed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct WriteRange {
    /// The write just before the range. None if this is the tree's oldest SSTable.
    pub after: Option<FileNumber>,
    pub last: FileNumber,
}

/// An SSTable's metadata, which is stored at the end of its file.
#[derive(Serialize, Deserialize)]
pub struct Footer {
    pub state: StateId,
    pub writes: WriteRange,
    pub checkpoint: Checkpoint,
    pub contents: Contents,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Contents {
    pub entries: u64,
    pub first_key: Vec<u8>,
    pub sections: Vec<Section>,
}

/// The footer's entry for one section.
#[derive(Serialize, Deserialize)]
pub struct Section {
    pub last_key: Vec<u8>,
    /// Where its first block is.
    pub at: u64,
    pub index: PageExtent,
}

pub struct SsTable {
    pub file: FileNumber,
    pub size_bytes: u64,
    pub footer: Footer,
}

impl SsTable {
    pub fn open(files: &Files, file: FileNumber) -> io::Result<Self> {
        let size_bytes = files.len(file)?;
        let end = size_bytes.checked_sub(TRAILER_BYTES.into()).ok_or_else(|| damage(file))?;
        let trailer = files.page(file, PageExtent { at: end, len: TRAILER_BYTES }, CacheAs::Uncached)?;
        let extent = || {
            let at = u64::from_le_bytes(*trailer.first_chunk()?);
            Some(PageExtent { at, len: end.checked_sub(at)?.try_into().ok()? })
        };
        let footer = files.page(file, extent().ok_or_else(|| damage(file))?, CacheAs::Uncached)?;
        Ok(Self { file, size_bytes, footer: postcard::from_bytes(&footer).map_err(|_| damage(file))? })
    }

    pub fn sections(&self) -> &[Section] {
        &self.footer.contents.sections
    }

    /// The first section that has a key from `key` on, or the number of sections.
    pub fn section_of(&self, key: &[u8]) -> usize {
        self.sections().partition_point(|section| *section.last_key < *key)
    }

    /// Looks `key` up. `Some(None)` is a tombstone, and `None` means that this SSTable has no entry for the key.
    pub fn get(&self, files: &Files, key: &[u8], hash: KeyHash) -> io::Result<Option<Option<Blob>>> {
        if *key < *self.footer.contents.first_key {
            return Ok(None);
        }
        let Some(section) = self.sections().get(self.section_of(key)) else { return Ok(None) };
        if !IndexPage(files.page(self.file, section.index, CacheAs::Index)?).may_hold(hash) {
            return Ok(None);
        }
        let found = Cursor::seek(files, self, key)?.filter(|cursor| cursor.key() == key);
        Ok(found.map(|cursor| cursor.value().map(Blob::from)))
    }

    pub fn remove(&self, files: &Files) -> io::Result<()> {
        self.sections().iter().for_each(|section| files.evict_index(self.file, section.index));
        files.remove(self.file)
    }
}
