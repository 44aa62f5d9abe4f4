//! Plans a `call`, which runs a processor written in Rust. It has state only if the step has an `id`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::Result;
use super::planner::{Planner, StepSite};
use super::stream::Stream;
use crate::definition::wording::unknown;
use crate::definition::{self, GroupBy, Json};
use crate::expr::panic_text;
use crate::operator::call::{Call, Processor};

impl Planner<'_> {
    pub fn call(&mut self, input: &Stream, step: &definition::Call, site: &StepSite) -> Result<Stream> {
        self.expect_events(input, "call", site)?;
        let operator =
            Call::new(step.processor.value.clone(), self.processor(step)?, step.id.is_some(), input.has_binary_keys);
        let Some(id) = &step.id else { return self.append(input, site, operator) };
        let keyed = self.partition_by_group(input, &GroupBy::Key, id, site)?;
        // The signature names the processor, because one processor cannot read the state that another has stored.
        let role = keyed.role(id, &format!("call {}", step.processor), String::new(), true);
        let events = self.add_in_order(&keyed.stream, site, role, operator)?;
        self.mark_key_migration(&events, &keyed.stream, &keyed.order);
        Ok(Stream { has_source: false, ..events })
    }

    /// Makes the step's processor. That runs the user's code, so a panic rejects the topology instead of unwinding.
    fn processor(&self, step: &definition::Call) -> Result<Arc<dyn Processor>> {
        let (name, known) = (&step.processor, &self.extensions.processors);
        let message = match known.get(name.as_str()) {
            Some(make) => match catch_unwind(AssertUnwindSafe(|| make(step.with.as_ref().map(Json::as_str)))) {
                Ok(Ok(processor)) => return Ok(processor),
                Ok(Err(error)) => format!("the processor `{name}` cannot be set up: {error}"),
                Err(panic) => format!("the processor `{name}` panicked as it was set up: {}", panic_text(&*panic)),
            },
            None if known.is_empty() => {
                format!("unknown processor `{name}`; processors are Rust code, and this program has registered none")
            }
            None => unknown("processor", name.as_str(), known.keys().map(String::as_str)),
        };
        Err(self.error(&name.at, message))
    }
}
