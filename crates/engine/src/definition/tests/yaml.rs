//! YAML's traps, and the many ways to save one file.

use super::*;

const PLAIN: &str = "\
name: t
description: Zoë
sources:
  a: {topic: a, start: latest}
  b: {topic: b, start: latest}
flows:
  f:
    from: [a, b]
    steps:
      - filter: |
          value.name == 'Zoë 😀' &&
          value.ok
";

#[test]
fn a_trap_gets_a_hint_to_quote() {
    assert_refused(
        with_step,
        &[
            ("filter: §! value.ok", "YAML takes a leading `!` for a tag"),
            ("filter: §!value.ok", "YAML takes a leading `!` for a tag"),
            ("filter: §!has(value.a) && value.b", "YAML takes a leading `!` for a tag"),
            ("filter: §!!value.ok && value.b", "YAML takes a leading `!` for a tag"),
            ("filter: §&a !!not value.ok", "YAML takes a leading `!` for a tag"),
            ("map: {a: §! value.ok}", "YAML takes a leading `!` for a tag"),
            ("map: {a: §round(value.x, 2)}", "YAML ends `round(value.x` at the comma"),
            ("map: {a: value.x + ', §' + value.y}", "this quote is never closed"),
            ("map: [§round(value.x, 2)]", "at the comma"),
            ("map: value.ok ? 1 §: 2", "YAML ends the value at this colon"),
            ("map: {a: value.ok ? 1 §: 2}", "in double quotes"),
            ("map: {a: value.items§[0]}", "in double quotes"),
            ("filter: 'a' §== value.x", "YAML ends the value at its closing quote"),
            ("flat_map: §[1, 2]", "if it is one, put it in double quotes"),
            ("filter: §value.tag == 'a #b'", "YAML takes ` #` for the start of a comment"),
            ("filter: \"key.matches('§\\d')\"", "write `\\\\`"),
            ("filter: §value.day > 2025-03-01", "`2025-03-01` would be read as a subtraction"),
            ("set: {day: §2025-03-01}", "would be read as a subtraction"),
            ("set: {note: §''}", "empty text is written \"''\""),
            ("filter: §*x", "this alias names no anchor"),
        ],
    );
}

#[test]
fn what_only_looks_like_a_trap_is_accepted() {
    let expressions = [
        ("\"!value.ok\"", "!value.ok"),
        ("value.day > '2025-03-01' # 2025-03-01", "value.day > '2025-03-01'"),
        ("value.a == '${x}'", "value.a == '${x}'"),
        ("value.a in [1, 2] && !value.b", "value.a in [1, 2] && !value.b"),
        ("True", "true"),
        ("1.10", "1.10"),
    ];
    for (written, meant) in expressions {
        assert_eq!(
            canonical(&with_step(&format!("filter: {written}")))["flows"][0]["steps"][0]["kind"]["Filter"],
            meant
        );
    }
}

#[test]
fn a_bare_word_gets_a_hint_when_its_expression_fails() {
    for (written, hint) in [("on hold", "; if it is meant as text, quote it twice: \"'on hold'\""), ("value - x", "")] {
        let definition = parse(&with_step(&format!("key_by: {written}"))).unwrap();
        let StepKind::KeyBy(expression) = &definition.flows[0].steps[0].kind else { unreachable!() };
        assert_eq!(definition.expression_diagnostic(expression, 0, "bad").message, format!("bad{hint}"));
    }
}

