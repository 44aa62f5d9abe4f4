//! A copy of the stopped applications' data directory.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::Stop;
use anabranch::client::{Client, ConsumeOptions};
use anabranch::{Location, OutputRecord};
use anabranch_log::clock::WallClock;
use anabranch_runtime::progress;
use anabranch_types::{Millis, Progress};

pub struct Stopped {
    pub client: Client,
    pub stop: Stop,
    /// The generation that it is a copy of.
    pub fixtures: PathBuf,
    dir: TempDir,
}

impl Stopped {
    /// The log goes by the machine's clock, so its times are moved until it looks as if it was left `age` ago.
    pub async fn since(fixtures: &Path, age: Millis) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let stop: Stop = serde_json::from_slice(&fs::read(fixtures.join("stop.json")).unwrap()).unwrap();
        let tar = Command::new("tar").arg("-xzf").arg(fixtures.join("data.tar.gz")).current_dir(&dir).status();
        assert!(tar.unwrap().success());
        let shift = WallClock::System.now() - age - stop.time;
        let moves = format!(
            "UPDATE batches SET written_at = written_at + {shift}, tombstones_until = tombstones_until + {shift};
             UPDATE partitions SET due_at = due_at + {shift}, leased_until = 0;
             UPDATE writers SET expires_at = expires_at + {shift};"
        );
        rusqlite::Connection::open(dir.path().join("log.sqlite")).unwrap().execute_batch(&moves).unwrap();
        Self {
            client: Client::connect(&Location::Embedded(dir.path().into())).await.unwrap(),
            stop,
            fixtures: fixtures.into(),
            dir,
        }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub async fn records(&self, topic: &str) -> Vec<OutputRecord> {
        let (mut consumer, mut all) = (self.client.consumer(topic, &ConsumeOptions::default()).await.unwrap(), vec![]);
        while let Some(records) = consumer.next().await.unwrap() {
            all.extend(records);
        }
        all
    }

    pub async fn topics(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
        let names = self.client.topics().await.unwrap().into_iter().map(|topic| topic.name);
        names.filter(|name| is_wanted(name)).collect()
    }

    /// By topic, partition and offset.
    pub async fn output(&self) -> BTreeMap<(String, u32, i64), OutputRecord> {
        let mut output = BTreeMap::new();
        for topic in self.topics(|name| name.starts_with("out.")).await {
            let records = self.records(&topic).await.into_iter();
            output.extend(records.map(|record| ((topic.clone(), record.partition, record.offset), record)));
        }
        output
    }

    /// Of `shop`, by `TOPOLOGY/TOPIC/PARTITION`.
    pub async fn progress(&self) -> BTreeMap<String, Progress> {
        let decode = |record: OutputRecord| {
            let progress = progress::decode(&record.value.unwrap()).unwrap();
            (String::from_utf8(record.key.unwrap()).unwrap(), progress)
        };
        self.records("shop.progress").await.into_iter().map(decode).collect()
    }
}
