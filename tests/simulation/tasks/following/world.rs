//! Two versions of a topology on one log in memory. It plays the workers and the leader of a rebuild.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use serde_json::Value;

use crate::shuffle::NOW;
use anabranch::{InputRecord, Topology};
use anabranch_engine::in_memory::{MemoryLog, batches_of};
use anabranch_engine::operator::table::GlobalTables;
use anabranch_engine::plan::Plan;
use anabranch_engine::state::Store;
use anabranch_engine::task::{LogSnapshot, SealedEpoch, StartPosition, Switch, Task, TaskSetup, VersionProgress};
use anabranch_types::{Duty, InternalTopics, Millis, Name, Offset, Partition, Progress, RebuildDuty, RebuildScope};
use anabranch_types::{Sizing, Storage, TaskId, Topic, TopicInfo, TopologyTopics};

/// What the versions share.
struct Shared {
    log: MemoryLog,
    store: Store,
    now: Millis,
    /// Of each topic that is read from outside.
    partitions: u32,
}

/// The tasks of one version, and what they have committed.
pub struct Version {
    plan: Arc<Plan>,
    sizing: Arc<Sizing>,
    names: TopologyTopics,
    topics: BTreeMap<Topic, TopicInfo>,
    duty: Option<RebuildDuty>,
    pub tasks: Vec<Task>,
    in_flight: Vec<Option<SealedEpoch>>,
    pub progress: BTreeMap<Partition, Progress>,
}

impl Version {
    fn start(
        plan: &Arc<Plan>,
        storage: Storage,
        duty: Option<RebuildDuty>,
        progress: BTreeMap<Partition, Progress>,
        shared: &Shared,
    ) -> Self {
        let sizing = Arc::new(plan.layout().size(|_| Some(shared.partitions)).unwrap());
        let names = InternalTopics::of(&Name::new("app")).in_storage(Arc::new(storage));
        let mut counts = sizing.topics.clone();
        for (name, stage) in &plan.layout().stages {
            let repartitions = stage.repartitions().map(|id| names.repartition(id));
            let changelogs = stage.state.keys().map(|id| names.changelog(id));
            counts.extend(repartitions.chain(changelogs).map(|topic| (topic, sizing.tasks_of(name))));
            counts.extend(plan.outputs(name).map(|output| (output.topic.clone(), 1)));
        }
        let info = |partitions| TopicInfo { partitions, max_batch_bytes: 1 << 20, ..TopicInfo::default() };
        let topics = counts.into_iter().map(|(topic, partitions)| (topic, info(partitions))).collect();
        let (plan, tasks, in_flight) = (plan.clone(), Vec::new(), Vec::new());
        let mut version = Self { plan, sizing, names, topics, duty, tasks, in_flight, progress };
        version.tasks = version.sizing.task_ids(version.plan.name()).map(|id| version.open(id, shared)).collect();
        version.in_flight.resize_with(version.tasks.len(), || None);
        version
    }

    fn open(&self, id: TaskId, shared: &Shared) -> Task {
        let mut task = Task::create(TaskSetup {
            app: Name::new("app"),
            id,
            plan: self.plan.clone(),
            sizing: self.sizing.clone(),
            storage: self.names.storage.clone(),
            duty: self.duty.clone(),
            store: shared.store.clone(),
            globals: GlobalTables::default(),
            topics: self.topics.clone(),
        })
        .unwrap();
        for (changelog, (partition, offset)) in task.changelogs().into_iter().enumerate() {
            task.restore(changelog, shared.log.read(&partition, offset.unwrap_or_default(), u32::MAX)).unwrap();
        }
        let starts = task.inputs().into_iter().map(|input| match self.progress.get(&input.partition) {
            Some(progress) if input.goes_on_from(progress) => StartPosition::Committed(progress.clone()),
            _ => StartPosition::Fresh(Offset(0)),
        });
        task.start(starts.collect(), shared.now);
        task
    }

    fn set_duty(&mut self, duty: Option<RebuildDuty>, now: Millis) {
        self.tasks.iter_mut().for_each(|task| task.set_duty(duty.clone(), &self.topics, now).unwrap());
        self.duty = duty;
    }

