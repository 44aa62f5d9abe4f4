//! How far behind a copy counts as being.
//!
//! Under load a copy that keeps up is still a whole epoch behind at most instants, so the least of its recent lags
//! counts.

use std::time::{Duration, Instant};

/// Several epochs. A lag counts for one or two of these.
const SPAN: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct LeastLag(Option<Spans>);

struct Spans {
    earlier: u64,
    present: u64,
    since: Instant,
    restored: u64,
}

impl LeastLag {
    /// Only reading makes a lag age. A dead owner's open transaction adds to the lag, but leaves nothing to read.
    pub fn note(&mut self, lag: Option<u64>, restored: u64, now: Instant) {
        let Some(lag) = lag else { return self.0 = None };
        let spans = self.0.get_or_insert(Spans { earlier: lag, present: lag, since: now, restored });
        if std::mem::replace(&mut spans.restored, restored) != restored && now >= spans.since + SPAN {
            (spans.earlier, spans.present, spans.since) = (spans.present, lag, now);
        }
        spans.present = spans.present.min(lag);
    }

    pub fn get(&self) -> Option<u64> {
        self.0.as_ref().map(|spans| spans.earlier.min(spans.present))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sample is the time in spans, the lag, and what has been read.
    fn least(samples: &[(u32, u64, u64)]) -> Option<u64> {
        let (mut least, start) = (LeastLag::default(), Instant::now());
        samples.iter().for_each(|&(time, lag, restored)| least.note(Some(lag), restored, start + SPAN * time));
        least.get()
    }

    #[test]
    fn a_copy_that_falls_behind_no_longer_counts_as_caught_up() {
        assert_eq!(least(&[(0, 0, 0), (100, 5000, 10), (101, 9000, 20)]), Some(5000));
    }

    #[test]
    fn a_copy_that_keeps_up_is_not_judged_by_an_epoch_that_is_open() {
        assert_eq!(least(&[(0, 5000, 0), (1, 5000, 10), (1, 0, 20), (2, 5000, 30)]), Some(0));
        assert_eq!(least(&[(0, 0, 10), (0, 5000, 10), (100, 5000, 10), (200, 5000, 10)]), Some(0));
    }
}
