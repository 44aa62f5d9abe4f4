//! Each stateful step through real tasks on a real store. Run it with `cargo bench --bench state [STEP ..]`.
//!
//! - The time of a record at ten times the keys and records, against that at one, while the state fits the cache.
//! - The peak memory when the state does not fit, against the budget. The tasks run without a worker, so this leaves
//!   out its buffers and long epochs, which `benches/streams/bench keys` has.
//! - Whether the state of a step that forgets has stopped growing by the middle of a run.
//!
//! Each run is a process of its own, so that its peak memory is its own. `ANABRANCH_BENCH_KEYS` sets the small size.

use std::error::Error;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anabranch::testing::Driver;
use anabranch::{InputRecord, Topology};
use serde::{Deserialize, Serialize};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A run has one record a millisecond in each input, and goes round all its keys this many times.
const PERIODS: u64 = 8;
const DEFAULT_KEYS: u64 = 8000;
/// The run whose state outgrows the memory is sized to need this many times the budget, and has fewer periods.
const SPILLING_NEED: usize = 3;
/// It has at most this many times the keys, since some states are small whatever their input.
const MAX_SPILLING_SCALE: u64 = 300;
const SPILLING_PERIODS: u64 = 4;
const HOP_MILLIS: u64 = 1000;
const RECORDS_AT_ONCE: u64 = 2000;
const ROUNDS: usize = 2;
const AMPLE_MEMORY_BYTES: usize = 2 << 30;
/// An instance's default.
const TIGHT_MEMORY_BYTES: usize = 256 << 20;
const TARGET_RATIO: f64 = 2.0;
/// How much more a step that forgets may store at the end than in the middle.
const MAX_GROWTH: f64 = 1.25;
const RUN_VARIABLE: &str = "ANABRANCH_BENCH_RUN";

/// A flow from the first of its inputs, whose records are `{id, group, amount, note}` under the key `id`.
struct Case {
    name: &'static str,
    /// `sources` and `tables`.
    inputs: &'static str,
    /// PERIOD stands for the time that it takes to go round the keys, so windows grow with the state. HALF is half
    /// of that, and STEP does not grow.
    steps: &'static str,
    /// It frees old state. Its records then go on to new keys in each period, so that a leak shows.
    forgets: bool,
    /// All its records have one key, which tests the length of a key's history.
    has_one_key: bool,
}

const ONE_SOURCE: &str = "sources: {a: {topic: a}}";
const TWO_SOURCES: &str = "sources: {a: {topic: a}, b: {topic: b}}";
const ONE_TABLE: &str = "tables: {a: {topic: a}}";
/// The aggregate functions that keep more than a number.
const FIELDS: &str = "fields: {low: min(value.id), ids: count_distinct(value.id), last: last(value.amount), \
    best: 'top(value.id, value.amount, 3)', median: 'percentile(value.amount, 50)'}";
const SOURCE_AND_TABLE: &str = "sources: {a: {topic: a}}\ntables: {b: {topic: b}}";
const TWO_TABLES: &str = "tables: {a: {topic: a}, b: {topic: b}}";
const KEEPS: Case = Case { name: "", inputs: ONE_SOURCE, steps: "", forgets: false, has_one_key: false };
const FORGETS: Case = Case { forgets: true, ..KEEPS };

