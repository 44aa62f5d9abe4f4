//! Why an expression is refused at load.

/// A fault in the text of an expression.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct CompileError {
    pub message: String,
    /// Where in the text, in bytes from its start.
    pub offset: usize,
}

/// "; did you mean `x`?" for the candidate nearest to `name`, or nothing if none is near.
pub(super) fn suggestion<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let plain = |name: &str| name.to_lowercase().replace('_', "");
    let wanted = plain(name);
    candidates
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(&wanted, &plain(candidate)), candidate))
        .filter(|&(distance, _)| distance <= (wanted.len() + 1) / 3)
        .min_by_key(|&(distance, _)| distance)
        .map_or_else(String::new, |(_, nearest)| format!("; did you mean `{nearest}`?"))
}
