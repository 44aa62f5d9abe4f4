//! `map`: replaces the value.

use std::sync::Arc;

use super::{KeyUse, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::expr::{Scratch, Shape};

#[derive(Clone)]
pub struct Map {
    shape: Arc<Shape>,
    scratch: Scratch,
}

impl Map {
    pub fn new(shape: Shape) -> Self {
        Self { shape: Arc::new(shape), scratch: Scratch::default() }
    }
}

impl Operator for Map {
    fn prepare(&mut self, after: Needs) -> Needs {
        after.of_another_value().reading(&self.shape.reads())
    }

    fn key_use(&self) -> KeyUse<'_> {
        KeyUse::Keeps
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        if record.is_delete() {
            return cx.emit(record);
        }
        let value = self.shape.eval_into(&cx.env(record), &mut self.scratch)?;
        cx.emit(&Record { value, ..*record })
    }
}
