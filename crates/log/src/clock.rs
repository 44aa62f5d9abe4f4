//! The wall clock, which a simulation replaces.

use std::time::{SystemTime, UNIX_EPOCH};

use anabranch_types::Millis;

/// Where wall-clock time comes from. Durations and deadlines use `tokio::time`, which tests can pause.
#[derive(Clone, Copy, Debug, Default)]
pub enum WallClock {
    /// The machine's clock.
    #[default]
    System,
    /// Follows tokio's clock. At the instant `origin`, the time was `start`.
    Simulated { origin: tokio::time::Instant, start: Millis },
}

impl WallClock {
    /// Milliseconds since the Unix epoch.
    pub fn now(self) -> Millis {
        match self {
            Self::System => SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as Millis),
            Self::Simulated { origin, start } => start + origin.elapsed().as_millis() as Millis,
        }
    }
}
