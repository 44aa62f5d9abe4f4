//! Hands records on unchanged: where flows merge, and where a repartition is read.

use super::{Context, Fault, KeyUse, Needs, Operator, Port, Record};

#[derive(Clone)]
pub struct Pass;

impl Operator for Pass {
    fn prepare(&mut self, after: Needs) -> Needs {
        after
    }

    fn key_use(&self) -> KeyUse<'_> {
        KeyUse::Keeps
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        // Branches that merge again and again multiply a record without evaluating anything.
        cx.spend(1)?;
        cx.emit(record)
    }
}
