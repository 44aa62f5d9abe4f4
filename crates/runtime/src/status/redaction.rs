//! A status for someone who may see no key or value.
//!
//! An error may quote a record in any form, so no text is searched or shortened here. Each field of free text is replaced
//! as a whole. The patterns name every field, so a field that is added does not compile until it is either passed on or
//! replaced.

use super::{RebuildOutcome, RebuildStatus, Rejected, Status, StepStatus, TaskStatus, TopologyStatus};

const HIDDEN: &str = "the cause is shown only to the roles steer and edit, since it may quote a record";

fn hide(text: &mut Option<String>) {
    text.iter_mut().for_each(|text| HIDDEN.clone_into(text));
}

impl Status {
    /// Replaces every text that could quote a key, a value or a file.
    #[doc(hidden)]
    pub fn redact(&mut self) {
        #[rustfmt::skip]
        let Self {
            topologies, rejected, troubles,
            instance: _, app: _, process: _, started: _, url: _, ready: _, leader: _, workers: _, generation: _,
            rebalances_requested: _, attention: _,
        } = self;
        topologies.iter_mut().for_each(redact_topology);
        for Rejected { error, file: _, topology: _ } in rejected {
            HIDDEN.clone_into(error);
        }
        troubles.fill(HIDDEN.to_owned());
    }
}

fn redact_topology(topology: &mut TopologyStatus) {
    #[rustfmt::skip]
    let TopologyStatus {
        error, reason, tasks, rebuild, last_rebuild,
        name: _, state: _, paused: _, revision: _, layout: _, lag: _, measures: _, attention: _,
    } = topology;
    hide(error);
    hide(reason);
    tasks.iter_mut().for_each(redact_task);
    if let Some(rebuild) = rebuild {
        #[rustfmt::skip]
        let RebuildStatus {
            reason, error, tasks,
            build: _, phase: _, steps: _, done: _, seconds_left: _, is_held_up: _,
        } = rebuild;
        hide(reason);
        hide(error);
        tasks.iter_mut().for_each(redact_task);
    }
    for RebuildOutcome { build: _, rows_written: _, rows_deleted: _, rows_left: _, new_failures: _ } in
        last_rebuild.iter()
    {}
}

fn redact_task(task: &mut TaskStatus) {
    #[rustfmt::skip]
    let TaskStatus {
        error, waiting, record, steps,
        id: _, worker: _, role: _, state: _, lag: _, lag_seconds: _, restore_lag: _, restored: _, failed_at: _,
        slowest_input: _, lags: _, emitted: _, records_in: _, records_out: _, skipped: _, dead_lettered: _,
        tombstones: _, ahead: _,
    } = task;
    hide(error);
    hide(waiting);
    *record = None;
    for StepStatus { clock: _, memory_bytes: _, held_by: _, waiting: _, is_stalled: _, late: _, misses: _ } in
        steps.values()
    {}
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn no_free_text_is_left_and_a_failure_still_shows() {
        let tasks = json!([{"error": "secret", "waiting": "secret", "record": {"key": "secret"}}]);
        let rebuild = json!({"error": "secret", "reason": "secret", "tasks": tasks});
        let topologies = json!([{"error": "secret", "reason": "secret", "tasks": tasks, "rebuild": rebuild}]);
        let rejected = json!([{"file": "t.yaml", "error": "secret"}]);
        let mut status: Status =
            from_value(json!({"topologies": topologies, "rejected": rejected, "troubles": ["secret"]})).unwrap();
        status.redact();
        assert!(!json!(status).to_string().contains("secret"), "{status:?}");
        assert_eq!(status.topologies[0].rebuild.as_ref().unwrap().error.as_deref(), Some(HIDDEN));
    }
}
