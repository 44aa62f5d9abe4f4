//! The settings that each kind of topic is created with, and the check that an existing topic's settings are safe.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::clock::WallClock;
use crate::{TopicKind, TopicSpec};
use anabranch_types::batch::Batch;
use anabranch_types::{Millis, Partition, RecordRules, Retention, Topic};

const CLEANUP: &str = "cleanup.policy";
const RETENTION_MS: &str = "retention.ms";
const RETENTION_BYTES: &str = "retention.bytes";
const TOMBSTONE_MS: &str = "delete.retention.ms";
const TIMESTAMP_TYPE: &str = "message.timestamp.type";
const MAX_BATCH_BYTES: &str = "max.message.bytes";
const CODEC: &str = "compression.type";
const SEGMENT_BYTES: &str = "segment.bytes";
/// Kafka has these two from 3.6 on. Until 4.0, the third stands in for either that is not set.
const MAX_BEHIND_MS: &str = "message.timestamp.before.max.ms";
const MAX_AHEAD_MS: &str = "message.timestamp.after.max.ms";
const MAX_DIFFERENCE_MS: &str = "message.timestamp.difference.max.ms";

/// The settings that are read back.
pub const READ: [&str; 10] = [
    CLEANUP,
    RETENTION_MS,
    RETENTION_BYTES,
    TOMBSTONE_MS,
    TIMESTAMP_TYPE,
    MAX_BATCH_BYTES,
    CODEC,
    MAX_BEHIND_MS,
    MAX_AHEAD_MS,
    MAX_DIFFERENCE_MS,
];

/// [`crate::TOMBSTONE_RETENTION`], as the text of a setting.
const TOMBSTONE_LIFE: &str = "86400000";
const KAFKA_DEFAULT_MAX_BATCH_BYTES: usize = 1_048_588;
/// The least that Confluent Cloud allows.
const HOSTED_SEGMENT_BYTES: u32 = 50 << 20;

/// Names and values.
pub type Settings = Vec<(&'static str, String)>;

/// The settings to create a topic with, best first. Each later choice gives up something that the topic can do
/// without, and that an older broker lacks or a hosted one forbids.
pub fn choices_for(spec: &TopicSpec) -> Vec<Settings> {
    // Records carry event time, which may be far from the broker's.
    let unbounded: [&[&str]; 4] = [&[MAX_BEHIND_MS, MAX_AHEAD_MS], &[MAX_AHEAD_MS], &[MAX_BEHIND_MS], &[]];
    // Only closed segments are compacted or trimmed, so internal topics have small ones.
    let segments: &[Option<u32>] = match spec.kind {
        TopicKind::Events | TopicKind::Rows => &[None],
        TopicKind::Changelog => &[Some(64 << 20), None],
        TopicKind::Control => &[Some(4 << 20), Some(HOSTED_SEGMENT_BYTES), None],
        TopicKind::Repartition => &[Some(HOSTED_SEGMENT_BYTES), None],
    };
    let mut choices = Vec::new();
    for bounds in unbounded {
        for segment in segments {
            let mut settings = required(spec.kind, spec.retention);
            settings.extend(bounds.iter().map(|name| (*name, Millis::MAX.to_string())));
            settings.extend(segment.map(|bytes| (SEGMENT_BYTES, bytes.to_string())));
            choices.push(settings);
        }
    }
    choices
}

fn required(kind: TopicKind, retention: Option<Retention>) -> Settings {
    const CREATE_TIME: (&str, &str) = (TIMESTAMP_TYPE, "CreateTime");
    let fixed: &[_] = match (kind, retention) {
        (TopicKind::Events, None) => &[],
        (TopicKind::Events, Some(_)) => &[(CLEANUP, "delete")],
        (TopicKind::Rows, Some(Retention::For(_))) => &[(CLEANUP, "compact,delete")],
        (TopicKind::Rows, _) => &[(CLEANUP, "compact")],
        (TopicKind::Changelog | TopicKind::Control, _) => {
            &[(CLEANUP, "compact"), CREATE_TIME, (TOMBSTONE_MS, TOMBSTONE_LIFE)]
        }
        (TopicKind::Repartition, _) => {
            &[(CLEANUP, "delete"), CREATE_TIME, (RETENTION_MS, "-1"), (RETENTION_BYTES, "-1")]
        }
    };
    fixed.iter().map(|(name, value)| (*name, (*value).to_owned())).chain(retention.map(age_setting)).collect()
}

fn age_setting(retention: Retention) -> (&'static str, String) {
    (RETENTION_MS, retention.millis().unwrap_or(-1).to_string())
}

/// A topic's settings, as far as the broker told them.
#[derive(Clone, Debug, Default)]
pub struct TopicSettings(pub HashMap<String, String>);

impl TopicSettings {
    pub fn max_batch_bytes(&self) -> usize {
        self.text(MAX_BATCH_BYTES).parse().unwrap_or(KAFKA_DEFAULT_MAX_BATCH_BYTES)
    }

    /// Why an internal topic of this kind could lose records or their times, if it could.
    pub fn incompatibility(&self, kind: TopicKind) -> Option<String> {
        let compacted = kind != TopicKind::Repartition;
        let limited = |name| self.cleans_by("delete") && self.number(name).is_some_and(|limit| limit >= 0);
        let shorter = |(life, needed): (i64, i64)| life < needed;
        let faults = [
            (self.cleans_by("compact") != compacted, CLEANUP, if compacted { "compact" } else { "delete" }),
            (limited(RETENTION_MS), RETENTION_MS, "-1"),
            (limited(RETENTION_BYTES), RETENTION_BYTES, "-1"),
            (self.stamps_on_append(), TIMESTAMP_TYPE, "CreateTime"),
            (
                compacted && self.number(TOMBSTONE_MS).zip(TOMBSTONE_LIFE.parse().ok()).is_some_and(shorter),
                TOMBSTONE_MS,
                TOMBSTONE_LIFE,
            ),
        ];
        let (_, name, needed) = faults.into_iter().find(|(found, ..)| *found)?;
        Some(format!("it exists with `{name}={}`, and needs `{name}={needed}`", self.text(name)))
    }

    pub fn retention(&self) -> Retention {
        Retention::from_millis(self.number(RETENTION_MS).filter(|age| *age >= 0 && self.cleans_by("delete")))
    }

    /// What to set, for the topic to have `retention`.
    pub fn changes_for(&self, retention: Retention) -> Settings {
        let mut changes = vec![age_setting(retention)];
        if retention != Retention::Forever && !self.cleans_by("delete") {
            changes.push((CLEANUP, if self.cleans_by("compact") { "compact,delete" } else { "delete" }.to_owned()));
        }
        changes
    }

    /// What the broker's `LogValidator` demands.
    pub fn rules(&self) -> RecordRules {
        let limit = |name| self.number(name).filter(|limit| *limit < Millis::MAX && !self.stamps_on_append());
        RecordRules {
            needs_key: self.cleans_by("compact"),
            // The broker fails on such a time whenever it builds a batch anew: to recompress it, or in the cleaner.
            refuses_negative_times: self.cleans_by("compact") || self.text(CODEC) != "producer",
            max_behind: limit(MAX_BEHIND_MS).or(limit(MAX_DIFFERENCE_MS)),
            max_ahead: limit(MAX_AHEAD_MS).or(limit(MAX_DIFFERENCE_MS)),
        }
    }

    fn cleans_by(&self, policy: &str) -> bool {
        self.text(CLEANUP).contains(policy)
    }

    fn stamps_on_append(&self) -> bool {
        self.text(TIMESTAMP_TYPE) == "LogAppendTime"
    }

    fn number(&self, name: &str) -> Option<i64> {
        self.text(name).parse().ok()
    }

    fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }
}

