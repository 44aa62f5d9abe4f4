//! One partition that a task reads: its buffered records, its progress, and the watermarks that it gives the graph.
//!
//! The progress never passes a record that was not processed or skipped, and the input can always go back to the last
//! seal.

mod limit;
mod read;
mod watermark;

use std::collections::BTreeMap;

pub use limit::{CatchUpGoal, Reading};

use super::buffer::InputBuffer;
use super::pace::GeneratorSchedule;
use super::{InputKind, StartPosition, TaskFailure, TaskInput, info_of};
use crate::definition::Start;
use crate::operator::{InputPosition, TaskContext};
use crate::plan::{EntryPoint, Plan, Stage};
use anabranch_types::batch::Chunk;
use anabranch_types::{Duty, Topic, TopicId, TopicInfo, TopologyTopics, digest_of};
use anabranch_types::{InternalTopics, Millis, Name, Offset, Partition, Progress, Sizing, Watermark};
use watermark::IdleTracker;

/// A partition of a source's topic, of a repartition topic or of a generator.
pub struct InputPartition {
    pub key: anabranch_types::Input,
    entry_point: EntryPoint,
    partition: Partition,
    /// How many partitions its topic has.
    partitions: u32,
    topic_id: TopicId,
    /// The [`OrderKey::topic`](anabranch_types::OrderKey::topic) of a source's records.
    rank: u32,
    /// For a table's topic: a digest of the state that its rows go into.
    table: Option<u64>,
    /// For a repartition topic: how many tasks write to each port.
    sender_counts: Vec<u32>,
    buffer: InputBuffer,
    /// For a generator that makes its own records: when each is due.
    schedule: Option<GeneratorSchedule>,
    /// Whether the caller feeds the records in chunks. In a run in memory, that is so even for a generator.
    is_fed: bool,
    idle_tracker: IdleTracker,
    reading: Reading,
    /// While it is paused for a switch: what it still reads.
    pub goal: Option<CatchUpGoal>,
    /// The offset after the last record that `skip` passed over, unless a record has been processed since.
    skipped_until: Option<Offset>,
    /// Set if the task follows another version. See [`Self::set_reading`].
    lift: Option<Millis>,
    pub progress: Progress,
    /// The progress as of the last seal.
    sealed: Progress,
    /// Whether `sealed` has been handed out for a commit. A fresh start is committed even with no records, or `start:
    /// latest` would move on with each restart.
    is_recorded: bool,
    /// During a replay: the offset at which reading stops.
    pub limit: Option<Offset>,
    /// Something failed before this offset, so records are not forgotten until an epoch that got this far is sealed.
    kept_until: Offset,
}

