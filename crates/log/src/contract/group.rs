//! The group, and the fence that its generation makes.

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::*;
use crate::Recovery::{Fenced, Rejoin};
use crate::TopicKind::Events;
use crate::{Fence, Joined, Member, MemberConfig, Membership, Result, Writer};
use anabranch_types::Partition;

/// A member whose leader always assigns each member its own subscription.
pub struct Peer {
    pub member: Box<dyn Member>,
    name: &'static str,
    joins: u32,
}

impl Peer {
    pub fn new(f: &Fixture, name: &'static str, session_timeout: std::time::Duration) -> Self {
        Self { member: f.member(name, session_timeout), name, joins: 0 }
    }

    /// A static member. Those of one `instance` take each other's place.
    pub fn of(f: &Fixture, instance: &str, name: &'static str, session_timeout: std::time::Duration) -> Self {
        let config = MemberConfig { instance_id: Some(instance.into()), ..f.member_config(name, session_timeout) };
        Self { member: f.log.clone().member(config), name, joins: 0 }
    }

    fn subscription(&self) -> Bytes {
        format!("{}{}", self.name, self.joins).into()
    }

    pub async fn join(&mut self) -> Result<Joined> {
        self.joins += 1;
        self.member.join(self.subscription()).await
    }

    /// One whole round.
    pub async fn settle(&mut self) -> Joined {
        let joined = self.join().await.unwrap();
        let assignment = self.member.sync(joined.subscriptions.clone().unwrap_or_default()).await.unwrap();
        assert_eq!(assignment, self.subscription());
        joined
    }

    /// Takes part in the next round that someone else begins.
    pub async fn follow(&mut self) -> Joined {
        self.member.heartbeat().await.unwrap();
        self.settle().await
    }

    /// Adds `newcomer` to a group of which this is the only member.
    pub async fn admit(&mut self, newcomer: &mut Self) -> [Joined; 2] {
        tokio::join!(self.follow(), newcomer.settle()).into()
    }
}

/// The subscriptions that the one leader among `joined` saw.
pub fn seen_by_leader(joined: &[Joined]) -> Vec<Bytes> {
    assert!(joined.iter().all(|one| one.membership.generation == joined[0].membership.generation), "{joined:?}");
    let leaders: Vec<_> = joined.iter().filter_map(|one| one.subscriptions.as_ref()).collect();
    let [subscriptions] = leaders[..] else { panic!("not one leader: {joined:?}") };
    let mut seen: Vec<_> = subscriptions.iter().map(|(_, bytes)| bytes.clone()).collect();
    seen.sort();
    seen
}

pub async fn write_as(member: &Membership, writer: &mut Box<dyn Writer>, to: &Partition, records: &str) -> Result<()> {
    append(writer, to, records).await?;
    writer.commit(Some(&Fence { membership: member.clone(), anchor: to.clone() })).await.map(drop)
}

pub async fn a_lone_member_leads_and_each_join_is_a_generation(f: Fixture) {
    let mut a = Peer::new(&f, "a", LONG);
    let Joined { membership: first, subscriptions } = a.settle().await;
    assert_eq!(subscriptions, Some(vec![(first.member.clone(), "a1".into())]));
    assert_eq!(first.group, f.name("group"));
    assert!(first.member.0.starts_with('a'), "{first:?}");
    assert_eq!(a.settle().await.membership, Membership { generation: first.generation + 1, ..first });
}

pub async fn a_newcomer_or_any_member_can_begin_a_round(f: Fixture) {
    let [mut a, mut b, mut c] = ["a", "b", "c"].map(|name| Peer::new(&f, name, LONG));
    a.settle().await;
    let two = a.admit(&mut b).await;
    assert_eq!(seen_by_leader(&two), ["a2", "b1"]);
    let three: [_; 3] = tokio::join!(a.follow(), b.follow(), c.settle()).into();
    assert_eq!(seen_by_leader(&three), ["a3", "b2", "c1"]);
    let again: [_; 3] = tokio::join!(a.follow(), b.settle(), c.follow()).into();
    assert_eq!(seen_by_leader(&again), ["a4", "b3", "c2"]);

    let Membership { member, generation, .. } = &again[1].membership;
    assert_eq!((member, generation - 2), (&two[1].membership.member, two[1].membership.generation));
}

pub async fn a_member_that_the_leader_leaves_out_gets_nothing(f: Fixture) {
    let [mut a, mut b] = ["a", "b"].map(|name| Peer::new(&f, name, LONG));
    a.settle().await;
    let (led, followed) = tokio::join!(async { a.member.heartbeat().await.and(a.join().await) }, b.join());
    assert_eq!(seen_by_leader(&[led.unwrap(), followed.unwrap()]), ["a2", "b1"]);
    let assignments = join_all([&mut b, &mut a].map(|peer| peer.member.sync(Vec::new()))).await;
    assert_eq!(assignments.into_iter().map(Result::unwrap).collect::<Vec<_>>(), ["", ""]);
}

