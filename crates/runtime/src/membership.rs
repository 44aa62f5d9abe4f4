//! Keeps one worker a member of the group, through every rebalance.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::backoff::Backoff;
use super::board::Rejoin;
use super::{Board, Node, leading};
use anabranch_coordination::{Assignment, TaskKey};
use anabranch_log::{LogError, Member, MemberConfig, Recovery, Result};

const ACTIVITY: &str = "take part in the group";

/// Runs until the instance stops.
pub async fn keep(node: Arc<Node>, worker: u16) {
    let config = &node.config;
    let mut member = node.log.clone().member(MemberConfig {
        group: config.app.to_string(),
        client_id: format!("{}-{worker}", config.name),
        instance_id: config.instance_id.as_ref().map(|id| format!("{id}-{worker}")),
        session_timeout: config.session_timeout,
    });
    tokio::select! {
        biased;
        () = node.board.until(|board| board.is_leaving().then_some(())) => {}
        () = while_working(&node, worker, &mut *member) => {}
    }
    // A static member stays, so that nothing moves if it is back in time. If leaving fails, the session runs out.
    if config.instance_id.is_none() {
        let _ = member.leave().await;
    }
}

/// A worker that is stuck leaves the group, so that its tasks move, and joins again if it comes back to life.
async fn while_working(node: &Node, worker: u16, member: &mut dyn Member) {
    let pulse = node.pulse(worker);
    loop {
        tokio::select! {
            biased;
            () = rounds(node, worker, member) => return,
            () = pulse.stops() => {}
        }
        node.board.update(|board| {
            pulse.recall_store();
            board.evict(worker, pulse.patience);
        });
        // If leaving fails, the session runs out.
        let _ = member.leave().await;
        pulse.resumes().await;
        node.board.update(|board| board.readmit(worker));
    }
}

async fn rounds(node: &Node, worker: u16, member: &mut dyn Member) {
    node.board.until(|board| board.may_join(worker).then_some(())).await;
    let mut backoff = Backoff::default();
    loop {
        let Err(error) = round(node, worker, member, &mut backoff).await else { continue };
        match error.recovery {
            Recovery::Rejoin => {}
            Recovery::Replaced => return node.board.update(Board::give_way),
            Recovery::Fenced => node.board.update(|board| board.lose(worker, board.tenure(worker), error)),
            _ => pause_after(node, error, &mut backoff).await,
        }
    }
}

/// One rebalance, and the calm after it.
async fn round(node: &Node, worker: u16, member: &mut dyn Member, backoff: &mut Backoff) -> Result<()> {
    let report = node.board.update(|board| board.report(worker, || stored_tasks(node)));
    let joined = member.join(report.encode().into()).await?;
    node.board.update(|board| board.joined(worker, joined.membership.clone(), joined.subscriptions.is_some()));
    let assignments = match joined.subscriptions {
        Some(subscriptions) => while_member(member, leading::lead(node, &joined.membership, subscriptions)).await?,
        None => Vec::new(),
    };
    // Without an assignment that it can read, it cannot tell whether the leader has given its tasks away.
    let assignment = read_assignment(&member.sync(assignments).await?)
        .inspect_err(|error| node.board.update(|board| board.lose(worker, board.tenure(worker), error)))?;
    while_member(member, node.catalog.tail.reach(assignment.catalog_end)).await?;
    node.board.update(|board| board.synced(worker, assignment, &node.catalog.tail.table()));
    node.journal.recovered(ACTIVITY);
    if !node.board.lock().leads() {
        node.journal.recovered(leading::FITTING);
    }
    *backoff = Backoff::default();

    // While the log is away, a join could only make a rebalance that nobody needs once it is back.
    loop {
        match while_member(member, reason_to_rejoin(node, worker)).await {
            Err(error) if error.recovery == Recovery::Retry => {
                pause_after(node, error, backoff).await;
                let probe = tokio::time::timeout(node.config.session_timeout / 2, node.catalog.tail.catch_up());
                if while_member(member, async { Ok(probe.await) }).await.is_ok_and(|read| matches!(read, Ok(Ok(())))) {
                    node.journal.recovered(ACTIVITY);
                }
            }
            ended => return ended,
        }
    }
}

/// A leader gives nothing to a member whose report it cannot read.
fn read_assignment(bytes: &[u8]) -> Result<Assignment> {
    if bytes.is_empty() {
        let cause = "the group's leader could not read this instance's report; if it runs an older release, upgrade it";
        return Err(LogError::new(Recovery::Refused, cause));
    }
    Assignment::decode(bytes).map_err(|error| LogError::new(Recovery::Refused, error.to_string()))
}

/// Tells of the trouble, and waits for less than would cost the member its session.
async fn pause_after(node: &Node, error: LogError, backoff: &mut Backoff) {
    node.journal.trouble(ACTIVITY, error);
    tokio::time::sleep(backoff.next().min(node.config.session_timeout / 4)).await;
}

/// Heartbeats until `work` is done. A rebalance that begins meanwhile cuts it short.
async fn while_member<T>(member: &mut dyn Member, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        done = work => done,
        beat = member.heartbeat() => beat.and(Err(LogError::new(Recovery::Rejoin, "a rebalance has begun"))),
    }
}

async fn reason_to_rejoin(node: &Node, worker: u16) -> Result<()> {
    let mut planned = Rejoin::Never;
    loop {
        let changed = node.board.until(move |board| Some(board.rejoin(worker)).filter(|rejoin| *rejoin != planned));
        planned = match planned {
            Rejoin::Now => return Ok(()),
            Rejoin::Request(at) if at <= Instant::now() => break,
            Rejoin::Request(at) => tokio::time::timeout_at(at, changed).await.unwrap_or(planned),
            Rejoin::Never => changed.await,
        };
    }
    node.board.update(Board::request_rebalance);
    Ok(())
}

fn stored_tasks(node: &Node) -> BTreeSet<TaskKey> {
    let (holdings, catalog) = (node.store.holdings(), node.catalog.tail.table());
    holdings.iter().filter_map(|(topology, step, partition)| catalog.keeper_of(topology, step, *partition)).collect()
}
