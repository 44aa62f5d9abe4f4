//! Compares a topic's records with those that a test expects.

use std::collections::BTreeMap;
use std::fmt;

use anabranch_engine::definition::{At, ExpectedRecord, Payload};
use anabranch_engine::format::{Codec, Json, json};
use anabranch_engine::input::OutputRecord;
use anabranch_engine::plan::TopicEncoding;
use anabranch_engine::record::{Encoding as _, Timestamp, Value};

const RELATIVE_TOLERANCE: f64 = 1e-9;
/// Bounds the search that expectations without keys can cause.
const MAX_BACKTRACKS: usize = 100_000;
const MAX_SHOWN_RECORDS: usize = 10;
const MAX_SHOWN_BYTES: usize = 400;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// The records of one key are in order.
    ByKey,
    Any,
    /// Only the last value of each key counts, if it has one.
    LatestOnly,
}

/// The first thing that is wrong, and the expectation that it concerns, if one does.
pub fn difference<'a>(
    expected: &[ExpectedRecord],
    found: impl Iterator<Item = &'a OutputRecord>,
    encoding: Option<&TopicEncoding>,
    order: Order,
) -> Option<(Option<At>, String)> {
    let mut expected: Vec<_> = expected.iter().map(Expected::new).collect();
    let mut found: Vec<_> = found.map(|record| Found::new(record, encoding)).collect();
    if order == Order::LatestOnly {
        keep_latest(&mut found, |found| Some(found.key.clone()));
        found.retain(|found| found.record.value.is_some());
        keep_latest(&mut expected, |expected| expected.record.key.clone());
        expected.retain(|expected| expected.record.value != Some(Payload::Null));
    }
    let (missing, left) =
        if order == Order::ByKey { pair_in_order(&expected, &found) } else { pair_freely(&expected, &found) };
    let mut left: Vec<_> = left.into_iter().map(|at| &found[at]).collect();
    let Some(missing) = missing.map(|at| &expected[at]) else {
        return (!left.is_empty()).then(|| (None, format!("more came out than was expected:{}", list(&left))));
    };
    let has_its_key = |found: &&Found<'_>| missing.record.key.as_ref() == Some(&found.key);
    if left.iter().any(has_its_key) {
        left.retain(has_its_key);
    }
    let instead =
        if left.is_empty() { "but nothing more came out".into() } else { format!("but found:{}", list(&left)) };
    Some((Some(missing.record.at), format!("expected:\n  {missing}\n{instead}")))
}

fn keep_latest<T>(records: &mut Vec<T>, key: impl Fn(&T) -> Option<Option<String>>) {
    let last: BTreeMap<_, _> = records.iter().enumerate().filter_map(|(at, record)| Some((key(record)?, at))).collect();
    let mut positions = 0..;
    records.retain(|record| positions.next().is_some_and(|at| key(record).is_none_or(|key| last[&key] == at)));
}