    fn committed(&self) -> VersionProgress<'_> {
        VersionProgress {
            layout: self.plan.layout(),
            sizing: &self.sizing,
            topics: &self.names,
            progress: &self.progress,
        }
    }

    fn fetch(&mut self, at: usize, input: usize, max_records: u32, shared: &Shared) {
        let (task, partition) = (&mut self.tasks[at], |task: &Task| task.inputs()[input].partition.clone());
        if let Some(from) = task.wanted(input) {
            task.feed(input, shared.log.read(&partition(task), from, max_records), shared.now);
        }
    }

    /// Returns whether the task had news from it.
    fn observe(&mut self, at: usize, shared: &Shared) -> bool {
        let watched = || self.tasks[at].watched().iter().map(|watched| &watched.partition);
        let snapshot = LogSnapshot {
            progress: watched().map(|partition| self.progress.get(partition).cloned()).collect(),
            ends: watched().map(|partition| shared.log.end(partition)).collect(),
        };
        self.tasks[at].snapshot_due_at().is_some() && !self.tasks[at].observe(Some(snapshot), shared.now)
    }

    /// Returns whether an epoch was in flight.
    fn commit(&mut self, at: usize, shared: &mut Shared) -> bool {
        let Some(sealed) = self.in_flight[at].take() else { return false };
        let mut ends = BTreeMap::new();
        for (partition, batch) in sealed.writes {
            let end = shared.log.append(&partition, batch).unwrap().header().next_offset();
            ends.insert(partition, end);
        }
        self.progress.extend(sealed.progress);
        self.tasks[at].committed(&Vec::from_iter(ends));
        true
    }

    /// One small step of one task, which may be a crash.
    fn make_move(&mut self, followed: Option<&Version>, shared: &mut Shared, random: &mut Rng) {
        let at = random.usize(..self.tasks.len());
        match random.u8(..100) {
            0..10 => drop(self.observe(at, shared)),
            10..20 => followed.into_iter().for_each(|old| self.tasks[at].follow(&old.progress)),
            20..42 => self.fetch(at, random.usize(..self.tasks[at].inputs().len()), random.u32(1..30), shared),
            42..68 => self.tasks[at].work(shared.now),
            68..98 if self.commit(at, shared) => {}
            68..98 => self.in_flight[at] = self.tasks[at].seal(shared.now),
            _ => {
                self.in_flight[at] = None;
                let id = self.tasks.remove(at).id().clone();
                self.tasks.insert(at, self.open(id, shared));
            }
        }
        assert_eq!(self.tasks[at].failure(), None);
    }

    /// Runs the tasks until none has anything to do at this time.
    fn settle(&mut self, followed: Option<&Version>, shared: &mut Shared) {
        for _ in 0..1000 {
            let mut is_busy = false;
            for at in 0..self.tasks.len() {
                is_busy |= self.commit(at, shared);
                followed.into_iter().for_each(|old| self.tasks[at].follow(&old.progress));
                (0..self.tasks[at].inputs().len()).for_each(|input| self.fetch(at, input, u32::MAX, shared));
                is_busy |= self.observe(at, shared);
                for _ in 0..1000 {
                    if !self.tasks[at].is_ready(shared.now) {
                        break;
                    }
                    self.tasks[at].work(shared.now);
                    is_busy = true;
                }
                self.in_flight[at] = self.tasks[at].seal(shared.now);
                is_busy |= self.commit(at, shared);
            }
            if !is_busy {
                return;
            }
        }
        panic!("the tasks never settle");
    }
}

pub struct World {
    shared: Shared,
    pub running: Version,
    pub candidate: Option<Version>,
}

impl World {
    pub fn start(topology: &Topology, partitions: u32) -> Self {
        let shared = Shared { log: MemoryLog::default(), store: Store::in_memory(), now: NOW, partitions };
        let plan = topology.plan();
        let running = Version::start(plan, Storage::of(plan.name()), None, BTreeMap::new(), &shared);
        Self { shared, running, candidate: None }
    }

    pub fn produce(&mut self, partition: &Partition, records: &[InputRecord]) {
        batches_of(records)
            .unwrap()
            .into_iter()
            .for_each(|batch| drop(self.shared.log.append(partition, batch).unwrap()));
    }

    /// Appends a record, and leaves the next offset empty, as a transaction's marker does.
    pub fn produce_with_gap(&mut self, partition: &Partition, record: &InputRecord) {
        let batch = batches_of([record, record]).unwrap().remove(0).retain(|it| it.offset == Offset(0)).unwrap();
        self.shared.log.append(partition, batch).unwrap();
    }

