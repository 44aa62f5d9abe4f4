//! JSON Lines, pretty-printed values and arrays, cut into values without decoding them.

use std::borrow::Cow;

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType};

use super::error::{FileFault, excerpt};
use super::options::FileFormat;
use super::window::TextWindow;

/// A fault this near the window's end may be only the window's cut through an escape, a number or a word.
const CUT_TOKEN_BYTES: usize = 16;

/// Where the reader stands among a file's JSON values.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum JsonValues {
    /// Values follow one another.
    Sequence,
    /// Just inside the file's one array.
    ArrayStart,
    /// After an item of it.
    ArrayItem,
}

impl JsonValues {
    /// Decides whether a leading `[` opens the list of records or is the first record. `chosen` says that the user
    /// named the format, and not just the extension.
    pub fn open(window: &mut TextWindow, format: FileFormat, chosen: bool) -> Result<Self, FileFault> {
        if window.skip_space()? != Some(b'[') {
            return Ok(Self::Sequence);
        }
        if format == FileFormat::JsonLines {
            if chosen {
                return Ok(Self::Sequence);
            }
            while !window.rest().trim_end().contains(['\r', '\n']) && window.grow()? {}
            match window.rest().trim_end().split_once(['\r', '\n']) {
                Some((first, _)) if is_json(first) => return Ok(Self::Sequence),
                Some(_) => {}
                None if !window.rest()[1..].trim_start().starts_with('{') => return Ok(Self::Sequence),
                None => {
                    let fault = FileFault::at(window.line(), "the file is named as JSON Lines but holds one array");
                    let flags = "use `--format json` if each item is a record, or `--format jsonl` if the array is one";
                    return Err(fault.advising(flags, "put each item on a line of its own, without the array"));
                }
            }
        }
        window.consume(1);
        Ok(Self::ArrayStart)
    }

    /// The next value and the line it starts on. A value on one line keeps its bytes.
    pub fn next(&mut self, window: &mut TextWindow) -> Result<Option<(u64, String)>, FileFault> {
        let more = if *self == Self::Sequence { window.skip_space()?.is_some() } else { self.step_to_item(window)? };
        if !more {
            return Ok(None);
        }
        let length = measure_value(window)?;
        let (text, after) = window.rest().split_at(length);
        // Otherwise a line of prose such as `404 500` would be taken for records.
        let is_scalar = !text.starts_with(['{', '[']);
        let next_on_line = after.trim_start_matches([' ', '\t']).chars().next().filter(|c| !['\r', '\n'].contains(c));
        if *self == Self::Sequence && is_scalar && next_on_line.is_some() {
            return Err(not_json(window));
        }
        let value = (window.line(), on_one_line(text).into_owned());
        window.consume(length);
        Ok(Some(value))
    }

    /// Moves to the array's next item. Returns false after its last.
    fn step_to_item(&mut self, window: &mut TextWindow) -> Result<bool, FileFault> {
        let mut next = window.skip_space()?;
        if *self == Self::ArrayItem {
            match next {
                Some(b',') => {
                    window.consume(1);
                    next = window.skip_space()?;
                }
                Some(b']') | None => {}
                Some(_) => {
                    let found = excerpt(window.rest());
                    return Err(FileFault::at(
                        window.line(),
                        format!("invalid JSON: expected `,` or `]` at `{found}`"),
                    ));
                }
            }
        }
        *self = Self::ArrayItem;
        match next {
            None => Err(FileFault::at(window.line(), "the file ends before the `]` of its JSON array; is it cut off?")),
            Some(b']') => {
                window.consume(1);
                if window.skip_space()?.is_none() {
                    return Ok(false);
                }
                let fault = FileFault::at(window.line(), "more follows the JSON array");
                Err(fault.advising(
                    "if each line is one record, use `--format jsonl`",
                    "a .jsonl file has one record a line",
                ))
            }
            Some(_) => Ok(true),
        }
    }
}

