//! Takes real tasks through the phases of a rebuild, in a seeded order and with crashes. There is no leader: each test
//! gives the scope, and says when a phase ends.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::shuffle::NOW;
use anabranch::{InputRecord, Topology};
use anabranch_engine::in_memory::InMemoryTopology;
use anabranch_engine::input::output_record;
use anabranch_engine::plan::Plan;
use anabranch_engine::task::{StartPosition, Switch, Task, TaskSetup, VersionProgress};
use anabranch_types::{Description, Duty, Input, InternalTopics, Name, Offset, Partition, Progress, PublishCounts};
use anabranch_types::{RebuildDuty, RebuildScope, Sizing, Storage, TaskId, Topic, TopicInfo, TopologyTopics};

const PARTITIONS: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Own,
    Candidate,
    Witness,
    Publisher,
}

/// The tasks of one part, and what they have committed.
struct TaskSet {
    plan: Arc<Plan>,
    sizing: Arc<Sizing>,
    topics: TopologyTopics,
    duty: Option<RebuildDuty>,
    tasks: Vec<Task>,
    progress: BTreeMap<Partition, Progress>,
}

pub struct Run {
    /// Lends its log, store and output. Its own tasks are not used.
    pub world: InMemoryTopology,
    parts: BTreeMap<Part, TaskSet>,
    /// The new plan and the duty of the rebuild that is under way.
    rebuild: Option<(Arc<Plan>, RebuildDuty)>,
    builds: u32,
    random: fastrand::Rng,
}

fn names() -> InternalTopics {
    InternalTopics::of(&Name::new("anabranch"))
}

fn sizing_of(plan: &Plan) -> Arc<Sizing> {
    Arc::new(plan.layout().size(|_| Some(PARTITIONS)).unwrap())
}

impl TaskSet {
    fn version(&self) -> VersionProgress<'_> {
        let (layout, sizing) = (&**self.plan.layout(), &*self.sizing);
        VersionProgress { layout, sizing, topics: &self.topics, progress: &self.progress }
    }

    /// Creates the topics that its tasks need and that are missing.
    fn create_topics(&self, known: &mut BTreeMap<Topic, TopicInfo>) {
        let mut topics = Vec::new();
        for (name, stage) in &self.plan.layout().stages {
            let read = stage.inputs.iter().filter_map(Input::topic);
            topics.extend(read.filter(|topic| self.duty.as_ref().is_none_or(|duty| duty.needs_input(topic))).cloned());
            topics.extend(stage.repartitions().map(|id| self.topics.repartition(id)));
            topics.extend(stage.state.keys().map(|id| self.topics.changelog(id)));
            topics.extend(self.plan.outputs(name).map(|output| output.topic.clone()));
            let staging = self.duty.iter().flat_map(|duty| self.plan.staging_topics(name, duty, &names()));
            topics.extend(staging.map(|(topic, _)| topic));
        }
        let info = TopicInfo { partitions: PARTITIONS, max_batch_bytes: 1 << 20, ..TopicInfo::default() };
        for topic in topics {
            known.entry(topic).or_insert_with(|| info.clone());
        }
    }

    fn open(&self, id: TaskId, world: &InMemoryTopology) -> Task {
        let mut task = Task::create(TaskSetup {
            app: Name::new("anabranch"),
            id,
            plan: self.plan.clone(),
            sizing: self.sizing.clone(),
            storage: self.topics.storage.clone(),
            duty: self.duty.clone(),
            store: world.store.clone(),
            globals: Default::default(),
            topics: world.topics.clone(),
        })
        .unwrap();
        task.mute_warnings();
        for (changelog, (partition, offset)) in task.changelogs().into_iter().enumerate() {
            task.restore(changelog, world.log.read(&partition, offset.unwrap_or_default(), u32::MAX)).unwrap();
        }
        let committed = task.inputs().into_iter().map(|input| self.progress.get(&input.partition).cloned());
        task.start(
            committed.map(|it| it.map_or(StartPosition::Fresh(Offset(0)), StartPosition::Committed)).collect(),
            NOW,
        );
        task
    }
}

impl Run {
    pub fn start(topology: &Topology, seed: u64) -> Self {
        let mut world = InMemoryTopology::start(topology.plan(), |_| PARTITIONS, true, NOW).unwrap();
        world.tasks.clear();
        let random = fastrand::Rng::with_seed(seed);
        let mut run = Self { world, parts: BTreeMap::new(), rebuild: None, builds: 1, random };
        let plan = topology.plan();
        run.add(Part::Own, plan, sizing_of(plan), Storage::of(plan.name()), None, BTreeMap::new());
        run
    }