    pub fn begin_rebuild(&mut self, topology: &Topology, scope: RebuildScope) {
        let (build, old) = (topology.plan().name().of_build(2), Some(self.running.plan.description().clone()));
        let (storage, scope, publisher) = (Storage::of(&build), Arc::new(scope), Arc::default());
        let duty = RebuildDuty {
            duty: Duty::Claim,
            staging: build.clone(),
            build,
            scope,
            publisher,
            old,
            is_switching: false,
        };
        self.running.set_duty(Some(duty.clone()), self.shared.now);
        let duty = Some(RebuildDuty { duty: Duty::Candidate, ..duty });
        self.candidate = Some(Version::start(topology.plan(), storage, duty, BTreeMap::new(), &self.shared));
    }

    pub fn set_switching(&mut self, is_switching: bool) {
        for version in [&mut self.running].into_iter().chain(&mut self.candidate) {
            version.set_duty(version.duty.clone().map(|duty| RebuildDuty { is_switching, ..duty }), self.shared.now);
        }
    }

    pub fn with_switch<T>(&self, action: impl FnOnce(&Switch<'_>, &Version) -> T) -> T {
        let candidate = self.candidate.as_ref().unwrap();
        let duty = candidate.duty.as_ref().unwrap();
        let (old_description, new_layout) = (duty.old.as_deref(), candidate.plan.layout());
        action(&Switch { scope: &duty.scope, old_description, old: self.running.committed(), new_layout }, candidate)
    }

    pub fn check_aligned(&self) -> Result<(), String> {
        self.with_switch(|switch, candidate| {
            let ends =
                switch.to_drain().into_iter().map(|partition| (partition.clone(), self.shared.log.end(&partition)));
            switch.check_aligned(&[candidate.committed()], &ends.collect())
        })
    }

    /// Drops both versions with all that they have not committed, and starts the new one.
    pub fn switch(&mut self) {
        self.check_aligned().unwrap();
        let (storage, progress) = self.with_switch(|switch, candidate| {
            let rebuilt = switch.scope.rebuilt.iter().map(|step| (step.clone(), candidate.names.storage.base.clone()));
            let storage = Storage { rebuilt: rebuilt.collect(), ..Storage::of(candidate.plan.name()) };
            let names = InternalTopics::of(&Name::new("app")).in_storage(Arc::new(storage.clone()));
            (storage, switch.merge(&candidate.sizing, &names, Some(&candidate.committed())))
        });
        let plan = self.candidate.take().unwrap().plan;
        self.running.tasks.clear();
        self.running = Version::start(&plan, storage, None, progress, &self.shared);
    }

    /// A whole rebuild, with no input meanwhile.
    pub fn rebuild(&mut self, topology: &Topology, scope: RebuildScope) {
        self.begin_rebuild(topology, scope);
        self.settle();
        self.set_switching(true);
        self.settle();
        self.switch();
    }

    pub fn make_moves(&mut self, count: usize, random: &mut Rng) {
        for _ in 0..count {
            match &mut self.candidate {
                Some(candidate) if random.bool() => candidate.make_move(Some(&self.running), &mut self.shared, random),
                _ => self.running.make_move(None, &mut self.shared, random),
            }
            self.shared.now += random.i64(0..3);
        }
    }

    pub fn settle(&mut self) {
        self.running.settle(None, &mut self.shared);
        self.settle_candidate();
    }

    pub fn settle_candidate(&mut self) {
        self.candidate.iter_mut().for_each(|candidate| candidate.settle(Some(&self.running), &mut self.shared));
    }

    /// Lets `millis` pass on the wall clock, a little at a time.
    pub fn wait(&mut self, millis: Millis) {
        self.settle();
        for _ in 0..millis / 500 {
            self.shared.now += 500;
            self.settle();
        }
    }

    /// Ends the input, which closes every window.
    pub fn finish(&mut self) {
        self.settle();
        for task in &mut self.running.tasks {
            (0..task.inputs().len()).for_each(|input| task.end_input(input));
        }
        self.wait(4000);
    }

    /// The values committed to `topic` so far, in order. Each `ns` is sorted, since records of one time come in any order.
    pub fn output(&self, topic: &str) -> Vec<Value> {
        let chunk = self.shared.log.read(&Partition::new(&Topic::new(topic), 0), Offset(0), u32::MAX);
        let records = chunk.batches.iter().flat_map(|batch| batch.records());
        let parse = |bytes: Option<&[u8]>| {
            let mut value: Value = serde_json::from_slice(bytes.unwrap_or(b"null")).unwrap();
            if let Some(Value::Array(numbers)) = value.get_mut("ns") {
                numbers.sort_by_key(Value::as_i64);
            }
            value
        };
        records.map(|record| parse(record.unwrap().value)).collect()
    }
}
