//! Coerces values to the scalar types of an Avro or Protobuf schema, and says which field does not fit.
//!
//! Each type also accepts the form that JSON shows for it, such as RFC 3339 text for a timestamp and base64 for bytes.
//! So a record that was printed can be written back.

use std::borrow::Cow;
use std::fmt::Display;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::decimal::Digits;
use super::notation::{CHOOSE_MARK, Notation, has_two_readings};
use crate::record::{Duration, Field, Map, Timestamp, Value, ValueError, excerpt};

/// Why a value does not fit, and where in it.
#[derive(Debug)]
pub struct SchemaMismatch {
    /// Such as `.lines[2].price`.
    path: String,
    cause: String,
}

pub type CoercionResult<T> = Result<T, SchemaMismatch>;

impl SchemaMismatch {
    #[cold]
    pub fn new(cause: impl Display) -> Self {
        Self { path: String::new(), cause: cause.to_string() }
    }

    /// The value itself is left out, since it may have come from a variable that is a secret.
    #[cold]
    pub fn expected(wanted: impl Display, found: &Value) -> Self {
        Self::new(format_args!("expected {wanted}, not {}", found.type_name()))
    }

    #[cold]
    pub fn unknown_field(name: &str, coercion: Coercion) -> Self {
        let advice = if coercion.is_for_files() { "from the input" } else { "with a `drop` step" };
        Self::new(format_args!("the schema has no such field; remove it {advice}")).in_field(name)
    }

    #[cold]
    pub fn in_field(self, name: &str) -> Self {
        Self { path: format!(".{name}{}", self.path), ..self }
    }

    #[cold]
    pub fn in_item(self, index: usize) -> Self {
        Self { path: format!("[{index}]{}", self.path), ..self }
    }

    pub fn cause(&self) -> &str {
        &self.cause
    }

    #[cold]
    pub fn describe(self, schema: &str) -> ValueError {
        let Self { path, cause } = self;
        ValueError::new(match path.strip_prefix('.').unwrap_or(&path) {
            "" => format!("the value does not fit the {schema} schema: {cause}"),
            path => format!("field `{path}` does not fit the {schema} schema: {cause}"),
        })
    }
}

/// Which conversions are allowed when a value is written with a schema.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Coercion {
    #[default]
    Strict,
    /// For data files: numbers and booleans are also read from text.
    Loose(Notation),
    /// For CSV and TSV, whose cells are all text. Like `Loose`, but empty text is null, and names may differ in case.
    Cells(Notation),
    /// For a value written with another version of the schema. Text and bytes convert to each other, and an unknown
    /// enum symbol becomes the default.
    Evolved,
}

impl Coercion {
    pub fn is_for_files(self) -> bool {
        matches!(self, Self::Loose(_) | Self::Cells(_))
    }

    fn is_for_cells(self) -> bool {
        matches!(self, Self::Cells(_))
    }

    pub fn is_null(self, value: &Value) -> bool {
        value.is_null() || self.is_for_cells() && matches!(value, Value::Text(text) if text.is_empty())
    }

