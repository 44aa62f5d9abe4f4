//! `fold`, `dedupe` and `call` take several partitions in event-time order.

use fastrand::Rng;

use super::*;
use crate::shuffle::{Inputs, events, run_calmly, run_loaded, seeds};
use anabranch::extension::{Context, Error, Event, Extensions, Processor};
use anabranch::{Document, Variables};

/// Emits the numbers of a key's last two events, and the last again when the key has been quiet for 40 ms.
struct Pairs;

impl Processor for Pairs {
    fn process(&self, event: &Event<'_>, cx: &mut Context<'_>) -> Result<(), Error> {
        let own = event.value::<serde_json::Value>()?["n"].clone();
        let last: Option<serde_json::Value> = cx.get("last")?;
        cx.put("last", &own)?;
        cx.set_timer(cx.time() + 40)?;
        cx.emit(&(last, own))
    }

    fn on_timer(&self, cx: &mut Context<'_>) -> Result<(), Error> {
        let last: Option<serde_json::Value> = cx.get("last")?;
        cx.emit(&last)
    }
}

/// Its result tells the order of all the events of a group.
const HASH: &str = "fold: {id: hash, by: value.g, start: 0, update: (state * 31 + value.n) % 1000003, as: hash}";

fn stepping(topics: &str, steps: &str, rest: &str) -> Topology {
    let yaml = format!(
        "name: t\nsources: {{in: {{topic: {topics}}}}}\n{rest}\nflows: {{f: {{from: in, steps: [{steps}], to: out}}}}"
    );
    let extensions = Extensions::new().processor("pairs", |(): ()| Ok(Pairs));
    Topology::compile_with(Document::new("t.yaml", yaml), &Variables::default(), &extensions).unwrap()
}