const CASES: &[Case] = &[
    Case { name: "aggregate", steps: "aggregate: {id: s, fields: {n: count(), total: sum(value.amount)}}", ..KEEPS },
    Case {
        name: "tumbling",
        steps: "aggregate: {id: s, window: {tumbling: PERIOD, grace: 0s}, emit: final, fields: {n: count()}}",
        ..FORGETS
    },
    Case {
        name: "zone",
        steps: "aggregate: {id: s, window: {tumbling: PERIOD, zone: Europe/Paris, grace: 0s}, emit: final}",
        ..FORGETS
    },
    Case {
        name: "hopping",
        steps: "aggregate: {id: s, by: {}, window: {hopping: PERIOD, every: STEP, grace: 0s}, emit: final, FIELDS}",
        ..FORGETS
    },
    Case {
        name: "hopping-keyed",
        steps: "aggregate: {id: s, window: {hopping: PERIOD, every: HALF, grace: 0s}, emit: final}",
        ..FORGETS
    },
    Case {
        name: "hopping-updates",
        steps: "aggregate: {id: s, window: {hopping: PERIOD, every: HALF, grace: 0s}, fields: {n: count()}}",
        ..FORGETS
    },
    Case {
        name: "session",
        steps: "aggregate: {id: s, by: value.group, window: {session: HALF, grace: 0s}, emit: final, FIELDS}",
        ..FORGETS
    },
    Case {
        name: "sliding",
        steps: "aggregate: {id: s, window: {sliding: PERIOD, grace: 0s}, emit: final, fields: {n: count()}}",
        ..FORGETS
    },
    Case {
        name: "sliding-one-key",
        steps: "aggregate: {id: s, by: {}, window: {sliding: PERIOD, grace: 0s}, FIELDS}",
        ..FORGETS
    },
    Case { name: "aggregate-ttl", steps: "aggregate: {id: s, ttl: PERIOD, fields: {n: count()}}", ..FORGETS },
    Case { name: "aggregate-one-key", steps: "aggregate: {id: s, by: {}, FIELDS}", ..KEEPS },
    Case { name: "rows", inputs: ONE_TABLE, steps: "aggregate: {id: s, by: value.group, FIELDS}", ..KEEPS },
    Case { name: "rows-one-group", inputs: ONE_TABLE, steps: "aggregate: {id: s, by: {}, FIELDS}", ..KEEPS },
    Case { name: "dedupe", steps: "dedupe: {id: s, within: PERIOD}", ..FORGETS },
    Case { name: "fold", steps: "fold: {id: s, start: 0, update: state + value.amount, as: total}", ..KEEPS },
    Case {
        name: "fold-timeout",
        steps: "fold: {id: s, update: value.amount, as: last, timeout: PERIOD, on_timeout: state}",
        ..FORGETS
    },
    Case {
        name: "join",
        inputs: TWO_SOURCES,
        steps: "join: {id: s, with: b, within: PERIOD, grace: 0s, kind: outer, as: other}",
        ..FORGETS
    },
    Case {
        name: "join-one-key",
        inputs: TWO_SOURCES,
        steps: "join: {id: s, with: b, within: 0s, grace: PERIOD, as: other}",
        has_one_key: true,
        ..FORGETS
    },
    Case { name: "table", inputs: ONE_TABLE, steps: "filter: value.amount % 3 > 0", ..KEEPS },
    Case { name: "table-ttl", inputs: "tables: {a: {topic: a, ttl: PERIOD}}", steps: "changes", ..FORGETS },
    Case { name: "lookup", inputs: SOURCE_AND_TABLE, steps: "lookup: {table: b, as: row}", ..KEEPS },
    Case {
        name: "lookup-event-time",
        inputs: SOURCE_AND_TABLE,
        steps: "lookup: {table: b, as: row, at: {event_time: PERIOD}}",
        ..KEEPS
    },
    Case {
        name: "lookup-one-key",
        inputs: SOURCE_AND_TABLE,
        steps: "lookup: {table: b, as: row, at: {event_time: PERIOD}}",
        has_one_key: true,
        ..FORGETS
    },
    Case { name: "lookup-rows", inputs: TWO_TABLES, steps: "lookup: {table: b, as: row}", ..KEEPS },
    Case {
        name: "lookup-foreign-key",
        inputs: TWO_TABLES,
        steps: "lookup: {table: b, key: value.group, as: row}",
        ..KEEPS
    },
];

type Outcome<T> = Result<T, Box<dyn Error>>;

