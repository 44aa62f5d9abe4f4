//! A running instance, as a program sees it.
//!
//! A file in the watched folder, an HTTP request and a library call all become the same kind of change, and pass the
//! same checks. A call returns once its effect is complete on this instance. The instance has threads of its own, so a
//! busy caller never delays its heartbeats, and a call that is dropped half-way still takes full effect.

mod attachments;
mod builder;
mod capacity;
mod controls;
mod definition_store;
mod definitions;
mod diff;
pub(crate) mod everywhere;
mod folder;
mod history;
pub(crate) mod network;
pub(crate) mod peers;
pub(crate) mod query;
mod redrive;
mod reset_plan;
mod review;
mod saving;
mod state_dir;
#[cfg(test)]
mod tests;
mod timeline;

use std::sync::Arc;

pub use builder::InstanceBuilder;
pub use diff::{Diff, DiffExample, DiffFailures, DiffInput, DiffRange, FailedRecord, FieldDiff, OutputDiff};
pub use history::{History, HistoryEntry};
pub use query::{Query, Row, Rows};
pub use redrive::{LeftLetters, Redrive};
pub use reset_plan::{ResetInput, ResetOutput, ResetPlan};

use crate::error::{Error, ErrorKind};
use crate::http::Caller;
use anabranch_coordination::Channel;
use anabranch_engine::plan::{EditPlan, Topology};
use anabranch_runtime::{Arrival, EventKind, Events, InstanceState, MeasureHistory, Runtime, RuntimeContext, Status};
use anabranch_types::Name;
use definitions::{Definitions, Origin};
use folder::Folder;
use peers::Peers;

type Result<T> = std::result::Result<T, Error>;

/// One process's share of an application. Clones are handles to the same instance.
///
/// It runs until [`shutdown`](Self::shutdown). Dropping the last handle instead stops it as a crash would: nothing is
/// lost, but the others take over only after the session timeout.
///
/// ```
/// use anabranch::{Added, Instance, Topology};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let data = tempfile::tempdir()?;
/// let instance = Instance::builder("shop").embedded(data.path()).start().await?;
/// let ticks = "{name: ticks, sources: {clock: {generate: {every: 1s, value: sequence}}},
///               flows: {all: {from: clock, to: ticks}}}";
/// match instance.add_named_topology(Topology::from_yaml(ticks)?).await? {
///     Added::Unparked { tasks } => println!("{tasks} tasks were waiting here"),
///     Added::Rebalanced { generation } => println!("placed in generation {generation}"),
/// }
/// instance.remove_named_topology("ticks").await?;
/// instance.shutdown().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Instance {
    core: Arc<Core>,
    /// Stops the instance when the last handle is dropped. The handles that the instance gives to its own parts have
    /// `None`, or there would never be a last one.
    _threads: Option<Arc<Threads>>,
    /// Set in the handle that serves an HTTP request.
    caller: Option<Arc<Caller>>,
}

/// What all handles to an instance share.
struct Core {
    context: Arc<RuntimeContext>,
    io: tokio::runtime::Handle,
    definitions: Definitions,
    folder: Option<Folder>,
    peers: Peers,
    /// Held by the diff that is under way, so that only one takes memory at a time.
    diffing: Arc<tokio::sync::Mutex<()>>,
    /// Taken by the shutdown.
    running: tokio::sync::Mutex<Option<Running>>,
}

/// The parts of an instance that a shutdown stops and releases.
struct Running {
    runtime: Runtime,
    workers: Vec<std::thread::JoinHandle<()>>,
    /// Follow the folder, and serve HTTP.
    services: tokio::task::JoinSet<()>,
    timeline: timeline::Timeline,
    state_dir: state_dir::StateDir,
}

/// Owns the I/O runtime. Dropping it stops the instance without committing.
struct Threads {
    io: Option<tokio::runtime::Runtime>,
    context: Option<Arc<RuntimeContext>>,
}

/// How a new topology came to run on an instance. There are only these two ways, so a `match` needs no other arm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Added {
    /// Its tasks were parked here, and started with no rebalance.
    Unparked {
        /// How many there were.
        tasks: usize,
    },
    /// None was parked here, so the instance asked for one rebalance.
    Rebalanced {
        /// The group's generation after it.
        generation: i32,
    },
}

