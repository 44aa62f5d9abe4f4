//! The entry for a source's records: decodes each, finds its key and event time, and moves its partition's watermark.

use std::sync::Arc;

use super::by_topic::ByTopic;
use super::source_watermark::time_of_timestamp;
use super::{KeyExpr, KeyUse, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::expr::Expr;
use crate::format::{Codec, Decoder, KeyFormat, Projection};
use crate::record::{TimeUnit, ValueError, WireKey, excerpt};
use anabranch_types::partition_for;
use anabranch_types::{FormatLevel, Millis};

/// A compiled source.
pub struct SourceSpec {
    pub level: FormatLevel,
    pub codec: Arc<dyn Codec>,
    pub key_format: KeyFormat,
    pub key: Option<KeyExpr>,
    pub time: Option<Expr>,
    pub time_unit: Option<TimeUnit>,
    pub keeps_tombstones: bool,
    pub max_ahead: Millis,
}

impl SourceSpec {
    /// Whether a record keeps the bytes that its key has in its topic.
    #[inline]
    pub fn keeps_wire_key(&self) -> bool {
        self.level.keeps_original_bytes() && self.key.as_ref().is_none_or(|key| key.expr.is_key())
    }
}

/// The operator of a source. The records pushed into it have only their `original` set.
#[derive(Clone)]
pub struct Source {
    spec: Arc<SourceSpec>,
    /// The spec's `key`, whose fields are only sorted if a later step needs that.
    key: Option<KeyExpr>,
    formats: ByTopic<(Decoder, KeyFormat)>,
    /// Whether a step keeps state by this source's keys with no repartition between, so that each key's partition must
    /// be checked.
    must_be_placed: bool,
    uses_time: bool,
    wire_key: WireKey,
    decoded_key: Vec<u8>,
    computed_key: Vec<u8>,
}

impl Source {
    pub fn new(spec: SourceSpec) -> Self {
        let decoder = Decoder::new(spec.codec.clone(), &Projection::default());
        let formats = ByTopic::new((decoder, spec.key_format.clone()));
        let (wire_key, decoded_key, computed_key) = Default::default();
        Self {
            key: spec.key.as_ref().map(|key| KeyExpr::as_given(key.expr.clone())),
            spec: Arc::new(spec),
            formats,
            must_be_placed: false,
            uses_time: false,
            wire_key,
            decoded_key,
            computed_key,
        }
    }
}

impl Operator for Source {
    fn prepare(&mut self, after: Needs) -> Needs {
        let own = self.spec.key.iter().map(|key| &key.expr).chain(&self.spec.time);
        let needs = own.fold(after, |needs, expr| needs.reading(expr.reads()));
        let decoder = Decoder::new(self.spec.codec.clone(), &needs.fields);
        self.formats = ByTopic::new((decoder, self.spec.key_format.clone()));
        (self.must_be_placed, self.uses_time) = (needs.placement, needs.time);
        needs
    }

    fn order_key_fields(&mut self) {
        self.key.clone_from(&self.spec.key);
    }

    fn open(&mut self, _: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.formats.clear();
        Ok(())
    }

    fn key_use(&self) -> KeyUse<'_> {
        if self.spec.key.is_none() && matches!(self.spec.key_format, KeyFormat::Plain) {
            KeyUse::Keeps
        } else {
            KeyUse::Other
        }
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let Some(read) = record.original else { return Ok(()) };
        let spec = &*self.spec;
        if self.must_be_placed {
            check_placement(read.key, spec, cx)?;
        }
        let topic = &cx.shared.position.partition.topic;
        let (decoder, key_format) = self.formats.of(topic, |(decoder, key_format)| {
            decoder.bind(&cx.shared.schemas, topic.as_str());
            key_format.bind(&cx.shared.schemas, topic.as_str());
        });
        let value = decoder.decode(read.value)?;
        let key = key_format.decode(read.key, &mut self.decoded_key)?;
        let wire_key = key_format.remember(read.key, &mut self.wire_key).filter(|_| spec.keeps_wire_key());
        let mut record = Record { key, wire_key, value, time: read.timestamp, headers: read.headers, ..*record };

        let time = match &spec.time {
            Some(expr) => {
                let time = expr.eval(&cx.env(&record)).and_then(|time| time.to_event_time(spec.time_unit));
                time.map_err(|error| ValueError::new(format!("in `time`: {error}")))
            }
            None => time_of_timestamp(read.timestamp, self.uses_time),
        };
        // A tombstone that is dropped still moves the watermark. An error in `time` is raised only after that, because
        // a tombstone has no value to read a time from.
        if let Ok(time) = time {
            cx.move_watermark(time, read.timestamp, spec.max_ahead)?;
        }
        if value.is_null() && !spec.keeps_tombstones {
            cx.shared.counters.tombstones += 1;
            return Ok(());
        }
        record.time = time?;
        record.watermark = cx.shared.position.watermark;

        if let Some(expr) = &self.key {
            let has_key = expr.write(&cx.env(&record), &mut self.computed_key);
            let has_key = has_key.map_err(|error| ValueError::new(format!("in `key`: {error}")))?;
            record.key = has_key.then_some(&self.computed_key);
        }
        cx.emit(&record)
    }
}

/// Stops the task if `key` is not in the partition that its hash names. A key in two partitions would have two states,
/// both of them wrong.
#[inline]
pub(super) fn check_placement(
    key: Option<&[u8]>,
    spec: &SourceSpec,
    cx: &OperatorContext<'_>,
) -> Result<(), OperatorError> {
    let position = &cx.shared.position;
    let Some(key) = key.filter(|_| position.partitions > 1) else { return Ok(()) };
    match partition_for(key, position.partitions) {
        home if home == position.partition.index => Ok(()),
        home => Err(misplaced(key, home, &spec.key_format, cx)),
    }
}

#[cold]
fn misplaced(key: &[u8], home: u32, format: &KeyFormat, cx: &OperatorContext<'_>) -> OperatorError {
    let number = match format {
        KeyFormat::Long => key.try_into().ok().map(i64::from_be_bytes),
        KeyFormat::Int => key.try_into().ok().map(i32::from_be_bytes).map(i64::from),
        _ => None,
    };
    // The producer hashed the bytes of a number, and a repartition hashes its digits.
    let then = match format {
        KeyFormat::Long | KeyFormat::Int => {
            ", and `on_state_loss: allow` on the topology, since that moves number keys away from their state. A table is \
             then read again from its topic. Other steps that lose their state start empty, unless you also reset the \
             topology to read everything again"
        }
        _ => "",
    };
    cx.stop(format_args!(
        "the key {} belongs in partition {home} of {}, so topic `{}` is not placed by murmur2 of its keys; \
         set `repartition: true` on this source{then}",
        number.map_or_else(|| excerpt(&String::from_utf8_lossy(key)), |number| number.to_string()),
        cx.shared.position.partitions,
        cx.shared.position.partition.topic,
    ))
}
