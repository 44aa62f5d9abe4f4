//! The right to write to the store, which can be revoked from a worker that is stuck.
//!
//! A stuck worker's tasks move to other workers of the same instance, which use the same store. If the stuck thread
//! wakes up later, it must not overwrite their state.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};

/// One worker's right to write.
#[derive(Default)]
pub struct WriteLease {
    is_revoked: AtomicBool,
    writing: Mutex<()>,
}

/// The leases that were revoked, and whose holders may still be in the middle of a write.
#[derive(Default)]
pub struct RevokedLeases(Mutex<Vec<Arc<WriteLease>>>);

impl WriteLease {
    /// A guard to hold during one write. `None` once the lease is revoked.
    pub fn permit(&self) -> Option<MutexGuard<'_, ()>> {
        // Check the flag under the lock: then a write either sees the revocation, or `wait_for_writes` waits for it.
        let permit = self.writing.lock();
        (!self.is_revoked.load(Ordering::SeqCst)).then_some(permit)
    }
}

impl RevokedLeases {
    /// Revokes `lease`. This never waits for its holder.
    pub fn add(&self, lease: &Arc<WriteLease>) {
        lease.is_revoked.store(true, Ordering::SeqCst);
        self.0.lock().push(lease.clone());
    }

    /// Returns once no holder of a revoked lease can change the disk any more.
    pub fn wait_for_writes(&self) {
        let leases = self.0.lock().clone();
        for lease in leases {
            drop(lease.writing.lock());
            self.0.lock().retain(|other| !Arc::ptr_eq(other, &lease));
        }
    }
}
