//! Where a task stops when a record or a result fails, and what it commits before that.

use super::*;
use anabranch_types::Offset;

#[test]
fn a_failure_commits_all_before_its_record_and_an_edit_resumes_there() {
    let flows = " copy: {from: in, to: copy}
 sums: {from: in, steps: [aggregate: {id: n, fields: {n: sum(value.a)}}, map: value.n], to: sums}";
    let mut runner = start(&topology("", flows), 1);
    send(&mut runner, 0, &[("k", 0, r#"{"a":1}"#), ("k", 0, r#"{"a":2}"#), ("k", 0, "{}"), ("k", 0, r#"{"a":4}"#)]);
    let message = runner.settle().unwrap_err().to_string();
    assert!(message.starts_with("topic `in` partition 0 offset 2: flow `sums`, step `n`: "), "{message}");
    assert_eq!((values(&runner, "copy").len(), values(&runner, "sums")), (2, vec!["3".to_owned()]));
    assert_eq!((runner.tasks[0].position(0), runner.tasks[0].report().counters.records_in), (Offset(2), 2));

    swap(&mut runner, &topology("", &flows.replace("sum(value.a)", "'sum(coalesce(value.a, 10))'")));
    runner.settle().unwrap();
    assert_eq!((values(&runner, "copy").len(), values(&runner, "sums")), (4, vec!["3".to_owned(), "17".to_owned()]));
}

#[test]
fn a_failure_after_input_was_forgotten_still_stops_at_its_record() {
    let mut runner =
        start(&topology("", " f: {from: in, steps: [aggregate: {id: n, fields: {n: sum(value)}}], to: out}"), 1);
    send(&mut runner, 0, &[("k", 0, "1"); 50]);
    send(&mut runner, 0, &[("k", 0, "2"), ("k", 0, "true"), ("k", 0, "4")]);
    let mut positions = Vec::new();
    while runner.tasks[0].failure().is_none() {
        runner.fetch(0, 0, 50);
        while runner.tasks[0].is_ready(runner.now) {
            runner.tasks[0].work(runner.now);
        }
        runner.tasks[0].forget_read_input(0);
        positions.push(runner.tasks[0].position(0).0);
    }
    assert_eq!(positions, [50, 0, 50, 51], "it goes back once");
    assert_eq!(runner.settle().unwrap_err().record.unwrap().1, Offset(51));
    assert_eq!(values(&runner, "out"), [r#"{"n":52}"#]);
}

#[test]
fn events_wait_for_table_changes_that_are_fetched_again() {
    let text = "{name: t, sources: {in: {topic: in}}, tables: {rows: {topic: rows}},
        flows: {f: {from: in, steps: [lookup: {table: rows, as: row}, map: value.row], to: out}}}";
    let topology = Topology::from_yaml(text).unwrap();
    let mut runner = start(&topology, 1);
    runner.settle().unwrap();
    let table = runner.tasks[0].inputs().iter().position(|input| input.table.is_some()).unwrap();
    runner.produce(&Partition::new(&Topic::new("rows"), 0), &vec![record("k", 0, "7"); 50]).unwrap();
    send(&mut runner, 0, &[("k", 0, "{}")]);
    let work = |runner: &mut InMemoryTopology| {
        while runner.tasks[0].is_ready(runner.now) {
            runner.tasks[0].work(runner.now);
        }
    };
    runner.fetch(0, table, 50);
    work(&mut runner);
    runner.tasks[0].forget_read_input(0);
    runner.fetch(0, 1 - table, 1);
    swap(&mut runner, &topology);
    work(&mut runner);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["7"]);
}

#[test]
fn an_update_that_fails_is_traced_to_its_record() {
    let flow = " f: {from: in, steps: [aggregate: {id: n, fields: {n: sum(value)}}, map: 12 % (3 - value.n)], to: out}";
    let mut runner = start(&topology("", flow), 1);
    send(&mut runner, 0, &[("a", 0, "1"), ("a", 0, "2"), ("b", 0, "1")]);
    assert_eq!(runner.settle().unwrap_err().record.unwrap().1, Offset(1));
    assert_eq!((runner.tasks[0].position(0), values(&runner, "out")), (Offset(1), vec!["0".to_owned()]));
}

#[test]
fn a_window_that_fails_stops_the_task_at_that_very_result() {
    let flow = " f:
  from: in
  steps: [aggregate: {id: n, window: {tumbling: 1s, grace: 0s}, emit: final, fields: {n: sum(value)}}, map: 7 % value.n]
  to: out";
    let mut runner = start(&topology("", flow), 1);
    send(&mut runner, 0, &[("a", 0, "4"), ("b", 0, "0"), ("c", 0, "5"), ("a", 1000, "1")]);
    assert_eq!(runner.settle().unwrap_err().step.unwrap(), "map #2");
    assert_eq!(values(&runner, "out"), ["3"]);
    restart(&mut runner);
    assert!(runner.settle().is_err());

    swap(&mut runner, &topology("", &flow.replace("7 % ", "")));
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["3", "0", "5"]);
}

#[test]
fn output_that_is_too_large_meets_the_policy() {
    let topology = topology("", " f: {from: in, to: out}\nerrors: {dead_letter: rejects}");
    let mut runner = start(&topology, 1);
    runner.topics.get_mut("out").unwrap().max_batch_bytes = 200;
    swap(&mut runner, &topology);
    let large = format!("\"{}\"", "x".repeat(200));
    send(&mut runner, 0, &[("a", 0, "1"), ("a", 0, &large), ("a", 0, "3")]);
    runner.settle().unwrap();
    assert_eq!(
        (values(&runner, "out"), values(&runner, "rejects")),
        (vec!["1".to_owned(), "3".to_owned()], vec![large])
    );
}

#[test]
fn nothing_is_committed_past_output_that_is_too_large_unless_the_policy_says_so() {
    let topology = topology("", " f: {from: in, to: out}");
    let mut runner = start(&topology, 1);
    runner.topics.get_mut("out").unwrap().max_batch_bytes = 200;
    send(&mut runner, 0, &[("a", 0, "1"), ("a", 0, &format!("\"{}\"", "x".repeat(200))), ("a", 0, "3")]);
    for _ in 0..2 {
        restart(&mut runner);
        assert_eq!(runner.settle().unwrap_err().record.map(|(_, offset)| offset.0), Some(1));
        assert_eq!(values(&runner, "out"), ["1"]);
    }
}

#[test]
fn a_key_in_the_wrong_partition_stops_the_task_whatever_the_policy() {
    let flow = " f: {from: in, steps: [aggregate: {id: n, fields: {n: count()}}], to: out}\nerrors: skip";
    for (options, is_refused) in [("", true), ("repartition: true", false)] {
        let mut runner = start(&topology(options, flow), 2);
        (0..2).for_each(|partition| send(&mut runner, partition, &[("a", 0, "1")]));
        let refusal = runner.settle().err().map(|failure| failure.cause.contains("`repartition: true`"));
        assert_eq!(refusal, is_refused.then_some(true));
    }
}

#[test]
fn foreign_and_newer_records_in_internal_topics_are_refused_by_name() {
    let topology =
        topology("", " f: {from: in, steps: [aggregate: {id: n, by: value, fields: {n: count()}}], to: out}");
    for (role, value, words) in [
        ("repartition", "\x03", "format version 3"),
        ("changelog", "\x03", "format version 3"),
        ("changelog", "", "not a changelog"),
    ] {
        let mut runner = start(&topology, 1);
        let partition = Partition::new(&Topic::new(format!("anabranch.t.n.{role}")), 0);
        runner.produce(&partition, [&record("k", 0, value)]).unwrap();
        let failure = runner.open(runner.tasks[1].id().clone()).err().or_else(|| runner.settle().err()).unwrap();
        assert!(failure.to_string().contains(words) && failure.to_string().contains(role), "{failure}");
    }
}
