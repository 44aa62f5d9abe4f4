//! The digests of the single parts of a definition, free of the spelling of their expressions.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::definition::{
    Aggregate, Definition, Expression, Field, Format, GroupBy, KeyFormat, Located, LookupTime, Origin, Shape, Source,
    SourceKind, StepKind,
};
use crate::expr::{AggregateCall, Expr};
use anabranch_types::{FieldLogic, LogicDigest};

/// The expressions that the planner has compiled, by their text, so that none is parsed a second time.
#[derive(Default)]
pub struct CompiledExprs(RefCell<BTreeMap<String, (Expr, Vec<AggregateCall>)>>);

impl CompiledExprs {
    pub fn note(&self, expression: &Expression, expr: &Expr, calls: &[AggregateCall]) {
        // The same text outside an aggregate's fields has no calls, and must not hide those that it has there.
        let mut known = self.0.borrow_mut();
        if !calls.is_empty() || !known.contains_key(&expression.text) {
            known.insert(expression.text.clone(), (expr.clone(), calls.to_vec()));
        }
    }
}

/// Gives an expression's text with either the values or the names of its variables.
type Form = fn(&Expr) -> &str;

pub struct Digests<'a> {
    definition: &'a Definition,
    exprs: &'a CompiledExprs,
}

impl<'a> Digests<'a> {
    pub fn new(definition: &'a Definition, exprs: &'a CompiledExprs) -> Self {
        Self { definition, exprs }
    }

    /// All of a step that shows in its results, but for the steps and tables that it reads.
    pub fn step(&self, kind: &StepKind) -> LogicDigest {
        let expr = |expression| self.text(expression, Expr::canonical);
        let shape = |shape| self.shape(shape, Expr::canonical);
        let options = match kind {
            StepKind::Filter(one) | StepKind::FlatMap(one) | StepKind::KeyBy(one) => json!(expr(one)),
            StepKind::Map(value) => json!(shape(value)),
            StepKind::Set(fields) => fields.iter().map(|set| json!([set.name, shape(&set.value)])).collect(),
            StepKind::Drop(fields) => json!(fields),
            StepKind::SetHeaders(headers) => json!(self.fields(headers)),
            StepKind::Log(_) | StepKind::Changes => json!(null),
            StepKind::Call(call) => json!([call.processor, call.with]),
            StepKind::Aggregate(step) => {
                json!([
                    self.group(&step.by),
                    step.window.as_ref().map(|it| &it.kind),
                    step.emit,
                    self.fields(&step.fields)
                ])
            }
            StepKind::Lookup(step) => {
                json!([step.key.as_ref().map(expr), step.field, step.kind, step.time == LookupTime::Latest])
            }
            StepKind::Join(step) => {
                json!([
                    step.key.as_ref().map(expr),
                    step.with_key.as_ref().map(expr),
                    step.before,
                    step.after,
                    step.kind
                ])
            }
            StepKind::Dedupe(step) => json!([self.group(&step.by), step.within]),
            StepKind::Fold(step) => {
                let shapes = [Some(&step.start), Some(&step.update), step.on_timeout.as_ref()].map(|it| it.map(shape));
                json!([self.group(&step.by), shapes, step.field])
            }
        };
        LogicDigest::of(&(kind.name(), options.to_string()))
    }

    /// What each field of an aggregate accumulates. A field without a call stores nothing.
    pub fn accumulators(&self, step: &Aggregate) -> BTreeMap<String, FieldLogic> {
        let known = self.exprs.0.borrow();
        let mut fields = BTreeMap::new();
        for field in &step.fields {
            let Some((_, calls)) = known.get(&field.value.text).filter(|(_, calls)| !calls.is_empty()) else {
                continue;
            };
            let digest = |form| LogicDigest::of(&calls.iter().map(|call| call_text(call, form)).collect::<Vec<_>>());
            let logic = FieldLogic { formula: digest(Expr::symbolic), resolved: digest(Expr::canonical) };
            fields.insert(field.name.clone(), logic);
        }
        fields
    }

    /// How an aggregate makes a result from its accumulators.
    pub fn results(&self, step: &Aggregate) -> LogicDigest {
        let known = self.exprs.0.borrow();
        let mut fields = Vec::new();
        for field in &step.fields {
            let Some((expr, calls)) = known.get(&field.value.text) else { continue };
            let without = |text: String, call| text.replacen(&call_text(call, Expr::canonical), "#", 1);
            fields.push((&field.name, calls.iter().fold(expr.canonical().to_owned(), without)));
        }
        let group: Vec<_> = self.group(&step.by).into_iter().flatten().map(|(name, _)| name).collect();
        LogicDigest::of(&(group, fields))
    }

