//! `set_headers`: sets headers, or with null removes them.

use std::sync::Arc;

use super::{Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::expr::Expr;
use crate::record::Value;
use anabranch_types::batch::HeadersBuf;

#[derive(Clone)]
pub struct SetHeaders {
    changes: Arc<[(String, Expr)]>,
    headers: HeadersBuf,
    text: Vec<u8>,
}

impl SetHeaders {
    pub fn new(changes: Vec<(String, Expr)>) -> Self {
        Self { changes: changes.into(), headers: HeadersBuf::default(), text: Vec::new() }
    }
}

impl Operator for SetHeaders {
    fn prepare(&mut self, after: Needs) -> Needs {
        self.changes.iter().fold(after, |needs, (_, expr)| needs.reading(expr.reads()))
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.headers.clear();
        for (name, value) in record.headers.iter() {
            if self.changes.iter().all(|(changed, _)| changed.as_bytes() != name) {
                self.headers.push(name, value);
            }
        }
        let env = cx.env(record);
        for (name, expr) in self.changes.iter() {
            match expr.eval(&env) {
                // A delete has no value to read, and must get through all the same.
                Err(_) if record.is_delete() => {}
                Err(error) => return Err(error.into()),
                Ok(Value::Null) => {}
                Ok(Value::Bytes(bytes)) => self.headers.push(name.as_bytes(), Some(&bytes)),
                Ok(value) => {
                    self.text.clear();
                    value.write_text(&mut self.text)?;
                    self.headers.push(name.as_bytes(), Some(&self.text));
                }
            }
        }
        cx.emit(&Record { headers: self.headers.as_wire(), ..*record })
    }
}
