//! Instances in one process, on a real embedded log.

mod edits;
mod life;
mod tables;

use std::time::Duration;

use tempfile::TempDir;

use super::*;
use crate::client::{Client, ConsumeOptions, InputRecord, Location};
use anabranch_runtime::{TaskState, TopologyState};

/// Counts the topic `in` into `NAME-out`.
fn counter(name: &str) -> Topology {
    Topology::from_yaml(&counter_text(name)).unwrap()
}

fn counter_text(name: &str) -> String {
    format!(
        "{{name: {name}, sources: {{in: {{topic: in}}}},
          flows: {{f: {{from: in, to: {name}-out, steps: [aggregate: {{id: count, by: {{}}, fields: {{n: count()}}}}]}}}}}}"
    )
}

struct Site {
    dir: TempDir,
    client: Client,
}

impl Site {
    async fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let site = Self { client: Client::connect(&Location::Embedded(dir.path().into())).await.unwrap(), dir };
        site.feed(3).await;
        site
    }

    fn builder(&self) -> InstanceBuilder {
        Instance::builder("app").embedded(self.dir.path()).workers(1)
    }

    async fn start(&self) -> Instance {
        let instance = self.builder().start().await.unwrap();
        until(|| instance.is_ready()).await;
        instance
    }

    async fn feed(&self, count: usize) {
        let mut producer = self.client.producer("in", 2).await.unwrap();
        for _ in 0..count {
            producer.send(&InputRecord { value: Some(b"1".to_vec()), ..InputRecord::default() }).await.unwrap();
        }
        producer.commit().await.unwrap();
    }

    /// The last value in `NAME-out`, once `instance` is idle.
    async fn result(&self, instance: &Instance, name: &str) -> String {
        instance.until_idle().await.unwrap();
        let mut consumer = self.client.consumer(&format!("{name}-out"), &ConsumeOptions::default()).await.unwrap();
        let mut last = None;
        while let Some(mut records) = consumer.next().await.unwrap() {
            last = records.pop().or(last);
        }
        String::from_utf8(last.unwrap().value.unwrap()).unwrap()
    }
}

async fn until(mut condition: impl FnMut() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(90), wait).await.expect("it never happened");
}

fn states(instance: &Instance, name: &str) -> Vec<TaskState> {
    instance.status().topology(name).iter().flat_map(|topology| &topology.tasks).map(|task| task.state).collect()
}
