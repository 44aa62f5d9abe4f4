//! Pushes records into a topology and collects what comes out.

use std::path::Path;
use std::sync::Arc;

use crate::client::Converter;
use anabranch_engine::definition::wording::unknown;
use anabranch_engine::format::RegistryAccess;
use anabranch_engine::in_memory::{InMemoryTopology, topic_of};
use anabranch_engine::input::{InputRecord, OutputRecord};
use anabranch_engine::plan::{SourcePlan, Topology};
use anabranch_engine::state::Store;
use anabranch_engine::task::{Reply, Request, Task, TaskFailure};
use anabranch_log::clock::WallClock;
use anabranch_runtime::registry::{self, SchemaRegistry};
use anabranch_types::{Partition, Topic};

/// Runs one topology in memory. Each call returns once its effect has gone through every stage.
///
/// ```
/// use anabranch::testing::Driver;
/// use anabranch::{InputRecord, Topology};
///
/// let topology = Topology::from_yaml(
///     "{name: double, sources: {numbers: {topic: numbers}},
///       flows: {doubled: {from: numbers, steps: [map: value * 2], to: doubled}}}",
/// )?;
/// let mut driver = Driver::new(&topology)?;
/// driver.push("numbers", &InputRecord { value: Some(b"21".to_vec()), ..InputRecord::default() })?;
/// assert_eq!(driver.take_output()[0].value.as_deref(), Some(&b"42"[..]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Driver {
    in_memory: InMemoryTopology,
    is_finished: bool,
    registry: Option<SchemaRegistry>,
}

/// Why a [`Driver`] did not do what was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DriverError {
    /// The call makes no sense for this topology, or at this point.
    #[error("{0}")]
    Invalid(String),
    /// A task has stopped, with this message. What came out before that can still be taken.
    #[error("{0}")]
    Stopped(String),
}

fn stopped(failure: TaskFailure) -> DriverError {
    DriverError::Stopped(failure.to_string())
}

impl Driver {
    /// Starts `topology` with no state. Its generators wait for [`Driver::generate`].
    ///
    /// Records in a format that would need the Schema Registry are pushed, and come out, as JSON.
    pub fn new(topology: &Topology) -> Result<Self, DriverError> {
        Self::start(topology, None)
    }

    /// Like [`Driver::new`], but schemas are fetched from `registry`, which blocks. Nothing is registered there.
    pub fn with_schema_registry(topology: &Topology, registry: SchemaRegistry) -> Result<Self, DriverError> {
        Self::start(topology, Some(registry))
    }

    fn start(topology: &Topology, registry: Option<SchemaRegistry>) -> Result<Self, DriverError> {
        let mut in_memory =
            InMemoryTopology::start(topology.plan(), |_| 1, false, WallClock::System.now()).map_err(stopped)?;
        in_memory.access = if registry.is_some() { RegistryAccess::ReadOnly } else { RegistryAccess::Pretend };
        in_memory.tasks.iter_mut().for_each(|task| task.set_registry_access(in_memory.access));
        Ok(Self { in_memory, is_finished: false, registry })
    }

