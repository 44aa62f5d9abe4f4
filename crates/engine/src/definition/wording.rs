//! The phrases that messages share.

/// Longer text is cut short in a message.
const QUOTE_LIMIT_CHARS: usize = 80;
/// More valid names than this are not listed.
const LIST_LIMIT: usize = 20;

/// `text` in backticks, on one line, with invisible characters spelt out.
pub fn quote(text: &str) -> String {
    let mut quoted = String::from("`");
    for (count, character) in text.chars().enumerate() {
        match character {
            _ if count == QUOTE_LIMIT_CHARS => {
                quoted.push_str("...");
                break;
            }
            '\'' | '"' | '\\' => quoted.push(character),
            _ => quoted.extend(character.escape_debug()),
        }
    }
    quoted + "`"
}

/// `` `a`, `b` or `c` ``.
pub fn one_of(names: &[&str]) -> String {
    let quoted: Vec<_> = names.iter().map(|name| quote(name)).collect();
    match quoted.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => quoted.concat(),
    }
}

/// Says that `name` is not a known `what`, and offers the nearest valid name, or else all of them.
pub fn unknown<'a>(what: &str, name: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    format!("unknown {what} {}{}", quote(name), advice(name, valid))
}

/// The end of a message about the unknown `name`: the nearest valid name, or all of them if they are few.
pub fn advice<'a>(name: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let valid: Vec<_> = valid.into_iter().collect();
    match nearest(name, &valid) {
        Some(nearest) => format!("; did you mean {}?", quote(nearest)),
        None if (1..=LIST_LIMIT).contains(&valid.len()) => format!("; expected {}", one_of(&valid)),
        None => String::new(),
    }
}

/// The valid name that `name` is most likely a typo of. It may differ by one edit in three characters, or one of
/// the two may be a prefix of the other.
fn nearest<'a>(name: &str, valid: &[&'a str]) -> Option<&'a str> {
    let name: String = name.chars().take(QUOTE_LIMIT_CHARS).flat_map(char::to_lowercase).collect();
    let close = valid.iter().filter_map(|candidate| {
        let lower = candidate.to_lowercase();
        let edits = strsim::osa_distance(&name, &lower);
        let is_prefix = name.len().min(lower.len()) >= 3 && (name.starts_with(&lower) || lower.starts_with(&name));
        let is_typo = edits <= (name.len().max(lower.len()) / 3).max(1) && edits < name.len();
        (is_typo || is_prefix).then_some((edits, *candidate))
    });
    close.min_by_key(|(edits, _)| *edits).map(|(_, candidate)| candidate)
}
