//! What records hold though JSON does not allow it: NaN, infinity, and text with half a surrogate pair.
//!
//! Python writes the first two, and JavaScript and Java write the last when they cut text in the middle of an emoji. A
//! record with one is accepted, and only a step that reads it fails.

use std::sync::Arc;

use super::{Value, ValueError};

/// One such value in a JSON record, as the text that it has there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unreadable(pub Arc<str>);

impl Unreadable {
    /// What it is, for messages.
    pub fn name(&self) -> &'static str {
        match &*self.0 {
            "NaN" => "NaN",
            "Infinity" | "-Infinity" => "infinity",
            _ => "text with half a surrogate pair",
        }
    }

    /// The error of a step that reads it as `place`.
    #[cold]
    pub fn refusal(&self, place: &str) -> ValueError {
        ValueError::new(format!("cannot read {place}: it is {}, which is not valid in JSON", self.name()))
    }
}

impl Value {
    /// NaN or an infinity, if this is one in a JSON record, or is the text that [`Value::to_printable`] gives for one.
    pub fn to_non_finite(&self) -> Option<f64> {
        let text: &str = match self {
            Self::Text(text) => text,
            Self::Unreadable(Unreadable(json)) => json,
            _ => return None,
        };
        match text {
            "NaN" => Some(f64::NAN),
            "Infinity" => Some(f64::INFINITY),
            "-Infinity" => Some(f64::NEG_INFINITY),
            _ => None,
        }
    }

    /// This value as valid JSON can show it. NaN and the infinities become text, as Avro's and Protobuf's own tools
    /// print them, and a broken string becomes the text of its escapes.
    pub fn to_printable(&self) -> Self {
        self.replacing_invalid(&|json| {
            Self::text(json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(json))
        })
    }

    /// A copy in which `replace` has been given the text of each part that JSON does not allow.
    pub fn replacing_invalid(&self, replace: &impl Fn(&str) -> Self) -> Self {
        match self {
            Self::Unreadable(Unreadable(json)) => replace(json),
            Self::Double(double) if double.is_nan() => replace("NaN"),
            Self::Double(double) if double.is_infinite() => {
                replace(if *double > 0.0 { "Infinity" } else { "-Infinity" })
            }
            Self::List(items) => Self::List(items.iter().map(|item| item.replacing_invalid(replace)).collect()),
            Self::Map(map) => {
                let fields = map.fields().iter().map(|(name, item)| (name.clone(), item.replacing_invalid(replace)));
                Self::Map(fields.collect())
            }
            Self::Optional(Some(inner)) => Self::Optional(Some(inner.replacing_invalid(replace).into())),
            _ => self.clone(),
        }
    }
}
