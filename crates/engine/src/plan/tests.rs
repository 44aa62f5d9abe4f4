use super::*;
use crate::definition::{Document, Variables};

fn file(steps: &str) -> String {
    format!("name: t\nsources: {{in: {{topic: in}}}}\nflows:\n  f: {{from: in, to: out, steps: [{steps}]}}\n")
}

fn plan(text: &str) -> Arc<Plan> {
    Topology::from_yaml(text).unwrap().plan().clone()
}

fn stages(text: &str) -> Vec<String> {
    plan(text).layout().stages.keys().map(Name::to_string).collect()
}

const COUNT: &str = "aggregate: {id: n, fields: {n: count()}}";

#[test]
fn a_repartition_is_inserted_only_where_records_are_not_placed() {
    let by = |by: &str| COUNT.replace("id: n", &format!("id: n, by: {by}"));
    let windowed = "aggregate: {id: w, by: value.a, window: {tumbling: 1s}, emit: final, fields: {n: count()}}";
    for (steps, expected) in [
        (COUNT.to_owned(), &["in"][..]),
        (by("{k: key}"), &["in"]),
        ("key_by: value.a".into(), &["in"]),
        (by("value.a"), &["in", "n"]),
        (format!("key_by: value.a, {COUNT}"), &["in", "n"]),
        (format!("{windowed}, {COUNT}"), &["in", "w"]),
        (by("value.a").replace("id: n", "id: in"), &["in", "in-step"]),
    ] {
        assert_eq!(stages(&file(&steps)), expected, "{steps}");
    }
    for source in ["topic: in, repartition: true", "topic: in, key: value.a", "topic: [a, b]"] {
        assert_eq!(stages(&file(COUNT).replace("topic: in", source)), ["in", "n"], "{source}");
    }
}

#[test]
fn e2_comments_formatting_and_tests_leave_the_revision_alone() {
    let text = file(COUNT);
    let dressed =
        format!("# Counts.\ndescription: counts\n{}tests: [{{name: t, expect: {{}}}}]", text.replace(", ", ",   "));
    assert_eq!(plan(&text).revision(), plan(&dressed).revision());
}

#[test]
fn e3_steps_on_events_and_grace_change_only_the_revision() {
    let steps = "aggregate: {id: n, by: value.a, window: {tumbling: 1m}, fields: {n: count()}}";
    let before = plan(&file(steps));
    for edit in [
        format!("filter: value.b > 1, {steps}"),
        steps.replace("1m}", "1m, grace: 1s}"),
        steps.replace("value.a", "value .a"),
    ] {
        let after = plan(&file(&edit));
        assert_eq!(after.layout_id(), before.layout_id(), "{edit}");
        assert_ne!(after.revision(), before.revision(), "{edit}");
    }
    for edit in [steps.replace("1m", "2m"), steps.replace("value.a", "value.b"), steps.replace("id: n", "id: m")] {
        assert_ne!(plan(&file(&edit)).layout().stages, before.layout().stages, "{edit}");
    }

    // These keep every signature, and have another layout only so that the leader judges them.
    for edit in [
        format!("{steps}, drop: [n]"),
        steps.replace("1m}", "1m}, emit: final"),
        steps.replace("count()", "count(), b: sum(value.b)"),
    ] {
        let after = plan(&file(&edit));
        assert_eq!(after.without_logic().unwrap().layout_id(), before.without_logic().unwrap().layout_id(), "{edit}");
        assert_ne!(after.layout_id(), before.layout_id(), "{edit}");
    }
}

#[test]
fn e4_what_is_applied_around_the_steps_is_part_of_the_revision() {
    let text = file("filter: value > vars.least") + "vars: {least: 1}\n";
    let overridden = Document::new("", &text);
    let overridden = Topology::compile(overridden, Variables::default().set("least", "2")).unwrap();
    for edited in [
        overridden.plan().clone(),
        plan(&format!("{text}errors: skip")),
        plan(&format!("{text}settings: {{compression: lz4}}")),
        plan(&text.replace("topic: in", "topic: in, format: text")),
    ] {
        assert_eq!(edited.layout_id(), plan(&text).layout_id());
        assert_ne!(edited.revision(), plan(&text).revision());
    }
}

