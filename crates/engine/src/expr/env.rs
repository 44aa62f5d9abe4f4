//! What an expression sees of one record, and how much it may do.

use std::cell::Cell;

use super::EvalError;
use crate::record::{Body, Value};
use anabranch_types::Millis;
use anabranch_types::batch::WireHeaders;

/// The most evaluation steps for one record, over all its expressions.
const MAX_STEPS: usize = 10_000_000;
/// Reading or making this much text costs one step.
const BYTES_PER_STEP: usize = 16;

/// What an error costs when evaluation goes on in spite of it, since its message was made all the same.
const ERROR_STEPS: usize = 16;

/// The values of the names in a [`Scope`](super::Scope): `Env { key, value: &body, ..Env::new(&budget) }`.
#[derive(Clone, Copy)]
pub struct Env<'a> {
    /// The key as text. It is checked for UTF-8 only when an expression reads it.
    pub key: Option<&'a [u8]>,
    pub value: &'a Body<'a>,
    pub timestamp: Millis,
    pub headers: WireHeaders<'a>,
    pub source: Source<'a>,
    pub state: &'a Value,
    pub sequence: i64,
    pub window_start: Millis,
    pub window_end: Millis,
    /// The results of the calls that [`Expr::compile_aggregate`](super::Expr::compile_aggregate) gave, in its order.
    pub aggregates: &'a [Value],
    pub budget: &'a EvalBudget,
}

impl<'a> Env<'a> {
    /// An environment in which everything is null, zero or empty.
    #[inline]
    pub fn new(budget: &'a EvalBudget) -> Self {
        Self {
            key: None,
            value: &Body::Null,
            timestamp: 0,
            headers: WireHeaders::default(),
            source: Source::default(),
            state: &Value::Null,
            sequence: 0,
            window_start: 0,
            window_end: 0,
            aggregates: &[],
            budget,
        }
    }
}

/// Where a record was read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Source<'a> {
    pub topic: &'a str,
    pub partition: u32,
    pub offset: i64,
}

/// Counts the work of all the expressions on one record, and stops them at a limit. It counts steps rather than time,
/// so a record has the same result on every machine. Make a new one, or reset it, before each record.
#[derive(Clone, Debug, Default)]
pub struct EvalBudget {
    steps: Cell<usize>,
    /// Calls of `random()`, each of which must give another number.
    draws: Cell<u64>,
}

impl EvalBudget {
    /// A budget with only `steps` left.
    pub(super) fn of(steps: usize) -> Self {
        Self { steps: Cell::new(MAX_STEPS - steps), draws: Cell::new(0) }
    }

    /// Starts on the next record.
    #[inline]
    pub fn reset(&self) {
        self.steps.set(0);
        self.draws.set(0);
    }

    /// Counts `steps`, before the work that they stand for. Once this has failed it fails until the next reset.
    #[inline]
    pub fn spend(&self, steps: usize) -> Result<(), EvalError> {
        self.steps.set(self.steps.get().saturating_add(steps));
        if self.steps.get() > MAX_STEPS { Err(exhausted()) } else { Ok(()) }
    }

    /// The steps counted since the last reset, by which a task can bound a slice of work.
    pub fn spent(&self) -> usize {
        self.steps.get()
    }

    /// Counts reading or making this much text.
    #[inline]
    pub(super) fn spend_bytes(&self, bytes: usize) -> Result<(), EvalError> {
        self.spend(bytes / BYTES_PER_STEP)
    }

    /// Counts reading `value`, but not what is nested in it.
    #[inline]
    pub(super) fn spend_length(&self, value: &Value) -> Result<(), EvalError> {
        match value {
            Value::List(items) => self.spend(items.len()),
            Value::Map(map) => self.spend(map.fields().len()),
            Value::Optional(_) => Ok(()),
            _ => self.spend_bytes(value.weight()),
        }
    }

    /// Counts walking all of `value`.
    #[inline]
    pub(super) fn spend_walk(&self, value: &Value) -> Result<(), EvalError> {
        // An item of a list or map can weigh as little as two bytes.
        if value.levels() > 0 { self.spend(value.weight() / 4) } else { self.spend_bytes(value.weight()) }
    }

    /// Counts an error that does not end the evaluation.
    #[cold]
    pub(super) fn spend_error(&self) -> Result<(), EvalError> {
        self.spend(ERROR_STEPS)
    }

    pub(super) fn next_draw(&self) -> u64 {
        self.draws.replace(self.draws.get() + 1)
    }
}

#[cold]
fn exhausted() -> EvalError {
    EvalError::new("the record needs more than the limit of ten million evaluation steps")
}
