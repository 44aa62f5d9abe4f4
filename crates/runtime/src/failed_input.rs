//! Fetches the record at which a task has failed, so that status can show it.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::{LOG_TIMEOUT, RuntimeContext};
use anabranch_coordination::TaskKey;
use anabranch_engine::format::Schemas;
use anabranch_engine::operator::Record;
use anabranch_engine::operator::repartition::{Content, Envelope};
use anabranch_engine::plan::{Plan, TopicEncoding};
use anabranch_engine::record::{Value, ValueError};
use anabranch_log::Fetch;
use anabranch_types::batch::{WireHeaders, WireRecord};
use anabranch_types::{Offset, Partition};

const MAX_VALUE_BYTES: usize = 4 << 10;
const MAX_TEXT_BYTES: usize = 256;
const MAX_HEADERS: usize = 16;
/// A key and a value need a schema each, and perhaps one to read it as.
const MAX_SCHEMA_REQUESTS: usize = 4;
/// Between two rounds of fetches. It spares the log while a run of bad records is skipped.
const PAUSE: Duration = Duration::from_millis(200);

/// The input record at which a task has stopped. Bytes that are not UTF-8 are written as `\xNN`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct InputSample {
    /// A source's topic, or a repartition topic.
    pub topic: String,
    /// The partition's number, from 0.
    pub partition: u32,
    /// The record's position in its partition.
    pub offset: i64,
    /// Its timestamp, in milliseconds since the Unix epoch.
    pub time: i64,
    /// Its key, up to 256 bytes.
    pub key: Option<String>,
    /// Its value as it is written, up to 4 KiB. A binary format is shown as JSON, if it can be decoded.
    pub value: Option<String>,
    /// Its first 16 headers, each up to 256 bytes.
    pub headers: Vec<(String, Option<String>)>,
    /// Whether any of those was longer.
    pub is_cut: bool,
}

/// A record that status should show, and that has not been fetched.
pub struct WantedInput {
    pub worker: u16,
    pub task: TaskKey,
    pub at: (Partition, Offset),
    pub plan: Arc<Plan>,
}

/// Runs until the instance stops.
pub async fn watch(context: &RuntimeContext) {
    loop {
        let wanted = context.instance.until(|instance| Some(instance.wanted_inputs()).filter(|all| !all.is_empty()));
        for wanted in wanted.await {
            // While the log is unreachable, the next round tries again.
            if let Ok(Ok(sample)) = timeout(2 * LOG_TIMEOUT, fetch(context, &wanted)).await {
                context.instance.lock().note_input(&wanted, sample);
            }
        }
        sleep(PAUSE).await;
    }
}

/// Gives `None` if the record has gone, or is damaged.
async fn fetch(context: &RuntimeContext, wanted: &WantedInput) -> anabranch_log::Result<Option<InputSample>> {
    let (partition, offset) = &wanted.at;
    let request = Fetch { partition: partition.clone(), from: *offset, max_bytes: 1, wait: false };
    let chunk = match context.source.fetch(request).await {
        Err(error) if error.recovery != anabranch_log::Recovery::Retry => return Ok(None),
        fetched => fetched?,
    };
    let record = chunk.records().next().and_then(Result::ok).filter(|record| record.offset == *offset);
    let Some(record) = record else { return Ok(None) };
    let (key, value) = match wanted.plan.source_of(&partition.topic) {
        Some(source) => {
            let decoded = decode(context, &source.encoding, partition.topic.as_str(), &record);
            timeout(LOG_TIMEOUT, decoded).await.unwrap_or_default()
        }
        None => (None, unpack(&record)),
    };
    let (key, value) = (key.as_deref().or(record.key), value.as_deref().or(record.value));
    let sample = InputSample::of(key, value, record.headers);
    let (topic, time) = (partition.topic.to_string(), record.timestamp);
    Ok(Some(InputSample { topic, partition: partition.index, offset: offset.0, time, ..sample }))
}

/// The key as text and the value as JSON, where their bytes are not readable as they are and can be decoded.
async fn decode(
    context: &RuntimeContext,
    encoding: &TopicEncoding,
    topic: &str,
    record: &WireRecord<'_>,
) -> (Option<Vec<u8>>, Option<Vec<u8>>) {
    let mut schemas = Schemas::new(context.config.registry_access());
    let is_binary = ["avro", "protobuf"].iter().any(|format| encoding.value.name().starts_with(format));
    let mut decoded = (None, None);
    for _ in 0..=MAX_SCHEMA_REQUESTS {
        let request = {
            let bound = encoding.bound(&schemas, topic);
            let key = bound.key.decode(record.key, &mut Vec::new()).map(|key| key.map(Vec::from));
            let value = record.value.filter(|_| is_binary).map(|bytes| json_of(&bound.value.to_value(bytes)?));
            let value = value.transpose();
            let errors = [key.as_ref().err(), value.as_ref().err()];
            let request = errors.into_iter().flatten().find_map(|error| error.needed_schema().cloned());
            decoded = (key.ok().flatten(), value.ok().flatten());
            request
        };
        let Some((request, registry)) = request.zip(context.config.schema_registry.as_ref()) else { break };
        let Ok(answer) = registry.ask(&request).await else { break };
        schemas.learn(request, answer);
    }
    decoded
}

/// The value in a record of a repartition topic, as JSON.
fn unpack(record: &WireRecord<'_>) -> Option<Vec<u8>> {
    let Content::Record(packed) = Envelope::decode(record.value).ok()?.content else { return None };
    let json = |record: &Record<'_>| json_of(&record.value.to_value()?);
    packed.unpack((record.key, record.headers), None, json).ok()?.ok()
}

fn json_of(value: &Value) -> Result<Vec<u8>, ValueError> {
    let mut json = Vec::new();
    value.to_printable().write_json(&mut json).map(|()| json)
}

impl InputSample {
    fn of(key: Option<&[u8]>, value: Option<&[u8]>, headers: WireHeaders<'_>) -> Self {
        let mut is_cut = headers.iter().count() > MAX_HEADERS;
        let mut text = |bytes: &[u8], limit: usize| {
            let mut text = escaped(&bytes[..bytes.len().min(limit + char::MAX_LEN_UTF8)]);
            is_cut |= text.len() > limit;
            text.truncate(text.floor_char_boundary(limit));
            text
        };
        let (key, value) = (key.map(|key| text(key, MAX_TEXT_BYTES)), value.map(|value| text(value, MAX_VALUE_BYTES)));
        let header = |(name, value): (&[u8], Option<&[u8]>)| {
            (text(name, MAX_TEXT_BYTES), value.map(|value| text(value, MAX_TEXT_BYTES)))
        };
        let headers = headers.iter().take(MAX_HEADERS).map(header).collect();
        Self { key, value, headers, is_cut, ..Self::default() }
    }
}

fn escaped(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        chunk.invalid().iter().for_each(|byte| write!(text, "\\x{byte:02x}").expect("a string takes any text"));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_is_cut_between_characters_and_shows_broken_text() {
        let long = format!("a{}", "é".repeat(MAX_VALUE_BYTES));
        let sample = InputSample::of(Some(b"a\xff"), Some(long.as_bytes()), WireHeaders::default());
        assert_eq!((sample.key.as_deref(), sample.is_cut), (Some(r"a\xff"), true));
        assert_eq!(sample.value.as_deref(), Some(&long[..MAX_VALUE_BYTES - 1]));
        assert!(!InputSample::of(None, Some(b"{"), WireHeaders::default()).is_cut);
    }
}
