//! One run: sections of blocks that each end with a guide, then a page with its label, then one with that page's place.
//!
//! Only the label stays in memory. It has one key for each section, so about a thousandth of the run's size.

use std::io;

use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::files::{Files, Keep, Number, damage};
use super::page::{CHECKSUM_BYTES, Guide, KeyHash, Place};
use crate::state::{Blob, StateId};
use anabranch_types::{Millis, Offset, TopicId};

const TRAILER_BYTES: u32 = (size_of::<u64>() + CHECKSUM_BYTES) as u32;

/// How far along which changelog a state is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub changelog: TopicId,
    pub offset: Offset,
    /// Whatever the state lacks was written after this time.
    pub followed_at: Millis,
}

/// Which writes a run stands for. A write is known by the file that it made.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Span {
    /// The write before the first, unless the state begins here.
    pub after: Option<Number>,
    pub last: Number,
}

#[derive(Serialize, Deserialize)]
pub struct Label {
    pub state: StateId,
    pub span: Span,
    pub checkpoint: Checkpoint,
    pub contents: Contents,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Contents {
    pub entries: u64,
    pub first_key: Vec<u8>,
    pub sections: Vec<Section>,
}

#[derive(Serialize, Deserialize)]
pub struct Section {
    pub last_key: Vec<u8>,
    /// Where its first block is.
    pub at: u64,
    pub guide: Place,
}

pub struct Run {
    pub file: Number,
    pub size_bytes: u64,
    pub label: Label,
}

impl Run {
    pub fn open(files: &Files, file: Number) -> io::Result<Self> {
        let size_bytes = files.len(file)?;
        let end = size_bytes.checked_sub(TRAILER_BYTES.into()).ok_or_else(|| damage(file))?;
        let trailer = files.page(file, Place { at: end, len: TRAILER_BYTES }, Keep::Nowhere)?;
        let place = || {
            let at = u64::from_le_bytes(*trailer.first_chunk()?);
            Some(Place { at, len: end.checked_sub(at)?.try_into().ok()? })
        };
        let label = files.page(file, place().ok_or_else(|| damage(file))?, Keep::Nowhere)?;
        Ok(Self { file, size_bytes, label: postcard::from_bytes(&label).map_err(|_| damage(file))? })
    }

    pub fn sections(&self) -> &[Section] {
        &self.label.contents.sections
    }

    /// The first section that has a key from `key` on, or the number of sections.
    pub fn section_of(&self, key: &[u8]) -> usize {
        self.sections().partition_point(|section| *section.last_key < *key)
    }

    /// What this run says of `key`, if anything: its value, or that it was deleted.
    pub fn get(&self, files: &Files, key: &[u8], hash: KeyHash) -> io::Result<Option<Option<Blob>>> {
        if *key < *self.label.contents.first_key {
            return Ok(None);
        }
        let Some(section) = self.sections().get(self.section_of(key)) else { return Ok(None) };
        if !Guide(files.page(self.file, section.guide, Keep::AsGuide)?).may_hold(hash) {
            return Ok(None);
        }
        let found = Cursor::seek(files, self, key)?.filter(|cursor| cursor.key() == key);
        Ok(found.map(|cursor| cursor.value().map(Blob::from)))
    }

    pub fn remove(&self, files: &Files) -> io::Result<()> {
        self.sections().iter().for_each(|section| files.forget_guide(self.file, section.guide));
        files.remove(self.file)
    }
}