/// What giving a definition to an instance did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The topology, or this layout of it, is new here.
    Added(Added),
    /// The layout is the same, and the tasks swapped their logic in place.
    Updated,
    /// It behaves exactly as the one that was running.
    Unchanged,
}

impl Instance {
    /// Begins to set up an instance of the application `app`, which names its group and prefixes its internal topics.
    pub fn builder(app: impl Into<String>) -> InstanceBuilder {
        InstanceBuilder::new(app.into())
    }

    /// Adds a topology, which lives until it is removed or the instance stops. It is an error if the name is taken.
    ///
    /// This returns when the topology's tasks here have started or are restoring, or when it is known to be waiting
    /// for a topic.
    pub async fn add_named_topology(&self, topology: Topology) -> Result<Added> {
        self.call(|core| async move {
            let name = topology.plan().name().clone();
            core.definitions.add(&core.context, topology).await?;
            core.until_started(&name).await
        })
        .await
    }

    /// Replaces the definition of a topology that [`add_named_topology`](Self::add_named_topology) added. An edit that
    /// changes stored results rebuilds them, or else is refused. [`plan`](Self::plan) tells which.
    pub async fn update_named_topology(&self, topology: Topology) -> Result<Outcome> {
        self.call(|core| async move {
            let old = core.definitions.replace(&core.context, topology.clone()).await?;
            core.outcome(Some(&old), &topology).await
        })
        .await
    }

    /// Removes a topology that [`add_named_topology`](Self::add_named_topology) added, and returns when its tasks here
    /// have committed and closed. Its progress and state stay, so adding it again resumes.
    pub async fn remove_named_topology(&self, name: &str) -> Result<()> {
        let name = parse_name(name)?;
        self.call(|core| async move {
            core.definitions.remove(&core.context, &name).await?;
            core.until_removed(&name).await;
            Ok(())
        })
        .await
    }

    /// What giving `topology` to this instance would do. The same code decides the real edit.
    pub async fn plan(&self, topology: Topology) -> Result<EditPlan> {
        self.call(|core| async move {
            let held = core.definitions.get(topology.plan().name());
            let capacity = core.definitions.capacity_for(&core.context, &[&topology]).await;
            let mut plan =
                review::review(&core.context, &capacity, held.as_ref().map(|held| &held.topology), &topology).await;
            plan.warnings.extend(core.overwrite_warning(topology.plan().name()));
            Ok(plan)
        })
        .await
    }

    /// The definitions that this instance holds, in order of name.
    pub fn topologies(&self) -> Vec<Topology> {
        self.core.definitions.all()
    }

    /// The definition called `name`, if this instance holds one.
    pub fn topology(&self, name: &str) -> Option<Topology> {
        self.core.definitions.get(&Name::new(name)).map(|held| held.topology)
    }

    /// The file in the watched folder that defines `name`, if a file does.
    pub(crate) fn file_of(&self, name: &str) -> Option<std::path::PathBuf> {
        match self.core.definitions.get(&Name::new(name))?.origin {
            Origin::File(file) => Some(file),
            Origin::Call => None,
        }
    }

    /// What this instance is doing now.
    pub fn status(&self) -> Status {
        let mut status = self.core.context.status();
        status.rejected = self.core.definitions.rejected();
        status.judge();
        status
    }

    /// The last ten minutes of each topology's [`Measures`](crate::Measures) on this instance.
    pub fn measure_history(&self) -> MeasureHistory {
        self.core.context.measure_history(None)
    }

    /// Whether every worker has joined the group. A broken topology does not make an instance unready.
    pub fn is_ready(&self) -> bool {
        self.core.context.instance.lock().members.is_ready()
    }

