//! What merging partitions in event time costs. Run it with `cargo bench --bench order`; it reads `/proc`.
//!
//! - The time and memory of a `fold` over a backlog in 8 partitions, of which one is a day behind.
//! - The latency of that `fold` with live input in 4 partitions, of which one is silent, against that in one partition.
//!
//! It uses the embedded log, or the Kafka cluster in `ANABRANCH_BROKERS`.

use std::error::Error;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anabranch::client::{Client, ConsumeOptions, Consumer};
use anabranch::{InputRecord, KafkaConfig, Location};

const RECORDS: i64 = 10_000_000;
const USERS: i64 = 1000;
const DAY_MS: i64 = 86_400_000;
const LIVE_RECORDS: usize = 1000;
const LIVE_PAUSE: Duration = Duration::from_millis(10);

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// An application with the topics `NAME-in` and `NAME-out`.
struct Site {
    name: String,
    client: Client,
    dir: tempfile::TempDir,
}

/// It is killed when it is dropped.
struct Instance(Child);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    backlog().await?;
    let (alone, merged) = (latencies(1).await?, latencies(4).await?);
    for (name, at) in [("median", LIVE_RECORDS / 2), ("p99", LIVE_RECORDS * 99 / 100)] {
        println!("live, {name}: {:.1?} in one partition, {:.1?} in four (target: 100 ms more)", alone[at], merged[at]);
    }
    Ok(())
}

async fn backlog() -> Outcome {
    let site = Site::new("backlog").await?;
    // Records with no key go to each partition in turn.
    let mut producer = site.client.producer(&format!("{}-in", site.name), 8).await?;
    for n in 0..RECORDS {
        let at = 1_740_787_200_000 + n - if n % 8 == 7 { DAY_MS } else { 0 };
        let value = format!(r#"{{"user": {}, "at": {at}, "note": "{:60}"}}"#, n / 8 % USERS, "");
        producer.send(&InputRecord { value: Some(value.into()), ..InputRecord::default() }).await?;
    }
    producer.commit().await?;

    let began = Instant::now();
    let instance = site.start(&format!("filter: value.seen.count == {}, map: value.seen.in_order", RECORDS / USERS))?;
    let (mut results, mut seen) = (site.results().await?, 0);
    while seen < USERS {
        for record in results.next().await?.ok_or("the topic ended")? {
            assert_eq!(record.value.as_deref(), Some(&b"true"[..]), "a user's events were out of order");
            seen += 1;
        }
    }
    let status = std::fs::read_to_string(format!("/proc/{}/status", instance.0.id()))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    let (peak_mib, rate) =
        (peak.ok_or("no VmHWM")?.parse::<u64>()? >> 10, RECORDS as f64 / began.elapsed().as_secs_f64());
    println!("backlog: {rate:.0} records a second, all in order, in {peak_mib} MiB (budget: 256 MiB)");
    Ok(())
}

/// From the commit of each record to the reading of its result, sorted.
async fn latencies(partitions: u32) -> Outcome<Vec<Duration>> {
    let site = Site::new(&format!("live{partitions}")).await?;
    let topic = format!("{}-in", site.name);
    site.client.producer(&topic, partitions).await?.commit().await?;
    let _instance = site.start("map: value.at")?;
    let (mut results, mut latencies) = (site.results().await?, Vec::new());
    for n in 0..2 * LIVE_RECORDS {
        tokio::time::sleep(LIVE_PAUSE).await;
        // Three keys leave one of four partitions silent.
        let (key, value) = ((n % 3).to_string(), format!(r#"{{"user": {}, "at": {n}}}"#, n % 50));
        let mut producer = site.client.producer(&topic, partitions).await?;
        producer.send(&InputRecord { key: Some(key.into()), value: Some(value.into()), ..Default::default() }).await?;
        producer.commit().await?;
        let sent = Instant::now();
        while results.next().await?.ok_or("the topic ended")?.is_empty() {}
        latencies.push(sent.elapsed());
    }
    // The first half has warmed the log up.
    let mut latencies = latencies.split_off(LIVE_RECORDS);
    latencies.sort();
    Ok(latencies)
}

impl Site {
    async fn new(name: &str) -> Outcome<Self> {
        let dir = tempfile::tempdir()?;
        let location = match std::env::var("ANABRANCH_BROKERS") {
            Ok(brokers) => Location::Kafka(KafkaConfig::new(&brokers)),
            Err(_) => Location::Embedded(dir.path().join(".anabranch")),
        };
        let (name, client) = (format!("order-{}-{name}", std::process::id()), Client::connect(&location).await?);
        // The results are read from the start, before the instance could have made their topic.
        client.create_topic(&format!("{name}-out"), 4, false).await?;
        Ok(Self { name, client, dir })
    }

    /// Runs the `fold`, and then `steps`.
    fn start(&self, steps: &str) -> Outcome<Instance> {
        let name = &self.name;
        let topology = format!(
            "name: order
sources: {{events: {{topic: {name}-in, time: value.at}}}}
flows:
  checked:
    from: events
    steps:
      [fold: {{id: seen, by: value.user, start: {{count: 0, at: 0, in_order: true}}, as: seen,
              update: {{count: state.count + 1, at: value.at, in_order: state.in_order && state.at <= value.at}}}},
       {steps}]
    to: {name}-out"
        );
        std::fs::create_dir(self.dir.path().join("topologies"))?;
        std::fs::write(self.dir.path().join("topologies/order.yaml"), topology)?;
        let mut command = Command::new(env!("CARGO_BIN_EXE_anabranch"));
        command.args(["run", "--app", name, "--listen", "127.0.0.1:0", "--log", "warn"]).current_dir(self.dir.path());
        Ok(Instance(command.stdout(Stdio::null()).spawn()?))
    }

    async fn results(&self) -> Outcome<Consumer> {
        let mut options = ConsumeOptions::default();
        options.follow = true;
        Ok(self.client.consumer(&format!("{}-out", self.name), &options).await?)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
