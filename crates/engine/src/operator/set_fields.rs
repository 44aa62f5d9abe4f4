//! `set` and `drop`: change some fields, and leave the others as they were read.

use std::sync::Arc;

use super::{KeyUse, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::expr::Shape;
use crate::record::{Patch, Path};

#[derive(Clone)]
pub struct SetFields {
    /// A field with no shape is removed.
    changes: Arc<[(Path, Option<Shape>)]>,
    patch: Patch,
}

impl SetFields {
    pub fn new(changes: Vec<(Path, Option<Shape>)>) -> Self {
        Self { changes: changes.into(), patch: Patch::default() }
    }
}

impl Operator for SetFields {
    fn prepare(&mut self, after: Needs) -> Needs {
        let mut needs = after;
        for (path, shape) in self.changes.iter() {
            path.reads().inspect(|field| needs.fields.add(field));
            shape.as_ref().inspect(|shape| needs.fields.merge(&shape.reads()));
        }
        needs
    }

    fn key_use(&self) -> KeyUse<'_> {
        KeyUse::Keeps
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        if record.is_delete() {
            return cx.emit(record);
        }
        let env = cx.env(record);
        self.patch.clear();
        for (path, shape) in self.changes.iter() {
            match shape {
                Some(shape) => self.patch.set(&record.value, path, shape.eval(&env)?)?,
                None => self.patch.remove(&record.value, path)?,
            }
        }
        cx.emit(&Record { value: self.patch.over(&record.value), ..*record })
    }
}
