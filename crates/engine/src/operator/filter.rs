//! `filter`: keeps the records for which an expression is true.

use super::{Context, Fault, Needs, Operator, Port, Record, Row};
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

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let Some(row) = record.row else {
            return if self.condition.test(&cx.env(record))? { cx.emit(record) } else { Ok(()) };
        };
        let existed = row.existed && !row.memo.was_hidden_in(&self.flow);
        let record = Record { row: Some(Row { existed, ..row }), ..*record };
        let passes = if record.is_delete() { Ok(false) } else { self.condition.test(&cx.env(&record)) };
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
