//! `key_by`: replaces the key. The record is only repartitioned if a later step needs that.

use super::{KeyExpr, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::expr::Expr;

#[derive(Clone)]
pub struct KeyBy {
    expr: KeyExpr,
    key: Vec<u8>,
}

impl KeyBy {
    pub fn new(expr: Expr) -> Self {
        Self { expr: KeyExpr::as_given(expr), key: Vec::new() }
    }
}

impl Operator for KeyBy {
    fn prepare(&mut self, after: Needs) -> Needs {
        after.reading(self.expr.expr.reads())
    }

    fn order_key_fields(&mut self) {
        self.expr = KeyExpr::new(self.expr.expr.clone());
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let has_key = self.expr.write(&cx.env(record), &mut self.key)?;
        let wire_key = record.wire_key.filter(|_| self.expr.expr.is_key());
        cx.emit(&Record { key: has_key.then_some(&self.key), wire_key, ..*record })
    }
}
