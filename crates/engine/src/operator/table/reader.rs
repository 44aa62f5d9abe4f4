//! Turns the records of a table's topic or file into changes.

use std::sync::Arc;

use super::change::{Action, ChangeDetail, OldKey, Owner, TableChange};
use super::connect::field;
use super::debezium::{self, DebeziumEvent};
use super::{check_key, unchanged};
use crate::expr::{self, Env, EvalBudget, Expr};
use crate::format::{Decoder, KeyFormat, Projection, Schemas};
use crate::operator::by_topic::ByTopic;
use crate::operator::source::check_placement;
use crate::operator::source_watermark::time_of_timestamp;
use crate::operator::{Needs, Operator, OperatorContext, OperatorError, Port, Record, SourceSpec};
use crate::record::{Body, Value, ValueError, WireKey};
use crate::state::MAX_KEY_BYTES;
use anabranch_types::Millis;
use anabranch_types::batch::WireRecord;

/// The `ChangeDetail::deleted_at` of a change that a table has passed on.
pub fn deleted_at(change: &Record<'_>) -> Option<Millis> {
    change.attachment.try_into().ok().filter(|_| change.value.is_null()).map(Millis::from_be_bytes)
}

/// Decodes a table's records into changes. It reuses its buffers for each record.
#[derive(Clone)]
pub struct RowReader {
    pub spec: Arc<SourceSpec>,
    is_debezium: bool,
    decoder: Decoder,
    key_format: KeyFormat,
    row: Value,
    decoded_key: Vec<u8>,
    unwrapped_key: Vec<u8>,
    computed_key: Vec<u8>,
    old_key: Vec<u8>,
    untyped_key: Vec<u8>,
}

impl RowReader {
    pub fn new(spec: SourceSpec, is_debezium: bool) -> Self {
        let decoder = Decoder::new(spec.codec.clone(), &Projection::whole());
        let (row, decoded_key, unwrapped_key, computed_key, old_key, untyped_key) = Default::default();
        let key_format = spec.key_format.clone();
        let spec = Arc::new(spec);
        Self {
            spec,
            is_debezium,
            decoder,
            key_format,
            row,
            decoded_key,
            unwrapped_key,
            computed_key,
            old_key,
            untyped_key,
        }
    }

    /// Lets it use `schemas` for `topic`. If a record needs another, the error [names](ValueError::needed_schema) it.
    pub fn bind(&mut self, schemas: &Schemas, topic: &str) {
        self.decoder.bind(schemas, topic);
        self.key_format.bind(schemas, topic);
    }

