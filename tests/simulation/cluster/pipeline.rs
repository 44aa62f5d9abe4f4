//! The topology that the scenarios run, its input, and what must come out.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use serde_json::Value;

use super::World;
use anabranch::OutputRecord;
use anabranch_engine::input::output_record;
use anabranch_engine::plan::Topology;
use anabranch_log::{Fetch, Log, Position, TopicKind, TopicSpec};
use anabranch_types::batch::{Batch, BatchWriter, Compression, WireHeaders};
use anabranch_types::{Offset, Partition, Topic};

pub const PARTITIONS: u32 = 2;
const KEYS: u64 = 5;

/// Copies `NAME-in` to `NAME-copy`, and counts it by `k` across a repartition into `NAME-counts`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pipeline {
    pub name: &'static str,
    /// Each copied record shows it. It is not part of the layout.
    pub revision: u32,
    /// Another layout, which also sums into `NAME-sums` across a repartition of its own.
    pub sums: bool,
    /// Yet another, which also has a generator.
    pub ticks: bool,
}

pub fn pipeline(name: &'static str) -> Pipeline {
    Pipeline { name, revision: 0, sums: false, ticks: false }
}

impl Pipeline {
    pub fn file(self) -> Topology {
        let Self { name, revision, sums, ticks } = self;
        let sums = sums.then(|| {
            format!("sums: {{from: in, to: {name}-sums, steps: [aggregate: {{id: sum, by: {{}}, fields: {{n: count()}}}}]}},")
        });
        compiled(format!(
            "{{name: {name}, on_state_loss: allow, sources: {{in: {{topic: {name}-in}}, {}}}, flows: {{{} {}
               copy: {{from: in, to: {name}-copy, steps: [set: {{revision: {revision}}}]}},
               counts: {{from: in, to: {name}-counts, steps: [aggregate: {{id: count, by: value.k, fields: {{n: count()}}}}]}}}}}}",
            if ticks { "tick: {generate: {every: 1s, count: 1, value: sequence}}" } else { "" },
            if ticks { "ticks: {from: tick, to: ticks}," } else { "" },
            sums.unwrap_or_default(),
        ))
    }
}

/// Compiling costs more than a whole scenario.
pub fn compiled(text: String) -> Topology {
    static COMPILED: Mutex<BTreeMap<String, Topology>> = Mutex::new(BTreeMap::new());
    COMPILED.lock().entry(text).or_insert_with_key(|text| Topology::from_yaml(text).unwrap()).clone()
}

impl World {
    pub async fn create(&self, topic: &str) {
        let spec = TopicSpec::new(Topic::new(topic), PARTITIONS, TopicKind::Events);
        self.log.ensure_topics(&[spec]).await.unwrap().remove(0).unwrap();
    }

