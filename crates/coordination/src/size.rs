//! Estimates the size of the group's messages. All subscriptions and assignments share one record on the broker.

use super::{Catalog, MAX_STORED_TASKS};

pub const MAX_RECORD_BYTES: usize = 1 << 20;
/// A member's id, instance id, client id, host and timeouts, and the envelopes of its two messages.
pub(super) const BROKERS_BYTES_PER_MEMBER: usize = 250;

/// The broker takes 1 MiB. The rest is for the topology that is being added, and for an instance that joins.
pub const MAX_GROUP_BYTES: usize = 950_000;

/// A layout's id in `known`, and again with its count in `standbys_of`.
const BYTES_PER_KNOWN_LAYOUT: usize = 17;
const BYTES_PER_TASK_KEY: usize = 5;
/// Once as held, with a lag in the millions, and once as assigned.
const BYTES_PER_COPY: usize = 2 * BYTES_PER_TASK_KEY + 7;
/// With the tagged fields, and the names and ids that the broker keeps beside the messages.
const BYTES_PER_MEMBER: usize = 400;

/// What topologies that the catalog has not placed will add to the group.
#[derive(Clone, Copy, Debug, Default)]
pub struct Growth {
    pub topologies: usize,
    pub tasks: usize,
    /// Active copies and standbys.
    pub copies: usize,
}

impl std::iter::Sum for Growth {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            topologies: sum.topologies + part.topologies,
            tasks: sum.tasks + part.tasks,
            copies: sum.copies + part.copies,
        })
    }
}

/// An upper estimate of the group's record after `growth`. Each task counts with `standbys` standbys, or with those of
/// its target if it has more.
pub fn group_bytes(catalog: &Catalog, standbys: u32, growth: Growth) -> usize {
    // The roster is empty until the first rebalance.
    let instances = catalog.roster().len().max(1);
    let members = catalog.roster().values().map(|peer| peer.workers.len()).sum::<usize>().max(1);
    let topologies = growth.topologies + catalog.entries().filter(|entry| entry.target.is_some()).count();
    let least = (1 + standbys as usize).min(instances);
    let (mut tasks, mut copies) = (growth.tasks, growth.copies);
    for (_, placement) in catalog.entries().flat_map(|entry| entry.with_nested()).flat_map(|entry| entry.placements()) {
        tasks += 1;
        copies += placement.worker_ids().count().max(least);
    }
    let per_instance = topologies * BYTES_PER_KNOWN_LAYOUT + tasks.min(MAX_STORED_TASKS) * BYTES_PER_TASK_KEY;
    instances * per_instance + copies * BYTES_PER_COPY + members * BYTES_PER_MEMBER
}

/// An error message, if the messages of a round take `message_bytes` and do not fit in the group's record.
pub fn overflow(message_bytes: usize, members: usize) -> Option<String> {
    let bytes = message_bytes + members * BROKERS_BYTES_PER_MEMBER;
    (bytes > MAX_RECORD_BYTES).then(|| {
        format!(
            "those of {members} members take about {bytes} bytes, so Kafka may never finish a rebalance; use fewer \
             standbys, instances or workers, or move topologies to another `--app`"
        )
    })
}
