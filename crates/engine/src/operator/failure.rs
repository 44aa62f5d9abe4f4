//! The errors of operators and tasks.
//!
//! An operator returns an [`OperatorError`]. If the error policy does not absorb that error, the task stops with a
//! [`TaskFailure`]. An operator that is only blocked stops the task too, but with a [`Request`] and no failure.

use std::fmt;

use super::Request;
use crate::record::ValueError;
use crate::state::StateError;
use anabranch_types::{Name, Offset, Partition};

/// Why an operator did not finish. Each variant holds one pointer, so that results on the hot path stay small.
#[derive(Debug)]
pub enum OperatorError {
    /// The record that was pushed is bad. The graph applies the error policy at the operator that returned this.
    Record(ValueError),
    /// The task must stop before this record or result, whatever the policy.
    Stop(Box<TaskFailure>),
    /// The task must stop before this record or result, and try it again once it has the reply.
    Blocked(Box<Request>),
    /// The local store has failed.
    State(Box<StateError>),
    /// The source record would move its partition past [`max_watermark`](super::InputPosition::max_watermark). It has
    /// had no effect, and stays unread.
    PastMaxWatermark,
}

const _: () = assert!(size_of::<Result<(), OperatorError>>() <= 2 * size_of::<usize>());

impl OperatorError {
    /// Whether the same input would meet this error at the same place, so that a replay can stop just short of it.
    pub fn is_replayable(&self) -> bool {
        matches!(self, Self::Stop(_) | Self::Blocked(_))
    }
}

impl From<ValueError> for OperatorError {
    fn from(error: ValueError) -> Self {
        Self::Record(error)
    }
}

impl From<StateError> for OperatorError {
    fn from(error: StateError) -> Self {
        Self::State(Box::new(error))
    }
}

/// Why a task that has started does no more work.
#[derive(Debug)]
pub enum StopReason {
    /// The task goes on after an edit or a skip, or is created again.
    Failed(TaskFailure),
    /// The task goes on once its caller has answered the request.
    Blocked(Request),
}

/// Why a task has failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskFailure {
    /// The record that failed or, for a window's result, the last one read.
    pub record: Option<(Partition, Offset)>,
    pub flow: Option<Name>,
    pub step: Option<String>,
    pub cause: String,
    /// Whether the task stopped only because of `errors: fail`. Any other policy would have gone on.
    pub is_by_policy: bool,
    /// Whether the record exceeded its budget part of the way through. The task undoes all that the record did, and
    /// then applies the error policy.
    pub is_over_budget: bool,
    /// Whether the local store failed, so that creating the task again may help. Any other failure needs an edit.
    pub transient: bool,
    /// Whether the local state was unreadable. The task finds that state empty when it is created again.
    pub corrupted: bool,
}

impl TaskFailure {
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
        }
    }
}

impl From<StateError> for TaskFailure {
    fn from(error: StateError) -> Self {
        let corrupted = matches!(error, StateError::Unreadable { .. });
        Self { transient: !matches!(error, StateError::Newer { .. }), corrupted, ..Self::new(error) }
    }
}

impl From<OperatorError> for StopReason {
    fn from(error: OperatorError) -> Self {
        match error {
            OperatorError::Record(error) => Self::Failed(TaskFailure::new(error)),
            OperatorError::Stop(failure) => Self::Failed(*failure),
            OperatorError::Blocked(request) => Self::Blocked(*request),
            OperatorError::State(error) => Self::Failed((*error).into()),
            OperatorError::PastMaxWatermark => Self::Failed(TaskFailure::new("a source has read past its limit")),
        }
    }
}

impl fmt::Display for TaskFailure {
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