fn event(time: Millis, group: u32, n: u32) -> InputRecord {
    record("own", time, &format!(r#"{{"g":"g{group}","h":"h{}","n":{n}}}"#, n % 3))
}

/// Partitions of any length and pace, with equal times and times out of order.
fn partitions(random: &mut Rng, count: u32, first_number: u32) -> Vec<Vec<InputRecord>> {
    let mut partition = |index| {
        let (length, pace, start) = (random.u32(..80), random.i64(0..12), random.i64(100..400));
        let mut event = |n: u32| {
            let time = start + i64::from(n) * pace - random.i64(0..30);
            event(time / 4 * 4, random.u32(..5), first_number + index * 100 + n)
        };
        (0..length).map(&mut event).collect()
    };
    (0..count).map(&mut partition).collect()
}

/// By their partitions' watermarks, and then by topic, partition and offset.
fn merged(inputs: &Inputs) -> Inputs {
    let mut all = Vec::new();
    for records in inputs.values().flatten() {
        let mut watermark = Millis::MIN;
        for record in records {
            watermark = watermark.max(record.time.unwrap());
            all.push((watermark, record.clone()));
        }
    }
    all.sort_by_key(|(watermark, _)| *watermark);
    Inputs::from([("in", vec![all.into_iter().map(|(_, record)| record).collect()])])
}

fn agrees_with_one_partition(steps: &str) {
    for seed in seeds(18) {
        let mut random = Rng::with_seed(seed);
        let mut inputs = Inputs::from([("in", partitions(&mut random, 2 + seed as u32 % 3, 0))]);
        let topics = if seed % 2 == 0 { "in" } else { "[more, in]" };
        inputs.extend((topics != "in").then(|| ("more", partitions(&mut random, 2, 1000))));

        let expected = events(&run_calmly(&stepping("in", steps, ""), &merged(&inputs)), "out");
        assert_eq!(
            events(&run_loaded(&stepping(topics, steps, ""), &inputs, "*", seed), "out"),
            expected,
            "seed {seed}"
        );
    }
}

#[test]
fn a_fold_gives_on_a_backlog_what_it_gives_in_one_partition() {
    agrees_with_one_partition(HASH);
}

#[test]
fn a_fold_times_out_on_a_backlog_as_it_does_in_one_partition() {
    agrees_with_one_partition(
        "fold: {id: f, by: value.g, start: 0, update: state * 2 % 1009 + value.n, as: s, timeout: 15ms, on_timeout: state}",
    );
}

#[test]
fn a_dedupe_gives_on_a_backlog_what_it_gives_in_one_partition() {
    agrees_with_one_partition("dedupe: {id: d, by: value.g, within: 20ms}");
}

#[test]
fn a_call_gives_on_a_backlog_what_it_gives_in_one_partition() {
    agrees_with_one_partition("key_by: value.g, call: {id: c, processor: pairs}");
}

#[test]
fn the_order_holds_through_an_earlier_step_that_depends_on_it() {
    agrees_with_one_partition(&format!(
        "flat_map: '[value, value]', dedupe: {{id: d, by: value.n, within: 1ms}}, {HASH}"
    ));
}

#[test]
fn the_order_holds_through_a_lookup_with_a_repartition_of_its_own() {
    for seed in seeds(12) {
        let at = if seed % 2 == 0 { "latest" } else { "{event_time: 1h}" };
        let steps = format!("lookup: {{table: names, key: value.h, as: name, at: {at}}}, {HASH}");
        let topology = stepping("in", &steps, "tables: {names: {topic: names, repartition: true}}");
        let names = ("names", vec![(0..3).map(|n| record(&format!("h{n}"), 1, "1")).collect()]);

        let mut inputs = Inputs::from([("in", partitions(&mut Rng::with_seed(seed), 3, 0))]);
        let mut in_one = merged(&inputs);
        in_one.extend([names.clone()]);
        inputs.extend([names]);
        let expected = events(&run_calmly(&topology, &in_one), "out");
        assert_eq!(events(&run_loaded(&topology, &inputs, "*", seed), "out"), expected, "seed {seed}");
    }
}

#[test]
fn the_results_of_windows_from_several_tasks_come_in_the_order_of_their_times() {
    let steps =
        "aggregate: {id: a, by: value.g, window: {tumbling: 20ms, grace: 30ms}, emit: final, fields: {n: count()}},
        fold: {id: f, by: {}, update: '[value.window_start, state == null || state[0] <= value.window_start]', as: s},
        map: 'value.s[1]'";
    for seed in seeds(12) {
        let inputs = Inputs::from([("in", partitions(&mut Rng::with_seed(seed), 4, 0))]);
        let results = events(&run_loaded(&stepping("in", steps, ""), &inputs, "*", seed), "out");
        assert!(!results.is_empty() && results.iter().all(|(_, _, is_in_order)| is_in_order == "true"), "seed {seed}");
    }
}

/// Lists the numbers of all events in the order in which the `fold` took them.
fn listing(before: &str, update: &str) -> Topology {
    stepping("in", &format!("{before} fold: {{id: f, by: {{}}, update: '{update}', as: s}}, map: value.s"), "")
}

fn send_numbers(runner: &mut InMemoryTopology, partition: u32, numbers: impl IntoIterator<Item = u32>) {
    let records: Vec<_> = numbers.into_iter().map(|n| event(n.into(), 0, n)).collect();
    runner.produce(&Partition::new(&Topic::new("in"), partition), &records).unwrap();
}

#[test]
fn a_partition_that_is_read_to_its_end_holds_nothing_back() {
    let mut runner = start(&listing("", "value.n"), 3);
    for (partition, n) in [(0, 5), (1, 900), (0, 6)] {
        send_numbers(&mut runner, partition, [n]);
        runner.settle().unwrap();
        assert_eq!(values(&runner, "out").last(), Some(&n.to_string()));
    }
    assert!(runner.tasks.iter().all(|task| task.is_settled() && task.snapshot_due_at().is_none()));
}

#[test]
fn a_failed_partition_holds_the_step_and_slows_the_others_until_it_goes_on() {
    let mut runner = start(&listing("filter: 100 / (value.n - 3) < 999,", "value.n"), 2);
    runner.tasks.iter_mut().for_each(|task| task.set_max_lead_bytes(4000));
    send_numbers(&mut runner, 0, [1, 3, 5]);
    for hundred in 0..30 {
        send_numbers(&mut runner, 1, (0..100).map(|n| 200 * hundred + 2 * n));
        assert!(runner.settle().is_err());
        runner.now += 100;
    }
    assert_eq!(values(&runner, "out"), ["0", "1"]);
    let queues = runner.tasks.iter().flat_map(|task| task.report().queues);
    let queue = queues.max_by_key(|queue| queue.waiting).unwrap();
    assert_eq!((queue.waits_for.unwrap().to_string(), queue.is_stalled), ("topic `in` partition 0".to_owned(), true));
    assert!((1..300).contains(&queue.waiting), "{} of 3000 wait", queue.waiting);
    assert!(runner.tasks.iter().all(|task| task.failure().is_some() || task.is_settled_or_held()));

    restart(&mut runner);
    assert!(runner.settle().is_err());
    runner.tasks.iter_mut().for_each(|task| task.skip());
    runner.settle().unwrap();
    let expected: Vec<_> = (0..6000).filter(|n| n % 2 == 0 || [1, 5].contains(n)).map(|n| n.to_string()).collect();
    assert_eq!(values(&runner, "out"), expected);
    let stored: usize = runner.tasks.iter_mut().map(|task| task.count_stored_keys().unwrap()).sum();
    assert_eq!(stored, 4, "only the state, its timer and each task's handover status are left");
}

#[test]
fn a_record_that_fails_after_it_has_waited_stops_its_task_there_and_can_be_skipped() {
    let mut runner = start(&listing("", "value.n == 4 ? value.absent : value.n"), 2);
    send_numbers(&mut runner, 0, [2, 4, 6]);
    send_numbers(&mut runner, 1, [1, 3, 5]);
    for _ in 0..2 {
        let failure = runner.settle().unwrap_err();
        assert!(failure.to_string().starts_with("topic `in` partition 0 offset 1: flow `f`, step `f`"), "{failure}");
        assert_eq!(values(&runner, "out"), ["1", "2", "3"]);
        restart(&mut runner);
    }
    assert!(runner.settle().is_err());
    runner.tasks.iter_mut().for_each(|task| task.skip());
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["1", "2", "3", "5", "6"]);
}

#[test]
fn a_step_that_an_edit_drops_passes_on_what_waits_and_one_that_stays_keeps_it() {
    for (lost, expected) in [("f", &["1", "2", "4"][..]), ("other", &["1"][..])] {
        let mut runner = start(&listing("filter: 100 / (value.n - 3) < 999,", "value.n"), 2);
        send_numbers(&mut runner, 0, [1, 3]);
        send_numbers(&mut runner, 1, [2, 4]);
        assert!(runner.settle().is_err());
        runner.tasks.iter_mut().for_each(|task| task.drain(Some(&[anabranch_types::Name::new(lost)].into())));
        assert!(runner.settle().is_err());
        assert_eq!(values(&runner, "out"), expected);
    }
}
