//! `diff`, through the route, the command and the library.

use anabranch::{DiffRange, Topology, Variables};
use serde_json::{Value, json};

use super::{Served, until};
use crate::sandbox::Sandbox;

const ORDERS: &str = "\
name: t
sources: {s: {topic: in}}
flows:
  large:
    from: s
    steps:
      - filter: value.net >= 10
      - map: {id: value.id, amount: value.net}
    to: large
  totals:
    from: s
    steps: [aggregate: {id: totals, by: value.country, fields: {total: sum(value.net)}}]
    to: totals
";

/// Orders with the ids and net amounts `ids`. Only those from France have tax.
fn orders(ids: std::ops::Range<u32>) -> String {
    let order = |id: u32| {
        let (country, tax) = [("FR", 1), ("DE", 0), ("IT", 0)][id as usize % 3];
        format!("{}\n", json!({"id": id, "country": country, "net": id, "gross": id + tax}))
    };
    ids.map(order).collect()
}

fn running(sandbox: &Sandbox, text: &str, input: &str) -> Served {
    sandbox.run("topics create in --partitions 3").ok();
    sandbox.feed("produce in --key value.id", input).ok();
    sandbox.write("a/t.yaml", text);
    let served = Served::start(sandbox, "a");
    served.settle();
    served
}

fn diff(served: &Served, query: &str, text: &str) -> Value {
    served.send(&format!("POST /v1/topologies/t/diff{query}"), &[], text).ok()
}

fn counts(diff: &Value, topic: &str) -> [u64; 4] {
    ["added", "changed", "dropped", "same"].map(|count| diff["outputs"][topic][count].as_u64().unwrap())
}

#[test]
fn diff_counts_events_and_rows_shows_fields_and_writes_nothing() {
    let sandbox = Sandbox::new();
    let served = running(&sandbox, ORDERS, &orders(0..30));
    // The history is written in the background, and would be taken for a write of the diff.
    until("the history", || served.ask("GET /v1/topologies/t/history").ok()["revisions"][0].is_object());
    let topics = sandbox.run("topics").ok();
    let same = diff(&served, "", ORDERS);
    assert_eq!((counts(&same, "large"), counts(&same, "totals")), ([0, 0, 0, 20], [0, 0, 0, 3]));
    assert_eq!(same["inputs"], json!({"in": {"records": 30, "whole": true}}));

    let edited = ORDERS.replace("value.net >= 10", "value.id >= 5 && value.id < 28").replace(".net", ".gross");
    let found = diff(&served, "?all=true", &edited);
    assert_eq!((counts(&found, "large"), counts(&found, "totals")), ([5, 6, 2, 12], [0, 1, 0, 2]));
    let fields = json!([{"field": "value.total", "old": "135", "new": "145"}]);
    let example = json!({"change": "changed", "key": "FR", "time": null, "input": null, "fields": fields});
    assert_eq!(found["outputs"]["totals"]["examples"], json!([example]));
    let examples = found["outputs"]["large"]["examples"].as_array().unwrap();
    assert_eq!(examples.len(), 3 + 3 + 2);

    // An example names the record of the real topic that it was made from.
    let records = sandbox.run("consume in").json_lines();
    for example in examples {
        let read = records.iter().find(|record| record["key"] == example["key"]).unwrap();
        assert_eq!(example["input"], format!("in/{}@{}", read["partition"], read["offset"]));
    }

    sandbox.write("edit.yaml", &edited);
    let printed = served.command(&sandbox, "diff edit.yaml").ok();
    assert!(printed.contains("  changed key FR\n    value.total: 135 -> 145\n"), "{printed}");
    assert_eq!(served.command(&sandbox, "diff edit.yaml --all --json").json_lines(), [found]);
    let moved = Topology::from_yaml(&ORDERS.replace("to: large", "to: other")).unwrap();
    let moved = served.runtime.block_on(served.instance.diff(moved, DiffRange::default())).unwrap();
    assert_eq!((moved.outputs["large"].dropped, moved.outputs["other"].added), (20, 20));
    assert_eq!(sandbox.run("topics").ok(), topics);

    let fresh = served.send("POST /v1/topologies/u/diff", &[], &ORDERS.replace("name: t", "name: u")).ok();
    assert_eq!(counts(&fresh, "large"), [20, 0, 0, 0]);
    let renamed = ORDERS.replace("name: t", "name: u\nrenamed_from: t");
    assert_eq!(counts(&served.send("POST /v1/topologies/u/diff", &[], &renamed).ok(), "large"), [0, 0, 0, 20]);
    served.send("POST /v1/topologies/t/diff?last=0", &[], ORDERS).fails(400, "at least 1");
    served.send("POST /v1/topologies/t/diff?last=5&all=true", &[], ORDERS).fails(400, "not both");
    sandbox.write("broken.yaml", ORDERS.replace("filter", "fitler"));
    served.command(&sandbox, "diff broken.yaml").fails(1, "- fitler: value.net");
}

