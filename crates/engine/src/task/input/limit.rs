//! How far a rebuild lets an input be read.

use super::InputPartition;
use crate::operator::{NodeId, OperatorError};
use crate::plan::EntryPoint;
use anabranch_types::{CatchUp, Millis, Offset};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Reading {
    #[default]
    Freely,
    /// Not for now. Its idleness stays as it is meanwhile.
    Paused,
    /// The task has no use for its records.
    Never,
    /// Up to the offset `next` of the version that the task follows, and without the ranges which that has skipped.
    Until { next: Offset, skipped: Vec<(Offset, Offset)> },
    /// A source that the old version lacks has no offset to stop at, and any will do once it is loaded.
    UntilLoaded,
}

/// How far a paused source goes on, to catch up with the partitions that it is merged with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CatchUpGoal {
    pub watermark: Millis,
    /// The partition's end when the goal was set. Without it, a busy partition whose event time stays behind would never
    /// be done.
    pub end: Offset,
}

impl InputPartition {
    /// `lift` is given if the task follows another version. It is the least watermark of a source that has been read as
    /// far as it may be.
    pub fn set_reading(&mut self, reading: Reading, lift: Option<Millis>) {
        (self.reading, self.lift) = (reading, lift);
    }

    /// The goal that limits its reading now. A replay must get as far as the epoch that it repeats, and so has none.
    pub(super) fn present_goal(&self) -> Option<CatchUpGoal> {
        self.goal.filter(|_| self.limit.is_none())
    }

    pub(super) fn is_paused(&self) -> bool {
        self.reading == Reading::Paused && self.goal.is_none_or(|goal| self.progress.has_caught_up_to(goal.watermark))
    }

    /// Records in the progress that the goal is reached, if the input stands at the goal's end.
    pub fn note_end_of_goal(&mut self) {
        if let Some(goal) = self.goal.filter(|goal| self.progress.next >= goal.end) {
            self.progress.catch_up = self.progress.catch_up.max(Some(CatchUp::To(goal.watermark)));
        }
    }

    pub fn entry_point(&self) -> &EntryPoint {
        &self.entry_point
    }

    /// Whether it has been read as far as the version that the task follows.
    pub fn has_followed(&self) -> bool {
        match &self.reading {
            Reading::Freely | Reading::Paused => false,
            Reading::Never => true,
            Reading::Until { next, .. } => self.progress.next >= *next,
            Reading::UntilLoaded => self.has_read_first_end(),
        }
    }

    /// The entries to which it has yet to bring some record of `round`.
    pub fn entries_short_of(&self, round: u64) -> impl Iterator<Item = NodeId> {
        let source = match &self.entry_point {
            EntryPoint::Source { entry, .. } => (!self.has_followed()).then_some(*entry),
            EntryPoint::Repartition(_) => None,
        };
        let ports = self.entry_point.ports().iter().zip(&self.sender_counts).enumerate();
        let short = ports.filter(move |(port, (_, senders))| {
            let told = self.progress.followed.iter();
            told.filter(|(own, _, told)| usize::from(*own) == *port && *told == round).count() < **senders as usize
        });
        short.map(|(_, (port, _))| port.entry).chain(source)
    }

    /// B5: passes over the records that the followed version has skipped, if they come next. Returns the offset before
    /// which reading must then stop.
    pub(super) fn pass_over_skipped(&mut self) -> Result<Option<Offset>, OperatorError> {
        let Reading::Until { next: stop, skipped } = &self.reading else { return Ok(None) };
        let next = &mut self.progress.next;
        for (start, end) in skipped {
            if (*start..*end).contains(next) {
                self.buffer.read(&self.partition, next, *end, |_| Ok(true))?;
            }
            if *next < *end {
                return Ok(Some(*start.min(stop)));
            }
        }
        Ok(Some(*stop))
    }

    /// B5: records that `skip` has passed over the record at `offset`, so that a rebuild does too.
    pub fn note_skipped(&mut self, offset: Offset) {
        if !self.is_source() {
            return;
        }
        // Offsets have gaps, and a long run of skips must not take one range each in every later commit.
        let run_end = self.skipped_until.replace(offset.next());
        match self.progress.skipped.last_mut() {
            Some((_, end)) if *end == offset || Some(*end) == run_end => *end = offset.next(),
            _ => self.progress.skipped.push((offset, offset.next())),
        }
    }
}
