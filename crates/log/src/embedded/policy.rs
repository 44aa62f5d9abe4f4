//! How each kind of topic is cleaned up, beside the retention that a user may give it.

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};

use crate::TopicKind;
use anabranch_types::Millis;

pub const SECOND: Millis = 1000;
pub const HOUR: Millis = 3600 * SECOND;
pub const DAY: Millis = 24 * HOUR;

/// Counts from the compaction that removed the key's older records. A reader that saw one of those records has this
/// long to reach the tombstone.
pub const TOMBSTONE_RETENTION: Millis = crate::TOMBSTONE_RETENTION;
/// A partition with too few dirty bytes to be worth compacting is compacted after this long all the same.
const MAX_COMPACTION_DELAY: Millis = DAY;

#[derive(Clone, Copy, Debug)]
pub enum Policy {
    Keep,
    Compact(Compaction),
}

#[derive(Clone, Copy, Debug)]
pub struct Compaction {
    /// Records younger than this replace nothing, so a reader that keeps up sees every record.
    pub lag: Millis,
    min_dirty_bytes: i64,
}

impl Policy {
    pub fn of(kind: TopicKind) -> Self {
        match kind {
            TopicKind::Events | TopicKind::Repartition => Self::Keep,
            TopicKind::Rows => Self::Compact(Compaction { lag: HOUR, min_dirty_bytes: 1 << 20 }),
            TopicKind::Changelog => Self::Compact(Compaction { lag: 10 * SECOND, min_dirty_bytes: 1 << 20 }),
            TopicKind::Control => Self::Compact(Compaction { lag: 10 * SECOND, min_dirty_bytes: 8 << 10 }),
        }
    }

    pub fn compacts(self) -> bool {
        matches!(self, Self::Compact(_))
    }
}

impl Compaction {
    /// When to compact. Waiting until half is dirty keeps the cost in proportion to what was written.
    pub fn due_at(self, now: Millis, clean_bytes: i64, dirty_bytes: i64) -> Option<Millis> {
        let is_worthwhile = dirty_bytes >= clean_bytes.max(self.min_dirty_bytes);
        (dirty_bytes > 0).then_some(now + if is_worthwhile { self.lag } else { MAX_COMPACTION_DELAY })
    }
}

/// The earlier of two times, where `None` is never.
pub fn earlier(one: Option<Millis>, other: Option<Millis>) -> Option<Millis> {
    one.into_iter().chain(other).min()
}

/// How a kind is stored and shown.
pub fn kind_name(kind: TopicKind) -> &'static str {
    match kind {
        TopicKind::Events => "events",
        TopicKind::Rows => "rows",
        TopicKind::Changelog => "changelog",
        TopicKind::Control => "control",
        TopicKind::Repartition => "repartition",
    }
}

impl FromSql for TopicKind {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let name = value.as_str()?;
        let kinds = [Self::Events, Self::Rows, Self::Changelog, Self::Control, Self::Repartition];
        kinds.into_iter().find(|kind| kind_name(*kind) == name).ok_or(FromSqlError::InvalidType)
    }
}
