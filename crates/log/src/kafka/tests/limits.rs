//! Writers under a broker's limits: quotas, the longest transaction, and the expiry of ids.

use super::support::Brokers;
use super::*;
use crate::contract::group::{Peer, write_as};

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_quota_does_not_time_a_transaction_out() {
    let logged = Logged::from_now();
    let under = async |version| {
        let settings = [("client.id", &*format!("rationed-{version}")), ("transaction.version", version)];
        let (_, f) = connect(&support::address(0), &settings).await;
        let [partition] = f.create("t", TopicKind::Events).await;
        // The quota lets two megabytes through, and then holds the last batch back for 5 s.
        let sizes = [1_000_000, 1_000_000, 1_000_000, 1];
        let batches = sizes.map(|bytes| (partition.clone(), batch(&"x".repeat(bytes))));
        let mut writer = f.log.writer(&f.name("w"), Duration::from_secs(3)).await.unwrap();
        writer.append(&batches).await.unwrap();
        writer.commit(None).await.unwrap();
        assert_eq!(Vec::from_iter(f.read(&partition).await.split(' ').map(str::len)), sizes);
    };
    in_time(async { tokio::join!(under("1"), under("2")) }).await;
    assert!(logged.lines_with("quota").iter().any(|line| line.contains("WARN") && line.contains("`rationed-1`")));
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_writer_makes_do_with_the_longest_timeout_that_the_broker_allows() {
    let (_, f) = shared().await;
    let [partition] = f.create("t", TopicKind::Events).await;
    let mut writer = f.log.writer(&f.name("w"), Duration::from_secs(2 * 3600)).await.unwrap();
    write(&mut writer, &partition, "a").await.unwrap();
    assert_eq!(f.read(&partition).await, "a");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_writer_goes_on_after_the_broker_has_forgotten_its_id() {
    let expiry =
        ["transactional.id.expiration.ms=3000", "transaction.remove.expired.transaction.cleanup.interval.ms=200"];
    let brokers = Brokers::start(1, &expiry);
    let address = &brokers.addresses()[0];
    let (_, f) = connect(address, &[("default.api.timeout.ms", "120000")]).await;
    let [partition] = f.create("t", TopicKind::Events).await;
    let member = Peer::new(&f, "a", 5 * LONG).settle().await.membership;
    let mut writers = Vec::new();
    for (version, name) in [("1", "a"), ("2", "b"), ("1", "c"), ("2", "d")] {
        let log = connect(address, &[("transaction.version", version)]).await.0;
        let mut writer = f.through(log).writer(name).await;
        write_as(&member, &mut writer, &partition, name).await.unwrap();
        writers.push(writer);
    }
    in_time(eventually(async || {
        let address = address.clone();
        blocking(move || support::tool(&address, "transactions", "list")).await.lines().count() == 1
    }))
    .await;

    // A transaction may begin with its records, or with its fence.
    write_as(&member, &mut writers[0], &partition, "e").await.unwrap();
    write_as(&member, &mut writers[1], &partition, "f").await.unwrap();
    for writer in &mut writers[2..] {
        let fence = crate::Fence { membership: member.clone(), anchor: partition.clone() };
        writer.commit(Some(&fence)).await.unwrap();
    }
    assert_eq!(f.read(&partition).await, "a b c d e f");
}
