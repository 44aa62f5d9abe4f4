//! Queries and taps: ways to look into a task that change nothing about its work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::{StopReason, Task, TaskFailure};
use crate::operator::Tap;
use crate::operator::rows::{Page, Selection};
use crate::state::StateError;
use anabranch_types::Name;

impl Task {
    /// Reads one page of the committed rows of `step`. Returns None if the step has no rows to show.
    pub fn query(&mut self, step: &Name, selection: &Selection) -> Result<Option<Page>, TaskFailure> {
        let Ok(at) = self.stage.states.binary_search(step) else { return Ok(None) };
        // B4: the old version answers until the switch.
        if self.follower.is_some() {
            return Ok(None);
        }
        let mut keepers = self.stage.nodes.iter().filter(|node| node.wiring.state == Some(at));
        let Some(rows) = keepers.find_map(|node| node.operator.queryable()) else { return Ok(None) };
        let committed = self.shared.states[at].committed();
        let read = catch_unwind(AssertUnwindSafe(|| selection.read(rows, committed.state)));
        let page = read.map_err(|_| TaskFailure::new("a step panicked while it showed its state"))?;
        page.map(Some).map_err(|error| match error.into() {
            StopReason::Failed(failure) => failure,
            // Only a step that processes a record can be blocked, and a query processes none.
            StopReason::Blocked(request) => TaskFailure::new(format!("a query cannot wait for {request}")),
        })
    }

    /// How many keys its steps store, their bookkeeping included. It reads them all.
    pub fn count_stored_keys(&mut self) -> Result<usize, StateError> {
        const SCAN_KEYS: usize = 4096;
        let mut count = 0;
        for state in &mut self.shared.states {
            let mut from = Vec::new();
            loop {
                let keys = state.keys(&from, &[u8::MAX], SCAN_KEYS)?;
                let Some(last) = keys.last() else { break };
                (count, from) = (count + keys.len(), [last, &[0][..]].concat());
            }
        }
        Ok(count)
    }

    pub fn set_taps(&mut self, taps: Vec<Arc<Tap>>) {
        self.shared.taps = taps;
    }
}
