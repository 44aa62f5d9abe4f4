//! Event-time order across partitions, for the steps whose result depends on the order of their records.
//!
//! Records wait in front of such a step (see [`Reorder`](crate::operator::Reorder)) for as long as another partition
//! has unread records that could come before them. A task cannot learn that from its own input: an upstream task that
//! has failed or is parked sends nothing, and its last message may be out of date.
//!
//! So the task asks its caller for a [`LogSnapshot`], which shows where each partition ends and how far the topology
//! has committed it. A silent partition then costs no messages, and delays records by no more than one snapshot takes.
//! An input that leads to such a step is only read up to the end that the last snapshot saw.

mod catch_up;
mod lead;
mod merge;
mod rebuild;
mod setup;
mod snapshot;

use std::collections::BTreeSet;
use std::sync::Arc;

pub(super) use catch_up::partition_behind;
pub use snapshot::{LogSnapshot, WatchedPartition};

use super::Task;
use anabranch_types::{Millis, Name, Offset, OrderKey, Partition};
use catch_up::MergedPartitions;
use lead::{LeadLimiter, MAX_LEAD_BYTES};
use merge::ReleaseTracker;

/// The pause between two snapshots while records wait. It doubles while nothing changes.
const FIRST_PAUSE_MS: Millis = 4;
const MAX_PAUSE_MS: Millis = 250;
/// The least pause while the task has other work, and so does not depend on the answer.
const BUSY_PAUSE_MS: Millis = 50;
/// A partition that holds records back for this long without moving is reported as stalled.
const STALLED_MS: Millis = 1000;

/// What a task knows of the other partitions, for all its reorder queues.
pub struct EventTimeOrdering {
    watched: Arc<[WatchedPartition]>,
    /// One for each step of this task that merges several partitions.
    merges: Vec<ReleaseTracker>,
    /// One for each source partition of this task that is merged with others, here or downstream.
    leads: Vec<LeadLimiter>,
    loads: Vec<QueuedTableLoad>,
    merged: MergedPartitions,
    max_lead_bytes: usize,
    last: Option<LogSnapshot>,
    /// When the last snapshot came, or failed to.
    answered_at: Millis,
    has_failed: bool,
    pause: Millis,
    /// For each merge, since when the partition that it waits for has not moved.
    unmoved_since: Vec<Millis>,
    /// While the layout is on its way out: the steps that must take all the records that wait for them.
    drained_steps: Option<BTreeSet<Name>>,
}

/// An input whose records pass a queue on their way to a table that is looked up.
struct QueuedTableLoad {
    input: usize,
    state: usize,
    /// None until the input is loaded. Then a key above every record that was in the queue, and `OrderKey::FIRST` once
    /// those records have left.
    highest: Option<OrderKey>,
}

/// The records that wait for one step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepQueue {
    pub step: Name,
    pub waiting: u64,
    /// The partition whose unread records they wait for.
    pub waits_for: Option<Partition>,
    /// Whether that partition's progress has not moved for a while.
    pub is_stalled: bool,
}

impl Default for EventTimeOrdering {
    fn default() -> Self {
        let (watched, merges, leads, loads, merged, unmoved_since) = Default::default();
        Self {
            watched,
            merges,
            leads,
            loads,
            merged,
            unmoved_since,
            max_lead_bytes: MAX_LEAD_BYTES,
            last: None,
            answered_at: Millis::MIN,
            has_failed: false,
            pause: FIRST_PAUSE_MS,
            drained_steps: None,
        }
    }
}

impl EventTimeOrdering {
    pub fn seal(&mut self) {
        self.merges.iter_mut().for_each(ReleaseTracker::seal);
    }

    /// Cuts the pause before the next snapshot short, because the same snapshot may now release more.
    pub fn ask_again_soon(&mut self) {
        self.pause = FIRST_PAUSE_MS;
    }

    pub fn rewind(&mut self) {
        self.merges.iter_mut().for_each(ReleaseTracker::rewind);
        self.leads.iter_mut().for_each(LeadLimiter::rewind);
        self.loads.iter_mut().for_each(|load| load.highest = None);
    }
}

impl Task {
    /// The partitions that a [`LogSnapshot`] must cover. They change with the plan.
    pub fn watched(&self) -> &Arc<[WatchedPartition]> {
        &self.ordering.watched
    }

