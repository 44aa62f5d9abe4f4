//! An instance's settings, and its start.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::definition_store::DefinitionStore;
use super::definitions::Definitions;
use super::folder::Folder;
use super::network::Network;
use super::state_dir::StateDir;
use super::timeline::Timeline;
use super::{Core, Error, ErrorKind, Instance, Result, Running, Threads, parse_name};
use crate::client::Location;
use crate::http::{Token, Tokens};
use anabranch_coordination::WarmupConfig;
use anabranch_engine::definition::Variables;
use anabranch_engine::plan::Extensions;
use anabranch_engine::state::Store;
use anabranch_log::clock::WallClock;
use anabranch_runtime::registry::SchemaRegistry;
use anabranch_runtime::{Runtime, RuntimeConfig, RuntimeContext};

const DEFAULT_DATA_DIR: &str = ".anabranch";
const MAX_DEFAULT_WORKERS: usize = 8;
const MAX_WORKERS: u16 = 256;
const MIN_MEMORY_BYTES: usize = 8 << 20;
const MIN_SESSION_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);
/// The workers do the processing. These carry requests, heartbeats and commits.
const IO_THREADS: usize = 2;

/// The settings of an [`Instance`]. The defaults are those of `anabranch run`, but for having no folder and no port.
#[derive(Clone, Debug)]
#[must_use]
pub struct InstanceBuilder {
    app: String,
    location: Option<Location>,
    data_dir: Option<PathBuf>,
    folder: Option<PathBuf>,
    variables: Variables,
    extensions: Extensions,
    instance_id: Option<String>,
    workers: Option<u16>,
    standbys: u32,
    warmup_config: WarmupConfig,
    session_timeout: Duration,
    park_timeout: Duration,
    memory_bytes: usize,
    pub(crate) network: Network,
    schema_registry: Option<SchemaRegistry>,
}

impl InstanceBuilder {
    pub(super) fn new(app: String) -> Self {
        Self {
            app,
            location: None,
            data_dir: None,
            folder: None,
            variables: Variables::default(),
            extensions: Extensions::default(),
            instance_id: None,
            workers: None,
            standbys: 0,
            warmup_config: WarmupConfig { max_warmups: 2, acceptable_lag: 10_000 },
            session_timeout: Duration::from_secs(10),
            park_timeout: Duration::from_secs(30),
            memory_bytes: 256 << 20,
            network: Network::default(),
            schema_registry: None,
        }
    }

    /// Uses the embedded log in `data_dir`, and keeps the state there too. The default is `.anabranch`.
    pub fn embedded(self, data_dir: impl Into<PathBuf>) -> Self {
        self.location(Location::Embedded(data_dir.into()))
    }

    /// Uses the log at `location`.
    pub fn location(self, location: Location) -> Self {
        Self { location: Some(location), ..self }
    }

    /// Keeps the state directory under `data_dir`. The default is the embedded log's, or `.anabranch`.
    pub fn data_dir(self, data_dir: impl Into<PathBuf>) -> Self {
        Self { data_dir: Some(data_dir.into()), ..self }
    }

