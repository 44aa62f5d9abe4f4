//! What edits and neighbours cost, on one instance and the embedded log. Run it with `cargo bench --bench edits`.
//!
//! - From an atomic save to the first committed output of the new revision, with little state and with much.
//! - A quiet topology's worst latency while another is added, edited, failing, slow or replaying a backlog.
//! - The CPU of an idle instance, and what 1,000 names leave behind. These two read `/proc`, and so need Linux.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anabranch::client::{Client, ConsumeFrom, ConsumeOptions, Consumer};
use anabranch::{InputRecord, Instance, Location, Topology};
use futures_util::future::try_join_all;
use tokio::time::sleep;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EDITS: usize = 20;
const MANY_KEYS: u64 = 2_000_000;
const PHASE: Duration = Duration::from_secs(4);
const NAMES: usize = 1000;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

struct Site {
    instance: Instance,
    client: Client,
    folder: PathBuf,
    _dir: tempfile::TempDir,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    idle().await?;
    names().await?;
    for keys in [1000, MANY_KEYS] {
        edits(keys).await?;
    }
    neighbours().await
}

impl Site {
    async fn start() -> Outcome<Self> {
        let dir = tempfile::tempdir()?;
        let folder = dir.path().join("topologies");
        std::fs::create_dir(&folder)?;
        let instance = Instance::builder("bench").embedded(dir.path()).watch(&folder).workers(2).start().await?;
        Ok(Self { instance, client: Client::connect(&Location::Embedded(dir.path().into())).await?, folder, _dir: dir })
    }

    /// Fills the topic `in` with one record for each key.
    async fn fill(&self, keys: u64) -> Outcome {
        let mut producer = self.client.producer("in", 4).await?;
        for key in 0..keys {
            let value = format!(r#"{{"n": {key}, "note": "{:80}"}}"#, "");
            let (key, value) = (Some(key.to_string().into()), Some(value.into()));
            producer.send(&InputRecord { key, value, ..InputRecord::default() }).await?;
        }
        Ok(producer.commit().await.map(drop)?)
    }

    async fn follow(&self, topic: &str) -> Outcome<Consumer> {
        let mut options = ConsumeOptions::default();
        (options.follow, options.from) = (true, ConsumeFrom::Latest);
        Ok(self.client.consumer(topic, &options).await?)
    }

    fn save(&self, text: &str) -> Outcome {
        std::fs::write(self.folder.join(".saving"), text)?;
        Ok(std::fs::rename(self.folder.join(".saving"), self.folder.join("edited.yaml"))?)
    }
}

/// Counts `in` by key, and sends `mark` to `marks` every millisecond.
fn marked(mark: usize) -> String {
    format!(
        "{{name: edited, sources: {{in: {{topic: in}}, tick: {{generate: {{every: 1ms, value: sequence}}}}}},
          flows: {{counts: {{from: in, steps: [aggregate: {{id: count, fields: {{n: count()}}}}]}},
                   marks: {{from: tick, steps: [map: {mark}], to: marks}}}}}}"
    )
}

fn reader(name: &str, steps: &str) -> Outcome<Topology> {
    // The variable keeps it from being refused as a copy of another reader (B11).
    let text = format!(
        "{{name: {name}, vars: {{me: {name}}}, sources: {{in: {{topic: in}}}},
          flows: {{f: {{from: in, steps: [{steps}], to: out}}}}}}"
    );
    Ok(Topology::from_yaml(&text)?)
}

async fn edits(keys: u64) -> Outcome {
    let site = Site::start().await?;
    site.fill(keys).await?;
    site.instance.save_file("edited", marked(0)).await?;
    let read = || {
        site.instance
            .status()
            .topologies
            .iter()
            .flat_map(|it| &it.tasks)
            .filter(|task| task.id.contains("/in/"))
            .map(|task| task.records_in)
            .sum::<u64>()
    };
    while read() < keys {
        sleep(Duration::from_millis(100)).await;
    }
    let (mut marks, mut times) = (site.follow("marks").await?, Vec::new());
    for mark in 1..=EDITS {
        sleep(Duration::from_millis(200)).await;
        let (began, expected) = (Instant::now(), Some(mark.to_string().into_bytes()));
        site.save(&marked(mark))?;
        while !marks.next().await?.ok_or("the topic ended")?.iter().any(|record| record.value == expected) {}
        // It returns when every task has the revision, the stateful ones too.
        site.instance.save_file("edited", marked(mark)).await?;
        times.push(began.elapsed());
    }
    times.sort();
    println!(
        "edit with {keys} keys of state: median {:.1?}, worst {:.1?} (target: 100 ms)",
        times[EDITS / 2],
        times[EDITS - 1]
    );
    Ok(site.instance.shutdown().await?)
}

