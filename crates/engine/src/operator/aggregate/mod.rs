//! `aggregate`: groups events, with or without windows, or groups the rows of a table.
//!
//! Each record becomes a `Contribution`. That happens here or, if the records must be repartitioned first, in
//! [`Combine`] for events and in [`RowContributor`] for rows. The `WindowStrategy` for the kind of window adds the
//! contribution to its groups, and closes those groups as the watermark passes.
//!
//! - A record touches a bounded number of keys, apart from those of the results that it causes. No stored value grows
//!   with the number of records.
//! - What is stored for a window is the same under any `grace`, `emit` and `ttl`, or is converted as the step runs. So
//!   these options can be edited without losing state.
//! - A window's state is deleted once no result can need it, and a closed window stays closed.

mod codec;
mod combine;
mod contribution;
mod expiry;
mod field_history;
mod group;
mod groups;
mod handover;
mod queryable;
mod results;
mod rows;
mod spec;
mod summary;
mod unwindowed;
mod window;

use std::sync::Arc;

pub use combine::Combine;
pub use rows::RowContributor;
pub use spec::{AggregateSpec, FieldSource, Grouping};
pub use summary::CompiledCall;
pub use window::{Grid, Window};

use super::backfill::Backfill;
use super::handover::MovableState;
use super::queryable::QueryableState;
use super::{Advance, KeyUse, Needs, Operator, OperatorContext, OperatorError, Port, Record, Rescannable};
use crate::state::{CacheSlot, State, StateError};
use anabranch_types::Millis;
use contribution::Contribution;
use field_history::FieldHistory;
use groups::Groups;
use handover::MovedGroup;
use summary::{collect_garbage, count_arrivals};
use unwindowed::Unwindowed;
use window::{Fixed, Sessions, Sliding};

/// The port for events that are already partitioned by their group.
pub const EVENTS: Port = Port(0);
/// The port for what [`Combine`] sends.
pub const CONTRIBUTIONS: Port = Port(1);
/// The port for what [`RowContributor`] sends.
pub const CHANGES: Port = Port(2);

const DAMAGED: &str = "the repartition record is damaged";

/// How the groups of one kind of window are stored and closed.
trait WindowStrategy {
    fn open(&mut self, state: &mut State) -> Result<(), StateError>;

