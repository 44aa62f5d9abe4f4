//! `changes`: turns rows into events, and leaves deletes out.

use super::{Context, Fault, Needs, Operator, Port, Record};
use anabranch_types::{Offset, OrderKey};

#[derive(Clone)]
pub struct Changes {
    /// Each row is as a record of a table's topic has it, and so takes that record's place in event-time order.
    pub is_of_one_table: bool,
}

impl Operator for Changes {
    fn prepare(&mut self, after: Needs) -> Needs {
        after
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        if record.is_delete() {
            return Ok(());
        }
        let partition = cx.work.task.partition;
        let computed = OrderKey { watermark: record.watermark, topic: OrderKey::CHANGES, partition, offset: Offset(0) };
        let order = if self.is_of_one_table { record.order } else { Some(&computed) };
        cx.emit(&Record { row: None, order, ..*record })
    }

    fn retire(&mut self, _: Port, _: &Record<'_>, _: &mut Context<'_>) -> Result<(), Fault> {
        Ok(())
    }
}
