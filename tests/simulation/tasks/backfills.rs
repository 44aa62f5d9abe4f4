//! A step that an edit adds after some rows gets those that are there already.

use super::*;
use crate::shuffle::rows;
use anabranch::Document;

/// More than one slice sends.
const KEYS: usize = 1100;

/// `steps` make rows of the table `in`, and `flows` follow.
fn making_rows(steps: &str, flows: &str) -> Topology {
    let text = format!(
        "name: t\nsources: {{asks: {{topic: asks}}}}
tables: {{in: {{topic: in}}, none: {{topic: none}}, file: {{file: f.csv, key: value.id}}}}\nflows:
  rows: {{from: in, steps: [{steps}, filter: value.v != 7]}}
  old: {{from: rows, to: old}}\n{flows}"
    );
    Topology::compile(Document::new("t.yaml", text).with_file("f.csv", "id\nx\n"), &Default::default()).unwrap()
}

#[test]
fn a_step_that_is_added_after_an_aggregate_or_a_lookup_gets_its_rows_and_no_other_step_sees_them_again() {
    let window = |shape| format!("changes, aggregate: {{id: a, window: {shape}, fields: {{v: sum(value.v)}}}}");
    let at_zero = "@1970-01-01T00:00:00Z";
    let cases = [
        ("changes, aggregate: {id: a, fields: {v: sum(value.v)}}".to_owned(), ""),
        ("aggregate: {id: a, by: value.v, fields: {v: sum(value.v)}}".to_owned(), ""),
        (window("{tumbling: 1h}"), at_zero),
        (window("{session: 1h}"), at_zero),
        (window("{sliding: 1h}"), "@1969-12-31T23:00:00Z"),
        ("lookup: {table: none, as: r, kind: left}".to_owned(), ""),
        ("lookup: {table: none, key: 'value.v % 2 == 0 ? null : value.v', as: r, kind: left}".to_owned(), ""),
        ("lookup: {table: file, as: r, kind: left}".to_owned(), ""),
    ];
    let new = "  asked: {from: asks, steps: [lookup: {table: rows, as: row}, map: value.row.v], to: out}
  total: {from: rows, steps: [aggregate: {id: total, by: {}, fields: {n: count()}}, map: value.n], to: total}";
    for (steps, suffix) in cases {
        let mut runner = start(&making_rows(&steps, ""), 1);
        let records = Vec::from_iter((0..KEYS).map(|n| record(&n.to_string(), 0, &format!(r#"{{"v":{n}}}"#))));
        runner.produce(&Partition::new(&Topic::new("in"), 0), &records).unwrap();
        runner.settle().unwrap();

        let asks = [0, 7, 999].map(|n| record(&format!("{n}{suffix}"), 0, "{}"));
        runner.produce(&Partition::new(&Topic::new("asks"), 0), &asks).unwrap();
        runner.extend(making_rows(&steps, new).plan()).unwrap();
        runner.settle().unwrap();
        assert_eq!(values(&runner, "out"), ["0", "999"], "{steps}");
        assert_eq!(rows(&runner.output, "total")["all"], (KEYS - 1).to_string(), "{steps}");
        assert_eq!(values(&runner, "old").len(), KEYS - 1, "{steps}");
    }
}
