//! What becomes of a topology's state and repartition topics when its layout changes.
//!
//! State survives an edit if its step keeps its id, its [`StateSignature`] and its number of partitions. A repartition
//! topic survives if it keeps its writers and its number of partitions, and its reader loses no state. This module only
//! compares layouts; the leader acts on the result.

use std::collections::{BTreeMap, BTreeSet};

use super::{Input, Layout, Name, Sizing, StageLayout, StateSignature, Topic};

/// A layout with its partition counts.
#[derive(Clone, Copy)]
pub struct SizedLayout<'a> {
    pub layout: &'a Layout,
    pub sizing: &'a Sizing,
}

/// The effects of changing from one sized layout to another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LayoutDiff {
    /// The stateful steps whose state cannot be carried over, each with the reason.
    pub lost: BTreeMap<Name, String>,
    /// The repartition topics that must be read to their end, and then deleted.
    pub dropped: BTreeSet<Name>,
    /// The steps that must first process the records which they buffer for event-time order. These are the steps whose
    /// state is lost, and the steps that move, whose buffered records would otherwise skip another step or pass it
    /// twice.
    pub drained_steps: BTreeSet<Name>,
    /// The stages whose tasks must keep running until `drained_steps` and the `dropped` topics are empty.
    pub draining_stages: BTreeSet<Name>,
}

impl Layout {
    /// The stage that keeps the state of `step`, and that state's signature.
    pub fn stage_with_state(&self, step: &Name) -> Option<(&Name, &StateSignature)> {
        self.stages.iter().find_map(|(name, stage)| Some((name, stage.state.get(step)?)))
    }

    /// The stage that reads the repartition topic `id`.
    pub fn reader_of(&self, id: &Name) -> Option<&Name> {
        self.stages.iter().find(|(_, stage)| stage.repartitions().any(|read| read == id)).map(|(name, _)| name)
    }

    /// Every stateful step.
    pub fn steps(&self) -> impl Iterator<Item = &Name> {
        self.stages.values().flat_map(|stage| stage.state.keys())
    }

    /// Every repartition topic, by id.
    pub fn repartitions(&self) -> impl Iterator<Item = &Name> {
        self.stages.values().flat_map(StageLayout::repartitions)
    }

    /// Whether state that was built under the signature `old` is valid under the signature `new` of the layout `next`.
    ///
    /// Equal signatures qualify. So do signatures that differ only in that a topic whose keys were checked is now
    /// repartitioned: each key that got into the state was in its murmur2 partition, and a repartition into as many
    /// partitions sends the key there too.
    fn carries_over(&self, old: &StateSignature, new: &StateSignature, next: &Layout) -> bool {
        let checked: Vec<_> =
            self.topics().filter(|topic| self.checks_keys(topic) && next.topics().any(|kept| kept == *topic)).collect();
        let is_alike = |old: &str, new: &str| {
            let (old, new) = (words(old), words(new));
            let is_moved = |(old, new): (&[&str; 2], &[&str; 2])| {
                old[0] == "topic"
                    && new.contains(&"repartition")
                    && checked.iter().any(|topic| topic.as_str() == old[1])
            };
            old.len() == new.len() && old.iter().zip(&new).all(|pair| pair.0 == pair.1 || is_moved(pair))
        };
        // The producer hashed the bytes of a number, and a repartition hashes its digits.
        let has_text_keys = !["long key", "int key"].iter().any(|binary| old.keyed_by.contains(binary));
        old == new
            || has_text_keys
                && (&old.kind, &old.window) == (&new.kind, &new.window)
                && is_alike(&old.keyed_by, &new.keyed_by)
                && is_alike(&old.partitioned_by, &new.partitioned_by)
    }

    /// A step whose state `next` keeps only because a repartition places its keys as their topic did.
    pub fn step_repartitioned_in(&self, next: &Layout) -> Option<&Name> {
        self.steps().find(|step| match (self.stage_with_state(step), next.stage_with_state(step)) {
            (Some((_, old)), Some((_, new))) => old != new && self.carries_over(old, new, next),
            _ => false,
        })
    }

