//! One **slice** of a task's work: some records of one input, and then whatever the watermarks have made due.
//!
//! Both parts are bounded, so that one task cannot keep a worker from its other tasks or from committing.

use super::Task;
use super::input::InputPartition;
use crate::operator::{NodeId, OperatorError};
use crate::state::State;
use anabranch_types::{Millis, Watermark};

/// The most input records in one slice. It is also the slice's quota: the most results that watermarks can cause in it.
pub(super) const MAX_SLICE_SIZE: usize = 1024;

impl Task {
    /// Limits each slice to `size` records and results, so that other tasks wait less for their turn.
    pub fn set_slice_size(&mut self, size: usize) {
        self.slice_size = size.min(MAX_SLICE_SIZE);
    }

    /// Whether `work` has something to do.
    pub fn is_ready(&self, now: Millis) -> bool {
        self.wake_at().is_some_and(|at| at <= now)
    }

    /// Whether the open epoch should wait for work that is ready. B4: records that have been read never wait for a scan
    /// that merely runs beside them.
    pub fn has_more_for_epoch(&self, now: Millis) -> bool {
        if self.is_scanning_beside_input() && self.inputs.iter().any(InputPartition::has_read) {
            return self.wake_at_without_scan().is_some_and(|at| at <= now);
        }
        self.is_ready(now)
    }

    /// The wall-clock time from which the task is ready even if it is fed nothing more. It may be long past.
    pub fn wake_at(&self) -> Option<Millis> {
        if self.is_scan_due() { Some(Millis::MIN) } else { self.wake_at_without_scan() }
    }

    fn wake_at_without_scan(&self) -> Option<Millis> {
        if !self.is_running() || self.awaits_seal && self.has_unsealed() {
            return None;
        }
        if let Some(at) = self.globals_due_at() {
            return Some(at);
        }
        if self.has_due_work || self.due_announcement().is_some() || self.is_redrive_due() {
            return Some(Millis::MIN);
        }
        let reads = (0..self.inputs.len()).filter_map(|input| self.readable_at(input));
        let ticks = self.inputs.iter().filter(|_| self.stage.uses_time).filter_map(InputPartition::tick_at);
        reads.chain(ticks).chain(self.waking.until()).chain(self.graph.flush_at()).chain(self.placement_due_at()).min()
    }

    /// Does one bounded slice of work.
    pub fn work(&mut self, now: Millis) {
        self.shared.now = now;
        if !self.is_running() {
            return self.scan_beside_input();
        }
        if self.globals_due_at().is_some() {
            return;
        }
        if self.is_redrive_due() {
            return self.run_guarded(Self::redrive);
        }
        self.run_guarded(|task| {
            // Results that are due go before more input, so that they cannot pile up.
            if !task.has_due_work
                && let Err(error) = task.read(task.slice_size)
            {
                return task.recover_record(error);
            }
            let flush = task.graph.flush_at().is_some_and(|at| at <= now) || task.due_announcement().is_some();
            match task.advance(task.slice_size, flush) {
                Ok(()) => task.announce(),
                Err(error) => task.recover_result(error),
            }
        });
        self.scan_beside_input();
    }

    /// Processes up to `max_records` of one input. Returns false if none could be read.
    pub(super) fn read(&mut self, max_records: usize) -> Result<bool, OperatorError> {
        let Some(chosen) = self.choose_input() else { return Ok(false) };
        self.next_input = chosen + 1;
        let (stop, size_bytes) = (self.stop_of(chosen), self.shared.size_bytes());
        let input = &mut self.inputs[chosen];
        let mut throttle = self.throttle.as_mut().filter(|_| input.is_source() && !self.shared.replaying);
        let allowed = throttle.as_mut().map_or(max_records, |throttle| throttle.allowance(self.shared.now));
        let records = input.read(allowed.min(max_records), stop, &mut self.graph, &mut self.shared)?;
        if let Some(throttle) = throttle {
            throttle.spend(records);
        }
        if input.readable_at().is_none() {
            self.loading.note_drained(chosen);
        }
        self.note_produced(chosen, self.shared.size_bytes().saturating_sub(size_bytes));
        Ok(true)
    }

    /// Picks the next input round-robin. An input gives way to the tables that it looks up, while those have records.
    fn choose_input(&self) -> Option<usize> {
        let count = self.inputs.len();
        let is_readable = |at: usize| self.readable_at(at).is_some_and(|at| at <= self.shared.now);
        (0..count)
            .map(|step| (self.next_input + step) % count)
            .find(|at| is_readable(*at) && !self.before(*at).any(is_readable))
    }

    fn readable_at(&self, at: usize) -> Option<Millis> {
        let input = (self.may_read(at) && !self.is_stopped(at)).then_some(&self.inputs[at])?;
        let throttle = self.throttle.as_ref().filter(|_| input.is_source() && !self.shared.replaying);
        Some(input.readable_at()?.max(throttle.map_or(Millis::MIN, |throttle| throttle.open_at())))
    }

    /// Whether `input` has been read as far as event-time order allows for now.
    pub(super) fn is_stopped(&self, input: usize) -> bool {
        self.stop_of(input).is_some_and(|stop| self.inputs[input].progress.next >= stop)
    }

    /// Carries the inputs' watermarks through the graph, which may emit up to `quota` results.
    pub(super) fn advance(&mut self, quota: usize, flush: bool) -> Result<(), OperatorError> {
        let flush = std::mem::take(&mut self.loading.needs_flush) || flush || self.shared.is_switching();
        self.shared.quota = quota;
        self.scan_before_input()?;
        let flush = flush || self.scan_needs_flush();
        let bounds = self.set_limits();
        self.note_complete_entries();
        let Self { inputs, graph, shared, stage, waking, plan, .. } = self;
        inputs.iter_mut().for_each(|input| input.update_idleness(shared.now, graph));
        let is_waking = stage.uses_time && waking.observe(inputs.iter().flat_map(InputPartition::idleness), shared.now);
        let may_drift = plan.sources().iter().any(|source| source.advance_when_idle);
        let entry_watermark = |entry: NodeId| {
            let watermarks = inputs.iter().map(|input| input.watermark_of(entry, is_waking));
            let without_idleness = inputs.iter().map(|input| input.watermark_without_idleness(entry, may_drift)).min();
            (watermarks.fold(Watermark::ABSENT, Watermark::merge), without_idleness.unwrap_or(Millis::MAX))
        };
        self.has_due_work = !graph.advance(entry_watermark, flush, shared)?;
        shared.states.iter_mut().for_each(State::trim);

        // The steps' watermarks are committed with the first input's progress, so that they survive a restart.
        if let Some(first) = inputs.first_mut() {
            let reached = stage
                .committed_watermarks
                .iter()
                .filter_map(|(name, id)| Some((name, graph.watermark(*id).reached()?)));
            first.progress.steps.clear();
            first.progress.steps.extend(reached.map(|(name, time)| (name.clone(), time)));
        }
        self.note_released(bounds);
        self.note_scan_results();
        self.note_for_rebuilds(flush)
    }
}
