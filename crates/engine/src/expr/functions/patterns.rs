//! The functions that take a regular expression, in RE2's syntax.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use super::{Args, EvalResult, Function, Prepared, allow_bytes};
use crate::expr::{EvalBudget, EvalError, Pattern};
use crate::record::Value;

/// What a pattern that comes from a record costs: this, and a step for every few bytes that it compiles to. It is the
/// same on a cache hit, so that results never depend on one.
const COMPILE_STEPS: usize = 5_000;
const COMPILED_BYTES_PER_STEP: usize = 8;
/// What the steps above pay for. It is enough for most patterns.
const INCLUDED_BYTES: usize = COMPILE_STEPS * COMPILED_BYTES_PER_STEP;
const MAX_CACHED_BYTES: usize = 16 << 20;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::either("matches", 2..=2, |args| search(args, matches)).with_pattern(1, |_| Ok(())),
    Function::method("capture", 2..=2, |args| search(args, capture)).with_pattern(1, |pattern| {
        let unnamed = || EvalError::new("`capture` needs a pattern with named groups, such as (?P<id>[0-9]+)");
        pattern.named_groups().next().map(drop).ok_or_else(unnamed)
    }),
    Function::method("replace_regex", 3..=3, |args| search(args, replace)).with_pattern(1, |_| Ok(())),
];

/// Patterns that came from records, such as the rules of a lookup table.
#[derive(Default)]
struct Cache {
    /// Each with the bytes that it was charged for.
    by_text: HashMap<String, (Rc<Pattern>, usize)>,
    bytes: usize,
}

thread_local! {
    static CACHE: RefCell<Cache> = RefCell::default();
}

fn search(args: &Args<'_>, run: fn(&Args<'_>, &Pattern, &str) -> EvalResult) -> EvalResult {
    let (text, pattern) = (args.text(0)?, args.text(1)?);
    match args.prepared {
        Some(Prepared::Pattern(pattern)) => run(args, pattern, text),
        _ => run(args, &*cached(pattern, args.budget)?, text),
    }
}

fn cached(text: &str, budget: &EvalBudget) -> EvalResult<Rc<Pattern>> {
    budget.spend(COMPILE_STEPS)?;
    let further_steps = |bytes: usize| bytes.saturating_sub(INCLUDED_BYTES) / COMPILED_BYTES_PER_STEP;
    CACHE.with_borrow_mut(|cache| {
        if let Some((pattern, bytes)) = cache.by_text.get(text) {
            return budget.spend(further_steps(*bytes)).map(|()| pattern.clone());
        }
        let mut bytes = 0;
        let pattern = Rc::new(Pattern::compile(text, &mut |more| {
            let paid = further_steps(bytes);
            bytes += more;
            budget.spend(further_steps(bytes) - paid)
        })?);
        if cache.bytes > MAX_CACHED_BYTES {
            *cache = Cache::default();
        }
        cache.bytes += bytes.max(INCLUDED_BYTES);
        cache.by_text.insert(text.to_owned(), (pattern.clone(), bytes));
        Ok(pattern)
    })
}

fn matches(args: &Args<'_>, pattern: &Pattern, text: &str) -> EvalResult {
    pattern.test(text, args.budget).map(Value::Bool)
}

fn capture(args: &Args<'_>, pattern: &Pattern, text: &str) -> EvalResult {
    let Some(found) = pattern.first(text, args.budget)? else { return Ok(Value::Null) };
    let groups = || pattern.named_groups().map(|(number, name)| (name, found.get_group(number)));
    allow_bytes(groups().filter_map(|(_, group)| Some(group?.len())).sum())?;
    let fields = groups().map(|(name, group)| (name.into(), group.map_or(Value::Null, |at| Value::text(&text[at]))));
    Ok(Value::Map(fields.collect()))
}

fn replace(args: &Args<'_>, pattern: &Pattern, text: &str) -> EvalResult {
    let with = args.text(2)?;
    let references = with.matches('$').count();
    let (mut out, mut copied) = (String::new(), 0);
    for found in pattern.all(text, args.budget)? {
        args.budget.spend(references)?;
        allow_bytes(out.len() + references.saturating_mul(found.len()))?;
        out.push_str(&text[copied..found.start]);
        copied = found.end;
        match references {
            0 => out.push_str(with),
            _ => pattern.groups(text, found, args.budget)?.interpolate_string_into(text, with, &mut out),
        }
    }
    out.push_str(&text[copied..]);
    Ok(Value::text(out))
}