async fn neighbours() -> Outcome {
    let site = Site::start().await?;
    let instance = &site.instance;
    site.fill(MANY_KEYS).await?;
    let quiet = "{name: quiet, sources: {tick: {generate: {every: 5ms, partitions: 2, value: sequence}}},
                  flows: {f: {from: tick, to: ticks}}}";
    instance.add_named_topology(Topology::from_yaml(quiet)?).await?;
    let alone = worst_latency(&site, async { Ok(()) }).await?;
    println!("a quiet topology's worst latency: {alone} ms alone. It rises by (target: under 50 ms):");

    let small = |n, mark| {
        Topology::from_yaml(
            &marked(mark)
                .replace("name: edited", &format!("name: t{n}"))
                .replace("1ms", "1s")
                .replace("topic: in", "topic: in, start: latest"),
        )
    };
    let adding = async {
        for n in 0..10 {
            instance.add_named_topology(small(n, 0)?).await?;
        }
        Ok(())
    };
    println!("  {} ms while others are added", worst_latency(&site, adding).await? - alone);
    let editing = async {
        for mark in 1..=EDITS {
            instance.update_named_topology(small(0, mark)?).await?;
        }
        Ok(())
    };
    println!("  {} ms while another is edited", worst_latency(&site, editing).await? - alone);
    let others = [
        ("fails", "map: value.absent"),
        ("evaluates a slow expression", "filter: 'range(100000).exists(n, n == value.n - 3000000)'"),
        ("replays a backlog through a filter", "filter: value.n % 2 == 0"),
        ("replays a backlog into more state than its cache holds", "aggregate: {id: count, fields: {n: count()}}"),
    ];
    for (number, (what, steps)) in others.into_iter().enumerate() {
        let name = format!("other{number}");
        let adding = async { Ok(instance.add_named_topology(reader(&name, steps)?).await.map(drop)?) };
        println!("  {} ms while another {what}", worst_latency(&site, adding).await? - alone);
        instance.remove_named_topology(&name).await?;
    }
    Ok(instance.shutdown().await?)
}

/// From a tick's making to its being read, in milliseconds, while `disturbance` runs and for the rest of a phase.
async fn worst_latency(site: &Site, disturbance: impl Future<Output = Outcome>) -> Outcome<i64> {
    let (mut ticks, mut worst) = (site.follow("ticks").await?, 0);
    let watch = async {
        while let Some(records) = ticks.next().await? {
            let now = i64::try_from(SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis())?;
            worst = records.iter().map(|record| now - record.time).fold(worst, i64::max);
        }
        Outcome::Ok(())
    };
    tokio::select! {
        (done, ()) = async { tokio::join!(disturbance, sleep(PHASE)) } => done?,
        ended = watch => ended?,
    }
    Ok(worst)
}

async fn idle() -> Outcome {
    let site = Site::start().await?;
    site.fill(100).await?;
    for n in 0..10 {
        site.instance
            .add_named_topology(reader(&format!("t{n}"), "aggregate: {id: count, by: {}, fields: {n: count()}}")?)
            .await?;
    }
    site.instance.until_idle().await?;
    // This client's own handle on the log is no part of the instance.
    let Site { instance, client, _dir, .. } = site;
    drop(client);
    sleep(PHASE).await;
    let (before, span) = (cpu_time()?, PHASE * 4);
    sleep(span).await;
    println!(
        "idle with 10 topologies: {:.2}% of a core (target: under 1%)",
        100.0 * (cpu_time()? - before).div_duration_f64(span)
    );
    Ok(instance.shutdown().await?)
}

async fn names() -> Outcome {
    let site = Site::start().await?;
    let instance = &site.instance;
    site.fill(10).await?;
    for first in (0..NAMES).step_by(50) {
        let names: Vec<_> = (first..first + 50).map(|n| format!("t{n}")).collect();
        let life = async |name: &String| -> Outcome {
            instance.add_named_topology(reader(name, "aggregate: {id: count, fields: {n: count()}}")?).await?;
            instance.remove_named_topology(name).await?;
            Ok(instance.purge(name).await?)
        };
        try_join_all(names.iter().map(life)).await?;
        if first == 50 || first + 50 == NAMES {
            sleep(PHASE * 3).await;
            let count = |folder| std::fs::read_dir(Path::new("/proc/self").join(folder)).map(Iterator::count);
            let status = std::fs::read_to_string("/proc/self/status")?;
            let memory = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("no VmRSS")?.trim();
            println!(
                "after {} names were added and purged: {} threads, {} descriptors, {memory}",
                first + 50,
                count("task")?,
                count("fd")?
            );
        }
    }
    Ok(instance.shutdown().await?)
}

/// Of all the threads that this process has now.
fn cpu_time() -> Outcome<Duration> {
    let mut nanos = 0;
    for thread in std::fs::read_dir("/proc/self/task")? {
        let line = std::fs::read_to_string(thread?.path().join("schedstat"))?;
        nanos += line.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    Ok(Duration::from_nanos(nanos))
}
