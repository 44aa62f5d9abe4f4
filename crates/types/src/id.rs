//! Names, ids, offsets and digests, each its own type so that one cannot stand in for another.

use std::borrow::Borrow;
use std::fmt;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

macro_rules! text_id {
    ($(#[$doc:meta])* $id:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $id(SmolStr);

        impl $id {
            /// Wraps text that the caller has checked.
            pub fn new(text: impl AsRef<str>) -> Self {
                Self(SmolStr::new(text))
            }

            /// The text itself.
            #[inline]
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $id {
            #[inline]
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

macro_rules! number_id {
    ($(#[$doc:meta])* $id:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $id(#[serde(with = "hex_or_bytes")] pub u64);

        impl fmt::Display for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:016x}", self.0)
            }
        }
    };
}

/// Serializes an id as hex in JSON, whose readers would round a large number, and as exactly 8 bytes elsewhere.
mod hex_or_bytes {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

    pub fn serialize<S: Serializer>(id: &u64, to: S) -> Result<S::Ok, S::Error> {
        if to.is_human_readable() { format!("{id:016x}").serialize(to) } else { id.to_be_bytes().serialize(to) }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
        if from.is_human_readable() {
            return u64::from_str_radix(&String::deserialize(from)?, 16).map_err(de::Error::custom);
        }
        Deserialize::deserialize(from).map(u64::from_be_bytes)
    }
}

text_id! {
    /// The name of an application, topology, source, flow, stage or step.
    Name
}

text_id! {
    /// The name of a topic.
    Topic
}

number_id! {
    /// The digest of what instances must agree on to share a topology, its name included.
    LayoutId
}

number_id! {
    /// The digest of everything that affects a topology's behaviour.
    Revision
}

number_id! {
    /// The digest of a part of a topology's logic.
    #[derive(Default)]
    LogicDigest
}

number_id! {
    /// Identifies an instance across restarts. It is stored in the state directory.
    ProcessId
}

impl Name {
    /// Checks that `text` is 1 to 64 of `a-z A-Z 0-9 _ -`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let legal = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-');
        if (1..=64).contains(&text.len()) && text.bytes().all(legal) {
            return Ok(Self::new(text));
        }
        Err(format!("`{}` is not a valid name: use 1 to 64 letters, digits, `_` or `-`", text.escape_debug()))
    }
}

impl Topic {
    /// Checks `text` by Kafka's rules for topic names.
    pub fn parse(text: &str) -> Result<Self, String> {
        let legal = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-' | b'.');
        if (1..=249).contains(&text.len()) && text.bytes().all(legal) && !matches!(text, "." | "..") {
            return Ok(Self::new(text));
        }
        Err(format!(
            "`{}` is not a valid topic name: use 1 to 249 letters, digits, `.`, `_` or `-`",
            text.escape_debug()
        ))
    }
}

/// The log's id for a topic, which distinguishes the topic from a deleted one of the same name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TopicId(pub [u8; 16]);

/// A position in a partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Offset(pub i64);

impl Offset {
    /// The position after this one.
    #[inline]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// How many offsets lie between this one and `end`.
    #[inline]
    pub fn distance_to(self, end: Self) -> u64 {
        u64::try_from(end.0 - self.0).unwrap_or(0)
    }
}

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One partition of a topic.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Partition {
    pub topic: Topic,
    pub index: u32,
}

impl Partition {
    pub fn new(topic: &Topic, index: u32) -> Self {
        Self { topic: topic.clone(), index }
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "topic `{}` partition {}", self.topic, self.index)
    }
}

/// One partition of a stage, shown as `revenue/orders/0`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId {
    pub topology: Name,
    pub stage: Name,
    pub partition: u32,
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.topology, self.stage, self.partition)
    }
}
