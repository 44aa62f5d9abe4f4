//! `to`: encodes records into a topic.

use std::sync::Arc;

use super::{Context, Fault, Needs, Operator, Port, Record};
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

    fn open(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        let topic = cx.work.outbox.topic(cx.output()).as_str();
        self.key_format.bind(&cx.work.schemas, topic);
        format::bind(&mut self.codec, &cx.work.schemas, topic);
        Ok(())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let key = self.key_format.encode_read(record.key, record.wire_key, &mut self.key)?;
        let value = format::encode(&*self.codec, &record.value, &mut self.value)?;
        cx.write(record.time, key, value, record.headers)?;
        cx.work.counters.records_out += 1;
        Ok(())
    }
}