    fn add(
        &mut self,
        part: Part,
        plan: &Arc<Plan>,
        sizing: Arc<Sizing>,
        storage: Storage,
        duty: Option<Duty>,
        progress: BTreeMap<Partition, Progress>,
    ) {
        let (topics, duty) = (names().in_storage(Arc::new(storage)), duty.map(|duty| self.duty(duty, false)));
        let mut set = TaskSet { plan: plan.clone(), sizing, topics, duty, tasks: Vec::new(), progress };
        set.create_topics(&mut self.world.topics);
        set.tasks = set.sizing.task_ids(plan.name()).map(|id| set.open(id, &self.world)).collect();
        self.parts.insert(part, set);
    }

    fn duty(&self, duty: Duty, is_switching: bool) -> RebuildDuty {
        RebuildDuty { duty, is_switching, ..self.rebuild.as_ref().unwrap().1.clone() }
    }

    pub fn set_duty(&mut self, part: Part, duty: Option<Duty>, is_switching: bool) {
        let duty = duty.map(|duty| self.duty(duty, is_switching));
        let Some(set) = self.parts.get_mut(&part) else { return };
        set.duty = duty;
        set.create_topics(&mut self.world.topics);
        set.tasks.iter_mut().for_each(|task| task.set_duty(set.duty.clone(), &self.world.topics, NOW).unwrap());
    }

    /// Appends a record to the partition of its key. An empty value is a tombstone.
    pub fn send(&mut self, topic: &str, key: &str, time: i64, value: &str) {
        let value = (!value.is_empty()).then(|| value.into());
        let record = InputRecord { key: Some(key.into()), value, time: Some(time), headers: Vec::new() };
        let partition = Partition::new(&Topic::new(topic), anabranch_types::partition_for(key.as_bytes(), PARTITIONS));
        self.world.produce(&partition, [&record]).unwrap();
    }

    /// Gives one task a turn: a fetch, a slice and a commit. With `may_crash`, the task may lose that work instead.
    /// Returns whether it did anything.
    fn turn(&mut self, part: Part, at: usize, may_crash: bool) -> bool {
        let old = self.parts[&Part::Own].progress.clone();
        let (set, world) = (self.parts.get_mut(&part).unwrap(), &mut self.world);
        let (task, mut is_busy) = (&mut set.tasks[at], false);
        task.follow(&old);
        for (input, partition) in task.inputs().into_iter().map(|input| input.partition).enumerate() {
            let is_news = |from: &Offset| *from < world.log.end(&partition) || !task.knows_end(input);
            if let Some(from) = task.wanted(input).filter(is_news) {
                task.feed(input, world.log.read(&partition, from, self.random.u32(20..400)), NOW);
                is_busy = true;
            }
        }
        if task.is_ready(NOW) {
            task.work(NOW);
            is_busy = true;
        }
        let Some(sealed) = task.seal(NOW) else { return is_busy };
        if may_crash && self.random.u8(..6) == 0 {
            let id = task.id().clone();
            set.tasks[at] = set.open(id, world);
            return true;
        }
        let mut ends = BTreeMap::new();
        for (partition, batch) in sealed.writes {
            let batch = world.log.append(&partition, batch).unwrap();
            if !names().includes(&partition.topic) {
                world.output.extend(batch.records().map(|record| output_record(&partition, &record.unwrap())));
            }
            ends.insert(partition, batch.header().next_offset());
        }
        set.progress.extend(sealed.progress);
        task.committed(&Vec::from_iter(ends));
        true
    }

    /// Gives every task one turn, in a random order. Returns whether any did something.
    pub fn round(&mut self) -> bool {
        let tasks = self.parts.iter().flat_map(|(part, set)| (0..set.tasks.len()).map(|at| (*part, at)));
        let (mut tasks, may_crash) = (Vec::from_iter(tasks), self.rebuild.is_some());
        self.random.shuffle(&mut tasks);
        tasks.into_iter().filter(|(part, at)| self.turn(*part, *at, may_crash)).count() > 0
    }

    pub fn settle(&mut self) {
        assert!((0..10_000).any(|_| !self.round()), "the tasks never come to rest");
    }

    pub fn failure(&self, part: Part) -> Option<String> {
        self.parts[&part].tasks.iter().find_map(Task::failure).map(ToString::to_string)
    }

    pub fn skip(&mut self, part: Part) {
        self.parts.get_mut(&part).unwrap().tasks.iter_mut().for_each(Task::skip);
    }

