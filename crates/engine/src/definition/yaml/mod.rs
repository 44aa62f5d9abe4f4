//! Parses YAML text into a [syntax tree](super::tree).
//!
//! `positions` finds where each node starts, `load` pairs those positions with the values that `serde_yaml` reads, and
//! `traps` explains the cases in which YAML does not do what the author meant. The tree has its aliases expanded and
//! has no tags.

mod lines;
mod load;
mod positions;
mod traps;

pub use load::load;
pub use traps::cut_at_comma;

/// Skips the anchor and the tag at the start of a node's text. YAML calls those the node's properties.
pub fn skip_properties(mut written: &str) -> &str {
    while written.starts_with(['&', '!']) {
        written = written.trim_start_matches(|character: char| !character.is_whitespace()).trim_start();
    }
    written
}
