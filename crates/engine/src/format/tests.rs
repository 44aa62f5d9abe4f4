use std::sync::Arc;

use fastrand::Rng;

use super::*;
use crate::record::arbitrary::{self, NAMES};
use crate::record::{Patch, Path};

/// A decoder of JSON that is asked for a random few of the fields.
fn decoder(random: &mut Rng) -> Decoder {
    let mut projection = Projection::default();
    NAMES.into_iter().filter(|_| random.bool()).for_each(|name| projection.add(name));
    Decoder::new(Arc::new(Json), &projection)
}

/// A document, and in two cases of three a damaged one.
fn document(random: &mut Rng) -> Vec<u8> {
    let json = arbitrary::json(random, 3).into_bytes();
    if random.u8(..3) == 0 { json } else { arbitrary::damage(random, &json) }
}

fn written(codec: &dyn Codec, body: &Body<'_>) -> Option<Vec<u8>> {
    encode(codec, body, &mut Vec::new()).unwrap().map(<[u8]>::to_vec)
}

fn times_named(object: &[u8], name: &str) -> usize {
    let (mut reader, mut count) = (jiter::Jiter::new(object), 0);
    let mut field = reader.next_object().unwrap();
    while let Some(found) = field {
        count += usize::from(found == name);
        reader.next_skip().unwrap();
        field = reader.next_key().unwrap();
    }
    count
}

#[test]
fn json_is_accepted_and_read_as_serde_json_does() {
    for seed in 0..5_000 {
        let bytes = document(&mut Rng::with_seed(seed));
        match (json::parse(&bytes), serde_json::from_slice::<serde_json::Value>(&bytes)) {
            (Ok(ours), Ok(theirs)) => {
                let again: serde_json::Value = serde_json::from_str(&ours.to_string()).unwrap();
                assert_eq!(again.to_string(), theirs.to_string(), "seed {seed}");
            }
            (Err(_), Err(_)) => {}
            // A number beyond a double is kept as its digits.
            (Ok(_), Err(error)) if error.to_string().contains("out of range") => {}
            (ours, theirs) => panic!("seed {seed}: {ours:?}, but serde_json gives {theirs:?}"),
        }
    }
}

#[test]
fn a_projection_never_changes_a_result() {
    for seed in 0..1_000 {
        let random = &mut Rng::with_seed(seed);
        let mut decoder = decoder(random);
        for _ in 0..5 {
            let bytes = document(random);
            match (decoder.decode(Some(&bytes)), Json.to_value(&bytes)) {
                (Ok(body), Ok(whole)) => {
                    for name in NAMES {
                        let field = |body: Body<'_>| format!("{:?}", body.field(name));
                        assert_eq!(field(body), field(Body::Owned(&whole)), "seed {seed}");
                    }
                }
                (projected, whole) => assert_eq!(projected.err(), whole.err(), "seed {seed}"),
            }
        }
    }
}

#[test]
fn edits_over_bytes_are_written_as_edits_of_the_value_are() {
    for seed in 0..2_000 {
        let random = &mut Rng::with_seed(seed);
        let [left, right] = [(); 2].map(|()| format!("{{\"b\": {}, \"a\": 1.0}}", arbitrary::json(random, 2)));
        let left = Some(arbitrary::json(random, 3)).filter(|json| json.trim().starts_with('{')).unwrap_or(left);
        let (mut first, mut second, mut patch) = (decoder(random), decoder(random), Patch::default());
        let (base, other) =
            (first.decode(Some(left.as_bytes())).unwrap(), second.decode(Some(right.as_bytes())).unwrap());
        let name = random.choice(NAMES).unwrap().into();
        let joined = base.join(&name, &other).unwrap();
        for _ in 0..random.usize(..4) {
            let path = Path::parse(random.choice(["a", "b", "é", "new", "other.x"]).unwrap()).unwrap();
            let edit =
                if random.bool() { patch.set(&joined, &path, Value::Int(7)) } else { patch.remove(&joined, &path) };
            edit.unwrap();
        }
        let body = patch.over(&joined);
        let bytes = written(&Json, &body).unwrap();
        // Reading it back would hide a field that was written twice.
        assert!(times_named(&bytes, &name) <= 1, "seed {seed}");
        let again = json::parse(&bytes).unwrap();
        assert_eq!(again.to_string(), body.to_value().unwrap().to_string(), "seed {seed}");
    }
}

#[test]
fn an_unchanged_value_is_written_byte_for_byte() {
    let mut decoder = Decoder::new(Arc::new(Json), &Projection::whole());
    for bytes in [&b" {\"a\" : 1.0e0, \"\\u0062\": 2}\n"[..], b"\0\0\0\0\x07{\"framed\": true}"] {
        assert_eq!(written(&Json, &decoder.decode(Some(bytes)).unwrap()).unwrap(), bytes);
    }
    assert_eq!(written(&Json, &decoder.decode(Some(b"null")).unwrap()), None);
}

