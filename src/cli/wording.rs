//! Phrases for messages.

/// `1 record`, `2 records`.
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// `` `a` or `b` ``.
pub fn one_of(names: &[String]) -> String {
    format!("`{}`", names.join("` or `"))
}
