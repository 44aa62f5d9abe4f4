//! Runs one version over the input of a diff, within the diff's limit on memory.

use std::collections::{BTreeMap, BTreeSet};

use super::input::{Inputs, describe, reads_from_outside};
use super::{DiffRange, Error, ErrorKind, Job, Result};
use anabranch_engine::format::RegistryAccess;
use anabranch_engine::in_memory::{InMemoryTopology, batches_of, topic_of};
use anabranch_engine::input::{InputRecord, OutputRecord};
use anabranch_engine::plan::{DiffPlan, SourcePlan};
use anabranch_engine::task::{Reply, Request, Task, TaskFailure};
use anabranch_runtime::registry::RegistryError;
use anabranch_types::{Partition, Topic, TopicInfo};

/// Memory is checked between epochs, so they are kept small.
const MAX_EPOCH_BYTES: usize = 1 << 20;
const MIN_CACHE_BYTES: usize = 256 << 10;

/// What the caller says after each record of output.
pub enum Next {
    GoOn { kept_bytes: usize },
    Finish,
}

/// Why a run ends before its input does.
enum End {
    Finished,
    Stopped(TaskFailure),
    Error(Error),
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<TaskFailure> for End {
    fn from(failure: TaskFailure) -> Self {
        Self::Stopped(failure)
    }
}

type Step<T = ()> = std::result::Result<T, End>;

struct Run<'a> {
    job: &'a Job<'a>,
    topology: InMemoryTopology,
    take: &'a mut dyn FnMut(OutputRecord) -> Next,
    /// The partitions of each task's inputs.
    inputs: Vec<Vec<Partition>>,
    /// The bytes that tasks have written to each partition for other tasks, and that are still in memory.
    in_transit: BTreeMap<Partition, usize>,
    global_topics: BTreeSet<Topic>,
    /// The topics that `topic_from` has picked.
    described: BTreeMap<Topic, Option<TopicInfo>>,
    /// What `take` keeps, what the states hold, and the size of the global tables.
    kept_bytes: usize,
    state_bytes: usize,
    global_bytes: usize,
}

/// Hands each record that `version` writes to `take`. Returns the reason if a task stopped.
pub fn run(
    job: &Job<'_>,
    version: &DiffPlan,
    inputs: &Inputs,
    take: &mut dyn FnMut(OutputRecord) -> Next,
) -> Result<Option<String>> {
    match Run::start(job, version, inputs, take).and_then(|mut run| run.complete(inputs)) {
        Ok(()) | Err(End::Finished) => Ok(None),
        Err(End::Stopped(failure)) => Ok(Some(version.plan.secrets().hide(failure.to_string()))),
        Err(End::Error(error)) => Err(error),
    }
}

/// How many records a generator with this `count` makes. What it made in the past is stored nowhere.
pub fn generated_records(range: DiffRange, count: Option<u64>) -> u64 {
    match range {
        DiffRange::Last(last) => count.map_or(last, |count| count.min(last)),
        DiffRange::All => count.unwrap_or(DiffRange::DEFAULT_RECORDS),
    }
}

impl Job<'_> {
    /// Schemas are fetched, and never registered.
    pub(super) fn registry_access(&self) -> RegistryAccess {
        if self.context.config.schema_registry.is_some() { RegistryAccess::ReadOnly } else { RegistryAccess::None }
    }
}

impl<'a> Run<'a> {
    fn start(
        job: &'a Job<'a>,
        version: &DiffPlan,
        inputs: &Inputs,
        take: &'a mut dyn FnMut(OutputRecord) -> Next,
    ) -> Step<Self> {
        // A topic that is missing gets the count with which a join is likeliest to be accepted.
        let widest = inputs.topics.values().map(|copy| copy.partitions.len()).max().unwrap_or(1);
        let partitions_of = |topic: &Topic| inputs.topics.get(topic).map_or(widest, |it| it.partitions.len()) as u32;
        let mut topology = InMemoryTopology::start(&version.plan, partitions_of, false, job.now)?;
        let states: usize = topology.tasks.iter().map(|task| task.changelogs().len()).sum();
        for task in &mut topology.tasks {
            task.set_registry_access(job.registry_access());
            task.set_cache_bytes((job.limit_bytes() / 4 / states.max(1)).max(MIN_CACHE_BYTES));
            task.mute_warnings();
        }
        let partitions = |task: &Task| task.inputs().into_iter().map(|input| input.partition).collect();
        Ok(Self {
            job,
            inputs: topology.tasks.iter().map(partitions).collect(),
            topology,
            take,
            in_transit: BTreeMap::new(),
            global_topics: version.plan.globals().iter().flat_map(|table| table.topics.clone()).collect(),
            described: BTreeMap::new(),
            kept_bytes: 0,
            state_bytes: 0,
            global_bytes: 0,
        })
    }