#[test]
fn diff_reads_the_latest_records_and_the_whole_of_a_table_that_is_looked_up() {
    for global in [false, true] {
        let text = format!(
            "name: t\nsources: {{s: {{topic: in}}}}\ntables: {{known: {{topic: known, global: {global}}}}}\n\
             flows: {{f: {{from: s, steps: [lookup: {{table: known, as: row}}, filter: value.id >= 0], to: out}}}}"
        );
        let sandbox = Sandbox::new();
        sandbox.run("topics create known --partitions 3").ok();
        sandbox.feed("produce known --key value.id", orders(0..2000)).ok();
        let served = running(&sandbox, &text, &orders(0..1000));
        sandbox.feed("produce in --key value.id", orders(1000..2000)).ok();
        let found = diff(&served, "?last=1000", &text.replace(">= 0", ">= 1100"));
        let inputs = json!({"in": {"records": 1000, "whole": false}, "known": {"records": 2000, "whole": true}});
        assert_eq!((&found["inputs"], counts(&found, "out")), (&inputs, [0, 0, 100, 900]));
        assert_eq!(counts(&diff(&served, "?last=7", &text), "out"), [0, 0, 0, 7]);
    }
}

#[test]
fn diff_closes_windows_and_tells_late_records_from_failures() {
    let text = "name: t\nsources: {s: {topic: in, time: timestamp(value.at)}}\nflows: {f: {from: s, to: out, steps: \
                [aggregate: {id: n, window: {tumbling: 1m, grace: 1h}, fields: {n: count()}}]}}";
    let input = [0, 1, 5, 0].map(|minute| format!("{{\"id\":1,\"at\":\"2024-01-01T00:0{minute}:10Z\"}}\n")).concat();
    let sandbox = Sandbox::new();
    let found = diff(&running(&sandbox, text, &input), "", &text.replace("1h", "1s"));
    assert_eq!((counts(&found, "out"), &found["failures"]["count"]), ([0, 1, 0, 2], &json!(0)));
    assert!(found["notes"].to_string().contains("late goes from 0 to 1"), "{found}");
}

#[test]
fn diff_lists_the_records_on_which_the_edit_would_fail() {
    let sandbox = Sandbox::new();
    let served = running(&sandbox, ORDERS, &orders(0..30));
    let edited = ORDERS.replace("amount: value.net", "amount: 'value.id == 17 ? value.lost : value.net'");
    let found = diff(&served, "", &edited);
    let (failures, example) = (&found["failures"], &found["failures"]["examples"][0]);
    assert_eq!(json!([failures["count"], failures["new"], failures["stops"]]), json!([1, 1, true]));
    assert!(example["key"] == "17" && example["input"].as_str().unwrap().starts_with("in/"), "{example}");
    assert!(example["message"].as_str().unwrap().contains("lost"), "{example}");
    assert_eq!(counts(&found, "large"), [0, 0, 1, 19]);
}

#[test]
fn diff_shows_nothing_that_was_computed_from_an_override() {
    let text = format!("vars: {{secret: null, least: 0}}\n{}", ORDERS.replace(">= 10", ">= vars.least"));
    let sandbox = Sandbox::new();
    sandbox.feed("produce in --key value.id", orders(0..30)).ok();
    sandbox.write("a/t.yaml", &text);
    let mut variables = Variables::default();
    variables.set("secret", "hunter-two").set("least", "20");
    let served = Served::with(&sandbox, "a", |builder| builder.variables(variables));
    served.settle();

    // A filter puts nothing into a record.
    let found = diff(&served, "", &text.replace("amount: value.net", "amount: value.gross"));
    assert_eq!(found["outputs"]["large"]["examples"].as_array().unwrap().len(), 3);
    let step = "- map: {id: value.id, amount: value.net}";
    for leak in [
        "- map: vars.secret.upperAscii()",
        "- map: vars",
        "- key_by: vars['secret'].substring(0, 6)",
        "- map: vars.secret.substring(0, 6)\n      - map: int(value)",
    ] {
        let found = diff(&served, "", &text.replace(step, leak));
        assert!(!found.to_string().to_lowercase().contains("hunter"), "{found}");
        assert!(counts(&found, "large")[3] == 0 && found["notes"].to_string().contains("overridden"), "{found}");
    }
}

#[test]
fn diff_refuses_input_or_results_that_outgrow_its_memory() {
    let text = "name: t\nsources: {s: {generate: {every: 1h, value: \"'x'\"}}}\nflows: {f: {from: s, to: out}}";
    let sandbox = Sandbox::new();
    sandbox.write("a/t.yaml", text);
    let served = Served::with(&sandbox, "a", |builder| builder.memory(16 << 20));
    let wide = format!("{{\"pad\":\"{}\"}}\n", "x".repeat(100_000));
    sandbox.feed("produce wide", wide.repeat(100)).ok();
    let reader = "name: t\nsources: {s: {topic: wide}}\nflows: {f: {from: s, to: out}}";
    served.send("POST /v1/topologies/t/diff?all=true", &[], reader).fails(409, "the input takes more than 8 MiB");
    assert_eq!(diff(&served, "?last=3", reader)["inputs"]["wide"]["records"], 3);

    let multiplying = text.replace("from: s", &format!("from: s, steps: [flat_map: '{:?}']", [0; 100]));
    served.send("POST /v1/topologies/t/diff", &[], &multiplying).fails(409, "the results of the comparison take");
}
