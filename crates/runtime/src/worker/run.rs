//! An active task that has started: its fetches, its open epoch, and a change of revision.

use tokio::time::Instant;

use super::backlog::Backlog;
use super::context::Context;
use super::intake::{Turn, Turns};
use super::jobs::{Done, Job, Topics};
use super::opening;
use super::restore::Restore;
use super::schemas::SchemaFetch;
use super::snapshots;
use crate::board::{Order, Span};
use crate::progress::first_read;
use anabranch_engine::task::{Failure, InputKind, Resume, Snapshot, Task, TaskInput};
use anabranch_log::{Fetch, Result, TopicSpec};
use anabranch_types::batch::Chunk;
use anabranch_types::{Millis, Offset, Partition, Progress, StageLayout, Topic, TopicInfo};

pub struct Run {
    pub task: Task,
    /// The orders that the task's logic is from.
    pub order: Order,
    pub schemas: SchemaFetch,
    topics: Topics,
    inputs: Vec<Feed>,
    /// Finds the topics of the next revision.
    describing: Option<Job>,
    /// Finds the topic that a record picked.
    probing: Option<Job>,
    /// Takes a snapshot of the partitions that the task merges.
    observing: Option<Job>,
    pub backlog: Backlog,
    /// Where it began to read the topics in which it had no progress. These go with its first epoch.
    pub first_reads: Vec<(Partition, Progress)>,
}

struct Feed {
    input: TaskInput,
    /// A fetch, and where from.
    job: Option<(Job, Offset)>,
    /// The last fetch was cut short by its size, so more is sure to follow.
    has_backlog: bool,
    turns: Turns,
    committed: Offset,
    /// As of the last fetch.
    end: Offset,
}

impl Run {
    /// Starts `task`, with one `Resume` for each input.
    pub fn start(mut task: Task, resumes: Vec<Resume>, order: Order, topics: Topics, now: Millis) -> Self {
        let (mut inputs, mut first_reads) = (Vec::new(), Vec::new());
        for (input, resume) in task.inputs().into_iter().zip(&resumes) {
            let committed = match resume {
                Resume::Committed(progress) => progress.next,
                Resume::Fresh(start) => {
                    first_reads.extend(first_read(&input.partition, *start).filter(|_| input.kind == InputKind::Topic));
                    *start
                }
            };
            inputs.push(Feed {
                input,
                job: None,
                has_backlog: false,
                turns: Turns::default(),
                committed,
                end: committed,
            });
        }
        task.start(resumes, now);
        Self {
            task,
            order,
            schemas: SchemaFetch::default(),
            topics,
            inputs,
            describing: None,
            probing: None,
            observing: None,
            backlog: Backlog::default(),
            first_reads,
        }
    }

    /// Turns to the revision in `order`: at once if that needs no new topic or retention.
    pub fn revise(&mut self, order: &Order, cx: &mut Context<'_>) -> std::result::Result<(), Failure> {
        self.describing = None;
        if order.plan.revision() == self.order.plan.revision() {
            return Ok(());
        }
        let (sources, made) = opening::topics_of(cx.node, order);
        let is_met = |spec: &TopicSpec| {
            self.topics
                .get(&spec.topic)
                .is_some_and(|info| spec.retention.is_none() || spec.retention == info.retention)
        };
        if made.iter().all(is_met) {
            return self.swap(order, self.topics.clone(), cx.now);
        }
        let described = opening::describe(cx.node.clone(), sources, made);
        self.describing = Some(cx.start(async { Done::Described(described.await) }));
        Ok(())
    }

    pub fn swap(&mut self, order: &Order, topics: Topics, now: Millis) -> std::result::Result<(), Failure> {
        self.task.swap(order.plan.clone(), &topics, now)?;
        (self.order, self.topics, self.describing) = (order.clone(), topics, None);
        self.observing = None;
        // The open epoch is lost, so edits in quick succession must not find long ones.
        self.backlog = Backlog::default();
        Ok(())
    }

    /// Turns into a copy that follows, with the same state. Only when all that it did is committed.
    pub fn stand_by(self) -> std::result::Result<Restore, Failure> {
        let Self { mut task, topics, .. } = self;
        task.stand_by(&topics)?;
        Ok(Restore::new(task, topics))
    }

    /// No record may meet the old revision once the new one is known.
    pub fn is_revising(&self) -> bool {
        self.describing.is_some()
    }

