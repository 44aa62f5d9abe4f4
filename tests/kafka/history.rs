//! `diff`, `redrive`, `history` and `rollback`, on two instances.

use serde_json::{Value, json};

use crate::process::{Process, until};
use crate::sandbox::Sandbox;
use crate::support::address;

const STRICT: &str = "
name: t
errors: {dead_letter: history-bad}
sources:
  in: {topic: history-in}
flows:
  parse:
    from: in
    steps:
      - map: {n: int(value.n)}
    to: history-out
  totals:
    from: in
    steps:
      - aggregate: {id: totals, by: value.k % 2, fields: {n: sum(value.k)}}
    to: history-totals
";

fn consume(sandbox: &Sandbox, topic: &str) -> Vec<Value> {
    sandbox.run(&format!("consume history-{topic} --brokers {}", address(0))).json_lines()
}

/// The `n` of each record in `out`, sorted.
fn parsed(sandbox: &Sandbox) -> Vec<i64> {
    let mut numbers = Vec::from_iter(consume(sandbox, "out").iter().map(|it| it["value"]["n"].as_i64().unwrap()));
    numbers.sort_unstable();
    numbers
}

/// The latest total of the even keys, and that of the odd ones.
fn totals(sandbox: &Sandbox) -> [Option<i64>; 2] {
    let records = consume(sandbox, "totals");
    ["0", "1"].map(|key| records.iter().rfind(|record| record["key"] == key)?["value"]["n"].as_i64())
}

fn is_rebuilding(process: &Process) -> bool {
    process.status().topology("t").is_none_or(|topology| topology.rebuild.is_some())
}

#[test]
fn an_edit_is_previewed_then_redriven_and_then_rolled_back() {
    let sandbox = Sandbox::new();
    let record = |k: i64| json!({"k": k, "n": if k % 3 == 0 { json!(format!("{k} kg")) } else { json!(k) }});
    let lines: String = (1..=9).map(|k| format!("{}\n", record(k))).collect();
    sandbox.feed(&format!("produce history-in --partitions 3 --key value.k --brokers {}", address(0)), lines).ok();
    for topic in ["bad", "totals"] {
        sandbox.run(&format!("topics create history-{topic} --partitions 3 --brokers {}", address(0))).ok();
    }
    let processes = ["a", "b"].map(|folder| {
        sandbox.save(&format!("{folder}/t.yaml"), STRICT);
        sandbox.start(&format!("{folder} --app history --workers 1 --brokers {}", address(0)))
    });
    let ask = |line: &str| sandbox.run(&format!("{line} --url {}", processes[0].url())).ok();
    let has_totals = |sums: [i64; 2]| totals(&sandbox) == sums.map(Some) && !processes.iter().any(is_rebuilding);
    until("the first results", || consume(&sandbox, "bad").len() == 3 && has_totals([20, 25]));

    let lenient = STRICT.replace("int(value.n)", r#""int(string(value.n).split(' ')[0])""#);
    sandbox.write("lenient.yaml", &lenient);
    sandbox.write("doubled.yaml", lenient.replace("sum(value.k)", "sum(value.k * 2)"));
    let diff: Value = serde_json::from_str(&ask("diff doubled.yaml --all --json")).unwrap();
    let counts =
        |topic: &str| ["added", "changed", "same"].map(|count| diff["outputs"][topic][count].as_u64().unwrap());
    assert_eq!([counts("history-out"), counts("history-totals")], [[3, 0, 6], [0, 2, 0]]);

    ask("add lenient.yaml --all");
    assert_eq!(ask("redrive t"), "t: redrove 3 dead letters\n");
    assert_eq!(parsed(&sandbox), Vec::from_iter(1..=9));

    ask("add doubled.yaml --all");
    until("the rebuild", || has_totals([40, 50]));
    until("the history", || ask("history t").lines().count() == 1 + 3);
    ask("rollback t");
    until("the rollback", || has_totals([20, 25]));
    assert_eq!(parsed(&sandbox).len(), 9);
}
