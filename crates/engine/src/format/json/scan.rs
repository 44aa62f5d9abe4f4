//! The fast path for reading a few fields of a JSON object. It gives up on anything invalid or rare, without saying
//! why, and [`read`](super::read) then parses the record again.
//!
//! It looks at eight bytes at a time, and predicts that a record has the field names of the one before. Each function
//! takes the position at which to start, and returns the position after what it has consumed.

use super::read::parse;
use crate::record::{FieldSlot, MAX_RECORD_LEVELS, Number, PredictedPrefix, Value};

const MAX_NUMBER_BYTES: usize = 64;
const MAX_PREDICTED_FIELDS: usize = 64;
const ONES: u64 = u64::from_le_bytes([1; 8]);
const HIGH_BITS: u64 = ONES * 0x80;
const POWERS_OF_TEN: [u64; 8] = [1, 10, 100, 1000, 10_000, 100_000, 1_000_000, 10_000_000];

/// Fills the slots that the object has, if all of `json` is valid. It may fill some before it gives up.
pub(super) fn project(json: &[u8], slots: &mut [FieldSlot], predictions: &mut Vec<PredictedPrefix>) -> Option<()> {
    let (mut at, mut field) = (0, 0);
    loop {
        let ahead = json.get(at..)?.first_chunk().map(|ahead| u128::from_le_bytes(*ahead));
        let slot;
        (at, slot) = match (predictions.get(field), ahead) {
            (Some(next), Some(ahead)) if ahead & next.mask == next.bytes => (at + next.length, next.slot),
            _ if field > 0 && json.get(at..) == Some(b"}") => return Some(()),
            _ if field > 0 && json.get(space(json, at)) == Some(&b'}') => {
                return (space(json, space(json, at) + 1) == json.len()).then_some(());
            }
            _ => learn_name(json, at, field, slots, predictions)?,
        };
        at = match slots.get_mut(slot) {
            Some((_, value)) => read(json, at, value)?,
            None => skip(json, at, 1)?,
        };
        field += 1;
    }
}

/// The slow path, after a failed prediction. It parses from the end of one value to the start of the next, and
/// remembers that text for the next record. Returns the position of the value, and its slot.
#[inline(never)]
fn learn_name(
    json: &[u8],
    from: usize,
    field: usize,
    slots: &[FieldSlot],
    predictions: &mut Vec<PredictedPrefix>,
) -> Option<(usize, usize)> {
    let start = expect(json, expect(json, from, if field == 0 { b'{' } else { b',' })?, b'"')?;
    let (end, true) = string(json, start)? else { return None };
    let at = space(json, expect(json, end, b':')?);
    let slot = slots.iter().position(|slot| slot.0.as_bytes() == &json[start..end - 1]).unwrap_or(usize::MAX);
    if field <= predictions.len() && field < MAX_PREDICTED_FIELDS {
        let (length, mut bytes) = (at - from, [0; 16]);
        // With an empty mask, bytes that are not zero match nothing.
        let mut next = PredictedPrefix { bytes: 1, mask: 0, length, slot };
        if let Some(lead) = bytes.get_mut(..length) {
            lead.copy_from_slice(&json[from..at]);
            (next.bytes, next.mask) = (u128::from_le_bytes(bytes), u128::MAX >> (128 - 8 * length));
        }
        match predictions.get_mut(field) {
            Some(old) => *old = next,
            None => predictions.push(next),
        }
    }
    Some((at, slot))
}

#[inline(always)]
fn space(json: &[u8], mut at: usize) -> usize {
    while json.get(at).is_some_and(|byte| *byte <= b' ' && matches!(byte, b' ' | b'\t' | b'\n' | b'\r')) {
        at += 1;
    }
    at
}

#[inline(always)]
fn expect(json: &[u8], at: usize, byte: u8) -> Option<usize> {
    let at = space(json, at);
    (*json.get(at)? == byte).then_some(at + 1)
}

/// The eight bytes from `at`, the first lowest, with zeros after the end.
#[inline(always)]
fn word(json: &[u8], at: usize) -> u64 {
    match json.get(at..at + 8).and_then(<[u8]>::first_chunk) {
        Some(bytes) => u64::from_le_bytes(*bytes),
        None => last_word(json, at),
    }
}

#[inline(never)]
fn last_word(json: &[u8], at: usize) -> u64 {
    let rest = json.get(at..).unwrap_or_default();
    match json.last_chunk() {
        Some(last) => u64::from_le_bytes(*last).unbounded_shr(64 - 8 * rest.len() as u32),
        None => rest.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte)),
    }
}

