//! The ways in which a commit can go wrong on Kafka.

use futures_util::future::join_all;
use kafka_protocol::messages::InitProducerIdRequest;

use super::*;
use crate::Recovery::{Fenced, MissingTopic, Rejoin, Retry, Unknown};
use crate::contract::group::{Peer, write_as};
use crate::{Fence, MemberId, Membership};

/// A writer and a lone member behind a proxy, and a partition for them.
pub struct CommitFixture {
    proxy: Proxy,
    f: Fixture,
    partition: Partition,
    writer: Box<dyn Writer>,
    peer: Peer,
    member: Membership,
    version: &'static str,
}

impl CommitFixture {
    pub async fn new(version: &'static str) -> Self {
        let (proxy, _, f) = behind_proxy(&[("transaction.version", version)]).await;
        let [partition] = f.create("t", TopicKind::Events).await;
        let mut peer = Peer::new(&f, "a", LONG);
        let member = peer.settle().await.membership;
        Self { writer: f.writer("w").await, proxy, f, partition, peer, member, version }
    }

    /// Replaces the writer by one that gives up after two seconds.
    async fn be_impatient(&mut self) {
        let settings = [("transaction.version", self.version), ("default.api.timeout.ms", "2000")];
        self.writer = self.f.through(connect(&self.proxy.address(), &settings).await.0).writer("w").await;
    }

    async fn append(&mut self, records: &str) -> Result<()> {
        append(&mut self.writer, &self.partition, records).await
    }

    async fn write(&mut self, records: &str) -> Result<()> {
        write_as(&self.member, &mut self.writer, &self.partition, records).await
    }

    async fn commit(&mut self) -> Result<()> {
        let fence = Fence { membership: self.member.clone(), anchor: self.partition.clone() };
        self.writer.commit(Some(&fence)).await.map(drop)
    }

    async fn read(&self) -> String {
        self.f.read(&self.partition).await
    }
}

pub async fn the_protocol_is_the_newest_that_both_sides_allow(mut setup: CommitFixture) {
    let broker_has_v2 = !std::env::var("KAFKA_VERSION").is_ok_and(|version| version.starts_with("3."));
    setup.write("a").await.unwrap();
    let seen = setup.proxy.take_seen();
    let v2 = setup.version == "2" && broker_has_v2;
    assert!(seen.contains(&(ApiKey::EndTxn, if v2 { 5 } else { 3 })), "{seen:?}");
    assert_eq!(seen.iter().any(|(api, _)| *api == ApiKey::AddPartitionsToTxn), !v2);
}

pub async fn a_refused_fence_is_never_followed_by_a_commit(mut setup: CommitFixture) {
    setup.append("no").await.unwrap();
    setup.peer.member.leave().await.unwrap();
    assert_eq!(recovery(setup.commit().await), Fenced);
    assert_eq!(setup.writer.commit(None).await.unwrap(), []);
    assert_eq!(setup.read().await, "");
}

pub async fn a_fence_that_kafka_would_not_check_does_not_pass(mut setup: CommitFixture) {
    let nobody = Membership { member: MemberId(String::new()), generation: -1, ..setup.member.clone() };
    assert_eq!(recovery(write_as(&nobody, &mut setup.writer, &setup.partition, "no").await), Fenced);

    setup.append("no").await.unwrap();
    let nowhere = Fence { membership: setup.member.clone(), anchor: Partition::new(&setup.f.topic("absent"), 0) };
    assert_eq!(recovery(setup.writer.commit(Some(&nowhere)).await), MissingTopic);

    setup.peer.settle().await;
    assert_eq!(recovery(setup.commit().await), Rejoin, "a transaction with no records is checked too");
    assert_eq!(setup.read().await, "");
}

