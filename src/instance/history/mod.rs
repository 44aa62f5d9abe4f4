//! A topology's last revisions, and going back to one of them.

mod line_diff;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::everywhere::{save_elsewhere, save_here};
use super::{Error, ErrorKind, Instance, Result, parse_name};
use crate::http::{Change, Save};
use anabranch_coordination::{Channel, HistoryRecord};

/// The fewest digits that stand for a revision. Anything shorter can only be an entry's number.
const MIN_REVISION_DIGITS: usize = 6;

/// The last 20 revisions of a topology.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct History {
    /// The topology's name.
    pub name: String,
    /// The newest comes first.
    pub revisions: Vec<HistoryEntry>,
}

/// One revision of a topology, and how it arrived.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct HistoryEntry {
    /// Counts the topology's entries from 1. A revision that returns gets a new number.
    pub number: u32,
    /// The digest of the definition, as status shows it.
    pub revision: String,
    /// When it arrived, in milliseconds since the Unix epoch.
    pub time: i64,
    /// How it arrived: `file`, `api` or `library`.
    pub via: String,
    /// Whether the request to the API had the instance's token.
    pub has_token: bool,
    /// The instance that recorded it.
    pub instance: String,
    /// The topology's name at that time, if it has been renamed since.
    pub former_name: Option<String>,
    /// For each input topic and partition, the next offset as it was committed when the revision arrived.
    pub offsets: BTreeMap<String, Vec<Option<i64>>>,
    /// The file as it was written, without overrides. A text of more than 256 KiB is not kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// How `text` differs from that of the entry before, as a unified diff. The oldest entry adds all its lines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
}

impl Instance {
    /// The last 20 revisions of `name`, whichever instances they reached. They are kept until the topology is purged.
    pub async fn history(&self, name: &str) -> Result<History> {
        let records = self.history_records(name).await?;
        let (mut revisions, mut before) = (Vec::new(), Some(""));
        for record in &records {
            let text = record.text.as_deref();
            let diff = before.zip(text).map(|(before, text)| line_diff::unified(before, text));
            revisions.push(HistoryEntry { diff, ..entry_of(record) });
            before = text;
        }
        revisions.reverse();
        Ok(History { name: name.to_owned(), revisions })
    }

    /// Saves the text of an earlier revision of `name` into the watched folder of every instance, as an edit like any
    /// other. `revision` is an entry's number, or at least the first six digits of its revision. Without it, this takes
    /// the last entry whose text differs from the newest.
    ///
    /// It is an error if this instance refuses the edit. If another does, or cannot be reached, [`Change::error`] says
    /// so, and calling this again with the same `revision` is safe.
    pub async fn rollback(&self, name: &str, revision: Option<&str>) -> Result<Change> {
        let (save, name) = (Save::new(self.rollback_text(name, revision).await?), name.to_owned());
        self.to_the_end(|instance| async move {
            let here = save_here(&instance, &name, save.clone()).await?;
            Ok(save_elsewhere(&instance, &name, here, &save).await)
        })
        .await?
    }

    /// The text that a rollback of `name` to `revision` would save.
    pub(crate) async fn rollback_text(&self, name: &str, revision: Option<&str>) -> Result<String> {
        let records = self.history_records(name).await?;
        let record = match revision {
            Some(revision) => find(&records, name, revision)?,
            None => {
                let newest = records.last().map(|record| &record.text);
                records.iter().rfind(|record| Some(&record.text) != newest).ok_or_else(|| {
                    Error::new(ErrorKind::Refused, format!("the history of `{name}` has no earlier text to go back to"))
                })?
            }
        };
        let cause = match (&record.text, &record.former_name) {
            (Some(text), None) => return Ok(text.clone()),
            (None, _) => "its text was too large for the history to keep".to_owned(),
            (Some(_), Some(former)) => {
                format!("its text defines `{former}`. Take that text from the history, change its `name`, and save it")
            }
        };
        let message = format!("cannot roll `{name}` back to revision {}: {cause}", record.id.revision);
        Err(Error::new(ErrorKind::Refused, message))
    }

    /// Oldest first.
    async fn history_records(&self, name: &str) -> Result<Vec<HistoryRecord>> {
        let name = parse_name(name)?;
        self.call(|core| async move {
            // A new application gets its format level in its first round.
            core.context.instance.until(|instance| instance.members.is_ready().then_some(())).await;
            let records = core.context.history(&name).await?;
            let (level, is_described) =
                core.context.catalog(|catalog| (catalog.format_level(), catalog.describes(&name)));
            if records.is_empty() && !is_described && core.definitions.get(&name).is_none() {
                return Err(Error::not_found(&name));
            }
            if !level.keeps_history() {
                let message = "the history begins once every instance is upgraded and one park timeout has passed";
                return Err(Error::new(ErrorKind::Refused, message));
            }
            Ok(records)
        })
        .await
    }
}

/// The newest of `records` that `wanted` names, by its number or by the start of its revision.
fn find<'a>(records: &'a [HistoryRecord], name: &str, wanted: &str) -> Result<&'a HistoryRecord> {
    let is_wanted = |record: &&HistoryRecord| {
        record.id.number.to_string() == wanted
            || wanted.len() >= MIN_REVISION_DIGITS && record.id.revision.to_string().starts_with(wanted)
    };
    let (mut found, wanted) = (records.iter().rev().filter(is_wanted), wanted.escape_debug());
    let Some(newest) = found.next() else {
        let message =
            format!("the history of `{name}` has no revision `{wanted}`; give a number or a revision from it");
        return Err(Error::new(ErrorKind::NotFound, message));
    };
    match found.find(|other| other.id.revision != newest.id.revision) {
        None => Ok(newest),
        Some(other) => {
            let (one, other) = (newest.id.revision, other.id.revision);
            Err(Error::new(ErrorKind::Invalid, format!("`{wanted}` could be {one} or {other}; give a whole revision")))
        }
    }
}

fn entry_of(record: &HistoryRecord) -> HistoryEntry {
    let (via, has_token) = match record.channel {
        Channel::File => ("file", false),
        Channel::Api { has_token } => ("api", has_token),
        Channel::Library => ("library", false),
    };
    let mut offsets = BTreeMap::new();
    for (topic, partitions) in &record.offsets {
        offsets.insert(topic.to_string(), partitions.iter().map(|next| next.map(|next| next.0)).collect());
    }
    HistoryEntry {
        number: record.id.number,
        revision: record.id.revision.to_string(),
        time: record.time,
        via: via.to_owned(),
        has_token,
        instance: record.instance.clone(),
        former_name: record.former_name.as_ref().map(ToString::to_string),
        offsets,
        text: record.text.clone(),
        diff: None,
    }
}