#[test]
fn e5_a_revision_of_another_digest_version_is_not_compared() {
    let running = plan(&file(COUNT));
    let mut recorded = serde_json::json!(running.description());
    (recorded["digest_version"], recorded["revision"]) = (1.into(), "0123456789abcdef".into());
    let recorded: Description = serde_json::from_value(recorded).unwrap();
    assert!(!recorded.is_of(running.revision()) && recorded.may_be_of(running.description()));

    // The layout and the accumulators still tell definitions apart.
    for other in [COUNT.replace("id: n", "id: m"), COUNT.replace("count()", "sum(value)")] {
        assert!(!recorded.may_be_of(plan(&file(&other)).description()), "{other}");
    }
    let filtered = plan(&file(&format!("filter: value > 1, {COUNT}")));
    assert!(recorded.may_be_of(filtered.description()) && !running.description().may_be_of(filtered.description()));
}

#[test]
fn a_layout_is_frozen_and_shows_no_variable() {
    let layout = |salt: &str| {
        let steps = "aggregate: {id: n, by: sha256(vars.salt + key), window: {tumbling: 1m}, fields: {n: count()}}";
        plan(&(file(steps) + &format!("vars: {{salt: {salt}}}"))).layout().clone()
    };
    assert!(!format!("{:?}", layout("secret")).contains("secret"));
    assert_ne!(layout("secret").id(), layout("other").id());
    // Running applications compare this digest, so a change here would refuse their files.
    assert_eq!(Layout { logic: None, ..Layout::clone(&layout("secret")) }.id().to_string(), "397efb6d49e481e1");
}

#[test]
fn a_description_shows_no_variable_and_still_tells_its_values_apart() {
    let description = |salt: &str| {
        let steps = "aggregate: {id: n, fields: {n: count_distinct(sha256(vars.salt + key)), v: sum(value.v)}}";
        plan(&(file(steps) + &format!("vars: {{salt: {salt}}}"))).description().clone()
    };
    let published = serde_json::to_string(&*description("secret")).unwrap();
    assert!(!published.contains("secret") && published.contains("value.v"), "{published}");
    assert_ne!(description("secret").accumulators, description("other").accumulators);
}

#[test]
fn mistakes_are_refused_with_their_place() {
    let plain = file("");
    for (text, place, words) in [
        (file("filter: valu.a"), (4, 42), "unknown name `valu`"),
        (file(&format!("{COUNT}, map: source.topic")), (4, 81), "`source` is not available here"),
        (file(&format!("{COUNT}, key_by: key")), (4, 76), "`key_by` needs events"),
        (file(&format!("{COUNT}, dedupe: {{id: d, within: 1s}}")), (4, 76), "`dedupe` needs events"),
        (file(&COUNT.replace("count()", "'collect(value, 0)'")), (4, 66), "a constant whole number"),
        (plain.replace("to: out", "to: in"), (4, 21), "writes to topic `in`, which feeds it"),
        (plain.replace("from: in", "from: [in, g]") + "  g: {from: f}", (4, 18), "that is a cycle"),
        (plain.replace("{topic: in}", "{topic: in}, b: {topic: in}"), (2, 39), "`in` already reads topic `in`"),
        (plain.clone() + "errors: {dead_letter: in}", (5, 23), "reads the dead-letter topic"),
        (file(&["filter: true"; 300].join(", ")), (4, 34 + 199 * 14), "limit of 200 steps"),
    ] {
        let mistake = Topology::from_yaml(&text).unwrap_err();
        assert!(mistake.message.contains(words) && (mistake.line, mistake.column) == place, "{words}: {mistake}");
    }
}

