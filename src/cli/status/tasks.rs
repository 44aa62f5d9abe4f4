//! The tables of tasks and of watermarks in `anabranch status NAME`.

use anabranch::http::TopologySummary;
use anabranch::{TaskStatus, TopologyState};

use super::{Copies, listed};
use crate::cli::failure::Outcome;
use crate::cli::output::Output;

/// A removed topology's tasks are kept for the park timeout, but wait for nothing.
pub fn state(topology: &TopologySummary, task: &TaskStatus) -> String {
    if topology.state == TopologyState::Removed { "stopped".to_owned() } else { task.state.to_string() }
}

pub fn show(topology: &TopologySummary, copies: &Copies<'_>, output: &mut Output) -> Outcome {
    let mut tasks: Vec<(&str, &TaskStatus)> =
        copies.iter().flat_map(|(instance, topology)| topology.all_tasks().map(|task| (*instance, task))).collect();
    tasks.sort_by_key(|(_, task)| (task.id.rsplit_once('/').map(|(stage, n)| (stage, n.len(), n)), task.role));
    let row = |(instance, task): &(&str, &TaskStatus)| {
        let lag = match (task.lag, task.restore_lag) {
            (lag, None) => lag.to_string(),
            (0, Some(changes)) => format!("{changes} to restore"),
            (lag, Some(changes)) => format!("{lag}, and {changes} to restore"),
        };
        let (role, state) = (task.role.to_string(), state(topology, task));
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
