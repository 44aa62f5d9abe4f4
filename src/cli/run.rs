//! `anabranch run`

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anabranch::http::Tokens;
use anabranch::{ErrorKind, Instance, InstanceBuilder};

use super::failure::{Failure, Outcome};
use super::location::LocationArgs;
use super::registry::RegistryArgs;
use super::variables::VariableArgs;
use super::{DEFAULT_FOLDER, logging, signals, units};

const EXAMPLES: &str = "\
Examples:
  anabranch run
  anabranch run topologies --brokers localhost:9092 --app shop --standbys 1
  anabranch run --listen 0.0.0.0:7420 --token-file token
  anabranch run jobs --until-idle";

const DEFAULT_PORTS: std::ops::Range<u16> = 7420..7520;

/// Run the topologies in a folder, as its files come, change and go
///
/// Running it again, with the same data directory or the same brokers, starts another instance of the same application.
/// SIGTERM and Ctrl-C commit, hand the tasks over and exit with 0. With --instance-id the tasks are not handed over:
/// they wait for a restart until the session timeout.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Run {
    /// The folder to watch
    #[arg(default_value = DEFAULT_FOLDER)]
    folder: PathBuf,
    /// The application, which names the group and prefixes the internal topics
    #[arg(long, env = "ANABRANCH_APP", value_name = "ID", default_value = "anabranch")]
    app: String,
    /// Exit once all input is processed and committed; with 1 if a file was rejected, a task failed or is waiting, or
    /// a topology is paused or outdated
    #[arg(long, env = "ANABRANCH_UNTIL_IDLE")]
    until_idle: bool,
    /// Threads that run tasks; each is a member of the group [default: the cores, at most 8]
    #[arg(long, env = "ANABRANCH_WORKERS", value_name = "N")]
    workers: Option<u16>,
    /// One budget for buffers and state caches, over all topologies
    #[arg(long, env = "ANABRANCH_MEMORY", value_name = "SIZE", default_value = "256MiB", value_parser = units::size)]
    memory: usize,
    #[command(flatten)]
    variables: VariableArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    http: HttpArgs,
    #[command(flatten)]
    location: LocationArgs,
    #[command(flatten)]
    registry: RegistryArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
struct ClusterArgs {
    /// Be a static member: a restart within the session timeout moves nothing
    #[arg(long, env = "ANABRANCH_INSTANCE_ID", value_name = "ID")]
    instance_id: Option<String>,
    /// Standby copies of each stateful task
    #[arg(long, env = "ANABRANCH_STANDBYS", value_name = "N", default_value_t = 0)]
    standbys: u32,
    /// How many tasks may be warming up on their next owners at once
    #[arg(long, env = "ANABRANCH_MAX_WARMUPS", value_name = "N", default_value_t = 2)]
    max_warmups: usize,
    /// How many changelog records a copy may lack and still take over
    #[arg(long, env = "ANABRANCH_ACCEPTABLE_LAG", value_name = "N", default_value_t = 10_000)]
    acceptable_lag: u64,
    /// How long this instance may be silent before others take its tasks
    #[arg(long, env = "ANABRANCH_SESSION_TIMEOUT", value_name = "DURATION", default_value = "10s")]
    #[arg(value_parser = units::duration)]
    session_timeout: Duration,
    /// How long tasks wait here for their file before they move
    #[arg(long, env = "ANABRANCH_PARK_TIMEOUT", value_name = "DURATION", default_value = "30s")]
    #[arg(value_parser = units::duration)]
    park_timeout: Duration,
}

#[derive(clap::Args)]
#[command(next_help_heading = "API and web page")]
struct HttpArgs {
    /// Where to listen; port 0 takes any [default: 127.0.0.1:7420, or the next free port]
    #[arg(long, env = "ANABRANCH_LISTEN", value_name = "HOST:PORT")]
    listen: Option<String>,
    /// How the other instances reach this one [default: from --listen]
    #[arg(long, env = "ANABRANCH_ADVERTISE", value_name = "URL")]
    advertise: Option<String>,
    /// A file that all instances share, with one token or with lines of NAME ROLE TOKEN. Required to listen beyond loopback
    #[arg(long, env = "ANABRANCH_TOKEN_FILE", value_name = "PATH")]
    token_file: Option<PathBuf>,
    /// Serve HTTPS with this certificate chain, in PEM
    #[arg(long, env = "ANABRANCH_TLS_CERT", value_name = "PATH", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's unencrypted key, in PEM
    #[arg(long, env = "ANABRANCH_TLS_KEY", value_name = "PATH", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Authorities, in PEM, that vouch for the other instances, beside the system's
    #[arg(long, env = "ANABRANCH_TLS_CA", value_name = "PATH")]
    tls_ca: Option<PathBuf>,
}

impl Run {
    pub async fn execute(self) -> Outcome {
        let mut stop = std::pin::pin!(signals::stop_requested()?);
        if matches!(self.folder.try_exists(), Ok(false)) {
            let folder = self.folder.display();
            logging::note(format!("there is no folder {folder} yet; `anabranch init {folder}` makes one"));
        }
        let instance = tokio::select! {
            started = self.builder()?.start() => started.map_err(|error| match error.kind() {
                ErrorKind::Invalid => Failure::usage(error),
                _ => Failure::failed(error),
            })?,
            () = &mut stop => return Ok(()),
        };
        let finished = tokio::select! {
            finished = instance.until_idle(), if self.until_idle => finished,
            stopped = instance.stopped() => stopped,
            () = stop => Ok(()),
        };
        let stopped = tokio::select! {
            stopped = instance.shutdown() => stopped,
            Ok(()) = signals::stop_requested_again() => return Err(Failure::failed("stopped at once; what was not committed will be done again")),
        };
        Ok(finished.and(stopped)?)
    }

    fn builder(&self) -> Outcome<InstanceBuilder> {
        let mut builder = Instance::builder(&self.app)
            .location(self.location.location()?)
            .data_dir(&self.location.data_dir)
            .watch(&self.folder)
            .variables(self.variables.variables()?)
            .memory(self.memory);
        if let Some(workers) = self.workers {
            builder = builder.workers(workers);
        }
        if let Some(registry) = self.registry.registry()? {
            builder = builder.schema_registry(registry);
        }
        self.http.apply(self.cluster.apply(builder))
    }
}

impl ClusterArgs {
    fn apply(&self, mut builder: InstanceBuilder) -> InstanceBuilder {
        if let Some(id) = &self.instance_id {
            builder = builder.instance_id(id);
        }
        builder
            .standbys(self.standbys)
            .max_warmups(self.max_warmups)
            .acceptable_lag(self.acceptable_lag)
            .session_timeout(self.session_timeout)
            .park_timeout(self.park_timeout)
    }
}

impl HttpArgs {
    fn apply(&self, builder: InstanceBuilder) -> Outcome<InstanceBuilder> {
        let defaults: Vec<_> = DEFAULT_PORTS.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port))).collect();
        let mut builder = match &self.listen {
            Some(address) => builder.listen(address),
            None => builder.listen(&*defaults),
        };
        if let Some(url) = &self.advertise {
            builder = builder.advertise(url);
        }
        if let Some(file) = &self.token_file {
            builder = builder.tokens(Tokens::from_file(file)?);
        }
        if let Some((certificates, key)) = self.tls_cert.as_ref().zip(self.tls_key.as_ref()) {
            builder = builder.tls(certificates, key);
        }
        Ok(self.tls_ca.iter().fold(builder, InstanceBuilder::tls_authorities))
    }
}