    /// Gives None for a record that changes nothing.
    pub fn read<'a>(
        &'a mut self,
        wire: &WireRecord<'a>,
        source: expr::Source<'_>,
        budget: &EvalBudget,
    ) -> Result<Option<TableChange<'a>>, ValueError> {
        if self.is_debezium && self.spec.level.resolves_debezium_changes() {
            return self.read_event(wire, source, budget);
        } else if self.is_debezium {
            return self.read_event_as_plain_change(wire, source, budget);
        }
        let value = self.decoder.decode(wire.value)?;
        let mut key = self.key_format.decode(wire.key, &mut self.decoded_key)?;
        let env =
            Env { key, value: &value, timestamp: wire.timestamp, headers: wire.headers, source, ..Env::new(budget) };
        let (time, has_event_time) = time_of(&self.spec, &env, value.is_null())?;
        if let Some(expr) = &self.spec.key {
            let has_key = expr.write(&Env { timestamp: time, ..env }, &mut self.computed_key);
            key = has_key.map_err(|error| key_error(&error, value.is_null()))?.then_some(&self.computed_key);
        }
        let detail = ChangeDetail { deleted_at: (!has_event_time).then_some(time), ..ChangeDetail::default() };
        let value = if value.is_null() { Body::Null } else { value };
        Ok(Some(TableChange { key: check_key(key)?, value, time, has_event_time, detail, untyped_key: None }))
    }

    /// Reads a change event as format level 1 does. Each puts or deletes the row that it names, with no logical types,
    /// and a key is unwrapped only if it is a JSON object.
    fn read_event_as_plain_change<'a>(
        &'a mut self,
        wire: &WireRecord<'a>,
        source: expr::Source<'_>,
        budget: &EvalBudget,
    ) -> Result<Option<TableChange<'a>>, ValueError> {
        let (is_delete, told_time);
        (self.row, is_delete, told_time) = match debezium::untyped_event(&self.decoder.decode(wire.value)?.to_value()?)?
        {
            DebeziumEvent::Put { after, .. } => (after, false, None),
            DebeziumEvent::Delete { before, time } => (before, true, time),
            DebeziumEvent::Tombstone => return Ok(None),
        };
        let mut key = self.key_format.decode(wire.key, &mut self.decoded_key)?;
        self.unwrapped_key.clear();
        if let Some(primary) = key.and_then(debezium::parse_object_key)
            && debezium::write_key(&primary, &mut self.unwrapped_key)?
        {
            key = Some(&self.unwrapped_key);
        }

        let row = body(&self.row);
        let env =
            Env { key, value: &row, timestamp: wire.timestamp, headers: wire.headers, source, ..Env::new(budget) };
        let (time, has_event_time) = time_of(&self.spec, &env, is_delete)?;
        if let Some(expr) = &self.spec.key {
            let has_key = expr.write(&Env { timestamp: time, ..env }, &mut self.computed_key);
            key = has_key.map_err(|error| key_error(&error, row.is_null()))?.then_some(&self.computed_key);
        }
        let deleted_at = (is_delete && self.spec.time.is_some()).then(|| told_time.unwrap_or(wire.timestamp));
        let detail = ChangeDetail { deleted_at, ..ChangeDetail::default() };
        let value = if is_delete { Body::Null } else { row };
        Ok(Some(TableChange { key: check_key(key)?, value, time, has_event_time, detail, untyped_key: None }))
    }

    /// Reads one of Debezium's change events.
    fn read_event<'a>(
        &'a mut self,
        wire: &WireRecord<'a>,
        source: expr::Source<'_>,
        budget: &EvalBudget,
    ) -> Result<Option<TableChange<'a>>, ValueError> {
        // Decode the event, and unwrap the record's key, which is the database's primary key.
        let event = debezium::event(&self.decoder.decode(wire.value)?.to_value()?)?;
        let mut own_key = self.key_format.decode(wire.key, &mut self.decoded_key)?;
        let is_decoded = !matches!(self.key_format, KeyFormat::Plain);
        let primary = own_key.map_or(Ok(None), |key| debezium::parse_key(key, is_decoded))?;
        let untyped = own_key.and_then(debezium::parse_untyped_key);
        self.unwrapped_key.clear();
        if primary.as_ref().map_or(Ok(false), |primary| debezium::write_key(primary, &mut self.unwrapped_key))? {
            own_key = Some(&self.unwrapped_key);
        }

        // `key` and `time` see the new row, or for a delete the old one.
        let (action, told_time);
        (self.row, action, told_time) = match &event {
            DebeziumEvent::Put { after, .. } if unchanged::has_placeholder(after) => {
                (after.clone(), Action::Update(OldKey::Same), None)
            }
            DebeziumEvent::Put { after, .. } => (after.clone(), Action::Replace, None),
            DebeziumEvent::Delete { before, time } => (before.clone(), Action::Replace, *time),
            DebeziumEvent::Tombstone if own_key.is_none() => return Ok(None),
            DebeziumEvent::Tombstone => (Value::Null, Action::Remove, None),
        };
        let (row, is_delete) = (body(&self.row), !matches!(event, DebeziumEvent::Put { .. }));
        let env = Env {
            key: own_key,
            value: &row,
            timestamp: wire.timestamp,
            headers: wire.headers,
            source,
            ..Env::new(budget)
        };
        let (time, has_event_time) = time_of(&self.spec, &env, is_delete)?;
        let deleted_at = (is_delete && self.spec.time.is_some()).then(|| told_time.unwrap_or(wire.timestamp));
        let value = if is_delete { Body::Null } else { row };

        // State from before logical types were read may have the row under another key, which must then be removed.
        self.untyped_key.clear();
        let has_untyped = untyped.is_some_and(|primary| match &self.spec.key {
            None => debezium::write_key(&primary, &mut self.untyped_key) == Ok(true),
            Some(key) => {
                follows_from(&key.expr, &primary)
                    && key.write(&Env { value: &body(&primary), ..env }, &mut self.untyped_key) == Ok(true)
            }
        });
        let untyped_key = Some(&self.untyped_key[..]).filter(|key| has_untyped && key.len() <= MAX_KEY_BYTES);
        let change = move |key, action, owner| {
            let key = check_key(key)?;
            let value = if matches!(action, Action::Remove | Action::RemoveOwned { .. }) { Body::Null } else { value };
            // Base64 that is all digits could be the key of another row.
            let untyped_key = untyped_key.filter(|untyped| *untyped != key && !(is_number(untyped) && is_number(key)));
            let detail = ChangeDetail { action, owner, deleted_at, needed_by: None };
            Ok(Some(TableChange { key, value, time, has_event_time, detail, untyped_key }))
        };
        let Some(expr) = &self.spec.key else { return change(own_key, action, None) };

        // The table computes its own key, so the change may have to find the row's old key too.
        let (env, computed, old) = (Env { timestamp: time, ..env }, &mut self.computed_key, &mut self.old_key);
        let key_of = |row: &Value, out: &mut Vec<u8>| expr.write(&Env { value: &body(row), ..env }, out);
        // A key that follows from the primary key cannot change, and a tombstone has all that it takes.
        let primary = primary.unwrap_or_default();
        let is_fixed = own_key.is_some() && follows_from(&expr.expr, &primary) && key_of(&primary, old) == Ok(true);
        let left_out = expr.expr.reads().fields().find(|column| unchanged::is_placeholder(field(&self.row, column)));
        if let Some(column) = left_out.filter(|_| !is_delete) {
            return Err(ValueError::new(format!(
                "in `key`: the change has Debezium's placeholder for the unchanged column `{column}`; set REPLICA \
                 IDENTITY FULL on the database's table, or compute the key from other columns"
            )));
        }
        let owner = own_key.filter(|key| key.len() <= MAX_KEY_BYTES).map(|primary_key| Owner {
            primary_key,
            partition: source.partition,
            timestamp: wire.timestamp,
        });
        let has_key = key_of(&self.row, computed);
        match &event {
            _ if is_fixed
                && (has_key == Ok(true) && computed == old || is_delete && (has_key != Ok(true) || row.is_null())) =>
            {
                change(Some(old), action, None)
            }
            // The delete does not tell the row's key, so the row is found by its owner.
            DebeziumEvent::Tombstone | DebeziumEvent::Delete { .. }
                if owner.is_some() && (has_key != Ok(true) || !names_row(&expr.expr, &self.row)) =>
            {
                change(own_key, Action::RemoveOwned { spares_key: false }, owner)
            }
            DebeziumEvent::Tombstone => Ok(None),
            // The row stays in the database, but no longer has a key in this table.
            DebeziumEvent::Put { before, is_update: true, .. }
                if has_key == Ok(false) && names_row(&expr.expr, before) && key_of(before, old) == Ok(true) =>
            {
                change(Some(old), Action::Remove, owner)
            }
            DebeziumEvent::Put { is_update: true, .. } if has_key == Ok(false) && owner.is_some() => {
                change(own_key, Action::RemoveOwned { spares_key: false }, owner)
            }
            _ if !has_key.map_err(|error| key_error(&error, false))? => {
                Err(ValueError::new("a row needs a key, and `key` gives null for this one"))
            }
            // An update may move the row. The old key comes from `before` if that is complete, or else from the owner.
            DebeziumEvent::Put { before, is_update: true, .. } => {
                let is_named = !before.is_null() && (owner.is_none() || names_row(&expr.expr, before));
                let action = match is_named && key_of(before, old) == Ok(true) && old.len() <= MAX_KEY_BYTES {
                    true if old != computed => Action::Update(OldKey::Other(old)),
                    false if owner.is_some() => Action::Update(OldKey::Unknown),
                    _ => action,
                };
                change(Some(computed), action, owner)
            }
            _ => change(Some(computed), action, owner),
        }
    }
}

