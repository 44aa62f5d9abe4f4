//! `changes`: turns the changes of a table into a stream of events, and leaves deletes out.

use super::{Needs, Operator, OperatorContext, OperatorError, Port, Record};
use anabranch_types::{Duty, Offset, OrderKey};

#[derive(Clone)]
pub struct Changes {
    /// Whether each change comes straight from one record of a table's topic. The event then takes that record's
    /// position in event-time order.
    pub is_of_one_table: bool,
}

impl Operator for Changes {
    fn prepare(&mut self, after: Needs) -> Needs {
        after
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        // B6: rows that are derived anew have not changed for any reason in the input.
        if record.is_delete() || cx.rebuild_duty() == Some(Duty::Rederive) {
            return Ok(());
        }
        let partition = cx.shared.task.partition;
        let computed = OrderKey { watermark: record.watermark, topic: OrderKey::CHANGES, partition, offset: Offset(0) };
        let order = if self.is_of_one_table { record.order } else { Some(&computed) };
        cx.emit(&Record { row: None, order, ..*record })
    }

    fn retire(&mut self, _: Port, _: &Record<'_>, _: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        Ok(())
    }
}
