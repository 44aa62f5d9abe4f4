//! What a restart, a scale-out and a crash cost with real processes and a large state, and how long the leader takes
//! for a large group. Run it with `cargo bench --bench failover [leader|state]`.
//!
//! `ANABRANCH_BENCH_STATE_MB` sets the size of the state, and `ANABRANCH_BENCH_BROKERS` uses Kafka instead of the
//! embedded log. The topics are left on the brokers.

#[path = "failover/fleet.rs"]
mod fleet;
#[path = "failover/leader.rs"]
mod leader;
#[path = "failover/probe.rs"]
mod probe;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anabranch::client::ConsumeOptions;
use anabranch::{InputRecord, TaskRole, TaskState, TaskStatus};

use fleet::{Fleet, Host, PARTITIONS, SESSION_TIMEOUT};
use probe::Probe;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const DEFAULT_STATE_MB: u64 = 1000;
/// A key, its count and its note.
const BYTES_PER_KEY: u64 = 200;
const NOTE_BYTES: usize = 180;
const RECORDS_PER_TRANSACTION: u64 = 100_000;

const MAX_PAUSE: Duration = Duration::from_millis(250);
const MAX_TAKEOVER_AFTER_SESSION: Duration = Duration::from_millis(500);
const MIN_RESTORE_RATE: f64 = 500_000.0;
/// A restore that is this close to a plain read counts as running at the log's limit.
const SHARE_OF_LIMIT: f64 = 0.8;
/// Each task keeps at most this much committed state from the disk.
const MAX_TAIL_BYTES: u64 = 16 << 20;

