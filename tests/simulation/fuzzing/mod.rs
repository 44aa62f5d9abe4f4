//! The fuzz targets that need the inner crates. Each panics if it finds a defect.
//!
//! `fuzz/` compiles this module too. Here the targets run on their seeds, which keeps them working.

mod sstable;

use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;

use anabranch_coordination::{Assignment, Catalog, CatalogChange, Subscription, decode_versioned};
use anabranch_engine::format::{
    self, Codec, Csv, Decoder, Framed, Json, LocalSchema, Projection, RegisteredSchema, RegistryAccess, SchemaOrigin,
    Schemas,
};
use anabranch_engine::operator::repartition::{Content, Envelope, PackedRecord};
use anabranch_engine::record::{Body, SchemaFile, SchemaKind, SchemaRequest, SchemaText, Value, binary};
use anabranch_types::Progress;
use anabranch_types::batch::{self, BatchWriter, Compression, HeadersBuf};

/// One parser.
pub struct Target {
    /// What `fuzz/run` calls it.
    pub name: &'static str,
    /// Checks one input.
    pub check: fn(&[u8]),
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Those of this module.
pub const TARGETS: &[Target] = &[
    Target { name: "json", check: json, seeds: || vec![join(&[ORDER, ORDER]), ORDER.replace(' ', "").into()] },
    Target { name: "csv", check: csv, seeds: || vec![b"1;\"a;\"\"b\"\"\n\";\r\n".into()] },
    Target { name: "avro", check: avro, seeds: avro_seeds },
    Target { name: "protobuf", check: |input| drop(record(&PROTOBUF, input)), seeds: || vec![order_in(&PROTOBUF)] },
    Target { name: "proto", check: proto, seeds: || vec![join(&[PROTO.as_bytes(), &order_in(&PROTOBUF)])] },
    Target { name: "batches", check: batches, seeds: batch_seeds },
    Target { name: "repartition", check: repartition, seeds: || files_in("tests/fixtures/v1/records", "repartition") },
    Target { name: "cluster", check: cluster, seeds: || files_in("tests/fixtures/v1/records", "") },
    Target { name: "sstable", check: sstable::check, seeds: sstable::seeds },
];

const SEPARATOR: &[u8] = b"\n--\n";
const FIELDS: [&str; 6] = ["id", "note", "lines", "tags", "placed_at", "next"];
const ORDER: &str = r#"{"id": -7, "note": "é\u00e9\n", "state": "PAID", "lines": [{"price": -1.50, "sizes": [1, 300]}],
    "tags": {"a": true, "b": 0.5e1}, "placed_at": "2025-06-01T08:00:00.5Z", "next": {"id": 1234567890123, "note": null}}"#;
const AVSC: &str = include_str!("order.avsc");
const PROTO: &str = include_str!("order.proto");
static PROTOBUF: LazyLock<Arc<dyn Codec>> =
    LazyLock::new(|| Arc::new(schema(SchemaKind::Protobuf, PROTO.as_bytes()).expect("a valid schema")));

/// One input that [`parts`] takes apart again.
pub fn join(parts: &[impl AsRef<[u8]>]) -> Vec<u8> {
    parts.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(SEPARATOR)
}

/// What lies between the lines that hold only `--`. There is at least one part.
pub fn parts(mut input: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    while let Some(at) = memchr::memmem::find(input, SEPARATOR) {
        parts.push(&input[..at]);
        input = &input[at + SEPARATOR.len()..];
    }
    parts.push(input);
    parts
}

/// The content of the files in a folder of the repository whose names contain `word`.
pub fn files_in(folder: &str, word: &str) -> Vec<Vec<u8>> {
    // The fuzzer's package is one folder below the root of the repository.
    let mut paths = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().map(|dir| dir.join(folder));
    let entries = paths.find_map(|path| fs::read_dir(path).ok()).expect(folder).flatten();
    let wanted = entries.filter(|entry| entry.file_name().to_string_lossy().contains(word));
    wanted.map(|entry| fs::read(entry.path()).expect(folder)).collect()
}

fn decoder(codec: &Arc<dyn Codec>) -> Decoder {
    let mut projection = Projection::default();
    FIELDS.iter().for_each(|name| projection.add(name));
    Decoder::new(codec.clone(), &projection)
}