pub async fn a_round_that_is_overtaken_must_be_joined_again(f: Fixture) {
    let [mut a, mut b] = ["a", "b"].map(|name| Peer::new(&f, name, LONG));
    let first = a.join().await.unwrap();
    let slow_leader = async {
        a.member.heartbeat().await.unwrap();
        assert_eq!(recovery(a.member.sync(first.subscriptions.unwrap()).await), Rejoin);
        a.settle().await
    };
    let joined: [_; 2] = tokio::join!(slow_leader, b.settle()).into();
    assert_eq!(seen_by_leader(&joined), ["a2", "b1"]);
    assert_eq!(joined[0].membership.member, first.membership.member);
}

pub async fn heartbeats_keep_a_member_past_its_session_timeout(f: Fixture) {
    let [mut a, mut b] = [("a", LONG), ("b", f.min_session)].map(|(name, session)| Peer::new(&f, name, session));
    a.settle().await;
    let [_, before] = a.admit(&mut b).await;
    // A worker drops the call whenever it has something else to do.
    let interrupted = async {
        for _ in 0..20 {
            timeout(f.min_session / 10, b.member.heartbeat()).await.unwrap_err();
        }
    };
    tokio::select! {
        outcome = a.member.heartbeat() => panic!("a rebalance began: {outcome:?}"),
        () = interrupted => {}
    }
    let [_, after] = a.admit(&mut b).await;
    assert_eq!(after.membership.member, before.membership.member);
}

pub async fn a_silent_member_is_removed_fenced_and_comes_back_as_another(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let mut writer = f.writer("w").await;
    let [mut a, mut b] = [("a", f.min_session), ("b", LONG)].map(|(name, session)| Peer::new(&f, name, session));
    a.settle().await;
    let [zombie, _] = a.admit(&mut b).await;

    assert_eq!(seen_by_leader(&[b.follow().await]), ["b2"]);
    assert_eq!(recovery(write_as(&zombie.membership, &mut writer, &partition, "no").await), Fenced);
    assert_eq!(recovery(a.member.heartbeat().await), Fenced);
    let [_, reborn] = b.admit(&mut a).await;
    assert_ne!(reborn.membership.member, zombie.membership.member);
    write_as(&reborn.membership, &mut f.writer("w").await, &partition, "yes").await.unwrap();
    assert_eq!(f.read(&partition).await, "yes");
}

pub async fn a_removed_member_is_told_so_before_it_gets_another_id(f: Fixture) {
    let [mut a, mut b] = [("a", LONG), ("b", f.min_session)].map(|(name, session)| Peer::new(&f, name, session));
    a.settle().await;
    a.admit(&mut b).await;
    // This round waits for the silent member until its session ends.
    assert_eq!(seen_by_leader(&[a.settle().await]), ["a3"]);
    assert_eq!(recovery(b.join().await), Fenced);
    assert_eq!(seen_by_leader(&a.admit(&mut b).await), ["a4", "b3"]);
}

pub async fn a_leader_that_leaves_is_replaced_at_once_and_fenced(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let [mut a, mut b] = ["a", "b"].map(|name| Peer::new(&f, name, LONG));
    a.settle().await;
    let [left, _] = a.admit(&mut b).await;
    a.member.leave().await.unwrap();
    assert_eq!(seen_by_leader(&[timeout(LONG / 2, b.follow()).await.unwrap()]), ["b2"]);
    assert_eq!(recovery(write_as(&left.membership, &mut f.writer("w").await, &partition, "no").await), Fenced);
    assert_eq!(f.read(&partition).await, "");
}

pub async fn only_the_current_generation_commits(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let mut writer = f.writer("w").await;
    let [mut a, mut b] = ["a", "b"].map(|name| Peer::new(&f, name, LONG));
    let old = a.settle().await.membership;
    write_as(&old, &mut writer, &partition, "stable").await.unwrap();
    let through_a_round = async {
        a.member.heartbeat().await.unwrap();
        write_as(&old, &mut writer, &partition, "preparing").await.unwrap();
        let Joined { membership: new, subscriptions } = a.join().await.unwrap();
        assert_eq!(recovery(write_as(&old, &mut writer, &partition, "no").await), Rejoin);
        write_as(&new, &mut writer, &partition, "completing").await.unwrap();
        a.member.sync(subscriptions.unwrap_or_default()).await.unwrap();
    };
    tokio::join!(through_a_round, b.settle());
    assert_eq!(f.read(&partition).await, "stable preparing completing");
}

pub async fn the_fence_is_checked_at_the_commit_and_not_before(f: Fixture) {
    let [partition, anchor] = f.create("t", Events).await;
    let mut writer = f.writer("w").await;
    let mut a = Peer::new(&f, "a", LONG);
    let membership = a.settle().await.membership;
    append(&mut writer, &partition, "no").await.unwrap();
    a.settle().await;
    assert_eq!(recovery(writer.commit(Some(&Fence { membership, anchor })).await), Rejoin);
    assert_eq!(f.read(&partition).await, "");
}
