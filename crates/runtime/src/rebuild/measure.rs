//! Finds out from the log what the present phase of a rebuild has left to do.
//!
//! Progress is always read before the ends of topics, so that the ends include every record that was committed with it.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::version::Version;
use crate::RuntimeContext;
use crate::progress::ProgressMap;
use crate::unread::has_records;
use anabranch_coordination::{Phase, Rebuild, TopologyEntry};
use anabranch_engine::task::Switch;
use anabranch_log::{Position, Recovery, Result};
use anabranch_types::{Duty, Name, Offset, Partition, PublishCounts, RowScan};

/// A reader that is further than this from its goal has not reached it. One that is nearer may lack only the markers
/// of transactions, and it takes a fetch to tell.
const MAX_MARKER_OFFSETS: u64 = 64;

/// An offset that the tasks whose progress has the name `reader` are to reach.
#[derive(Clone)]
pub struct Goal {
    reader: Name,
    partition: Partition,
    offset: Offset,
}

/// What one look at the log has found.
pub struct Measurement {
    /// The goals that were measured against.
    pub goals: Arc<[Goal]>,
    pub outstanding: Outstanding,
    /// What keeps the phase from ending, apart from the goals.
    pub obstacle: Option<String>,
    /// The share of the phase's work that is done.
    pub done: f64,
    pub counts: PublishCounts,
}

/// Where the unfinished work stands. It changes for as long as any of that work makes progress.
#[derive(Default, PartialEq)]
pub struct Outstanding {
    /// The goals that have not been reached, each with where its reader stands.
    pub unread: Vec<(Partition, Offset)>,
    /// The scans of stored rows that have begun and not finished.
    pub scans: Vec<RowScan>,
    /// Where else the tasks stand, in a phase in which no new input arrives.
    pub offsets: Vec<Offset>,
}

/// The versions that take part in a rebuild, with what each has committed.
struct Versions {
    own: Version,
    candidate: Option<Version>,
    witness: Option<Version>,
    publisher: Option<Version>,
}

/// Measures against the `goals` of an earlier measurement, or else sets new ones.
pub async fn measure(
    context: &RuntimeContext,
    entry: &TopologyEntry,
    rebuild: &Rebuild,
    goals: Option<Arc<[Goal]>>,
) -> Result<Measurement> {
    let (own, candidate, witness, publisher) = tokio::try_join!(
        Version::read(context, entry),
        Version::read_any(context, rebuild.candidate.as_deref()),
        Version::read_any(context, rebuild.witness.as_deref().filter(|_| !rebuild.is_old_lost)),
        Version::read_any(context, rebuild.publisher.as_deref()),
    )?;
    let versions = Versions { own, candidate, witness, publisher };
    let mut measured = Measurement {
        goals: Vec::new().into(),
        outstanding: Outstanding::default(),
        obstacle: rebuild.lacks_publisher().then(|| "the partitions of its outputs are not known".to_owned()),
        done: 0.0,
        counts: PublishCounts::default(),
    };
    for progress in versions.publisher.iter().flat_map(|publisher| publisher.progress.values()) {
        measured.counts += progress.published();
    }

    match rebuild.phase {
        Phase::Building => {
            let latest = versions.goals_of_build(context, rebuild).await?;
            measured.done = versions.share_of(&latest);
            measured.goals = goals.unwrap_or_else(|| latest.into());
            measured.await_staged_rows(&versions, rebuild);
        }
        Phase::Switching | Phase::Closing => {
            measured.await_staged_rows(&versions, rebuild);
            measured.outstanding.offsets = versions.followers().chain([&versions.own]).flat_map(offsets_of).collect();
            let misaligned = versions.misalignment(context, rebuild).await?;
            (measured.obstacle, measured.done) = (misaligned.or(measured.obstacle), 1.0);
        }
        Phase::Rederiving => {
            measured.done = measured.await_scans(&versions.own, rebuild, Duty::Rederive);
            measured.await_drain(context, &versions.own).await?;
        }
        Phase::Publishing => {
            if let Some(publisher) = &versions.publisher {
                measured.done = measured.await_scans(publisher, rebuild, Duty::Publish);
                // The output pauses in the next phase, for as long as the publisher then lags.
                measured.goals = match goals {
                    Some(goals) => goals,
                    None => ends_as_goals(context, publisher, publisher.repartitions()).await?.into(),
                };
            }
        }
        Phase::Retiring => {
            measured.done = 1.0;
            if let Some(publisher) = &versions.publisher {
                measured.await_drain(context, publisher).await?;
            }
        }
    }
    let progress_of = |reader: &Name| Some(&versions.named(reader)?.progress);
    measured.outstanding.unread = unreached(context, &measured.goals, progress_of).await?;
    Ok(measured)
}

