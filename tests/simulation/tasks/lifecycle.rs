//! Starting, closing, restoring and editing a task, and the pace at which it reads.

use super::*;
use anabranch_engine::state::Store;
use anabranch_engine::task::{StartPosition, Task};
use anabranch_types::{Offset, Progress, TopicId};

const COUNT: &str = " f: {from: in, steps: [aggregate: {id: n, fields: {n: count()}}, map: value.n], to: out}";

#[test]
fn f2_closing_discards_buffered_records() {
    let mut runner = start(&topology("", COUNT), 1);
    send(&mut runner, 0, &[("a", 0, "1")]);
    runner.settle().unwrap();
    // One record is sealed, one is processed and one is only fetched.
    for (works, seals) in [(true, true), (true, false), (false, false)] {
        send(&mut runner, 0, &[("a", 0, "1")]);
        runner.fetch(0, 0, 1);
        works.then(|| runner.tasks[0].work(NOW));
        assert!(!seals || runner.tasks[0].seal(NOW).is_some());
    }
    let closed = runner.tasks.remove(0);
    let id = closed.id().clone();
    assert_eq!(closed.position(0), Offset(3));
    closed.close().unwrap();

    runner.tasks.push(runner.open(id).unwrap());
    runner.tasks[0].work(NOW);
    assert_eq!((runner.tasks[0].wanted(0), runner.tasks[0].has_unsealed()), (Some(Offset(1)), false));
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["1", "4"]);
}

#[test]
fn f7_state_is_rebuilt_from_its_changelog() {
    let mut runner = start(&topology("", COUNT), 1);
    send(&mut runner, 0, &[("a", 0, "1"), ("a", 0, "1")]);
    runner.settle().unwrap();
    runner.store = Store::in_memory();
    restart(&mut runner);
    send(&mut runner, 0, &[("a", 0, "1")]);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["2", "3"]);
}

#[test]
fn a_wiped_copy_is_restored_from_the_start() {
    let mut runner = start(&topology("", COUNT), 1);
    send(&mut runner, 0, &[("a", 0, "1")]);
    runner.settle().unwrap();
    let id = runner.tasks[0].id().clone();
    runner.tasks.remove(0).close().unwrap();
    let mut task = runner.create(id).unwrap();
    assert_eq!(task.changelogs()[0].1, Some(Offset(2)));
    task.wipe(0).unwrap();
    assert_eq!((task.changelogs()[0].1, runner.store.stored_states()), (None, vec![]));
}

#[test]
fn e3_a_swap_keeps_the_state_and_a_new_field_starts_empty() {
    let mut runner = start(&topology("", COUNT), 1);
    send(&mut runner, 0, &[("a", 0, "1"); 3]);
    runner.settle().unwrap();
    let edited =
        " f: {from: in, steps: [filter: value > 1, aggregate: {id: n, fields: {s: sum(value), n: count()}}], to: out}";
    swap(&mut runner, &topology("", edited));
    send(&mut runner, 0, &[("a", 0, "1"), ("a", 0, "7")]);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["3", r#"{"s":7,"n":4}"#]);
}

#[test]
fn an_aggregate_combines_before_its_repartition() {
    let flow = COUNT.replace("id: n", "id: n, by: value").replace("count()", "sum(value * 1)") + "\nerrors: skip";
    let mut runner = start(&topology("", &flow), 1);
    send(&mut runner, 0, &[("a", 0, "1"); 500]);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["500"]);
    assert_eq!(runner.log.end(&Partition::new(&Topic::new("anabranch.t.n.repartition"), 0)), Offset(1));
}

#[test]
fn an_unchanged_value_is_copied_byte_for_byte() {
    let mut runner = start(&topology("", " f: {from: in, steps: [filter: value.a > 0, key_by: value.a], to: out}"), 1);
    let value = r#"{ "a" : 10.0, "b": "\u0041" }"#;
    send(&mut runner, 0, &[("k", 0, value)]);
    runner.settle().unwrap();
    assert_eq!((values(&runner, "out"), runner.output[0].key.as_deref()), (vec![value.to_owned()], Some(&b"10"[..])));
}

#[test]
fn a_fresh_start_is_committed_and_a_remade_topic_is_noticed() {
    let mut runner = start(&topology("start: latest", " f: {from: in, to: out}"), 1);
    runner.topics.get_mut("in").unwrap().id = TopicId([1; 16]);
    let started = |resume| {
        let mut task = runner.create(runner.tasks[0].id().clone()).unwrap();
        task.start(vec![resume], NOW);
        task
    };
    let (_, progress) = started(StartPosition::Fresh(Offset(40))).seal(NOW).unwrap().progress.remove(0);
    assert_eq!((progress.next, progress.topic_id), (Offset(40), TopicId([1; 16])));
    let task = started(StartPosition::Committed(Progress { topic_id: TopicId([2; 16]), ..progress }));
    assert!(task.failure().unwrap().cause.contains("`in` was deleted and made again"));
}

#[test]
fn a_generator_keeps_its_pace_and_goes_on_after_a_restart() {
    let file = "{name: t, sources: {g: {generate: {every: 1s, partitions: 2, count: 5, value: sequence}}},
                 flows: {f: {from: g, to: out}}}";
    let mut runner = start(&Topology::from_yaml(file).unwrap(), 1);
    wait(&mut runner, 2500);
    assert_eq!(values(&runner, "out"), ["0", "1", "2"]);
    assert_eq!(runner.tasks[1].wake_at(), Some(NOW + 3000));
    restart(&mut runner);
    wait(&mut runner, 5000);
    assert_eq!(values(&runner, "out"), ["0", "1", "2", "4", "3"]);
    assert!(runner.tasks.iter().all(|task| task.is_settled() && task.wake_at().is_none()));
}

#[test]
fn max_records_per_second_is_shared_by_the_tasks() {
    let mut runner = start(&topology("", " f: {from: in, to: out}\nsettings: {max_records_per_second: 100}"), 2);
    (0..2).for_each(|partition| send(&mut runner, partition, &[("a", 0, "1"); 500]));
    while runner.now < NOW + 2000 {
        runner.settle().unwrap();
        runner.now = runner.tasks.iter().filter_map(Task::wake_at).min().unwrap();
    }
    assert!((200..=215).contains(&runner.output.len()), "{}", runner.output.len());
}
