//! The client against real brokers. `tests/kafka/run` starts them.

mod commits;
mod interop;
mod limits;
mod outages;
mod reads;
#[path = "../../../../../tests/kafka/support/mod.rs"]
mod support;
mod topics;
mod versions;

use std::io::Seek;

use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::{ApiKey, CreateTopicsRequest};

use super::net::text;
use super::*;
use crate::contract::*;
use crate::{Recovery, TopicKind};
use support::{Fate, Proxy};

/// The shared broker takes shorter ones, but a busy machine would miss them.
const MIN_SESSION: Duration = Duration::from_secs(4);

async fn connect(brokers: &str, settings: &[(&str, &str)]) -> (Arc<Kafka>, Fixture) {
    let mut config = KafkaConfig::new(brokers);
    for (key, value) in settings {
        config.set(*key, *value);
    }
    let kafka = Kafka::connect(&config).await.unwrap();
    (kafka.clone(), Fixture::new(kafka, MIN_SESSION))
}

async fn shared() -> (Arc<Kafka>, Fixture) {
    connect(&support::address(0), &[]).await
}

async fn behind_proxy(settings: &[(&str, &str)]) -> (Proxy, Arc<Kafka>, Fixture) {
    let proxy = Proxy::before(&[support::address(0)]);
    let (kafka, fixture) = connect(&proxy.address(), settings).await;
    (proxy, kafka, fixture)
}

/// A topic of one partition, as someone else made it.
async fn foreign_topic(kafka: &Kafka, f: &Fixture, name: &str, settings: &[(&str, &str)]) -> Partition {
    let setting = |(name, value): &(&str, &str)| {
        CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
    };
    let topic = CreatableTopic::default()
        .with_name(text(&f.name(name)))
        .with_num_partitions(1)
        .with_replication_factor(-1)
        .with_configs(settings.iter().map(setting).collect());
    let request = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(30_000);
    let answer = kafka.cluster.metadata_client.ask_any(&request).await.unwrap().topics.remove(0);
    assert_eq!(answer.error_code, 0, "{answer:?}");
    eventually(async || f.describe(&f.topic(name)).await.is_ok()).await;
    Partition::new(&f.topic(name), 0)
}

/// What is logged on this thread while it lives.
struct Logged(std::fs::File, tracing::subscriber::DefaultGuard);

impl Logged {
    fn from_now() -> Self {
        let file = tempfile::tempfile().unwrap();
        let logger = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
        Self(file.try_clone().unwrap(), tracing::subscriber::set_default(logger.with_writer(file).finish()))
    }

    fn lines_with(self, words: &str) -> Vec<String> {
        let Self(mut file, _logging) = self;
        file.rewind().unwrap();
        std::io::read_to_string(file).unwrap().lines().filter(|line| line.contains(words)).map(Into::into).collect()
    }
}

/// Runs what blocks, while the client's connections go on being served.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap()
}

/// The contract and the cases of [`commits`], under each protocol. A broker before 4.0 has only the first.
macro_rules! under_both_protocols {
    ($($case:ident)*) => {
        under_both_protocols!(@one transactions_v1 "1" $($case)*);
        under_both_protocols!(@one transactions_v2 "2" $($case)*);
    };
    (@one $name:ident $version:literal $($case:ident)*) => {
        mod $name {
            use super::*;

            async fn run(case: impl AsyncFnOnce(Fixture)) {
                case(connect(&support::address(0), &[("transaction.version", $version)]).await.1).await;
            }
            crate::contract::suite!(#[tokio::test] #[ignore = "needs a broker: run tests/kafka/run"] run);

            /// It has no deadline, as using up the epochs takes minutes on a busy machine. Each request has its own.
            #[tokio::test]
            #[ignore = "needs a broker: run tests/kafka/run"]
            async fn a_writer_goes_on_when_its_epochs_run_out() {
                run(commits::a_writer_goes_on_when_its_epochs_run_out).await;
            }

            $(
                #[tokio::test]
                #[ignore = "needs a broker: run tests/kafka/run"]
                async fn $case() {
                    in_time(async { commits::$case(commits::CommitFixture::new($version).await).await }).await;
                }
            )*
        }
    };
}

under_both_protocols! {
    the_protocol_is_the_newest_that_both_sides_allow
    a_refused_fence_is_never_followed_by_a_commit
    a_fence_that_kafka_would_not_check_does_not_pass
    the_fence_comes_after_every_acknowledgement
    after_a_harmless_rebalance_the_same_work_commits_once
    the_end_counts_a_commit_that_is_about_to_land
    each_partition_read_to_its_own_end_shows_the_whole_commit
    an_open_transaction_blocks_readers_until_it_times_out
    a_writer_fenced_by_its_own_name_recovers
    a_lost_reply_to_any_request_changes_nothing
    an_end_that_arrives_late_cannot_end_the_next_transaction
    records_that_arrive_late_do_not_join_the_next_transaction
    a_commit_with_no_answer_is_unknown_until_a_new_writer_reads_back
}
