//! Waiting for the Schema Registry.
//!
//! A task stops before a record whose schema it lacks, just as it does before a record that fails. But the task has not
//! failed: the record cannot be skipped, and the task goes on once the caller has supplied the schema.

use super::Task;
use crate::format::{Answer, RegistryAccess, Schemas};
use crate::record::SchemaRequest;
use anabranch_types::Millis;

impl Task {
    /// Says what can be asked of the registry. The default is that there is none.
    pub fn set_registry_access(&mut self, access: RegistryAccess) {
        self.shared.schemas = Schemas::new(access);
        if self.is_running() {
            self.run_guarded(Self::rewind);
        }
    }

    pub fn schemas(&self) -> &Schemas {
        &self.shared.schemas
    }

    /// What the task needs to go on, if it waits for the registry.
    pub fn awaited(&self) -> Option<&SchemaRequest> {
        self.failure.as_ref()?.awaited.as_ref()
    }

    /// Lets the task ask again for schema ids that the registry did not have. This happens only between epochs, so that
    /// a replay sees what the first run saw.
    pub(super) fn expire_schemas(&mut self, now: Millis) {
        if self.is_running() && !self.has_unsealed() && self.shared.schemas.expire(now) {
            self.run_guarded(Self::rewind);
        }
    }

    /// Gives the answer to what is awaited. Work that was not sealed is done again.
    pub fn supply(&mut self, answer: Answer) {
        if let Some(request) = self.failure.take_if(|failure| failure.awaited.is_some()).and_then(|stall| stall.awaited)
        {
            self.shared.schemas.trim();
            self.shared.schemas.learn(request, answer);
            self.run_guarded(Self::rewind);
        }
    }
}
