//! Scalars as text, names, numbers, durations and times, each after `${name}` has been replaced.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use super::Item;
use crate::definition::diagnostic::Result;
use crate::definition::tree::{Scalar, ScalarKind};
use crate::definition::wording::{advice, one_of, quote};
use crate::definition::{At, Located};
use crate::record::Timestamp;
use anabranch_types::{Millis, Name, Topic};

const SECOND: Millis = 1000;
pub const MINUTE: Millis = 60 * SECOND;
const DAY: Millis = 24 * 60 * MINUTE;
const DURATION_LIMIT: Millis = 1000 * 365 * DAY;
/// The longest unit comes first. A duration must give its units in this order.
const UNITS: [(&str, Millis); 5] = [("d", DAY), ("h", 60 * MINUTE), ("m", MINUTE), ("s", SECOND), ("ms", 1)];

impl<'a> Item<'a> {
    /// A scalar that is not null, or a mistake that says what was `wanted`.
    pub fn scalar(self, wanted: &str) -> Result<&'a Scalar> {
        self.node.scalar().filter(|scalar| scalar.kind != ScalarKind::Null).ok_or_else(|| self.expected(wanted))
    }

    fn text_for(self, wanted: &str) -> Result<String> {
        self.scope.substitute(&self.scalar(wanted)?.text, self.at())
    }

    /// Reads the text with `parse`. If that gives `None`, the mistake says what was `wanted`.
    fn parse<T>(self, wanted: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        parse(self.text_for(wanted)?.trim()).ok_or_else(|| self.expected(wanted))
    }

    /// Text that is not empty. A number or boolean is taken as it is spelt.
    pub fn text(self) -> Result<String> {
        let text = self.text_for("text")?;
        if text.is_empty() {
            return Err(self.mistake(format!("{} must not be empty", self.subject())));
        }
        Ok(text)
    }

    pub fn name(self) -> Result<Located<Name>> {
        Ok(self.locate(name(&self.text_for("a name")?, self.at())?))
    }

    /// The key that the item stands under, as a name.
    pub fn key_name(self) -> Result<Name> {
        name(self.key, self.key_at)
    }

    pub fn topic(self) -> Result<Located<Topic>> {
        Ok(self.locate(topic(&self.text_for("a topic")?, self.at())?))
    }

    pub fn path(self) -> Result<PathBuf> {
        let path = PathBuf::from(self.text()?);
        if path.has_root() {
            return Err(self.expected("a path relative to the topology file"));
        }
        Ok(path)
    }

    pub fn flag(self) -> Result<bool> {
        self.parse("`true` or `false`", |text| text.to_ascii_lowercase().parse().ok())
    }

    pub fn choice<T: Clone>(self, choices: &[(&str, T)]) -> Result<T> {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        let text = self.text_for(&one_of(&words))?;
        let chosen = choices.iter().find(|(word, _)| *word == text).map(|(_, value)| value.clone());
        chosen.ok_or_else(|| {
            self.mistake(format!("unknown value {} for {}{}", quote(&text), self.subject(), advice(&text, words)))
        })
    }

    pub fn whole_number<T: FromStr + PartialOrd + Display>(self, range: RangeInclusive<T>) -> Result<T> {
        let wanted = format!("a whole number from {} to {}", range.start(), range.end());
        self.parse(&wanted, |text| text.replace('_', "").parse().ok().filter(|number| range.contains(number)))
    }

    /// A duration that may be zero.
    pub fn duration(self) -> Result<Millis> {
        let duration = self.parse("a duration such as `250ms`, `10s`, `5m`, `1h30m` or `7d`", parse_duration)?;
        if duration > DURATION_LIMIT {
            return Err(self.expected("at most 1,000 years"));
        }
        Ok(duration)
    }

    pub fn positive_duration(self) -> Result<Millis> {
        match self.duration()? {
            0 => Err(self.mistake(format!("{} must be longer than zero", self.subject()))),
            duration => Ok(duration),
        }
    }

    /// Milliseconds since the epoch, or RFC 3339 text.
    pub fn time(self) -> Result<Millis> {
        self.parse("milliseconds or a time such as `2025-03-01T10:00:00Z`", Timestamp::parse_millis)
    }
}

fn name(text: &str, at: At) -> Result<Name> {
    let refusal = |_| format!("{} is not a valid name: use 1 to 64 letters, digits, `_` or `-`", quote(text));
    Name::parse(text).map_err(refusal).map_err(|message| at.mistake(message))
}

pub fn topic(text: &str, at: At) -> Result<Topic> {
    let refusal = |_| format!("{} is not a valid topic: use 1 to 249 letters, digits, `.`, `_` or `-`", quote(text));
    Topic::parse(text).map_err(refusal).map_err(|message| at.mistake(message))
}

/// Parses a duration such as `1h30m`. A huge one saturates, so that the caller can name the limit.
fn parse_duration(mut text: &str) -> Option<Millis> {
    if text == "0" {
        return Some(0);
    }
    let mut units = UNITS.iter();
    let mut total: Millis = 0;
    loop {
        let (digits, rest) =
            text.split_at(text.find(|character: char| !character.is_ascii_digit()).filter(|end| *end > 0)?);
        let rest = rest.trim_start();
        let (unit, rest) = rest.split_at(rest.find(|character: char| !character.is_alphabetic()).unwrap_or(rest.len()));
        // This uses up the longer units, so a unit that is repeated or out of order is not found.
        let (_, length) = units.find(|(name, _)| *name == unit)?;
        total = total.saturating_add(digits.parse().unwrap_or(Millis::MAX).saturating_mul(*length));
        text = rest.trim_start();
        if text.is_empty() {
            return Some(total);
        }
    }
}
