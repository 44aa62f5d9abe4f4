//! Sends stored rows again during a rebuild: to claim them, to stage them, or to derive other rows from them.
//!
//! The task scans the keys of each step that holds rows, and the step sends each row down only the links that the
//! task's duty needs. Under `Claim` and `Candidate` those lead through stateless steps to outputs, and the scan changes
//! nothing. Under `Rederive` they also lead to the `rederived` steps, and each row's [`FilterMemo`] is stored anew.

use std::collections::BTreeMap;

use super::{FilterMemo, Graph, NodeId, OperatorContext, OperatorError, Record, RowChange, TaskContext};
use crate::record::excerpt;
use anabranch_types::{Duty, Name, PublishCounts};

/// A step whose stored keys a task can scan.
pub trait Rescannable {
    /// The tag of the stored keys that are rows.
    fn row_tag(&self) -> u8;

    /// Whether the step must be flushed before it can send rows.
    fn needs_flush(&self) -> bool {
        false
    }

    /// Sends the row under `stored` again.
    fn resend(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError>;
}

/// What operators know of their task's scan.
#[derive(Default)]
pub struct ScanContext {
    /// By the node from which a step's rows emerge. A step that is not scanned has none.
    pub routes: BTreeMap<NodeId, ScanRoute>,
    /// The node whose rows are being sent again at this moment.
    pub sender: Option<NodeId>,
    pub has_begun: bool,
    pub has_ended: bool,
    pub counts: PublishCounts,
    /// Just after a switch: the [`RowConsumer::digest`](super::RowConsumer::digest) of each step that needs no backfill.
    pub filled: Vec<u64>,
}

/// Where the rows of one step go when they are sent again.
#[derive(Clone, Default)]
pub struct ScanRoute {
    pub closed_links: Vec<(NodeId, NodeId)>,
    /// The flows that the rows do not enter, whose filters therefore say nothing new.
    pub unreached_flows: Vec<Name>,
}

impl Graph {
    /// Calls `action` with the operator at `id`, if that can be scanned.
    pub fn with_rescannable<T>(
        &mut self,
        id: NodeId,
        shared: &mut TaskContext,
        action: impl FnOnce(&mut dyn Rescannable, &mut OperatorContext<'_>) -> T,
    ) -> Option<T> {
        self.with(id, shared, |operator, cx| operator.rescannable().map(|step| action(step, cx)))
    }
}

impl OperatorContext<'_> {
    /// Runs `send`, in which this node sends rows again, with only the links of the node's route open.
    pub fn resending<T>(&mut self, send: impl FnOnce(&mut Self) -> T) -> T {
        let (duty, shared) = (self.rebuild_duty(), &mut *self.shared);
        let (closed_before, was_replaying) = (shared.closed_links.len(), shared.replaying);
        let route = shared.scan.routes.get(&self.info.id);
        shared.closed_links.extend(route.into_iter().flat_map(|route| &route.closed_links));
        shared.scan.sender = Some(self.info.id);

        // Unless the rows are derived anew, each has passed these steps before, and is not logged or counted again.
        shared.replaying |= duty != Some(Duty::Rederive);
        let counters = (duty == Some(Duty::Claim)).then(|| shared.counters.clone());
        let outcome = send(self);

        let shared = &mut *self.shared;
        shared.closed_links.truncate(closed_before);
        (shared.scan.sender, shared.replaying) = (None, was_replaying);
        if let Some(counters) = counters {
            shared.counters = counters;
        }
        outcome
    }

    /// Whether this node is sending a stored row again.
    #[inline]
    pub fn is_resending(&self) -> bool {
        self.shared.scan.sender == Some(self.info.id)
    }

    /// Whether the record at hand is a row that is sent again only to reach the outputs.
    #[inline]
    pub fn is_in_read_only_scan(&self) -> bool {
        self.shared.scan.sender.is_some() && self.rebuild_duty() != Some(Duty::Rederive)
    }

    /// Whether a failure at this step has been dealt with before, when the row first came this way. A candidate's rows
    /// have not been encoded until then.
    pub(super) fn is_failure_repeated(&self) -> bool {
        self.is_in_read_only_scan() && (self.rebuild_duty() == Some(Duty::Claim) || self.info.wiring.output.is_none())
    }

    /// Emits a stored row, which the filters of `hidden_in` have hidden so far. Returns the list to store in its place,
    /// unless that stays as it is.
    pub fn emit_stored_row(
        &mut self,
        record: &Record<'_>,
        hidden_in: &[Name],
    ) -> Result<Option<Vec<Name>>, OperatorError> {
        let memo = FilterMemo::new(hidden_in.to_vec());
        match self.emit(&Record { row: Some(RowChange { existed: true, memo: &memo }), ..*record }) {
            Err(OperatorError::Stop(mut failure)) => {
                let key = excerpt(&String::from_utf8_lossy(record.key.unwrap_or_default()));
                failure.cause += &self.shared.secrets.hide(format!(" (in the stored row {key})"));
                return Err(OperatorError::Stop(failure));
            }
            outcome => outcome?,
        }
        if self.is_in_read_only_scan() {
            return Ok(None);
        }
        let route = self.shared.scan.routes.get(&self.info.id).filter(|_| self.is_resending());
        let unreached = route.map_or(&[][..], |route| &route.unreached_flows);
        let mut hidden = memo.finish();
        hidden.extend(hidden_in.iter().filter(|flow| unreached.contains(flow)).cloned());
        let is_same = hidden.len() == hidden_in.len() && hidden.iter().all(|flow| hidden_in.contains(flow));
        Ok((!is_same).then_some(hidden))
    }

    /// Whether a later step or an output needs to hear that a row's window has closed.
    pub fn wants_retirements(&self) -> bool {
        self.has_consumers() || self.rebuild_duty() == Some(Duty::Claim)
    }
}