fn body(row: &Value) -> Body<'_> {
    if row.is_null() { Body::Null } else { Body::Owned(row) }
}

/// Whether `key` reads only columns of the primary key.
fn follows_from(key: &Expr, primary: &Value) -> bool {
    !key.reads().is_whole() && key.reads().fields().all(|column| !field(primary, column).is_null())
}

fn is_number(key: &[u8]) -> bool {
    key.iter().all(|byte| byte.is_ascii_digit() || b"-.".contains(byte))
}

/// Whether `before` has the real values of the columns that `key` reads.
fn names_row(key: &Expr, before: &Value) -> bool {
    let is_unknown = |column| debezium::may_be_filler(column) || unchanged::is_placeholder(column);
    !before.is_null() && !key.reads().fields().any(|column| is_unknown(field(before, column)))
}

/// The time of a change, and whether that is an event time.
#[inline]
fn time_of(spec: &SourceSpec, env: &Env<'_>, is_delete: bool) -> Result<(Millis, bool), ValueError> {
    match spec.time.as_ref().map(|expr| expr.eval(env)?.to_event_time(spec.time_unit)) {
        None => Ok((env.timestamp, true)),
        Some(Ok(time)) => Ok((time, true)),
        Some(Err(_)) if is_delete => Ok((env.timestamp, false)),
        Some(Err(error)) => Err(ValueError::new(format!("in `time`: {error}"))),
    }
}

