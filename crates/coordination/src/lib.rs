//! How instances agree: the catalog, the group's messages, and the leader's function.
//!
//! There is no I/O, clock or randomness here, so equal inputs give equal results on whichever member leads. The
//! runtime carries the messages and stores the catalog.
//!
//! One round has four steps: `lifecycle` settles each topology's layout, the `assignor` computes where its tasks should
//! finally be, the `refiner` holds moves back until state is warm, and the `reconciler` grants what is safe now.

mod catalog;
mod entry;
mod leader;
mod message;
mod size;
mod versioned;

pub use anabranch_types::ResetTo;
pub use catalog::{Catalog, CatalogChange, Peer, Roster, WorkerId};
pub use entry::{Cleanup, Controls, PendingChange, Placement, TargetAssignment, TopologyEntry, TopologyIndex, Wipe};
pub use leader::{Decision, DrainStatus, LeaderInputs, WarmupConfig, lead, topics_to_size};
pub use message::MAX_STORED_TASKS;
pub use message::{
    Assignment, ControlAction, ControlRequest, HeldAs, ProcessSubscription, Role, Subscription, SubscriptionSummary,
    TaskKey,
};
pub use size::{Growth, MAX_GROUP_BYTES, MAX_RECORD_BYTES, group_bytes, overflow};
pub use versioned::{FormatError, decode_versioned, encode_versioned};
