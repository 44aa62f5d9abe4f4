//! Functions that the embedding program wrote. Their arguments and results cross as JSON.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::expr::EvalError;
use crate::expr::compile::{Call, CompileResult, Compiler};
use crate::expr::node::{EvalResult, ExprNode, Frame};
use crate::format::json;
use crate::record::Value;

/// What a call costs beside the length of its JSON.
const CALL_STEPS: usize = 16;

/// Takes the arguments as a JSON array, and gives JSON or a message.
type Implementation = dyn Fn(&[u8]) -> Result<Vec<u8>, String> + Send + Sync;

#[derive(Clone)]
pub struct HostFunction {
    pub arity: usize,
    pub run: Arc<Implementation>,
}

impl HostFunction {
    fn call(&self, name: &str, arguments: &[ExprNode], frame: &Frame<'_>) -> EvalResult {
        let arguments = arguments.iter().map(|argument| argument.eval(frame)).collect::<EvalResult<_>>()?;
        let mut input = Vec::new();
        Value::List(arguments).within_limits()?.write_json(&mut input)?;
        frame.env.budget.spend_bytes(input.len())?;
        let output = match catch_unwind(AssertUnwindSafe(|| (self.run)(&input))) {
            Ok(output) => output.map_err(|cause| EvalError::new(format!("`{name}`: {cause}")))?,
            Err(panic) => return Err(EvalError::new(format!("`{name}` panicked: {}", panic_text(&*panic)))),
        };
        frame.env.budget.spend_bytes(output.len())?;
        json::parse(&output)?.within_limits()
    }
}

impl<'a> Compiler<'a> {
    pub fn host_function(&mut self, call: &Call<'a>, function: HostFunction) -> CompileResult {
        self.check_arity(call, function.arity..=function.arity)?;
        // Never folded, so that loading a file runs none of the program's code.
        (self.steps, self.non_constants) = (self.steps + CALL_STEPS, self.non_constants + 1);
        let arguments: Vec<_> = call.args.iter().map(|argument| self.node(argument)).collect::<CompileResult<_>>()?;
        let name = call.name.to_owned();
        Ok(ExprNode::any(move |frame| function.call(&name, &arguments, frame)))
    }
}

/// What a caught panic said.
pub fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    text.unwrap_or("it gave no reason")
}
