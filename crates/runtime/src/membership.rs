//! Keeps one worker a member of the group, through every rebalance.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::backoff::Backoff;
use super::instance_state::now;
use super::{InstanceState, RuntimeContext, leader, upgrade};
use anabranch_coordination::member::Rejoin;
use anabranch_coordination::{Assignment, AssignmentTags, TaskKey};
use anabranch_log::{LogError, Member, MemberConfig, Recovery, Result};

const ACTIVITY: &str = "take part in the group";

/// Runs until the instance stops.
pub async fn keep(context: Arc<RuntimeContext>, worker: u16) {
    let config = &context.config;
    let mut member = context.log.clone().member(MemberConfig {
        group: config.app.to_string(),
        client_id: format!("{}-{worker}", config.name),
        instance_id: config.instance_id.as_ref().map(|id| format!("{id}-{worker}")),
        session_timeout: config.session_timeout,
    });
    tokio::select! {
        biased;
        () = context.instance.until(|instance| instance.is_leaving().then_some(())) => {}
        () = while_working(&context, worker, &mut *member) => {}
    }
    // A static member stays, so that nothing moves if it is back in time. If leaving fails, the session runs out.
    if config.instance_id.is_none() {
        let _ = member.leave().await;
    }
}

/// Takes part in the group while the worker responds. A stuck worker's member leaves, so that its tasks move, and joins
/// again if the worker recovers.
async fn while_working(context: &RuntimeContext, worker: u16, member: &mut dyn Member) {
    let watchdog = context.watchdog(worker);
    loop {
        tokio::select! {
            biased;
            () = rounds(context, worker, member) => return,
            () = watchdog.until_stuck() => {}
        }
        context.instance.update(|instance| {
            watchdog.revoke_store();
            instance.evict(worker, watchdog.stuck_timeout);
        });
        // If leaving fails, the session runs out.
        let _ = member.leave().await;
        watchdog.until_responsive().await;
        context.instance.update(|instance| instance.readmit(worker));
    }
}

async fn rounds(context: &RuntimeContext, worker: u16, member: &mut dyn Member) {
    context.instance.until(|instance| instance.members.may_join(worker).then_some(())).await;
    let mut backoff = Backoff::default();
    loop {
        let Err(error) = round(context, worker, member, &mut backoff).await else { continue };
        match error.recovery {
            Recovery::Rejoin => {}
            Recovery::Replaced => return context.instance.update(InstanceState::stop_as_replaced),
            Recovery::Fenced => {
                context.instance.update(|instance| instance.lose_tasks(worker, instance.ownership_epoch(worker), error))
            }
            _ => pause_after(context, error, &mut backoff).await,
        }
    }
}

/// Takes part in one rebalance, and then heartbeats until there is a reason for the next.
async fn round(context: &RuntimeContext, worker: u16, member: &mut dyn Member, backoff: &mut Backoff) -> Result<()> {
    let subscription =
        context.instance.update(|instance| instance.members.subscribe(worker, || stored_tasks(context), now()));
    let joined = member.join(subscription.encode_tagged(context.upgrade.subscription_tags()).into()).await?;
    context
        .instance
        .update(|instance| instance.joined(worker, joined.membership.clone(), joined.subscriptions.is_some()));
    let assignments = match joined.subscriptions {
        Some(subscriptions) => while_member(member, leader::lead(context, &joined.membership, subscriptions)).await?,
        None => Vec::new(),
    };
    // Without an assignment that it can read, it cannot tell whether the leader has given its tasks away.
    let (assignment, tags) = read_assignment(&member.sync(assignments).await?).inspect_err(|error| {
        context.instance.update(|instance| instance.lose_tasks(worker, instance.ownership_epoch(worker), error))
    })?;
    while_member(member, context.catalog.view.reach(assignment.catalog_end)).await?;
    let assignment = upgrade::on_assignment(context, &subscription, assignment, tags);
    context.instance.update(|instance| {
        instance.members.synced(worker, assignment, &context.catalog.view.table(), now());
        instance.log_rebuilds();
        instance.log_departures(&context.catalog.view.table());
    });
    context.event_log.recovered(ACTIVITY);
    if !context.instance.lock().members.leads() {
        context.event_log.recovered(leader::FITTING);
    }
    *backoff = Backoff::default();

    // While the log is unreachable, a join could only cause a rebalance that nobody needs once the log is back.
    loop {
        match while_member(member, reason_to_rejoin(context, worker)).await {
            Err(error) if error.recovery == Recovery::Retry => {
                pause_after(context, error, backoff).await;
                let probe = tokio::time::timeout(context.config.session_timeout / 2, context.catalog.view.catch_up());
                if while_member(member, async { Ok(probe.await) }).await.is_ok_and(|read| matches!(read, Ok(Ok(())))) {
                    context.event_log.recovered(ACTIVITY);
                }
            }
            ended => return ended,
        }
    }
}

/// A leader sends an empty assignment to a member whose subscription it cannot decode.
fn read_assignment(bytes: &[u8]) -> Result<(Assignment, AssignmentTags)> {
    if bytes.is_empty() {
        let cause = "the group's leader could not read this instance's report; if it runs an older release, upgrade it";
        return Err(LogError::new(Recovery::Refused, cause));
    }
    Assignment::decode_tagged(bytes).map_err(|error| LogError::new(Recovery::Refused, error.to_string()))
}

/// Reports the trouble, and backs off for less than would cost the member its session.
async fn pause_after(context: &RuntimeContext, error: LogError, backoff: &mut Backoff) {
    context.event_log.trouble(ACTIVITY, error);
    tokio::time::sleep(backoff.next().min(context.config.session_timeout / 4)).await;
}

/// Heartbeats until `work` is done. A rebalance that begins meanwhile cuts it short.
async fn while_member<T>(member: &mut dyn Member, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        done = work => done,
        beat = member.heartbeat() => beat.and(Err(LogError::new(Recovery::Rejoin, "a rebalance has begun"))),
    }
}

/// Waits until the member has a reason of its own to rejoin.
async fn reason_to_rejoin(context: &RuntimeContext, worker: u16) -> Result<()> {
    let mut decision = Rejoin::No;
    let reason = loop {
        let changed = context
            .instance
            .until(move |instance| Some(instance.members.rejoin(worker, now())).filter(|new| *new != decision));
        decision = match decision {
            Rejoin::Now(reason) => break reason,
            // After the timeout, the next turn of the loop asks again with the later time.
            Rejoin::NotBefore(at) => tokio::time::timeout_at(at.into(), changed).await.unwrap_or(decision),
            Rejoin::No => changed.await,
        };
    };
    tracing::debug!(target: "anabranch::runtime::membership", "worker {worker} rejoins: {reason}");
    context.instance.update(|instance| instance.members.will_rejoin(reason));
    Ok(())
}

fn stored_tasks(context: &RuntimeContext) -> BTreeSet<TaskKey> {
    let (stored_states, catalog) = (context.store.stored_states(), context.catalog.view.table());
    stored_states
        .iter()
        .filter_map(|(topology, step, partition)| catalog.task_with_state(topology, step, *partition))
        .collect()
}