#[test]
fn text_and_bytes_convert_to_other_formats() {
    let mut text = Decoder::new(Arc::new(Text), &Projection::default());
    assert_eq!(written(&Json, &text.decode(Some(b"a\"b")).unwrap()).unwrap(), br#""a\"b""#);
    assert!(text.decode(Some(b"a\xff")).unwrap_err().to_string().contains("invalid UTF-8 at byte 2"));
    let mut bytes = Decoder::new(Arc::new(Bytes), &Projection::default());
    let binary = bytes.decode(Some(b"\xff")).unwrap();
    assert_eq!(written(&Json, &binary).unwrap(), br#""/w==""#);
    assert!(encode(&Text, &binary, &mut Vec::new()).is_err());
    assert_eq!(written(&Text, &Body::Owned(&Value::List(vec![Value::text("a")].into()))).unwrap(), br#"["a"]"#);
}

#[test]
fn a_record_past_a_limit_is_refused_by_name_even_where_it_is_not_read() {
    let nested = |levels: usize| format!("{{\"a\":{}{}}}", "[".repeat(levels - 1), "]".repeat(levels - 1));
    for projection in [Projection::default(), Projection::whole()] {
        let mut decoder = Decoder::new(Arc::new(Json), &projection);
        let mut refusal = |bytes: &[u8]| decoder.decode(Some(bytes)).err().map(|error| error.to_string());
        assert_eq!(refusal(nested(128).as_bytes()), None);
        assert!(refusal(nested(129).as_bytes()).unwrap().contains("limit of 128 levels"));
        assert!(refusal(nested(100_000).as_bytes()).unwrap().contains("limit of 128 levels"));
        assert!(refusal(&vec![b' '; MAX_RECORD_BYTES + 1]).unwrap().contains("limit of 16 MiB"));
        assert!(refusal(b"{\"a\":\n nope}").unwrap().contains("line 2"));
    }
}

#[test]
fn binary_data_read_as_json_gets_a_hint() {
    let refusal = |bytes: &[u8]| samples::read(&Json, bytes).unwrap_err();
    assert!(refusal(b"\0\0\0\0\x07\x02a").contains("`format` may be `avro` or `protobuf`"));
    assert!(refusal(b"\x08\x01").contains("set the source's `format`"));
    assert!(!refusal(b"{\"a\":\n nope}").contains("format"));
}

fn csv() -> Csv {
    Csv::new(&["a", "b", "c"].map(String::from), b';')
}

#[test]
fn a_csv_row_is_a_map_of_text() {
    let row = "\"x;\"\"y\"\"\nz\";;1,5";
    let json = r#"{"a":"x;\"y\"\nz","b":"","c":"1,5"}"#;
    assert_eq!(samples::written(&csv(), json).unwrap(), row.as_bytes());
    assert_eq!(samples::read(&csv(), format!("\u{feff}{row}\r\n").as_bytes()).unwrap(), json);
    assert_eq!(samples::written(&csv(), r#"{"c": ["x"], "other": 1, "a": 1.50}"#).unwrap(), br#"1.50;;"[""x""]""#);
    samples::check_damage(&(Arc::new(csv()) as _), row.as_bytes(), &["a", "b", "c", "absent"]);
}

#[test]
fn a_first_cell_that_starts_like_a_byte_order_mark_is_read_back_whole() {
    let json = "{\"a\":\"\u{feff}x\",\"b\":\"\",\"c\":\"\"}";
    assert_eq!(samples::read(&csv(), &samples::written(&csv(), json).unwrap()).unwrap(), json);
}

#[test]
fn a_csv_record_gets_none_of_the_leniency_of_a_file() {
    assert_eq!(samples::read(&csv(), b" 1 ; \"2\";3 ").unwrap(), r#"{"a":" 1 ","b":" \"2\"","c":"3 "}"#);
    let tabs = Csv::new(&["a".into(), "b".into()], b'\t');
    assert!(samples::read(&tabs, b"\"1\t2").unwrap_err().contains("cell 1: its quote is never closed"));
}

#[test]
fn a_csv_row_that_could_be_misread_is_refused() {
    for (row, cause) in [
        ("1,2,3", "has 3 columns, and the row 1; check its `delimiter`"),
        ("1;2;3;4", "and the row 4"),
        ("1;\"2;3", "cell 2: its quote is never closed"),
        ("1;\"2\"x;3", "text after its closing quote"),
        ("1;\"2\" ;3", "cell 2: there is text after its closing quote"),
        ("1;\"2\"\n3", "cell 2: there is text after its closing quote"),
        ("1;2\n3;4", "cell 2: a record holds one row, and this one has a second line"),
    ] {
        let error = samples::read(&csv(), row.as_bytes()).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_key_is_text_whatever_its_format() {
    let avro = |schema| KeyFormat::Encoded(Arc::new(samples::avro(schema)));
    let record = r#"{"type": "record", "name": "K", "fields": [{"name": "id", "type": "int"}]}"#;
    for (format, text, wire) in [
        (KeyFormat::Long, "-2", "fffffffffffffffe"),
        (KeyFormat::Int, "7", "00000007"),
        (KeyFormat::Encoded(Arc::new(Json)), "a", "226122"),
        (avro(r#""long""#), "7", "0e"),
        (avro(r#""string""#), "7", "0237"),
        (avro(record), r#"{"id":7}"#, "0e"),
    ] {
        let (wire, buffer) = (samples::hex(wire), &mut Vec::new());
        assert_eq!(format.encode(Some(text.as_bytes()), buffer), Ok(Some(&wire[..])));
        assert_eq!(format.decode(Some(&wire), buffer), Ok(Some(text.as_bytes())));
    }
    let error = avro(record).encode(Some(br#"{"id":"x"}"#), &mut Vec::new()).unwrap_err();
    assert!(error.to_string().starts_with("in the key: field `id`"), "{error}");
}
