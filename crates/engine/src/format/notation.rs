//! Numbers as people and spreadsheets write them in data files: `007`, `1,250.5`, `1.250,5`, `(12)`.

use crate::record::{Number, Value};

/// What is known about the decimal mark of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Notation {
    /// Nothing suggests that the mark is not a point.
    #[default]
    Usual,
    /// The file is of a kind that often has a decimal comma.
    Doubtful,
    /// The user has said that it is a point.
    Point,
    /// The user has said that it is a comma.
    Comma,
}

pub const CHOOSE_MARK: &str = "give `--decimal-comma` or `--decimal-point`";

impl Notation {
    /// The number that `text` is, if it is one. An error completes a sentence that starts with the text.
    pub fn read(self, text: &str) -> Result<Option<Value>, String> {
        let parse = |plain: String| Number::parse(plain.as_bytes());
        if let Some(number) = Number::parse(text.as_bytes())
            && (matches!(self, Self::Usual | Self::Point) || !text.contains('.'))
        {
            return Ok(Some(number));
        }
        match (self, plain_number(text, '.'), plain_number(text, ',')) {
            (_, None, None) => Ok(None),
            (Self::Point, Some(plain), _) | (Self::Comma, _, Some(plain)) => Ok(parse(plain)),
            (Self::Point, None, _) => Err("has a decimal comma, but `--decimal-point` was given".into()),
            (Self::Comma, _, None) => Err("has a decimal point, but `--decimal-comma` was given".into()),
            // If this were read, `1.250` beside it could be misread.
            (_, None, Some(_)) => Err("is written for a decimal comma; give `--decimal-comma`".into()),
            (_, Some(point), Some(comma)) if point != comma && (self == Self::Doubtful || text.contains(',')) => {
                Err(format!("has a mark that could separate thousands or start a fraction; {CHOOSE_MARK}"))
            }
            (_, Some(plain), _) => Ok(parse(plain)),
        }
    }
}

/// Whether `text` is one number with a decimal point and another with a decimal comma, as `1.250` is.
pub fn has_two_readings(text: &str) -> bool {
    plain_number(text, '.').zip(plain_number(text, ',')).is_some_and(|(point, comma)| point != comma)
}

/// `text` as JSON would write it, if it is a number whose decimal mark is `mark`.
pub fn plain_number(text: &str, mark: char) -> Option<String> {
    let text: String = text.trim().chars().map(ascii_form).collect();
    let (sign, unsigned) = split_sign(&text);
    let (mantissa, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let (whole, fraction) = mantissa.split_once(mark).unwrap_or((mantissa, ""));
    let whole = ungrouped(whole)?;
    if whole.is_empty() && fraction.is_empty() || !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let whole = Some(whole.trim_start_matches('0')).filter(|digits| !digits.is_empty()).unwrap_or("0");
    let point = if fraction.is_empty() { "" } else { "." };
    Some(format!("{sign}{whole}{point}{fraction}{exponent}")).filter(|plain| Number::parse(plain.as_bytes()).is_some())
}

fn ascii_form(c: char) -> char {
    match c {
        '\u{2212}' => '-',
        '\u{2019}' => '\'',
        '\u{a0}' | '\u{2009}' | '\u{202f}' => ' ',
        // The full-width forms, which East Asian keyboards type.
        '\u{ff01}'..='\u{ff5e}' => char::from((u32::from(c) - 0xfee0) as u8),
        _ => c,
    }
}

/// Accountants write a negative number in brackets, or with its sign last.
fn split_sign(text: &str) -> (&'static str, &str) {
    let bracketed = || text.strip_prefix('(')?.strip_suffix(')');
    match text.strip_prefix('-').or_else(|| text.strip_suffix('-')).or_else(bracketed) {
        Some(unsigned) => ("-", unsigned),
        None => ("", text.strip_prefix('+').unwrap_or(text)),
    }
}

/// The digits of a whole number, which may be grouped in thousands.
fn ungrouped(whole: &str) -> Option<String> {
    let Some(separator) = whole.chars().find(|c| !c.is_ascii_digit()) else { return Some(whole.to_owned()) };
    let groups: Vec<_> = whole.split(separator).collect();
    let [first, middle @ .., last] = &groups[..] else { return None };
    // India groups by twos above the thousands.
    let is_even = [2, 3].iter().any(|length| first.len() <= *length && middle.iter().all(|it| it.len() == *length));
    let is_grouped = ".,' ".contains(separator) && !first.starts_with('0') && !first.is_empty() && last.len() == 3;
    Some(groups.concat()).filter(|digits| is_even && is_grouped && digits.bytes().all(|byte| byte.is_ascii_digit()))
}
