//! The functions whose arguments are all evaluated first, as tables, and how a call to one is compiled.
//!
//! The length of the arguments, and of text that comes out, is charged to the budget here. A function charges for any
//! other work itself, and asks before it makes something much larger than its arguments.

mod collections;
mod convert;
mod encoding;
mod format;
mod host;
mod math;
mod patterns;
mod strings;
mod time;

use std::ops::RangeInclusive;
use std::sync::Arc;

use cel::common::ast::Expr as Syntax;

pub use host::{HostFunction, panic_text};

use super::compile::{Call, CompileResult, Compiler};
use super::node::{EvalResult, ExprNode};
use super::{EvalBudget, EvalError, Pattern, syntax};
use crate::record::{List, MAX_RECORD_BYTES, Map, Timestamp, Value, excerpt, too_large};

/// What a call costs beside its arguments.
const CALL_STEPS: usize = 1;

static TABLES: [&[Function]; 8] = [
    collections::FUNCTIONS,
    convert::FUNCTIONS,
    encoding::FUNCTIONS,
    format::FUNCTIONS,
    math::FUNCTIONS,
    patterns::FUNCTIONS,
    strings::FUNCTIONS,
    time::FUNCTIONS,
];

pub(super) fn find(name: &str) -> Option<&'static Function> {
    TABLES.into_iter().flatten().find(|function| function.name == name)
}

