//! Timestamps and durations with CEL's ranges, their text, and event time.

mod text;
mod zone;

use std::fmt;
use std::ops::{Range, RangeInclusive};

use jiff::SignedDuration;
use jiff::civil::DateTime;

pub use self::text::spells_date;
pub use self::zone::{Zone, find_zone};
use super::{Number, Value, ValueError, excerpt};
use anabranch_types::Millis;

const NANOS_PER_SECOND: i64 = 1_000_000_000;
const NANOS_PER_MILLI: i64 = 1_000_000;
/// The years 1 to 9999. `jiff::Timestamp` stops a day short of their end.
const SECONDS: RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;
/// From 2001 to 2286.
const LIKELY_MILLIS: Range<f64> = 1e12..1e13;
const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

/// An instant in the years 1 to 9999, to the nanosecond. `Display` gives RFC 3339 in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp {
    seconds: i64,
    nanos: u32,
}

impl Timestamp {
    fn new(seconds: i64, nanos: u32) -> Result<Self, ValueError> {
        if SECONDS.contains(&seconds) { Ok(Self { seconds, nanos }) } else { Err(out_of_range()) }
    }

    /// The instant this many milliseconds after the epoch.
    pub fn from_millis(millis: Millis) -> Result<Self, ValueError> {
        Self::new(millis.div_euclid(1000), (millis.rem_euclid(1000) * NANOS_PER_MILLI) as u32)
    }

    /// The instant this many nanoseconds after the epoch.
    pub fn from_nanos(nanos: i128) -> Result<Self, ValueError> {
        let second = i128::from(NANOS_PER_SECOND);
        Self::new(nanos.div_euclid(second).try_into().map_err(|_| out_of_range())?, nanos.rem_euclid(second) as u32)
    }

    /// The instant at which clocks `offset_seconds` ahead of UTC show `local`.
    pub fn from_local(local: DateTime, offset_seconds: i32) -> Result<Self, ValueError> {
        let midnight = local.date().duration_since(EPOCH.date()).as_secs();
        let of_day = i64::from(local.hour()) * 3600 + i64::from(local.minute()) * 60 + i64::from(local.second());
        Self::new(midnight + of_day - i64::from(offset_seconds), local.subsec_nanosecond().unsigned_abs())
    }

    /// Reads RFC 3339, or another common form that has one meaning. No zone is UTC, and no time of day is midnight.
    pub fn parse(text: &str) -> Result<Self, ValueError> {
        text::parse(text).map(|(_, instant)| instant)
    }

    /// Midnight UTC of the day that `text` shows, which its zone does not move.
    pub fn parse_day(text: &str) -> Result<Self, ValueError> {
        Self::from_local(text::parse(text)?.0.date().into(), 0)
    }

    /// Reads a setting that is either milliseconds since the epoch or a time.
    pub fn parse_millis(text: &str) -> Option<Millis> {
        match text.parse() {
            Ok(millis) => (!spells_date(millis)).then_some(millis),
            Err(_) => Self::parse(text).ok().map(Self::millis),
        }
    }

    /// Whole seconds since the epoch, rounded down.
    pub fn seconds(self) -> i64 {
        self.seconds
    }

    /// Whole milliseconds since the epoch, rounded down.
    pub fn millis(self) -> Millis {
        self.seconds * 1000 + i64::from(self.nanos) / NANOS_PER_MILLI
    }

    /// Nanoseconds since the epoch.
    pub fn nanos(self) -> i128 {
        i128::from(self.seconds) * i128::from(NANOS_PER_SECOND) + i128::from(self.nanos)
    }

    /// What clocks `offset_seconds` ahead of UTC show at this instant.
    pub fn to_local(self, offset_seconds: i32) -> DateTime {
        EPOCH.saturating_add(SignedDuration::new(self.seconds + i64::from(offset_seconds), self.nanos as i32))
    }
}

fn out_of_range() -> ValueError {
    ValueError::new("the time is out of range: it must be in the years 1 to 9999")
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = match self.nanos {
            0 => 0,
            nanos if nanos.is_multiple_of(1_000_000) => 3,
            nanos if nanos.is_multiple_of(1_000) => 6,
            _ => 9,
        };
        write!(f, "{:.digits$}Z", self.to_local(0))
    }
}

/// A signed span of up to 292 years. `Display` gives seconds, such as `1.5s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Duration {
    pub nanos: i64,
}

impl Duration {
    /// A span of this many nanoseconds.
    pub fn from_nanos(nanos: i128) -> Result<Self, ValueError> {
        let nanos = nanos.try_into().map_err(|_| ValueError::new("the duration is out of range: at most 292 years"))?;
        Ok(Self { nanos })
    }

    /// The time since midnight at a time of day, such as `08:30`, `08:30:00.250` or `8:30 PM`.
    pub fn parse_time_of_day(text: &str) -> Option<Self> {
        let (time, "") = text::time_of_day(text.trim())? else { return None };
        Self::from_nanos(time.duration_since(jiff::civil::Time::midnight()).as_nanos()).ok()
    }

