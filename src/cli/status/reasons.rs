//! The lines below the tables of `anabranch status`, which say what is wrong and why.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anabranch::http::{Cluster, Member, TopologySummary};
use anabranch::{AttentionKind, InputSample, TaskState, TaskStatus, TopologyState};
use clap::builder::styling::Style;

use super::rebuild::{needs_attention, progress};
use super::{Copies, CopiesByName, copies_of};
use crate::cli::failure::Outcome;
use crate::cli::output::Output;
use crate::cli::terminal::{BAD, DOUBTFUL, printable_line};

/// The overview shows this many failures of one topology, and this much of each record.
const BRIEF_FAILURES: usize = 2;
const BRIEF_VALUE_CHARS: usize = 400;

/// The lines about one instance or topology.
#[derive(Default)]
struct Reasons(Vec<(Style, String, String)>);

/// The worst comes last, where a terminal shows it however long the tables were. `is_detailed` leaves nothing out.
pub fn show(cluster: &Cluster, copies: &CopiesByName<'_>, is_detailed: bool, output: &mut Output) -> Outcome {
    let mut topologies = Vec::from_iter(&cluster.topologies);
    topologies.sort_by_key(|topology| topology.attention.as_ref().map(|attention| Reverse(attention.kind)));
    let mut reasons = Reasons::default();
    for topology in topologies {
        reasons.of_topology(topology, copies_of(copies, topology), is_detailed);
    }
    cluster.instances.iter().for_each(|member| reasons.of_instance(member));
    if !reasons.0.is_empty() {
        output.line("")?;
    }
    for (style, label, text) in &reasons.0 {
        output.labelled(*style, label, format!(" {}", printable_line(text)))?;
    }
    Ok(())
}

impl Reasons {
    fn add(&mut self, style: Style, label: impl ToString, text: impl Into<String>) {
        self.0.push((style, label.to_string(), text.into()));
    }

    fn of_instance(&mut self, Member { status, error, .. }: &Member) {
        let instance = &status.instance;
        status.rejected.iter().for_each(|file| self.add(BAD, "rejected", format!("on {instance}: {}", file.error)));
        status.troubles.iter().for_each(|why| self.add(BAD, "trouble", format!("on {instance}: {why}")));
        error.iter().for_each(|error| self.add(BAD, "unreachable", format!("{instance}: {error}")));
    }

    fn of_topology(&mut self, topology: &TopologySummary, copies: &Copies<'_>, is_detailed: bool) {
        let name = &topology.name;
        if let Some(attention) = &topology.attention
            && matches!(attention.kind, AttentionKind::Stuck | AttentionKind::Lagging)
        {
            let style = if attention.kind.is_fault() { BAD } else { DOUBTFUL };
            self.add(style, attention.kind, format!("on {}: {}", attention.instance, attention.message));
        }
        if BTreeSet::from_iter(copies.iter().filter_map(|(_, copy)| copy.revision.as_ref())).len() > 1 {
            let each = copies.iter().filter_map(|(instance, copy)| Some((instance, copy.revision.as_ref()?)));
            let each = Vec::from_iter(each.map(|(instance, revision)| format!("{revision:.8} on {instance}")));
            self.add(DOUBTFUL, "differs", format!("{name} has the revisions {}", each.join(", ")));
        }
        for (instance, copy) in copies {
            // An instance that lacks the file of a topology that others run has parked tasks, and has removed nothing.
            let state = if copy.state == TopologyState::Removed { topology.state } else { copy.state };
            let is_of_task = |error: &&String| copy.tasks.iter().any(|task| failure(task).as_ref() == Some(error));
            if let Some(error) = copy.error.as_ref().filter(|error| !is_of_task(error)) {
                self.add(BAD, state, format!("{name} on {instance}: {error}"));
            }
            if let Some(reason) = &copy.reason {
                self.add(DOUBTFUL, state, format!("{name} on {instance}: {reason}"));
            }
        }
        self.of_failed_tasks(name, copies, is_detailed);
        self.of_rebuild(name, copies, is_detailed);

        let mut tasks = copies.iter().flat_map(|(_, copy)| copy.all_tasks());
        if tasks.any(|task| task.state == TaskState::Failed && task.failed_at.is_some()) {
            let skip = format!("`anabranch skip {name}`");
            self.add(DOUBTFUL, "hint:", format!("save a file that can take the record, or pass over it with {skip}"));
            let other_way =
                match copies.iter().any(|(_, copy)| copy.tasks.iter().any(|it| it.state == TaskState::Failed)) {
                    true => "if many bad records follow each other, add `--while-failing`".to_owned(),
                    false => format!("`anabranch rollback {name}` goes back to the earlier file"),
                };
            self.add(DOUBTFUL, "hint:", other_way);
        }
    }