    /// Whether every task of `part` has finished the scan of its duty.
    pub fn has_scanned(&self, part: Part) -> bool {
        let Some(TaskSet { duty: Some(duty), tasks, progress, .. }) = self.parts.get(&part) else { return true };
        progress.values().filter(|progress| progress.has_scanned(&duty.build, duty.duty)).count() == tasks.len()
    }

    /// Begins to build `new` beside the running version.
    pub fn begin(&mut self, new: &Topology, scope: RebuildScope) {
        let (old, new) = (self.parts[&Part::Own].plan.clone(), new.plan());
        self.builds += 2;
        let (build, witness) = (new.name().of_build(self.builds - 1), new.name().of_build(self.builds));
        let partitions_of = |topic: &Topic| self.world.topics.get(topic).map(|info| info.partitions);
        let publisher = Arc::new(scope.publisher_sizing(&sizing_of(new), partitions_of));
        let description: Arc<Description> = old.description().clone();
        let duty = RebuildDuty {
            duty: Duty::Claim,
            build: build.clone(),
            staging: build.clone(),
            scope: Arc::new(scope.clone()),
            publisher: publisher.clone(),
            old: Some(description),
            is_switching: false,
        };
        self.rebuild = Some((new.clone(), duty));
        self.set_duty(Part::Own, Some(Duty::Claim), false);
        let (plan, none) = (new.publisher(&scope).unwrap(), BTreeMap::new);
        self.add(Part::Publisher, &plan, publisher, Storage::of(&build), Some(Duty::Compare), none());
        if scope.needs_candidate() {
            self.add(Part::Candidate, new, sizing_of(new), Storage::of(&build), Some(Duty::Candidate), none());
        }
        if !scope.witnessed.is_empty() {
            self.add(Part::Witness, &old, sizing_of(&old), Storage::of(&witness), Some(Duty::Witness), none());
        }
    }

    /// Ends the building, and switches to the new version, whose tasks begin to rederive.
    pub fn switch(&mut self) {
        self.settle();
        assert!(self.has_scanned(Part::Own) && self.has_scanned(Part::Candidate));
        for (part, duty) in
            [(Part::Own, Duty::Claim), (Part::Candidate, Duty::Candidate), (Part::Witness, Duty::Witness)]
        {
            self.set_duty(part, Some(duty), true);
        }
        self.settle();

        let (new, RebuildDuty { build, scope, .. }) = self.rebuild.clone().unwrap();
        let (old, candidate) = (self.parts.remove(&Part::Own).unwrap(), self.parts.remove(&Part::Candidate));
        self.parts.remove(&Part::Witness);
        let mut storage = (*old.topics.storage).clone();
        storage.rebuilt.extend(scope.rebuilt.iter().chain(&scope.rederived).map(|step| (step.clone(), build.clone())));
        let (old_description, new_layout) = (Some(&**old.plan.description()), &**new.layout());
        let switch = Switch { scope: &scope, old_description, old: old.version(), new_layout };
        let (sizing, topics) = (sizing_of(&new), names().in_storage(Arc::new(storage.clone())));
        let progress = switch.merge(&sizing, &topics, candidate.as_ref().map(TaskSet::version).as_ref());
        drop((old, candidate));
        let duty = if scope.rescanned.is_empty() { Duty::Stage } else { Duty::Rederive };
        self.add(Part::Own, &new, sizing, storage, Some(duty), progress);
        self.settle();
        assert!(duty == Duty::Stage || self.has_scanned(Part::Own) || self.failure(Part::Own).is_some());
    }

    pub fn begin_publishing(&mut self) {
        self.set_duty(Part::Own, Some(Duty::Stage), false);
        self.set_duty(Part::Publisher, Some(Duty::Publish), false);
    }

    /// Lets the publisher finish, and retires it.
    pub fn finish(&mut self) -> PublishCounts {
        self.settle();
        assert_eq!((self.failure(Part::Own), self.failure(Part::Publisher)), (None, None));
        assert!(self.has_scanned(Part::Publisher));
        let mut counts = PublishCounts::default();
        self.parts.remove(&Part::Publisher).unwrap().progress.values().for_each(|it| counts += it.published());
        self.set_duty(Part::Own, None, false);
        self.rebuild = None;
        self.settle();
        counts
    }

    /// Goes through all the phases.
    pub fn rebuild(&mut self, new: &Topology, scope: RebuildScope) -> PublishCounts {
        self.begin(new, scope);
        self.switch();
        self.begin_publishing();
        self.finish()
    }
}
