//! Watermarks, and how those of several inputs merge into one.

use serde::{Deserialize, Serialize};

use super::Millis;

/// How far event time has advanced in a partition, a task or a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watermark {
    pub time: Millis,
    /// An idle input does not hold the merged watermark back, except to `pending`.
    pub idle: bool,
    /// No result that an idle step has yet to emit is earlier than this.
    pub pending: Millis,
}

impl Watermark {
    /// Before the first record.
    pub const START: Self = Self::new(Millis::MIN, false);
    /// The watermark of an input that will never have a record, and so makes no difference to a merge.
    pub const ABSENT: Self = Self::new(Millis::MIN, true);
    /// After the last record of an input that has an end, as a test's does.
    pub const END: Self = Self::new(Millis::MAX, false);

    /// A watermark with no result pending.
    #[inline]
    pub const fn new(time: Millis, idle: bool) -> Self {
        Self { time, idle, pending: Millis::MAX }
    }

    /// The lower of two watermarks, leaving out an idle one. When both are idle, the higher.
    #[inline]
    pub fn merge(self, other: Self) -> Self {
        let time = match (self.idle, other.idle) {
            (false, false) => self.time.min(other.time),
            (false, true) => self.time,
            (true, false) => other.time,
            (true, true) => self.time.max(other.time),
        };
        Self { time, idle: self.idle && other.idle, pending: self.pending.min(other.pending) }
    }

    /// Caps a merged watermark at `pending`, so that a result which an idle upstream step has yet to emit is not late.
    #[inline]
    pub fn limited(self) -> Self {
        Self { time: self.time.min(self.pending), ..self }
    }

    /// The time beyond which a merge with this watermark cannot advance, if there is one.
    #[inline]
    pub fn holds_to(self) -> Option<Millis> {
        if self.idle { Some(self.pending).filter(|time| *time != Millis::MAX) } else { Some(self.time) }
    }

    /// Takes the value of `other`, except that the time never goes back.
    #[inline]
    pub fn follow(&mut self, other: Self) {
        *self = Self { time: self.time.max(other.time), ..other };
    }

    /// The time, once there is one.
    #[inline]
    pub fn reached(self) -> Option<Millis> {
        (self.time != Millis::MIN).then_some(self.time)
    }
}