    /// Adds `next` to all its open windows, or on an error to none. `record` is reported if `next` is late.
    fn add(
        &mut self,
        groups: &mut Groups,
        next: &Contribution,
        record: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError>;

    /// Closes the windows, or expires the groups, that the watermark has passed.
    fn advance(&mut self, groups: &mut Groups, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError>;

    /// Deletes the group in `slot`, whose newest record is at `time`, and its row.
    fn remove(
        &mut self,
        groups: &mut Groups,
        slot: CacheSlot,
        time: Millis,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError>;

    /// Adds state that a handover has moved from another key. Such state is never late or refused.
    fn merge_in(
        &mut self,
        groups: &mut Groups,
        moved: &MovedGroup<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError>;

    /// A lower bound on the times of the open windows' final results.
    fn earliest_final(&mut self, state: &mut State) -> Result<Option<Millis>, StateError>;
}

#[derive(Clone)]
enum WindowKind {
    Unwindowed(Unwindowed),
    Fixed(Fixed),
    Sessions(Sessions),
    Sliding(Sliding),
}

impl WindowKind {
    #[inline]
    fn strategy(&mut self) -> &mut dyn WindowStrategy {
        match self {
            Self::Unwindowed(strategy) => strategy,
            Self::Fixed(strategy) => strategy,
            Self::Sessions(strategy) => strategy,
            Self::Sliding(strategy) => strategy,
        }
    }
}

/// The operator that holds an aggregate's groups.
#[derive(Clone)]
pub struct Aggregate {
    groups: Groups,
    kind: WindowKind,
    counts_arrivals: bool,
    /// The watermark passed on. It stands still while updates are pending, or they would be late downstream.
    output_watermark: Millis,
    /// The contribution of the current record.
    next: Contribution,
    backfill: Backfill,
}

impl Aggregate {
    pub fn new(spec: Arc<AggregateSpec>) -> Self {
        let groups = Groups::new(spec.clone());
        let kind = match spec.window {
            None => WindowKind::Unwindowed(Unwindowed::new(&groups)),
            Some(Window::Fixed(ref grid)) => WindowKind::Fixed(Fixed::new(grid.clone(), spec.emits_updates)),
            Some(Window::Session { gap, grace }) => WindowKind::Sessions(Sessions::new(gap, grace)),
            Some(Window::Sliding { size, grace }) => WindowKind::Sliding(Sliding::new(size, grace)),
        };
        let (counts_arrivals, next) = (spec.counts_arrivals(), Contribution::new(&spec));
        Self { groups, kind, counts_arrivals, output_watermark: Millis::MIN, next, backfill: Backfill::default() }
    }

    #[inline]
    fn add_next(&mut self, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        if self.counts_arrivals {
            let earlier = count_arrivals(cx.state_mut(), self.next.summary.records)?;
            self.next.summary.shift_arrivals(&self.groups.spec.calls, earlier);
        }
        self.kind.strategy().add(&mut self.groups, &self.next, record, cx)
    }

    /// Backfills the existing rows into new steps. Returns false if the slice's quota ran out.
    #[cold]
    fn backfill_new_steps(&mut self, cx: &mut OperatorContext<'_>) -> Result<bool, OperatorError> {
        self.flush(cx)?;
        self.backfill.run(cx, |stored, cx| match &mut self.kind {
            WindowKind::Sliding(sliding) => sliding.emit_again(&mut self.groups, stored, cx),
            _ => self.groups.emit_again(stored, cx),
        })
    }

    fn has_pending(&self) -> bool {
        self.groups.has_pending() || matches!(&self.kind, WindowKind::Sliding(sliding) if sliding.has_pending())
    }
}

impl Rescannable for Aggregate {
    fn row_tag(&self) -> u8 {
        codec::GROUPS
    }

    fn needs_flush(&self) -> bool {
        matches!(&self.kind, WindowKind::Sliding(sliding) if sliding.has_pending())
    }

    fn resend(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        match &mut self.kind {
            WindowKind::Sliding(sliding) => sliding.emit_again(&mut self.groups, stored, cx),
            _ => self.groups.resend(stored, cx),
        }
    }
}

impl Operator for Aggregate {
    fn prepare(&mut self, after: Needs) -> Needs {
        let spec = &self.groups.spec;
        Needs { fields: spec.reads(), time: after.time || spec.uses_time(), placement: true }
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.groups.field_history = FieldHistory::open(&self.groups.spec.calls, cx.state_mut())?;
        self.backfill = Backfill::open(codec::GROUPS, cx)?;
        Ok(self.kind.strategy().open(cx.state_mut())?)
    }

    fn movable(&mut self) -> Option<&mut dyn MovableState> {
        Some(self)
    }

    fn rescannable(&mut self) -> Option<&mut dyn Rescannable> {
        Some(self)
    }

    fn queryable(&self) -> Option<&dyn QueryableState> {
        Some(self)
    }

    fn key_use(&self) -> KeyUse<'_> {
        match &self.kind {
            WindowKind::Unwindowed(_) => KeyUse::Finds(&[codec::GROUPS]),
            WindowKind::Fixed(fixed) => fixed.last_prefix().map_or(KeyUse::Other, KeyUse::Finds),
            WindowKind::Sessions(_) | WindowKind::Sliding(_) => KeyUse::Other,
        }
    }

    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        match (port, &mut self.kind) {
            (EVENTS, _) if self.next.read(&self.groups.spec, record, cx)? => self.add_next(record, cx),
            (EVENTS, _) => Ok(()),
            (CHANGES, WindowKind::Unwindowed(strategy)) => strategy.change(&mut self.groups, record, cx),
            _ => {
                let seen = self.next.decode(&self.groups.spec, record).ok_or_else(|| cx.stop(DAMAGED))?;
                match self.add_next(&seen, cx) {
                    Err(OperatorError::Record(error)) => cx.reject(&seen, &error),
                    outcome => outcome,
                }
            }
        }
    }

    fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        if self.backfill.is_due() && !self.backfill_new_steps(cx)? {
            return Ok(Advance { output_watermark: self.output_watermark, done: false });
        }
        // Free pages first. Otherwise closing windows could use up every slice's quota, and garbage would pile up.
        collect_garbage(cx)?;
        let advance = self.kind.strategy().advance(&mut self.groups, cx)?;
        if !self.has_pending() {
            self.output_watermark = advance.output_watermark;
        }
        Ok(Advance { output_watermark: self.output_watermark, done: collect_garbage(cx)? && advance.done })
    }

    fn open_work(&mut self, cx: &mut OperatorContext<'_>) -> Result<Option<(Millis, Option<Millis>)>, OperatorError> {
        let WindowKind::Sessions(sessions) = &mut self.kind else { return Ok(None) };
        Ok(Some((sessions.open_from(cx.state_mut())?, None)))
    }

    fn earliest_result(&mut self, cx: &mut OperatorContext<'_>) -> Result<Option<Millis>, OperatorError> {
        if self.groups.spec.emits_updates {
            return Ok(self.has_pending().then_some(self.output_watermark));
        }
        Ok(self.kind.strategy().earliest_final(cx.state_mut())?)
    }

    fn flush(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        match &mut self.kind {
            WindowKind::Sliding(sliding) => sliding.flush(&mut self.groups, cx),
            _ => self.groups.flush(cx),
        }
    }
}