    /// Whether the source of `topic` fails on a key that is in the wrong partition. The source checks that if its stage
    /// has another input, or has a step that keeps state by the topic's keys.
    fn checks_keys(&self, topic: &Topic) -> bool {
        let (input, placed) = (Input::Topic(topic.clone()), format!("topic {topic}"));
        let checks = |state: &StateSignature| {
            ["aggregate", "dedupe", "fold", "call"].contains(&state.kind.as_str()) && state.partitioned_by == placed
        };
        let mut stages = self.stages.values().filter(|stage| stage.inputs.contains(&input));
        stages.any(|stage| stage.inputs.len() > 1 || stage.state.values().any(checks))
    }

    /// Where `step` is in the topology: the repartition topics that its stage reads, and the stateful steps of upstream
    /// stages that the layout `other` has too.
    fn position_of<'a>(&'a self, step: &Name, other: &Layout) -> Option<[BTreeSet<&'a Name>; 2]> {
        let own: BTreeSet<_> = self.stages[self.stage_with_state(step)?.0].repartitions().collect();
        let (mut to_visit, mut earlier) = (Vec::from_iter(own.iter().copied()), BTreeSet::new());
        while let Some(id) = to_visit.pop() {
            for stage in self.writers_of(id).filter(|stage| earlier.insert(*stage)) {
                to_visit.extend(self.stages[stage].repartitions());
            }
        }
        let steps = earlier.into_iter().flat_map(|stage| self.stages[stage].state.keys());
        Some([own, steps.filter(|step| other.stage_with_state(step).is_some()).collect()])
    }

    /// The stages that write the repartition topic `id`.
    pub fn writers_of<'a>(&'a self, id: &'a Name) -> impl Iterator<Item = &'a Name> {
        self.stages.iter().filter(move |(_, stage)| stage.feeds.contains(id)).map(|(name, _)| name)
    }
}

impl StageLayout {
    /// The steps that depend on order, if the stage can get the records of several partitions.
    pub(crate) fn merging_steps(&self) -> impl Iterator<Item = &Name> {
        let has_several = self.inputs.len() > 1 || self.repartitions().next().is_some();
        let merges = move |kind: &str| has_several && (["fold", "dedupe"].contains(&kind) || kind.starts_with("call "));
        self.state.iter().filter(move |(_, signature)| merges(&signature.kind)).map(|(step, _)| step)
    }

    /// The repartition topics that the stage reads, by id.
    pub fn repartitions(&self) -> impl Iterator<Item = &Name> {
        self.inputs.iter().filter_map(|input| match input {
            Input::Repartition(id) => Some(id),
            _ => None,
        })
    }
}