/// The quick reader of some fields must agree with the full one, in its errors too.
fn read_both_ways(decoder: &mut Decoder, codec: &dyn Codec, bytes: &[u8]) -> Option<Value> {
    match (decoder.decode(Some(bytes)), codec.to_value(bytes)) {
        (Ok(body), Ok(whole)) => {
            let fields = |body: Body<'_>| format!("{:?}", FIELDS.map(|name| body.field(name)));
            assert_eq!(fields(body), fields(Body::Owned(&whole)));
            Some(whole)
        }
        (projected, whole) => {
            assert_eq!(projected.err(), whole.err());
            None
        }
    }
}

/// Gives the value, and what it has become once it is written and read again.
fn record(codec: &Arc<dyn Codec>, bytes: &[u8]) -> Option<[Value; 2]> {
    let (value, mut written) = (read_both_ways(&mut decoder(codec), &**codec, bytes)?, Vec::new());
    codec.write(&Body::Owned(&value), &mut written).ok()?;
    Some([value, codec.to_value(&written).expect("what was written can be read")])
}

/// Documents in turn, since the scanner expects the names of the one before.
fn json(input: &[u8]) {
    let mut decoder = decoder(&(Arc::new(Json) as _));
    for value in parts(input).into_iter().filter_map(|part| read_both_ways(&mut decoder, &Json, part)) {
        let again = format::json::parse(value.to_string().as_bytes()).expect("what was written can be read");
        assert_eq!(again.to_string(), value.to_string());
    }
}

fn csv(input: &[u8]) {
    let codec = Csv::new(&["id", "other", "note"].map(String::from), b';');
    if let Some([value, again]) = record(&(Arc::new(codec) as _), input) {
        assert_eq!(value, again);
    }
}

fn schema(kind: SchemaKind, text: &[u8]) -> Option<LocalSchema> {
    let text = str::from_utf8(text).ok()?;
    let read = &mut |name: &str| if name == "order.proto" { Ok(text.into()) } else { Err("it is missing".into()) };
    LocalSchema::load(kind, "order.proto", None, read).ok()
}

fn order_in(codec: &Arc<dyn Codec>) -> Vec<u8> {
    let (value, mut bytes) = (format::json::parse(ORDER.as_bytes()).expect("valid JSON"), Vec::new());
    codec.write(&Body::Owned(&value), &mut bytes).expect("the order fits its schemas");
    bytes
}

/// A schema, a record, and perhaps another schema into whose shape the record is brought.
fn avro(input: &[u8]) {
    let [text, bytes, ref rest @ ..] = parts(input)[..] else { return };
    let Some(writer) = schema(SchemaKind::Avro, text) else { return };
    record(&(Arc::new(writer) as _), bytes);
    let Some(reader) = rest.first().and_then(|text| schema(SchemaKind::Avro, text)) else { return };
    let file = SchemaFile { name: "writer".into(), text: String::from_utf8_lossy(text).into(), references: Vec::new() };
    let parsed = format::Schema::parse(&SchemaText { kind: SchemaKind::Avro, files: vec![file] });
    let mut schemas = Schemas::new(RegistryAccess::Full);
    schemas.learn(
        SchemaRequest::Id { id: 1, subject: "subject".into() },
        Some(RegisteredSchema { id: 1, context: None, schema: parsed.expect("it was parsed").into() }),
    );
    let codec =
        Framed::new(SchemaOrigin::LocalSchema(reader.into())).bind(&schemas, "subject").expect("it uses schemas");
    read_both_ways(&mut decoder(&codec), &*codec, &[&[0, 0, 0, 0, 1], bytes].concat());
}

