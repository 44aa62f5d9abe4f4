//! Prometheus metrics. They are worked out from the status at each scrape, so a series goes away with its topology.
//!
//! By default there is one series of a metric for each topology, so their number does not grow with the partitions.

use std::collections::BTreeSet;
use std::fmt::{Display, Write};

use anabranch_runtime::{COMMIT_BUCKETS_SECONDS, Status, StepStatus, TaskRole, TaskState, TaskStatus, TopologyState};
use anabranch_runtime::{Counts, RebuildOutcome, RebuildStatus, RuntimeContext, TopologyStatus};

/// A metric's name after `anabranch_`, its help, and how to read it.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

#[rustfmt::skip]
const OF_INSTANCE: [Metric<Status>; 8] = [
    ("start_time_seconds", "When the instance started, since the Unix epoch.", |it| Some(it.started as f64 / 1000.0)),
    ("workers", "The threads that run tasks.", |it| Some(it.workers.into())),
    ("ready", "1 if the instance is a member of its group.", |it| Some(u8::from(it.ready).into())),
    ("leader", "1 if it led the last rebalance.", |it| Some(u8::from(it.leader).into())),
    ("generation", "The group's generation, which each rebalance raises.", |it| Some(it.generation.into())),
    ("rebalances_requested_total", "Rebalances that it asked for.", |it| Some(it.rebalances_requested as f64)),
    ("rejected_files", "Files in the watched folder that were not taken.", |it| Some(it.rejected.len() as f64)),
    ("troubles", "What keeps it from working, such as a full disk.", |it| Some(it.troubles.len() as f64)),
];

const LAG_HELP: &str = "The ends of the inputs, less the committed progress.";

#[rustfmt::skip]
const OF_TOPOLOGIES: [Metric<TopologyStatus>; 4] = [
    ("lag_seconds", "How long the oldest unprocessed record has waited.", |it| Some(it.measures.lag_seconds)),
    ("lag_trend_records_per_second", "The change of the lag over 30 seconds.", |it| Some(it.measures.lag_trend)),
    ("topology_state_disk_bytes", "The disk space that its state takes.", |it| Some(it.measures.state_bytes as f64)),
    ("topology_paused", "1 if it is paused, whatever its state.", |it| Some(u8::from(it.paused).into())),
];

#[rustfmt::skip]
const SUMMED_GAUGES: [Metric<TopologyStatus>; 2] = [
    ("lag_records", LAG_HELP, |it| Some(it.lag as f64)),
    ("restore_lag_records", "Changelog offsets that its copies lack.",
        |it| Some(it.tasks.iter().filter_map(|task| task.restore_lag).sum::<u64>() as f64)),
];

/// These are not the sums of the present tasks' counters, which would fall when a task moves. Prometheus would take that
/// for a restart from 0.
#[rustfmt::skip]
const SUMMED_COUNTERS: [Metric<Counts>; 9] = [
    ("records_in_total", "Records read.", |it| Some(it.records_in as f64)),
    ("records_out_total", "Records written to the topology's outputs.", |it| Some(it.records_out as f64)),
    ("errors_skipped_total", "Records that failed and were passed over.", |it| Some(it.skipped as f64)),
    ("dead_letters_total", "Records written to the dead-letter topic.", |it| Some(it.dead_letters as f64)),
    ("tombstones_total", "Tombstones that a source left out.", |it| Some(it.tombstones as f64)),
    ("ahead_records_total", "Records too far in the future to move a clock.", |it| Some(it.ahead as f64)),
    ("late_records_total", "Records that came late for a step.", |it| Some(it.late as f64)),
    ("lookup_misses_total", "Lookups that found no row.", |it| Some(it.misses as f64)),
    ("restored_records_total", "Changelog offsets read.", |it| Some(it.restored as f64)),
];

#[rustfmt::skip]
const OF_ACTIVE_TASKS: [Metric<TaskStatus>; 6] = [
    ("records_in_total", "Records read.", |it| Some(it.records_in as f64)),
    ("records_out_total", "Records written to the topology's outputs.", |it| Some(it.records_out as f64)),
    ("errors_skipped_total", "Records that failed and were passed over.", |it| Some(it.skipped as f64)),
    ("dead_letters_total", "Records written to the dead-letter topic.", |it| Some(it.dead_lettered as f64)),
    ("tombstones_total", "Tombstones that a source left out.", |it| Some(it.tombstones as f64)),
    ("ahead_records_total", "Records too far in the future to move a clock.", |it| Some(it.ahead as f64)),
];

#[rustfmt::skip]
const OF_ALL_TASKS: [Metric<TaskStatus>; 2] = [
    ("restored_records_total", "Changelog offsets read.", |it| Some(it.restored as f64)),
    ("restore_lag_records", "Changelog offsets that a copy lacks.", |it| Some(it.restore_lag? as f64)),
];

