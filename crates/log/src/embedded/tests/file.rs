//! The file: shared, reopened, foreign, damaged and full. Two handles share nothing but it, as two processes would.

use std::pin::pin;

use futures_util::future::join_all;
use rusqlite::Connection;

use super::*;
use crate::contract::group::{Peer, seen_by_leader, write_as};
use crate::{LogError, Recovery, TopicKind};

fn two_handles(dir: &TempDir) -> (Fixture, Fixture) {
    let (_, one) = opened(dir);
    let other = one.through(opened(dir).0);
    (one, other)
}

fn connect(dir: &TempDir) -> Connection {
    Connection::open(dir.path().join(FILE_NAME)).unwrap()
}

#[track_caller]
fn assert_names(error: &LogError, dir: &TempDir, recovery: Recovery, cause: &str) {
    assert_eq!(error.message, format!("the embedded log `{}`: {cause}", dir.path().join(FILE_NAME).display()));
    assert_eq!(error.recovery, recovery);
}

#[tokio::test]
async fn what_was_committed_is_there_after_reopening() {
    let dir = TempDir::new().unwrap();
    let (_, f) = opened(&dir);
    let [partition] = f.create("t", TopicKind::Events).await;
    let info = f.describe(&partition.topic).await.unwrap();
    let mut writer = f.writer("w").await;
    write(&mut writer, &partition, "a b").await.unwrap();
    append(&mut writer, &partition, "no").await.unwrap();
    drop((writer, f));

    let (_, f) = opened(&dir);
    assert_eq!(f.describe(&partition.topic).await.unwrap(), info);
    assert_eq!(write(&mut f.writer("w").await, &partition, "c").await.unwrap(), Offset(3));
    assert_eq!(f.read(&partition).await, "a b c");
}

#[tokio::test]
async fn a_log_made_anew_gives_its_topics_other_ids() {
    let dirs = [(); 2].map(|()| TempDir::new().unwrap());
    let (_, one) = opened(&dirs[0]);
    let other = one.through(opened(&dirs[1]).0);
    let id = async |f: &Fixture| f.ensure("t", 1, TopicKind::Events).await.unwrap().id;
    assert_ne!(id(&one).await, id(&other).await);
}

#[tokio::test]
async fn handles_that_open_a_new_log_at_once_all_get_the_same() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("not/made/yet");
    let open = |_| {
        let path = path.clone();
        tokio::task::spawn_blocking(move || Embedded::open(&path).unwrap())
    };
    let logs: Vec<_> = join_all((0..4).map(open)).await.into_iter().map(|log| log.unwrap()).collect();
    let f = Fixture::new(logs[0].clone(), MIN_SESSION);
    let create = |log: Arc<Embedded>| async { f.through(log).ensure("t", 1, TopicKind::Events).await.unwrap() };
    let infos = join_all(logs.into_iter().map(create)).await;
    assert!(infos.iter().all(|info| *info == infos[0]), "{infos:?}");
}

#[tokio::test]
async fn a_waiting_fetch_notices_each_commit_of_another_handle() {
    let dir = TempDir::new().unwrap();
    let (one, other) = two_handles(&dir);
    let [partition] = one.create("t", TopicKind::Events).await;
    let mut writer = other.writer("w").await;
    for offset in 0..20 {
        let (chunk, written) =
            tokio::join!(in_time(one.fetch(&partition, Offset(offset), true)), write(&mut writer, &partition, "a"));
        assert_eq!(chunk.unwrap().next, written.unwrap());
    }
}

#[tokio::test]
async fn a_handle_that_has_missed_changes_wakes_all_its_waiters() {
    let dir = TempDir::new().unwrap();
    let (log, _) = opened(&dir);
    let watch = log.db.watch(WatchKey::group("any"));
    let changed = pin!(watch.changed());
    connect(&dir).execute("INSERT INTO changes VALUES (1000, 0, x'')", []).unwrap();
    in_time(changed).await;
}

