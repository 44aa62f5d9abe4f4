//! One expression on its own, outside any topology.

use super::{Binding, Env, EvalBudget, Expr, Scope};
use crate::format::json;
use crate::record::{Body, Value};

/// Why [`evaluate`] gave no result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ExpressionError {
    /// A topology with this expression would not load.
    #[error("column {column}: {message}")]
    #[non_exhaustive]
    Invalid {
        /// Where the fault is, in characters from 1.
        column: usize,
        /// What is wrong.
        message: String,
    },
    /// The value is not JSON.
    #[error("cannot read the value: {0}")]
    BadValue(String),
    /// The expression failed on this value.
    #[error("{0}")]
    Failed(String),
}

/// Evaluates an expression as a step would, and gives the result as JSON.
///
/// The record has `value_json` as its value (null without it), no key or headers, and the timestamp 0.
///
/// ```
/// # use anabranch_engine::expr as anabranch;
/// let total = anabranch::evaluate("value.price * 2", Some(r#"{"price": 21}"#))?;
/// assert_eq!(total, "42");
/// # Ok::<(), anabranch::ExpressionError>(())
/// ```
pub fn evaluate(expr: &str, value_json: Option<&str>) -> Result<String, ExpressionError> {
    let compiled = Expr::compile(expr, &Scope::default().with(Binding::RECORD)).map_err(|error| {
        let column = expr.char_indices().take_while(|&(at, _)| at < error.offset).count() + 1;
        ExpressionError::Invalid { column, message: error.message }
    })?;
    let value =
        value_json.map_or(Ok(Value::Null), |text| json::parse_record(text.as_bytes()).and_then(Value::within_limits));
    let value = value.map_err(|error| ExpressionError::BadValue(error.to_string()))?;
    let mut out = Vec::new();
    compiled
        .eval(&Env { value: &Body::Owned(&value), ..Env::new(&EvalBudget::default()) })
        .and_then(|result| result.write_json(&mut out))
        .map_err(|error| ExpressionError::Failed(error.to_string()))?;
    Ok(String::from_utf8_lossy(&out).into_owned())
}