#[test]
fn a_slip_of_layout_is_explained() {
    assert_refused(
        str::to_owned,
        &[
            ("§```yaml\nname: t\n```", "Markdown code fence"),
            ("name:§\u{a0}t\ndescription: d", "special space follows this colon"),
            ("name: t\ndescription:§\u{a0}d\nvars: {}", "special space follows this colon"),
        ],
    );
    assert_refused(
        with_step,
        &[
            ("§filter value.ok", "`filter` needs a colon"),
            ("filter: value.ok\n        §map: value", "`map` is another step, so it needs its own `-`"),
            ("aggregate:\n        §id: a", "`id` must be indented further, under `aggregate`"),
            ("map: {§a:1}", "put a space after the colon"),
        ],
    );
    assert_refused(
        with_sections,
        &[
            ("settings:\n§\tstandbys: 1", "tabs in indentation"),
            ("settings:\n§\u{a0}\u{a0}standbys: 1", "special space"),
            ("settings:\n    standbys: 1\n  §compression: lz4", "check its indentation"),
            ("description: a§\u{1}", "control character U+0001"),
            ("---\n§name: other", "a second document starts here"),
            ("vars: {§<<: 1}", "`<<` takes a map"),
            ("vars: {a: &x 1, b: &x 2, c: §*x}", "two anchors are called `x`"),
        ],
    );
}

#[test]
fn every_encoding_and_line_end_is_the_same_topology_with_the_same_places() {
    let saves = |text: &str| -> Vec<Vec<u8>> {
        let ends = ["\n", "\r\n", "\r"].map(|end| text.replace('\n', end));
        let marked = ends.clone().map(|text| format!("\u{feff}{text}"));
        let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
        let wide = marked.iter().flat_map(|text| [utf16(text, u16::to_le_bytes), utf16(text, u16::to_be_bytes)]);
        wide.chain(ends.iter().chain(&marked).map(|text| text.as_bytes().to_vec())).collect()
    };
    let read = |bytes: &[u8]| Definition::parse(&Document::from_bytes("t.yaml", bytes)?, &Variables::default());
    for bytes in saves(PLAIN) {
        assert_eq!(serde_json::to_value(read(&bytes).unwrap()).unwrap(), canonical(PLAIN));
    }
    for broken in [PLAIN.replace("name: t", "name: t!"), PLAIN.replace("[a, b]", "[a, c]")] {
        saves(&broken).iter().for_each(|bytes| assert_eq!(read(bytes).unwrap_err(), parse(&broken).unwrap_err()));
    }
    assert_eq!(canonical(&format!("\u{feff}{PLAIN}")), canonical(PLAIN));
}

#[test]
fn a_file_may_be_packed_with_gzip() {
    let pack = |text: &str| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        std::io::Write::write_all(&mut encoder, text.as_bytes()).and_then(|()| encoder.finish()).unwrap()
    };
    let read = |bytes: &[u8]| Document::from_bytes("t.yaml", bytes).map(|it| it.text).map_err(|it| it.to_string());
    assert_eq!(read(&pack(PLAIN)).unwrap(), PLAIN);
    assert!(read(&pack(PLAIN)[..30]).unwrap_err().contains("packed with gzip, and cannot be unpacked"));
    assert!(read(&pack(&" ".repeat(5 << 20))).unwrap_err().contains("the limit is 4 MiB"));
}

#[test]
fn another_encoding_is_refused_at_its_first_odd_byte() {
    let error = Document::from_bytes("t.yaml", b"name: t\ndescription: Zo\xeb\n").unwrap_err();
    assert_eq!(error.to_string(), "t.yaml:2:16: this is not valid UTF-8; save the file as UTF-8");
}

#[test]
fn document_marks_anchors_merges_and_json_are_the_same_topology() {
    let sources = "  a: {topic: a, start: latest}\n  b: {topic: b, start: latest}\n";
    let spellings = [
        format!("---\n{PLAIN}"),
        format!("%YAML 1.2\n---\n{PLAIN}...\n"),
        format!("# a comment\n---\n---\n{PLAIN}---\n"),
        PLAIN.replace(sources, "  a: {topic: a, start: &s latest}\n  b: {topic: b, start: *s}\n"),
        PLAIN.replace(sources, "  a: &a {topic: a, start: latest}\n  b: {topic: b, <<: *a}\n"),
        PLAIN.replace(sources, "  a: &a {topic: a, start: latest}\n  b:\n    <<: [{topic: b}, *a]\n"),
        serde_json::to_string_pretty(&serde_yaml::from_str::<serde_json::Value>(PLAIN).unwrap()).unwrap(),
        serde_json::to_string(&serde_yaml::from_str::<serde_json::Value>(PLAIN).unwrap()).unwrap(),
    ];
    for text in spellings {
        assert_eq!(canonical(&text), canonical(PLAIN), "{text}");
    }
}

