//! Publishes the dead letters of the new version that the old one has not written (B5).
//!
//! Two letters are the same if their flow, time, key and value are. Their offsets cannot be compared, since each
//! version has repartition topics of its own, and an edit may renumber the steps. Equal letters are counted, so a
//! record that occurs twice in the input has two.

use serde::{Deserialize, Serialize};

use super::{HeldRecord, PUBLISHED, publish};
use crate::operator::resend::Rescannable;
use crate::operator::staging::Staged;
use crate::operator::stored::PostcardValue;
use crate::operator::{Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::state::{CacheSlot, StateError};
use anabranch_types::batch::{HeadersBuf, WireHeaders, WireRecord};
use anabranch_types::{Millis, Topic, digest_of};

/// The tag of the number of published letters that no staged one has matched. The letters' digest follows.
const UNMATCHED: u8 = 0;
/// The tag of a [`StagedLetter`]. Its offset in the staging topic follows, so that the letters stay in order.
const LETTERS: u8 = 1;

#[derive(Serialize, Deserialize)]
struct StagedLetter {
    key: Option<Vec<u8>>,
    held: HeldRecord,
    /// Its record came after the switch, so the old version never saw it.
    is_live: bool,
    /// The number of the build that staged it.
    build: u32,
}

impl PostcardValue for StagedLetter {
    fn heap_bytes(&self) -> usize {
        self.key.as_ref().map_or(0, Vec::len) + self.held.heap_bytes()
    }
}

#[derive(Clone)]
pub struct DeadLetterPublisher {
    output: Topic,
    headers: HeadersBuf,
}

impl DeadLetterPublisher {
    pub fn new(output: Topic) -> Self {
        Self { output, headers: HeadersBuf::default() }
    }

    fn note_staged(&mut self, read: &WireRecord<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (staged, build) = Staged::decode(read.value).map_err(|cause| cx.stop(cause))?;
        let (time, value, is_live) = match staged {
            _ if build != cx.rebuild_number() => return Ok(()),
            Staged::Rebuilt { time, value } => (time, value, false),
            Staged::Live { time, value } => (time, value, true),
            // The old version has written rows to this topic.
            Staged::Claim(_) | Staged::Witnessed(_) => return Ok(()),
        };
        if cx.shared.scan.has_ended {
            return publish(&self.output, time, (read.key, value), read.headers, cx);
        }
        // The scan has yet to reach this key, which is higher than all others.
        let stored = [&[LETTERS][..], &read.offset.0.to_be_bytes()].concat();
        let (key, held) = (read.key.map(Vec::from), HeldRecord::new(time, value, read.headers));
        let slot = cx.state_mut().find(&stored, StagedLetter::decode)?;
        cx.state_mut().put(slot, StagedLetter { key, held, is_live, build });
        Ok(())
    }
}

fn header<'a>(headers: WireHeaders<'a>, name: &str) -> Option<&'a [u8]> {
    headers.iter().find(|(own, _)| *own == name.as_bytes()).and_then(|(_, value)| value)
}

/// The slot that counts the published letters which are the same as this one.
fn find_unmatched(
    time: Millis,
    (key, value): (Option<&[u8]>, Option<&[u8]>),
    headers: WireHeaders<'_>,
    cx: &mut OperatorContext<'_>,
) -> Result<CacheSlot, StateError> {
    // A letter whose own time the topic refused has the time of writing, and its own in a header.
    let time = header(headers, "error.timestamp").map_or_else(|| time.to_string().into_bytes(), Vec::from);
    let digest = digest_of(&(header(headers, "error.flow"), time, key, value));
    cx.state_mut().find(&[&[UNMATCHED][..], &digest.to_be_bytes()].concat(), u64::decode)
}

impl Rescannable for DeadLetterPublisher {
    fn row_tag(&self) -> u8 {
        LETTERS
    }

    fn resend(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let slot = cx.state_mut().find(stored, StagedLetter::decode)?;
        // B9: the letters of a failed build, whose place this one has taken, are dropped.
        let letter = cx.state_mut().take::<StagedLetter>(slot);
        let Some(letter) = letter.filter(|letter| letter.build == cx.rebuild_number()) else { return Ok(()) };
        let (time, content) = (letter.held.time, (letter.key.as_deref(), letter.held.value.as_deref()));
        let headers = letter.held.headers(&mut self.headers);
        if !letter.is_live {
            let slot = find_unmatched(time, content, headers, cx)?;
            if let Some(&unmatched @ 1..) = cx.state().get::<u64>(slot) {
                cx.state_mut().put(slot, unmatched - 1);
                return Ok(());
            }
            cx.shared.scan.counts.failures += 1;
        }
        publish(&self.output, time, content, headers, cx)
    }
}

impl Operator for DeadLetterPublisher {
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
        // The topic may be shared with other topologies. Once the scan has begun, our letters are the publisher's own.
        let is_ours = header(read.headers, "error.topology") == Some(cx.shared.task.topology.as_str().as_bytes());
        if is_ours && !cx.shared.scan.has_begun {
            let slot = find_unmatched(read.timestamp, (read.key, read.value), read.headers, cx)?;
            *cx.state_mut().get_or_put(slot, || 0_u64) += 1;
        }
        Ok(())
    }
}
