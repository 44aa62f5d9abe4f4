//! The canonical form, and the revision that is its digest.

use serde_json::json;

use super::*;

#[track_caller]
fn revision(text: &str) -> String {
    parse(text).unwrap().revision().to_string()
}

/// A new option must not change these. `canonical.rs` says how to add one.
#[test]
fn revisions_are_pinned() {
    let mut with_file = parse(sections::EVERYTHING).unwrap();
    with_file.files.insert("countries.csv".into(), "FR;France\n".into());
    let revisions = [revision(&with_sections("")), revision(sections::EVERYTHING), with_file.revision().to_string()];
    assert_eq!(revisions, ["e4b402b3f8cb445c", "c71234d63e1a8637", "baabb1c91c0f88fc"]);
}

#[test]
fn the_form_has_only_what_the_file_chose() {
    let expected = json!({
        "name": "t",
        "sources": [{"name": "s", "kind": {"Events": {}}, "origin": {"Topics": ["in"]}}],
        "flows": [{"name": "f", "from": ["s"]}],
    });
    assert_eq!(canonical(&with_sections("")), expected);
}

#[test]
fn spelling_out_a_default_changes_nothing_and_any_other_value_does() {
    let source = |options: &str| with_source(&format!("{{topic: a, {options}}}"));
    let generator = |options: &str| with_source(&format!("{{generate: {{value: 1, {options}}}}}"));
    let csv = |options: &str| source(&format!("format: {{csv: {{columns: [a], {options}}}}}"));
    let table = |options: &str| with_sections(&format!("tables: {{t: {{topic: t, {options}}}}}"));
    let file = |options: &str| with_sections(&format!("tables: {{t: {{file: t.csv, key: key, {options}}}}}"));
    let settings = |options: &str| with_sections(&format!("settings: {{{options}}}"));
    let dead_letter = |options: &str| with_sections(&format!("errors: {{dead_letter: d, {options}}}"));
    let flow = |options: &str| with_flow(&format!("{{from: s, {options}}}"));
    let sink = |options: &str| flow(&format!("to: {{topic: o, {options}}}"));
    let aggregate = |options: &str| with_step(&format!("aggregate: {{id: a, window: {{tumbling: 1s}}, {options}}}"));
    let short_window =
        |options: &str| with_step(&format!("aggregate: {{id: a, window: {{tumbling: 10s, {options}}}}}"));
    let long_window = |options: &str| with_step(&format!("aggregate: {{id: a, window: {{session: 1h, {options}}}}}"));
    let lookup = |options: &str| with_step(&format!("lookup: {{table: t, as: r, {options}}}"));
    let join = |options: &str| with_step(&format!("join: {{id: j, with: s, within: 5s, as: r, {options}}}"));
    let fold = |options: &str| with_step(&format!("fold: {{id: f, update: state, as: r, {options}}}"));

    let check = |frame: &dyn Fn(&str) -> String, key: &str, default: &str, other: &str| {
        let absent = revision(&frame(""));
        assert_eq!(revision(&frame(&format!("{key}: {default}"))), absent, "{key}: {default}");
        assert_ne!(revision(&frame(&format!("{key}: {other}"))), absent, "{key}: {other}");
    };
    check(&with_sections, "vars", "{}", "{a: 1}");
    check(&with_sections, "errors", "fail", "skip");
    check(&with_sections, "on_state_loss", "refuse", "allow");
    check(&with_sections, "on_edit", "auto", "rebuild");
    check(&dead_letter, "payload", "true", "false");
    check(&settings, "compression", "none", "lz4");
    check(&settings, "standbys", "null", "0");
    check(&source, "format", "json", "text");
    check(&source, "key_format", "text", "json");
    check(&source, "start", "earliest", "0");
    check(&source, "tombstones", "skip", "keep");
    check(&source, "repartition", "false", "true");
    check(&source, "idle_after", "30s", "0");
    check(&source, "advance_when_idle", "false", "true");
    check(&source, "max_ahead", "1m", "0");
    check(&generator, "every", "1s", "2s");
    check(&generator, "partitions", "1", "2");
    check(&generator, "count", "null", "0");
    check(&csv, "delimiter", "','", "';'");
    check(&table, "global", "false", "true");
    check(&file, "skip_lines", "0", "1");
    check(&file, "decimal_comma", "false", "true");
    check(&file, "decimal_point", "false", "true");
    check(&file, "empty", "text", "null");
    check(&flow, "steps", "[]", "[changes]");
    check(&sink, "format", "json", "text");
    check(&sink, "key_format", "text", "long");
    check(&sink, "retention", "null", "forever");
    check(&aggregate, "emit", "updates", "final");
    check(&aggregate, "fields", "{}", "{n: count()}");
    check(&short_window, "grace", "10s", "0");
    check(&long_window, "grace", "1m", "1h");
    check(&lookup, "id", "t", "other");
    check(&lookup, "kind", "inner", "left");
    check(&lookup, "at", "latest", "{event_time: 1h}");
    check(&join, "kind", "inner", "outer");
    check(&join, "grace", "5s", "0");
    check(&fold, "start", "null", "0");
    assert_eq!(revision(&with_flow("{from: s, to: o}")), revision(&with_flow("{from: [s], to: [{topic: o}]}")));
}

#[test]
fn options_of_one_type_are_told_apart_and_the_order_of_fields_counts() {
    let pairs = [
        (with_source("{topic: a, key: value}"), with_source("{topic: a, time: value}")),
        (with_source("{topic: a, idle_after: 5s}"), with_source("{topic: a, max_ahead: 5s}")),
        (with_step("aggregate: {id: a}"), with_step("aggregate: {id: a, by: {}}")),
        (with_step("map: {a: 1, b: 2}"), with_step("map: {b: 2, a: 1}")),
    ];
    for (one, other) in pairs {
        assert_ne!(revision(&one), revision(&other), "{other}");
    }
}

#[test]
fn descriptions_comments_and_tests_do_not_count() {
    let decorated = format!("# new\n\n{}", with_sections("description: new\ntests: [{name: n, expect: {}}]"));
    assert_eq!(revision(&decorated), revision(&with_sections("")));
}
