//! The last revisions of each topology, as the catalog stores them.
//!
//! Each entry is a catalog record of its own, under `history/NAME/NUMBER-REVISION`. Instances that record the same
//! edit at the same moment choose the same key, and so make one entry. In memory there is only each record's key and
//! offset, so the texts of many topologies cost an instance nothing until somebody asks for them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::CatalogChange;
use anabranch_types::{Millis, Name, Offset, Revision, Topic};

/// How many entries a topology's history keeps.
pub const HISTORY_ENTRIES: usize = 20;

/// One revision of a topology, and how it arrived.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HistoryRecord {
    pub topology: Name,
    pub id: HistoryId,
    pub time: Millis,
    pub channel: Channel,
    /// The name of the instance that recorded it.
    pub instance: String,
    /// The name in `text`, if the topology has been renamed since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_name: Option<Name>,
    /// What had been committed in each partition of each input topic when the revision arrived.
    pub offsets: BTreeMap<Topic, Vec<Option<Offset>>>,
    /// The file as it was written, and so without overrides. `None` if it is too large for the catalog.
    pub text: Option<String>,
}

/// An entry's place in its topology's history. A revision that returns gets a new number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HistoryId {
    pub number: u32,
    pub revision: Revision,
}

/// The way in which a definition reached an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Channel {
    File,
    Api { has_token: bool },
    Library,
}

/// Where in the catalog topic each entry is. The leader clones the catalog in each round, so the map is shared.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HistoryIndex(Arc<BTreeMap<Name, Vec<(HistoryId, Offset)>>>);

impl HistoryIndex {
    /// The entries of `topology`, oldest first.
    pub fn of(&self, topology: &Name) -> &[(HistoryId, Offset)] {
        self.0.get(topology).map_or(&[], Vec::as_slice)
    }

    /// Notes that the record with `key` is at `offset`, or is deleted. Returns false if that is no history's key.
    pub fn note(&mut self, key: &[u8], offset: Option<Offset>) -> bool {
        let Some((topology, id)) = parse_key(key) else { return false };
        let all = Arc::make_mut(&mut self.0);
        let entries = all.entry(topology.clone()).or_default();
        entries.retain(|(other, _)| *other != id);
        entries.extend(offset.map(|offset| (id, offset)));
        entries.sort_by_key(|(id, offset)| (id.number, *offset));
        if entries.is_empty() {
            all.remove(&topology);
        }
        true
    }

    /// The changes that delete the history of `topology`.
    pub fn forget(&self, topology: &Name) -> Vec<CatalogChange> {
        self.of(topology).iter().map(|(id, _)| CatalogChange::Forget(id.key(topology))).collect()
    }
}

impl HistoryId {
    pub fn key(self, topology: &Name) -> String {
        format!("history/{topology}/{}-{}", self.number, self.revision)
    }
}

fn parse_key(key: &[u8]) -> Option<(Name, HistoryId)> {
    let (topology, id) = str::from_utf8(key.strip_prefix(b"history/")?).ok()?.split_once('/')?;
    let (number, revision) = id.split_once('-')?;
    let id = HistoryId { number: number.parse().ok()?, revision: Revision(u64::from_str_radix(revision, 16).ok()?) };
    Some((Name::new(topology), id))
}