#[test]
fn what_has_no_effect_is_warned_about() {
    let text = file("").replace("to: out, ", "").replace("{topic: in}", "{topic: in}, b: {topic: b}");
    let warnings: Vec<_> = Topology::from_yaml(&text).unwrap().warnings().iter().map(|at| at.message.clone()).collect();
    assert_eq!(warnings, ["no flow reads `b`", "the flow `f` has no `to`, and no other flow reads it"]);
}

fn lost(old: &str, new: &str) -> Vec<String> {
    let layouts = [old, new].map(|steps| plan(&file(steps)).layout().clone());
    let sizings = layouts.each_ref().map(|layout| layout.size(|_| Some(2)).unwrap());
    let sized = |at: usize| anabranch_types::SizedLayout { layout: &layouts[at], sizing: &sizings[at] };
    sized(0).diff(sized(1)).lost.into_iter().map(|(step, why)| format!("{step}: {why}")).collect()
}

#[test]
fn e8_steps_that_share_a_repartition_keep_their_state_when_another_comes_first() {
    for step in [COUNT, "dedupe: {id: n, within: 1h}", "fold: {id: n, update: value, as: last}"] {
        let (alone, second) = (format!("key_by: value.a, {step}"), "key_by: value.a, dedupe: {id: new, within: 1s}");
        assert_eq!(lost(&alone, &format!("{second}, {step}")), [""; 0]);
        assert_eq!(lost(&format!("{second}, {step}"), &alone), ["new: the step is gone"]);
    }
}

#[test]
fn a_changed_window_is_told_as_a_file_has_it() {
    let with = |window: &str| COUNT.replace("id: n", &format!("id: n, window: {{{window}}}"));
    assert_eq!(
        lost(&with("tumbling: 1h"), &with("hopping: 90s, every: 1500ms")),
        ["n: its window changes from `tumbling 1h` to `90s every 1500ms`"]
    );
}

#[test]
fn a_file_on_disk_may_use_both_a_rust_function_and_a_lookup_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.yaml");
    let text =
        file("lookup: {table: rates, key: twice(key), as: rate}") + "tables: {rates: {file: r.csv, key: value.k}}";
    std::fs::write(&path, text).unwrap();
    std::fs::write(folder.path().join("r.csv"), "k\naa\n").unwrap();
    assert!(Topology::from_file(&path).unwrap_err().message.contains("twice"));
    Topology::from_file_with(&path, &Extensions::new().function("twice", |text: String| Ok(text.repeat(2)))).unwrap();
}

/// A lookup stores this digest, and joins all its rows again when the digest changes.
#[test]
fn the_digest_of_a_table_from_a_file_is_frozen() {
    let digest = |options: &str, content: &str| {
        let text = file("lookup: {table: r, as: r}") + &format!("tables: {{r: {{file: r.csv, {options}}}}}");
        let topology = Topology::compile(Document::new("", text).with_file("r.csv", content), &Variables::default());
        match topology.unwrap().plan().shared(&Name::new("r")) {
            Some(ReplicatedTable::File(table, _)) => format!("{:016x}", table.digest),
            _ => panic!("`r` is a table from a file"),
        }
    };
    let cells = "key: value.k, time: value.t, time_unit: s, encoding: windows-1252, skip_lines: 1, delimiter: ';', \
        columns: [k, t], decimal_comma: true, empty: null";
    let digests = [
        digest("key: value.k", "k\na\n"),
        digest("key: value.k, decimal_point: true", "k\na\n"),
        digest("key: value, format: text", "a\n"),
        digest("key: value.k, format: {csv: {columns: [k]}}", "a\n"),
        digest("key: value.k, envelope: debezium", "k\n"),
        digest(cells, "title\na;1700000000\n"),
    ];
    assert_eq!(
        digests,
        [
            "34ebfb65bc163533",
            "073110f193924a3a",
            "1df356cde0ec4205",
            "00fda1960d6af897",
            "9543c1407d517285",
            "4afe5b2ffd05ecb1"
        ]
    );
}
