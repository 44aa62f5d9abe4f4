//! Zones as they are written after a time: `Z`, `+01:00`, `CET`, `Europe/Paris`.

use jiff::civil::DateTime;
use jiff::tz::{Offset, TimeZone};

use super::Timestamp;
use super::text::digits;
use crate::record::{ValueError, excerpt};

/// The abbreviations in common use that have one meaning, by their minutes ahead of UTC.
const ABBREVIATIONS: [(i32, &[&str]); 21] = [
    (-600, &["HST"]),
    (-540, &["AKST"]),
    (-480, &["AKDT"]),
    (-420, &["MST", "PDT"]),
    (-360, &["MDT"]),
    (-300, &["EST"]),
    (-240, &["EDT"]),
    (-180, &["BRT"]),
    (0, &["Z", "UT", "UTC", "GMT", "WET"]),
    (60, &["CET", "MEZ", "WAT", "WEST"]),
    (120, &["CAT", "CEST", "EET", "MESZ", "SAST"]),
    (180, &["EAT", "EEST", "IDT", "MSK"]),
    (300, &["PKT"]),
    (420, &["WIB"]),
    (480, &["AWST", "HKT", "SGT"]),
    (540, &["JST", "KST"]),
    (570, &["ACST"]),
    (600, &["AEST"]),
    (660, &["AEDT"]),
    (720, &["NZST"]),
    (780, &["NZDT"]),
];

/// Those that have several.
const AMBIGUOUS: [(&str, &str); 7] = [
    ("AST", "Atlantic or Arabia time"),
    ("BST", "British or Bangladesh time"),
    ("CDT", "US Central or Cuba time"),
    ("CST", "US Central, China or Cuba time"),
    ("GST", "Gulf or South Georgia time"),
    ("IST", "India, Irish or Israel time"),
    ("PST", "US Pacific or Philippine time"),
];

/// What a text says about its zone. An offset wins over a name.
#[derive(Clone, Copy, Debug, Default)]
pub struct Zone<'a> {
    offset_seconds: Option<i32>,
    name: Option<&'a str>,
}

impl<'a> Zone<'a> {
    /// Takes in the offset or name that `text` starts with, and gives what follows it.
    pub fn take(&mut self, text: &'a str) -> Option<&'a str> {
        let (name, rest) = text.split_at(name_length(text));
        // `GMT+2` is two hours ahead, as Java and JavaScript write it.
        if ["", "GMT", "UTC"].contains(&name)
            && let Some((seconds, rest)) = signed_offset(rest)
        {
            self.offset_seconds.get_or_insert(seconds);
            return Some(rest);
        }
        match name {
            "" => return None,
            "Z" | "z" => self.offset_seconds = self.offset_seconds.or(Some(0)),
            _ => self.name = Some(name),
        }
        Some(rest)
    }

    /// Reads all that follows a time of day, such as ` +0100 CET` or `+01:00[Europe/Paris]`. That may be nothing.
    pub(super) fn parse_suffix(text: &'a str) -> Option<Self> {
        let (mut zone, mut rest) = (Self::default(), text.trim_start());
        for _ in 0..2 {
            rest = match rest.as_bytes().first() {
                None => break,
                Some(b'[') => zone.take(rest[1..].trim_start_matches('!'))?.strip_prefix(']')?,
                Some(b'(') => zone.take(&rest[1..])?.strip_prefix(')')?,
                Some(_) => zone.take(rest)?,
            }
            .trim_start();
        }
        // Any other word, such as `noon`, is more likely no zone at all.
        let is_word =
            |name: &str| !name.contains('/') && name.contains(char::is_lowercase) && minutes_of(name).is_none();
        (rest.is_empty() && !zone.name.is_some_and(is_word)).then_some(zone)
    }

    /// Whether it has an offset.
    pub fn is_fixed(&self) -> bool {
        self.offset_seconds.is_some()
    }

    /// The instant at which its clocks show `local`, and the first of two. `home` is the zone if none was written, and
    /// an abbreviation that `home` uses has that meaning.
    pub fn instant(&self, local: DateTime, home: &TimeZone) -> Result<Timestamp, ValueError> {
        let name = match (self.offset_seconds, self.name) {
            (Some(seconds), _) => return Timestamp::from_local(local, seconds),
            (None, None) => return instant_in(home, local),
            (None, Some(name)) => name,
        };
        if name.contains('/') {
            return instant_in(&find_zone(name)?, local);
        }
        let both = home.to_ambiguous_timestamp(local);
        for instant in [both.earlier(), both.later()].into_iter().flatten() {
            let used = home.to_offset_info(instant);
            if used.abbreviation().eq_ignore_ascii_case(name) {
                return Timestamp::from_local(local, used.offset().seconds());
            }
        }
        if let Some(minutes) = minutes_of(name) {
            return Timestamp::from_local(local, minutes * 60);
        }
        let cause = match AMBIGUOUS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
            Some((name, meanings)) => format!("the zone {name} could be {meanings}"),
            None => format!("the zone {} is unknown", excerpt(name)),
        };
        Err(ValueError::new(format!(
            "{cause}; write an offset, or read it with `parse_time`, `%Z` and a zone such as America/Chicago"
        )))
    }
}

