//! The order of the rows in `top`.

use anabranch::http::TopologySummary;
use anabranch::{AttentionKind, TopologyState};

use crate::cli::measures::Measure;

/// How many topologies of one kind the default order takes before it turns to the next kind.
const TURN: usize = 3;
/// Lower figures are noise, by which the rows would keep changing places.
const NOTABLE_LAG_SECONDS: f64 = 2.0;
const NOTABLE_SHARE: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Sort {
    Attention,
    Name,
    Lag,
    Behind,
    Trend,
    In,
    Late,
    Misses,
    Dead,
    Disk,
    Cpu,
}

/// Each order with its word in the help line, whose capital letter is its key.
pub const WORDS: [(Sort, &str); 11] = [
    (Sort::Attention, "Attention"),
    (Sort::Name, "Name"),
    (Sort::Lag, "Lag"),
    (Sort::Behind, "Behind"),
    (Sort::Trend, "Trend"),
    (Sort::In, "In"),
    (Sort::Late, "latE"),
    (Sort::Misses, "Misses"),
    (Sort::Dead, "Dead"),
    (Sort::Disk, "diSk"),
    (Sort::Cpu, "Cpu"),
];

impl Sort {
    pub fn of_key(key: char) -> Option<Self> {
        let is_key = |word: &str| key.is_ascii_alphabetic() && word.contains(key.to_ascii_uppercase());
        WORDS.iter().find(|(_, word)| is_key(word)).map(|(sort, _)| *sort)
    }

    /// The order that is `steps` further in the help line.
    pub fn moved(self, steps: isize) -> Self {
        WORDS[(self as isize + steps).rem_euclid(WORDS.len() as isize) as usize].0
    }

    pub fn word(self) -> String {
        WORDS[self as usize].1.to_lowercase()
    }

    pub fn measure(self) -> Option<Measure> {
        Some(match self {
            Self::Attention | Self::Name => return None,
            Self::Lag => Measure::Lag,
            Self::Behind => Measure::Behind,
            Self::Trend => Measure::Trend,
            Self::In => Measure::In,
            Self::Late => Measure::Late,
            Self::Misses => Measure::Misses,
            Self::Dead => Measure::Dead,
            Self::Disk => Measure::Disk,
            Self::Cpu => Measure::Cpu,
        })
    }

    /// The highest figure comes first, and equal ones go by name.
    pub fn apply(self, topologies: &[TopologySummary]) -> Vec<&TopologySummary> {
        let mut rows = Vec::from_iter(topologies);
        rows.sort_by_key(|row| &row.name);
        match self.measure() {
            Some(measure) => highest_first(rows, measure),
            None if self == Self::Attention => by_attention(rows),
            None => rows,
        }
    }
}

fn highest_first(mut rows: Vec<&TopologySummary>, measure: Measure) -> Vec<&TopologySummary> {
    rows.sort_by(|a, b| measure.value(&b.measures).total_cmp(&measure.value(&a.measures)));
    rows
}

/// Takes from the faulty, the lagging and the busy in turn, so that a hundred of one kind do not hide the worst of
/// another. Those that wait for something follow, and then the rest.
fn by_attention(mut rows: Vec<&TopologySummary>) -> Vec<&TopologySummary> {
    let kind = |row: &TopologySummary| row.attention.as_ref().map(|attention| attention.kind);
    let is_faulty = |row: &TopologySummary| kind(row).is_some_and(AttentionKind::is_fault);
    rows.sort_by_key(|row| (kind(row).is_none(), kind(row)));

    let (mut faulty, mut lagging, mut busy) = (rows.clone(), rows.clone(), rows.clone());
    faulty.retain(|row| is_faulty(row));
    lagging.retain(|row| !is_faulty(row) && row.measures.lag_seconds >= NOTABLE_LAG_SECONDS);
    busy.retain(|row| row.measures.worker_share >= NOTABLE_SHARE);
    lagging.retain(|row| row.state != TopologyState::Removed);
    let mut lagging = highest_first(lagging, Measure::Behind);
    // Somebody knows of a pause.
    lagging.sort_by_key(|row| row.paused);
    let rankings = [faulty, lagging, highest_first(busy, Measure::Cpu)];

    let place = |row: &TopologySummary| {
        let places = rankings.iter().enumerate().filter_map(|(ranking, rows)| {
            let at = rows.iter().position(|other| std::ptr::eq(*other, row))?;
            Some((at / TURN, ranking, at))
        });
        places.min().unwrap_or((usize::MAX, 0, 0))
    };
    rows.sort_by_cached_key(|row| place(row));
    rows
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_hundred_failures_hide_neither_the_lagging_nor_the_busy() {
        let failed = json!({"kind": "failed", "instance": "a", "message": ""});
        let mut all = Vec::from_iter((0..100).map(|n| json!({"name": format!("f{n:02}"), "attention": failed})));
        all.push(json!({"name": "a-calm", "measures": {"worker_share": 0.001, "lag_seconds": 0.2}}));
        all.push(json!({"name": "y-busy", "measures": {"worker_share": 0.4}}));
        all.push(json!({"name": "z-slow", "measures": {"lag_seconds": 40.0}}));
        let all: Vec<TopologySummary> = from_value(all.into()).unwrap();
        let names = |sort: Sort| Vec::from_iter(sort.apply(&all).iter().map(|row| row.name.clone()));
        assert_eq!(names(Sort::Attention)[..6], ["f00", "f01", "f02", "z-slow", "y-busy", "f03"]);
        assert_eq!(names(Sort::Attention)[102], "a-calm");
        assert_eq!(names(Sort::Cpu)[..3], ["y-busy", "a-calm", "f00"]);
    }

    #[test]
    fn each_order_has_a_key_of_its_own() {
        for (sort, word) in WORDS {
            assert_eq!(Sort::of_key(word.chars().find(char::is_ascii_uppercase).unwrap()), Some(sort));
            assert_eq!(clap::ValueEnum::from_str(&sort.word(), false), Ok(sort));
        }
    }
}