    /// The wall-clock time from which the task needs a new snapshot, if it needs one. It may be long past.
    pub fn snapshot_due_at(&self) -> Option<Millis> {
        let ordering = &self.ordering;
        if ordering.watched.is_empty() || ordering.drained_steps.is_some() || !self.is_running() {
            return None;
        }
        let seen_end = |watched: usize| ordering.last.as_ref().map_or(Offset(0), |last| last.ends[watched]);
        let has_news = ordering.merges.iter().flat_map(|merge| &merge.local).any(|local| {
            let input = &self.inputs[local.input];
            input.readable_at().is_some() && input.progress.next >= seen_end(local.watched)
        });
        let is_far_ahead = ordering.leads.iter().any(|lead| lead.bytes() > ordering.max_lead_bytes / 2);
        let is_catching_up = self.shared.is_switching() && ordering.merged.is_pending();
        let pause = match () {
            // Fetched records wait for a snapshot that covers them, so ask at once. The pause is only above zero if the
            // last snapshot changed nothing, which prevents a busy loop.
            () if has_news && !ordering.has_failed => ordering.pause - FIRST_PAUSE_MS,
            () if !(has_news || is_far_ahead || is_catching_up || self.has_waiting()) => return None,
            () if self.is_ready(self.shared.now) => ordering.pause.max(BUSY_PAUSE_MS),
            () => ordering.pause,
        };
        Some(ordering.answered_at.saturating_add(pause))
    }

    /// Takes a snapshot of [`Task::watched`], or None if the log gave none. Returns true if that changes nothing.
    pub fn observe(&mut self, snapshot: Option<LogSnapshot>, now: Millis) -> bool {
        snapshot.iter().for_each(|snapshot| self.observe_catch_up(snapshot));
        let limited = snapshot.as_ref().and_then(|snapshot| self.limit_snapshot(snapshot));
        let Self { ordering, inputs, shared, stage, .. } = self;
        let is_same = snapshot.is_none() || snapshot == ordering.last;
        ordering.pause = if is_same { (2 * ordering.pause).min(MAX_PAUSE_MS) } else { FIRST_PAUSE_MS };
        (ordering.answered_at, ordering.has_failed, shared.now) = (now, snapshot.is_none(), now);
        let Some(snapshot) = snapshot else { return is_same };

        let position = |input: usize| inputs[input].progress.next;
        ordering.unmoved_since.resize(ordering.merges.len(), now);
        for (merge, since) in ordering.merges.iter_mut().zip(&mut ordering.unmoved_since) {
            let waited_for = merge.waits_for;
            let seen = limited.as_ref().and_then(|limited| limited.for_queue(&stage.states[merge.state], shared));
            merge.observe(seen.unwrap_or(&snapshot), &ordering.watched, &shared.reorders[merge.state], position);
            let is_unmoved =
                |at: usize| ordering.last.as_ref().is_some_and(|last| last.progress[at] == snapshot.progress[at]);
            if merge.waits_for != waited_for || !merge.waits_for.is_some_and(is_unmoved) {
                *since = now;
            }
            self.has_due_work |= merge.due(position).is_some();
        }
        let readable = limited.as_ref().map_or(&snapshot, |limited| &limited.readable);
        ordering.leads.iter_mut().for_each(|lead| lead.observe(readable, &ordering.watched));
        ordering.last = Some(snapshot);
        is_same
    }

    /// Prepares for another layout. Sources stop meanwhile, so no queue can wait for them. The queues of the
    /// `drained_steps` release all their records, and the other queues keep theirs in state for the next layout.
    pub fn drain(&mut self, drained_steps: Option<&BTreeSet<Name>>) {
        if self.ordering.drained_steps.as_ref() != drained_steps {
            self.ordering.drained_steps = drained_steps.cloned();
            self.has_due_work |= !self.ordering.merges.is_empty();
        }
    }

    /// Sets how much a source partition may send past the slowest that it is merged with.
    pub fn set_max_lead_bytes(&mut self, bytes: usize) {
        self.ordering.max_lead_bytes = bytes;
    }

    /// Whether records or a watermark wait for other partitions.
    pub(super) fn has_waiting(&self) -> bool {
        self.ordering.merges.iter().any(|merge| self.shared.reorders[merge.state].first_blocked.is_some())
    }

    /// Whether the last snapshot changed nothing, so that only other tasks can end the wait.
    pub(super) fn is_snapshot_unchanged(&self) -> bool {
        self.ordering.pause > FIRST_PAUSE_MS
    }

    /// The offset before which `input` must stop for now, if there is one.
    pub(super) fn stop_of(&self, input: usize) -> Option<Offset> {
        let ordering = &self.ordering;
        let is_ahead = ordering.leads.iter().any(|lead| lead.input == input && lead.bytes() >= ordering.max_lead_bytes);
        let stops = ordering.merges.iter().filter_map(|merge| {
            let local = merge.local.iter().find(|local| local.input == input)?;
            let seen_end = ordering.last.as_ref().map_or(Offset(0), |last| last.ends[local.watched]);
            Some(merge.stop_of(input).unwrap_or(seen_end))
        });
        let stop = if is_ahead { Some(self.inputs[input].progress.next) } else { stops.min() };
        // An input that is being loaded is never stopped. The partitions that it would wait for may themselves be
        // waiting for its table, which would be a deadlock.
        stop.filter(|_| ordering.drained_steps.is_none() && !self.is_being_loaded(input))
    }

