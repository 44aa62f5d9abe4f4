//! Protobuf's binary encoding, read straight into values.
//!
//! A message is a map with every field of its schema, under the name that the schema gives it. One that was not set is
//! its default, or null if the schema can tell that it was not. An enum is its name, and well-known types become
//! timestamps, durations, decimals and plain values.

mod compile;
mod imports;
mod read;
mod rewrite;
mod scan;
#[cfg(test)]
mod tests;
mod well_known;
mod write;

pub use imports::imports_of;
use smol_str::SmolStr;

use super::wire::{Cursor, WireError, WireResult};
use crate::record::Value;
use anabranch_types::varint;
use well_known::WellKnown;

/// A compiled file, with the messages that it imports.
#[derive(Debug)]
pub struct Schema {
    messages: Vec<Message>,
    /// The file's own outermost messages, in order.
    outermost: Vec<MessageId>,
}

/// A message's position in its [`Schema`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MessageId(usize);

#[derive(Debug)]
struct Message {
    full_name: String,
    /// As the registry's framing names it. Empty if it is from another file.
    indexes: Vec<i64>,
    nested: Vec<MessageId>,
    /// In the schema's order.
    fields: Vec<Field>,
    /// Each field's number and its position in `fields`, sorted.
    by_number: Vec<(u32, usize)>,
    /// Whether a field is [`Label::Required`] or a [`Label::MapValue`].
    checks_missing_fields: bool,
    well_known: Option<WellKnown>,
}

#[derive(Debug)]
struct Field {
    name: SmolStr,
    /// In camel case, which is also taken on writing.
    json_name: SmolStr,
    number: u32,
    kind: Kind,
    label: Label,
    /// Fields with the same one exclude each other.
    oneof: Option<i32>,
    /// Its value where it is not set.
    unset: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Label {
    /// Its default is not written, and cannot be told from not being set.
    Implicit,
    Optional,
    Required,
    Repeated {
        is_packed: bool,
    },
    /// Repeated messages of a key and a value.
    Map,
    /// A message as the value of a map. Writers may leave out an empty one.
    MapValue,
}

#[derive(Debug)]
enum Kind {
    Double,
    Float,
    Integer { coding: Coding, is_signed: bool, is_long: bool },
    Bool,
    String,
    Bytes,
    Enum(Vec<(i32, SmolStr)>),
    Message(MessageId),
    Group(MessageId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Coding {
    Varint,
    Zigzag,
    Fixed,
}

impl Schema {
    fn message(&self, id: MessageId) -> &Message {
        &self.messages[id.0]
    }

    /// The message called `name`, with or without its package. With no name, the file's first.
    pub fn find(&self, name: Option<&str>) -> Result<MessageId, String> {
        let own = || (0..self.messages.len()).map(MessageId).filter(|id| !self.message(*id).indexes.is_empty());
        let Some(name) = name else { return self.outermost.first().copied().ok_or("it has no message".into()) };
        let (name, suffix) = (name.trim_start_matches('.'), format!(".{name}"));
        let shortest = || {
            own()
                .filter(|id| self.message(*id).full_name.ends_with(&suffix))
                .min_by_key(|id| self.message(*id).indexes.len())
        };
        self.named(name).or_else(shortest).ok_or_else(|| {
            let names: Vec<_> = self.outermost.iter().map(|id| self.message(*id).full_name.as_str()).collect();
            format!("it has no message `{name}`; it has `{}`", names.join("`, `"))
        })
    }

    pub fn full_name(&self, id: MessageId) -> &str {
        &self.message(id).full_name
    }

    /// Without its package, and any message that it is inside.
    pub fn short_name(&self, id: MessageId) -> &str {
        self.full_name(id).rsplit('.').next().unwrap_or_default()
    }

    /// The file's own message whose full name is `name`.
    pub fn named(&self, name: &str) -> Option<MessageId> {
        self.messages.iter().position(|message| message.full_name == name && !message.indexes.is_empty()).map(MessageId)
    }

    /// An outermost message other than `id` that has exactly the fields of `value`, as one that was read from it would.
    pub fn lookalike(&self, id: MessageId, value: &Value) -> Option<MessageId> {
        let Value::Map(map) = value else { return None };
        self.outermost.iter().copied().filter(|other| *other != id).find(|other| {
            let fields = &self.message(*other).fields;
            !fields.is_empty()
                && fields.len() == map.fields().len()
                && fields.iter().all(|field| map.get(&field.name).is_some())
        })
    }

    /// The message that the indexes at the start of `bytes` name, and the bytes after them.
    pub fn follow_indexes<'a>(&self, bytes: &'a [u8]) -> Option<(MessageId, &'a [u8])> {
        let (mut choices, mut chosen) = (&self.outermost, None);
        let rest = each_index(bytes, |index| {
            let id = *usize::try_from(index).ok().and_then(|index| choices.get(index)).ok_or(WireError::Index)?;
            (choices, chosen) = (&self.message(id).nested, Some(id));
            Ok(())
        });
        chosen.zip(rest.ok())
    }

    /// Appends the indexes that name `message`.
    pub fn write_indexes(&self, message: MessageId, out: &mut Vec<u8>) {
        match &self.message(message).indexes[..] {
            [0] => out.push(0),
            indexes => [indexes.len() as i64].iter().chain(indexes).for_each(|number| varint::put_signed(*number, out)),
        }
    }
}

/// A count of zero is short for the one index 0.
fn each_index(bytes: &[u8], mut visit: impl FnMut(i64) -> WireResult<()>) -> WireResult<&[u8]> {
    let mut input = Cursor(bytes);
    match input.zigzag()? {
        ..0 => return Err(WireError::Length),
        0 => visit(0)?,
        count => (0..count).try_for_each(|_| visit(input.zigzag()?))?,
    }
    Ok(input.0)
}

impl Message {
    /// The position in `fields` of the one with this number.
    #[inline]
    fn position(&self, number: u32) -> Option<usize> {
        // Fields are mostly numbered from 1 without gaps.
        match self.by_number.get((number as usize).wrapping_sub(1)) {
            Some(&(found, position)) if found == number => Some(position),
            _ => self.by_number.binary_search_by_key(&number, |entry| entry.0).ok().map(|at| self.by_number[at].1),
        }
    }
}
