//! A compiled regular expression, whose searches count against a record's budget and whose memory is bounded.
//!
//! At worst a search tries every position of the pattern at every byte of the text. A short search is charged that. A
//! long one is nearly always far cheaper, so it runs on a lazy DFA, and is charged for the bytes that this reads. No
//! charge depends on what a cache holds, so a record has the same result wherever it is processed.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use regex_automata::util::captures::Captures;
use regex_automata::util::iter::Searcher;
use regex_automata::{Anchored, Input, hybrid, meta};
use regex_syntax::ast::{self, Ast, ClassSetItem};
use regex_syntax::hir::translate::Translator;
use regex_syntax::hir::{Hir, HirKind};

use super::node::EvalResult;
use super::{EvalBudget, EvalError};

const MAX_PATTERN_BYTES: usize = 16 << 10;
const MAX_COMPILED_BYTES: usize = 2 << 20;
/// The limit for all the constant patterns of a topology together.
const MAX_TOTAL_BYTES: usize = 64 << 20;
/// A search keeps the bounds of every group for every state of the pattern.
const MAX_GROUP_TABLE_BYTES: usize = 64 << 20;
/// Ignoring the case of a class such as `[\W_]` visits all of Unicode, which takes as long as compiling this much.
const WIDE_CLASS_BYTES: usize = 1 << 20;
/// What the caches of all searches on one thread may hold.
const MAX_CACHE_BYTES: usize = 32 << 20;
/// Up to this many bytes of text times positions of the pattern, a search is charged its worst case. Filling a DFA's
/// cache is about as much work, so a longer search is charged this too.
const SHORT_SEARCH: usize = 1 << 20;
/// What a match costs beside the bytes that were read to find it.
const MATCH_STEPS: usize = 4;

pub struct Pattern {
    /// The key of this pattern's cache on each thread.
    id: u64,
    source: String,
    regex: meta::Regex,
    /// Built at the first search that needs it.
    dfa: OnceLock<Option<Box<hybrid::regex::Regex>>>,
    /// The number of its characters and classes, with counted repetitions written out.
    positions: usize,
}

/// The constant patterns of one topology. Clones share them.
#[derive(Clone, Default)]
pub struct Patterns(Arc<Mutex<PatternSet>>);

#[derive(Default)]
struct PatternSet {
    by_text: HashMap<String, Arc<Pattern>>,
    bytes: usize,
}

/// What one pattern's searches keep on one thread.
struct Cache {
    regex: meta::Cache,
    dfa: Option<hybrid::regex::Cache>,
    bytes: usize,
}

thread_local! {
    /// By pattern, and the sum of their bytes. The library's own caches would be bounded only one by one.
    static CACHES: RefCell<(foldhash::HashMap<u64, Cache>, usize)> = RefCell::default();
}

impl Patterns {
    pub fn compile(&self, text: &str) -> EvalResult<Arc<Pattern>> {
        let PatternSet { by_text, bytes } = &mut *self.0.lock();
        if let Some(pattern) = by_text.get(text) {
            return Ok(pattern.clone());
        }
        let pattern = Pattern::compile(text, &mut |more| {
            *bytes += more;
            if *bytes <= MAX_TOTAL_BYTES {
                return Ok(());
            }
            Err(EvalError::new(format!(
                "with this one, the topology's patterns compile to more than the limit of {} MiB; Unicode classes such \
                 as `\\pL` take the most, above all when they are repeated",
                MAX_TOTAL_BYTES >> 20
            )))
        })?;
        Ok(by_text.entry(text.to_owned()).or_insert(Arc::new(pattern)).clone())
    }
}

impl Pattern {
    /// Tells `charge` of the work as it goes, in compiled bytes, and stops if that fails. No message repeats the
    /// pattern, since it may be a variable's value.
    pub(super) fn compile(text: &str, charge: &mut dyn FnMut(usize) -> EvalResult<()>) -> EvalResult<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        if text.len() > MAX_PATTERN_BYTES {
            return Err(invalid(format!("it is longer than the limit of {} KiB", MAX_PATTERN_BYTES >> 10)));
        }
        let source = with_ascii_classes(text);
        let tree = ast::parse::Parser::new().parse(&source).map_err(|error| invalid(error.kind()))?;
        let Ok(folding_bytes) = ast::visit(&tree, CaseFolding::default());
        charge(source.len() + folding_bytes)?;
        let hir = Translator::new().translate(&source, &tree).map_err(|error| invalid(error.kind()))?;

