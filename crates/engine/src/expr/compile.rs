//! The walk from a syntax tree to nodes: literals, calls and constant folding.

use std::ops::RangeInclusive;

use cel::common::ast::{CallExpr, EntryExpr, Expr as Syntax, IdedExpr, ListExpr, MapExpr};

use super::error::suggestion;
use super::node::{EvalResult, ExprNode, Frame};
use super::syntax::{self, Tree, identifier};
use super::{AggregateCall, Binding, CompileError, Env, EvalBudget, EvalError, Expr, Program, Scope};
use super::{access, aggregate, functions, macros};
use crate::format::Projection;
use crate::record::{Map, Value};

/// The steps that folding may use in one expression. What would take more is left to each record.
const MAX_FOLDING_STEPS: usize = 100_000;
/// What making a list or map costs beside its items.
const ALLOCATION_STEPS: usize = 4;
/// Words before a dot that are part of a function's name.
const NAMESPACES: [&str; 4] = ["base64", "cel", "optional", "strings"];

/// The names that other languages have for some of our functions, for hints that spelling alone would not find.
const OTHER_NAMES: [(&[&str], &str); 8] = [
    (&["len", "length"], "size"),
    (&["lower", "lowercase", "toLower", "toLowerCase"], "lowerAscii"),
    (&["upper", "uppercase", "toUpper", "toUpperCase"], "upperAscii"),
    (&["str", "toString", "to_string"], "string"),
    (&["float", "number"], "double"),
    (&["includes"], "contains"),
    (&["strip"], "trim"),
    (&["any", "some"], "exists"),
];

pub(super) type CompileResult<T = ExprNode> = Result<T, CompileError>;

/// The state of compiling one expression. Each family of syntax adds its own `impl Compiler`.
pub(super) struct Compiler<'a> {
    pub tree: &'a Tree<'a>,
    pub scope: &'a Scope,
    /// The scope of the arguments of aggregate calls, where those are allowed.
    pub aggregate_input: Option<&'a Scope>,
    /// The variables of the macros around the node being compiled, outermost first.
    pub locals: Vec<&'a str>,
    pub reads: Projection,
    pub uses: Vec<Binding>,
    /// The cost of the nodes so far, if each runs once.
    pub steps: usize,
    /// Counts the nodes so far that depend on a record or a macro's variable. A subtree that adds none is a constant.
    pub non_constants: usize,
    calls: Vec<AggregateCall>,
    folding: EvalBudget,
}

/// A call, with any namespace joined to its name.
pub(super) struct Call<'a> {
    pub at: &'a IdedExpr,
    pub name: &'a str,
    pub target: Option<&'a IdedExpr>,
    pub args: &'a [IdedExpr],
}

impl<'a> Compiler<'a> {
    pub fn new(tree: &'a Tree<'a>, scope: &'a Scope, aggregate_input: Option<&'a Scope>) -> Self {
        Self {
            tree,
            scope,
            aggregate_input,
            locals: Vec::new(),
            reads: Projection::default(),
            uses: Vec::new(),
            steps: 0,
            non_constants: 0,
            calls: Vec::new(),
            folding: EvalBudget::of(MAX_FOLDING_STEPS),
        }
    }

    pub fn finish(mut self, expr: &'a IdedExpr) -> CompileResult<(Expr, Vec<AggregateCall>)> {
        let root = self.node(expr)?;
        let text = if expr.id == self.tree.root.id { self.tree.text.to_owned() } else { syntax::print(expr, None) };
        let canonical = syntax::print(expr, Some(&self.scope.vars));

        // Printing with a set of variables replaces them with their values, so two prints differ exactly if the
        // expression reads a variable that is in one set and not in the other.
        let reads_secret = canonical != syntax::print(expr, Some(&self.scope.public_vars));
        let symbolic = syntax::print(expr, None);
        let reads_vars = canonical != symbolic;
        let (steps, reads, uses) = (self.steps, self.reads, self.uses);
        let program = Program { root, steps, reads, uses, reads_vars, reads_secret, text, canonical, symbolic };
        Ok((Expr(program.into()), self.calls))
    }

