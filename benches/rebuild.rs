//! What a rebuild costs, on one instance and the embedded log. Run it with `cargo bench --bench rebuild`.
//!
//! - The time of a rebuild against that of a fresh run, and how many rows an edit of 1% of them writes.
//! - The running version's latency during a rebuild against that before, and the longest pause of its output.
//! - The peak memory against the budget. This reads `/proc`, and so needs Linux.
//! - The time of `diff --last 10000`, and of an edit that changes no state.
//!
//! `cargo bench --bench rebuild -- RECORDS KEYS` runs another size than 20,000,000 records with 1,000,000 keys.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::error::Error;
use std::time::{Duration, Instant};

use anabranch::client::{Client, ConsumeFrom, ConsumeOptions};
use anabranch::{DiffRange, InputRecord, Instance, Location, RebuildOutcome, RebuildPhase, Topology};
use serde_json::Value;
use tokio::time::sleep;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PARTITIONS: u32 = 4;
const RECORDS_PER_TRANSACTION: u64 = 500_000;
/// An instance's default.
const BUDGET_MIB: u64 = 256;
/// What `docs/operations.md` tells users to allow beyond the budget.
const ALLOWANCE_MIB: u64 = 200;
const PROBE_EVERY: Duration = Duration::from_millis(5);
/// Enough that every partition gets some.
const PROBE_KEYS: usize = 16;
const BASELINE: Duration = Duration::from_secs(5);
const EDITS: u64 = 20;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

struct Site {
    instance: Instance,
    client: Client,
    /// The phase of the rebuild that is under way, as last seen.
    phase: Cell<Option<RebuildPhase>>,
    peak_mib: Cell<u64>,
}

/// The latency of a record from its commit to the row that includes it, and the phase in which it was sent.
type Sample = (Duration, Option<RebuildPhase>);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    // Cargo adds the flag `--bench`.
    let mut sizes = std::env::args().skip(1).filter(|argument| !argument.starts_with("--"));
    let records: u64 = sizes.next().map_or(Ok(20_000_000), |text| text.parse())?;
    let keys: u64 = sizes.next().map_or(Ok(records / 20), |text| text.parse())?;
    if keys < 100 || records < keys {
        return Err("give at least 100 keys, and at least as many records".into());
    }
    let dir = tempfile::tempdir()?;
    let site = Site::start(dir.path()).await?;
    site.fill(records, keys).await?;
    println!("{records} records with {keys} keys");

    let began = Instant::now();
    site.instance.add_named_topology(totals(1, 0)?).await?;
    site.instance.until_idle().await?;
    let fresh = began.elapsed();
    println!("a fresh run: {fresh:.2?}");

    rebuild_alone(&site, fresh, keys).await?;
    rebuild_beside_live_input(&site, fresh).await?;
    let (peak, limit) = (site.peak_mib.get(), BUDGET_MIB + ALLOWANCE_MIB);
    println!(
        "peak memory in a rebuild: {peak} MiB, {:.2} times the budget of {BUDGET_MIB} MiB and its allowance of \
         {ALLOWANCE_MIB} MiB (target: at most 1)",
        peak as f64 / limit as f64
    );

    let (edited, began) = (totals(4, 0)?, Instant::now());
    site.instance.diff(edited, DiffRange::Last(10_000)).await?;
    println!("diff --last 10000: {:.0?} (target: under 1 s)", began.elapsed());
    stateless_edits(&site).await?;
    Ok(site.instance.shutdown().await?)
}

/// `factor` counts for every hundredth key. `threshold` is in a flow with no state, which no record passes.
fn totals(factor: u64, threshold: u64) -> Outcome<Topology> {
    Ok(Topology::from_yaml(&format!(
        "name: totals
sources:
  in: {{topic: in}}
flows:
  large: {{from: in, steps: [filter: value.amount > 1000 + {threshold}], to: large}}
  totals:
    from: in
    steps:
      - aggregate:
          id: totals
          fields:
            total: 'sum(value.account % 100 == 0 ? value.amount * {factor} : value.amount)'
            last: max(value.n)
    to: totals"
    ))?)
}

