//! The watermarks that an input gives the graph's entries, and the detection of idle partitions.
//!
//! A source partition is **idle** once it has been read to its end and has had no record for `idle_after`. An idle
//! partition no longer holds back the watermarks of the others. With `advance_when_idle`, its watermark also follows
//! the wall clock.

use super::{InputPartition, Reading};
use crate::operator::{Graph, NodeId};
use crate::plan::EntryPoint;
use anabranch_types::{Millis, Name, TaskId, Watermark};

/// How often a watermark that follows the wall clock is moved on.
const DRIFT_INTERVAL_MS: Millis = 500;

/// Tracks by the wall clock whether a source's partition is idle. None of this is committed, so a task's new owner
/// waits the full `idle_after` again.
#[derive(Default)]
pub struct IdleTracker {
    /// When its last record was read, or the task started.
    active_at: Millis,
    idle: Option<Idle>,
    /// No record will ever be fed again.
    ended: bool,
}

#[derive(Clone, Copy)]
struct Idle {
    /// The watermark when the partition fell idle.
    base: Millis,
    observed_at: Millis,
}

impl IdleTracker {
    pub fn note_activity(&mut self, now: Millis) {
        (self.active_at, self.idle) = (now, None);
    }
}

impl InputPartition {
    pub fn end(&mut self) {
        self.idle_tracker.ended = true;
    }

    /// When the partition falls idle, or fell idle, unless a record comes first.
    fn idle_at(&self) -> Option<Millis> {
        let EntryPoint::Source { source, .. } = &self.entry_point else { return None };
        let idle_at = self.idle_tracker.active_at.saturating_add(source.idle_after);
        let is_silent = match &self.schedule {
            Some(schedule) => schedule.due(self.progress.next).is_none_or(|due| due > idle_at),
            None => self.buffer.is_at_end(),
        };
        (is_silent && self.lift.is_none()).then_some(idle_at)
    }

    /// The wall-clock time at which the input's watermark will change even if no record is read.
    pub fn tick_at(&self) -> Option<Millis> {
        match (self.idle_tracker.idle, &self.entry_point) {
            _ if self.reading == Reading::Paused => None,
            (None, _) => self.idle_at(),
            (Some(idle), EntryPoint::Source { source, .. }) if source.advance_when_idle && idle.base != Millis::MIN => {
                Some(idle.observed_at + DRIFT_INTERVAL_MS)
            }
            _ => None,
        }
    }

    pub fn update_idleness(&mut self, now: Millis, graph: &Graph) {
        let EntryPoint::Source { entry, .. } = &self.entry_point else { return };
        if self.reading == Reading::Paused {
            return;
        }
        let is_idle = self.idle_at().is_some_and(|at| at <= now) && self.readable_at().is_none_or(|at| at > now);
        if is_idle && let Some(time) = self.progress.timestamps.highest_ahead.take() {
            // This event time was held back as suspiciously far ahead. No record has followed that could show it to be
            // wrong, and the wall clock has passed it.
            self.progress.watermark = self.progress.watermark.max(Some(time));
        }
        // The entry's watermark is the higher one if it followed the wall clock during earlier idleness.
        let base = || self.progress.watermark.unwrap_or(Millis::MIN).max(graph.watermark(*entry).time);
        self.idle_tracker.idle = is_idle
            .then(|| Idle { base: self.idle_tracker.idle.map_or_else(base, |idle| idle.base), observed_at: now });
    }

    /// Whether each of its watermarks is idle.
    pub fn idleness(&self) -> impl Iterator<Item = bool> {
        let own = self.is_source().then_some(self.idle_tracker.idle.is_some());
        self.progress.upstream.iter().flatten().map(|watermark| watermark.idle).chain(own)
    }

    /// This input's share in the watermark of the node `entry`. While the task `is_waking`, no watermark counts as
    /// idle.
    pub fn watermark_of(&self, entry: NodeId, is_waking: bool) -> Watermark {
        let counted = |watermark: Watermark| Watermark { idle: watermark.idle && !is_waking, ..watermark };
        let source = match &self.entry_point {
            EntryPoint::Source { entry: own, source } if *own == entry => source,
            _ => {
                return self
                    .senders_to(entry)
                    .map(|(_, _, watermark)| counted(watermark))
                    .fold(Watermark::ABSENT, Watermark::merge);
            }
        };
        counted(match self.idle_tracker.idle {
            _ if self.idle_tracker.ended && !self.buffer.has_unread() => Watermark::END,
            Some(Idle { base, observed_at }) if source.advance_when_idle && base != Millis::MIN => {
                let drift = observed_at - self.idle_tracker.active_at - source.idle_after;
                Watermark::new(base.saturating_add(drift).min(Watermark::END.time - 1), true)
            }
            idle => {
                let lift = self.lift.filter(|_| self.has_followed() || self.is_exhausted_table());
                Watermark::new(self.progress.watermark.max(lift).unwrap_or(Millis::MIN), idle.is_some())
            }
        })
    }

    /// Whether it is a table that the followed version lacks, and has been read to its end.
    fn is_exhausted_table(&self) -> bool {
        self.reading == Reading::Freely && self.buffer.is_at_end()
    }

    /// B2: the time to which this input would hold `entry` if no partition were ever idle. If the topology's watermarks
    /// `may_drift` with the wall clock, that of an idle sender proves nothing.
    pub fn watermark_without_idleness(&self, entry: NodeId, may_drift: bool) -> Millis {
        if matches!(&self.entry_point, EntryPoint::Source { entry: own, .. } if *own == entry) {
            return self.progress.watermark.unwrap_or(Millis::MIN);
        }
        let time = |watermark: Watermark| if watermark.idle && may_drift { Millis::MIN } else { watermark.time };
        self.senders_to(entry).map(|(_, _, watermark)| time(watermark)).min().unwrap_or(Millis::MAX)
    }

    /// Its watermark and its partition, if it is a source's and not idle.
    pub fn source_watermark(&self) -> Option<(Millis, String)> {
        let EntryPoint::Source { entry, .. } = &self.entry_point else { return None };
        let watermark = self.watermark_of(*entry, false);
        (!watermark.idle).then(|| (watermark.time, self.partition.to_string()))
    }

    /// For status: the lowest time to which this input holds `entry` back, and the partition or upstream task
    /// responsible.
    pub fn holder_of(&self, entry: NodeId, topology: &Name) -> Option<(Millis, String)> {
        if self.is_source() {
            let watermark = self.watermark_of(entry, false);
            return (!watermark.idle).then(|| (watermark.time, self.partition.to_string()));
        }
        let holders =
            self.senders_to(entry).filter_map(|(stage, task, watermark)| Some((watermark.holds_to()?, stage, task)));
        let (time, stage, partition) = holders.min_by_key(|(time, ..)| *time)?;
        Some((time, format!("task {}", TaskId { topology: topology.clone(), stage: stage.clone(), partition })))
    }

    /// The stage, partition and last watermark of each upstream task that writes to `entry`.
    fn senders_to(&self, entry: NodeId) -> impl Iterator<Item = (&Name, u32, Watermark)> {
        let ports =
            self.entry_point.ports().iter().zip(&self.progress.upstream).filter(move |(port, _)| port.entry == entry);
        ports.flat_map(|(port, watermarks)| {
            (0..).zip(watermarks).map(|(task, watermark)| (&port.sender, task, *watermark))
        })
    }
}