#[derive(Serialize, Deserialize)]
struct Run {
    case: usize,
    keys: u64,
    periods: u64,
    memory_bytes: usize,
}

#[derive(Serialize, Deserialize)]
struct Measured {
    nanos_per_record: f64,
    /// Above that of the process before the run. None where the system does not tell.
    peak_bytes: Option<usize>,
    /// The entries stored in the middle and at the end.
    entries: [usize; 2],
}

impl Case {
    fn topology(&self, keys: u64) -> Outcome<Topology> {
        let spans = [("PERIOD", keys), ("HALF", keys.div_ceil(2)), ("STEP", keys.min(HOP_MILLIS))];
        let (mut inputs, mut steps) = (self.inputs.to_owned(), self.steps.replace("FIELDS", FIELDS));
        for (name, millis) in spans {
            [inputs, steps] = [inputs, steps].map(|text| text.replace(name, &format!("{millis}ms")));
        }
        let flows = format!("flows: {{flow: {{from: a, steps: [{steps}], to: out}}}}");
        Ok(Topology::from_yaml(&format!("name: bench\n{inputs}\n{flows}"))?)
    }

    fn record(&self, number: u64, keys: u64) -> InputRecord {
        // A prime stride visits the keys in no useful order.
        let first = if self.forgets { number - number % keys } else { 0 };
        let id = if self.has_one_key { 0 } else { first + number * 1_000_003 % keys };
        let (group, amount, note) = (id / 10, number % 1000, "a line of text that makes this about a hundred bytes");
        let value = format!(r#"{{"id":{id},"group":{group},"amount":{amount},"note":"{note}"}}"#);
        let (key, time) = (Some(id.to_string().into()), Some(number as i64));
        InputRecord { key, value: Some(value.into()), time, headers: Vec::new() }
    }
}

impl Run {
    fn in_new_process(&self) -> Outcome<Measured> {
        let mut command = Command::new(std::env::current_exe()?);
        let output = command.env(RUN_VARIABLE, serde_json::to_string(self)?).stderr(Stdio::inherit()).output()?;
        if !output.status.success() {
            return Err(format!("the run of `{}` failed", CASES[self.case].name).into());
        }
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    fn measure(&self) -> Outcome<Measured> {
        let (case, dir) = (&CASES[self.case], tempfile::tempdir()?);
        let (topology, idle_bytes) = (case.topology(self.keys)?, peak_bytes());
        let mut driver = Driver::on_disk(&topology, dir.path(), self.memory_bytes)?;
        let has_output = Arc::new(AtomicBool::new(false));
        let seen = has_output.clone();
        driver.send_output_to(move |_| seen.store(true, Ordering::Relaxed));
        let mut inputs: Vec<_> = driver.sources().map(str::to_owned).collect();
        // The flow's own input goes last, so that it finds what the others have stored.
        inputs.sort_by_key(|input| input == "a");

        let (half, mut spent, mut entries) = (self.keys * self.periods / 2, Duration::ZERO, [0; 2]);
        for (first, entries) in [0, half].into_iter().zip(&mut entries) {
            for from in (first..first + half).step_by(RECORDS_AT_ONCE as usize) {
                let numbers = from..(from + RECORDS_AT_ONCE).min(first + half);
                let records: Vec<_> = numbers.map(|number| case.record(number, self.keys)).collect();
                let began = Instant::now();
                inputs.iter().try_for_each(|input| driver.push_all(input, &records))?;
                spent += began.elapsed();
            }
            *entries = driver.stored_entries()?;
        }
        if !has_output.load(Ordering::Relaxed) {
            return Err("nothing came out".into());
        }
        Ok(Measured {
            nanos_per_record: spent.as_nanos() as f64 / (2 * half * inputs.len() as u64) as f64,
            peak_bytes: peak_bytes().zip(idle_bytes).map(|(peak, idle)| peak - idle),
            entries,
        })
    }
}

fn peak_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(kibibytes.trim().parse::<usize>().ok()? << 10)
}

/// Prints one step's line, and returns whether it meets every target.
fn report(case: usize, keys: u64) -> Outcome<bool> {
    let run = |keys, periods, memory_bytes| Run { case, keys, periods, memory_bytes }.in_new_process();
    // Rounds alternate and the best of each counts, so that a busy moment favours neither.
    let (mut small, mut large, mut bytes_per_scale) = (f64::MAX, f64::MAX, 0);
    for _ in 0..ROUNDS {
        let (one, ten) = (run(keys, PERIODS, AMPLE_MEMORY_BYTES)?, run(10 * keys, PERIODS, AMPLE_MEMORY_BYTES)?);
        (small, large) = (small.min(one.nanos_per_record), large.min(ten.nanos_per_record));
        bytes_per_scale = ten.peak_bytes.zip(one.peak_bytes).map_or(0, |(ten, one)| ten.saturating_sub(one) / 9);
    }
    let scale = ((SPILLING_NEED * TIGHT_MEMORY_BYTES / bytes_per_scale.max(1)) as u64).clamp(10, MAX_SPILLING_SCALE);
    let need = (scale as usize * bytes_per_scale) >> 20;
    let tight = run(scale * keys, SPILLING_PERIODS, TIGHT_MEMORY_BYTES)?;
    let (Case { name, forgets, .. }, [middle, end]) = (&CASES[case], tight.entries);
    let (ratio, spilled) = (large / small, tight.nanos_per_record);
    let peak = tight.peak_bytes.map_or("?".into(), |bytes| (bytes >> 20).to_string());
    let misses = [
        (ratio > TARGET_RATIO, "  TOO SLOW"),
        (tight.peak_bytes > Some(TIGHT_MEMORY_BYTES), "  OVER BUDGET"),
        (*forgets && end as f64 > middle as f64 * MAX_GROWTH, "  STILL GROWING"),
    ];
    let missed: String = misses.into_iter().filter_map(|(is_missed, text)| is_missed.then_some(text)).collect();
    print!("{name:<20}{small:>8.0}{large:>8.0}{ratio:>7.2}");
    println!("{scale:>7}x{spilled:>8.0}{need:>7}{peak:>7}{middle:>10}{end:>10}{missed}");
    Ok(missed.is_empty())
}

fn main() -> Outcome<ExitCode> {
    if let Ok(run) = std::env::var(RUN_VARIABLE) {
        println!("{}", serde_json::to_string(&serde_json::from_str::<Run>(&run)?.measure()?)?);
        return Ok(ExitCode::SUCCESS);
    }
    // Only `cargo bench` passes this flag. Under `cargo test`, a tiny size shows that every case works.
    let is_real = std::env::args().any(|argument| argument == "--bench");
    let keys = match std::env::var("ANABRANCH_BENCH_KEYS") {
        Ok(keys) => keys.parse::<std::num::NonZeroU64>()?.get(),
        Err(_) if is_real => DEFAULT_KEYS,
        Err(_) => 10,
    };
    let names: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if let Some(name) = names.iter().find(|name| is_real && CASES.iter().all(|case| case.name != *name)) {
        return Err(format!("no step is called `{name}`").into());
    }
    println!("1x is {keys} keys and {} records an input; times are in ns a record", keys * PERIODS);
    let budget = TIGHT_MEMORY_BYTES >> 20;
    println!("targets: a ratio of at most {TARGET_RATIO}, and a peak within {budget} MiB however large the state");
    println!("`need` is the MiB that the large run would take with no budget, going by the peaks at 1x and 10x");
    println!("step                      1x     10x  ratio   large    time   need   peak  entries: middle, end");
    let mut all_met = true;
    for case in (0..CASES.len()).filter(|case| names.is_empty() || names.iter().any(|name| name == CASES[*case].name)) {
        all_met &= report(case, keys)?;
    }
    Ok(if all_met || !is_real { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
