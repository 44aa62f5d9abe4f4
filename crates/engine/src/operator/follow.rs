//! The operators' side of a rebuild: how far a candidate's steps may go, and which results they leave out.
//!
//! The task works the limits out from the old version's progress, in [`task::follow`](crate::task). Here they are only
//! applied.

use super::graph::NodeInfo;
use super::stored::PostcardValue;
use super::{Needs, Operator, OperatorContext, OperatorError, Port, Record, ReorderControl};
use crate::state::{State, StateError};
use anabranch_types::{Millis, Name, Watermark};

/// The whole key of [`CoveredBefore`] in a step's state.
const COVERED: u8 = 249;

/// What a candidate or witness task tells its operators.
pub struct FollowControl {
    /// By node.
    pub limits: Vec<NodeLimit>,
    /// While the switch is near: identifies the progress that is being followed.
    pub round: Option<u64>,
    /// By node, as of the last advance: whether it has had every record of the round, and has passed on all that they
    /// cause.
    pub is_complete: Vec<bool>,
}

/// B5: how far one node's watermark may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeLimit {
    pub cap: Millis,
    /// Whether the watermark goes up to `cap` once the node has had every record of the round.
    pub is_raised: bool,
    /// Whether the watermark goes beyond `cap` if the node's input takes it there.
    pub may_pass_cap: bool,
    /// For a lookup at event time: the cap of the table's watermark, and its value at the end of the round.
    pub table: Option<(Millis, Millis)>,
    /// B3: windows that start before this time have lost some input, and give no results.
    pub whole_from: Millis,
    /// Set if the step splits the old version's sessions. See [`OldSessions`].
    pub old_gap: Option<Millis>,
    pub old_join: Option<OldJoin>,
}

/// B5: the join that a candidate's join with unmatched events takes the place of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OldJoin {
    /// By side: how much later than an event its match may be.
    pub reach: [Millis; 2],
    /// Whether the new join reports the right side's unmatched events too.
    pub reports_right: bool,
    /// The old join has reported every event before this time.
    pub covered_before: Millis,
}

impl Default for NodeLimit {
    fn default() -> Self {
        Self {
            cap: Millis::MAX,
            is_raised: false,
            may_pass_cap: false,
            table: None,
            whole_from: Millis::MIN,
            old_gap: None,
            old_join: None,
        }
    }
}

impl FollowControl {
    /// Limits the watermarks of a node, whose feeders have advanced. `watermark` is what they give it.
    pub(super) fn limit(&mut self, node: &mut NodeInfo, watermark: Watermark) -> Watermark {
        let mut feeders = node.wiring.feeders.iter().chain(&node.wiring.side);
        self.is_complete[node.id] &= feeders.all(|feeder| self.is_complete[*feeder]);
        let (limit, is_complete) = (self.limits[node.id], self.is_complete[node.id]);
        if let Some((cap, at_end)) = limit.table {
            let natural = node.side_watermark.holds_to().unwrap_or(Millis::MAX);
            node.side_watermark = Watermark::new(if is_complete { at_end } else { natural.min(cap) }, false);
        }
        // Raising it any sooner would make late the records that are still on their way.
        let time = if is_complete && limit.is_raised { limit.cap } else { watermark.time.min(limit.cap) };
        Watermark { time: if limit.may_pass_cap { time.max(watermark.time) } else { time }, ..watermark }
    }

    /// Notes that a node has advanced, and whether it has `done` all that was due.
    pub(super) fn note_advance(&mut self, node: &NodeInfo, done: bool, queues: &[ReorderControl]) {
        self.is_complete[node.id] &= done && node.wiring.state.is_none_or(|state| queues[state].waiting == 0);
    }
}

/// B5: the final results of a step that the version before the switch has sent.
///
/// A rebuild to a longer grace, gap, `within` or `timeout` leaves such results open, since a watermark high enough to
/// close them would make good records late. When they close, they reach every step but the outputs of events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct CoveredBefore {
    /// The results before these times are covered. A join has one time for each side.
    pub times: [Millis; 2],
    pub sessions: Option<OldSessions>,
}

/// B5: the sessions that the old version has sent, after a rebuild to a shorter gap.
///
/// An old session is then a run of new ones, and was sent whole or not at all. So a new session's own time does not
/// tell whether it is covered. The last of its run does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct OldSessions {
    pub gap: Millis,
    /// Those whose last record is before this time were sent.
    pub sent_before: Millis,
}

impl PostcardValue for CoveredBefore {}

impl CoveredBefore {
    pub const NOTHING: Self = Self { times: [Millis::MIN; 2], sessions: None };