    /// The number that `value` spells in a file, or else itself.
    pub fn number(self, value: &Value) -> CoercionResult<Cow<'_, Value>> {
        let (Self::Loose(notation) | Self::Cells(notation), Value::Text(text)) = (self, value) else {
            return Ok(Cow::Borrowed(value));
        };
        let number =
            notation.read(text).map_err(|cause| SchemaMismatch::new(format_args!("{} {cause}", excerpt(text))))?;
        Ok(number.map_or(Cow::Borrowed(value), Cow::Owned))
    }

    /// The error for a value of the wrong type. It quotes text from a file, which cannot be a secret variable.
    #[cold]
    fn expected(self, wanted: &str, found: &Value) -> SchemaMismatch {
        match found {
            Value::Text(text) if self.is_for_files() => {
                SchemaMismatch::new(format_args!("expected {wanted}, not the text {}", excerpt(text)))
            }
            _ => SchemaMismatch::expected(wanted, found),
        }
    }

    /// A whole number in the range of `T`, which the schema calls `name`.
    pub fn integer<T: TryFrom<i128>>(self, value: &Value, name: &str) -> CoercionResult<T> {
        if let (Self::Loose(Notation::Usual) | Self::Cells(Notation::Usual), Value::Text(text)) = (self, value)
            && text.contains('.')
            && has_two_readings(text)
        {
            return Err(SchemaMismatch::new(format_args!(
                "the mark in {} could separate thousands; {CHOOSE_MARK}",
                excerpt(text)
            )));
        }
        let whole = match &*self.number(value)? {
            Value::Int(int) => Some(i128::from(*int)),
            number if number.to_double().is_none() => return Err(self.expected(name, value)),
            number => number.to_decimal().filter(|exact| exact.is_integer()).map(|exact| exact.normalize().mantissa()),
        };
        let fitted = whole.and_then(|whole| whole.try_into().ok());
        fitted.ok_or_else(|| SchemaMismatch::new(format_args!("the number is not a whole one in the range of {name}")))
    }

    pub fn double(self, value: &Value) -> CoercionResult<f64> {
        let double = self.number(value)?.to_double().or_else(|| value.to_non_finite());
        // Such as the `inf` of pandas.
        let double = double.or_else(|| match value {
            Value::Text(text) if self.is_for_files() => text.parse().ok().filter(|double: &f64| !double.is_finite()),
            _ => None,
        });
        double.ok_or_else(|| self.expected("a number", value))
    }

    pub fn float(self, value: &Value) -> CoercionResult<f32> {
        match self.double(value)? {
            double if double.is_finite() && (double as f32).is_infinite() => {
                Err(SchemaMismatch::new("the number is out of the range of float"))
            }
            double => Ok(double as f32),
        }
    }

    pub fn decimal(self, value: &Value) -> CoercionResult<Digits> {
        Digits::of(&*self.number(value)?).ok_or_else(|| self.expected("a decimal", value))
    }

    pub fn boolean(self, value: &Value) -> CoercionResult<bool> {
        let is_one_of = |words: [&str; 6], text: &str| words.iter().any(|word| word.eq_ignore_ascii_case(text.trim()));
        let flag = match value {
            Value::Bool(flag) => Some(*flag),
            _ if !self.is_for_files() => None,
            Value::Text(text) if is_one_of(["true", "t", "yes", "y", "1", "1.0"], text) => Some(true),
            Value::Text(text) if is_one_of(["false", "f", "no", "n", "0", "0.0"], text) => Some(false),
            _ => value.to_whole().filter(|whole| matches!(whole, 0 | 1)).map(|whole| whole == 1),
        };
        flag.ok_or_else(|| self.expected("a boolean", value))
    }

    pub fn bytes(self, value: &Value) -> CoercionResult<Cow<'_, [u8]>> {
        match value {
            Value::Bytes(bytes) => Ok(Cow::Borrowed(bytes)),
            Value::Text(text) if self == Self::Evolved => Ok(Cow::Borrowed(text.as_bytes())),
            Value::Text(text) => (BASE64_STANDARD.decode(text.as_bytes()).map(Cow::Owned))
                .map_err(|_| SchemaMismatch::new("text for bytes must be base64; for its UTF-8 use `bytes(x)`")),
            _ => Err(SchemaMismatch::expected("bytes", value)),
        }
    }

    pub fn text(self, value: &Value) -> CoercionResult<Cow<'_, str>> {
        match value {
            Value::Text(text) => Ok(Cow::Borrowed(text)),
            Value::Timestamp(time) => Ok(time.to_string().into()),
            Value::Duration(span) => Ok(span.to_string().into()),
            Value::Bytes(bytes)
                if self == Self::Evolved
                    && let Ok(text) = str::from_utf8(bytes) =>
            {
                Ok(text.into())
            }
            _ => Err(SchemaMismatch::expected("a string", value)),
        }
    }

    /// Whether `value` is a count, where a time could also be given as one.
    pub fn is_number(self, value: &Value) -> bool {
        self.number(value).map_or(true, |number| number.to_double().is_some())
    }

    /// The position of `text` among an enum's `symbols`. A file may spell it in another case.
    pub fn symbol<'a>(self, text: &str, symbols: impl Iterator<Item = &'a str> + Clone) -> Option<usize> {
        let loosely = || only(symbols.clone().enumerate().filter(|(_, symbol)| is_same_name(symbol, text)));
        symbols.clone().position(|symbol| symbol == text).or_else(|| Some(self.is_for_files().then(loosely)??.0))
    }

    /// Renames the columns of a CSV `row` to the schema's `names` that they resemble, as `Order ID` does `order_id`.
    /// `None` if no renaming is needed or allowed.
    #[inline]
    pub fn renamed<'a>(self, row: &Map, names: impl Iterator<Item = &'a str> + Clone) -> Option<Map> {
        if !self.is_for_cells() || names.clone().all(|name| row.get(name).is_some()) {
            return None;
        }
        let in_schema = |column: &str| {
            let name = only(names.clone().filter(|name| is_same_name(name, column)))?;
            only(row.fields().iter().filter(|(other, _)| is_same_name(other, name))).map(|_| name)
        };
        let rename = |(column, cell): &Field| (in_schema(column).unwrap_or(column).into(), cell.clone());
        Some(row.fields().iter().map(rename).collect())
    }
}

