//! Text to a syntax tree, with errors that a person can act on, and a tree back to canonical text.

use std::sync::LazyLock;

use cel::ParseError;
use cel::common::ast::{EntryExpr, Expr as Syntax, IdedExpr, LiteralValue, SourceInfo, operators};
use regex::Regex;

use super::CompileError;
use crate::record::{Map, Value};

const MAX_EXPRESSION_BYTES: usize = 16 << 10;
const MAX_EXPRESSION_LEVELS: u16 = 64;
/// The parser's frames are very large in debug builds. Only the pages that it touches take memory.
const PARSER_STACK_BYTES: usize = 64 << 20;

/// A parsed expression. Macros are plain calls in it.
pub(super) struct Tree<'a> {
    pub text: &'a str,
    pub root: IdedExpr,
    positions: SourceInfo,
}

impl Tree<'_> {
    /// Where `expr` is in the text: at its name if it is a call, and otherwise at its operator or first token.
    pub fn offset(&self, expr: &IdedExpr) -> usize {
        let offset = self.positions.offset_for(expr.id).map_or(0, |(start, _)| start as usize);
        let offset = self.text.floor_char_boundary(offset);
        let Syntax::Call(call) = &expr.expr else { return offset };
        self.text[..offset].trim_end().strip_suffix(&call.func_name).map_or(offset, str::len)
    }

    /// Refuses a number that is the year of a date without quotes.
    pub fn refuse_date(&self, number: &IdedExpr) -> Result<(), CompileError> {
        let offset = self.offset(number);
        match DATE.find_at(self.text, offset) {
            Some(date) if date.start() == offset => Err(CompileError { message: date_hint(date.as_str()), offset }),
            _ => Ok(()),
        }
    }
}

static DATE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("[0-9]{4}-[01][0-9]-[0-3][0-9](?:[T ][0-9][0-9:.+-]*Z?)?").expect("the pattern is valid")
});

fn date_hint(date: &str) -> String {
    format!(
        "`{date}` is taken for a subtraction; for a time write timestamp('{date}'), and for text quote it: \"'{date}'\""
    )
}

/// Parses `text` and hands the tree to `then`, both on a stack that is deep enough for any expression.
pub(super) fn with_tree<T: Send>(
    text: &str,
    then: impl FnOnce(&Tree<'_>) -> Result<T, CompileError> + Send,
) -> Result<T, CompileError> {
    let refuse = |message: String| CompileError { message, offset: 0 };
    if text.len() > MAX_EXPRESSION_BYTES {
        return Err(refuse(format!("the expression is longer than the limit of {} KiB", MAX_EXPRESSION_BYTES >> 10)));
    }
    if text.trim().is_empty() {
        return Err(refuse("the expression is empty; for empty text write \"''\"".to_owned()));
    }
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().name("compile".to_owned()).stack_size(PARSER_STACK_BYTES);
        let thread = builder.spawn_scoped(scope, || then(&parse(text)?));
        let thread = thread.map_err(|error| refuse(format!("cannot start a thread to compile on: {error}")))?;
        thread.join().unwrap_or_else(|_| Err(refuse("the expression cannot be parsed".to_owned())))
    })
}

fn parse(text: &str) -> Result<Tree<'_>, CompileError> {
    // The parser of an empty environment expands no macros, so they can be compiled to loops of our own.
    let parser = cel::Env::default().parser().enable_optional_syntax(true).enable_ident_escape_syntax(true);
    match parser.max_recursion_depth(MAX_EXPRESSION_LEVELS).error_recovery_limit(1).parse_with_source_info(text) {
        Ok((root, positions)) => Ok(Tree { text, root, positions }),
        Err(failure) => Err(explain(text, &failure.errors)),
    }
}

