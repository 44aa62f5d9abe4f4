//! The line that a message is about, with a caret under the place.

use anabranch::ExpressionError;
use unicode_width::UnicodeWidthStr;

use super::terminal::printable_line;

/// How much of a long line is shown on each side of the caret.
const CONTEXT_CHARS: usize = 80;

/// Two lines to append to a message, or nothing if `text` has no such line. Both numbers count from 1.
pub fn point_at(text: &str, line: usize, column: usize) -> String {
    let Some(source) = text.lines().nth(line.saturating_sub(1)) else { return String::new() };
    let chars: Vec<char> = source.chars().map(|c| if c == '\t' { ' ' } else { c }).collect();
    let caret = column.saturating_sub(1).min(chars.len());
    let (start, end) = (caret.saturating_sub(CONTEXT_CHARS), chars.len().min(caret + CONTEXT_CHARS));
    let shown = |part: &[char]| printable_line(&String::from_iter(part)).into_owned();
    let cut = |is_cut: bool| if is_cut { "..." } else { "" };
    let before = format!("{}{}", cut(start > 0), shown(&chars[start..caret]));
    let after = format!("{}{}", shown(&chars[caret..end]), cut(end < chars.len()));
    let (margin, indent) = (" ".repeat(line.to_string().len()), " ".repeat(before.width()));
    format!("\n {line} | {before}{after}\n {margin} | {indent}^")
}

/// The message for `error`, pointing into the expression if that is at fault.
pub fn of_expression(expression: &str, error: &ExpressionError) -> String {
    let ExpressionError::Invalid { column, message, .. } = error else { return error.to_string() };
    let before: String = expression.chars().take(column.saturating_sub(1)).collect();
    let on_its_line = before.chars().rev().take_while(|&c| c != '\n').count();
    format!("{message}{}", point_at(expression, before.matches('\n').count() + 1, on_its_line + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_caret_follows_wide_and_escaped_characters() {
        assert_eq!(point_at("a\r\n東京\x1b x\r\n", 2, 5), "\n 2 | 東京\\u001b x\n   |            ^");
    }

    #[test]
    fn a_long_line_is_cut_around_the_caret() {
        let text = format!("{}X{}", "a".repeat(5000), "b".repeat(5000));
        let shown = point_at(&text, 1, 5001);
        let lines: Vec<_> = shown.lines().skip(1).collect();
        assert!(lines[0].len() < 200);
        assert_eq!(lines[0].find('X'), lines[1].find('^'));
        assert_eq!(point_at(&text, 2, 1), "");
    }
}
