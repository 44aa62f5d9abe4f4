//! `vars`, overrides and `${name}`.

use super::*;

fn value_of(default: &str, text: &str) -> Result<String, String> {
    let parsed =
        parse_with(&with_sections(&format!("vars: {{my-var: {default}}}")), &[("MY_VAR", text), ("other", "x")]);
    parsed.map(|definition| definition.vars["my-var"].value.0.clone()).map_err(|error| error.message)
}

#[test]
fn an_override_takes_its_defaults_type() {
    let cases = [
        ("1", "25", "25"),
        ("1", "2.5", "2.5"),
        ("1.5", "2", "2.0"),
        ("false", "true", "true"),
        ("text", "25", "\"25\""),
        ("text", "", "\"\""),
        ("null", "25", "\"25\""),
        ("[a]", "[FR, 2]", "[\"FR\",2]"),
        ("{a: 1}", "{\"b\": 2}", "{\"b\":2}"),
    ];
    for (default, text, value) in cases {
        assert_eq!(value_of(default, text).as_deref(), Ok(value));
    }
    for (default, text, wanted) in
        [("1", "many", "a number"), ("1", "", "a number"), ("true", "1", "`true` or `false`"), ("[a]", "a", "a list")]
    {
        assert_eq!(
            value_of(default, text),
            Err(format!("the override of `my-var` must be {wanted}, like its default"))
        );
    }
}

#[test]
fn a_value_stays_text_whatever_it_holds() {
    let file = format!("vars: {{v: x, w: y}}\n{}", with_step("call: {processor: p, with: '<${v}>'}"));
    for text in
        ["> folded", "| kept", "it's \"quoted\"", "$1 \\1 $$", "${w}", "a: b\n- c # d", "*alias", "!tag", "{", " 7 "]
    {
        let definition = parse_with(&file, &[("v", text)]).unwrap();
        let StepKind::Call(call) = &definition.flows[0].steps[0].kind else { unreachable!() };
        assert_eq!(call.with, Some(Json::text(&format!("<{text}>"))));
        assert_eq!(definition.vars["v"].value, Json::text(text));
    }
}

#[test]
fn references_work_in_topics_numbers_durations_and_choices() {
    let plain = with_source("{topic: eu.in, idle_after: 5m, start: latest, repartition: true}");
    let vars = "vars: {region: eu, minutes: 5, start: latest, flag: true}\n";
    let referring = "{topic: '${region}.in', idle_after: '${minutes}m', start: '${ start }', repartition: '${flag}'}";
    assert_eq!(canonical(&(with_source(referring) + vars))["sources"], canonical(&plain)["sources"]);
    let escaped = canonical(&with_step("drop: $${a}"));
    assert_eq!(escaped["flows"][0]["steps"][0]["kind"]["Drop"][0][0], "${a}");
}

#[test]
fn a_bad_reference_is_explained_and_the_environment_is_out_of_reach() {
    assert_refused(
        |source| with_source(source) + "vars: {region: eu, list: [a], unset: null}",
        &[
            ("{topic: §'${regoin}'}", "unknown variable `regoin`; did you mean `region`?"),
            ("{topic: §'${PATH}'}", "unknown variable `PATH`"),
            ("{topic: §'${region'}", "has no closing `}`"),
            ("{topic: §'${list}'}", "is a list, which cannot be put into text"),
            ("{topic: §'${unset}'}", "give it one with `--var unset=VALUE`"),
            ("{topic: $§{region}}", "a value with `${name}` must be in double quotes"),
            ("{topic: a, key: §'${region}'}", "write `vars.region`"),
        ],
    );
}

#[test]
fn no_message_shows_an_override() {
    let files = [
        with_source("{topic: '${v}/'}"),
        with_source("{topic: ['${v}', '${v}']}"),
        with_source("{topic: a, format: '${v}'}"),
        with_source("{topic: a, idle_after: '${v}'}"),
        with_flow("{from: '${v}'}"),
        with_flow("{from: s, to: {topic_from: key, allow: '(${v}'}}"),
        with_step("drop: '${v}.'"),
        with_step("aggregate: {id: '${v}'}\n      - aggregate: {id: '${v}'}"),
        with_step("aggregate: {id: a, window: {tumbling: 1d, zone: '${v}'}}"),
    ];
    for file in files {
        let error = parse_with(&format!("vars: {{v: x}}\n{file}"), &[("v", "hunter2")]).unwrap_err();
        assert!(!error.message.contains("hunter2"), "{error}");
    }
    let definition = parse_with(&(with_source("{topic: '${v}.in'}") + "vars: {v: x}"), &[("v", "hunter2")]).unwrap();
    assert_eq!(definition.diagnostic(&At::START, "about `hunter2.in`").message, "about `${v}.in`");
    assert!(!format!("{:?} {:?}", definition.vars, Variables::default().set("v", "hunter2")).contains("hunter2"));
}

#[test]
fn a_tests_own_values_win_and_its_data_may_hold_other_references() {
    let rest =
        "vars: {a: x, b: y}\ntests: [{name: n, vars: {a: mine}, input: [{value: '${a} ${b} ${c}'}], expect: {}}]";
    let definition = parse_with(&with_sections(rest), &[("a", "outer"), ("b", "outer")]).unwrap();
    let test = &definition.tests[0];
    assert_eq!(test.input[0].value, Payload::Value(Json::text("mine outer ${c}")));
    assert_eq!(test.variables.as_ref(), Some(&*Variables::default().set("a", "mine").set("b", "outer")));
    assert_refused(
        with_sections,
        &[
            ("vars: {a: 1}\ntests: [{name: n, vars: {a: §x}, expect: {}}]", "`a` must be a number"),
            ("vars: {a: 1}\ntests: [{name: n, vars: {§z: 1}, expect: {}}]", "unknown variable `z`"),
        ],
    );
}
