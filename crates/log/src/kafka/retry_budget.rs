//! How long a call is retried, and the backoff between its attempts.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{LogError, Recovery, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Transaction markers take about a millisecond, which is less than the timer can wait, so this many retries follow at
/// once.
const EAGER_RETRIES: u32 = 8;

/// The time that one call has left for retries, with exponential backoff between them.
pub struct RetryBudget {
    deadline: Instant,
    pauses: u32,
    eager_pauses: u32,
}

impl RetryBudget {
    pub fn new(budget: Duration) -> Self {
        Self { deadline: Instant::now() + budget, pauses: 0, eager_pauses: 0 }
    }

    /// Waits before the next attempt. Returns `error` instead if it is not retriable, or the time is up.
    pub async fn pause(&mut self, error: LogError) -> Result<()> {
        self.check(error)?;
        let pause = (FIRST_PAUSE * (1 << self.pauses.min(10))).min(LONGEST_PAUSE);
        self.pauses += 1;
        // The jitter keeps the callers that failed together from coming back together.
        sleep(pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
        Ok(())
    }

    /// Like [`Self::pause`], for something that is about to be ready.
    pub async fn pause_briefly(&mut self, error: LogError) -> Result<()> {
        self.check(error)?;
        self.eager_pauses += 1;
        if let Some(waited) = self.eager_pauses.checked_sub(EAGER_RETRIES) {
            sleep(Duration::from_micros(250) * waited.min(200)).await;
        }
        Ok(())
    }

    fn check(&self, error: LogError) -> Result<()> {
        if error.recovery == Recovery::Retry && Instant::now() < self.deadline { Ok(()) } else { Err(error) }
    }

    /// Repeats `attempt` until it succeeds, fails for good, or time is up.
    pub async fn keep_trying<T, F: Future<Output = Result<T>>>(&mut self, mut attempt: impl FnMut() -> F) -> Result<T> {
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => self.pause(error).await?,
            }
        }
    }
}