    /// Like [`Driver::new`], but with the state in the empty folder `dir`, and with the share of `memory_bytes` that
    /// an instance would give it. For state that outgrows memory, and for measuring.
    pub fn on_disk(topology: &Topology, dir: &Path, memory_bytes: usize) -> Result<Self, DriverError> {
        let invalid = |cause: &dyn ToString| DriverError::Invalid(cause.to_string());
        if std::fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(invalid(&format_args!("{} is not empty", dir.display())));
        }
        let (mut driver, store_bytes) = (Self::new(topology)?, memory_bytes / 4);
        driver.in_memory.store = Store::open(dir, store_bytes).map_err(|error| invalid(&error))?;
        driver.in_memory.restart().map_err(stopped)?;
        let states: usize = driver.in_memory.tasks.iter().map(|task| task.changelogs().len()).sum();
        let cache_bytes = (memory_bytes - store_bytes) / 8 * 5 / states.max(1);
        driver.in_memory.tasks.iter_mut().for_each(|task| task.set_cache_bytes(cache_bytes));
        Ok(driver)
    }

    /// The names of the topology's sources.
    pub fn sources(&self) -> impl Iterator<Item = &str> {
        self.in_memory.plan.sources().iter().map(|source| source.name.as_str())
    }

    /// Those of [`Driver::sources`] that are tables.
    pub fn tables(&self) -> impl Iterator<Item = &str> {
        self.in_memory.plan.sources().iter().filter(|source| source.is_table).map(|source| source.name.as_str())
    }

    /// Converts between JSON and the formats in which this driver takes the records of `source`.
    pub fn input_converter(&self, source: &str) -> Result<Converter, DriverError> {
        let plan = self.source(source)?;
        let topic = partitions(&plan).next().map(|first| first.topic.to_string()).unwrap_or_default();
        Ok(Converter::of(&topic, &plan.encoding, self.in_memory.access, self.registry.clone()))
    }

    /// The same for what it writes to `topic`. There is none for dead letters, which keep the bytes that they came in.
    pub fn output_converter(&self, topic: &str) -> Option<Converter> {
        let plan = &self.in_memory.plan;
        let mut outputs = plan.layout().stages.keys().flat_map(|stage| plan.outputs(stage));
        let named = outputs.find(|output| output.topic.as_str() == topic);
        let encoding = named
            .map_or_else(|| plan.routed_encoding(&Topic::parse(topic).ok()?), |output| output.encoding.as_ref())?;
        Some(Converter::of(topic, encoding, self.in_memory.access, self.registry.clone()))
    }

    /// Appends a record to the first topic of `source`, and processes it to the end.
    pub fn push(&mut self, source: &str, record: &InputRecord) -> Result<(), DriverError> {
        self.push_all(source, std::slice::from_ref(record))
    }

    /// Like [`Driver::push`] for each record, but much quicker, and the updates of a key may be merged into its last.
    pub fn push_all(&mut self, source: &str, records: &[InputRecord]) -> Result<(), DriverError> {
        if self.is_finished {
            return Err(DriverError::Invalid("the input has been finished".into()));
        }
        if let Some(partition) = partitions(&*self.source(source)?).next() {
            self.in_memory.produce(&partition, records).map_err(stopped)?;
        }
        self.settle()
    }

    /// Says whether records of `source` are still to be pushed, which at first none are taken to be.
    ///
    /// While they are, a `fold`, `dedupe` or `call` that merges several sources waits for them, as it does in an
    /// instance for a partition with unread records. So whole files can be pushed one after another.
    pub fn expect_more(&mut self, source: &str, has_more: bool) -> Result<(), DriverError> {
        if let Some(partition) = partitions(&*self.source(source)?).next() {
            let incomplete = &mut self.in_memory.incomplete;
            let _is_change = if has_more { incomplete.insert(partition) } else { incomplete.remove(&partition) };
        }
        self.settle()
    }

    /// Pushes what `source` generates, up to `max_records`, with times that start at 0. Returns how many records that
    /// was, which is none unless the source has `generate`.
    pub fn generate(&mut self, source: &str, max_records: u64) -> Result<u64, DriverError> {
        let plan = self.source(source)?;
        let Some(generator) = &plan.generator else { return Ok(0) };
        let count = generator.count.unwrap_or(u64::MAX).min(max_records);
        for sequence in (0..).take(count as usize) {
            let time = generator.every.saturating_mul(sequence);
            let [key, value] = generator.make(sequence, time).map_err(|error| {
                DriverError::Stopped(format!("source {source}: cannot generate record {sequence}: {error}"))
            })?;
            self.push(source, &InputRecord { key, value, time: Some(time), headers: Vec::new() })?;
        }
        Ok(count)
    }

    /// Ends the input, which closes every window.
    pub fn finish(&mut self) -> Result<(), DriverError> {
        self.is_finished = true;
        self.in_memory.incomplete.clear();
        // One at a time, because what one source's windows give may be written to the topic of a later one.
        for source in self.in_memory.plan.clone().sources() {
            for partition in partitions(source) {
                (0..self.in_memory.tasks.len()).for_each(|task| self.in_memory.end_input(task, &partition));
            }
            self.settle()?;
        }
        Ok(())
    }

    /// What has been written since the last call, dead letters included. Each topic's records are in order.
    pub fn take_output(&mut self) -> Vec<OutputRecord> {
        std::mem::take(&mut self.in_memory.output)
    }

    /// From now on hands each record to `sink` as it is written, instead of keeping it for [`Driver::take_output`].
    /// For output that outgrows memory, as when many windows close at once.
    pub fn send_output_to(&mut self, sink: impl FnMut(OutputRecord) + Send + 'static) {
        self.in_memory.sink = Some(Box::new(sink));
    }

    /// How many entries the steps store, their bookkeeping included. Only its trend means anything: it shows whether
    /// state is freed.
    pub fn stored_entries(&mut self) -> Result<usize, DriverError> {
        let counts = self.in_memory.tasks.iter_mut().map(Task::count_stored_keys);
        counts.sum::<Result<_, _>>().map_err(|error| stopped(error.into()))
    }

    pub(super) fn mute_warnings(&mut self) {
        self.in_memory.tasks.iter_mut().for_each(Task::mute_warnings);
    }

    pub(super) fn source(&self, name: &str) -> Result<Arc<SourcePlan>, DriverError> {
        let found = self.in_memory.plan.sources().iter().find(|source| source.name.as_str() == name);
        found.cloned().ok_or_else(|| DriverError::Invalid(unknown("source", name, self.sources())))
    }

    /// Runs the tasks until they have nothing left to do, and fetches any schema that one of them is blocked on.
    fn settle(&mut self) -> Result<(), DriverError> {
        loop {
            let outcome = self.in_memory.settle();
            if self.in_memory.tasks.iter().all(|task| task.blocked_on().is_none()) {
                self.in_memory.log.trim();
            }
            outcome.map_err(stopped)?;
            // `InMemoryTopology::settle` has answered the requests about topics.
            let blocked = self.in_memory.tasks.iter_mut().find_map(|task| match task.blocked_on()?.clone() {
                Request::Schema(request) => Some((task, request)),
                Request::Topic(_) => None,
            });
            let Some((task, request)) = blocked else { return Ok(()) };
            let answer = registry::fetch(self.registry.as_ref(), &request)
                .map_err(|error| DriverError::Stopped(error.to_string()))?;
            task.unblock(Reply::Schema(request, answer), self.in_memory.now);
        }
    }
}

fn partitions(source: &SourcePlan) -> impl Iterator<Item = Partition> {
    source.inputs.iter().filter_map(topic_of).map(|topic| Partition::new(&topic, 0))
}