    pub fn shape_field(&self, shape: &Shape) -> FieldLogic {
        FieldLogic { formula: self.shape(shape, Expr::symbolic), resolved: self.shape(shape, Expr::canonical) }
    }

    pub fn optional(&self, expression: Option<&Expression>) -> LogicDigest {
        LogicDigest::of(&expression.map(|expression| self.text(expression, Expr::canonical)))
    }

    /// Where the records of `source` come from and how they are decoded, apart from their keys.
    pub fn reading(&self, source: &Source) -> LogicDigest {
        let origin = match &source.origin.value {
            Origin::Topics(topics) => {
                let mut topics: Vec<_> = topics.iter().map(|topic| topic.as_str()).collect();
                topics.sort_unstable();
                json!(topics)
            }
            Origin::Generate(it) => json!([self.optional(it.key.as_ref()), self.shape(&it.value, Expr::canonical)]),
            Origin::File(path) => json!([self.file(path), source.file_options]),
        };
        let kind = match &source.kind {
            SourceKind::Events { tombstones } => json!(tombstones),
            SourceKind::Table { envelope, .. } => json!(envelope),
        };
        let formats = self.formats(&source.key_format, &source.format);
        let time = (self.optional(source.time.as_ref()), source.time_unit);
        LogicDigest::of(&json!([origin, kind, formats, time]).to_string())
    }

    pub fn start(&self, source: &Source) -> LogicDigest {
        LogicDigest::of(&json!(source.start).to_string())
    }

    pub fn formats(&self, key: &Located<KeyFormat>, value: &Located<Format>) -> LogicDigest {
        let format = |format: &Format| match format {
            Format::Avro { schema } => json!(["avro", schema.as_deref().map(|path| self.file(path))]),
            Format::Protobuf { schema, message } => {
                json!(["protobuf", schema.as_deref().map(|path| self.file(path)), message])
            }
            Format::Csv { columns, delimiter } => json!(["csv", columns, delimiter]),
            Format::Json | Format::Text | Format::Bytes => json!(format.name()),
        };
        let key = if let KeyFormat::Encoded(encoded) = &key.value { format(encoded) } else { json!(key.name()) };
        LogicDigest::of(&json!([key, format(&value.value)]).to_string())
    }

    fn file(&self, path: &Path) -> LogicDigest {
        LogicDigest::of(&self.definition.files.get(path).map(|content| Sha256::digest(content).to_vec()))
    }

    fn text(&self, expression: &Expression, form: Form) -> String {
        let known = self.exprs.0.borrow();
        known.get(&expression.text).map_or(expression.text.as_str(), |(expr, _)| form(expr)).to_owned()
    }

    fn shape(&self, shape: &Shape, form: Form) -> LogicDigest {
        match shape {
            Shape::Expression(expression) => LogicDigest::of(&(0_u8, self.text(expression, form))),
            Shape::Literal(json) => LogicDigest::of(&(0_u8, json.as_str())),
            Shape::Map(fields) => {
                let fields: Vec<_> = fields.iter().map(|field| (&field.name, self.shape(&field.value, form))).collect();
                LogicDigest::of(&(1_u8, fields))
            }
            Shape::List(items) => {
                LogicDigest::of(&(2_u8, items.iter().map(|item| self.shape(item, form)).collect::<Vec<_>>()))
            }
        }
    }

    fn fields(&self, fields: &[Field<Expression>]) -> Vec<(String, String)> {
        fields.iter().map(|field| (field.name.clone(), self.text(&field.value, Expr::canonical))).collect()
    }

    /// The parts of a group's key, each with its name if it has one. `None` for the record's own key.
    fn group(&self, by: &GroupBy) -> Option<Vec<(String, String)>> {
        match by {
            GroupBy::Key => None,
            GroupBy::Expression(expression) => {
                let text = self.text(expression, Expr::canonical);
                (text != "key").then(|| vec![(String::new(), text)])
            }
            GroupBy::Fields(fields) => Some(self.fields(fields)),
        }
    }
}

fn call_text(call: &AggregateCall, form: Form) -> String {
    format!("{}({})", call.function, call.args.iter().map(form).collect::<Vec<_>>().join(", "))
}
