//! Reading what only Kafka does to a log, and reading at scale.

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::*;

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn thousands_of_waiting_fetches_share_a_few_requests() {
    let (proxy, _, f) = behind_proxy(&[]).await;
    let partitions: [_; 100] = f.create("t", TopicKind::Events).await;
    let (direct, _) = shared().await;
    let mut writer = f.through(direct).writer("w").await;
    proxy.take_seen();

    let mut waiting: FuturesUnordered<_> =
        partitions.iter().cycle().take(3000).map(|partition| f.fetch(partition, Offset(0), true)).collect();
    let served = async {
        for _ in 0..30 {
            assert_eq!(shown(&[waiting.next().await.unwrap().unwrap()]), "a");
        }
    };
    in_time(async { tokio::join!(served, write(&mut writer, &partitions[7], "a")).1.unwrap() }).await;
    let count = |wanted, seen: &[(ApiKey, i16)]| seen.iter().filter(|(api, _)| *api == wanted).count();
    let seen = proxy.take_seen();
    assert!(count(ApiKey::ApiVersions, &seen) <= 4 && count(ApiKey::Fetch, &seen) < 300, "{seen:?}");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn batches_above_the_limit_reach_every_reader() {
    let (_, f) = shared().await;
    let partitions: [_; 12] = f.create("t", TopicKind::Events).await;
    let value = "x".repeat(900_000);
    let mut writer = f.writer("w").await;
    writer.append(&partitions.clone().map(|partition| (partition, batch(&value)))).await.unwrap();
    writer.commit(None).await.unwrap();
    let read = |partition| f.log.fetch(Fetch { partition, from: Offset(0), max_bytes: 1000, wait: true });
    for chunk in in_time(join_all(partitions.map(read))).await {
        assert!(shown(&[chunk.unwrap()]) == value);
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_compacted_topic_is_read_across_its_gaps() {
    let (kafka, f) = shared().await;
    let settings = [("cleanup.policy", "compact"), ("segment.ms", "1"), ("min.cleanable.dirty.ratio", "0")];
    let partition = foreign_topic(&kafka, &f, "t", &settings).await;
    let mut writer = f.writer("w").await;
    for records in ["a=1 b=1 c=1", "a=2", "c=2 a=3"] {
        append(&mut writer, &partition, "b=no").await.unwrap();
        writer.abort().await.unwrap();
        write(&mut writer, &partition, records).await.unwrap();
    }
    // Each write closes a segment, and only closed ones are compacted.
    in_time(eventually(async || {
        write(&mut writer, &partition, "z=0").await.unwrap();
        tokio::time::sleep(Duration::from_millis(200)).await;
        f.read(&partition).await.starts_with("b=1 c=2 a=3 z=0")
    }))
    .await;
    let (b, _) = f.placed(&partition).await[0];
    assert!(shown(&f.chunks(&partition, b.next()).await).starts_with("c=2 a=3"));
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn the_brokers_time_replaces_a_records_where_the_topic_says_so() {
    let (kafka, f) = shared().await;
    let partition = foreign_topic(&kafka, &f, "t", &[("message.timestamp.type", "LogAppendTime")]).await;
    let (mut writer, before) = (f.writer("w").await, now());
    writer.append(&[(partition.clone(), batch_at(1000, "a b"))]).await.unwrap();
    writer.commit(None).await.unwrap();
    let chunks = f.chunks(&partition, Offset(0)).await;
    let times: Vec<_> = chunks[0].records().map(|record| record.unwrap().timestamp).collect();
    assert!(times.len() == 2 && times.iter().all(|time| (before..=now()).contains(time)), "{times:?}");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_time_is_not_found_in_a_marker_or_an_aborted_record() {
    let (_, f) = shared().await;
    let [partition] = f.create("t", TopicKind::Repartition).await;
    let mut writer = f.writer("w").await;
    for (time, record) in [(1000, "a"), (9000, "no"), (2000, "b"), (3000, "c")] {
        writer.append(&[(partition.clone(), batch_at(time, record))]).await.unwrap();
        if record == "no" { writer.abort().await.unwrap() } else { drop(writer.commit(None).await.unwrap()) }
    }
    let (c, _) = f.placed(&partition).await[2];
    assert_eq!(f.offset(&partition, Position::Time(2500)).await, c);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_new_leader_whose_high_watermark_lags_is_asked_again() {
    let (proxy, _, f) = behind_proxy(&[]).await;
    let [partition] = f.create("t", TopicKind::Events).await;
    let mut writer = f.writer("w").await;
    append(&mut writer, &partition, "a b").await.unwrap();
    // The reply ends with the code, a timestamp, the offset, an epoch and three bytes of tags.
    let lagging = |reply: &mut [u8]| {
        let code = reply.len() - 25;
        reply[code..code + 18].fill(0);
        reply[code + 1] = kafka_protocol::ResponseError::OffsetNotAvailable.code() as u8;
    };
    proxy.once(ApiKey::ListOffsets, Fate::Edit(lagging));
    assert_eq!((f.offset(&partition, Position::End).await, proxy.faults()), (Offset(2), 1));
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_throttled_client_is_slow_and_loses_nothing() {
    let logged = Logged::from_now();
    let (_, f) = connect(&support::address(0), &[("client.id", "throttled")]).await;
    let [partition] = f.create("t", TopicKind::Events).await;
    let mut writer = f.writer("w").await;
    // The quota lets a megabyte through before it holds the client back.
    let records: Vec<_> = (0..13).map(|number| format!("{number}={}", "x".repeat(100_000))).collect();
    for record in &records {
        append(&mut writer, &partition, record).await.unwrap();
    }
    let end = writer.commit(None).await.unwrap()[0].1;
    let (mut from, mut chunks) = (Offset(0), Vec::new());
    while from < end {
        let request = Fetch { partition: partition.clone(), from, max_bytes: 200_000, wait: true };
        chunks.push(in_time(f.log.fetch(request)).await.unwrap());
        from = chunks[chunks.len() - 1].next;
    }
    assert!(shown(&chunks) == records.join(" "));
    assert!(!logged.lines_with("throttles this client").is_empty());
}
