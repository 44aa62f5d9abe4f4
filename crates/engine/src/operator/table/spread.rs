//! Runs before the repartition of a Debezium table with `key`. When an update may have moved a row, this also sends a
//! removal to the task that has the old key, or to all tasks if the old key is unknown.

use super::change::{Action, ChangeDetail, OldKey};
use super::unchanged::has_placeholder;
use crate::operator::{Needs, Operator, OperatorContext, OperatorError, Port, Record};

#[derive(Clone, Default)]
pub struct NotifyOldKeyOwners {
    attachment: Vec<u8>,
}

/// Whether `change` is about a row that could be in any partition.
pub fn is_broadcast(change: &Record<'_>) -> bool {
    let action = ChangeDetail::decode(change.attachment).map(|detail| detail.action);
    matches!(action, Some(Action::RemoveOwned { .. } | Action::Forget))
}

impl Operator for NotifyOldKeyOwners {
    fn prepare(&mut self, after: Needs) -> Needs {
        after
    }

    fn push(&mut self, _: Port, change: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        cx.emit(change)?;
        let detail = ChangeDetail::decode(change.attachment).unwrap_or_default();
        let (key, action) = match detail.action {
            Action::Update(OldKey::Other(old)) => (Some(old), Action::Remove),
            Action::Update(OldKey::Unknown) => (change.key, Action::RemoveOwned { spares_key: true }),
            // The tombstone that follows must not find another row, where records are keyed by a column that repeats.
            Action::Replace if change.value.is_null() && detail.owner.is_some() => (change.key, Action::Forget),
            _ => return Ok(()),
        };
        let needed_by = change.key.filter(|_| change.value.to_value().is_ok_and(|row| has_placeholder(&row)));
        ChangeDetail { action, needed_by, ..detail }.encode(&mut self.attachment);
        cx.emit(&Record { key, value: Default::default(), attachment: &self.attachment, ..*change })
    }
}
