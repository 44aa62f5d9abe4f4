//! Unknown and duplicate keys, unknown names, and options that do not fit.

use super::*;

#[test]
fn a_message_starts_with_its_place() {
    let text = with_step("fitler: value.ok");
    assert_eq!(parse(&text).unwrap_err().to_string(), "t.yaml:8:9: unknown step `fitler`; did you mean `filter`?");
    let error = Definition::parse(&Document::new("", text), &Variables::default()).unwrap_err();
    assert!(error.to_string().starts_with("line 8, column 9: unknown step"), "{error}");
}

#[test]
fn an_unknown_word_gets_the_nearest_valid_one() {
    assert_refused(
        with_sections,
        &[
            ("§descripton: x", "unknown key `descripton`; did you mean `description`?"),
            ("§table: {}", "did you mean `tables`?"),
            ("§Errors: skip", "did you mean `errors`?"),
            ("§zzz: 1", "unknown key `zzz`; expected `name`, `description`"),
            ("§brokers: localhost", "never in a topology"),
            ("errors: §skp", "unknown value `skp` for `errors`; did you mean `skip`?"),
            ("errors: {§dead-letter: x}", "did you mean `dead_letter`?"),
            ("settings: {compression: §zst}", "did you mean `zstd`?"),
            ("description: é€😀\nsettings: {standbys: 1, §é: 1}", "unknown key `é` in `settings`"),
            ("tests: [{name: é€😀, §expct: {}}]", "did you mean `expect`?"),
            ("tests: [{name: n, input: [{source: §z}], expect: {}}]", "unknown source or table `z`; expected `s`"),
        ],
    );
    assert_refused(
        with_source,
        &[
            ("{§topics: a}", "unknown key `topics` in `s`; did you mean `topic`?"),
            ("{topic: a, format: §jsno}", "did you mean `json`?"),
            ("{generate: {value: 1, §evry: 1s}}", "did you mean `every`?"),
        ],
    );
    assert_refused(
        with_step,
        &[
            ("§flatmap: value", "did you mean `flat_map`?"),
            ("aggregate: {id: a, window: {§tumbing: 1h}}", "did you mean `tumbling`?"),
            ("aggregate: {id: a, window: {tumbling: 1d, zone: §Europe/Pariss}}", "did you mean `Europe/Paris`?"),
            ("lookup: {table: §tt, as: x}", "unknown table `tt`; did you mean `t`?"),
        ],
    );
    assert_refused(with_flow, &[("{from: [s, §ss]}", "unknown source, table or flow `ss`; did you mean `s`?")]);
}

#[test]
fn nothing_may_be_given_twice() {
    assert_refused(
        with_sections,
        &[
            ("§name: again", "duplicate key `name`; it is also on line 1"),
            ("vars: {a: 1, §\"a\": 2}", "duplicate key `a`"),
            ("vars: {a-b: 1, §A_B: 2}", "an override could not tell `A_B` from `a-b`"),
            ("tables: {§s: {topic: x}}", "`s` is already the name of the source on line 2"),
            ("tests: [{name: n, input: [{value: {a: 1, §a: 2}}], expect: {}}]", "duplicate key `a`"),
        ],
    );
    assert_refused(with_source, &[("{topic: [a, §a]}", "topic `a` is listed twice")]);
    assert_refused(
        with_flow,
        &[
            ("{from: s}\n  §f: {from: s}", "duplicate key `f`; it is also on line 5"),
            ("{from: [s, §s]}", "input `s` is listed twice"),
            ("{from: s, to: [a, {topic: §a}]}", "topic `a` is listed twice"),
        ],
    );
    assert_refused(
        with_step,
        &[
            ("map: {a: 1, §a: 2}", "duplicate key `a`"),
            ("set: {a: 1, §a.b: 2}", "`a.b` is inside `a`"),
            ("aggregate: {id: a}\n      - aggregate: {id: §a}", "the step on line 8 already has the id `a`"),
            ("aggregate: {id: a, by: {n: key}, fields: {§n: count()}}", "already has `n` from `by`"),
            ("aggregate: {id: a, window: {tumbling: 1h}, fields: {§window_end: count()}}", "from `window`"),
        ],
    );
}

#[test]
fn what_is_missing_is_named() {
    assert_refused(
        str::to_owned,
        &[
            ("§", "the file is empty"),
            ("§# only a comment\n---\n", "the file is empty"),
            ("§just words", "a topology must be a map"),
            ("§sources: {s: {topic: a}}", "a topology needs `name`"),
            ("§name: t", "at least one entry under `sources` or `tables`"),
            ("§name: t\nsources: {s: {topic: a}}", "at least one entry under `flows`"),
        ],
    );
    assert_refused(
        |text| with_source(text).replace("  s:", "  §s:"),
        &[("{format: text}", "`s` needs `topic` or `generate`"), ("", "`s` must be a map")],
    );
    assert_refused(
        with_step,
        &[
            ("§aggregate: {by: key}", "`aggregate` needs `id`"),
            ("§filter:", "`filter` must be an expression, but is nothing"),
            ("§map:", "`map` must be an expression, or a map or list"),
            ("aggregate: {id: a, §window: {hopping: 1h}}", "`window` needs `every`"),
        ],
    );
    assert_refused(with_flow, &[("{from: s, §to: {topic_from: key}}", "`to` needs `allow`")]);
}

