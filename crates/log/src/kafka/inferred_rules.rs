//! Infers a topic's rules for records from the broker's refusals, when this client may not read the topic's settings.
//!
//! The ACLs of an output topic need not allow DescribeConfigs. Then the first record that breaks a rule makes a commit
//! fail. The task restarts, is given the inferred rule, and so can blame the record itself.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::LogError;
use crate::clock::WallClock;
use anabranch_types::{Millis, RecordRules, Topic};

/// How long a rule is kept: longer than a task waits before it restarts, but not for ever, as the settings may change.
const KEEP_FOR: Duration = Duration::from_secs(120);

/// The words of Kafka's `LogValidator`. Its error codes tell neither the rule nor its bounds.
const NO_KEY: &str = "Compacted topic cannot accept message without key";
const BOUNDS: &str = "The timestamp should be within [";

/// The inferred rules of each topic, and when they were last updated.
#[derive(Default)]
pub struct InferredRules(Mutex<HashMap<Topic, (RecordRules, Instant)>>);

impl InferredRules {
    /// Takes note of a failed write.
    pub fn note(&self, error: &LogError) {
        let Some(topic) = &error.topic else { return };
        if let Some(rules) = amended(self.rules_of(topic), &error.message, WallClock::System.now()) {
            self.0.lock().insert(topic.clone(), (rules, Instant::now()));
        }
    }

    pub fn rules_of(&self, topic: &Topic) -> RecordRules {
        let mut known = self.0.lock();
        known.retain(|_, (_, noted)| noted.elapsed() < KEEP_FOR);
        // No refusal tells of a negative time, which may stop the topic's compaction instead.
        let assumed = RecordRules { refuses_negative_times: true, ..RecordRules::default() };
        known.get(topic).map_or(assumed, |(rules, _)| *rules)
    }
}

/// `rules` plus the rule that the error `message` reveals. `None` if it reveals none.
fn amended(rules: RecordRules, message: &str, now: Millis) -> Option<RecordRules> {
    if message.contains(NO_KEY) {
        return Some(RecordRules { needs_key: true, ..rules });
    }
    let (earliest, latest) = message.split_once(BOUNDS)?.1.split_once(']')?.0.split_once(", ")?;
    let (earliest, latest): (Millis, Millis) = (earliest.parse().ok()?, latest.parse().ok()?);
    // A side with no bound comes out negative, the upper one by an overflow. Neither limit may refuse the present.
    let max_behind = (earliest >= 0).then(|| (now - earliest).max(0));
    let max_ahead = (latest >= 0).then(|| (latest - now).max(0));
    Some(RecordRules { max_behind, max_ahead, ..rules })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_side_without_a_bound_stays_open() {
        let bounds = |earliest: Millis, latest: Millis| {
            let rules = amended(RecordRules::default(), &format!("{BOUNDS}{earliest}, {latest}])"), 1000).unwrap();
            (rules.max_behind, rules.max_ahead)
        };
        assert_eq!(bounds(1000 - Millis::MAX, 1500), (None, Some(500)));
        assert_eq!(bounds(300, Millis::MAX.wrapping_add(1000)), (Some(700), None));
        assert_eq!(amended(RecordRules::default(), "access is denied", 1000), None);
    }
}