    fn of_failed_tasks(&mut self, name: &str, copies: &Copies<'_>, is_detailed: bool) {
        let tasks = copies.iter().flat_map(|(instance, copy)| copy.tasks.iter().map(move |task| (instance, task)));
        let failed = Vec::from_iter(tasks.filter_map(|(instance, task)| Some((instance, task, failure(task)?))));
        let shown = if is_detailed { failed.len() } else { failed.len().min(BRIEF_FAILURES) };
        for (instance, task, failure) in &failed[..shown] {
            // A reader gets no error's text, which would name the step.
            let is_named =
                |point: &&String| failure.contains(point.split_once('/').map_or(point.as_str(), |(_, step)| step));
            let place =
                task.failed_at.as_ref().filter(|point| !is_named(point)).map(|point| format!(" (at `{point}`)"));
            self.add(BAD, "failed", format!("{name} on {instance}: {failure}{}", place.unwrap_or_default()));
            task.record.iter().for_each(|record| self.of_record(record, is_detailed));
        }
        if let more @ 1.. = failed.len() - shown {
            self.add(
                BAD,
                "failed",
                format!("{name} in {more} more of its tasks, which `anabranch status {name}` shows"),
            );
        }
    }

    fn of_record(&mut self, record: &InputSample, is_detailed: bool) {
        let mut part = |label: &str, text: &str| self.add(Style::new(), format!("  {label}"), text);
        if let Some(key) = &record.key {
            part("key:", key);
        }
        let value = record.value.as_deref().unwrap_or("none (a tombstone)");
        let shown: String = value.chars().take(if is_detailed { usize::MAX } else { BRIEF_VALUE_CHARS }).collect();
        part("value:", &if shown.len() < value.len() { format!("{shown}...") } else { shown });
        if !is_detailed {
            return;
        }
        for (name, value) in &record.headers {
            part("header:", &value.as_ref().map_or(name.clone(), |value| format!("{name}={value}")));
        }
        if let Ok(time) = jiff::Timestamp::from_millisecond(record.time) {
            part("time:", &time.to_string());
        }
        if record.is_cut {
            let InputSample { topic, partition, offset, .. } = record;
            part(
                "cut:",
                &format!(
                    "`anabranch consume {topic} --partition {partition} --from {offset} --max 1` prints all of it"
                ),
            );
        }
    }

    /// With `is_detailed`, this also tells of a last rebuild that needs no attention.
    fn of_rebuild(&mut self, name: &str, copies: &Copies<'_>, is_detailed: bool) {
        let rebuilds = || copies.iter().filter_map(|(instance, copy)| Some((instance, copy.rebuild.as_ref()?)));
        let outcomes = copies.iter().filter_map(|(_, copy)| copy.last_rebuild.as_ref());
        if let Some((_, rebuild)) = rebuilds().max_by_key(|(_, rebuild)| (rebuild.build, rebuild.reason.is_some())) {
            self.add(DOUBTFUL, "rebuilding", format!("{name}: {}", progress(rebuild)));
        } else if let Some(outcome) = outcomes.max_by_key(|outcome| outcome.build)
            && (is_detailed || needs_attention(outcome))
        {
            self.add(DOUBTFUL, "rebuilt", format!("{name}: {outcome}"));
        }
        for (instance, rebuild) in rebuilds() {
            let Some(error) = &rebuild.error else { continue };
            self.add(BAD, "rebuild failed", format!("{name} on {instance}: {error}"));
            if let Some(record) =
                rebuild.tasks.iter().find(|task| task.error.is_some()).and_then(|it| it.record.as_ref())
            {
                self.of_record(record, is_detailed);
            }
        }
    }
}

fn failure(task: &TaskStatus) -> Option<String> {
    Some(format!("{}: {}", task.id, task.error.as_ref()?))
}
