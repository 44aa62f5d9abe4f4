//! Fetching, offsets and trimming.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::*;
use crate::Recovery::{MissingTopic, OutOfRange};
use crate::TopicKind::{Events, Repartition};
use crate::{Fetch, Position};
use anabranch_types::batch::{BatchWriter, Chunk, Compression, HeadersBuf};
use anabranch_types::{Offset, Partition};

/// Longer than a broker holds an empty fetch by default, so that a log must ask again to keep waiting.
const A_WHILE: Duration = Duration::from_millis(700);

pub async fn records_come_back_as_written_in_every_codec(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let mut headers = HeadersBuf::default();
    [Some(&b"1"[..]), None, Some(b"")].into_iter().for_each(|value| headers.push(b"thrice", value));
    let (time, long) = (now(), b"\xff\0".repeat(500));
    let records = [
        (time, Some(&b"k"[..]), Some(&long[..]), headers.as_wire()),
        (time - 5000, None, Some(&[][..]), Default::default()),
        (time + 1, Some(&[][..]), None, Default::default()),
    ];
    let codecs = [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];
    let mut writer = f.writer("w").await;
    for codec in codecs {
        let mut batches = BatchWriter::new(codec, usize::MAX);
        records.iter().for_each(|&(time, key, value, headers)| batches.push(time, key, value, headers).unwrap());
        writer.append(&[(partition.clone(), batches.finish().remove(0))]).await.unwrap();
    }
    writer.commit(None).await.unwrap();

    let chunks = f.chunks(&partition, Offset(0)).await;
    let read = chunks.iter().flat_map(Chunk::records).map(Result::unwrap);
    let read: Vec<_> = read.map(|record| (record.timestamp, record.key, record.value, record.headers)).collect();
    assert_eq!(read, records.repeat(codecs.len()));
}

pub async fn a_fetch_may_start_inside_a_batch(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let mut writer = f.writer("w").await;
    write(&mut writer, &partition, "a b c").await.unwrap();
    write(&mut writer, &partition, "d e").await.unwrap();
    let placed = f.placed(&partition).await;
    assert_eq!(placed.len(), 5);
    for (index, (offset, _)) in placed.into_iter().enumerate() {
        assert_eq!(shown(&f.chunks(&partition, offset).await), "a b c d e"[2 * index..]);
    }
}

pub async fn a_small_limit_gives_one_batch_at_a_time(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let mut writer = f.writer("w").await;
    for records in ["a b", "c", "d e"] {
        append(&mut writer, &partition, records).await.unwrap();
    }
    let end = writer.commit(None).await.unwrap()[0].1;
    let (mut from, mut read) = (Offset(0), Vec::new());
    while from < end {
        let chunk = f.log.fetch(Fetch { partition: partition.clone(), from, max_bytes: 1, wait: true }).await.unwrap();
        from = chunk.next;
        read.push(shown(&[chunk]));
    }
    assert_eq!(read, ["a b", "c", "d e"]);
}

pub async fn a_fetch_that_does_not_wait_may_be_empty(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let chunk = f.fetch(&partition, Offset(0), false).await.unwrap();
    assert_eq!((chunk.from, chunk.next, chunk.end, chunk.batches.len()), (Offset(0), Offset(0), Offset(0), 0));
    assert_eq!(chunk.topic_id, f.describe(&partition.topic).await.unwrap().id);
}

pub async fn a_fetch_waits_for_a_commit_to_its_own_partition(f: Fixture) {
    let [partition, other] = f.create("t", Events).await;
    let mut writer = f.writer("w").await;
    let mut waiting = pin!(f.fetch(&partition, Offset(0), true));
    let meanwhile = async {
        write(&mut writer, &other, "elsewhere").await.unwrap();
        append(&mut writer, &partition, "here").await.unwrap();
        tokio::time::sleep(A_WHILE).await;
    };
    tokio::select! {
        chunk = &mut waiting => panic!("nothing was committed here: {chunk:?}"),
        () = meanwhile => {}
    }
    writer.commit(None).await.unwrap();
    assert_eq!(shown(&[waiting.await.unwrap()]), "here");
}

