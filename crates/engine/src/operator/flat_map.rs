//! `flat_map`: emits one event for each item of a list. Downstream, each item is a record of its own, and can fail
//! without the others.

use super::{Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::expr::Expr;
use crate::record::{Body, Value, ValueError};

#[derive(Clone)]
pub struct FlatMap(pub Expr);

impl Operator for FlatMap {
    fn prepare(&mut self, after: Needs) -> Needs {
        after.of_another_value().reading(self.0.reads())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        match self.0.eval(&cx.env(record))? {
            Value::List(items) => items.iter().try_for_each(|item| {
                cx.spend(1)?;
                cx.emit(&Record { value: Body::Owned(item), ..*record })
            }),
            other => Err(ValueError::new(format!("`flat_map` must give a list, not {}", other.type_name())).into()),
        }
    }
}