/// The parser's own messages list every token that it would have taken, and displaying one can panic.
fn explain(text: &str, errors: &[ParseError]) -> CompileError {
    if errors.iter().any(|error| error.msg.contains("Recursion limit")) {
        let message = format!("the expression is nested deeper than the limit of {MAX_EXPRESSION_LEVELS} levels");
        return CompileError { message, offset: 0 };
    }
    let first = errors.iter().find(|error| error.pos.0 > 0).or(errors.first());
    let ((line, column), cause) = first.map_or(((1, 1), ""), |error| (error.pos, &error.msg));
    let line_start: usize = text.split_inclusive('\n').take((line - 1).max(0) as usize).map(str::len).sum();
    let column = text[line_start..].char_indices().nth((column - 1).max(0) as usize);
    let offset = column.map_or(text.len(), |(at, _)| line_start + at);
    let rest = text[offset..].trim();

    let is_prose = |c: char| c.is_alphanumeric() || " -_.,:/!@#".contains(c);
    let message = match DATE.find_iter(text).find(|date| date.range().contains(&offset)) {
        Some(date) if !text[..date.start()].ends_with(['\'', '"']) => date_hint(date.as_str()),
        _ if cause.starts_with("invalid int") => "the integer does not fit in 64 bits".to_owned(),
        _ if cause.starts_with("invalid string") => {
            "invalid escape in text; a pattern is easier raw: r'\\d+'".to_owned()
        }
        _ if !cause.starts_with("Syntax error") && !cause.is_empty() => cause.to_owned(),
        _ if rest.is_empty() => {
            "the expression ends too soon; if YAML cut it at a comma or colon, quote all of it".to_owned()
        }
        _ => {
            let token: String = rest.chars().take_while(|c| !c.is_whitespace()).take(20).collect();
            let hint = match token.as_str() {
                "and" | "or" | "AND" | "OR" => "; write `&&` for and, and `||` for or".to_owned(),
                _ if token.starts_with('=') => "; write `==` to compare".to_owned(),
                _ if token.starts_with(['\'', '"']) && cause.contains("token recognition") => {
                    "; the text is not closed, or has an invalid escape (a pattern is easier raw: r'\\d+')".to_owned()
                }
                _ if text.chars().all(is_prose) => text_hint(text.trim()),
                _ => String::new(),
            };
            format!("syntax error at `{token}`{hint}")
        }
    };
    CompileError { message, offset }
}

/// The names that are written out as text, if `expr` is a map.
pub(super) fn literal_fields(expr: &IdedExpr) -> Vec<smol_str::SmolStr> {
    let Syntax::Map(map) = &expr.expr else { return Vec::new() };
    let mut names = Vec::new();
    for entry in &map.entries {
        if let EntryExpr::MapEntry(entry) = &entry.expr
            && let Syntax::Literal(LiteralValue::String(name)) = &entry.key.expr
        {
            names.push(smol_str::SmolStr::new(name.inner()));
        }
    }
    names
}

/// The hint for words that were perhaps meant as text. YAML takes the outer quotes, and CEL the inner ones.
pub(super) fn text_hint(words: &str) -> String {
    format!("; if it is meant as text, quote it: \"'{words}'\"")
}

/// The value of a literal. An unsigned integer is a plain one, so `None` if it is too large for that.
pub(super) fn literal(literal: &LiteralValue) -> Option<Value> {
    Some(match literal {
        LiteralValue::Null => Value::Null,
        LiteralValue::Boolean(flag) => Value::Bool(*flag.inner()),
        LiteralValue::Int(int) => Value::Int(*int.inner()),
        LiteralValue::UInt(int) => Value::Int((*int.inner()).try_into().ok()?),
        LiteralValue::Double(double) => Value::Double(*double.inner()),
        LiteralValue::String(text) => Value::text(text.inner()),
        LiteralValue::Bytes(bytes) => Value::Bytes(bytes.inner().into()),
    })
}

/// The name, if `expr` is nothing but one.
pub(super) fn identifier(expr: &IdedExpr) -> Option<&str> {
    if let Syntax::Ident(name) = &expr.expr { Some(name) } else { None }
}