pub async fn the_fence_comes_after_every_acknowledgement(mut setup: CommitFixture) {
    setup.proxy.once(ApiKey::Produce, Fate::DropReply);
    setup.write("a").await.unwrap();
    let steps = [ApiKey::Produce, ApiKey::TxnOffsetCommit, ApiKey::EndTxn];
    let mut seen: Vec<_> =
        setup.proxy.take_seen().into_iter().map(|(api, _)| api).filter(|a| steps.contains(a)).collect();
    assert_eq!(seen[..2], [ApiKey::Produce; 2]);
    seen.dedup();
    assert_eq!(seen, steps);
}

pub async fn after_a_harmless_rebalance_the_same_work_commits_once(mut setup: CommitFixture) {
    setup.append("a b").await.unwrap();
    let renewed = setup.peer.settle().await.membership;
    assert_eq!(recovery(setup.commit().await), Rejoin);
    setup.member = renewed;
    setup.write("a b").await.unwrap();
    assert_eq!(setup.read().await, "a b");
}

pub async fn the_end_counts_a_commit_that_is_about_to_land(mut setup: CommitFixture) {
    setup.append("a b").await.unwrap();
    assert_eq!(setup.f.offset(&setup.partition, Position::End).await, Offset(2));
    let early = setup.f.fetch(&setup.partition, Offset(0), false).await.unwrap();
    assert_eq!((early.next, early.end), (Offset(0), Offset(2)));
    let (read, committed) = tokio::join!(setup.f.read(&setup.partition), setup.writer.commit(None));
    assert_eq!((read.as_str(), committed.unwrap().len()), ("a b", 1));
}

pub async fn each_partition_read_to_its_own_end_shows_the_whole_commit(mut setup: CommitFixture) {
    let partitions: [_; 8] = setup.f.create("wide", TopicKind::Events).await;
    let mut from = Offset(0);
    for round in (0..40).map(|round| round.to_string()) {
        setup.writer.append(&partitions.clone().map(|partition| (partition, batch(&round)))).await.unwrap();
        let end = setup.writer.commit(None).await.unwrap()[0].1;
        for chunks in join_all(partitions.iter().map(|partition| setup.f.chunks(partition, from))).await {
            assert_eq!(shown(&chunks), round);
        }
        from = end;
    }
}

pub async fn an_open_transaction_blocks_readers_until_it_times_out(mut setup: CommitFixture) {
    let mut stalled = setup.f.log.writer(&setup.f.name("stalled"), Duration::from_secs(3)).await.unwrap();
    append(&mut stalled, &setup.partition, "no").await.unwrap();
    setup.write("a").await.unwrap();
    assert_eq!(setup.read().await, "a");
    assert_eq!(recovery(stalled.commit(None).await), Fenced);
    assert_eq!(setup.read().await, "a");
}

pub async fn a_writer_fenced_by_its_own_name_recovers(mut setup: CommitFixture) {
    setup.append("no").await.unwrap();
    // As the leader does for a member that it takes for departed.
    drop(setup.f.writer("w").await);
    assert_eq!(setup.read().await, "");
    assert_eq!(recovery(setup.write("no").await), Fenced);

    let mut zombie = std::mem::replace(&mut setup.writer, setup.f.writer("w").await);
    setup.append("a").await.unwrap();
    assert_eq!(recovery(write(&mut zombie, &setup.partition, "no").await), Fenced);
    setup.commit().await.unwrap();
    assert_eq!(setup.read().await, "a");
}

pub async fn a_lost_reply_to_any_request_changes_nothing(mut setup: CommitFixture) {
    let mut random = fastrand::Rng::with_seed(7);
    setup
        .proxy
        .rule(move |api| if api != ApiKey::ApiVersions && random.u8(..4) == 0 { Fate::DropReply } else { Fate::Pass });
    let mut expected = Vec::new();
    for round in 0..20 {
        let records = ["a", "b", "c"].map(|name| format!("{name}{round}"));
        setup.writer.append(&records.clone().map(|record| (setup.partition.clone(), batch(&record)))).await.unwrap();
        if round % 4 == 3 {
            setup.writer.abort().await.unwrap();
            setup.member = setup.peer.settle().await.membership;
        } else {
            setup.commit().await.unwrap();
            expected.extend(records);
        }
    }
    assert_eq!(setup.read().await, expected.join(" "));
    assert!(setup.proxy.faults() > 20);
}

