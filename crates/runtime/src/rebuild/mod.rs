//! The I/O around a rebuild's lifecycle, which the leader's pure function decides.
//!
//! Every instance measures each rebuild in the log, for its status. On the leader's instance, the same measurement
//! starts a round when a phase has finished. What is remembered between measurements only decides *when* a phase ends.
//! Whether it may end is read from the log each time, so a new leader needs nothing from the last one.
//!
//! | File | Job |
//! |---|---|
//! | `measure.rs` | Finds out from the log what a phase has left to do |
//! | `version.rs` | Reads what one set of tasks has committed |
//! | `tracker.rs` | Tells from a series of measurements whether a phase has finished or is held up, and the time left |
//! | `following.rs` | Gives the candidate's tasks the running version's progress |
//! | `moves.rs` | The progress that changes hands at a switch or a rename |
//! | `request.rs` | Checks a request to rebuild with no edit |
//! | `garbage.rs` | Deletes what ended builds have left |
//! | `orphans.rs` | Finds the topics of ended builds that a stalled task has created again |

mod following;
mod garbage;
mod measure;
mod moves;
mod orphans;
mod request;
mod tracker;
mod version;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

pub use following::{FollowedProgress, follows};
pub use garbage::{garbage_progress, garbage_topics};
pub use moves::{ProgressRecords, progress_after};
pub use tracker::Estimate;

use super::{InstanceState, RuntimeContext};
use anabranch_coordination::{Phase, PhaseReport, Rebuild, TopologyEntry};
use anabranch_types::Name;
use tracker::PhaseTracker;

/// While a topology writes nothing, the wait for each measurement adds to that pause.
const SWITCHING_POLL_EVERY: Duration = Duration::from_millis(10);
const LEADER_POLL_EVERY: Duration = Duration::from_millis(50);
const STATUS_POLL_EVERY: Duration = Duration::from_millis(500);

/// By topology, what this instance has seen of its rebuild. This lock is taken last.
#[derive(Default)]
pub struct RebuildTrackers(Mutex<BTreeMap<Name, PhaseTracker>>);

/// Runs the loops that serve rebuilds, until the instance stops.
pub async fn run(context: &RuntimeContext) {
    tokio::join!(
        watch(context),
        report_failures(context),
        following::keep(context),
        garbage::collect(context),
        orphans::sweep(context)
    );
}

/// Measures every rebuild for a round that this instance leads. One that cannot be measured is left out.
pub async fn report(context: &RuntimeContext) -> BTreeMap<Name, PhaseReport> {
    let reports = examine_all(context).await;
    let mut trackers = context.rebuilds.0.lock();
    for (name, report) in &reports {
        trackers.get_mut(name).into_iter().for_each(|tracker| tracker.note_reported(report, Instant::now()));
    }
    reports
}

async fn watch(context: &RuntimeContext) {
    loop {
        let phases = context.instance.until(|instance| Some(phases_of(instance)).filter(|all| !all.is_empty())).await;
        let reports = examine_all(context).await;
        let leads = context.instance.lock().members.leads();
        let is_news = |(name, report): (&Name, &PhaseReport)| {
            let entry = context.catalog(|catalog| catalog.entry(name).cloned());
            let trackers = context.rebuilds.0.lock();
            trackers.get(name).zip(entry).is_some_and(|(tracker, entry)| tracker.needs_round(report, &entry))
        };
        if leads && context.instance.lock().is_group_stable() && reports.iter().any(is_news) {
            context.instance.update(InstanceState::start_round);
        }

        let pause = match leads {
            true if phases.iter().any(|(_, phase)| pauses_output(*phase)) => SWITCHING_POLL_EVERY,
            true => LEADER_POLL_EVERY,
            false => STATUS_POLL_EVERY,
        };
        let moved_on = context.instance.until(|instance| (phases_of(instance) != phases).then_some(()));
        let _ = timeout(pause, moved_on).await;
    }
}

/// B9: an edit replaces a rebuild that has failed on a stored row. The leader hears of a failure only in a round, so one
/// that happens after the edit has arrived, as on a restart, must start another.
async fn report_failures(context: &RuntimeContext) {
    let mut reported = Vec::new();
    loop {
        let changed = |instance: &InstanceState| Some(instance.edits_behind_failures()).filter(|now| *now != reported);
        let edits = context.instance.until(changed).await;
        if edits.iter().any(|edit| !reported.contains(edit)) {
            context.instance.update(InstanceState::start_round);
        }
        reported = edits;
    }
}

/// Each build that is being made, with its phase as of the last rebalance.
fn phases_of(instance: &InstanceState) -> Vec<(Name, Phase)> {
    let rebuilds = instance.members.entries().values().filter_map(|entry| entry.rebuild.as_ref());
    rebuilds.map(|rebuild| (rebuild.build.clone(), rebuild.phase)).collect()
}

/// Whether the topology reads no new input in this phase.
fn pauses_output(phase: Phase) -> bool {
    !matches!(phase, Phase::Building | Phase::Publishing)
}

async fn examine_all(context: &RuntimeContext) -> BTreeMap<Name, PhaseReport> {
    let entries: Vec<Arc<TopologyEntry>> =
        context.catalog(|catalog| catalog.entries().filter(|entry| entry.rebuild.is_some()).cloned().collect());
    context.rebuilds.0.lock().retain(|name, _| entries.iter().any(|entry| entry.name == *name));
    let examined = entries.iter().map(|entry| async move {
        Some((entry.name.clone(), examine(context, entry, entry.rebuild.as_deref()?).await?))
    });
    join_all(examined).await.into_iter().flatten().collect()
}

async fn examine(context: &RuntimeContext, entry: &TopologyEntry, rebuild: &Rebuild) -> Option<PhaseReport> {
    let goals = {
        let mut trackers = context.rebuilds.0.lock();
        let tracker = trackers.entry(entry.name.clone()).or_insert_with(|| PhaseTracker::new(rebuild, Instant::now()));
        tracker.enter(rebuild, Instant::now());
        tracker.goals()
    };
    let measured = measure::measure(context, entry, rebuild, goals).await;
    // The tasks meet the same error, and report it.
    let measured = measured.inspect_err(|error| {
        tracing::debug!(target: "anabranch::runtime::rebuild", "cannot measure {}: {error}", rebuild.build);
    });

    let mut instance = context.instance.lock();
    let mut trackers = context.rebuilds.0.lock();
    // A round may have moved the rebuild on meanwhile.
    let tracker = trackers.get_mut(&entry.name).filter(|tracker| tracker.is_of(rebuild))?;
    let (measured, now) = (measured.ok()?, Instant::now());
    // No progress is expected during a pause.
    if entry.controls.paused {
        tracker.excuse(now);
    }
    let counts = measured.counts;
    let status = tracker.take(measured, context.config.park_timeout, now);
    instance.note_estimate(&entry.name, tracker.estimate());
    Some(PhaseReport { build: rebuild.build.clone(), phase: rebuild.phase, status, counts })
}
