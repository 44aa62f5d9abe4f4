//! The expression language: CEL, compiled to a tree of closures.
//!
//! `syntax` parses the text with the `cel` crate. `compile` turns the syntax tree into the closures of `node`, folding
//! constants and noting which fields are read, so that a source need only decode those.
//!
//! Every mistake that the text alone shows is refused at compile time. Evaluation depends on nothing but the [`Env`],
//! never panics, and is bounded in time and memory by the record's [`EvalBudget`]. Types are checked only at run time.

mod access;
mod aggregate;
mod compile;
mod env;
mod error;
mod evaluate;
mod functions;
mod macros;
mod names;
mod node;
mod operators;
mod pattern;
mod scope;
mod secrets;
mod shape;
mod syntax;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

pub use aggregate::AggregateCall;
pub use env::{Env, EvalBudget, Source};
pub use error::CompileError;
pub use evaluate::{ExpressionError, evaluate};
pub use functions::{HostFunction, panic_text};
pub use names::binary_key;
pub use pattern::Pattern;
pub use scope::{Binding, Scope};
pub use secrets::Secrets;
pub use shape::{Scratch, Shape};

use crate::format::Projection;
use crate::record::{Value, ValueError};
use compile::Compiler;
use node::{ExprNode, Frame};

/// Why an expression failed on a record.
pub type EvalError = ValueError;

/// A compiled expression. Cheap to clone, and shared between threads. `Debug` gives the text it was compiled from.
#[derive(Clone)]
pub struct Expr(Arc<Program>);

struct Program {
    root: ExprNode,
    /// What one evaluation costs, apart from its loops and the size of its data.
    steps: usize,
    reads: Projection,
    uses: Vec<Binding>,
    reads_vars: bool,
    /// Whether the expression reads an overridden variable, whose value no message may show.
    reads_secret: bool,
    text: String,
    canonical: String,
    symbolic: String,
}

impl Expr {
    /// Compiles `text`, which may use the names of `scope`.
    pub fn compile(text: &str, scope: &Scope) -> Result<Self, CompileError> {
        syntax::with_tree(text, |tree| Compiler::new(tree, scope, None).finish(&tree.root).map(|(expr, _)| expr))
    }

    /// Compiles one of an aggregate's `fields`, such as `sum(value.q + 5) + 10`.
    ///
    /// The aggregate calls are lifted out, with their arguments compiled in the scope `input`. What is left is
    /// compiled in the scope `result`, and reads the result of the nth call from `Env::aggregates[n]`.
    pub fn compile_aggregate(
        text: &str,
        input: &Scope,
        result: &Scope,
    ) -> Result<(Self, Vec<AggregateCall>), CompileError> {
        syntax::with_tree(text, |tree| Compiler::new(tree, result, Some(input)).finish(&tree.root))
    }

    /// The value for one record. An optional gives what it holds, or null.
    #[inline]
    pub fn eval(&self, env: &Env<'_>) -> Result<Value, EvalError> {
        let mut result = self.0.root.eval(&Frame::new(env));
        // The budget is charged last. An operator such as `||` ignores errors, and must not hide that it ran out.
        env.budget.spend(self.0.steps)?;
        while let Ok(Value::Optional(inner)) = &result {
            result = Ok(inner.as_deref().cloned().unwrap_or_default());
        }
        result.map_err(|error| self.redact(error))
    }

    /// A fast path for [`Self::eval`]: borrows the result, if the expression is just a field that is already decoded.
    #[inline(always)]
    pub fn peek<'e>(&self, env: &Env<'e>) -> Option<&'e Value> {
        let ExprNode::Field(name) = &self.0.root else { return None };
        let found = env
            .value
            .decoded_field(name)?
            .filter(|value| !matches!(value, Value::Optional(_) | Value::Unreadable(_)))?;
        env.budget.spend(self.0.steps).ok().map(|()| found)
    }

    /// The value of a condition. Anything but true or false is an error.
    #[inline]
    pub fn test(&self, env: &Env<'_>) -> Result<bool, EvalError> {
        let result = self.0.root.test(&Frame::new(env));
        env.budget.spend(self.0.steps)?;
        result.map_err(|error| self.redact(error))
    }

    #[cold]
    fn redact(&self, error: EvalError) -> EvalError {
        if self.0.reads_secret { secrets::truncate_error(error, &self.0.text) } else { error }
    }

    /// The parts of `value` that the expression reads.
    pub fn reads(&self) -> &Projection {
        &self.0.reads
    }

    /// Whether it mentions this name.
    pub fn uses(&self, binding: Binding) -> bool {
        self.0.uses.contains(&binding)
    }

    /// Whether it is just `key`.
    #[inline]
    pub fn is_key(&self) -> bool {
        self.0.canonical == "key"
    }

    /// Whether it reads any variable.
    pub fn reads_vars(&self) -> bool {
        self.0.reads_vars
    }

    /// Its value, if that is the same for every record.
    pub fn constant(&self) -> Option<&Value> {
        self.0.root.constant()
    }

    /// If the expression is a map literal: those of its keys that are literal text, in order.
    pub fn literal_fields(&self) -> Vec<smol_str::SmolStr> {
        if !self.0.canonical.starts_with('{') {
            return Vec::new();
        }
        syntax::with_tree(&self.0.text, |tree| Ok(syntax::literal_fields(&tree.root))).unwrap_or_default()
    }

    /// A text for digests and comparisons, free of spacing, comments and styles of quoting: `key`, `value.a`.
    ///
    /// It holds the values of the variables that are read, so it must not be shown.
    pub fn canonical(&self) -> &str {
        &self.0.canonical
    }

    /// Like [`Self::canonical`], with the names of variables in place of their values.
    pub fn symbolic(&self) -> &str {
        &self.0.symbolic
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}
