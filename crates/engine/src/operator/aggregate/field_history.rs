//! Makes a field that one edit dropped and another brought back start empty, without a pass over the state.
//!
//! The state lists every aggregate call that it has had. Each edit that brings a call back raises the **fields
//! version**. A stored summary has the version under which it was last used. When the summary is next read, it loses
//! the accumulators of the calls that have come back since then.

use serde::{Deserialize, Serialize};

use super::codec::{FIELD_HISTORY, load, save};
use super::summary::{CompiledCall, Pages, Summary};
use crate::operator::OperatorError;
use crate::state::{State, StateError};

/// Every call that an aggregate's state has had, and the current fields version.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FieldHistory {
    pub version: u32,
    calls: Vec<CallHistory>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct CallHistory {
    tag: Vec<u8>,
    is_present: bool,
    /// The fields version at which the call last came back, or 0 if it never left.
    since: u32,
    /// Over rows: for each sending task, the number of its first contribution since the call came back.
    first_contributions: Vec<(u32, u64)>,
}

impl FieldHistory {
    pub fn load(state: &mut State) -> Result<Self, StateError> {
        Ok(load(state, FIELD_HISTORY)?.unwrap_or_default())
    }

    /// Notes that a revision with these calls is running.
    pub fn open(calls: &[CompiledCall], state: &mut State) -> Result<Self, StateError> {
        let stored = Self::load(state)?;
        let mut field_history = stored.clone();
        for history in &mut field_history.calls {
            let was_present =
                std::mem::replace(&mut history.is_present, calls.iter().any(|call| call.tag == history.tag));
            if history.is_present && !was_present {
                field_history.version = stored.version + 1;
                (history.since, history.first_contributions) = (field_history.version, Vec::new());
            }
        }
        for call in calls.iter().filter(|call| stored.calls.iter().all(|history| history.tag != call.tag)) {
            field_history.calls.push(CallHistory {
                tag: call.tag.clone(),
                is_present: true,
                since: 0,
                first_contributions: Vec::new(),
            });
        }
        if field_history != stored {
            save(state, FIELD_HISTORY, &field_history)?;
        }
        Ok(field_history)
    }

    /// Empties those accumulators of `summary` whose calls have come back since `fields_version`.
    pub fn upgrade(
        &self,
        summary: &mut Summary,
        fields_version: u32,
        calls: &[CompiledCall],
        pages: &mut Pages<'_>,
    ) -> Result<(), OperatorError> {
        let mut returned = self.calls.iter().filter(|history| history.since > fields_version);
        returned.try_for_each(|history| summary.forget(&history.tag, calls, pages))
    }

    /// Notes that the task `sender` has sent the contribution with this `number`.
    pub fn note_contribution(&mut self, sender: u32, number: u64, state: &mut State) -> Result<(), StateError> {
        let mut has_changed = false;
        for history in
            self.calls.iter_mut().filter(|history| history.since > 0 && history.first_contribution(sender).is_none())
        {
            history.first_contributions.push((sender, number));
            has_changed = true;
        }
        if has_changed { save(state, FIELD_HISTORY, self) } else { Ok(()) }
    }

    /// Prepares a contribution for its retraction. Empties the accumulators that its group has since forgotten, because
    /// the group has nothing to subtract them from.
    pub fn upgrade_contribution(
        &self,
        row_contribution: &mut Summary,
        sender: u32,
        number: u64,
        calls: &[CompiledCall],
    ) -> Result<(), OperatorError> {
        let is_newer = |history: &&CallHistory| {
            history.since > 0 && history.first_contribution(sender).is_none_or(|first| number < first)
        };
        self.calls
            .iter()
            .filter(is_newer)
            .try_for_each(|history| row_contribution.forget(&history.tag, calls, &mut Pages::Absent))
    }
}

impl CallHistory {
    fn first_contribution(&self, sender: u32) -> Option<u64> {
        self.first_contributions.iter().find(|(own, _)| *own == sender).map(|(_, number)| *number)
    }
}
