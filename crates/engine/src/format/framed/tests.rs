use std::sync::Arc;

use super::{Framed, SchemaOrigin};
use crate::format::samples::{avro, check_damage, hex, local, protobuf, read, written};
use crate::format::{Codec, Decoder, LocalSchema, Projection, RegisteredSchema, RegistryAccess, Schemas, encode};
use crate::record::{Body, SchemaKind, SchemaRequest, Value, ValueError};

const OLD: &str = r#"{"type": "record", "name": "R", "fields": [
    {"name": "n", "type": "int"}, {"name": "gone", "type": "string", "default": ""}]}"#;
const NEW: &str = r#"{"type": "record", "name": "R", "fields": [
    {"name": "count", "aliases": ["n"], "type": "double"}, {"name": "added", "type": "string", "default": "x"}]}"#;
const OLD_RECORD: &str = "00 00000001 02 0261";

fn registered(id: u32, schema: &LocalSchema) -> Option<RegisteredSchema> {
    Some(RegisteredSchema { id, context: None, schema: schema.schema.clone() })
}

fn by_id(id: u32) -> SchemaRequest {
    SchemaRequest::Id { id, subject: "s".into() }
}

/// Ids 1 and 2 are Avro, 3 is Protobuf, and 9 is not in the registry.
fn schemas() -> Schemas {
    let file = protobuf("message A { int32 a = 1; } message M { message Inner { int32 b = 1; } }");
    let mut schemas = Schemas::new(RegistryAccess::Full);
    for (id, schema) in [(1, avro(OLD)), (2, avro(NEW)), (3, file)] {
        schemas.learn(by_id(id), registered(id, &schema));
    }
    schemas.learn(by_id(9), None);
    schemas
}

fn registry(kind: SchemaKind, message: Option<&str>, schemas: &Schemas) -> Arc<dyn Codec> {
    Framed::new(SchemaOrigin::Registry { kind: Some(kind), message: message.map(Into::into) })
        .bind(schemas, "s")
        .unwrap()
}

fn with_local(schema: LocalSchema, schemas: &Schemas) -> Arc<dyn Codec> {
    Framed::new(SchemaOrigin::LocalSchema(Arc::new(schema))).bind(schemas, "s").unwrap()
}

/// Reads `bytes` as Avro from the registry, and writes them unchanged with `codec`.
fn passed(codec: &dyn Codec, bytes: &str) -> Result<Vec<u8>, ValueError> {
    let (bytes, mut decoder) =
        (hex(bytes), Decoder::new(registry(SchemaKind::Avro, None, &schemas()), &Projection::default()));
    Ok(encode(codec, &decoder.decode(Some(&bytes))?, &mut Vec::new())?.unwrap().to_vec())
}

fn awaited(codec: &dyn Codec) -> SchemaRequest {
    let value = Value::Int(1);
    codec.write(&Body::Owned(&value), &mut Vec::new()).unwrap_err().needed_schema().unwrap().clone()
}

