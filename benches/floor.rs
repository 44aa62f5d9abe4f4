//! The `filter` scenario with no engine around it: a typed serde_json loop on our own Kafka client.
//! `benches/streams/bench filter` runs it as `floor BROKERS THREADS`, and checks its output.
//!
//! It is exactly-once. Each thread owns a fixed share of the partitions and a writer, which fences any earlier one. Its
//! positions are committed with its output, and read back at the start. There is no group, so nothing fails over.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use anabranch::KafkaConfig;
use anabranch::raw::{Batch, BatchWriter, Chunk, Compression, Fetch, Kafka, Log, Offset, Partition, Position, Topic};
use anabranch::raw::{TopicKind, TopicSpec};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const FETCH_BYTES: usize = 2 << 20;
/// Kafka's default limit.
const BATCH_BYTES: usize = 1 << 20;
const COMMIT_EVERY: Duration = Duration::from_secs(1);
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(60);

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;
/// Where to read on, by partition.
type Positions = BTreeMap<u32, i64>;

#[derive(Deserialize)]
struct Bid {
    auction: i64,
    bidder: i64,
    price: i64,
    date_time: i64,
}

#[derive(Serialize)]
struct LargeBid {
    auction: i64,
    bidder: i64,
    euros: f64,
    at: i64,
}

fn main() -> Outcome<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [brokers, threads] = &arguments[..] else {
        println!("the floor needs a broker, so nothing was measured; run `benches/streams/bench filter`");
        return Ok(());
    };
    let threads: u32 = threads.parse()?;
    std::thread::scope(|scope| {
        for thread in 0..threads {
            scope.spawn(move || {
                if let Err(error) = run(brokers, thread, threads) {
                    eprintln!("floor: {error}");
                    std::process::exit(1);
                }
            });
        }
    });
    Ok(())
}

/// A runtime and a client to each thread, so that bytes are parsed on the core that received them.
#[tokio::main(flavor = "current_thread")]
async fn run(brokers: &str, thread: u32, threads: u32) -> Outcome<()> {
    let log = Kafka::connect(&KafkaConfig::new(brokers)).await?;
    let (input, output) = (Topic::new("bids"), Topic::new("filter-out"));
    let name = format!("floor-{thread}-of-{threads}");
    let progress = Partition::new(&Topic::new(&name), 0);
    let spec = TopicSpec::new(progress.topic.clone(), 1, TopicKind::Control);
    only(log.ensure_topics(&[spec]).await?)??;
    let partitions = only(log.describe_topics(std::slice::from_ref(&input)).await?)??.partitions;
    let mut writer = log.writer(&name, TRANSACTION_TIMEOUT).await?;
    let mut positions = committed(&log, &progress).await?;

    let fetch = |index, from, wait| {
        let request = Fetch { partition: Partition::new(&input, index), from, max_bytes: FETCH_BYTES, wait };
        let log = log.clone();
        async move { (index, log.fetch(request).await) }
    };
    let mut fetches = JoinSet::new();
    for index in (thread..partitions).step_by(threads as usize) {
        fetches.spawn(fetch(index, Offset(*positions.entry(index).or_default()), false));
    }

    let mut batches = BatchWriter::new(Compression::None, BATCH_BYTES);
    loop {
        let (due, before) = (Instant::now() + COMMIT_EVERY, positions.clone());
        while Instant::now() < due
            && let Ok(fetched) = timeout_at(due, fetches.join_next()).await
        {
            let Some((index, chunk)) = fetched.transpose()? else { return Ok(()) };
            let chunk = chunk?;
            fetches.spawn(fetch(index, chunk.next, chunk.next >= chunk.end));
            filter(&chunk, &mut batches)?;
            positions.insert(index, chunk.next.0);
            drop(chunk);
            // The keys do not change, so neither does their partition.
            writer.append(&addressed(&mut batches, &Partition::new(&output, index))).await?;
        }
        if positions != before {
            batches.push(0, Some(b"positions"), Some(&serde_json::to_vec(&positions)?), Default::default())?;
            writer.append(&addressed(&mut batches, &progress)).await?;
            writer.commit(None).await?;
        }
    }
}

fn filter(chunk: &Chunk, batches: &mut BatchWriter) -> Outcome<()> {
    let mut value = Vec::new();
    for record in chunk.records() {
        let record = record?;
        let Bid { auction, bidder, price, date_time } = serde_json::from_slice(record.value.unwrap_or_default())?;
        if price > 5000 {
            value.clear();
            serde_json::to_writer(
                &mut value,
                &LargeBid { auction, bidder, euros: price as f64 * 0.908, at: date_time },
            )?;
            batches.push(record.timestamp, record.key, Some(&value), record.headers)?;
        }
    }
    Ok(())
}

async fn committed(log: &Arc<Kafka>, progress: &Partition) -> Outcome<Positions> {
    let end = only(log.offsets(std::slice::from_ref(progress), Position::End).await?)??;
    let (mut from, mut positions) = (Offset(0), Positions::new());
    while from < end {
        let chunk = log.fetch(Fetch { partition: progress.clone(), from, max_bytes: FETCH_BYTES, wait: true }).await?;
        if let Some(record) = chunk.records().last() {
            positions = serde_json::from_slice(record?.value.unwrap_or_default())?;
        }
        from = chunk.next;
    }
    Ok(positions)
}

fn addressed(batches: &mut BatchWriter, to: &Partition) -> Vec<(Partition, Batch)> {
    batches.finish().into_iter().map(|batch| (to.clone(), batch)).collect()
}

fn only<T>(mut answers: Vec<T>) -> Outcome<T> {
    Ok(answers.pop().ok_or("the log gave no answer")?)
}
