//! A whole record as one line of JSON: what `consume` prints and `--records` reads, with nothing lost between them.
//!
//! The common record needs only `topic`, `partition`, `offset`, `time`, `key`, `value` and `headers`. The others add:
//!
//! - `key_encoding: "base64"` for a key that is not UTF-8;
//! - `value_encoding: "text"` or `"base64"` for a value that is not JSON;
//! - `value_exact` for JSON that `value` cannot show byte for byte: it has line breaks or padding, or it is `null`;
//! - `headers` as a list of `{name, value, encoding}`, if a name repeats or a value is not UTF-8.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::error::excerpt;
use super::json::{compact, is_json, on_one_line};
use super::records::{InputRecord, OutputRecord};
use crate::format;
use crate::record::{Timestamp, write_json_string};

type Headers = Vec<(String, Option<Vec<u8>>)>;

impl OutputRecord {
    /// Appends the record as one line of JSON, without a line end. [`ReadOptions::records`](super::ReadOptions::records)
    /// reads its time, key, value and headers back exactly.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(b"{\"topic\":");
        write_json_string(&self.topic, out);
        for (name, number) in [("partition", self.partition.into()), ("offset", self.offset), ("time", self.time)] {
            write_name(name, out);
            out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        }
        write_bytes("key", "key_encoding", self.key.as_deref(), out);
        write_value(self.value.as_deref(), out);
        write_headers(&self.headers, out);
        out.push(b'}');
    }

    /// Appends only the value: JSON on one line, `null` for a tombstone, and anything else as it is.
    pub fn write_value(&self, out: &mut Vec<u8>) {
        let bytes = self.value.as_deref().unwrap_or(b"null");
        match str::from_utf8(bytes) {
            Ok(json) if is_json(json) => out.extend_from_slice(on_one_line(json).as_bytes()),
            _ => out.extend_from_slice(bytes),
        }
    }
}

fn write_name(name: &str, out: &mut Vec<u8>) {
    for part in [",\"", name, "\":"] {
        out.extend_from_slice(part.as_bytes());
    }
}

fn write_field(name: &str, text: &str, out: &mut Vec<u8>) {
    write_name(name, out);
    write_json_string(text, out);
}

/// Writes the field `name` as null or text or, with the field `encoding` beside it, as base64.
fn write_bytes(name: &str, encoding: &str, bytes: Option<&[u8]>, out: &mut Vec<u8>) {
    match bytes.map(|bytes| str::from_utf8(bytes).map_err(|_| bytes)) {
        None => {
            write_name(name, out);
            out.extend_from_slice(b"null");
        }
        Some(Ok(text)) => write_field(name, text, out),
        Some(Err(bytes)) => {
            write_field(name, &BASE64.encode(bytes), out);
            write_field(encoding, "base64", out);
        }
    }
}

fn write_value(value: Option<&[u8]>, out: &mut Vec<u8>) {
    match value.map(str::from_utf8) {
        Some(Ok(json)) if is_json(json) => {
            let shown = on_one_line(json);
            write_name("value", out);
            out.extend_from_slice(shown.as_bytes());
            if shown.len() != json.len() || json == "null" {
                write_field("value_exact", json, out);
            }
        }
        Some(Ok(text)) => {
            write_field("value", text, out);
            write_field("value_encoding", "text", out);
        }
        _ => write_bytes("value", "value_encoding", value, out),
    }
}

fn write_headers(headers: &Headers, out: &mut Vec<u8>) {
    let mut names = BTreeSet::new();
    let fits_object = headers
        .iter()
        .all(|(name, value)| names.insert(name) && value.as_deref().is_none_or(|bytes| str::from_utf8(bytes).is_ok()));
    write_name("headers", out);
    out.push(if fits_object { b'{' } else { b'[' });
    for (index, (name, value)) in headers.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        if fits_object {
            write_json_string(name, out);
            out.push(b':');
            match value {
                Some(bytes) => write_json_string(&String::from_utf8_lossy(bytes), out),
                None => out.extend_from_slice(b"null"),
            }
        } else {
            out.extend_from_slice(b"{\"name\":");
            write_json_string(name, out);
            write_bytes("value", "encoding", value.as_deref(), out);
            out.push(b'}');
        }
    }
    out.push(if fits_object { b'}' } else { b']' });
}

