//! What a query asks for, and the page of rows that is merged from each partition's answer.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::error::{Error, ErrorKind};
use anabranch_engine::operator::rows::{MAX_PAGE_BYTES, Page, Selection};

const DEFAULT_LIMIT: usize = 100;
pub const MAX_LIMIT: usize = 1000;
const CURSOR_VERSION: u8 = 1;

/// Which rows to read. The default is the first 100.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Query {
    /// Only this key. Of a windowed aggregate that is each of its windows, and `KEY@START` is one.
    pub key: Option<String>,
    /// Only keys that start so.
    pub prefix: Option<String>,
    /// Only this key and those after it, by their bytes.
    pub from: Option<String>,
    /// Only this key and those before it.
    pub to: Option<String>,
    /// The most rows to give: 1 to 1,000, and 100 by default.
    pub limit: Option<usize>,
    /// Go on where the answer with this cursor ended.
    pub cursor: Option<String>,
    /// A standby that keeps up may answer.
    pub stale: bool,
}

/// One page of rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Rows {
    /// In order of key or, where the state is kept by time, of time and then key.
    pub rows: Vec<Row>,
    /// There may be more, even if this page is short: repeat the query with this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cursor: Option<String>,
    /// A standby answered, so the rows may be behind.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
}

/// One entry of a step's state.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Row {
    /// Its key.
    pub key: String,
    /// Its JSON, whose numbers keep their digits.
    #[schemars(with = "serde_json::Value")]
    pub value: Box<RawValue>,
}

/// What one partition has.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Part {
    pub(super) page: Page,
    pub(super) stale: bool,
}

impl Query {
    /// The rows of one key.
    pub fn key(key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..Self::default() }
    }

    /// The rows whose keys start with `prefix`.
    pub fn prefix(prefix: impl Into<String>) -> Self {
        Self { prefix: Some(prefix.into()), ..Self::default() }
    }

    /// What to ask of `partition`.
    pub(super) fn selection(&self, partition: u32) -> Result<Selection, Error> {
        let invalid = |message: &str| Error::new(ErrorKind::Invalid, message);
        let limit = Some(self.limit.unwrap_or(DEFAULT_LIMIT)).filter(|limit| (1..=MAX_LIMIT).contains(limit));
        let limit = limit.ok_or_else(|| invalid(&format!("`limit` must be from 1 to {MAX_LIMIT}")))?;
        let start = match &self.cursor {
            None => Vec::new(),
            Some(cursor) => {
                let decoded = BASE64.decode(cursor).ok().and_then(|bytes| postcard::from_bytes(&bytes).ok());
                let Some((CURSOR_VERSION, mut place, first)): Option<(u8, Vec<u8>, u32)> = decoded else {
                    return Err(invalid("`cursor` is not one that this release gave"));
                };
                // Rows are ordered by key and then partition. The earlier partitions have already returned the cursor's
                // key, so they start just after it.
                place.extend((partition < first).then_some(0));
                place
            }
        };
        let Self { key, prefix, from, to, .. } = self.clone();
        Ok(Selection { key, prefix, from, to, limit, start })
    }
}

/// A stored key and its partition, which order the rows of a whole state.
type RowPosition = (Vec<u8>, u32);

/// Merges the partitions' pages into one page, in order.
#[derive(Default)]
pub struct PageMerger {
    rows: Vec<(RowPosition, Row)>,
    /// Every row before this is in `rows`.
    next: Option<RowPosition>,
    stale: bool,
}

impl PageMerger {
    pub fn finish(self) -> Rows {
        let cursor =
            self.next.and_then(|(place, partition)| postcard::to_stdvec(&(CURSOR_VERSION, place, partition)).ok());
        let rows = self.rows.into_iter().map(|(_, row)| row).collect();
        Rows { rows, cursor: cursor.map(|bytes| BASE64.encode(bytes)), stale: self.stale }
    }

    pub fn with(mut self, partition: u32, Part { page, stale }: Part, limit: usize) -> Self {
        self.stale |= stale;
        // The merged page must end where the first partition's page ends, since that partition's next rows are unknown.
        self.next = self.next.into_iter().chain(page.next.map(|place| (place, partition))).min();
        let rows = page.rows.into_iter().map(|row| ((row.place, partition), Row { key: row.key, value: row.value }));
        self.rows.extend(rows);
        self.rows.retain(|(position, _)| self.next.as_ref().is_none_or(|next| position < next));
        self.rows.sort_by(|a, b| a.0.cmp(&b.0));
        // Cut the page to the limits on rows and bytes. The first row that is cut becomes the cursor.
        let mut bytes = 0;
        let fitting = self.rows.iter().take(limit).take_while(|(_, row)| {
            let had_room = bytes < MAX_PAGE_BYTES;
            bytes += row.key.len() + row.value.get().len();
            had_room
        });
        let fitting = fitting.count();
        self.next = self.rows.drain(fitting..).next().map(|(position, _)| position).or(self.next);
        self
    }
}