    /// Reads a signed run of numbers with the units `d`, `h`, `m`, `s`, `ms`, `us` and `ns`, such as `-1h30.5m`.
    pub fn parse(text: &str) -> Result<Self, ValueError> {
        let invalid = || ValueError::new(format!("{} is not a duration such as 90s or 1h30m", excerpt(text)));
        let mut rest = text.strip_prefix(['-', '+']).unwrap_or(text);
        let mut nanos = 0_i128;
        if rest == "0" {
            return Ok(Self { nanos: 0 });
        }
        loop {
            let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
            let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c)).ok_or_else(invalid)?);
            let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
            nanos = nanos.saturating_add(duration_part(number, unit).ok_or_else(invalid)?);
            rest = tail;
            if rest.is_empty() {
                return Self::from_nanos(if text.starts_with('-') { -nanos } else { nanos });
            }
        }
    }
}

fn duration_part(number: &str, unit: &str) -> Option<i128> {
    let mut place = i128::from(match unit {
        "ns" => 1,
        "us" | "µs" | "μs" => 1_000,
        "ms" => NANOS_PER_MILLI,
        "s" => NANOS_PER_SECOND,
        "m" => 60 * NANOS_PER_SECOND,
        "h" => 3_600 * NANOS_PER_SECOND,
        "d" => 86_400 * NANOS_PER_SECOND,
        _ => return None,
    });
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || whole.len() + fraction.len() == 0 {
        return None;
    }
    let whole = whole.bytes().fold(0_i128, |sum, byte| sum.saturating_mul(10).saturating_add((byte - b'0').into()));
    let mut nanos = whole.saturating_mul(place);
    for byte in fraction.bytes() {
        place /= 10;
        nanos = nanos.saturating_add(place * i128::from(byte - b'0'));
    }
    Some(nanos)
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}s", rust_decimal::Decimal::new(self.nanos, 9).normalize())
    }
}

/// What a number counts when it is an event time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeUnit {
    Seconds,
    Millis,
    Micros,
    Nanos,
}

impl Value {
    /// This as an event time: a timestamp, a time in text, or a number of `unit`, which may be in text too.
    ///
    /// With no unit a number counts milliseconds, and one that looks like another unit or a date is refused.
    pub fn to_event_time(&self, unit: Option<TimeUnit>) -> Result<Millis, ValueError> {
        let count = match self {
            Self::Timestamp(time) => return Ok(time.millis()),
            Self::Text(text) => return event_time_of(text, unit),
            _ => self.to_double().ok_or_else(|| {
                let found = self.type_name();
                ValueError::new(format!("an event time must be a timestamp, RFC 3339 text or a number, not {found}"))
            })?,
        };
        if unit.is_none() && !LIKELY_MILLIS.contains(&count) {
            self.check_is_millis(count)?;
        }
        let (multiplier, divisor): (i64, i64) = match unit.unwrap_or(TimeUnit::Millis) {
            TimeUnit::Seconds => (1000, 1),
            TimeUnit::Millis => (1, 1),
            TimeUnit::Micros => (1, 1000),
            TimeUnit::Nanos => (1, NANOS_PER_MILLI),
        };
        let millis = match self {
            Self::Int(count) => count.checked_mul(multiplier).map(|count| count.div_euclid(divisor)),
            // In decimal, or 1.001 s would round down to 1000 ms.
            _ => (self.to_decimal().and_then(|count| count.checked_mul(multiplier.into())))
                .and_then(|count| (count / rust_decimal::Decimal::from(divisor)).floor().try_into().ok()),
        };
        Timestamp::from_millis(millis.ok_or_else(out_of_range)?).map(Timestamp::millis)
    }

    fn check_is_millis(&self, count: f64) -> Result<(), ValueError> {
        if self.to_whole().is_some_and(spells_date) {
            return Err(ValueError::new(format!(
                "the time {self} looks like a date: read it with `parse_time(string(x), '%Y%m%d')` or the like, or if it \
                 counts milliseconds, set `time_unit` on the source"
            )));
        }
        let likely = match count {
            1e9..=1e10 => "s",
            ..=1e14 => return Ok(()),
            ..=1e17 => "us",
            _ => "ns",
        };
        Err(ValueError::new(format!(
            "the time {self} does not look like milliseconds: set `time_unit` on the source, probably to `{likely}`"
        )))
    }
}

fn event_time_of(text: &str, unit: Option<TimeUnit>) -> Result<Millis, ValueError> {
    // The usual text, with a `-` after its year, is not tried as a number.
    let number = (text.as_bytes().get(4) != Some(&b'-')).then(|| Number::parse(text.trim().as_bytes()));
    let Some(number) = number.flatten() else { return Timestamp::parse(text).map(Timestamp::millis) };
    match number.to_event_time(unit)? {
        // Text with so few digits is more often a year, or a spreadsheet's count of days.
        millis if unit.is_none() && millis != 0 && millis.abs() < 10_000_000_000 => Err(ValueError::new(format!(
            "the text {} could mean several times: write a date, or if it is a count, set `time_unit` on the source",
            excerpt(text)
        ))),
        millis => Ok(millis),
    }
}