fn record(key: String, account: u64, n: u64) -> InputRecord {
    let value = format!(r#"{{"n": {n}, "account": {account}, "amount": {}, "note": "{:40}"}}"#, 1 + n % 97, "");
    InputRecord { key: Some(key.into()), value: Some(value.into()), ..InputRecord::default() }
}

async fn rebuild_alone(site: &Site, fresh: Duration, keys: u64) -> Outcome {
    let before = site.written().await?;
    let (time, outcome) = site.rebuild(2).await?;
    println!("a rebuild: {time:.2?}, {:.2} times the fresh run (target: at most 1.5)", time.div_duration_f64(fresh));
    let (written, changed) = (site.written().await? - before, keys.div_ceil(100));
    if outcome.rows_written != written {
        return Err(format!("status counts {} rows, and the topic has {written}", outcome.rows_written).into());
    }
    println!(
        "  it changed {changed} rows and wrote {written}, which is {:.2}% of all (target: 1%)",
        100.0 * written as f64 / keys as f64
    );
    Ok(())
}

async fn rebuild_beside_live_input(site: &Site, fresh: Duration) -> Outcome {
    let (samples, time) = site
        .probe(async {
            sleep(BASELINE).await;
            Ok(site.rebuild(3).await?.0)
        })
        .await?;
    let baseline = samples.iter().take_while(|(_, phase)| phase.is_none()).count();
    let (before, during) = samples.split_at(baseline);
    let building = Vec::from_iter(during.iter().copied().filter(|(_, phase)| *phase == Some(RebuildPhase::Building)));
    let (usual, slowed) = (percentile(before, 99)?, percentile(&building, 99)?);
    println!("a rebuild beside live input: {time:.2?}, {:.2} times the fresh run", time.div_duration_f64(fresh));
    println!(
        "  the running version's p99 latency: {usual:.1?} before and {slowed:.1?} meanwhile, {:.2} times (target: at \
         most 2)",
        slowed.div_duration_f64(usual)
    );
    println!(
        "  the longest wait for a row, at the switch or after: {:.0?} (target: under 1 s)",
        percentile(during, 100)?
    );
    Ok(())
}

fn percentile(samples: &[Sample], percent: usize) -> Outcome<Duration> {
    let mut latencies = Vec::from_iter(samples.iter().map(|(latency, _)| *latency));
    latencies.sort();
    let last = latencies.len().checked_sub(1).ok_or("the rebuild was too short to measure; use more records")?;
    Ok(latencies[last * percent / 100])
}

async fn stateless_edits(site: &Site) -> Outcome {
    let mut times = Vec::new();
    for threshold in 1..=EDITS {
        sleep(Duration::from_millis(100)).await;
        let began = Instant::now();
        // It returns when every task has the new logic.
        site.instance.update_named_topology(totals(3, threshold)?).await?;
        times.push(began.elapsed());
    }
    times.sort();
    println!("an edit that changes no state: median {:.1?} (target: 10 ms)", times[times.len() / 2]);
    Ok(())
}

impl Site {
    async fn start(dir: &std::path::Path) -> Outcome<Self> {
        let builder = Instance::builder("bench").embedded(dir).workers(2).memory((BUDGET_MIB << 20) as usize);
        let (instance, client) = (builder.start().await?, Client::connect(&Location::Embedded(dir.into())).await?);
        Ok(Self { instance, client, phase: Cell::default(), peak_mib: Cell::default() })
    }

    /// Every key comes first in order, so that none is missing, and then at random.
    async fn fill(&self, records: u64, keys: u64) -> Outcome {
        let mut random = fastrand::Rng::with_seed(1);
        for first in (0..records).step_by(RECORDS_PER_TRANSACTION as usize) {
            let mut producer = self.client.producer("in", PARTITIONS).await?;
            for n in first..records.min(first + RECORDS_PER_TRANSACTION) {
                let account = if n < keys { n } else { random.u64(..keys) };
                producer.send(&record(account.to_string(), account, n)).await?;
            }
            producer.commit().await?;
        }
        Ok(())
    }

    /// How many records the output of rows has been given.
    async fn written(&self) -> Outcome<u64> {
        let topic = self.client.topics().await?.into_iter().find(|topic| topic.name == "totals");
        Ok(topic.and_then(|topic| topic.offsets).ok_or("the output is missing")?)
    }

    /// Edits the factor, and waits until the difference has been published.
    async fn rebuild(&self, factor: u64) -> Outcome<(Duration, RebuildOutcome)> {
        let status = || self.instance.status().topology("totals").cloned().ok_or("the topology is gone");
        let (earlier, began) = (status()?.last_rebuild, Instant::now());
        self.phase.set(Some(RebuildPhase::Building));
        self.instance.update_named_topology(totals(factor, 0)?).await?;
        loop {
            self.peak_mib.set(self.peak_mib.get().max(resident_mib()?));
            let status = status()?;
            match (status.rebuild, status.last_rebuild) {
                (Some(rebuild), _) => match rebuild.error {
                    Some(error) => return Err(error.into()),
                    None => self.phase.set(Some(rebuild.phase)),
                },
                (None, Some(outcome)) if earlier.as_ref() != Some(&outcome) => {
                    self.phase.set(None);
                    return Ok((began.elapsed(), outcome));
                }
                (None, _) => return Err("the edit started no rebuild".into()),
            }
            sleep(Duration::from_millis(10)).await;
        }
    }

    /// Sends a few records all the time that `work` takes, and times each until its row comes out.
    async fn probe<T>(&self, work: impl Future<Output = Outcome<T>>) -> Outcome<(Vec<Sample>, T)> {
        let mut options = ConsumeOptions::default();
        (options.follow, options.from) = (true, ConsumeFrom::Latest);
        let mut rows = self.client.consumer("totals", &options).await?;
        // For each key, the number, time and phase of each record that no row includes yet.
        let unanswered = RefCell::new(vec![VecDeque::new(); PROBE_KEYS]);
        let (is_sending, mut samples) = (Cell::new(true), Vec::new());

        let send = async {
            for n in (0..).take_while(|_| is_sending.get()) {
                let (key, mut producer) = (n as usize % PROBE_KEYS, self.client.producer("in", PARTITIONS).await?);
                producer.send(&record(format!("probe{key}"), 1, n)).await?;
                unanswered.borrow_mut()[key].push_back((n, Instant::now(), self.phase.get()));
                producer.commit().await?;
                sleep(PROBE_EVERY).await;
            }
            Outcome::Ok(())
        };
        let receive = async {
            while is_sending.get() || unanswered.borrow().iter().any(|records| !records.is_empty()) {
                for row in rows.next().await?.ok_or("the output ended")? {
                    let Some(key) = row.key.as_deref().and_then(|key| key.strip_prefix(b"probe")) else { continue };
                    let value: Value = serde_json::from_slice(&row.value.unwrap_or_default())?;
                    let records = &mut unanswered.borrow_mut()[str::from_utf8(key)?.parse::<usize>()?];
                    while let Some((n, sent, phase)) =
                        records.pop_front_if(|(n, ..)| Some(*n) <= value["last"].as_u64())
                    {
                        samples.push((n, (sent.elapsed(), phase)));
                    }
                }
            }
            Outcome::Ok(())
        };
        let work = async {
            let done = work.await?;
            // The last pause ends only when the tasks have opened again.
            sleep(Duration::from_secs(1)).await;
            // Stop with a record on its way, so that `receive` wakes once more.
            while unanswered.borrow().iter().all(VecDeque::is_empty) {
                tokio::task::yield_now().await;
            }
            is_sending.set(false);
            Ok(done)
        };
        let ((), (), done) = tokio::try_join!(send, receive, work)?;
        samples.sort_by_key(|(n, _)| *n);
        Ok((samples.into_iter().map(|(_, sample)| sample).collect(), done))
    }
}

fn resident_mib() -> Outcome<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB"));
    Ok(kib.ok_or("no VmRSS")?.parse::<u64>()? >> 10)
}
