//! Keeps the values of overridden variables out of the messages about records.

use super::EvalError;
use crate::record::{Value, excerpt};

const HIDDEN: &str = "(hidden)";
/// Shorter text is hidden only where it is quoted, since it could be part of any word.
const MIN_BARE_BYTES: usize = 6;

/// The ways in which a message could spell the overridden variables, longest first.
#[derive(Clone, Default)]
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn of<'a>(values: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut secrets = Self::default();
        values.into_iter().for_each(|value| secrets.add(value));
        secrets.0.sort_by_key(|spelling| std::cmp::Reverse(spelling.len()));
        secrets
    }

    fn add(&mut self, value: &Value) {
        let text = match value {
            Value::List(items) => return items.iter().for_each(|item| self.add(item)),
            Value::Map(map) => return map.fields().iter().for_each(|(_, item)| self.add(item)),
            Value::Text(text) => text.to_string(),
            _ => value.to_string(),
        };
        self.0.extend([excerpt(&text), format!("`{text}`")]);
        if text.len() >= MIN_BARE_BYTES {
            let escaped = format!("{text:?}");
            self.0.extend([escaped[1..escaped.len() - 1].to_owned(), text]);
        }
    }

    /// Replaces every secret in `message`. This catches a value that one step put into a record and a later step
    /// quotes.
    pub fn hide(&self, message: String) -> String {
        self.0.iter().fold(message, |message, spelling| message.replace(spelling, HIDDEN))
    }
}

/// Shortens an error of the expression `written`, which reads an overridden variable.
///
/// Any number or quoted text in the message may have been computed from the secret. So the message is cut at the first
/// one that is neither a limit of ours nor a part of the expression.
#[cold]
pub(super) fn truncate_error(error: EvalError, written: &str) -> EvalError {
    let (message, mut at) = (error.to_string(), 0);
    while let Some(found) = message[at..].find(|c: char| c.is_ascii_digit() || "`\"'%".contains(c)) {
        let (shown, rest) = message.split_at(at + found);
        let name = rest.strip_prefix('`').and_then(|rest| rest.split_once('`')).map(|(name, _)| name);
        match name {
            _ if shown.ends_with("limit of ") => break,
            Some(name) if written.contains(name) => at = shown.len() + name.len() + 2,
            _ => return EvalError::new(format!("{shown}(the rest is hidden: it could show an overridden variable)")),
        }
    }
    error
}