fn avro_seeds() -> Vec<Vec<u8>> {
    let order = order_in(&(Arc::new(schema(SchemaKind::Avro, AVSC.as_bytes()).expect("a valid schema")) as _));
    let evolved = AVSC.replace("\"int\"", "\"long\"").replace("\"note\"", "\"remark\"");
    vec![
        join(&[AVSC.as_bytes(), &order]),
        join(&[AVSC.as_bytes(), &order, evolved.as_bytes()]),
        join(&[r#"{"type":"array","items":["null","int"]}"#, "\x02\x02\x04\0", r#"{"type":"array","items":"double"}"#]),
        join(&[r#"{"type":"fixed","name":"D","size":2,"logicalType":"decimal","precision":4,"scale":1}"#, "ab"]),
    ]
}

/// A `.proto` file and a record.
fn proto(input: &[u8]) {
    let [text, bytes, ..] = parts(input)[..] else { return };
    if let Some(codec) = schema(SchemaKind::Protobuf, text) {
        record(&(Arc::new(codec) as _), bytes);
    }
}

/// As it is, and as one batch with the right length and checksum, which no mutation would find.
fn batches(input: &[u8]) {
    let mut mended = input.to_vec();
    if let Some(covered) = input.get(21..) {
        mended[8..12].copy_from_slice(&(input.len() as u32 - 12).to_be_bytes());
        mended[17..21].copy_from_slice(&crc_fast::crc32_iscsi(covered).to_be_bytes());
    }
    let all = [Bytes::copy_from_slice(input), mended.into()].into_iter().flat_map(batch::split);
    for batch in all.filter_map(|batch| batch.ok()?.decompress(1 << 20).ok()) {
        drop(batch.marker());
        let Ok(records) = batch.records().collect::<Result<Vec<_>, _>>() else { continue };
        assert_eq!(records.len(), batch.record_count());
        let mut writer = BatchWriter::new(Compression::None, 2 << 20);
        for record in &records {
            writer.push(record.timestamp, record.key, record.value, record.headers).expect("it fitted before");
        }
        let written = writer.finish();
        let again = written.iter().flat_map(|batch| batch.records()).map(|record| record.expect("it was written"));
        assert!(
            again.zip(&records).all(|(again, record)| batch::WireRecord { offset: record.offset, ..again } == *record)
        );
        let kept = batch.retain(|record| record.value.is_some()).expect("it was read");
        assert!(kept.records().flatten().eq(records.into_iter().filter(|record| record.value.is_some())));
    }
}

fn batch_seeds() -> Vec<Vec<u8>> {
    let mut headers = HeadersBuf::default();
    headers.push(b"name", Some(b"value"));
    let encode = |compression| {
        let mut writer = BatchWriter::new(compression, 1 << 20);
        for (time, value) in [(5, Some(&[b'a'; 100][..])), (-5, None)] {
            writer.push(time, Some(b"key"), value, headers.as_wire()).expect("it is small");
        }
        let (header, body) = writer.finish()[0].encoded();
        [&header[..], &body].concat()
    };
    [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd].map(encode).into()
}

/// As a repartition record, and as a bare value, whose length then need not be right.
fn repartition(input: &[u8]) {
    let inner = match Envelope::decode(Some(input)) {
        Ok(Envelope { content: Content::Record(PackedRecord { value, .. }), .. }) => value,
        _ => input,
    };
    let Ok(kept) = format::RetainedValue::read(&mut &*inner) else { return };
    drop(format::RetainedValue::write(&kept.body(), kept.wire_key(), &mut Vec::new()));
    let value = kept.value();
    let mut written = Vec::new();
    binary::write(value, &mut written);
    let again = binary::read(&mut &*written).expect("what was written can be read");
    assert_eq!(format!("{again:?}"), format!("{value:?}"));
    drop(value.write_json(&mut written));
}

/// As each of the group's messages, as progress, and as a catalog record.
fn cluster(input: &[u8]) {
    if let Ok(report) = Subscription::decode(input) {
        assert_eq!(Subscription::decode(&report.encode()).ok(), Some(report));
    }
    if let Ok(assignment) = Assignment::decode(input) {
        assert_eq!(Assignment::decode(&assignment.encode()).ok(), Some(assignment));
    }
    drop(decode_versioned::<Progress>("progress", 1, input));
    let mut catalog = Catalog::default();
    if let Ok(change) = CatalogChange::decode(b"", Some(input)) {
        assert_eq!(CatalogChange::decode(b"", change.encode().as_deref()).ok().as_ref(), Some(&change));
        catalog.apply(change);
    }
    catalog.apply(CatalogChange::decode(input, None).expect("any key can be deleted"));
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_target_passes_its_seeds() {
        for target in super::TARGETS {
            let seeds = (target.seeds)();
            assert!(!seeds.is_empty(), "{}", target.name);
            seeds.iter().for_each(|seed| (target.check)(seed));
        }
    }
}