    pub fn error(&self, at: &IdedExpr, message: impl Into<String>) -> CompileError {
        CompileError { message: message.into(), offset: self.tree.offset(at) }
    }

    /// Compiles a subtree, and folds it into a constant if it can.
    pub fn node(&mut self, expr: &'a IdedExpr) -> CompileResult {
        let (steps, non_constants) = (self.steps, self.non_constants);
        self.steps += 1;
        let node = match &expr.expr {
            Syntax::Literal(literal) => {
                let value = syntax::literal(literal);

                // `2025-03-01` without quotes is valid CEL, a subtraction, and is never what was meant.
                if matches!(value, Some(Value::Int(1000..=9999))) {
                    self.tree.refuse_date(expr)?;
                }
                ExprNode::Constant(value.ok_or_else(|| self.error(expr, "the integer does not fit in 64 bits"))?)
            }
            Syntax::Ident(name) => self.name(expr, name)?,
            Syntax::Select(select) => self.select(&select.operand, &select.field, access::Mode::Required)?,
            Syntax::List(list) => self.list(list)?,
            Syntax::Map(map) => self.map(map)?,
            Syntax::Call(call) => self.call(expr, call)?,
            _ => return Err(self.error(expr, "there are no message types; write a map, such as {'a': 1}")),
        };
        // Constant folding. A constant subtree that fails is not a compile error, because it may never be evaluated.
        if self.non_constants == non_constants
            && let Ok(value) = node.eval(&Frame::new(&Env::new(&self.folding)))
            && self.folding.spend(0).is_ok()
        {
            self.steps = steps + 1;
            return Ok(ExprNode::Constant(value));
        }
        Ok(node)
    }

    fn list(&mut self, list: &'a ListExpr) -> CompileResult {
        self.steps += ALLOCATION_STEPS;
        let item = |(at, item)| Ok((self.node(item)?, list.optional_indices.contains(&at)));
        let items: Vec<_> = list.elements.iter().enumerate().map(item).collect::<CompileResult<_>>()?;
        Ok(ExprNode::any(move |frame| {
            let mut values = Vec::with_capacity(items.len());
            for (item, optional) in &items {
                values.extend(entry_value(item, *optional, frame)?);
            }
            Value::List(values.into()).within_limits()
        }))
    }

    fn map(&mut self, map: &'a MapExpr) -> CompileResult {
        self.steps += ALLOCATION_STEPS;
        let mut entries = Vec::new();
        for entry in &map.entries {
            if let EntryExpr::MapEntry(entry) = &entry.expr {
                entries.push((self.node(&entry.key)?, self.node(&entry.value)?, entry.optional));
            }
        }
        Ok(ExprNode::any(move |frame| {
            let mut fields = Vec::with_capacity(entries.len());
            for (key, value, optional) in &entries {
                let name = access::new_key(&*key.borrow(frame)?)?;
                frame.env.budget.spend_bytes(name.len())?;
                fields.extend(entry_value(value, *optional, frame)?.map(|value| (name, value)));
            }
            let count = fields.len();
            let map = Map::from(fields);
            if map.fields().len() < count {
                return Err(EvalError::new("a map has the same key twice"));
            }
            Value::Map(map).within_limits()
        }))
    }

