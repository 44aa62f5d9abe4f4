//! Variable-length integers (unsigned LEB128), as in record batches, Kafka's requests, Avro, Protobuf and stored state.
//!
//! Each byte holds seven bits of the number, lowest first, and has its top bit set if another byte follows. A signed
//! number is first *zigzag* encoded (0, -1, 1, -2 become 0, 1, 2, 3), so that a small negative number is short too.
//!
//! The formats differ in how long a varint may be, so a reader names its limit. Varint crates fix that limit
//! themselves. Readers advance their input.

/// The most bytes that a 32-bit number takes.
pub const MAX_BYTES_32: usize = 5;
/// The most bytes that a 64-bit number takes.
pub const MAX_BYTES_64: usize = 10;

const MORE: u8 = 0x80;

/// Why bytes do not start with a varint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VarintError {
    /// The input ends before the varint does.
    CutOff,
    /// The varint goes on beyond the reader's limit. This holds the bits up to that limit.
    TooLong(u64),
}

#[inline]
pub fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63) as u64
}

#[inline]
pub fn unzigzag(bits: u64) -> i64 {
    (bits >> 1) as i64 ^ -((bits & 1) as i64)
}

/// How many bytes [`put_signed`] appends.
#[inline]
pub fn signed_size(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

/// Gives each byte of the varint to `push`.
#[inline]
pub fn encode(mut number: u64, mut push: impl FnMut(u8)) {
    while number >= u64::from(MORE) {
        push(number as u8 | MORE);
        number >>= 7;
    }
    push(number as u8);
}

#[inline]
pub fn put(number: u64, out: &mut Vec<u8>) {
    encode(number, |byte| out.push(byte));
}

#[inline]
pub fn put_signed(number: i64, out: &mut Vec<u8>) {
    put(zigzag(number), out);
}

/// Takes a varint of at most `MAX_BYTES`. Bits beyond the 64th are dropped, as Kafka drops them.
#[inline(always)]
pub fn take<const MAX_BYTES: usize>(input: &mut &[u8]) -> Result<u64, VarintError> {
    const { assert!(2 <= MAX_BYTES && MAX_BYTES <= MAX_BYTES_64) };
    // Nearly every varint is a length of one or two bytes, so only those cases are forced inline.
    let (outcome, rest) = match **input {
        [only @ 0..MORE, ref rest @ ..] => (Ok(only.into()), rest),
        [low, high @ 0..MORE, ref rest @ ..] => (Ok(u64::from(low & !MORE) | u64::from(high) << 7), rest),
        _ => take_long::<MAX_BYTES>(input),
    };
    *input = rest;
    outcome
}

/// Takes and returns the input by value, so that the caller can keep its own in registers.
fn take_long<const MAX_BYTES: usize>(mut input: &[u8]) -> (Result<u64, VarintError>, &[u8]) {
    let mut number = 0;
    for at in 0..MAX_BYTES {
        let Some(&byte) = input.split_off_first() else { return (Err(VarintError::CutOff), input) };
        number |= u64::from(byte & !MORE) << (7 * at);
        if byte < MORE {
            return (Ok(number), input);
        }
    }
    (Err(VarintError::TooLong(number)), input)
}

/// Like [`take`], but refuses a number that does not fit into 64 bits, as Avro and Protobuf require.
#[inline(always)]
pub fn take_exact(input: &mut &[u8]) -> Result<u64, VarintError> {
    // The scanners of those formats call this in many places, so it is one short loop, without `take`'s special cases.
    let mut number = 0;
    for (at, &byte) in input.iter().enumerate() {
        number |= u64::from(byte & !MORE) << (7 * at);
        // Nine bytes hold 63 bits, which leaves one bit for the tenth.
        if at == MAX_BYTES_64 - 1 && byte > 1 {
            return Err(VarintError::TooLong(number));
        }
        if byte < MORE {
            *input = &input[at + 1..];
            return Ok(number);
        }
    }
    Err(VarintError::CutOff)
}

#[inline(always)]
pub fn take_signed(input: &mut &[u8]) -> Option<i64> {
    take::<MAX_BYTES_64>(input).ok().map(unzigzag)
}

/// [`put_signed`] for 128 bits, which decimals and times in nanoseconds need.
#[inline]
pub fn put_signed_wide(number: i128, out: &mut Vec<u8>) {
    let mut bits = (number << 1 ^ number >> 127) as u128;
    while bits > u128::from(u64::MAX) {
        out.push(bits as u8 | MORE);
        bits >>= 7;
    }
    put(bits as u64, out);
}

/// [`take`] for 128 bits.
#[inline]
pub fn take_wide(input: &mut &[u8]) -> Option<u128> {
    let mut number = 0;
    for shift in (0..u128::BITS).step_by(7) {
        let byte = *input.split_off_first()?;
        number |= u128::from(byte & !MORE) << shift;
        if byte < MORE {
            return Some(number);
        }
    }
    None
}

/// [`take_signed`] for 128 bits.
#[inline]
pub fn take_signed_wide(input: &mut &[u8]) -> Option<i128> {
    take_wide(input).map(|bits| (bits >> 1) as i128 ^ -((bits & 1) as i128))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_has_the_bytes_that_postcard_gives_it_and_is_read_back() {
        let around_powers = (0..127).flat_map(|power| [(1_i128 << power) - 1, 1 << power, -1 << power, !(1 << power)]);
        for wide in around_powers.chain([i128::MIN, i128::MAX]) {
            let mut bytes = Vec::new();
            put_signed_wide(wide, &mut bytes);
            assert_eq!(bytes, postcard::to_stdvec(&wide).unwrap());
            assert_eq!(take_signed_wide(&mut &bytes[..]), Some(wide));

            let Ok(number) = i64::try_from(wide) else { continue };
            let mut narrow = Vec::new();
            put_signed(number, &mut narrow);
            assert_eq!((&narrow, signed_size(number)), (&bytes, bytes.len()));
            assert_eq!(take_exact(&mut &narrow[..]), Ok(zigzag(number)));
            assert_eq!(take_exact(&mut &narrow[..narrow.len() - 1]), Err(VarintError::CutOff));
            narrow.push(7);
            let mut input = &narrow[..];
            assert_eq!((take_signed(&mut input), input), (Some(number), &[7][..]));
        }
    }

    #[test]
    fn each_reader_keeps_to_its_limit() {
        let ending_in = |last: u8, length: usize| [vec![0xff; length - 1], vec![last]].concat();
        let all_35_bits = (1 << 35) - 1;
        assert_eq!(take::<MAX_BYTES_32>(&mut &ending_in(0x7f, 5)[..]), Ok(all_35_bits));
        assert_eq!(take::<MAX_BYTES_32>(&mut &ending_in(0, 6)[..]), Err(VarintError::TooLong(all_35_bits)));
        assert_eq!(take::<MAX_BYTES_64>(&mut &ending_in(3, 10)[..]), Ok(u64::MAX));
        assert_eq!(take_exact(&mut &ending_in(3, 10)[..]), Err(VarintError::TooLong(u64::MAX)));
        assert_eq!(take_signed(&mut &ending_in(0, 11)[..]), None);
        assert_eq!(take_wide(&mut &ending_in(0, 20)[..]), None);
    }
}