pub async fn waiting_fetches_delay_no_other(f: Fixture) {
    let [quiet, busy] = f.create("t", Events).await;
    let many = |partition| join_all((0..1000).map(|_| f.fetch(partition, Offset(0), true)).collect::<Vec<_>>());
    let answered = async {
        let (chunks, written) = tokio::join!(many(&busy), async { write(&mut f.writer("w").await, &busy, "a").await });
        written.unwrap();
        chunks
    };
    tokio::select! {
        biased;
        _ = many(&quiet) => panic!("nothing was written there"),
        chunks = answered => chunks.into_iter().for_each(|chunk| assert_eq!(shown(&[chunk.unwrap()]), "a")),
    }
}

pub async fn a_dropped_fetch_takes_nothing_from_the_next(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    timeout(A_WHILE / 10, f.fetch(&partition, Offset(0), true)).await.unwrap_err();
    write(&mut f.writer("w").await, &partition, "a").await.unwrap();
    assert_eq!(f.read(&partition).await, "a");
}

pub async fn a_waiting_fetch_ends_when_its_topic_is_deleted(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let mut waiting = pin!(f.fetch(&partition, Offset(0), true));
    timeout(A_WHILE / 10, &mut waiting).await.unwrap_err();
    f.delete(&f.topic("t")).await;
    assert_eq!(recovery(waiting.await), MissingTopic);
}

pub async fn what_is_not_there_is_an_error_even_for_a_waiting_fetch(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let missing = [Partition::new(&f.topic("absent"), 0), Partition::new(&partition.topic, 1)];
    for wait in [false, true] {
        assert_eq!(recovery(f.fetch(&partition, Offset(100), wait).await), OutOfRange);
        for partition in &missing {
            assert_eq!(recovery(f.fetch(partition, Offset(0), wait).await), MissingTopic, "{partition}");
        }
    }
    let answers = f.log.offsets(&[missing[0].clone(), partition], Position::End).await.unwrap();
    assert!(matches!(&answers[..], [Err(error), Ok(Offset(0))] if error.recovery == MissingTopic), "{answers:?}");
}

pub async fn a_time_finds_the_first_record_that_is_no_older(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    // In the past, so that no transaction marker is older than a record. The times are 0 10 20, 5, then 100 110.
    let start = now() - 60_000;
    let batches = [(0, "a b c"), (5, "d"), (100, "e f")].map(|(at, records)| batch_at(start + at, records));
    let mut writer = f.writer("w").await;
    writer.append(&batches.map(|batch| (partition.clone(), batch))).await.unwrap();
    let end = writer.commit(None).await.unwrap()[0].1;
    let placed = f.placed(&partition).await;

    for (at, index) in [(-1, 0), (0, 0), (5, 1), (20, 2), (21, 4), (110, 5)] {
        assert_eq!(f.offset(&partition, Position::Time(start + at)).await, placed[index].0, "at {at}");
    }
    let never = f.offset(&partition, Position::Time(start + 3_600_000)).await;
    assert!((end..=f.offset(&partition, Position::End).await).contains(&never), "{never}");
}

pub async fn trimming_moves_the_start_and_never_back(f: Fixture) {
    let [partition, other] = f.create("t", Repartition).await;
    let mut writer = f.writer("w").await;
    write(&mut writer, &other, "x").await.unwrap();
    write(&mut writer, &partition, "a b").await.unwrap();
    let end = write(&mut writer, &partition, "c d").await.unwrap();
    let placed = f.placed(&partition).await;
    let (b, d) = (placed[1].0, placed[3].0);

    for before in [d, b] {
        f.log.trim(&[(partition.clone(), before)]).await.unwrap();
        assert_eq!(f.offset(&partition, Position::Earliest).await, d);
    }
    assert_eq!([f.read(&partition).await, f.read(&other).await], ["d", "x"]);
    assert_eq!(recovery(f.fetch(&partition, b, false).await), OutOfRange);

    f.log.trim(&[(partition.clone(), end)]).await.unwrap();
    assert_eq!(f.read(&partition).await, "");
    assert!(write(&mut writer, &partition, "e").await.unwrap() > end);
    assert_eq!(f.read(&partition).await, "e");
}

pub async fn mirrored_offsets_change_nothing_that_is_read(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let end = write(&mut f.writer("w").await, &partition, "a b").await.unwrap();
    f.log.mirror_offsets(&f.name("mirror"), &[(partition.clone(), end)]).await.unwrap();
    assert_eq!(f.read(&partition).await, "a b");
}