    fn complete(&mut self, inputs: &Inputs) -> Step {
        let plan = self.topology.plan.clone();
        for (topic, copy) in inputs.topics.iter().filter(|(topic, _)| reads_from_outside(&plan, topic)) {
            for (index, batches) in (0..).zip(&copy.partitions) {
                self.topology.log.preload(&Partition::new(topic, index), batches);
                if self.global_topics.contains(topic) {
                    self.global_bytes += batches.iter().map(|batch| batch.len_bytes()).sum::<usize>();
                }
            }
        }
        let mut input_bytes = inputs.size_bytes();
        plan.sources().iter().try_for_each(|source| self.generate(source, &mut input_bytes))?;

        // A global table may need schemas, so it is loaded before any other input is read.
        let global_topics = self.global_topics.clone();
        self.settle(&|partition| global_topics.contains(&partition.topic))?;
        self.settle(&|_| true)?;

        // Sources end one at a time, because what the windows of one give may be written to the topic of a later one.
        for source in plan.sources() {
            let topics = Vec::from_iter(source.inputs.iter().filter_map(topic_of));
            for (task, partitions) in self.inputs.iter().enumerate() {
                for partition in partitions.iter().filter(|partition| topics.contains(&partition.topic)) {
                    self.topology.end_input(task, partition);
                }
            }
            self.settle(&|_| true)?;
        }
        Ok(())
    }

    /// Makes the records of `source`, if it is a generator, with times that lead up to the present.
    fn generate(&mut self, source: &SourcePlan, input_bytes: &mut usize) -> Step {
        let (Some(generator), Some(topic)) = (&source.generator, source.inputs.first().and_then(topic_of)) else {
            return Ok(());
        };
        let count = i64::try_from(generated_records(self.job.range, generator.count)).unwrap_or(i64::MAX);
        // An edit of `count` alone should not move the times of the records that both versions make.
        let span = count.max(i64::try_from(generated_records(self.job.range, None)).unwrap_or(i64::MAX));
        let began = self.job.now.saturating_sub(generator.every.saturating_mul(span)).max(0);
        let mut sequences = 0..count;
        while !sequences.is_empty() {
            let (mut records, mut bytes) = (Vec::new(), 0);
            while bytes < MAX_EPOCH_BYTES
                && let Some(sequence) = sequences.next()
            {
                let time = began.saturating_add(generator.every.saturating_mul(sequence));
                let [key, value] = generator.make(sequence, time).map_err(|error| {
                    TaskFailure::new(format!("source {}: cannot generate record {sequence}: {error}", source.name))
                })?;
                bytes += size_of::<InputRecord>() + key.iter().chain(&value).map(Vec::len).sum::<usize>();
                records.push(InputRecord { key, value, time: Some(time), headers: Vec::new() });
            }
            for batch in batches_of(&records)? {
                *input_bytes += batch.len_bytes();
                self.topology.log.append(&Partition::new(&topic, 0), batch).map_err(TaskFailure::new)?;
            }
            self.job.check_wanted()?;
            if *input_bytes > self.job.limit_bytes() {
                let what = format!("with the generator `{}` the input takes", source.name);
                return Err(self.job.too_large(&what, "compare fewer records with `--last`").into());
            }
        }
        Ok(())
    }

