//! Stops a lookup that could never match, because Kafka Connect has wrapped the keys of one side.

use super::connect::Wrapping;
use super::debezium::looks_like_change;
use super::{ROWS, find_value};
use crate::operator::scan::beyond;
use crate::operator::{Context, Fault, Needs, Operator, Port, Record};
use crate::record::{Value, excerpt};
use crate::state::{State, StateError};

const THEN: &str = "With `on_state_loss: allow`, a table is then read again";

/// Takes the changes of a table that keeps its records' keys, and that is looked up by computed ones.
#[derive(Clone)]
pub struct KeyCheck;

impl Operator for KeyCheck {
    fn prepare(&mut self, after: Needs) -> Needs {
        after
    }

    fn push(&mut self, _: Port, change: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let key = change.key.filter(|_| !change.value.is_null()).unwrap_or_default();
        let Some(wrapping) = Wrapping::of(key) else { return Ok(()) };
        // Not an error of the record: `errors: skip` would leave the table empty.
        Err(cx.stop(format_args!(
            "the table's key {} is wrapped as Kafka Connect writes it, so no lookup would match; on the table, set {}, \
             or `key_format: bytes` to match such keys as they are. {THEN}",
            shown(key),
            advice_for_table(wrapping, &change.value.to_value()?),
        )))
    }

    fn retire(&mut self, _: Port, _: &Record<'_>, _: &mut Context<'_>) -> Result<(), Fault> {
        Ok(())
    }
}

/// For a lookup by the records' own keys, where it does no harm if both sides are wrapped alike.
#[derive(Clone, Default)]
pub struct MissCheck {
    /// The table has been seen to have keys that are wrapped like these.
    possible: Vec<Option<Wrapping>>,
}

impl MissCheck {
    /// Stops the task if the table in its state has rows, and none with a key of the form of `missed`.
    pub fn check(&mut self, missed: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let own = Wrapping::of(missed);
        if self.possible.contains(&own) {
            return Ok(());
        }
        let Some(first) = cx.state_mut().keys(&[ROWS], &[ROWS + 1], 1)?.pop() else { return Ok(()) };
        let (side, advice) = match (own, Wrapping::of(&first[1..])) {
            (Some(own), _) if !has_row(&start(own), &beyond(&start(own)), cx.state_mut())? => {
                ("source", own.advice().into())
            }
            (None, Some(all)) if !has_row(&beyond(&start(all)), &[ROWS + 1], cx.state_mut())? => {
                let row = find_value(&first[1..], &mut Vec::new(), cx.state_mut())?;
                ("table", advice_for_table(all, &row.unwrap_or_default()))
            }
            _ => {
                self.possible.push(own);
                return Ok(());
            }
        };
        Err(cx.stop(format_args!(
            "the key {} can never match keys such as the table's {}, since only one side is wrapped as Kafka Connect \
             writes it; on the {side}, set {advice}. {THEN}",
            shown(missed),
            shown(&first[1..]),
        )))
    }
}

/// What to set on a table that has `row` under a key with this `wrapping`.
fn advice_for_table(wrapping: Wrapping, row: &Value) -> String {
    if looks_like_change(row) {
        return "`envelope: debezium`, since its values look like Debezium's change events".into();
    }
    format!("{}, or `envelope: debezium` if the topic holds Debezium's change events", wrapping.advice())
}

fn start(wrapping: Wrapping) -> Vec<u8> {
    [&[ROWS], wrapping.prefix()].concat()
}

fn has_row(from: &[u8], to: &[u8], state: &mut State) -> Result<bool, StateError> {
    Ok(!state.keys(from, to, 1)?.is_empty())
}

fn shown(key: &[u8]) -> String {
    excerpt(&String::from_utf8_lossy(key))
}