    /// Runs the topology files in `folder`, as they come, change and go.
    pub fn watch(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Overrides the `vars` of the files in the watched folder.
    pub fn variables(self, variables: Variables) -> Self {
        Self { variables, ..self }
    }

    /// Lets the files in the watched folder use these functions and processors. The instance also needs them to load
    /// the definitions that it saved before a restart, however those were added.
    pub fn extensions(self, extensions: Extensions) -> Self {
        Self { extensions, ..self }
    }

    /// Makes the instance a static member: if it is back within the session timeout, nothing moves.
    pub fn instance_id(self, id: impl Into<String>) -> Self {
        Self { instance_id: Some(id.into()), ..self }
    }

    /// How many threads run tasks. The default is one per core, and at most 8.
    pub fn workers(self, workers: u16) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// How many other instances keep a copy of each stateful task. The default is 0.
    pub fn standbys(self, standbys: u32) -> Self {
        Self { standbys, ..self }
    }

    /// How many tasks may be warming up on their next owners at once. With 0, tasks move cold. The default is 2.
    pub fn max_warmups(self, max_warmups: usize) -> Self {
        Self { warmup_config: WarmupConfig { max_warmups, ..self.warmup_config }, ..self }
    }

    /// How many changelog records a copy may lack and still take over. The default is 10,000.
    pub fn acceptable_lag(self, acceptable_lag: u64) -> Self {
        Self { warmup_config: WarmupConfig { acceptable_lag, ..self.warmup_config }, ..self }
    }

    /// How long the instance may be silent before others take its tasks. The default is 10 s.
    pub fn session_timeout(self, session_timeout: Duration) -> Self {
        Self { session_timeout, ..self }
    }

    /// How long tasks wait here for their definition before they move. The default is 30 s.
    pub fn park_timeout(self, park_timeout: Duration) -> Self {
        Self { park_timeout, ..self }
    }

    /// One budget for buffers and state caches, over all topologies. The default is 256 MiB.
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory_bytes: bytes, ..self }
    }

    /// Requires `token` of every request, and offers it to the other instances. It has the role edit.
    pub fn token(self, token: Token) -> Self {
        self.tokens(token.into())
    }

    /// Requires one of `tokens` of every request, and allows the request what that token's role does.
    pub fn tokens(mut self, tokens: Tokens) -> Self {
        self.network.tokens = Some(tokens);
        self
    }

    /// Reads and writes Avro and Protobuf through `registry`. While it is away, only the tasks that need it wait.
    pub fn schema_registry(self, registry: SchemaRegistry) -> Self {
        Self { schema_registry: Some(registry), ..self }
    }

    /// Trusts the authorities in this PEM file to vouch for the other instances, beside the system's.
    pub fn tls_authorities(mut self, file: impl Into<PathBuf>) -> Self {
        self.network.authorities = Some(file.into());
        self
    }

    /// Opens the log and the state directory, reads the folder, and begins to join the group.
    pub async fn start(self) -> Result<Instance> {
        self.check()?;
        let mut io = tokio::runtime::Builder::new_multi_thread();
        let io = io.worker_threads(IO_THREADS).thread_name("io").enable_all().build();
        // `Threads` shuts the runtime down in the background. A plain drop, on an error below, would block the caller.
        let mut threads = Threads { io: Some(io.map_err(|error| Error::io("start a thread", error))?), context: None };
        let handle = threads.io.as_ref().map(|io| io.handle().clone()).ok_or_else(Error::stopped)?;
        let core = handle.spawn(self.launch()).await.map_err(|_| Error::stopped())??;
        threads.context = Some(core.context.clone());
        Ok(Instance { core, _threads: Some(Arc::new(threads)), caller: None })
    }

    fn check(&self) -> Result<()> {
        let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        let is_id = |id: &String| (1..=200).contains(&id.len()) && id.bytes().all(is_legal);
        let message = if self.workers.is_some_and(|workers| !(1..=MAX_WORKERS).contains(&workers)) {
            format!("the number of workers must be from 1 to {MAX_WORKERS}")
        } else if !self.instance_id.as_ref().is_none_or(is_id) {
            "an instance id must be 1 to 200 letters, digits, `.`, `_` or `-`".to_owned()
        } else if !(MIN_SESSION_TIMEOUT..MAX_TIMEOUT).contains(&self.session_timeout) {
            "the session timeout must be at least 1s, and under a year".to_owned()
        } else if self.park_timeout.is_zero() || self.park_timeout >= MAX_TIMEOUT {
            "the park timeout must be more than 0, and under a year".to_owned()
        } else if self.memory_bytes < MIN_MEMORY_BYTES {
            format!("the memory budget must be at least {} MiB", MIN_MEMORY_BYTES >> 20)
        } else {
            return parse_name(&self.app).map(drop);
        };
        Err(Error::new(ErrorKind::Invalid, message))
    }

    async fn launch(self) -> Result<Arc<Core>> {
        let app = parse_name(&self.app)?;
        // Bind the port first, because its address is part of what the instance tells the group.
        let (peers, port) = (self.network.peers()?, self.network.bind().await?);
        let data_dir = match (&self.data_dir, &self.location) {
            (Some(data_dir), _) | (None, Some(Location::Embedded(data_dir))) => data_dir.clone(),
            _ => PathBuf::from(DEFAULT_DATA_DIR),
        };
        let log = self.location.unwrap_or_else(|| Location::Embedded(data_dir.clone())).connect().await?;
        let state_dir = StateDir::claim(&data_dir, &app, self.folder.as_deref(), self.instance_id.as_deref())?;
        let store_bytes = self.memory_bytes / 4;
        let store = Store::open(&state_dir.store_dir(), store_bytes)
            .map_err(|error| Error::new(ErrorKind::Io, error.to_string()))?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let config = RuntimeConfig {
            app,
            process: state_dir.process,
            boot: fastrand::u64(..),
            name: state_dir.name.clone(),
            url: port.as_ref().map(|port| port.url()),
            instance_id: self.instance_id,
            workers: self.workers.unwrap_or(cores.min(MAX_DEFAULT_WORKERS) as u16),
            session_timeout: self.session_timeout,
            park_timeout: self.park_timeout,
            memory_bytes: self.memory_bytes - store_bytes,
            standbys: self.standbys,
            warmup_config: self.warmup_config,
            schema_registry: self.schema_registry,
        };
        let mut runtime = Runtime::open(config, log, store, WallClock::System).await?;
        let (context, mut services) = (runtime.context.clone(), JoinSet::new());
        let timeline = Timeline::open(state_dir.timeline_file(), &context.event_log, &state_dir.name);
        services.spawn(timeline.clone().keep());
        let definitions = Definitions::new(
            DefinitionStore::at(state_dir.definitions_dir()),
            &self.variables,
            &self.extensions,
            self.folder.is_some(),
        );
        let (folder, loader) = self.folder.map(|path| Folder::open(path, self.variables, self.extensions)).unzip();
        let io = tokio::runtime::Handle::current();
        let core = Arc::new(Core {
            context,
            io,
            definitions,
            folder,
            peers,
            diffing: Arc::default(),
            running: tokio::sync::Mutex::default(),
        });
        let serving = port.map(|port| port.serve(Instance { core: core.clone(), _threads: None, caller: None }));
        // Load the folder before the workers join, so that their first subscription already names its topologies.
        if let Some(mut loader) = loader {
            loader.load(&core).await;
            services.spawn(loader.follow(core.clone()));
        }
        let workers = start_workers(&mut runtime).inspect_err(|_| RuntimeContext::abandon(&core.context))?;
        if let Some(serving) = serving {
            services.spawn(serving);
        }
        *core.running.lock().await = Some(Running { runtime, workers, services, timeline, state_dir });
        Ok(core)
    }
}

fn start_workers(runtime: &mut Runtime) -> Result<Vec<std::thread::JoinHandle<()>>> {
    let start = |(number, worker)| {
        let io = tokio::runtime::Handle::current();
        // Expressions may nest deeply, and a debug build needs room for that.
        let thread = std::thread::Builder::new().name(format!("worker-{number}")).stack_size(8 << 20);
        thread.spawn(move || io.block_on(worker)).map_err(|error| Error::io("start a thread", error))
    };
    runtime.join().into_iter().enumerate().map(start).collect()
}
