//! Takes the place of `avro/` in a build without that feature. No schema can exist, so no method is ever called.

use super::Coercion;
use super::schemas::left_out;
use crate::record::{Decoded, FieldSpan, Provenance, SchemaFile, SchemaKind, Value, ValueError};

#[derive(Debug, PartialEq)]
pub enum Schema {}

pub fn without_comments(_: &str, _: &str) -> Result<String, String> {
    Err(left_out(SchemaKind::Avro))
}

impl Schema {
    pub fn parse(_: &[SchemaFile]) -> Result<Self, String> {
        Err(left_out(SchemaKind::Avro))
    }

    pub fn read(&self, _: &[u8]) -> Result<Value, ValueError> {
        match *self {}
    }

    pub fn project(&self, _: &[u8], _: &mut Decoded) -> Result<(), ValueError> {
        match *self {}
    }

    pub fn field_spans(&self, _: &[u8]) -> Option<Vec<FieldSpan>> {
        match *self {}
    }

    pub fn accepts(&self, _: &[u8]) -> bool {
        match *self {}
    }

    pub fn check(&self, _: &[u8]) -> Result<(), ValueError> {
        match *self {}
    }

    pub fn resolve(&self, _: &Self, _: &[u8]) -> Result<Vec<u8>, ValueError> {
        match *self {}
    }

    pub fn write(&self, _: &Value, _: Coercion, _: &mut Vec<u8>) -> Result<(), ValueError> {
        match *self {}
    }

    pub fn rewrite(&self, _: &Value, _: &[u8], _: &Provenance<'_>, _: &mut Vec<u8>) -> Result<(), ValueError> {
        match *self {}
    }
}