#[test]
fn positions_stay_right_after_aliases_tags_and_odd_characters() {
    assert_refused(
        with_sections,
        &[
            ("vars: {a: &a [1, {b: 2}], c: &c [*a, *a], d: *c, §a: 3}", "duplicate key `a`"),
            ("vars: {a: &a {standbys: §many}}\nsettings: *a", "a whole number"),
            ("vars: {a: 'x!y,z>,', b: é!, §a: 1}", "duplicate key `a`"),
            ("vars: !<tag:yaml.org,2002:map> {a: !!str 1, §a: 2}", "duplicate key `a`"),
            ("vars: {a: [§!b, c]}", "for a tag"),
            ("vars: {a: [§!<b,c>, d]}", "for a tag"),
            ("vars:\t{a:\t'😀\u{feff}',\t§a: 1}", "duplicate key `a`"),
        ],
    );
}

/// YAML 1.2 refuses most of these, or reads them differently.
#[test]
fn the_dialect_is_that_of_libyaml() {
    for (written, json) in [
        ("'a'#comment", r#""a""#),
        ("[-, 1.50]", r#"["-",1.50]"#),
        ("[&k a, {*k: 1.50}]", r#"["a",{"a":1.50}]"#),
        ("[a,\n1.50]", r#"["a",1.50]"#),
        ("\u{2028}    - a\u{85}    - 1.50", r#"["a",1.50]"#),
        ("|\n    no line end", r#""no line end""#),
    ] {
        let text = format!("{}vars:\n  v: {written}", with_sections(""));
        assert_eq!(parse(&text).unwrap().vars["v"].value.as_str(), json, "{written}");
    }
}

#[test]
fn scalars_keep_their_spelling() {
    let vars =
        "vars: {a: 228930314431312345, b: 10.0, c: 0.99999999999999999, d: 0x10, e: NO, f: 007, g: 12:30, h: [~]}";
    let values = parse(&with_sections(vars)).unwrap().vars.into_values().map(|variable| variable.value.0);
    let expected =
        ["228930314431312345", "10.0", "0.99999999999999999", "16", "\"NO\"", "\"007\"", "\"12:30\"", "[null]"];
    assert_eq!(values.collect::<Vec<_>>(), expected);
    assert_eq!(canonical(&with_source("{topic: 1.10}"))["sources"][0]["origin"]["Topics"][0], "1.10");
}

#[test]
fn no_edit_of_a_file_panics_or_points_outside_it() {
    const PIECES: [&str; 28] = [
        "", "\n", "\r", "\t", " ", ":", ": ", "- ", ",", "[", "]", "{", "}", "'", "\"", "#", "!", "&a ", "*a", "<<: ",
        "${", "|", "? ", "---\n", "é", "\u{feff}", "\u{2028}", "\\",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..2000 {
        let mut text = [PLAIN, sections::EVERYTHING][usize::from(round % 4 == 0)].to_owned();
        for _ in 0..random.usize(1..4) {
            let start = text.floor_char_boundary(random.usize(..=text.len()));
            let end = text.floor_char_boundary(start + random.usize(..3));
            text.replace_range(start..end, PIECES[random.usize(..PIECES.len())]);
        }
        if let Err(error) = parse(&text) {
            let lines = text.split(['\n', '\r', '\u{2028}']).count() as u32;
            assert!((1..=lines + 1).contains(&error.line) && error.column > 0, "{error}\n{text}");
            assert!(!error.message.is_empty() && !error.message.contains('\n'), "{error}\n{text}");
        }
    }
}
