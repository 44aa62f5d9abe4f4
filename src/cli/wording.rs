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

/// ``did you mean `a`?``, if one of `names` is close to `word`.
pub fn closest<'a>(word: &str, names: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let (edits, name) = names.into_iter().map(|name| (strsim::damerau_levenshtein(name, word), name)).min()?;
    (edits <= word.len().div_ceil(3)).then(|| format!("did you mean `{name}`?"))
}

/// `` `a`, `b` and 298 more ``.
pub fn first_few(names: &[String]) -> String {
    const SHOWN: usize = 10;
    let first = format!("`{}`", names[..names.len().min(SHOWN)].join("`, `"));
    if names.len() > SHOWN { format!("{first} and {} more", names.len() - SHOWN) } else { first }
}
