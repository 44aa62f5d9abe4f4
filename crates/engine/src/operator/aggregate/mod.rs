//! `aggregate`: groups events, with or without windows, or rows.
//!
//! Each record becomes a [`Contribution`]: here or, before a repartition, in [`Combine`] or [`Rows`]. A [`Keeper`] for
//! the kind of window adds that to its groups, and closes them as the watermark passes.
//!
//! - A record touches a bounded number of keys beside those of the results that it causes, and no stored value grows
//!   with the number of records.
//! - What is stored for a window is the same under any `grace`, `emit` and `ttl`, or is converted as the step runs.
//! - Whatever belongs to a window is deleted once no result can need it, and a closed window stays closed.

mod browse;
mod codec;
mod combine;
mod contribution;
mod eras;
mod expiry;
mod group;
mod groups;
mod moving;
mod results;
mod rows;
mod spec;
mod summary;
mod unwindowed;
mod window;

use std::sync::Arc;

pub use combine::Combine;
pub use rows::Rows;
pub use spec::{Grouping, Output, Spec};
pub use summary::Call;
pub use window::{Grid, Window};

use super::browse::Browse;
use super::handover::Movable;
use super::refill::Refill;
use super::{Advance, Context, Fault, KeyUse, Needs, Operator, Port, Record};
use crate::state::{Slot, State, StateError};
use anabranch_types::Millis;
use contribution::Contribution;
use eras::Eras;
use groups::Groups;
use moving::Moved;
use summary::{collect_garbage, count_arrivals};
use unwindowed::Unwindowed;
use window::{Fixed, Sessions, Sliding};

/// Takes events that are already placed by their group.
pub const EVENTS: Port = Port(0);
/// Takes what [`Combine`] sent.
pub const CONTRIBUTIONS: Port = Port(1);
/// Takes what [`Rows`] sent.
pub const CHANGES: Port = Port(2);

const DAMAGED: &str = "the repartition record is damaged";

/// Keeps the groups of one kind of window.
trait Keeper {
    fn open(&mut self, state: &mut State) -> Result<(), StateError>;

