mod bindings;
mod errors;
mod language;
mod limits;
mod reference;

use super::{ExpressionError, evaluate};

/// Checks lines of `EXPR // JSON`, `EXPR // error: TEXT` and `EXPR // refused: TEXT`, the last of which is at load.
#[track_caller]
fn check(value: &str, examples: &str) {
    let mut faults = Vec::new();
    for line in examples.lines().filter(|line| !line.trim().is_empty()) {
        let (expr, expected) = line.rsplit_once(" // ").unwrap();
        let actual = evaluate(expr.trim(), Some(value));
        let agrees = match (&actual, expected.split_once(": ")) {
            (Ok(json), _) => json == expected,
            (Err(ExpressionError::Failed(message)), Some(("error", part)))
            | (Err(ExpressionError::Invalid { message, .. }), Some(("refused", part))) => message.contains(part),
            _ => false,
        };
        if !agrees {
            faults.push(format!("{}\n    gave {actual:?}", line.trim()));
        }
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}