    fn call(&mut self, at: &'a IdedExpr, call: &'a CallExpr) -> CompileResult {
        let target = call.target.as_deref();
        let namespace = target.and_then(identifier).filter(|word| NAMESPACES.contains(word) && !self.is_local(word));
        let qualified = namespace.map(|namespace| format!("{namespace}.{}", call.func_name));
        let known = functions::names().chain(macros::names()).find(|name| Some(*name) == qualified.as_deref());
        let call = match (qualified, known) {
            (_, Some(name)) => Call { at, name, target: None, args: &call.args },
            (Some(name), None) => return Err(self.unknown_function(at, &name)),
            (None, None) => Call { at, name: &call.func_name, target, args: &call.args },
        };
        if let Some(node) = self.operator(&call)? {
            return Ok(node);
        }
        // The program's own functions go first, so that a new built-in function changes no file's meaning.
        if let Some(function) = self.scope.functions.get(call.name).filter(|_| call.target.is_none()) {
            return self.host_function(&call, function.clone());
        }
        if let Some(node) = self.expand_macro(&call)? {
            return Ok(node);
        }
        let aggregate = aggregate::FUNCTIONS.into_iter().find(|(name, _)| *name == call.name);
        match (aggregate, functions::find(call.name)) {
            (Some((name, arity)), _) if call.target.is_none() => self.aggregate(&call, name, arity),
            (_, Some(function)) => self.function(&call, function),
            _ => Err(self.unknown_function(at, call.name)),
        }
    }

    fn unknown_function(&self, at: &IdedExpr, name: &str) -> CompileError {
        let aggregates =
            aggregate::FUNCTIONS.map(|(name, _)| name).into_iter().filter(|_| self.aggregate_input.is_some());
        let hosted = self.scope.functions.keys().map(String::as_str);
        let hint = match name {
            "now" => "; no function reads the wall clock, but `timestamp` is the record's time".to_owned(),
            _ if let Some((_, ours)) = OTHER_NAMES.iter().find(|(theirs, _)| theirs.contains(&name)) => {
                format!("; did you mean `{ours}`?")
            }
            _ => suggestion(
                name,
                aggregates
                    .chain(hosted)
                    .chain(functions::names())
                    .chain(macros::names())
                    .filter(|other| *other != name),
            ),
        };
        self.error(at, format!("unknown function `{name}`{hint}"))
    }

    /// Refuses a call with another number of arguments between its brackets.
    pub fn check_arity(&self, call: &Call<'_>, arity: RangeInclusive<usize>) -> CompileResult<()> {
        if arity.contains(&call.args.len()) {
            return Ok(());
        }
        let wanted = match arity.into_inner() {
            (0, 0) => "no arguments".to_owned(),
            (1, 1) => "1 argument".to_owned(),
            (least, usize::MAX) => format!("{least} or more arguments"),
            (least, most) if least == most => format!("{least} arguments"),
            (least, most) => format!("{least} or {most} arguments"),
        };
        Err(self.error(call.at, format!("`{}` takes {wanted}, not {}", call.name, call.args.len())))
    }

    fn aggregate(&mut self, call: &Call<'a>, function: &'static str, arity: RangeInclusive<usize>) -> CompileResult {
        let Some(input) = self.aggregate_input else {
            let hint = match function {
                "min" => "; for the lowest of some values use `least`",
                "max" => "; for the highest of some values use `greatest`",
                "sum" => "; for the sum of a list write `list.sum()`",
                _ => "",
            };
            let rule = "is an aggregate function: it belongs in an aggregate's `fields`, and not inside another";
            return Err(self.error(call.at, format!("`{function}` {rule}{hint}")));
        };
        self.check_arity(call, arity)?;
        let argument = |arg| Compiler::new(self.tree, input, None).finish(arg).map(|(expr, _)| expr);
        let args = call.args.iter().map(argument).collect::<CompileResult<_>>()?;
        let index = self.calls.len();
        self.calls.push(AggregateCall { function, args, offset: self.tree.offset(call.at) });
        self.non_constants += 1;
        Ok(ExprNode::any(move |frame| Ok(frame.env.aggregates.get(index).cloned().unwrap_or_default())))
    }
}

/// An item of a list or map literal. One marked with `?` is left out if it holds nothing.
fn entry_value(node: &ExprNode, optional: bool, frame: &Frame<'_>) -> EvalResult<Option<Value>> {
    if optional { node.unwrap_optional(frame) } else { node.eval(frame).map(Some) }
}
