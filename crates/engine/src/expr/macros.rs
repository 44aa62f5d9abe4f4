//! The calls that decide for themselves whether, and how often, their arguments are evaluated.

use std::ops::{ControlFlow, RangeInclusive};

use cel::common::ast::{Expr as Syntax, IdedExpr};

use super::access::Mode;
use super::compile::{Call, CompileResult, Compiler};
use super::node::{EvalResult, ExprNode, Frame};
use super::syntax::identifier;
use super::{Binding, EvalError};
use crate::record::{MAX_RECORD_BYTES, Value, too_large};

/// Each macro's name, whether it is called on a value, and how many arguments go between its brackets.
static MACROS: [(&str, bool, RangeInclusive<usize>); 16] = [
    ("has", false, 1..=1),
    ("coalesce", false, 1..=usize::MAX),
    ("cel.bind", false, 3..=3),
    ("random", false, 0..=0),
    ("all", true, 2..=3),
    ("exists", true, 2..=3),
    ("exists_one", true, 2..=3),
    ("existsOne", true, 2..=3),
    ("map", true, 2..=3),
    ("filter", true, 2..=2),
    ("transformList", true, 3..=4),
    ("transformMap", true, 3..=4),
    ("or", true, 1..=1),
    ("orValue", true, 1..=1),
    ("optMap", true, 2..=2),
    ("optFlatMap", true, 2..=2),
];

pub(super) fn names<'a>() -> impl Iterator<Item = &'a str> {
    MACROS.iter().map(|(name, ..)| *name)
}

impl<'a> Compiler<'a> {
    /// Compiles `call` if it is a macro.
    pub fn expand_macro(&mut self, call: &Call<'a>) -> CompileResult<Option<ExprNode>> {
        let Some((name, is_method, arity)) = MACROS.iter().find(|(name, ..)| *name == call.name) else {
            return Ok(None);
        };
        self.check_style(call, *is_method)?;
        self.check_arity(call, arity.clone())?;
        let args = call.args;
        Ok(Some(match (*name, call.target) {
            ("has", _) => match &args[0].expr {
                Syntax::Select(select) => self.select(&select.operand, &select.field, Mode::Presence)?,
                _ => {
                    return Err(self.error(call.at, "`has` takes a field, such as has(value.a); or write 'a' in value"));
                }
            },
            ("coalesce", _) => {
                coalesce(args.iter().map(|arg| self.coalesce_argument(arg)).collect::<CompileResult<_>>()?)
            }
            ("cel.bind", _) => {
                let (value, body) = (self.node(&args[1])?, self.binding(&args[..1], &args[2])?);
                ExprNode::any(move |frame| body.eval(&frame.bind(&*value.borrow(frame)?)))
            }
            (_, None) => self.random(call)?,
            ("or" | "orValue" | "optMap" | "optFlatMap", Some(target)) => self.optional_method(call, target)?,
            (_, Some(target)) => self.comprehension(call, target)?,
        }))
    }

    /// Refuses `f(x)` for `x.f()`, and the reverse.
    pub fn check_style(&self, call: &Call<'_>, is_method: bool) -> CompileResult<()> {
        let name = call.name;
        match (is_method, call.target) {
            (true, None) => Err(self.error(call.at, format!("`{name}` is called on a value: write x.{name}(..)"))),
            (false, Some(_)) => Err(self.error(call.at, format!("`{name}` is not called on a value: write {name}(x)"))),
            _ => Ok(()),
        }
    }

    /// An argument of `coalesce`. A plain field is read as an optional, which spares making an error for each miss.
    fn coalesce_argument(&mut self, arg: &'a IdedExpr) -> CompileResult {
        match &arg.expr {
            Syntax::Select(select) if matches!(identifier(&select.operand), Some("value" | "headers")) => {
                self.steps += 1;
                self.select(&select.operand, &select.field, Mode::Optional)
            }
            _ => self.node(arg),
        }
    }

    /// Compiles `body` with `variables` bound.
    fn binding(&mut self, variables: &'a [IdedExpr], body: &'a IdedExpr) -> CompileResult {
        let outer = self.locals.len();
        for variable in variables {
            let name = identifier(variable).filter(|name| !self.locals[outer..].contains(name));
            self.locals.push(name.ok_or_else(|| self.error(variable, "expected a name for a variable, such as `x`"))?);
        }
        let body = self.node(body);
        self.locals.truncate(outer);
        body
    }

    fn random(&mut self, call: &Call<'_>) -> CompileResult {
        if !self.scope.has(Binding::Sequence) {
            return Err(self.error(call.at, "`random` is not available here: it belongs to `generate`"));
        }
        self.non_constants += 1;
        Ok(ExprNode::any(|frame| {
            let bits = split_mix(split_mix(frame.env.sequence as u64).wrapping_add(frame.env.budget.next_draw()));
            Ok(Value::Double((bits >> 11) as f64 / (1_u64 << 53) as f64))
        }))
    }

    fn optional_method(&mut self, call: &Call<'a>, target: &'a IdedExpr) -> CompileResult {
        let target = self.node(target)?;
        let (variables, last) = call.args.split_at(call.args.len() - 1);
        let argument = self.binding(variables, &last[0])?;
        Ok(match call.name {
            "or" => ExprNode::optional(move |frame| match target.unwrap_optional(frame)? {
                None => argument.unwrap_optional(frame),
                held => Ok(held),
            }),
            "orValue" => {
                ExprNode::any(move |frame| target.unwrap_optional(frame)?.map_or_else(|| argument.eval(frame), Ok))
            }
            "optMap" => ExprNode::optional(move |frame| {
                target.unwrap_optional(frame)?.map(|held| argument.eval(&frame.bind(&held))).transpose()
            }),
            _ => ExprNode::optional(move |frame| {
                target.unwrap_optional(frame)?.map_or(Ok(None), |held| argument.unwrap_optional(&frame.bind(&held)))
            }),
        })
    }