#[test]
fn each_record_is_read_with_the_schema_that_it_names() {
    let (as_avro, as_protobuf) =
        (registry(SchemaKind::Avro, None, &schemas()), registry(SchemaKind::Protobuf, None, &schemas()));
    assert_eq!(read(&*as_avro, &hex(OLD_RECORD)).unwrap(), r#"{"n":1,"gone":"a"}"#);
    assert_eq!(read(&*as_avro, &hex("00 00000002 000000000000e03f 00")).unwrap(), r#"{"count":0.5,"added":""}"#);
    assert_eq!(read(&*as_protobuf, &hex("00 00000003 00 0807")).unwrap(), r#"{"a":7}"#);
    assert_eq!(read(&*as_protobuf, &hex("00 00000003 040200 0807")).unwrap(), r#"{"b":7}"#);
    check_damage(&as_protobuf, &hex("00 00000003 040200 0807"), &["a", "b"]);
}

#[test]
fn only_a_schema_that_was_never_asked_for_is_awaited() {
    let codec = registry(SchemaKind::Protobuf, None, &schemas());
    assert_eq!(codec.to_value(&hex("00 00000011 00")).unwrap_err().needed_schema(), Some(&by_id(17)));
    for (bytes, cause) in [
        ("00 00000009 00", "schema 9, which the Schema Registry does not have"),
        (OLD_RECORD, "for the format `avro`"),
        ("00 00000003 0204", "name no message of schema 3"),
        ("7b7d", "looks like JSON"),
    ] {
        let error = codec.to_value(&hex(bytes)).unwrap_err();
        assert!(error.needed_schema().is_none() && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn output_has_the_subjects_latest_schema_or_keeps_its_own_if_there_is_none() {
    let mut schemas = schemas();
    let sink = |schemas: &Schemas| registry(SchemaKind::Avro, None, schemas);
    assert!(passed(&*sink(&schemas), OLD_RECORD).unwrap_err().needed_schema().is_some());

    schemas.learn(awaited(&*sink(&schemas)), None);
    assert_eq!(passed(&*sink(&schemas), OLD_RECORD), Ok(hex(OLD_RECORD)));
    let request = awaited(&*sink(&schemas));
    assert!(matches!(request, SchemaRequest::Latest { may_be_absent: false, .. }));

    schemas.learn(request, registered(5, &avro(OLD)));
    assert_eq!(passed(&*sink(&schemas), OLD_RECORD), Ok(hex("00 00000005 02 0261")));
    schemas.refresh();
    assert!(matches!(awaited(&*sink(&schemas)), SchemaRequest::Latest { may_be_absent: true, .. }));
}

#[test]
fn protobuf_output_names_its_message() {
    for (message, framing) in [(None, "00"), (Some("M"), "0202"), (Some("Inner"), "040200")] {
        let mut schemas = schemas();
        let file = schemas.ids("s").find(|(id, _)| *id == 3).unwrap().1.unwrap().clone();
        schemas.learn(
            awaited(&*registry(SchemaKind::Protobuf, message, &schemas)),
            Some(RegisteredSchema { id: 3, context: None, schema: file }),
        );
        let bytes = written(&*registry(SchemaKind::Protobuf, message, &schemas), "{}");
        assert_eq!(bytes, Ok(hex(&format!("00 00000003 {framing}"))));
    }
}

#[test]
fn a_record_from_another_context_does_not_keep_its_id_after_a_repartition() {
    let mut linked = Schemas::new(RegistryAccess::Full);
    linked.learn(by_id(1), Some(RegisteredSchema { id: 1, context: Some(":.eu:".into()), schema: avro(OLD).schema }));
    let (bytes, mut sent) = (hex(OLD_RECORD), Vec::new());
    let mut decoder = Decoder::new(registry(SchemaKind::Avro, None, &linked), &Projection::default());
    crate::format::RetainedValue::write(&decoder.decode(Some(&bytes)).unwrap(), None, &mut sent).unwrap();
    let kept = crate::format::RetainedValue::read(&mut &sent[..]).unwrap();

    // The receiving task knows only its output's schema, which has the same id in the default context.
    let mut own = Schemas::new(RegistryAccess::Full);
    own.learn(awaited(&*registry(SchemaKind::Avro, None, &own)), registered(1, &avro(NEW)));
    let outcome = encode(&*registry(SchemaKind::Avro, None, &own), &kept.body(), &mut Vec::new()).map(drop);
    assert!(outcome.unwrap_err().to_string().contains("`gone` does not fit"));
}

#[test]
fn a_local_schema_is_registered_where_there_is_a_registry() {
    let mut schemas = schemas();
    schemas.learn(awaited(&*with_local(avro(OLD), &schemas)), registered(6, &avro(OLD)));
    assert_eq!(written(&*with_local(avro(OLD), &schemas), r#"{"n": 1}"#), Ok(hex("00 00000006 02 00")));
    assert_eq!(written(&*with_local(avro(OLD), &Schemas::default()), r#"{"n": 1}"#), Ok(hex("02 00")));
}

#[test]
fn a_local_avro_schema_gives_its_shape_to_every_version() {
    assert_eq!(read(&*with_local(avro(NEW), &schemas()), &hex(OLD_RECORD)).unwrap(), r#"{"count":1.0,"added":"x"}"#);
    let old = with_local(avro(OLD), &schemas());
    let error = read(&*old, &hex("00 00000002 000000000000e03f 00")).unwrap_err();
    assert!(error.contains("schema 2, which the local schema cannot read: field `n`"), "{error}");
    check_damage(&old, &hex(OLD_RECORD), &["n", "gone"]);
}

#[test]
fn a_local_schema_reads_records_with_and_without_framing() {
    for schemas in [schemas(), Schemas::default()] {
        let zero_first = read(&*with_local(avro(OLD), &schemas), &hex("00 06616263"));
        assert_eq!(zero_first.unwrap(), r#"{"n":0,"gone":"abc"}"#);
        let message = with_local(protobuf("message M { int32 a = 1; }"), &schemas);
        assert_eq!(read(&*message, &hex("0807")).unwrap(), r#"{"a":7}"#);
        let framed =
            if schemas.access == RegistryAccess::Full { "00 00000003 0202 0807" } else { "00 00000011 00 0807" };
        assert_eq!(read(&*message, &hex(framed)).unwrap(), r#"{"a":7}"#);
    }
    let error = read(&*with_local(avro(OLD), &Schemas::default()), &hex(OLD_RECORD)).unwrap_err();
    assert!(error.ends_with("set --schema-registry"), "{error}");
}

#[test]
fn an_avro_schema_that_cannot_be_used_names_the_file_and_the_cause() {
    for (text, cause) in [
        ("{\n\"type\": }", "a.avsc: invalid JSON: expected value at line 2"),
        (
            r#"{"type": "record", "name": "R", "fields": [{"name": "a", "type": "Long"}]}"#,
            "field `a`: unknown type `Long`",
        ),
        (r#"{"type": "record", "name": "R"}"#, "needs a list of `fields`"),
        (r#"[null, "int"]"#, "written in quotes"),
        (&record("R", &[("a", &record("R", &[]))]), "field `a`: `R` is defined twice"),
        (r#"[{"type": "fixed", "name": "F", "size": 1}, {"type": "enum", "name": "F", "symbols": []}]"#, "twice"),
    ] {
        let error = local(SchemaKind::Avro, &[("a.avsc", text)], None).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

const EVENTS: &str = "message M { int32 id = 1; string name = 2; } message Deleted { int32 id = 1; }";

/// A registry in which `schema` has the ids 4 and 5, and is the subject's latest as `latest`.
fn with_subject(kind: SchemaKind, schema: &LocalSchema, latest: u32) -> Arc<dyn Codec> {
    let mut schemas = Schemas::new(RegistryAccess::Full);
    [4, 5].into_iter().for_each(|id| schemas.learn(by_id(id), registered(id, schema)));
    schemas.learn(awaited(&*registry(kind, None, &schemas)), registered(latest, schema));
    registry(kind, None, &schemas)
}

/// Reads `bytes`, sets these fields to 9, and writes the result.
fn edited(codec: &Arc<dyn Codec>, bytes: &str, fields: &[&str]) -> Vec<u8> {
    let (bytes, mut decoder) = (hex(bytes), Decoder::new(codec.clone(), &Projection::default()));
    let base = decoder.decode(Some(&bytes)).unwrap();
    let edits: Vec<_> = fields.iter().map(|name| ((*name).into(), Some(Value::Int(9)))).collect();
    let body = if edits.is_empty() { base } else { Body::Patched { base: &base, edits: &edits } };
    encode(&**codec, &body, &mut Vec::new()).unwrap().unwrap().to_vec()
}

#[test]
fn a_protobuf_record_stays_the_message_that_it_was() {
    let [same, newer] = [4, 5].map(|latest| with_subject(SchemaKind::Protobuf, &protobuf(EVENTS), latest));
    // Its unknown field shows that the bytes were kept.
    assert_eq!(edited(&same, "00 00000004 0202 0807 7801", &[]), hex("00 00000004 0202 0807 7801"));
    assert_eq!(edited(&newer, "00 00000004 0202 0807", &[]), hex("00 00000005 0202 0807"));
    assert_eq!(edited(&same, "00 00000004 0202 0807", &["id"]), hex("00 00000004 0202 0809"));
    assert_eq!(written(&*same, r#"{"id": 7, "name": ""}"#), Ok(hex("00 00000004 00 0807")));
    assert!(written(&*same, r#"{"id": 7}"#).unwrap_err().contains("has the fields of `Deleted`"));
}

#[test]
fn a_local_protobuf_schema_reads_only_its_own_message() {
    let mut schemas = schemas();
    schemas.learn(by_id(4), registered(4, &protobuf(EVENTS)));
    let [with, without] = [schemas, Schemas::default()].map(|schemas| with_local(protobuf(EVENTS), &schemas));
    let deleted = hex("00 00000004 0202 0807");
    assert_eq!(read(&*with, &deleted).unwrap_err(), "the record is a `Deleted` of schema 4, not a `M`");
    assert!(read(&*with, &hex(OLD_RECORD)).unwrap_err().contains("for the format `avro`"));
    assert!(read(&*without, &deleted).unwrap_err().contains("do not name `M`"));
}

fn record(name: &str, fields: &[(&str, &str)]) -> String {
    let fields: Vec<_> = fields.iter().map(|(name, kind)| format!(r#"{{"name": "{name}", "type": {kind}}}"#)).collect();
    format!(r#"{{"type": "record", "name": "{name}", "fields": [{}]}}"#, fields.join(","))
}

#[test]
fn a_changed_avro_value_keeps_the_branch_of_a_union_or_is_refused() {
    let [created, deleted] = ["Created", "Deleted"].map(|name| record(name, &[("id", r#""int""#)]));
    let schema = record("R", &[("n", r#""int""#), ("event", &format!("[{created}, {deleted}]"))]);
    let codec = with_subject(SchemaKind::Avro, &avro(&schema), 4);
    assert_eq!(edited(&codec, "00 00000004 02 02 0e", &["n"]), hex("00 00000004 12 02 0e"));
    let error = written(&*codec, r#"{"n": 1, "event": {"id": 7}}"#).unwrap_err();
    assert!(error.contains("`event`") && error.contains("`Created` as well as its `Deleted`"), "{error}");

    let named = record("Named", &[("id", r#""int""#), ("name", r#"["null", "string"]"#)]);
    assert_eq!(written(&avro(&format!("[{named}, {deleted}]")), r#"{"id": 7}"#), Ok(hex("02 0e")));
}

/// What the schema `ours` makes of `bytes` that were written with `theirs`.
fn resolved(theirs: &str, ours: &str, bytes: &str) -> Result<String, String> {
    let mut schemas = Schemas::new(RegistryAccess::Full);
    schemas.learn(by_id(4), registered(4, &avro(theirs)));
    read(&*with_local(avro(ours), &schemas), &hex(&format!("00 00000004 {bytes}")))
}

#[test]
fn the_records_of_an_evolved_union_are_matched_by_name() {
    let (int, id) = (r#""int""#, ("id", r#""int""#));
    let (created, paid) = (record("Created", &[id]), record("Paid", &[id, ("amount", int)]));
    let ours = record("R", &[("event", &format!("[{created}, {paid}]"))]);
    let (wider, refund) = (record("Paid", &[("fee", int), ("amount", int), id]), record("Refund", &[id]));
    let theirs = record("R", &[("note", r#""string""#), ("event", &format!("[{wider}, {refund}]"))]);
    assert_eq!(resolved(&theirs, &ours, "0278 00 02 c801 0e").unwrap(), r#"{"event":{"id":7,"amount":100}}"#);
    assert!(resolved(&theirs, &ours, "0278 02 0e").unwrap_err().contains("not `Refund`"));
    assert!(resolved(&refund, &created, "0e").unwrap_err().contains("`aliases`"));
    let renamed = created.replace(r#""fields""#, r#""aliases": ["old.Refund"], "fields""#);
    assert_eq!(resolved(&refund, &renamed, "0e").unwrap(), r#"{"id":7}"#);
}

#[test]
fn types_evolve_as_the_specification_allows() {
    let logical = |kind: &str, name: &str| format!(r#"{{"type": "{kind}", "logicalType": "{name}", "precision": 4}}"#);
    let (millis, micros) = (logical("long", "timestamp-millis"), logical("long", "timestamp-micros"));
    let symbols = |rest: &str| format!(r#"{{"type": "enum", "name": "E", "symbols": {rest}}}"#);
    let of = |kind: &str, key: &str, item: &str| format!(r#"{{"type": "{kind}", "{key}": "{item}"}}"#);
    for (theirs, ours, bytes, json) in [
        (&*millis, r#""long""#, "0e", "7"),
        (&millis, r#"["null", "string", "long"]"#, "0e", "7"),
        (r#""long""#, &millis, "0e", r#""1970-01-01T00:00:00.007Z""#),
        (&millis, &micros, "0e", r#""1970-01-01T00:00:00.007Z""#),
        (&logical("int", "date"), r#""double""#, "0e", "7.0"),
        (&logical("bytes", "decimal"), r#""bytes""#, "0207", r#""Bw==""#),
        (r#""bytes""#, &logical("bytes", "decimal"), "0207", "7"),
        (r#""string""#, r#""bytes""#, "0861626364", r#""YWJjZA==""#),
        (r#"["null", "bytes"]"#, r#""string""#, "020261", r#""a""#),
        (&symbols(r#"["A", "B"]"#), &symbols(r#"["C", "A"], "default": "C""#), "02", r#""C""#),
        (&of("array", "items", "int"), &of("array", "items", "double"), "03040204020600", "[1.0,2.0,3.0]"),
        (&of("map", "values", "int"), &of("map", "values", "long"), "0202610e00", r#"{"a":7}"#),
    ] {
        assert_eq!(resolved(theirs, ours, bytes).as_deref(), Ok(json), "{theirs} as {ours}");
    }
}

#[test]
fn the_enums_of_an_evolved_union_are_matched_by_name() {
    let color = r#"{"type": "enum", "name": "Color", "symbols": ["RED"]}"#;
    let size = r#"{"type": "enum", "name": "Size", "symbols": ["S", "M"], "default": "S"}"#;
    for name in [r#""Color""#, r#""Hue", "aliases": ["Color"]"#] {
        let ours = format!(r#"[{size}, {{"type": "enum", "name": {name}, "symbols": ["RED", "PINK"]}}]"#);
        assert_eq!(resolved(color, &ours, "00").unwrap(), r#""RED""#);
    }
    assert!(resolved(color, size, "00").unwrap_err().contains("expected `Size`, not `Color`; if it was renamed"));
}

#[test]
fn a_time_out_of_range_is_brought_into_the_local_unit() {
    let [millis, micros] =
        ["millis", "micros"].map(|unit| format!(r#"{{"type": "long", "logicalType": "timestamp-{unit}"}}"#));
    let count = |json| String::from_iter(written(&avro(&millis), json).unwrap().iter().map(|b| format!("{b:02x}")));
    assert_eq!(resolved(&millis, &micros, &count("-62135769600000")).unwrap(), "-62135769600000000");
    let never = "9223372036854775807";
    assert!(resolved(&millis, &micros, &count(never)).unwrap_err().contains("out of range"));
    assert_eq!(resolved(&millis, &format!("[{millis}]"), &count(never)).unwrap(), never);
}

#[test]
fn the_schemas_decide_what_can_be_read_whatever_the_value() {
    let logical = |kind: &str, name: &str| format!(r#"{{"type": "{kind}", "logicalType": "{name}"}}"#);
    let (date, millis) = (logical("int", "date"), logical("long", "timestamp-millis"));
    let times = format!("[{date}, {}]", logical("long", "timestamp-micros"));
    let symbols = r#"{"type": "enum", "name": "E", "symbols": ["A"], "default": "A"}"#;
    let (map, fields) = (r#"{"type": "map", "values": "int"}"#, record("R", &[("a", r#""int""#)]));
    assert_eq!(resolved(r#""string""#, &format!(r#"[{symbols}, "bytes"]"#), "0278").unwrap(), r#""eA==""#);
    assert_eq!(resolved(&millis, &times, "0e").unwrap(), r#""1970-01-01T00:00:00.007Z""#);
    assert_eq!(resolved(&date, &millis, "02").unwrap(), r#""1970-01-02T00:00:00Z""#);
    for (theirs, ours, bytes, cause) in [
        (r#""string""#, symbols, "0278", "expected `E`, not string"),
        (r#""double""#, r#""float""#, "000000000000e03f", "expected float, not double"),
        (r#""long""#, r#"["null", "int"]"#, "0e", "expected [null, int], not long"),
        (&millis, &date, "00", "expected date, not timestamp"),
        (&date, &logical("int", "time-millis"), "00", "expected time-millis, not date"),
        (map, &fields, "0202610e00", "expected `R`, not map"),
        (&fields, map, "0e", "expected map, not `R`"),
    ] {
        let error = resolved(theirs, ours, bytes).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_unknown_id_is_asked_for_again_after_a_while() {
    let mut schemas = schemas();
    let awaits = |schemas: &Schemas| {
        registry(SchemaKind::Avro, None, schemas)
            .to_value(&hex("00 00000009 00"))
            .unwrap_err()
            .needed_schema()
            .is_some()
    };
    assert!(!schemas.expire(10_000) && !schemas.expire(11_000) && !awaits(&schemas));
    schemas.learn(by_id(10), None);
    assert!(schemas.expire(12_000) && awaits(&schemas));
    assert_eq!(Vec::from_iter(schemas.ids("s").map(|(id, _)| id)), [1, 2, 3, 10]);
}
