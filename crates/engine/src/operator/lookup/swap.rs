//! Gives each event its lookup key, so that a repartition takes the event to its row. The original key goes into the
//! attachment.
//!
//! Other steps do the same with [`Rekey`](crate::operator::Rekey), whose attachment has a different encoding. Both
//! encodings are stored in repartition topics, so neither operator can replace the other.

use std::sync::Arc;

use super::LookupSpec;
use crate::operator::{Needs, Operator, OperatorContext, OperatorError, Port, Record};

#[derive(Clone)]
pub struct SwapKey {
    spec: Arc<LookupSpec>,
    key: Vec<u8>,
    attachment: Vec<u8>,
}

impl SwapKey {
    pub fn new(spec: LookupSpec) -> Self {
        Self { spec: Arc::new(spec), key: Vec::new(), attachment: Vec::new() }
    }
}

impl Operator for SwapKey {
    fn prepare(&mut self, after: Needs) -> Needs {
        self.spec.needs(after)
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (key, _) = self.spec.key_of(record, &mut self.key, cx)?;
        self.attachment.clear();
        // The first byte tells an empty key from none.
        if let Some(own) = record.key {
            self.attachment.push(0);
            self.attachment.extend_from_slice(own);
        }
        cx.emit(&Record { key, attachment: &self.attachment, ..*record })
    }
}
