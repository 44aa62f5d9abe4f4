//! Who runs which task: the group's leader and its members, as state machines.
//!
//! There is no I/O, clock or randomness here, so equal inputs give equal results. The runtime carries the messages,
//! stores the catalog and passes the time in.
//!
//! - [`member`] is an instance's side: parking, and when to rejoin. Start with its `parking.rs`.
//! - [`lead`], in `leader/`, is one round of the leader. Its `lifecycle` settles each topology's layout, the `assignor`
//!   computes where the tasks should finally be, the `refiner` holds moves back until state is warm, and the
//!   `reconciler` grants what is safe now.
//! - The two exchange a [`Subscription`] and an [`Assignment`], and share the [`Catalog`].
//! - A [`Rebuild`] runs a second version of a topology beside the first. `leader/rebuild.rs` leads it through its phases.
//!
//! Comments cite the rules of `docs/rules.md` by number, such as P4. Each rule has a script in `tests/scripts/`.

mod catalog;
mod entry;
mod history;
mod leader;
pub mod member;
mod message;
mod mixed;
mod negotiation;
mod rebuild;
mod redrive;
mod size;
mod tagged;
mod versioned;

pub use anabranch_types::ResetTo;
pub use catalog::{Catalog, CatalogChange, Peer, Roster, WorkerId};
pub use entry::{Cleanup, Controls, PendingChange, Placement, TargetAssignment, TopologyEntry, TopologyIndex, Wipe};
pub use history::{Channel, HISTORY_ENTRIES, HistoryId, HistoryIndex, HistoryRecord};
pub use leader::{Decision, DrainStatus, LeaderInputs, PhaseReport, PhaseStatus, ProgressMove, WarmupConfig};
pub use leader::{last_build_taken, lead, topics_to_size, topologies_to_judge};
pub use message::MAX_STORED_TASKS;
pub use message::{
    Assignment, ControlAction, ControlRequest, HeldAs, ProcessSubscription, Role, Subscription, SubscriptionSummary,
    TaskKey,
};
pub use mixed::MixedState;
pub use negotiation::Negotiation;
pub use rebuild::{FinishedRebuild, Garbage, KeptPublisher, Nested, Part, Phase, Rebuild, RetainedAt};
pub use redrive::Redrives;
pub use size::{Growth, MAX_GROUP_BYTES, MAX_RECORD_BYTES, group_bytes, overflow};
pub use tagged::{AssignmentTags, SubscriptionTags};
pub use versioned::{FormatError, decode_versioned, encode_versioned};