#[test]
fn a_bad_value_says_what_is_wanted() {
    assert_refused(str::to_owned, &[("name: §my topology", "not a valid name: use 1 to 64")]);
    assert_refused(
        with_source,
        &[
            ("{topic: §a/b}", "`a/b` is not a valid topic"),
            ("{topic: a, idle_after: §30}", "must be a duration such as"),
            ("{topic: a, idle_after: §1.5h}", "must be a duration such as"),
            ("{topic: a, idle_after: §1m1h}", "must be a duration such as"),
            ("{topic: a, idle_after: §-1s}", "must be a duration such as"),
            ("{topic: a, idle_after: §99999999999999999999d}", "at most 1,000 years"),
            ("{topic: a, start: §2025-13-01}", "must be milliseconds or a time"),
            ("{topic: a, repartition: §yes}", "must be `true` or `false`, but is `yes`"),
            ("{topic: a, format: {avro: {schema: §/a.avsc}}}", "a path relative to the topology file"),
            ("{generate: {value: 1, every: §0s}}", "must be longer than zero"),
            ("{generate: {value: 1, partitions: §0}}", "a whole number from 1 to 10000"),
            ("{generate: {value: §.inf}}", "a finite number"),
        ],
    );
    assert_refused(
        with_step,
        &[
            ("drop: [§a..b]", "is not a field"),
            ("aggregate: {id: a, by: §[key, value.a]}", "to group by several values, name each"),
        ],
    );
    assert_refused(
        with_flow,
        &[("{from: s, to: {topic_from: key, allow: §'a)|(b'}}", "not a valid regular expression")],
    );
}

#[test]
fn options_that_do_not_go_together_are_refused() {
    assert_refused(
        with_source,
        &[
            ("{topic: a, §generate: {value: 1}}", "give either `topic` or `generate`, not both"),
            ("{topic: a, §ttl: 1h}", "`ttl` is only for tables"),
            ("{topic: a, §time_unit: s}", "`time_unit` needs `time`"),
            ("{generate: {value: 1}, §start: latest}", "only applies to a `topic`"),
        ],
    );
    assert_refused(
        |table| with_sections(&format!("tables: {{t: {table}}}")),
        &[
            ("{topic: a, global: true, §start: latest}", "`start` cannot be `latest` for a global table"),
            ("{topic: a, global: true, §advance_when_idle: true}", "`advance_when_idle` makes no sense for a global"),
        ],
    );
    assert_refused(
        with_step,
        &[
            ("aggregate: {id: a, emit: §final}", "`emit: final` needs a `window`"),
            ("aggregate: {id: a, window: {tumbling: 1h}, §ttl: 1h}", "does not go with `window`"),
            ("aggregate: {id: a, window: {tumbling: 1h, §every: 1m}}", "only goes with `hopping`"),
            ("aggregate: {id: a, window: {hopping: 1m, every: §1h}}", "longer than the window"),
            ("lookup: {table: §s, as: x}", "`s` is a source, but `lookup` needs rows"),
            ("join: {id: j, with: §t, within: 1m, as: x}", "`t` is a table, but `join` needs events"),
        ],
    );
    assert_refused(
        with_sections,
        &[
            ("tests: [{name: n, expect: {}, §expect_error: x}]", "not both"),
            ("tests: [{name: n, input: [{value: 1, §raw: x}], expect: {}}]", "not both"),
            (
                "tables: {u: {topic: u}}\ntests: [{name: n, input: [§{value: 1}], expect: {}}]",
                "this record needs `source`",
            ),
        ],
    );
}

#[test]
fn an_error_inside_an_expression_points_at_its_character() {
    let spellings = [
        "filter: value.a > §nope",
        "filter: \"value.a == \\\"é\\\" && §nope\"",
        "filter: 'value.a == ''x'' && §nope'",
        "filter: &anchored value.a &&\n          §nope",
        "filter: >-\n          value.a &&\n          §nope",
        "filter: | # why\n          value.a &&\n\n          §nope",
    ];
    for marked in spellings.map(with_step).iter().flat_map(|text| [text.clone(), text.replace('\n', "\r\n")]) {
        let definition = parse(&marked.replace(MARK, "")).unwrap();
        let StepKind::Filter(filter) = &definition.flows[0].steps[0].kind else { unreachable!() };
        let error = definition.expression_diagnostic(filter, filter.text.find("nope").unwrap(), "unknown");
        let at = At { line: error.line, column: error.column };
        assert_eq!(at, At::START.after(marked.split_once(MARK).unwrap().0), "{marked}");
    }
}
