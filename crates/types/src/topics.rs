//! Facts about topics, and the names of the internal ones.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::{Millis, NO_TIMESTAMP, Name, Storage, Topic, TopicId, publisher_id};

/// A topic that exists.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TopicInfo {
    pub id: TopicId,
    pub partitions: u32,
    /// The largest record batch that the topic accepts.
    pub max_batch_bytes: usize,
    /// `None` if the topic's settings are closed to this client.
    pub retention: Option<Retention>,
    pub rules: RecordRules,
}

/// How long a topic keeps a record. A longer one compares as greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Retention {
    /// It is deleted at this age, in whole milliseconds.
    For(Duration),
    /// It is never deleted for its age.
    Forever,
}

/// What a topic demands of each record, beside its size. A log refuses a whole batch for one record that breaks a
/// rule, so writers check each record first. The default demands nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecordRules {
    /// The topic is compacted.
    pub needs_key: bool,
    pub refuses_negative_times: bool,
    /// How far a timestamp may be before the time of writing.
    pub max_behind: Option<Millis>,
    /// How far a timestamp may be after the time of writing.
    pub max_ahead: Option<Millis>,
}

/// The rule that a record breaks. Its text follows "topic `t` refuses the record: ".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BrokenRule {
    #[error("it has no key, and the topic is compacted")]
    NoKey,
    #[error("its time, {}, is before 1970, which Kafka cannot compact or recompress", date(*.0))]
    NegativeTime(Millis),
    #[error("its time, {}, is over {} ago (`message.timestamp.before.max.ms`)", date(*.time), span(*.limit))]
    Behind { time: Millis, limit: Millis },
    #[error("its time, {}, is over {} ahead (`message.timestamp.after.max.ms`)", date(*.time), span(*.limit))]
    Ahead { time: Millis, limit: Millis },
}

impl Retention {
    /// From the age at which a record is deleted, if there is one.
    #[doc(hidden)]
    pub fn from_millis(age: Option<Millis>) -> Self {
        age.map_or(Self::Forever, |age| Self::For(Duration::from_millis(age.max(0) as u64)))
    }

    #[doc(hidden)]
    pub fn millis(self) -> Option<Millis> {
        match self {
            Self::For(age) => Some(age.as_millis().try_into().unwrap_or(Millis::MAX)),
            Self::Forever => None,
        }
    }
}

impl From<Duration> for Retention {
    fn from(age: Duration) -> Self {
        Self::For(age)
    }
}

/// As a topology file and the command take it: `7d`, `1h30m` or `forever`.
impl fmt::Display for Retention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.millis().map_or_else(|| "forever".to_owned(), span))
    }
}

impl RecordRules {
    /// Whether the topic takes such a record at the wall-clock time `now`.
    #[inline]
    pub fn check(&self, time: Millis, has_key: bool, now: Millis) -> Result<(), BrokenRule> {
        if self.needs_key && !has_key { Err(BrokenRule::NoKey) } else { self.check_time(time, now) }
    }

    #[inline]
    pub fn check_time(&self, time: Millis, now: Millis) -> Result<(), BrokenRule> {
        match (self.max_behind, self.max_ahead) {
            _ if time == NO_TIMESTAMP => Ok(()),
            _ if self.refuses_negative_times && time < 0 => Err(BrokenRule::NegativeTime(time)),
            (Some(limit), _) if now.saturating_sub(time) > limit => Err(BrokenRule::Behind { time, limit }),
            (_, Some(limit)) if time.saturating_sub(now) > limit => Err(BrokenRule::Ahead { time, limit }),
            _ => Ok(()),
        }
    }
}

fn date(time: Millis) -> String {
    jiff::Timestamp::from_millisecond(time).map_or_else(|_| time.to_string(), |at| at.to_string())
}

fn span(mut millis: Millis) -> String {
    let mut text = String::new();
    for (unit, length) in [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1_000), ("ms", 1)] {
        if millis >= length || (length == 1 && text.is_empty()) {
            text += &format!("{}{unit}", millis / length);
            millis %= length;
        }
    }
    text
}

/// Names the topics that an application keeps for itself.
#[derive(Clone, Debug)]
pub struct InternalTopics {
    app: Name,
}

impl InternalTopics {
    pub fn of(app: &Name) -> Self {
        Self { app: app.clone() }
    }

    pub fn catalog(&self) -> Topic {
        Topic::new(format!("{}.catalog", self.app))
    }

    pub fn progress(&self) -> Topic {
        Topic::new(format!("{}.progress", self.app))
    }

    pub fn changelog(&self, build: &Name, step: &Name) -> Topic {
        self.of_step(build, step, "changelog")
    }

    pub fn repartition(&self, build: &Name, id: &Name) -> Topic {
        self.of_step(build, id, "repartition")
    }

    /// The topic through which the rows or dead letters for `output` reach the publisher of `build`.
    pub fn staging(&self, build: &Name, output: &Topic) -> Topic {
        self.repartition(build, &publisher_id(output))
    }

