//! Runs the input of an operator's model test on two instances, one of which restarts at a random point.

use fastrand::Rng;

use super::*;
use crate::shuffle::{Inputs, partitions};
use anabranch::{InputRecord, OutputRecord};
use anabranch_engine::in_memory::batches_of;
use anabranch_log::{Log, TopicKind, TopicSpec};
use anabranch_types::{Input, Partition, Topic};

const HOSTS: [&str; 2] = ["a", "b"];
/// Long after every record of a model, and long before the wall clock.
const END: Millis = 1_000_000_000;

/// The committed output, with every window closed. All of the topic `loaded` is there from the start.
pub fn run_on_two_instances(topology: &Topology, inputs: &Inputs, loaded: &str, seed: u64) -> Vec<OutputRecord> {
    simulate(seed, async |world| {
        let mut random = Rng::with_seed(seed);
        for (topic, records) in inputs {
            let spec = TopicSpec::new(Topic::new(topic), records.len() as u32, TopicKind::Events);
            world.log.ensure_topics(&[spec]).await.unwrap().remove(0).unwrap();
        }
        let (first, mut waiting): (Vec<_>, Vec<_>) =
            partitions(inputs).partition(|(partition, _)| ["*", partition.topic.as_str()].contains(&loaded));
        for (partition, records) in first {
            world.produce(&partition, records).await;
        }
        world.settings.standbys = random.u32(0..2);
        world.start_all(&HOSTS).await;
        HOSTS.into_iter().for_each(|host| world.give(host, &[topology]));
        if waiting.is_empty() {
            // All input is a backlog, so the restart must come before that is worked off.
            while HOSTS.into_iter().all(|host| world.tasks(host, topology.name()).is_empty()) {
                sleep(Duration::from_millis(1)).await;
            }
            sleep(Duration::from_millis(random.u64(0..30))).await;
            world.restart_one(topology, &mut random).await;
        }
        world.settle().await;

        let left = |waiting: &[(Partition, &[InputRecord])]| waiting.iter().map(|(_, left)| left.len()).sum::<usize>();
        let mut restart_at = Some(random.usize(..left(&waiting).max(1)));
        while !waiting.is_empty() {
            let at = random.usize(..waiting.len());
            let (partition, records) = &mut waiting[at];
            let now = records.split_off(..random.usize(1..20).min(records.len())).unwrap();
            world.produce(partition, now).await;
            waiting.retain(|(_, records)| !records.is_empty());
            sleep(Duration::from_millis(random.u64(0..20))).await;
            if restart_at.take_if(|at| left(&waiting) <= *at).is_some() {
                world.restart_one(topology, &mut random).await;
            }
        }
        world.close_windows(topology, inputs).await;

        let mut output = Vec::new();
        for topic in world.topics().await.iter().filter(|topic| !topic.starts_with("app.")) {
            if !inputs.contains_key(topic.as_str()) {
                output.extend(world.records(topic).await.concat());
            }
        }
        output
    })
}

impl World {
    async fn produce(&self, partition: &Partition, records: &[InputRecord]) {
        let batches = batches_of(records).unwrap().into_iter().map(|batch| (partition.clone(), batch));
        self.append_batches(&Vec::from_iter(batches)).await;
    }

    async fn restart_one(&mut self, topology: &Topology, random: &mut Rng) {
        let busy = Vec::from_iter(HOSTS.into_iter().filter(|host| !self.tasks(host, topology.name()).is_empty()));
        let host = random.choice(busy).unwrap();
        match random.u8(..3) {
            0 => self.stop(host).await,
            _ => self.crash(host),
        }
        if random.bool() {
            self.lose_disk(host);
        }
        self.start(host).await;
    }

    /// A tombstone moves a source's watermark and nothing else. A table's watermark is waited out.
    async fn close_windows(&mut self, topology: &Topology, inputs: &Inputs) {
        let (plan, end) = (topology.plan(), InputRecord { time: Some(END), ..InputRecord::default() });
        let (tables, sources): (Vec<_>, Vec<_>) = plan.sources().iter().partition(|source| source.is_table);
        let topics = Vec::from_iter(sources.iter().flat_map(|source| &source.inputs).filter_map(Input::topic));
        for (partition, _) in partitions(inputs).filter(|(partition, _)| topics.contains(&&partition.topic)) {
            self.produce(&partition, std::slice::from_ref(&end)).await;
        }
        self.settle().await;
        let uses_time = plan.layout().stages.keys().any(|stage| plan.stage(stage).unwrap().uses_time);
        if let Some(idle_after) = tables.iter().map(|table| table.idle_after).max().filter(|_| uses_time) {
            sleep(Duration::from_millis(idle_after as u64)).await;
            self.settle().await;
        }
        for host in HOSTS {
            assert_eq!(self.state(host, topology.name()), Some(TopologyState::Running));
        }
    }
}
