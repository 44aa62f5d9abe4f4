//! Compiles the small parts of a definition: expressions, groupings and shapes.

use super::Result;
use super::planner::Planner;
use super::stream::Stream;
use crate::definition::{self, At, Definition, Expression, GroupBy, Json};
use crate::expr::{Binding, Expr, Scope, Shape};
use crate::format::json;
use crate::operator::aggregate::Grouping;
use crate::record::Value;

/// The scope that has only the definition's `vars`.
pub fn scope(definition: &Definition) -> Result<Scope> {
    let vars = definition.vars.iter().map(|(name, var)| Ok((name.into(), literal(definition, &var.value)?)));
    let overridden = definition.vars.iter().filter(|(_, var)| var.overridden);
    Ok(overridden.fold(Scope::new(vars.collect::<Result<_>>()?), |scope, (name, _)| scope.hiding(name)))
}

fn literal(definition: &Definition, json: &Json) -> Result<Value> {
    json::parse(json.as_str().as_bytes()).map_err(|error| definition.diagnostic(&At::START, error.to_string()))
}

impl Planner<'_> {
    /// The names that an expression can use on the records of `stream`.
    pub fn scope_of(&self, stream: &Stream) -> Scope {
        let bindings = Binding::RECORD.into_iter().chain(stream.has_source.then_some(Binding::Source));
        self.scope.with(bindings).with_binary_keys(stream.has_binary_keys)
    }

    pub fn expr(&self, expression: &Expression, scope: &Scope) -> Result<Expr> {
        Expr::compile(&expression.text, scope)
            .inspect(|expr| self.exprs.note(expression, expr, &[]))
            .map_err(|error| self.definition.expression_diagnostic(expression, error.offset, error.message))
    }

    pub fn optional_expr(&self, expression: Option<&Expression>, scope: &Scope) -> Result<Option<Expr>> {
        expression.map(|expression| self.expr(expression, scope)).transpose()
    }

    pub fn grouping(&self, by: &GroupBy, scope: &Scope) -> Result<Grouping> {
        Ok(match by {
            GroupBy::Key => Grouping::Key,
            GroupBy::Expression(expression) => Grouping::Expression(self.expr(expression, scope)?),
            GroupBy::Fields(fields) => {
                let fields =
                    fields.iter().map(|field| Ok((field.name.as_str().into(), self.expr(&field.value, scope)?)));
                Grouping::Fields(fields.collect::<Result<_>>()?)
            }
        })
    }

    pub fn shape(&self, shape: &definition::Shape, scope: &Scope) -> Result<Shape> {
        Ok(match shape {
            definition::Shape::Expression(expression) => Shape::Expr(self.expr(expression, scope)?),
            definition::Shape::Literal(json) => Shape::Literal(literal(self.definition, json)?),
            definition::Shape::List(items) => {
                Shape::List(items.iter().map(|item| self.shape(item, scope)).collect::<Result<_>>()?)
            }
            definition::Shape::Map(fields) => {
                let fields =
                    fields.iter().map(|field| Ok((field.name.as_str().into(), self.shape(&field.value, scope)?)));
                Shape::Object(fields.collect::<Result<_>>()?)
            }
        })
    }
}
