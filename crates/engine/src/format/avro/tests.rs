use std::sync::Arc;

use crate::format::samples::{avro, check_damage, hex, read, written};
use crate::format::{Codec, Coercion, Decoder, Projection};
use crate::record::{Encoding, Value};

const ORDER: &str = r#"{"type": "record", "name": "Order", "namespace": "shop", "fields": [
    {"name": "id", "type": "long"},
    {"name": "note", "type": ["null", "string"]},
    {"name": "state", "type": {"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]}, "default": "NEW"},
    {"name": "lines", "type": {"type": "array", "items": {"type": "record", "name": "Line", "fields": [
        {"name": "price", "type": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}},
        {"name": "count", "type": "int", "default": 1}]}}},
    {"name": "tags", "type": {"type": "map", "values": ["boolean", "double", "shop.State"]}, "default": {}},
    {"name": "mark", "type": {"type": "fixed", "name": "Mark", "size": 2}, "default": "\u00ff\u0000"},
    {"name": "next", "type": ["null", "Order"], "default": null}]}"#;

const FULL: &str = concat!(
    r#"{"id":-7,"note":"é","state":"PAID","lines":[{"price":-1.50,"count":2}],"tags":{"a":true,"b":0.5,"c":"NEW"},"#,
    r#""mark":"AQI=","next":{"id":1,"note":null,"state":"NEW","lines":[],"tags":{},"mark":"/wA=","next":null}}"#
);

