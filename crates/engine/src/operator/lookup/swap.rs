//! Gives each event its lookup key, so that a repartition takes it to its row. Its own key goes into the attachment.
//!
//! Other steps do the like with [`Rekey`](crate::operator::Rekey), whose attachment has another form. Both are stored
//! in repartition topics, so neither can stand in for the other.

use std::sync::Arc;

use super::Spec;
use crate::operator::{Context, Fault, Needs, Operator, Port, Record};

#[derive(Clone)]
pub struct Swap {
    spec: Arc<Spec>,
    key: Vec<u8>,
    attachment: Vec<u8>,
}

impl Swap {
    pub fn new(spec: Spec) -> Self {
        Self { spec: Arc::new(spec), key: Vec::new(), attachment: Vec::new() }
    }
}

impl Operator for Swap {
    fn prepare(&mut self, after: Needs) -> Needs {
        self.spec.needs(after)
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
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
