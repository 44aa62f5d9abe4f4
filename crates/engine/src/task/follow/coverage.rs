//! B5: translates an old step's watermark for a new step whose window, grace, `within` or `timeout` may differ.
//!
//! A candidate sends no events, so a final result that it closes is never sent. It may therefore close only the results
//! whose records the old step has **covered** with final results of its own. The others close after the switch. Where a
//! new window has both covered and uncovered records, it is sent: an overlap is the lesser harm than a loss.

use jiff::tz::TimeZone;

use super::old::OldStep;
use crate::operator::aggregate::Grid;
use crate::operator::{CoveredBefore, OldSessions};
use anabranch_types::{Closing, Millis, StepTiming, WindowShape};

/// Which of a new step's final results the old step has covered.
pub struct Coverage {
    /// The highest watermark at which the new step closes no others. It is never above the old step's watermark.
    pub cap: Millis,
    pub before: CoveredBefore,
}

impl Coverage {
    pub const NOTHING: Self = Self { cap: Millis::MIN, before: CoveredBefore::NOTHING };

    /// The new step `may_delay` results past its watermark if no later step could find them late.
    pub fn of(old: &StepTiming, new: &StepTiming, reached: OldStep, may_delay: bool) -> Self {
        let watermark = reached.watermark;
        if let (Some((old_gap, old_grace)), Some((gap, grace))) = (sessions_of(old), sessions_of(new))
            && gap < old_gap
            && old.placement == new.placement
            && may_delay
        {
            let sessions =
                Some(OldSessions { gap: old_gap, sent_before: watermark.saturating_sub(old_gap + old_grace) });
            let cap = watermark.min(watermark.saturating_add(grace - old_grace));
            return Self { cap, before: CoveredBefore { sessions, ..CoveredBefore::NOTHING } };
        }
        let (before, cap) = match (&old.closing, &new.closing) {
            _ if watermark == Millis::MIN => return Self::NOTHING,
            (Closing::Windows { shape: old_shape, grace: old_grace, .. }, Closing::Windows { shape, grace, .. }) => {
                let has_same_keys = old.placement == new.placement;
                let before = covered_windows((old_shape, *old_grace), shape, has_same_keys, reached);
                ([before; 2], before.saturating_add(gap_of(shape) + grace))
            }
            (
                Closing::Join { reach: old_reach, grace: old_grace, .. },
                Closing::Join { reach, grace, emits_unmatched },
            ) => {
                let before = old_reach.map(|reach| watermark.saturating_sub(reach + old_grace));
                let sides = (0..2).filter(|side| emits_unmatched[*side]);
                (
                    before,
                    sides.map(|side| before[side].saturating_add(reach[side] + grace)).fold(watermark, Millis::min),
                )
            }
            (Closing::Timeout(old_timeout), Closing::Timeout(timeout)) => {
                let deadline = watermark.saturating_add(timeout - old_timeout);
                ([deadline; 2], deadline)
            }
            _ => return Self::NOTHING,
        };
        Self { cap: cap.min(watermark), before: CoveredBefore { times: before, sessions: None } }
    }
}

/// A time such that a new window whose result is before it has only records that the old windows have covered.
fn covered_windows(
    (old, grace): (&WindowShape, Millis),
    new: &WindowShape,
    has_same_keys: bool,
    reached: OldStep,
) -> Millis {
    let closed_before = reached.watermark.saturating_sub(gap_of(old) + grace);
    match (old, new) {
        // Each new session is made of whole old ones, none of which ends later.
        (WindowShape::Session { gap }, WindowShape::Session { gap: new_gap }) if has_same_keys && new_gap >= gap => {
            closed_before
        }
        // A session that is still open can have begun at any time.
        (WindowShape::Session { .. }, _) => closed_before.min(reached.open_from.unwrap_or(Millis::MIN)),
        (WindowShape::Fixed { size, every, zone }, _) if old != new => {
            let zone = zone.as_deref().and_then(|zone| TimeZone::get(zone).ok());
            Grid::new(*size, *every, grace, zone).first_open_start(reached.watermark)
        }
        (WindowShape::Fixed { .. } | WindowShape::Sliding { .. }, _) => closed_before,
    }
}

/// The gap and the grace of a step with sessions.
fn sessions_of(timing: &StepTiming) -> Option<(Millis, Millis)> {
    match timing.closing {
        Closing::Windows { shape: WindowShape::Session { gap }, grace, .. } => Some((gap, grace)),
        _ => None,
    }
}

/// How long after its last record a window can still grow.
pub fn gap_of(shape: &WindowShape) -> Millis {
    if let WindowShape::Session { gap } = shape { *gap } else { 0 }
}
