//! `anabranch status`

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anabranch::http::{Cluster, Member, Remote};
use anabranch::{TaskRole, TaskState, TaskStatus, TopologyState, TopologyStatus};

use super::failure::{Failure, Outcome};
use super::output::Output;
use super::rebuild_status;
use super::remote::RemoteArgs;
use super::terminal::{BAD, DOUBTFUL, printable_line};

const EXAMPLES: &str = "\
Examples:
  anabranch status
  anabranch status revenue --watch
  anabranch status --json --url http://127.0.0.1:7421";

const WATCH_EVERY: Duration = Duration::from_secs(1);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);

/// Show the whole cluster, or the tasks of one topology, and why anything is stuck
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Status {
    /// A topology, to show task by task
    name: Option<String>,
    /// Show it anew every second, until Ctrl-C
    #[arg(long, env = "ANABRANCH_WATCH")]
    watch: bool,
    /// Print JSON instead of tables, as `GET /v1/cluster` gives it
    #[arg(long, env = "ANABRANCH_JSON")]
    json: bool,
    #[command(flatten)]
    remote: RemoteArgs,
}

/// One topology on each instance that has heard of it.
type Copies<'a> = Vec<(&'a str, &'a TopologyStatus)>;

impl Status {
    pub async fn execute(self) -> Outcome {
        let (remote, mut output) = (self.remote.remote()?, Output::new());
        if !self.watch {
            return self.show(self.read(&remote).await?, &mut output).and(output.flush());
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
                Ok(cluster) if self.json => self.show(cluster, output)?,
                Ok(cluster) => self.show(cluster, output).and(output.line(""))?,
                Err(failure) => drop(failure.report()),
            }
            output.flush()?;
            tokio::time::sleep(WATCH_EVERY).await;
        }
    }

    async fn read(&self, remote: &Remote) -> Outcome<Cluster> {
        let query = self.name.clone().map(|name| ("topology", name));
        let asked =
            tokio::time::timeout(RESPONSE_TIMEOUT, remote.get::<Cluster>(&["v1", "cluster"], query.as_slice())).await;
        let cluster =
            asked.map_err(|_| Failure::failed(format!("no answer in {} s", RESPONSE_TIMEOUT.as_secs())))??;
        match &self.name {
            Some(name) if cluster.instances.iter().all(|member| member.status.topologies.is_empty()) => {
                Err(Failure::failed(format!("there is no topology `{name}`")))
            }
            _ => Ok(cluster),
        }
    }

    fn show(&self, cluster: Cluster, output: &mut Output) -> Outcome {
        if self.json {
            return output.json(&cluster);
        }
        let mut topologies: BTreeMap<&str, Copies<'_>> = BTreeMap::new();
        for Member { status, .. } in &cluster.instances {
            for topology in &status.topologies {
                topologies.entry(&topology.name).or_default().push((&status.instance, topology));
            }
        }
        if self.name.is_none() {
            let rows: Vec<_> = cluster.instances.iter().map(instance_row).collect();
            output.table(["INSTANCE", "STATE", "GENERATION", "REBALANCES", "TASKS", "URL"], &rows)?;
            output.line("")?;
        }
        let rows: Vec<_> = topologies.iter().map(|(name, copies)| topology_row(name, copies)).collect();
        match rows.is_empty() {
            true => output.line("no topologies")?,
            false => output.table(["TOPOLOGY", "STATE", "REVISION", "LAG", "TASKS"], &rows)?,
        }
        if self.name.is_some() {
            topologies.values().try_for_each(|copies| show_tasks(copies, output))?;
        }
        show_reasons(&cluster, &topologies, self.name.is_some(), output)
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

fn topology_row(name: &str, copies: &Copies<'_>) -> [String; 5] {
    let mut states: BTreeSet<_> = copies.iter().map(|(_, topology)| topology.state).collect();
    // Where it has neither a file nor a task, it does not matter.
    if states.len() > 1 {
        states.remove(&TopologyState::Removed);
    }
    let revisions: BTreeSet<_> = copies.iter().filter_map(|(_, topology)| topology.revision.as_deref()).collect();
    let mut tasks: BTreeMap<String, usize> = BTreeMap::new();
    for task in copies.iter().flat_map(|(_, topology)| &topology.tasks) {
        let word = if task.role == TaskRole::Active { task.state.to_string() } else { task.role.to_string() };
        *tasks.entry(word).or_default() += 1;
    }
    [
        name.to_owned(),
        listed(states),
        listed(revisions.iter().map(|revision| revision.get(..8).unwrap_or(revision))),
        copies.iter().map(|(_, topology)| topology.lag).sum::<u64>().to_string(),
        listed(tasks.iter().map(|(word, count)| format!("{count} {word}"))),
    ]
}

fn show_tasks(copies: &Copies<'_>, output: &mut Output) -> Outcome {
    let mut tasks: Vec<(&str, &TaskStatus)> =
        copies.iter().flat_map(|(instance, topology)| topology.all_tasks().map(|task| (*instance, task))).collect();
    tasks.sort_by_key(|(_, task)| (task.id.rsplit_once('/').map(|(stage, n)| (stage, n.len(), n)), task.role));
    let row = |(instance, task): &(&str, &TaskStatus)| {
        let lag = match (task.lag, task.restore_lag) {
            (lag, None) => lag.to_string(),
            (0, Some(changes)) => format!("{changes} to restore"),
            (lag, Some(changes)) => format!("{lag}, and {changes} to restore"),
        };
        let (role, state) = (task.role.to_string(), task.state.to_string());
        let (read, written) = (task.records_in.to_string(), task.records_out.to_string());
        [task.id.clone(), (*instance).to_owned(), role, state, lag, read, written]
    };
    let rows: Vec<_> = tasks.iter().map(row).collect();
    if !rows.is_empty() {
        output.line("")?;
        output.table(["TASK", "INSTANCE", "ROLE", "STATE", "LAG", "IN", "OUT"], &rows)?;
    }
    // After a repartition, a watermark is held back by an upstream task, which may be on another instance.
    let traced = |holder: &String| {
        let mut upstream = tasks.iter().filter(|(_, task)| holder.strip_prefix("task ") == Some(&task.id));
        let partition = upstream.find_map(|(_, task)| task.slowest_input.as_ref());
        partition.map_or_else(|| holder.clone(), |partition| format!("{partition}, through {holder}"))
    };
    let mut watermarks = Vec::new();
    for (_, task) in &tasks {
        for (id, step) in
            task.steps.iter().filter(|(_, step)| step.clock.is_some() || step.held_by.is_some() || step.waiting > 0)
        {
            let time = step.clock.and_then(|millis| jiff::Timestamp::from_millisecond(millis).ok());
            let time =
                time.map_or(if step.waiting > 0 { "-" } else { "not started" }.to_owned(), |time| time.to_string());
            let holder = listed(step.held_by.iter().map(traced));
            let holder = if step.waiting > 0 { format!("{holder} ({} records wait)", step.waiting) } else { holder };
            watermarks.push([id.clone(), task.id.clone(), time, holder]);
        }
    }
    if !watermarks.is_empty() {
        watermarks.sort_by(|a, b| a[0].cmp(&b[0]));
        output.line("")?;
        output.table(["STEP", "TASK", "CLOCK", "HELD BY"], &watermarks)?;
    }
    Ok(())
}

/// With `is_detailed`, this also tells of a last rebuild that needs no attention.
fn show_reasons(
    cluster: &Cluster,
    topologies: &BTreeMap<&str, Copies<'_>>,
    is_detailed: bool,
    output: &mut Output,
) -> Outcome {
    let mut lines = Vec::new();
    for Member { status, error, .. } in &cluster.instances {
        let instance = &status.instance;
        lines.extend(error.iter().map(|error| (BAD, "unreachable".to_owned(), format!("{instance}: {error}"))));
        lines.extend(status.troubles.iter().map(|why| (BAD, "trouble".to_owned(), format!("on {instance}: {why}"))));
        let rejections = status.rejected.iter().map(|file| format!("on {instance}: {}", file.error));
        lines.extend(rejections.map(|line| (BAD, "rejected".to_owned(), line)));
    }
    for (instance, topology) in topologies.values().flatten() {
        let failures = topology.tasks.iter().filter_map(|task| Some(format!("{}: {}", task.id, task.error.as_ref()?)));
        let mut errors: Vec<_> = failures.collect();
        errors.extend(topology.error.clone().filter(|error| !errors.contains(error)));
        let errors = errors.into_iter().map(|error| (BAD, error));
        for (style, why) in errors.chain(topology.reason.clone().map(|reason| (DOUBTFUL, reason))) {
            lines.push((style, topology.state.to_string(), format!("{} on {instance}: {why}", topology.name)));
        }
    }
    for (name, copies) in topologies {
        let rebuilds = || copies.iter().filter_map(|(instance, topology)| Some((instance, topology.rebuild.as_ref()?)));
        let outcomes = copies.iter().filter_map(|(_, topology)| topology.last_rebuild.as_ref());
        if let Some((_, rebuild)) = rebuilds().max_by_key(|(_, rebuild)| (rebuild.build, rebuild.reason.is_some())) {
            lines.push((DOUBTFUL, "rebuilding".to_owned(), format!("{name}: {}", rebuild_status::progress(rebuild))));
        } else if let Some(outcome) = outcomes.max_by_key(|outcome| outcome.build)
            && (is_detailed || rebuild_status::needs_attention(outcome))
        {
            lines.push((DOUBTFUL, "rebuilt".to_owned(), format!("{name}: {outcome}")));
        }
        for (instance, error) in rebuilds().filter_map(|(instance, rebuild)| Some((instance, rebuild.error.as_ref()?)))
        {
            lines.push((BAD, "rebuild failed".to_owned(), format!("{name} on {instance}: {error}")));
        }
        let mut tasks = copies.iter().flat_map(|(_, topology)| topology.all_tasks());
        if tasks.any(|task| task.state == TaskState::Failed && task.failed_at.is_some()) {
            let ways_out =
                format!("save a file that can take the record, or pass over it with `anabranch skip {name}`");
            lines.push((DOUBTFUL, "hint:".to_owned(), ways_out));
        }
    }
    if !lines.is_empty() {
        output.line("")?;
    }
    lines
        .iter()
        .try_for_each(|(style, label, text)| output.labelled(*style, label, format!(" {}", printable_line(text))))
}

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "-".to_owned() } else { items.join(", ") }
}
