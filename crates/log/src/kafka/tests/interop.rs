//! Records and groups, as Java's clients and librdkafka write and see them.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Child, Stdio};

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};

use super::support::{address, java, kcat, output_of, tool};
use super::*;
use crate::contract::group::{Peer, write_as};
use anabranch_types::batch::{BatchWriter, Compression, HeadersBuf, split};
use anabranch_types::partition_for;

const CODECS: [(&str, Compression); 4] = [
    ("gzip", Compression::Gzip),
    ("snappy", Compression::Snappy),
    ("lz4", Compression::Lz4),
    ("zstd", Compression::Zstd),
];
const PARTITIONS: usize = 3;

/// The keys of one transaction. A value is its key 40 times, which fills several of snappy's and lz4's blocks.
fn keys(codec: &str, part: &str) -> Vec<String> {
    (0..300).map(|number| format!("{codec}-{part}-{number}")).collect()
}

/// The committed records, sorted, as `Peer.java` prints them.
fn expected() -> Vec<String> {
    let keys = CODECS.iter().flat_map(|(codec, _)| [keys(codec, "first"), keys(codec, "last")]).flatten();
    let line =
        |key: String| format!("{} {key} {} h=1,h=2", partition_for(key.as_bytes(), PARTITIONS as u32), key.repeat(40));
    sorted(keys.map(line))
}

fn sorted(lines: impl Iterator<Item = impl Into<String>>) -> Vec<String> {
    let mut lines: Vec<_> = lines.map(Into::into).collect();
    lines.sort();
    lines
}

async fn read_all(f: &Fixture, partitions: &[Partition]) -> Vec<String> {
    let mut lines = Vec::new();
    let text = |bytes: Option<&[u8]>| String::from_utf8(bytes.unwrap().to_vec()).unwrap();
    for partition in partitions {
        for record in f.chunks(partition, Offset(0)).await.iter().flat_map(Chunk::records).map(|r| r.unwrap()) {
            let headers: Vec<_> =
                record.headers.iter().map(|(n, v)| format!("{}={}", text(Some(n)), text(v))).collect();
            lines.push(format!(
                "{} {} {} {}",
                partition.index,
                text(record.key),
                text(record.value),
                headers.join(",")
            ));
        }
    }
    sorted(lines.into_iter())
}

