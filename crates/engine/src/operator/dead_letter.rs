//! What a dead letter says about redriving it, in the header `error.redrive`, and how a letter is read back.
//!
//! A letter usually holds the record as it was read from its source. That is enough if the steps before the failure can
//! simply run again. If one of them has state or makes several records, the header holds the record as the failing step
//! got it.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

use super::policy::LATE_MESSAGE;
use super::repartition::PackedRecord;
use super::{OperatorContext, OperatorError, Record, TaskFailure};
use crate::record::{ValueError, binary};
use anabranch_types::batch::{HeadersBuf, WireRecord};
use anabranch_types::{Duty, Name, Offset, Partition, Topic};

/// Begins an `error.redrive` that holds a [`StepInput`], in Base64. Another encoding would get another prefix.
const STEP_PREFIX: &str = "step:";

/// A dead letter, as it was read back from its topic.
pub struct DeadLetter<'a> {
    pub topology: &'a str,
    /// `None` if the record failed in its source.
    pub flow: Option<&'a str>,
    pub step: &'a str,
    /// The output that refused the record, if that is what happened.
    pub output: Option<&'a str>,
    /// Where the record was read.
    pub partition: Partition,
    pub offset: Offset,
    /// The latest build that the topology had when the record failed.
    pub build: u32,
    pub form: LetterForm,
    wire: WireRecord<'a>,
}

/// What a dead letter holds, for the purpose of a redrive.
pub enum LetterForm {
    /// The source's record, which has yet to pass the failing step.
    Source,
    /// The source's record, of which nothing came out in any branch.
    Whole,
    /// An encoded [`StepInput`].
    Step(Vec<u8>),
    /// Release 0.1.0 wrote the letter, and did not say what it holds.
    Unmarked,
    Unfit(Obstacle),
}

/// Why a dead letter cannot be redriven. The text follows "N left: ".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Late,
    Row,
    Result,
    Rebuild,
    Omitted,
    Secret,
    /// The record failed half-way through a step, or in a way that a later release knows.
    Other,
    Join,
    Unmarked,
    StepGone,
}

/// A record as a step got it.
#[derive(Serialize, Deserialize)]
pub struct StepInput<'a> {
    /// The partition of the task in which the record failed.
    pub task: u32,
    pub key: Option<&'a [u8]>,
    pub headers: Vec<(&'a [u8], Option<&'a [u8]>)>,
    pub packed: PackedRecord<'a>,
}

impl<'a> DeadLetter<'a> {
    /// `None` if `wire` lacks the headers of a dead letter.
    pub fn read(wire: &WireRecord<'a>) -> Option<Self> {
        let header = |name: &str| header(wire, name);
        let form = match header("error.redrive") {
            Some(text) => LetterForm::parse(text),
            None if header("error.message")?.starts_with(LATE_MESSAGE) => LetterForm::Unfit(Obstacle::Late),
            None if wire.value.is_none() => LetterForm::Unfit(Obstacle::Omitted),
            None => LetterForm::Unmarked,
        };
        Some(Self {
            topology: header("error.topology")?,
            flow: header("error.flow"),
            step: header("error.step")?,
            output: header("error.to"),
            partition: Partition::new(&Topic::new(header("error.topic")?), header("error.partition")?.parse().ok()?),
            offset: Offset(header("error.offset")?.parse().ok()?),
            build: header("error.build").map_or(Some(1), |build| build.parse().ok())?,
            form,
            wire: *wire,
        })
    }

    /// The source's record, without what was added or replaced to make it a dead letter.
    pub fn source_record<'b>(&'b self, headers: &'b mut HeadersBuf) -> WireRecord<'b> {
        for (name, value) in self.wire.headers.iter().filter(|(name, _)| !is_error_header(name)) {
            headers.push(name, value);
        }
        let made_up_key = format!("{}/{}/{}", self.partition.topic, self.partition.index, self.offset);
        let refused_time = header(&self.wire, "error.timestamp").and_then(|time| time.parse().ok());
        WireRecord {
            offset: self.offset,
            timestamp: refused_time.unwrap_or(self.wire.timestamp),
            key: self.wire.key.filter(|key| *key != made_up_key.as_bytes()),
            value: self.wire.value,
            headers: headers.as_wire(),
        }
    }

    pub fn is_in_flow(&self, flow: Option<&Name>) -> bool {
        flow.map(Name::as_str) == self.flow
    }
}

fn header<'a>(wire: &WireRecord<'a>, name: &str) -> Option<&'a str> {
    str::from_utf8(wire.headers.iter().find(|(own, _)| *own == name.as_bytes())?.1?).ok()
}

/// Whether the error policy writes a header of this name. A record's own header may also begin with `error.`.
fn is_error_header(name: &[u8]) -> bool {
    const NAMES: &str = "topology flow step to message topic partition offset timestamp omitted build redrive";
    name.strip_prefix(b"error.").is_some_and(|rest| NAMES.split(' ').any(|own| own.as_bytes() == rest))
}

