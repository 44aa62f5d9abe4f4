//! The pages that an SSTable is made of. Each page is its content, then a checksum.
//!
//! - A **block** holds entries in key order. An entry is the key's length, the value's length plus one (or 0 for a
//!   tombstone), the key, and the value.
//! - An **index page** follows the blocks of a section. It holds the length of a Bloom filter of their keys, the
//!   filter, and an entry for each block with the block's last key and length.
//!
//! Lengths in entries are varints, and other numbers are little-endian.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use anabranch_types::varint::{self, MAX_BYTES_32};

pub const CHECKSUM_BYTES: usize = 8;
/// With `FILTER_PROBES` probes, all in one 64-bit word, this gives about 1% false positives.
const FILTER_BITS_PER_KEY: usize = 12;
const FILTER_PROBES: u32 = 5;

/// Where a page is in its file, checksum included.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PageExtent {
    pub at: u64,
    pub len: u32,
}

impl PageExtent {
    pub fn end(self) -> u64 {
        self.at + u64::from(self.len)
    }
}

/// Appends the checksum of the page that begins at `start` in `out`.
pub fn seal(out: &mut Vec<u8>, start: usize) {
    out.extend(xxh3_64(&out[start..]).to_le_bytes());
}

pub fn verify(mut page: Bytes) -> Option<Bytes> {
    let (content, checksum) = page.split_last_chunk::<CHECKSUM_BYTES>()?;
    let len = (xxh3_64(content) == u64::from_le_bytes(*checksum)).then_some(content.len())?;
    page.truncate(len);
    Some(page)
}

/// Where an entry's parts are in its page.
#[derive(Clone, Default)]
pub struct PageEntry {
    pub key: Range<usize>,
    /// None for a tombstone.
    pub value: Option<Range<usize>>,
}

impl PageEntry {
    pub fn put(out: &mut Vec<u8>, key: &[u8], value: Option<&[u8]>) {
        varint::put(key.len() as u64, out);
        varint::put(value.map_or(0, |value| value.len() as u64 + 1), out);
        out.extend_from_slice(key);
        out.extend_from_slice(value.unwrap_or_default());
    }

    /// The entry that begins at `at`. None at the end of the page.
    #[inline]
    pub fn read(page: &[u8], at: usize) -> Option<Self> {
        let mut rest = page.get(at..)?;
        let (key_len, value_len) = (take_length(&mut rest)?, take_length(&mut rest)?);
        let key_at = page.len() - rest.len();
        let key = key_at..key_at + key_len;
        let entry = Self { value: value_len.checked_sub(1).map(|len| key.end..key.end + len), key };
        (entry.end() <= page.len()).then_some(entry)
    }

    #[inline]
    pub fn end(&self) -> usize {
        self.value.as_ref().map_or(self.key.end, |value| value.end)
    }
}

#[inline]
fn take_length(input: &mut &[u8]) -> Option<usize> {
    varint::take::<MAX_BYTES_32>(input).ok().map(|length| length as usize)
}

/// A key's hash for the Bloom filters, computed once for all the SSTables that a read tries.
#[derive(Clone, Copy)]
pub struct KeyHash(u64);

impl KeyHash {
    pub fn of(key: &[u8]) -> Self {
        Self(xxh3_64(key))
    }

    /// The index of the key's word in a filter of `words` words, and the key's bits in that word.
    #[inline]
    fn bits(self, words: usize) -> (usize, u64) {
        let mask = (0..FILTER_PROBES).fold(0, |mask, probe| mask | 1 << (self.0 >> (6 * probe) & 63));
        ((((self.0 >> 32) * words as u64) >> 32) as usize, mask)
    }
}

/// The Bloom filter and block index of one section.
#[derive(Default)]
pub struct IndexPage(pub Bytes);

impl IndexPage {
    /// `blocks` has the entries for the blocks, as [`IndexPage::put_block`] wrote them.
    pub fn put(out: &mut Vec<u8>, keys: &[KeyHash], blocks: &[u8]) {
        let mut filter = vec![0u64; (keys.len() * FILTER_BITS_PER_KEY).div_ceil(64)];
        for key in keys {
            let (word, mask) = key.bits(filter.len());
            filter[word] |= mask;
        }
        out.extend((filter.len() as u32 * 8).to_le_bytes());
        out.extend(filter.into_iter().flat_map(u64::to_le_bytes));
        out.extend_from_slice(blocks);
    }

    pub fn put_block(blocks: &mut Vec<u8>, last_key: &[u8], len: u32) {
        PageEntry::put(blocks, last_key, Some(&len.to_le_bytes()));
    }

    fn filter(&self) -> &[u8] {
        let parts = self.0.split_first_chunk();
        parts.and_then(|(len, rest)| rest.get(..u32::from_le_bytes(*len) as usize)).unwrap_or_default()
    }

    pub fn may_hold(&self, key: KeyHash) -> bool {
        let (words, _) = self.filter().as_chunks();
        let (word, mask) = key.bits(words.len());
        words.get(word).is_some_and(|word| u64::from_le_bytes(*word) & mask == mask)
    }

    /// Where the entry of its first block begins.
    pub fn first_block(&self) -> usize {
        size_of::<u32>() + self.filter().len()
    }

    /// The last key and the length of the block whose entry begins at `at`, which then moves on to the next.
    pub fn take_block(&self, at: &mut usize) -> Option<(&[u8], u32)> {
        let entry = PageEntry::read(&self.0, *at)?;
        *at = entry.end();
        Some((&self.0[entry.key], u32::from_le_bytes(self.0[entry.value?].try_into().ok()?)))
    }
}
