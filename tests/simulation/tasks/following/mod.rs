//! A candidate follows the running version and takes its place: B2, B3, B4, B5 and B10, on real tasks.

mod coverage;
mod idleness;
mod limits;
mod order;
mod world;

use fastrand::Rng;
use serde_json::{Value, json};

use super::{record, topology};
use anabranch::{InputRecord, Topology};
use anabranch_types::{Millis, Name, Partition, RebuildScope, Topic};
use world::World;

/// A topology with one flow from `in` to `out`.
fn flow(options: &str, steps: &str) -> Topology {
    topology(options, &format!("  f: {{from: in, to: out, steps: [{steps}]}}"))
}

/// A step `w` that gives the `n` of each window's records. `more` has further options, each with a comma after it.
fn windows(window: &str, more: &str) -> String {
    format!("aggregate: {{id: w, {more} window: {{{window}}}, emit: final, fields: {{ns: 'collect(value.n, 1000)'}}}}")
}

fn scope(rebuilt: &[&str], scratch: &[&str]) -> RebuildScope {
    let [rebuilt, scratch] = [rebuilt, scratch].map(|steps| steps.iter().map(Name::new).collect());
    RebuildScope { rebuilt, scratch, ..RebuildScope::default() }
}

fn partition(topic: &str, index: u32) -> Partition {
    Partition::new(&Topic::new(topic), index)
}

/// Appends records to a partition of `in`. Each has its time as its `n`, and all are in one group `g`.
fn send(world: &mut World, index: u32, times: &[Millis]) {
    let records = times.iter().map(|time| record("k", *time, &json!({"n": time, "g": 0}).to_string()));
    world.produce(&partition("in", index), &Vec::from_iter(records));
}

/// The `ns` of each result.
fn numbers(results: &[Value]) -> Vec<Vec<i64>> {
    results.iter().map(|result| serde_json::from_value(result["ns"].clone()).unwrap()).collect()
}

type Inputs = Vec<(Partition, InputRecord)>;

/// Records with the numbers `n` from 0, a little out of order but never late, each in the partition of its key.
fn events(count: i64, partitions: u32, random: &mut Rng) -> Inputs {
    let (mut inputs, mut now) = (Vec::new(), 100);
    for n in 0..count {
        now += random.i64(0..12);
        let key = format!("k{}", random.u8(..6));
        let value = json!({"n": n, "g": random.u8(..3), "h": random.u8(..2)});
        let index = anabranch_types::partition_for(key.as_bytes(), partitions);
        inputs.push((partition("in", index), record(&key, now - random.i64(0..3), &value.to_string())));
    }
    inputs
}

/// What `topology` sends to `out` if all the input is there from the start.
fn run_fresh(topology: &Topology, inputs: &Inputs, partitions: u32) -> Vec<Value> {
    let mut world = World::start(topology, partitions);
    inputs.iter().for_each(|(partition, record)| world.produce(partition, std::slice::from_ref(record)));
    world.finish();
    world.output("out")
}

/// Rebuilds while the input comes, with the tasks in a random order and crashing, and with one switch that is called
/// off. Returns what was sent to `out` before the switch, and after it.
fn run_rebuilt(
    [old, new]: [&Topology; 2],
    scope: RebuildScope,
    (inputs, partitions): (&Inputs, u32),
    random: &mut Rng,
) -> [Vec<Value>; 2] {
    let (mut world, mut unsent, part) = (World::start(old, partitions), inputs.iter(), inputs.len() / 5);
    let mut feed = |world: &mut World, count: usize, random: &mut Rng| {
        for (partition, record) in unsent.by_ref().take(count) {
            world.produce(partition, std::slice::from_ref(record));
            world.make_moves(random.usize(..40), random);
        }
    };
    feed(&mut world, part, random);
    world.begin_rebuild(new, scope);
    feed(&mut world, part, random);
    world.set_switching(true);
    feed(&mut world, random.usize(..part / 2), random);
    world.set_switching(false);
    feed(&mut world, part, random);
    world.set_switching(true);
    feed(&mut world, random.usize(..5), random);
    // Switch at the first moment that allows it. With many tasks, one of them may always be recovering from a crash.
    let is_aligned = (0..1500).any(|_| {
        world.make_moves(1, random);
        world.check_aligned().is_ok()
    });
    if !is_aligned {
        world.settle();
    }
    world.switch();
    let before = world.output("out");
    feed(&mut world, usize::MAX, random);
    world.finish();
    let after = world.output("out").split_off(before.len());
    [before, after]
}