/// Unknown fields are refused, or a file of plain values would be read as a file of empty records.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Envelope<'a> {
    #[serde(rename = "topic")]
    _topic: Option<IgnoredAny>,
    #[serde(rename = "partition")]
    _partition: Option<IgnoredAny>,
    #[serde(rename = "offset")]
    _offset: Option<IgnoredAny>,
    #[serde(borrow)]
    time: Option<&'a RawValue>,
    key: Option<&'a RawValue>,
    key_encoding: Option<ByteEncoding>,
    value: &'a RawValue,
    value_encoding: Option<ByteEncoding>,
    value_exact: Option<String>,
    headers: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Header<'a> {
    name: String,
    #[serde(borrow)]
    value: Option<&'a RawValue>,
    encoding: Option<ByteEncoding>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ByteEncoding {
    Text,
    Base64,
}

/// Reads valid JSON that describes a record.
pub(super) fn parse(json: &str) -> Result<InputRecord, String> {
    if !json.starts_with('{') {
        return Err(format!("expected a record such as `{{\"key\": .., \"value\": ..}}`, not `{}`", excerpt(json)));
    }
    let envelope: Envelope =
        from_json(json).map_err(|cause| format!("not a record as `consume` prints it: {cause}"))?;
    let in_field = |field: &'static str| move |cause: String| format!("`{field}`: {cause}");
    let key = envelope.key.map(|key| read_bytes(key, envelope.key_encoding));
    Ok(InputRecord {
        key: key.transpose().map_err(in_field("key"))?,
        value: read_value(&envelope).map_err(in_field("value"))?,
        time: envelope.time.map(read_time).transpose().map_err(in_field("time"))?,
        headers: envelope.headers.map(read_headers).transpose().map_err(in_field("headers"))?.unwrap_or_default(),
    })
}

/// Leaves out the error's position, which is not one in the file.
fn from_json<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, String> {
    serde_json::from_str(json).map_err(|error| {
        let message = error.to_string();
        message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause).to_owned()
    })
}

fn read_value(envelope: &Envelope) -> Result<Option<Vec<u8>>, String> {
    let json = envelope.value.get();
    match (&envelope.value_exact, envelope.value_encoding) {
        // If `value` was edited after it was printed, the edit wins.
        (Some(exact), None) if compact(exact) == compact(json) => Ok(Some(exact.as_bytes().to_vec())),
        _ if json == "null" => Ok(None),
        (_, None) => Ok(Some(json.as_bytes().to_vec())),
        (_, encoding) => read_bytes(envelope.value, encoding).map(Some),
    }
}

/// A string gives its text, and other JSON gives what it would as a computed key.
fn read_bytes(json: &RawValue, encoding: Option<ByteEncoding>) -> Result<Vec<u8>, String> {
    let json = json.get();
    match encoding {
        Some(ByteEncoding::Base64) => {
            BASE64.decode(from_json::<String>(json)?).map_err(|error| format!("invalid base64: {error}"))
        }
        _ if json.starts_with('"') => from_json(json).map(String::into_bytes),
        _ => {
            let mut key = Vec::new();
            let written = format::json::parse(json.as_bytes()).and_then(|value| value.write_key(&mut key));
            written.map(|_| key).map_err(|error| error.to_string())
        }
    }
}

fn read_time(json: &RawValue) -> Result<i64, String> {
    json.get().parse().or_else(|_| {
        let text: String = from_json(json.get()).map_err(|_| "expected whole milliseconds or RFC 3339 text")?;
        Timestamp::parse(&text).map(Timestamp::millis).map_err(|error| error.to_string())
    })
}

fn read_headers(json: &RawValue) -> Result<Headers, String> {
    let headers: Vec<Header> =
        if json.get().starts_with('{') { from_json::<HeaderObject>(json.get())?.0 } else { from_json(json.get())? };
    let read = |header: Header| Ok((header.name, header.value.map(|v| read_bytes(v, header.encoding)).transpose()?));
    headers.into_iter().map(read).collect()
}

/// Headers written as an object, in order and with repeated names kept, which no map type would do.
struct HeaderObject<'a>(Vec<Header<'a>>);

impl<'de> Deserialize<'de> for HeaderObject<'de> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> serde::de::Visitor<'de> for HeaderObject<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object of headers")
    }

    fn visit_map<A: serde::de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry()? {
            self.0.push(Header { name, value, encoding: None });
        }
        Ok(self)
    }
}