    /// The events from now on. A listener that falls far behind misses some, and never slows the instance.
    ///
    /// ```
    /// use anabranch::{EventKind, Instance, Topology};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let data = tempfile::tempdir()?;
    /// let instance = Instance::builder("shop").embedded(data.path()).start().await?;
    /// let mut events = instance.events();
    /// let copy = "{name: copy, sources: {orders: {topic: orders}}, flows: {all: {from: orders, to: copies}}}";
    /// instance.add_named_topology(Topology::from_yaml(copy)?).await?;
    ///
    /// while let Some(event) = events.recv().await {
    ///     if event.kind == EventKind::Added {
    ///         assert_eq!(event.topology.as_deref(), Some("copy"));
    ///         break;
    ///     }
    /// }
    /// # instance.shutdown().await?; Ok(()) }
    /// ```
    pub fn events(&self) -> Events {
        self.core.context.event_log.listen()
    }

    /// Waits until all input is processed and committed. It is an error if a file was rejected, or if a topology has
    /// failed, is paused or outdated, or is waiting for a topic. A file that its writer still has open is waited for.
    pub async fn until_idle(&self) -> Result<()> {
        self.call(|core| async move {
            if let Some(folder) = &core.folder {
                folder.until_closed().await;
            }
            let mut reasons = core.context.idle().await.stuck;
            reasons.extend(core.definitions.rejected().into_iter().map(|file| format!("rejected {}", file.error)));
            if reasons.is_empty() { Ok(()) } else { Err(Error::new(ErrorKind::Unfinished, reasons.join("\n"))) }
        })
        .await
    }

    /// Waits until the instance has stopped. It is an error if it stopped by itself, which it does when another process
    /// joins with the same instance id.
    pub async fn stopped(&self) -> Result<()> {
        let replaced_reason =
            self.core.context.instance.until(|instance| instance.is_leaving().then(|| replaced_reason(instance))).await;
        replaced_reason.map_or(Ok(()), Err)
    }

    /// Commits, hands the tasks over and stops. Calling it again does nothing. The tasks of an instance with an
    /// [`instance_id`](InstanceBuilder::instance_id) are not handed over, but wait for it until the session timeout.
    ///
    /// It is an error if the log did not answer within the session timeout. Nothing is lost by that: the tasks' next
    /// owners do the uncommitted work again.
    pub async fn shutdown(&self) -> Result<()> {
        let core = self.core.clone();
        self.core.io.spawn(async move { core.stop().await }).await.map_err(|_| Error::stopped())?
    }

    pub(crate) fn context(&self) -> &Arc<RuntimeContext> {
        &self.core.context
    }

    /// A handle that does not keep the instance running.
    fn borrowed(&self) -> Self {
        Self { core: self.core.clone(), _threads: None, caller: self.caller.clone() }
    }

    /// A handle whose calls are made in the name of `caller`, here and on the other instances.
    pub(crate) fn acting_for(&self, caller: Arc<Caller>) -> Self {
        Self { caller: Some(caller), ..self.borrowed() }
    }

    /// How the history records a change through this handle.
    fn channel(&self) -> Channel {
        self.caller.as_ref().map_or(Channel::Library, |caller| Channel::Api { has_token: caller.token.is_some() })
    }

    /// Adds to the timeline what was done through this handle, and by whom. `message` has only names and numbers.
    fn log_action(&self, kind: EventKind, topology: &Name, message: String) {
        let by = self.caller.as_ref().and_then(|caller| caller.access.name.as_deref());
        self.core.context.event_log.emit_plain(kind, Some(topology), message, by);
    }

    /// Runs `work` that has several steps, so that it does not stop half-way if its caller goes away.
    pub(crate) async fn to_the_end<T, F>(&self, work: impl FnOnce(Self) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        let work = work(self.borrowed());
        self.call(|_| async move { Ok(work.await) }).await
    }

