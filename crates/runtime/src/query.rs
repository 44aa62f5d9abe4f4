//! Interactive queries: finds the tasks that keep a step's state, and has their workers read it between two slices of
//! work.
//!
//! This module reads only the copies on this instance. Asking other instances is up to the caller.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::task::block_in_place;
use tokio::time::{Duration, timeout};

use super::RuntimeContext;
use anabranch_coordination::TaskKey;
use anabranch_engine::definition::wording::unknown;
use anabranch_engine::operator::rows::{Page, Selection, group_of};
use anabranch_engine::plan::{Plan, ReplicatedTable};
use anabranch_types::partition_for;
use anabranch_types::{Layout, Name, ProcessId, Sizing, StateSignature, Topic};

const MAX_WAITING: usize = 1024;
/// How long a query waits. A worker that takes longer may be stuck, and the caller can try another copy.
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_millis(10);

/// One partition of a step's state.
pub struct StateLocation {
    task: TaskKey,
    step: Name,
    pub partition: u32,
    /// The process that the target assignment has for the task.
    pub target: Option<ProcessId>,
}

/// Why a query has no result.
pub enum QueryError {
    Unknown(String),
    /// This instance has no copy that may answer.
    Elsewhere(String),
    Unreadable(String),
}

/// A page, and whether it is from a copy that is not running as the active one and so may be stale.
pub type Answer = Result<(Page, bool), QueryError>;

/// A query of one task's state, which the task's worker answers.
pub struct QueryRequest {
    pub task: TaskKey,
    pub step: Name,
    pub selection: Selection,
    pub allows_stale: bool,
    pub reply: oneshot::Sender<Answer>,
}

/// The queries that wait for one worker.
#[derive(Default)]
pub struct QueryQueue {
    waiting: Mutex<VecDeque<QueryRequest>>,
    wakeup: Notify,
}

impl QueryQueue {
    /// Waits until a query may be in the queue. Cancel-safe.
    pub async fn arrived(&self) {
        if self.waiting.lock().is_empty() {
            self.wakeup.notified().await;
        }
    }

    pub fn take(&self) -> Option<QueryRequest> {
        self.waiting.lock().pop_front()
    }
}

impl RuntimeContext {
    /// The partitions of the step or table `id` that may hold `key`.
    pub fn locate(&self, topology: &str, id: &str, key: Option<&str>) -> Result<Vec<StateLocation>, QueryError> {
        self.catalog(|catalog| {
            let found = catalog.entry(&Name::new(topology)).and_then(|entry| Some((entry, catalog.running(entry)?)));
            let absent = || QueryError::Unknown(format!("there is no topology `{}`", topology.escape_debug()));
            let (entry, running) = found.ok_or_else(absent)?;
            let (stage, stage_name, step, signature) = find_state(running.layout, id)?;
            let tasks = running.sizing.tasks_of(stage_name);
            let spread = hash_partitions_of(signature, tasks, running.sizing);
            // If the key's partition can be computed, only that partition is asked. Otherwise all are.
            let home =
                key.filter(|key| group_of(key).is_none()).zip(spread).map(|(key, n)| partition_for(key.as_bytes(), n));
            let location = |partition: u32| {
                let task = entry.key(stage, partition as usize);
                let target = entry.placement(task).map(|placement| placement.active.process);
                StateLocation { task, step: step.clone(), partition, target }
            };
            Ok(home.map_or(0..tasks, |home| home..home + 1).map(location).collect())
        })
    }

    /// Reads the table `id`, if every instance holds it whole. A global table that no task uses is loaded for the
    /// query.
    pub async fn read_whole(
        &self,
        plan: &std::sync::Arc<Plan>,
        id: &str,
        selection: &Selection,
    ) -> Option<Result<Page, QueryError>> {
        // B4: until a rebuild switches, the version that runs answers.
        let running = {
            let members = &self.instance.lock().members;
            let entry = members.entries().get(plan.name()).filter(|entry| entry.rebuild.is_some());
            entry.and_then(|entry| Some(members.registry().version(&entry.name, entry.layout)?.plan.clone()))
        };
        let plan = running.as_ref().unwrap_or(plan).at_level(self.upgrade.level()).ok()?;
        let table = match plan.shared(&Name::new(id))? {
            ReplicatedTable::File(table, _) => return Some(Ok(block_in_place(|| table.pick(selection)))),
            ReplicatedTable::Global { index, .. } => self.globals.get(&plan.globals()[*index]),
        };
        let loaded = timeout(QUERY_TIMEOUT, async {
            while !table.is_loaded() {
                tokio::time::sleep(POLL_EVERY).await;
            }
        });
        let loading = |_| QueryError::Elsewhere(format!("the table `{id}` is still being loaded"));
        Some(loaded.await.map(|()| block_in_place(|| table.pick(selection))).map_err(loading))
    }

    /// Reads from the copy on this instance.
    pub async fn read(&self, location: &StateLocation, selection: Selection, allows_stale: bool) -> Answer {
        let elsewhere = |reason: &str| QueryError::Elsewhere(reason.to_owned());
        let worker = self.instance.lock().worker_with(location.task);
        let queue = &self.query_queues[worker.ok_or_else(|| elsewhere("its task is not open on any instance"))?];
        let (reply, answer) = oneshot::channel();
        {
            let mut waiting = queue.waiting.lock();
            if waiting.len() >= MAX_WAITING {
                return Err(elsewhere("too many queries wait for its worker"));
            }
            waiting.push_back(QueryRequest {
                task: location.task,
                step: location.step.clone(),
                selection,
                allows_stale,
                reply,
            });
        }
        queue.wakeup.notify_one();
        let answer = timeout(QUERY_TIMEOUT, answer).await.ok().and_then(Result::ok);
        answer.unwrap_or_else(|| Err(elsewhere("its worker does not answer")))
    }
}

/// The stage's position and name, and the state's id and signature.
fn find_state<'a>(layout: &'a Layout, id: &str) -> Result<(usize, &'a Name, &'a Name, &'a StateSignature), QueryError> {
    let states = || {
        let stages = layout.stages.iter().enumerate();
        stages.flat_map(|(at, (name, stage))| {
            stage.state.iter().map(move |(step, signature)| (at, name, step, signature))
        })
    };
    let shown = |step: &'a Name| step.as_str().strip_suffix(".table").unwrap_or(step.as_str());
    // A lookup takes its table's name unless it is given an id, and then the table is meant.
    let rank = |step: &Name, signature: &StateSignature| step.as_str() == id && signature.kind.starts_with("lookup");
    let found = states().filter(|(.., step, _)| shown(step) == id || step.as_str() == id);
    found.min_by_key(|(.., step, signature)| (rank(step, signature), step.as_str() != id)).ok_or_else(|| {
        let known = states().map(|(.., step, _)| shown(step)).filter(|step| !step.contains('.'));
        QueryError::Unknown(unknown("stateful step or table", id, known))
    })
}

/// The number of partitions over which the state's keys are hashed. `None` if a key's text does not determine its
/// partition.
fn hash_partitions_of(signature: &StateSignature, tasks: u32, sizing: &Sizing) -> Option<u32> {
    let is_as_read = signature.keyed_by == "key" || signature.keyed_by.starts_with("key of ");
    match signature.partitioned_by.split_once(' ')? {
        ("repartition", id) if !id.contains(' ') => Some(tasks),
        ("topic", topic) if is_as_read => sizing.topics.get(&Topic::new(topic)).copied(),
        _ => None,
    }
}
