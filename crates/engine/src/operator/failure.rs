//! Why an operator did not finish, and why a task has stopped.

use std::fmt;

use crate::record::{SchemaRequest, ValueError};
use crate::state::StateError;
use anabranch_types::{Name, Offset, Partition, Topic};

/// Why an operator did not finish.
#[derive(Debug)]
pub enum Fault {
    /// The record that was pushed is at fault. The graph applies the error policy at that step.
    Record(ValueError),
    /// The task must stop before this record or result, whatever the policy.
    Stop(Box<Failure>),
    State(Box<StateError>),
}

impl From<ValueError> for Fault {
    fn from(error: ValueError) -> Self {
        Self::Record(error)
    }
}

impl From<StateError> for Fault {
    fn from(error: StateError) -> Self {
        Self::State(Box::new(error))
    }
}

/// Why a task has stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The record that failed or, for a window's result, the last one read.
    pub record: Option<(Partition, Offset)>,
    pub flow: Option<Name>,
    pub step: Option<String>,
    pub cause: String,
    /// Another policy than `fail` would have gone on.
    pub is_by_policy: bool,
    /// The record has exceeded its budget half way. The policy applies once all that it did has been taken back.
    pub is_over_budget: bool,
    /// The local store is at fault, so creating the task again may help. Otherwise it takes an edit.
    pub transient: bool,
    /// Its local state was unreadable, and the task finds it empty when it is created again.
    pub corrupted: bool,
    /// Nothing is at fault: the task goes on once it is told whether this topic exists.
    pub unknown_topic: Option<Topic>,
    /// Nothing is at fault, and the task goes on when the Schema Registry has answered this.
    pub awaited: Option<SchemaRequest>,
}

impl Failure {
    /// A failure that belongs to no record or step.
    pub fn new(cause: impl ToString) -> Self {
        Self {
            record: None,
            flow: None,
            step: None,
            cause: cause.to_string(),
            is_by_policy: false,
            is_over_budget: false,
            transient: false,
            corrupted: false,
            unknown_topic: None,
            awaited: None,
        }
    }
}

impl From<StateError> for Failure {
    fn from(error: StateError) -> Self {
        let corrupted = matches!(error, StateError::Unreadable { .. });
        Self { transient: !matches!(error, StateError::Newer { .. }), corrupted, ..Self::new(error) }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Record(error) => Self::new(error),
            Fault::Stop(failure) => *failure,
            Fault::State(error) => (*error).into(),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((partition, offset)) = &self.record {
            write!(f, "{partition} offset {offset}: ")?;
        }
        match (&self.flow, &self.step) {
            (Some(flow), Some(step)) => write!(f, "flow `{flow}`, step `{step}`: ")?,
            (None, Some(step)) => write!(f, "{step}: ")?,
            (_, None) => {}
        }
        f.write_str(&self.cause)
    }
}
