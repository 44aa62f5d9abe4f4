//! A record on its way from one operator to the next. It only borrows its contents, so passing it on copies no data.

use std::cell::RefCell;

use super::OperatorError;
use crate::record::{Body, WireKey};
use anabranch_types::batch::{WireHeaders, WireRecord};
use anabranch_types::{FormatLevel, Millis, Name, OrderKey};

/// An event, or a change to a row. A step passes on a changed one as `Record { value, ..*record }`.
#[derive(Clone, Copy, Default)]
pub struct Record<'a> {
    pub key: Option<&'a [u8]>,
    /// The encoded bytes of the record's original key, if they differ from the key's text and no step has changed the
    /// key. They are kept while a step repartitions the record under another key.
    pub wire_key: Option<&'a WireKey>,
    pub value: Body<'a>,
    pub time: Millis,
    pub headers: WireHeaders<'a>,
    /// The watermark that decides whether the record is late: that of its source partition when it was read or, for a
    /// step's result, the record's own time.
    pub watermark: Millis,
    /// Whether the record takes back an earlier one instead of adding one.
    pub retraction: bool,
    /// Data that the first half of a step sends to its second half, across a repartition.
    pub attachment: &'a [u8],
    /// Set if the record is a change to a row, and None if it is an event.
    pub row: Option<RowChange<'a>>,
    /// The record's position in event-time order, once it has lost its `original`. A result that a step makes has
    /// neither.
    pub order: Option<&'a OrderKey>,
    /// The record as it was read from its topic. It is kept until the first repartition or aggregate.
    pub original: Option<&'a WireRecord<'a>>,
}

impl Record<'_> {
    pub fn is_delete(&self) -> bool {
        self.row.is_some() && self.value.is_null()
    }

    /// Calls `store`, which sends or stores the record. A value and its original bytes may be too large together, so if
    /// `store` refuses the record, it is called again with the value alone. At a `level` that keeps no original
    /// bytes, it gets the value alone at once.
    #[inline]
    pub fn retrying_without_original<T>(
        &self,
        level: FormatLevel,
        mut store: impl FnMut(&Record<'_>) -> Result<T, OperatorError>,
    ) -> Result<T, OperatorError> {
        if !level.keeps_original_bytes() && self.value.provenance().is_some() {
            return store(&Record { value: Body::Owned(&self.value.to_value()?), ..*self });
        }
        match store(self) {
            Err(OperatorError::Record(_)) if self.value.provenance().is_some() => {
                store(&Record { value: Body::Owned(&self.value.to_value()?), ..*self })
            }
            outcome => outcome,
        }
    }
}

/// What is known of a row's past when the row changes. The old value is not known.
#[derive(Clone, Copy)]
pub struct RowChange<'a> {
    /// False if the steps from here on are sure to hold no row with this key.
    pub existed: bool,
    pub memo: &'a FilterMemo,
}

/// The flows whose filters hide a row. The step that owns the row stores this list with the row.
///
/// A filter therefore needs no state of its own, and adding one leaves the layout alone. The memo is written anew with
/// each change, and a flow that it does not name is assumed to have the row. So an edit can cause a needless delete,
/// but never a missing one.
#[derive(Default)]
pub struct FilterMemo {
    before: Vec<Name>,
    after: RefCell<Vec<Name>>,
}

impl FilterMemo {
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
