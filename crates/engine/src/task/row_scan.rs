//! The one scan of stored rows that a task's duty in a rebuild asks for.
//!
//! | Duty | The scan | It begins | Meanwhile, input |
//! |---|---|---|---|
//! | `Claim` | claims the rows that the old version wrote | after the [dry run](super::dry_run), even if the task has failed | is read as ever |
//! | `Candidate` | stages the new rows | when the inputs are loaded | waits |
//! | `Rederive` | derives rows anew | at once | waits |
//! | `Publish` | writes the difference | when the inputs are read to their ends | is read as ever |
//!
//! A row that changes after the scan has begun is claimed or staged by that change. The scan's position is part of the
//! first input's progress, so it is committed, and discarded, together with what the scan has written.

use std::collections::BTreeMap;

use super::{StopReason, Task, TaskFailure, info_of};
use crate::operator::scan::{SCAN_KEYS, rest_from};
use crate::operator::{OperatorError, Outbox, ScanContext, repartition};
use crate::plan::{Stage, Target};
use anabranch_types::{Duty, Input, InternalTopics, Name, Offset, RebuildDuty, RowScan, Topic, TopicInfo};

/// What decides when a scan may begin. None of it is committed.
#[derive(Default)]
pub struct ScanStart {
    /// Under `Publish`: where each input ends.
    ends: Vec<InputEnd>,
    /// Under `Candidate`: the senders that have yet to announce that their inputs are loaded, as indices into
    /// [`LoadOrder::other_senders`](crate::plan::LoadOrder::other_senders).
    unannounced: Vec<usize>,
}

/// Where an input of the publisher ends, once the old version and the candidate can write no more.
#[derive(Clone, Copy, PartialEq, Eq)]
enum InputEnd {
    /// The next chunk may have been fetched before the publisher had its turn, and so says nothing.
    Unknown,
    InNextChunk,
    At(Offset),
}

/// Adds the topics that `duty` makes a task of `stage` write.
pub(super) fn add_staging(
    outbox: &mut Outbox,
    stage: &Stage,
    duty: Option<&RebuildDuty>,
    names: &InternalTopics,
    topics: &BTreeMap<Topic, TopicInfo>,
) -> Result<(), TaskFailure> {
    let Some(duty) = duty else { return Ok(()) };
    for topic in duty.scope.published() {
        if duty.duty == Duty::Publish && stage.entry_points.contains_key(&Input::Topic(topic.clone())) {
            outbox.add(topic, info_of(topics, topic)?);
        } else if let Some(output) = outbox.find(topic) {
            let staging = names.staging(&duty.staging, topic);
            outbox.stage_through(output, &staging, info_of(topics, &staging)?);
        }
    }
    Ok(())
}

impl Task {
    fn scanning_duty(&self) -> Option<Duty> {
        let duty = self.shared.duty.as_ref()?.duty;
        matches!(duty, Duty::Claim | Duty::Candidate | Duty::Rederive | Duty::Publish).then_some(duty)
    }

    fn row_scan(&self) -> Option<&RowScan> {
        self.inputs.first()?.progress.scan.as_deref()
    }

    /// Takes the scan up from the progress, after a rewind or a change of duty.
    pub(super) fn resume_scan(&mut self) {
        let (duty, stage) = (self.shared.duty.as_ref(), &self.stage);
        if let Some(first) = self.inputs.first_mut() {
            let is_its = |scan: &RowScan| duty.is_some_and(|duty| duty.build == scan.build && duty.duty == scan.duty);
            first.progress.scan.take_if(|scan| !is_its(scan));
        }
        let routes = stage.row_holders.iter().filter_map(|holder| Some((holder.outlet, holder.route(stage, duty?)?)));
        self.shared.scan = ScanContext {
            routes: routes.collect(),
            sender: None,
            has_begun: self.row_scan().is_some(),
            has_ended: self.row_scan().is_some_and(|scan| scan.next.is_none()),
            counts: self.row_scan().map(|scan| scan.counts).unwrap_or_default(),
            // The steps that hold rows store this as they open, in the same epoch in which it leaves the progress.
            filled: self.inputs.iter_mut().flat_map(|input| std::mem::take(&mut input.progress.filled)).collect(),
        };
        let duty = self.scanning_duty();
        let inputs = if duty == Some(Duty::Publish) { self.inputs.len() } else { 0 };
        self.scan_start.ends.resize(inputs, InputEnd::Unknown);

        // The announcements may have been in the discarded epoch. Repeating one does no harm.
        let senders = self.plan.loading().other_senders.iter().enumerate().filter(|(_, sender)| {
            duty == Some(Duty::Candidate) && sender.inputs.iter().all(|key| self.stage.entry_points.contains_key(key))
        });
        self.scan_start.unannounced = senders.map(|(at, _)| at).collect();
    }

