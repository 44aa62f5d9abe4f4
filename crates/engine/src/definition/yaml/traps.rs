//! The cases in which YAML does not do what a topology's author meant, and the advice for each.

use super::lines::Lines;
use crate::definition::At;
use crate::definition::diagnostic::{Mistake, Result};
use crate::definition::tree::Entry;
use crate::definition::wording::quote;

pub const TAG: &str = "YAML takes a leading `!` for a tag; put the whole expression in double quotes";

const SPECIAL_SPACE: &str = "this line is indented with a no-break or other special space; use plain spaces";

/// Refuses control characters. The parser refuses them too, but does not say on which line.
pub fn check_characters(text: &str) -> Result<()> {
    let is_refused = |character: char| {
        character.is_control() && !"\t\n\r\u{85}".contains(character) || matches!(character, '\u{fffe}' | '\u{ffff}')
    };
    match text.char_indices().find(|(_, character)| is_refused(*character)) {
        Some((offset, character)) => {
            let message = format!("YAML does not allow the control character U+{:04X}", u32::from(character));
            Err(At::START.after(&text[..offset]).mistake(message))
        }
        None => Ok(()),
    }
}

/// `serde_yaml` drops a `!!` tag that it does not know, which would turn `!! value.ok` into `value.ok` unseen.
pub fn check_tag(written: &str, at: At) -> Result<()> {
    const STANDARD: [&str; 5] = ["!!str", "!!int", "!!float", "!!bool", "!!null"];
    let after_anchor = written.strip_prefix('&').and_then(|anchored| anchored.split_once(' '));
    let written = after_anchor.map_or(written, |(_, rest)| rest.trim_start_matches(' '));
    if !written.starts_with('!') || written.split_whitespace().next().is_some_and(|tag| STANDARD.contains(&tag)) {
        return Ok(());
    }
    Err(at.mistake(TAG))
}

/// Text pasted from a web page may be indented with spaces that YAML takes for the start of the key.
pub fn check_indentation(lines: &Lines<'_>, key: At) -> Result<()> {
    if lines.from(key).starts_with(is_special_space) { Err(key.mistake(SPECIAL_SPACE)) } else { Ok(()) }
}

/// Inside `{..}`, YAML takes text with no colon for a key whose value is null. It is nearly always the second half of
/// something that a comma cut in two.
pub fn check_colon(lines: &Lines<'_>, entry: &Entry, previous: Option<&Entry>) -> Result<()> {
    if !entry.value.is_blank() {
        return Ok(());
    }
    let after_key = lines.from(entry.at).strip_prefix(&entry.key);
    if after_key.is_none_or(|rest| rest.trim_start().starts_with(':')) {
        return Ok(());
    }
    if let Some((name, _)) = entry.key.split_once(':').filter(|(name, _)| name.chars().all(is_name_character)) {
        return Err(entry.at.mistake(format!("put a space after the colon in {}", quote(&format!("{name}:")))));
    }
    let cut = previous.and_then(|previous| Some((previous.value.at, previous.value.scalar()?)));
    Err(match cut {
        Some((at, scalar)) if scalar.ends_at_comma => at.mistake(cut_at_comma(&scalar.text)),
        _ => entry.at.mistake(format!("{} has no value; write a colon and a value after it", quote(&entry.key))),
    })
}

/// The message for `text`, which should have gone on past a comma.
pub fn cut_at_comma(text: &str) -> String {
    format!("YAML ends {} at the comma; put the whole expression in double quotes", quote(text))
}

fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || "_-.".contains(character)
}

/// Finds a space such as U+00A0 right after a line's key. YAML does not take it for the space that ends a key.
fn special_space_after_key(lines: &Lines<'_>, line: u32) -> Option<At> {
    let (key, rest) = lines.line(line).split_once(':')?;
    let is_key = key.trim_start_matches([' ', '-']).chars().all(is_name_character);
    (is_key && rest.starts_with(is_special_space)).then(|| At { line, column: key.chars().count() as u32 + 2 })
}

fn is_special_space(character: char) -> bool {
    character.is_whitespace() && !character.is_ascii()
}

/// Turns the parser's `problem` into advice, if the line shows what went wrong. The parser gave up at `at`, while it
/// was reading something that `started_at` an earlier position.
pub fn explain_syntax(lines: &Lines<'_>, at: At, problem: &str, started_at: Option<At>) -> Mistake {
    // The parser notices a key that never ended only on the next line.
    if let Some(space) = [at.line, at.line.max(2) - 1].into_iter().find_map(|line| special_space_after_key(lines, line))
    {
        return space.mistake("a no-break or other special space follows this colon; use a plain space");
    }
    let (line, before, from) = (lines.line(at.line), lines.before(at), lines.from(at));
    let indentation = &line[..line.len() - line.trim_start().len()];
    // What stands between the line's first key and the error.
    let value = before.split_once(": ").map(|(_, value)| value.trim_start());
    let last_value = before.rsplit_once(": ").map_or(before, |(_, value)| value).trim_start();
    let is_in_brackets = problem.starts_with("did not find expected ',' or");
    let message = match value {
        _ if indentation.contains('\t') => "YAML does not allow tabs in indentation; use spaces",
        _ if !indentation.is_ascii() => SPECIAL_SPACE,
        _ if from.starts_with("```") => "this is a Markdown code fence; remove it, and the one that closes it",
        _ if problem.starts_with("unknown anchor") => "this alias names no anchor; if it is text, put it in quotes",
        Some(value) if let Some(tagged) = [value, last_value].into_iter().find(|value| value.starts_with('!')) => {
            return At { column: at.column - tagged.chars().count() as u32, ..at }.mistake(TAG);
        }
        // The parser stops at the end of the file, which may be far from the quote.
        _ if problem.contains("while scanning a quoted scalar") && problem.starts_with("found unexpected") => {
            let message =
                "this quote is never closed; if it is part of an expression, put all of that in double quotes";
            return started_at.unwrap_or(at).mistake(message);
        }
        _ if is_in_brackets && before.ends_with('$') && from.starts_with('{') => {
            "inside `{..}` or `[..]`, a value with `${name}` must be in double quotes"
        }
        _ if is_in_brackets && !before.trim().is_empty() && from.starts_with(['[', '{', ':']) => {
            "YAML ends the value here; inside `{..}` or `[..]`, put an expression with `[`, `{`, `,` or `: ` in double quotes"
        }
        Some(_) if problem.starts_with("mapping values are not allowed") => {
            "YAML ends the value at this colon; put the whole expression in double quotes"
        }
        None if problem.starts_with("mapping values are not allowed") => {
            "a key cannot start here; check this line's indentation, and that the line above has its colon"
        }
        Some(_) if problem.starts_with("found unknown escape character") => {
            "YAML reads `\\` inside double quotes as an escape; write `\\\\`, or use single quotes"
        }
        Some(value)
            if problem.starts_with("did not find expected")
                && !from.is_empty()
                && (value.starts_with(['\'', '"', '[', '{']) && !is_in_brackets
                    || last_value.starts_with(['\'', '"'])) =>
        {
            "YAML ends the value at its closing quote or bracket; put the whole expression in double quotes"
        }
        None if problem.starts_with("did not find expected key")
            || problem.starts_with("did not find expected '-'") =>
        {
            "this line does not line up with the ones above it; check its indentation"
        }
        _ => {
            return at.mistake(format!(
                "invalid YAML: {}",
                problem.replacen(&format!(" at line {} column {}", at.line, at.column), "", 1)
            ));
        }
    };
    at.mistake(message)
}
