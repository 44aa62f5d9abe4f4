//! Zigzag varints, and the byte strings that they give the length of. Readers advance their input.

#[inline]
fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63) as u64
}

#[inline]
pub fn size(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

#[inline]
pub fn put(out: &mut Vec<u8>, number: i64) {
    let mut rest = zigzag(number);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

#[inline(always)]
pub fn take(input: &mut &[u8]) -> Option<i64> {
    let (bits, rest) = match **input {
        [only @ 0..0x80, ref rest @ ..] => (i64::from(only), rest),
        [low, high @ 0..0x80, ref rest @ ..] => (i64::from(low & 0x7f) | i64::from(high) << 7, rest),
        _ => {
            let number;
            (number, *input) = take_long(input)?;
            return Some(number);
        }
    };
    *input = rest;
    Some((bits >> 1) ^ -(bits & 1))
}

fn take_long(mut input: &[u8]) -> Option<(i64, &[u8])> {
    let mut bits = 0;
    let mut shift = 0;
    while shift < u64::BITS {
        let byte = *input.split_off_first()?;
        bits |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(((bits >> 1) as i64 ^ -((bits & 1) as i64), input));
        }
        shift += 7;
    }
    None
}

#[inline]
pub fn bytes_size(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| size(bytes.len() as i64) + bytes.len())
}

/// Null is written as the length -1.
#[inline]
pub fn put_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    put(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}

/// The outer `None` is damage, and the inner one a null.
#[inline(always)]
pub fn take_bytes<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match take(input)? {
        -1 => Some(None),
        length => input.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}
