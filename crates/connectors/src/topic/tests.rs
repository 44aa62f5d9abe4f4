//! The promises of [`Source`] and [`Sink`], checked on the embedded log in memory.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use crate::{CommittedPosition, Sink, Source, TaskEpoch, TopicSink, TopicSinkConfig, TopicSource};
use anabranch_log::clock::WallClock;
use anabranch_log::embedded::Embedded;
use anabranch_log::{Fetch, Log, Member, MemberConfig, Membership, Recovery, Result, TopicKind, TopicSpec};
use anabranch_types::batch::{Batch, BatchWriter, Compression, WireHeaders};
use anabranch_types::{Name, Offset, Partition, Position, Progress, Topic, TopicId};

const TIMEOUT: Duration = Duration::from_secs(60);

/// A log with the topics `out` and `progress`, and a group of one member.
struct Fixture {
    log: Arc<dyn Log>,
    source: TopicSource,
    member: Box<dyn Member>,
    _services: JoinSet<()>,
}

impl Fixture {
    async fn new() -> Self {
        let log: Arc<dyn Log> = Embedded::simulated(WallClock::System);
        let mut services = JoinSet::new();
        let config =
            MemberConfig { group: "g".into(), client_id: "a".into(), instance_id: None, session_timeout: TIMEOUT };
        let (source, member) = (TopicSource::start(&log, &mut services), log.clone().member(config));
        let fixture = Self { log, source, member, _services: services };
        fixture.ensure("out").await;
        fixture.ensure("progress").await;
        fixture
    }

    async fn ensure(&self, topic: &str) -> TopicId {
        let spec = TopicSpec::new(Topic::new(topic), 1, TopicKind::Events);
        self.log.ensure_topics(&[spec]).await.unwrap().remove(0).unwrap().id
    }

    /// Begins a new generation of the group.
    async fn rebalance(&mut self, subscription: &'static str) -> Membership {
        let membership = self.member.join(subscription.into()).await.unwrap().membership;
        self.member.sync(vec![(membership.member.clone(), "tasks".into())]).await.unwrap();
        membership
    }

    /// Opens a sink of the only worker. A progress record's value is just its offset.
    async fn open_sink(&self) -> TopicSink {
        let config = TopicSinkConfig {
            transactional_id: "worker".into(),
            transaction_timeout: TIMEOUT,
            anchor: partition("progress"),
            encode_progress: Box::new(|epochs| {
                let all = epochs.iter().flat_map(|epoch| epoch.progress);
                Ok(all.map(|(_, progress)| batch("progress", &progress.next.to_string())).collect())
            }),
        };
        let mut sink = TopicSink::new(self.log.clone(), config);
        sink.open().await.unwrap();
        sink
    }

    /// Commits one epoch for each of `values`.
    async fn produce(&self, membership: &Membership, values: &[&str]) {
        let mut sink = self.open_sink().await;
        for value in values {
            write(&mut sink, value, 0).await;
            sink.commit(membership.clone()).await.unwrap();
        }
    }

    async fn read(&self, topic: &str, from: i64) -> Result<Vec<String>> {
        let request = Fetch { partition: partition(topic), from: Offset(from), max_bytes: 1 << 20, wait: false };
        let chunk = self.source.fetch(request).await?;
        Ok(chunk.records().map(|record| String::from_utf8_lossy(record.unwrap().value.unwrap()).into()).collect())
    }

    /// The committed output, followed by the committed progress.
    async fn committed(&self) -> Vec<String> {
        [self.read("out", 0).await.unwrap(), self.read("progress", 0).await.unwrap()].concat()
    }
}

fn partition(topic: &str) -> Partition {
    Partition::new(&Topic::new(topic), 0)
}

fn batch(topic: &str, value: &str) -> (Partition, Batch) {
    let mut writer = BatchWriter::new(Compression::None, 1 << 20);
    writer.push(WallClock::System.now(), None, Some(value.as_bytes()), WireHeaders::default()).unwrap();
    (partition(topic), writer.finish().remove(0))
}