/// The topics that delete records by age, each with its retention and whether a warning has been logged for it.
#[derive(Default)]
pub struct RetentionWarnings(Mutex<HashMap<Topic, (Millis, bool)>>);

impl RetentionWarnings {
    pub fn learn(&self, topic: &Topic, settings: &TopicSettings) {
        // Kafka counts from a record's own timestamp, unless it replaces that.
        match settings.retention().millis().filter(|_| !settings.stamps_on_append()) {
            Some(retention) => self.0.lock().entry(topic.clone()).or_default().0 = retention,
            None => self.forget(topic),
        }
    }

    pub fn forget(&self, topic: &Topic) {
        self.0.lock().remove(topic);
    }

    /// Warns, once for each topic, about records that have expired before they are written.
    pub fn check(&self, batches: &[(Partition, Batch)]) {
        let now = WallClock::System.now();
        let mut topics = self.0.lock();
        for (Partition { topic, .. }, batch) in batches {
            if let Some((retention, warned @ false)) = topics.get_mut(topic)
                && (0..now.saturating_sub(*retention)).contains(&batch.header().max_timestamp)
            {
                *warned = true;
                tracing::warn!(target: "anabranch::log::kafka::policy",
                    "topic `{topic}` is being sent records older than its `{RETENTION_MS}={retention}`, which Kafka \
                     may delete within minutes: raise it, or set `{TIMESTAMP_TYPE}=LogAppendTime`"
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn incompatibility(made_as: TopicKind, changes: &[(&str, &str)], used_as: TopicKind) -> Option<String> {
        let defaults = [(CLEANUP, "delete"), (RETENTION_MS, "604800000"), (RETENTION_BYTES, "-1")];
        let made = required(made_as, None);
        let made = made.iter().map(|(name, value)| (*name, value.as_str()));
        let all = defaults.into_iter().chain(made).chain(changes.iter().copied());
        TopicSettings(all.map(|(name, value)| (name.to_string(), value.to_string())).collect()).incompatibility(used_as)
    }

    #[test]
    fn an_internal_topic_fits_its_own_kind_until_a_setting_could_lose_records() {
        use TopicKind::{Changelog, Control, Events, Repartition};
        for kind in [Changelog, Control, Repartition] {
            assert_eq!(incompatibility(kind, &[], kind), None);
            assert!(incompatibility(Events, &[], kind).is_some());
            assert!(incompatibility(kind, &[(TIMESTAMP_TYPE, "LogAppendTime")], kind).unwrap().contains("CreateTime"));
        }
        assert!(incompatibility(Changelog, &[], Repartition).unwrap().contains("cleanup.policy=delete"));
        assert!(
            incompatibility(Repartition, &[(RETENTION_BYTES, "1000")], Repartition)
                .unwrap()
                .contains("retention.bytes=-1")
        );
        assert!(
            incompatibility(Changelog, &[(CLEANUP, "compact,delete")], Changelog).unwrap().contains("retention.ms=-1")
        );
        assert!(incompatibility(Changelog, &[(TOMBSTONE_MS, "1000")], Changelog).unwrap().contains(TOMBSTONE_LIFE));
        assert_eq!(TOMBSTONE_LIFE.parse(), Ok(crate::TOMBSTONE_RETENTION));
    }
}
