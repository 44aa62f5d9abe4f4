//! Runs all the tasks of a topology on one thread, against a log in memory.
//!
//! It does for the tasks what a worker does: fetches, lets them work, and commits. There is no group and no
//! concurrency, and the caller sets the wall clock, so a run is deterministic. The test driver is built on it, and
//! simulations call its single steps in random orders.

mod log;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use self::log::MemoryLog;

use crate::format::RegistryAccess;
use crate::input::{InputRecord, OutputRecord, output_record};
use crate::operator::table::GlobalTables;
use crate::plan::Plan;
use crate::record::MAX_RECORD_BYTES;
use crate::state::Store;
use crate::task::{LogSnapshot, Reply, Request, SealedEpoch, StartPosition, Task, TaskFailure, TaskSetup};
use anabranch_types::batch::{Batch, BatchWriter, Compression, HeadersBuf};
use anabranch_types::{Input, InternalTopics, Millis, Name, Offset, Partition, Progress, Sizing, TaskId};
use anabranch_types::{RecordRules, Topic, TopicInfo};

const APP: &str = "anabranch";
const MAX_BATCH_BYTES: usize = MAX_RECORD_BYTES + (1 << 20);
const MAX_EPOCH_BYTES: usize = 4 << 20;

/// A running topology with its own log and store. Tasks are identified by their position in `tasks`.
pub struct InMemoryTopology {
    pub plan: Arc<Plan>,
    pub tasks: Vec<Task>,
    pub log: MemoryLog,
    pub store: Store,
    pub topics: BTreeMap<Topic, TopicInfo>,
    /// The wall clock.
    pub now: Millis,
    /// What has been committed to the user's topics, in order.
    pub output: Vec<OutputRecord>,
    /// If set, gets the output in place of `output`. Records that no task reads are then not kept, so no task can be
    /// restored.
    pub sink: Option<Box<dyn FnMut(OutputRecord) + Send>>,
    /// What new tasks are told of the Schema Registry.
    pub access: RegistryAccess,
    /// Partitions that snapshots show with one more record than they have, as if that record were yet to be read.
    pub incomplete: BTreeSet<Partition>,
    globals: GlobalTables,
    /// How far each global table has been read.
    global_offsets: BTreeMap<(u64, Partition), Offset>,
    sizing: Arc<Sizing>,
    progress: BTreeMap<Partition, Progress>,
    /// The partitions of each task's inputs.
    inputs: Vec<Vec<Partition>>,
    /// Whether tasks follow the wall clock as they do in an instance.
    is_paced: bool,
}

impl InMemoryTopology {
    /// Starts every task, with `partitions_of` each topic of the user's.
    pub fn start(
        plan: &Arc<Plan>,
        partitions_of: impl Fn(&Topic) -> u32,
        is_paced: bool,
        now: Millis,
    ) -> Result<Self, TaskFailure> {
        let mut layout = (**plan.layout()).clone();
        for stage in layout.stages.values_mut().filter(|_| !is_paced) {
            // A generator that is fed is like any topic.
            let as_fed = |input| match input {
                Input::Generator { source, .. } => Input::Generator { source, partitions: 1 },
                other => other,
            };
            stage.inputs = std::mem::take(&mut stage.inputs).into_iter().map(as_fed).collect();
        }
        let sizing = layout.size(|topic| Some(partitions_of(topic))).map_err(TaskFailure::new)?;
        let mut topology = Self {
            plan: plan.clone(),
            tasks: Vec::new(),
            log: MemoryLog::default(),
            store: Store::in_memory(),
            topics: topics(plan, &sizing, partitions_of),
            now,
            output: Vec::new(),
            sink: None,
            access: RegistryAccess::None,
            incomplete: BTreeSet::new(),
            globals: GlobalTables::default(),
            global_offsets: BTreeMap::new(),
            sizing: Arc::new(sizing),
            progress: BTreeMap::new(),
            inputs: Vec::new(),
            is_paced,
        };
        topology.open_all().map(|()| topology)
    }

    /// Replaces every task by one that knows only what was committed.
    pub fn restart(&mut self) -> Result<(), TaskFailure> {
        self.tasks = self.tasks.iter().map(|task| self.open(task.id().clone())).collect::<Result<_, _>>()?;
        Ok(())
    }

    /// Goes on with a layout that has more steps. Their topics have one partition, as all must.
    pub fn extend(&mut self, plan: &Arc<Plan>) -> Result<(), TaskFailure> {
        let sizing = plan.layout().size(|_| Some(1)).map_err(TaskFailure::new)?;
        (self.topics, self.plan, self.sizing) = (topics(plan, &sizing, |_| 1), plan.clone(), Arc::new(sizing));
        self.open_all()
    }

