//! Runs a topology over several partitions in a random order: inputs come at different speeds and in chunks of any
//! size, epochs are cut anywhere, and tasks crash, lose their commit or their disk, and are swapped.
//!
//! The wall clock moves, but less than the default `idle_after`. A seed replays any run.
//!
//! The last few of a test's [`seeds`] run on the real workers of two instances instead.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::cluster::run_on_two_instances;
use anabranch::{InputRecord, OutputRecord, Topology};
use anabranch_engine::in_memory::InMemoryTopology;
use anabranch_engine::state::Store;
use anabranch_engine::task::SealedEpoch;
use anabranch_types::{Millis, Partition, Topic};

/// Far past the times of any test's records, so that `max_ahead` plays no part.
pub const NOW: Millis = 2_000_000_000_000;
const MAX_WALL_MS: Millis = 15_000;

/// The first is a multiple of every number that a test takes its seeds modulo.
const INSTANCE_SEEDS: std::ops::Range<u64> = 1200..1206;

/// `count` seeds that shuffle the tasks, and then those that run two instances.
pub fn seeds(count: u64) -> impl Iterator<Item = u64> {
    (0..count).chain(INSTANCE_SEEDS)
}

/// The records of each partition of each source topic.
pub type Inputs = BTreeMap<&'static str, Vec<Vec<InputRecord>>>;

/// Starts `topology` with as many partitions as `inputs` has, and one for every other topic.
fn start(topology: &Topology, inputs: &Inputs) -> InMemoryTopology {
    let partitions = |topic: &Topic| inputs.get(topic.as_str()).map_or(1, |partitions| partitions.len() as u32);
    InMemoryTopology::start(topology.plan(), partitions, true, NOW).unwrap()
}

pub fn partitions(inputs: &Inputs) -> impl Iterator<Item = (Partition, &[InputRecord])> {
    inputs.iter().flat_map(|(topic, partitions)| {
        (0..).zip(partitions).map(move |(index, records)| (Partition::new(&Topic::new(topic), index), &records[..]))
    })
}

/// The output when all input is there from the start and nothing goes wrong.
pub fn run_calmly(topology: &Topology, inputs: &Inputs) -> Vec<OutputRecord> {
    let mut runner = start(topology, inputs);
    partitions(inputs).for_each(|(partition, records)| runner.produce(&partition, records).unwrap());
    finish(runner, inputs)
}

/// The committed output of the run that `seed` picks. Every window is closed at the end.
pub fn run_shuffled(topology: &Topology, inputs: &Inputs, seed: u64) -> Vec<OutputRecord> {
    run_loaded(topology, inputs, "", seed)
}

/// Like [`run_shuffled`], but all of the topic `loaded` is there from the start, or with `*` of every topic.
pub fn run_loaded(topology: &Topology, inputs: &Inputs, loaded: &str, seed: u64) -> Vec<OutputRecord> {
    if INSTANCE_SEEDS.contains(&seed) {
        return run_on_two_instances(topology, inputs, loaded, seed);
    }
    let (mut runner, mut random) = (start(topology, inputs), Rng::with_seed(seed));
    let (first, later): (Vec<_>, Vec<_>) =
        partitions(inputs).partition(|(partition, _)| ["*", partition.topic.as_str()].contains(&loaded));
    first.into_iter().for_each(|(partition, records)| runner.produce(&partition, records).unwrap());
    let mut waiting: Vec<_> =
        later.into_iter().map(|(partition, records)| (partition, records, random.usize(1..20))).collect();
    let mut in_flight: Vec<Option<SealedEpoch>> = runner.tasks.iter().map(|_| None).collect();
    // On a backlog the tasks set the speeds. Some get many times the moves of others.
    let (mut rounds, mut turns) = (0, Vec::from_iter(0..runner.tasks.len()));
    if waiting.is_empty() {
        rounds = 150;
        turns = turns.into_iter().flat_map(|task| vec![task; 1 << random.u8(..4)]).collect();
    }
    while !waiting.is_empty() || rounds > 0 {
        if rounds > 0 {
            rounds -= 1;
            let lead_bytes = [200, 2000, 1 << 20][seed as usize % 3];
            runner.tasks.iter_mut().for_each(|task| task.set_max_lead_bytes(lead_bytes));
        } else {
            let at = random.usize(..waiting.len());
            let (partition, records, speed) = &mut waiting[at];
            let (now, later) = records.split_at(random.usize(..=*speed).min(records.len()));
            runner.produce(partition, now).unwrap();
            *records = later;
            waiting.retain(|(_, records, _)| !records.is_empty());
        }
        for _ in 0..random.usize(..8 * runner.tasks.len()) {
            let task = turns[random.usize(..turns.len())];
            make_move(&mut runner, task, &mut in_flight[task], &mut random);
            assert_eq!(runner.tasks[task].failure(), None, "seed {seed}");
        }
        runner.follow_globals();
        runner.now = (runner.now + random.i64(0..400)).min(NOW + MAX_WALL_MS);
    }
    for (task, sealed) in in_flight.into_iter().enumerate() {
        sealed.into_iter().for_each(|sealed| runner.commit(task, sealed).unwrap());
    }
    finish(runner, inputs)
}

