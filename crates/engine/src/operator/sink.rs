//! `to`: encodes records and appends them to the outbox, for one topic. During a rebuild they go where
//! [`staging`](super::staging) says.

use std::sync::Arc;

use super::staging::{Staged, digest_of_value};
use super::{Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::format::{self, Codec, KeyFormat};
use crate::record::Encoding;
use anabranch_types::Duty;
use anabranch_types::batch::WireHeaders;

#[derive(Clone)]
pub struct Sink {
    codec: Arc<dyn Codec>,
    key_format: KeyFormat,
    /// Whether its rows are those of windows, which no step stores once they have closed.
    is_of_windows: bool,
    key: Vec<u8>,
    value: Vec<u8>,
    staged: Vec<u8>,
}

impl Sink {
    pub fn new(codec: Arc<dyn Codec>, key_format: KeyFormat, is_of_windows: bool) -> Self {
        Self { codec, key_format, is_of_windows, key: Vec::new(), value: Vec::new(), staged: Vec::new() }
    }

    /// Whether a record of a task with `duty` goes nowhere.
    fn drops(&self, duty: Duty, is_staged: bool, record: &Record<'_>, cx: &OperatorContext<'_>) -> bool {
        match duty {
            _ if cx.is_in_read_only_scan() && (record.is_delete() || !is_staged) => true,
            // A candidate would stage a busy row in every epoch. It waits, and then stages each row once in its scan.
            Duty::Candidate => !is_staged || !(self.is_of_windows || cx.shared.scan.has_begun),
            // The old version claims the rows that it stores.
            Duty::Witness => !is_staged || !self.is_of_windows,
            Duty::Claim | Duty::Rederive | Duty::Stage | Duty::Compare | Duty::Publish => false,
        }
    }

    fn push_in_rebuild(
        &mut self,
        duty: Duty,
        record: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let output = cx.output();
        let staging = cx.shared.outbox.staging_of(output).filter(|_| record.row.is_some());
        if self.drops(duty, staging.is_some(), record, cx) {
            return Ok(());
        }
        let key = self.key_format.encode_read(record.key, record.wire_key, &mut self.key)?;
        let value = format::encode(&*self.codec, &record.value, &mut self.value)?;
        if staging.is_none() || duty == Duty::Claim && !cx.is_in_read_only_scan() {
            cx.write(record.time, key, value, record.headers)?;
            cx.shared.counters.records_out += 1;
        }
        let Some(staging) = staging else { return Ok(()) };
        let digest = |value| digest_of_value(value, self.codec.name() == format::Json.name());
        let (staged, headers) = match duty {
            Duty::Claim => (Staged::Claim(value.map(digest)), WireHeaders::default()),
            Duty::Witness => (Staged::Witnessed(value.map(digest)), WireHeaders::default()),
            _ => {
                // Find here what the output would refuse, where the error policy applies. A row from before the switch
                // may be too old by now, and the publisher then gives it the present time.
                cx.shared.outbox.check_size(output, key, value, record.headers)?;
                if duty == Duty::Stage {
                    cx.shared.outbox.check(output, record.time, key.is_some(), cx.shared.now)?;
                    cx.shared.counters.records_out += 1;
                }
                (Staged::of_new_version(duty, record.time, value), record.headers)
            }
        };
        cx.write_staged(staging, key, staged, headers, &mut self.staged).map_err(|error| cx.unstaged(&error))
    }
}

impl Operator for Sink {
    fn prepare(&mut self, after: Needs) -> Needs {
        after
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let topic = cx.shared.outbox.topic(cx.output()).as_str();
        self.key_format.bind(&cx.shared.schemas, topic);
        format::bind(&mut self.codec, &cx.shared.schemas, topic);
        Ok(())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        if let Some(duty) = cx.rebuild_duty() {
            return self.push_in_rebuild(duty, record, cx);
        }
        let key = self.key_format.encode_read(record.key, record.wire_key, &mut self.key)?;
        let value = format::encode(&*self.codec, &record.value, &mut self.value)?;
        cx.write(record.time, key, value, record.headers)?;
        cx.shared.counters.records_out += 1;
        Ok(())
    }

    /// Withdraws the claim to a window that has closed. The new version may not compute closed windows again, and the
    /// row would then be deleted for no reason. If it does, the witness claims them.
    fn retire(&mut self, _: Port, row: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let staging = cx.shared.outbox.staging_of(cx.output());
        let (Some(Duty::Claim), Some(staging)) = (cx.rebuild_duty(), staging) else { return Ok(()) };
        let key = match self.key_format.encode_read(row.key, None, &mut self.key) {
            // A key that cannot be encoded was never written.
            Err(error) if error.needed_schema().is_none() => return Ok(()),
            key => key?,
        };
        cx.write_staged(staging, key, Staged::Claim(None), WireHeaders::default(), &mut self.staged)
            .map_err(|error| cx.unstaged(&error))
    }
}
