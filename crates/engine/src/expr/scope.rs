//! The names that an expression may use.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::pattern::Patterns;
use super::{EvalError, HostFunction, Pattern, Secrets};
use crate::record::Map;

/// A name whose value comes from the [`Env`](super::Env).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    Key,
    Value,
    Timestamp,
    Headers,
    Source,
    State,
    /// Also allows `random()`.
    Sequence,
    WindowStart,
    WindowEnd,
}

impl Binding {
    /// What every record has.
    pub const RECORD: [Self; 4] = [Self::Key, Self::Value, Self::Timestamp, Self::Headers];

    /// The bounds of a window.
    pub const WINDOW: [Self; 2] = [Self::WindowStart, Self::WindowEnd];

    pub(super) const NAMES: [(&str, Self); 9] = [
        ("key", Self::Key),
        ("value", Self::Value),
        ("timestamp", Self::Timestamp),
        ("headers", Self::Headers),
        ("source", Self::Source),
        ("state", Self::State),
        ("sequence", Self::Sequence),
        ("window_start", Self::WindowStart),
        ("window_end", Self::WindowEnd),
    ];
}

/// What exists where an expression is used: `Scope::new(vars).with(Binding::RECORD).with([Binding::Source])`.
#[derive(Clone)]
pub struct Scope {
    pub(super) vars: Map,
    pub(super) functions: Arc<BTreeMap<String, HostFunction>>,
    /// `vars` without the hidden ones.
    pub(super) public_vars: Map,
    bindings: Vec<Binding>,
    has_binary_keys: bool,
    patterns: Patterns,
}

impl Scope {
    /// A scope with only `vars`, which are folded into expressions as constants.
    pub fn new(vars: Map) -> Self {
        Self {
            public_vars: vars.clone(),
            vars,
            functions: Arc::default(),
            bindings: Vec::new(),
            has_binary_keys: false,
            patterns: Patterns::default(),
        }
    }

    /// This scope with the embedding program's functions.
    pub fn with_functions(self, functions: Arc<BTreeMap<String, HostFunction>>) -> Self {
        Self { functions, ..self }
    }

    /// This scope, in which no error may show the value of the variable `name`.
    pub fn hiding(self, name: &str) -> Self {
        Self { public_vars: self.public_vars.with(&name.into(), None), ..self }
    }

    /// The values of the variables that are hidden.
    pub fn secrets(&self) -> Secrets {
        let hidden = self.vars.fields().iter().filter(|(name, _)| self.public_vars.get(name).is_none());
        Secrets::of(hidden.map(|(_, value)| value))
    }

    /// This scope with more names.
    pub fn with(&self, bindings: impl IntoIterator<Item = Binding>) -> Self {
        Self { bindings: self.bindings.iter().copied().chain(bindings).collect(), ..self.clone() }
    }

    /// Chooses what a `key` that is not UTF-8 evaluates to: bytes if `has_binary_keys`, and otherwise an error.
    pub fn with_binary_keys(self, has_binary_keys: bool) -> Self {
        Self { has_binary_keys, ..self }
    }

    pub fn has_binary_keys(&self) -> bool {
        self.has_binary_keys
    }

    /// Compiles a constant pattern. Those of this scope, and of all that are made from it, share one limit.
    pub fn pattern(&self, text: &str) -> Result<Arc<Pattern>, EvalError> {
        self.patterns.compile(text)
    }

    pub(super) fn has(&self, binding: Binding) -> bool {
        self.bindings.contains(&binding)
    }
}

impl Default for Scope {
    fn default() -> Self {
        Self::new(Vec::new().into())
    }
}