impl SizedLayout<'_> {
    /// Computes the partition counts of `next`. A stage that reads only repartition topics keeps the task count that
    /// its state already has, since another count would lose that state.
    pub fn size_next(self, next: &Layout, partitions_of: impl Fn(&Topic) -> Option<u32>) -> Result<Sizing, Topic> {
        let mut sizing = next.size(partitions_of)?;
        for (name, stage) in next.stages.iter().filter(|(_, stage)| stage.repartitions().count() == stage.inputs.len())
        {
            let old_stage_of = |(step, signature)| {
                self.layout.stage_with_state(step).filter(|(_, old)| self.layout.carries_over(old, signature, next))
            };
            if let Some((old, _)) = stage.state.iter().find_map(old_stage_of) {
                sizing.tasks.insert(name.clone(), self.sizing.tasks_of(old));
            }
        }
        Ok(sizing)
    }

    /// What changing from this layout to `next` loses, drops and must drain.
    pub fn diff(self, next: SizedLayout<'_>) -> LayoutDiff {
        let lost: BTreeMap<_, _> =
            self.layout.steps().filter_map(|step| Some((step.clone(), self.loss(step, next)?))).collect();

        // A repartition topic is kept only if its unread records still suit their reader: the same partitions, the same
        // writers, and no state lost in the reading stage.
        let is_kept = |id: &Name| match (self.layout.reader_of(id), next.layout.reader_of(id)) {
            (Some(old), Some(new)) => {
                self.sizing.tasks_of(old) == next.sizing.tasks_of(new)
                    && self.layout.writers_of(id).eq(next.layout.writers_of(id))
                    && self.layout.stages[old].state.keys().all(|step| !lost.contains_key(step))
            }
            _ => false,
        };
        let dropped: BTreeSet<_> = self.layout.repartitions().filter(|id| !is_kept(id)).cloned().collect();

        // The old tasks keep running wherever records would otherwise be stranded: in a dropped topic, or in the buffer
        // of a step that is lost or moves.
        let has_moved =
            |step: &Name| self.layout.position_of(step, next.layout) != next.layout.position_of(step, self.layout);
        let drained_steps: BTreeSet<_> =
            self.layout.steps().filter(|step| lost.contains_key(*step) || has_moved(step)).cloned().collect();
        let drains = |stage: &StageLayout| {
            stage.repartitions().any(|id| dropped.contains(id))
                || stage.merging_steps().any(|step| drained_steps.contains(step))
        };
        let draining_stages =
            self.layout.stages.iter().filter(|(_, stage)| drains(stage)).map(|(name, _)| name.clone()).collect();
        LayoutDiff { lost, dropped, drained_steps, draining_stages }
    }

    /// E8: why `next` cannot keep the state of `step`, in words for the user. `None` if it can.
    fn loss(self, step: &Name, next: SizedLayout<'_>) -> Option<String> {
        let (old_stage, old) = self.layout.stage_with_state(step)?;
        let Some((new_stage, new)) = next.layout.stage_with_state(step) else { return Some("the step is gone".into()) };
        let tasks = [self.sizing.tasks_of(old_stage), next.sizing.tasks_of(new_stage)].map(|count| count.to_string());
        let windows = [&old.window, &new.window].map(|window| as_written(window));
        let new = if self.layout.carries_over(old, new, next.layout) { old } else { new };
        // The signature of an aggregate of rows also says how those rows are keyed and placed.
        let [old_key, new_key] =
            [old, new].map(|it| it.keyed_by.split(", of rows by ").next().unwrap_or("").to_owned());
        if old.kind == new.kind && old_key == new_key && old.keyed_by != new.keyed_by {
            return Some("the rows that it takes are keyed or partitioned in another way".into());
        }
        let aspects = [
            ("its kind", &old.kind, &new.kind),
            ("what it is keyed by", &old_key, &new_key),
            ("its window", &windows[0], &windows[1]),
            ("how it is partitioned", &old.partitioned_by, &new.partitioned_by),
            ("its number of partitions", &tasks[0], &tasks[1]),
        ];
        let shown = |text: &str| if text.is_empty() { "none".to_owned() } else { format!("`{text}`") };
        let (what, old, new) = aspects.into_iter().find(|(_, old, new)| old != new)?;
        Some(format!("{what} changes from {} to {}", shown(old), shown(new)))
    }
}

/// The words of a signature's text. Each placement, such as `topic orders` or `a repartition`, is one pair.
fn words(text: &str) -> Vec<[&str; 2]> {
    let (mut words, mut pairs) = (text.split(' ').peekable(), Vec::new());
    while let Some(word) = words.next() {
        let second = words.next_if(|next| matches!((word, *next), ("topic" | "repartition", _) | ("a", "repartition")));
        pairs.push([word, second.unwrap_or_default()]);
    }
    pairs
}

/// Formats a signature's window for a message. A signature has milliseconds, where a file has units such as `5m`.
fn as_written(window: &str) -> String {
    const UNITS: [(u64, &str); 4] = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s")];
    let shortened = |word: &str| {
        let millis: u64 = word.strip_suffix("ms")?.parse().ok()?;
        let (size, unit) = UNITS.into_iter().find(|(size, _)| millis.is_multiple_of(*size))?;
        let unit = if millis == 0 { "s" } else { unit };
        Some(format!("{}{unit}", millis / size))
    };
    let mut words: Vec<_> = window.split(' ').map(|word| shortened(word).unwrap_or_else(|| word.into())).collect();
    if matches!(&words[..], [size, every, step, ..] if every == "every" && size == step) {
        words.splice(..2, ["tumbling".to_owned()]);
    }
    words.join(" ")
}
