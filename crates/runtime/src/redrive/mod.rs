//! Redrives a topology's dead letters: takes the request, and records which letters no redrive may take.
//!
//! A request is a record in the catalog, with the offsets at which the dead-letter topic ended. So it outlives the
//! instance that took it. Every instance then [feeds](feed) those letters to its own tasks.

mod feed;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;

pub use feed::{OfferedLetters, feed};

use super::RuntimeContext;
use anabranch_coordination::{CatalogChange, Redrives, TopologyEntry};
use anabranch_engine::operator::dead_letter::{DeadLetter, Obstacle};
use anabranch_engine::plan::{LetterFate, Plan};
use anabranch_log::{Fetch, LogError, Position, Recovery, Result};
use anabranch_types::{DeadLetterOffsets, Name, Partition, Topic};

/// A task takes a whole fetch in one slice, so this bounds how long its neighbours wait.
const FETCH_BYTES: usize = 256 << 10;
const POLL_EVERY: Duration = Duration::from_millis(20);

/// What a redrive does with the dead letters that it finds.
#[derive(Debug, Default)]
pub struct RedriveCounts {
    pub redriven: u64,
    pub rebuilt: u64,
    pub left: BTreeMap<Obstacle, u64>,
}

/// Why a redrive has not begun.
pub enum RedriveError {
    Refused(String),
    Log(LogError),
}

/// A redrive that the catalog has recorded.
pub struct StartedRedrive {
    pub counts: RedriveCounts,
    topology: Name,
    topic: Topic,
    ends: DeadLetterOffsets,
}

impl From<LogError> for RedriveError {
    fn from(error: LogError) -> Self {
        Self::Log(error)
    }
}

impl RuntimeContext {
    /// Asks the tasks of `entry` to redrive the dead letters that there are now. Without `force`, it is refused if an
    /// edit could still make room for a letter that would be left.
    pub async fn start_redrive(
        &self,
        entry: &TopologyEntry,
        force: bool,
    ) -> std::result::Result<StartedRedrive, RedriveError> {
        let name = &entry.name;
        let refuse = |cause: &str| RedriveError::Refused(format!("cannot redrive `{name}`: {cause}"));
        let plan = self.plan_to_redrive(entry).map_err(refuse)?;
        let topic = plan.dead_letter_topic().ok_or_else(|| refuse("its `errors` names no `dead_letter` topic"))?;
        let ends = self.ends_of(topic).await?.unwrap_or_default();
        let counts = self.count_letters(&plan, entry, topic, &ends).await?;
        if let Some(count) = counts.left.get(&Obstacle::StepGone).filter(|_| !force) {
            return Err(refuse(&format!(
                "{count} of its dead letters {}. Their headers name that place. Put the step back at its position, or \
                 give `--force` to redrive the others and leave these for good",
                Obstacle::StepGone
            )));
        }

        // Counting may have taken long, and a reset or an edit meanwhile would make the counts wrong.
        self.refresh_catalog().await?;
        if self.catalog(|catalog| catalog.entry(name).is_none_or(|now| now.index != entry.index)) {
            return Err(refuse("it was edited or reset meanwhile; try again"));
        }
        let started = StartedRedrive { counts, topology: name.clone(), topic: topic.clone(), ends };
        self.record_request(&started).await?;
        Ok(started)
    }

    /// Waits until every task has committed its letters. Returns false if the topology has lost its dead-letter topic.
    pub async fn until_redriven(&self, started: &StartedRedrive) -> Result<bool> {
        while !self.redrives_of(&started.topology).has_passed(&started.topic, &started.ends) {
            let plan = self.instance.lock().plan(&started.topology).cloned();
            if plan.is_none_or(|plan| plan.dead_letter_topic() != Some(&started.topic)) {
                return Ok(false);
            }
            // The end of an earlier request may have overwritten this one.
            self.record_request(started).await?;
            tokio::time::sleep(POLL_EVERY).await;
            self.refresh_catalog().await?;
        }
        Ok(true)
    }

