//! `lookup` from events into the current rows of a table. Events wait for nothing, so the step has no state of its own.

use std::sync::Arc;

use super::{LookupKey, LookupSpec};
use crate::operator::table::{FileTable, KeyCheck, ROWS, find_value};
use crate::operator::{KeyUse, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use anabranch_types::Millis;

/// Where the rows that are looked up are kept.
#[derive(Clone)]
pub enum RowSource {
    /// In the state of a table of the same task.
    Local,
    /// In this one of the plan's global tables.
    Global(usize),
    /// In a file. With a `history`, an event sees the version of its own time.
    File { table: Arc<FileTable>, history: Option<Millis> },
}

#[derive(Clone)]
pub struct Latest {
    spec: Arc<LookupSpec>,
    rows: RowSource,
    key: Vec<u8>,
    stored_key: Vec<u8>,
    check: Option<KeyCheck>,
}

impl Latest {
    pub fn new(spec: LookupSpec, rows: RowSource, check: Option<KeyCheck>) -> Self {
        Self { spec: Arc::new(spec), rows, key: Vec::new(), stored_key: Vec::new(), check }
    }
}

impl Operator for Latest {
    fn prepare(&mut self, after: Needs) -> Needs {
        Needs { placement: after.placement || matches!(self.rows, RowSource::Local), ..self.spec.needs(after) }
    }

    fn key_use(&self) -> KeyUse<'_> {
        match (&self.rows, &self.spec.key) {
            (RowSource::Local, LookupKey::Own | LookupKey::Swapped) => KeyUse::Finds(&[ROWS]),
            _ => KeyUse::Other,
        }
    }

    fn open(&mut self, _: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.check.iter_mut().for_each(KeyCheck::open);
        Ok(())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (key, event) = self.spec.key_of(record, &mut self.key, cx)?;
        let Some(key) = key else { return self.spec.emit_event(&event, None, cx) };
        if let Some(check) = self.check.as_mut().filter(|check| !check.is_done()) {
            match self.rows {
                RowSource::Local => check.note_lookup(key, None, cx)?,
                RowSource::Global(table) => {
                    if let Some(table) = cx.shared.globals[table].clone() {
                        check.note_lookup(key, Some(&table), cx)?;
                    }
                }
                RowSource::File { .. } => {}
            }
        }
        let (found, in_file);
        let row = match &self.rows {
            RowSource::Local => {
                found = find_value(key, &mut self.stored_key, cx.state_mut())?;
                found.as_ref()
            }
            RowSource::Global(table) => {
                found = cx.shared.globals[*table].as_ref().and_then(|table| table.get(key));
                found.as_ref()
            }
            RowSource::File { history: Some(history), .. } if event.time < event.watermark.saturating_sub(*history) => {
                None
            }
            RowSource::File { table, history } => {
                in_file = if history.is_some() { table.as_of(key, event.time) } else { table.latest(key) };
                in_file.as_deref()
            }
        };
        self.spec.emit_event(&event, row, cx)
    }
}
