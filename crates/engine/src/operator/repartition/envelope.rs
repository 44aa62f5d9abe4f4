//! The format of the records in a repartition topic.

use serde::{Deserialize, Serialize};

use crate::format::RetainedValue;
use crate::operator::Record;
use crate::record::{ValueError, binary};
use anabranch_types::batch::WireHeaders;
use anabranch_types::{FormatLevel, Millis, OrderKey, Watermark};

/// Version 1 had no order key.
const FORMAT_VERSION: u8 = 2;

/// The value of a record in a repartition topic, after its version byte. The key and headers are the record's own.
///
/// The record's timestamp is the time of writing, and the event time is in here. Otherwise the topic's retention could
/// delete an old event before it is read.
#[derive(Serialize, Deserialize)]
pub struct Envelope<'a> {
    /// Which of the step's inputs the record is for. Each input has one sending stage.
    pub port: u8,
    /// The sending task's partition.
    pub task: u32,
    #[serde(borrow)]
    pub content: Content<'a>,
    /// Only a record on its way to a step that depends on order has one.
    pub order: Option<OrderKey>,
}

/// A data record, or one of the control messages that travel in order with the data.
#[derive(Serialize, Deserialize)]
pub enum Content<'a> {
    Watermark(Watermark),
    Record(#[serde(borrow)] PackedRecord<'a>),
    /// The sender has passed on all that its inputs held when it started.
    Loaded,
    /// The row will not change again.
    Retired {
        time: Millis,
        #[serde(serialize_with = "as_bytes")]
        attachment: &'a [u8],
    },
    /// From one of the tasks that read the topic, for the [handover](crate::operator::handover) of `step`.
    Handover {
        step: &'a str,
        #[serde(serialize_with = "as_bytes")]
        message: &'a [u8],
    },
    /// From a candidate or witness: the sender has passed on every record of this round of following the old version.
    Followed(u64),
}

/// All of a record but its key and headers.
#[derive(Serialize, Deserialize)]
pub struct PackedRecord<'a> {
    pub time: Millis,
    /// The record's watermark less its time, which encodes in fewer bytes than the watermark itself.
    pub watermark_lead: Millis,
    pub retraction: bool,
    #[serde(serialize_with = "as_bytes")]
    pub attachment: &'a [u8],
    /// In the stored form of [`RetainedValue`].
    #[serde(serialize_with = "as_bytes")]
    pub value: &'a [u8],
}

fn as_bytes<S: serde::Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

impl<'a> PackedRecord<'a> {
    /// Encodes the value into `buffer`.
    #[inline]
    pub fn of(record: &Record<'a>, buffer: &'a mut Vec<u8>) -> Result<Self, ValueError> {
        buffer.clear();
        RetainedValue::write(&record.value, record.wire_key, buffer)?;
        let Record { time, retraction, attachment, .. } = *record;
        Ok(Self { time, watermark_lead: record.watermark.wrapping_sub(time), retraction, attachment, value: buffer })
    }

    /// Calls `take` with the record as it was packed. It fails only if the bytes are damaged.
    #[inline]
    pub fn unpack<T>(
        self,
        (key, headers): (Option<&[u8]>, WireHeaders<'_>),
        order: Option<&OrderKey>,
        take: impl FnOnce(&Record<'_>) -> T,
    ) -> Result<T, String> {
        let Self { time, watermark_lead, retraction, attachment, mut value } = self;
        let kept = RetainedValue::read(&mut value).map_err(|error| error.to_string())?;
        let (wire_key, value) = (kept.wire_key(), kept.body());
        let watermark = time.wrapping_add(watermark_lead);
        Ok(take(&Record {
            key,
            wire_key,
            value,
            time,
            headers,
            watermark,
            retraction,
            attachment,
            order,
            ..Record::default()
        }))
    }
}

impl<'a> Envelope<'a> {
    pub fn new(port: u8, task: u32, content: Content<'a>) -> Self {
        Self { port, task, content, order: None }
    }

    pub fn decode(bytes: Option<&'a [u8]>) -> Result<Self, String> {
        let damaged = || "this is not a repartition record; does something else write to the topic?".to_owned();
        match bytes {
            Some([FORMAT_VERSION, rest @ ..]) => postcard::from_bytes(rest).map_err(|_| damaged()),
            Some([1, rest @ ..]) => Self::decode_version_1(rest).ok_or_else(damaged),
            Some([version, ..]) if *version > FORMAT_VERSION => Err(format!(
                "the repartition record has format version {version}, and this release reads version {FORMAT_VERSION}"
            )),
            _ => Err(damaged()),
        }
    }

    /// Such a record is older than any with an order key, so it goes first among those of its watermark.
    fn decode_version_1(bytes: &'a [u8]) -> Option<Self> {
        let (port, task, content) = postcard::from_bytes(bytes).ok()?;
        let order = match &content {
            Content::Record(packed) => Some(OrderKey::first_at(packed.time.wrapping_add(packed.watermark_lead))),
            _ => None,
        };
        Some(Self { port, task, content, order })
    }

    pub fn encode(&self, level: FormatLevel, buffer: &mut Vec<u8>) {
        buffer.clear();
        buffer.push(level.repartition_version());
        match level.repartition_version() {
            1 => binary::put(&(self.port, self.task, &self.content), buffer),
            _ => binary::put(self, buffer),
        }
    }
}