    /// Runs the tasks until none has anything to do. They read only the partitions that are `wanted`.
    fn settle(&mut self, wanted: &dyn Fn(&Partition) -> bool) -> Step {
        let mut is_busy = true;
        while std::mem::take(&mut is_busy) {
            self.topology.follow_globals();
            for task in 0..self.inputs.len() {
                for input in (0..self.inputs[task].len()).filter(|input| wanted(&self.inputs[task][*input])) {
                    self.topology.fetch(task, input, u32::MAX);
                }
                is_busy |= self.topology.observe(task);
                is_busy |= self.run_epoch(task)?;
                is_busy |= self.unblock(task)?;
            }
            let cached_bytes: usize = self.topology.tasks.iter().flat_map(Task::state_bytes).sum();
            self.state_bytes = cached_bytes + self.topology.store.disk_bytes() as usize;
        }
        self.topology.tasks.iter().find_map(Task::failure).map_or(Ok(()), |failure| Err(failure.clone().into()))
    }

    /// Lets a task work for one epoch, and commits that. Returns whether it did anything.
    fn run_epoch(&mut self, at: usize) -> Step<bool> {
        let (now, task, mut has_worked) = (self.job.now, &mut self.topology.tasks[at], false);
        while task.is_ready(now) && task.unsealed_bytes() < MAX_EPOCH_BYTES && task.may_change_more(MAX_EPOCH_BYTES) {
            self.job.check_wanted()?;
            task.work(now);
            has_worked = true;
        }
        let Some(sealed) = task.seal(now) else { return Ok(has_worked) };
        let written = Vec::from_iter(sealed.writes.iter().map(|(to, batch)| (to.clone(), batch.len_bytes())));
        self.topology.commit(at, sealed)?;
        self.free_log(at, written);
        for record in self.topology.output.drain(..) {
            match (self.take)(record) {
                Next::GoOn { kept_bytes } => self.kept_bytes = kept_bytes,
                Next::Finish => return Err(End::Finished),
            }
        }
        let in_transit: usize = self.in_transit.values().sum();
        if self.kept_bytes + self.state_bytes + self.global_bytes + in_transit > self.job.limit_bytes() {
            let what = "the state and the results of the comparison take";
            return Err(self.job.too_large(what, "compare fewer records with `--last`").into());
        }
        Ok(true)
    }

    /// Drops what the task `at` has just `written` for no other task, and what it has read to the end.
    fn free_log(&mut self, at: usize, written: Vec<(Partition, usize)>) {
        for (partition, bytes) in written {
            match self.inputs.iter().flatten().any(|input| *input == partition) {
                true => *self.in_transit.entry(partition).or_default() += bytes,
                false => self.topology.log.trim_partition(&partition),
            }
        }
        for (input, partition) in self.inputs[at].iter().enumerate() {
            let is_read = self.topology.tasks[at].position(input) >= self.topology.log.end(partition);
            // A global table has a reader of its own, which may not have got that far.
            if is_read && !self.global_topics.contains(&partition.topic) && self.in_transit.remove(partition).is_some()
            {
                self.topology.log.trim_partition(partition);
            }
        }
    }

    /// Answers the request of a task, and returns whether it had one.
    fn unblock(&mut self, at: usize) -> Result<bool> {
        let reply = match self.topology.tasks[at].blocked_on().cloned() {
            None => return Ok(false),
            Some(Request::Topic(topic)) => {
                if !self.described.contains_key(&topic) {
                    self.described.insert(topic.clone(), describe(self.job, &topic)?);
                }
                Reply::Topic(topic.clone(), self.described[&topic].clone())
            }
            Some(Request::Schema(request)) => {
                let registry = self.job.context.config.schema_registry.clone();
                self.job.ask(async move {
                    let answer = match registry {
                        Some(registry) => registry.ask(&request).await,
                        None => Err(RegistryError::unset()),
                    };
                    let failed = |error| Error::new(ErrorKind::Unavailable, format!("cannot get {request}: {error}"));
                    let answer = answer.map_err(failed)?;
                    Ok(Reply::Schema(request, answer))
                })?
            }
        };
        self.topology.tasks[at].unblock(reply, self.job.now);
        Ok(true)
    }
}
