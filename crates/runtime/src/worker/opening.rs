//! The requests that a task makes for its topics, its start offsets and its records.
//!
//! Each is retried for as long as the log is unreachable, so a task sees only errors that are its own.

use std::sync::Arc;

use super::jobs::Topics;
use super::rebuild;
use crate::RuntimeContext;
use crate::backoff::Backoff;
use crate::instance_state::DesiredTask;
use crate::metadata::{spec_of, start_position};
use crate::progress::first_read_key;
use crate::rebuild::follows;
use anabranch_coordination::ResetTo;
use anabranch_coordination::member::AssignedTask;
use anabranch_engine::definition::Start;
use anabranch_engine::task::{InputKind, StartPosition, TaskFailure, TaskInput};
use anabranch_log::{Fetch, LogError, Position, Recovery, Result, TopicKind, TopicSpec};
use anabranch_types::batch::Chunk;
use anabranch_types::{Duty, Input, Millis, Offset, Partition, Progress, Topic, TopicInfo};

const READING: &str = "read from the log";

/// Where a task restores and resumes from. For an active task, this is read when no other worker can commit for it any
/// more.
pub struct StartOffsets {
    /// Where each changelog starts and ends.
    pub changelogs: Vec<(Offset, Offset)>,
    /// A wall-clock time from just before the changelog offsets were requested.
    pub time: Millis,
    /// One per input, for an active task.
    pub resumes: Option<Vec<StartPosition>>,
}

/// The topics of a task: those that must exist, and those that are created if need be.
pub fn topics_of(
    runtime: &RuntimeContext,
    desired: &DesiredTask,
) -> std::result::Result<(Vec<Topic>, Vec<TopicSpec>), TaskFailure> {
    let (id, sizing) = (&desired.assigned.id, &desired.assigned.sizing);
    let names = runtime.config.topics_in(&desired.assigned.storage);
    let (plan, duty) = (rebuild::plan_of(desired)?, desired.assigned.duty.as_ref());
    let (layout, tasks) = (plan.layout(), sizing.tasks_of(&id.stage));
    let Some(stage) = layout.stages.get(&id.stage) else { return Ok(Default::default()) };
    let changelog = |step| TopicSpec::new(names.changelog(step), tasks, TopicKind::Changelog);
    let repartition = |step| {
        TopicSpec::new(
            names.repartition(step),
            layout.reader_of(step).map_or(1, |reader| sizing.tasks_of(reader)),
            TopicKind::Repartition,
        )
    };
    let outputs = plan.outputs(&id.stage).map(|output| spec_of(output, tasks));
    let internal = stage.state.keys().map(changelog).chain(stage.repartitions().chain(&stage.feeds).map(repartition));
    let staging = duty.into_iter().flat_map(|duty| plan.staging_topics(&id.stage, duty, &names.internal));
    let staging = staging.map(|(topic, partitions)| TopicSpec::new(topic, partitions, TopicKind::Repartition));
    let sources = stage.inputs.iter().filter_map(Input::topic);
    let sources = sources.filter(|topic| duty.is_none_or(|duty| duty.needs_input(topic))).cloned();
    Ok((sources.collect(), internal.chain(outputs).chain(staging).collect()))
}

/// Describes the `sources`, and creates those of the `made` topics that are missing.
pub async fn describe(runtime: Arc<RuntimeContext>, sources: Vec<Topic>, made: Vec<TopicSpec>) -> Result<Topics> {
    let names: Vec<_> = sources.iter().chain(made.iter().map(|spec| &spec.topic)).cloned().collect();
    let ask = || async {
        tokio::try_join!(runtime.metadata.describe(sources.clone()), runtime.metadata.ensure(made.clone()))
    };
    let (found, ensured) = with_retries(&runtime, ask).await?;
    Ok(names.into_iter().zip(found.into_iter().chain(ensured)).collect())
}

/// Describes a topic that need not exist.
pub async fn probe(runtime: Arc<RuntimeContext>, topic: Topic) -> Result<Option<TopicInfo>> {
    match with_retries(&runtime, || runtime.metadata.describe(vec![topic.clone()])).await {
        Err(error) if error.recovery == Recovery::MissingTopic => Ok(None),
        described => described.map(|mut infos| infos.pop()),
    }
}

/// Finds a task's start offsets. `inputs` is given only for an active task. With `skips_gaps`, the task passes over
/// input that has expired unread.
pub async fn locate(
    runtime: Arc<RuntimeContext>,
    desired: DesiredTask,
    changelogs: Vec<Partition>,
    inputs: Option<Vec<TaskInput>>,
    skips_gaps: bool,
) -> Result<StartOffsets> {
    let ask = || async {
        let resumes = match &inputs {
            Some(inputs) => Some(resumes(&runtime, &desired, inputs, skips_gaps).await?),
            None => None,
        };
        // A commit's markers reach the partitions one by one, so each changelog is read to its own high watermark.
        let time = runtime.clock.now();
        let offsets = |at| runtime.source.offsets(changelogs.clone(), at);
        let (starts, ends) = tokio::try_join!(offsets(Position::Earliest), offsets(Position::End))?;
        Ok(StartOffsets { changelogs: starts.into_iter().zip(ends).collect(), time, resumes })
    };
    with_retries(&runtime, ask).await
}

