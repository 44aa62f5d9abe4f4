//! The parts of timestamps and durations, and time as text or milliseconds.

use std::borrow::Cow;
use std::ops::Range;

use jiff::civil::DateTime;
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::TimeZone;

use super::{Args, EvalResult, Function, Prepared};
use crate::expr::EvalError;
use crate::record::{TimeUnit, Timestamp, Value, Zone, excerpt, find_zone};

const MAX_FORMAT_BYTES: usize = 1 << 10;
const NANOS_PER_MILLI: i64 = 1_000_000;
const NANOS_PER_SECOND: i64 = 1_000 * NANOS_PER_MILLI;
/// Formats are tried on this time at load. Each of its fields fills its width: 2024-11-23T22:33:44.123456789Z.
const SAMPLE_NANOS: i128 = 1_732_401_224_123_456_789;

pub(super) const FUNCTIONS: &[Function] = &[
    part("getFullYear", |args| local(args, |time| time.year())),
    part("getMonth", |args| local(args, |time| (time.month() - 1).into())),
    part("getDate", |args| local(args, |time| time.day().into())),
    part("getDayOfMonth", |args| local(args, |time| (time.day() - 1).into())),
    part("getDayOfWeek", |args| local(args, |time| time.weekday().to_sunday_zero_offset().into())),
    part("getDayOfYear", |args| local(args, |time| time.day_of_year() - 1)),
    part("getHours", |args| either(args, |nanos| nanos / (3600 * NANOS_PER_SECOND), |time| time.hour().into())),
    part("getMinutes", |args| either(args, |nanos| nanos / (60 * NANOS_PER_SECOND), |time| time.minute().into())),
    part("getSeconds", |args| either(args, |nanos| nanos / NANOS_PER_SECOND, |time| time.second().into())),
    part("getMilliseconds", |args| either(args, |nanos| nanos / NANOS_PER_MILLI % 1000, |time| time.millisecond())),
    Function::global("from_millis", 1..=1, |args| {
        args.double(0)?;
        let millis = args.values[0].to_event_time(Some(TimeUnit::Millis)).map_err(|error| args.error(error))?;
        Timestamp::from_millis(millis).map(Value::Timestamp)
    }),
    Function::global("to_millis", 1..=1, |args| match &args.values[0] {
        Value::Duration(span) => Ok(Value::Int(span.nanos / NANOS_PER_MILLI)),
        _ => Ok(Value::Int(args.timestamp(0)?.millis())),
    }),
    Function::global("format_time", 2..=3, |args| {
        let text = format(args.timestamp(0)?, format_argument(args)?, &*zone_argument(args, 2)?);
        text.map(Value::text).map_err(|error| args.error(error))
    })
    .checking(1, |pattern| format_sample(pattern).map(drop))
    .preparing(2, prepare_zone),
    Function::global("parse_time", 2..=3, |args| {
        let text = args.text(0)?;
        let time = parse(text, format_argument(args)?, &*zone_argument(args, 2)?);
        time.map(Value::Timestamp).map_err(|error| args.error(format!("cannot read {}: {error}", excerpt(text))))
    })
    .checking(1, |pattern| parse(&format_sample(pattern)?, pattern, &TimeZone::UTC).map(drop).map_err(invalid_format))
    .preparing(2, prepare_zone),
];

/// A method that gives one part of a time, in UTC or in the zone that it is given.
const fn part(name: &'static str, run: fn(&Args<'_>) -> EvalResult) -> Function {
    Function::method(name, 1..=2, run).preparing(1, prepare_zone)
}

fn local(args: &Args<'_>, part: fn(DateTime) -> i16) -> EvalResult {
    let time = args.timestamp(0)?;
    let offset = zone_argument(args, 1)?.to_offset(instant(time));
    Ok(Value::Int(part(time.to_local(offset.seconds())).into()))
}

fn either(args: &Args<'_>, of_duration: fn(i64) -> i64, of_time: fn(DateTime) -> i16) -> EvalResult {
    match args.values {
        [Value::Duration(span)] => Ok(Value::Int(of_duration(span.nanos))),
        _ => local(args, of_time),
    }
}

/// Only good for finding an offset: `jiff` stops a day short of the last timestamp.
fn instant(time: Timestamp) -> jiff::Timestamp {
    jiff::Timestamp::from_second(time.seconds()).unwrap_or(jiff::Timestamp::MAX)
}

fn prepare_zone(name: &str) -> EvalResult<Prepared> {
    find_zone(name).map(Prepared::Zone)
}

fn zone_argument<'a>(args: &Args<'a>, at: usize) -> EvalResult<Cow<'a, TimeZone>> {
    match args.prepared {
        Some(Prepared::Zone(zone)) => Ok(Cow::Borrowed(zone)),
        _ if args.has(at) => find_zone(args.text(at)?).map(Cow::Owned),
        _ => Ok(Cow::Owned(TimeZone::UTC)),
    }
}

