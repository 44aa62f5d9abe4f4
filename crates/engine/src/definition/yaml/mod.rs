//! YAML text as a tree whose nodes know their place.
//!
//! The tree is within the limits, has its aliases and `<<` applied, and has no tags and no duplicate keys. Scalars
//! keep their spelling, so `1.10` is not `1.1`.

mod lines;
mod load;
mod size;
mod traps;

pub use load::load;
pub use traps::cut_at_comma;

/// The text of a node after its anchor and tag.
pub fn skip_properties(mut written: &str) -> &str {
    while written.starts_with(['&', '!']) {
        written = written.trim_start_matches(|character: char| !character.is_whitespace()).trim_start();
    }
    written
}
