//! `anabranch status`

mod reasons;
mod rebuild;
mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anabranch::http::{Cluster, Member, Remote, TopologySummary};
use anabranch::{AttentionKind, TaskRole, TaskState, TopologyStatus};

use super::failure::{Failure, Outcome};
use super::measures::{self, Measure};
use super::output::Output;
use super::remote::RemoteArgs;

const EXAMPLES: &str = "\
Examples:
  anabranch status
  anabranch status revenue --watch
  anabranch status --check
  anabranch status --json --url http://127.0.0.1:7421";

const WATCH_EVERY: Duration = Duration::from_secs(1);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);

/// With these, a row fits 80 columns unless its name is long.
const MEASURES: [Measure; 8] = {
    use Measure::{Behind, Cpu, Dead, Disk, Lag, Late, Misses, Trend};
    [Lag, Behind, Trend, Late, Misses, Dead, Disk, Cpu]
};

/// Show the whole cluster, or the tasks of one topology, and why anything is stuck
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Status {
    /// A topology, to show task by task
    name: Option<String>,
    /// Show it anew every second, until Ctrl-C
    #[arg(long, env = "ANABRANCH_WATCH")]
    watch: bool,
    /// Exit with 1 if anything is failed, stuck or rejected, or an instance cannot be asked
    #[arg(long, env = "ANABRANCH_CHECK")]
    check: bool,
    /// Print JSON instead of tables, as `GET /v1/cluster` gives it
    #[arg(long, env = "ANABRANCH_JSON")]
    json: bool,
    #[command(flatten)]
    remote: RemoteArgs,
}

/// One topology on each instance that has heard of it.
type Copies<'a> = [(&'a str, &'a TopologyStatus)];
type CopiesByName<'a> = BTreeMap<&'a str, Vec<(&'a str, &'a TopologyStatus)>>;

impl Status {
    pub async fn execute(self) -> Outcome {
        let (remote, mut output) = (self.remote.remote()?, Output::new());
        if self.watch && self.check {
            return Err(Failure::usage("--check asks once, so it cannot go with --watch"));
        }
        if !self.watch {
            let cluster = self.read(&remote).await?;
            let printed = self.show(&cluster, &mut output).and(output.flush());
            return if self.check { check(&cluster).and(printed) } else { printed };
        }
        let stop = super::signals::stop_requested()?;
        tokio::select! {
            failed = self.keep_showing(&remote, &mut output) => failed,
            () = stop => Ok(()),
        }
    }

    /// Errors are only printed, so the watch survives a restart of the instance, or a topology that is not there yet.
    async fn keep_showing(&self, remote: &Remote, output: &mut Output) -> Outcome {
        loop {
            let cluster = self.read(remote).await;
            if output.is_terminal() && !self.json {
                output.clear().and(output.flush())?;
            }
            match cluster {
                Ok(cluster) if self.json => self.show(&cluster, output)?,
                Ok(cluster) => self.show(&cluster, output).and(output.line(""))?,
                Err(failure) => drop(failure.report()),
            }
            output.flush()?;
            tokio::time::sleep(WATCH_EVERY).await;
        }
    }

    async fn read(&self, remote: &Remote) -> Outcome<Cluster> {
        let query = self.name.clone().map(|name| ("topology", name));
        let cluster = read_cluster(remote, query.as_slice()).await?;
        match &self.name {
            Some(name) if cluster.instances.iter().all(|member| member.status.topologies.is_empty()) => {
                Err(Failure::failed(format!("there is no topology `{name}`")))
            }
            _ => Ok(cluster),
        }
    }

    fn show(&self, cluster: &Cluster, output: &mut Output) -> Outcome {
        if self.json {
            return output.json(cluster);
        }
        let copies = copies_by_name(cluster);
        match cluster.topologies.first().filter(|_| self.name.is_some()) {
            Some(topology) => show_one(topology, copies_of(&copies, topology), output)?,
            None => show_all(cluster, &copies, output)?,
        }
        reasons::show(cluster, &copies, self.name.is_some(), output)
    }
}

pub async fn read_cluster(remote: &Remote, query: &[(&str, String)]) -> Outcome<Cluster> {
    let asked = tokio::time::timeout(RESPONSE_TIMEOUT, remote.get::<Cluster>(&["v1", "cluster"], query)).await;
    let cluster = asked.map_err(|_| Failure::failed(format!("no answer in {} s", RESPONSE_TIMEOUT.as_secs())))??;
    // An instance of an earlier release sends no summary, and `--check` must not take that for good news.
    Ok(if cluster.topologies.is_empty() { Cluster::of(cluster.instances) } else { cluster })
}