    /// Notes where a chunk says that `input` ends.
    pub(super) fn note_end(&mut self, input: usize, end: Offset) {
        match self.scan_start.ends.get_mut(input) {
            Some(known @ InputEnd::Unknown) => *known = InputEnd::InNextChunk,
            Some(known @ InputEnd::InNextChunk) => *known = InputEnd::At(end),
            Some(InputEnd::At(_)) | None => {}
        }
    }

    /// Whether the publisher needs another chunk to tell where `input` ends.
    pub(super) fn awaits_end(&self, input: usize) -> bool {
        matches!(self.scan_start.ends.get(input), Some(InputEnd::Unknown | InputEnd::InNextChunk))
    }

    fn may_begin_scan(&self, duty: Duty) -> bool {
        match duty {
            Duty::Candidate => (0..self.inputs.len()).all(|at| self.has_caught_up(at)),
            Duty::Publish => (self.inputs.iter().zip(&self.scan_start.ends))
                .all(|(input, end)| matches!(end, InputEnd::At(end) if input.progress.next >= *end)),
            _ => true,
        }
    }

    /// Whether a candidate has read the backlog that it began with, and so have the tasks that write `input`.
    fn has_caught_up(&self, input: usize) -> bool {
        self.inputs[input].is_loaded() || self.shared.duty.as_ref().is_some_and(|duty| duty.is_switching)
    }

    fn due_catch_up_announcement(&self) -> Option<usize> {
        self.scan_start.unannounced.iter().position(|sender| {
            let feeders = &self.plan.loading().other_senders[*sender].inputs;
            (0..self.inputs.len()).all(|at| !feeders.contains(&self.inputs[at].key) || self.has_caught_up(at))
        })
    }

    /// Tells later stages of the candidate that the backlog is behind this task. Their own lag cannot tell them.
    fn announce_catching_up(&mut self) -> Result<(), OperatorError> {
        while let Some(due) = self.due_catch_up_announcement() {
            let sender = &self.plan.loading().other_senders[self.scan_start.unannounced.remove(due)];
            let is_its = |target: &Target| matches!(target, Target::Repartition(id) if *id == sender.repartition);
            if let Some(output) = self.stage.targets.iter().position(is_its) {
                repartition::announce_loaded(output, sender.port, &mut self.shared)?;
            }
        }
        Ok(())
    }

    /// Whether the task has something to do for its scan.
    #[inline]
    pub(super) fn is_scan_due(&self) -> bool {
        let Some(duty) = self.scanning_duty() else { return false };
        // The edit may be the cure for the old version's failure, so that failure must not hold the rebuild up.
        let is_able = self.is_running() || duty == Duty::Claim && self.failure().is_some_and(|it| !it.transient);
        let ScanContext { has_begun, has_ended, .. } = self.shared.scan;
        let has_work = match self.dry_run.as_ref().filter(|run| !run.has_passed()) {
            Some(run) => run.is_due(),
            None => !has_ended && (has_begun || self.may_begin_scan(duty)),
        };
        is_able
            && (has_work || self.due_catch_up_announcement().is_some())
            && !(self.inputs.is_empty() || self.awaits_globals() || self.awaits_seal && self.has_unsealed())
    }

    /// Whether a step that is being scanned holds updates back that it must emit first.
    pub(super) fn scan_needs_flush(&mut self) -> bool {
        let Some((step, _)) = self.row_scan().and_then(|scan| scan.next.as_ref()) else { return false };
        let Some(holder) = self.stage.row_holders.iter().find(|holder| holder.step == *step) else { return false };
        self.graph.with_rescannable(holder.node, &mut self.shared, |step, _| step.needs_flush()) == Some(true)
    }

    /// The scan of `Candidate` and `Rederive`, which spends the slice's quota as due results do. So a row that fails is
    /// found by a replay, and can be skipped, like any such result.
    pub(super) fn scan_before_input(&mut self) -> Result<(), OperatorError> {
        let Some(duty @ (Duty::Candidate | Duty::Rederive)) = self.scanning_duty() else { return Ok(()) };
        self.announce_catching_up()?;
        self.scan_rows(duty)
    }

