//! Every function and window worked out the plain way: keep all the records, and look at them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value as Json, json};

use super::record;
use crate::shuffle::seeds;
use anabranch::InputRecord;
use anabranch_engine::record::Timestamp;
use anabranch_types::partition_for;
use anabranch_types::{Millis, NO_TIMESTAMP};

/// One call of every function.
pub const FIELDS: &str = "fields: {n: count(), known: count(value.v), odd: count_if(value.site % 2 == 1), \
    sum: sum(value.v), price: sum(value.price), avg: avg(value.v), min: min(value.v), max: max(value.v), \
    first: first(value.who), last: last(value.who), min_by: 'min_by(value.who, value.v)', \
    max_by: 'max_by(value.who, [value.site, value.v])', top: 'top(value.who, value.v, 6)', \
    people: count_distinct(value.who), collect: 'collect(value.v, 7)', p70: 'percentile(value.v, 70)', \
    spread: 'count_distinct(value.v) * 10 + count_distinct(value.site)'}";

#[derive(Clone, Debug)]
pub struct Reading {
    pub key: String,
    pub time: Millis,
    /// That of its partition, once it has been read.
    pub watermark: Millis,
    pub site: i64,
    pub v: Option<i64>,
    pub who: Option<String>,
}

impl Reading {
    pub fn to_record(&self) -> InputRecord {
        let value = json!({"site": self.site, "v": self.v, "price": self.v.map(|v| v as f64 / 4.0), "who": self.who});
        record(&self.key, self.time, &value.to_string())
    }

    pub fn group(&self, by_site: bool) -> String {
        if by_site { self.site.to_string() } else { self.key.clone() }
    }
}

/// How much a group has to keep. A summary holds a few small values itself, and puts more into pages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    /// Few and small values, with many ties.
    Light,
    /// Names so long that four fill a page.
    LongNames,
    /// More different values than a page has entries, even in one short window.
    Crowded,
}

impl Load {
    /// `count` seeds with a light load, and fewer with each heavy one. Some of each run on two instances.
    pub fn with_seeds(count: u64) -> impl Iterator<Item = (Self, u64)> {
        let few = |load| seeds(2).take(3).map(move |seed| (load, seed));
        seeds(count).map(|seed| (Self::Light, seed)).chain(few(Self::LongNames)).chain(few(Self::Crowded))
    }
}

/// The records of one partition, with bursts, pauses, equal times and more disorder than any test's grace. A crowded
/// partition has one long burst on top of `count`.
///
/// No two partitions share a time, since the order of their arrival is nobody's promise.
pub fn readings(
    random: &mut Rng,
    (partition, partitions): (u32, u32),
    keys: usize,
    count: usize,
    load: Load,
) -> Vec<Reading> {
    let all = (0..).map(|key| format!("k{key}")).filter(|key| partition_for(key.as_bytes(), partitions) == partition);
    let (keys, mut now, mut watermark): (Vec<_>, Millis, _) = (all.take(keys).collect(), -50, Millis::MIN);
    // A percentile is exact for numbers of three digits.
    let (numbers, people, burst) = if load == Load::Crowded { (-99..900, 200, 100) } else { (-9..25, 14, 0) };
    let padding = if load == Load::LongNames { "x".repeat(2 << 10) } else { String::new() };
    let reading = |at| {
        // A burst is at one time and one site, so that it falls into one window and few groups.
        let is_in_burst = (count / 2..count / 2 + burst).contains(&at);
        if !is_in_burst {
            now += if random.u8(..20) == 0 { random.i64(20..120) } else { random.i64(0..4) };
        }
        let time = now - if !is_in_burst && random.u8(..3) == 0 { random.i64(0..50) } else { 0 };
        let time = time - time.rem_euclid(partitions.into()) + i64::from(partition);
        let time = if time == NO_TIMESTAMP { time - i64::from(partitions) } else { time };
        watermark = watermark.max(time);
        let v = (random.u8(..8) > 0).then(|| random.i64(numbers.clone()));
        let who = (random.u8(..8) > 0).then(|| format!("p{}{padding}", random.u8(..people)));
        let key = keys[random.usize(..keys.len())].clone();
        Reading { key, time, watermark, site: if is_in_burst { 0 } else { random.i64(0..3) }, v, who }
    };
    (0..count + burst).map(reading).collect()
}

