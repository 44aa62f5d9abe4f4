//! Measures lag in the log itself, since a task that is slow, stopped or parked does not see its input grow.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until, timeout};

use super::Node;
use super::board::{Reader, Span, Watched};
use super::directory::start_position;
use anabranch_engine::definition::Start;
use anabranch_log::{Position, Result};
use anabranch_types::{Input, Offset, Partition, Topic, TopicId, TopicInfo};

/// With the time that a measurement takes, this keeps lag under 5 s old.
const MEASURE_EVERY: Duration = Duration::from_secs(2);
/// An open transaction holds up the reading of progress, which must not hold up that of the ends.
const PROGRESS_PATIENCE: Duration = Duration::from_secs(1);

pub async fn watch(node: &Node) {
    node.board.until(|board| board.is_ready().then_some(())).await;
    loop {
        let next = Instant::now() + MEASURE_EVERY;
        let watched = node.board.lock().watched();
        // While the log is away the last figures stay, and the tasks report the trouble.
        if let Ok(spans) = measure(node, watched).await {
            node.board.lock().measured(spans);
        }
        sleep_until(next).await;
    }
}

async fn measure(node: &Node, watched: Vec<Watched>) -> Result<BTreeMap<Reader, Vec<Span>>> {
    if watched.is_empty() {
        return Ok(BTreeMap::new());
    }
    let _ = timeout(PROGRESS_PATIENCE, node.progress.follow()).await;
    // A task that runs vouches for its topics. Those of the others may be missing, or have been made anew.
    let doubtful = watched.iter().filter(|watched| !watched.is_running).flat_map(|watched| topics_of(node, watched));
    let infos = describe(node, doubtful.map(|(topic, _)| topic).collect()).await?;
    let inputs: Vec<_> = watched.iter().map(|watched| partitions_of(node, watched, &infos)).collect();
    let all = Vec::from_iter(inputs.iter().flatten().cloned().collect::<BTreeSet<_>>());
    let ends = node.log.offsets(&all, Position::End).await?;
    let ends = all.iter().zip(ends).filter_map(|(partition, end)| Some((partition, end.ok()?))).collect();
    let spans = watched.iter().zip(&inputs).map(|(watched, inputs)| spans_of(node, watched, inputs, &ends, &infos));
    Ok(watched.iter().map(|watched| watched.reader.clone()).zip(join_all(spans).await).collect())
}

/// The topics that it reads, each with its number of partitions if the leader has fixed that.
fn topics_of(node: &Node, watched: &Watched) -> Vec<(Topic, Option<u32>)> {
    let Some(grant) = &watched.grant else {
        return watched
            .plan
            .iter()
            .flat_map(|plan| plan.layout().topics())
            .map(|topic| (topic.clone(), None))
            .collect();
    };
    // A parked task has no file, but its layout is in the catalog.
    let layout = node.catalog(|catalog| catalog.layout(grant.layout).cloned());
    let inputs = layout.iter().filter_map(|layout| layout.stages.get(&grant.id.stage)).flat_map(|stage| &stage.inputs);
    let topic = |input: &Input| match input {
        Input::Topic(topic) => Some((topic.clone(), grant.sizing.topics.get(topic).copied())),
        Input::Repartition(id) => Some((
            node.config.topics().repartition(&watched.topology, id),
            Some(grant.sizing.tasks_of(&grant.id.stage)),
        )),
        Input::Generator { .. } => None,
    };
    inputs.filter_map(topic).collect()
}

/// A task reads the partition with its own number, of each topic that has one.
fn partitions_of(node: &Node, watched: &Watched, infos: &BTreeMap<Topic, TopicInfo>) -> Vec<Partition> {
    let mut partitions = Vec::new();
    for (topic, count) in topics_of(node, watched) {
        let count = count.or_else(|| Some(infos.get(&topic)?.partitions)).unwrap_or(0);
        let indexes = match &watched.grant {
            Some(grant) => grant.id.partition..count.min(grant.id.partition + 1),
            None => 0..count,
        };
        partitions.extend(indexes.map(|index| Partition::new(&topic, index)));
    }
    partitions
}

async fn describe(node: &Node, topics: BTreeSet<Topic>) -> Result<BTreeMap<Topic, TopicInfo>> {
    let topics = Vec::from_iter(topics);
    let infos = if topics.is_empty() { Vec::new() } else { node.log.describe_topics(&topics).await? };
    Ok(topics.into_iter().zip(infos).filter_map(|(topic, info)| Some((topic, info.ok()?))).collect())
}

async fn spans_of(
    node: &Node,
    watched: &Watched,
    inputs: &[Partition],
    ends: &BTreeMap<&Partition, Offset>,
    infos: &BTreeMap<Topic, TopicInfo>,
) -> Vec<Span> {
    let mut spans = Vec::new();
    for (partition, progress) in
        inputs.iter().zip(node.progress.last_read(&watched.topology, inputs).unwrap_or_default())
    {
        let Some(&end) = ends.get(partition) else { continue };
        let ids = infos.get(&partition.topic).zip(progress.as_ref()).map(|(info, read)| [info.id, read.topic_id]);
        let is_made_anew = ids.is_some_and(|ids| ids[0] != ids[1] && !ids.contains(&TopicId::default()));
        let waiting = progress.iter().flat_map(|progress| &progress.waiting).map(|(_, count)| count).sum();
        let committed = match progress.filter(|_| !is_made_anew) {
            Some(progress) => Ok(progress.next),
            None => {
                let start = watched.plan.as_ref().and_then(|plan| plan.source_of(&partition.topic));
                let start = start.map_or(Start::Earliest, |source| source.start);
                node.directory.offset(partition, start_position(start)).await
            }
        };
        spans.extend(committed.ok().map(|committed| Span {
            partition: partition.clone(),
            committed,
            end,
            is_made_anew,
            waiting,
        }));
    }
    spans
}
