//! Commits, aborts, refusals, and the fence between writers of one name.

use super::*;
use crate::Position;
use crate::Recovery::{Fenced, MissingTopic, Refused};
use crate::TopicKind::{Changelog, Events};
use anabranch_types::{Offset, Partition};

pub async fn a_commit_shows_every_partition_and_says_where_each_ends(f: Fixture) {
    let [one, two, untouched] = f.create("t", Events).await;
    let [state] = f.create("state", Changelog).await;
    let mut writer = f.writer("w").await;
    write(&mut writer, &two, "before").await.unwrap();
    let batches = [(&one, "a b"), (&two, "x"), (&one, "c"), (&state, "k=1")];
    writer.append(&batches.map(|(partition, records)| (partition.clone(), batch(records)))).await.unwrap();
    append(&mut writer, &one, "d").await.unwrap();
    assert_eq!(shown(&[f.fetch(&one, Offset(0), false).await.unwrap()]), "");

    let mut ends = writer.commit(None).await.unwrap();
    ends.sort();
    let mut expected = Vec::new();
    for (partition, records) in [(state, "k=1"), (one, "a b c d"), (two, "before x")] {
        assert_eq!(f.read(&partition).await, records);
        let last = f.placed(&partition).await.pop().unwrap().0;
        expected.push((partition, last.next()));
    }
    assert_eq!(ends, expected);
    assert_eq!(f.read(&untouched).await, "");
}

pub async fn an_aborted_one_is_never_seen(f: Fixture) {
    let [partition, other] = f.create("t", Events).await;
    let mut writer = f.writer("w").await;
    for kept in ["a", "b"] {
        append(&mut writer, &partition, "no").await.unwrap();
        append(&mut writer, &other, "no").await.unwrap();
        writer.abort().await.unwrap();
        write(&mut writer, &partition, kept).await.unwrap();
    }
    assert_eq!([f.read(&partition).await, f.read(&other).await], ["a b", ""]);
}

pub async fn ending_one_that_never_began_does_nothing(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let mut writer = f.writer("w").await;
    writer.abort().await.unwrap();
    assert_eq!(writer.commit(None).await.unwrap(), []);
    write(&mut writer, &partition, "a").await.unwrap();
    writer.abort().await.unwrap();
    assert_eq!(writer.commit(None).await.unwrap(), []);
    assert_eq!(f.read(&partition).await, "a");
}

pub async fn interleaved_writers_end_their_own_transactions(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let (mut kept, mut aborted) = (f.writer("kept").await, f.writer("aborted").await);
    for record in ["a", "b", "c"] {
        append(&mut aborted, &partition, "no").await.unwrap();
        append(&mut kept, &partition, record).await.unwrap();
    }
    kept.commit(None).await.unwrap();
    aborted.abort().await.unwrap();
    assert_eq!(f.read(&partition).await, "a b c");
}

pub async fn many_in_a_row_keep_their_order(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let mut writer = f.writer("w").await;
    let numbers: Vec<_> = (0..50).map(|number| number.to_string()).collect();
    let mut expected = Vec::new();
    for number in numbers {
        expected.push((Offset(write(&mut writer, &partition, &number).await.unwrap().0 - 1), number));
    }
    assert_eq!(f.placed(&partition).await, expected);
}

pub async fn a_large_one_is_all_or_nothing_too(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let filler = "x".repeat(500_000);
    let mut writer = f.writer("w").await;
    let records = |round| (0..20).map(|number| format!("{round}{number}={filler}")).collect::<Vec<_>>();
    let batches = |round| records(round).iter().map(|record| (partition.clone(), batch(record))).collect::<Vec<_>>();
    writer.append(&batches("aborted")).await.unwrap();
    writer.abort().await.unwrap();
    writer.append(&batches("kept")).await.unwrap();
    assert_eq!(shown(&[f.fetch(&partition, Offset(0), false).await.unwrap()]).len(), 0);
    writer.commit(None).await.unwrap();
    assert!(f.read(&partition).await == records("kept").join(" "));
}

pub async fn a_refused_write_names_its_topic_and_aborts_the_rest(f: Fixture) {
    let [good] = f.create("good", Events).await;
    let [events] = f.create("events", Events).await;
    let [compacted] = f.create("compacted", Changelog).await;
    let too_large = "x".repeat(f.describe(&events.topic).await.unwrap().max_batch_bytes);
    let absent = Partition::new(&f.topic("absent"), 0);

    let mut writer = f.writer("w").await;
    for (partition, record, expected) in
        [(events, &*too_large, Refused), (compacted, "no-key", Refused), (absent, "a", MissingTopic)]
    {
        append(&mut writer, &good, "no").await.unwrap();
        let error = write(&mut writer, &partition, record).await.unwrap_err();
        assert_eq!((error.recovery, error.topic.as_ref()), (expected, Some(&partition.topic)), "{error}");
        assert!(error.message.contains(partition.topic.as_str()), "{error}");
        write(&mut writer, &good, "yes").await.unwrap();
    }
    assert_eq!(f.read(&good).await, "yes yes yes");
}

pub async fn a_batch_of_the_size_that_the_topic_allows_is_taken(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let limit = f.describe(&partition.topic).await.unwrap().max_batch_bytes;
    let nearly = limit - 100;
    let value = "x".repeat(nearly + limit - batch(&"x".repeat(nearly)).len_bytes());
    assert_eq!(batch(&value).len_bytes(), limit);
    write(&mut f.writer("w").await, &partition, &value).await.unwrap();
    assert!(f.read(&partition).await == value);
}

pub async fn a_new_writer_fences_the_old_and_ends_its_transaction(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let mut old = f.writer("w").await;
    write(&mut old, &partition, "a").await.unwrap();
    append(&mut old, &partition, "no").await.unwrap();

    let mut new = f.writer("w").await;
    assert_eq!(f.read(&partition).await, "a");
    assert_eq!(recovery(old.commit(None).await), Fenced);
    write(&mut new, &partition, "b").await.unwrap();
    assert_eq!(recovery(write(&mut old, &partition, "no").await), Fenced);
    write(&mut new, &partition, "c").await.unwrap();
    assert_eq!(f.read(&partition).await, "a b c");
}

pub async fn a_dropped_commit_is_settled_once_a_new_writer_is_open(f: Fixture) {
    let [one, two] = f.create("t", Events).await;
    let mut old = f.writer("w").await;
    append(&mut old, &one, "maybe").await.unwrap();
    append(&mut old, &two, "maybe").await.unwrap();
    drop(futures_util::FutureExt::now_or_never(old.commit(None)));

    let mut new = f.writer("w").await;
    let settled = f.read(&one).await;
    assert_eq!(f.read(&two).await, settled);
    write(&mut new, &one, "next").await.unwrap();
    assert_eq!(f.read(&one).await, format!("{settled} next").trim());
}

pub async fn a_reader_that_begins_at_the_latest_gets_all_of_an_open_one(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let mut writer = f.writer("w").await;
    write(&mut writer, &partition, "old").await.unwrap();
    assert_eq!(f.read(&partition).await, "old");
    writer.append(&[(partition.clone(), batch("a b"))]).await.unwrap();
    let latest = f.offset(&partition, Position::Latest).await;
    write(&mut writer, &partition, "c").await.unwrap();
    assert_eq!(shown(&f.chunks(&partition, latest).await), "a b c");
}
