//! Turns the chosen differences into examples, field by field.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::value::RawValue;

use super::compare::{Chosen, Fingerprint};
use super::input::Inputs;
use super::run::{Next, run};
use super::{DiffExample, FieldDiff, Job, OutputDiffs, Result};
use crate::client::Converter;
use anabranch_engine::input::OutputRecord;
use anabranch_engine::operator::Label;
use anabranch_engine::plan::{DiffPlan, Plan, TopicEncoding};
use anabranch_types::Topic;

const MAX_FIELDS: usize = 20;
const MAX_CHARS: usize = 300;
/// A map that lies deeper is shown as one value.
const MAX_DEPTH: usize = 8;

/// One version's record of an example.
struct Found {
    key: Option<String>,
    label: Label,
    time: i64,
    /// The JSON of each field of the value, and of each header.
    fields: BTreeMap<String, String>,
    value: String,
}

pub fn add(
    job: &Job<'_>,
    inputs: &Inputs,
    (old, new): (Option<&DiffPlan>, &DiffPlan),
    chosen: &[Chosen],
    diffs: &mut OutputDiffs,
) -> Result<()> {
    let wanted_old = chosen.iter().filter_map(|it| Some((it.topic.clone(), it.old?))).collect();
    let wanted_new = chosen.iter().filter_map(|it| Some((it.topic.clone(), it.new?))).collect();
    let before = old.map(|old| find(job, inputs, old, wanted_old)).transpose()?.unwrap_or_default();
    let after = find(job, inputs, new, wanted_new)?;
    for Chosen { topic, old, new } in chosen {
        let found_old = old.and_then(|print| before.get(&(topic.clone(), print)));
        let found_new = new.and_then(|print| after.get(&(topic.clone(), print)));
        // A host function that is not deterministic may have given another record this time.
        if (found_old.is_some(), found_new.is_some()) == (old.is_some(), new.is_some())
            && let Some(diff) = diffs.get_mut(topic)
        {
            diff.examples.extend(example(found_old, found_new));
        }
    }
    Ok(())
}

/// Runs `version` again, until it has written each of the `wanted` records.
fn find(
    job: &Job<'_>,
    inputs: &Inputs,
    version: &DiffPlan,
    mut wanted: HashSet<(String, Fingerprint)>,
) -> Result<HashMap<(String, Fingerprint), Found>> {
    let mut found = HashMap::new();
    if wanted.is_empty() {
        return Ok(found);
    }
    run(job, version, inputs, &mut |mut record| {
        let label = Label::take(&mut record);
        let id = (std::mem::take(&mut record.topic), Fingerprint::of(&record, &label));
        if wanted.remove(&id) {
            if let Some(encoding) = output_encoding(&version.plan, &id.0) {
                decode(job, &id.0, encoding, &mut record);
            }
            found.insert(id, Found::of(&record, label));
        }
        if wanted.is_empty() { Next::Finish } else { Next::GoOn { kept_bytes: 0 } }
    })?;
    Ok(found)
}

fn output_encoding<'a>(plan: &'a Plan, topic: &str) -> Option<&'a TopicEncoding> {
    let mut outputs = plan.layout().stages.keys().flat_map(|stage| plan.outputs(stage));
    let named = outputs.find(|output| output.topic.as_str() == topic);
    named.map_or_else(|| plan.routed_encoding(&Topic::new(topic)), |output| output.encoding.as_ref())
}

/// Turns the key into text and the value into JSON. What cannot be decoded is shown as its bytes.
pub fn decode(job: &Job<'_>, topic: &str, encoding: &TopicEncoding, record: &mut OutputRecord) {
    let registry = job.context.config.schema_registry.clone();
    let _stays_as_it_is = Converter::of(topic, encoding, job.registry_access(), registry).decode(record);
}

/// `bytes` as text of a length that can be shown.
pub fn excerpt(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into_owned(),
    }
}

impl Found {
    fn of(record: &OutputRecord, label: Label) -> Self {
        let (value, mut fields) = (as_json(record.value.as_deref()), BTreeMap::new());
        flatten("value".to_owned(), &value, MAX_DEPTH, &mut fields);
        for (name, header) in &record.headers {
            fields.insert(format!("headers.{name}"), as_json_text(header.as_deref()));
        }
        Self { key: record.key.as_deref().map(excerpt), label, time: record.time, fields, value }
    }
}

fn as_json(bytes: Option<&[u8]>) -> String {
    let json = bytes.and_then(|bytes| serde_json::from_slice::<&RawValue>(bytes).ok());
    json.map_or_else(|| as_json_text(bytes), |json| json.get().to_owned())
}

fn as_json_text(bytes: Option<&[u8]>) -> String {
    serde_json::Value::from(bytes.map(String::from_utf8_lossy)).to_string()
}

/// Lists the fields of `json` by their paths. Numbers stay text, so that none is rounded.
fn flatten(path: String, json: &str, depth: usize, fields: &mut BTreeMap<String, String>) {
    match serde_json::from_str::<BTreeMap<String, &RawValue>>(json) {
        Ok(map) if depth > 0 && !map.is_empty() => {
            map.iter().for_each(|(name, value)| flatten(format!("{path}.{name}"), value.get(), depth - 1, fields));
        }
        _ => drop(fields.insert(path, json.to_owned())),
    }
}

fn example(old: Option<&Found>, new: Option<&Found>) -> Option<DiffExample> {
    let mut fields = Vec::new();
    let mut note = |field: &str, old: Option<&String>, new: Option<&String>| {
        if old != new && fields.len() < MAX_FIELDS {
            let shown = |text: &String| excerpt(text.as_bytes());
            fields.push(FieldDiff { field: excerpt(field.as_bytes()), old: old.map(shown), new: new.map(shown) });
        }
    };
    if let Some((old, new)) = old.zip(new) {
        let key = |found: &Found| as_json_text(found.key.as_deref().map(str::as_bytes));
        note("key", Some(&key(old)), Some(&key(new)));
        if new.label != Label::Row {
            note("time", Some(&old.time.to_string()), Some(&new.time.to_string()));
        }
        // Only the order of the fields, or the way in which they are written, can differ then.
        if old.fields == new.fields {
            note("value", Some(&old.value), Some(&new.value));
        }
    }
    let names = std::collections::BTreeSet::from_iter(old.iter().chain(&new).flat_map(|found| found.fields.keys()));
    for name in names {
        note(name, old.and_then(|it| it.fields.get(name)), new.and_then(|it| it.fields.get(name)));
    }
    let (change, shown) = match (old, new) {
        (Some(_), Some(new)) => ("changed", new),
        (None, Some(new)) => ("added", new),
        (old, None) => ("dropped", old?),
    };
    let input = if let Label::Input(place) = &shown.label { Some(place.clone()) } else { None };
    let time = (shown.label != Label::Row).then_some(shown.time);
    Some(DiffExample { change: change.to_owned(), key: shown.key.clone(), time, input, fields })
}
