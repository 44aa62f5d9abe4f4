//! What a lookup stores of a record that it must emit later, and of a row that it has emitted.

use serde::{Deserialize, Serialize};

use crate::format::RetainedValue;
use crate::operator::stored::fit_to_changelog;
use crate::operator::{FilterMemo, OperatorContext, OperatorError, Record, RowChange};
use crate::record::ValueError;
use anabranch_types::batch::HeadersBuf;
use anabranch_types::{Millis, Name};

/// The value and headers of a record that will be emitted later, or again.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredRecord {
    pub kept: RetainedValue,
    headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

impl StoredRecord {
    pub fn of(record: &Record<'_>, cx: &OperatorContext<'_>) -> Result<Self, ValueError> {
        let kept = RetainedValue::of(&record.value, record.wire_key)?;
        let kept = fit_to_changelog(record.key.unwrap_or_default(), kept, cx)?;
        cx.spend_on_bytes(record.key.map_or(0, <[u8]>::len) + record.headers.len_bytes() + kept.value().weight())?;
        let headers = record.headers.iter().map(|(name, value)| (name.to_vec(), value.map(Vec::from)));
        Ok(Self { kept, headers: headers.collect() })
    }

    /// A record with this value and these headers. The caller sets its key.
    pub fn record<'a>(&'a self, time: Millis, watermark: Millis, buffer: &'a mut HeadersBuf) -> Record<'a> {
        buffer.clear();
        self.headers.iter().for_each(|(name, value)| buffer.push(name, value.as_deref()));
        let (wire_key, value) = (self.kept.wire_key(), self.kept.body());
        Record { wire_key, value, time, watermark, headers: buffer.as_wire(), ..Record::default() }
    }

    pub fn heap_bytes(&self) -> usize {
        let headers = self.headers.iter().map(|(name, value)| 64 + name.len() + value.as_ref().map_or(0, Vec::len));
        self.kept.memory_bytes() + headers.sum::<usize>()
    }
}

/// What the steps after a lookup know of one of its rows.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct EmittedRow {
    exists: bool,
    hidden_in: Vec<Name>,
}

impl EmittedRow {
    /// Emits `record` as the row's next change, unless it deletes what was never there.
    pub fn update(self, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<Self, OperatorError> {
        let (exists, memo) = (!record.value.is_null(), FilterMemo::new(self.hidden_in));
        if exists || self.exists {
            cx.emit(&Record { row: Some(RowChange { existed: self.exists, memo: &memo }), ..*record })?;
        }
        Ok(Self { exists, hidden_in: memo.finish() })
    }

    /// Emits `record` for the scan of a rebuild. Returns what to store in place of `self`, unless that stays as it is.
    pub fn resend(self, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<Option<Self>, OperatorError> {
        let exists = !record.value.is_null();
        if !(exists || self.exists) {
            return Ok(None);
        }
        let hidden_in = cx.emit_stored_row(record, &self.hidden_in)?;
        // An edit of the lookup's `kind` can add or remove the row.
        let has_changed = hidden_in.is_some() || exists != self.exists && !cx.is_in_read_only_scan();
        Ok(has_changed.then(|| Self { exists, hidden_in: hidden_in.unwrap_or(self.hidden_in) }))
    }
}
