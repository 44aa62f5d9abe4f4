//! Where the records of outputs go during a rebuild, and the format of a staging topic.
//!
//! | Duty | Events | Rows of the rebuild's outputs | Dead letters, if the rebuild has their topic |
//! |---|---|---|---|
//! | `Claim` | written | written, and claimed | written |
//! | `Witness` | dropped | claimed, if they are of windows | dropped |
//! | `Candidate` | dropped | staged | staged |
//! | `Rederive` | there are none | staged | staged |
//! | `Stage` | written | staged as live | staged as live |
//!
//! A staging record has the key and the headers that its record would have in the output. Its value is a [`Staged`],
//! with the number of the build that staged it. A rebuild that takes a failed one's place also takes its staging topics.
//! The claims there are still true, and the number lets the publisher pass over the failed build's rows (B9).

use xxhash_rust::xxh3::xxh3_64;

use super::{OperatorContext, OperatorError};
use crate::format::Json;
use crate::record::{Encoding, ValueError};
use anabranch_types::batch::WireHeaders;
use anabranch_types::{Duty, Millis};

const VERSION: u8 = 1;

/// What a version tells the publisher about one key of an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Staged<'a> {
    /// B7: the [digest](digest_of_value) of the value that the old version last wrote. None withdraws the claim.
    Claim(Option<u64>),
    /// The same from the witness. It is kept apart, since the witness is behind the old version until the switch.
    Witnessed(Option<u64>),
    /// What the new version has for input from before the switch. It is written only if it differs.
    Rebuilt { time: Millis, value: Option<&'a [u8]> },
    /// What the new version has made since the switch. It is always written.
    Live { time: Millis, value: Option<&'a [u8]> },
}

/// Stands for an encoded value in claims and comparisons. All instances must compute the same.
///
/// A table passes a JSON row on with its spaces and escapes, but stores it without them. So those must not count, or no
/// stored row would match what was written.
pub fn digest_of_value(value: &[u8], is_json: bool) -> u64 {
    let is_spelling = |byte: &u8| matches!(byte, b' ' | b'\t' | b'\n' | b'\r' | b'\\');
    if is_json && value.iter().any(is_spelling) {
        let mut plain = Vec::with_capacity(value.len());
        if Json.to_value(value).is_ok_and(|decoded| decoded.write_json(&mut plain).is_ok()) {
            return xxh3_64(&plain);
        }
    }
    xxh3_64(value)
}

impl<'a> Staged<'a> {
    /// The version, the kind, whether there is a digest or a value, the build, the digest or the time, and then the value.
    fn encode(self, build: u32, out: &mut Vec<u8>) {
        let (kind, is_some, number, value) = match self {
            Self::Claim(digest) => (0, digest.is_some(), digest.unwrap_or(0).to_be_bytes(), None),
            Self::Witnessed(digest) => (1, digest.is_some(), digest.unwrap_or(0).to_be_bytes(), None),
            Self::Rebuilt { time, value } => (2, value.is_some(), time.to_be_bytes(), value),
            Self::Live { time, value } => (3, value.is_some(), time.to_be_bytes(), value),
        };
        out.clear();
        out.extend([VERSION, kind, u8::from(is_some)]);
        out.extend(build.to_be_bytes());
        out.extend(number);
        out.extend_from_slice(value.unwrap_or_default());
    }

    /// Also returns the number of the build.
    pub fn decode(bytes: Option<&'a [u8]>) -> Result<(Self, u32), String> {
        const DAMAGED: &str = "the staging record is damaged";
        let (&[version, kind, is_some], rest) = bytes.and_then(<[u8]>::split_first_chunk).ok_or(DAMAGED)?;
        if version > VERSION {
            return Err(format!("the staging record has version {version}, and this release reads {VERSION}: upgrade"));
        }
        let (build, rest) = rest.split_first_chunk().ok_or(DAMAGED)?;
        let (number, value) = rest.split_first_chunk().ok_or(DAMAGED)?;
        let (digest, value) = (is_some == 1).then_some((u64::from_be_bytes(*number), value)).unzip();
        let time = Millis::from_be_bytes(*number);
        let staged = match (version, kind) {
            (VERSION, 0) => Self::Claim(digest),
            (VERSION, 1) => Self::Witnessed(digest),
            (VERSION, 2) => Self::Rebuilt { time, value },
            (VERSION, 3) => Self::Live { time, value },
            _ => return Err(DAMAGED.into()),
        };
        Ok((staged, u32::from_be_bytes(*build)))
    }

    /// A row or a dead letter of the new version, as a task with `duty` stages it.
    pub fn of_new_version(duty: Duty, time: Millis, value: Option<&'a [u8]>) -> Self {
        if duty == Duty::Stage { Self::Live { time, value } } else { Self::Rebuilt { time, value } }
    }
}

impl OperatorContext<'_> {
    /// The task's duty in a rebuild.
    #[inline]
    pub fn rebuild_duty(&self) -> Option<Duty> {
        self.shared.duty.as_ref().map(|duty| duty.duty)
    }

    /// The number of the build that the task's duty is for.
    pub(super) fn rebuild_number(&self) -> u32 {
        self.shared.duty.as_ref().map_or(0, |duty| duty.build.split_build().1)
    }

    /// Writes to the staging topic with the index `staging` in the outbox.
    pub(super) fn write_staged(
        &mut self,
        staging: usize,
        key: Option<&[u8]>,
        staged: Staged<'_>,
        headers: WireHeaders<'_>,
        buffer: &mut Vec<u8>,
    ) -> Result<(), ValueError> {
        staged.encode(self.rebuild_number(), buffer);
        let partition = self.shared.outbox.choose_partition(staging, key, self.shared.task.partition);
        self.shared.outbox.write(staging, partition, self.shared.now, key, Some(buffer), headers)
    }

    /// Writes a dead letter for the topic `output` to where the task's duty sends it.
    pub(super) fn write_dead_letter(
        &mut self,
        output: usize,
        time: Millis,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: WireHeaders<'_>,
    ) -> Result<(), ValueError> {
        match (self.rebuild_duty(), self.shared.outbox.staging_of(output)) {
            (Some(duty @ (Duty::Candidate | Duty::Rederive | Duty::Stage)), Some(staging)) => {
                self.shared.outbox.check_size(output, key, value, headers)?;
                self.write_staged(staging, key, Staged::of_new_version(duty, time, value), headers, &mut Vec::new())
            }
            (Some(Duty::Candidate | Duty::Witness), _) => Ok(()),
            _ => {
                let partition = self.shared.outbox.choose_partition(output, key, self.shared.task.partition);
                self.shared.outbox.write(output, partition, time, key, value, headers)
            }
        }
    }

    /// The error for a row that its output would take and the staging topic does not. No policy may skip such a row.
    #[cold]
    pub(super) fn unstaged(&self, error: &ValueError) -> OperatorError {
        self.stop(format_args!("the rebuild cannot hold the row, which is {error}; raise that topic's limit"))
    }
}
