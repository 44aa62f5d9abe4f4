//! Waiting for the Schema Registry.
//!
//! A task stops before a record whose schema it lacks, just as before one that fails. But it has not failed: nothing
//! can skip that record, and it goes on there once the caller has fetched the answer.

use super::Task;
use crate::format::{Access, Answer, Schemas};
use crate::record::SchemaRequest;
use anabranch_types::Millis;

impl Task {
    /// Says what can be asked of the registry. The default is that there is none.
    pub fn set_registry_access(&mut self, access: Access) {
        self.work.schemas = Schemas::new(access);
        if self.is_running() {
            self.guard(Self::rewind);
        }
    }

    pub fn schemas(&self) -> &Schemas {
        &self.work.schemas
    }

    /// What the task needs to go on, if it waits for the registry.
    pub fn awaited(&self) -> Option<&SchemaRequest> {
        self.failure.as_ref()?.awaited.as_ref()
    }

    /// Lets an id that the registry did not have be asked for again. Only between epochs, so that a replay sees what
    /// the first run saw.
    pub(super) fn expire_schemas(&mut self, now: Millis) {
        if self.is_running() && !self.has_unsealed() && self.work.schemas.expire(now) {
            self.guard(Self::rewind);
        }
    }

    /// Gives the answer to what is awaited. Work that was not sealed is done again.
    pub fn supply(&mut self, answer: Answer) {
        if let Some(request) = self.failure.take_if(|failure| failure.awaited.is_some()).and_then(|stall| stall.awaited)
        {
            self.work.schemas.trim();
            self.work.schemas.learn(request, answer);
            self.guard(Self::rewind);
        }
    }
}