    /// Appends `count` records to `NAME-in`. They are numbered, and go to the partitions in turn.
    pub async fn feed(&mut self, name: &str, count: u64) {
        let topic = format!("{name}-in");
        self.create(&topic).await;
        let produced = self.produced.entry(name.into()).or_default();
        let numbers = *produced..*produced + count;
        *produced += count;
        self.writes.entry(name.into()).or_default().push((self.clock.now(), numbers.start));
        let record = |n| ((n % u64::from(PARTITIONS)) as u32, format!(r#"{{"n": {n}, "k": {}}}"#, n % KEYS));
        self.append(&topic, numbers.map(record).collect()).await;
    }

    pub async fn append(&self, topic: &str, records: Vec<(u32, String)>) {
        let mut batches = Vec::new();
        for index in 0..PARTITIONS {
            let mut batch = BatchWriter::new(Compression::None, 1 << 20);
            for (_, value) in records.iter().filter(|(partition, _)| *partition == index) {
                batch.push(self.clock.now(), None, Some(value.as_bytes()), WireHeaders::default()).unwrap();
            }
            batches.extend(batch.finish().into_iter().map(|batch| (Partition::new(&Topic::new(topic), index), batch)));
        }
        self.append_batches(&batches).await;
    }

    pub async fn append_batches(&self, batches: &[(Partition, Batch)]) {
        let mut writer = self.log.writer("feeder", super::STEP_TIMEOUT).await.unwrap();
        writer.append(batches).await.unwrap();
        writer.commit(None).await.unwrap();
    }

    /// The keys and values of each partition. A topic that does not exist has none.
    pub async fn read(&self, topic: &str) -> Vec<Vec<(String, Value)>> {
        let text = |record: OutputRecord| {
            let key = String::from_utf8_lossy(&record.key.unwrap_or_default()).into_owned();
            (key, serde_json::from_slice(&record.value.unwrap_or_default()).unwrap_or_default())
        };
        self.records(topic).await.into_iter().map(|records| records.into_iter().map(text).collect()).collect()
    }

    pub async fn records(&self, topic: &str) -> Vec<Vec<OutputRecord>> {
        let topic = Topic::new(topic);
        let count = self
            .log
            .describe_topics(std::slice::from_ref(&topic))
            .await
            .unwrap()
            .remove(0)
            .map_or(0, |info| info.partitions);
        let mut partitions = Vec::new();
        for partition in (0..count).map(|index| Partition::new(&topic, index)) {
            let (mut from, mut records) = (self.offset(&partition, Position::Earliest).await, Vec::new());
            while from < self.offset(&partition, Position::End).await {
                let chunk = self
                    .log
                    .fetch(Fetch { partition: partition.clone(), from, max_bytes: 1 << 20, wait: false })
                    .await
                    .unwrap();
                records.extend(chunk.records().map(|record| output_record(&partition, &record.unwrap())));
                from = chunk.next;
            }
            partitions.push(records);
        }
        partitions
    }

    pub async fn offset(&self, partition: &Partition, at: Position) -> Offset {
        self.log.offsets(std::slice::from_ref(partition), at).await.unwrap().remove(0).unwrap()
    }

    pub async fn copied(&self, name: &str) -> usize {
        self.read(&format!("{name}-copy")).await.concat().len()
    }

    /// The last `n` of each key.
    pub async fn latest(&self, topic: &str) -> BTreeMap<String, u64> {
        self.read(topic).await.concat().into_iter().map(|(key, value)| (key, value["n"].as_u64().unwrap())).collect()
    }

    pub async fn topics(&self) -> Vec<String> {
        self.log.list_topics().await.unwrap().iter().map(Topic::to_string).collect()
    }

    /// What is wrong with the output, if anything. Each of `wipes` may have begun it again from the first record.
    pub async fn flaw(&self, name: &str, wipes: usize) -> Option<String> {
        self.flaw_from(name, wipes, &[0].into(), &[0].into()).await
    }

    /// Like `flaw`, where each wipe may have gone on from any of `starts`, and the last from any of `last_starts`.
    pub async fn flaw_from(
        &self,
        name: &str,
        wipes: usize,
        starts: &BTreeSet<u64>,
        last_starts: &BTreeSet<u64>,
    ) -> Option<String> {
        let (produced, step) = (self.produced[name], u64::from(PARTITIONS));
        let (mut copies, mut last_starts) = (self.read(&format!("{name}-copy")).await, last_starts.clone());
        copies.resize(PARTITIONS as usize, Vec::new());
        for (partition, records) in (0..).zip(copies) {
            let first_from = |start: &u64| start + (partition + step - start % step) % step;
            let (mut next, mut unbroken_from, mut jumps) = (partition, partition, 0);
            for n in records.iter().map(|(_, value)| value["n"].as_u64().unwrap()) {
                if n != next {
                    (unbroken_from, jumps) = (n, jumps + 1);
                    if jumps > wipes || !starts.iter().any(|start| first_from(start) == n) {
                        return Some(format!("`{name}` copied {n} where {next} was due"));
                    }
                }
                next = n + step;
            }
            if next < produced {
                return Some(format!("`{name}` has not copied {next}"));
            }
            last_starts.retain(|start| first_from(start) >= unbroken_from);
        }
        let expected = |start: &u64| {
            let mut counts = BTreeMap::new();
            (*start..produced).for_each(|n| *counts.entry((n % KEYS).to_string()).or_default() += 1);
            counts
        };
        let counts = self.latest(&format!("{name}-counts")).await;
        let is_exact = last_starts.iter().any(|start| expected(start) == counts);
        (!is_exact)
            .then(|| format!("`{name}` counted {counts:?}, which is not all from any of {last_starts:?} to {produced}"))
    }

    /// Feeds some more, and checks that all the input has had its effect exactly once.
    pub async fn assert_exact(&mut self, name: &str) {
        self.feed(name, 10).await;
        self.settle().await;
        assert_eq!(self.flaw(name, 0).await, None);
    }
}
