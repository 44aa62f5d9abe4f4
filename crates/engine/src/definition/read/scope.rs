//! The variables in force: their defaults and overrides, and `${name}` in text.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::rc::Rc;

use super::Item;
use crate::definition::diagnostic::Result;
use crate::definition::tree::{Content, Node, ScalarKind};
use crate::definition::variables::normalize;
use crate::definition::wording::{quote, unknown};
use crate::definition::{At, Json, Variable, Variables, yaml};

/// A long value that is referred to many times could otherwise fill the memory.
const SUBSTITUTION_LIMIT_BYTES: usize = 32 << 20;

/// The variables of a file, or of one of its tests.
#[derive(Default)]
pub struct Scope<'a> {
    /// The file's scope, if this is a test's.
    outer: Option<&'a Scope<'a>>,
    bindings: BTreeMap<&'a str, Binding<'a>>,
    /// Where the file declares each variable.
    positions: BTreeMap<&'a str, At>,
    overrides: Variables,
    substituted_bytes: Rc<Cell<usize>>,
    secrets: Rc<RefCell<Secrets>>,
}

struct Binding<'a> {
    default: &'a Node,
    variable: Variable,
    /// What `${name}` is replaced by. Only text, numbers and booleans can be put into text.
    text: Option<String>,
}

impl<'a> Binding<'a> {
    fn new(default: &'a Node, value: Json, overridden: bool) -> Self {
        let text = match value.as_str().as_bytes().first() {
            Some(b'"') => serde_json::from_str(value.as_str()).ok(),
            Some(b'[' | b'{' | b'n') => None,
            _ => Some(value.0.clone()),
        };
        Self { default, variable: Variable { value, overridden }, text }
    }

    /// Reads the override `text` as the type of `default`. The error is the name of that type.
    fn overridden(default: &'a Node, text: &str) -> std::result::Result<Self, &'static str> {
        let kind = default.scalar().map(|scalar| &scalar.kind);
        if matches!(kind, Some(ScalarKind::Text | ScalarKind::Null)) {
            return Ok(Self::new(default, Json::text(text), true));
        }
        let wanted = type_of(default);
        let node = yaml::load(text).ok().flatten().filter(|node| type_of(node) == wanted).ok_or(wanted)?;
        let mut value = Item::root(&node, &Scope::default()).literal_json().map_err(|_| wanted)?;
        // In CEL, `2` is an int and `2.0` a double. An override must not change the variable's type.
        let has_fraction = |number: &str| number.contains(['.', 'e', 'E']);
        if matches!(kind, Some(ScalarKind::Number(Some(default))) if has_fraction(default)) && !has_fraction(&value.0) {
            value.0.push_str(".0");
        }
        Ok(Self::new(default, value, true))
    }
}

fn no_value(name: &str) -> String {
    format!("variable `{name}` has no value; give it one with `--var {name}=VALUE`")
}

fn type_of(node: &Node) -> &'static str {
    match &node.content {
        Content::Scalar(scalar) => match scalar.kind {
            ScalarKind::Null | ScalarKind::Text => "text",
            ScalarKind::Bool(_) => "`true` or `false`",
            ScalarKind::Number(_) => "a number",
        },
        Content::List(_) => "a list",
        Content::Map(_) => "a map",
    }
}

impl<'a> Scope<'a> {
    /// The scope that the `vars` section declares.
    pub fn declare(vars: Option<Item<'a>>, overrides: &Variables) -> Result<Self> {
        let mut scope = Self { overrides: overrides.clone(), ..Self::default() };
        let mut normalized_names = HashMap::new();
        for var in vars.map(|vars| vars.entries("a map of names")).transpose()?.unwrap_or_default() {
            var.key_name()?;
            if let Some(other) = normalized_names.insert(normalize(var.key), var.key) {
                let message = format!("an override could not tell `{}` from `{other}`; rename one of them", var.key);
                return Err(var.key_at.mistake(message));
            }
            let default = Binding::new(var.node, var.literal_json()?, false);
            let binding = overrides
                .get(var.key, var.node.is_null())
                .map_or(Ok(default), |text| Binding::overridden(var.node, text));
            let refusal = |wanted| {
                var.key_at.mistake(format!("the override of `{}` must be {wanted}, like its default", var.key))
            };
            scope.bindings.insert(var.key, binding.map_err(refusal)?);
            scope.positions.insert(var.key, var.key_at);
        }
        Ok(scope)
    }

