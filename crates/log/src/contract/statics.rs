//! Static members, which a restart replaces in place.

use super::group::{Peer, seen_by_leader, write_as};
use super::*;
use crate::Recovery::{Fenced, Replaced};
use crate::TopicKind::Events;

pub async fn a_restart_gets_the_old_assignment_and_begins_no_round(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let [mut a, mut b] = ["a", "b"].map(|name| Peer::of(&f, name, name, LONG));
    a.settle().await;
    let before = a.admit(&mut b).await;

    // The leader and the follower alike.
    let [mut c, mut d] = [("a", "c"), ("b", "d")].map(|(instance, name)| Peer::of(&f, instance, name, LONG));
    for ((restarted, old), assignment) in [&mut c, &mut d].into_iter().zip(&before).zip(["a2", "b1"]) {
        let joined = restarted.join().await.unwrap();
        assert_eq!((joined.membership.generation, joined.subscriptions), (old.membership.generation, None));
        assert_ne!(joined.membership.member, old.membership.member);
        assert_eq!(restarted.member.sync(Vec::new()).await.unwrap(), assignment);
        write_as(&joined.membership, &mut f.writer("w").await, &partition, assignment).await.unwrap();
    }
    assert_eq!(f.read(&partition).await, "a2 b1");

    let next: [_; 2] = tokio::join!(c.follow(), d.settle()).into();
    assert_eq!(seen_by_leader(&next), ["c2", "d2"]);
    assert_eq!(next[0].membership.generation, before[0].membership.generation + 1);
}

pub async fn the_replaced_member_is_told_so_and_cannot_commit(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let [mut old, mut new] = ["old", "new"].map(|name| Peer::of(&f, "a", name, LONG));
    let zombie = old.settle().await.membership;
    let (beat, joined) = tokio::join!(old.member.heartbeat(), new.join());
    assert_eq!(recovery(beat), Replaced);
    assert_eq!(recovery(old.member.sync(Vec::new()).await), Replaced);
    assert_eq!(recovery(old.join().await), Replaced);
    assert_eq!(recovery(write_as(&zombie, &mut f.writer("w").await, &partition, "no").await), Fenced);

    write_as(&joined.unwrap().membership, &mut f.writer("w").await, &partition, "yes").await.unwrap();
    assert_eq!(f.read(&partition).await, "yes");
}

pub async fn a_restart_during_a_round_takes_part_in_it(f: Fixture) {
    let [mut a, mut b, mut c] = [("a", "a"), ("b", "b"), ("b", "c")].map(|(id, name)| Peer::of(&f, id, name, LONG));
    a.settle().await;
    a.admit(&mut b).await;
    let restart = async {
        b.member.heartbeat().await.unwrap();
        c.settle().await
    };
    let joined: [_; 2] = tokio::join!(a.settle(), restart).into();
    assert_eq!(seen_by_leader(&joined), ["a3", "c1"]);
}

pub async fn one_whose_session_ran_out_comes_back_as_a_newcomer(f: Fixture) {
    let [mut a, mut b] = [("a", LONG), ("b", f.min_session)].map(|(name, session)| Peer::of(&f, name, name, session));
    a.settle().await;
    a.admit(&mut b).await;
    assert_eq!(seen_by_leader(&[a.follow().await]), ["a3"]);
    assert_eq!(recovery(b.member.heartbeat().await), Fenced);
    assert_eq!(seen_by_leader(&a.admit(&mut b).await), ["a4", "b2"]);
}

pub async fn one_that_leaves_frees_its_place_at_once(f: Fixture) {
    let [mut a, mut b] = ["a", "b"].map(|name| Peer::of(&f, name, name, LONG));
    a.settle().await;
    a.admit(&mut b).await;
    b.member.leave().await.unwrap();
    assert_eq!(seen_by_leader(&[tokio::time::timeout(LONG / 2, a.follow()).await.unwrap()]), ["a3"]);
}
