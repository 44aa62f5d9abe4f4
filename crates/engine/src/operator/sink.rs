//! `to`: encodes records and appends them to the outbox, for one topic.

use std::sync::Arc;

use super::{Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::format::{self, Codec, KeyFormat};

#[derive(Clone)]
pub struct Sink {
    codec: Arc<dyn Codec>,
    key_format: KeyFormat,
    key: Vec<u8>,
    value: Vec<u8>,
}

impl Sink {
    pub fn new(codec: Arc<dyn Codec>, key_format: KeyFormat) -> Self {
        Self { codec, key_format, key: Vec::new(), value: Vec::new() }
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
        let key = self.key_format.encode_read(record.key, record.wire_key, &mut self.key)?;
        let value = format::encode(&*self.codec, &record.value, &mut self.value)?;
        cx.write(record.time, key, value, record.headers)?;
        cx.shared.counters.records_out += 1;
        Ok(())
    }
}
