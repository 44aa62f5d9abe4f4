//! Copies the input of a diff from the log. Records keep their partitions and offsets.

use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;

use futures_util::future::try_join_all;

use super::{DiffInput, DiffRange, Error, ErrorKind, Job, Result};
use anabranch_engine::definition::Start;
use anabranch_engine::plan::{DiffPlan, Plan};
use anabranch_log::{Fetch, Position, Recovery};
use anabranch_types::batch::{Batch, BatchError};
use anabranch_types::{Input, Millis, Offset, Partition, Topic, TopicInfo};

const FETCH_BYTES: usize = 1 << 20;
/// How many partitions are fetched from at once.
const CONCURRENT_FETCHES: usize = 16;

/// The records that both versions are run over.
#[derive(Default)]
pub struct Inputs {
    /// The topics that exist, of those that either version reads.
    pub topics: BTreeMap<Topic, TopicCopy>,
    missing: Vec<Topic>,
    size_bytes: usize,
}

pub struct TopicCopy {
    /// The batches of each partition, in order.
    pub partitions: Vec<Vec<Batch>>,
    /// None if both versions write the topic themselves, so that nothing was read.
    is_whole: Option<bool>,
}

/// One partition, while it is read from its end backwards.
struct Tail {
    partition: Partition,
    /// The offsets that have not been fetched.
    unread: Range<Offset>,
    step: u64,
    batches: Vec<Batch>,
    /// The records that are fetched and not taken yet, in order.
    candidates: Vec<(Offset, Millis)>,
    first_taken: Offset,
}

impl Inputs {
    pub fn read(job: &Job<'_>, versions: &[&DiffPlan]) -> Result<Self> {
        // A topic is read from the earliest `start` of its readers. `latest` says nothing about records of the past.
        let mut starts = BTreeMap::<&Topic, Option<Millis>>::new();
        for source in versions.iter().flat_map(|version| version.plan.sources()) {
            let time = if let Start::Time(time) = source.start { Some(time) } else { None };
            for topic in source.inputs.iter().filter_map(Input::topic) {
                starts.entry(topic).and_modify(|known| *known = time.min(*known)).or_insert(time);
            }
        }
        let mut inputs = Self::default();
        for (topic, start) in starts {
            let is_read = versions.iter().any(|version| reads_from_outside(&version.plan, topic));
            let Some(info) = describe(job, topic)? else {
                inputs.missing.extend(is_read.then(|| topic.clone()));
                continue;
            };
            let copy = if is_read {
                let is_looked_up = versions.iter().any(|version| version.looked_up.contains(topic));
                let ranges = ranges(job, topic, &info, start.map_or(Position::Earliest, Position::Time))?;
                inputs.copy(job, topic, ranges, is_looked_up)?
            } else {
                TopicCopy { partitions: vec![Vec::new(); info.partitions as usize], is_whole: None }
            };
            inputs.topics.insert(topic.clone(), copy);
        }
        Ok(inputs)
    }

    fn copy(&mut self, job: &Job<'_>, topic: &Topic, ranges: Ranges, is_looked_up: bool) -> Result<TopicCopy> {
        let too_large = match job.range {
            _ if is_looked_up => job.too_large(
                &format!("topic `{topic}` is looked up and must be read whole, and with it the input takes"),
                "ask an instance that has more",
            ),
            _ => job.too_large(&format!("with topic `{topic}` the input takes"), "compare fewer records with `--last`"),
        };
        let mut fetch = |ranges: Ranges| self.fetch(job, ranges, &too_large);
        match job.range {
            DiffRange::Last(count) if !is_looked_up => latest(ranges, count, &mut fetch),
            _ => Ok(TopicCopy { partitions: fetch(ranges)?, is_whole: Some(true) }),
        }
    }