/// Clients fall back to no compression without a word, which would leave these tests proving nothing.
async fn assert_stored_in_every_codec(kafka: &Kafka, partition: &Partition) {
    let id = uuid::Uuid::from_bytes(kafka.cluster.leader(partition).await.unwrap().route.id.0);
    let wanted = vec![FetchPartition::default().with_partition_max_bytes(i32::MAX)];
    let topic = FetchTopic::default().with_topic(text(partition.topic.as_str())).with_topic_id(id);
    let request = FetchRequest::default().with_topics(vec![topic.with_partitions(wanted)]);
    let records =
        kafka.cluster.metadata_client.ask_any(&request).await.unwrap().responses[0].partitions[0].records.clone();
    let stored: BTreeSet<_> = split(records.unwrap()).map(|batch| batch.unwrap().header().compression as u8).collect();
    assert!(CODECS.iter().all(|(_, codec)| stored.contains(&(*codec as u8))), "{stored:?}");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn what_java_writes_is_read_and_its_keys_lie_where_ours_would() {
    let (kafka, f) = shared().await;
    let partitions: [_; PARTITIONS] = f.create("t", TopicKind::Events).await;
    let topic = f.name("t");
    blocking(move || java(&address(0), "write", &topic)).await;
    assert_stored_in_every_codec(&kafka, &partitions[0]).await;
    assert!(in_time(read_all(&f, &partitions)).await == expected());
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn what_librdkafka_writes_is_read() {
    let (kafka, f) = shared().await;
    let partitions: [_; PARTITIONS] = f.create("t", TopicKind::Events).await;
    let begin = |codec: &str, part: &str| -> Child {
        let mut command = kcat(&address(0), &f.name("t"));
        command.args(["-P", "-K:", "-Hh=1", "-Hh=2", "-Xpartitioner=murmur2_random"]);
        command.args([format!("-Xcompression.codec={codec}"), format!("-Xtransactional.id={}", f.name("kcat"))]);
        let mut child = command.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let lines: String = keys(codec, part).iter().map(|key| format!("{key}:{}\n", key.repeat(40))).collect();
        child.stdin.as_mut().unwrap().write_all(lines.as_bytes()).unwrap();
        child
    };
    for (codec, _) in CODECS {
        assert!(begin(codec, "first").wait().unwrap().success());
        let before = f.offset(&partitions[0], Position::End).await;
        let mut doomed = begin(codec, "aborted");
        in_time(eventually(async || f.offset(&partitions[0], Position::End).await > before.next())).await;
        doomed.kill().and_then(|()| doomed.wait()).unwrap();
        drop(f.writer("kcat").await);
        assert!(begin(codec, "last").wait().unwrap().success());
    }
    assert_stored_in_every_codec(&kafka, &partitions[0]).await;
    assert!(in_time(read_all(&f, &partitions)).await == expected());
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn java_and_librdkafka_read_ours() {
    let (kafka, f) = shared().await;
    let partitions: [_; PARTITIONS] = f.create("t", TopicKind::Events).await;
    let mut writer = f.writer("w").await;
    let mut headers = HeadersBuf::default();
    [b"1", b"2"].into_iter().for_each(|value| headers.push(b"h", Some(value)));
    for ((name, codec), part) in CODECS.into_iter().flat_map(|codec| ["first", "aborted", "last"].map(|p| (codec, p))) {
        let mut buffers = partitions.clone().map(|partition| (partition, BatchWriter::new(codec, 1 << 20)));
        for key in keys(name, part) {
            let (_, buffer) = &mut buffers[partition_for(key.as_bytes(), PARTITIONS as u32) as usize];
            buffer.push(now(), Some(key.as_bytes()), Some(key.repeat(40).as_bytes()), headers.as_wire()).unwrap();
        }
        writer.append(&buffers.map(|(partition, mut buffer)| (partition, buffer.finish().remove(0)))).await.unwrap();
        if part == "aborted" { writer.abort().await.unwrap() } else { drop(writer.commit(None).await.unwrap()) }
    }
    assert!(read_all(&f, &partitions).await == expected());
    assert_stored_in_every_codec(&kafka, &partitions[0]).await;

    assert!(sorted(java(&address(0), "read", &f.name("t")).lines()) == expected());
    let read = output_of(kcat(&address(0), &f.name("t")).args(["-C", "-e", "-Xcheck.crcs=true", "-f%p %k %s %h\n"]));
    assert!(sorted(read.lines()) == expected());
}

#[tokio::test]
#[ignore = "needs a broker: run tests/kafka/run"]
async fn kafkas_group_tool_shows_the_members_and_the_mirrored_lag() {
    let (_, f) = shared().await;
    let [partition] = f.create("t", TopicKind::Events).await;
    let member = Peer::new(&f, "worker-7", LONG).settle().await.membership;
    write_as(&member, &mut f.writer("w").await, &partition, "a b c").await.unwrap();
    f.log.mirror_offsets(&f.name("mirror"), &[(partition, Offset(1))]).await.unwrap();

    let groups = format!("--timeout 60000 --describe --group {} --group {}", f.name("group"), f.name("mirror"));
    let shown = blocking(move || tool(&address(0), "groups", &groups)).await;
    let rows: Vec<Vec<_>> = shown.lines().map(|line| line.split_whitespace().collect()).collect();
    let (mirror, topic) = (f.name("mirror"), f.name("t"));
    assert!(rows.iter().any(|row| row.starts_with(&[&mirror, &topic, "0", "1", "4", "3"])), "{shown}");
    let members =
        tool(&address(0), "groups", &format!("--timeout 60000 --describe --members --group {}", f.name("group")));
    assert!(members.contains(&member.member.0), "{members}");
}