    /// The topics of the topology that is stored as `storage` says.
    pub fn in_storage(&self, storage: Arc<Storage>) -> TopologyTopics {
        TopologyTopics { internal: self.clone(), storage }
    }

    /// Whether `topic` is named as one of these.
    pub fn includes(&self, topic: &Topic) -> bool {
        let own = topic.as_str().strip_prefix(self.app.as_str()).and_then(|rest| rest.strip_prefix('.'));
        match own.map_or(Vec::new(), |rest| rest.split('.').collect())[..] {
            ["catalog" | "progress"] => true,
            [_, _, role] | [_, _, _, role] => matches!(role.split('-').next(), Some("changelog" | "repartition")),
            _ => false,
        }
    }

    /// The build and the id for which [`Self::changelog`] or [`Self::repartition`] gives `topic`, if there are any.
    pub fn owner_of(&self, topic: &Topic) -> Option<(Name, Name)> {
        let (topology, rest) = topic.as_str().strip_prefix(self.app.as_str())?.strip_prefix('.')?.split_once('.')?;
        let (id, role) = rest.rsplit_once('.')?;
        let number = role.rsplit_once("-b").map_or(Some(1), |(_, number)| number.parse().ok())?;
        let (build, id) = (Name::new(topology).of_build(number), Name::new(id));
        [self.changelog(&build, &id), self.repartition(&build, &id)].contains(topic).then_some((build, id))
    }

    /// Stands for a generator wherever progress needs a topic. No real topic can have this name.
    pub fn generator(source: &Name) -> Topic {
        Topic::new(format!("generate:{source}"))
    }

    /// Stands for `topic` in the progress record that holds the offset at which a topology began to read it. No real
    /// topic can have this name.
    pub fn first_read(topic: &Topic) -> Topic {
        Topic::new(format!("first:{topic}"))
    }

    /// Kafka treats `.` and `_` in topic names as the same, so a topology with `_` in its name also states that name's
    /// length. That keeps `a_b` + `c` apart from `a` + `b_c`.
    fn of_step(&self, build: &Name, id: &Name, role: &str) -> Topic {
        let (topology, number) = build.split_build();
        let mut name = format!("{}.{topology}.{id}.{role}", self.app);
        if topology.contains('_') {
            name += &format!("-{}", topology.len());
        }
        if number > 1 {
            name += &format!("-b{number}");
        }
        Topic::new(name)
    }
}

/// Names the internal topics of one topology, whose steps may belong to different builds.
#[derive(Clone, Debug)]
pub struct TopologyTopics {
    pub internal: InternalTopics,
    pub storage: Arc<Storage>,
}

impl TopologyTopics {
    pub fn changelog(&self, step: &Name) -> Topic {
        self.internal.changelog(self.storage.owner(step), step)
    }

    pub fn repartition(&self, id: &Name) -> Topic {
        self.internal.repartition(self.storage.owner(id), id)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_time_is_taken_up_to_each_bound_and_no_further() {
        let (now, hour) = (100 * 3_600_000, 3_600_000);
        let rules = RecordRules { max_behind: Some(2 * hour), max_ahead: Some(hour), ..RecordRules::default() };
        for time in [now - 2 * hour, now + hour, NO_TIMESTAMP] {
            assert_eq!(rules.check(time, false, now), Ok(()));
        }
        for time in [Millis::MIN, now - 2 * hour - 1, now + hour + 1, Millis::MAX] {
            assert!(rules.check(time, false, now).is_err(), "{time}");
            assert_eq!(RecordRules::default().check(time, false, now), Ok(()));
        }
    }

    #[test]
    fn a_name_gives_back_its_build_and_step() {
        let topics = InternalTopics::of(&Name::new("app"));
        for (build, id) in [("t", "s"), ("a_b@12", "in.table"), ("a-b2@3", "x-b4")] {
            let (build, id) = (Name::new(build), Name::new(id));
            for topic in [topics.changelog(&build, &id), topics.repartition(&build, &id)] {
                assert_eq!(topics.owner_of(&topic), Some((build.clone(), id.clone())));
            }
        }
        for other in ["app.progress", "app.t.s.backup", "app.t.s.changelog-backup", "apps.t.s.changelog"] {
            assert_eq!(topics.owner_of(&Topic::new(other)), None);
        }
    }

    #[test]
    fn names_that_split_differently_get_different_topics() {
        let topics = InternalTopics::of(&Name::new("app"));
        let splits = [("a_b", "c"), ("a", "b_c"), ("a-b", "c"), ("a", "b-c"), ("a_", "b_c"), ("a__b", "c")];
        let as_kafka_compares: BTreeSet<_> = splits
            .iter()
            .map(|(topology, step)| topics.changelog(&Name::new(topology), &Name::new(step)).as_str().replace('.', "_"))
            .collect();
        assert_eq!(as_kafka_compares.len(), splits.len());
    }
}
