//! A table from a file. It is immutable, so all the plans that read one file with the same options share one copy.
//!
//! The rows are encoded one after another, without the names of their columns, and are decoded when they are looked up.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use smol_str::SmolStr;

use super::change::{RowStore, TableChange, resolve};
use crate::operator::rows::{Page, Selection};
use crate::record::{Value, ValueError, binary};
use anabranch_types::Millis;

/// Keys can be far larger than the file that they are computed from.
const MAX_BYTES: usize = 256 << 20;
/// A table of up to this size also keeps its rows decoded.
const MAX_DECODED_BYTES: usize = 256 << 10;
/// The most zeros after the point of an id. pandas writes one in a column that has an empty cell.
const MAX_ZEROS: usize = 38;

/// An offset into [`FileTable::bytes`].
type ByteOffset = u32;

#[derive(Default)]
pub struct FileTable {
    /// Differs whenever the rows may.
    pub digest: u64,
    bytes: Vec<u8>,
    /// The column names of each kind of row.
    headers: Vec<Vec<SmolStr>>,
    rows: Vec<FileRow>,
    /// Positions in `rows`.
    by_key: HashTable<u32>,
    hasher: RandomState,
    /// In order of row and then of time. Empty if the table has no `time`.
    versions: Vec<Version>,
    /// The latest value of each row, if the table is small.
    decoded: Vec<Value>,
    /// Whether the file is CSV. Its cells have no types, so the key `1.0` may be the number 1.
    is_csv: bool,
    /// Each of `.0`, `.00` and so on that some id ends in.
    zero_fractions: BTreeSet<Vec<u8>>,
}

struct FileRow {
    key: ByteOffset,
    /// The last in the file, whatever its time.
    latest: ByteOffset,
}

#[derive(Clone, Copy)]
struct Version {
    row: u32,
    value: ByteOffset,
    time: Millis,
}

impl FileTable {
    #[inline]
    pub fn latest(&self, key: &[u8]) -> Option<Cow<'_, Value>> {
        self.latest_of(self.find_id(key)?)
    }

    /// The version with the highest time up to `time`. A row with no times has always been there.
    pub fn as_of(&self, key: &[u8], time: Millis) -> Option<Cow<'_, Value>> {
        let row = self.find_id(key)?;
        if self.versions.is_empty() {
            return self.latest_of(row);
        }
        let until = self.versions.partition_point(|version| (version.row, version.time) <= (row, time));
        match self.versions[..until].last().filter(|version| version.row == row)?.value {
            value if value == self.rows[row as usize].latest => self.latest_of(row),
            value => self.value_at(value).map(Cow::Owned),
        }
    }

    pub fn pick(&self, selection: &Selection) -> Page {
        let one = selection.key.as_ref().and_then(|key| self.find(key.as_bytes()));
        let all = if selection.key.is_none() { 0..self.rows.len() as u32 } else { 0..0 };
        let present = one.into_iter().chain(all).filter(|row| !self.is_deleted(*row));
        selection.pick_among(present.map(|row| (self.key_of(row), row)), |row| self.latest_of(row).unwrap_or_default())
    }

    #[inline]
    fn find(&self, key: &[u8]) -> Option<u32> {
        self.by_key.find(self.hasher.hash_one(key), |row| self.key_of(*row) == key).copied()
    }

    /// Where no row has exactly `key`, the ids `1`, `1.0` and `1.00` find each other.
    #[inline]
    fn find_id(&self, key: &[u8]) -> Option<u32> {
        self.find(key).or_else(|| {
            let (whole, fraction) = self.is_csv.then(|| split_id(key))??;
            let bare = if fraction.is_empty() { None } else { self.find(whole) };
            bare.or_else(|| self.zero_fractions.iter().find_map(|zeros| self.find(&[whole, &zeros[..]].concat())))
        })
    }

    #[inline]
    fn key_of(&self, row: u32) -> &[u8] {
        key_at(&self.bytes, self.rows[row as usize].key)
    }

    #[inline]
    fn latest_of(&self, row: u32) -> Option<Cow<'_, Value>> {
        match self.decoded.get(row as usize) {
            Some(value) => (!value.is_null()).then_some(Cow::Borrowed(value)),
            None => self.value_at(self.rows[row as usize].latest).map(Cow::Owned),
        }
    }

    fn is_deleted(&self, row: u32) -> bool {
        let latest = self.rows[row as usize].latest;
        self.bytes[latest as usize] == 0 && self.value_at(latest).is_none()
    }

    /// Decodes a value. An object is the number of its header, from 1, and then its cells. Any other value is 0 and
    /// then the value itself.
    fn value_at(&self, at: ByteOffset) -> Option<Value> {
        let (header, mut input) = postcard::take_from_bytes::<usize>(&self.bytes[at as usize..]).ok()?;
        let Some(names) = header.checked_sub(1).map(|header| &self.headers[header]) else {
            return binary::read(&mut input).ok().filter(|value| !value.is_null());
        };
        let mut fields = Vec::with_capacity(names.len());
        for name in names {
            fields.push((name.clone(), binary::read(&mut input).ok()?));
        }
        Some(Value::Map(fields.into()))
    }
}

#[inline]
fn key_at(bytes: &[u8], at: ByteOffset) -> &[u8] {
    postcard::from_bytes(&bytes[at as usize..]).unwrap_or_default()
}

/// A whole number's digits, and its point and zeros if it has any.
fn split_id(key: &[u8]) -> Option<(&[u8], &[u8])> {
    let (whole, fraction) = key.split_at(key.iter().position(|byte| *byte == b'.').unwrap_or(key.len()));
    let is_zero = |zeros: &[u8]| (1..=MAX_ZEROS).contains(&zeros.len()) && zeros.iter().all(|digit| *digit == b'0');
    (is_integer(whole) && fraction.get(1..).is_none_or(is_zero)).then_some((whole, fraction))
}

