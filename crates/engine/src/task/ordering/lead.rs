//! Watermark alignment: pauses a source partition that is too far ahead of the others, because all that it sends
//! meanwhile has to wait in reorder queues.
//!
//! The partition that is furthest behind is never paused, so some partition can always go on.

use std::collections::VecDeque;

use super::snapshot::{Ends, LogSnapshot, WatchedPartition};
use anabranch_types::OrderKey;

/// How much one partition may send past the slowest. This spans a few epochs, because only commits show where the
/// others are.
pub const MAX_LEAD_BYTES: usize = 8 << 20;
/// The lead is measured in this many parts.
const PARTS: usize = 32;

/// Measures the **lead** of one source partition: the bytes that it has sent and the other partitions have not caught
/// up with.
pub struct LeadLimiter {
    /// Its position among the task's inputs.
    pub input: usize,
    pub rank: u32,
    /// The other partitions that it is merged with, among those that the task watches.
    peers: Vec<usize>,
    /// The lead in parts, oldest first: the order key after each part, and the part's size.
    parts: VecDeque<(OrderKey, usize)>,
    bytes: usize,
    /// Once the peers have been read to these ends, the parts up to this key no longer count. So a busy peer whose
    /// event time stays behind cannot pause this partition for ever.
    awaited: Option<(OrderKey, Ends)>,
}

impl LeadLimiter {
    pub fn new(input: usize, rank: u32, peers: Vec<usize>) -> Self {
        Self { input, rank, peers, parts: VecDeque::new(), bytes: 0, awaited: None }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Notes that reading up to the key `next` has produced `bytes`.
    pub fn add(&mut self, next: OrderKey, bytes: usize, max_bytes: usize) {
        self.bytes += bytes;
        match self.parts.back_mut() {
            Some(last) if last.1 < max_bytes / PARTS => *last = (next, last.1 + bytes),
            _ => self.parts.push_back((next, bytes)),
        }
    }

    /// Drops the parts that the other partitions have caught up with.
    pub fn observe(&mut self, snapshot: &LogSnapshot, watched: &[WatchedPartition]) {
        let mut caught_up = snapshot.slowest(&self.peers, watched).map_or(OrderKey::LAST, |(key, _)| key);
        let peers = &self.peers;
        let is_reached = |(_, ends): &mut (_, Ends)| peers.iter().all(|at| snapshot.has_reached(*at, ends));
        if let Some((key, _)) = self.awaited.take_if(is_reached) {
            caught_up = caught_up.max(key);
        }
        while let Some((_, bytes)) = self.parts.pop_front_if(|(key, _)| *key <= caught_up) {
            self.bytes -= bytes;
        }
        if self.awaited.is_none() {
            self.awaited = self.parts.back().map(|(key, _)| (*key, snapshot.ends.clone()));
        }
    }

    /// Forgets the lead, because the task has gone back, perhaps to behind the others.
    pub fn rewind(&mut self) {
        (self.parts, self.bytes, self.awaited) = Default::default();
    }
}
