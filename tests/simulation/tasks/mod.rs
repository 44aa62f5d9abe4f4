//! Tests of tasks and their operators on a log in memory, and the helpers that those tests share.

mod backfills;
mod blocked;
mod calls;
mod errors;
mod following;
mod format_levels;
mod joins;
mod keyed;
mod lifecycle;
mod lookups;
mod multiplying;
mod ordering;
mod publishing;
mod routes;
mod shuffled;
mod tables;
mod time;
mod timestamps;
mod versions;
mod windowed_rows;

use crate::shuffle::NOW;
use anabranch::{InputRecord, Topology};
use anabranch_engine::in_memory::InMemoryTopology;
use anabranch_types::{Millis, Partition, Topic};

/// A topology that reads the topic `in`, with more `options` for that source, and these flows and other sections.
fn topology(options: &str, rest: &str) -> Topology {
    Topology::from_yaml(&format!("name: t\nsources: {{in: {{topic: in, {options}}}}}\nflows:\n{rest}")).unwrap()
}

fn start(topology: &Topology, partitions: u32) -> InMemoryTopology {
    InMemoryTopology::start(topology.plan(), |topic| if topic.as_str() == "in" { partitions } else { 1 }, true, NOW)
        .unwrap()
}

fn record(key: &str, time: Millis, value: &str) -> InputRecord {
    InputRecord { key: Some(key.into()), value: Some(value.into()), time: Some(time), headers: Vec::new() }
}

/// Appends records, each a key, a time and a value, to a partition of `in`.
fn send(runner: &mut InMemoryTopology, partition: u32, records: &[(&str, Millis, &str)]) {
    let records: Vec<_> = records.iter().map(|(key, time, value)| record(key, *time, value)).collect();
    runner.produce(&Partition::new(&Topic::new("in"), partition), &records).unwrap();
}

/// The values committed to `topic` so far, in order.
fn values(runner: &InMemoryTopology, topic: &str) -> Vec<String> {
    let records = runner.output.iter().filter(|record| record.topic == topic);
    records.map(|record| String::from_utf8_lossy(record.value.as_deref().unwrap_or(b"null")).into_owned()).collect()
}

/// Lets `millis` pass on the wall clock, a little at a time.
fn wait(runner: &mut InMemoryTopology, millis: Millis) {
    for _ in 0..=millis / 500 {
        runner.settle().unwrap();
        runner.now += 500;
    }
    runner.now -= 500;
}

fn swap(runner: &mut InMemoryTopology, topology: &Topology) {
    runner.plan = topology.plan().clone();
    runner.tasks.iter_mut().for_each(|task| task.swap(runner.plan.clone(), &runner.topics, runner.now).unwrap());
}

/// Replaces every task by one that knows only what was committed.
fn restart(runner: &mut InMemoryTopology) {
    runner.restart().unwrap();
}
