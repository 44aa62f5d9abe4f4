//! Awkward values, times and calls.

use super::model::Shape;
use super::*;

fn with_policy(policy: &str, options: &str) -> InMemoryTopology {
    start(&Topology::from_yaml(&format!("{}errors: {policy}", file("sources", options))).unwrap())
}

fn restart_without_disk(runner: &mut InMemoryTopology) {
    runner.store = anabranch_engine::state::Store::in_memory();
    runner.tasks = runner.tasks.iter().map(|task| runner.open(task.id().clone()).unwrap()).collect();
}

#[test]
fn numbers_are_exact_as_value_key_and_state() {
    let fields = "fields: {n: count(), max: max(value), first: first(value), top: 'top(value, value, 1)'}";
    for number in ["228930314431312345", "10.0", "0.99999999999999999"] {
        let key = number.trim_end_matches(".0");
        for topology in [over_events, over_rows].map(|over| over(&format!("by: {{v: value}}, {fields}"))) {
            let mut runner = start(&topology);
            send(&mut runner, &[("a", 0, number)]);
            restart_without_disk(&mut runner);
            send(&mut runner, &[("b", 0, number)]);
            let expected = format!(r#"{key} {{"v":{number},"n":2,"max":{number},"first":{number},"top":[{number}]}}"#);
            assert_eq!(drain(&mut runner).last(), Some(&expected));
        }
    }
}

#[test]
fn numbers_that_share_a_double_are_told_apart() {
    let pairs = [
        ["228930314431312345", "228930314431312346"],
        ["0.99999999999999999", "1"],
        ["100000000000000000000000000000001", "100000000000000000000000000000002"],
    ];
    for ([low, high], is_rising) in pairs.into_iter().flat_map(|pair| [(pair, true), (pair, false)]) {
        let mut runner = start(&over_events("fields: {min: min(value), max: max(value), n: count_distinct(value)}"));
        let [first, second] = if is_rising { [low, high] } else { [high, low] };
        send(&mut runner, &[("a", 0, first), ("a", 0, second)]);
        assert_eq!(drain(&mut runner), [format!(r#"a {{"min":{low},"max":{high},"n":2}}"#)]);
    }
}

#[test]
fn sums_keep_the_type_of_their_terms() {
    let fields = "fields: {money: sum(decimal(value.m)), id: sum(value.i), wait: sum(duration(value.d))}";
    let mut runner = start(&over_events(&format!("by: {{}}, {fields}")));
    send(
        &mut runner,
        &[("a", 0, r#"{"m":0.10,"i":228930314431312345,"d":"1s"}"#), ("b", 0, r#"{"m":0.2,"i":1,"d":"2s"}"#)],
    );
    assert_eq!(drain(&mut runner), [r#"all {"money":0.30,"id":228930314431312346,"wait":"3s"}"#]);
}

#[test]
fn a_sum_of_doubles_does_not_depend_on_how_records_were_combined() {
    let mut random = fastrand::Rng::with_seed(4);
    let records = Vec::from_iter(
        (0..60).map(|_| record("a", 0, &(random.f64() * 10_f64.powi(random.i32(..).abs() % 9)).to_string())),
    );
    let sums = [5, 7, 60].map(|batch| {
        let mut runner = start(&over_events("by: {}, fields: {v: sum(value)}"));
        records.chunks(batch).for_each(|some| feed(&mut runner, some));
        drain(&mut runner).pop()
    });
    assert!(sums.iter().all(|sum| sum.is_some() && *sum == sums[0]), "{sums:?}");
}

#[test]
fn a_percentile_is_the_nearest_rank_within_one_percent() {
    let fields = ["0", "50", "99.9", "100"].map(|p| format!("'p{p}': 'percentile(value * 1.37, {p})'")).join(", ");
    let mut runner = start(&over_events(&format!("fields: {{{fields}}}")));
    feed(&mut runner, &Vec::from_iter((1..=1000).map(|n: i64| record("a", 0, &n.pow(3).to_string()))));
    for (field, rank) in [("p0", 1.0_f64), ("p50", 500.0), ("p99.9", 999.0), ("p100", 1000.0)] {
        let ratio = latest(&runner.output)["a"][field].as_f64().unwrap() / (rank.powi(3) * 1.37);
        assert!((0.995..=1.005).contains(&ratio), "{field} is off by {ratio}");
    }
}

#[test]
fn a_record_of_the_wrong_type_is_skipped_alone() {
    for call in ["max(value.v)", "max_by(value.v, value.v)", "percentile(value.v, 100)"] {
        let mut runner = with_policy("skip", &format!("by: {{}}, fields: {{n: count(), v: '{call}'}}"));
        send(&mut runner, &[("a", 0, r#"{"v":1}"#)]);
        send(&mut runner, &[("a", 0, r#"{"v":null}"#), ("a", 0, r#"{"v":"x"}"#), ("a", 0, r#"{"v":2}"#)]);
        assert_eq!(drain(&mut runner).last().unwrap(), r#"all {"n":3,"v":2}"#, "{call}");
    }
}

#[test]
fn a_record_that_fails_a_computed_field_changes_no_page() {
    let mut runner = with_policy("skip", "fields: {v: 'count_distinct(value) + div(0, last(value))'}");
    feed(&mut runner, &Vec::from_iter((1..=99).chain([0, 100]).map(|n| record("a", 0, &n.to_string()))));
    assert_eq!(drain(&mut runner), [r#"a {"v":100}"#]);
}

#[test]
fn a_record_too_large_to_keep_meets_the_policy() {
    for (call, fits, too_large) in [("last(value)", 80, 110), ("collect(value, 9)", 20, 30)] {
        let mut runner = with_policy("skip", &format!("fields: {{n: count(), v: 'size({call}) > 0'}}"));
        runner.topics.values_mut().for_each(|topic| topic.max_batch_bytes = 100 << 10);
        restart_without_disk(&mut runner);
        for (time, kibibytes) in (0..).zip([fits, fits, too_large, fits, fits, fits]) {
            send(&mut runner, &[("a", time, &format!("{:?}", "x".repeat(kibibytes << 10)))]);
        }
        assert_eq!(drain(&mut runner).last().unwrap(), r#"a {"n":5,"v":true}"#, "{call}");
    }
}

#[test]
fn a_record_with_no_time_field_meets_the_policy() {
    let run = |policy: &str| {
        let file = file("sources", "window: {session: 1s}, emit: final, fields: {n: count()}");
        let file = file.replace("topic: in", "topic: in, time: value.at");
        let mut runner = start(&Topology::from_yaml(&format!("{file}errors: {policy}")).unwrap());
        let records = [r#"{"at":1}"#, "{}", r#"{"at":2}"#, r#"{"at":9000}"#].map(|value| record("a", 0, value));
        runner.produce(&input(), &records).unwrap();
        (runner.settle(), runner.output)
    };
    let failure = run("fail").0.unwrap_err();
    assert!(failure.record == Some((input(), Offset(1))) && failure.cause.contains("at"), "{failure}");
    for (policy, letters) in [("skip", 0), ("{dead_letter: rejects}", 1)] {
        let (outcome, output) = run(policy);
        assert_eq!((outcome, latest(&output)["a"]["n"].as_i64()), (Ok(()), Some(2)));
        assert_eq!(output.iter().filter(|record| record.topic == "rejects").count(), letters);
    }
}

#[test]
fn a_record_a_day_in_the_future_makes_no_other_late() {
    for shape in [Shape::Hopping { size: 20, every: 10 }, Shape::Session(10), Shape::Sliding(10)] {
        let mut runner =
            start(&over_events(&format!("by: {{}}, {}, emit: final, fields: {{n: count()}}", shape.option(0))));
        for time in [NOW - 99, NOW + 86_400_000, NOW - 98, NOW] {
            send(&mut runner, &[("a", time, "1")]);
        }
        assert!(drain(&mut runner).last().unwrap().ends_with(r#""n":2}"#), "{shape:?}");
        assert!(runner.tasks.iter().all(|task| task.report().counters.late.is_empty()));
    }
}

#[test]
fn limits_and_percentages_must_be_constants_in_range() {
    for (call, cause) in [
        ("top(value, value, 0)", "`top` must be a constant whole number"),
        ("collect(value, value.n)", "`collect` must be a constant whole number"),
        ("collect(value, 1.5)", "`collect` must be a constant whole number"),
        ("percentile(value, 101)", "from 0 to 100"),
    ] {
        let error = Topology::from_yaml(&file("sources", &format!("fields: {{v: '{call}'}}"))).err().unwrap();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let with_variable = file("sources", "fields: {v: 'top(value, value, vars.n + 1)'}");
    assert!(Topology::from_yaml(&format!("{with_variable}vars: {{n: 2}}")).is_ok());
}

/// With this many groups, the task looks ahead at the keys of its next records, to warm the processor's cache.
#[test]
fn a_large_cache_counts_every_record_once() {
    let mut runner = start(&over_events("fields: {n: count()}"));
    // Some keys are too long to be warmed.
    let key = |n: usize| format!("{n:0width$}", width = if n.is_multiple_of(7) { 100 } else { 1 });
    let records = Vec::from_iter((0..5000).map(|n| record(&key(n), 0, "1")));
    (0..2).for_each(|_| feed(&mut runner, &records));
    let counts = latest(&runner.output);
    assert!(counts.len() == 5000 && counts.values().all(|row| row["n"] == 2));
}