fn list(records: &[&Found<'_>]) -> String {
    let shown: String = records.iter().take(MAX_SHOWN_RECORDS).map(|record| format!("\n  {record}")).collect();
    match records.len().saturating_sub(MAX_SHOWN_RECORDS) {
        0 => shown,
        more => format!("{shown}\n  and {more} more"),
    }
}

/// The first expectation that finds no record, and the records that none has taken.
type Pairing = (Option<usize>, Vec<usize>);

/// Matches expectations to records, keeping the order within each key.
///
/// Each expectation takes the first remaining record of some key. One that names no key may have a choice, so the
/// search backtracks if a later expectation finds nothing. A failure reports the attempt that got furthest.
fn pair_in_order(expected: &[Expected<'_>], found: &[Found<'_>]) -> Pairing {
    let mut queues = BTreeMap::<_, Vec<usize>>::new();
    found.iter().enumerate().rev().for_each(|(at, record)| queues.entry(&record.key).or_default().push(at));
    let (mut taken, mut least, mut furthest) = (Vec::<usize>::new(), 0, None::<Pairing>);
    for _ in 0..MAX_BACKTRACKS {
        while let Some(next) = expected.get(taken.len()) {
            let fits = |at: &usize| *at >= least && next.accepts(&found[*at]);
            let choice = match &next.record.key {
                Some(key) => queues.get(key).and_then(|queue| queue.last().copied()).filter(fits),
                None => queues.values().filter_map(|queue| queue.last().copied()).filter(fits).min(),
            };
            let Some(at) = choice else { break };
            queues.entry(&found[at].key).or_default().pop();
            taken.push(at);
            least = 0;
        }
        let missing = (taken.len() < expected.len()).then_some(taken.len());
        if missing.is_none() || furthest.as_ref().is_none_or(|(known, _)| missing > *known) {
            let mut left: Vec<_> = queues.values().flatten().copied().collect();
            left.sort_unstable();
            furthest = Some((missing, left));
        }
        let Some(at) = missing.and_then(|_| taken.pop()) else { break };
        queues.entry(&found[at].key).or_default().push(at);
        least = at + 1;
    }
    furthest.unwrap_or_default()
}

/// A matching by augmenting paths, so that a loose expectation gives up a record that a stricter one needs.
fn pair_freely(expected: &[Expected<'_>], found: &[Found<'_>]) -> Pairing {
    let (mut holders, mut held) = (vec![None; found.len()], vec![None; expected.len()]);
    let mut missing = None;
    for start in 0..expected.len() {
        let (mut wanted_by, mut seekers, mut free) = (vec![None; found.len()], vec![start], None);
        while let Some(seeker) = seekers.pop().filter(|_| free.is_none()) {
            for at in 0..found.len() {
                if wanted_by[at].is_none() && free.is_none() && expected[seeker].accepts(&found[at]) {
                    wanted_by[at] = Some(seeker);
                    seekers.extend(holders[at]);
                    free = holders[at].is_none().then_some(at);
                }
            }
        }
        missing = missing.or(free.is_none().then_some(start));
        while let Some((at, seeker)) = free.and_then(|at| Some((at, wanted_by[at]?))) {
            holders[at] = Some(seeker);
            free = held[seeker].replace(at);
        }
    }
    (missing, (0..found.len()).filter(|at| holders[*at].is_none()).collect())
}

struct Found<'a> {
    record: &'a OutputRecord,
    key: Option<String>,
    /// The value, if it can be read as JSON.
    json: Option<Value>,
    /// Whether its values are shown as JSON. None if the topic's format is not known.
    is_json: Option<bool>,
}

impl<'a> Found<'a> {
    fn new(record: &'a OutputRecord, encoding: Option<&TopicEncoding>) -> Self {
        let (wire, mut buffer) = (record.key.as_deref(), Vec::new());
        let key = encoding.and_then(|encoding| encoding.key.decode(wire, &mut buffer).ok()).unwrap_or(wire);
        let codec = encoding.map(|encoding| &*encoding.value).filter(|codec| codec.has_structure());
        Self {
            record,
            key: key.map(|key| String::from_utf8_lossy(key).into_owned()),
            json: record
                .value
                .as_ref()
                .and_then(|bytes| codec.map_or_else(|| Json.to_value(bytes).ok(), |codec| as_json(codec, bytes))),
            is_json: encoding.map(|_| codec.is_some()),
        }
    }

    fn header(&self, name: &str) -> Option<&[u8]> {
        self.record.headers.iter().rfind(|(own, _)| own == name).and_then(|(_, value)| value.as_deref())
    }
}

/// Decodes `bytes` and passes them through JSON, because a test can only write a timestamp or bytes as JSON.
fn as_json(codec: &dyn Codec, bytes: &[u8]) -> Option<Value> {
    json::parse(codec.to_value(bytes).ok()?.to_printable().to_string().as_bytes()).ok()
}

struct Expected<'a> {
    record: &'a ExpectedRecord,
    json: Option<Value>,
}

impl<'a> Expected<'a> {
    fn new(record: &'a ExpectedRecord) -> Self {
        let json = match &record.value {
            Some(Payload::Value(text)) => json::parse(text.as_str().as_bytes()).ok(),
            _ => None,
        };
        Self { record, json }
    }

