//! The common ways to write a time. A form that could mean two times is refused.

use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::TimeZone;

use super::zone::{Zone, parse_offset};
use super::{NANOS_PER_SECOND, Timestamp};
use crate::record::{ValueError, excerpt};

/// Dates in which the day cannot be taken for the month.
const DATE_FORMATS: [&str; 10] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%a, %d %b %Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%Y%m%d",
];

/// The date and time of day that `text` shows, and the instant that they are in its zone, or else in UTC.
pub(super) fn parse(text: &str) -> Result<(DateTime, Timestamp), ValueError> {
    match rfc3339(text.as_bytes()) {
        Some((local, offset_seconds)) => Ok((local, Timestamp::from_local(local, offset_seconds)?)),
        None => other_form(text.trim()),
    }
}

/// The usual form, in one pass.
fn rfc3339(text: &[u8]) -> Option<(DateTime, i32)> {
    let (&[y0, y1, y2, y3, b'-', m0, m1, b'-', d0, d1], rest) = text.split_first_chunk()? else { return None };
    let date = Date::new(digits(&[y0, y1, y2, y3])? as i16, pair(m0, m1)?, pair(d0, d1)?).ok()?;
    if rest.is_empty() {
        return Some((date.into(), 0));
    }
    let (&[b'T' | b't' | b' ', h0, h1, b':', m0, m1, b':', s0, s1], rest) = rest.split_first_chunk()? else {
        return None;
    };
    let (nanos, rest) = fraction(rest);
    let offset_seconds = match rest {
        [] | [b'Z' | b'z'] => 0,
        [b'+', offset @ ..] => parse_offset(offset)?,
        [b'-', offset @ ..] => -parse_offset(offset)?,
        _ => return None,
    };
    Some((date.to_datetime(time(pair(h0, h1)?, pair(m0, m1)?, pair(s0, s1)?, nanos)?), offset_seconds))
}

#[cold]
fn other_form(text: &str) -> Result<(DateTime, Timestamp), ValueError> {
    if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') && text.matches('.').count() < 2 {
        let time = since_epoch(text).ok_or_else(|| refusal(text))?;
        return Ok((time.to_local(0), time));
    }
    let (local, rest) = date_and_time(text).ok_or_else(|| refusal(text))?;
    let zone = Zone::parse_suffix(rest).ok_or_else(|| refusal(text))?;
    Ok((local, zone.instant(local, &TimeZone::UTC)?))
}

fn refusal(text: &str) -> ValueError {
    let parts: Vec<_> = text.split([' ', 'T']).next().unwrap_or_default().split(['/', '-']).collect();
    let advice = match parts[..] {
        [first, second, _] if [first, second].iter().all(|part| part.len() < 3 && part.parse::<u8>().is_ok()) => {
            "; the day could be first or the month, so write the year first, or read it with `parse_time`"
        }
        _ => "",
    };
    ValueError::new(format!("{} is not an RFC 3339 time such as 2025-03-01T10:15:00Z{advice}", excerpt(text)))
}

/// Seconds, or a finer unit, since the epoch. From 2001 to 2286, each unit has a number of digits of its own.
fn since_epoch(text: &str) -> Option<Timestamp> {
    let whole = text.split('.').next()?;
    let (billionths, []) = fraction(&text.as_bytes()[whole.len()..]) else { return None };
    let count = whole.parse().ok().filter(|&count| !spells_date(count))?;
    let per_second = match count {
        1.. if [9, 12, 15, 18].contains(&count.ilog10()) => 10_i128.pow(count.ilog10() - 9),
        _ => return None,
    };
    Timestamp::from_nanos((i128::from(count) * i128::from(NANOS_PER_SECOND) + i128::from(billionths)) / per_second).ok()
}

/// Whether the digits of `number` are a date from 1970 to 2099, such as 20250301, perhaps with a time of day after it.
pub fn spells_date(number: i64) -> bool {
    // How many digits follow the date. With the hour alone, they are as likely to be seconds since the epoch.
    let places = match number {
        19_700_101..=20_991_231 => 0,
        197_001_010_000..=209_912_312_359 => 4,
        19_700_101_000_000..=20_991_231_235_959 => 6,
        19_700_101_000_000_000..=20_991_231_235_959_999 => 9,
        _ => return false,
    };
    let (date, of_day) = (number / 10_i64.pow(places), number % 10_i64.pow(places) * 10_i64.pow(9 - places) / 1000);
    Date::new((date / 10_000) as i16, (date / 100 % 100) as i8, (date % 100) as i8).is_ok()
        && Time::new((of_day / 10_000) as i8, (of_day / 100 % 100) as i8, (of_day % 100) as i8, 0).is_ok()
}

