//! A compact form of values that loses nothing: types, order and digits all come back.
//!
//! A value is a tag and its content, and is self-delimiting. It has no version of its own, because it is always inside
//! a state or repartition record that has one. Tags are never reused, and an unknown one is refused.

use rust_decimal::Decimal;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smol_str::SmolStr;

use super::{Bytes, Duration, MAX_RECORD_LEVELS, Number, Timestamp, Unreadable, Value, ValueError, level_guard};
use anabranch_types::varint;

/// Operators wrap records in a few levels of their own.
const MAX_LEVELS: usize = 2 * MAX_RECORD_LEVELS;

const NULL: u8 = 0;
const FALSE: u8 = 1;
const TRUE: u8 = 2;
const INT: u8 = 3;
const DOUBLE: u8 = 4;
const NUMBER: u8 = 5;
const DECIMAL: u8 = 6;
const TEXT: u8 = 7;
const BYTES: u8 = 8;
const TIMESTAMP: u8 = 9;
const DURATION: u8 = 10;
const LIST: u8 = 11;
const MAP: u8 = 12;
const NONE: u8 = 13;
const SOME: u8 = 14;
const LONG_DECIMAL: u8 = 15;
const VERBATIM_BYTES: u8 = 16;
const UNREADABLE: u8 = 17;
/// These two tags are not values. They introduce the optional parts that are stored before a value.
pub(super) const WIRE_KEY: u8 = 18;
pub const ORIGINAL: u8 = 19;

/// Appends `value`.
pub fn write(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Null => out.push(NULL),
        Value::Bool(flag) => out.push(if *flag { TRUE } else { FALSE }),
        Value::Int(int) => write_signed(INT, (*int).into(), out),
        Value::Double(double) => {
            out.push(DOUBLE);
            out.extend_from_slice(&double.to_le_bytes());
        }
        Value::Number(number) => {
            // Without lossless values a long decimal is stored as a plain number, which is what 0.1.0 reads it as.
            out.push(if value.is_long_decimal() && level_guard::has_lossless_values() { LONG_DECIMAL } else { NUMBER });
            number.write(out);
            out.push(0);
        }
        Value::Decimal(decimal) => {
            write_signed(DECIMAL, decimal.mantissa(), out);
            out.push(decimal.scale() as u8);
        }
        Value::Text(text) => {
            out.push(TEXT);
            write_bytes(text.as_bytes(), out);
        }
        Value::Bytes(bytes) if bytes.is_verbatim() => {
            level_guard::require_lossless_values();
            out.push(VERBATIM_BYTES);
            write_bytes(bytes, out);
        }
        Value::Bytes(bytes) => {
            out.push(BYTES);
            write_bytes(bytes, out);
        }
        Value::Timestamp(time) => write_signed(TIMESTAMP, time.nanos(), out),
        Value::Duration(span) => write_signed(DURATION, span.nanos.into(), out),
        Value::List(items) => {
            out.push(LIST);
            varint::put(items.len() as u64, out);
            items.iter().for_each(|item| write(item, out));
        }
        Value::Map(map) => {
            out.push(MAP);
            varint::put(map.fields().len() as u64, out);
            for (name, item) in map.fields() {
                write_bytes(name.as_bytes(), out);
                write(item, out);
            }
        }
        Value::Unreadable(Unreadable(json)) => {
            level_guard::require_lossless_values();
            out.push(UNREADABLE);
            write_bytes(json.as_bytes(), out);
        }
        Value::Optional(None) => out.push(NONE),
        Value::Optional(Some(inner)) => {
            out.push(SOME);
            write(inner, out);
        }
    }
}

/// Appends the postcard form of `value`.
#[inline]
pub fn put(value: &impl Serialize, out: &mut Vec<u8>) {
    postcard::serialize_with_flavor(value, Appending(out)).expect("writing to memory cannot fail");
}

struct Appending<'a>(&'a mut Vec<u8>);

