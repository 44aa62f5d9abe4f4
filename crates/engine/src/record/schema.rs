//! What reading or writing a record may need from the Schema Registry.

use std::fmt;
use std::sync::Arc;

/// A language of schemas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SchemaKind {
    Avro,
    Protobuf,
    Json,
}

impl SchemaKind {
    /// The word that a topology uses for the format.
    pub fn name(self) -> &'static str {
        match self {
            Self::Avro => "avro",
            Self::Protobuf => "protobuf",
            Self::Json => "json",
        }
    }
}

/// A schema as it is written, with all that it refers to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SchemaText {
    pub kind: SchemaKind,
    /// Each comes after those that it refers to, so the schema itself is last.
    pub files: Vec<SchemaFile>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SchemaFile {
    /// What other files refer to it by.
    pub name: String,
    pub text: String,
    pub references: Vec<String>,
}

/// A question for the registry. `Display` says what is waited for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SchemaRequest {
    /// The schema that a record names. Each context of a registry has its own ids, and the subject decides which.
    Id { id: u32, subject: String },
    /// The subject's latest schema, which must be of this kind and have this message, if they are given.
    Latest { subject: String, kind: Option<SchemaKind>, message: Option<String>, may_be_absent: bool },
    /// The id of a local schema, which is registered under the subject if it is not there yet.
    Register { subject: String, schema: Arc<SchemaText> },
}

impl fmt::Display for SchemaRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id { id, .. } => write!(f, "schema {id}"),
            Self::Latest { subject, .. } => write!(f, "the latest schema of subject `{subject}`"),
            Self::Register { subject, .. } => write!(f, "the id of the local schema under subject `{subject}`"),
        }
    }
}