#[cold]
fn key_error(error: &ValueError, has_no_value: bool) -> ValueError {
    let advice = "; this delete has no value, so say which row it means, as in `value == null ? key : value.id`";
    ValueError::new(format!("in `key`: {error}{}", if has_no_value { advice } else { "" }))
}

/// The entry for a table's records. The records pushed into it have only their `original` set. It moves their
/// partition's watermark.
#[derive(Clone)]
pub struct TableSource {
    readers: ByTopic<RowReader>,
    /// A step keeps state by this table's keys, with no repartition between.
    must_be_placed: bool,
    uses_time: bool,
    wire_key: WireKey,
    attachment: Vec<u8>,
}

impl TableSource {
    pub fn new(reader: RowReader) -> Self {
        Self {
            readers: ByTopic::new(reader),
            must_be_placed: false,
            uses_time: false,
            wire_key: WireKey::default(),
            attachment: Vec::new(),
        }
    }
}

impl Operator for TableSource {
    fn prepare(&mut self, after: Needs) -> Needs {
        (self.must_be_placed, self.uses_time) = (after.placement, after.time);
        after
    }

    fn open(&mut self, _: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.readers.clear();
        Ok(())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let Some(wire) = record.original else { return Ok(()) };
        let topic = &cx.shared.position.partition.topic;
        let reader = self.readers.of(topic, |reader| reader.bind(&cx.shared.schemas, topic.as_str()));
        if self.must_be_placed {
            check_placement(wire.key, &reader.spec, cx)?;
        }
        if reader.spec.time.is_none() {
            time_of_timestamp(wire.timestamp, self.uses_time)?;
        }
        let max_ahead = reader.spec.max_ahead;
        let keeps_key = !reader.is_debezium && reader.spec.keeps_wire_key();
        let wire_key = reader.key_format.remember(wire.key, &mut self.wire_key).filter(|_| keeps_key);
        let change = reader.read(wire, cx.env(record).source, &cx.shared.budget)?;
        let Some(TableChange { key, value, time, has_event_time, detail, untyped_key }) = change else {
            cx.shared.counters.tombstones += 1;
            return Ok(());
        };
        if has_event_time {
            cx.move_watermark(time, wire.timestamp, max_ahead)?;
        }
        let (headers, watermark) = (wire.headers, cx.shared.position.watermark);
        detail.encode(&mut self.attachment);
        cx.emit(&Record {
            key: Some(key),
            wire_key,
            value,
            time,
            headers,
            watermark,
            attachment: &self.attachment,
            ..*record
        })?;

        // Remove the copy of the row that older state may have under its untyped key.
        let Some(untyped_key) = untyped_key else { return Ok(()) };
        let needed_by = value.to_value().is_ok_and(|row| unchanged::has_placeholder(&row)).then_some(key);
        ChangeDetail { action: Action::Remove, owner: None, needed_by, ..detail }.encode(&mut self.attachment);
        let (key, attachment) = (Some(untyped_key), &self.attachment[..]);
        cx.emit(&Record { key, wire_key, value: Body::Null, time, headers, watermark, attachment, ..*record })
    }
}
