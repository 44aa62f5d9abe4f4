//! What may reach a terminal: our colours, and no control sequence from anyone else's text.

use std::borrow::Cow;
use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::builder::styling::{AnsiColor, Style};

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

static ESCAPES_WORKFLOW_COMMANDS: AtomicBool = AtomicBool::new(false);

pub fn has_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// `text` with nothing that a terminal would obey, but line ends and tabs. JSON stays the same JSON.
pub fn printable(text: &str) -> Cow<'_, str> {
    without_workflow_commands(escape(text, |c| is_control(c) && !matches!(c, '\n' | '\t')))
}

/// Like [`printable`], on one line.
pub fn printable_line(text: &str) -> Cow<'_, str> {
    without_workflow_commands(without_controls(text))
}

pub fn without_controls(text: &str) -> Cow<'_, str> {
    escape(text, is_control)
}

/// From now on, printable text also has nothing that GitHub's runner would obey.
pub fn escape_workflow_commands() {
    ESCAPES_WORKFLOW_COMMANDS.store(true, Ordering::Relaxed);
}

/// The runner obeys `::` at the start of a line, after any spaces, and `##[` anywhere.
fn without_workflow_commands(text: Cow<'_, str>) -> Cow<'_, str> {
    if !ESCAPES_WORKFLOW_COMMANDS.load(Ordering::Relaxed) {
        return text;
    }
    let escape_line = |line: &str| match line.trim_start().starts_with("::") {
        true => line.replacen(':', "\\u003a", 1),
        false => line.to_owned(),
    };
    text.split_inclusive('\n').map(escape_line).collect::<String>().replace("##[", "##\\u005b").into()
}

/// Control characters, and those that make a terminal show text in another order.
fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, is_unsafe: impl Fn(char) -> bool) -> Cow<'_, str> {
    if !text.contains(&is_unsafe) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            _ if !is_unsafe(c) => escaped.push(c),
            '\n' => escaped.push_str("\\n"),
            _ => escaped.push_str(&format!("\\u{:04x}", u32::from(c))),
        }
    }
    Cow::Owned(escaped)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaping_leaves_no_control_sequence_and_keeps_json_the_same() {
        assert_eq!(printable("a\x1b[2J\r\u{9b}\u{202e}\né"), "a\\u001b[2J\\u000d\\u009b\\u202e\né");
        assert_eq!(printable_line("one\ntwo"), "one\\ntwo");
        let text = "\u{7f}\u{9b}31m\u{2066}";
        let json = serde_json::to_string(text).unwrap();
        assert!(printable(&json).is_ascii());
        assert_eq!(serde_json::from_str::<String>(&printable(&json)).unwrap(), text);
    }
}