#[rustfmt::skip]
const OF_STEPS: [Metric<StepStatus>; 4] = [
    ("lookup_misses_total", "Lookups that found no row.", |it| Some(it.misses as f64)),
    ("late_records_total", "Records that came late for a step.", |it| Some(it.late as f64)),
    ("clock_seconds", "A step's event time, since the Unix epoch.", |it| Some(it.clock? as f64 / 1000.0)),
    ("state_memory_bytes", "The memory that a step's state takes.", |it| Some(it.memory_bytes? as f64)),
];

#[rustfmt::skip]
const OF_REBUILDS: [Metric<RebuildStatus>; 3] = [
    ("rebuild_done_ratio", "The share of a rebuild's present phase that is done.", |it| Some(it.done)),
    ("rebuild_seconds_left", "How long the rest of that phase will take.", |it| Some(it.seconds_left? as f64)),
    ("rebuild_failed", "1 if a task of the rebuild has stopped here.", |it| Some(u8::from(it.error.is_some()).into())),
];

#[rustfmt::skip]
const OF_LAST_REBUILDS: [Metric<RebuildOutcome>; 4] = [
    ("last_rebuild_rows_written", "Rows that were new or had changed.", |it| Some(it.rows_written as f64)),
    ("last_rebuild_rows_deleted", "Rows that got a tombstone.", |it| Some(it.rows_deleted as f64)),
    ("last_rebuild_rows_left", "Old rows that another writer may have written.", |it| Some(it.rows_left as f64)),
    ("last_rebuild_new_failures", "Past records that only the new version fails on.", |it| Some(it.new_failures as f64)),
];

const TASK_STATES: [TaskState; 6] = {
    use TaskState::{Created, Failed, Parked, Paused, Restoring, Running};
    [Parked, Created, Restoring, Running, Paused, Failed]
};

/// The text format, version 0.0.4.
#[derive(Default)]
struct Exposition {
    text: String,
    family: &'static str,
}

/// With `detail`, the series of tasks and steps take the place of their sums.
pub fn render(context: &RuntimeContext, status: &Status, detail: bool) -> String {
    let mut out = Exposition::default();
    out.family("info", "gauge", "Always 1.");
    out.sample("", &[("app", &status.app), ("name", &status.instance), ("version", env!("CARGO_PKG_VERSION"))], 1);
    out.table(&OF_INSTANCE, || [(Vec::new(), status)]);
    out.family("state_disk_bytes", "gauge", "The disk space that all state takes.");
    out.sample("", &[], context.store.disk_bytes());

    let commits = context.commit_times.lock().clone();
    out.family("commit_duration_seconds", "histogram", "How long epochs took to commit.");
    let bounds = COMMIT_BUCKETS_SECONDS.iter().map(ToString::to_string).chain(["+Inf".to_owned()]);
    let mut count = 0;
    for (bound, within) in bounds.zip(commits.counts) {
        count += within;
        out.sample("_bucket", &[("le", &bound)], count);
    }
    out.sample("_sum", &[], commits.total.as_secs_f64());
    out.sample("_count", &[], count);
    of_topologies(context, status, &mut out);
    if detail {
        of_tasks(status, &mut out);
    } else {
        sums_of_tasks(context, status, &mut out);
    }
    of_rebuilds(status, &mut out);
    out.text
}

/// A removed topology has series for as long as its tasks are parked.
fn listed(status: &Status) -> impl Iterator<Item = &TopologyStatus> {
    status.topologies.iter().filter(|topology| topology.state != TopologyState::Removed || !topology.tasks.is_empty())
}

fn of_topologies(context: &RuntimeContext, status: &Status, out: &mut Exposition) {
    let topologies = || listed(status);
    out.family("attention", "gauge", "1 while a topology, or else the instance, needs attention for this reason.");
    let all = status.attention.iter().chain(topologies().filter_map(|topology| topology.attention.as_ref()));
    for (topology, kind) in all.map(|it| (it.topology.as_deref(), it.kind.to_string())).collect::<BTreeSet<_>>() {
        let labels: Labels<'_> =
            topology.map(|name| ("topology", name)).into_iter().chain([("kind", &*kind)]).collect();
        out.sample("", &labels, 1);
    }
    out.table(&OF_TOPOLOGIES, || topologies().map(|it| (vec![("topology", &*it.name)], it)));
    out.family("worker_seconds_total", "counter", "The time that workers have spent on a topology's tasks.");
    for name in topologies().map(|topology| &*topology.name) {
        out.sample("", &[("topology", name)], context.meters.totals_of(name).1.as_millis() as f64 / 1000.0);
    }
    out.family("topology_state", "gauge", "1 for the state that a topology is in.");
    topologies().for_each(|it| out.sample("", &[("topology", &it.name), ("state", &it.state.to_string())], 1));
    out.family("tasks", "gauge", "Copies of tasks, in any role, by state.");
    for (topology, state) in topologies().flat_map(|topology| TASK_STATES.map(|state| (topology, state))) {
        let count = topology.tasks.iter().filter(|task| task.state == state).count();
        out.sample("", &[("topology", &topology.name), ("state", &state.to_string())], count);
    }
}