async fn resumes(
    runtime: &RuntimeContext,
    desired: &DesiredTask,
    inputs: &[TaskInput],
    skips_gaps: bool,
) -> Result<Vec<StartPosition>> {
    let partitions: Vec<_> = inputs.iter().map(|input| input.partition.clone()).collect();
    let committed = runtime.progress.read(&desired.assigned.progress_name, &partitions).await?;
    let mut resumes = Vec::new();
    for (input, progress) in inputs.iter().zip(committed) {
        let offset = |at| runtime.source.offset(&input.partition, at);
        resumes.push(match (progress.filter(|progress| input.goes_on_from(progress)), input.kind) {
            (None, InputKind::Generator) => StartPosition::Fresh(Offset(0)),
            (None, InputKind::Topic) if follows(&desired.assigned) => {
                StartPosition::Fresh(start_of_replay(runtime, &desired.assigned, input, skips_gaps).await?)
            }
            (None, _) => StartPosition::Fresh(offset(start_of(input, desired.assigned.start)).await?),
            (Some(progress), InputKind::Topic | InputKind::Repartition) if skips_gaps => {
                StartPosition::Committed(Progress {
                    next: progress.next.max(offset(Position::Earliest).await?),
                    ..progress
                })
            }
            (Some(progress), _) => StartPosition::Committed(progress),
        });
    }
    Ok(resumes)
}

/// B1: where a rebuild begins to read a source. That is the source's own `start`, whatever a reset has done since.
async fn start_of_replay(
    runtime: &RuntimeContext,
    task: &AssignedTask,
    input: &TaskInput,
    skips_gaps: bool,
) -> Result<Offset> {
    let offset = |at| runtime.source.offset(&input.partition, at);
    let keys = [input.partition.clone(), first_read_key(&input.partition)];
    let [Some(running), first] = &runtime.progress.read(&task.id.topology, &keys).await?[..] else {
        return offset(start_position(input.start)).await;
    };
    let (first, earliest) = (first.as_ref().map_or(Offset(0), |first| first.next), offset(Position::Earliest).await?);
    // `latest` means the time at which the running version began to read.
    let start = match input.start {
        Start::Latest => first.max(earliest),
        start => offset(start_position(start)).await?,
    };

    // B3: the edit was judged with all of this input there. If some has expired since, the task must fail on the gap,
    // or it would replace the state with less. Compaction alone removes only rows that later ones have replaced.
    let candidate = task.duty.as_ref().filter(|duty| duty.duty == Duty::Candidate);
    let needs_all = candidate.is_some_and(|duty| !duty.scope.is_forced && duty.scope.partial.is_empty());
    let has_expired = needs_all && !skips_gaps && start == earliest && first < earliest.min(running.next);
    if has_expired && !runtime.topic_info(&input.partition.topic).await?.is_some_and(|info| info.rules.needs_key) {
        return Ok(first);
    }
    Ok(start)
}

/// Where an input with no progress begins. A reset's position applies to event sources, and not to tables or
/// repartition topics.
fn start_of(input: &TaskInput, reset: Option<ResetTo>) -> Position {
    let reset = reset.filter(|_| input.kind == InputKind::Topic && input.table.is_none());
    reset.map_or(start_position(input.start), Into::into)
}

pub async fn fetch(runtime: Arc<RuntimeContext>, request: Fetch) -> Result<Chunk> {
    // A retry that waited for records would not show that the log is back.
    let mut wait = request.wait;
    with_retries(&runtime, || runtime.source.fetch(Fetch { wait: std::mem::take(&mut wait), ..request.clone() })).await
}

/// F6: like [`fetch`], with a message for the user if the offset is out of range. The error stays `OutOfRange` only for
/// input that has expired, since only that can be skipped.
pub async fn fetch_input(runtime: Arc<RuntimeContext>, request: Fetch) -> Result<Chunk> {
    let (partition, from) = (request.partition.clone(), request.from);
    let error = match fetch(runtime.clone(), request).await {
        Err(error) if error.recovery == Recovery::OutOfRange => error,
        fetched => return fetched,
    };
    let message = match runtime.source.offset(&partition, Position::Earliest).await? {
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

/// Retries while the log is unreachable. That is reported as a trouble of the instance, and does not fail the task.
async fn with_retries<T, F: Future<Output = Result<T>>>(
    runtime: &RuntimeContext,
    mut attempt: impl FnMut() -> F,
) -> Result<T> {
    let (mut retries, mut backoff) = (runtime.event_log.track_retries(READING), Backoff::default());
    loop {
        match attempt().await {
            Err(error) if error.recovery == Recovery::Retry => retries.fail(error),
            outcome => {
                retries.succeed();
                return outcome;
            }
        }
        backoff.wait().await;
    }
}