impl InputPartition {
    /// The inputs of a task: those of its stage that have a partition with its number.
    pub fn all_of(
        plan: &Plan,
        stage: &Stage,
        shared: &TaskContext,
        sizing: &Sizing,
        internal: &TopologyTopics,
        topics: &BTreeMap<Topic, TopicInfo>,
    ) -> Result<Vec<Self>, TaskFailure> {
        // B10: the scratch copy of a table ends at the switch, so its digest must not replace that of the kept state.
        let is_scratch = |state: &Name| {
            shared.duty.as_ref().is_some_and(|duty| {
                duty.duty == Duty::Witness || duty.duty == Duty::Candidate && !duty.scope.rebuilt.contains(state)
            })
        };
        let (id, mut inputs) = (&shared.task, Vec::new());
        for (key, entry_point) in &stage.entry_points {
            let (topic, partitions) = match key {
                anabranch_types::Input::Topic(topic) => (topic.clone(), sizing.topics.get(topic).copied().unwrap_or(0)),
                anabranch_types::Input::Generator { source, partitions } => {
                    (InternalTopics::generator(source), *partitions)
                }
                anabranch_types::Input::Repartition(step) => (internal.repartition(step), sizing.tasks_of(&id.stage)),
            };
            if id.partition >= partitions {
                continue;
            }
            let is_real = !matches!(key, anabranch_types::Input::Generator { .. });
            let state =
                if let EntryPoint::Source { source, .. } = entry_point { plan.table_state(&source.name) } else { None };
            // The topic's id tells a state that was dropped and created again from the old one.
            let table = state.filter(|state| !is_scratch(&state.id)).map(|state| {
                let name = if state.is_repartitioned { TopologyTopics::repartition } else { TopologyTopics::changelog };
                info_of(topics, &name(internal, &state.id)).map(|info| digest_of(&(state.digest, info.id)))
            });
            inputs.push(Self {
                table: table.transpose()?,
                key: key.clone(),
                entry_point: entry_point.clone(),
                topic_id: if is_real { info_of(topics, &topic)?.id } else { TopicId::default() },
                partition: Partition::new(&topic, id.partition),
                partitions,
                rank: plan.rank_of(key),
                sender_counts: entry_point.ports().iter().map(|port| sizing.tasks_of(&port.sender)).collect(),
                buffer: InputBuffer::default(),
                schedule: None,
                is_fed: is_real,
                idle_tracker: IdleTracker::default(),
                reading: Reading::Freely,
                goal: None,
                skipped_until: None,
                lift: None,
                progress: Progress::default(),
                sealed: Progress::default(),
                is_recorded: true,
                limit: None,
                kept_until: Offset::default(),
            });
        }
        Ok(inputs)
    }

    pub fn describe(&self) -> TaskInput {
        let (kind, start) = match (&self.key, &self.entry_point) {
            (anabranch_types::Input::Topic(_), EntryPoint::Source { source, .. }) => (InputKind::Topic, source.start),
            (anabranch_types::Input::Generator { .. }, _) => (InputKind::Generator, Start::Earliest),
            _ => (InputKind::Repartition, Start::Earliest),
        };
        TaskInput { partition: self.partition.clone(), start, kind, table: self.table }
    }

    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    /// The id of its topic, and how many partitions that has.
    pub fn topic_shape(&self) -> (TopicId, u32) {
        (self.topic_id, self.partitions)
    }

    pub fn is_source(&self) -> bool {
        matches!(self.entry_point, EntryPoint::Source { .. })
    }

    /// How many upstream tasks write to it.
    pub fn senders(&self) -> u32 {
        self.sender_counts.iter().sum()
    }

    /// Makes a generator wait for chunks, as any other input does.
    pub fn expect_feeding(&mut self) {
        (self.is_fed, self.schedule) = (true, None);
    }

    pub fn start(&mut self, resume: StartPosition, now: Millis) {
        (self.is_recorded, self.progress) = match resume {
            StartPosition::Committed(progress) => (true, progress),
            StartPosition::Fresh(next) => (false, Progress { topic_id: self.topic_id, next, ..Progress::default() }),
        };
        self.progress.table = self.table;
        self.progress.upstream.resize(self.sender_counts.len(), Vec::new());
        for (watermarks, count) in self.progress.upstream.iter_mut().zip(&self.sender_counts) {
            watermarks.resize(*count as usize, Watermark::START);
        }
        self.sealed = self.progress.clone();
        self.buffer = InputBuffer::starting_at(self.progress.next);
        self.idle_tracker.note_activity(now);
        self.plan_records(now);
    }

    /// Switches to another revision of the stage.
    pub fn replan(&mut self, stage: &Stage, now: Millis) {
        if let Some(entry_point) = stage.entry_points.get(&self.key) {
            self.entry_point = entry_point.clone();
        }
        self.plan_records(now);
    }

    fn plan_records(&mut self, now: Millis) {
        let generator = self.entry_point.generator().filter(|_| !self.is_fed);
        self.schedule =
            generator.map(|generator| GeneratorSchedule::new(generator, self.partition.index, self.sealed.next, now));
    }