    /// The scope of a test that has `vars`.
    pub fn for_test(&'a self, vars: Item<'a>) -> Result<Self> {
        let mut scope = Self {
            outer: Some(self),
            bindings: BTreeMap::new(),
            positions: BTreeMap::new(),
            overrides: self.overrides.clone(),
            substituted_bytes: self.substituted_bytes.clone(),
            secrets: self.secrets.clone(),
        };
        for var in vars.entries("a map of names")? {
            let default = self.binding(var.key, var.key_at)?.default;
            let text = match var.node.scalar() {
                Some(_) => var.scalar(type_of(default))?.text.clone(),
                None if default.scalar().is_some() => return Err(var.expected(type_of(default))),
                None => var.literal_json()?.0,
            };
            let mut binding = Binding::overridden(default, &text).map_err(|wanted| var.expected(wanted))?;
            // A test's value is written in the file, so it is no secret.
            binding.variable.overridden = false;
            scope.bindings.insert(var.key, binding);
            scope.overrides.set(var.key, text);
        }
        Ok(scope)
    }

    /// Refuses a variable that must be supplied and was not, since an expression would read it as null.
    pub fn check_supplied(&self) -> Result<()> {
        match self.bindings.iter().find(|(_, binding)| binding.variable.value.as_str() == "null") {
            Some((name, _)) => Err(self.positions[name].mistake(no_value(name))),
            None => Ok(()),
        }
    }

    pub fn overrides(&self) -> &Variables {
        &self.overrides
    }

    pub fn variables(&self) -> BTreeMap<String, Variable> {
        self.bindings.iter().map(|(name, binding)| ((*name).to_owned(), binding.variable.clone())).collect()
    }

    pub fn secrets(&self) -> Secrets {
        self.secrets.borrow().clone()
    }

    fn find(&self, name: &str) -> Option<&Binding<'a>> {
        self.bindings.get(name).or_else(|| self.outer?.bindings.get(name))
    }

    fn binding(&self, name: &str, at: At) -> Result<&Binding<'a>> {
        self.find(name).ok_or_else(|| {
            let declared = &self.outer.unwrap_or(self).bindings;
            let advice = if declared.is_empty() { "; declare it under `vars`" } else { "" };
            at.mistake(unknown("variable", name, declared.keys().copied()) + advice)
        })
    }

    /// Repositions each `${name}`, and each `$${` by `${`. The values that are put in are not searched for references.
    pub fn substitute(&self, template: &str, at: At) -> Result<String> {
        self.replace(template, at, false)
    }

    /// Like `substitute`, for a test's data, in which a `${` that names no variable is just text.
    pub fn substitute_known(&self, template: &str, at: At) -> Result<String> {
        self.replace(template, at, true)
    }

    fn replace(&self, template: &str, at: At, keep_unknown: bool) -> Result<String> {
        let mut pieces = template.split("${");
        let mut previous = pieces.next().unwrap_or_default();
        let mut text = previous.to_owned();
        let mut is_secret = false;
        for piece in pieces {
            // In `$${`, the previous piece ends with the first `$`, which is in `text` already.
            let is_escaped = std::mem::replace(&mut previous, piece).ends_with('$');
            let reference = piece.split_once('}');
            if is_escaped || keep_unknown && reference.is_none_or(|(name, _)| self.find(name.trim()).is_none()) {
                text.extend([if is_escaped { "{" } else { "${" }, piece]);
                continue;
            }
            let (name, rest) =
                reference.ok_or_else(|| at.mistake("`${` has no closing `}`; for the text itself write `$${`"))?;
            let binding = self.binding(name.trim(), at)?;
            let value = binding.text.as_ref().ok_or_else(|| match binding.variable.value.as_str() {
                "null" => at.mistake(no_value(name)),
                _ => at.mistake(format!(
                    "variable `{name}` is {}, which cannot be put into text",
                    type_of(binding.default)
                )),
            })?;
            self.substituted_bytes.set(self.substituted_bytes.get() + value.len());
            if self.substituted_bytes.get() > SUBSTITUTION_LIMIT_BYTES {
                let limit = SUBSTITUTION_LIMIT_BYTES >> 20;
                return Err(at.mistake(format!("variables add too much text to the file: the limit is {limit} MiB")));
            }
            is_secret |= binding.variable.overridden;
            text.extend([value, rest]);
        }
        if is_secret {
            self.secrets.borrow_mut().templates.insert(quote(&text), quote(template));
        }
        Ok(text)
    }
}

/// The texts that were made from overrides, which messages must not show.
#[derive(Clone, Default)]
pub struct Secrets {
    /// Maps each such text to the `${name}` template that it was made from. Both are quoted as in a message.
    templates: BTreeMap<String, String>,
}

impl Secrets {
    /// Whether an override went into any text that is not among the `public` ones.
    pub fn has_any_but<'a>(&self, public: impl Iterator<Item = &'a str>) -> bool {
        let public: Vec<_> = public.map(quote).collect();
        self.templates.keys().any(|text| !public.contains(text))
    }

    pub fn hide(&self, message: String) -> String {
        self.templates.iter().fold(message, |message, (text, template)| message.replace(text, template))
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.templates.values()).finish()
    }
}
