//! Decoding Protobuf: one pass checks all of a record, and then only what is asked for is built.

use smol_str::{SmolStr, ToSmolStr};

use super::scan::{self, Validator, WireField, entries};
use super::{Coding, Field, Kind, Label, Message, MessageId, Schema};
use crate::format::wire::{Cursor, ValueBudget, utf8, widen};
use crate::record::{self, Decoded, Number, Value, ValueError};
use anabranch_types::varint;

impl Schema {
    /// Decodes all of `bytes`.
    pub fn read(&self, id: MessageId, bytes: &[u8]) -> Result<Value, ValueError> {
        self.check(id, bytes).map(|()| self.message_value(id, &[bytes]))
    }

    /// Fills the slots of `decoded`, or decodes everything if the message is a well-known type.
    pub fn project(&self, id: MessageId, bytes: &[u8], decoded: &mut Decoded) -> Result<(), ValueError> {
        let message = self.message(id);
        if message.well_known.is_some() {
            return self.read(id, bytes).map(|value| decoded.whole = Some(value));
        }
        self.check(id, bytes)?;
        for (name, slot) in &mut decoded.slots {
            let field = message.fields.iter().find(|field| field.name == *name);
            *slot = field.map(|field| self.search(message, field, entries(bytes)));
        }
        Ok(())
    }

    fn check(&self, id: MessageId, bytes: &[u8]) -> Result<(), ValueError> {
        let mut validator = Validator { schema: self, value_budget: ValueBudget::of(bytes), damaged: None };
        validator.message(self.message(id), bytes, 0).map_err(|damage| damage.describe("Protobuf", validator.damaged))
    }

    /// Decodes a message from all its occurrences. Protobuf merges them, which is the same as reading them as one.
    fn message_value(&self, id: MessageId, fragments: &[&[u8]]) -> Value {
        let message = self.message(id);
        let fields = self.fields(message, fragments);
        message.well_known.and_then(|known| known.to_value(&fields)).unwrap_or_else(|| Value::Map(fields.into()))
    }

    fn fields(&self, message: &Message, fragments: &[&[u8]]) -> Vec<record::Field> {
        let all = fragments.iter().flat_map(|fragment| entries(fragment));
        let mut found: Vec<_> =
            all.clone().filter_map(|entry| Some((message.position(entry.number)?, entry))).collect();
        found.sort_by_key(|(position, _)| *position);
        let mut rest = &found[..];
        let value = |(position, field): (usize, &Field)| {
            let own;
            (own, rest) = rest.split_at(rest.iter().take_while(|entry| entry.0 == position).count());
            let value = match (field.oneof, own) {
                (Some(_), [_, ..]) => self.search(message, field, all.clone()),
                _ => self.field_value(field, own.iter().map(|entry| entry.1)),
            };
            (field.name.clone(), value)
        };
        message.fields.iter().enumerate().map(value).collect()
    }

    /// One field of a message. Setting a member of a oneof clears what was set before.
    fn search<'a>(&self, message: &Message, field: &Field, all: impl Iterator<Item = WireField<'a>> + Clone) -> Value {
        let is_rival = |entry: &WireField<'_>| {
            entry.number != field.number
                && message.position(entry.number).is_some_and(|at| message.fields[at].oneof == field.oneof)
        };
        let rival = field.oneof.and_then(|_| all.clone().enumerate().filter(|(_, entry)| is_rival(entry)).last());
        let since = all.skip(rival.map_or(0, |(at, _)| at + 1));
        self.field_value(field, since.filter(|entry| entry.number == field.number))
    }

    fn field_value<'a>(&self, field: &Field, mut found: impl Iterator<Item = WireField<'a>>) -> Value {
        let Some(first) = found.next() else {
            return match (field.label, &field.kind) {
                (Label::MapValue, Kind::Message(id)) => self.message_value(*id, &[]),
                _ => field.unset.clone(),
            };
        };
        let all = |found| std::iter::once(first).chain(found);
        match (field.label, &field.kind) {
            (Label::Map, Kind::Message(id)) => Value::Map(
                all(found).filter_map(|entry| map_entry(self.fields(self.message(*id), &[entry.bytes]))).collect(),
            ),
            (Label::Repeated { .. }, kind) => {
                let mut items = Vec::new();
                for entry in all(found) {
                    if entry.wire_type == kind.wire_type() {
                        items.push(self.item(kind, entry));
                    } else {
                        let mut packed = Cursor(entry.bytes);
                        let numbers = std::iter::from_fn(|| scan::bits(&mut packed, kind.wire_type()).ok());
                        items.extend(numbers.map(|bits| kind.scalar(bits)));
                    }
                }
                Value::List(items.into())
            }
            (_, Kind::Message(id) | Kind::Group(id)) => match found.next() {
                None => self.message_value(*id, &[first.bytes]),
                Some(second) => {
                    let fragments = [first, second].into_iter().chain(found).map(|entry| entry.bytes);
                    self.message_value(*id, &Vec::from_iter(fragments))
                }
            },
            (_, kind) => self.item(kind, found.last().unwrap_or(first)),
        }
    }

    fn item(&self, kind: &Kind, entry: WireField<'_>) -> Value {
        match kind {
            Kind::String => Value::text(utf8(entry.bytes).unwrap_or_default()),
            Kind::Bytes => Value::Bytes(entry.bytes.into()),
            Kind::Message(id) | Kind::Group(id) => self.message_value(*id, &[entry.bytes]),
            _ => kind.scalar(entry.bits),
        }
    }
}

impl Kind {
    /// The value of a number, boolean or enum. An enum that the schema has no name for is its number.
    pub(super) fn scalar(&self, bits: u64) -> Value {
        match *self {
            Self::Double => Value::Double(f64::from_bits(bits)),
            Self::Float => widen(f32::from_bits(bits as u32)),
            Self::Bool => Value::Bool(bits != 0),
            Self::Integer { coding: Coding::Zigzag, is_long, .. } => {
                Value::Int(varint::unzigzag(if is_long { bits } else { (bits as u32).into() }))
            }
            Self::Integer { is_signed: true, is_long: true, .. } => Value::Int(bits as i64),
            Self::Integer { is_signed: true, .. } => Value::Int((bits as i32).into()),
            Self::Integer { is_long: false, .. } => Value::Int((bits as u32).into()),
            Self::Enum(ref names) => match names.iter().find(|(number, _)| *number == bits as i32) {
                Some((_, name)) => Value::Text(name.clone()),
                None => Value::Int((bits as i32).into()),
            },
            _ => bits
                .try_into()
                .map(Value::Int)
                .ok()
                .or_else(|| Number::parse(bits.to_string().as_bytes()))
                .unwrap_or_default(),
        }
    }
}

fn map_entry(fields: Vec<record::Field>) -> Option<(SmolStr, Value)> {
    match <[_; 2]>::try_from(fields).ok()? {
        [(_, Value::Text(key)), (_, value)] => Some((key, value)),
        [(_, key), (_, value)] => Some((key.to_smolstr(), value)),
    }
}
