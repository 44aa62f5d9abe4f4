//! Makes a field that was dropped and has come back start empty, without a pass over the state.
//!
//! The state lists every call that it has had. Each edit that brings one back begins an **era**. A stored summary names
//! the era in which it was last used, and loses the accumulators that have come back since when it is next found.

use serde::{Deserialize, Serialize};

use super::codec::{ERAS, load, save};
use super::summary::{Call, Pages, Summary};
use crate::operator::Fault;
use crate::state::{State, StateError};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Eras {
    pub now: u32,
    calls: Vec<Life>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Life {
    tag: Vec<u8>,
    is_present: bool,
    /// The era in which it last came back.
    since: u32,
    /// Over rows: for each sending task, the number of the first share that it has given since.
    first_shares: Vec<(u32, u64)>,
}

impl Eras {
    pub fn load(state: &mut State) -> Result<Self, StateError> {
        Ok(load(state, ERAS)?.unwrap_or_default())
    }

    /// Notes that a revision with these calls is running.
    pub fn open(calls: &[Call], state: &mut State) -> Result<Self, StateError> {
        let stored = Self::load(state)?;
        let mut eras = stored.clone();
        for life in &mut eras.calls {
            let was_present = std::mem::replace(&mut life.is_present, calls.iter().any(|call| call.tag == life.tag));
            if life.is_present && !was_present {
                eras.now = stored.now + 1;
                (life.since, life.first_shares) = (eras.now, Vec::new());
            }
        }
        for call in calls.iter().filter(|call| stored.calls.iter().all(|life| life.tag != call.tag)) {
            eras.calls.push(Life { tag: call.tag.clone(), is_present: true, since: 0, first_shares: Vec::new() });
        }
        if eras != stored {
            save(state, ERAS, &eras)?;
        }
        Ok(eras)
    }

    /// Brings a `summary` from `era` up to date.
    pub fn renew(&self, summary: &mut Summary, era: u32, calls: &[Call], pages: &mut Pages<'_>) -> Result<(), Fault> {
        let mut returned = self.calls.iter().filter(|life| life.since > era);
        returned.try_for_each(|life| summary.forget(&life.tag, calls, pages))
    }

    /// Notes that `sender` gives the share with this `number`.
    pub fn note_share(&mut self, sender: u32, number: u64, state: &mut State) -> Result<(), StateError> {
        let mut has_changed = false;
        for life in self.calls.iter_mut().filter(|life| life.since > 0 && life.first_share(sender).is_none()) {
            life.first_shares.push((sender, number));
            has_changed = true;
        }
        if has_changed { save(state, ERAS, self) } else { Ok(()) }
    }

    /// Empties the accumulators of a share whose group has forgotten them, and so has nothing to take back.
    pub fn renew_share(&self, share: &mut Summary, sender: u32, number: u64, calls: &[Call]) -> Result<(), Fault> {
        let is_newer = |life: &&Life| life.since > 0 && life.first_share(sender).is_none_or(|first| number < first);
        self.calls.iter().filter(is_newer).try_for_each(|life| share.forget(&life.tag, calls, &mut Pages::Absent))
    }
}

impl Life {
    fn first_share(&self, sender: u32) -> Option<u64> {
        self.first_shares.iter().find(|(own, _)| *own == sender).map(|(_, number)| *number)
    }
}
