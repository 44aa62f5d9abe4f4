//! The texts that describe what a step's state depends on: its key, its window and what it accumulates.
//!
//! An edit keeps state only where these texts stay the same. They are published in the catalog, and those in a state
//! signature go into the layout's digest. So their wording must never change.

use std::fmt::Write;

use sha2::{Digest, Sha256};

use crate::definition::WindowKind;
use crate::expr::{AggregateCall, Binding, Expr};
use crate::operator::aggregate::Grouping;
use anabranch_types::AccumulatorCall;

/// Describes the key that `expr` computes. `input_key` describes the key of the records that `expr` reads.
pub fn describe_key(expr: &Expr, input_key: &str) -> String {
    let mut text = expr.canonical().to_owned();
    if text == "key" {
        return input_key.to_owned();
    }
    if expr.uses(Binding::Key) {
        text = format!("{text} where key is {input_key}");
    }
    publishable(text, std::slice::from_ref(expr))
}

pub fn describe_grouping(grouping: &Grouping, input_key: &str) -> String {
    match (grouping.only_expr(), grouping) {
        (Some(expr), _) => describe_key(expr, input_key),
        (None, Grouping::Fields(fields)) => {
            let fields = fields.iter().map(|(name, expr)| format!("{name}: {}", describe_key(expr, input_key)));
            digest_if_long(format!("{{{}}}", fields.collect::<Vec<_>>().join(", ")))
        }
        (None, _) => input_key.to_owned(),
    }
}

/// A window's shape, for the state signature.
pub fn describe_window(kind: &WindowKind) -> String {
    let (size, every, zone) = match kind {
        WindowKind::Tumbling { size, zone } => (size, size, zone),
        WindowKind::Hopping { size, every, zone } => (size, every, zone),
        WindowKind::Session { gap } => return format!("session {gap}ms"),
        WindowKind::Sliding { size } => return format!("sliding {size}ms"),
    };
    format!("{size}ms every {every}ms{}", zone.as_ref().map_or(String::new(), |zone| format!(" in {zone}")))
}

pub fn describe_call(call: &AggregateCall) -> AccumulatorCall {
    let arguments: Vec<_> = call.args.iter().map(Expr::canonical).collect();
    AccumulatorCall { function: call.function.to_string(), arguments: publishable(arguments.join(", "), &call.args) }
}

/// Makes `text`, which describes `exprs`, safe for the catalog. If the expressions read variables, the text contains
/// their values, which may be secrets, so only its digest is returned.
fn publishable(text: String, exprs: &[Expr]) -> String {
    if exprs.iter().any(Expr::reads_vars) { digest(&text) } else { digest_if_long(text) }
}

/// Replaces a long description with its digest. Descriptions embed one another, and would otherwise grow with each
/// step.
pub fn digest_if_long(description: String) -> String {
    const MAX_BYTES: usize = 200;
    if description.len() > MAX_BYTES { digest(&description) } else { description }
}

fn digest(text: &str) -> String {
    let mut digest = String::from("the expression with digest ");
    Sha256::digest(text).iter().take(8).for_each(|byte| write!(digest, "{byte:02x}").expect("a string takes any text"));
    digest
}