#[tokio::main]
async fn main() -> Outcome<ExitCode> {
    // Only `cargo bench` passes this flag. Under `cargo test`, a tiny size shows that every part works.
    let is_real = std::env::args().any(|argument| argument == "--bench");
    let megabytes = match std::env::var("ANABRANCH_BENCH_STATE_MB") {
        Ok(megabytes) => megabytes.parse::<std::num::NonZeroU64>()?.get(),
        Err(_) if is_real => DEFAULT_STATE_MB,
        Err(_) => 1,
    };
    let parts: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let is_wanted = |name: &str| parts.is_empty() || parts.iter().any(|part| part == name);
    let mut all_met = true;
    if is_wanted("leader") {
        all_met &= leader::measure(if is_real { 1000 } else { 10 });
    }
    if is_wanted("state") {
        all_met &= measure(megabytes * 1_000_000 / BYTES_PER_KEY).await?;
    }
    Ok(if all_met || !is_real { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn measure(keys: u64) -> Outcome<bool> {
    let fleet = Fleet::new(std::env::var("ANABRANCH_BENCH_BROKERS").ok()).await?;
    println!("{keys} keys, {} MB of state in {PARTITIONS} tasks", keys * BYTES_PER_KEY / 1_000_000);
    load(&fleet, keys).await?;
    let (mut a, mut b) = (fleet.host("a")?, fleet.host("b")?);
    a.start()?;
    a.until(|tasks| tasks.iter().map(|task| task.records_in).sum::<u64>() == keys).await?;
    let restarts = restart(&mut a).await? & restore(&fleet, &mut a).await?;

    let probe = Probe::start(&fleet).await?;
    let calm = Instant::now();
    tokio::time::sleep(Duration::from_secs(1)).await;
    println!("longest pause of a task with nothing going on: {:.0?}", probe.longest_pause(calm).await?);
    Ok(restarts & scale_out(&a, &mut b, &probe).await? & crash(&a, &mut b, &probe).await?)
}

async fn load(fleet: &Fleet, keys: u64) -> Outcome<()> {
    let mut random = fastrand::Rng::with_seed(1);
    for first in (0..keys).step_by(RECORDS_PER_TRANSACTION as usize) {
        let mut producer = fleet.client.producer(&fleet.input(), PARTITIONS).await?;
        for key in first..keys.min(first + RECORDS_PER_TRANSACTION) {
            let note: String = std::iter::repeat_with(|| random.alphanumeric()).take(NOTE_BYTES).collect();
            producer.send(&record(&format!("key-{key}"), &note)).await?;
        }
        producer.commit().await?;
    }
    Ok(())
}

fn record(key: &str, note: &str) -> InputRecord {
    InputRecord { key: Some(key.into()), value: Some(format!(r#"{{"note":"{note}"}}"#).into()), ..Default::default() }
}

async fn restart(host: &mut Host<'_>) -> Outcome<bool> {
    host.kill()?;
    let began = Instant::now();
    host.start()?;
    let replayed = restored(&host.until(|tasks| running(tasks, TaskRole::Active) == PARTITIONS).await?);
    let most = u64::from(PARTITIONS) * MAX_TAIL_BYTES / BYTES_PER_KEY;
    let figure = format!("replays {replayed} records, and runs after {:.2?}", began.elapsed());
    Ok(verdict("restart on the same disk after kill -9", &figure, &format!("at most {most}"), replayed <= most))
}

async fn restore(fleet: &Fleet, host: &mut Host<'_>) -> Outcome<bool> {
    host.kill()?;
    host.lose_store()?;
    let (began, mut read) = (Instant::now(), 0);
    let mut changelog = fleet.client.consumer(&fleet.changelog(), &ConsumeOptions::default()).await?;
    while let Some(records) = changelog.next().await? {
        read += records.len();
    }
    let limit = read as f64 / began.elapsed().as_secs_f64();

    host.start()?;
    host.until(|tasks| !tasks.is_empty()).await?;
    let began = Instant::now();
    host.until(|tasks| running(tasks, TaskRole::Active) == PARTITIONS).await?;
    let rate = read as f64 / began.elapsed().as_secs_f64();
    let target = format!("{MIN_RESTORE_RATE}, or about the {limit:.0} of a plain read");
    let is_met = rate >= MIN_RESTORE_RATE.min(limit * SHARE_OF_LIMIT);
    Ok(verdict("cold restore", &format!("{rate:.0} records a second"), &target, is_met))
}

async fn scale_out(old: &Host<'_>, new: &mut Host<'_>, probe: &Probe) -> Outcome<bool> {
    let began = Instant::now();
    new.start()?;
    let is_even = |tasks: &[TaskStatus]| {
        [TaskRole::Active, TaskRole::Standby].into_iter().all(|role| running(tasks, role) == PARTITIONS / 2)
    };
    new.until(is_even).await?;
    old.until(is_even).await?;
    let (taken, pause) = (began.elapsed(), probe.longest_pause(began).await?);
    let figure = format!("pauses a task for {pause:.0?} at most, and takes {taken:.2?}");
    Ok(verdict("scale-out", &figure, &format!("{MAX_PAUSE:?}"), pause <= MAX_PAUSE))
}

async fn crash(survivor: &Host<'_>, victim: &mut Host<'_>, probe: &Probe) -> Outcome<bool> {
    let began = Instant::now();
    victim.kill()?;
    survivor.until(|tasks| running(tasks, TaskRole::Active) == PARTITIONS).await?;
    let (pause, most) = (probe.longest_pause(began).await?, SESSION_TIMEOUT + MAX_TAKEOVER_AFTER_SESSION);
    Ok(verdict("kill -9", &format!("standbys produce output after {pause:.2?}"), &format!("{most:?}"), pause <= most))
}

fn running(tasks: &[TaskStatus], role: TaskRole) -> u32 {
    tasks.iter().filter(|task| (task.role, task.state) == (role, TaskState::Running)).count() as u32
}

fn restored(tasks: &[TaskStatus]) -> u64 {
    tasks.iter().map(|task| task.restored).sum()
}

fn verdict(what: &str, figure: &str, target: &str, is_met: bool) -> bool {
    println!("{what}: {figure} (target: {target}){}", if is_met { "" } else { " MISSED" });
    is_met
}
