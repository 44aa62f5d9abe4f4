//! Which topologies keep up with their input, and so would feel a neighbour's large epochs.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use anabranch_types::Name;

/// How long after its last prompt output a topology counts as live.
const LIVE_FOR: Duration = Duration::from_secs(5);

/// The last two topologies that wrote promptly, newest first. Two are enough to have one other than any asker.
#[derive(Default)]
pub struct Company(Mutex<[Option<(Name, Instant)>; 2]>);

impl Company {
    pub fn note_live(&self, topology: &Name) {
        let mut live = self.0.lock();
        if live[0].as_ref().is_some_and(|(newest, _)| newest != topology) {
            live.swap(0, 1);
        }
        live[0] = Some((topology.clone(), Instant::now()));
    }

    pub fn has_live_beside(&self, topology: &Name) -> bool {
        self.0.lock().iter().flatten().any(|(other, since)| other != topology && since.elapsed() < LIVE_FOR)
    }
}
