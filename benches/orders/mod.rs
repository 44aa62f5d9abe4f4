//! The records that `task` and `formats` run on, and how a round over them is timed.

use std::error::Error;
use std::hint::black_box;
use std::time::{Duration, Instant};

use anabranch::{InputRecord, OutputRecord};
use serde_json::json;

pub const RECORDS: usize = 200_000;
/// The sides take turns and the best round of each counts, so that a busy moment favours none.
pub const ROUNDS: usize = 9;
/// About one fetch.
const RECORDS_AT_ONCE: usize = 4000;

pub type Outcome<T> = Result<T, Box<dyn Error>>;

/// About 250 bytes of JSON each, and the same in every run.
pub fn all() -> Vec<InputRecord> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..RECORDS).map(|id| order(id, &mut random)).collect()
}

/// Makes one round, lowers `best` to its time, and returns how many records came out.
pub fn round(
    records: &[InputRecord],
    best: &mut Duration,
    mut run: impl FnMut(&[InputRecord]) -> Outcome<Vec<OutputRecord>>,
) -> Outcome<usize> {
    let (began, mut passed) = (Instant::now(), 0);
    for some in records.chunks(RECORDS_AT_ONCE) {
        passed += black_box(run(black_box(some))?).len();
    }
    *best = began.elapsed().min(*best);
    Ok(passed)
}

fn order(id: usize, random: &mut fastrand::Rng) -> InputRecord {
    let value = json!({
        "id": 1_000_000 + id,
        "customer": format!("customer-{:06}", random.u32(..100_000)),
        "country": (["FR", "DE", "JP", "BR"][random.usize(..4)]),
        "status": (["paid", "paid", "paid", "open"][random.usize(..4)]),
        "price": random.i64(100..10_000),
        "quantity": random.i64(1..10),
        "placed_at": "2025-03-01T10:15:00.000Z",
        "tags": ["gift", "express"],
        "address": {"street": "12 Rue de la Paix", "city": "Paris", "zip": "75002"},
        "note": "ring twice",
    });
    InputRecord { key: Some(id.to_string().into()), value: Some(value.to_string().into()), ..InputRecord::default() }
}
