//! CEL's operators.

use std::cmp::Ordering;

use cel::common::ast::{Expr as Syntax, IdedExpr, operators as op};
use smol_str::SmolStrBuilder;

use super::EvalBudget;
use super::EvalError;
use super::access::{self, Mode};
use super::compile::{Call, CompileResult, Compiler};
use super::node::{Closure, EvalResult, ExprNode};
use super::syntax::identifier;
use crate::record::Value;

const TYPE_NAMES: [&str; 11] =
    ["null_type", "bool", "int", "double", "decimal", "string", "bytes", "timestamp", "duration", "list", "map"];

impl<'a> Compiler<'a> {
    /// Compiles `call` if it is an operator.
    pub fn operator(&mut self, call: &Call<'a>) -> CompileResult<Option<ExprNode>> {
        Ok(Some(match (call.name, call.args) {
            (op::INDEX, [container, key]) => self.index(container, key, Mode::Required)?,
            (op::OPT_INDEX | op::OPT_SELECT, [container, key]) => self.index(container, key, Mode::Optional)?,
            (op::CONDITIONAL, [condition, yes, no]) => {
                let (condition, yes, no) = (self.node(condition)?, self.node(yes)?, self.node(no)?);
                ExprNode::any(move |frame| if condition.test(frame)? { yes.eval(frame) } else { no.eval(frame) })
            }
            (op::LOGICAL_NOT, [operand]) => {
                let operand = self.node(operand)?;
                ExprNode::bool(move |frame| Ok(!operand.test(frame)?))
            }
            (op::NEGATE, [operand]) => {
                let operand = self.node(operand)?;
                ExprNode::any(move |frame| operand.borrow(frame)?.negate())
            }
            (op::EQUALS | op::NOT_EQUALS, [left, right]) => {
                equality(self.comparand(left, right)?, self.comparand(right, left)?, call.name == op::EQUALS)
            }
            (name, [left, right]) => match binary(name) {
                Some(build) => build(self.node(left)?, self.node(right)?),
                None => return Ok(None),
            },
            _ => return Ok(None),
        }))
    }

    /// A type's name means something only beside `type(..)`. Elsewhere `bytes` or `list` is likelier a mistake.
    fn comparand(&mut self, expr: &'a IdedExpr, other: &IdedExpr) -> CompileResult {
        let is_type_call = matches!(&other.expr, Syntax::Call(call) if call.func_name == "type");
        match identifier(expr) {
            Some(name) if is_type_call && TYPE_NAMES.contains(&name) && !self.is_local(name) => {
                Ok(ExprNode::Constant(Value::text(name.trim_end_matches("_type"))))
            }
            _ => self.node(expr),
        }
    }
}

fn binary(name: &str) -> Option<fn(ExprNode, ExprNode) -> ExprNode> {
    Some(match name {
        op::LOGICAL_AND => logic::<false>,
        op::LOGICAL_OR => logic::<true>,
        op::LESS => |left, right| comparison(left, right, Ordering::is_lt),
        op::LESS_EQUALS => |left, right| comparison(left, right, Ordering::is_le),
        op::GREATER => |left, right| comparison(left, right, Ordering::is_gt),
        op::GREATER_EQUALS => |left, right| comparison(left, right, Ordering::is_ge),
        op::IN => |left, right| ExprNode::Bool(binary_closure(left, right, contains)),
        op::ADD => |left, right| arithmetic(left, right, i64::checked_add, add),
        op::SUBSTRACT => |left, right| arithmetic(left, right, i64::checked_sub, |a, b, _| a.subtract(b)),
        op::MULTIPLY => |left, right| arithmetic(left, right, i64::checked_mul, |a, b, _| a.multiply(b)),
        op::DIVIDE => |left, right| arithmetic(left, right, |_, _| None, |a, b, _| a.divide(b)),
        op::MODULO => |left, right| arithmetic(left, right, i64::checked_rem, |a, b, _| a.remainder(b)),
        _ => return None,
    })
}

/// `&&` and `||`. A side that equals `DECISIVE` decides the result, even if the other side fails, as CEL requires.
fn logic<const DECISIVE: bool>(left: ExprNode, right: ExprNode) -> ExprNode {
    ExprNode::bool(move |frame| match left.test(frame) {
        Ok(flag) if flag == DECISIVE => Ok(DECISIVE),
        Ok(_) => right.test(frame),
        Err(error) => {
            frame.env.budget.spend_error()?;
            right.test(frame).ok().filter(|flag| *flag == DECISIVE).ok_or(error)
        }
    })
}

