//! Each limit is named. Without its guard, most of these files would take hours or all the memory.

use super::*;

const DEPTH: &str = "the file is nested too deeply: the limit is 64 levels";
const NODES: &str = "the file has too many values: the limit is 500,000 nodes after aliases";

fn refusal(text: &str) -> String {
    parse(text).map(|definition| definition.name).unwrap_err().message
}

#[test]
fn a_file_of_4_mib_is_refused() {
    let text = "#".repeat(4 << 20);
    let message = "the file is too large: the limit is 4 MiB";
    assert_eq!(refusal(&text), message);
    assert_eq!(Document::from_bytes("t.yaml", text.as_bytes()).unwrap_err().message, message);
    assert_eq!(Document::from_bytes("t.yaml", &text.as_bytes()[1..]).unwrap().text.len(), text.len() - 1);
}

#[test]
fn nesting_stops_at_64_levels() {
    let nested =
        |levels: usize| with_sections(&format!("vars: {{v: {}1{}}}", "[".repeat(levels - 2), "]".repeat(levels - 2)));
    parse(&nested(64)).unwrap();
    assert_eq!(refusal(&nested(65)), DEPTH);
    assert_eq!(refusal(&nested(1_000_000)), DEPTH);
    assert_eq!(refusal(&format!("# {}\n{}", "x".repeat(100_000), nested(1_000_000))), DEPTH);
    assert_eq!(refusal(&"{a: ".repeat(500_000)), DEPTH);
    assert_eq!(refusal(&"- ".repeat(10_000)), DEPTH);
    assert_eq!(refusal("a: &a [*a]"), DEPTH);
    assert_eq!(refusal(&format!("%TAG !e! tag:example.com,2000:\n---\n{}", nested(1_000_000))), DEPTH);
    assert_eq!(refusal(&"[']', ".repeat(500_000)), DEPTH);
}

#[test]
fn a_long_file_gets_the_same_messages_and_places_as_a_short_one() {
    let long = format!("#{}\n", "x".repeat(5000));
    for text in [&"[a, ".repeat(70), "{a: !value, b: 1}", "a: \"\\", "a: |\n  text", &"? ".repeat(70)] {
        let [short, long] = ["#\n", &long].map(|comment| parse(&format!("{comment}{text}")).unwrap_err());
        assert_eq!((long.message, long.line, long.column), (short.message, short.line, short.column), "{text}");
    }
    let directives: String = (0..200_000).map(|number| format!("%TAG !{number}! a\n")).collect();
    assert_eq!(refusal(&directives), "the file has too many `%TAG` lines: the limit is 100");
}

#[test]
fn brackets_in_text_are_no_nesting() {
    let brackets = "[".repeat(1000);
    assert_eq!(parse(&with_sections(&format!("description: '{brackets}'"))).unwrap().description, Some(brackets));
}

#[test]
fn a_deep_alias_bomb_is_refused() {
    let level = |n: usize| format!("l{n}: &l{n} [{}]\n", format!("*l{},", n - 1).repeat(9));
    assert_eq!(refusal(&format!("l0: &l0 x\n{}", (1..12).map(level).collect::<String>())), NODES);
    let merging = |n: usize| format!("l{n}: &l{n} {{<<: [*l{0}, *l{0}]}}\n", n - 1);
    assert_eq!(refusal(&format!("l0: &l0 {{a: 1}}\n{}", (1..30).map(merging).collect::<String>())), NODES);
}

#[test]
fn a_wide_alias_bomb_is_refused() {
    assert_eq!(refusal(&format!("a: &a [{}]\nb: [{}]", "[],".repeat(5000), "*a,".repeat(5000))), NODES);
}

#[test]
fn long_text_cannot_be_multiplied_by_aliases_or_variables() {
    let long = "x".repeat(100_000);
    let aliased = format!("a: &a {long}\nb: [{}]", "*a,".repeat(10_000));
    assert_eq!(refusal(&aliased), "the file has too much text: the limit is 32 MiB after aliases");
    let referred = format!("vars: {{v: {long}}}\nname: {}", "${v}".repeat(100_000));
    assert_eq!(refusal(&referred), "variables add too much text to the file: the limit is 32 MiB");
}

#[test]
fn a_record_falls_into_at_most_10_000_hopping_windows() {
    let hopping = |size| with_step(&format!("aggregate: {{id: a, window: {{hopping: {size}, every: 1ms}}}}"));
    parse(&hopping("10s")).unwrap();
    assert!(refusal(&hopping("10s1ms")).ends_with("the limit is 10,000 hopping windows for one record"));
}

#[test]
fn a_message_stays_short_however_long_the_mistake() {
    assert!(refusal(&with_source(&format!("{{topic: {}}}", "x".repeat(100_000)))).len() < 200);
}