/// Marks the first quote, backslash, control character or byte beyond ASCII, and maybe bytes after it.
#[inline(always)]
fn specials(word: u64) -> u64 {
    // Flipping one bit puts the quote just above the control characters, and those among themselves.
    let (low, slash) = (word ^ (ONES * 2), word ^ (ONES * u64::from(b'\\')));
    (low.wrapping_sub(ONES * 0x21) | slash.wrapping_sub(ONES) | word) & HIGH_BITS
}

#[inline(always)]
fn next_special(json: &[u8], mut at: usize) -> usize {
    while let Some(bytes) = json.get(at..at + 16).and_then(<[u8]>::first_chunk) {
        let both = u128::from_le_bytes(*bytes);
        let (first, second) = (specials(both as u64), specials((both >> 64) as u64));
        if first | second != 0 {
            return at + (u128::from(second) << 64 | u128::from(first)).trailing_zeros() as usize / 8;
        }
        at += 16;
    }
    match specials(word(json, at)) {
        0 => at + 8 + specials(word(json, at + 8)).trailing_zeros() as usize / 8,
        found => at + found.trailing_zeros() as usize / 8,
    }
}

/// Passes a string from after its first quote, and also tells whether it has no escapes.
#[inline(always)]
fn string(json: &[u8], start: usize) -> Option<(usize, bool)> {
    let at = next_special(json, start);
    if *json.get(at)? == b'"' { Some((at + 1, true)) } else { rare_string(json, at) }
}

