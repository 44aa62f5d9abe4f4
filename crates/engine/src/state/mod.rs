//! Keyed state: one ordered map for each stateful step and partition.
//!
//! A [`State`] has layers, and a read takes the first that knows the key:
//!
//! - the cache of decoded values, which also holds the changes of the open epoch;
//! - the sealed epoch, whose commit is under way;
//! - committed changes that are not yet on disk;
//! - the disk, which is a log-structured merge tree (LSM tree).
//!
//! Only committed changes reach the disk, in one batch with their changelog offset, so whatever survives a crash is the
//! state at some offset of its changelog. The disk is only a copy of the changelog: a copy that is in doubt is wiped,
//! and the caller restores it. Reading and writing the changelog is the caller's job.

mod cache;
mod disk;
mod keyed;
mod layer;
mod lease;
mod persistent;
mod store;
#[cfg(test)]
mod tests;
mod timers;

use std::any::Any;
use std::path::PathBuf;

pub use cache::{CacheSlot, WARM_KEYS};
pub use keyed::State;
pub use store::{StateId, Store};
pub use timers::{Timers, sortable_time, split_sortable_time};

/// Immutable bytes that are cheap to clone, and inline when short.
pub type Blob = byteview::ByteView;

/// The longest key that a step may derive from a record. Keys are kept in memory, and copied often.
pub const MAX_KEY_BYTES: usize = 32 << 10;

/// A value that is kept decoded while it is in use, and encoded once for each epoch that changes it.
pub trait Stored: Any + Send {
    /// Appends the value's durable form.
    fn encode(&self, out: &mut Vec<u8>);

    /// Roughly how much memory the value takes.
    fn size_bytes(&self) -> usize;

    /// Prefetches the value: reads a little of each part that is `depth` pointers away. Returns any number that depends
    /// on what was read, so that the compiler cannot remove the reads.
    fn touch(&self, _depth: u8) -> usize {
        0
    }
}

/// For keys that matter only by being there.
impl Stored for () {
    fn encode(&self, _: &mut Vec<u8>) {}

    fn size_bytes(&self) -> usize {
        0
    }
}

/// Trouble with local state. Nothing committed is lost by any of these: the changelogs hold it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StateError {
    /// The disk refused. Opening the state again works once the cause is gone.
    #[error("cannot {action} the state in {}: {cause}", dir.display())]
    Disk {
        /// What was attempted.
        action: &'static str,
        /// The store's directory.
        dir: PathBuf,
        /// What the system said.
        cause: String,
    },
    /// The local copy is damaged. Opening the state again finds it empty.
    #[error("the state in {} is unreadable, and will be rebuilt from its changelog: {cause}", dir.display())]
    Unreadable {
        /// The store's directory.
        dir: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A later release wrote the directory.
    #[error(
        "the state in {} has format version {found}, and this release reads version {}: upgrade, or delete that directory",
        dir.display(),
        disk::FORMAT_VERSION
    )]
    Newer {
        /// The store's directory.
        dir: PathBuf,
        /// Its format version.
        found: u32,
    },
}