impl Measurement {
    /// B6, B7: the difference is right only once the publisher can have every new row and every claim.
    fn await_staged_rows(&mut self, versions: &Versions, rebuild: &Rebuild) {
        let needs_publisher = rebuild.scope.needs_publisher();
        if let Some(candidate) = versions.candidate.as_ref().filter(|_| needs_publisher) {
            self.await_scans(candidate, rebuild, Duty::Candidate);
        }
        // B9: a task claims its rows only once the new version has been tried on them.
        if (needs_publisher || !rebuild.scope.rescanned.is_empty()) && !rebuild.is_old_lost {
            self.await_scans(&versions.own, rebuild, Duty::Claim);
        }
    }

    /// Keeps the phase from ending until each task of `version` has scanned its rows. Returns the share that have.
    fn await_scans(&mut self, version: &Version, rebuild: &Rebuild, duty: Duty) -> f64 {
        let (mut finished, mut all) = (0_u32, 0_u32);
        for (task, inputs) in version.tasks() {
            let progress = || inputs.iter().filter_map(|input| version.progress.get(input));
            all += 1;
            if progress().any(|progress| progress.has_scanned(&rebuild.build, duty)) {
                finished += 1;
            } else {
                self.outstanding.scans.extend(progress().filter_map(|progress| progress.scan.as_deref().cloned()));
                self.obstacle.get_or_insert_with(|| format!("task {task} has not gone through its rows"));
            }
        }
        f64::from(finished) / f64::from(all.max(1))
    }

    /// Keeps the phase from ending until `version` has read its repartition topics to their present ends.
    async fn await_drain(&mut self, context: &RuntimeContext, version: &Version) -> Result<()> {
        let ends = ends_as_goals(context, version, version.repartitions()).await?;
        let unread = unreached(context, &ends, |_| Some(&version.progress)).await?;
        if let Some((partition, _)) = unread.first() {
            self.obstacle.get_or_insert_with(|| format!("{partition} is not being read"));
        }
        self.outstanding.offsets = offsets_of(version).collect();
        Ok(())
    }
}

impl Versions {
    fn followers(&self) -> impl Iterator<Item = &Version> {
        self.candidate.iter().chain(&self.witness)
    }

    fn named(&self, name: &Name) -> Option<&Version> {
        self.followers().chain(&self.publisher).find(|version| version.name == *name)
    }

    /// Where the tasks beside the topology would stand if they had caught up now.
    async fn goals_of_build(&self, context: &RuntimeContext, rebuild: &Rebuild) -> Result<Vec<Goal>> {
        let (mut goals, followed) = (Vec::new(), self.own.sources());
        let new = context.catalog(|catalog| catalog.description(rebuild.layout).cloned());
        let followers = [
            (&self.candidate, new.as_deref(), &rebuild.scope.rebuilt),
            (&self.witness, rebuild.old.as_deref(), &rebuild.scope.witnessed),
        ];
        for (version, description, steps) in followers {
            let Some(version) = version else { continue };
            // A follower never reads an input that leads to none of its steps. If a description of release 0.1.0 hides
            // which those are, only the switch waits for the follower.
            let needed = description.map(|description| version.topics_before(steps, description)).unwrap_or_default();
            let is_needed = |partition: &Partition| needed.contains(&partition.topic);
            for partition in version.sources().into_iter().filter(|at| is_needed(at) && followed.contains(at)) {
                let offset = self.own.progress.get(&partition).map(|progress| progress.next);
                goals.extend(offset.map(|offset| Goal { reader: version.name.clone(), partition, offset }));
            }
            goals.extend(ends_as_goals(context, version, version.repartitions().into_iter().filter(is_needed)).await?);
        }
        if let Some(publisher) = &self.publisher {
            let inputs = publisher.sources().into_iter().chain(publisher.repartitions());
            goals.extend(ends_as_goals(context, publisher, inputs).await?);
        }
        Ok(goals)
    }

