//! Parsing `.proto` files, and the ones that need not be supplied.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost_reflect::{DynamicMessage, FieldDescriptor, ReflectMessage, Value};
use protox::file::{File, FileResolver, GoogleFileResolver};

use crate::record::SchemaFile;

/// The compiler limits how deep messages nest, but recurses into an option's value without a limit.
const MAX_LEVELS: usize = 32;

/// Confluent's serializers take these for granted, as they do `google/protobuf/`, and register no reference to them.
const BUILT_IN: [(&str, &str); 8] = [
    (
        "confluent/meta.proto",
        "package confluent; import 'google/protobuf/descriptor.proto';
         message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
         extend google.protobuf.FileOptions { Meta file_meta = 1088; }
         extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
         extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
         extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
         extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }",
    ),
    (
        "confluent/type/decimal.proto",
        "package confluent.type; message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }",
    ),
    ("google/type/date.proto", "package google.type; message Date { int32 year = 1; int32 month = 2; int32 day = 3; }"),
    (
        "google/type/dayofweek.proto",
        "package google.type; enum DayOfWeek { DAY_OF_WEEK_UNSPECIFIED = 0; MONDAY = 1; TUESDAY = 2; WEDNESDAY = 3;
         THURSDAY = 4; FRIDAY = 5; SATURDAY = 6; SUNDAY = 7; }",
    ),
    ("google/type/decimal.proto", "package google.type; message Decimal { string value = 1; }"),
    ("google/type/latlng.proto", "package google.type; message LatLng { double latitude = 1; double longitude = 2; }"),
    (
        "google/type/money.proto",
        "package google.type; message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }",
    ),
    (
        "google/type/timeofday.proto",
        "package google.type;
         message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }",
    ),
];

/// The files that `text` imports, but for the built-in ones.
pub fn imports_of(name: &str, text: &str) -> Result<Vec<String>, String> {
    let imports = parse(name, text)?.file_descriptor_proto().dependency.clone();
    let is_built_in = |name: &str| name.starts_with("google/protobuf/") || BUILT_IN.iter().any(|file| file.0 == name);
    Ok(imports.into_iter().filter(|import| !is_built_in(import)).collect())
}

/// Some serializers register a compiled descriptor in base64, and some registries hand that back.
fn parse(name: &str, text: &str) -> Result<File, String> {
    if let Ok(descriptor @ [_, ..]) = BASE64_STANDARD.decode(text).as_deref() {
        let file = File::decode_file_descriptor_proto(descriptor).map_err(|error| format!("{name}: {error}"))?;
        let mut descriptor = file.file_descriptor_proto().clone();
        check_levels(name, option_levels(&descriptor.transcode_to_dynamic()))?;
        descriptor.name = Some(name.to_owned());
        return Ok(descriptor.into());
    }
    // The parser ends a comment only at a line feed.
    let text = &text.replace("\r\n", "\n").replace('\r', "\n");
    check_levels(name, levels(text))?;
    // Only `Debug` has the line and column.
    File::from_source(name, text).map_err(|error| match format!("{error:?}") {
        // The parser has this one message for both mistakes.
        message if !text.contains("group ") => {
            message.replace("invalid group name", "an import must be a relative path, with no `.` or `..` in it")
        }
        message => message,
    })
}

fn check_levels(name: &str, levels: usize) -> Result<(), String> {
    if levels > MAX_LEVELS {
        return Err(format!("{name}: it is nested deeper than the limit of {MAX_LEVELS} levels"));
    }
    Ok(())
}

/// How deep the options nest that a part of a descriptor still has as text.
fn option_levels(part: &DynamicMessage) -> usize {
    let is_option = part.descriptor().name() == "UninterpretedOption";
    let of_field = |(field, value): (FieldDescriptor, &Value)| match value {
        Value::String(text) if field.name() == "aggregate_value" => levels(text),
        Value::List(names) if is_option => names.len(),
        Value::List(parts) => parts.iter().filter_map(Value::as_message).map(option_levels).max().unwrap_or(0),
        Value::Message(part) => option_levels(part),
        _ => 0,
    };
    part.fields().map(of_field).max().unwrap_or(0)
}

/// How deep `text` nests, outside its comments and strings. An option nests by `{`, by `<` and by the dots in its name.
fn levels(text: &str) -> usize {
    let (mut chars, mut open, mut dots, mut deepest) = (text.chars(), 0_usize, 0, 0);
    while let Some(next) = chars.next() {
        let rest = chars.as_str();
        let after = |rest, end| str::split_once(rest, end).unwrap_or_default().1.chars();
        match next {
            '#' => chars = after(rest, "\n"),
            '/' if rest.starts_with('/') => chars = after(rest, "\n"),
            '/' if rest.starts_with('*') => chars = after(&rest[1..], "*/"),
            '"' | '\'' => {
                while chars.find(|inside| [next, '\n', '\\'].contains(inside)) == Some('\\') {
                    chars.next();
                }
            }
            '{' | '<' => (open, dots) = (open + 1, 0),
            '}' | '>' => (open, dots) = (open.saturating_sub(1), 0),
            '.' => dots += 1,
            ';' | '=' | ',' | ':' => dots = 0,
            _ => {}
        }
        deepest = deepest.max(open).max(dots);
    }
    deepest
}

/// Finds imports among a schema's own files and the built-in ones, and never on disk.
pub(super) struct Imports(Vec<File>);

impl Imports {
    pub fn parse(files: &[SchemaFile]) -> Result<Self, String> {
        files.iter().map(|file| parse(&file.name, &file.text)).collect::<Result<_, _>>().map(Self)
    }
}

impl FileResolver for Imports {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        GoogleFileResolver::new().open_file(name).or_else(|missing| {
            match (self.0.iter().find(|file| file.name() == name), BUILT_IN.iter().find(|file| file.0 == name)) {
                (Some(file), _) => Ok(file.clone()),
                (None, Some((_, text))) => File::from_source(name, &format!("syntax = 'proto3'; {text}")),
                (None, None) => Err(missing),
            }
        })
    }
}
