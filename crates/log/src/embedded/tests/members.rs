//! What a group does here beyond the contract.

use tokio::time::{Instant, timeout};

use super::*;
use crate::Recovery;
use crate::contract::group::{Peer, seen_by_leader};
use crate::embedded::group::MIN_REBALANCE_TIMEOUT;

const SESSION: Duration = Duration::from_secs(10);

async fn pair(f: &Fixture) -> [Peer; 2] {
    let [mut a, mut b] = ["a", "b"].map(|name| Peer::new(f, name, SESSION));
    a.settle().await;
    a.admit(&mut b).await;
    [a, b]
}

#[tokio::test(start_paused = true)]
async fn a_silent_member_is_removed_when_its_session_ends() {
    let [mut a, _silent] = pair(&simulated().1).await;
    let start = Instant::now();
    a.member.heartbeat().await.unwrap();
    assert_eq!(start.elapsed(), SESSION);
}

#[tokio::test(start_paused = true)]
async fn nobody_is_removed_for_a_time_in_which_the_machine_slept() {
    let [mut a, mut b] = pair(&simulated().1).await;
    tokio::time::advance(100 * SESSION).await;
    let either = async {
        tokio::select! { one = a.member.heartbeat() => one, other = b.member.heartbeat() => other }
    };
    timeout(3 * SESSION, either).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_is_alive_but_never_syncs_holds_a_round_up_only_so_long() {
    let (_, f) = simulated();
    let mut stuck = Peer::new(&f, "a", SESSION);
    stuck.join().await.unwrap();
    let start = Instant::now();
    assert_eq!(recovery(stuck.member.heartbeat().await), Recovery::Fenced);
    assert_eq!(start.elapsed().as_millis(), MIN_REBALANCE_TIMEOUT as u128);
}

#[tokio::test(start_paused = true)]
async fn a_join_that_is_dropped_leaves_no_second_member() {
    let (_, f) = simulated();
    let [mut a, mut b] = ["a", "b"].map(|name| Peer::new(&f, name, SESSION));
    a.settle().await;
    timeout(SESSION / 10, b.join()).await.unwrap_err();
    let (joined_b, joined_a) = tokio::join!(biased; b.settle(), a.follow());
    assert_eq!(seen_by_leader(&[joined_a, joined_b]), ["a2", "b2"]);
}

#[tokio::test(start_paused = true)]
async fn a_session_timeout_out_of_range_is_refused_by_name() {
    let error = Peer::new(&simulated().1, "a", MIN_SESSION / 2).join().await.unwrap_err();
    assert_eq!(error.recovery, Recovery::Refused);
    assert_eq!(error.message, "the embedded log takes session timeouts from 1s to 24h, not 500ms");
}

#[tokio::test(start_paused = true)]
async fn a_resting_member_writes_four_times_a_session() {
    let (log, f) = simulated();
    let mut a = Peer::new(&f, "a", SESSION);
    a.settle().await;
    let before = number(&log, "SELECT total_changes()").await;
    timeout(10 * SESSION + SESSION / 10, a.member.heartbeat()).await.unwrap_err();
    assert_eq!(number(&log, "SELECT total_changes()").await - before, 40);
}

#[tokio::test(start_paused = true)]
async fn a_static_member_that_misses_a_round_is_kept_with_its_last_subscription() {
    let (_, f) = simulated();
    let [mut a, mut b] = ["a", "b"].map(|name| Peer::of(&f, name, name, 30 * SESSION));
    a.settle().await;
    a.admit(&mut b).await;
    let missed = b.settle().await;
    assert_eq!(seen_by_leader(std::slice::from_ref(&missed)), ["a2", "b2"]);
    timeout(10 * SESSION, b.member.heartbeat()).await.unwrap_err();

    let mut restarted = Peer::of(&f, "a", "c", 30 * SESSION);
    assert_eq!(restarted.join().await.unwrap().membership.generation, missed.membership.generation);
    assert_eq!(restarted.member.sync(Vec::new()).await.unwrap(), "a2");
}
