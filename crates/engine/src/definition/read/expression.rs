//! Expressions, shapes and literal data, and the mistakes in them that only the surrounding YAML can explain.

use super::{Item, Options};
use crate::definition::diagnostic::Result;
use crate::definition::tree::{Content, Scalar, ScalarKind};
use crate::definition::wording::quote;
use crate::definition::{At, Expression, Field, FieldPath, Json, Shape, yaml};

impl Item<'_> {
    pub fn expression(self) -> Result<Expression> {
        let Some(scalar) = self.node.scalar() else {
            let mut mistake = self.expected("an expression");
            mistake.message += "; if it is one, put it in double quotes";
            return Err(mistake);
        };
        if self.node.is_blank() {
            return Err(self.expected("an expression"));
        }
        let text = match scalar.kind {
            ScalarKind::Text => {
                check_text(scalar).map_err(|message| self.mistake(message))?;
                scalar.text.clone()
            }
            _ => self.literal_json()?.0,
        };
        Ok(Expression { text, at: self.at() })
    }

    /// A shape that is the whole value of an option. Leaving that blank is surely a mistake.
    pub fn shape(self) -> Result<Shape> {
        if self.node.is_blank() {
            return Err(self.expected("an expression, or a map or list of them"));
        }
        self.inner_shape()
    }

    /// A shape inside another, where a blank value means null.
    pub fn inner_shape(self) -> Result<Shape> {
        Ok(match &self.node.content {
            Content::Scalar(scalar) if scalar.kind == ScalarKind::Text => Shape::Expression(self.expression()?),
            Content::Scalar(_) => Shape::Literal(self.literal_json()?),
            Content::List(_) => Shape::List(self.list()?.into_iter().map(Self::inner_shape).collect::<Result<_>>()?),
            Content::Map(_) => Shape::Map(self.fields(Self::inner_shape)?),
        })
    }

    /// A map from names that the author chooses to whatever `read` gives.
    pub fn fields<T>(self, read: impl Fn(Self) -> Result<T>) -> Result<Vec<Field<T>>> {
        let field = |entry: Self| {
            // YAML reads an unquoted `a ? b : c` as a map with the key `a ? b`.
            if entry.key.contains(" ? ") {
                let key = quote(entry.key);
                let message = format!("YAML ends {key} at the colon; put the whole expression in double quotes");
                return Err(entry.key_at.mistake(message));
            }
            Ok(Field { name: entry.key.to_owned(), at: entry.key_at, value: read(entry)? })
        };
        self.entries("a map of names to expressions")?.into_iter().map(field).collect()
    }

    /// Data, with `${name}` replaced in its text.
    pub fn json(self) -> Result<Json> {
        self.to_json(&|text, at| self.scope.substitute(text, at))
    }

    /// Data of a test, in which only declared variables are replaced.
    pub fn sample_json(self) -> Result<Json> {
        self.to_json(&|text, at| self.scope.substitute_known(text, at))
    }

    /// Data exactly as it is written.
    pub fn literal_json(self) -> Result<Json> {
        self.to_json(&|text, _| Ok(text.to_owned()))
    }

    fn to_json(self, substitute: &dyn Fn(&str, At) -> Result<String>) -> Result<Json> {
        let join = |parts: Result<Vec<String>>| parts.map(|parts| parts.join(","));
        Ok(Json(match &self.node.content {
            Content::Scalar(scalar) => match &scalar.kind {
                ScalarKind::Null => "null".to_owned(),
                ScalarKind::Bool(value) => value.to_string(),
                ScalarKind::Number(json) => json.clone().ok_or_else(|| self.expected("a finite number"))?,
                ScalarKind::Text => Json::text(&substitute(&scalar.text, self.at())?).0,
            },
            Content::List(_) => {
                format!("[{}]", join(self.list()?.iter().map(|item| Ok(item.to_json(substitute)?.0)).collect())?)
            }
            Content::Map(_) => {
                let member = |entry: &Self| Ok(format!("{}:{}", Json::text(entry.key).0, entry.to_json(substitute)?.0));
                format!("{{{}}}", join(self.entries("a map")?.iter().map(member).collect())?)
            }
        }))
    }
}

impl Options<'_> {
    /// An optional expression. An explicit `null` is one.
    pub fn expression(&self, key: &str) -> Result<Option<Expression>> {
        self.given(key).map(Item::expression).transpose()
    }
}

pub fn field_path(text: &str, at: At) -> Result<FieldPath> {
    if text.split('.').any(str::is_empty) {
        return Err(at.mistake(format!("{} is not a field: write a name, or names joined by dots", quote(text))));
    }
    Ok(FieldPath(text.split('.').map(str::to_owned).collect()))
}

/// Refuses an expression that YAML has cut short, or that CEL would read in a way that the author cannot have meant.
fn check_text(scalar: &Scalar) -> std::result::Result<(), String> {
    if scalar.text.trim().is_empty() {
        return Err("this expression is empty; empty text is written \"''\"".to_owned());
    }
    let (code, ends_in_string) = without_strings(&scalar.text);
    if scalar.ends_at_comma && (ends_in_string || code.matches('(').count() > code.matches(')').count()) {
        return Err(yaml::cut_at_comma(&scalar.text));
    }
    if scalar.ends_at_comment && ends_in_string {
        return Err("YAML takes ` #` for the start of a comment; put the whole expression in double quotes".to_owned());
    }
    if let Some((name, _)) = code.split_once("${").and_then(|(_, rest)| rest.split_once('}')) {
        let variable = quote(&format!("vars.{name}"));
        return Err(format!("`${{..}}` is not replaced in an expression; write {variable}"));
    }
    if let Some(date) = find_date(&code) {
        return Err(format!(
            "`{date}` would be read as a subtraction; quote it: \"'{date}'\" is text, and timestamp('{date}T00:00:00Z') a time"
        ));
    }
    Ok(())
}

/// An expression without its string literals and comments, and whether the last literal is left open.
fn without_strings(mut text: &str) -> (String, bool) {
    let mut code = String::new();
    while let Some(start) = text.find(['\'', '"', '/']) {
        let is_raw = text[..start].ends_with(['r', 'R']);
        code.extend([&text[..start], " "]);
        text = &text[start..];
        if let Some(comment) = text.strip_prefix("//") {
            text = comment.split_once('\n').map_or("", |(_, rest)| rest);
            continue;
        }
        let Some(delimiter) = ["'''", "\"\"\"", "'", "\""].into_iter().find(|quotes| text.starts_with(quotes)) else {
            text = &text[1..];
            continue;
        };
        let mut literal = text[delimiter.len()..].chars();
        while !literal.as_str().starts_with(delimiter) {
            match literal.next() {
                Some('\\') if !is_raw => _ = literal.next(),
                Some(_) => {}
                None => return (code, true),
            }
        }
        text = &literal.as_str()[delimiter.len()..];
    }
    (code + text, false)
}

/// Finds a date such as `2025-03-01` outside string literals.
fn find_date(code: &str) -> Option<&str> {
    const PATTERN: &[u8] = b"0000-00-00";
    let fits = |(byte, wanted): (&u8, &u8)| if *wanted == b'-' { byte == wanted } else { byte.is_ascii_digit() };
    let words = code.split(|character: char| !character.is_alphanumeric() && !"_.-".contains(character));
    words.filter_map(|word| word.get(..PATTERN.len())).find(|start| start.as_bytes().iter().zip(PATTERN).all(fits))
}
