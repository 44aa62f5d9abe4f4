//! Tracks which topologies keep up with their input, and so would be delayed by another topology's large commits.
//!
//! While there is such a topology, the others on the instance use smaller commit limits.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use anabranch_types::Name;

/// How long a topology counts as latency-sensitive after it last wrote output without having a backlog.
const SENSITIVE_FOR: Duration = Duration::from_secs(5);

/// The last two topologies that wrote output without having a backlog, newest first. Two are enough: whichever topology
/// asks, at least one of them is another.
#[derive(Default)]
pub struct LatencySensitiveTopologies(Mutex<[Option<(Name, Instant)>; 2]>);

impl LatencySensitiveTopologies {
    pub fn note_caught_up(&self, topology: &Name) {
        let mut live = self.0.lock();
        if live[0].as_ref().is_some_and(|(newest, _)| newest != topology) {
            live.swap(0, 1);
        }
        live[0] = Some((topology.clone(), Instant::now()));
    }

    pub fn has_other_than(&self, topology: Option<&Name>) -> bool {
        self.0.lock().iter().flatten().any(|(other, since)| Some(other) != topology && since.elapsed() < SENSITIVE_FOR)
    }
}
