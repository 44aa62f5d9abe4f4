//! Format levels: what an instance may write while an earlier release shares its application.
//!
//! Every release reads all that earlier releases wrote. The reverse is not true, so an application has one level, and
//! all its instances write only what that level allows. The level is recorded in the catalog. It rises when every
//! member of the group knows a higher one and no task is open, and it never falls.
//!
//! Code that writes something new asks a method here first. A release that changes a stored or exchanged format adds a
//! level, and a method for each change. Each method says what the earlier release would do on meeting the new form.
//!
//! Three things need no level. An instance's own state directory is read by nobody else. The embedded log has a version
//! of its own, since several applications share it. And an addition that earlier releases pass over, such as a tagged
//! field of a group message or a `first:` progress record, is harmless.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The formats that one or more releases write. A member of a later release may name a level above [`Self::LATEST`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FormatLevel(pub u8);

impl FormatLevel {
    /// Release 0.1.0. It knows nothing of levels, so this is also the level of whatever names none.
    pub const V1: Self = Self(1);
    /// Release 0.2.0.
    pub const V2: Self = Self(2);
    /// The highest level that this release knows.
    pub const LATEST: Self = Self::V2;

    /// The version of a progress record. 0.1.0 cannot start a task whose progress has version 2.
    pub fn progress_version(self) -> u8 {
        if self >= Self::V2 { 2 } else { 1 }
    }

    /// The version of a repartition record. A task of 0.1.0 fails at version 2.
    #[inline]
    pub fn repartition_version(self) -> u8 {
        if self >= Self::V2 { 2 } else { 1 }
    }

    /// The version of a changelog record. 0.1.0 cannot restore version 2.
    pub fn changelog_version(self) -> u8 {
        if self >= Self::V2 { 2 } else { 1 }
    }

    /// Whether a stored or repartitioned record keeps the bytes that its key and value were read from. 0.1.0 takes such
    /// a value for damaged. It also writes an output's key from the key's text, and two spellings of one key would be
    /// two rows of a compacted topic.
    #[inline]
    pub fn keeps_original_bytes(self) -> bool {
        self >= Self::V2
    }

    /// Whether a value may be a long decimal, the bytes of a binary key or header, or JSON that no expression can read,
    /// such as `NaN`. 0.1.0 takes each for damaged where it is stored. In a record, it reads the decimal as a plain
    /// number and the header as text, and the others are the record's error.
    pub fn has_lossless_values(self) -> bool {
        self >= Self::V2
    }

    /// Whether the fields of an object in a key are sorted, and the state of unsorted keys is handed over. 0.1.0 would
    /// send the same group to another task, and fails at the messages of a handover.
    pub fn sorts_key_fields(self) -> bool {
        self >= Self::V2
    }

    /// Whether `fold`, `dedupe` and `call` merge partitions in event time. 0.1.0 sends no order keys, and would never
    /// process the records that wait in a step's state.
    pub fn orders_by_event_time(self) -> bool {
        self >= Self::V2
    }

    /// Whether an inner `join` keeps events that are further behind than its grace. 0.1.0 would pair them without
    /// regard to their horizons, and never delete those.
    pub fn joins_stragglers(self) -> bool {
        self >= Self::V2
    }

    /// Whether a Debezium table unwraps `Struct{…}` and quoted keys, reads logical types, and follows tombstones,
    /// placeholders and changes of key. 0.1.0 would keep the same row under another key, and takes each instruction to
    /// remove a row for a plain delete. Lookups check for wrapped keys only where tables can unwrap them.
    pub fn resolves_debezium_changes(self) -> bool {
        self >= Self::V2
    }

    /// Whether an edit that sets `repartition: true` may keep its steps' state. A leader of 0.1.0 that finished such an
    /// edit would delete their changelogs.
    pub fn keeps_state_when_repartitioned(self) -> bool {
        self >= Self::V2
    }

    /// Whether the catalog may hold each topology's history. 0.1.0 takes such a record for damaged.
    pub fn keeps_history(self) -> bool {
        self >= Self::V2
    }

    /// Whether the catalog may record a redrive, and a dead letter may hold a record in its stored form. 0.1.0 takes the
    /// catalog's record for damaged, and its tasks would not redrive their letters.
    pub fn redrives_dead_letters(self) -> bool {
        self >= Self::V2
    }

    /// Whether an edit may rebuild, and a definition may say `on_edit` or `renamed_from`. 0.1.0 rejects such a file,
    /// and would compute another id for a layout that has a digest of its logic.
    pub fn judges_logic(self) -> bool {
        self >= Self::V2
    }

    /// Whether a definition may give an output a `retention`, or say how to read a table's file. 0.1.0 rejects such a
    /// file, and so could not share its tasks.
    pub fn has_retention_and_file_options(self) -> bool {
        self >= Self::V2
    }
}

impl fmt::Display for FormatLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "format level {}", self.0)
    }
}
