//! What the wall clock decides in a task: when a generator's records are due, how fast sources may be read, and how
//! long an input that stops being idle waits for the others.

use crate::operator::Generator;
use crate::plan::Plan;
use anabranch_types::{Input, Millis, Offset, Sizing};

/// The records of one partition of a generator. Partition P of N has the sequence numbers P, P + N, and so on.
#[derive(Clone, Copy)]
pub struct GeneratorSchedule {
    partition: i64,
    partitions: i64,
    every: Millis,
    count: i64,
    /// The record at `from` is due at `began`. So a replay gives each record the time that it had.
    from: Offset,
    began: Millis,
}

impl GeneratorSchedule {
    pub fn new(generator: &Generator, partition: u32, from: Offset, now: Millis) -> Self {
        let (partition, every) = (i64::from(partition), generator.every);
        let count = generator.count.and_then(|count| count.try_into().ok()).unwrap_or(i64::MAX);
        let began = now.saturating_add(every.saturating_mul(partition));
        Self { partition, partitions: generator.partitions.into(), every, count, from, began }
    }

    pub fn sequence(&self, offset: Offset) -> i64 {
        offset.0.saturating_mul(self.partitions).saturating_add(self.partition)
    }

    /// When the record at `offset` is due, if there is one.
    pub fn due(&self, offset: Offset) -> Option<Millis> {
        let wait = (self.sequence(offset) - self.sequence(self.from)).saturating_mul(self.every);
        (self.sequence(offset) < self.count).then_some(self.began.saturating_add(wait))
    }
}

/// The longest pause that a throttled task may make up for.
const BURST_MS: f64 = 100.0;

/// One task's even share of `max_records_per_second`.
pub struct Throttle {
    millis_per_record: f64,
    /// The wall-clock time from which the next record may be read.
    open_at: f64,
}

impl Throttle {
    pub fn of(plan: &Plan, sizing: &Sizing) -> Option<Self> {
        let rate = plan.max_records_per_second()?;
        let is_source = |input: &Input| !matches!(input, Input::Repartition(_));
        let readers = plan.layout().stages.iter().filter(|(_, stage)| stage.inputs.iter().any(is_source));
        let tasks: u32 = readers.map(|(name, _)| sizing.tasks_of(name)).sum();
        Some(Self { millis_per_record: 1000.0 * f64::from(tasks.max(1)) / f64::from(rate), open_at: f64::MIN })
    }

    pub fn open_at(&self) -> Millis {
        self.open_at.ceil() as Millis
    }

    /// How many records may be read at `now`, which is not before `open_at`.
    pub fn allowance(&mut self, now: Millis) -> usize {
        self.open_at = self.open_at.max(now as f64 - BURST_MS);
        1 + ((now as f64 - self.open_at) / self.millis_per_record) as usize
    }

    pub fn spend(&mut self, records: usize) {
        self.open_at += records as f64 * self.millis_per_record;
    }
}

/// How long the idle inputs count as awake.
const WAKING_MS: Millis = 2000;

/// A grace period after idleness: when all inputs were idle and one becomes active, the others count as active too for
/// a moment.
///
/// Records that were written together do not arrive together. Without this, the first partition of a burst would close
/// the windows of the others.
#[derive(Default)]
pub struct WakeUpGrace {
    was_awake: bool,
    until: Option<Millis>,
    /// Whether the wall clock must not change anything for now.
    is_frozen: bool,
}

impl WakeUpGrace {
    /// Takes whether each watermark is idle, and returns whether idleness must be disregarded at `now`.
    pub fn observe(&mut self, idle: impl Iterator<Item = bool>, now: Millis) -> bool {
        if self.is_frozen {
            return self.until.is_some();
        }
        let (any_idle, any_awake) = idle.fold((false, false), |(some, other), idle| (some || idle, other || !idle));
        let wakes = !std::mem::replace(&mut self.was_awake, any_awake) && any_awake;
        self.until = match self.until {
            Some(until) => (now < until && any_idle).then_some(until),
            None => (wakes && any_idle).then_some(now + WAKING_MS),
        };
        self.until.is_some()
    }

    pub fn set_frozen(&mut self, is_frozen: bool) {
        self.is_frozen = is_frozen;
    }

    pub fn until(&self) -> Option<Millis> {
        self.until.filter(|_| !self.is_frozen)
    }
}