    fn plan_to_redrive(&self, entry: &TopologyEntry) -> std::result::Result<Arc<Plan>, &'static str> {
        if !self.upgrade.level().redrives_dead_letters() {
            return Err("every instance must be upgraded first, and one park timeout must have passed");
        }
        if !feed::is_settled(entry) {
            return Err("a rebuild or another change is under way; try again when it has ended");
        }
        if entry.controls.paused {
            return Err("it is paused; resume it first");
        }
        let plan = self.instance.lock().plan(&entry.name).filter(|plan| plan.layout_id() == entry.layout).cloned();
        plan.ok_or("this instance lacks the definition that is running; ask one that has it")
    }

    async fn count_letters(
        &self,
        plan: &Plan,
        entry: &TopologyEntry,
        topic: &Topic,
        ends: &DeadLetterOffsets,
    ) -> Result<RedriveCounts> {
        let (redrives, storage, mut counts) =
            (self.redrives_of(&entry.name), entry.storage(), RedriveCounts::default());
        for (index, &end) in (0..).zip(&ends.offsets) {
            let partition = Partition::new(topic, index);
            let earliest = self.source.offset(&partition, Position::Earliest).await?;
            let mut from = redrives.first_offset(topic, ends.topic_id, index).max(earliest);
            while from < end {
                let fetch = Fetch { partition: partition.clone(), from, max_bytes: FETCH_BYTES, wait: true };
                let chunk = self.source.fetch(fetch).await?;
                for wire in chunk.records() {
                    let wire =
                        wire.map_err(|error| LogError::new(Recovery::Refused, format!("in {partition}, {error}")))?;
                    let letter = DeadLetter::read(&wire).filter(|letter| letter.topology == entry.name.as_str());
                    let Some(letter) = letter.filter(|_| wire.offset < end) else { continue };
                    match plan.fate_of(&letter, &entry.sizing, &storage) {
                        LetterFate::Deliver(_) => counts.redriven += 1,
                        LetterFate::Rebuilt => counts.rebuilt += 1,
                        LetterFate::Left(obstacle) => *counts.left.entry(obstacle).or_default() += 1,
                    }
                }
                from = chunk.next;
            }
        }
        Ok(counts)
    }

    /// Puts the request in the catalog, unless that has it or a later one.
    async fn record_request(&self, StartedRedrive { topology, topic, ends, .. }: &StartedRedrive) -> Result<()> {
        let redrives = self.redrives_of(topology);
        let mut when_done = redrives.clone();
        if let Some((topic, ends)) = &redrives.pending {
            when_done = when_done.passing(topic, ends);
        }
        if when_done.has_passed(topic, ends) {
            return Ok(());
        }
        self.write_redrives(Redrives { pending: Some((topic.clone(), ends.clone())), ..redrives }).await?;
        // The other instances read the catalog in a round.
        self.instance.update(|instance| instance.start_round());
        Ok(())
    }

    /// The catalog changes that keep those of `plans` which have never run from redriving letters that exist already. A
    /// purged topology of the same name wrote those, and the new one reads their records itself.
    pub(crate) async fn pass_letters_of_predecessors(&self, plans: &[Arc<Plan>]) -> Result<Vec<CatalogChange>> {
        let is_new = |name: &Name| self.catalog(|catalog| catalog.entry(name).is_none());
        let topics = plans.iter().filter_map(|plan| Some((plan.name(), plan.dead_letter_topic()?)));
        let new = topics.filter(|(name, _)| is_new(name));
        let changes = try_join_all(new.map(|(name, topic)| self.pass_letters(name, topic))).await?;
        let mut changes: Vec<_> = changes.into_iter().flatten().collect();
        if !changes.is_empty() {
            // If a topology still has no entry now, none of its tasks had run when the topic's ends were read.
            self.refresh_catalog().await?;
            changes.retain(|redrives| is_new(&redrives.topology));
        }
        Ok(changes.into_iter().map(|redrives| CatalogChange::Redrives(Arc::new(redrives))).collect())
    }

    /// The catalog change that keeps a topology which is being reset from redriving the letters of its earlier run.
    pub(crate) async fn pass_letters_at_reset(&self, entry: &TopologyEntry) -> Result<Option<CatalogChange>> {
        let description = self.catalog(|catalog| catalog.description(entry.layout).cloned());
        let Some(topic) = description.and_then(|it| it.logic.as_ref()?.dead_letters.clone()) else { return Ok(None) };
        Ok(self.pass_letters(&entry.name, &topic).await?.map(|redrives| CatalogChange::Redrives(Arc::new(redrives))))
    }

    /// The record that passes over all that `topic` holds now, if that changes anything.
    async fn pass_letters(&self, topology: &Name, topic: &Topic) -> Result<Option<Redrives>> {
        if !self.catalog(|catalog| catalog.format_level().redrives_dead_letters()) {
            return Ok(None);
        }
        let ends = match self.ends_of(topic).await {
            // A topic that is closed to this client fails the topology's tasks, which report that.
            Err(error) if error.recovery == Recovery::Refused => None,
            ends => ends?,
        };
        let redrives = self.redrives_of(topology);
        Ok(ends.filter(|ends| !redrives.has_passed(topic, ends)).map(|ends| redrives.passing(topic, &ends)))
    }

    /// `None` if there is no such topic.
    async fn ends_of(&self, topic: &Topic) -> Result<Option<DeadLetterOffsets>> {
        let info = match self.metadata.describe(vec![topic.clone()]).await {
            Err(error) if error.recovery == Recovery::MissingTopic => return Ok(None),
            infos => infos?.remove(0),
        };
        let partitions = (0..info.partitions).map(|index| Partition::new(topic, index)).collect();
        Ok(Some(DeadLetterOffsets {
            topic_id: info.id,
            offsets: self.source.offsets(partitions, Position::End).await?,
        }))
    }

    fn redrives_of(&self, topology: &Name) -> Redrives {
        let recorded = self.catalog(|catalog| catalog.redrives().get(topology).cloned());
        recorded.map_or_else(|| Redrives::none(topology), Arc::unwrap_or_clone)
    }

    async fn write_redrives(&self, redrives: Redrives) -> Result<()> {
        self.catalog.commit(&[CatalogChange::Redrives(Arc::new(redrives))], Vec::new(), None).await
    }
}