/// The length of the valid JSON value that the window starts with.
fn measure_value(window: &mut TextWindow) -> Result<usize, FileFault> {
    loop {
        let text = window.rest();
        // Python writes NaN, and only a step that reads it fails.
        let mut parser = Jiter::new(text.as_bytes()).with_allow_inf_nan();
        let outcome = parser.next_skip().map(|()| parser.current_index());
        let reached = match &outcome {
            Ok(length) => *length,
            Err(error) if is_cut_off(error) => text.len(),
            Err(error) => error.index,
        };
        if reached + CUT_TOKEN_BYTES < text.len() || !window.grow()? {
            return outcome.map_err(|error| explain(window, &error));
        }
    }
}

fn is_cut_off(error: &JiterError) -> bool {
    use JsonErrorType::{EofWhileParsingList, EofWhileParsingObject, EofWhileParsingString, EofWhileParsingValue};
    matches!(
        error.error_type,
        JiterErrorType::JsonError(
            EofWhileParsingList | EofWhileParsingObject | EofWhileParsingString | EofWhileParsingValue
        )
    )
}

fn explain(window: &TextWindow, error: &JiterError) -> FileFault {
    let text = window.rest();
    if !text.starts_with(['{', '[', '"']) {
        return not_json(window);
    }
    if is_cut_off(error) {
        return FileFault::at(window.line(), "the file ends inside the JSON value that starts here; is it cut off?");
    }
    let index = text.floor_char_boundary(error.index);
    // The `N` of `None` has passed for the start of `NaN`.
    let index = text[..index].strip_suffix('N').map_or(index, str::len);
    let (line, found) = (window.line_at(index), &text[index..]);
    let mut message = match found.starts_with(['\r', '\n']) {
        true => "invalid JSON: the line ends inside a string".to_owned(),
        false => format!("invalid JSON: {} at `{}`", error.error_type, excerpt(found)),
    };
    if line != window.line() {
        message += &format!(", in the value that starts on line {}", window.line());
    }
    if let Some(hint) = hint(found) {
        message += &format!("; {hint}");
    }
    FileFault::at(line, message)
}

fn not_json(window: &TextWindow) -> FileFault {
    let text = window.rest();
    let fault = FileFault::at(window.line(), format!("`{}` is not JSON", excerpt(text)));
    match hint(text) {
        Some(hint) => fault.advising(hint, hint),
        None => fault.advising(
            "for another kind of file, use `--format csv`, `tsv` or `text`",
            "a table's file ends in .csv or .tsv",
        ),
    }
}

/// What people write in JSON files that JSON does not allow.
fn hint(found: &str) -> Option<&'static str> {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| found.starts_with(prefix));
    if starts(&["//", "/*", "#"]) {
        Some("JSON has no comments")
    } else if starts(&["```"]) {
        Some("remove the Markdown code fence")
    } else if starts(&["'", "\u{201c}", "\u{201d}"]) {
        Some("JSON needs straight double quotes")
    } else if starts(&["True", "False", "None"]) {
        Some("JSON writes true, false and null")
    } else if starts(&[","]) {
        Some("remove the comma, or put the values in `[` and `]`")
    } else {
        None
    }
}

/// Whether `text` is exactly one JSON value, perhaps with white space around it.
pub(super) fn is_json(text: &str) -> bool {
    let mut parser = Jiter::new(text.as_bytes());
    parser.next_skip().is_ok() && parser.finish().is_ok()
}

/// Valid JSON as it is if it takes one line, and otherwise without the white space between its tokens.
pub(super) fn on_one_line(json: &str) -> Cow<'_, str> {
    match memchr::memchr2(b'\n', b'\r', json.as_bytes()) {
        None => Cow::Borrowed(json.trim_ascii()),
        Some(_) => Cow::Owned(compact(json)),
    }
}

/// Valid JSON without the white space between its tokens.
pub(super) fn compact(json: &str) -> String {
    let (mut in_string, mut escaped) = (false, false);
    let keep = |&c: &char| {
        match c {
            _ if escaped => escaped = false,
            '\\' => escaped = true,
            '"' => in_string = !in_string,
            _ => {}
        }
        in_string || !c.is_ascii_whitespace()
    };
    json.chars().filter(keep).collect()
}
