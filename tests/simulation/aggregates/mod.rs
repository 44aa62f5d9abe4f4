//! Tests of `aggregate` on a log in memory, and the helpers that those tests share.

mod bounded;
mod data;
mod edits;
mod manual;
mod model;
mod rows;
mod windows;

use std::collections::BTreeMap;

use serde_json::Value as Json;

use crate::shuffle::{self, NOW};
use anabranch::{InputRecord, OutputRecord, Topology};
use anabranch_engine::in_memory::InMemoryTopology;
use anabranch_types::{Millis, Offset, Partition, Topic};

/// A topology that takes the events of the topic `in` through an aggregate with these options, to the topic `out`.
fn over_events(options: &str) -> Topology {
    Topology::from_yaml(&file("sources", options)).unwrap()
}

/// The same over the rows of a table.
fn over_rows(options: &str) -> Topology {
    Topology::from_yaml(&file("tables", options)).unwrap()
}

fn file(section: &str, options: &str) -> String {
    let flow = format!("{{from: in, steps: [aggregate: {{id: a, {options}}}], to: out}}");
    format!("name: t\n{section}: {{in: {{topic: in}}}}\nflows: {{f: {flow}}}\n")
}

/// With one partition.
fn start(topology: &Topology) -> InMemoryTopology {
    InMemoryTopology::start(topology.plan(), |_| 1, true, NOW).unwrap()
}

/// An empty `value` is a tombstone.
fn record(key: &str, time: Millis, value: &str) -> InputRecord {
    let value = (!value.is_empty()).then(|| value.into());
    InputRecord { key: Some(key.into()), value, time: Some(time), headers: Vec::new() }
}

fn input() -> Partition {
    Partition::new(&Topic::new("in"), 0)
}

/// Processes `records` to the end, with time enough for a watermark to cross a repartition alone.
fn feed(runner: &mut InMemoryTopology, records: &[InputRecord]) {
    runner.produce(&input(), records).unwrap();
    runner.settle().unwrap();
    runner.now += 1000;
    runner.settle().unwrap();
}

fn send(runner: &mut InMemoryTopology, records: &[(&str, Millis, &str)]) {
    feed(runner, &Vec::from_iter(records.iter().map(|(key, time, value)| record(key, *time, value))));
}

fn end(runner: &mut InMemoryTopology) {
    (0..runner.tasks.len()).for_each(|task| runner.end_input(task, &input()));
    feed(runner, &[]);
}

fn swap(runner: &mut InMemoryTopology, topology: &Topology) {
    assert_eq!(topology.plan().layout().stages, runner.plan.layout().stages);
    runner.plan = topology.plan().clone();
    runner.tasks.iter_mut().for_each(|task| task.swap(runner.plan.clone(), &runner.topics, runner.now).unwrap());
}

/// The key and value of each record written to `out` since the last call.
fn drain(runner: &mut InMemoryTopology) -> Vec<String> {
    let text = |bytes: Option<Vec<u8>>| bytes.map_or("null".into(), |bytes| String::from_utf8(bytes).unwrap());
    let records = runner.output.drain(..).filter(|record| record.topic == "out");
    records.map(|record| format!("{} {}", text(record.key), text(record.value))).collect()
}

/// The last value of each key of `out` that still has one.
fn latest(output: &[OutputRecord]) -> BTreeMap<String, Json> {
    shuffle::rows(output, "out").into_iter().map(|(key, value)| (key, value.parse().unwrap())).collect()
}

/// The first byte of a page's key in an aggregate's state.
const PAGE_KEY_PREFIX: u8 = 4;

/// What the changelogs hold.
struct Usage {
    live_keys: usize,
    /// How many pages were ever written. Only a summary that has outgrown its group's value has any.
    pages: usize,
    largest_value_bytes: usize,
    written_bytes: usize,
}

fn usage(runner: &InMemoryTopology) -> Usage {
    let mut usage = Usage { live_keys: 0, pages: 0, largest_value_bytes: 0, written_bytes: 0 };
    for (changelog, _) in runner.tasks.iter().flat_map(|task| task.changelogs()) {
        let (chunk, mut is_live) = (runner.log.read(&changelog, Offset(0), u32::MAX), BTreeMap::new());
        for record in chunk.records().map(Result::unwrap) {
            let (key, value_bytes) = (record.key.unwrap(), record.value.map_or(0, <[u8]>::len));
            is_live.insert(key.to_vec(), record.value.is_some());
            usage.largest_value_bytes = usage.largest_value_bytes.max(value_bytes);
            usage.written_bytes += key.len() + value_bytes;
        }
        usage.live_keys += is_live.values().filter(|is_live| **is_live).count();
        usage.pages += is_live.keys().filter(|key| key.starts_with(&[PAGE_KEY_PREFIX])).count();
    }
    usage
}
