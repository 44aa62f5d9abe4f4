//! Takes the place of `protobuf/` in a build without that feature. No schema can exist, so no method is ever called.

use super::Coercion;
use super::schemas::left_out;
use crate::record::{Decoded, FieldSpan, Provenance, SchemaFile, SchemaKind, Value, ValueError};

#[derive(Debug)]
pub enum Schema {}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MessageId(());

pub fn imports_of(_: &str, _: &str) -> Result<Vec<String>, String> {
    Err(left_out(SchemaKind::Protobuf))
}

impl Schema {
    pub fn parse(_: &[SchemaFile]) -> Result<Self, String> {
        Err(left_out(SchemaKind::Protobuf))
    }

    pub fn find(&self, _: Option<&str>) -> Result<MessageId, String> {
        match *self {}
    }

    pub fn full_name(&self, _: MessageId) -> &str {
        match *self {}
    }

    pub fn short_name(&self, _: MessageId) -> &str {
        match *self {}
    }

    pub fn named(&self, _: &str) -> Option<MessageId> {
        match *self {}
    }

    pub fn lookalike(&self, _: MessageId, _: &Value) -> Option<MessageId> {
        match *self {}
    }

    pub fn follow_indexes<'a>(&self, _: &'a [u8]) -> Option<(MessageId, &'a [u8])> {
        match *self {}
    }

    pub fn write_indexes(&self, _: MessageId, _: &mut Vec<u8>) {
        match *self {}
    }

    pub fn read(&self, _: MessageId, _: &[u8]) -> Result<Value, ValueError> {
        match *self {}
    }

    pub fn project(&self, _: MessageId, _: &[u8], _: &mut Decoded) -> Result<(), ValueError> {
        match *self {}
    }

    pub fn field_spans(&self, _: MessageId, _: &[u8]) -> Option<Vec<FieldSpan>> {
        match *self {}
    }

    pub fn rewrite(&self, _: MessageId, _: &Value, _: &Provenance<'_>, _: &mut Vec<u8>) -> Result<(), ValueError> {
        match *self {}
    }

    pub fn write(&self, _: MessageId, _: &Value, _: Coercion, _: &mut Vec<u8>) -> Result<(), ValueError> {
        match *self {}
    }
}