/// What [`FIELDS`] gives for these records, which are in order of arrival.
pub fn fields(records: &[&Reading]) -> Json {
    let mut by_time = records.to_vec();
    by_time.sort_by_key(|record| record.time);
    let numbers: Vec<_> = by_time.iter().filter_map(|record| record.v).collect();
    let people: Vec<_> = by_time.iter().filter_map(|record| record.who.as_ref()).collect();
    let mut ranked: Vec<_> = records.iter().filter_map(|record| Some((record.v?, record.who.as_ref()?))).collect();
    ranked.sort_by_key(|(v, who)| (Reverse(*v), *who));
    let by_list = records.iter().filter_map(|record| Some((Reverse((record.site, record.v)), record.who.as_ref()?)));
    let (mut sorted, sum) = (numbers.clone(), numbers.iter().sum::<i64>());
    sorted.sort_unstable();
    let sites = BTreeSet::from_iter(records.iter().map(|record| record.site));
    json!({
        "n": records.len(),
        "known": numbers.len(),
        "odd": records.iter().filter(|record| record.site % 2 == 1).count(),
        "sum": sum,
        "price": if numbers.is_empty() { json!(0) } else { json!(sum as f64 / 4.0) },
        // Through text, as the output goes, because reading a double may be off in its last digit.
        "avg": json!(sum as f64 / numbers.len() as f64).to_string().parse::<Json>().unwrap(),
        "min": sorted.first(),
        "max": sorted.last(),
        "first": people.first(),
        "last": people.last(),
        "min_by": ranked.iter().min().map(|(_, who)| who),
        "max_by": by_list.min().map(|(_, who)| who),
        "top": Vec::from_iter(ranked.iter().take(6).map(|(_, who)| who)),
        "people": BTreeSet::from_iter(&people).len(),
        "collect": numbers[..numbers.len().min(7)],
        "p70": sorted.get((sorted.len() * 70).div_ceil(100).saturating_sub(1)),
        "spread": BTreeSet::from_iter(&numbers).len() * 10 + sites.len(),
    })
}

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Hopping { size: Millis, every: Millis },
    Session(Millis),
    Sliding(Millis),
}

pub struct Window {
    pub key: String,
    pub row_key: String,
    /// Of its final result.
    pub time: Millis,
    pub newest: Millis,
    pub value: Json,
}

impl Shape {
    pub fn option(self, grace: Millis) -> String {
        let shape = match self {
            Self::Hopping { size, every } if size == every => format!("tumbling: {size}ms"),
            Self::Hopping { size, every } => format!("hopping: {size}ms, every: {every}ms"),
            Self::Session(gap) => format!("session: {gap}ms"),
            Self::Sliding(size) => format!("sliding: {size}ms"),
        };
        format!("window: {{{shape}, grace: {grace}ms}}")
    }

    /// Every window that holds a record.
    pub fn windows(self, grace: Millis, by_site: bool, all: &[Reading]) -> Vec<Window> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        let is_fixed = matches!(self, Self::Hopping { .. });
        for record in all.iter().filter(|record| is_fixed || record.watermark <= record.time + grace) {
            groups.entry(record.group(by_site)).or_default().push(record);
        }
        let mut windows = Vec::new();
        for (key, records) in groups {
            for (start, last) in self.extents(&records.iter().map(|record| record.time).collect()) {
                let end = last + Millis::from(is_fixed);
                let is_open = |record: &Reading| !is_fixed || record.watermark < end + grace;
                let mut held = records.clone();
                held.retain(|record| (start..=last).contains(&record.time) && is_open(record));
                let Some(newest) = held.iter().map(|record| record.time).max() else { continue };
                let [start, end] = [start, end].map(|time| Timestamp::from_millis(time).unwrap().to_string());
                let mut value = fields(&held);
                (value["window_start"], value["window_end"]) = (json!(start), json!(end));
                windows.push(Window { key: key.clone(), row_key: format!("{key}@{start}"), time: last, newest, value });
            }
        }
        windows
    }

    /// The first and last instant of each window around `times`.
    fn extents(self, times: &BTreeSet<Millis>) -> BTreeSet<(Millis, Millis)> {
        match self {
            Self::Hopping { size, every } => {
                let starts = times.iter().flat_map(|time| time - size + 1..=*time).filter(|start| start % every == 0);
                starts.map(|start| (start, start + size - 1)).collect()
            }
            Self::Session(gap) => {
                let times = Vec::from_iter(times.iter().copied());
                times.chunk_by(|a, b| b - a <= gap).map(|run| (run[0], run[run.len() - 1])).collect()
            }
            Self::Sliding(size) => times.iter().map(|time| (time - size, *time)).collect(),
        }
    }
}
