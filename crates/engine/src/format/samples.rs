//! What the tests of the formats with a schema share.

use std::sync::Arc;

use fastrand::Rng;

use super::{Codec, Decoder, LocalSchema, Projection, encode, json};
use crate::record::{Body, MAX_RECORD_BYTES, SchemaKind, arbitrary};

/// The schema in the first of `files`, which are names and texts.
pub fn local(kind: SchemaKind, files: &[(&str, &str)], message: Option<&str>) -> Result<LocalSchema, String> {
    LocalSchema::load(kind, files[0].0, message, &mut |name| {
        files.iter().find(|file| file.0 == name).map(|file| file.1.to_owned()).ok_or(format!("there is no {name}"))
    })
}

pub fn avro(schema: &str) -> LocalSchema {
    local(SchemaKind::Avro, &[("a.avsc", schema)], None).unwrap()
}

/// The message `M` among these proto3 declarations, which may use the well-known types.
pub fn protobuf(declarations: &str) -> LocalSchema {
    let google = ["protobuf/timestamp", "protobuf/duration", "protobuf/struct", "protobuf/wrappers", "type/date"];
    let imports: String = google.map(|name| format!("import 'google/{name}.proto';")).concat();
    let decimals = "import 'confluent/type/decimal.proto'; import 'google/type/decimal.proto';";
    let text = format!("syntax = 'proto3'; {imports} {decimals} {declarations}");
    local(SchemaKind::Protobuf, &[("m.proto", &text)], Some("M")).unwrap()
}

pub fn hex(digits: &str) -> Vec<u8> {
    let digits = digits.replace(' ', "");
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

pub fn written(codec: &dyn Codec, json: &str) -> Result<Vec<u8>, String> {
    let (value, mut buffer) = (json::parse(json.as_bytes()).unwrap(), Vec::new());
    encode(codec, &Body::Owned(&value), &mut buffer)
        .map(|bytes| bytes.unwrap().to_vec())
        .map_err(|error| error.to_string())
}

/// The value as JSON.
pub fn read(codec: &dyn Codec, bytes: &[u8]) -> Result<String, String> {
    codec.to_value(bytes).map(|value| value.to_string()).map_err(|error| error.to_string())
}

/// Damages `bytes` in many ways, and reads some of the fields `names` and all of the record from each.
pub fn check_damage(codec: &Arc<dyn Codec>, bytes: &[u8], names: &[&str]) {
    let (mut accepted, mut refused) = (0, 0);
    for seed in 0..3_000 {
        let (random, mut projection) = (&mut Rng::with_seed(seed), Projection::default());
        names.iter().filter(|_| random.bool()).for_each(|name| projection.add(name));
        let mut damaged = bytes.to_vec();
        for _ in 0..random.usize(1..4) {
            if !damaged.is_empty() {
                damaged = arbitrary::damage(random, &damaged);
            }
        }
        match (Decoder::new(codec.clone(), &projection).decode(Some(&damaged)), codec.to_value(&damaged)) {
            (Ok(body), Ok(whole)) => {
                accepted += 1;
                assert!(whole.weight() <= MAX_RECORD_BYTES, "seed {seed}");
                for name in names {
                    let field = |body: Body<'_>| format!("{:?}", body.field(name));
                    assert_eq!(field(body), field(Body::Owned(&whole)), "seed {seed}");
                }
            }
            (projected, whole) => {
                refused += 1;
                assert_eq!(projected.err(), whole.err(), "seed {seed}");
            }
        }
    }
    assert!(accepted > 20 && refused > 20, "{accepted} were accepted and {refused} refused");
}