    /// Adds `next` to all its open windows, or to none. It came with `record`.
    fn add(
        &mut self,
        groups: &mut Groups,
        next: &Contribution,
        record: &Record<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Fault>;

    fn advance(&mut self, groups: &mut Groups, cx: &mut Context<'_>) -> Result<Advance, Fault>;

    /// Deletes the group in `slot`, whose newest record is at `time`, and its row.
    fn remove(&mut self, groups: &mut Groups, slot: Slot, time: Millis, cx: &mut Context<'_>) -> Result<(), Fault>;

    /// Adds what was stored under another key. It is never late or refused.
    fn merge_in(&mut self, groups: &mut Groups, moved: &Moved<'_>, cx: &mut Context<'_>) -> Result<(), Fault>;

    /// No open window has its final result before this time.
    fn earliest_final(&mut self, state: &mut State) -> Result<Option<Millis>, StateError>;
}

#[derive(Clone)]
enum Kind {
    Unwindowed(Unwindowed),
    Fixed(Fixed),
    Sessions(Sessions),
    Sliding(Sliding),
}

impl Kind {
    #[inline]
    fn keeper(&mut self) -> &mut dyn Keeper {
        match self {
            Self::Unwindowed(keeper) => keeper,
            Self::Fixed(keeper) => keeper,
            Self::Sessions(keeper) => keeper,
            Self::Sliding(keeper) => keeper,
        }
    }
}

#[derive(Clone)]
pub struct Aggregate {
    groups: Groups,
    kind: Kind,
    counts_arrivals: bool,
    /// The watermark passed on, which stands still while updates are pending.
    passed: Millis,
    /// That of the record at hand.
    next: Contribution,
    refill: Refill,
}

impl Aggregate {
    pub fn new(spec: Arc<Spec>) -> Self {
        let groups = Groups::new(spec.clone());
        let kind = match spec.window {
            None => Kind::Unwindowed(Unwindowed::new(&groups)),
            Some(Window::Fixed(ref grid)) => Kind::Fixed(Fixed::new(grid.clone(), spec.emits_updates)),
            Some(Window::Session { gap, grace }) => Kind::Sessions(Sessions::new(gap, grace)),
            Some(Window::Sliding { size, grace }) => Kind::Sliding(Sliding::new(size, grace)),
        };
        let (counts_arrivals, next) = (spec.counts_arrivals(), Contribution::new(&spec));
        Self { groups, kind, counts_arrivals, passed: Millis::MIN, next, refill: Refill::default() }
    }

    #[inline]
    fn add_next(&mut self, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        if self.counts_arrivals {
            let earlier = count_arrivals(cx.state_mut(), self.next.summary.records)?;
            self.next.summary.stamp(&self.groups.spec.calls, earlier);
        }
        self.kind.keeper().add(&mut self.groups, &self.next, record, cx)
    }

    /// Gives new steps the rows that there are. Returns false if the turns ran out.
    #[cold]
    fn fill_new_steps(&mut self, cx: &mut Context<'_>) -> Result<bool, Fault> {
        self.flush(cx)?;
        self.refill.run(cx, |stored, cx| match &mut self.kind {
            Kind::Sliding(sliding) => sliding.emit_again(&mut self.groups, stored, cx),
            _ => self.groups.emit_again(stored, cx),
        })
    }

    fn has_pending(&self) -> bool {
        self.groups.has_pending() || matches!(&self.kind, Kind::Sliding(sliding) if sliding.has_pending())
    }
}

impl Operator for Aggregate {
    fn prepare(&mut self, after: Needs) -> Needs {
        let spec = &self.groups.spec;
        Needs { fields: spec.reads(), time: after.time || spec.uses_time(), placement: true }
    }

    fn open(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        self.groups.eras = Eras::open(&self.groups.spec.calls, cx.state_mut())?;
        self.refill = Refill::open(codec::GROUPS, cx)?;
        Ok(self.kind.keeper().open(cx.state_mut())?)
    }

    fn movable(&mut self) -> Option<&mut dyn Movable> {
        Some(self)
    }

    fn browse(&self) -> Option<&dyn Browse> {
        Some(self)
    }

    fn key_use(&self) -> KeyUse<'_> {
        match &self.kind {
            Kind::Unwindowed(_) => KeyUse::Finds(&[codec::GROUPS]),
            Kind::Fixed(fixed) => fixed.last_prefix().map_or(KeyUse::Other, KeyUse::Finds),
            Kind::Sessions(_) | Kind::Sliding(_) => KeyUse::Other,
        }
    }

    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        match (port, &mut self.kind) {
            (EVENTS, _) if self.next.read(&self.groups.spec, record, cx)? => self.add_next(record, cx),
            (EVENTS, _) => Ok(()),
            (CHANGES, Kind::Unwindowed(keeper)) => keeper.change(&mut self.groups, record, cx),
            _ => {
                let seen = self.next.decode(&self.groups.spec, record).ok_or_else(|| cx.stop(DAMAGED))?;
                match self.add_next(&seen, cx) {
                    Err(Fault::Record(error)) => cx.reject(&seen, &error),
                    outcome => outcome,
                }
            }
        }
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        if self.refill.is_due() && !self.fill_new_steps(cx)? {
            return Ok(Advance { passed: self.passed, done: false });
        }
        // Garbage goes first, or closing could take every turn and pile it up.
        collect_garbage(cx)?;
        let advance = self.kind.keeper().advance(&mut self.groups, cx)?;
        if !self.has_pending() {
            self.passed = advance.passed;
        }
        Ok(Advance { passed: self.passed, done: collect_garbage(cx)? && advance.done })
    }

    fn earliest_result(&mut self, cx: &mut Context<'_>) -> Result<Option<Millis>, Fault> {
        if self.groups.spec.emits_updates {
            return Ok(self.has_pending().then_some(self.passed));
        }
        Ok(self.kind.keeper().earliest_final(cx.state_mut())?)
    }

    fn flush(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        match &mut self.kind {
            Kind::Sliding(sliding) => sliding.flush(&mut self.groups, cx),
            _ => self.groups.flush(cx),
        }
    }
}
