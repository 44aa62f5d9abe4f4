//! Passes records on unchanged. It is the node where flows merge, and the entry for a repartition topic.

use super::{KeyUse, Needs, Operator, OperatorContext, OperatorError, Port, Record};

#[derive(Clone)]
pub struct PassThrough;

impl Operator for PassThrough {
    fn prepare(&mut self, after: Needs) -> Needs {
        after
    }

    fn key_use(&self) -> KeyUse<'_> {
        KeyUse::Keeps
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        // Branches that merge again and again multiply a record without evaluating anything.
        cx.spend(1)?;
        cx.emit(record)
    }
}