impl LetterForm {
    fn parse(text: &str) -> Self {
        match text {
            "source" => Self::Source,
            "whole" => Self::Whole,
            "no:late" => Self::Unfit(Obstacle::Late),
            "no:row" => Self::Unfit(Obstacle::Row),
            "no:result" => Self::Unfit(Obstacle::Result),
            "no:rebuild" => Self::Unfit(Obstacle::Rebuild),
            "no:omitted" => Self::Unfit(Obstacle::Omitted),
            "no:secret" => Self::Unfit(Obstacle::Secret),
            _ => {
                let encoded = text.strip_prefix(STEP_PREFIX).and_then(|rest| STANDARD.decode(rest).ok());
                encoded.map_or(Self::Unfit(Obstacle::Other), Self::Step)
            }
        }
    }

    /// The value of `error.redrive`.
    pub(super) fn header(&self) -> String {
        match self {
            Self::Source => "source",
            Self::Whole => "whole",
            Self::Step(encoded) => return format!("{STEP_PREFIX}{}", STANDARD.encode(encoded)),
            Self::Unfit(Obstacle::Late) => "no:late",
            Self::Unfit(Obstacle::Row) => "no:row",
            Self::Unfit(Obstacle::Result) => "no:result",
            Self::Unfit(Obstacle::Rebuild) => "no:rebuild",
            Self::Unfit(Obstacle::Omitted) => "no:omitted",
            Self::Unfit(Obstacle::Secret) => "no:secret",
            Self::Unfit(_) | Self::Unmarked => "no:other",
        }
        .to_owned()
    }
}

impl OperatorContext<'_> {
    /// Applies the error policy to a record that this step was making, as opposed to one that it was given.
    #[cold]
    pub fn reject_result(&mut self, result: &Record<'_>, error: &ValueError) -> Result<(), OperatorError> {
        self.with_obstacle(Obstacle::Result, |cx| cx.reject(result, error))
    }

    /// Calls `write`, and marks the dead letter that it writes as one that cannot be redriven.
    pub(super) fn with_obstacle<T>(&mut self, obstacle: Obstacle, write: impl FnOnce(&mut Self) -> T) -> T {
        self.shared.obstacle = Some(obstacle);
        let written = write(self);
        self.shared.obstacle = None;
        written
    }

    /// How the dead letter of `record` can be redriven.
    pub(super) fn letter_form(&self, record: &Record<'_>, failure: &TaskFailure, has_payload: bool) -> LetterForm {
        let (wiring, shared) = (&self.info.wiring, &*self.shared);
        let obstacle = match shared.obstacle {
            Some(obstacle) => obstacle,
            None if wiring.redrive.is_on_rows || record.row.is_some() => Obstacle::Row,
            None if !has_payload => Obstacle::Omitted,
            // The old version has processed this record, so a redrive would send its events twice.
            None if shared.duty.as_ref().is_some_and(|it| it.duty == Duty::Candidate) => Obstacle::Rebuild,
            // A redriven record has failed on the way to its step. From here it would reach other branches again.
            None if shared.closed_links.iter().any(|(from, _)| *from >= self.info.id) => Obstacle::Other,
            None if wiring.redrive.is_repeatable && record.original.is_some() => {
                return if wiring.flow.is_none() { LetterForm::Whole } else { LetterForm::Source };
            }
            None if failure.is_over_budget || wiring.flow.is_none() || !record.attachment.is_empty() => Obstacle::Other,
            None => return self.encode_input(record).map_or_else(LetterForm::Unfit, LetterForm::Step),
        };
        LetterForm::Unfit(obstacle)
    }

    fn encode_input(&self, record: &Record<'_>) -> Result<Vec<u8>, Obstacle> {
        if !self.shared.level.redrives_dead_letters() {
            return Err(Obstacle::Other);
        }
        let (mut value, mut encoded) = (Vec::new(), Vec::new());
        let (task, packed) =
            (self.shared.task.partition, PackedRecord::of(record, &mut value).map_err(|_| Obstacle::Other)?);
        binary::put(
            &StepInput { task, key: record.key, headers: record.headers.iter().collect(), packed },
            &mut encoded,
        );
        // An earlier step may have put an override into the record, and a letter of the source's record would not show it.
        let text = String::from_utf8_lossy(&encoded).into_owned();
        if self.shared.secrets.hide(text.clone()) != text {
            return Err(Obstacle::Secret);
        }
        Ok(encoded)
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Late => "late for a window that has closed. A rebuild with a longer `grace` counts such records",
            Self::Row => "changes to rows, which could overwrite newer ones. An edit of the step derives the rows again",
            Self::Result => "results that a step failed to make, and not input. A rebuild computes them again",
            Self::Rebuild => "failed in a rebuild, after the old version had processed them. Rebuild again",
            Self::Omitted => "written without their content, for their size or because of `payload: false`",
            Self::Secret => "held the value of an override when they failed, and so were not copied for a redrive",
            Self::Other => "failed at a point from which the record cannot go on. A rebuild reads it again",
            Self::Join => "failed in a join, and do not say on which side. A rebuild reads them again",
            Self::Unmarked => {
                "written by release 0.1.0 at or after a stateful step or a `flat_map`, without the record that the step \
                 got. A rebuild reads them again"
            }
            Self::StepGone => "failed at a source, flow, step or output that is no longer where it was",
        })
    }
}
