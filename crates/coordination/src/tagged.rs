//! Tagged fields, which let a release add to a group message without changing its version.
//!
//! They follow the message's body, laid out like Kafka's: a count, and then the tag, length and bytes of each field. A
//! reader passes over the tags that it does not know, and has a default for each that is absent. Release 0.1.0 reads
//! only the body and sends no fields.
//!
//! To add a field, give it the next free tag, and a default that describes a release without it. Never reuse a tag. A
//! change that an earlier release must not ignore needs a new [`FormatLevel`] as well.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::versioned::take_versioned;
use super::{Assignment, FormatError, Subscription, message};
use anabranch_types::FormatLevel;

/// The tagged fields of a [`Subscription`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SubscriptionTags {
    /// The highest level that the member's release knows.
    pub known_level: FormatLevel,
    /// The instance has lately shared the group with an earlier release, which may only be restarting.
    pub expects_older_member: bool,
}

/// The tagged fields of an [`Assignment`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AssignmentTags {
    /// The lowest [`SubscriptionTags::known_level`] of the round. A leader that sends none is of release 0.1.0 itself.
    pub oldest_level: FormatLevel,
}

impl SubscriptionTags {
    const KNOWN_LEVEL: u32 = 0;
    const EXPECTS_OLDER_MEMBER: u32 = 1;
}

impl AssignmentTags {
    const OLDEST_LEVEL: u32 = 0;
}

impl Subscription {
    /// The message as it is sent: the body, and then `tags`.
    pub fn encode_tagged(&self, tags: SubscriptionTags) -> Vec<u8> {
        TaggedFields::default()
            .with(SubscriptionTags::KNOWN_LEVEL, &tags.known_level)
            .with(SubscriptionTags::EXPECTS_OLDER_MEMBER, &tags.expects_older_member)
            .append_to(self.encode())
    }

    pub fn decode_tagged(bytes: &[u8]) -> Result<(Self, SubscriptionTags), FormatError> {
        let what = message::SUBSCRIPTION;
        let (subscription, fields) = split(what, bytes)?;
        let tags = SubscriptionTags {
            known_level: fields.get(what, SubscriptionTags::KNOWN_LEVEL)?.unwrap_or(FormatLevel::V1),
            expects_older_member: fields.get(what, SubscriptionTags::EXPECTS_OLDER_MEMBER)?.unwrap_or(false),
        };
        Ok((subscription, tags))
    }
}

impl Assignment {
    /// The message as it is sent: the body, and then `tags`.
    pub fn encode_tagged(&self, tags: AssignmentTags) -> Vec<u8> {
        TaggedFields::default().with(AssignmentTags::OLDEST_LEVEL, &tags.oldest_level).append_to(self.encode())
    }

    pub fn decode_tagged(bytes: &[u8]) -> Result<(Self, AssignmentTags), FormatError> {
        let what = message::ASSIGNMENT;
        let (assignment, fields) = split(what, bytes)?;
        let oldest_level = fields.get(what, AssignmentTags::OLDEST_LEVEL)?.unwrap_or(FormatLevel::V1);
        Ok((assignment, AssignmentTags { oldest_level }))
    }
}

/// The encoded value of each field, by tag.
#[derive(Default)]
struct TaggedFields(BTreeMap<u32, Vec<u8>>);

impl TaggedFields {
    fn with(mut self, tag: u32, value: &impl Serialize) -> Self {
        self.0.insert(tag, append(value, Vec::new()));
        self
    }

    fn append_to(self, body: Vec<u8>) -> Vec<u8> {
        append(&self.0, body)
    }

    fn get<T: DeserializeOwned>(&self, what: &'static str, tag: u32) -> Result<Option<T>, FormatError> {
        self.0.get(&tag).map(|bytes| read(what, bytes)).transpose()
    }
}

/// Reads a message's body, and the fields that follow it.
fn split<T: DeserializeOwned>(what: &'static str, bytes: &[u8]) -> Result<(T, TaggedFields), FormatError> {
    let (body, rest) = take_versioned(what, message::VERSION, bytes)?;
    let fields = if rest.is_empty() { BTreeMap::new() } else { read(what, rest)? };
    Ok((body, TaggedFields(fields)))
}

fn append(value: &impl Serialize, bytes: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("these types hold only text, numbers and collections")
}

fn read<T: DeserializeOwned>(what: &'static str, bytes: &[u8]) -> Result<T, FormatError> {
    postcard::from_bytes(bytes).map_err(|cause| FormatError::Damaged { what, cause: cause.to_string() })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TAGS: AssignmentTags = AssignmentTags { oldest_level: FormatLevel::V2 };

    fn assignment() -> Assignment {
        Assignment { rejoin: true, acceptable_lag: 7, ..Assignment::default() }
    }

    #[test]
    fn a_field_of_a_later_release_is_passed_over() {
        let fields = TaggedFields::default().with(AssignmentTags::OLDEST_LEVEL, &TAGS.oldest_level).with(900, &"new");
        let bytes = fields.append_to(assignment().encode());
        assert_eq!(Assignment::decode_tagged(&bytes).unwrap(), (assignment(), TAGS));
    }

    #[test]
    fn fields_that_are_cut_short_are_damage_and_not_an_earlier_release() {
        let (body, whole) = (assignment().encode(), assignment().encode_tagged(TAGS));
        for length in body.len() + 1..whole.len() {
            assert!(
                matches!(Assignment::decode_tagged(&whole[..length]), Err(FormatError::Damaged { .. })),
                "{length}"
            );
        }
    }
}