    fn open_all(&mut self) -> Result<(), TaskFailure> {
        self.tasks = self.sizing.task_ids(self.plan.name()).map(|id| self.open(id)).collect::<Result<_, _>>()?;
        let partitions = |task: &Task| task.inputs().into_iter().map(|input| input.partition).collect();
        self.inputs = self.tasks.iter().map(partitions).collect();
        Ok(())
    }

    pub fn create(&self, id: TaskId) -> Result<Task, TaskFailure> {
        let (plan, sizing, store) = (self.plan.clone(), self.sizing.clone(), self.store.clone());
        Task::create(TaskSetup {
            storage: Arc::new(anabranch_types::Storage::of(self.plan.name())),
            duty: None,
            app: Name::new(APP),
            id,
            plan,
            sizing,
            store,
            globals: self.globals.clone(),
            topics: self.topics.clone(),
        })
    }

    /// Creates a task, restores it, and starts it from what is committed.
    pub fn open(&self, id: TaskId) -> Result<Task, TaskFailure> {
        let mut task = self.create(id)?;
        task.set_registry_access(self.access);
        if !self.is_paced {
            task.run_unpaced();
        }
        for (changelog, (partition, offset)) in task.changelogs().into_iter().enumerate() {
            task.restore(changelog, self.log.read(&partition, offset.unwrap_or_default(), u32::MAX))?;
        }
        let committed = task
            .inputs()
            .into_iter()
            .map(|input| self.progress.get(&input.partition).filter(|progress| input.goes_on_from(progress)).cloned());
        task.start(
            committed
                .map(|progress| progress.map_or(StartPosition::Fresh(Offset(0)), StartPosition::Committed))
                .collect(),
            self.now,
        );
        Ok(task)
    }

    pub fn produce<'a>(
        &mut self,
        partition: &Partition,
        records: impl IntoIterator<Item = &'a InputRecord>,
    ) -> Result<(), TaskFailure> {
        batches_of(records)?
            .into_iter()
            .try_for_each(|batch| self.log.append(partition, batch).map(drop).map_err(TaskFailure::new))
    }

    /// Tells a task that `partition` has no more, if it reads it.
    pub fn end_input(&mut self, task: usize, partition: &Partition) {
        if let Some(input) = self.inputs[task].iter().position(|own| own == partition) {
            self.tasks[task].end_input(input);
        }
    }

    /// Feeds one input of a task, if it has room.
    pub fn fetch(&mut self, task: usize, input: usize, max_records: u32) {
        let (partition, task) = (&self.inputs[task][input], &mut self.tasks[task]);
        let is_news = |from: &Offset| *from < self.log.end(partition) || !task.knows_end(input);
        if let Some(from) = task.wanted(input).filter(is_news) {
            task.feed(input, self.log.read(partition, from, max_records), self.now);
        }
    }

    /// Gives a task a snapshot if it needs one, now or later. Returns whether that had news for it.
    pub fn observe(&mut self, task: usize) -> bool {
        self.tasks[task].snapshot_due_at().is_some() && {
            let snapshot = self.snapshot(task);
            !self.tasks[task].observe(Some(snapshot), self.now)
        }
    }

    pub fn snapshot(&self, task: usize) -> LogSnapshot {
        let partitions = || self.tasks[task].watched().iter().map(|watched| &watched.partition);
        let end = |partition| Offset(self.log.end(partition).0 + i64::from(self.incomplete.contains(partition)));
        LogSnapshot {
            progress: partitions().map(|partition| self.progress.get(partition).cloned()).collect(),
            ends: partitions().map(end).collect(),
        }
    }

    /// Brings every global table up to date, and every check of a table's placement.
    pub fn follow_globals(&mut self) {
        for check in self.globals.placement().all() {
            for partition in (0..check.of.partitions).map(|index| Partition::new(&check.of.topic, index)) {
                let from = self.progress.get(&partition).map_or(Offset(0), |progress| progress.next);
                let unread = self.log.read(&partition, from, u32::MAX);
                check.set_passed(partition.index, check.first_misplaced(partition.index, &unread).is_none());
            }
        }
        for table in self.globals.all() {
            for topic in &table.spec.topics {
                for partition in (0..self.topics[topic].partitions).map(|index| Partition::new(topic, index)) {
                    let from = self.global_offsets.entry((table.spec.digest, partition.clone())).or_default();
                    let chunk = self.log.read(&partition, *from, u32::MAX);
                    // The task that reads the table's topic too is given each schema that it needs.
                    if self.tasks.iter().any(|task| table.apply(&partition, &chunk, task.schemas(), self.now).is_ok()) {
                        *from = chunk.next;
                    }
                }
            }
            table.set_loaded();
        }
    }

    pub fn commit(&mut self, task: usize, sealed: SealedEpoch) -> Result<(), TaskFailure> {
        let (mut ends, internal) = (BTreeMap::new(), InternalTopics::of(&Name::new(APP)));
        for (partition, batch) in sealed.writes {
            let batch = self.log.append(&partition, batch).map_err(TaskFailure::new)?;
            let start = self.output.len();
            if !internal.includes(&partition.topic) {
                collect(&partition, &batch, &mut self.output)?;
            }
            if let Some(sink) = &mut self.sink {
                self.output.drain(start..).for_each(sink);
                if self.plan.globals().is_empty() && !self.inputs.iter().flatten().any(|input| *input == partition) {
                    self.log.trim_partition(&partition);
                }
            }
            ends.insert(partition, batch.header().next_offset());
        }
        self.progress.extend(sealed.progress);
        self.tasks[task].committed(&Vec::from_iter(ends));
        Ok(())
    }

    /// Unblocks a task that asks about a topic, and returns whether it did. Every topic counts as existing. A request
    /// for a schema is left to the caller.
    pub fn answer(&mut self, task: usize) -> bool {
        let Some(Request::Topic(topic)) = self.tasks[task].blocked_on().cloned() else { return false };
        let info = self.topics.get(&topic).cloned().unwrap_or_else(|| topic_info(1));
        self.tasks[task].unblock(Reply::Topic(topic, Some(info)), self.now);
        true
    }

    /// Runs the tasks until none has anything to do at this time. Gives the failure of the first that has stopped.
    pub fn settle(&mut self) -> Result<(), TaskFailure> {
        let mut is_busy = true;
        while std::mem::take(&mut is_busy) {
            self.follow_globals();
            for at in 0..self.tasks.len() {
                (0..self.inputs[at].len()).for_each(|input| self.fetch(at, input, u32::MAX));
                is_busy |= self.observe(at);
                let task = &mut self.tasks[at];
                while task.is_ready(self.now)
                    && task.unsealed_bytes() < MAX_EPOCH_BYTES
                    && task.may_change_more(usize::MAX)
                {
                    task.work(self.now);
                    is_busy = true;
                }
                if let Some(sealed) = task.seal(self.now) {
                    self.commit(at, sealed)?;
                    is_busy = true;
                }
                is_busy |= self.answer(at);
            }
        }
        self.tasks.iter().find_map(Task::failure).cloned().map_or(Ok(()), Err)
    }
}

