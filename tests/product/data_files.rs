//! Data files as people save them, times as programs write them, and CSV for spreadsheets.

use serde_json::{Value, json};

use crate::sandbox::{Ended, Sandbox};

const COPY: &str = "{name: copy, sources: {rows: {topic: rows}}, flows: {all: {from: rows, to: copied}}}";
const DECIMAL: &str = r#"{"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 3}"#;

/// Runs `topology` over one file, whose `name` may be followed by flags.
fn tried(sandbox: &Sandbox, topology: &str, name: &str, content: impl AsRef<[u8]>) -> Ended {
    sandbox.write("t.yaml", topology);
    sandbox.write(name.split(' ').next().unwrap(), content);
    sandbox.run(&format!("try t.yaml --values --input {name}"))
}

fn copied(name: &str, content: impl AsRef<[u8]>) -> Ended {
    tried(&Sandbox::new(), COPY, name, content)
}

/// Copies a file through an Avro record of a string `label` and a `cell` of the type `kind`.
fn typed(kind: &str, name: &str, content: &str) -> Ended {
    let sandbox = Sandbox::new();
    let fields = format!(r#"[{{"name": "label", "type": "string"}}, {{"name": "cell", "type": {kind}}}]"#);
    sandbox.write("row.avsc", format!(r#"{{"type": "record", "name": "Row", "fields": {fields}}}"#));
    tried(&sandbox, &COPY.replace("topic: rows", "topic: rows, format: {avro: {schema: row.avsc}}"), name, content)
}

#[track_caller]
fn cells(ended: Ended) -> Value {
    ended.json_lines().iter().map(|row| row["cell"].clone()).collect()
}

#[test]
fn a_decimal_comma_is_read_with_its_flag_and_never_guessed() {
    let table = "label;cell\n1.250;1.250\nb;30,50\nc;-1.234.567,5\nd;1\u{a0}250,25\n";
    let rows = typed(DECIMAL, "a.csv --decimal-comma", table).json_lines();
    assert_eq!(
        Value::from_iter(rows.iter().map(|row| row["cell"].clone())),
        json!([1250.0, 30.5, -1234567.5, 1250.25])
    );
    assert_eq!(rows[0]["label"], "1.250");
    assert_eq!(cells(typed("\"long\"", "a.csv --decimal-comma", "label;cell\na;1.000\n")), json!([1000]));
    assert_eq!(cells(typed(DECIMAL, "a.json --decimal-comma", r#"{"label": "a", "cell": "30,50"}"#)), json!([30.5]));
    typed(DECIMAL, "a.csv --decimal-comma", "label;cell\na;30.50\n").fails(1, "a.csv:2").fails(1, "decimal point");

    for kind in [DECIMAL, "\"double\"", "\"int\"", r#"["null", "float"]"#] {
        for table in ["label;cell\na;1.250\n", "label;cell\na;30,50\n", "label,cell\na,\"1,250\"\n"] {
            typed(kind, "a.csv", table).fails(1, "a.csv:2").fails(1, "--decimal-comma");
        }
    }
    for (name, table, expected) in [
        ("a.csv", "label,cell\na,1.250\nb,\"1,250.5\"\n", json!([1.25, 1250.5])),
        ("a.csv", "label;cell\na;1.250\nb;30.5\n", json!([1.25, 30.5])),
        ("a.csv --decimal-point", "label;cell\na;1.250\nb;1,250\n", json!([1.25, 1250.0])),
    ] {
        assert_eq!(cells(typed(DECIMAL, name, table)), expected, "{table}");
    }
}

#[test]
fn with_no_schema_a_decimal_comma_makes_numbers_plain() {
    let table = "price;code;host\n1.250;007;10.0.0.1\n30,50;+33;192.168.100.200\n2;8;10.0.0.2\n";
    let rows = copied("a.csv --decimal-comma", table).json_lines();
    assert_eq!(rows[0], json!({"price": "1250", "code": "007", "host": "10.0.0.1"}));
    assert_eq!(rows[1], json!({"price": "30.50", "code": "+33", "host": "192.168.100.200"}));
    let unflagged = copied("a.csv", table).fails(0, "a.csv:2: `1.250` stays text").fails(0, "--decimal-comma");
    assert_eq!(unflagged.json_lines()[1]["price"], "30,50");
}

#[test]
fn a_decimal_comma_leaves_addresses_and_versions_alone() {
    let table = "host;version;price\n192.168.100.200;2.100;1,5\n192.168.178.101;1.10;1.250\n10.100.100.100;3.200;2\n";
    let rows = copied("a.csv --decimal-comma", table).fails(0, "a.csv:3: `1.10` is no number").json_lines();
    assert_eq!(rows[0], json!({"host": "192.168.100.200", "version": "2.100", "price": "1.5"}));
}

#[test]
fn a_typed_cell_is_read_as_databases_and_spreadsheets_write_it() {
    let time = r#"{"type": "int", "logicalType": "time-millis"}"#;
    let day = r#"{"type": "int", "logicalType": "date"}"#;
    for (kind, column, expected) in [
        ("\"int\"", "007 +5 -03 1.0 (12) \u{2212}4 1E+03", json!([7, 5, -3, 1, -12, -4, 1000])),
        ("\"double\"", ".5 5. 00.25", json!([0.5, 5.0, 0.25])),
        ("\"boolean\"", "t F 1 0 Yes n 1.0", json!([true, false, true, false, true, false, true])),
        (r#"["boolean", "long"]"#, "1 t", json!([1, true])),
        (time, "08:30:00 8:30 23:59:59.250 12:05am", json!(["30600s", "30600s", "86399.25s", "300s"])),
        (day, "2025/03/01 01.03.2025 1-Mar-2025", Value::from(vec!["2025-03-01T00:00:00Z"; 3])),
        (
            r#"{"type": "enum", "name": "E", "symbols": ["PAID", "ON_HOLD"]}"#,
            "paid On-hold",
            json!(["PAID", "ON_HOLD"]),
        ),
    ] {
        let rows: String = column.split(' ').map(|cell| format!("a,{cell}\n")).collect();
        assert_eq!(cells(typed(kind, "a.csv", &format!("Label,CELL\n{rows}"))), expected, "{kind}");
    }
    typed("\"boolean\"", "a.csv", "label,cell\na,2\n").fails(1, "expected a boolean, not the text \"2\"");
    typed(day, "a.csv", "label,cell\na,01/03/2025\n").fails(1, "the day could be first or the month");
    typed(day, "a.json", r#"{"label": "a", "cell": 20250301}"#).fails(1, "write it like 2025-03-01");
}

#[test]
fn numbers_are_read_as_python_writes_them() {
    let sandbox = Sandbox::new();
    sandbox.write("N.AVSC", r#"{"type": "array", "items": "double"}"#);
    sandbox.write("a.jsonl", "[NaN, \"-inf\"]\n");
    sandbox.run("produce n a.jsonl --value-format N.AVSC").ok();
    assert_eq!(sandbox.run("consume n --values --value-format N.AVSC").json_lines(), [json!(["NaN", "-Infinity"])]);
    assert_eq!(sandbox.run("eval int('7.0')").ok(), "7\n");
}

#[test]
fn protobuf_fields_and_whole_keys_take_such_cells_too() {
    let sandbox = Sandbox::new();
    let imports = "import 'google/type/timeofday.proto'; import 'google/type/decimal.proto';";
    let fields = "int32 shop_id = 1; bool open = 2; google.type.TimeOfDay at = 3; google.type.Decimal rent = 4;";
    sandbox.write("shop.proto", format!("syntax = 'proto3'; {imports} message Shop {{ {fields} }}"));
    sandbox.write("a.csv", "Shop ID;open;at;rent\n007;t;08:30;1.250,5\n");
    sandbox.run("produce shops a.csv --value-format shop.proto --decimal-comma").ok();
    let at = json!({"hours": 8, "minutes": 30, "seconds": 0, "nanos": 0});
    let shops = sandbox.run("consume shops --values --value-format shop.proto").json_lines();
    assert_eq!(shops, [json!({"shop_id": 7, "open": true, "at": at, "rent": 1250.5})]);

    sandbox.feed("produce ids --format csv --key value.id --key-format long", "id\n1.0\n007\n2.00\n").ok();
    let records = sandbox.run("consume ids --key-format long").json_lines();
    assert_eq!(Vec::from_iter(records.iter().map(|record| &record["key"])), ["1", "7", "2"]);
    let keyed = COPY.replace("to: copied", "steps: [key_by: value.id], to: {topic: copied, key_format: int}");
    tried(&sandbox, &keyed, "a.csv", "id\n1.0\n").ok();
}

#[test]
fn a_title_or_a_total_is_never_taken_for_data_in_silence() {
    let stock = "item,depot\nbolt,north\nnut,south\n";
    copied("a.csv", format!("Stock list, March\n{stock}")).fails(1, "a.csv:1").fails(1, "--skip-lines 1");
    copied("a.csv", format!("Stock list; March\n{}", stock.replace(',', ";"))).fails(1, "a.csv:1");
    copied("a.csv", format!("Stock, March\n{stock}")).fails(0, "a.csv:1: `Stock, March` was read as the header");
    copied("a.csv", "Stock,March\nitem,count\nbolt,40\n").fails(0, "if line 1 is a title");

    let counts = "id,item,count\n1,bolt,40\n2,nut,75\n";
    for last in [",Total,115", ",,115", "Sum:,,115", "Grand Total,all,116", ",Summe,115", "Made by hand,,"] {
        copied("a.csv", format!("{counts}{last}\n")).fails(0, "a.csv:4: ");
    }
    copied("a.csv", format!("{counts},North subtotal,115\n3,pin,1\n")).fails(0, "a.csv:4: this row looks like a total");
    copied("a.csv", "item,count\nbolt,40\nnut,75\npin,5\nAll,120\n").fails(0, "a.csv:5: the last row looks like");
    copied("a.csv", "item,count\nbolt,40\nnut,75\nAll,115\n").fails(0, "a.csv:4: the last row looks like");
    for clean in [stock, "id, item\n1,bolt\n2,nut\n3,pin\n", "first name, city\nAl, Lyon\nBo, Nice\n"] {
        assert_eq!(copied("a.csv", clean).stderr, "", "{clean}");
    }
}

#[test]
fn what_is_in_quotes_is_kept_as_it_is() {
    for end in ["\n", "\r\n", "\r"] {
        let table = format!("id,\" net \"{end}1,\"a\r\nb\rc\nd\"{end}2,\"\r\"{end}");
        let expected = [json!({"id": "1", " net ": "a\r\nb\rc\nd"}), json!({"id": "2", " net ": "\r"})];
        assert_eq!(copied("a.csv", table).json_lines(), expected, "{end:?}");
    }
    copied("a.csv", "a,b\r1,\"x\ry\"\r2\r").fails(1, "a.csv:4: this row has 1 cell");
}

#[test]
fn an_encoding_is_marked_or_declared_and_never_guessed() {
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for (name, text) in [("a.log", "Насос остановлен\n"), ("a.csv", "id\n7\n"), ("a.json", "{\"id\": 7}\n")]
    {
        let read = |flags: &str, bytes: Vec<u8>| {
            let sandbox = Sandbox::new();
            sandbox.write(name, bytes);
            (sandbox.run(&format!("produce rows {name}{flags}")), sandbox.run("consume rows --values").stdout)
        };
        let clean = read("", text.into()).1;
        read("", utf16(text)).0.fails(1, &format!("{name}:1: this line holds a NUL")).fails(1, "--encoding utf-16le");
        assert_eq!(read(" --encoding utf-16le", utf16(text)).1, clean);
        assert_eq!(read(" --encoding windows-1252", utf16(&format!("\u{feff}{text}"))).1, clean);
    }
    let sandbox = Sandbox::new();
    sandbox.write("t.yaml", utf16(COPY));
    sandbox.run("validate t.yaml").fails(1, "t.yaml:1:2: this holds a NUL");
    for marked in [utf16("\u{feff}secret\r\n"), "\u{feff}secret\n".into()] {
        sandbox.write("token", marked);
        anabranch::http::Token::from_file(sandbox.path().join("token")).unwrap();
    }
}

#[test]
fn csv_for_a_spreadsheet_has_a_header_and_no_formulas() {
    let sandbox = Sandbox::new();
    let records = r#"{"key": "=k", "time": 1500, "value": {"name": "=1+1", "total": -1.50, "key": "007"}}
        {"time": 0, "value": {"@tags": ["a", "b"], "name": "a;\"b\"\n", "total": null}, "headers": {"h": "1"}}
        {"time": 0, "value": "-x", "value_encoding": "text"}"#;
    sandbox.feed("produce rows --records", records).ok();
    let expected = r#"topic,partition,offset,time,key,name,total,value.key,'@tags,headers,value
rows,0,0,1970-01-01T00:00:01.5Z,'=k,'=1+1,-1.50,'007,,,
rows,0,1,1970-01-01T00:00:00Z,,"a;""b""
",,,"[""a"", ""b""]","{""h"":""1""}",
rows,0,2,1970-01-01T00:00:00Z,,,,,,,'-x
"#;
    assert_eq!(sandbox.run("consume rows --csv").ok(), expected);
    assert_eq!(sandbox.run("consume rows --csv --values --follow --max 1").ok(), "name,total,key\n'=1+1,-1.50,'007\n");
    assert_eq!(copied("a.csv --csv", "city\n+Orléans\n\"\"\n").ok(), "\u{feff}city\n'+Orléans\n\"\"\n");

    // Programs read a CSV topic, so it keeps its bytes.
    sandbox.feed("produce table --value-format {csv:\t{columns:\t[a]}}", r#"{"a": "=1+1"}"#).ok();
    assert_eq!(sandbox.run("consume table --values").ok(), "=1+1\n");
}

#[test]
fn test_try_and_run_see_the_same_keys() {
    let csv = "{csv: {columns: [a, b]}}";
    for (format, wire, seen) in
        [("json", "\"c2\"", "c2"), ("json", "\"1.0\"", "1.0"), (csv, "x,y", r#"{"a":"x","b":"y"}"#)]
    {
        let sandbox = Sandbox::new();
        let key = if format == "json" { wire } else { seen };
        let source = format!("{{rows: {{topic: rows, key_format: {format}}}}}");
        let test = format!("{{name: t, input: [{{key: '{key}', value: 1}}], expect: {{seen: [value: '{seen}']}}}}");
        let flow = "{all: {from: rows, steps: [map: key], to: seen}}";
        sandbox.write("topologies/t.yaml", format!("{{name: t, sources: {source}, flows: {flow}, tests: [{test}]}}"));
        sandbox.feed("produce rows --records", json!({"key": wire, "value": 1}).to_string()).ok();
        sandbox.run("run --until-idle --listen 127.0.0.1:0").ok();
        assert_eq!(sandbox.run("consume seen --values").json_lines(), [seen]);
        let records = sandbox.run("consume rows").ok();
        assert_eq!(sandbox.feed("try topologies/t.yaml --input - --records --values", records).json_lines(), [seen]);
        sandbox.run("test").ok();
    }
}

/// The event time of a record whose `time` is `value`.
fn event_time(options: &str, values: &[Value]) -> Ended {
    let topology = COPY.replace("topic: rows", &format!("topic: rows, time: value{options}"));
    let lines = Vec::from_iter(values.iter().map(Value::to_string)).join("\n");
    tried(&Sandbox::new(), &topology.replace("to: ", "steps: [map: timestamp], to: "), "a.jsonl", lines)
}

#[test]
fn a_time_is_read_in_every_common_form() {
    let forms = [
        "2025-03-01T10:15Z",
        "2025-03-01 10:15",
        "2025-03-01 10:15:00,000",
        "2025-03-01 10:15:00 UTC",
        "2025-03-01 11:15:00 +0100",
        "2025-03-01 11:15:00.000 +0100 CET",
        "2025-03-01 05:15:00 EST",
        "2025-03-01 12:15 GMT+2",
        "2025-03-01T11:15:00+01:00[Europe/Paris]",
        "2025-03-01T11:15[Europe/Paris]",
        "2025-03-01 11:15:00 Europe/Paris",
        "20250301T101500Z",
        "2025/03/01 10:15:00 AM",
        "Sat, 01 Mar 2025 10:15:00 GMT",
        "March 1, 2025 10:15",
        "1740824100000",
    ];
    assert_eq!(event_time("", &forms.map(Value::from)).json_lines(), ["2025-03-01T10:15:00Z"; 16]);
    assert_eq!(event_time(", time_unit: s", &["1740824100.25".into()]).json_lines(), ["2025-03-01T10:15:00.250Z"]);
    assert_eq!(event_time(", time_unit: ms", &[20250301.into()]).json_lines(), ["1970-01-01T05:37:30.301Z"]);
}

#[test]
fn a_time_that_could_be_two_is_refused_with_the_cause() {
    for (value, cause) in [
        (json!("2025-03-01 10:15:00 IST"), "the zone IST could be India"),
        (json!("2025-03-01 10:15:00 XYZ"), "\"XYZ\" is unknown"),
        (json!("01/03/2025 10:15"), "the day could be first"),
        (json!("2025-03-01-10"), "not an RFC 3339 time"),
        (json!("1740824100"), "probably to `s`"),
        (json!("45717"), "time_unit"),
        (json!("20250301"), "looks like a date"),
        (json!(20250301), "looks like a date"),
        (json!(20250301101500_i64), "looks like a date"),
    ] {
        event_time("", &[value]).fails(1, cause);
    }
    let sandbox = Sandbox::new();
    sandbox.write("t.yaml", COPY.replace("topic: rows", "topic: rows, start: 20250301"));
    sandbox.run("validate t.yaml").fails(1, "2025-03-01T");
}

#[test]
fn parse_time_reads_any_zone_and_keeps_the_fraction_of_epoch_seconds() {
    let sandbox = Sandbox::new();
    let eval = |expression: &str| Ended::of(&mut sandbox.command(&["eval", expression]));
    for (arguments, expected) in [
        ("'2025-03-01 10:15Z', '%F %R%z'", "2025-03-01T10:15:00Z"),
        ("'2025-03-01 10:15+02:00', '%F %R%z'", "2025-03-01T08:15:00Z"),
        ("'2025-03-01 10:15 -0230', '%F %R %:z'", "2025-03-01T12:45:00Z"),
        ("'Sat Mar  1 10:15:00 UTC 2025', '%a %b %e %T %Z %Y', 'Asia/Tokyo'", "2025-03-01T10:15:00Z"),
        ("'2025-03-01 10:15 GMT+0100 (CET)', '%F %R %Z%z (%Z)'", "2025-03-01T09:15:00Z"),
        ("'2025-03-01 10:15 IST', '%F %R %Z', 'Asia/Kolkata'", "2025-03-01T04:45:00Z"),
        ("'2025-11-02 01:30 CST', '%F %R %Z', 'America/Chicago'", "2025-11-02T07:30:00Z"),
        ("'2025-03-01 %z', '%F %%z'", "2025-03-01T00:00:00Z"),
        ("'1740824100.250', '%s.%f'", "2025-03-01T10:15:00.250Z"),
        ("'-0.5', '%s%.f'", "1969-12-31T23:59:59.500Z"),
    ] {
        assert_eq!(eval(&format!("parse_time({arguments})")).json_lines(), [expected], "{arguments}");
    }
    eval("parse_time('2025-03-01 10:15 CST', '%F %R %Z')").fails(1, "the zone CST could be");
    assert_eq!(eval("timestamp('1740824100250')").json_lines(), ["2025-03-01T10:15:00.250Z"]);
}