        let config = meta::Config::new().nfa_size_limit(Some(MAX_COMPILED_BYTES));
        let built = meta::Builder::new().configure(config).build_from_hir(&hir);
        charge(built.as_ref().map_or(MAX_COMPILED_BYTES, meta::Regex::memory_usage))?;
        let too_large = |_| invalid(format!("it compiles to more than the limit of {} MiB", MAX_COMPILED_BYTES >> 20));
        let regex = built.map_err(too_large)?;
        if regex.memory_usage().saturating_mul(regex.captures_len()) > MAX_GROUP_TABLE_BYTES {
            return Err(invalid("it has too many groups for its size; write `(?:..)` for those that are not read"));
        }
        let (id, positions) = (IDS.fetch_add(1, Ordering::Relaxed), positions(&hir).max(1));
        Ok(Self { id, source, regex, dfa: OnceLock::new(), positions })
    }

    /// For short text such as a topic's name, which needs no budget.
    pub fn is_match(&self, text: &str) -> bool {
        let input = Input::new(text).earliest(true);
        self.with_cache(|cache| self.regex.search_half_with(&mut cache.regex, &input).is_some())
    }

    /// The name of each group that has one, with its number.
    pub(super) fn named_groups(&self) -> impl Iterator<Item = (usize, &str)> {
        self.regex.group_info().all_names().filter_map(|(_, number, name)| Some((number, name?)))
    }

    /// Whether it matches anywhere in `text`.
    pub(super) fn test(&self, text: &str, budget: &EvalBudget) -> EvalResult<bool> {
        if self.worst_case(text.len()) > SHORT_SEARCH {
            return Ok(!self.find(Input::new(text).earliest(true), 1, budget)?.is_empty());
        }
        budget.spend_bytes(self.worst_case(text.len()))?;
        Ok(self.is_match(text))
    }

    /// The groups of the first match.
    pub(super) fn first(&self, text: &str, budget: &EvalBudget) -> EvalResult<Option<Captures>> {
        let mut input = Input::new(text);
        if self.worst_case(text.len()) > SHORT_SEARCH {
            let Some(found) = self.find(input.clone(), 1, budget)?.pop() else { return Ok(None) };
            input = input.range(found).anchored(Anchored::Yes);
        }
        self.search_groups(&input, budget).map(|groups| groups.is_match().then_some(groups))
    }

    /// Every match, from left to right.
    pub(super) fn all(&self, text: &str, budget: &EvalBudget) -> EvalResult<Vec<Range<usize>>> {
        self.find(Input::new(text), usize::MAX, budget)
    }

    /// The groups of a match that [`Self::all`] has `found`.
    pub(super) fn groups(&self, text: &str, found: Range<usize>, budget: &EvalBudget) -> EvalResult<Captures> {
        self.search_groups(&Input::new(text).range(found).anchored(Anchored::Yes), budget)
    }

    fn worst_case(&self, text_bytes: usize) -> usize {
        text_bytes.saturating_mul(self.positions)
    }

    fn search_groups(&self, input: &Input<'_>, budget: &EvalBudget) -> EvalResult<Captures> {
        // Each position carries the bounds of all groups along.
        let weight = 1 + self.regex.captures_len() / 32;
        budget.spend_bytes(self.worst_case(input.get_span().len()).saturating_mul(weight))?;
        let mut groups = self.regex.create_captures();
        self.with_cache(|cache| self.regex.search_captures_with(&mut cache.regex, input, &mut groups));
        Ok(groups)
    }

    /// Up to `limit` matches.
    fn find(&self, input: Input<'_>, limit: usize, budget: &EvalBudget) -> EvalResult<Vec<Range<usize>>> {
        budget.spend_bytes(self.worst_case(input.get_span().len()).min(SHORT_SEARCH))?;
        self.with_cache(|cache| {
            if let Some(dfa) = self.dfa.get_or_init(|| build_dfa(&self.source)) {
                let cache = cache.dfa.get_or_insert_with(|| dfa.create_cache());
                // The DFA gives up when its cache is full, which earlier texts may have caused. So it gets a second try
                // with an empty cache, and only a try that succeeds is charged.
                for _ in 0..2 {
                    let trial = budget.clone();
                    if let Some(found) = find_by_dfa(dfa, cache, input.clone(), limit, &trial) {
                        budget.spend(trial.spent() - budget.spent())?;
                        return Ok(found);
                    }
                    *cache = dfa.create_cache();
                }
            }

            // There is no telling how far any other engine reads, so each search is charged for all that is left.
            let (mut searcher, mut found) = (Searcher::new(input), Vec::new());
            while found.len() < limit {
                budget.spend(MATCH_STEPS)?;
                budget.spend_bytes(self.worst_case(searcher.input().get_span().len()))?;
                match searcher.advance(|input| Ok(self.regex.search_with(&mut cache.regex, input))) {
                    Some(next) => found.push(next.range()),
                    None => break,
                }
            }
            Ok(found)
        })
    }

    fn with_cache<T>(&self, search: impl FnOnce(&mut Cache) -> T) -> T {
        CACHES.with_borrow_mut(|(caches, total_bytes)| {
            let new = || Cache { regex: self.regex.create_cache(), dfa: None, bytes: 0 };
            let cache = caches.entry(self.id).or_insert_with(new);
            let result = search(cache);
            let dfa_bytes = cache.dfa.as_ref().map_or(0, hybrid::regex::Cache::memory_usage);
            let bytes = size_of::<Cache>() + cache.regex.memory_usage() + dfa_bytes;
            *total_bytes = *total_bytes + bytes - std::mem::replace(&mut cache.bytes, bytes);
            if *total_bytes > MAX_CACHE_BYTES {
                caches.clear();
                *total_bytes = 0;
            }
            result
        })
    }
}

