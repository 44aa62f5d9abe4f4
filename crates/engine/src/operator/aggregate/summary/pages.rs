//! The pages of large bags, each under a key of its own, and the ledger that numbers and frees them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::entry::{self, Entry};
use crate::operator::aggregate::codec::{LEDGER, PAGES};
use crate::operator::stored::Plain;
use crate::operator::{Context, Failure, Fault};
use crate::state::{Slot, State, StateError, Stored};

/// Where a bag keeps what does not fit into its root.
pub enum Pages<'a> {
    /// Nowhere: the root just grows.
    Absent,
    Stored(&'a mut State),
    /// Reads the state, and keeps its changes to itself.
    Trial(&'a mut State, BTreeMap<u64, Vec<Entry>>),
}

struct Page(Vec<Entry>);

impl Stored for Page {
    fn encode(&self, out: &mut Vec<u8>) {
        entry::encode(&self.0, out);
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>() + entry::heap_bytes(&self.0)
    }
}

fn find(state: &mut State, page: u64) -> Result<Slot, StateError> {
    let mut key = [PAGES; 9];
    key[1..].copy_from_slice(&page.to_be_bytes());
    state.find(&key, |mut bytes| entry::decode(&mut bytes).map(Page))
}

#[cold]
fn missing(page: u64) -> Fault {
    Fault::Stop(Box::new(Failure::new(format!("page {page} of an aggregate's state is missing from its changelog"))))
}

impl Pages<'_> {
    pub(super) fn read(&mut self, page: u64) -> Result<&[Entry], Fault> {
        let state = match self {
            Self::Absent => return Err(missing(page)),
            Self::Stored(state) => state,
            Self::Trial(state, changed) => match changed.get(&page) {
                Some(entries) => return Ok(entries),
                None => state,
            },
        };
        let slot = find(state, page)?;
        state.get::<Page>(slot).map(|found| &found.0[..]).ok_or_else(|| missing(page))
    }

    /// Takes a page's entries, to be given back with `write`.
    pub(super) fn take(&mut self, page: u64) -> Result<Vec<Entry>, Fault> {
        let Self::Stored(state) = self else { return self.read(page).map(Vec::from) };
        let slot = find(state, page)?;
        state.get_mut::<Page>(slot).map(|found| std::mem::take(&mut found.0)).ok_or_else(|| missing(page))
    }

    /// With no entries, it deletes the page.
    pub(super) fn write(&mut self, page: u64, entries: Vec<Entry>) -> Result<(), Fault> {
        match self {
            Self::Absent => return Err(missing(page)),
            Self::Trial(_, changed) => drop(changed.insert(page, entries)),
            Self::Stored(state) => {
                let slot = find(state, page)?;
                match state.get_mut::<Page>(slot) {
                    _ if entries.is_empty() => drop(state.take::<Page>(slot)),
                    Some(found) => found.0 = entries,
                    None => state.put(slot, Page(entries)),
                }
            }
        }
        Ok(())
    }

    /// A number for a new page, if pages are kept.
    pub(super) fn allocate(&mut self) -> Result<Option<u64>, StateError> {
        let Self::Stored(state) = self else { return Ok(None) };
        let ledger = Ledger::edit(state)?;
        ledger.pages += 1;
        Ok(Some(ledger.pages))
    }

    /// Leaves the pages below `root` to [`collect_garbage`].
    pub(super) fn discard(&mut self, root: &[Entry]) -> Result<(), StateError> {
        if let Self::Stored(state) = self
            && root.first().is_some_and(|entry| entry.page != 0)
        {
            Ledger::edit(state)?.garbage.extend(root.iter().map(|entry| entry.page));
        }
        Ok(())
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    pages: u64,
    arrivals: u64,
    /// Pages that belong to no bag, though others may still hang from them.
    garbage: Vec<u64>,
}

impl Ledger {
    fn find(state: &mut State) -> Result<Slot, StateError> {
        state.find(&[LEDGER], Self::decode)
    }

    fn edit(state: &mut State) -> Result<&mut Self, StateError> {
        let slot = Self::find(state)?;
        Ok(state.get_or_put(slot, Self::default))
    }
}

impl Plain for Ledger {
    fn heap_bytes(&self) -> usize {
        size_of_val(&*self.garbage)
    }
}

/// Numbers `records` more arrivals, and gives the first of those numbers.
pub fn count_arrivals(state: &mut State, records: u64) -> Result<u64, StateError> {
    let arrivals = &mut Ledger::edit(state)?.arrivals;
    Ok(std::mem::replace(arrivals, arrivals.saturating_add(records)))
}

/// Deletes discarded pages, one for each turn. Returns whether none is left.
pub fn collect_garbage(cx: &mut Context<'_>) -> Result<bool, StateError> {
    let ledger = Ledger::find(cx.state_mut())?;
    while let Some(&page) = cx.state().get::<Ledger>(ledger).and_then(|ledger| ledger.garbage.last()) {
        if cx.turns_left() == 0 {
            return Ok(false);
        }
        cx.take_turn();
        let state = cx.state_mut();
        state.get_or_put(ledger, Ledger::default).garbage.pop();
        let slot = find(state, page)?;
        if let Some(deleted) = state.take::<Page>(slot) {
            Pages::Stored(state).discard(&deleted.0)?;
        }
    }
    Ok(true)
}
