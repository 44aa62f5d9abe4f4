//! Files as people write them. In a file that must be refused, `§` marks the place that the message must point at.

mod canonical;
mod limits;
mod manual;
mod mistakes;
mod sections;
mod variables;
mod yaml;

use super::*;

const MARK: char = '§';

fn parse_with(text: &str, overrides: &[(&str, &str)]) -> Result<Definition, Diagnostic> {
    let mut variables = Variables::default();
    overrides.iter().for_each(|(name, text)| _ = variables.set(name, *text));
    Definition::parse(&Document::new("t.yaml", text), &variables)
}

fn parse(text: &str) -> Result<Definition, Diagnostic> {
    parse_with(text, &[])
}

/// What decides behaviour, as JSON.
#[track_caller]
fn canonical(text: &str) -> serde_json::Value {
    serde_json::to_value(parse(text).unwrap()).unwrap()
}

/// A small topology, followed by `rest`.
fn with_sections(rest: &str) -> String {
    format!("name: t\nsources: {{s: {{topic: in}}}}\nflows: {{f: {{from: s}}}}\n{rest}\n")
}

fn with_source(source: &str) -> String {
    format!("name: t\nsources:\n  s: {source}\nflows: {{f: {{from: s}}}}\n")
}

/// A topology with the source `s`, the table `t` and one flow.
fn with_flow(flow: &str) -> String {
    format!("name: t\nsources: {{s: {{topic: in}}}}\ntables: {{t: {{topic: rows}}}}\nflows:\n  f: {flow}\n")
}

/// Further lines of `step` need eight spaces to line up with its first.
fn with_step(step: &str) -> String {
    with_flow(&format!("\n    from: s\n    steps:\n      - {step}"))
}

/// Checks that each part, put into a file by `frame`, is refused at its mark with a message that has the words.
#[track_caller]
fn assert_refused(frame: fn(&str) -> String, cases: &[(&str, &str)]) {
    let check = |(part, words): &(&str, &str)| {
        let marked = frame(part);
        let at = At::START.after(marked.split_once(MARK).expect("a case needs its mark").0);
        match parse(&marked.replace(MARK, "")) {
            Err(error) if (error.line, error.column) == (at.line, at.column) && error.message.contains(words) => None,
            Err(error) => Some(format!("{part}\n  wanted {}:{}: {words}\n  got {error}", at.line, at.column)),
            Ok(_) => Some(format!("{part}\n  was accepted")),
        }
    };
    let failures: Vec<_> = cases.iter().filter_map(check).collect();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}