pub async fn an_end_that_arrives_late_cannot_end_the_next_transaction(mut setup: CommitFixture) {
    setup.append("a").await.unwrap();
    setup.proxy.once(ApiKey::EndTxn, Fate::Delay);
    setup.commit().await.unwrap();
    setup.append("no").await.unwrap();
    assert_eq!(setup.proxy.deliver_late(), 1);

    setup.proxy.once(ApiKey::EndTxn, Fate::Delay);
    setup.writer.abort().await.unwrap();
    setup.append("b").await.unwrap();
    assert_eq!(setup.proxy.deliver_late(), 1);
    setup.write("c").await.unwrap();
    assert_eq!(setup.read().await, "a b c");
}

pub async fn records_that_arrive_late_do_not_join_the_next_transaction(mut setup: CommitFixture) {
    setup.be_impatient().await;
    setup.proxy.rule(|api| if api == ApiKey::Produce { Fate::Delay } else { Fate::Pass });
    let error = setup.append("no").await.unwrap_err();
    assert_eq!((error.recovery, error.topic.as_ref()), (Retry, Some(&setup.partition.topic)), "{error}");

    setup.proxy.rule(|_| Fate::Pass);
    setup.append("a").await.unwrap();
    assert!(setup.proxy.deliver_late() > 0);
    setup.write("b").await.unwrap();
    assert_eq!(setup.read().await, "a b");
}

pub async fn a_commit_with_no_answer_is_unknown_until_a_new_writer_reads_back(mut setup: CommitFixture) {
    for (fate, record) in [(Fate::DropReply, "served"), (Fate::Delay, "never-served")] {
        setup.be_impatient().await;
        setup.append(record).await.unwrap();
        setup.proxy.rule(move |api| if api == ApiKey::EndTxn { fate } else { Fate::Pass });
        assert_eq!(recovery(setup.commit().await), Unknown);
        assert_eq!(recovery(setup.append("no").await), Fenced);

        setup.proxy.rule(|_| Fate::Pass);
        setup.writer = setup.f.writer("w").await;
        setup.proxy.deliver_late();
        assert_eq!(setup.read().await, "served");
    }
}

pub async fn a_writer_goes_on_when_its_epochs_run_out(f: Fixture) {
    let [partition] = f.create("t", TopicKind::Events).await;
    drop(f.writer("w").await);
    let request = InitProducerIdRequest::default()
        .with_transactional_id(Some(text(&f.name("w"))))
        .with_transaction_timeout_ms(60_000);
    let (direct, _) = shared().await;
    let connection = direct.admin.get(&support::address(0).into()).await.unwrap();
    let mut epoch = 0;
    while epoch < i16::MAX - 5 {
        let replies = join_all((0..(i16::MAX - 5 - epoch).min(500)).map(|_| connection.send(&request))).await;
        epoch = replies.into_iter().map(|reply| reply.unwrap().producer_epoch).fold(epoch, i16::max);
    }
    let mut writer = f.writer("w").await;
    for record in ["a", "b", "c", "d", "e", "f"] {
        append(&mut writer, &partition, "no").await.unwrap();
        writer.abort().await.unwrap();
        write(&mut writer, &partition, record).await.unwrap();
    }
    let chunks = in_time(f.chunks(&partition, Offset(0))).await;
    assert_eq!(shown(&chunks), "a b c d e f");
    let ids: Vec<_> = chunks.iter().flat_map(|chunk| &chunk.batches).map(|batch| batch.header().producer_id).collect();
    assert_ne!(ids.first(), ids.last());
}
