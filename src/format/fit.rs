//! Which values a schema's scalar types take, and how a refusal names its field.
//!
//! Each type also takes what JSON shows for it, such as RFC 3339 text for a timestamp and base64 for bytes, so a record
//! that was printed can be written back.

use std::borrow::Cow;
use std::fmt::Display;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::decimal::Digits;
use crate::record::{Duration, Map, Number, Timestamp, Value, ValueError};

/// Why a value does not fit, and where in it.
#[derive(Debug)]
pub struct Misfit {
    /// Such as `.lines[2].price`.
    path: String,
    cause: String,
}

pub type Fitted<T> = Result<T, Misfit>;

impl Misfit {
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
    pub fn unknown_field(name: &str, fit: Fit) -> Self {
        let advice = if fit.is_for_files() { "from the input" } else { "with a `drop` step" };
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

    #[cold]
    pub fn describe(self, schema: &str) -> ValueError {
        let Self { path, cause } = self;
        ValueError::new(match path.strip_prefix('.').unwrap_or(&path) {
            "" => format!("the value does not fit the {schema} schema: {cause}"),
            path => format!("field `{path}` does not fit the {schema} schema: {cause}"),
        })
    }
}

/// How much is forgiven.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fit {
    #[default]
    Strict,
    /// For data files: numbers and booleans are also read from text.
    Loose,
    /// For a table, whose cells are all text: the same, and empty text is null.
    Cells,
    /// For a scalar of another version of the schema: text and bytes are one, and an unknown symbol is the default.
    Evolved,
}

impl Fit {
    pub fn is_for_files(self) -> bool {
        matches!(self, Self::Loose | Self::Cells)
    }

    pub fn is_null(self, value: &Value) -> bool {
        value.is_null() || self == Self::Cells && matches!(value, Value::Text(text) if text.is_empty())
    }

    fn number(self, value: &Value) -> Cow<'_, Value> {
        match value {
            Value::Text(text)
                if self.is_for_files()
                    && let Some(number) = Number::parse(text.trim().as_bytes()) =>
            {
                Cow::Owned(number)
            }
            _ => Cow::Borrowed(value),
        }
    }

    /// A whole number in the range of `T`, which the schema calls `name`.
    pub fn integer<T: TryFrom<i128>>(self, value: &Value, name: &str) -> Fitted<T> {
        if self.is_for_files() && matches!(value, Value::Text(text) if may_be_thousands(text)) {
            return Err(Misfit::new("its point could separate thousands; write the number without one"));
        }
        let whole = match &*self.number(value) {
            Value::Int(int) => Some(i128::from(*int)),
            number if number.to_double().is_none() => return Err(Misfit::expected(name, value)),
            number => number.to_decimal().filter(|exact| exact.is_integer()).map(|exact| exact.normalize().mantissa()),
        };
        let fitted = whole.and_then(|whole| whole.try_into().ok());
        fitted.ok_or_else(|| Misfit::new(format_args!("the number is not a whole one in the range of {name}")))
    }

    pub fn double(self, value: &Value) -> Fitted<f64> {
        let double = self.number(value).to_double().or_else(|| value.to_non_finite());
        double.ok_or_else(|| Misfit::expected("a number", value))
    }

    pub fn float(self, value: &Value) -> Fitted<f32> {
        match self.double(value)? {
            double if double.is_finite() && (double as f32).is_infinite() => {
                Err(Misfit::new("the number is out of the range of float"))
            }
            double => Ok(double as f32),
        }
    }

    pub fn decimal(self, value: &Value) -> Fitted<Digits> {
        Digits::of(&self.number(value)).ok_or_else(|| Misfit::expected("a decimal", value))
    }

    pub fn boolean(self, value: &Value) -> Fitted<bool> {
        match value {
            Value::Bool(flag) => Ok(*flag),
            Value::Text(text)
                if self.is_for_files()
                    && let Ok(flag) = text.to_ascii_lowercase().parse() =>
            {
                Ok(flag)
            }
            _ => Err(Misfit::expected("a boolean", value)),
        }
    }

    pub fn bytes(self, value: &Value) -> Fitted<Cow<'_, [u8]>> {
        match value {
            Value::Bytes(bytes) => Ok(Cow::Borrowed(bytes)),
            Value::Text(text) if self == Self::Evolved => Ok(Cow::Borrowed(text.as_bytes())),
            Value::Text(text) => (BASE64_STANDARD.decode(text.as_bytes()).map(Cow::Owned))
                .map_err(|_| Misfit::new("text for bytes must be base64; for its UTF-8 use `bytes(x)`")),
            _ => Err(Misfit::expected("bytes", value)),
        }
    }

    pub fn text(self, value: &Value) -> Fitted<Cow<'_, str>> {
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
            _ => Err(Misfit::expected("a string", value)),
        }
    }

    /// Whether `value` is a count, where a time could also be given as one.
    pub fn is_number(self, value: &Value) -> bool {
        self.number(value).to_double().is_some()
    }
}

/// Such as `1.000`.
fn may_be_thousands(text: &str) -> bool {
    let parts = text.trim().trim_start_matches('-').split_once(".000");
    parts.is_some_and(|(whole, rest)| rest.is_empty() && whole.len() <= 3 && whole.parse().is_ok_and(|n: u16| n > 0))
}

pub fn timestamp(value: &Value) -> Fitted<Timestamp> {
    match value {
        Value::Timestamp(time) => Ok(*time),
        Value::Text(text) => Timestamp::parse(text).map_err(|_| Misfit::new("the text is not an RFC 3339 time")),
        _ => Err(Misfit::expected("a timestamp", value)),
    }
}

/// An instant on the day that `value` names. Text names the day that it shows, which its offset does not move.
pub fn date(value: &Value) -> Fitted<Timestamp> {
    let instant = timestamp(value)?;
    match value {
        Value::Text(text) if let Some(Ok(day)) = text.get(..10).map(str::parse::<jiff::civil::Date>) => {
            Timestamp::from_local(day.into(), 0).map_err(Misfit::new)
        }
        _ => Ok(instant),
    }
}

pub fn duration(value: &Value) -> Fitted<Duration> {
    match value {
        Value::Duration(span) => Ok(*span),
        Value::Text(text) => Duration::parse(text).map_err(|_| Misfit::new("the text is not a duration such as 90s")),
        _ => Err(Misfit::expected("a duration", value)),
    }
}

pub fn list(value: &Value) -> Fitted<&[Value]> {
    if let Value::List(items) = value { Ok(items) } else { Err(Misfit::expected("a list", value)) }
}

pub fn map(value: &Value) -> Fitted<&Map> {
    if let Value::Map(map) = value { Ok(map) } else { Err(Misfit::expected("a map", value)) }
}

/// What an optional holds, or null. Any other value is itself.
pub fn plain(mut value: &Value) -> &Value {
    while let Value::Optional(inner) = value {
        value = inner.as_deref().unwrap_or(&Value::Null);
    }
    value
}
