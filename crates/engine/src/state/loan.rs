//! The right to write to the store, which can be taken from a thread that does not answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};

#[derive(Default)]
pub struct Loan {
    is_recalled: AtomicBool,
    writing: Mutex<()>,
}

/// The loans that were recalled, and whose holders may still be in the middle of a write.
#[derive(Default)]
pub struct Recalled(Mutex<Vec<Arc<Loan>>>);

impl Loan {
    /// To be held for one write. There is none once the loan is recalled.
    pub fn permit(&self) -> Option<MutexGuard<'_, ()>> {
        let permit = self.writing.lock();
        (!self.is_recalled.load(Ordering::SeqCst)).then_some(permit)
    }
}

impl Recalled {
    /// Never waits for the holder.
    pub fn add(&self, loan: &Arc<Loan>) {
        loan.is_recalled.store(true, Ordering::SeqCst);
        self.0.lock().push(loan.clone());
    }

    /// Returns once none of them can change the disk any more.
    pub fn outwait(&self) {
        let loans = self.0.lock().clone();
        for loan in loans {
            drop(loan.writing.lock());
            self.0.lock().retain(|other| !Arc::ptr_eq(other, &loan));
        }
    }
}
