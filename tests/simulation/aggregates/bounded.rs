//! What a record costs, and what stays stored, measured on the changelog.

use super::model::Shape;
use super::*;

const FIELDS: &str =
    "fields: {low: min(value), all: count_distinct(value), p: 'percentile(value, 50)', last: last(value)}";

/// One record a millisecond, each with a value of its own.
fn numbered(range: std::ops::Range<i64>, key: impl Fn(i64) -> i64) -> Vec<InputRecord> {
    range.map(|n| record(&key(n).to_string(), n, &(n * 7919 % 100_003).to_string())).collect()
}

#[test]
fn windowed_state_stops_growing_and_is_all_freed_in_the_end() {
    let shapes = [
        Shape::Hopping { size: 200, every: 200 },
        Shape::Hopping { size: 300, every: 100 },
        Shape::Session(40),
        Shape::Sliding(120),
    ];
    let windows = shapes
        .into_iter()
        .flat_map(|shape| ["final", "updates"].map(|emit| format!("{}, emit: {emit}", shape.option(40))));
    for options in windows.chain(["ttl: 200ms".into()]) {
        let mut runner = start(&over_events(&format!("{options}, {FIELDS}")));
        // Keys come and go, so that whatever is kept for each of them shows.
        let live = [0, 600, 1200].map(|from| {
            numbered(from..from + 600, |n| n / 200 * 2 + n % 2).chunks(100).for_each(|some| feed(&mut runner, some));
            usage(&runner).live_keys
        });
        assert!(usage(&runner).pages > 0, "{options}");
        assert!(live[0] > 10 && live[2] < live[0] * 5 / 4, "{options}: {live:?}");
        send(&mut runner, &[("last", 5000, "1")]);
        end(&mut runner);
        assert!(usage(&runner).live_keys <= 5, "{options}");
    }
}

#[test]
fn deleting_every_row_frees_all_that_the_aggregate_stored() {
    let mut runner = start(&over_rows(&format!("by: value % 2, {FIELDS}")));
    feed(&mut runner, &numbered(0..2000, |n| n));
    assert!(usage(&runner).pages > 100);
    feed(&mut runner, &Vec::from_iter((0..2000).map(|key| record(&key.to_string(), 2000, ""))));
    assert!(latest(&runner.output).is_empty() && usage(&runner).live_keys <= 5);
}

#[test]
fn a_record_writes_little_more_when_its_group_is_ten_times_as_large() {
    let window = |shape: Shape| over_events(&format!("by: {{}}, {}, {FIELDS}", shape.option(0)));
    let cases = [
        over_events(&format!("by: {{}}, {FIELDS}")),
        over_rows(&format!("by: {{}}, {FIELDS}")),
        window(Shape::Session(10)),
        window(Shape::Sliding(1_000_000)),
    ];
    for (case, topology) in cases.iter().enumerate() {
        let mut runner = start(topology);
        let [small, large] = [0..150, 160..1500].map(|history| {
            feed(&mut runner, &numbered(history.clone(), |n| n));
            let before = usage(&runner).written_bytes;
            numbered(history.end..history.end + 10, |n| n).chunks(1).for_each(|one| feed(&mut runner, one));
            usage(&runner).written_bytes - before
        });
        assert!(large < 2 * small, "case {case}: {small} and then {large} bytes");
        assert!(usage(&runner).largest_value_bytes < 1000, "case {case}");
    }
}

#[test]
fn a_record_is_stored_once_however_many_final_hopping_windows_cover_it() {
    let [few, many] = [2, 10_000].map(|windows| {
        let shape = Shape::Hopping { size: windows * 1000, every: 1000 };
        let mut runner = start(&over_events(&format!("{}, emit: final, {FIELDS}", shape.option(0))));
        feed(&mut runner, &numbered(0..100, |n| n));
        usage(&runner).live_keys
    });
    assert_eq!(few, many);
}