fn is_integer(text: &[u8]) -> bool {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    !digits.is_empty() && digits.iter().all(u8::is_ascii_digit)
}

/// Makes a [`FileTable`] from the changes in a file.
pub struct FileTableBuilder {
    table: FileTable,
    has_time: bool,
    header_numbers: HashMap<Vec<SmolStr>, usize>,
    last_header: usize,
    /// In the file's order, each with the estimated time of a delete that has none of its own.
    history: Vec<(Version, Option<Millis>)>,
}

impl FileTableBuilder {
    pub fn new(digest: u64, is_csv: bool, has_time: bool) -> Self {
        let table = FileTable { digest, is_csv, ..FileTable::default() };
        Self { table, has_time, header_numbers: HashMap::default(), last_header: 0, history: Vec::new() }
    }

    pub fn add(&mut self, change: &TableChange<'_>) -> Result<(), ValueError> {
        let value = change.value.to_value()?;
        if change.detail.is_plain() {
            return self.put(change.key, &value, change);
        }
        let Ok(effect) = resolve(change.key, value, &change.detail, &mut self.table);
        effect.deleted.map_or(Ok(()), |(key, _)| self.put(&key, &Value::Null, change))?;
        effect.value.map_or(Ok(()), |value| self.put(change.key, &value, change))
    }

    fn put(&mut self, key: &[u8], value: &Value, change: &TableChange<'_>) -> Result<(), ValueError> {
        if self.table.bytes.len() > MAX_BYTES {
            let limit = MAX_BYTES >> 20;
            return Err(ValueError::new(format!("the rows and their keys are larger than the limit of {limit} MiB")));
        }
        let latest = self.write(value);
        let row = self.table.find(key).unwrap_or_else(|| self.add_row(key));
        self.table.rows[row as usize].latest = latest;
        if self.has_time {
            self.history.push((Version { row, value: latest, time: change.time }, change.detail.deleted_at));
        }
        Ok(())
    }

    fn add_row(&mut self, key: &[u8]) -> u32 {
        let FileTable { bytes, rows, by_key, hasher, is_csv, zero_fractions, .. } = &mut self.table;
        let row = rows.len() as u32;
        rows.push(FileRow { key: bytes.len() as ByteOffset, latest: 0 });
        binary::put(&key.len(), bytes);
        bytes.extend_from_slice(key);
        by_key.insert_unique(hasher.hash_one(key), row, |row| hasher.hash_one(key_at(bytes, rows[*row as usize].key)));
        if let Some((_, fraction)) = split_id(key).filter(|(_, fraction)| *is_csv && !fraction.is_empty()) {
            zero_fractions.insert(fraction.to_vec());
        }
        row
    }

    fn write(&mut self, value: &Value) -> ByteOffset {
        let FileTable { bytes, headers, .. } = &mut self.table;
        let at = bytes.len() as ByteOffset;
        let Value::Map(map) = value else {
            bytes.push(0);
            binary::write(value, bytes);
            return at;
        };
        let names = || map.fields().iter().map(|(name, _)| name);
        if !headers.get(self.last_header).is_some_and(|last| last.iter().eq(names())) {
            self.last_header = *self.header_numbers.entry(names().cloned().collect()).or_insert_with_key(|names| {
                headers.push(names.clone());
                headers.len() - 1
            });
        }
        binary::put(&(self.last_header + 1), bytes);
        map.fields().iter().for_each(|(_, cell)| binary::write(cell, bytes));
        at
    }

    pub fn finish(self) -> FileTable {
        let Self { mut table, mut history, .. } = self;
        history.sort_by_key(|(version, _)| version.row);
        table.versions = history.chunk_by(|a, b| a.0.row == b.0.row).flat_map(versions_of).collect();
        table.versions.shrink_to_fit();
        table.bytes.shrink_to_fit();
        table.rows.shrink_to_fit();
        if table.bytes.len() <= MAX_DECODED_BYTES {
            table.decoded = table.rows.iter().map(|row| table.value_at(row.latest).unwrap_or_default()).collect();
        }
        table
    }
}

/// The versions of one row, in order of time. A delete is dated as in a table from a topic.
fn versions_of(history: &[(Version, Option<Millis>)]) -> Vec<Version> {
    let newest = |versions: &[Version]| versions.last().map_or(Millis::MIN, |version| version.time);
    let (mut versions, mut has_estimate) = (Vec::new(), false);
    for &(version, deleted_at) in history {
        // The row is put back before its delete was thought to have happened.
        if has_estimate && version.time <= newest(&versions) {
            versions.pop();
            if let Some(deleted) = versions.last_mut().filter(|deleted| version.time < deleted.time) {
                deleted.value = version.value;
            }
        }
        has_estimate = deleted_at.is_some();
        let time = deleted_at.map_or(version.time, |time| time.max(newest(&versions).saturating_add(1)));
        versions.push(Version { time, ..version });
    }
    versions.sort_by_key(|version| version.time);
    versions
}

/// The records of a file have no keys, so its rows have no owners.
impl RowStore for FileTable {
    type Error = Infallible;

    fn row(&mut self, key: &[u8]) -> Result<Option<Value>, Infallible> {
        Ok(self.find(key).and_then(|row| self.latest_of(row)).map(Cow::into_owned))
    }

    fn entry(&mut self, _: &[u8]) -> Result<Option<Vec<u8>>, Infallible> {
        Ok(None)
    }

    fn set_entry(&mut self, _: &[u8], _: Option<Vec<u8>>) -> Result<(), Infallible> {
        Ok(())
    }
}
