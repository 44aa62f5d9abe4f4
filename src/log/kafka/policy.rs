//! The settings that each kind of topic is made with, and those that it cannot do with.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::clock::WallClock;
use crate::log::TopicKind;
use crate::model::{Millis, Partition, Topic};
use crate::record::batch::Batch;

const CLEANUP: &str = "cleanup.policy";
const RETENTION_MS: &str = "retention.ms";
const RETENTION_BYTES: &str = "retention.bytes";
const TOMBSTONE_MS: &str = "delete.retention.ms";
const TIMESTAMP_TYPE: &str = "message.timestamp.type";
const MAX_BATCH_BYTES: &str = "max.message.bytes";

/// The settings that are read back.
pub const READ: [&str; 6] = [CLEANUP, RETENTION_MS, RETENTION_BYTES, TOMBSTONE_MS, TIMESTAMP_TYPE, MAX_BATCH_BYTES];

/// Records carry event time, which may be far from the broker's. Kafka has these settings from 3.6 on.
pub const ANY_TIMESTAMP: [(&str, &str); 2] = [
    ("message.timestamp.before.max.ms", "9223372036854775807"),
    ("message.timestamp.after.max.ms", "9223372036854775807"),
];

/// [`crate::log::TOMBSTONE_RETENTION`], as the text of a setting.
const TOMBSTONE_LIFE: &str = "86400000";
const KAFKA_DEFAULT_MAX_BATCH_BYTES: usize = 1_048_588;

/// Only closed segments are compacted or trimmed, so internal topics have small ones.
pub fn settings_for(kind: TopicKind) -> &'static [(&'static str, &'static str)] {
    const CREATE_TIME: (&str, &str) = (TIMESTAMP_TYPE, "CreateTime");
    const COMPACT: (&str, &str) = (CLEANUP, "compact");
    match kind {
        TopicKind::Events => &[],
        TopicKind::Rows => &[COMPACT],
        TopicKind::Changelog => &[COMPACT, CREATE_TIME, (TOMBSTONE_MS, TOMBSTONE_LIFE), ("segment.bytes", "67108864")],
        TopicKind::Control => &[COMPACT, CREATE_TIME, (TOMBSTONE_MS, TOMBSTONE_LIFE), ("segment.bytes", "4194304")],
        TopicKind::Repartition => &[
            (CLEANUP, "delete"),
            CREATE_TIME,
            (RETENTION_MS, "-1"),
            (RETENTION_BYTES, "-1"),
            ("segment.bytes", "52428800"),
        ],
    }
}

/// A topic's settings, as far as the broker told them.
#[derive(Clone, Debug, Default)]
pub struct TopicSettings(pub HashMap<String, String>);

impl TopicSettings {
    pub fn max_batch_bytes(&self) -> usize {
        self.text(MAX_BATCH_BYTES).parse().unwrap_or(KAFKA_DEFAULT_MAX_BATCH_BYTES)
    }

    /// Why an internal topic of this kind could lose records or their times, if it could.
    pub fn misfit(&self, kind: TopicKind) -> Option<String> {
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

    /// The age, by its own timestamp, at which a record may be deleted.
    fn retention(&self) -> Option<Millis> {
        self.number(RETENTION_MS).filter(|age| *age >= 0 && self.cleans_by("delete") && !self.stamps_on_append())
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

/// The topics that delete records by age, each with whether it has been warned about.
#[derive(Default)]
pub struct Retentions(Mutex<HashMap<Topic, (Millis, bool)>>);

impl Retentions {
    pub fn learn(&self, topic: &Topic, settings: &TopicSettings) {
        match settings.retention() {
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
                tracing::warn!(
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

    fn misfit(made_as: TopicKind, changes: &[(&str, &str)], used_as: TopicKind) -> Option<String> {
        let defaults = [(CLEANUP, "delete"), (RETENTION_MS, "604800000"), (RETENTION_BYTES, "-1")];
        let all = defaults.iter().chain(settings_for(made_as)).chain(changes);
        TopicSettings(all.map(|(name, value)| (name.to_string(), value.to_string())).collect()).misfit(used_as)
    }

    #[test]
    fn an_internal_topic_fits_its_own_kind_until_a_setting_could_lose_records() {
        use TopicKind::{Changelog, Control, Events, Repartition};
        for kind in [Changelog, Control, Repartition] {
            assert_eq!(misfit(kind, &[], kind), None);
            assert!(misfit(Events, &[], kind).is_some());
            assert!(misfit(kind, &[(TIMESTAMP_TYPE, "LogAppendTime")], kind).unwrap().contains("CreateTime"));
        }
        assert!(misfit(Changelog, &[], Repartition).unwrap().contains("cleanup.policy=delete"));
        assert!(misfit(Repartition, &[(RETENTION_BYTES, "1000")], Repartition).unwrap().contains("retention.bytes=-1"));
        assert!(misfit(Changelog, &[(CLEANUP, "compact,delete")], Changelog).unwrap().contains("retention.ms=-1"));
        assert!(misfit(Changelog, &[(TOMBSTONE_MS, "1000")], Changelog).unwrap().contains(TOMBSTONE_LIFE));
        assert_eq!(TOMBSTONE_LIFE.parse(), Ok(crate::log::TOMBSTONE_RETENTION));
    }
}