#[test]
fn each_type_has_the_bytes_of_the_specification_and_the_matching_value() {
    let logical = |kind: &str, name: &str| format!(r#"{{"type": "{kind}", "logicalType": "{name}"}}"#);
    let decimal = |kind: &str| format!(r#"{{"type": {kind}, "logicalType": "decimal", "precision": 50, "scale": 2}}"#);
    let uuid = r#"{"type": "fixed", "name": "U", "size": 16, "logicalType": "uuid"}"#;
    for (schema, json, bytes, kind) in [
        (r#""long""#.into(), "-64", "7f", "int"),
        (r#""long""#.into(), "-9223372036854775808", "ffffffffffffffffff01", "int"),
        (r#""string""#.into(), r#""foo""#, "06666f6f", "string"),
        (r#""float""#.into(), "0.1", "cdcccc3d", "double"),
        (r#"{"type": "array", "items": "long"}"#.into(), "[3,27]", "04063600", "list"),
        (r#"["null", "string"]"#.into(), r#""a""#, "020261", "string"),
        (r#"["double", "int"]"#.into(), "1", "0202", "int"),
        (logical("int", "date"), r#""1969-12-31T00:00:00Z""#, "01", "timestamp"),
        (logical("long", "timestamp-millis"), r#""1970-01-01T00:00:00.001Z""#, "02", "timestamp"),
        (logical("long", "local-timestamp-micros"), r#""1970-01-01T00:00:00.000001Z""#, "02", "timestamp"),
        (logical("long", "timestamp-millis"), "9223372036854775807", "feffffffffffffffff01", "int"),
        (logical("int", "time-millis"), r#""1.5s""#, "b817", "duration"),
        (logical("long", "unheard-of"), "1", "02", "int"),
        (decimal(r#""bytes""#), "1.28", "040080", "decimal"),
        (decimal(r#""bytes""#), "-1.28", "0280", "decimal"),
        (decimal(r#""bytes""#), "0.00", "0200", "decimal"),
        (decimal(r#""fixed", "name": "D", "size": 20"#), "-0.01", &"ff".repeat(20), "decimal"),
        (
            decimal(r#""bytes""#),
            "-3402823669209384634633746074317682114.56",
            &format!("22ff{}", "00".repeat(16)),
            "decimal",
        ),
        (uuid.into(), r#""abababab-abab-abab-abab-abababababab""#, &"ab".repeat(16), "string"),
    ] {
        let codec = avro(&schema);
        assert_eq!(written(&codec, json), Ok(hex(bytes)), "{schema}");
        let value = codec.to_value(&hex(bytes)).unwrap();
        assert_eq!((value.to_string().as_str(), value.type_name()), (json, kind));
    }
}

#[test]
fn a_record_is_read_back_and_what_it_lacks_is_a_default_or_null() {
    let codec = avro(ORDER);
    assert_eq!(read(&codec, &written(&codec, FULL).unwrap()).unwrap(), FULL);
    assert_eq!(
        read(&codec, &written(&codec, r#"{"lines": [{"price": 3}], "id": 1.0}"#).unwrap()).unwrap(),
        r#"{"id":1,"note":null,"state":"NEW","lines":[{"price":3.00,"count":1}],"tags":{},"mark":"/wA=","next":null}"#
    );
}

#[test]
fn blocks_may_come_with_their_size() {
    assert_eq!(read(&avro(r#"{"type": "array", "items": "int"}"#), &hex("03040204020600")).unwrap(), "[1,2,3]");
}

#[test]
fn a_value_that_does_not_fit_names_the_field() {
    for (json, field, cause) in [
        (r#"{"lines": []}"#, "id", "it is missing"),
        (r#"{"id": "7", "lines": []}"#, "id", "expected long, not string"),
        (r#"{"id": 1.5, "lines": []}"#, "id", "not a whole one"),
        (r#"{"id": 1, "lines": [], "extra": 1}"#, "extra", "no such field"),
        (r#"{"id": 1, "lines": [], "note": 1}"#, "note", "expected a string, not int"),
        (r#"{"id": 1, "lines": [], "state": "LOST"}"#, "state", "one of NEW, PAID"),
        (r#"{"id": 1, "lines": [{"price": 1}, {"price": 0.125}]}"#, "lines[1].price", "round(x, 2)"),
        (r#"{"id": 1, "lines": [{"price": 1e7}]}"#, "lines[0].price", "more than 9 digits"),
        (r#"{"id": 1, "lines": [{"price": 1, "count": 2147483648}]}"#, "lines[0].count", "range of int"),
        (r#"{"id": 1, "lines": [], "next": {"id": 2, "lines": [], "mark": "AA=="}}"#, "next.mark", "expected 2 bytes"),
    ] {
        let error = written(&avro(ORDER), json).unwrap_err();
        assert!(error.starts_with(&format!("field `{field}` does not fit")) && error.contains(cause), "{error}");
    }
}

#[test]
fn damage_never_panics_and_a_projection_never_changes_a_result() {
    let codec: Arc<dyn Codec> = Arc::new(avro(ORDER));
    let bytes = written(&*codec, FULL).unwrap();
    check_damage(&codec, &bytes, &["id", "note", "state", "lines", "tags", "mark", "next", "absent"]);
    assert!((0..bytes.len()).all(|length| codec.to_value(&bytes[..length]).is_err()));
    assert_eq!(read(&*codec, &bytes[..4]).unwrap_err(), "invalid Avro in field `note`: the record ends too soon");
}

/// Each level doubles the values that no bytes at all stand for.
fn doubling() -> String {
    (0..40).fold(r#"{"type": "record", "name": "R0", "fields": []}"#.to_owned(), |inner, at| {
        let first = format!(r#"{{"name": "a", "type": {inner}, "default": {{}}}}"#);
        let second = format!(r#"{{"name": "b", "type": "R{at}", "default": {{}}}}"#);
        format!(r#"{{"type": "record", "name": "R{}", "fields": [{first}, {second}]}}"#, at + 1)
    })
}

#[test]
fn defaults_cannot_claim_more_than_the_limits() {
    assert!(written(&avro(&doubling()), "{}").unwrap_err().contains("limit of 16 MiB"));
}

#[test]
fn a_few_bytes_cannot_claim_more_than_the_limits() {
    let nulls = r#"{"type": "array", "items": "null"}"#;
    let endless = r#"{"type": "record", "name": "R", "fields": [{"name": "r", "type": "R"}]}"#;
    for (schema, bytes, cause) in [
        (nulls, "feffffffffffffff7f00".to_owned(), "limit of 16 MiB"),
        (nulls, "808008".repeat(100) + "00", "limit of 16 MiB"),
        (r#""bytes""#, "feffffffffffffff7f".to_owned(), "ends too soon"),
        (endless, String::new(), "limit of 128 levels"),
        (&doubling(), String::new(), "limit of 16 MiB"),
    ] {
        for projection in [Projection::default(), Projection::whole()] {
            let error = Decoder::new(Arc::new(avro(schema)), &projection).decode(Some(&hex(&bytes))).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
    assert!(matches!(avro(nulls).to_value(&hex("80800800")), Ok(Value::List(items)) if items.len() == 65_536));
}

#[test]
fn an_alias_stands_in_for_a_field_and_hides_none() {
    let codec = avro(
        r#"{"type": "record", "name": "R", "fields": [
            {"name": "new", "aliases": ["old"], "type": "int", "default": 0},
            {"name": "a", "aliases": ["b"], "type": "int", "default": 0}, {"name": "b", "type": "int", "default": 0}]}"#,
    );
    assert_eq!(written(&codec, r#"{"old": 2, "b": 1}"#), Ok(hex("04 00 02")));
    assert!(written(&codec, r#"{"new": 1, "old": 2}"#).unwrap_err().starts_with("field `old`"));
    assert!(written(&codec, r#"{"b": 1, "x": 2}"#).unwrap_err().starts_with("field `x`"));
}

#[test]
fn a_union_keeps_the_type_of_a_number() {
    for (schema, json, bytes) in [
        (r#"["int", "float"]"#, "2.0", "02 00000040"),
        (r#"["float", "int"]"#, "2", "02 04"),
        (r#"["float", "double"]"#, "2.0", "02 0000000000000040"),
        (r#"["int", "float"]"#, "16777217.0", "00 82808010"),
    ] {
        assert_eq!(written(&avro(schema), json), Ok(hex(bytes)), "{json} as {schema}");
    }
}

#[test]
fn a_default_takes_the_first_branch_that_fits() {
    for (kind, default, bytes) in [
        (r#"["double", "long"]"#, "0", "00 0000000000000000"),
        (r#"["bytes", "string"]"#, r#""a""#, "00 0261"),
        (r#"["null", "int", "string"]"#, r#""""#, "04 00"),
        (r#"["int", "string"]"#, r#""1""#, "02 0231"),
    ] {
        let field = format!(r#"{{"name": "a", "type": {kind}, "default": {default}}}"#);
        let codec = avro(&format!(r#"{{"type": "record", "name": "R", "fields": [{field}]}}"#));
        for coercion in [Coercion::Strict, Coercion::Cells(crate::format::Notation::Usual)] {
            let mut out = Vec::new();
            codec.payload().write(&Value::Map(Vec::new().into()), coercion, &mut out).unwrap();
            assert_eq!(out, hex(bytes), "{field}");
        }
    }
}
