//! Measures lag in the log itself, since a task that is slow, stopped or parked does not see its input grow.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until, timeout};

use super::RuntimeContext;
use super::committed_offsets::mirror;
use super::instance_state::{LagOwner, LagSubject, OffsetRange};
use super::metadata::start_position;
use anabranch_engine::definition::Start;
use anabranch_log::{Fetch, Position, Recovery, Result};
use anabranch_types::{Input, Name, Offset, Partition, Topic, TopicId, TopicInfo};

/// With the time that a measurement takes, this keeps lag under 5 s old.
const MEASURE_EVERY: Duration = Duration::from_secs(2);
/// How long to wait for the progress topic. An open transaction blocks reading it, and must not block measuring the end
/// offsets.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(1);
/// How many backlogs are dated in one round. Each takes a fetch.
const MAX_DATED: usize = 16;

/// By topology.
type Offsets = BTreeMap<Name, Vec<(Partition, Offset)>>;

type Ranges = BTreeMap<LagOwner, Vec<OffsetRange>>;

/// Measures the lag of this instance's tasks at intervals, until the instance stops.
pub async fn watch(context: &RuntimeContext) {
    context.instance.until(|instance| instance.members.is_ready().then_some(())).await;
    let mut mirrored = BTreeMap::new();
    loop {
        let next = Instant::now() + MEASURE_EVERY;
        let subjects = context.instance.lock().lag_subjects();
        let parked = subjects.iter().filter(|subject| subject.plan.is_none());
        let parked = BTreeMap::from_iter(parked.map(|it| (it.reader.clone(), it.progress_name.clone())));
        // While the log is unreachable the last figures stay, and the tasks report the trouble.
        if let Ok((ranges, unanswered)) = measure(context, subjects).await {
            let offsets = committed_by_topology(&parked, &ranges);
            context.instance.lock().input_lags.replace(ranges, &unanswered);
            let _ = timeout(MEASURE_EVERY / 4, mirror_changes(context, offsets, &mut mirrored)).await;
            // Those that are not dated in time are tried again in the next round.
            let _ = timeout(MEASURE_EVERY / 2, date_backlogs(context)).await;
        }
        sleep_until(next).await;
    }
}

/// The committed offsets of `tasks`, each of which is given with the name of its progress.
fn committed_by_topology(tasks: &BTreeMap<LagOwner, Name>, ranges: &Ranges) -> Offsets {
    let mut offsets = Offsets::new();
    for (task, name) in tasks {
        let committed = ranges.get(task).into_iter().flatten().map(|range| (range.partition.clone(), range.committed));
        offsets.entry(name.clone()).or_default().extend(committed);
    }
    offsets
}

/// A commit is what mirrors a task's offsets for lag tools. Without this, they would see no lag in a task that has been
/// parked from its start.
async fn mirror_changes(context: &RuntimeContext, parked: Offsets, mirrored: &mut Offsets) {
    mirrored.retain(|name, offsets| parked.get(name) == Some(offsets));
    for (name, offsets) in parked {
        if !mirrored.contains_key(&name) && mirror(context, &name, &offsets).await.is_ok() {
            mirrored.insert(name, offsets);
        }
    }
}

/// Fetches the timestamp of the oldest record of each backlog that was there before its first measurement.
async fn date_backlogs(context: &RuntimeContext) {
    let undated = context.instance.lock().input_lags.undated(MAX_DATED);
    let date = async |(reader, partition, from): (LagOwner, Partition, Offset)| {
        let chunk = context.log.fetch(Fetch { partition: partition.clone(), from, max_bytes: 1, wait: false }).await;
        let time = chunk.ok().and_then(|chunk| Some(chunk.records().next()?.ok()?.timestamp)).filter(|time| *time > 0);
        let age = time.map_or(0, |time| context.clock.now().saturating_sub(time).max(0));
        context.instance.lock().input_lags.date(&reader, &partition, from, Duration::from_millis(age as u64));
    };
    join_all(undated.into_iter().map(date)).await;
}

/// Also gives the inputs that could not be measured, although their topics may exist.
async fn measure(
    context: &RuntimeContext,
    subjects: Vec<LagSubject>,
) -> Result<(Ranges, BTreeSet<(LagOwner, Partition)>)> {
    if subjects.is_empty() {
        return Ok(Default::default());
    }
    let _ = timeout(PROGRESS_TIMEOUT, context.progress.follow()).await;
    // A running task proves that its topics exist. The other tasks' topics may be missing or recreated.
    let doubtful =
        subjects.iter().filter(|subject| !subject.is_running).flat_map(|subject| topics_of(context, subject));
    let infos = describe(context, doubtful.map(|(topic, _)| topic).collect()).await?;
    let inputs: Vec<_> = subjects.iter().map(|subject| partitions_of(context, subject, &infos)).collect();
    let all = Vec::from_iter(inputs.iter().flatten().cloned().collect::<BTreeSet<_>>());
    let ends = context.log.offsets(&all, Position::End).await?;
    let is_gone = |end: &Result<Offset>| end.as_ref().is_err_and(|error| error.recovery == Recovery::MissingTopic);
    let gone =
        BTreeSet::from_iter(all.iter().zip(&ends).filter(|(_, end)| is_gone(end)).map(|(partition, _)| partition));
    let ends = all.iter().zip(ends).filter_map(|(partition, end)| Some((partition, end.ok()?))).collect();
    let ranges =
        subjects.iter().zip(&inputs).map(|(subject, inputs)| ranges_of(context, subject, inputs, &ends, &infos));
    let mut ranges = join_all(ranges).await;
    let running = subjects.iter().zip(&mut ranges).filter(|(subject, _)| subject.is_running);
    find_stable_ends(context, running.flat_map(|(_, ranges)| ranges).filter(|it| it.committed < it.end).collect())
        .await;

    let mut unanswered = BTreeSet::new();
    for ((subject, inputs), ranges) in subjects.iter().zip(&inputs).zip(&ranges) {
        let lacks = |input: &&Partition| !gone.contains(input) && ranges.iter().all(|range| range.partition != **input);
        unanswered.extend(inputs.iter().filter(lacks).map(|input| (subject.reader.clone(), input.clone())));
    }
    Ok((subjects.into_iter().map(|subject| subject.reader).zip(ranges).collect(), unanswered))
}