/// The closure for a binary operator. The commonest forms, with a constant on the right, get specialised closures.
fn binary_closure<T>(
    left: ExprNode,
    right: ExprNode,
    apply: impl Fn(&Value, &Value, &EvalBudget) -> EvalResult<T> + Send + Sync + 'static,
) -> Closure<T> {
    match (left, right) {
        (ExprNode::Field(name), ExprNode::Constant(constant)) => {
            let left = ExprNode::Field(name.clone());
            Box::new(move |frame| match frame.env.value.decoded_field(&name) {
                Some(Some(field)) if !matches!(field, Value::Unreadable(_)) => {
                    apply(field, &constant, frame.env.budget)
                }
                _ => apply(&*left.borrow(frame)?, &constant, frame.env.budget),
            })
        }
        (ExprNode::Any(left), ExprNode::Constant(constant)) => {
            Box::new(move |frame| apply(&left(frame)?, &constant, frame.env.budget))
        }
        (left, right) => Box::new(move |frame| apply(&*left.borrow(frame)?, &*right.borrow(frame)?, frame.env.budget)),
    }
}

fn equality(left: ExprNode, right: ExprNode, wanted: bool) -> ExprNode {
    ExprNode::Bool(binary_closure(left, right, move |a, b, budget| Ok(equal(a, b, budget)? == wanted)))
}

#[inline]
pub(super) fn equal(a: &Value, b: &Value, budget: &EvalBudget) -> EvalResult<bool> {
    match (a, b) {
        (Value::Int(a), Value::Int(b)) => Ok(a == b),
        (Value::Text(a), Value::Text(b)) => budget.spend_bytes(a.len().min(b.len())).map(|()| a == b),
        (Value::Unreadable(item), _) | (_, Value::Unreadable(item)) => Err(item.refusal("an item")),
        _ => budget.spend_walk(if a.weight() < b.weight() { a } else { b }).map(|()| a == b),
    }
}

fn comparison(left: ExprNode, right: ExprNode, accepts: impl Fn(Ordering) -> bool + Send + Sync + 'static) -> ExprNode {
    ExprNode::Bool(binary_closure(left, right, move |a, b, budget| {
        if let (Value::Int(a), Value::Int(b)) = (a, b) {
            return Ok(accepts(a.cmp(b)));
        }
        budget.spend_bytes(a.weight().min(b.weight()))?;
        match a.compare_scalars(b) {
            Some(order) => Ok(accepts(order)),
            // One of them is NaN.
            None if a.to_double().is_some() && b.to_double().is_some() => Ok(false),
            None => Err(a.incomparable(b)),
        }
    }))
}

fn contains(item: &Value, container: &Value, budget: &EvalBudget) -> EvalResult<bool> {
    match container {
        Value::List(items) => {
            for other in items.iter() {
                budget.spend(1)?;
                if equal(item, other, budget)? {
                    return Ok(true);
                }
            }
            Ok(false)
        }
        Value::Map(_) => budget.spend_bytes(item.weight()).and_then(|()| Ok(access::find(container, item)?.is_some())),
        _ => Err(EvalError::new(format!("`in` needs a list or a map, not {}", container.type_name()))),
    }
}

/// `integers` is the fast path for two integers. Where it gives `None`, as on overflow, `general` decides.
fn arithmetic(
    left: ExprNode,
    right: ExprNode,
    integers: impl Fn(i64, i64) -> Option<i64> + Send + Sync + 'static,
    general: impl Fn(&Value, &Value, &EvalBudget) -> EvalResult + Send + Sync + 'static,
) -> ExprNode {
    ExprNode::Any(binary_closure(left, right, move |a, b, budget| {
        if let (Value::Int(a), Value::Int(b)) = (a, b)
            && let Some(result) = integers(*a, *b)
        {
            return Ok(Value::Int(result));
        }
        general(a, b, budget)
    }))
}

fn add(a: &Value, b: &Value, budget: &EvalBudget) -> EvalResult {
    match (a, b) {
        (Value::Text(a), Value::Text(b)) => {
            budget.spend_bytes(a.len() + b.len())?;
            let mut joined = SmolStrBuilder::new();
            joined.push_str(a);
            joined.push_str(b);
            Value::Text(joined.finish()).within_limits()
        }
        (Value::Bytes(a), Value::Bytes(b)) => {
            budget.spend_bytes(a.len() + b.len())?;
            Value::Bytes([&**a, &**b].concat().into()).within_limits()
        }
        (Value::List(a), Value::List(b)) => {
            budget.spend(a.len() + b.len())?;
            Value::List([&**a, &**b].concat().into()).within_limits()
        }
        _ => a.add(b),
    }
}