    /// The share of the way to `goals` that their readers have come.
    fn share_of(&self, goals: &[Goal]) -> f64 {
        // The offsets read, and all offsets.
        let [mut sources, mut repartitions, mut compared] = [(0, 0); 3];
        for Goal { reader, partition, offset } in goals {
            let Some(reader) = self.named(reader) else { continue };
            let (read, all) = match self.publisher.as_ref().is_some_and(|publisher| publisher.name == reader.name) {
                true => &mut compared,
                false if reader.sizing.topics.contains_key(&partition.topic) => &mut sources,
                false => &mut repartitions,
            };
            let first = reader.first_offset(partition);
            *read += reader.progress.get(partition).map_or(0, |progress| first.distance_to(progress.next.min(*offset)));
            *all += first.distance_to(*offset);
        }
        let share = |(read, all): (u64, u64)| if all == 0 { 1.0 } else { read as f64 / all as f64 };
        // The repartition topics hold only what came of the part of the sources that has been read.
        f64::min(share(sources) * share(repartitions), share(compared))
    }

    /// B5: why the switch cannot be made at the offsets that are committed, if it cannot.
    async fn misalignment(&self, context: &RuntimeContext, rebuild: &Rebuild) -> Result<Option<String>> {
        let new_layout = context.catalog(|catalog| catalog.layout(rebuild.layout).cloned());
        let Some(new_layout) = new_layout else { return Ok(Some("the catalog lacks the new layout".to_owned())) };
        let (scope, old_description) = (&*rebuild.scope, rebuild.old.as_deref());
        let mut switch = Switch { scope, old_description, old: self.own.as_progress(), new_layout: &new_layout };

        // Only a partition with records left is given an end. The markers of transactions do not count.
        let mut ends: BTreeMap<_, _> = switch.to_drain().into_iter().map(|partition| (partition, Offset(0))).collect();
        let mut without_queues;
        if rebuild.is_old_lost {
            // B8: nothing can drain the old version, so the switch is at its last commit.
            without_queues = self.own.progress.clone();
            without_queues.values_mut().for_each(|progress| progress.waiting.clear());
            switch.old.progress = &without_queues;
        } else {
            let goals = ends_as_goals(context, &self.own, switch.to_drain()).await?;
            let unread = unreached(context, &goals, |_| Some(&self.own.progress)).await?;
            ends.extend(unread.into_iter().map(|(partition, next)| (partition, next.next())));
        }
        let followers: Vec<_> = self.followers().map(Version::as_progress).collect();
        Ok(switch.check_aligned(&followers, &ends).err())
    }
}

fn offsets_of(version: &Version) -> impl Iterator<Item = Offset> {
    version.progress.values().map(|progress| progress.next)
}

/// The present ends of `partitions`. A topic that does not exist yet holds nothing.
async fn ends_as_goals(
    context: &RuntimeContext,
    reader: &Version,
    partitions: impl IntoIterator<Item = Partition>,
) -> Result<Vec<Goal>> {
    let (partitions, mut goals) = (Vec::from_iter(partitions), Vec::new());
    let ends = if partitions.is_empty() { Vec::new() } else { context.log.offsets(&partitions, Position::End).await? };
    for (partition, end) in partitions.into_iter().zip(ends) {
        match end {
            Err(error) if error.recovery == Recovery::MissingTopic => {}
            end => goals.push(Goal { reader: reader.name.clone(), partition, offset: end? }),
        }
    }
    Ok(goals)
}

/// The partitions that still have records before their goal, each with where its reader stands.
async fn unreached<'a>(
    context: &RuntimeContext,
    goals: &[Goal],
    progress_of: impl Fn(&Name) -> Option<&'a ProgressMap>,
) -> Result<Vec<(Partition, Offset)>> {
    let mut checks = Vec::new();
    for Goal { reader, partition, offset } in goals {
        let Some(progress) = progress_of(reader) else { continue };
        let next = progress.get(partition).map(|progress| progress.next);
        checks.push(async move {
            let from = match next {
                Some(next) => next,
                None => context.source.offset(partition, Position::Earliest).await?,
            };
            if next.is_some() && from.distance_to(*offset) > MAX_MARKER_OFFSETS {
                return Ok(Some((partition.clone(), from)));
            }
            let is_unread = match has_records(context, partition, from, *offset).await {
                // Either the reader has gone on and trimmed the topic, or the input has expired and its task says so.
                Err(error) if error.recovery == Recovery::OutOfRange => true,
                is_unread => is_unread?,
            };
            Result::Ok(is_unread.then(|| (partition.clone(), from)))
        });
    }
    Ok(try_join_all(checks).await?.into_iter().flatten().collect())
}