/// Lowers each `stable_end` to the start of the oldest open transaction, if the log tells it.
async fn find_stable_ends(context: &RuntimeContext, ranges: Vec<&mut OffsetRange>) {
    let partitions = Vec::from_iter(BTreeSet::from_iter(ranges.iter().map(|range| range.partition.clone())));
    if partitions.is_empty() {
        return;
    }
    let ends = context.log.offsets(&partitions, Position::Latest).await.unwrap_or_default();
    let ends = BTreeMap::from_iter(partitions.iter().zip(ends));
    for range in ranges {
        if let Some(Ok(end)) = ends.get(&range.partition) {
            range.stable_end = range.end.min(*end);
        }
    }
}

/// The topics that `subject` reads, each with its number of partitions if the leader has fixed that.
fn topics_of(context: &RuntimeContext, subject: &LagSubject) -> Vec<(Topic, Option<u32>)> {
    let Some(assigned) = &subject.assigned else {
        return subject
            .plan
            .iter()
            .flat_map(|plan| plan.layout().topics())
            .map(|topic| (topic.clone(), None))
            .collect();
    };
    // A parked task has no file, but its layout is in the catalog.
    let layout = context.catalog(|catalog| match subject.reader {
        LagOwner::Task(task) if assigned.duty.is_some() => catalog.layout_of(catalog.entry_at(task.topology)?),
        _ => catalog.layout(assigned.layout).cloned(),
    });
    let inputs =
        layout.iter().filter_map(|layout| layout.stages.get(&assigned.id.stage)).flat_map(|stage| &stage.inputs);
    let topic = |input: &Input| match input {
        Input::Topic(topic) => Some((topic.clone(), assigned.sizing.topics.get(topic).copied())),
        Input::Repartition(id) => Some((
            context.config.topics_in(&assigned.storage).repartition(id),
            Some(assigned.sizing.tasks_of(&assigned.id.stage)),
        )),
        Input::Generator { .. } => None,
    };
    inputs.filter_map(topic).collect()
}

/// A task reads the partition with its own number, of each topic that has one.
fn partitions_of(context: &RuntimeContext, subject: &LagSubject, infos: &BTreeMap<Topic, TopicInfo>) -> Vec<Partition> {
    let mut partitions = Vec::new();
    for (topic, count) in topics_of(context, subject) {
        let count = count.or_else(|| Some(infos.get(&topic)?.partitions)).unwrap_or(0);
        let indexes = match &subject.assigned {
            Some(assigned) => assigned.id.partition..count.min(assigned.id.partition + 1),
            None => 0..count,
        };
        partitions.extend(indexes.map(|index| Partition::new(&topic, index)));
    }
    partitions
}

async fn describe(context: &RuntimeContext, topics: BTreeSet<Topic>) -> Result<BTreeMap<Topic, TopicInfo>> {
    let topics = Vec::from_iter(topics);
    let infos = if topics.is_empty() { Vec::new() } else { context.log.describe_topics(&topics).await? };
    Ok(topics.into_iter().zip(infos).filter_map(|(topic, info)| Some((topic, info.ok()?))).collect())
}

/// For each input, the range from the committed offset to the end. Without valid progress, the range begins where the
/// source would start.
async fn ranges_of(
    context: &RuntimeContext,
    subject: &LagSubject,
    inputs: &[Partition],
    ends: &BTreeMap<&Partition, Offset>,
    infos: &BTreeMap<Topic, TopicInfo>,
) -> Vec<OffsetRange> {
    let mut ranges = Vec::new();
    for (partition, progress) in
        inputs.iter().zip(context.progress.last_read(&subject.progress_name, inputs).unwrap_or_default())
    {
        let Some(&end) = ends.get(partition) else { continue };
        let ids = infos.get(&partition.topic).zip(progress.as_ref()).map(|(info, read)| [info.id, read.topic_id]);
        let is_recreated = ids.is_some_and(|ids| ids[0] != ids[1] && !ids.contains(&TopicId::default()));
        let waiting = progress.iter().flat_map(|progress| &progress.waiting).map(|(_, count)| count).sum();
        let committed = match progress.filter(|_| !is_recreated) {
            Some(progress) => Ok(progress.next),
            None => {
                let start = subject.plan.as_ref().and_then(|plan| plan.source_of(&partition.topic));
                let start = start.map_or(Start::Earliest, |source| source.start);
                context.source.offset(partition, start_position(start)).await
            }
        };
        ranges.extend(committed.ok().map(|committed| OffsetRange {
            partition: partition.clone(),
            committed,
            end,
            stable_end: end,
            is_recreated,
            waiting,
            arrivals: Default::default(),
        }));
    }
    ranges
}
