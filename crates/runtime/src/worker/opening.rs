//! What a task must find out from the log: its topics, where it stands in them, and their records.

use std::sync::Arc;

use super::jobs::Topics;
use crate::Node;
use crate::backoff::Backoff;
use crate::board::Order;
use crate::directory::{spec_of, start_position};
use anabranch_coordination::ResetTo;
use anabranch_engine::task::{InputKind, Resume, TaskInput};
use anabranch_log::{Fetch, LogError, Position, Recovery, Result, TopicKind, TopicSpec};
use anabranch_types::batch::Chunk;
use anabranch_types::{Input, Millis, Offset, Partition, Progress, Topic, TopicInfo};

const READING: &str = "read from the log";

/// Where a task stands, as of a moment when no other worker could commit for it any more.
pub struct Bearings {
    /// Where each changelog starts and ends.
    pub changelogs: Vec<(Offset, Offset)>,
    /// A time before they were asked for.
    pub time: Millis,
    /// One per input, for an active task.
    pub resumes: Option<Vec<Resume>>,
}

/// The topics of a task: those that must exist, and those that are created if need be.
pub fn topics_of(node: &Node, order: &Order) -> (Vec<Topic>, Vec<TopicSpec>) {
    let (id, sizing, names) = (&order.grant.id, &order.grant.sizing, node.config.topics());
    let (layout, tasks) = (order.plan.layout(), sizing.tasks_of(&id.stage));
    let Some(stage) = layout.stages.get(&id.stage) else { return Default::default() };
    let changelog = |step| TopicSpec::new(names.changelog(&id.topology, step), tasks, TopicKind::Changelog);
    let repartition = |step| {
        TopicSpec::new(
            names.repartition(&id.topology, step),
            layout.reader_of(step).map_or(1, |reader| sizing.tasks_of(reader)),
            TopicKind::Repartition,
        )
    };
    let outputs = order.plan.outputs(&id.stage).map(|output| spec_of(output, tasks));
    let internal = stage.state.keys().map(changelog).chain(stage.repartitions().chain(&stage.feeds).map(repartition));
    let sources = stage.inputs.iter().filter_map(Input::topic).cloned();
    (sources.collect(), internal.chain(outputs).collect())
}

pub async fn describe(node: Arc<Node>, sources: Vec<Topic>, made: Vec<TopicSpec>) -> Result<Topics> {
    let names: Vec<_> = sources.iter().chain(made.iter().map(|spec| &spec.topic)).cloned().collect();
    let ask =
        || async { tokio::try_join!(node.directory.describe(sources.clone()), node.directory.ensure(made.clone())) };
    let (found, ensured) = patiently(&node, ask).await?;
    Ok(names.into_iter().zip(found.into_iter().chain(ensured)).collect())
}

/// Describes a topic that need not exist.
pub async fn probe(node: Arc<Node>, topic: Topic) -> Result<Option<TopicInfo>> {
    match patiently(&node, || node.directory.describe(vec![topic.clone()])).await {
        Err(error) if error.recovery == Recovery::MissingTopic => Ok(None),
        described => described.map(|mut infos| infos.pop()),
    }
}

/// With `inputs`, the task is to be active. With `skips_gaps`, it passes over input that has expired unread.
pub async fn locate(
    node: Arc<Node>,
    order: Order,
    changelogs: Vec<Partition>,
    inputs: Option<Vec<TaskInput>>,
    skips_gaps: bool,
) -> Result<Bearings> {
    let ask = || async {
        let resumes = match &inputs {
            Some(inputs) => Some(resumes(&node, &order, inputs, skips_gaps).await?),
            None => None,
        };
        // Markers reach partitions one by one, so each changelog is read to its own end.
        let time = node.clock.now();
        let offsets = |at| node.directory.offsets(changelogs.clone(), at);
        let (starts, ends) = tokio::try_join!(offsets(Position::Earliest), offsets(Position::End))?;
        Ok(Bearings { changelogs: starts.into_iter().zip(ends).collect(), time, resumes })
    };
    patiently(&node, ask).await
}

async fn resumes(node: &Node, order: &Order, inputs: &[TaskInput], skips_gaps: bool) -> Result<Vec<Resume>> {
    let partitions: Vec<_> = inputs.iter().map(|input| input.partition.clone()).collect();
    let committed = node.progress.read(&order.grant.id.topology, &partitions).await?;
    let mut resumes = Vec::new();
    for (input, progress) in inputs.iter().zip(committed) {
        let offset = |at| node.directory.offset(&input.partition, at);
        resumes.push(match (progress.filter(|progress| input.goes_on_from(progress)), input.kind) {
            (None, InputKind::Generator) => Resume::Fresh(Offset(0)),
            (None, _) => Resume::Fresh(offset(start_of(input, order.grant.start)).await?),
            (Some(progress), InputKind::Topic | InputKind::Repartition) if skips_gaps => {
                Resume::Committed(Progress { next: progress.next.max(offset(Position::Earliest).await?), ..progress })
            }
            (Some(progress), _) => Resume::Committed(progress),
        });
    }
    Ok(resumes)
}

fn start_of(input: &TaskInput, reset: Option<ResetTo>) -> Position {
    let reset = reset.filter(|_| input.kind == InputKind::Topic && input.table.is_none());
    reset.map_or(start_position(input.start), Into::into)
}

pub async fn fetch(node: Arc<Node>, request: Fetch) -> Result<Chunk> {
    // A retry that waited for records would not show that the log is back.
    let mut wait = request.wait;
    patiently(&node, || node.log.fetch(Fetch { wait: std::mem::take(&mut wait), ..request.clone() })).await
}

/// Like [`fetch`], with a message for the user if the offset is gone. Only input that expired stays out of range.
pub async fn fetch_input(node: Arc<Node>, request: Fetch) -> Result<Chunk> {
    let (partition, from) = (request.partition.clone(), request.from);
    let error = match fetch(node.clone(), request).await {
        Err(error) if error.recovery == Recovery::OutOfRange => error,
        fetched => return fetched,
    };
    let message = match node.directory.offset(&partition, Position::Earliest).await? {
        start if start > from => format!(
            "{partition} now starts at offset {start}, and the records from offset {from} were deleted unread; \
             `anabranch skip` goes on without them"
        ),
        _ => {
            let cause = format!("{partition} ends before offset {from}, which was already read");
            return Err(LogError::new(Recovery::Refused, format!("{cause}; `anabranch reset` reads it anew")));
        }
    };
    Err(LogError { message, ..error })
}

/// A log that is away is the instance's trouble, not the task's.
async fn patiently<T, F: Future<Output = Result<T>>>(node: &Node, mut attempt: impl FnMut() -> F) -> Result<T> {
    let (mut effort, mut backoff) = (node.journal.effort(READING), Backoff::default());
    loop {
        match attempt().await {
            Err(error) if error.recovery == Recovery::Retry => effort.fail(error),
            outcome => {
                effort.succeed();
                return outcome;
            }
        }
        backoff.wait().await;
    }
}