    /// Runs `work` on the instance's own threads, until it ends or the instance stops.
    async fn call<T, F>(&self, work: impl FnOnce(Arc<Core>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (context, work) = (self.core.context.clone(), work(self.core.clone()));
        let call = self.core.io.spawn(async move {
            tokio::select! {
                biased;
                replaced_reason = context.instance.until(|instance| instance.is_leaving().then(|| replaced_reason(instance))) => {
                    Err(replaced_reason.unwrap_or_else(Error::stopped))
                }
                done = work => done,
            }
        });
        call.await.unwrap_or_else(|_| Err(Error::stopped()))
    }
}

impl Core {
    /// Waits until the topology `name` has started here, and says whether that took a rebalance.
    async fn until_started(&self, name: &Name) -> Result<Added> {
        self.check_not_waiting_for_upgrade(name).await?;
        match self.context.instance.until(|instance| instance.arrival_of(name)).await {
            Some(Arrival::Unparked { tasks }) => Ok(Added::Unparked { tasks }),
            Some(Arrival::Rebalanced { generation }) => Ok(Added::Rebalanced { generation }),
            None => Err(Error::new(ErrorKind::Conflict, format!("`{name}` was removed before it had started"))),
        }
    }

    /// Fails with the reason if the definition of `name` waits for the other instances to be upgraded. The definition
    /// is kept, but that wait may be far longer than a caller's.
    async fn check_not_waiting_for_upgrade(&self, name: &Name) -> Result<()> {
        // Until its first assignment, the instance cannot tell whether the earlier release is still running.
        let outcome = self.context.instance.until(|instance| match self.context.upgrade.waiting().remove(name) {
            Some(reason) => {
                instance.members.is_ready().then(|| Err(Error::new(ErrorKind::Conflict, format!("`{name}`: {reason}"))))
            }
            None => Some(Ok(())),
        });
        outcome.await
    }

    /// Waits for the change from `old` to `new` to have its effect.
    async fn outcome(&self, old: Option<&Topology>, new: &Topology) -> Result<Outcome> {
        let (name, new) = (new.plan().name(), new.plan());
        match old.map(Topology::plan).filter(|old| old.layout_id() == new.layout_id()) {
            None => self.until_started(name).await.map(Outcome::Added),
            Some(old) if old.revision() == new.revision() => Ok(Outcome::Unchanged),
            Some(_) => {
                self.check_not_waiting_for_upgrade(name).await?;
                self.context.instance.until(|instance| instance.has_applied(name).then_some(())).await;
                Ok(Outcome::Updated)
            }
        }
    }

    /// Waits until the tasks of a removed topology have closed, or it has been added again.
    async fn until_removed(&self, name: &Name) {
        self.context
            .instance
            .until(|instance| (instance.has_closed(name) || instance.plan(name).is_some()).then_some(()))
            .await;
    }

    async fn stop(&self) -> Result<()> {
        let mut running = self.running.lock().await;
        let Some(Running { runtime, workers, mut services, timeline, state_dir }) = running.take() else {
            return Ok(());
        };
        // Stop the folder's loader and the HTTP server first, so that they bring no more changes.
        services.shutdown().await;
        // If this fails, the next start records the revision that it then has.
        let _ = tokio::time::timeout(anabranch_runtime::LOG_TIMEOUT, self.context.write_history()).await;
        let has_committed = runtime.stop().await;
        timeline.close(&self.context.config.name);
        if !has_committed {
            return Err(Error::new(
                ErrorKind::Log,
                "the log did not answer in time, so the last work was not committed",
            ));
        }
        let store = self.context.store.clone();
        // Do not join a stuck worker. It may never end, and its lease to write to the store has been revoked.
        let is_working = |(number, _): &(u16, _)| !self.context.instance.lock().members.member(*number).is_stuck();
        let workers: Vec<_> = (0..).zip(workers).filter(is_working).map(|(_, worker)| worker).collect();
        let ended = tokio::task::spawn_blocking(move || {
            workers.into_iter().for_each(|worker| drop(worker.join()));
            // Release the directory now: another instance in this process may need it while handles to this one exist.
            store.close();
            drop(state_dir);
        });
        ended.await.map_err(|_| Error::stopped())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.context.iter().for_each(|context| context.abandon());
        self.io.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    }
}

impl std::fmt::Debug for Instance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Instance({} of {})", self.core.context.config.name, self.core.context.config.app)
    }
}

fn replaced_reason(instance: &InstanceState) -> Option<Error> {
    instance.replaced_reason().map(|why| Error::new(ErrorKind::Stopped, why))
}

fn parse_name(name: &str) -> Result<Name> {
    Name::parse(name).map_err(|message| Error::new(ErrorKind::Invalid, message))
}