/// Fails with a count of each kind of fault.
fn check(cluster: &Cluster) -> Outcome {
    let mut faults: BTreeMap<AttentionKind, usize> = BTreeMap::new();
    for attention in cluster.attention.iter().filter(|attention| attention.kind.is_fault()) {
        *faults.entry(attention.kind).or_default() += 1;
    }
    match faults.is_empty() {
        true => Ok(()),
        false => Err(Failure::failed(listed(faults.iter().map(|(kind, count)| format!("{count} {kind}"))))),
    }
}

fn copies_by_name(cluster: &Cluster) -> CopiesByName<'_> {
    let mut copies = CopiesByName::new();
    for Member { status, .. } in &cluster.instances {
        status.topologies.iter().for_each(|copy| copies.entry(&copy.name).or_default().push((&status.instance, copy)));
    }
    copies
}

fn copies_of<'a>(copies: &'a CopiesByName<'a>, topology: &TopologySummary) -> &'a Copies<'a> {
    copies.get(&*topology.name).map_or(&[], Vec::as_slice)
}

fn show_all(cluster: &Cluster, copies: &CopiesByName<'_>, output: &mut Output) -> Outcome {
    let rows = Vec::from_iter(cluster.instances.iter().map(instance_row));
    output.table(["INSTANCE", "STATE", "GENERATION", "REBALANCES", "TASKS", "URL"], &rows)?;
    output.line("")?;
    if cluster.topologies.is_empty() {
        return output.line("no topologies");
    }
    let mut rows = vec![
        ["TOPOLOGY", "STATE", "TASKS"].into_iter().chain(MEASURES.map(Measure::title)).map(String::from).collect(),
    ];
    for topology in &cluster.topologies {
        let first = [topology.name.clone(), measures::state(topology), active_tasks(copies_of(copies, topology))];
        rows.push(first.into_iter().chain(MEASURES.map(|measure| measure.text(&topology.measures))).collect());
    }
    output.columns(&rows, 2)
}

fn show_one(topology: &TopologySummary, copies: &Copies<'_>, output: &mut Output) -> Outcome {
    output.table(["TOPOLOGY", "STATE", "REVISION", "LAG", "TASKS"], &[topology_row(topology, copies)])?;
    output.line("")?;
    let others = Measure::ALL.into_iter().filter(|measure| *measure != Measure::Lag);
    let (titles, figures) = others.map(|it| (it.title().to_owned(), it.text(&topology.measures))).unzip();
    output.columns(&[titles, figures], usize::MAX)?;
    tasks::show(topology, copies, output)
}

/// `4`, or `3/4` if only three of them run.
fn active_tasks(copies: &Copies<'_>) -> String {
    let tasks = copies.iter().flat_map(|(_, copy)| &copy.tasks);
    let states = Vec::from_iter(tasks.filter(|task| task.role == TaskRole::Active).map(|task| task.state));
    match states.iter().filter(|state| **state == TaskState::Running).count() {
        running if running == states.len() => running.to_string(),
        running => format!("{running}/{}", states.len()),
    }
}

fn instance_row(Member { status, reachable, .. }: &Member) -> [String; 6] {
    let state = match (reachable, status.ready, status.leader) {
        (false, ..) => "unreachable",
        (_, false, _) => "joining",
        (_, _, true) => "leader",
        _ => "ready",
    };
    let known = |number: String| if *reachable { number } else { "?".to_owned() };
    [
        status.instance.clone(),
        state.to_owned(),
        known(status.generation.to_string()),
        known(status.rebalances_requested.to_string()),
        known(status.topologies.iter().map(|topology| topology.tasks.len()).sum::<usize>().to_string()),
        status.url.clone().unwrap_or_default(),
    ]
}

fn topology_row(topology: &TopologySummary, copies: &Copies<'_>) -> [String; 5] {
    let revisions: BTreeSet<_> = copies.iter().filter_map(|(_, topology)| topology.revision.as_deref()).collect();
    let mut tasks: BTreeMap<String, usize> = BTreeMap::new();
    for task in copies.iter().flat_map(|(_, topology)| &topology.tasks) {
        let word = match task.role {
            TaskRole::Active => tasks::state(topology, task),
            role => role.to_string(),
        };
        *tasks.entry(word).or_default() += 1;
    }
    [
        topology.name.clone(),
        measures::state(topology),
        listed(revisions.iter().map(|revision| revision.get(..8).unwrap_or(revision))),
        topology.measures.lag.to_string(),
        listed(tasks.iter().map(|(word, count)| format!("{count} {word}"))),
    ]
}

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "-".to_owned() } else { items.join(", ") }
}
