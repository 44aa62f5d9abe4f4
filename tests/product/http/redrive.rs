//! `redrive`.

use serde_json::{Value, json};

use super::Served;
use crate::process::until;
use crate::sandbox::Sandbox;

const REDRIVE: &str = "POST /v1/topologies/t/redrive";
const APPEND: &str = "POST /v1/topologies/t/sources/s?key=value.k";
/// It fails for an `n` such as `"5 kg"`, and [`LENIENT`] only for one with no number at all.
const STRICT: &str = "int(value.n)";
const LENIENT: &str = "int(string(value.n).split(' ')[0])";

/// A topology with a flow that copies its source, and with `flows`.
fn topology(flows: &str) -> String {
    format!(
        "name: t\nerrors: {{dead_letter: bad}}\nsources: {{s: {{topic: in}}}}\nflows:\n  copy: {{from: s, to: copies}}\n{flows}"
    )
}

fn parsing(number: &str) -> String {
    topology(&format!("  parse:\n    from: s\n    steps:\n      - map: {{n: \"{number}\"}}\n    to: out\n"))
}

fn save(served: &Served, text: &str) {
    served.send("PUT /v1/topologies/t?all=true", &[], text).ok();
}

/// Appends a record for each number, each with a key of its own.
fn append(served: &Served, numbers: &[Value]) {
    let lines: String = numbers.iter().map(|n| format!("{}\n", json!({"k": n.to_string(), "n": n}))).collect();
    served.send(APPEND, &[], &lines).ok();
}

fn count(sandbox: &Sandbox, topic: &str) -> usize {
    sandbox.run(&format!("consume {topic}")).json_lines().len()
}

/// The `n` of each record in `topic`, sorted.
fn numbers(sandbox: &Sandbox, topic: &str) -> Vec<i64> {
    let records = sandbox.run(&format!("consume {topic}")).json_lines();
    let mut numbers = Vec::from_iter(records.iter().map(|record| record["value"]["n"].as_i64().unwrap()));
    numbers.sort_unstable();
    numbers
}

fn redriven(served: &Served) -> Value {
    served.ask(REDRIVE).ok()["redriven"].clone()
}

fn alone(sandbox: &Sandbox, text: &str) -> Served {
    sandbox.run("topics create in --partitions 3").ok();
    let served = Served::start(sandbox, "a");
    save(&served, text);
    served
}

#[test]
fn redrive_feeds_each_letter_once_to_the_branch_that_failed() {
    let sandbox = Sandbox::new();
    let [a, b] = Served::pair(&sandbox, &parsing(STRICT));
    let weights = Vec::from_iter((2..=20).map(|n| json!(format!("{n} kg"))));
    append(&a, &[&weights[..], &[json!(1), json!("heavy")]].concat());
    until("the dead letters", || count(&sandbox, "bad") == 20 && count(&sandbox, "copies") == 21);

    // The new step moves the one that failed. Both instances are asked at once.
    save(&a, &parsing(LENIENT).replace("      - map", "      - filter: has(value.n)\n      - map"));
    std::thread::scope(|threads| {
        threads.spawn(|| a.ask(REDRIVE).ok());
        threads.spawn(|| b.ask(REDRIVE).ok());
    });
    assert_eq!(numbers(&sandbox, "out"), Vec::from_iter(1..=20));
    assert_eq!((count(&sandbox, "in"), count(&sandbox, "copies")), (21, 21));

    // What fails again is a new dead letter, which names the place where the record was first read.
    let before = count(&sandbox, "bad");
    assert_eq!(b.command(&sandbox, "redrive t").ok(), "t: redrove 1 dead letter\n");
    let letters = sandbox.run("consume bad").json_lines();
    let heavy = Vec::from_iter(letters.iter().filter(|letter| letter["value"]["n"] == "heavy"));
    assert_eq!((letters.len(), heavy.len()), (before + 1, before - 18));
    assert!(heavy.iter().all(|letter| letter["headers"]["error.offset"] == heavy[0]["headers"]["error.offset"]));
    assert_eq!(numbers(&sandbox, "out"), Vec::from_iter(1..=20));
}

