//! The pages of large bags. Each page is stored under a key of its own.
//!
//! Deleting a bag only lists its top pages as garbage. [`collect_garbage`] then frees them a bounded number at a time,
//! so a huge bag cannot stall its task.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::entry::{self, BagEntry};
use crate::operator::aggregate::codec::{METADATA, PAGES};
use crate::operator::stored::PostcardValue;
use crate::operator::{OperatorContext, OperatorError, TaskFailure};
use crate::state::{CacheSlot, State, StateError, Stored};

/// Where a bag keeps what does not fit into its root.
pub enum Pages<'a> {
    /// Nowhere: the root just grows.
    Absent,
    Stored(&'a mut State),
    /// Reads pages from the state, but keeps changed pages in this map, so that the state stays as it is.
    DryRun(&'a mut State, BTreeMap<u64, Vec<BagEntry>>),
}

struct BagPage(Vec<BagEntry>);

impl Stored for BagPage {
    fn encode(&self, out: &mut Vec<u8>) {
        entry::encode(&self.0, out);
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>() + entry::heap_bytes(&self.0)
    }
}

fn find(state: &mut State, page: u64) -> Result<CacheSlot, StateError> {
    let mut key = [PAGES; 9];
    key[1..].copy_from_slice(&page.to_be_bytes());
    state.find(&key, |mut bytes| entry::decode(&mut bytes).map(BagPage))
}

#[cold]
fn missing(page: u64) -> OperatorError {
    OperatorError::Stop(Box::new(TaskFailure::new(format!(
        "page {page} of an aggregate's state is missing from its changelog"
    ))))
}

impl Pages<'_> {
    pub(super) fn read(&mut self, page: u64) -> Result<&[BagEntry], OperatorError> {
        let state = match self {
            Self::Absent => return Err(missing(page)),
            Self::Stored(state) => state,
            Self::DryRun(state, changed) => match changed.get(&page) {
                Some(entries) => return Ok(entries),
                None => state,
            },
        };
        let slot = find(state, page)?;
        state.get::<BagPage>(slot).map(|found| &found.0[..]).ok_or_else(|| missing(page))
    }

    /// Takes a page's entries, to be given back with `write`.
    pub(super) fn take(&mut self, page: u64) -> Result<Vec<BagEntry>, OperatorError> {
        let Self::Stored(state) = self else { return self.read(page).map(Vec::from) };
        let slot = find(state, page)?;
        state.get_mut::<BagPage>(slot).map(|found| std::mem::take(&mut found.0)).ok_or_else(|| missing(page))
    }

    /// With no entries, it deletes the page.
    pub(super) fn write(&mut self, page: u64, entries: Vec<BagEntry>) -> Result<(), OperatorError> {
        match self {
            Self::Absent => return Err(missing(page)),
            Self::DryRun(_, changed) => drop(changed.insert(page, entries)),
            Self::Stored(state) => {
                let slot = find(state, page)?;
                match state.get_mut::<BagPage>(slot) {
                    _ if entries.is_empty() => drop(state.take::<BagPage>(slot)),
                    Some(found) => found.0 = entries,
                    None => state.put(slot, BagPage(entries)),
                }
            }
        }
        Ok(())
    }

    /// A number for a new page, if pages are kept.
    pub(super) fn allocate(&mut self) -> Result<Option<u64>, StateError> {
        let Self::Stored(state) = self else { return Ok(None) };
        let metadata = AggregateMetadata::edit(state)?;
        metadata.pages += 1;
        Ok(Some(metadata.pages))
    }

    /// Leaves the pages below `root` to [`collect_garbage`].
    pub(super) fn discard(&mut self, root: &[BagEntry]) -> Result<(), StateError> {
        if let Self::Stored(state) = self
            && root.first().is_some_and(|entry| entry.page != 0)
        {
            AggregateMetadata::edit(state)?.garbage.extend(root.iter().map(|entry| entry.page));
        }
        Ok(())
    }
}

/// The counters and the garbage list of one aggregate's state.
#[derive(Default, Serialize, Deserialize)]
struct AggregateMetadata {
    /// The highest page number so far. Numbers start at 1, because 0 marks a leaf's entry.
    pages: u64,
    arrivals: u64,
    /// Pages that belong to no bag. They may still link to further pages.
    garbage: Vec<u64>,
}

impl AggregateMetadata {
    fn find(state: &mut State) -> Result<CacheSlot, StateError> {
        state.find(&[METADATA], Self::decode)
    }

    fn edit(state: &mut State) -> Result<&mut Self, StateError> {
        let slot = Self::find(state)?;
        Ok(state.get_or_put(slot, Self::default))
    }
}

impl PostcardValue for AggregateMetadata {
    fn heap_bytes(&self) -> usize {
        size_of_val(&*self.garbage)
    }
}

/// Numbers `records` more arrivals, and gives the first of those numbers.
pub fn count_arrivals(state: &mut State, records: u64) -> Result<u64, StateError> {
    let arrivals = &mut AggregateMetadata::edit(state)?.arrivals;
    Ok(std::mem::replace(arrivals, arrivals.saturating_add(records)))
}

/// Deletes discarded pages while the slice has quota left. Returns whether no garbage is left.
pub fn collect_garbage(cx: &mut OperatorContext<'_>) -> Result<bool, StateError> {
    let metadata = AggregateMetadata::find(cx.state_mut())?;
    while let Some(&page) = cx.state().get::<AggregateMetadata>(metadata).and_then(|metadata| metadata.garbage.last()) {
        if cx.quota_left() == 0 {
            return Ok(false);
        }
        cx.spend_quota();
        let state = cx.state_mut();
        state.get_or_put(metadata, AggregateMetadata::default).garbage.pop();
        let slot = find(state, page)?;
        if let Some(deleted) = state.take::<BagPage>(slot) {
            Pages::Stored(state).discard(&deleted.0)?;
        }
    }
    Ok(true)
}