    pub(super) fn load(state: &mut State) -> Result<Self, StateError> {
        let slot = state.find(&[COVERED], Self::decode)?;
        Ok(state.get(slot).copied().unwrap_or(Self::NOTHING))
    }

    pub fn save(self, state: &mut State) -> Result<(), StateError> {
        if Self::load(state)? != self {
            let slot = state.find(&[COVERED], Self::decode)?;
            *state.get_or_put(slot, || self) = self;
        }
        Ok(())
    }
}

impl OperatorContext<'_> {
    /// Runs `emit` for a final result that is due at `time`, and was made from the input `port`.
    #[inline]
    pub(super) fn with_final_result<T>(&mut self, port: Port, time: Millis, emit: impl FnOnce(&mut Self) -> T) -> T {
        if time >= self.info.covered_before.times[usize::from(port.0)] { emit(self) } else { self.without_events(emit) }
    }

    /// Runs `emit` with the stage's outputs of events closed.
    #[cold]
    pub(super) fn without_events<T>(&mut self, emit: impl FnOnce(&mut Self) -> T) -> T {
        let shared = &mut *self.shared;
        let open = shared.closed_links.len();
        shared.closed_links.extend_from_slice(&shared.event_links);
        let outcome = emit(self);
        self.shared.closed_links.truncate(open);
        outcome
    }

    /// Runs `emit` for a result that the later steps have had already, and that only the stage's outputs of events lack.
    #[cold]
    pub(super) fn without_state<T>(&mut self, emit: impl FnOnce(&mut Self) -> T) -> T {
        let open = self.shared.closed_links.len();
        for node in self.downstream.iter().map(|node| &node.info) {
            let is_lookup = node.wiring.side.is_some();
            if node.wiring.state.is_some() && !is_lookup || node.wiring.output.is_some() {
                let links = node.wiring.feeders.iter().map(|feeder| (*feeder, node.id));
                self.shared.closed_links.extend(links.filter(|link| !self.shared.event_links.contains(link)));
            }
        }
        let outcome = emit(self);
        self.shared.closed_links.truncate(open);
        outcome
    }

    pub(super) fn old_join(&self) -> Option<OldJoin> {
        self.shared.following.as_ref()?.limits[self.info.id].old_join
    }

    /// The old version's sessions, if this step splits them. A candidate is capped to close none that were not sent.
    pub(super) fn old_sessions(&self) -> Option<OldSessions> {
        match &self.shared.following {
            Some(following) => {
                following.limits[self.info.id].old_gap.map(|gap| OldSessions { gap, sent_before: Millis::MAX })
            }
            None => self.info.covered_before.sessions,
        }
    }

    /// B3: whether the window that begins at `start` has lost some of its input.
    #[inline]
    pub(super) fn is_partial_window(&self, start: Millis) -> bool {
        self.shared.following.as_ref().is_some_and(|following| start < following.limits[self.info.id].whole_from)
    }

    /// The round of which this node has had every record, if the task follows another version.
    pub(super) fn completed_round(&self) -> Option<u64> {
        self.shared.following.as_ref().filter(|following| following.is_complete[self.info.id])?.round
    }

    /// Whether this is a lookup whose events will still wait for their table after a switch that is near. The queues
    /// after it must empty for the switch, and so cannot wait for those events.
    pub(super) fn keeps_events_past_switch(&self) -> bool {
        let duty = self.shared.duty.as_ref().filter(|duty| duty.is_switching && self.info.wiring.side.is_some());
        duty.is_some_and(|duty| duty.scope.affects(&Name::new(&self.info.wiring.step)))
    }

    /// B2: notes that the step's state now depends on when it ran.
    #[cold]
    pub(super) fn note_timing_dependence(&mut self) {
        let state = self.state_index();
        if !self.shared.timing_dependent.contains(&state) {
            self.shared.timing_dependent.push(state);
        }
    }

    /// B2: notes that a `ttl` or `timeout` has fired for `deadline`, which only idleness may have caused.
    pub(super) fn note_expiry(&mut self, deadline: Millis) {
        if deadline > self.info.watermark_without_idleness && deadline <= self.info.watermark.time {
            self.note_timing_dependence();
        }
    }
}

/// Stands in for a node that a candidate or witness does not run.
#[derive(Clone)]
pub struct ClosedBranch;

impl Operator for ClosedBranch {
    fn prepare(&mut self, after: Needs) -> Needs {
        after
    }

    fn push(&mut self, _: Port, _: &Record<'_>, _: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        Ok(())
    }

    fn retire(&mut self, _: Port, _: &Record<'_>, _: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        Ok(())
    }
}
