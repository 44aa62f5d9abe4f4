//! A record between two steps.

use std::cell::RefCell;

use super::Fault;
use crate::record::{Body, WireKey};
use anabranch_types::batch::{WireHeaders, WireRecord};
use anabranch_types::{Millis, Name, OrderKey};

/// An event, or a change to a row. A step passes on a changed one as `Record { value, ..*record }`.
#[derive(Clone, Copy, Default)]
pub struct Record<'a> {
    pub key: Option<&'a [u8]>,
    /// The bytes of the record's own key, if they are not its text and no step has changed it. They stay while a step
    /// sends the record under another key.
    pub wire_key: Option<&'a WireKey>,
    pub value: Body<'a>,
    pub time: Millis,
    pub headers: WireHeaders<'a>,
    /// What lateness is judged by: its own partition's watermark when it was read or, for a result, its own time.
    pub watermark: Millis,
    /// Takes back an earlier record instead of adding one.
    pub retraction: bool,
    /// What the first half of a step tells its second half, across a repartition.
    pub attachment: &'a [u8],
    /// Set on the changes of a row.
    pub row: Option<Row<'a>>,
    /// Its place in event-time order, once it has lost its `original`. A result that a step makes has neither.
    pub order: Option<&'a OrderKey>,
    /// As it was read, until the first repartition or aggregate.
    pub original: Option<&'a WireRecord<'a>>,
}

impl Record<'_> {
    pub fn is_delete(&self) -> bool {
        self.row.is_some() && self.value.is_null()
    }

    /// Calls `store`, which sends or stores the record. A value and its original bytes may be too large together, so
    /// if that is refused it is called again with the value alone.
    #[inline]
    pub fn retrying_without_original<T>(
        &self,
        mut store: impl FnMut(&Record<'_>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        match store(self) {
            Err(Fault::Record(_)) if self.value.provenance().is_some() => {
                store(&Record { value: Body::Owned(&self.value.to_value()?), ..*self })
            }
            outcome => outcome,
        }
    }
}

/// What is known of a row's past. Its old value is not.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    /// False if the steps from here on are sure to hold no row with this key.
    pub existed: bool,
    pub memo: &'a RowMemo,
}

/// The flows whose filters hide a row. The step that owns the row stores this with it.
///
/// So a filter needs no state of its own, and adding one leaves the layout alone. The memo is written anew with each
/// change, and a flow that it does not name is taken to hold the row: an edit can cause a needless delete, but never a
/// missing one.
#[derive(Default)]
pub struct RowMemo {
    before: Vec<Name>,
    after: RefCell<Vec<Name>>,
}

impl RowMemo {
    pub fn new(hidden_in: Vec<Name>) -> Self {
        Self { before: hidden_in, after: RefCell::default() }
    }

    pub fn was_hidden_in(&self, flow: &Name) -> bool {
        self.before.contains(flow)
    }

    pub fn hide_in(&self, flow: &Name) {
        self.after.borrow_mut().push(flow.clone());
    }

    /// What to store for the row's next change.
    pub fn finish(self) -> Vec<Name> {
        self.after.into_inner()
    }
}