pub(super) fn names<'a>() -> impl Iterator<Item = &'a str> {
    TABLES.into_iter().flatten().map(|function| function.name)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Style {
    /// `f(x)`
    Global,
    /// `x.f()`
    Method,
    Either,
}

type Implementation = fn(&Args<'_>) -> EvalResult;
/// A position among the arguments, and what is done at load with text that is known there.
type AtLoad<T> = Option<(usize, fn(&str) -> EvalResult<T>)>;
type CheckPattern = fn(&Pattern) -> EvalResult<()>;

/// What a constant argument is turned into once, rather than for each record.
enum Prepared {
    Pattern(Arc<Pattern>),
    Zone(jiff::tz::TimeZone),
}

pub(super) struct Function {
    name: &'static str,
    style: Style,
    /// A method's receiver counts as its first argument.
    arity: RangeInclusive<usize>,
    run: Implementation,
    check: AtLoad<()>,
    prepare: AtLoad<Prepared>,
    pattern: Option<(usize, CheckPattern)>,
    /// Whether each call is charged for the length of its arguments.
    is_linear: bool,
}

impl Function {
    const fn new(name: &'static str, style: Style, arity: RangeInclusive<usize>, run: Implementation) -> Self {
        Self { name, style, arity, run, check: None, prepare: None, pattern: None, is_linear: true }
    }

    const fn global(name: &'static str, arity: RangeInclusive<usize>, run: Implementation) -> Self {
        Self::new(name, Style::Global, arity, run)
    }

    const fn method(name: &'static str, arity: RangeInclusive<usize>, run: Implementation) -> Self {
        Self::new(name, Style::Method, arity, run)
    }

    const fn either(name: &'static str, arity: RangeInclusive<usize>, run: Implementation) -> Self {
        Self::new(name, Style::Either, arity, run)
    }

    /// Refuses at load a literal at `position` that could never work.
    const fn checking(self, position: usize, check: fn(&str) -> EvalResult<()>) -> Self {
        Self { check: Some((position, check)), ..self }
    }

    /// Turns a constant at `position` into `Args::prepared`, or refuses it at load.
    const fn preparing(self, position: usize, prepare: fn(&str) -> EvalResult<Prepared>) -> Self {
        Self { prepare: Some((position, prepare)), ..self }
    }

    /// Likewise for a constant pattern, which must also pass `check`.
    const fn with_pattern(self, position: usize, check: CheckPattern) -> Self {
        Self { pattern: Some((position, check)), ..self }
    }

    /// For a function that does not read all of its arguments, and so may be called on a long list in a loop.
    const fn in_constant_time(self) -> Self {
        Self { is_linear: false, ..self }
    }

    fn call(&self, args: &Args<'_>) -> EvalResult {
        if self.is_linear {
            args.values.iter().try_for_each(|value| args.budget.spend_length(value))?;
        }
        let result = (self.run)(args)?;
        if let Value::Text(text) = &result {
            args.budget.spend_bytes(text.len())?;
        }
        result.within_limits()
    }
}

impl<'a> Compiler<'a> {
    pub fn function(&mut self, call: &Call<'a>, function: &'static Function) -> CompileResult {
        if function.style != Style::Either {
            self.check_style(call, function.style == Style::Method)?;
        }
        let receivers = usize::from(call.target.is_some());
        self.check_arity(call, function.arity.start() - receivers..=function.arity.end() - receivers)?;
        self.steps += CALL_STEPS;

        let (mut nodes, mut prepared) = (Vec::new(), None);
        for (position, arg) in call.target.into_iter().chain(call.args).enumerate() {
            let node = self.node(arg)?;
            if let Some(Value::Text(text)) = node.constant() {
                // A variable's value may be a secret, and the cause might quote it.
                let refuse = |error: EvalError| match syntax::print(arg, None) {
                    written if written.contains("vars") && error.to_string().contains(&excerpt(text)) => {
                        self.error(arg, format!("`{}` cannot use the value of `{written}` here", call.name))
                    }
                    _ => self.error(arg, error.to_string()),
                };
                if let Some((_, prepare)) = function.prepare.filter(|(at, _)| *at == position) {
                    prepared = Some(prepare(text).map_err(refuse)?);
                }
                if let Some((_, check)) = function.pattern.filter(|(at, _)| *at == position) {
                    let pattern = self.scope.pattern(text).map_err(refuse)?;
                    check(&pattern).map_err(refuse)?;
                    prepared = Some(Prepared::Pattern(pattern));
                }
                if let Some((_, check)) = function.check.filter(|(at, _)| *at == position)
                    && matches!(arg.expr, Syntax::Literal(_))
                {
                    check(text).map_err(refuse)?;
                }
            }
            nodes.push(node);
        }
        Ok(ExprNode::any(move |frame| {
            let (name, prepared, budget) = (function.name, prepared.as_ref(), frame.env.budget);
            let call = |values: &[Value]| function.call(&Args { name, values, prepared, budget });
            match &nodes[..] {
                [only] => call(std::slice::from_ref(&*only.borrow(frame)?)),
                [a, b] => call(&[a.eval(frame)?, b.eval(frame)?]),
                [a, b, c] => call(&[a.eval(frame)?, b.eval(frame)?, c.eval(frame)?]),
                all => call(&all.iter().map(|node| node.eval(frame)).collect::<EvalResult<Vec<_>>>()?),
            }
        }))
    }
}

/// Refuses to make text of this size if no record could hold it.
fn allow_bytes(bytes: usize) -> EvalResult<()> {
    if bytes > MAX_RECORD_BYTES { Err(too_large()) } else { Ok(()) }
}

/// The arguments of one call. There are as many as the function's arity allows.
struct Args<'a> {
    name: &'static str,
    values: &'a [Value],
    prepared: Option<&'a Prepared>,
    budget: &'a EvalBudget,
}

impl<'a> Args<'a> {
    fn has(&self, at: usize) -> bool {
        at < self.values.len()
    }

    fn error(&self, cause: impl std::fmt::Display) -> EvalError {
        EvalError::new(format!("`{}`: {cause}", self.name))
    }

    fn wrong_type(&self, at: usize, wanted: &str) -> EvalError {
        EvalError::new(format!("`{}` needs {wanted}, not {}", self.name, self.values[at].type_name()))
    }

    fn text(&self, at: usize) -> EvalResult<&'a str> {
        if let Value::Text(text) = &self.values[at] { Ok(text) } else { Err(self.wrong_type(at, "a string")) }
    }

    fn bytes(&self, at: usize) -> EvalResult<&'a [u8]> {
        match &self.values[at] {
            Value::Text(text) => Ok(text.as_bytes()),
            Value::Bytes(bytes) => Ok(bytes),
            _ => Err(self.wrong_type(at, "a string or bytes")),
        }
    }

    fn int(&self, at: usize) -> EvalResult<i64> {
        self.values[at].to_whole().ok_or_else(|| self.wrong_type(at, "a whole number"))
    }

    fn double(&self, at: usize) -> EvalResult<f64> {
        self.values[at].to_double().ok_or_else(|| self.wrong_type(at, "a number"))
    }

    fn list(&self, at: usize) -> EvalResult<&'a List> {
        if let Value::List(list) = &self.values[at] { Ok(list) } else { Err(self.wrong_type(at, "a list")) }
    }

    fn map(&self, at: usize) -> EvalResult<&'a Map> {
        if let Value::Map(map) = &self.values[at] { Ok(map) } else { Err(self.wrong_type(at, "a map")) }
    }

    fn timestamp(&self, at: usize) -> EvalResult<Timestamp> {
        match &self.values[at] {
            Value::Timestamp(time) => Ok(*time),
            Value::Text(_) => Err(self.wrong_type(at, "a timestamp, such as timestamp(x) makes")),
            _ => Err(self.wrong_type(at, "a timestamp")),
        }
    }
}
