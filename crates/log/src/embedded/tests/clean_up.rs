//! Compaction, retention and the freeing of space, with the real cleaner on a paused clock.

use std::collections::BTreeMap;

use super::*;
use crate::embedded::policy::{DAY, HOUR, SECOND, TOMBSTONE_RETENTION};
use crate::{Recovery, TopicKind};
use anabranch_types::Millis;

const RETENTION: Millis = 7 * DAY;
const BODIES: &str = "SELECT count(*) FROM bodies";

/// Jumps ahead, and lets the cleaner do what is then due.
async fn pass(millis: Millis) {
    tokio::time::advance(Duration::from_millis(millis as u64)).await;
    tokio::time::sleep(2 * cleaner::ROUND_INTERVAL).await;
}

#[tokio::test(start_paused = true)]
async fn compaction_keeps_each_keys_last_record_at_its_offset() {
    let (log, f) = simulated();
    let [partition] = f.create("t", TopicKind::Changelog).await;
    let mut writer = f.writer("w").await;
    for records in ["a=1 b=1", "a=2 c=1 b=2", "b=3 a=3"] {
        write(&mut writer, &partition, records).await.unwrap();
    }
    pass(DAY).await;
    let kept = [(3, "c=1"), (5, "b=3"), (6, "a=3")].map(|(offset, record)| (Offset(offset), record.to_owned()));
    assert_eq!(f.placed(&partition).await, kept);
    assert_eq!(number(&log, BODIES).await, 2);
    assert_eq!(f.offset(&partition, Position::Earliest).await, Offset(0));
    assert_eq!(shown(&f.chunks(&partition, Offset(4)).await), "b=3 a=3");
}