/// The zone that has this name or offset.
pub fn find_zone(name: &str) -> Result<TimeZone, ValueError> {
    let seconds = match name.as_bytes() {
        b"UTC" | b"Z" => return Ok(TimeZone::UTC),
        [b'-', offset @ ..] => parse_offset(offset).map(|seconds| -seconds),
        [b'+', offset @ ..] | offset => parse_offset(offset),
    };
    let zone = match seconds {
        Some(seconds) => Offset::from_seconds(seconds).map(TimeZone::fixed),
        None => TimeZone::get(name),
    };
    zone.map_err(|_| {
        let advice = match jiff::tz::db().is_definitively_empty() {
            true => "this machine has no time zone database, so install `tzdata`",
            false => "use a name such as Europe/Paris, or an offset such as +02:00",
        };
        ValueError::new(format!("unknown time zone {}: {advice}", excerpt(name)))
    })
}

fn instant_in(zone: &TimeZone, local: DateTime) -> Result<Timestamp, ValueError> {
    match zone.to_fixed_offset() {
        Ok(offset) => Timestamp::from_local(local, offset.seconds()),
        Err(_) => {
            let instant = zone.to_timestamp(local).map_err(|error| ValueError::new(error.to_string()))?;
            Timestamp::from_nanos(instant.as_nanosecond())
        }
    }
}

fn minutes_of(abbreviation: &str) -> Option<i32> {
    let has_it = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(abbreviation));
    ABBREVIATIONS.iter().find(|(_, names)| has_it(names)).map(|(minutes, _)| *minutes)
}

/// Of the abbreviation, or the name such as `America/Port-au-Prince`, that `text` starts with.
fn name_length(text: &str) -> usize {
    let letters = text.bytes().take_while(u8::is_ascii_alphabetic).count();
    match text.as_bytes()[letters..] {
        [b'/', b'A'..=b'Z', ..] if letters > 0 => {
            text.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || b"/_-+".contains(byte)).count()
        }
        _ => letters,
    }
}

/// The seconds in the `+2`, `-0530` or `+05:30` that `text` starts with, and what follows.
fn signed_offset(text: &str) -> Option<(i32, &str)> {
    let unsigned = text.strip_prefix(['+', '-', '\u{2212}'])?;
    let longest = |length| Some((parse_offset(unsigned.as_bytes().get(..length)?)?, &unsigned[length..]));
    let one_digit = || Some((digits(unsigned.as_bytes().get(..1)?)? * 3600, &unsigned[1..]));
    let (seconds, rest) = [8, 6, 5, 4, 2].into_iter().find_map(longest).or_else(one_digit)?;
    Some((if text.starts_with('+') { seconds } else { -seconds }, rest))
}

/// The seconds in `HH`, `HH:MM` or `HH:MM:SS`, with or without the colons.
pub(super) fn parse_offset(text: &[u8]) -> Option<i32> {
    let (hours, minutes, seconds) = match *text {
        [h0, h1] => (digits(&[h0, h1])?, 0, 0),
        [h0, h1, b':', m0, m1] | [h0, h1, m0, m1] => (digits(&[h0, h1])?, digits(&[m0, m1])?, 0),
        [h0, h1, b':', m0, m1, b':', s0, s1] | [h0, h1, m0, m1, s0, s1] => {
            (digits(&[h0, h1])?, digits(&[m0, m1])?, digits(&[s0, s1])?)
        }
        _ => return None,
    };
    (hours < 24 && minutes < 60 && seconds < 60).then_some(hours * 3600 + minutes * 60 + seconds)
}
