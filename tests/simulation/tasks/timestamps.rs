//! What a record's own timestamp says about its event time.

use super::*;

const HOUR: Millis = 3_600_000;
const YEAR: Millis = 365 * 24 * HOUR;
/// Long before the wall clock, so that every run here is a replay.
const THEN: Millis = 400_000 * HOUR;

/// The counts of the hours that have closed, after records with these timestamps and event times, from `THEN` on.
fn closed_hours(records: &[(Option<Millis>, Millis)]) -> (Vec<String>, u64) {
    let steps = "[aggregate: {id: a, by: {}, window: {tumbling: 1h}, emit: final, fields: {n: count()}}, map: value.n]";
    let mut runner = start(&topology("time: value", &format!("  f: {{from: in, steps: {steps}, to: out}}")), 1);
    let mut late = 0;
    for (timestamp, time) in records {
        send(&mut runner, 0, &[("k", timestamp.map_or(0, |at| THEN + at), &(THEN + time).to_string())]);
        wait(&mut runner, 1000);
        late += runner.tasks.iter().flat_map(|task| task.report().counters.late.into_values()).sum::<u64>();
        restart(&mut runner);
    }
    (values(&runner, "out"), late)
}

#[test]
fn a_record_dated_after_it_was_written_makes_no_other_late_in_a_replay() {
    let on_time = |time| (Some(time), time);
    for wrong in [0..1, 1..2, 1..4] {
        let mut records = vec![on_time(1), on_time(2), on_time(3), on_time(2 * HOUR)];
        records.splice(wrong.start..wrong.start, wrong.map(|_| (Some(1), YEAR)));
        assert_eq!(closed_hours(&records), (vec!["3".to_owned()], 0));
    }
}

#[test]
fn timestamps_that_are_zero_or_always_earlier_do_not_hold_the_watermark() {
    for timestamp in [|_| None, |time| Some(time - 48 * HOUR)] {
        let records = [2 * HOUR, 1, 2 * HOUR + 1, 100 * HOUR].map(|time| (timestamp(time), time));
        assert_eq!(closed_hours(&records), (vec!["2".to_owned()], 1));
    }
}

#[test]
fn times_that_are_usually_a_little_past_their_timestamps_move_the_watermark() {
    let trip = |hour: Millis| (Some(hour * HOUR), hour * HOUR + 300_000);
    assert_eq!(
        closed_hours(&[(Some(0), 10_000), trip(0), trip(1), trip(2)]),
        (vec!["2".to_owned(), "1".to_owned()], 0)
    );
    // Among times that agree, one such is wrong.
    let records = [(Some(1), 1), (Some(2), 5 * HOUR), (Some(3), 3), (Some(2 * HOUR), 2 * HOUR)];
    assert_eq!(closed_hours(&records), (vec!["2".to_owned()], 0));
}

#[test]
fn times_that_were_left_out_move_the_watermark_when_their_partition_falls_idle() {
    let steps =
        "[aggregate: {id: a, by: key, window: {tumbling: 1h}, emit: final, fields: {n: count()}}, map: value.n]";
    let mut runner = start(&topology("time: value", &format!("  f: {{from: in, steps: {steps}, to: out}}")), 1);
    send(&mut runner, 0, &[("k", THEN, &THEN.to_string()), ("k", THEN, &(THEN + 2 * HOUR).to_string())]);
    wait(&mut runner, 29_000);
    assert_eq!(values(&runner, "out"), [""; 0]);
    wait(&mut runner, 2000);
    assert_eq!(values(&runner, "out"), ["1"]);
}

#[test]
fn a_record_with_no_timestamp_fails_only_where_its_time_is_needed() {
    let outcome = |steps| {
        let mut runner = start(&topology("", &format!("  f: {{from: in, steps: [{steps}], to: out}}")), 1);
        send(&mut runner, 0, &[("k", -1, "1")]);
        runner.settle().map_err(|failure| failure.cause.contains("has no timestamp"))
    };
    assert_eq!(outcome("map: value + 1"), Ok(()));
    assert_eq!(outcome("map: timestamp"), Err(true));
    assert_eq!(outcome("aggregate: {id: a, by: {}, window: {tumbling: 1h}, fields: {n: count()}}"), Err(true));
}
