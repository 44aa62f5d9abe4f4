//! Real workers and members on one thread, with a paused clock, a log in memory, and faults between the two.
//!
//! A seed decides everything, so a failure can be replayed. The safety rules are checked after every tick of every
//! scenario, and a failing one prints each instance's events.

mod corruption;
mod edits;
mod failover;
mod failures;
mod gate;
mod link;
mod models;
mod parking;
mod pipeline;
mod random;
mod rebuilds;
mod wipes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use anabranch_coordination::{ControlAction, WarmupConfig};
use anabranch_engine::plan::Topology;
use anabranch_engine::state::Store;
use anabranch_log::clock::WallClock;
use anabranch_log::embedded::Embedded;
use anabranch_runtime::{
    DefinitionChange, Events, Runtime, RuntimeConfig, RuntimeContext, Status, TaskRole, TaskState, TopologyState,
};
use anabranch_types::{Millis, Name, ProcessId};
use link::{Link, Network};
pub use models::run_on_two_instances;

const TICK: Duration = Duration::from_millis(25);
const SESSION_TIMEOUT: Duration = Duration::from_secs(2);
const PARK_TIMEOUT: Duration = Duration::from_secs(5);
/// No scenario needs anything like this long for one step.
const STEP_TIMEOUT: Duration = Duration::from_secs(60);

struct World {
    seed: u64,
    clock: WallClock,
    log: Arc<Embedded>,
    network: Arc<Network>,
    hosts: BTreeMap<&'static str, Host>,
    /// What a host is started with.
    settings: Settings,
    session_timeout: Duration,
    /// How many records each topic has been given.
    produced: BTreeMap<String, u64>,
    /// For each topic, the time and the first number of each write.
    writes: BTreeMap<String, Vec<(Millis, u64)>>,
    trace: Vec<String>,
    began: Instant,
    boots: u64,
}

#[derive(Clone, Copy)]
struct Settings {
    workers: u16,
    standbys: u32,
    max_warmups: usize,
    is_static: bool,
}

/// A machine, with what outlives its process.
struct Host {
    process: ProcessId,
    store: Store,
    files: BTreeMap<Name, Topology>,
    running: Option<Process>,
}

struct Process {
    runtime: Runtime,
    link: Arc<Link>,
    events: Events,
    /// The workers, and calls that are waiting.
    futures: JoinSet<()>,
}

/// Runs one scenario to its end.
fn simulate<T>(seed: u64, scenario: impl AsyncFnOnce(&mut World) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let began = Instant::now();
        let clock = WallClock::Simulated { origin: began, start: 1_700_000_000_000 };
        let mut world = World {
            seed,
            clock,
            log: Embedded::simulated(clock),
            network: Arc::new(Network::new(seed)),
            hosts: BTreeMap::new(),
            settings: Settings { workers: 1, standbys: 0, max_warmups: 2, is_static: false },
            session_timeout: SESSION_TIMEOUT,
            produced: BTreeMap::new(),
            writes: BTreeMap::new(),
            trace: Vec::new(),
            began,
            boots: 0,
        };
        scenario(&mut world).await
    })
}

impl World {
    fn record(&mut self, line: impl std::fmt::Display) {
        self.trace.push(format!("{:>8.3} {line}", self.began.elapsed().as_secs_f64()));
    }

    fn host(&mut self, name: &'static str) -> &mut Host {
        let process = ProcessId(self.hosts.len() as u64 + 1);
        let new = || Host { process, store: Store::in_memory(), files: BTreeMap::new(), running: None };
        self.hosts.entry(name).or_insert_with(new)
    }

    fn context(&self, host: &str) -> &Arc<RuntimeContext> {
        &self.hosts[host].running.as_ref().unwrap().runtime.context
    }

    fn link(&self, host: &str) -> &Link {
        &self.hosts[host].running.as_ref().unwrap().link
    }

