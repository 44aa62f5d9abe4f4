//! Writing values as Protobuf.

use super::scan::{DELIMITED, GROUP_END};
use super::{Coding, Field, Kind, Label, Message, MessageId, Schema};
use crate::format::coercion::{self, Coercion, CoercionResult, SchemaMismatch};
use crate::format::json;
use crate::record::{Map, Value, ValueError};
use anabranch_types::varint;

impl Schema {
    /// Appends `value` as the message `id`. A field that is missing or null is not set.
    pub fn write(&self, id: MessageId, value: &Value, coercion: Coercion, out: &mut Vec<u8>) -> Result<(), ValueError> {
        Writer { schema: self, coercion, out }.message(id, value).map_err(|mismatch| mismatch.describe("Protobuf"))
    }
}

struct Writer<'a> {
    schema: &'a Schema,
    coercion: Coercion,
    out: &'a mut Vec<u8>,
}

impl Writer<'_> {
    fn message(&mut self, id: MessageId, value: &Value) -> CoercionResult<()> {
        let message = self.schema.message(id);
        match message.well_known {
            Some(known) => self.fields(message, &known.to_fields(value, self.coercion)?),
            None => self.fields(message, coercion::map(value)?),
        }
    }

    fn fields(&mut self, message: &Message, map: &Map) -> CoercionResult<()> {
        let renamed = self.coercion.renamed(map, message.fields.iter().map(|field| field.name.as_str()));
        let map = renamed.as_ref().unwrap_or(map);
        let (mut found, mut members) = (0, Vec::<&Field>::new());
        for field in message.by_number.iter().map(|(_, position)| &message.fields[*position]) {
            let given = map.get(&field.name).or_else(|| map.get(&field.json_name)).map(coercion::plain);
            found += usize::from(given.is_some());
            let written = match given.filter(|value| !self.is_unset(&field.kind, value)) {
                None if field.label == Label::Required => Err(SchemaMismatch::new("it is required, and missing")),
                None => Ok(()),
                Some(_) if let Some(rival) = members.iter().find(|member| member.oneof == field.oneof) => {
                    Err(SchemaMismatch::new(format_args!("`{}` is set too, and they are in one `oneof`", rival.name)))
                }
                Some(value) => {
                    members.extend(field.oneof.map(|_| field));
                    self.field(field, value)
                }
            };
            written.map_err(|mismatch| mismatch.in_field(&field.name))?;
        }
        if found < map.fields().len() {
            let is_known = |name: &str| {
                message
                    .fields
                    .iter()
                    .any(|field| field.name == name || field.json_name == name && map.get(&field.name).is_none())
            };
            if let Some((name, _)) = map.fields().iter().find(|(name, _)| !is_known(name)) {
                return Err(SchemaMismatch::unknown_field(name, self.coercion));
            }
        }
        Ok(())
    }

    fn is_unset(&self, kind: &Kind, value: &Value) -> bool {
        if matches!(kind, Kind::String | Kind::Bytes) { value.is_null() } else { self.coercion.is_null(value) }
    }

    fn field(&mut self, field: &Field, value: &Value) -> CoercionResult<()> {
        match (field.label, &field.kind) {
            (Label::Map, Kind::Message(id)) => coercion::map(value)?.fields().iter().try_for_each(|(name, value)| {
                self.tag(field.number, DELIMITED);
                self.delimited(|writer| writer.entry(*id, name, value)).map_err(|mismatch| mismatch.in_field(name))
            }),
            (Label::Repeated { is_packed }, kind) => {
                let mut items = coercion::list(value)?.iter().enumerate();
                if !is_packed || items.len() == 0 {
                    return items
                        .try_for_each(|(at, item)| self.tagged(field, item).map_err(|mismatch| mismatch.in_item(at)));
                }
                self.tag(field.number, DELIMITED);
                self.delimited(|writer| {
                    items.try_for_each(|(at, item)| writer.item(kind, item).map_err(|mismatch| mismatch.in_item(at)))
                })
            }
            (Label::Implicit, kind) => {
                let start = self.out.len();
                self.tag(field.number, kind.wire_type());
                let after_tag = self.out.len();
                self.item(kind, value)?;
                // Every type's default, and nothing else, is written as zeros.
                if self.out[after_tag..].iter().all(|byte| *byte == 0) {
                    self.out.truncate(start);
                }
                Ok(())
            }
            _ => self.tagged(field, value),
        }
    }

    fn entry(&mut self, id: MessageId, name: &str, value: &Value) -> CoercionResult<()> {
        let [key_field, value_field] = &self.schema.message(id).fields[..] else {
            return Err(SchemaMismatch::new("the schema's map has no key and value"));
        };
        let parsed = if matches!(key_field.kind, Kind::String) { None } else { json::parse(name.as_bytes()).ok() };
        self.tagged(key_field, &parsed.unwrap_or_else(|| Value::text(name)))?;
        self.tagged(value_field, value)
    }

    fn tagged(&mut self, field: &Field, value: &Value) -> CoercionResult<()> {
        self.tag(field.number, field.kind.wire_type());
        self.item(&field.kind, value)?;
        if let Kind::Group(_) = field.kind {
            self.tag(field.number, GROUP_END);
        }
        Ok(())
    }

    fn item(&mut self, kind: &Kind, value: &Value) -> CoercionResult<()> {
        let (value, coercion) = (coercion::plain(value), self.coercion);
        match *kind {
            Kind::Double => self.out.extend(coercion.double(value)?.to_le_bytes()),
            Kind::Float => self.out.extend(coercion.float(value)?.to_le_bytes()),
            Kind::Bool => self.out.push(coercion.boolean(value)?.into()),
            Kind::String => self.bytes(coercion.text(value)?.as_bytes()),
            Kind::Bytes => self.bytes(&coercion.bytes(value)?),
            Kind::Integer { coding, is_signed, is_long } => {
                let bits = match (is_signed, is_long) {
                    (true, true) => coercion.integer::<i64>(value, "int64")? as u64,
                    (true, false) => coercion.integer::<i32>(value, "int32")? as u64,
                    (false, true) => coercion.integer::<u64>(value, "uint64")?,
                    (false, false) => coercion.integer::<u32>(value, "uint32")?.into(),
                };
                match coding {
                    Coding::Varint => varint::put(bits, self.out),
                    Coding::Zigzag => varint::put_signed(bits as i64, self.out),
                    Coding::Fixed => self.out.extend(&bits.to_le_bytes()[..if is_long { 8 } else { 4 }]),
                }
            }
            Kind::Enum(_) if coercion.is_number(value) => {
                varint::put(coercion.integer::<i32>(value, "an enum")? as u64, self.out)
            }
            Kind::Enum(ref names) => {
                let text = coercion.text(value)?;
                let position =
                    coercion.symbol(&text, names.iter().map(|(_, name)| name.as_str())).ok_or_else(|| {
                        let names: Vec<_> = names.iter().map(|(_, name)| name.as_str()).collect();
                        SchemaMismatch::new(format_args!("expected one of {}", names.join(", ")))
                    })?;
                varint::put(names[position].0 as u64, self.out);
            }
            Kind::Message(id) => self.delimited(|writer| writer.message(id, value))?,
            Kind::Group(id) => self.message(id, value)?,
        }
        Ok(())
    }

    fn tag(&mut self, number: u32, wire_type: u8) {
        varint::put(u64::from(number) << 3 | u64::from(wire_type), self.out);
    }

    fn bytes(&mut self, bytes: &[u8]) {
        varint::put(bytes.len() as u64, self.out);
        self.out.extend_from_slice(bytes);
    }

    /// Puts its length before whatever `write` appends.
    fn delimited(&mut self, write: impl FnOnce(&mut Self) -> CoercionResult<()>) -> CoercionResult<()> {
        let start = self.out.len();
        write(self)?;
        let length = self.out.len() - start;
        varint::put(length as u64, self.out);
        let written = &mut self.out[start..];
        written.rotate_right(written.len() - length);
        Ok(())
    }
}
