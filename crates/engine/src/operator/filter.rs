//! `filter`: keeps the records for which an expression is true.
//!
//! On a table, a row that stops passing becomes a delete. The filter has no state: the row's
//! [`FilterMemo`](super::FilterMemo) says whether the row passed last time.

use super::{Needs, Operator, OperatorContext, OperatorError, Port, Record, RowChange};
use crate::expr::Expr;
use crate::record::Body;
use anabranch_types::Name;

#[derive(Clone)]
pub struct Filter {
    pub condition: Expr,
    pub flow: Name,
}

impl Operator for Filter {
    fn prepare(&mut self, after: Needs) -> Needs {
        after.reading(self.condition.reads())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let Some(row) = record.row else {
            return if self.condition.test(&cx.env(record))? { cx.emit(record) } else { Ok(()) };
        };
        // Downstream steps only have the row if this filter let its last value through.
        let existed = row.existed && !row.memo.was_hidden_in(&self.flow);
        let record = Record { row: Some(RowChange { existed, ..row }), ..*record };
        let passes = if record.is_delete() { Ok(false) } else { self.condition.test(&cx.env(&record)) };
        // If the condition fails with an error, nothing is emitted, so a row that was hidden stays hidden.
        if passes == Ok(false) || (passes.is_err() && !existed) {
            row.memo.hide_in(&self.flow);
        }
        match passes? {
            true => cx.emit(&record),
            false if existed => cx.emit(&Record { value: Body::Null, ..record }),
            false => Ok(()),
        }
    }
}