#[tokio::test]
async fn handles_that_write_at_once_lose_and_reorder_nothing() {
    let dir = TempDir::new().unwrap();
    let (one, other) = two_handles(&dir);
    let [partition] = one.create("t", TopicKind::Events).await;
    let records = |name: &str| (0..40).map(|number| format!("{name}={number}")).collect::<Vec<_>>();
    let write_all = async |f: &Fixture, name| {
        let mut writer = f.writer(name).await;
        for record in records(name) {
            write(&mut writer, &partition, &record).await.unwrap();
        }
    };
    tokio::join!(write_all(&one, "a"), write_all(&other, "b"));
    let read = one.read(&partition).await;
    for name in ["a", "b"] {
        assert_eq!(read.split(' ').filter(|record| record.starts_with(name)).collect::<Vec<_>>(), records(name));
    }
}

#[tokio::test]
async fn handles_share_the_group_and_fence_each_other() {
    let dir = TempDir::new().unwrap();
    let (one, other) = two_handles(&dir);
    let [partition] = one.create("t", TopicKind::Events).await;
    let (mut a, mut b) = (Peer::new(&one, "a", MIN_SESSION), Peer::new(&other, "b", LONG));
    a.settle().await;
    let joined = in_time(a.admit(&mut b)).await;
    assert_eq!(seen_by_leader(&joined), ["a2", "b1"]);

    let survivor = in_time(b.follow()).await.membership;
    let mut zombie = one.writer("a").await;
    assert_eq!(recovery(write_as(&joined[0].membership, &mut zombie, &partition, "no").await), Recovery::Fenced);
    let mut replaced = one.writer("w").await;
    write_as(&survivor, &mut other.writer("w").await, &partition, "yes").await.unwrap();
    assert_eq!(recovery(write(&mut replaced, &partition, "no").await), Recovery::Fenced);
    assert_eq!(one.read(&partition).await, "yes");
}

#[tokio::test]
async fn reads_go_on_while_another_process_holds_the_write_lock() {
    let dir = TempDir::new().unwrap();
    let (_, f) = opened(&dir);
    let [partition] = f.create("t", TopicKind::Events).await;
    let mut writer = f.writer("w").await;
    write(&mut writer, &partition, "a").await.unwrap();
    let holder = connect(&dir);
    holder.execute_batch("BEGIN IMMEDIATE").unwrap();
    let read_and_release = async {
        assert_eq!(f.read(&partition).await, "a");
        holder.execute_batch("ROLLBACK").unwrap();
    };
    let (written, ()) = tokio::join!(write(&mut writer, &partition, "b"), read_and_release);
    assert_eq!(written.unwrap(), Offset(2));
}

#[tokio::test]
async fn a_file_that_cannot_be_used_is_refused_by_name_and_left_as_it_is() {
    let newer = "it has format version 3, and this release reads version 2; use a newer anabranch";
    let foreign = "it is another program's database; use another data directory";
    type Make = fn(&TempDir);
    let files: [(Make, _); 3] = [
        (
            |dir| schema::open(&dir.path().join(FILE_NAME)).unwrap().pragma_update(None, "user_version", 3).unwrap(),
            newer,
        ),
        (|dir| connect(dir).execute_batch("CREATE TABLE notes (text)").unwrap(), foreign),
        (|dir| std::fs::write(dir.path().join(FILE_NAME), [b'x'; 4096]).unwrap(), "file is not a database"),
    ];
    for (make, cause) in files {
        let dir = TempDir::new().unwrap();
        make(&dir);
        let before = std::fs::read(dir.path().join(FILE_NAME)).unwrap();
        assert_names(&Embedded::open(dir.path()).err().unwrap(), &dir, Recovery::Refused, cause);
        assert!(std::fs::read(dir.path().join(FILE_NAME)).unwrap() == before, "{cause}");
    }
}

