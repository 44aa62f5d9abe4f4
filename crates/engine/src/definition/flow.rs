//! Flows, and where they write.

use serde::Serialize;

use super::canonical::is_located_default;
use super::{At, Expression, Format, KeyFormat, Located, Step};
use anabranch_types::{Name, Retention, Topic};

/// An entry of `flows`.
#[derive(Clone, Debug, Serialize)]
pub struct Flow {
    pub name: Name,
    #[serde(skip)]
    pub at: At,
    /// At least one source, table or flow, each once.
    pub from: Vec<Located<Name>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Step>,
    /// No topic is named twice.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub to: Vec<Sink>,
}

/// One output of a flow.
#[derive(Clone, Debug, Serialize)]
pub struct Sink {
    #[serde(skip)]
    pub at: At,
    pub destination: Destination,
    /// If the file gives none, the position is that of the sink. The same goes for `key_format`.
    #[serde(skip_serializing_if = "is_located_default")]
    pub format: Located<Format>,
    #[serde(skip_serializing_if = "is_located_default")]
    pub key_format: Located<KeyFormat>,
}

/// The topic of a [`Sink`].
#[derive(Clone, Debug, Serialize)]
pub enum Destination {
    Topic {
        topic: Topic,
        /// How many partitions a missing topic is created with. At least 1.
        #[serde(skip_serializing_if = "Option::is_none")]
        partitions: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        retention: Option<Retention>,
    },
    /// `topic_from`: an existing topic, picked for each record.
    Computed {
        topic_from: Expression,
        /// A valid regular expression, anchored so that it must match the whole name.
        allow: String,
    },
}
