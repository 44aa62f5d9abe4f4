//! Brokers that offer older requests than Kafka 3.0 does, as Redpanda does. A proxy lowers what a real one offers.

use kafka_protocol::ResponseError;

use super::*;
use crate::contract::group::{Peer, write_as};

/// The newest version of each request in which Redpanda is behind Kafka 3.0, but for those that need topic ids.
const OLDER: [(ApiKey, i16); 6] = [
    (ApiKey::Produce, 7),
    (ApiKey::ListOffsets, 4),
    (ApiKey::InitProducerId, 3),
    (ApiKey::AddOffsetsToTxn, 1),
    (ApiKey::JoinGroup, 6),
    (ApiKey::SyncGroup, 4),
];

/// As `tests/kafka/kafka` formats the broker.
const CLUSTER_ID: &[u8] = b"MDEyMzQ1Njc4OWFiY2RlZg";

/// Changes a reply to ApiVersions, which lists each request as its key, two versions and no tags.
fn lower(reply: &mut [u8], newest: &[(ApiKey, i16)]) {
    let count = usize::from(reply[10]) - 1;
    for entry in reply[11..].chunks_mut(7).take(count) {
        if let Some((_, version)) = newest.iter().find(|(api, _)| entry[..2] == (*api as i16).to_be_bytes()) {
            entry[4..6].copy_from_slice(&version.to_be_bytes());
        }
    }
}

fn offering(edit: fn(&mut [u8])) -> Proxy {
    let proxy = Proxy::before(&[support::address(0)]);
    proxy.rule(move |api| if api == ApiKey::ApiVersions { Fate::Edit(edit) } else { Fate::Pass });
    proxy
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn the_fence_holds_with_older_requests() {
    let proxy = offering(|reply| lower(reply, &OLDER));
    let (_, f) = connect(&proxy.address(), &[]).await;
    let [.., partition]: [_; 3] = f.create("t", TopicKind::Events).await;
    let (mut peer, mut writer) = (Peer::new(&f, "a", LONG), f.writer("w").await);
    let earlier = peer.settle().await.membership;
    let large = "x".repeat(5000);
    write_as(&earlier, &mut writer, &partition, &large).await.unwrap();

    let present = peer.settle().await.membership;
    assert_eq!(recovery(write_as(&earlier, &mut writer, &partition, "no").await), Recovery::Rejoin);
    let mut successor = f.writer("w").await;
    assert_eq!(recovery(write_as(&present, &mut writer, &partition, "no").await), Recovery::Fenced);
    write_as(&present, &mut successor, &partition, "b").await.unwrap();
    assert_eq!(f.read(&partition).await, format!("{large} b"));
    let seen = proxy.take_seen();
    assert!(OLDER.iter().all(|older| seen.contains(older)), "{seen:?}");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_broker_without_topic_ids_is_refused_with_the_releases_that_have_them() {
    let proxy = offering(|reply| lower(reply, &[(ApiKey::Metadata, 8)]));
    let error = async { Kafka::connect(&KafkaConfig::new(&proxy.address())).await?.list_topics().await }.await;
    let error = error.unwrap_err();
    assert!(error.recovery == Recovery::Refused && error.message.contains("Redpanda"), "{error}");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_leader_that_redpanda_interrupts_says_that_topologies_cannot_run_there() {
    let rename = |reply: &mut [u8]| {
        let at = memchr::memmem::find(reply, CLUSTER_ID).unwrap();
        reply[at..][..9].copy_from_slice(b"redpanda.");
    };
    // The code comes last, but for an empty list of tags.
    let interrupt = |reply: &mut [u8]| {
        let at = reply.len() - 3;
        reply[at..][..2].copy_from_slice(&ResponseError::RebalanceInProgress.code().to_be_bytes());
    };
    for is_redpanda in [false, true] {
        let proxy = Proxy::before(&[support::address(0)]);
        proxy.rule(move |api| match api {
            ApiKey::Metadata if is_redpanda => Fate::Edit(rename),
            ApiKey::Heartbeat => Fate::Edit(interrupt),
            _ => Fate::Pass,
        });
        let mut peer = Peer::new(&connect(&proxy.address(), &[]).await.1, "a", LONG);
        peer.settle().await;
        peer.member.heartbeat().await.unwrap();
        peer.join().await.unwrap();
        let outcome = peer.member.heartbeat().await;
        assert_eq!(outcome.is_err_and(|error| error.message.contains("cannot run on Redpanda")), is_redpanda);
    }
}