#[tokio::test]
async fn a_log_of_the_first_format_is_shared_and_keeps_its_version_until_nothing_else_has_it_open() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join(FILE_NAME);
    let version = |db: &rusqlite::Connection| db.pragma_query_value(None, "user_version", |row| row.get::<_, i32>(0));
    let earlier = schema::open(&path).unwrap();
    earlier.execute_batch("ALTER TABLE partitions DROP COLUMN retention; PRAGMA user_version = 1").unwrap();
    let racers = [(); 4].map(|()| {
        let path = path.clone();
        std::thread::spawn(move || schema::open(&path).unwrap())
    });
    for connection in racers.map(|racer| racer.join().unwrap()) {
        connection.prepare("SELECT retention FROM partitions").unwrap();
    }
    assert_eq!(version(&earlier).unwrap(), 1);

    drop(earlier);
    assert_eq!(version(&schema::open(&path).unwrap()).unwrap(), 2);
    opened(&dir).1.create::<1>("t", TopicKind::Events).await;
}

#[tokio::test]
async fn a_damaged_batch_is_named_and_never_skipped() {
    let dir = TempDir::new().unwrap();
    let (_, f) = opened(&dir);
    let [partition] = f.create("t", TopicKind::Events).await;
    let mut writer = f.writer("w").await;
    for records in ["a b", "c", "d"] {
        write(&mut writer, &partition, records).await.unwrap();
    }
    connect(&dir).execute("UPDATE bodies SET records = zeroblob(length(records)) WHERE id = 2", []).unwrap();

    let before = f.fetch(&partition, Offset(0), false).await.unwrap();
    assert_eq!((before.next, shown(&[before]).as_str()), (Offset(2), "a b"));
    let cause = format!("in {partition}, the record batch at offset 2 is damaged: its checksum does not match");
    assert_names(&f.fetch(&partition, Offset(2), false).await.unwrap_err(), &dir, Recovery::Refused, &cause);
    assert_eq!(shown(&f.chunks(&partition, Offset(3)).await), "d");
}

/// SQLite fails a write past this many pages exactly as it does one that the disk refuses.
async fn limit_pages(log: &Embedded, pages: i64) {
    let limit = move |tx: &mut transaction::Tx| Ok(tx.pragma_update(None, "max_page_count", pages)?);
    log.db.write(Durability::Unsynced, limit).await.unwrap();
}

#[tokio::test]
async fn a_full_disk_is_named_loses_nothing_and_passes() {
    let dir = TempDir::new().unwrap();
    let (log, f) = opened(&dir);
    let [small, big] = f.create("t", TopicKind::Events).await;
    let mut writer = f.writer("w").await;
    let member = Peer::new(&f, "a", LONG).settle().await.membership;
    write(&mut writer, &small, "before").await.unwrap();

    // One that is written by its commit, and one that is staged on the way.
    let filler = batch(&"x".repeat(500_000));
    let transactions = [1, 12]
        .map(|count| [vec![(small.clone(), batch("then"))], vec![(big.clone(), filler.clone()); count]].concat());
    let fence = crate::Fence { membership: member, anchor: small.clone() };
    let mut attempt = async |batches| {
        writer.append(batches).await?;
        writer.commit(Some(&fence)).await
    };
    limit_pages(&log, 1).await;
    for batches in &transactions {
        assert_names(&attempt(batches).await.unwrap_err(), &dir, Recovery::Retry, "the disk is full");
        assert_eq!([f.read(&small).await, f.read(&big).await], ["before", ""]);
    }
    assert_eq!(recovery(f.log.ensure_topics(&[f.spec("new", 1000, TopicKind::Events)]).await), Recovery::Retry);
    f.ensure("t", 2, TopicKind::Events).await.unwrap();

    limit_pages(&log, 1 << 30).await;
    for batches in &transactions {
        attempt(batches).await.unwrap();
    }
    assert_eq!((f.read(&small).await.as_str(), f.placed(&big).await.len()), ("before then then", 13));
}
