//! Publishes the difference between an output of rows and the new version's rows (B6, B7).

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{HeldRecord, PUBLISHED, publish};
use crate::operator::resend::Rescannable;
use crate::operator::staging::{Staged, digest_of_value};
use crate::operator::stored::PostcardValue;
use crate::operator::{Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::state::{CacheSlot, State, StateError};
use anabranch_types::batch::{HeadersBuf, WireHeaders, WireRecord};
use anabranch_types::{Duty, Topic};

/// The tag of every stored key. The encoded key of the row follows, and then its [`Side`].
const ROWS: u8 = 0;

/// Each row is stored in two parts. The output may hold many records of a key, and apart from the rest, each of those
/// can overwrite the last without a read from the disk.
#[derive(Clone, Copy)]
enum Side {
    /// A [`StagedRow`].
    Staged,
    /// The [`Digests`] of the output's latest record, unless that is a tombstone.
    Published,
}

/// What the versions have staged for one key of the output.
#[derive(Clone, Default, Serialize, Deserialize)]
struct StagedRow {
    claimed: Option<u64>,
    witnessed: Option<u64>,
    new: NewRow,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Digests {
    value: u64,
    /// 0 if there are none.
    headers: u64,
}

/// What the new version has for a key.
#[derive(Clone, Default, Serialize, Deserialize)]
enum NewRow {
    #[default]
    Absent,
    /// With the number of the build that staged it.
    Rebuilt(HeldRecord, u32),
    /// A change since the switch, which came before the publisher had its turn.
    Live(HeldRecord),
    /// A change since the switch has been written. Nothing older may follow it (B6).
    Written,
}

impl PostcardValue for Digests {}

impl PostcardValue for StagedRow {
    fn heap_bytes(&self) -> usize {
        match &self.new {
            NewRow::Rebuilt(row, _) | NewRow::Live(row) => row.heap_bytes(),
            NewRow::Absent | NewRow::Written => 0,
        }
    }
}

impl Digests {
    fn of(value: &[u8], is_json: bool, headers: WireHeaders<'_>) -> Self {
        let add = |digest, (name, value): (&[u8], Option<&[u8]>)| {
            let digest = xxh3_64_with_seed(name, digest);
            value.map_or(digest, |value| xxh3_64_with_seed(value, digest))
        };
        Self { value: digest_of_value(value, is_json), headers: headers.iter().fold(0, add) }
    }

    /// Whether this new row need not replace the `published` one. A table does not store the headers that its rows came
    /// with, so a new row without headers says nothing against those that are published.
    fn is_same_as(self, published: Self) -> bool {
        self.value == published.value && (self.headers == 0 || self.headers == published.headers)
    }
}

#[derive(Clone)]
pub struct RowPublisher {
    output: Topic,
    is_json: bool,
    stored_key: Vec<u8>,
    headers: HeadersBuf,
}

impl RowPublisher {
    pub fn new(output: Topic, is_json: bool) -> Self {
        Self { output, is_json, stored_key: Vec::new(), headers: HeadersBuf::default() }
    }

    fn stored_key(&mut self, key: &[u8], side: Side) -> &[u8] {
        self.stored_key.clear();
        self.stored_key.push(ROWS);
        self.stored_key.extend_from_slice(key);
        self.stored_key.push(side as u8);
        &self.stored_key
    }

    fn find_staged(&mut self, key: &[u8], state: &mut State) -> Result<CacheSlot, StateError> {
        state.find(self.stored_key(key, Side::Staged), StagedRow::decode)
    }

    fn published(&mut self, key: &[u8], state: &mut State) -> Result<Option<Digests>, StateError> {
        let slot = state.find(self.stored_key(key, Side::Published), Digests::decode)?;
        Ok(state.get(slot).copied())
    }

    /// Changes what is staged for `key`. A key for which nothing is staged any more is not stored.
    fn update(
        &mut self,
        key: &[u8],
        cx: &mut OperatorContext<'_>,
        change: impl FnOnce(&mut StagedRow),
    ) -> Result<(), OperatorError> {
        let (slot, state) = (self.find_staged(key, cx.state_mut())?, cx.state_mut());
        let known = state.get_or_put(slot, StagedRow::default);
        let bytes_before = known.heap_bytes();
        change(known);
        let is_empty = matches!(known, StagedRow { claimed: None, witnessed: None, new: NewRow::Absent });
        // Only `put` tells the state of a value's new size.
        if (is_empty || known.heap_bytes() != bytes_before)
            && let Some(known) = state.take::<StagedRow>(slot).filter(|_| !is_empty)
        {
            state.put(slot, *known);
        }
        Ok(())
    }

    /// Notes a record of the output. It goes on during the scan, so that a row which another writer replaces meanwhile
    /// is not deleted. The publisher's own records come back here too, but only for keys that it is done with.
    fn note_published(&mut self, read: &WireRecord<'_>, cx: &mut OperatorContext<'_>) {
        // No version can have written a record with no key, or with one that is too large to stage.
        if let Some(key) = read.key.filter(|key| !cx.shared.scan.has_ended && cx.has_room_for(key.len())) {
            let published = read.value.map(|value| Digests::of(value, self.is_json, read.headers));
            cx.state_mut().overwrite(self.stored_key(key, Side::Published), published);
        }
    }

    fn note_staged(&mut self, read: &WireRecord<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (staged, build) = Staged::decode(read.value).map_err(|cause| cx.stop(cause))?;
        let key = read.key.ok_or_else(|| cx.stop("the staged row has no key"))?;
        let (has_begun, is_publishing) = (cx.shared.scan.has_begun, cx.rebuild_duty() == Some(Duty::Publish));
        match staged {
            Staged::Claim(_) | Staged::Witnessed(_) if has_begun => Ok(()),
            Staged::Claim(digest) => self.update(key, cx, |known| known.claimed = digest),
            Staged::Witnessed(digest) => self.update(key, cx, |known| known.witnessed = digest),
            Staged::Rebuilt { .. } if build != cx.rebuild_number() => Ok(()),
            Staged::Rebuilt { time, value } if !has_begun => {
                let new = value
                    .map_or(NewRow::Absent, |_| NewRow::Rebuilt(HeldRecord::new(time, value, read.headers), build));
                self.update(key, cx, |known| known.new = new)
            }
            Staged::Live { time, value } if !is_publishing => {
                self.update(key, cx, |known| known.new = NewRow::Live(HeldRecord::new(time, value, read.headers)))
            }
            Staged::Rebuilt { time, value } | Staged::Live { time, value } => {
                publish(&self.output, time, (Some(key), value), read.headers, cx)?;
                if cx.shared.scan.has_ended {
                    Ok(())
                } else {
                    self.update(key, cx, |known| known.new = NewRow::Written)
                }
            }
        }
    }
}

impl Rescannable for RowPublisher {
    fn row_tag(&self) -> u8 {
        ROWS
    }

    fn resend(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let [_, key @ .., side] = stored else { return Ok(()) };
        let slot = self.find_staged(key, cx.state_mut())?;
        if *side == Side::Published as u8 {
            // A key that also has a staged part is judged there.
            let is_foreign = cx.state().get::<StagedRow>(slot).is_none();
            cx.shared.scan.counts.left += u64::from(is_foreign);
            return Ok(());
        }
        let published = self.published(key, cx.state_mut())?;
        let Some(known) = cx.state().get::<StagedRow>(slot) else { return Ok(()) };
        let new = match &known.new {
            // B9: the row is of a failed build, and the one that took its place has none.
            NewRow::Rebuilt(_, build) if *build != cx.rebuild_number() => &NewRow::Absent,
            new => new,
        };
        let row = match (new, published) {
            (NewRow::Written, _) | (NewRow::Absent, None) => return Ok(()),
            (NewRow::Live(row), _) => row.clone(),
            (NewRow::Rebuilt(row, _), published) => {
                let new =
                    Digests::of(row.value.as_deref().unwrap_or_default(), self.is_json, row.headers(&mut self.headers));
                if published.is_some_and(|published| new.is_same_as(published)) {
                    return Ok(());
                }
                let row = row.clone();
                cx.shared.scan.counts.written += 1;
                row
            }
            // B7: the row is deleted only if its latest record is the one that the old version wrote.
            (NewRow::Absent, Some(published)) if [known.claimed, known.witnessed].contains(&Some(published.value)) => {
                cx.shared.scan.counts.deleted += 1;
                HeldRecord::new(cx.shared.now, None, WireHeaders::default())
            }
            (NewRow::Absent, Some(_)) => {
                cx.shared.scan.counts.left += 1;
                return Ok(());
            }
        };
        publish(&self.output, row.time, (Some(key), row.value.as_deref()), row.headers(&mut self.headers), cx)
    }
}

impl Operator for RowPublisher {
    fn prepare(&mut self, after: Needs) -> Needs {
        after
    }

    fn rescannable(&mut self) -> Option<&mut dyn Rescannable> {
        Some(self)
    }

    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let Some(read) = record.original else { return Ok(()) };
        if port != PUBLISHED {
            return self.note_staged(read, cx);
        }
        self.note_published(read, cx);
        Ok(())
    }
}