    fn running(&self) -> Vec<&'static str> {
        self.hosts.iter().filter(|(_, host)| host.running.is_some()).map(|(name, _)| *name).collect()
    }

    async fn start(&mut self, name: &'static str) {
        self.record(format_args!("start {name}"));
        self.boots += 1;
        let Settings { workers, standbys, max_warmups, is_static } = self.settings;
        let config = RuntimeConfig {
            schema_registry: None,
            app: Name::new("app"),
            process: self.host(name).process,
            boot: self.boots << 32,
            name: name.into(),
            url: None,
            instance_id: is_static.then(|| name.into()),
            workers,
            session_timeout: self.session_timeout,
            park_timeout: PARK_TIMEOUT,
            memory_bytes: 8 << 20,
            standbys,
            warmup_config: WarmupConfig { max_warmups, acceptable_lag: 10 },
        };
        let (link, store) = (Link::new(&self.log, &self.network), self.host(name).store.clone());
        let mut runtime = Runtime::open(config, link.clone(), store, self.clock).await.unwrap();
        let events = runtime.context.event_log.listen();
        runtime.context.change_definitions(
            self.host(name).files.values().map(|file| DefinitionChange::Define(file.plan().clone())).collect(),
        );
        let guard = |(number, worker)| {
            let link: Arc<Link> = link.clone();
            async move { link.workers[number as usize].guard(worker).await }
        };
        let futures = (0_u16..).zip(runtime.join()).map(guard).collect();
        self.host(name).running = Some(Process { runtime, link, events, futures });
    }

    /// Starts each, and waits until they have formed a group.
    async fn start_all(&mut self, names: &[&'static str]) {
        for name in names {
            self.start(name).await;
            self.settle().await;
        }
    }

    fn crash(&mut self, name: &'static str) {
        self.listen();
        self.record(format_args!("crash {name}"));
        self.host(name).running = None;
    }

    async fn stop(&mut self, name: &'static str) {
        self.listen();
        self.record(format_args!("stop {name}"));
        let process = self.host(name).running.take().unwrap();
        process.runtime.stop().await;
    }

    /// The host comes back as a new process.
    fn lose_disk(&mut self, name: &'static str) {
        self.record(format_args!("{name} loses its disk"));
        let host = self.host(name);
        (host.store, host.process) = (Store::in_memory(), ProcessId(host.process.0 + 100));
    }

    /// Saves these files on a host, all at once.
    fn give(&mut self, name: &'static str, files: &[&Topology]) {
        for file in files {
            self.record(format_args!("give {name} {file:?}, layout {}", file.plan().layout_id()));
            self.host(name).files.insert(file.plan().name().clone(), Topology::clone(file));
        }
        if let Some(process) = &self.host(name).running {
            process
                .runtime
                .context
                .change_definitions(files.iter().map(|file| DefinitionChange::Define(file.plan().clone())).collect());
        }
    }

    async fn give_all(&mut self, file: &Topology) {
        for name in self.running() {
            self.give(name, &[file]);
            self.settle().await;
        }
    }

    fn take(&mut self, name: &'static str, topology: &str) {
        self.record(format_args!("take {topology} from {name}"));
        let host = self.host(name);
        host.files.remove(topology);
        host.running.iter().for_each(|process| {
            process.runtime.context.change_definitions(vec![DefinitionChange::Remove(Name::new(topology))])
        });
    }

    /// Returns whether the leader granted it.
    async fn ask(&mut self, name: &'static str, topology: &str, action: ControlAction) -> bool {
        let answer = self.begin_asking(name, topology, action);
        self.until("the answer", |_| !answer.is_empty()).await;
        answer.await.unwrap()
    }

    fn begin_asking(
        &mut self,
        name: &'static str,
        topology: &str,
        action: ControlAction,
    ) -> tokio::sync::oneshot::Receiver<bool> {
        self.record(format_args!("ask {name} to {action:?} {topology}"));
        let ((reply, answer), topology) = (tokio::sync::oneshot::channel(), Name::new(topology));
        let process = self.host(name).running.as_mut().unwrap();
        let context = process.runtime.context.clone();
        process.futures.spawn(async move {
            let _ = reply.send(context.request(&topology, action).await);
        });
        answer
    }

    async fn tick(&mut self) {
        sleep(TICK).await;
        self.listen();
        self.assert_safe();
    }

    async fn pass(&mut self, time: Duration) {
        let end = Instant::now() + time;
        while Instant::now() < end {
            self.tick().await;
        }
    }

    async fn until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) {
        let end = Instant::now() + STEP_TIMEOUT;
        while !condition(self) {
            assert!(Instant::now() < end, "gave up waiting for {what}");
            self.tick().await;
        }
    }

    /// Waits until for a while nobody has had anything to do. That is far shorter than any timeout.
    async fn settle(&mut self) {
        let is_settled = |world: &Self| {
            let generation = world.generation();
            let is_idle = |context: &Arc<RuntimeContext>| {
                let instance = context.instance.lock();
                instance.is_group_stable() && instance.are_tasks_idle() && instance.status().generation == generation
            };
            world.running().iter().all(|name| is_idle(world.context(name)))
        };
        let mut idle_ticks = 0;
        let end = Instant::now() + STEP_TIMEOUT;
        while idle_ticks < 6 {
            assert!(Instant::now() < end, "the group does not settle");
            self.tick().await;
            idle_ticks = if is_settled(self) { idle_ticks + 1 } else { 0 };
        }
    }

    /// Waits until no rebuild of `topology` is under way.
    async fn until_edited(&mut self, topology: &str) {
        let is_over = |world: &Self, name| world.status(name).topology(topology).is_some_and(|it| it.rebuild.is_none());
        self.until("the rebuild to end", |world| world.running().into_iter().all(|name| is_over(world, name))).await;
    }

    fn listen(&mut self) {
        let mut heard = Vec::new();
        for (name, process) in self.hosts.iter_mut().filter_map(|(name, host)| Some((name, host.running.as_mut()?))) {
            heard.extend(
                std::iter::from_fn(|| process.events.try_recv()).map(|event| format!("{name}: {}", event.message)),
            );
            while let Some(ended) = process.futures.try_join_next() {
                ended.unwrap();
            }
        }
        heard.into_iter().for_each(|line| self.record(line));
    }

    /// Members of one generation can all commit, so among them a task has one owner and a build one layout.
    fn assert_safe(&self) {
        let (mut owned, mut layouts) = (BTreeSet::new(), BTreeMap::new());
        for name in self.running() {
            let mut here = BTreeSet::new();
            let instance = self.context(name).instance.lock();
            let open_tasks = instance.members.members().filter_map(|(_, member)| {
                let generation = member.commit_generation(member.ownership_epoch())?;
                Some(member.owned().map(move |(_, open)| (generation, &open.assigned, open.is_active)))
            });
            for (generation, assigned, is_active) in open_tasks.flatten() {
                // The tasks that a rebuild adds commit their progress under names of their own.
                let (build, id) = (&assigned.progress_name, &assigned.id);
                assert!(here.insert((build.clone(), id.clone(), assigned.layout)), "{name} holds {id} twice");
                if is_active {
                    assert!(owned.insert((generation, build.clone(), id.clone())), "{id} of `{build}` has two owners");
                    let layout = layouts.entry((generation, build.clone())).or_insert(assigned.layout);
                    assert_eq!(*layout, assigned.layout, "`{build}` runs two layouts");
                }
            }
        }
    }

    fn status(&self, name: &str) -> Status {
        self.context(name).instance.lock().status()
    }

    fn generation(&self) -> i32 {
        self.running().iter().map(|name| self.status(name).generation).max().unwrap_or(0)
    }

    fn state(&self, name: &str, topology: &str) -> Option<TopologyState> {
        self.status(name).topology(topology).map(|topology| topology.state)
    }

    /// The id and state of each active task of `topology` on a host.
    fn tasks(&self, name: &str, topology: &str) -> Vec<(String, TaskState)> {
        let tasks = self.status(name).topology(topology).map(|topology| topology.tasks.clone()).unwrap_or_default();
        tasks.into_iter().filter(|task| task.role == TaskRole::Active).map(|task| (task.id, task.state)).collect()
    }

    fn states(&self, name: &str, topology: &str) -> Vec<TaskState> {
        self.tasks(name, topology).into_iter().map(|(_, state)| state).collect()
    }

    fn has_logged(&self, text: &str) -> bool {
        self.trace.iter().any(|line| line.contains(text))
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.trace.join("\n"));
            for name in self.running() {
                let status = self.status(name);
                println!("{name}: generation {}, troubles {:?}", status.generation, status.troubles);
                for topology in status.topologies {
                    let tasks: Vec<_> =
                        topology.tasks.iter().map(|task| format!("{} {} {}", task.id, task.role, task.state)).collect();
                    println!(
                        "  {} {} {:?}: {tasks:?}",
                        topology.name,
                        topology.state,
                        topology.error.or(topology.reason)
                    );
                }
            }
            println!(
                "the seed is {0}; for a random run, ANABRANCH_SEEDS={0}..{1} replays it",
                self.seed,
                self.seed + 1
            );
        }
    }
}