/// Writes an epoch that has read its input up to `next`, and made one record of output.
async fn write(sink: &mut dyn Sink, value: &str, next: i64) {
    let progress = [(partition("in"), Progress { next: Offset(next), ..Progress::default() })];
    let epoch = TaskEpoch { topology: &Name::new("t"), writes: &[batch("out", value)], progress: &progress };
    sink.write(&[epoch]).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn output_and_progress_become_visible_together() {
    let mut fixture = Fixture::new().await;
    let (membership, mut sink) = (fixture.rebalance("first").await, fixture.open_sink().await);
    write(&mut sink, "a", 7).await;
    assert!(fixture.committed().await.is_empty());

    let ends = sink.commit(membership).await.unwrap();
    assert!(ends.contains(&(partition("out"), Offset(1))), "{ends:?}");
    assert_eq!(fixture.committed().await, ["a", "7"]);
}

#[tokio::test(start_paused = true)]
async fn an_epoch_refused_for_its_generation_can_be_written_again_and_counts_once() {
    let mut fixture = Fixture::new().await;
    let (old, mut sink) = (fixture.rebalance("first").await, fixture.open_sink().await);
    write(&mut sink, "a", 7).await;
    let new = fixture.rebalance("second").await;
    assert_eq!(sink.commit(old).await.unwrap_err().recovery, Recovery::Rejoin);
    assert!(fixture.committed().await.is_empty());

    write(&mut sink, "a", 7).await;
    sink.commit(new).await.unwrap();
    assert_eq!(fixture.committed().await, ["a", "7"]);
}

#[tokio::test(start_paused = true)]
async fn opening_a_sink_fences_the_workers_earlier_one() {
    let mut fixture = Fixture::new().await;
    let (membership, mut earlier) = (fixture.rebalance("first").await, fixture.open_sink().await);
    write(&mut earlier, "lost", 7).await;
    let _later = fixture.open_sink().await;
    assert_eq!(earlier.commit(membership.clone()).await.unwrap_err().recovery, Recovery::Fenced);

    // A fenced sink works again once it is opened, without the epoch that it lost.
    earlier.open().await.unwrap();
    write(&mut earlier, "b", 8).await;
    earlier.commit(membership).await.unwrap();
    assert_eq!(fixture.committed().await, ["b", "8"]);
}

#[tokio::test(start_paused = true)]
async fn records_can_be_read_again_until_they_are_released() {
    let mut fixture = Fixture::new().await;
    let membership = fixture.rebalance("first").await;
    fixture.produce(&membership, &["a", "b", "c"]).await;
    let (source, out) = (&fixture.source, partition("out"));
    assert_eq!(fixture.read("out", 1).await.unwrap(), ["b", "c"]);
    assert_eq!(fixture.read("out", 0).await.unwrap(), ["a", "b", "c"]);
    assert_eq!(source.offset(&out, Position::End).await.unwrap(), Offset(3));

    let topic_id = fixture.ensure("out").await;
    source.release(&[CommittedPosition { partition: out.clone(), topic_id, next: Offset(2) }]).await.unwrap();
    assert_eq!(source.offset(&out, Position::Earliest).await.unwrap(), Offset(2));
    assert_eq!(fixture.read("out", 2).await.unwrap(), ["c"]);
    assert_eq!(fixture.read("out", 0).await.unwrap_err().recovery, Recovery::OutOfRange);
}

#[tokio::test(start_paused = true)]
async fn a_position_in_an_earlier_topic_of_the_same_name_releases_nothing() {
    let mut fixture = Fixture::new().await;
    let (membership, topic_id) = (fixture.rebalance("first").await, fixture.ensure("out").await);
    fixture.log.delete_topics(&[(Topic::new("out"), topic_id)]).await.unwrap();
    fixture.ensure("out").await;
    fixture.produce(&membership, &["a", "b"]).await;

    let position = CommittedPosition { partition: partition("out"), topic_id, next: Offset(1) };
    fixture.source.release(&[position]).await.unwrap();
    assert_eq!(fixture.read("out", 0).await.unwrap(), ["a", "b"]);
}