fn invalid(cause: impl std::fmt::Display) -> EvalError {
    EvalError::new(format!("invalid pattern: {cause}"))
}

/// Builds a lazy DFA that gives up when its cache is full. `None` for a pattern that is too large for the cache.
fn build_dfa(source: &str) -> Option<Box<hybrid::regex::Regex>> {
    let config = hybrid::dfa::Config::new().minimum_cache_clear_count(Some(0)).unicode_word_boundary(true);
    hybrid::regex::Builder::new().dfa(config).build(source).ok().map(Box::new)
}

/// Stops early if `budget` runs out. None if the DFA gave up.
fn find_by_dfa(
    dfa: &hybrid::regex::Regex,
    cache: &mut hybrid::regex::Cache,
    input: Input<'_>,
    limit: usize,
    budget: &EvalBudget,
) -> Option<Vec<Range<usize>>> {
    let (mut searcher, mut found) = (Searcher::new(input), Vec::new());
    while found.len() < limit {
        // A search may read far past the match that it settles for, as `a*b|a` does in a text of `a`s.
        let before = cache.forward().search_total_len();
        let next = searcher.try_advance(|input| dfa.try_search(cache, input)).ok()?;
        let read_bytes = cache.forward().search_total_len() - before;
        match (next, budget.spend_bytes(read_bytes).and_then(|()| budget.spend(MATCH_STEPS))) {
            (Some(next), Ok(())) => found.push(next.range()),
            _ => break,
        }
    }
    Some(found)
}

/// Counts [`Pattern::positions`]. The recursion is safe, because the parser has bounded the depth.
fn positions(hir: &Hir) -> usize {
    match hir.kind() {
        HirKind::Empty | HirKind::Class(_) | HirKind::Look(_) => 1,
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Capture(group) => 1 + positions(&group.sub),
        HirKind::Repetition(repeated) => {
            positions(&repeated.sub).saturating_mul(repeated.max.unwrap_or(repeated.min).max(1) as usize)
        }
        HirKind::Concat(parts) | HirKind::Alternation(parts) => {
            parts.iter().map(positions).fold(0, usize::saturating_add)
        }
    }
}

/// Adds up what ignoring case costs, in compiled bytes that take as long.
#[derive(Default)]
struct CaseFolding {
    ignores_case: bool,
    bytes: usize,
}

impl ast::Visitor for CaseFolding {
    type Output = usize;
    type Err = std::convert::Infallible;

    fn finish(self) -> Result<usize, Self::Err> {
        Ok(if self.ignores_case { self.bytes } else { 0 })
    }

    fn visit_pre(&mut self, node: &Ast) -> Result<(), Self::Err> {
        let flags = match node {
            Ast::Flags(set) => Some(&set.flags),
            Ast::Group(group) => group.flags(),
            _ => None,
        };
        self.ignores_case |= flags.is_some_and(|flags| flags.flag_state(ast::Flag::CaseInsensitive) == Some(true));
        if matches!(node, Ast::ClassUnicode(_)) {
            self.bytes += WIDE_CLASS_BYTES / 8;
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Self::Err> {
        self.bytes += match item {
            ClassSetItem::Range(range) => range.end.c as usize - range.start.c as usize,
            ClassSetItem::Unicode(class) if !class.is_negated() => WIDE_CLASS_BYTES / 8,
            ClassSetItem::Bracketed(class) if class.negated => WIDE_CLASS_BYTES,
            ClassSetItem::Ascii(class) if class.negated => WIDE_CLASS_BYTES,
            ClassSetItem::Unicode(_) => WIDE_CLASS_BYTES,
            _ => 0,
        };
        Ok(())
    }
}

/// In RE2 `\d`, `\s`, `\w` and `\b` are ASCII. In the `regex` crate they are Unicode, which is also far slower.
fn with_ascii_classes(pattern: &str) -> String {
    let mut out = String::with_capacity(pattern.len());
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match (character == '\\').then(|| characters.next()).flatten() {
            Some('d') => out.push_str("[0-9]"),
            Some('D') => out.push_str("[^0-9]"),
            Some('s') => out.push_str(r"[\t\n\f\r\x20]"),
            Some('S') => out.push_str(r"[^\t\n\f\r\x20]"),
            Some('w') => out.push_str("[0-9A-Za-z_]"),
            Some('W') => out.push_str("[^0-9A-Za-z_]"),
            Some('b') => out.push_str(r"(?-u:\b)"),
            Some('B') => out.push_str(r"(?-u:\B)"),
            escaped => out.extend([character].into_iter().chain(escaped)),
        }
    }
    out
}
