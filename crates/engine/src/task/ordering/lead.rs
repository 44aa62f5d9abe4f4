//! Slows a source partition that is ahead of the others, since all that it sends meanwhile has to wait.
//!
//! The partition that is furthest behind is never slowed, so some partition can always go on.

use std::collections::VecDeque;

use super::snapshot::{Ends, Snapshot, Watched};
use anabranch_types::OrderKey;

/// What one partition may send past the slowest. It spans a few epochs, since only commits show where the others are.
pub const MAX_LEAD_BYTES: usize = 8 << 20;
/// The lead is measured in this many parts.
const PARTS: usize = 32;

pub struct Lead {
    /// Its position among the task's inputs.
    pub input: usize,
    pub rank: u32,
    /// The other partitions that it is merged with, among those that the task watches.
    peers: Vec<usize>,
    /// What it has sent and they have not caught up with: the key after each part, and the part's size.
    parts: VecDeque<(OrderKey, usize)>,
    bytes: usize,
    /// What it has sent up to this key waits for no record of the others that is past these ends.
    awaited: Option<(OrderKey, Ends)>,
}

impl Lead {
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

    pub fn observe(&mut self, snapshot: &Snapshot, watched: &[Watched]) {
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

    /// The task has gone back, perhaps to behind the others.
    pub fn rewind(&mut self) {
        (self.parts, self.bytes, self.awaited) = Default::default();
    }
}