/// The variable's name, if `expr` reads just one, and whether it may be absent.
fn variable(expr: &IdedExpr) -> Option<(&str, bool)> {
    let (container, name, optional) = match &expr.expr {
        Syntax::Select(select) => (&*select.operand, select.field.as_str(), false),
        Syntax::Call(call) => match (call.func_name.as_str(), &call.args[..]) {
            (
                operator @ (operators::INDEX | operators::OPT_INDEX | operators::OPT_SELECT),
                [container, IdedExpr { expr: Syntax::Literal(LiteralValue::String(name)), .. }],
            ) => (container, name.inner(), operator != operators::INDEX),
            _ => return None,
        },
        _ => return None,
    };
    (identifier(container) == Some("vars")).then_some((name, optional))
}

/// The canonical text of `expr`. With `vars`, variables are replaced by their values.
///
/// This text goes into state signatures, so its form must not change.
pub(super) fn print(expr: &IdedExpr, vars: Option<&Map>) -> String {
    let one = |expr: &IdedExpr| print(expr, vars);
    let mark = |optional: bool| if optional { "?" } else { "" };
    let join = |parts: Vec<String>| parts.join(", ");
    if let (Some(vars), Some((name, optional))) = (vars, variable(expr)) {
        // With the whole map in its place, an edit of any other variable would change this expression.
        return match (vars.get(name), optional) {
            (Some(value), false) => value.to_string(),
            (Some(value), true) => format!("optional.of({value})"),
            (None, false) => format!("{{}}[{}]", Value::text(name)),
            (None, true) => "optional.none()".to_owned(),
        };
    }
    match &expr.expr {
        Syntax::Literal(LiteralValue::Bytes(bytes)) => format!("b\"{}\"", bytes.inner().escape_ascii()),
        Syntax::Literal(value) => literal(value).unwrap_or_default().to_string(),
        Syntax::Ident(name) => match vars {
            Some(vars) if name == "vars" => Value::Map(vars.clone()).to_string(),
            _ => name.clone(),
        },
        Syntax::Select(select) if select.field.contains(|c: char| !c.is_alphanumeric() && c != '_') => {
            format!("{}[{}]", one(&select.operand), Value::text(&select.field))
        }
        Syntax::Select(select) => format!("{}.{}", one(&select.operand), select.field),
        Syntax::List(list) => {
            let item = |(at, item)| format!("{}{}", mark(list.optional_indices.contains(&at)), one(item));
            format!("[{}]", join(list.elements.iter().enumerate().map(item).collect()))
        }
        Syntax::Map(map) => {
            let entries = map.entries.iter().filter_map(|entry| match &entry.expr {
                EntryExpr::MapEntry(entry) => {
                    Some(format!("{}{}: {}", mark(entry.optional), one(&entry.key), one(&entry.value)))
                }
                EntryExpr::StructField(_) => None,
            });
            format!("{{{}}}", join(entries.collect()))
        }
        Syntax::Call(call) => {
            let args: Vec<String> = call.args.iter().map(one).collect();
            match (&call.target, call.func_name.as_str(), &args[..]) {
                (Some(target), name, _) => format!("{}.{name}({})", one(target), join(args)),
                (_, operators::INDEX, [container, key]) => format!("{container}[{key}]"),
                (_, operators::OPT_INDEX | operators::OPT_SELECT, [container, key]) => format!("{container}[?{key}]"),
                (_, operators::CONDITIONAL, [condition, yes, no]) => format!("({condition} ? {yes} : {no})"),
                (_, operators::IN, [item, container]) => format!("({item} in {container})"),
                (_, name, [left, right]) if name.starts_with('_') => {
                    format!("({left} {} {right})", name.trim_matches('_'))
                }
                (_, name, _) => format!("{}({})", name.trim_end_matches('_'), join(args)),
            }
        }
        Syntax::Comprehension(_) | Syntax::Struct(_) | Syntax::Unspecified => String::new(),
    }
}
