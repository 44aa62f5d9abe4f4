//! Descriptors, boiled down to what reading and writing need.

use std::collections::BTreeMap;

use prost_reflect::{Cardinality, FieldDescriptor, Kind as Declared, MessageDescriptor, Value as Preset};

use super::imports::Imports;
use super::well_known::WellKnown;
use super::{Coding, Field, Kind, Label, Message, MessageId, Schema};
use crate::format::wire::widen;
use crate::record::{SchemaFile, Value};

type Ids = BTreeMap<String, MessageId>;

impl Schema {
    /// The schema in the last of `files`, which may import the others.
    pub fn parse(files: &[SchemaFile]) -> Result<Self, String> {
        let root = &files.last().ok_or("the schema is empty")?.name;
        let mut compiler = protox::Compiler::with_file_resolver(Imports::parse(files)?);
        compiler.open_file(root).map_err(|error| format!("{error:?}"))?;
        let pool = compiler.descriptor_pool();
        let file = pool.get_file_by_name(root).ok_or_else(|| format!("`{root}` is not a name for a .proto file"))?;

        let ids: Ids =
            pool.all_messages().enumerate().map(|(at, one)| (one.full_name().into(), MessageId(at))).collect();
        let message = |declared: MessageDescriptor| {
            let fields =
                declared.descriptor_proto().field.iter().filter_map(|one| declared.get_field(one.number() as u32));
            let fields: Vec<_> = fields.map(|one| field(&one, &ids)).collect();
            let mut by_number: Vec<_> = fields.iter().enumerate().map(|(at, field)| (field.number, at)).collect();
            by_number.sort_unstable();
            // A path alternates between a field of the descriptor and a position in it.
            let indexes = declared.path().iter().skip(1).step_by(2).map(|index| i64::from(*index));
            Message {
                full_name: declared.full_name().into(),
                indexes: indexes.filter(|_| declared.parent_file() == file).collect(),
                nested: declared.child_messages().map(|child| ids[child.full_name()]).collect(),
                checks_missing_fields: fields
                    .iter()
                    .any(|field| matches!(field.label, Label::Required | Label::MapValue)),
                well_known: WellKnown::of(declared.full_name()),
                fields,
                by_number,
            }
        };
        let outermost = file.messages().map(|message| ids[message.full_name()]).collect();
        Ok(Self { messages: pool.all_messages().map(message).collect(), outermost })
    }
}

fn field(declared: &FieldDescriptor, ids: &Ids) -> Field {
    let integer = |coding, is_signed, is_long| Kind::Integer { coding, is_signed, is_long };
    let kind = match declared.kind() {
        Declared::Double => Kind::Double,
        Declared::Float => Kind::Float,
        Declared::Int32 => integer(Coding::Varint, true, false),
        Declared::Int64 => integer(Coding::Varint, true, true),
        Declared::Uint32 => integer(Coding::Varint, false, false),
        Declared::Uint64 => integer(Coding::Varint, false, true),
        Declared::Sint32 => integer(Coding::Zigzag, true, false),
        Declared::Sint64 => integer(Coding::Zigzag, true, true),
        Declared::Fixed32 => integer(Coding::Fixed, false, false),
        Declared::Fixed64 => integer(Coding::Fixed, false, true),
        Declared::Sfixed32 => integer(Coding::Fixed, true, false),
        Declared::Sfixed64 => integer(Coding::Fixed, true, true),
        Declared::Bool => Kind::Bool,
        Declared::String => Kind::String,
        Declared::Bytes => Kind::Bytes,
        // In the order of the file, since a number with aliases is read as its first name.
        Declared::Enum(names) => Kind::Enum(
            names.enum_descriptor_proto().value.iter().map(|one| (one.number(), one.name().into())).collect(),
        ),
        Declared::Message(message) if declared.is_group() => Kind::Group(ids[message.full_name()]),
        Declared::Message(message) => Kind::Message(ids[message.full_name()]),
    };
    let is_entry = declared.parent_message().is_map_entry();
    let label = match declared.cardinality() {
        Cardinality::Repeated if declared.is_map() => Label::Map,
        Cardinality::Repeated => Label::Repeated { is_packed: declared.is_packed() },
        Cardinality::Required => Label::Required,
        Cardinality::Optional if is_entry && matches!(kind, Kind::Message(_)) => Label::MapValue,
        Cardinality::Optional if declared.supports_presence() => Label::Optional,
        Cardinality::Optional => Label::Implicit,
    };
    let proto = declared.field_descriptor_proto();
    // With their defaults, all the members of a oneof would look set.
    let has_default = proto.default_value.is_some() && declared.containing_oneof().is_none();
    let unset = match label {
        Label::Map => Value::Map(Vec::new().into()),
        Label::Repeated { .. } => Value::List(Vec::new().into()),
        Label::MapValue => Value::Null,
        _ if label == Label::Implicit || is_entry || has_default => default(declared, &kind),
        _ => Value::Null,
    };
    Field {
        name: declared.name().into(),
        json_name: declared.json_name().into(),
        number: declared.number(),
        // A proto3 `optional` is alone in a oneof, and looking for its rivals would take a pass over the message.
        oneof: proto.oneof_index.filter(|_| !proto.proto3_optional()),
        kind,
        label,
        unset,
    }
}

fn default(declared: &FieldDescriptor, kind: &Kind) -> Value {
    match Preset::default_value_for_field(declared) {
        Preset::Bool(flag) => Value::Bool(flag),
        Preset::I32(number) => Value::Int(number.into()),
        Preset::I64(number) => Value::Int(number),
        Preset::U32(number) => Value::Int(number.into()),
        Preset::U64(number) => kind.scalar(number),
        Preset::F32(number) => widen(number),
        Preset::F64(number) => Value::Double(number),
        Preset::String(text) => Value::text(text),
        Preset::Bytes(bytes) => Value::Bytes(bytes[..].into()),
        Preset::EnumNumber(number) => kind.scalar(number as u64),
        Preset::Message(_) | Preset::List(_) | Preset::Map(_) => Value::Null,
    }
}
