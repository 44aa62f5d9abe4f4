//! A record's keys, values and headers on the wire: a signed varint for the length, which is -1 for null, and the bytes.

use crate::varint;

#[inline]
pub fn size(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| varint::signed_size(bytes.len() as i64) + bytes.len())
}

#[inline]
pub fn put(bytes: Option<&[u8]>, out: &mut Vec<u8>) {
    varint::put_signed(bytes.map_or(-1, |bytes| bytes.len() as i64), out);
    out.extend_from_slice(bytes.unwrap_or_default());
}

/// Advances `input`. The outer `None` is damage, and the inner one a null.
#[inline(always)]
pub fn take<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match varint::take_signed(input)? {
        -1 => Some(None),
        length => input.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}
