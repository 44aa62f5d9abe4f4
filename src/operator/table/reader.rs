//! Turns the records of a table's topic or file into changes.

use std::sync::Arc;

use super::check_key;
use super::debezium::{self, Event};
use crate::expr::{self, Budget, Env};
use crate::format::{Decoder, KeyFormat, Projection, Schemas};
use crate::model::Millis;
use crate::operator::by_topic::ByTopic;
use crate::operator::source::check_placement;
use crate::operator::source_clock::time_of_timestamp;
use crate::operator::{Context, Fault, Needs, Operator, Port, Record, SourceSpec};
use crate::record::batch::WireRecord;
use crate::record::{Body, Value, ValueError};

/// A new value for a row, or with null its end.
pub struct Change<'a> {
    pub key: &'a [u8],
    pub value: Body<'a>,
    pub time: Millis,
    /// False for a delete that has nothing for `time` to read. It has the record's timestamp, which moves no clock.
    pub has_event_time: bool,
    /// Of a delete whose `time` is not its own, but its record's or that of the row it removes: about when it happened.
    pub deleted_at: Option<Millis>,
}

/// The [`Change::deleted_at`] of a change to a row, which travels as its attachment.
pub fn deleted_at(change: &Record<'_>) -> Option<Millis> {
    change.attachment.try_into().ok().filter(|_| change.value.is_null()).map(Millis::from_be_bytes)
}

/// Reads one record after another into space that it reuses.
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
}

impl RowReader {
    pub fn new(spec: SourceSpec, is_debezium: bool) -> Self {
        let decoder = Decoder::new(spec.codec.clone(), &Projection::whole());
        let (row, decoded_key, unwrapped_key, computed_key) = Default::default();
        let key_format = spec.key_format.clone();
        Self { spec: Arc::new(spec), is_debezium, decoder, key_format, row, decoded_key, unwrapped_key, computed_key }
    }

    /// Lets it use `schemas` for `topic`. A record that needs another [awaits](ValueError::awaited) it.
    pub fn bind(&mut self, schemas: &Schemas, topic: &str) {
        self.decoder.bind(schemas, topic);
        self.key_format.bind(schemas, topic);
    }

    /// Gives None for a record that changes nothing.
    pub fn read<'a>(
        &'a mut self,
        wire: &WireRecord<'a>,
        source: expr::Source<'_>,
        budget: &Budget,
    ) -> Result<Option<Change<'a>>, ValueError> {
        let mut seen = self.decoder.decode(wire.value)?;
        let mut key = self.key_format.decode(wire.key, &mut self.decoded_key)?;
        let (mut is_delete, mut told_time) = (seen.is_null(), None);
        if self.is_debezium {
            (self.row, is_delete, told_time) = match debezium::event(&seen.to_value()?)? {
                Event::Put(row) => (row, false, None),
                Event::Delete(row, time) => (row, true, time),
                Event::Tombstone => return Ok(None),
            };
            seen = Body::Owned(&self.row);
            self.unwrapped_key.clear();
            if key.map_or(Ok(false), |key| debezium::write_key(key, &mut self.unwrapped_key))? {
                key = Some(&self.unwrapped_key);
            }
        }

        let env =
            Env { key, value: &seen, timestamp: wire.timestamp, headers: wire.headers, source, ..Env::new(budget) };
        let time = self.spec.time.as_ref().map(|expr| expr.eval(&env)?.to_event_time(self.spec.time_unit));
        let (time, has_event_time) = match time {
            None => (wire.timestamp, true),
            Some(Ok(time)) => (time, true),
            Some(Err(_)) if is_delete => (wire.timestamp, false),
            Some(Err(error)) => return Err(ValueError::new(format!("in `time`: {error}"))),
        };
        if let Some(expr) = &self.spec.key {
            self.computed_key.clear();
            let has_key =
                expr.eval(&Env { timestamp: time, ..env }).and_then(|key| key.write_key(&mut self.computed_key));
            key = has_key.map_err(|error| key_error(&error, seen.is_null()))?.then_some(&self.computed_key);
        }
        let value = if is_delete { Body::Null } else { seen };
        let is_undated = is_delete && self.spec.time.is_some() && (self.is_debezium || !has_event_time);
        let deleted_at = is_undated.then(|| told_time.unwrap_or(wire.timestamp));
        Ok(Some(Change { key: check_key(key)?, value, time, has_event_time, deleted_at }))
    }
}

#[cold]
fn key_error(error: &ValueError, has_no_value: bool) -> ValueError {
    let advice = "; this delete has no value, so say which row it means, as in `value == null ? key : value.id`";
    ValueError::new(format!("in `key`: {error}{}", if has_no_value { advice } else { "" }))
}

/// Where a table's records enter. It takes those that have only their `original`, and moves their partition's clock.
#[derive(Clone)]
pub struct TableSource {
    readers: ByTopic<RowReader>,
    /// A step keeps state by this table's keys, with no repartition between.
    must_be_placed: bool,
    uses_time: bool,
}

impl TableSource {
    pub fn new(reader: RowReader) -> Self {
        Self { readers: ByTopic::new(reader), must_be_placed: false, uses_time: false }
    }
}

impl Operator for TableSource {
    fn prepare(&mut self, after: Needs) -> Needs {
        (self.must_be_placed, self.uses_time) = (after.placement, after.time);
        after
    }

    fn open(&mut self, _: &mut Context<'_>) -> Result<(), Fault> {
        self.readers.clear();
        Ok(())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let Some(wire) = record.original else { return Ok(()) };
        if self.must_be_placed {
            check_placement(wire.key, cx)?;
        }
        let topic = &cx.work.reading.partition.topic;
        let reader = self.readers.of(topic, |reader| reader.bind(&cx.work.schemas, topic.as_str()));
        if reader.spec.time.is_none() {
            time_of_timestamp(wire.timestamp, self.uses_time)?;
        }
        let max_ahead = reader.spec.max_ahead;
        let change = reader.read(wire, cx.env(record).source, &cx.work.budget)?;
        let Some(Change { key, value, time, has_event_time, deleted_at }) = change else {
            cx.work.counters.tombstones += 1;
            return Ok(());
        };
        if has_event_time {
            cx.move_clock(time, wire.timestamp, max_ahead);
        }
        let (headers, clock) = (wire.headers, cx.work.reading.clock);
        let deleted_at = deleted_at.map(Millis::to_be_bytes);
        let attachment = deleted_at.as_ref().map_or(&[][..], |bytes| bytes);
        cx.emit(&Record { key: Some(key), value, time, headers, clock, attachment, ..*record })
    }
}