    /// Notes that reading `input` has produced `bytes`.
    pub(super) fn note_produced(&mut self, input: usize, bytes: usize) {
        let EventTimeOrdering { leads, max_lead_bytes, .. } = &mut self.ordering;
        if let Some(lead) = leads.iter_mut().find(|lead| lead.input == input) {
            let own = &self.inputs[input];
            lead.add(snapshot::next_key(&own.progress, lead.rank, own.partition()), bytes, *max_lead_bytes);
            // Other tasks only see committed progress, so this position must be sealed before they can catch up with
            // it.
            self.awaits_seal |= lead.bytes() >= *max_lead_bytes;
        }
    }

    /// Tells each queue which records may leave. Returns, for each, how many bounds that uses.
    pub(super) fn set_limits(&mut self) -> Vec<usize> {
        let Self { ordering, inputs, shared, stage, .. } = self;
        let set = |merge: &ReleaseTracker| {
            let is_drained = ordering.drained_steps.as_ref().map(|steps| steps.contains(&stage.states[merge.state]));
            let (count, limit) = match is_drained {
                None => merge.due(|input| inputs[input].progress.next).unzip(),
                Some(is_drained) => {
                    let is_read = |input: &usize| inputs[*input].readable_at().is_none();
                    let has_all = merge.local.iter().all(|local| local.is_source || is_read(&local.input));
                    (None, (is_drained && has_all).then_some(OrderKey::LAST))
                }
            };
            shared.reorders[merge.state].limit = limit;
            count.unwrap_or(0)
        };
        ordering.merges.iter().map(set).collect()
    }

    /// Takes stock after an advance of the graph. `bounds` is what [`Self::set_limits`] returned before that advance.
    pub(super) fn note_released(&mut self, bounds: Vec<usize>) {
        let Self { ordering, inputs, shared, stage, graph, has_due_work, loading, .. } = self;
        // If the quota ran out, some released records may still be queued, so the same bounds apply again.
        if !*has_due_work {
            ordering.merges.iter_mut().zip(bounds).for_each(|(merge, count)| merge.use_up(count));
        }
        for load in ordering.loads.iter_mut().filter(|load| load.highest != Some(OrderKey::FIRST)) {
            let range = shared.reorders[load.state].range;
            if load.highest.is_none() && inputs[load.input].is_loaded() {
                load.highest = Some(range.map_or(OrderKey::FIRST, |(_, highest)| highest.next()));
            }
            if load.highest.is_some_and(|highest| range.is_none_or(|(first, _)| first >= highest)) {
                load.highest = Some(OrderKey::FIRST);
                loading.note_drained(load.input);
                *has_due_work = true;
            }
        }

        // Publish what the operators hold back. Other tasks read it from the progress of whichever input they watch, so
        // every input gets a copy.
        let held = stage.ordered_senders.iter().filter_map(|(id, node)| Some((id.clone(), graph.held(*node)?)));
        let waiting = stage.states.iter().cloned().zip(shared.reorders.iter().map(|queue| queue.waiting));
        let (held, waiting): (Vec<_>, Vec<_>) = (held.collect(), waiting.filter(|(_, count)| *count > 0).collect());
        for input in inputs {
            input.progress.held.clone_from(&held);
            input.progress.waiting.clone_from(&waiting);
        }
    }

    /// Whether `input` is loaded, and its records up to then have passed every reorder queue on their way to a table.
    ///
    /// A queue does not count if the input `waiting` leads to it too, because its records could be waiting for that
    /// very input.
    pub(super) fn has_loaded(&self, input: usize, waiting: Option<&anabranch_types::Input>) -> bool {
        let feeds = |load: &QueuedTableLoad| {
            let upstream = self.plan.upstreams().iter().find(|it| it.step == self.stage.states[load.state]);
            upstream
                .zip(waiting)
                .is_some_and(|(it, waiting)| it.remote.iter().chain([&it.local]).any(|level| level.contains(waiting)))
        };
        let mut loads = self.ordering.loads.iter().filter(|load| load.input == input);
        // While rows are derived anew no source is read, so waiting for more of one would never end.
        let is_rederiving = self.shared.duty.as_ref().is_some_and(|duty| duty.duty == anabranch_types::Duty::Rederive);
        (self.inputs[input].is_loaded() || is_rederiving && self.inputs[input].is_source())
            && loads.all(|load| load.highest == Some(OrderKey::FIRST) || feeds(load))
    }

    pub(super) fn queues(&self) -> Vec<StepQueue> {
        let EventTimeOrdering { merges, watched, unmoved_since, answered_at, .. } = &self.ordering;
        let describe = |(at, merge): (usize, &ReleaseTracker)| {
            let queue = &self.shared.reorders[merge.state];
            let waits_for =
                merge.waits_for.filter(|_| queue.first_blocked.is_some()).map(|at| watched[at].partition.clone());
            let is_unmoved =
                unmoved_since.get(at).is_some_and(|since| answered_at.saturating_sub(*since) >= STALLED_MS);
            let step = self.stage.states[merge.state].clone();
            StepQueue { step, waiting: queue.waiting, is_stalled: waits_for.is_some() && is_unmoved, waits_for }
        };
        merges.iter().enumerate().map(describe).collect()
    }
}
