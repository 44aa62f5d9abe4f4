//! Groups whole events by a step's key, for `fold`, `dedupe`, `call` and `join`.
//!
//! A repartition goes by the record's key, but the step must emit the event under its original key. So [`Rekey`] moves
//! the original key into the record's attachment, and [`with_original_key`] puts it back.

use std::sync::Arc;

use super::{FieldOrder, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::expr::Shape;
use crate::record::ValueError;
use crate::state::MAX_KEY_BYTES;

/// The first byte of an attachment. With no attachment, the event's own key is the step's.
const NO_OWN_KEY: u8 = 0;
const OWN_KEY: u8 = 1;

/// The half of a step that runs before its repartition: it gives each event the step's key.
#[derive(Clone)]
pub struct Rekey {
    /// With none, the event's own key.
    by: Option<Arc<Shape>>,
    order: FieldOrder,
    /// Whether an event with no key goes on, so that a join can emit it as unmatched.
    allows_null: bool,
    key: Vec<u8>,
    attachment: Vec<u8>,
}

impl Rekey {
    pub fn new(by: Option<Shape>, order: FieldOrder, allows_null: bool) -> Self {
        Self { by: by.map(Arc::new), order, allows_null, key: Vec::new(), attachment: Vec::new() }
    }
}

impl Operator for Rekey {
    fn prepare(&mut self, after: Needs) -> Needs {
        after.reading(&self.by.as_ref().map(|by| by.reads()).unwrap_or_default())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.key.clear();
        let key = match &self.by {
            Some(by) => {
                let group = by.eval(&cx.env(record)).map_err(absent_group)?;
                self.order.write(&group, &mut self.key)?.then_some(&self.key[..])
            }
            None => record.key,
        };
        match key {
            None if self.allows_null => {}
            None if self.by.is_some() => return Err(null_group().into()),
            _ => drop(storable_key(key)?),
        }
        self.attachment.clear();
        if key != record.key {
            self.attachment.push(if record.key.is_some() { OWN_KEY } else { NO_OWN_KEY });
            self.attachment.extend_from_slice(record.key.unwrap_or_default());
        }
        cx.emit(&Record { key, attachment: &self.attachment, ..*record })
    }
}

/// Calls `take` with the step's key, and with the event as it was before any [`Rekey`]. If `take` fails, the error
/// policy gets that original event.
#[inline]
pub fn with_original_key<'a>(
    record: &Record<'a>,
    cx: &mut OperatorContext<'_>,
    take: impl FnOnce(Option<&'a [u8]>, &Record<'a>, &mut OperatorContext<'_>) -> Result<(), OperatorError>,
) -> Result<(), OperatorError> {
    let key = match record.attachment {
        [] => record.key,
        [NO_OWN_KEY] => None,
        [OWN_KEY, own @ ..] => Some(own),
        _ => return Err(cx.stop("the repartition record is damaged")),
    };
    let event = Record { key, attachment: &[], ..*record };
    match take(record.key, &event, cx) {
        Err(OperatorError::Record(error)) => cx.reject(&event, &error),
        outcome => outcome,
    }
}

const WAYS_OUT: &str = "give a default with `coalesce`, or drop such records with a `filter` before this step";

#[cold]
pub fn null_group() -> ValueError {
    ValueError::new(format!("the group is null: `by` gave no key; {WAYS_OUT}"))
}

#[cold]
pub fn no_key() -> ValueError {
    ValueError::new(format!("the group is null: the record has no key, and the step no `by`; in `by`, {WAYS_OUT}"))
}

/// Adds advice to an `error` from `by`, if the error is that a field is absent.
#[cold]
pub fn absent_group(error: ValueError) -> ValueError {
    if error.is_missing() { ValueError::new(format!("{error}; {WAYS_OUT}")) } else { error }
}

/// Refuses a key that no state can be kept under.
pub fn storable_key(key: Option<&[u8]>) -> Result<&[u8], ValueError> {
    match key {
        None => Err(no_key()),
        Some(key) if key.len() > MAX_KEY_BYTES => {
            Err(ValueError::new(format!("the key is longer than the limit of {} KiB", MAX_KEY_BYTES >> 10)))
        }
        Some(key) => Ok(key),
    }
}