fn make_move(runner: &mut InMemoryTopology, task: usize, in_flight: &mut Option<SealedEpoch>, random: &mut Rng) {
    match random.u8(..100) {
        0..8 if runner.observe(task) => {}
        0..30 => runner.fetch(task, random.usize(..runner.tasks[task].inputs().len()), random.u32(1..30)),
        30..60 if runner.answer(task) => {}
        30..55 => runner.tasks[task].work(runner.now),
        55..60 => runner.tasks[task].forget_read_input(100),
        60..93 => match in_flight.take() {
            Some(sealed) => runner.commit(task, sealed).unwrap(),
            None => *in_flight = runner.tasks[task].seal(runner.now),
        },
        93..95 => runner.tasks[task].set_cache_bytes([0, 4 << 10, 1 << 20][random.usize(..3)]),
        95..97 => runner.tasks[task].swap(runner.plan.clone(), &runner.topics, runner.now).unwrap(),
        _ => {
            *in_flight = None;
            let old = runner.tasks.remove(task);
            let id = old.id().clone();
            match random.u8(..3) {
                0 => old.close().unwrap(),
                1 => runner.store = Store::in_memory(),
                _ => {}
            }
            runner.tasks.insert(task, runner.open(id).unwrap());
        }
    }
}

fn finish(mut runner: InMemoryTopology, inputs: &Inputs) -> Vec<OutputRecord> {
    runner.settle().unwrap();
    for (partition, _) in partitions(inputs) {
        (0..runner.tasks.len()).for_each(|task| runner.end_input(task, &partition));
    }
    // Each stage may wait for its turn to send a watermark alone.
    while runner.settle().map(|()| !runner.tasks.iter().all(|task| task.is_settled())).unwrap() {
        runner.now += 1000;
        assert!(runner.now < NOW + 2 * MAX_WALL_MS, "the tasks never settle");
    }
    runner.output
}

/// The key, time and value of each record of `topic`, sorted.
pub fn events(output: &[OutputRecord], topic: &str) -> Vec<(String, Millis, String)> {
    let records = output.iter().filter(|record| record.topic == topic);
    let mut events: Vec<_> = records.map(|record| (text(&record.key), record.time, text(&record.value))).collect();
    events.sort();
    events
}

/// The last value of each key of `topic` that still has one.
pub fn rows(output: &[OutputRecord], topic: &str) -> BTreeMap<String, String> {
    let records = output.iter().filter(|record| record.topic == topic);
    let mut rows: BTreeMap<_, _> = records.map(|record| (text(&record.key), text(&record.value))).collect();
    rows.retain(|_, value| !value.is_empty());
    rows
}

fn text(bytes: &Option<Vec<u8>>) -> String {
    String::from_utf8_lossy(bytes.as_deref().unwrap_or_default()).into_owned()
}
