//! Decides when a task seals its epoch: at once if the task has caught up, and later if it has a backlog.
//!
//! A longer epoch costs less per record, above all where updates of one key merge. Nobody waits for a particular record
//! of a backlog, but somebody may wait for the first result, so epochs start short and grow.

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
/// A chunk is multiplied by at most this many partitions, so that one hot partition is not mistaken for a bulk write.
const MAX_SPREAD: u32 = 8;

/// The age and growth of one task's epochs.
pub struct EpochPacer {
    unsealed_since: Option<Instant>,
    age: Duration,
    /// Upstream tasks that write in bulk are expected to write more before this time.
    bulk_until: Option<Instant>,
    /// At the last call of `seal_at`, more input was available or expected.
    is_behind: bool,
}

impl Default for EpochPacer {
    fn default() -> Self {
        Self { unsealed_since: None, age: FIRST_AGE, bulk_until: None, is_behind: false }
    }
}

impl EpochPacer {
    /// Notes a chunk from a repartition topic of so many `partitions`.
    pub fn note_received(&mut self, bytes: usize, partitions: u32) {
        if bytes.saturating_mul(partitions.min(MAX_SPREAD) as usize) >= BULK_BYTES {
            self.bulk_until = Some(Instant::now() + SENDER_PAUSE);
        }
    }

    /// When to seal the open epoch. It stays open only while the task `has_more` input, or expects more from a bulk
    /// writer. `merges` says whether the task's updates of one key merge, which makes a longer epoch worthwhile.
    pub fn seal_at(&mut self, has_more: bool, merges: bool) -> Instant {
        let now = Instant::now();
        let since = *self.unsealed_since.get_or_insert(now);
        let oldest = since + if merges { self.age } else { self.age.min(MAX_AGE) };
        let expected = self.bulk_until.filter(|until| merges && *until > now);
        self.is_behind = has_more || expected.is_some();
        if has_more { oldest } else { expected.map_or(since, |until| until.min(oldest)) }
    }

    /// Whether the epoch is old enough to join another task's commit. Tasks with backlogs then commit together, whereas
    /// on their own schedules they would keep the log committing without a pause.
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
        let mut pacer = EpochPacer::default();
        let mut wait = |has_more, merges| {
            let wait = pacer.seal_at(has_more, merges) - Instant::now();
            pacer.note_sealed();
            wait.as_millis()
        };
        assert_eq!([(); 5].map(|()| wait(true, true)), [100, 400, 1600, 4000, 4000]);
        assert_eq!([wait(true, false), wait(false, true), wait(true, true)], [400, 0, 100]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_has_caught_up_waits_only_for_a_sender_that_writes_in_bulk() {
        let (mut pacer, now) = (EpochPacer { age: MAX_MERGING_AGE, ..EpochPacer::default() }, Instant::now());
        pacer.note_received(16 << 10, 64);
        assert_eq!(pacer.seal_at(false, true), now);
        pacer.note_received(BULK_BYTES / 4, 4);
        assert_eq!([true, false].map(|merges| pacer.seal_at(false, merges)), [now + SENDER_PAUSE, now]);
    }
}