    fn comprehension(&mut self, call: &Call<'a>, target: &'a IdedExpr) -> CompileResult {
        let count = match call.name {
            "map" | "filter" => 1,
            "transformList" | "transformMap" => 2,
            _ => call.args.len() - 1,
        };
        let (variables, bodies) = call.args.split_at(count);
        let range = self.node(target)?;
        let before = self.steps;
        let first = self.binding(variables, &bodies[0])?;
        let second = bodies.get(1).map(|body| self.binding(variables, body)).transpose()?;
        let each = Loop { name: call.name.to_owned(), range, pairs: count == 2, steps: self.steps - before };
        Ok(match (call.name, second) {
            ("all", _) => quantifier(each, first, false),
            ("exists", _) => quantifier(each, first, true),
            ("exists_one" | "existsOne", _) => exactly_one(each, first),
            ("filter", _) => transform(each, Some(first), ExprNode::Local(0)),
            (_, Some(second)) => transform(each, Some(first), second),
            (_, None) => transform(each, None, first),
        })
    }
}

/// SplitMix64. Generated records must not change with a dependency's version, so it is spelled out.
fn split_mix(seed: u64) -> u64 {
    let mut bits = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

fn coalesce(choices: Vec<ExprNode>) -> ExprNode {
    ExprNode::any(move |frame| {
        for choice in &choices {
            let found = match choice {
                ExprNode::Optional(_) => choice.unwrap_optional(frame),
                _ => choice.eval(frame).map(|value| match value {
                    Value::Optional(inner) => inner.as_deref().cloned(),
                    plain => Some(plain),
                }),
            };
            match found {
                Ok(Some(value)) if !value.is_null() => return Ok(value),
                Err(error) if !error.is_missing() => return Err(error),
                Err(_) => frame.env.budget.spend_error()?,
                Ok(_) => {}
            }
        }
        Ok(Value::Null)
    })
}

/// A walk over the items of a list or the keys of a map.
struct Loop {
    name: String,
    range: ExprNode,
    /// Whether there are two variables: the index or key, then the item.
    pairs: bool,
    /// The cost of one turn.
    steps: usize,
}

impl Loop {
    /// Calls `turn` with the variables bound, and with the index or key.
    fn run(
        &self,
        frame: &Frame<'_>,
        mut turn: impl FnMut(&Frame<'_>, &Value) -> EvalResult<ControlFlow<()>>,
    ) -> EvalResult<()> {
        let range = self.range.borrow(frame)?;
        for at in 0.. {
            let (key, item) = match &*range {
                Value::List(items) if at < items.len() => (Value::Int(at as i64), &items[at]),
                Value::Map(map) if at < map.fields().len() => {
                    (Value::Text(map.fields()[at].0.clone()), &map.fields()[at].1)
                }
                Value::List(_) | Value::Map(_) => break,
                other => {
                    return Err(EvalError::new(format!(
                        "`{}` needs a list or a map, not {}",
                        self.name,
                        other.type_name()
                    )));
                }
            };
            frame.env.budget.spend(self.steps)?;
            let flow = match &*range {
                _ if self.pairs => turn(&frame.bind(&key).bind(item), &key),
                Value::Map(_) => turn(&frame.bind(&key), &key),
                _ => turn(&frame.bind(item), &key),
            };
            if flow?.is_break() {
                break;
            }
        }
        Ok(())
    }
}

/// `all` and `exists`. One item whose condition equals `decisive` decides the result, even if other items fail.
fn quantifier(each: Loop, condition: ExprNode, decisive: bool) -> ExprNode {
    ExprNode::bool(move |frame| {
        let mut result = Ok(!decisive);
        each.run(frame, |frame, _| {
            match condition.test(frame) {
                Ok(flag) if flag == decisive => {
                    result = Ok(decisive);
                    return Ok(ControlFlow::Break(()));
                }
                Ok(_) => {}
                Err(error) => {
                    frame.env.budget.spend_error()?;
                    if result.is_ok() {
                        result = Err(error);
                    }
                }
            }
            Ok(ControlFlow::Continue(()))
        })?;
        result
    })
}

fn exactly_one(each: Loop, condition: ExprNode) -> ExprNode {
    ExprNode::bool(move |frame| {
        let mut count = 0;
        each.run(frame, |frame, _| {
            count += usize::from(condition.test(frame)?);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(count == 1)
    })
}

fn transform(each: Loop, condition: Option<ExprNode>, result: ExprNode) -> ExprNode {
    let keeps_keys = each.name == "transformMap";
    ExprNode::any(move |frame| {
        let (mut names, mut items, mut weight) = (Vec::new(), Vec::new(), 0);
        each.run(frame, |frame, key| {
            if condition.as_ref().map_or(Ok(true), |condition| condition.test(frame))? {
                let item = result.eval(frame)?;
                weight += item.weight();
                items.push(item);
                if keeps_keys {
                    names.push(super::access::new_key(key)?);
                }
            }
            if weight > MAX_RECORD_BYTES { Err(too_large()) } else { Ok(ControlFlow::Continue(())) }
        })?;
        let value =
            if keeps_keys { Value::Map(names.into_iter().zip(items).collect()) } else { Value::List(items.into()) };
        value.within_limits()
    })
}
