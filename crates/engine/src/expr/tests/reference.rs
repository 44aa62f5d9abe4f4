//! The examples in the manual.

use crate::expr::{functions, macros};

const REFERENCE: &str = include_str!("../../../../../docs/expressions.md");

fn blocks(language: &str) -> String {
    REFERENCE.split("```").filter_map(|block| block.strip_prefix(language)).collect()
}

#[test]
fn every_example_gives_its_result() {
    super::check(&blocks("json"), &blocks("cel"));
}

#[test]
fn every_function_has_an_example() {
    let examples = blocks("cel");
    let words: Vec<_> = examples.split_inclusive(|c: char| !c.is_alphanumeric() && !"._".contains(c)).collect();
    let is_called = |name: &str| words.iter().any(|word| format!(".{word}").ends_with(&format!(".{name}(")));
    let missing: Vec<_> = functions::names().chain(macros::names()).filter(|name| !is_called(name)).collect();
    // It exists only in `generate`, which `evaluate` cannot show.
    assert_eq!(missing, ["random"]);
}