/// Whether two names differ only in case, and in what is between their words.
fn is_same_name(a: &str, b: &str) -> bool {
    let letters = |name| str::chars(name).filter(|c| !" _-".contains(*c)).flat_map(char::to_lowercase);
    letters(a).eq(letters(b))
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

pub fn timestamp(value: &Value) -> CoercionResult<Timestamp> {
    match value {
        Value::Timestamp(time) => Ok(*time),
        Value::Text(text) => Timestamp::parse(text).map_err(|error| not_a_time(text, &error)),
        _ => Err(SchemaMismatch::expected("a timestamp", value)),
    }
}

/// An instant on the day that `value` names. Text names the day that it shows, which its offset does not move.
pub fn date(value: &Value) -> CoercionResult<Timestamp> {
    match value {
        Value::Text(text) => Timestamp::parse_day(text).map_err(|error| not_a_time(text, &error)),
        _ => timestamp(value),
    }
}

/// The cause without the text, which may have come from a variable that is a secret.
#[cold]
fn not_a_time(text: &str, error: &ValueError) -> SchemaMismatch {
    SchemaMismatch::new(error.to_string().replace(&excerpt(text.trim()), "the text"))
}

/// The time since midnight.
pub fn time_of_day(value: &Value) -> CoercionResult<Duration> {
    match value {
        Value::Text(text) if text.contains(':') => Duration::parse_time_of_day(text)
            .ok_or_else(|| SchemaMismatch::new("the text is not a time of day such as 08:30")),
        _ => duration(value),
    }
}

pub fn duration(value: &Value) -> CoercionResult<Duration> {
    match value {
        Value::Duration(span) => Ok(*span),
        Value::Text(text) => {
            Duration::parse(text).map_err(|_| SchemaMismatch::new("the text is not a duration such as 90s"))
        }
        _ => Err(SchemaMismatch::expected("a duration", value)),
    }
}

pub fn list(value: &Value) -> CoercionResult<&[Value]> {
    if let Value::List(items) = value { Ok(items) } else { Err(SchemaMismatch::expected("a list", value)) }
}

pub fn map(value: &Value) -> CoercionResult<&Map> {
    if let Value::Map(map) = value { Ok(map) } else { Err(SchemaMismatch::expected("a map", value)) }
}

/// What an optional holds, or null. Any other value is itself.
pub fn plain(mut value: &Value) -> &Value {
    while let Value::Optional(inner) = value {
        value = inner.as_deref().unwrap_or(&Value::Null);
    }
    value
}