#[tokio::test(start_paused = true)]
async fn a_tombstone_stays_for_a_day_after_what_it_deleted_is_gone() {
    let (log, f) = simulated();
    let [partition] = f.create("t", TopicKind::Rows).await;
    let mut writer = f.writer("w").await;
    write(&mut writer, &partition, "a=1").await.unwrap();
    let end = write(&mut writer, &partition, "a=").await.unwrap();
    pass(30 * DAY).await;
    assert_eq!(f.read(&partition).await, "a=");
    pass(TOMBSTONE_RETENTION - HOUR).await;
    assert_eq!(f.read(&partition).await, "a=");
    pass(HOUR).await;

    // A reader of what is now only a gap must still reach the end.
    let chunk = f.fetch(&partition, Offset(0), true).await.unwrap();
    assert_eq!((chunk.next, chunk.batches.len()), (end, 0));
    assert_eq!(number(&log, BODIES).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_users_rows_are_all_there_for_an_hour_and_a_control_topic_is_compacted_early() {
    let (_, f) = simulated();
    let [rows] = f.create("rows", TopicKind::Rows).await;
    let [control] = f.create("control", TopicKind::Control).await;
    let mut writer = f.writer("w").await;
    for (partition, bytes) in [(&rows, 600_000), (&control, 6_000)] {
        for _ in 0..3 {
            write(&mut writer, partition, &format!("k={}", "x".repeat(bytes))).await.unwrap();
        }
    }
    pass(20 * SECOND).await;
    assert_eq!((f.placed(&rows).await.len(), f.placed(&control).await.len()), (3, 1));
    pass(HOUR).await;
    assert_eq!(f.placed(&rows).await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_compaction_of_many_steps_leaves_one_record_a_key() {
    let (_, f) = simulated();
    let [partition] = f.create("t", TopicKind::Changelog).await;
    let count = 2 * batches::WorkBudget::MAX_BATCHES + 3;
    let records: Vec<_> = (0..count).map(|number| format!("{}={number}", number % 3)).collect();
    let mut writer = f.writer("w").await;
    writer.append(&records.iter().map(|record| (partition.clone(), batch(record))).collect::<Vec<_>>()).await.unwrap();
    writer.commit(None).await.unwrap();
    pass(DAY).await;
    assert_eq!(f.read(&partition).await, records[count - 3..].join(" "));
}

#[tokio::test(start_paused = true)]
async fn a_compacted_topic_always_restores_the_same_table_as_its_twin() {
    fn apply(table: &mut BTreeMap<String, String>, records: &str) {
        for (key, value) in records.split_whitespace().filter_map(|record| record.split_once('=')) {
            drop(if value.is_empty() { table.remove(key) } else { table.insert(key.into(), value.into()) });
        }
    }
    for seed in 0..10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (log, f) = simulated();
        let [partition] = f.create("t", TopicKind::Control).await;
        let mut twin = BTreeMap::new();
        for round in 0..60 {
            let record =
                |_| format!("{}={}", random.u8(..12), round.to_string().repeat([0, 1, 900][random.usize(..3)]));
            let records = (0..1 + round % 5).map(record).collect::<Vec<_>>().join(" ");
            write(&mut f.writer("w").await, &partition, &records).await.unwrap();
            apply(&mut twin, &records);
            pass([0, 0, 10 * SECOND, HOUR, DAY][random.usize(..5)]).await;

            let mut restored = BTreeMap::new();
            apply(&mut restored, &f.read(&partition).await);
            assert!(restored == twin, "seed {seed}, round {round}");
        }
        for _ in 0..3 {
            pass(DAY).await;
        }
        assert_eq!(f.placed(&partition).await.len(), twin.len(), "seed {seed}");
        let miscounted =
            "SELECT clean_bytes + dirty_bytes - (SELECT coalesce(sum(bytes), 0) FROM batches) FROM partitions";
        assert_eq!(number(&log, miscounted).await, 0, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn retention_counts_from_the_write_and_not_from_the_events_time() {
    let (log, f) = simulated();
    let [partition] = f.create("t", TopicKind::Events).await;
    f.log.set_retention(&partition.topic, Retention::from_millis(Some(RETENTION))).await.unwrap();
    let mut writer = f.writer("w").await;
    writer
        .append(&[
            (partition.clone(), batch_at(0, "ancient")),
            (partition.clone(), batch_at(Millis::MAX / 2, "future")),
        ])
        .await
        .unwrap();
    writer.commit(None).await.unwrap();
    pass(RETENTION - HOUR).await;
    write(&mut writer, &partition, "young").await.unwrap();
    assert_eq!(f.read(&partition).await, "ancient future young");

    pass(HOUR).await;
    assert_eq!(f.placed(&partition).await, [(Offset(2), "young".to_owned())]);
    assert_eq!(recovery(f.fetch(&partition, Offset(1), false).await), Recovery::OutOfRange);
    pass(RETENTION).await;
    assert_eq!((f.offset(&partition, Position::Earliest).await, number(&log, BODIES).await), (Offset(3), 0));
}

#[tokio::test(start_paused = true)]
async fn records_are_kept_unless_their_topic_has_a_retention() {
    for kind in [TopicKind::Events, TopicKind::Rows] {
        let (_, f) = simulated();
        let [partition] = f.create("t", kind).await;
        let keep = async |age| f.log.set_retention(&partition.topic, Retention::from_millis(age)).await.unwrap();
        write(&mut f.writer("w").await, &partition, "a=1").await.unwrap();
        pass(3650 * DAY).await;
        write(&mut f.writer("w").await, &partition, "b=2").await.unwrap();
        assert_eq!(f.read(&partition).await, "a=1 b=2");

        keep(Some(DAY)).await;
        pass(0).await;
        assert_eq!(f.read(&partition).await, "b=2");
        keep(None).await;
        pass(3650 * DAY).await;
        assert_eq!(f.read(&partition).await, "b=2");
    }
}

#[tokio::test(start_paused = true)]
async fn a_repartition_topic_is_freed_by_trimming_alone() {
    let (log, f) = simulated();
    let [partition] = f.create("t", TopicKind::Repartition).await;
    let mut writer = f.writer("w").await;
    for records in ["a b", "c d", "e"] {
        write(&mut writer, &partition, records).await.unwrap();
    }
    pass(365 * DAY).await;
    assert_eq!(f.read(&partition).await, "a b c d e");
    assert_eq!(recovery(f.log.trim(&[(partition.clone(), Offset(6))]).await), Recovery::OutOfRange);
    f.log.trim(&[(partition.clone(), Offset(3))]).await.unwrap();
    pass(0).await;
    assert_eq!((f.read(&partition).await.as_str(), number(&log, BODIES).await), ("d e", 2));
}

#[tokio::test(start_paused = true)]
async fn a_deleted_topic_leaves_nothing_and_takes_nothing_from_its_successor() {
    let (log, f) = simulated();
    let [partition, _] = f.create("t", TopicKind::Changelog).await;
    let mut writer = f.writer("w").await;
    write(&mut writer, &partition, "k=old").await.unwrap();
    f.delete(&f.topic("t")).await;
    let [partition] = f.create("t", TopicKind::Changelog).await;
    write(&mut writer, &partition, "k=new").await.unwrap();
    pass(0).await;
    assert_eq!(f.read(&partition).await, "k=new");
    assert_eq!((number(&log, BODIES).await, number(&log, "SELECT count(*) FROM partitions").await), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn what_a_large_transaction_staged_is_freed_however_it_is_given_up() {
    let (log, f) = simulated();
    let [partition] = f.create("t", TopicKind::Events).await;
    let large = vec![(partition.clone(), batch("x")); batches::WorkBudget::MAX_BATCHES + 1];
    for ending in ["aborted", "replaced", "forgotten"] {
        let mut writer = f.writer("w").await;
        writer.append(&large).await.unwrap();
        pass(0).await;
        assert_eq!(number(&log, BODIES).await, batches::WorkBudget::MAX_BATCHES as i64, "{ending}");
        match ending {
            "aborted" => writer.abort().await.unwrap(),
            "replaced" => drop(f.writer("w").await),
            _ => pass(HOUR).await,
        }
        pass(0).await;
        assert_eq!(number(&log, BODIES).await, 0, "{ending}");
        assert_eq!(
            writer.commit(None).await.map_err(|error| error.recovery).err(),
            (ending != "aborted").then_some(Recovery::Fenced)
        );
    }
    assert_eq!(f.read(&partition).await, "");
}

#[tokio::test(start_paused = true)]
async fn an_idle_log_writes_nothing() {
    let (log, f) = simulated();
    let mut writer = f.writer("w").await;
    for (name, kind) in [("events", TopicKind::Events), ("state", TopicKind::Changelog)] {
        let [partition] = f.create(name, kind).await;
        write(&mut writer, &partition, "k=1").await.unwrap();
    }
    let before = number(&log, "SELECT total_changes()").await;
    let partition = Partition::new(&f.topic("events"), 0);
    tokio::time::timeout(Duration::from_secs(3600), f.fetch(&partition, Offset(1), true)).await.unwrap_err();
    assert_eq!(number(&log, "SELECT total_changes()").await, before);
}
