//! The schemas that a task has been given. A task that lacks one is [blocked](Task::blocked_on).

use super::Task;
use crate::format::{RegistryAccess, Schemas};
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

    /// Lets the task ask again for schema ids that the registry did not have. This happens only between epochs, so that
    /// a replay sees what the first run saw.
    pub(super) fn expire_schemas(&mut self, now: Millis) {
        if self.is_running() && !self.has_unsealed() && self.shared.schemas.expire(now) {
            self.run_guarded(Self::rewind);
        }
    }
}
