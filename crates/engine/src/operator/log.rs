//! `log`: prints a value for each record. Printing is not part of the transaction, so a record may be printed again
//! after a crash.

use std::sync::Arc;

use super::{Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::expr::Shape;
use crate::record::Value;
use anabranch_types::Name;

#[derive(Clone)]
pub struct Log {
    pub shape: Arc<Shape>,
    pub flow: Name,
}

impl Operator for Log {
    fn prepare(&mut self, after: Needs) -> Needs {
        after.reading(&self.shape.reads())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (topology, flow) = (&cx.shared.task.topology, &self.flow);
        let shown = (!record.is_delete()).then(|| self.shape.eval(&cx.env(record))).transpose()?;
        match shown {
            _ if cx.shared.replaying || cx.shared.following.is_some() => {}
            None => {
                let key = String::from_utf8_lossy(record.key.unwrap_or_default());
                tracing::info!(target: "anabranch::operator::log", "{topology}/{flow}: deleted {key:?}");
            }
            // Text that could forge a line or steer a terminal stays in its JSON quotes.
            Some(Value::Text(text)) if !text.contains(char::is_control) => {
                tracing::info!(target: "anabranch::operator::log", "{topology}/{flow}: {text}")
            }
            Some(value) => tracing::info!(target: "anabranch::operator::log", "{topology}/{flow}: {value}"),
        }
        cx.emit(record)
    }
}