#[inline(never)]
fn rare_string(json: &[u8], start: usize) -> Option<(usize, bool)> {
    let (mut at, mut is_plain) = (start, true);
    loop {
        let rest = json.get(at..)?;
        is_plain &= *rest.first()? != b'\\';
        at += match rest {
            [b'"', ..] => return simdutf8::basic::from_utf8(&json[start..at]).ok().map(|_| (at + 1, is_plain)),
            [0x80..=u8::MAX, ..] => rest.iter().take_while(|byte| !byte.is_ascii()).count(),
            [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
            // Half of a surrogate pair.
            [b'\\', b'u', b'd' | b'D', b'8'..=u8::MAX, ..] => return None,
            [b'\\', b'u', rest @ ..] if rest.get(..4)?.iter().all(u8::is_ascii_hexdigit) => 6,
            _ => return None,
        };
        at = next_special(json, at);
    }
}

/// Passes any digits, and gives their value too, which is right if they are fewer than 20.
#[inline(always)]
fn digits(json: &[u8], mut at: usize) -> (usize, u64) {
    let mut value = 0_u64;
    loop {
        let digits = word(json, at) ^ (ONES * u64::from(b'0'));
        let others = (digits.wrapping_add(ONES * 0x76) | digits) & HIGH_BITS;
        if others != 0 {
            let count = others.trailing_zeros() / 8;
            let last = eight_digits(digits.unbounded_shl(64 - 8 * count));
            return (at + count as usize, value.wrapping_mul(POWERS_OF_TEN[count as usize % 8]).wrapping_add(last));
        }
        (at, value) = (at + 8, value.wrapping_mul(100_000_000).wrapping_add(eight_digits(digits)));
    }
}

/// Passes a whole number that is short and not negative, if that is what comes, and gives it too.
#[inline(always)]
fn natural(json: &[u8], start: usize) -> Option<(usize, i64)> {
    let (at, value) = digits(json, start);
    let is_short = at == start + 1 || ((2..19).contains(&(at - start)) && json[start] != b'0');
    (is_short && !matches!(json.get(at), Some(b'.' | b'e' | b'E'))).then_some((at, value.cast_signed()))
}

fn number(json: &[u8], start: usize) -> Option<usize> {
    let some_digits = |from| Some(digits(json, from).0).filter(|at| *at > from);
    let mut at = start + usize::from(json[start] == b'-');
    at = if *json.get(at)? == b'0' { at + 1 } else { some_digits(at)? };
    if json.get(at) == Some(&b'.') {
        at = some_digits(at + 1)?;
    }
    if matches!(json.get(at), Some(b'e' | b'E')) {
        at = some_digits(at + 1 + usize::from(matches!(json.get(at + 1), Some(b'-' | b'+'))))?;
    }
    (at - start <= MAX_NUMBER_BYTES).then_some(at)
}

/// Passes the value of a top-level field, and puts it into `slot`.
#[inline(always)]
fn read(json: &[u8], start: usize, slot: &mut Option<Value>) -> Option<usize> {
    let Some((at, int)) = natural(json, start) else { return read_other(json, start, slot) };
    match slot {
        // The integer is written in place. Building a `Value` and moving it here would double the cost of the field.
        None => *slot = Some(Value::Int(int)),
        Some(_) => return read_other(json, start, slot),
    }
    Some(at)
}

#[inline(never)]
fn read_other(json: &[u8], start: usize, slot: &mut Option<Value>) -> Option<usize> {
    let start = space(json, start);
    if *json.get(start)? == b'"'
        && let (at, true) = string(json, start + 1)?
    {
        *slot = Some(Value::text(str::from_utf8(&json[start + 1..at - 1]).ok()?));
        return Some(at);
    }
    let at = skip_other(json, start, 1)?;
    *slot = Some(match json[start] {
        b'-' | b'0'..=b'9' => Number::parse(&json[start..at])?,
        _ => parse(&json[start..at]).ok()?,
    });
    Some(at)
}

/// Passes a value that is inside `level` lists and objects.
#[inline(always)]
fn skip(json: &[u8], at: usize, level: usize) -> Option<usize> {
    match *json.get(at)? {
        b'"' => string(json, at + 1).map(|(at, _)| at),
        _ => natural(json, at).map(|(at, _)| at).or_else(|| skip_other(json, at, level)),
    }
}

#[inline(never)]
fn skip_other(json: &[u8], at: usize, level: usize) -> Option<usize> {
    let at = space(json, at);
    let close = match json.get(at..)? {
        [b'-' | b'0'..=b'9', ..] => return number(json, at),
        [b'"', ..] => return string(json, at + 1).map(|(at, _)| at),
        [b't', b'r', b'u', b'e', ..] | [b'n', b'u', b'l', b'l', ..] => return Some(at + 4),
        [b'f', b'a', b'l', b's', b'e', ..] => return Some(at + 5),
        [b'[', ..] if level < MAX_RECORD_LEVELS => b']',
        [b'{', ..] if level < MAX_RECORD_LEVELS => b'}',
        _ => return None,
    };
    let mut at = at + 1;
    if let Some(end) = expect(json, at, close) {
        return Some(end);
    }
    loop {
        if close == b'}' {
            at = expect(json, string(json, expect(json, at, b'"')?)?.0, b':')?;
        }
        at = space(json, skip(json, at, level + 1)?);
        match *json.get(at)? {
            b',' => at += 1,
            other => return (other == close).then_some(at + 1),
        }
    }
}

/// The number whose digits are the bytes of `word`, the first lowest.
#[inline(always)]
fn eight_digits(word: u64) -> u64 {
    let pairs = (word.wrapping_mul(10 << 8 | 1) >> 8) & 0x00ff_00ff_00ff_00ff;
    let quads = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_ffff_0000_ffff;
    quads.wrapping_mul(10_000 << 32 | 1) >> 32
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it took the document, which it must then have read as the full parser does.
    fn takes(json: &[u8], predictions: &mut Vec<PredictedPrefix>) -> bool {
        let mut slots = [("a".into(), None)];
        let is_taken = project(json, &mut slots, predictions).is_some();
        if is_taken {
            let shown = String::from_utf8_lossy(json);
            let Ok(Value::Map(whole)) = parse(json) else { panic!("{shown} is no object") };
            assert_eq!(format!("{:?}", slots[0].1), format!("{:?}", whole.get("a")), "{shown}");
        }
        is_taken
    }

    #[test]
    fn ordinary_values_are_taken_at_any_alignment() {
        let predictions = &mut Vec::new();
        let digits = "12345678901234567890123";
        let numbers =
            (1..digits.len()).flat_map(|length| ["", "-", "0."].map(|lead| format!("{lead}{}", &digits[..length])));
        let others = [
            "0",
            "-0",
            "1e5",
            "-1.5E-3",
            "null",
            "true",
            "false",
            "[]",
            "{ }",
            r#"[1, {"é": "\n\u00e9"}]"#,
            r#""a\"b""#,
        ];
        let texts = (0..20).map(|length| format!("\"{}\"", "é !#".chars().cycle().take(length).collect::<String>()));
        for value in numbers.chain(texts).chain(others.map(String::from)) {
            for json in [format!(r#"{{"a":{value}}}"#), format!(" {{ \"b\" : {value} ,\r\n\t\"a\" : {value} }} ")] {
                assert!(takes(json.as_bytes(), predictions), "{json}");
            }
        }
    }

    #[test]
    fn no_change_of_one_byte_is_misread() {
        let json =
            br#"{"a":-120.5e+1, "f": 10,"b":["x\u00e9\\",{"c":0,"d":true}],"a":"0123456789","e":1234567890,"a":17}"#;
        let predictions = &mut Vec::new();
        for at in 0..json.len() {
            assert!(!takes(&json[..at], predictions));
            takes(&[&json[..at], &json[at + 1..]].concat(), predictions);
            for byte in 0..=u8::MAX {
                assert!(takes(json, predictions));
                takes(&[&json[..at], &[byte], &json[at + 1..]].concat(), predictions);
            }
        }
    }
}
