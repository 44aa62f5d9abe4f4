use std::sync::Arc;

use super::Schema;
use crate::format::samples::{check_damage, hex, local, protobuf, read, written};
use crate::format::{Codec, LocalSchema};
use crate::record::{Encoding, SchemaFile, SchemaKind};
use anabranch_types::varint;

const ORDER: &str = "
    enum State { NEW = 0; PAID = 1; }
    message M {
      message Line { string sku = 1; repeated sint32 sizes = 2; }
      int64 id = 1;
      optional string note = 2;
      State state = 3;
      repeated Line lines = 4;
      map<int32, string> by_size = 5;
      oneof payment { string card = 6; Line voucher = 7; }
      google.protobuf.Timestamp placed_at = 20;
      google.protobuf.Struct extra = 21;
      M next = 22;
    }";

const EMPTY: &str = concat!(
    r#"{"id":0,"note":null,"state":"NEW","lines":[],"by_size":{},"card":null,"voucher":null,"placed_at":null,"#,
    r#""extra":null,"next":null}"#
);

fn full() -> String {
    let own = concat!(
        r#"{"id":-7,"note":"","state":"PAID","lines":[{"sku":"é","sizes":[1,-1]}],"by_size":{"-1":"a","0":""},"#,
        r#""card":null,"voucher":{"sku":"","sizes":[]},"placed_at":"1969-12-31T23:59:59.500Z","#,
        r#""extra":{"a":[1,0.5,null,"x",false],"b":{},"c":null}"#
    );
    format!(r#"{own},"next":{EMPTY}}}"#)
}

fn with_field(declaration: &str) -> LocalSchema {
    protobuf(&format!("message M {{ {declaration} a = 1; }}"))
}

#[test]
fn each_type_has_the_bytes_of_the_specification_and_the_matching_value() {
    for (declaration, json, bytes) in [
        ("int32", "150", "089601"),
        ("int32", "-2", "08feffffffffffffffff01"),
        ("int32", "0", ""),
        ("optional int32", "0", "0800"),
        ("sint32", "-2147483648", "08ffffffff0f"),
        ("uint64", "18446744073709551615", "08ffffffffffffffffff01"),
        ("sfixed32", "-2", "0dfeffffff"),
        ("fixed64", "1", "090100000000000000"),
        ("float", "0.1", "0dcdcccc3d"),
        ("string", r#""testing""#, "0a0774657374696e67"),
        ("bytes", r#""AA==""#, "0a0100"),
        ("repeated int32", "[3,270]", "0a03038e02"),
        ("map<bool, int32>", r#"{"true":2}"#, "0a0408011002"),
        ("google.protobuf.Duration", r#""1.000000002s""#, "0a0408011002"),
        ("google.protobuf.Int32Value", "0", "0a00"),
        ("google.protobuf.Int32Value", "null", ""),
        ("google.type.Date", r#""2025-03-01T00:00:00Z""#, "0a0708e90f10031801"),
        ("google.type.Date", r#"{"year":0,"month":3,"day":1}"#, "0a0410031801"),
        ("confluent.type.Decimal", "-1.50", "0a060a02ff6a1802"),
    ] {
        let (codec, json) = (with_field(declaration), format!(r#"{{"a":{json}}}"#));
        assert_eq!(written(&codec, &json), Ok(hex(bytes)), "{declaration}");
        assert_eq!(read(&codec, &hex(bytes)), Ok(json));
    }
}

#[test]
fn a_message_is_read_back_and_what_it_lacks_is_a_default_or_null() {
    let codec = protobuf(ORDER);
    assert_eq!(read(&codec, &written(&codec, &full()).unwrap()), Ok(full()));
    assert_eq!(read(&codec, b"").unwrap(), EMPTY);
    assert_eq!(written(&codec, EMPTY).unwrap(), b"");
    assert_eq!(written(&codec, r#"{"bySize": {"1": "a"}}"#), written(&codec, r#"{"by_size": {"1": "a"}}"#));
}

#[test]
fn what_other_writers_may_send_is_read_by_the_rules() {
    let field = |bytes: &str, name: &str| {
        let json: serde_json::Value = serde_json::from_str(&read(&protobuf(ORDER), &hex(bytes)).unwrap()).unwrap();
        json[name].to_string()
    };
    assert_eq!(field("08010802", "id"), "2");
    assert_eq!(field("1809", "state"), "9");
    assert_eq!(field("40014a01ff5308015408 03", "id"), "3", "unknown fields and groups are passed over");
    assert_eq!(field("3a030a01613a0410021004", "voucher"), r#"{"sku":"a","sizes":[1,2]}"#);
    assert_eq!(field("3a030a0161320162", "voucher"), "null");
    assert_eq!(field("3a030a01613201623a00", "voucher"), r#"{"sku":"","sizes":[]}"#);
    assert!(read(&protobuf(ORDER), &hex("0a00")).unwrap_err().contains("in field `id`: it was written with another"));
}

#[test]
fn proto2_has_defaults_groups_and_required_fields() {
    let text = "syntax = 'proto2'; message M { required int32 a = 1; optional int32 b = 2 [default = 5];
                optional group G = 3 { optional int32 c = 1; } }";
    let codec = local(SchemaKind::Protobuf, &[("m.proto", text)], None).unwrap();
    assert_eq!(written(&codec, r#"{"a": 0, "g": {"c": 1}}"#), Ok(hex("08001b08011c")));
    assert_eq!(read(&codec, &hex("08001b08011c")).unwrap(), r#"{"a":0,"b":5,"g":{"c":1}}"#);
    assert!(read(&codec, &hex("1001")).unwrap_err().contains("field `a`: it is required"));
    assert!(written(&codec, "{}").unwrap_err().starts_with("field `a`"));

    let text = "syntax = 'proto2'; message M { oneof one { int32 a = 1 [default = 5]; int32 b = 2; } }";
    let codec = local(SchemaKind::Protobuf, &[("m.proto", text)], None).unwrap();
    assert_eq!(read(&codec, &hex("1001")).unwrap(), r#"{"a":null,"b":1}"#);
}

#[test]
fn a_value_that_does_not_fit_names_the_field() {
    for (json, field, cause) in [
        (r#"{"id": "7"}"#, "id", "expected int64, not string"),
        (r#"{"other": 1}"#, "other", "no such field"),
        (r#"{"state": "LOST"}"#, "state", "one of NEW, PAID"),
        (r#"{"lines": [{}, {"sizes": [1, 4294967296]}]}"#, "lines[1].sizes[1]", "range of int32"),
        (r#"{"by_size": {"large": "a"}}"#, "by_size.large", "expected int32"),
        (r#"{"card": "a", "voucher": {}}"#, "voucher", "`card` is set too"),
        (r#"{"placed_at": "noon"}"#, "placed_at", "RFC 3339"),
    ] {
        let error = written(&protobuf(ORDER), json).unwrap_err();
        assert!(error.starts_with(&format!("field `{field}` does not fit")) && error.contains(cause), "{error}");
    }
}

#[test]
fn damage_never_panics_and_a_projection_never_changes_a_result() {
    let codec: Arc<dyn Codec> = Arc::new(protobuf(ORDER));
    let bytes = [hex("320162"), written(&*codec, &full()).unwrap()].concat();
    check_damage(
        &codec,
        &bytes,
        &["id", "note", "lines", "by_size", "card", "voucher", "placed_at", "extra", "absent"],
    );
}

#[test]
fn a_few_bytes_cannot_claim_more_than_the_limits() {
    let nested = (0..200).fold(Vec::new(), |inner: Vec<u8>, _| {
        [vec![0x0a, inner.len() as u8 | 0x80, (inner.len() >> 7) as u8], inner].concat()
    });
    assert!(read(&with_field("M"), &nested).unwrap_err().contains("limit of 128 levels"));
    assert!(read(&with_field("M"), &[0x13; 1000]).unwrap_err().contains("limit of 128 levels"));
    assert!(read(&with_field("bytes"), &hex("0affffffffffffff7f")).unwrap_err().contains("ends too soon"));
    let fields: String = (2..1000).map(|number| format!("int32 f{number} = {number};")).collect();
    let wide = with_field(&format!("{fields} repeated M"));
    assert!(wide.to_value(&hex(&"0a00".repeat(1000))).unwrap_err().to_string().contains("limit of 16 MiB"));
}

#[test]
fn a_schema_that_cannot_be_used_names_the_file_and_the_cause() {
    let deep = format!("{}{}", "message A {".repeat(100_000), "}".repeat(100_000));
    for (text, message, cause) in [
        ("syntax = 'proto3';\nmessage M { int32 a = ; }", "M", "m.proto:2:23"),
        ("syntax = 'proto3';\nmessage M { Other a = 1; }", "M", "'Other'"),
        ("package p; message M {}", "N", "no message `N`; it has `p.M`"),
        ("import 'm.proto';", "M", "m.proto imports itself"),
        ("import 'gone.proto';", "M", "gone.proto"),
        (&deep, "M", "limit of 32 levels"),
    ] {
        let error = local(SchemaKind::Protobuf, &[("m.proto", text)], Some(message)).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_enum_with_aliases_is_read_as_its_first_name() {
    let codec = with_field("enum E { option allow_alias = true; NONE = 0; UNSET = 0; STARTED = 1; RUNNING = 1; } E");
    assert_eq!(read(&codec, &hex("0801")).unwrap(), r#"{"a":"STARTED"}"#);
    assert_eq!(read(&codec, b"").unwrap(), r#"{"a":"NONE"}"#);
    assert_eq!(written(&codec, r#"{"a": "RUNNING"}"#), Ok(hex("0801")));
}

#[test]
fn a_decimal_may_have_a_negative_scale_or_no_digits() {
    for (declaration, bytes, json) in [
        ("confluent.type.Decimal", "0a0e 0a01f4 18feffffffffffffffff01", "-1200"),
        ("confluent.type.Decimal", "0a0e 0a010c 18d8ffffffffffffffff01", "12e40"),
        ("confluent.type.Decimal", "0a00", "0"),
        ("google.type.Decimal", "0a00", "0"),
    ] {
        assert_eq!(read(&with_field(declaration), &hex(bytes)), Ok(format!(r#"{{"a":{json}}}"#)));
    }
}

#[test]
fn an_optional_field_is_not_searched_for_as_a_member_of_a_oneof() {
    let text = "syntax = 'proto3'; message M { optional int32 a = 1; oneof one { int32 b = 2; } }";
    let file = SchemaFile { name: "m.proto".into(), text: text.into(), references: Vec::new() };
    let schema = Schema::parse(&[file]).unwrap();
    let fields = &schema.message(schema.find(None).unwrap()).fields;
    assert_eq!(Vec::from_iter(fields.iter().map(|field| field.oneof.is_some())), [false, true]);
}

#[test]
fn a_message_may_be_split_at_every_level() {
    let codec = with_field("string text = 2; M");
    let innermost = written(&codec, &format!(r#"{{"text": "{}"}}"#, "x".repeat(100_000))).unwrap();
    let nested = |after: &[u8]| {
        (0..100).fold(innermost.clone(), |inner, _| {
            let mut outer = vec![0x0a];
            varint::put(inner.len() as u64, &mut outer);
            [&outer, &inner, after].concat()
        })
    };
    assert_eq!(read(&codec, &nested(&hex("0a00"))).unwrap(), read(&codec, &nested(&[])).unwrap());
}

#[test]
fn a_map_entry_without_its_message_has_an_empty_one() {
    let codec = with_field("message V { int32 n = 1; } map<string, V>");
    assert_eq!(read(&codec, &hex("0a03 0a016b")).unwrap(), r#"{"a":{"k":{"n":0}}}"#);
    let fields: String = (2..1000).map(|number| format!("int32 f{number} = {number};")).collect();
    let wide = with_field(&format!("{fields} map<string, M>"));
    assert!(read(&wide, &hex(&"0a00".repeat(1000))).unwrap_err().contains("limit of 16 MiB"));
}

#[test]
fn a_list_or_map_holds_null_only_as_a_json_value() {
    for (declaration, json, field) in [
        ("repeated google.protobuf.Int32Value", "[1, null]", "a[1]"),
        ("map<string, google.protobuf.Int32Value>", r#"{"k": null}"#, "a.k"),
        ("map<string, M>", r#"{"k": null}"#, "a.k"),
    ] {
        let error = written(&with_field(declaration), &format!(r#"{{"a": {json}}}"#)).unwrap_err();
        assert!(error.starts_with(&format!("field `{field}`")) && error.ends_with("not null"), "{error}");
    }
    let (codec, json) = (with_field("repeated google.protobuf.Value"), r#"{"a":[null]}"#);
    assert_eq!(read(&codec, &written(&codec, json).unwrap()).unwrap(), json);
}

#[test]
fn an_option_cannot_nest_without_a_limit() {
    use base64::Engine;
    use prost_reflect::prost::Message;

    let source = |option: &str| {
        format!(
            "import 'google/protobuf/descriptor.proto'; message M {{ optional M a = 1; optional string s = 2; }}
             extend google.protobuf.FileOptions {{ optional M m = 5000; }} option (m){option};"
        )
    };
    let open = |text: &str| local(SchemaKind::Protobuf, &[("m.proto", text)], None).map(drop);
    let load = |option: &str| open(&source(option));
    let load_compiled = |option: &str| {
        let file = protox::file::File::from_source("m.proto", &source(option)).unwrap();
        open(&base64::prelude::BASE64_STANDARD.encode(file.file_descriptor_proto().encode_to_vec()))
    };
    for option in [format!("= {{ {}{} }}", "a <".repeat(40), ">".repeat(40)), format!("{}.s = ''", ".a".repeat(40))] {
        assert!(load_compiled(&option).unwrap_err().contains("limit of 32 levels"));
    }
    assert_eq!(load_compiled(".a = { a < s: 'x' > }"), Ok(()));
    let nested = |open: &str, close: &str| format!("= {{ {}{} }}", open.repeat(50_000), close.repeat(50_000));
    for option in [
        nested("a <", ">"),
        nested("a { /* } */ // }\n # }\n", "}"),
        nested(r#"a { s: "\"}" "#, "}"),
        format!("{}.s = ''", ".a".repeat(50_000)),
    ] {
        assert!(load(&option).unwrap_err().contains("limit of 32 levels"));
    }
    assert_eq!(load(&format!(".a = {{ a < s: '{0}' > }} /* {0} */ // {0}\n", "{<.".repeat(40))), Ok(()));
}

#[test]
fn a_comment_ends_at_any_kind_of_line_end() {
    let text = "// Orders\rsyntax = 'proto3';\r\nmessage Order { int32 id = 1; }\r";
    let schema =
        super::Schema::parse(&[SchemaFile { name: "order.proto".into(), text: text.into(), references: Vec::new() }]);
    assert_eq!(schema.unwrap().outermost.len(), 1);
}