    fn accepts(&self, found: &Found<'_>) -> bool {
        let ExpectedRecord { key, time, headers, .. } = self.record;
        key.as_ref().is_none_or(|key| *key == found.key)
            && time.is_none_or(|time| time == found.record.time)
            && headers.iter().all(|(name, text)| found.header(name) == text.as_deref().map(str::as_bytes))
            && self.accepts_value(found)
    }

    fn accepts_value(&self, found: &Found<'_>) -> bool {
        let bytes = found.record.value.as_deref();
        let as_json = || self.json.as_ref().zip(found.json.as_ref()).is_some_and(|(a, b)| is_close(a, b));
        match (&self.record.value, &self.json, found.is_json) {
            (None, ..) => true,
            (Some(Payload::Null), ..) => bytes.is_none(),
            (Some(Payload::Raw(text)), ..) => bytes == Some(text.as_bytes()),
            (_, Some(Value::Text(text)), Some(false)) => bytes == Some(text.as_bytes()),
            (_, Some(Value::Text(text)), None) => bytes == Some(text.as_bytes()) || as_json(),
            _ => as_json(),
        }
    }
}

fn is_close(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::List(a), Value::List(b)) => a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| is_close(a, b)),
        (Value::Map(a), Value::Map(b)) => {
            a.fields().len() == b.fields().len()
                && a.fields().iter().all(|(name, a)| b.get(name).is_some_and(|b| is_close(a, b)))
        }
        _ if a.type_name() == "int" && b.type_name() == "int" => a.to_string() == b.to_string(),
        _ => match a.to_double().zip(b.to_double()) {
            Some((a, b)) => a == b || (a - b).abs() <= RELATIVE_TOLERANCE * a.abs().max(b.abs()),
            None => a == b,
        },
    }
}

/// Writes a record as a test would, so that it can be pasted into one.
fn show<'a>(
    f: &mut fmt::Formatter<'_>,
    key: Option<&Option<String>>,
    value: Option<String>,
    time: Option<i64>,
    headers: impl Iterator<Item = (&'a String, Option<&'a [u8]>)>,
) -> fmt::Result {
    let headers: Vec<_> = headers.map(|(name, value)| format!("{}: {}", Value::text(name), quoted(value))).collect();
    let cut = |text: String| match text.floor_char_boundary(MAX_SHOWN_BYTES) {
        end if end < text.len() => format!("{}...", &text[..end]),
        _ => text,
    };
    let parts = [
        key.map(|key| format!("key: {}", quoted(key.as_deref().map(str::as_bytes)))),
        value,
        time.map(|time| Timestamp::from_millis(time).map_or(format!("time: {time}"), |at| format!("time: \"{at}\""))),
        (!headers.is_empty()).then(|| format!("headers: {{{}}}", headers.join(", "))),
    ];
    write!(f, "{{{}}}", parts.into_iter().flatten().map(cut).collect::<Vec<_>>().join(", "))
}

fn quoted(bytes: Option<&[u8]>) -> Value {
    bytes.map_or(Value::Null, |bytes| Value::text(String::from_utf8_lossy(bytes)))
}

impl fmt::Display for Found<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = match (&self.json, self.record.value.as_deref()) {
            (_, None) => "value: null".to_owned(),
            (Some(json), _) if self.is_json != Some(false) => format!("value: {json}"),
            (_, bytes) => format!("raw: {}", quoted(bytes)),
        };
        let headers = self.record.headers.iter().map(|(name, value)| (name, value.as_deref()));
        show(f, Some(&self.key), Some(value), Some(self.record.time), headers)
    }
}

impl fmt::Display for Expected<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.record.value.as_ref().map(|value| match value {
            Payload::Null => "value: null".to_owned(),
            Payload::Value(json) => format!("value: {}", json.as_str()),
            Payload::Raw(text) => format!("raw: {}", Value::text(text)),
        });
        let headers = self.record.headers.iter().map(|(name, text)| (name, text.as_deref().map(str::as_bytes)));
        show(f, self.record.key.as_ref(), value, self.record.time, headers)
    }
}