    /// F6: fails if the topic was deleted and created again, because the old offsets mean nothing in the new topic. An
    /// old broker reports no topic id, and so is not checked.
    pub fn check_topic(&self) -> Result<(), TaskFailure> {
        let ids = [self.sealed.topic_id, self.topic_id];
        if ids[0] == ids[1] || ids.contains(&TopicId::default()) {
            return Ok(());
        }
        Err(TaskFailure::new(format!(
            "topic `{}` was deleted and made again, so the progress in it is void; reset the topology to read it anew",
            self.partition.topic
        )))
    }

    pub fn wanted(&self) -> Option<Offset> {
        self.buffer.wanted().filter(|_| self.is_fed && self.reading != Reading::Never)
    }

    pub fn feed(&mut self, chunk: Chunk) -> Result<(), TaskFailure> {
        self.topic_id = chunk.topic_id;
        self.check_topic().map(|()| self.buffer.push(chunk))
    }

    /// The wall-clock time from which it has a record to read.
    pub fn readable_at(&self) -> Option<Millis> {
        match &self.schedule {
            // A replay must get as far as the epoch that it repeats, which may have been read before the pause.
            _ if self.limit.is_none() && (self.is_paused() || self.has_followed()) => None,
            _ if self.limit.is_some_and(|limit| self.progress.next >= limit) => None,
            Some(schedule) => schedule.due(self.progress.next),
            None => self.buffer.has_unread().then_some(Millis::MIN),
        }
    }

    /// Whether nothing is known to be left.
    pub fn is_exhausted(&self) -> bool {
        self.has_followed()
            || self.schedule.map_or(self.buffer.is_at_end(), |schedule| schedule.due(self.progress.next).is_none())
    }

    /// Whether all that it held when the task started has been processed, and likewise by the tasks that write it.
    pub fn is_loaded(&self) -> bool {
        self.has_followed() || self.has_read_first_end() && self.progress.loaded.len() >= self.senders() as usize
    }

    fn has_read_first_end(&self) -> bool {
        !self.is_fed || self.buffer.first_end().is_some_and(|end| self.progress.next >= end)
    }

    /// None until a chunk has told where the partition ends.
    pub fn lag(&self) -> Option<u64> {
        if self.is_fed && self.reading != Reading::Never {
            self.buffer.end().map(|end| self.progress.next.distance_to(end))
        } else {
            Some(0)
        }
    }

    pub fn read_bytes(&self) -> usize {
        self.buffer.read_bytes()
    }

    pub fn may_forget(&self) -> bool {
        self.sealed.next >= self.kept_until
    }

    pub fn forget(&mut self) {
        self.buffer.forget();
    }

    pub fn has_forgotten(&self) -> bool {
        self.buffer.has_forgotten()
    }

    /// Makes sure that the records read so far are not forgotten when they are read again, so that they can be
    /// replayed.
    pub fn keep_for_replay(&mut self) {
        self.kept_until = self.progress.next;
    }

    /// The input's position between two records.
    pub fn position(&self) -> InputPosition {
        InputPosition {
            partition: self.partition.clone(),
            offset: Offset(self.progress.next.0 - 1),
            partitions: self.partitions,
            watermark: self.progress.watermark.unwrap_or(Millis::MIN),
            max_watermark: Millis::MAX,
            timestamps: self.progress.timestamps,
            rank: self.rank,
        }
    }

    /// Whether the open epoch has any of its records.
    pub fn has_read(&self) -> bool {
        self.progress.next != self.sealed.next
    }

    pub fn has_moved(&self) -> bool {
        !self.is_recorded || self.progress != self.sealed
    }

    /// Gives the progress to commit, if it has changed.
    pub fn seal(&mut self) -> Option<(Partition, Progress)> {
        self.buffer.seal();
        self.has_moved().then(|| {
            self.sealed.clone_from(&self.progress);
            self.is_recorded = true;
            (self.partition.clone(), self.progress.clone())
        })
    }

    pub fn rewind(&mut self) {
        self.buffer.rewind(self.sealed.next);
        self.progress.clone_from(&self.sealed);
    }
}
