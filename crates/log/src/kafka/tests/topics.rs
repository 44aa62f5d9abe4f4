//! Topics with Kafka's own settings.

use super::*;
use crate::TopicKind::{Changelog, Events, Repartition};

const DAY: i64 = 86_400_000;

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn two_hundred_are_made_in_one_request_and_can_be_written_at_once() {
    let (proxy, _, f) = behind_proxy(&[]).await;
    let specs: Vec<_> = (0..200).map(|number| f.spec(&number.to_string(), 1, Changelog)).collect();
    let ids: Vec<_> = f.log.ensure_topics(&specs).await.unwrap().into_iter().map(|info| info.unwrap().id).collect();
    let mut writer = f.writer("w").await;
    let batches: Vec<_> = specs.iter().map(|spec| (Partition::new(&spec.topic, 0), batch("k=v"))).collect();
    writer.append(&batches).await.unwrap();
    assert_eq!(writer.commit(None).await.unwrap().len(), 200);
    assert_eq!(proxy.take_seen().iter().filter(|(api, _)| *api == ApiKey::CreateTopics).count(), 1);
    f.log.delete_topics(&specs.into_iter().map(|spec| spec.topic).zip(ids).collect::<Vec<_>>()).await.unwrap();
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn an_internal_topic_that_would_lose_records_is_reported_with_the_setting() {
    let (kafka, f) = shared().await;
    for (name, setting, kind, reason) in [
        ("a", ("retention.ms", "1000"), Repartition, "exists with `retention.ms=1000`, and needs `retention.ms=-1`"),
        ("b", ("cleanup.policy", "delete"), Changelog, "needs `cleanup.policy=compact`"),
        ("c", ("cleanup.policy", "compact,delete"), Changelog, "needs `retention.ms=-1`"),
    ] {
        foreign_topic(&kafka, &f, name, &[setting]).await;
        let error = f.ensure(name, 1, kind).await.unwrap_err();
        assert!(error.recovery == Recovery::Refused && error.message.contains(reason), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn a_topics_own_size_limit_is_told_and_enforced() {
    let (kafka, f) = shared().await;
    let partition = foreign_topic(&kafka, &f, "t", &[("max.message.bytes", "2000")]).await;
    assert_eq!(f.describe(&partition.topic).await.unwrap().max_batch_bytes, 2000);
    let error = write(&mut f.writer("w").await, &partition, &"x".repeat(2000)).await.unwrap_err();
    assert!(error.recovery == Recovery::Refused && error.message.contains("max.message.bytes"), "{error}");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn old_and_future_events_stay_in_internal_topics_and_an_output_that_drops_them_is_warned_about() {
    let logged = Logged::from_now();
    let (_, f) = shared().await;
    let ([internal], [output]) = (f.create("internal", Repartition).await, f.create("output", Events).await);
    let mut writer = f.writer("w").await;
    for _ in 0..2 {
        writer.append(&[&internal, &output].map(|to| (to.clone(), batch_at(now() - 30 * DAY, "old")))).await.unwrap();
    }
    writer.append(&[(internal.clone(), batch_at(now() + DAY, "future"))]).await.unwrap();
    writer.commit(None).await.unwrap();
    assert_eq!(f.read(&internal).await, "old old future");

    let warnings = logged.lines_with("retention.ms");
    assert!(matches!(&warnings[..], [warning] if warning.contains(output.topic.as_str())), "{warnings:?}");
}