    /// Reads the records in each range.
    fn fetch(&mut self, job: &Job<'_>, mut ranges: Ranges, too_large: &Error) -> Result<Vec<Vec<Batch>>> {
        let mut read = vec![Vec::new(); ranges.len()];
        loop {
            let due = Vec::from_iter((0..ranges.len()).filter(|at| !ranges[*at].1.is_empty()).take(CONCURRENT_FETCHES));
            if due.is_empty() {
                return Ok(read);
            }
            let requests = Vec::from_iter(due.iter().map(|at| {
                let (partition, range) = &ranges[*at];
                Fetch { partition: partition.clone(), from: range.start, max_bytes: FETCH_BYTES, wait: true }
            }));
            let log = job.context.log.clone();
            let fetched = async move { Ok(try_join_all(requests.into_iter().map(|it| log.fetch(it))).await?) };
            for (at, chunk) in due.into_iter().zip(job.ask(fetched)?) {
                // The batches of a chunk may share one buffer, so all of them count.
                self.size_bytes += chunk.size_bytes();
                if self.size_bytes > job.limit_bytes() {
                    return Err(too_large.clone());
                }
                let (partition, range) = &mut ranges[at];
                read[at].extend(within(partition, &chunk.batches, range)?);
                range.start = chunk.next;
            }
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub fn summary(&self) -> BTreeMap<String, DiffInput> {
        let summarize = |(topic, copy): (&Topic, &TopicCopy)| {
            let records = copy.partitions.iter().flatten().map(|batch| batch.record_count() as u64).sum();
            Some((topic.to_string(), DiffInput { records, whole: copy.is_whole? }))
        };
        self.topics.iter().filter_map(summarize).collect()
    }

    /// Where this input differs from what the running topology has read.
    pub fn notes(&self, job: &Job<'_>, versions: &[&DiffPlan]) -> Vec<String> {
        let missing = |topic| format!("topic `{topic}` does not exist, so it counts as empty");
        let mut notes = Vec::from_iter(self.missing.iter().map(missing));
        let mut sources = versions.iter().flat_map(|version| version.plan.sources());
        if sources.any(|source| source.generator.is_some()) {
            let count = super::run::generated_records(job.range, None);
            notes.push(match job.range {
                DiffRange::All => format!("generators start again, and one without a `count` makes {count} records"),
                DiffRange::Last(_) => format!("generators start again, and make up to {count} records each"),
            });
        }
        let mut stages = versions.iter().flat_map(|version| version.plan.layout().stages.values());
        if self.topics.values().any(|copy| copy.is_whole == Some(false)) && stages.any(|it| !it.state.is_empty()) {
            notes.push("both versions start with empty state, so totals cover only the records read".to_owned());
        }
        notes
    }
}

type Ranges = Vec<(Partition, Range<Offset>)>;

/// Whether `plan` reads `topic` and does not write it. What a topology writes for itself is made again in memory.
pub fn reads_from_outside(plan: &Plan, topic: &Topic) -> bool {
    let mut outputs = plan.layout().stages.keys().flat_map(|stage| plan.outputs(stage));
    plan.layout().topics().any(|read| read == topic) && outputs.all(|output| output.topic != *topic)
}

pub fn describe(job: &Job<'_>, topic: &Topic) -> Result<Option<TopicInfo>> {
    let (log, topics) = (job.context.log.clone(), [topic.clone()]);
    match job.ask(async move { Ok(log.describe_topics(&topics).await?.pop()) })? {
        Some(Err(error)) if error.recovery == Recovery::MissingTopic => Ok(None),
        answer => Ok(answer.transpose()?),
    }
}

/// The offsets of each partition from `start` on, as far as they can be read without waiting for a transaction.
fn ranges(job: &Job<'_>, topic: &Topic, info: &TopicInfo, start: Position) -> Result<Ranges> {
    let partitions = Vec::from_iter((0..info.partitions).map(|index| Partition::new(topic, index)));
    let log = job.context.log.clone();
    job.ask(async move {
        let (starts, ends) =
            tokio::try_join!(log.offsets(&partitions, start), log.offsets(&partitions, Position::Latest))?;
        let bounds = partitions.into_iter().zip(starts.into_iter().zip(ends));
        bounds.map(|(partition, (start, end))| Ok((partition, start?..end?))).collect()
    })
}

/// The last `count` records of a topic. It merges the partitions backwards by timestamp, and fetches more of one only
/// when the merge needs it, so a partition that has long been silent costs one small read.
fn latest(ranges: Ranges, count: u64, fetch: &mut dyn FnMut(Ranges) -> Result<Vec<Vec<Batch>>>) -> Result<TopicCopy> {
    // The first step is an even share, and one more record to tell whether that is all.
    let step = count.div_ceil(ranges.len().max(1) as u64).saturating_add(1);
    let mut tails = Vec::from_iter(ranges.into_iter().map(|(partition, unread)| Tail {
        partition,
        first_taken: unread.end,
        unread,
        step,
        batches: Vec::new(),
        candidates: Vec::new(),
    }));
    let first_steps = fetch(tails.iter_mut().map(Tail::step_back).collect())?;
    let mut newest = BinaryHeap::new();
    for (at, batches) in first_steps.into_iter().enumerate() {
        // Most partitions that need more need only a little.
        tails[at].step = step.div_ceil(4);
        tails[at].prepend(batches)?;
        newest.extend(tails[at].newest(fetch)?.map(|time| (time, 0_i64, at)));
    }
    // Records that were produced together have one timestamp. `turn` has their partitions take turns.
    for _ in 0..count {
        let Some((_, turn, at)) = newest.pop() else { break };
        let tail = &mut tails[at];
        tail.first_taken = tail.candidates.pop().map_or(tail.first_taken, |(offset, _)| offset);
        newest.extend(tail.newest(fetch)?.map(|time| (time, turn - 1, at)));
    }
    let taken = |tail: &Tail| within(&tail.partition, &tail.batches, &(tail.first_taken..Offset(i64::MAX)));
    Ok(TopicCopy { partitions: tails.iter().map(taken).collect::<Result<_>>()?, is_whole: Some(newest.is_empty()) })
}

impl Tail {
    /// The next offsets to fetch. The steps double, because compaction and transactions leave gaps of any length.
    fn step_back(&mut self) -> (Partition, Range<Offset>) {
        let end = self.unread.end;
        self.unread.end = Offset(end.0.saturating_sub_unsigned(self.step)).max(self.unread.start);
        self.step = self.step.saturating_mul(2);
        (self.partition.clone(), self.unread.end..end)
    }

    fn prepend(&mut self, batches: Vec<Batch>) -> Result<()> {
        for record in batches.iter().flat_map(Batch::records) {
            let record = record.map_err(|error| damaged(&self.partition, &error))?;
            self.candidates.push((record.offset, record.timestamp));
        }
        self.batches.splice(..0, batches);
        Ok(())
    }

    /// The timestamp of the last record that has not been taken, if there is one.
    fn newest(&mut self, fetch: &mut dyn FnMut(Ranges) -> Result<Vec<Vec<Batch>>>) -> Result<Option<Millis>> {
        while self.candidates.is_empty() && !self.unread.is_empty() {
            let batches = fetch(vec![self.step_back()])?.pop().unwrap_or_default();
            self.prepend(batches)?;
        }
        Ok(self.candidates.last().map(|(_, time)| *time))
    }
}

/// `batches` without their records outside `range`.
fn within(partition: &Partition, batches: &[Batch], range: &Range<Offset>) -> Result<Vec<Batch>> {
    let mut kept = Vec::new();
    for batch in batches {
        let (first, next) = (batch.header().base_offset, batch.header().next_offset());
        if range.start <= first && next <= range.end {
            kept.push(batch.clone());
        } else if range.start < next && first < range.end {
            let part = batch.retain(|record| range.contains(&record.offset));
            kept.push(part.map_err(|error| damaged(partition, &error))?);
        }
    }
    Ok(kept)
}

fn damaged(partition: &Partition, error: &BatchError) -> Error {
    Error::new(ErrorKind::Log, format!("{partition}: {error}"))
}