fn topics(plan: &Plan, sizing: &Sizing, partitions_of: impl Fn(&Topic) -> u32) -> BTreeMap<Topic, TopicInfo> {
    let (internal, mut counts) = (InternalTopics::of(&Name::new(APP)), sizing.topics.clone());
    for (name, stage) in &plan.layout().stages {
        let repartitions = stage.inputs.iter().filter_map(|input| match input {
            Input::Repartition(id) => Some(internal.repartition(plan.name(), id)),
            _ => None,
        });
        let changelogs = stage.state.keys().map(|id| internal.changelog(plan.name(), id));
        counts.extend(repartitions.chain(changelogs).map(|topic| (topic, sizing.tasks_of(name))));
        counts.extend(plan.outputs(name).map(|output| (output.topic.clone(), partitions_of(&output.topic))));
    }
    // An instance creates the topics of rows as compacted ones.
    let outputs: Vec<_> = plan.layout().stages.keys().flat_map(|stage| plan.outputs(stage)).collect();
    let describe = |(topic, partitions)| {
        let needs_key = outputs.iter().any(|output| output.rows && output.topic == topic);
        let rules = RecordRules { needs_key, ..RecordRules::default() };
        (topic, TopicInfo { rules, ..topic_info(partitions) })
    };
    counts.into_iter().map(describe).collect()
}

fn topic_info(partitions: u32) -> TopicInfo {
    TopicInfo { partitions, max_batch_bytes: MAX_BATCH_BYTES, ..TopicInfo::default() }
}

fn collect(partition: &Partition, batch: &Batch, output: &mut Vec<OutputRecord>) -> Result<(), TaskFailure> {
    for record in batch.records() {
        output.push(output_record(partition, &record.map_err(TaskFailure::new)?));
    }
    Ok(())
}

pub fn batches_of<'a>(records: impl IntoIterator<Item = &'a InputRecord>) -> Result<Vec<Batch>, TaskFailure> {
    let (mut writer, mut headers) = (BatchWriter::new(Compression::None, usize::MAX), HeadersBuf::default());
    for InputRecord { key, value, time, headers: own } in records {
        headers.clear();
        own.iter().for_each(|(name, value)| headers.push(name.as_bytes(), value.as_deref()));
        writer
            .push(time.unwrap_or(0), key.as_deref(), value.as_deref(), headers.as_wire())
            .map_err(TaskFailure::new)?;
    }
    Ok(writer.finish())
}

/// The topic that stands for a source's input.
pub fn topic_of(input: &Input) -> Option<Topic> {
    match input {
        Input::Topic(topic) => Some(topic.clone()),
        Input::Generator { source, .. } => Some(InternalTopics::generator(source)),
        Input::Repartition(_) => None,
    }
}