    /// Starts a fetch for each input that has room.
    pub fn fetch(&mut self, order: &Order, cx: &mut Context<'_>) {
        for (at, feed) in self.inputs.iter_mut().enumerate() {
            // A task that has gone back has no use for the fetch that is under way.
            let is_new = |from: &Offset| feed.job.as_ref().is_none_or(|(_, asked)| asked != from);
            let Some(from) = self.task.wanted(at).filter(|from| is_new(from) && may_read(&feed.input, order, cx))
            else {
                continue;
            };
            let (partition, wait) = (feed.input.partition.clone(), self.task.knows_end(at));
            let id = self.topics.get(&partition.topic).map(|info| info.id);
            let spot = id.filter(|_| feed.has_backlog && wait).map(|id| (id, partition.clone(), from));
            let chunk =
                opening::fetch_input(cx.node.clone(), Fetch { partition, from, max_bytes: cx.fetch_bytes, wait });
            let intake = (feed.has_backlog || !wait).then(|| cx.intake.clone());
            let job = cx.start(async move {
                let (chunk, turn) = match (intake, spot) {
                    (Some(intake), Some(spot)) => intake.share(spot, chunk).await,
                    (Some(intake), None) => intake.in_turn(chunk).await,
                    (None, _) => (chunk.await, Turn::default()),
                };
                Done::Fetched(at, chunk, turn)
            });
            feed.job = Some((job, from));
        }
    }

    pub fn fetched(&mut self, at: usize, chunk: Result<Chunk>, turn: Turn, cx: &Context<'_>) -> Result<()> {
        let (feed, chunk) = (&mut self.inputs[at], chunk?);
        (feed.job, feed.has_backlog, feed.end) = (None, cx.is_cut_short(&chunk), chunk.end);
        feed.turns.hold(chunk.next, turn);
        if feed.input.kind == InputKind::Repartition {
            self.backlog
                .note_received(chunk.size_bytes(), self.order.grant.sizing.tasks_of(&self.order.grant.id.stage));
        }
        self.task.feed(at, chunk, cx.now);
        Ok(())
    }

    pub fn review_turns(&mut self, is_reading: bool) {
        for (at, feed) in self.inputs.iter_mut().enumerate() {
            feed.turns.review(self.task.position(at), is_reading);
        }
    }

    /// Asks after the topic that the task waits to hear of, if there is one.
    pub fn probe(&mut self, cx: &mut Context<'_>) {
        if let Some(topic) = self.task.unknown_topic().filter(|_| self.probing.is_none()).cloned() {
            let info = opening::probe(cx.node.clone(), topic.clone());
            self.probing = Some(cx.start(async { Done::Probed(topic, info.await) }));
        }
    }

    pub fn probed(&mut self, topic: Topic, info: Result<Option<TopicInfo>>, now: Millis) -> Result<()> {
        self.probing = None;
        info.map(|info| self.task.learn_topic(topic, info, now))
    }

    /// Starts a snapshot if the task needs one now. Otherwise gives the wall-clock time at which it will.
    pub fn observe(&mut self, cx: &mut Context<'_>) -> Option<Millis> {
        let due_at = self.task.snapshot_due_at().filter(|_| self.observing.is_none())?;
        if due_at > cx.now {
            return Some(due_at);
        }
        let taken = snapshots::take(cx.node.clone(), self.task.id().topology.clone(), self.task.watched().clone());
        self.observing = Some(cx.start(async { Done::Observed(taken.await) }));
        None
    }

    pub fn observed(&mut self, snapshot: Option<Snapshot>, now: Millis) {
        self.observing = None;
        self.task.observe(snapshot, now);
    }

    /// Notes the progress that was committed in `input`, and gives its kind if it is one of the task's.
    pub fn committed(&mut self, input: &Partition, next: Offset) -> Option<InputKind> {
        let feed = self.inputs.iter_mut().find(|feed| feed.input.partition == *input)?;
        feed.committed = next;
        Some(feed.input.kind)
    }

    pub fn spans(&self) -> Vec<Span> {
        let span = |feed: &Feed| Span {
            partition: feed.input.partition.clone(),
            committed: feed.committed,
            end: feed.end,
            is_made_anew: false,
            waiting: 0,
        };
        self.inputs.iter().map(span).collect()
    }

    /// When the open epoch should be sealed, if there is one.
    pub fn seal_at(&mut self, may_work: bool, now: Millis) -> Option<Instant> {
        if !self.task.has_unsealed() {
            self.backlog.note_empty();
            return None;
        }
        let has_stopped = self.task.failure().is_some() || self.task.awaited().is_some() || self.task.awaits_seal();
        let has_more = self.inputs.iter().any(|feed| feed.has_backlog) || self.task.is_ready(now);
        let at = self.backlog.seal_at(has_more && !has_stopped, self.task.merges());
        Some(if may_work && !has_stopped { at } else { at.min(Instant::now()) })
    }
}

/// A stage that drains must not refill what is being drained. One that only empties a queue reads nothing.
fn may_read(input: &TaskInput, order: &Order, cx: &Context<'_>) -> bool {
    let (id, names) = (&order.grant.id, cx.node.config.topics());
    order.grant.drains.as_ref().is_none_or(|dropped| {
        let empties_topic = |stage: &StageLayout| stage.repartitions().any(|id| dropped.contains(id));
        order
            .plan
            .layout()
            .stages
            .get(&id.stage)
            .is_some_and(|stage| empties_topic(stage) && stage.feeds.is_disjoint(dropped))
            || dropped.iter().any(|step| names.repartition(&id.topology, step) == input.partition.topic)
    })
}
