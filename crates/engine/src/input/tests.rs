use std::io::{self, Read, Write};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const LINES: &str = "{\"id\": 1.50, \"city\":\"Orléans\"}\n{\"id\":228930314431312345678,\"city\":\"東京 \\\" 🗼\"}\n";
const TABLE: &str = "id,city,note\n1,Orléans,\"a, \"\"b\"\"\nc\"\n2,東京,\n";
const ROWS: [&str; 2] =
    [r#"{"id":"1","city":"Orléans","note":"a, \"b\"\nc"}"#, r#"{"id":"2","city":"東京","note":""}"#];

fn read_with(file: &str, bytes: &[u8], options: &ReadOptions) -> Result<Vec<InputRecord>, String> {
    Reader::new(file, bytes, options).and_then(Iterator::collect).map_err(|error| error.to_string())
}

fn texts(records: Vec<InputRecord>) -> Vec<String> {
    records.into_iter().map(|record| String::from_utf8(record.value.unwrap()).unwrap()).collect()
}

fn values(file: &str, bytes: impl AsRef<[u8]>) -> Vec<String> {
    texts(read_with(file, bytes.as_ref(), &ReadOptions::default()).unwrap())
}

#[track_caller]
fn assert_refused(file: &str, bytes: impl AsRef<[u8]>, place: &str, cause: &str) {
    let error = read_with(file, bytes.as_ref(), &ReadOptions::default()).unwrap_err();
    assert!(error.starts_with(&format!("{file}{place}: ")) && error.contains(cause), "{error}");
}

fn warnings(text: &str) -> Vec<String> {
    let mut reader = Reader::new("t.csv", text.as_bytes(), &ReadOptions::default()).unwrap();
    assert!(reader.by_ref().all(|record| record.is_ok()));
    reader.take_warnings().iter().map(ToString::to_string).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// The same text as different programs save it.
fn saved_forms(text: &str) -> Vec<(&'static str, Vec<u8>)> {
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
    let marked = format!("\u{feff}{text}");
    let (head, tail) = text.as_bytes().split_at(text.len() / 2);
    vec![
        ("byte-order mark", marked.clone().into()),
        ("UTF-16 LE", utf16(&marked.replace('\n', "\r\n"), u16::to_le_bytes)),
        ("UTF-16 BE", utf16(&marked, u16::to_be_bytes)),
        ("CRLF", text.replace('\n', "\r\n").into()),
        ("CRCRLF", text.replace('\n', "\r\r\n").into()),
        ("CR", text.replace('\n', "\r").into()),
        ("blank lines", format!("\n  \n{text}\n\n").into()),
        ("no final newline", text.trim_end().into()),
        ("gzip", gzip(text.as_bytes())),
        ("joined gzip", [gzip(head), gzip(tail)].concat()),
        ("zstd", zstd::encode_all(text.as_bytes(), 1).unwrap()),
    ]
}

#[test]
fn every_saved_form_gives_the_records_of_the_clean_file() {
    let lines: Vec<_> = LINES.lines().collect();
    for (file, text, expected) in [("a.jsonl", LINES, &lines[..]), ("a.LOG.gz", LINES, &lines), ("a.csv", TABLE, &ROWS)]
    {
        assert_eq!(values(file, text), expected);
        for (form, bytes) in saved_forms(text) {
            // A line end inside quotes is kept, and so is that of the form.
            let unified =
                |value: &String| value.replace("\\r\\r\\n", "\\n").replace("\\r\\n", "\\n").replace("\\r", "\\n");
            assert_eq!(Vec::from_iter(values(file, bytes).iter().map(unified)), expected, "{file}, {form}");
        }
        assert!(values(file, "").is_empty());
    }
}

#[test]
fn json_is_cut_into_values_however_it_is_laid_out() {
    let expected = [r#"{"a":[1.50,"x y"]}"#, r#"{"b":"\\"}"#];
    let pretty = "{\n  \"a\": [\n 1.50, \"x y\"]\n}";
    for file in ["a.json", "a.jsonl", "-"] {
        assert_eq!(values(file, format!("{pretty}\n{}", expected[1])), expected);
        assert_eq!(values(file, format!("[\n{pretty} ,\n{}\n]\n", expected[1])), expected);
        assert_eq!(values(file, expected.join("\u{feff}")), expected);
    }
    assert_eq!(values("a.json", "[1,\"two\",[3],]"), ["1", "\"two\"", "[3]"]);
    assert_eq!(values("a.jsonl", "[1,2]\n[3]\n4"), ["[1,2]", "[3]", "4"]);
    assert!(values("a.json", " [ ] ").is_empty());
    assert_eq!(read_with("a.jsonl", b"null", &ReadOptions::default()).unwrap(), [InputRecord::default()]);
}

#[test]
fn bad_json_names_its_line_and_cause() {
    assert_refused("a.jsonl", "{}\n\n{\"a\": None}\n", ":3", "true, false and null");
    assert_refused("a.jsonl", "{}\n{\"a\": 1\n{\"a\": 2}\n", ":3", "starts on line 2");
    assert_refused("a.jsonl", "{}\n{\"a\": \"b", ":2", "cut off");
    assert_refused("a.jsonl", "{},\n{}", ":1", "remove the comma");
    assert_refused("a.jsonl", "// note\n{}", ":1", "no comments");
    assert_refused("a.jsonl", "[{\"a\":1},{\"a\":2}]\n", ":1", "holds one array");
    assert_refused("a.json", "[{},\n{}\n", ":3", "cut off");
    assert_refused("a.json", "[1,2]\n[3,4]\n", ":2", "--format jsonl");
    assert_refused("a.json", "[1\n2]", ":2", "expected `,` or `]`");
    assert_refused("a", "404 500\n", ":1", "is not JSON");
    assert_refused("a", "id,city\n", ":1", "--format csv");
    assert_refused("a", "[".repeat(100_000), ":1", "recursion");
}

#[test]
fn what_is_not_utf_8_text_is_named() {
    let latin = b"city\nLyon\nOrl\xe9ans\n";
    assert_refused("a.csv", latin, ":3", "--encoding");
    let options = ReadOptions { encoding: "latin1".parse().ok(), ..ReadOptions::default() };
    assert_eq!(texts(read_with("a.txt", latin, &options).unwrap())[2], "Orléans");
    assert_refused("a.csv", b"PK\x03\x04\x14\0", "", "Excel");
    let packed = gzip(LINES.repeat(100).as_bytes());
    let error = read_with("a.jsonl", &packed[..packed.len() - 9], &ReadOptions::default()).unwrap_err();
    assert!(error.contains("cut off"), "{error}");
}

#[test]
fn tables_are_read_in_every_dialect() {
    let expected = [r#"{"name":"a","price":"1,5"}"#, r#"{"name":" b ","price":"2"}"#];
    for text in [
        "name,price\na,\"1,5\"\n\" b \",2\n",
        "name;price\na;1,5\n\" b \";2\n",
        "name\tprice\na\t1,5\n\" b \"\t2\n",
        "sep=|\nname|price\na|1,5\n\" b \"|2\n",
        "name , price\na, \"1,5\"\n\n\" b \" , 2\n",
        "name;price;\na;1,5;\n\" b \";2;\n;;\n",
        "Prices\n\nname;price\na;1,5\n\" b \";2\n",
        "Prices;\n;\nname;price\na;1,5\n\" b \";2\n",
        "# Exported\n# by hand\nname;price\na;1,5\nname;price\n\" b \";2\n",
    ] {
        assert_eq!(values("a.csv", text), expected, "{text}");
    }
    assert_eq!(values("a.tsv", "a\tb,c\n\"x\" y\t5\",6\n"), [r#"{"a":"\"x\" y","b,c":"5\",6"}"#]);
    assert_eq!(values("a.csv", "name\n\"Doe, Jo\"\nAl\n"), [r#"{"name":"Doe, Jo"}"#, r#"{"name":"Al"}"#]);
    assert_eq!(values("a.csv", ",2024\n0,7\n"), [r#"{"_1":"0","2024":"7"}"#]);
}

#[test]
fn a_table_that_could_be_misread_is_refused() {
    assert_refused("a.csv", "a,b\n1,2\n3\n", ":3", "has 1 cell, but the header on line 1 has 2");
    assert_refused("a.csv", "a,b\n\"x\ny\",2\n1,2,3\n", ":4", "has 3 cells");
    assert_refused("a.csv", "a,b\n1,\"x\n2,y\n", ":2", "never closed");
    assert_refused("a.csv", "a,b\n1,\"x\n2,\"y\"\n", ":2", "does not close at the end of a cell");
    assert_refused("a.csv", "a,b,a\n1,2,3\n", ":1", "two columns are named `a`");
    assert_refused("a.csv", "a,,c\n1,2,3\n", ":2", "column 2 holds `2`");
    assert_refused("a.csv", "1,Lyon\n2,Nice\n", ":1", "--columns");
    assert_refused("a.csv", "name\nDoe, Jo\nRoe, Al\n", ":1", "--skip-lines 1");
    assert_refused("a.csv", "a,b;c\n1,2;3\n", ":1", "--delimiter");
    assert_refused("a.csv", "{\"a\":1}\n", ":1", "--format json");

    let columns = Some(vec!["a".to_owned(), "b".to_owned()]);
    let options = ReadOptions { skip_lines: 1, delimiter: Some(b';'), columns, ..ReadOptions::default() };
    assert_eq!(texts(read_with("-", b"Title\n1,2;3\n", &options).unwrap()), [r#"{"a":"1,2","b":"3"}"#]);
}

#[test]
fn a_first_row_that_could_be_a_title_or_the_header_is_refused() {
    for text in [
        "Countries, all regions\n\ncode,name\nFR,France\n",
        "# exported by hand, in March\ncode,name\nFR,France\n",
        "Customers\n\nemail\na@x.org\n",
        "tags\na|b|c\nd|e|f\n",
    ] {
        assert_refused("a.csv", text, ":1", "cannot tell whether");
    }
    for text in ["id,name\n\n1,a\n2,b\n", "# id,name\n1,a\n2,b\n", "k,v\n\na,b\n\nc,d\n", "\"# k\",v\na,b\nc,d\n"] {
        assert_eq!(values("a.csv", text).len(), 2, "{text}");
    }
    let unmarked: Vec<u8> = "фамилия,город\nИванов,Москва".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_refused("a.csv", unmarked, ":1", "--encoding utf-16le");
}

#[test]
fn a_header_is_never_a_record_and_a_quoted_empty_row_is_one() {
    assert_eq!(values("a.csv", ",a\n0,x\n,a\n0,y\n"), [r#"{"_1":"0","a":"x"}"#, r#"{"_1":"0","a":"y"}"#]);
    assert_eq!(values("a.csv", "note\nx\n\"\"\ny\n")[1], r#"{"note":""}"#);
    let options = ReadOptions { columns: Some(vec!["code".into(), "name".into()]), ..ReadOptions::default() };
    let read = |text: &str| read_with("a.csv", text.as_bytes(), &options).map(texts);
    assert_eq!(read("Code,Name\nFR,France\n").unwrap(), [r#"{"code":"FR","name":"France"}"#]);
    assert!(read("name,code\nFrance,FR\n").unwrap_err().contains("in another order than `code,name`"));
}

#[test]
fn skipped_and_doubtful_rows_get_a_warning() {
    assert!(warnings(TABLE).is_empty());
    assert_eq!(warnings("id,city\n"), ["t.csv: there are no records in it"]);
    assert!(warnings("Al,Lyon\nBo,Nice\nCy,Lyon\n")[0].starts_with("t.csv:1: this line was read as the header"));
    let found = warnings("Sales\nshop,day,sum\n-,-,EUR\na,Mon,1\nb,Tue,2\nTotal,,3\n");
    let expected = ["t.csv:1: skipped `Sales`", "t.csv:3: this row has words", "t.csv:6: this row looks like a total"];
    assert_eq!(found.len(), expected.len(), "{found:?}");
    assert!(found.iter().zip(expected).all(|(found, start)| found.starts_with(start)), "{found:?}");
}

#[test]
fn a_record_may_be_cut_anywhere_by_the_end_of_a_block() {
    let forms = [
        ("a.jsonl", "", "{\"é\":\"\\ud83d\\uddfc\"}\r\n-12.5e3\r\ntrue\r\n"),
        ("a.csv", "a,b\n", "\"é\"\"\r\n\" ,🗼\r\n"),
    ];
    for (file, header, tail) in forms {
        let expected = values(file, format!("{header}{tail}"));
        for inside in 0..=tail.len() {
            let padding = " ".repeat((64 << 10) - header.len() - inside);
            assert_eq!(values(file, format!("{header}{padding}{tail}")), expected, "{file}, cut after {inside}");
        }
    }
}

#[test]
fn endless_input_streams_and_an_endless_record_is_refused() {
    let endless = b"[1,2,".chain(io::repeat(b' ').take(1 << 17)).chain(&b"3,\""[..]).chain(io::repeat(b'x'));
    let records: Vec<_> = Reader::new("a.json", endless, &ReadOptions::default()).unwrap().collect();
    assert!(records[..3].iter().all(Result::is_ok));
    assert!(records[3].as_ref().unwrap_err().message.contains("limit of 16 MiB"));
    assert_eq!(records.len(), 4);
}

#[test]
fn keys_and_times_are_computed_from_the_value() {
    let read = |file: &str, text: &str, stamp: Stamp| -> Result<Vec<_>, InputError> {
        let reader = Reader::new(file, text.as_bytes(), &ReadOptions::default())?.stamped(stamp);
        reader.map(|record| record.map(|record| (record.key, record.time))).collect()
    };
    let stamp = || Stamp::default().with_key("value.id").unwrap().with_time("value.at", None).unwrap();
    let text = "{\"id\":7.0,\"at\":\"1970-01-01 00:00:01\"}\n{\"id\":null,\"at\":5}\n";
    assert_eq!(read("a.jsonl", text, stamp()).unwrap(), [(Some(b"7".to_vec()), Some(1000)), (None, Some(5))]);
    let missing = read("a.jsonl", &format!("{text}{{\"at\":1}}"), stamp()).unwrap_err();
    assert!(missing.line == Some(3) && missing.message.contains("id"), "{missing}");
    let of_text = Stamp::default().with_key("value + 'a'").unwrap().with_time("2", Some("s")).unwrap();
    assert_eq!(read("a.log", "GET /\n", of_text).unwrap(), [(Some(b"GET /a".to_vec()), Some(2000))]);
}

#[test]
fn records_written_by_hand_are_read_and_plain_values_are_refused() {
    let options = ReadOptions { records: true, ..ReadOptions::default() };
    let text = br#"{"key": 7.0, "value": "a", "time": "1970-01-01T00:00:01Z", "headers": {"h": 1, "h": null}}"#;
    let headers = vec![("h".to_owned(), Some(b"1".to_vec())), ("h".to_owned(), None)];
    let expected = InputRecord { key: Some(b"7".to_vec()), value: Some(b"\"a\"".to_vec()), time: Some(1000), headers };
    assert_eq!(read_with("a.txt", text, &options).unwrap(), [expected]);
    assert_eq!(texts(read_with("a", br#"{"value": 2, "value_exact": " 1"}"#, &options).unwrap()), ["2"]);
    for (text, cause) in
        [(r#"{"id": 1, "value": 2}"#, "unknown field `id`"), (r#"{"key": "a"}"#, "missing field `value`")]
    {
        assert!(read_with("a", text.as_bytes(), &options).unwrap_err().contains(cause));
    }
}

fn payload() -> impl Strategy<Value = Option<Vec<u8>>> {
    let tricky = [
        "",
        "null",
        " null",
        "a",
        "\"a\"",
        "1.50",
        " 1\n",
        "{\n\"a\": \" \"}",
        "{\"a\": 1}",
        "\"\\ud800\"",
        "\u{feff}1",
    ];
    let tricky = prop::sample::select(tricky.to_vec()).prop_map(Vec::from);
    prop::option::of(prop_oneof![tricky, prop::collection::vec(any::<u8>(), 0..6)])
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_printed_record_is_read_back_exactly(
        (key, value, time) in (payload(), payload(), any::<i64>()),
        headers in prop::collection::vec((prop::sample::select(vec!["a", "\"\n"]).prop_map(String::from), payload()), 0..3),
    ) {
        let record = OutputRecord { key, value, time, headers, ..OutputRecord::default() };
        let mut line = Vec::new();
        record.write_json(&mut line);
        prop_assert!(!line.contains(&b'\n'));
        let read = read_with("-", &line, &ReadOptions { records: true, ..ReadOptions::default() });
        let OutputRecord { key, value, time, headers, .. } = record;
        prop_assert_eq!(read, Ok(vec![InputRecord { key, value, time: Some(time), headers }]));
    }

    #[test]
    fn no_text_makes_a_reader_panic(
        pieces in prop::collection::vec(prop::sample::select(vec![
            "\"", ",", ";", "\t", "\n", "\r", " ", "[", "]", "{", "}", ":", "\\", "1", "é", "#", "\u{feff}", "\0", "sep=",
        ]), 0..24),
    ) {
        for file in ["a.json", "a.jsonl", "a.csv", "a.tsv"] {
            for record in read_with(file, pieces.concat().as_bytes(), &ReadOptions::default()).unwrap_or_default() {
                prop_assert!(json::is_json(&String::from_utf8(record.value.unwrap()).unwrap()));
            }
        }
    }
}
