//! The error policy: what becomes of a record that fails or comes late.
//!
//! Under `fail` the task stops before a failing record, under `skip` the record is dropped, and under `dead_letter` it
//! is written to a topic in the same transaction as the output. A late record never stops the task by itself.

use super::context::InputPosition;
use super::dead_letter::{LetterForm, Obstacle};
use super::{OperatorContext, OperatorError, Record, Request, TaskFailure};
use crate::format::{self, Json};
use crate::record::{Body, ValueError};
use anabranch_types::batch::{HeadersBuf, WireHeaders};
use anabranch_types::{Millis, Name, Offset};

/// How the message in the dead letter of a late record begins.
pub const LATE_MESSAGE: &str = "the record is late";

const WARNING_INTERVAL_MS: Millis = 10_000;
const MAX_MESSAGE_BYTES: usize = 1024;

/// A topology's `errors`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    Fail,
    Skip,
    /// `output` is an index into the outbox.
    DeadLetter {
        output: usize,
        payload: bool,
    },
}

impl OperatorContext<'_> {
    /// Applies the error policy to `record`, which failed at this step.
    #[cold]
    pub fn reject(&mut self, record: &Record<'_>, error: &ValueError) -> Result<(), OperatorError> {
        // A record that only lacks its schema is not bad, so no policy may skip it.
        if let Some(request) = error.needed_schema() {
            return Err(OperatorError::Blocked(Box::new(Request::Schema(request.clone()))));
        }
        if self.is_failure_repeated() {
            return Ok(());
        }
        let failure = self.failure(error);
        // A record that has used up its budget may have emitted some of its results. Stop, so that the task undoes them
        // and then applies the policy to the whole record.
        if self.shared.can_replay_record && self.shared.policy != Policy::Fail && self.spend(0).is_err() {
            return Err(OperatorError::Stop(Box::new(TaskFailure { is_over_budget: true, ..failure })));
        }
        self.apply_policy(record, failure)
    }

    #[cold]
    pub(super) fn apply_policy(&mut self, record: &Record<'_>, failure: TaskFailure) -> Result<(), OperatorError> {
        match self.shared.policy {
            Policy::Fail => return Err(OperatorError::Stop(Box::new(TaskFailure { is_by_policy: true, ..failure }))),
            Policy::Skip => {
                self.shared.counters.skipped += 1;
                self.warn("skipped a record", &failure);
            }
            Policy::DeadLetter { .. } => {
                self.dead_letter(record, &failure)?;
                self.warn("dead-lettered a record", &failure);
            }
        }
        Ok(())
    }

    /// Counts `record`, which stands for `count` events, as late at this step.
    #[cold]
    pub fn late(&mut self, record: &Record<'_>, count: u64) -> Result<(), OperatorError> {
        let (late, step) = (&mut self.shared.counters.late, &self.info.wiring.step);
        match late.get_mut(step) {
            Some(total) => *total += count,
            None => drop(late.insert(step.clone(), count)),
        }
        if self.shared.now < self.shared.warnings_muted_until
            && !matches!(self.shared.policy, Policy::DeadLetter { .. })
        {
            return Ok(());
        }
        let time = jiff::Timestamp::from_millisecond(record.time).map_or(record.time.to_string(), |at| at.to_string());
        let failure = self.failure(format_args!("{LATE_MESSAGE}: every window for {time} has closed"));
        self.warn("left out a late record", &failure);
        self.with_obstacle(Obstacle::Late, |cx| cx.dead_letter(&Record { original: None, ..*record }, &failure))
    }

    /// Stops the task at this step, whatever the policy.
    #[cold]
    pub fn stop(&self, cause: impl ToString) -> OperatorError {
        OperatorError::Stop(Box::new(self.failure(cause)))
    }

    fn failure(&self, cause: impl ToString) -> TaskFailure {
        let position = &self.shared.position;
        TaskFailure {
            record: (position.offset >= Offset(0)).then(|| (position.partition.clone(), position.offset)),
            flow: self.info.wiring.flow.clone(),
            step: Some(self.info.wiring.step.clone()),
            ..TaskFailure::new(self.shared.secrets.hide(cause.to_string()))
        }
    }

    fn warn(&mut self, outcome: &str, failure: &TaskFailure) {
        if self.shared.now >= self.shared.warnings_muted_until {
            self.shared.warnings_muted_until = self.shared.now + WARNING_INTERVAL_MS;
            tracing::warn!(target: "anabranch::operator::policy", "{} {outcome}: {failure}", self.shared.task);
        }
    }

    fn dead_letter(&mut self, record: &Record<'_>, failure: &TaskFailure) -> Result<(), OperatorError> {
        let Policy::DeadLetter { output, payload } = self.shared.policy else { return Ok(()) };
        // Prefer the record as it was read, so that it can be produced again once the cause is fixed.
        let (mut buffer, mut omission) = (Vec::new(), None);
        let own_key = record.wire_key.map(|key| &key.bytes[..]).or(record.key);
        let (own_time, key, value, headers) = match (record.original, record.value) {
            (Some(read), _) => (read.timestamp, read.key, read.value, read.headers),
            (None, Body::Raw(raw)) => (record.time, own_key, Some(raw.bytes), record.headers),
            (None, _) => {
                // Writing the dead letter matters more than a value that JSON cannot hold, such as NaN.
                let value = format::encode(&Json, &record.value, &mut buffer).unwrap_or_else(|error| {
                    omission = payload.then(|| self.shared.secrets.hide(format!("the value is left out: {error}")));
                    None
                });
                (record.time, own_key, value, record.headers)
            }
        };
        let (key, value) = if payload { (key, value) } else { (None, None) };

        // The record may have failed for its timestamp or for having no key. The dead-letter topic must not refuse it
        // for the same reason.
        let (rules, now) = (self.shared.outbox.rules(output), self.shared.now);
        let refused_time = rules.check_time(own_time, now).is_err().then(|| own_time.to_string());
        let time = if refused_time.is_some() { now } else { own_time };
        let InputPosition { partition, offset, .. } = &self.shared.position;
        let fallback_key = rules.needs_key.then(|| format!("{}/{}/{offset}", partition.topic, partition.index));

        let form = self.letter_form(record, failure, payload);
        let mut write = |key: Option<&[u8]>,
                         value: Option<&[u8]>,
                         own: WireHeaders<'_>,
                         omission: Option<&str>,
                         form: &LetterForm| {
            let headers = self.error_headers(own, failure, refused_time.as_deref(), omission, form);
            // One record can fail once for each item of a list, so dead letters count towards its budget. The step that
            // makes the items notices when the budget is exceeded.
            let bytes = key.map_or(0, <[u8]>::len) + value.map_or(0, <[u8]>::len) + headers.as_wire().len_bytes();
            let _may_exceed = self.spend_on_bytes(bytes);
            let key = key.or(fallback_key.as_ref().map(String::as_bytes));
            self.write_dead_letter(output, time, key, value, headers.as_wire())
        };
        let mut written = write(key, value, headers, omission.as_deref(), &form);
        // A second copy of the record, for a redrive, must not cost the letter its content.
        if written.is_err() && matches!(form, LetterForm::Step(_)) {
            written = write(key, value, headers, omission.as_deref(), &LetterForm::Unfit(Obstacle::Other));
        }
        if let Err(error) = &written {
            omission = Some(format!("the key, value and headers are left out: {error}"));
            written =
                write(None, None, WireHeaders::default(), omission.as_deref(), &LetterForm::Unfit(Obstacle::Omitted));
        }
        written.map_err(|error| self.stop(format_args!("{}; and its dead letter is {error}", failure.cause)))?;
        self.shared.counters.dead_lettered += 1;

        // An omission may be a loss of data, so this warning is not rate-limited as the others are.
        if let Some(omission) =
            omission.filter(|_| !self.shared.replaying && self.shared.warnings_muted_until != Millis::MAX)
        {
            let (task, InputPosition { partition, offset, .. }) = (&self.shared.task, &self.shared.position);
            tracing::warn!(target: "anabranch::operator::policy", "{task}: in the dead letter for {partition} offset {offset}, {omission}");
        }
        Ok(())
    }

    fn error_headers(
        &self,
        own: WireHeaders<'_>,
        failure: &TaskFailure,
        refused_time: Option<&str>,
        omission: Option<&str>,
        form: &LetterForm,
    ) -> HeadersBuf {
        let output = self.info.wiring.output.filter(|_| self.info.wiring.step == "to");
        let (form, build) = (form.header(), (self.shared.build > 1).then(|| self.shared.build.to_string()));
        let position = &self.shared.position;
        let (partition, offset) = (position.partition.index.to_string(), position.offset.to_string());
        let added = [
            ("error.topology", Some(self.shared.task.topology.as_str())),
            ("error.flow", failure.flow.as_ref().map(Name::as_str)),
            ("error.step", failure.step.as_deref()),
            ("error.to", output.map(|output| self.shared.outbox.topic(output).as_str())),
            ("error.message", Some(&failure.cause[..failure.cause.floor_char_boundary(MAX_MESSAGE_BYTES)])),
            ("error.topic", Some(position.partition.topic.as_str())),
            ("error.partition", Some(&partition)),
            ("error.offset", Some(&offset)),
            ("error.timestamp", refused_time),
            ("error.omitted", omission),
            ("error.build", build.as_deref()),
            ("error.redrive", Some(&form)),
        ];
        let mut headers = HeadersBuf::default();
        for (name, value) in own.iter().filter(|(name, _)| added.iter().all(|(ours, _)| ours.as_bytes() != *name)) {
            headers.push(name, value);
        }
        for (name, value) in added.iter().filter_map(|(name, value)| Some((name, (*value)?))) {
            headers.push(name.as_bytes(), Some(value.as_bytes()));
        }
        headers
    }
}
