//! Brokers that fall silent, die, move their duties or lose records.

use std::pin::pin;

use tokio::time::timeout;

use super::coordinator::{Coordinator, CoordinatorKey};
use super::support::Brokers;
use super::*;
use crate::Recovery::{Fenced, OutOfRange, Rejoin, Replaced, Retry};
use crate::contract::group::{Peer, write_as};

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_silent_connection_is_given_up_in_time_to_keep_the_session() {
    let (proxy, _, f) = behind_proxy(&[]).await;
    let mut peer = Peer::new(&f, "a", MIN_SESSION);
    let before = peer.settle().await.membership;
    proxy.once(ApiKey::Heartbeat, Fate::Silence);
    timeout(MIN_SESSION * 3 / 2, peer.member.heartbeat()).await.unwrap_err();
    assert_eq!((peer.settle().await.membership.member, proxy.faults()), (before.member, 1));
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_dropped_join_does_not_hold_up_leaving() {
    let (_, f) = shared().await;
    let [mut slow, mut hasty] = ["slow", "hasty"].map(|name| Peer::new(&f, name, LONG));
    slow.settle().await;
    tokio::select! {
        joined = hasty.join() => panic!("the round cannot have ended: {joined:?}"),
        begun = slow.member.heartbeat() => begun.unwrap(),
    }
    timeout(LONG / 4, hasty.member.leave()).await.unwrap().unwrap();
    assert_eq!(slow.settle().await.subscriptions.unwrap().len(), 1);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn calls_say_retry_while_the_broker_is_away_and_work_again_when_it_is_back() {
    let brokers = Arc::new(Brokers::start(1, &[]));
    let (_, patient) = connect(&brokers.addresses()[0], &[("default.api.timeout.ms", "120000")]).await;
    let f = patient.through(connect(&brokers.addresses()[0], &[("default.api.timeout.ms", "2000")]).await.0);
    let [kept] = patient.create("t", TopicKind::Events).await;
    let mut peer = Peer::new(&patient, "a", LONG);
    let member = peer.settle().await.membership;
    write_as(&member, &mut patient.writer("w").await, &kept, "a").await.unwrap();
    let mut writer = f.writer("w").await;
    let kept_end = f.chunks(&kept, Offset(0)).await.pop().unwrap().next;
    append(&mut writer, &kept, "no").await.unwrap();

    brokers.kill(1);
    let (specs, ends) = ([f.spec("new", 1, TopicKind::Events)], [(kept.clone(), kept_end)]);
    let mut newcomer = Peer::new(&f, "b", LONG);
    let failures = tokio::join!(
        async { recovery(f.log.list_topics().await) },
        async { recovery(f.log.ensure_topics(&specs).await) },
        async { recovery(f.fetch(&kept, kept_end, true).await) },
        async { recovery(f.log.mirror_offsets("mirror", &ends).await) },
        async { recovery(f.log.writer("other", LONG).await.map(drop)) },
        async { recovery(append(&mut writer, &kept, "no").await) },
        async { recovery(newcomer.join().await) },
    );
    assert_eq!(<[_; 7]>::from(failures), [Retry; 7]);

    let restarting = brokers.clone();
    blocking(move || restarting.restart()).await;
    in_time(eventually(async || match write_as(&member, &mut writer, &kept, "b").await {
        Err(error) if error.recovery == Retry => false,
        outcome => outcome.map(|()| true).unwrap(),
    }))
    .await;
    assert_eq!(shown(&f.chunks(&kept, kept_end).await), "b");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_static_member_outlasts_a_coordinator_that_restarts_between_join_and_sync() {
    let brokers = Arc::new(Brokers::start(1, &[]));
    let (_, f) = connect(&brokers.addresses()[0], &[("default.api.timeout.ms", "120000")]).await;
    let [mut a, mut b, mut restarted] = ["a", "b", "b"].map(|id| Peer::of(&f, id, id, LONG));
    a.settle().await;
    a.admit(&mut b).await;
    let restart = async {
        b.member.heartbeat().await.unwrap();
        restarted.join().await.unwrap()
    };
    let lost = tokio::join!(a.join(), restart).1.membership.generation;

    brokers.kill(1);
    let restarting = brokers.clone();
    blocking(move || restarting.restart()).await;
    assert_eq!(recovery(a.member.sync(Vec::new()).await), Rejoin);
    assert_eq!(recovery(restarted.member.sync(Vec::new()).await), Fenced);
    restarted.join().await.unwrap();
    restarted.member.sync(Vec::new()).await.unwrap();
    let (_, again) = in_time(async { tokio::join!(a.settle(), restarted.follow()) }).await;
    assert_eq!(again.membership.generation, lost, "the same number is given twice");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_static_member_outlasts_its_own_join_that_arrives_late() {
    let (proxy, _, f) = behind_proxy(&[]).await;
    let mut peer = Peer::of(&f, "a", "a", LONG);
    proxy.once(ApiKey::JoinGroup, Fate::Delay);
    peer.settle().await;
    assert_eq!(proxy.deliver_late(), 1);
    assert_eq!(recovery(peer.member.heartbeat().await), Fenced);
    peer.join().await.unwrap();
    peer.member.sync(Vec::new()).await.unwrap();

    Peer::of(&f, "a", "twin", LONG).join().await.unwrap();
    assert_eq!(recovery(peer.member.heartbeat().await), Replaced);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_static_member_that_is_replaced_twice_before_its_assignment_gives_way() {
    let (_, f) = shared().await;
    Peer::of(&f, "a", "first", LONG).settle().await;
    let mut peer = Peer::of(&f, "a", "a", LONG);
    for expected in [Fenced, Replaced] {
        peer.join().await.unwrap();
        Peer::of(&f, "a", "twin", LONG).join().await.unwrap();
        assert_eq!(recovery(peer.member.sync(Vec::new()).await), expected);
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn work_in_progress_outlives_its_broker_and_records_that_it_lost_are_noticed() {
    let brokers = Arc::new(Brokers::start(3, &[]));
    let addresses = brokers.addresses();
    let settings = |version| [("transaction.version", version), ("default.api.timeout.ms", "90000")];
    let (kafka, f) = connect(&addresses.join(","), &settings("2")).await;
    let (older, _) = connect(&addresses.join(","), &settings("1")).await;
    let partitions: [_; 3] = f.create("t", TopicKind::Events).await;
    let mut peer = Peer::new(&f, "a", LONG);
    let member = peer.settle().await.membership;

    // Everything that the writers depend on is put on the broker that coordinates the group.
    let host = async |key| {
        let mut coordinator = Coordinator::new(&kafka.cluster, &kafka.maintenance, key);
        coordinator.connection().await.map(|connection| connection.address().clone()).ok()
    };
    let victim = host(CoordinatorKey::Group(member.group.clone())).await.unwrap();
    let mut writers = Vec::new();
    let mut names = (0..).map(|number| f.name(&format!("w{number}")));
    for log in [&kafka, &older] {
        drop(log.writer(&f.name("first"), LONG).await.unwrap());
        let name = loop {
            let name = names.next().unwrap();
            if host(CoordinatorKey::Transaction(name.clone())).await.as_ref() == Some(&victim) {
                break name;
            }
        };
        writers.push(log.writer(&name, LONG).await.unwrap());
    }
    let on_victim = async |partitions: [Partition; 3]| {
        let leaders = kafka.cluster.leaders(&partitions.each_ref()).await.unwrap();
        partitions[leaders.into_iter().position(|leader| leader.unwrap().address == victim).unwrap()].clone()
    };
    let partition = &on_victim(partitions).await;
    let (unreplicated, _) = connect(&victim, &[("replication.factor", "1")]).await;
    let lost = on_victim(f.through(unreplicated).create("lost", TopicKind::Events).await).await;
    write(&mut writers[0], &lost, "a b").await.unwrap();
    let read_to = f.chunks(&lost, Offset(0)).await.pop().unwrap().next;
    for (writer, record) in writers.iter_mut().zip(["a", "b"]) {
        append(writer, partition, record).await.unwrap();
    }

    let mut waiting = pin!(f.fetch(partition, Offset(0), true));
    timeout(Duration::from_millis(50), &mut waiting).await.unwrap_err();
    let node = 1 + addresses.iter().position(|address| *address == victim).unwrap() as u16;
    brokers.kill(node);
    let finishing = async {
        for (writer, record) in writers.iter_mut().zip(["c", "d"]) {
            write_as(&member, writer, partition, record).await.unwrap();
        }
        assert!(shown(&[waiting.await.unwrap()]).starts_with('a'));
    };
    tokio::select! {
        outcome = peer.member.heartbeat() => panic!("the group did not stay as it was: {outcome:?}"),
        () = in_time(finishing) => {}
    }
    assert_eq!(f.read(partition).await, "a b c d");

    // As after an unclean election, the next leader lacks records that were read, and has others in their place.
    let segment = brokers.data(node).join(format!("{}-{}/{:020}.log", lost.topic, lost.index, 0));
    std::fs::OpenOptions::new().write(true).open(segment).unwrap().set_len(0).unwrap();
    let restarting = brokers.clone();
    blocking(move || restarting.restart()).await;
    write(&mut writers[0], &lost, "v w x y z").await.unwrap();
    let error = f.fetch(&lost, read_to, true).await.unwrap_err();
    assert!(error.recovery == OutOfRange && error.message.contains("lost records"), "{error}");
}
