//! Parsed schemas of every kind, and the cache of the Schema Registry's answers that each task or command keeps.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::{Coercion, avro, protobuf};
use crate::record::{SchemaKind, SchemaRequest, SchemaText};
use anabranch_types::Millis;

/// Corrupt records can name any number of ids that the registry does not have.
const MAX_UNKNOWN_IDS: usize = 1024;
/// A registry that lags, or is still loading, may find an id a moment after it said that it had none.
const UNKNOWN_FOR_MS: Millis = 2000;

/// A schema that is ready for use.
#[derive(Debug)]
pub enum Schema {
    Avro(avro::Schema),
    Protobuf(protobuf::Schema),
    /// Records are not checked against it.
    Json,
}

impl Schema {
    /// The error names the file and the cause.
    pub fn parse(text: &SchemaText) -> Result<Self, String> {
        match text.kind {
            SchemaKind::Avro => avro::Schema::parse(&text.files).map(Self::Avro),
            SchemaKind::Protobuf => protobuf::Schema::parse(&text.files).map(Self::Protobuf),
            SchemaKind::Json => Ok(Self::Json),
        }
    }

    pub fn kind(&self) -> SchemaKind {
        match self {
            Self::Avro(_) => SchemaKind::Avro,
            Self::Protobuf(_) => SchemaKind::Protobuf,
            Self::Json => SchemaKind::Json,
        }
    }
}

/// Refuses a format that this build has left out.
pub fn require(kind: SchemaKind) -> Result<(), String> {
    let is_built = match kind {
        SchemaKind::Avro => cfg!(feature = "avro"),
        SchemaKind::Protobuf => cfg!(feature = "protobuf"),
        SchemaKind::Json => true,
    };
    is_built.then_some(()).ok_or_else(|| left_out(kind))
}

pub(super) fn left_out(kind: SchemaKind) -> String {
    format!("this build lacks the format `{0}`; build anabranch with the Cargo feature `{0}`", kind.name())
}

/// A schema in the registry.
#[derive(Clone, Debug)]
pub struct RegisteredSchema {
    pub id: u32,
    /// The part of the registry in which `id` has this meaning, unless that is the default one.
    pub context: Option<String>,
    pub schema: Arc<Schema>,
}

/// `None` if the registry says that it has no such schema.
pub type Answer = Option<RegisteredSchema>;

/// What can be asked of the registry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RegistryAccess {
    /// There is no registry. Local schemas are used without framing, and no other schema can be had.
    #[default]
    None,
    Full,
    /// Nothing is registered, so local schemas are written without framing.
    ReadOnly,
    /// There is no registry, and JSON stands in for the formats that would need it.
    Pretend,
}

/// The registry's answers that one task or command has received.
///
/// When they change, codecs are [bound](super::Codec::bind) to them again. So no record takes a lock, and a replay sees
/// the same schemas as the first run did.
#[derive(Clone, Debug, Default)]
pub struct Schemas {
    pub access: RegistryAccess,
    /// Which conversions are allowed when values are written.
    pub coercion: Coercion,
    /// By the subject that it was asked for under, and its id.
    by_id: BTreeMap<(String, u32), Answer>,
    /// Oldest first, each with when [`Self::expire`] first met it.
    unknown_ids: VecDeque<((String, u32), Option<Millis>)>,
    by_subject: BTreeMap<SchemaRequest, Answer>,
}

impl Schemas {
    pub fn new(access: RegistryAccess) -> Self {
        Self { access, ..Self::default() }
    }

    pub fn learn(&mut self, request: SchemaRequest, answer: Answer) {
        match request {
            SchemaRequest::Id { id, subject } => {
                if answer.is_none() {
                    self.unknown_ids.push_back(((subject.clone(), id), None));
                }
                self.by_id.insert((subject, id), answer);
            }
            SchemaRequest::Latest { ref subject, .. } | SchemaRequest::Register { ref subject, .. } => {
                if let Some(registered) = &answer {
                    self.by_id.insert((subject.clone(), registered.id), answer.clone());
                }
                self.by_subject.insert(request, answer);
            }
        }
    }

    /// Forgets the answers that can change. What an id stands for never does.
    pub fn refresh(&mut self) {
        self.by_subject.clear();
        self.forget_unknown_ids(0);
    }

    /// Bounds the number of unknown ids that are remembered. Do not call it before a long replay, which would ask for
    /// them all again.
    pub fn trim(&mut self) {
        self.forget_unknown_ids(MAX_UNKNOWN_IDS);
    }

    /// Forgets the ids that have been unknown for a while, so that they are asked for again. Returns whether codecs
    /// must be bound again. Call it only when no record is going to be replayed.
    pub fn expire(&mut self, now: Millis) -> bool {
        let is_recent = |since: &mut Option<Millis>| now.saturating_sub(*since.get_or_insert(now)) < UNKNOWN_FOR_MS;
        let recent = self.unknown_ids.iter_mut().rev().map_while(|(_, since)| is_recent(since).then_some(())).count();
        let has_expired = recent < self.unknown_ids.len();
        self.forget_unknown_ids(recent);
        has_expired
    }

    fn forget_unknown_ids(&mut self, keep: usize) {
        for (id, _) in self.unknown_ids.drain(..self.unknown_ids.len().saturating_sub(keep)) {
            self.by_id.retain(|known, schema| *known != id || schema.is_some());
        }
    }

    /// The ids that were asked for under `subject`.
    pub(super) fn ids(&self, subject: &str) -> impl Iterator<Item = (u32, Option<&Arc<Schema>>)> {
        let own = self.by_id.range((subject.to_owned(), 0)..=(subject.to_owned(), u32::MAX));
        own.map(|((_, id), answer)| (*id, answer.as_ref().map(|registered| &registered.schema)))
    }

    /// The ids that the registry has said it does not have.
    pub(super) fn unknown_ids(&self) -> impl Iterator<Item = u32> {
        self.unknown_ids.iter().map(|((_, id), _)| *id)
    }

    /// Every schema at hand, with the subject that it was asked for under.
    pub(super) fn registered(&self) -> impl Iterator<Item = (&str, &RegisteredSchema)> {
        self.by_id.iter().filter_map(|((subject, _), answer)| Some((subject.as_str(), answer.as_ref()?)))
    }

    pub fn about_subject(&self, request: &SchemaRequest) -> Option<&Answer> {
        self.by_subject.get(request)
    }
}