#[test]
fn redrive_repeats_neither_a_flat_map_nor_a_step_with_state() {
    let text = |number: &str| {
        topology(&format!(
            "  items:\n    from: s\n    steps:\n      - flat_map: \"[{{'n': 100}}, {{'n': value.n}}]\"\n      - map: {{n: \"{number}\"}}\n    to: items
  sums:\n    from: s\n    steps:\n      - dedupe: {{id: once, by: value.n, within: 1h}}\n      - map: {{n: \"{number}\"}}\n    to: unique\n"
        ))
    };
    let sandbox = Sandbox::new();
    let served = alone(&sandbox, &text(STRICT));
    append(&served, &[json!(1), json!("2 kg"), json!("3 kg")]);
    served.settle();
    save(&served, &text(LENIENT).replace("- map", "- filter: 'true'\n      - map"));
    served.command(&sandbox, "redrive t").fails(1, "4 of its dead letters failed at a source, flow, step or output");
    save(&served, &text(LENIENT));
    assert_eq!((redriven(&served), redriven(&served)), (json!(4), json!(0)));
    assert_eq!(numbers(&sandbox, "items"), [1, 2, 3, 100, 100, 100]);
    assert_eq!(numbers(&sandbox, "unique"), [1, 2, 3]);
}

#[test]
fn redrive_reaches_every_branch_from_a_source_and_only_the_output_that_refused() {
    let text = |format: &str, key: &str| {
        let routed = "  routed: {from: s, to: {topic_from: \"'picked'\", allow: picked}}\n";
        let outputs = format!("  both: {{from: s, steps: [key_by: {key}], to: [plain, keyed]}}\n");
        topology(&(outputs + routed)).replace("{topic: in}", &format!("{{topic: in, format: {format}}}"))
    };
    let sandbox = Sandbox::new();
    for topic in ["picked", "keyed --compact", "bad --compact"] {
        sandbox.run(&format!("topics create {topic}")).ok();
    }
    let served = alone(&sandbox, &text("json", "key"));
    sandbox.feed("produce in --format text", "no JSON\n").ok();
    let counts = || {
        served.settle();
        ["copies", "picked", "plain", "keyed"].map(|topic| count(&sandbox, topic))
    };
    assert_eq!(counts(), [0, 0, 0, 0]);

    // The record has no key, so the compacted output refuses it. The topic `picked` must first be looked up.
    save(&served, &text("text", "key"));
    assert_eq!((redriven(&served), counts()), (json!(1), [1, 1, 1, 0]));
    save(&served, &text("text", "value"));
    assert_eq!((redriven(&served), counts()), (json!(1), [1, 1, 1, 1]));
}

#[test]
fn redrive_leaves_a_record_whose_copy_would_show_an_override() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let mut variables = anabranch::Variables::default();
    variables.set("word", "swordfish");
    let served = Served::with(&sandbox, "a", |builder| builder.variables(variables));
    let steps = "[flat_map: '[value]', set: {word: vars.word}, map: int(value.n)]";
    save(&served, &topology(&format!("  f: {{from: s, steps: {steps}, to: out}}\nvars: {{word: none}}\n")));
    append(&served, &[json!("1 kg")]);
    served.settle();
    assert_eq!(sandbox.run("consume bad").json_lines()[0]["headers"]["error.redrive"], "no:secret");
    assert!(served.command(&sandbox, "redrive t").ok().contains("1 left: held the value of an override"));
}

#[test]
fn redrive_goes_on_after_a_crash_and_still_takes_each_letter_once() {
    const LETTERS: i64 = 3000;
    let sandbox = Sandbox::new();
    sandbox.run("topics create in --partitions 3").ok();
    let start = || Served::with(&sandbox, "a", |builder| builder.session_timeout(std::time::Duration::from_secs(3)));
    let served = start();
    save(&served, &parsing(STRICT));
    append(&served, &Vec::from_iter((0..LETTERS).map(|n| json!(format!("{n} {}", "kg".repeat(100))))));
    served.settle();
    save(&served, &parsing(LENIENT));

    // Dropping the instance stops it as a crash would, here after the first of several commits.
    let request = super::open(&served.url, REDRIVE, &[], "");
    until("the first letters", || served.instance.status().topologies[0].tasks.iter().any(|it| it.records_in > 1100));
    drop((served, request));
    let lock = sandbox.path().join(".anabranch/state/anabranch/0/store/format-version");
    until("its threads to let go of the store", || std::fs::File::open(&lock).unwrap().try_lock().is_ok());
    let served = start();
    until("the other letters", || count(&sandbox, "out") >= LETTERS as usize);
    served.ask(REDRIVE).ok();
    assert_eq!(numbers(&sandbox, "out"), Vec::from_iter(0..LETTERS));
}

#[test]
fn redrive_passes_over_the_letters_from_before_a_reset_or_a_purge() {
    let sandbox = Sandbox::new();
    let served = alone(&sandbox, &parsing(STRICT));
    append(&served, &[json!("1 kg")]);
    served.settle();
    save(&served, &parsing(LENIENT));
    served.command(&sandbox, "reset t --yes").ok();
    served.settle();
    assert_eq!((redriven(&served), numbers(&sandbox, "out")), (json!(0), vec![1]));

    served.command(&sandbox, "remove t").ok();
    served.command(&sandbox, "purge t --yes").ok();
    served.ask(REDRIVE).fails(404, "no topology `t`");
    save(&served, &parsing(LENIENT));
    served.settle();
    assert_eq!((redriven(&served), numbers(&sandbox, "out")), (json!(0), vec![1, 1]));

    served.command(&sandbox, "pause t").ok();
    served.ask(REDRIVE).fails(409, "it is paused");
    served.command(&sandbox, "resume t").ok();
    save(&served, &parsing(LENIENT).replace("{dead_letter: bad}", "skip"));
    served.ask(REDRIVE).fails(409, "no `dead_letter` topic");
}

#[test]
fn redrive_takes_the_letters_of_the_first_release_or_says_why_not() {
    let sandbox = Sandbox::new();
    let items = "  items: {from: s, steps: [flat_map: '[value]', map: {n: value.n}], to: items}\n";
    let served = alone(&sandbox, &(parsing(LENIENT) + items));
    served.settle();
    let letter = |topology: &str, flow: &str, step: &str, message: &str| {
        let headers = json!({
            "error.topology": topology, "error.flow": flow, "error.step": step, "error.message": message,
            "error.topic": "in", "error.partition": "0", "error.offset": "0", "till": "7",
        });
        format!("{}\n", json!({"value": {"n": "5 kg"}, "headers": headers}))
    };
    let letters = [
        letter("t", "parse", "map #1", "no number"),
        letter("another", "parse", "map #1", "no number"),
        letter("t", "items", "map #2", "no number"),
        letter("t", "parse", "hourly", "the record is late: every window for 0 has closed"),
    ];
    sandbox.feed("produce bad --records", letters.concat()).ok();
    let printed = served.command(&sandbox, "redrive t").ok();
    for line in ["t: redrove 1 dead letter\n", "1 left: late for a window", "1 left: written by release 0.1.0"] {
        assert!(printed.contains(line), "{printed}");
    }
    let out = sandbox.run("consume out").json_lines();
    assert_eq!((out.len(), &out[0]["value"], &out[0]["headers"]), (1, &json!({"n": 5}), &json!({"till": "7"})));
}

#[test]
fn a_record_counts_once_whether_redrive_or_a_rebuild_comes_first() {
    let text = |number: &str, on_edit: &str| {
        let sum = "aggregate: {id: total, by: \"'all'\", fields: {n: sum(value.n)}}";
        topology(&format!("  sums: {{from: s, steps: [map: {{n: \"{number}\"}}, {sum}], to: sums}}\n{on_edit}"))
    };
    let total = |served: &Served| {
        served.settle();
        served.ask("GET /v1/topologies/t/state/total").ok()["rows"][0]["value"]["n"].clone()
    };
    let sandbox = Sandbox::new();
    let served = alone(&sandbox, &text(STRICT, ""));
    append(&served, &[json!(1), json!("10 kg"), json!("100kg")]);
    assert_eq!(total(&served), 1);
    save(&served, &text(LENIENT, ""));
    assert_eq!((redriven(&served), total(&served)), (json!(2), json!(11)));

    // The rebuild counts the record that was redriven, and the one that failed again.
    save(&served, &text("int(string(value.n).split('k')[0].trim())", "on_edit: rebuild\n"));
    assert_eq!(total(&served), 111);
    let answer = served.ask(REDRIVE).ok();
    assert_eq!((&answer["redriven"], &answer["passed_over"], total(&served)), (&json!(0), &json!(1), json!(111)));
}
