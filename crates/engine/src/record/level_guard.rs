//! Keeps the kinds of value that a [`FormatLevel`] lacks out of all that a task stores and sends.
//!
//! Such a value is rare, and may lie anywhere inside a record or a state. Looking for one would slow every record, and
//! passing the level to every decoder and encoder would touch every step. So a task sets the level for its thread while
//! it works, and only the code that meets one of these kinds looks at it.
//!
//! The code that reads a record then does as 0.1.0 did, so the result is the same on whichever instance the task runs.
//! A value can also come from the definition, such as from a table's file. The encoders catch that, and the task stops.

use std::cell::Cell;

use anabranch_types::FormatLevel;

thread_local! {
    static LEVEL: Cell<FormatLevel> = const { Cell::new(FormatLevel::LATEST) };
    static IS_EXCEEDED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` at `level`. Returns `None` if it has encoded a value that the level has no form for. The caller must
/// then discard all that `work` wrote.
pub fn within<T>(level: FormatLevel, work: impl FnOnce() -> T) -> Option<T> {
    let _outer = Outer(LEVEL.replace(level), IS_EXCEEDED.replace(false));
    let result = work();
    (!IS_EXCEEDED.get()).then_some(result)
}

/// Whether the present level has [lossless values](FormatLevel::has_lossless_values).
#[cold]
pub(crate) fn has_lossless_values() -> bool {
    LEVEL.get().has_lossless_values()
}

/// Notes that a value is being encoded which would be lost or changed without them.
#[cold]
pub(super) fn require_lossless_values() {
    if !has_lossless_values() {
        IS_EXCEEDED.set(true);
    }
}

/// Restores the thread's earlier state, also after a panic.
struct Outer(FormatLevel, bool);

impl Drop for Outer {
    fn drop(&mut self) {
        LEVEL.set(self.0);
        IS_EXCEEDED.set(self.1);
    }
}