fn sums_of_tasks(context: &RuntimeContext, status: &Status, out: &mut Exposition) {
    out.table(&SUMMED_GAUGES, || listed(status).map(|it| (vec![("topology", &*it.name)], it)));
    let counts: Vec<_> = listed(status).map(|it| (&*it.name, context.meters.totals_of(&it.name).0)).collect();
    out.table(&SUMMED_COUNTERS, || counts.iter().map(|(name, counts)| (vec![("topology", *name)], counts)));
}

fn of_tasks(status: &Status, out: &mut Exposition) {
    let topologies = || listed(status);
    out.family("lag_records", "gauge", LAG_HELP);
    for topology in topologies() {
        for task in topology.tasks.iter().filter(|task| task.role == TaskRole::Active) {
            out.sample("", &[("topology", &topology.name), ("task", &task.id)], task.lag);
        }
        if topology.tasks.is_empty() && topology.lag > 0 {
            out.sample("", &[("topology", &topology.name)], topology.lag);
        }
    }

    let tasks = || {
        let all = topologies().flat_map(|topology| topology.tasks.iter().map(|task| (&*topology.name, task)));
        let open = all.filter(|(_, task)| task.state != TaskState::Parked);
        open.map(|(topology, task)| (vec![("topology", topology), ("task", &*task.id)], task))
    };
    let active = || tasks().filter(|(_, task)| task.role == TaskRole::Active);
    out.table(&OF_ACTIVE_TASKS, active);
    out.table(&OF_ALL_TASKS, tasks);
    out.table(&OF_STEPS, || active().flat_map(|(labels, task)| by_step(labels, &task.steps)));
    let emitted: Metric<u64> = ("step_records_total", "Records that left a source, step or flow.", |n| Some(*n as f64));
    out.table(&[emitted], || active().flat_map(|(labels, task)| by_step(labels, &task.emitted)));
}

fn of_rebuilds(status: &Status, out: &mut Exposition) {
    let topologies = || listed(status);
    let rebuilds = || topologies().filter_map(|it| Some((&*it.name, it.rebuild.as_ref()?)));
    out.family("rebuild_phase", "gauge", "1 for the phase that a topology's rebuild is in.");
    rebuilds().for_each(|(name, it)| out.sample("", &[("topology", name), ("phase", &it.phase.to_string())], 1));
    out.table(&OF_REBUILDS, || rebuilds().map(|(name, rebuild)| (vec![("topology", name)], rebuild)));
    out.table(&OF_LAST_REBUILDS, || {
        topologies().filter_map(|it| Some((vec![("topology", &*it.name)], it.last_rebuild.as_ref()?)))
    });
}

type Labels<'a> = Vec<(&'a str, &'a str)>;

fn by_step<'a, T>(
    labels: Labels<'a>,
    steps: &'a std::collections::BTreeMap<String, T>,
) -> impl Iterator<Item = (Labels<'a>, &'a T)> {
    steps.iter().map(move |(step, item)| ([&labels[..], &[("step", step)]].concat(), item))
}

impl Exposition {
    fn table<'a, T: 'a, I: IntoIterator<Item = (Labels<'a>, &'a T)>>(
        &mut self,
        metrics: &[Metric<T>],
        items: impl Fn() -> I,
    ) {
        for (name, help, read) in metrics {
            self.family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
            let values = items().into_iter().filter_map(|(labels, item)| Some((labels, read(item)?)));
            values.for_each(|(labels, value)| self.sample("", &labels, value));
        }
    }

    fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        self.write(format_args!("# HELP anabranch_{name} {help}\n# TYPE anabranch_{name} {kind}\n"));
    }

    fn sample(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let family = self.family;
        self.write(format_args!("anabranch_{family}{suffix}"));
        for (at, (name, text)) in labels.iter().enumerate() {
            let text = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            self.write(format_args!("{}{name}=\"{text}\"", if at == 0 { '{' } else { ',' }));
        }
        self.write(format_args!("{} {value}\n", if labels.is_empty() { "" } else { "}" }));
    }

    fn write(&mut self, text: std::fmt::Arguments<'_>) {
        self.text.write_fmt(text).expect("a string takes any text");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_start_another_label_or_series() {
        let mut out = Exposition { family: "info", ..Exposition::default() };
        out.sample("", &[("name", "a\\\",b=\"c\"} 1\nforged")], 1);
        assert_eq!(out.text, concat!(r#"anabranch_info{name="a\\\",b=\"c\"} 1\nforged"} 1"#, "\n"));
    }
}