/// The date and any time of day that `text` starts with, and what follows.
fn date_and_time(text: &str) -> Option<(DateTime, &str)> {
    let (date, rest) = DATE_FORMATS.iter().find_map(|format| {
        let (fields, length) = BrokenDownTime::parse_prefix(format, text).ok()?;
        // `%Y` also takes the year of 1/2/25, and `%m%d` fewer than four digits.
        let is_whole = fields.year()? >= 1000 && length >= "20250301".len();
        Some((fields.to_date().ok().filter(|_| is_whole)?, text.get(length..)?))
    })?;
    let of_day = match rest.strip_prefix(['T', 't']) {
        Some(of_day) => Some(time_of_day(of_day).or_else(|| compact_time_of_day(of_day))?),
        None => rest.strip_prefix([' ', ',']).and_then(|of_day| time_of_day(of_day.trim_start())),
    };
    match of_day {
        Some((time, rest)) => Some((date.to_datetime(time), rest)),
        // In 2025-03-01-10, that is more likely an hour than an offset.
        None if rest.starts_with('-') && !rest.contains(':') => None,
        None => Some((date.into(), rest)),
    }
}

/// The time of day that `text` starts with, such as `8:30`, `08:30:00,250` or `8:30 PM`, and what follows.
pub(super) fn time_of_day(text: &str) -> Option<(Time, &str)> {
    let (hour, rest) = text.split_once(':').filter(|(hour, _)| matches!(hour.len(), 1 | 2))?;
    let hour = digits(hour.as_bytes())? as i8;
    let (minute, second, (nanos, rest)) = match rest.as_bytes() {
        [m0, m1, b':', s0, s1, rest @ ..] => (pair(*m0, *m1)?, pair(*s0, *s1)?, fraction(rest)),
        [m0, m1, rest @ ..] => (pair(*m0, *m1)?, 0, (0, rest)),
        _ => return None,
    };
    let rest = text.get(text.len() - rest.len()..)?;
    let (word, after) = rest.trim_start().split_once(' ').unwrap_or((rest.trim_start(), ""));
    let (hour, rest) = match ["am", "pm"].iter().position(|half| half.eq_ignore_ascii_case(word)) {
        Some(half) => ((1..=12).contains(&hour).then(|| hour % 12 + 12 * half as i8)?, after),
        None => (hour, rest),
    };
    Some((time(hour, minute, second, nanos)?, rest))
}

/// Like [`time_of_day`], for ISO 8601's `10`, `1015` and `101500`.
fn compact_time_of_day(text: &str) -> Option<(Time, &str)> {
    let (run, rest) = text.as_bytes().split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let (hour, minute, second, (nanos, rest)) = match *run {
        [h0, h1] => (pair(h0, h1)?, 0, 0, (0, rest)),
        [h0, h1, m0, m1] => (pair(h0, h1)?, pair(m0, m1)?, 0, (0, rest)),
        [h0, h1, m0, m1, s0, s1] => (pair(h0, h1)?, pair(m0, m1)?, pair(s0, s1)?, fraction(rest)),
        _ => return None,
    };
    Some((time(hour, minute, second, nanos)?, text.get(text.len() - rest.len()..)?))
}

/// The billionths in the fraction that `text` may start with, and what follows.
fn fraction(text: &[u8]) -> (i32, &[u8]) {
    let [b'.' | b',', fraction @ ..] = text else { return (0, text) };
    let length = fraction.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let kept = length.min(9);
    match digits(&fraction[..kept]) {
        Some(number) if kept > 0 => (number * 10_i32.pow(9 - kept as u32), &fraction[length..]),
        _ => (0, text),
    }
}

fn time(hour: i8, minute: i8, second: i8, nanos: i32) -> Option<Time> {
    // Unix time has no leap second.
    Time::new(hour, minute, if second == 60 { 59 } else { second }, nanos).ok()
}

fn pair(tens: u8, ones: u8) -> Option<i8> {
    digits(&[tens, ones]).map(|number| number as i8)
}

pub(super) fn digits(text: &[u8]) -> Option<i32> {
    text.iter().try_fold(0, |sum, byte| byte.is_ascii_digit().then(|| sum * 10 + i32::from(byte - b'0')))
}