impl postcard::ser_flavors::Flavor for Appending<'_> {
    type Output = ();

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    /// Most are the few bytes of a number, for which a call to copy them costs more than the rest.
    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        match *bytes {
            [] => {}
            [only] => self.0.push(only),
            [first, second] => self.0.extend([first, second]),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

fn write_signed(tag: u8, number: i128, out: &mut Vec<u8>) {
    out.push(tag);
    varint::put_signed_wide(number, out);
}

/// Appends `bytes` after their length.
pub fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    varint::put(bytes.len() as u64, out);
    out.extend_from_slice(bytes);
}

/// Takes one value from the front of `input`.
pub fn read(input: &mut &[u8]) -> Result<Value, ValueError> {
    read_value(input, MAX_LEVELS).ok_or_else(damaged)
}

/// The error for bytes that are not in this form.
#[cold]
pub fn damaged() -> ValueError {
    ValueError::new("a stored value is damaged, or was written by a newer version of anabranch")
}

fn read_value(input: &mut &[u8], levels: usize) -> Option<Value> {
    Some(match *input.split_off_first()? {
        NULL => Value::Null,
        FALSE => Value::Bool(false),
        TRUE => Value::Bool(true),
        INT => Value::Int(varint::take_signed_wide(input)?.try_into().ok()?),
        DOUBLE => Value::Double(f64::from_le_bytes(input.split_off(..8)?.try_into().ok()?)),
        NUMBER => Number::parse(read_digits(input)?)?,
        LONG_DECIMAL => Number::parse_any_decimal(str::from_utf8(read_digits(input)?).ok()?)?,
        DECIMAL => {
            let units = varint::take_signed_wide(input)?;
            Value::Decimal(Decimal::try_from_i128_with_scale(units, (*input.split_off_first()?).into()).ok()?)
        }
        TEXT => Value::Text(read_text(input)?),
        BYTES => Value::Bytes(read_bytes(input)?.into()),
        VERBATIM_BYTES => Value::Bytes(Bytes::verbatim(read_bytes(input)?)),
        UNREADABLE => Value::Unreadable(Unreadable(read_text(input)?.into())),
        TIMESTAMP => Value::Timestamp(Timestamp::from_nanos(varint::take_signed_wide(input)?).ok()?),
        DURATION => Value::Duration(Duration::from_nanos(varint::take_signed_wide(input)?).ok()?),
        LIST => Value::List(read_items(input, |input| read_value(input, levels.checked_sub(1)?))?.into()),
        MAP => {
            let field = |input: &mut &[u8]| Some((read_text(input)?, read_value(input, levels.checked_sub(1)?)?));
            Value::Map(read_items(input, field)?.into())
        }
        NONE => Value::Optional(None),
        SOME => Value::Optional(Some(read_value(input, levels.checked_sub(1)?)?.into())),
        _ => return None,
    })
}

fn read_items<T>(input: &mut &[u8], item: impl Fn(&mut &[u8]) -> Option<T>) -> Option<Vec<T>> {
    /// A damaged count must not reserve more than this.
    const MAX_RESERVED_ITEMS: u128 = 256;
    let count = varint::take_wide(input)?;
    let mut items = Vec::with_capacity(count.min(MAX_RESERVED_ITEMS) as usize);
    for _ in 0..count {
        items.push(item(input)?);
    }
    Some(items)
}

/// Takes what [`write_bytes`] wrote from the front of `input`.
pub fn read_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length: usize = varint::take_wide(input)?.try_into().ok()?;
    input.split_off(..length)
}

fn read_digits<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    Some(input.split_off(..=memchr::memchr(0, input)?)?.split_last()?.1)
}

/// The same for text.
pub fn read_text(input: &mut &[u8]) -> Option<SmolStr> {
    std::str::from_utf8(read_bytes(input)?).ok().map(SmolStr::new)
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut bytes = Vec::new();
        write(self, &mut bytes);
        serializer.serialize_bytes(&bytes)
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        read(&mut &*::bytes::Bytes::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