    /// Follows [`Self::scan_before_input`], once the graph has done what was due.
    pub(super) fn note_scan_results(&mut self) {
        let Some(duty @ (Duty::Candidate | Duty::Rederive)) = self.scanning_duty() else { return };
        let Some(scan) = self.inputs.first_mut().and_then(|first| first.progress.scan.as_mut()) else { return };
        self.has_due_work |= scan.next.is_some();
        // A rederived lookup may still be fanning rows out, which must end before the difference is taken.
        scan.is_complete = scan.next.is_none() && !(duty == Duty::Rederive && self.has_due_work);
    }

    /// Whether the task has rows to scan while it goes on reading live input.
    pub fn is_scanning_beside_input(&self) -> bool {
        matches!(self.scanning_duty(), Some(Duty::Claim | Duty::Publish)) && self.is_scan_due()
    }

    /// The scan of `Claim` and `Publish`, a little after each slice of input.
    pub(super) fn scan_beside_input(&mut self) {
        let Some(duty) = self.scanning_duty().filter(|_| self.is_scanning_beside_input()) else { return };
        if self.dry_run.as_ref().is_some_and(|run| run.is_due()) {
            return self.continue_dry_run();
        }
        let earlier_failure = self.stop_reason.take();
        self.run_guarded(|task| {
            if task.graph.is_empty() {
                task.rewind()?;
            }
            task.shared.quota = SCAN_KEYS;
            task.scan_rows(duty)
        });
        match &self.stop_reason {
            None => self.stop_reason = earlier_failure,
            // Claims must never stop the old version. Without them, rows are only left in place and reported (B7).
            Some(StopReason::Failed(failure)) if duty == Duty::Claim && !failure.transient => {
                tracing::warn!(target: "anabranch::task::row_scan", "{} cannot claim its rows: {failure}", self.id());
                self.stop_reason = None;
                self.run_guarded(Self::rewind);
                self.record_scan(duty, None);
            }
            Some(_) => {}
        }
        self.shared.states.iter_mut().for_each(|state| state.trim());
    }

    /// Sends rows again for as long as the quota lasts.
    fn scan_rows(&mut self, duty: Duty) -> Result<(), OperatorError> {
        let stage = self.stage.clone();
        let holders = stage.row_holders.iter().filter(|holder| self.shared.scan.routes.contains_key(&holder.outlet));
        let holders: Vec<_> = holders.collect();
        let start_of = |at: usize| holders.get(at).map(|holder| (holder.step.clone(), Vec::new()));
        let mut next = match self.row_scan() {
            Some(RowScan { next: None, .. }) => return Ok(()),
            Some(scan) => scan.next.clone(),
            None if self.may_begin_scan(duty) => start_of(0),
            None => return Ok(()),
        };
        (self.shared.scan.has_begun, self.shared.can_replay_record) = (true, false);
        while let Some((step, from)) = &next {
            // An edit in place may have left the step with nothing to scan for.
            let at = holders.partition_point(|holder| holder.step < *step);
            let Some(holder) = holders.get(at).filter(|holder| holder.step == *step) else {
                next = start_of(at);
                continue;
            };
            let limit = self.shared.quota.min(SCAN_KEYS);
            let scanned = self.graph.with_rescannable(holder.node, &mut self.shared, |rows, cx| {
                if limit == 0 || rows.needs_flush() {
                    return Ok(None);
                }
                let (first, end) = ([rows.row_tag()], [rows.row_tag() + 1]);
                let keys = cx.state_mut().keys(from.as_slice().max(first.as_slice()), &end, limit)?;
                cx.resending(|cx| {
                    keys.iter().try_for_each(|key| {
                        cx.spend_quota();
                        rows.resend(key, cx)
                    })
                })?;
                Ok::<_, OperatorError>(Some(keys))
            });
            let Some(keys) = scanned.unwrap_or(Ok(Some(Vec::new())))? else { break };
            next = rest_from(&keys, limit).map(|from| (step.clone(), from)).or_else(|| start_of(at + 1));
        }
        self.record_scan(duty, next);
        Ok(())
    }

    pub(super) fn record_scan(&mut self, duty: Duty, next: Option<(Name, Vec<u8>)>) {
        let (Some(first), Some(RebuildDuty { build, .. })) = (self.inputs.first_mut(), &self.shared.duty) else {
            return;
        };
        let (is_complete, counts) = (next.is_none(), self.shared.scan.counts);
        (self.shared.scan.has_begun, self.shared.scan.has_ended) = (true, is_complete);
        first.progress.scan = Some(Box::new(RowScan { build: build.clone(), duty, next, is_complete, counts }));
    }
}