fn format_argument<'a>(args: &Args<'a>) -> EvalResult<&'a str> {
    let pattern = args.text(1)?;
    if pattern.len() > MAX_FORMAT_BYTES {
        return Err(args.error(format!("the format is longer than the limit of {} KiB", MAX_FORMAT_BYTES >> 10)));
    }
    args.budget.spend(pattern.len()).map(|()| pattern)
}

fn invalid_format(cause: impl std::fmt::Display) -> EvalError {
    EvalError::new(format!("invalid time format: {cause}"))
}

fn format_sample(pattern: &str) -> EvalResult<String> {
    if !pattern.contains('%') {
        return Err(invalid_format("it has no field; write it as for strftime, such as %Y-%m-%d %H:%M:%S"));
    }
    format(Timestamp::from_nanos(SAMPLE_NANOS)?, pattern, &TimeZone::UTC).map_err(invalid_format)
}

fn format(time: Timestamp, pattern: &str, zone: &TimeZone) -> EvalResult<String> {
    let fields = match jiff::Timestamp::from_nanosecond(time.nanos()) {
        Ok(instant) => return explained(jiff::fmt::strtime::format(pattern, &instant.to_zoned_datetime(zone.clone()))),
        // The last day of 9999, which tables often use for "never".
        Err(_) => {
            let offset = zone.to_offset(instant(time));
            let mut fields = BrokenDownTime::from(time.to_local(offset.seconds()));
            fields.set_offset(Some(offset));
            fields
        }
    };
    explained(fields.to_string(pattern))
}

/// An offset or zone in the text wins over `home`. Of a local time that happens twice, the first is taken.
fn parse(text: &str, pattern: &str, home: &TimeZone) -> EvalResult<Timestamp> {
    let (fields, written) = parse_fields(text, pattern)?;
    if let Some(instant) = fields.timestamp() {
        // `%s` has only the whole seconds, and the sign of `-0.5` is not among them.
        let is_negative = instant.as_second() < 0 || text.trim_start().starts_with("-0");
        let fraction = i128::from(fields.subsec_nanosecond().unwrap_or(0));
        return Timestamp::from_nanos(instant.as_nanosecond() + if is_negative { -fraction } else { fraction });
    }
    let local = explained(fields.to_datetime())?;
    // These two are from `%Q`.
    if let Some(offset) = fields.offset() {
        return Timestamp::from_local(local, offset.seconds());
    }
    let named = fields.iana_time_zone().map(find_zone).transpose()?;
    written.instant(local, named.as_ref().unwrap_or(home))
}

/// `jiff` takes one spelling for `%z` and none for `%Z`, so zones are read here, and it gets a space in their place.
fn parse_fields<'a>(text: &'a str, pattern: &str) -> EvalResult<(BrokenDownTime, Zone<'a>)> {
    let (mut zone, mut zoneless_text, mut zoneless_pattern) = (Zone::default(), Cow::from(text), Cow::from(pattern));
    while let Some(directive) = zone_directive(&zoneless_pattern) {
        let (before, after) = (&zoneless_pattern[..directive.start], &zoneless_pattern[directive.end..]);
        let (fields, start) = explained(BrokenDownTime::parse_prefix(before, &*zoneless_text))?;
        // The two texts have the same tail, so the position is counted from their end.
        let at_zone = text.len().checked_sub(zoneless_text.len() - start).and_then(|at| text.get(at..));
        // With `%Z%z`, the first has read all of `GMT+0100`.
        let rest = at_zone.and_then(|at_zone| zone.take(at_zone).or(zone.is_fixed().then_some(at_zone)));
        let rest = rest.ok_or_else(|| EvalError::new("expected a zone such as Z, +02:00 or UTC"))?;
        if after.is_empty() && rest.is_empty() {
            return Ok((fields, zone));
        }
        let read = zoneless_text.get(..start).unwrap_or_default();
        (zoneless_text, zoneless_pattern) = (format!("{read} {rest}").into(), format!("{before} {after}").into());
    }
    Ok((explained(BrokenDownTime::parse(&*zoneless_pattern, &*zoneless_text))?, zone))
}

/// Where the first `%z`, `%:z` or `%Z` is.
fn zone_directive(pattern: &str) -> Option<Range<usize>> {
    let mut from = 0;
    loop {
        let start = from + pattern[from..].find('%')?;
        from = start + 2 + pattern[start + 1..].find(|c: char| c == '%' || c.is_ascii_alphabetic())?;
        if pattern[..from].ends_with(['z', 'Z']) {
            return Some(start..from);
        }
    }
}

fn explained<T>(result: Result<T, jiff::Error>) -> EvalResult<T> {
    result.map_err(|error| EvalError::new(error.to_string()))
}
