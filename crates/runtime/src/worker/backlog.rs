//! How long a task with a backlog lets its epoch grow.
//!
//! A longer epoch costs less per record, above all where updates of one key merge. Nobody waits for a particular record
//! of a backlog, but somebody may wait for the first, so epochs start short and grow.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_AGE: Duration = Duration::from_millis(100);
const GROWTH: u32 = 4;
const MAX_AGE: Duration = Duration::from_millis(400);
const MAX_MERGING_AGE: Duration = Duration::from_secs(4);
/// A repartition topic that was written in bulk has a sender with a backlog, whose next epoch comes within this time.
const SENDER_PAUSE: Duration = Duration::from_millis(250);
/// What a sender writes in bulk, over all partitions.
const BULK_BYTES: usize = 1 << 20;
/// One hot partition must not pass for a share of that.
const MAX_SPREAD: u32 = 8;

pub struct Backlog {
    unsealed_since: Option<Instant>,
    age: Duration,
    /// Senders are expected to write more until then.
    bulk_until: Option<Instant>,
    /// At the last look, more work was at hand or expected.
    is_behind: bool,
}

impl Default for Backlog {
    fn default() -> Self {
        Self { unsealed_since: None, age: FIRST_AGE, bulk_until: None, is_behind: false }
    }
}

impl Backlog {
    /// Notes a chunk from a repartition topic of so many `partitions`.
    pub fn note_received(&mut self, bytes: usize, partitions: u32) {
        if bytes.saturating_mul(partitions.min(MAX_SPREAD) as usize) >= BULK_BYTES {
            self.bulk_until = Some(Instant::now() + SENDER_PAUSE);
        }
    }

    /// When to seal an epoch that may grow. It waits only while more work is at hand, or is known to be coming.
    pub fn seal_at(&mut self, has_more: bool, merges: bool) -> Instant {
        let now = Instant::now();
        let since = *self.unsealed_since.get_or_insert(now);
        let oldest = since + if merges { self.age } else { self.age.min(MAX_AGE) };
        let expected = self.bulk_until.filter(|until| merges && *until > now);
        self.is_behind = has_more || expected.is_some();
        if has_more { oldest } else { expected.map_or(since, |until| until.min(oldest)) }
    }

    /// Whether an epoch that merges nothing may join another's commit. Many tasks with a backlog then fall into step,
    /// where each at its own time would keep the log committing without a pause.
    pub fn is_half_grown(&self) -> bool {
        self.unsealed_since.is_some_and(|since| since.elapsed() >= self.age.min(MAX_AGE) / 2)
    }

    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    pub fn note_empty(&mut self) {
        self.unsealed_since = None;
    }

    pub fn note_sealed(&mut self) {
        self.unsealed_since = None;
        self.age = if self.is_behind { (self.age * GROWTH).min(MAX_MERGING_AGE) } else { FIRST_AGE };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn epochs_grow_under_a_backlog_and_are_prompt_again_after_it() {
        let mut backlog = Backlog::default();
        let mut wait = |has_more, merges| {
            let wait = backlog.seal_at(has_more, merges) - Instant::now();
            backlog.note_sealed();
            wait.as_millis()
        };
        assert_eq!([(); 5].map(|()| wait(true, true)), [100, 400, 1600, 4000, 4000]);
        assert_eq!([wait(true, false), wait(false, true), wait(true, true)], [400, 0, 100]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_has_caught_up_waits_only_for_a_sender_that_writes_in_bulk() {
        let (mut backlog, now) = (Backlog { age: MAX_MERGING_AGE, ..Backlog::default() }, Instant::now());
        backlog.note_received(16 << 10, 64);
        assert_eq!(backlog.seal_at(false, true), now);
        backlog.note_received(BULK_BYTES / 4, 4);
        assert_eq!([true, false].map(|merges| backlog.seal_at(false, merges)), [now + SENDER_PAUSE, now]);
    }
}
