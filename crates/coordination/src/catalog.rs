//! The catalog: the application's durable record of its topologies and where their tasks belong.
//!
//! It is stored as JSON records in a compacted topic, so a new leader goes on where the last one stopped. This module
//! has the data and its encoding; the runtime reads and writes the topic.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::history::{HistoryIndex, HistoryRecord};
use super::mixed::{MixedState, MixedStates};
use super::redrive::Redrives;
use super::{FormatError, Garbage, Part, TaskKey, TopologyEntry, TopologyIndex, Wipe};
use anabranch_types::{Description, FormatLevel, Layout, LayoutDiff, LayoutId, Name, ProcessId, SizedLayout};

/// The version of every record but [`CatalogChange::FormatLevel`].
const VERSION: u8 = 1;
const WHAT: &str = "a catalog record";

/// The result of applying every [`CatalogChange`] in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    layouts: BTreeMap<LayoutId, Arc<Layout>>,
    descriptions: BTreeMap<LayoutId, Arc<Description>>,
    entries: BTreeMap<Name, Arc<TopologyEntry>>,
    names: BTreeMap<TopologyIndex, Name>,
    history: HistoryIndex,
    redrives: BTreeMap<Name, Arc<Redrives>>,
    pub(crate) mixed: MixedStates,
    roster: Roster,
    format_level: Option<FormatLevel>,
}

/// The processes that were in the group when the targets were last computed.
pub type Roster = BTreeMap<ProcessId, Peer>;

/// One worker of one process. Unlike a member id, it outlives a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorkerId {
    pub process: ProcessId,
    pub worker: u16,
}

/// An instance, as the others know it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub url: Option<String>,
    pub workers: BTreeSet<u16>,
}

/// One record of the catalog topic. Any instance may publish a layout, a description, an entry of a history or a
/// redrive; only the leader writes the rest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CatalogChange {
    Layout(Arc<Layout>),
    /// The description of the revision that was last published for a layout.
    Description(Arc<Description>),
    Topology(Arc<TopologyEntry>),
    Roster(Roster),
    /// B2: any instance may write this too.
    Mixed(MixedState),
    /// Only its offset is kept in memory: see [`HistoryIndex::note`].
    History(Arc<HistoryRecord>),
    Redrives(Arc<Redrives>),
    /// The record's version is the level itself. So a release that does not know the level refuses the catalog, and can
    /// neither run a task nor lead.
    FormatLevel(FormatLevel),
    /// Deletes the record with this key.
    #[serde(skip)]
    Forget(String),
}

/// A record's value, with its format version. It is JSON, so that `consume` can show the catalog.
#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u8,
    record: T,
}

impl Catalog {
    pub fn apply(&mut self, change: CatalogChange) {
        match change {
            CatalogChange::Layout(layout) => drop(self.layouts.insert(layout.id(), layout)),
            CatalogChange::Description(description) => drop(self.descriptions.insert(description.layout, description)),
            CatalogChange::Topology(entry) => {
                self.remove_entry(entry.name.as_str());
                self.names.extend(indexes_of(&entry).map(|index| (index, entry.name.clone())));
                self.entries.insert(entry.name.clone(), entry);
            }
            CatalogChange::Mixed(state) => drop(self.mixed.insert(state.key(), state)),
            CatalogChange::Roster(roster) => self.roster = roster,
            CatalogChange::History(_) => {}
            CatalogChange::Redrives(redrives) => drop(self.redrives.insert(redrives.topology.clone(), redrives)),
            CatalogChange::FormatLevel(level) => self.format_level = Some(level),
            CatalogChange::Forget(key) => self.forget(&key),
        }
    }

    fn forget(&mut self, key: &str) {
        let (kind, name) = key.split_once('/').unwrap_or_default();
        match (kind, u64::from_str_radix(name, 16).map(LayoutId)) {
            ("mixed", _) => drop(self.mixed.remove(key)),
            ("topology", _) => self.remove_entry(name),
            ("redrives", _) => drop(self.redrives.remove(name)),
            ("history", _) => drop(self.history.note(key.as_bytes(), None)),
            ("layout", Ok(id)) => drop(self.layouts.remove(&id)),
            ("description", Ok(id)) => drop(self.descriptions.remove(&id)),
            _ => {}
        }
    }

    fn remove_entry(&mut self, name: &str) {
        if let Some(old) = self.entries.remove(name) {
            for index in indexes_of(&old) {
                self.names.remove(&index);
            }
        }
    }

    pub fn layout(&self, id: LayoutId) -> Option<&Arc<Layout>> {
        self.layouts.get(&id)
    }

    pub fn description(&self, id: LayoutId) -> Option<&Arc<Description>> {
        self.descriptions.get(&id)
    }

    pub fn entry(&self, name: &Name) -> Option<&Arc<TopologyEntry>> {
        self.entries.get(name)
    }

    /// The entry with this index, which may be nested in a rebuild.
    pub fn entry_at(&self, index: TopologyIndex) -> Option<&Arc<TopologyEntry>> {
        let entry = self.entries.get(self.names.get(&index)?)?;
        std::iter::once(entry).chain(entry.nested_entries()).find(|entry| entry.index == index)
    }

    /// The topologies' own entries, in order of name.
    pub fn entries(&self) -> impl Iterator<Item = &Arc<TopologyEntry>> {
        self.entries.values()
    }

    /// The formats that the application's instances write.
    pub fn format_level(&self) -> FormatLevel {
        self.format_level.unwrap_or(FormatLevel::V1)
    }

    pub fn history(&self) -> &HistoryIndex {
        &self.history
    }

    pub fn history_mut(&mut self) -> &mut HistoryIndex {
        &mut self.history
    }

    /// By topology.
    pub fn redrives(&self) -> &BTreeMap<Name, Arc<Redrives>> {
        &self.redrives
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    pub(super) fn unused_index(&self) -> TopologyIndex {
        TopologyIndex(self.names.last_key_value().map_or(0, |(last, _)| last.0 + 1))
    }

    /// The layout that `entry`'s state belongs to.
    pub fn running<'a>(&'a self, entry: &'a TopologyEntry) -> Option<SizedLayout<'a>> {
        Some(SizedLayout { layout: self.layout(entry.layout)?, sizing: &entry.sizing })
    }

    /// The effects of `entry`'s pending change of layout. `None` if there is no such change, or if it wipes all state
    /// anyway.
    pub fn pending_diff(&self, entry: &TopologyEntry) -> Option<LayoutDiff> {
        let next = entry.next.as_ref().filter(|next| next.wipe.is_none())?;
        Some(self.running(entry)?.diff(SizedLayout { layout: self.layout(next.layout)?, sizing: &next.sizing }))
    }

    /// The layout of `entry`'s tasks. For a publisher, that is not the layout which the entry names.
    pub fn layout_of(&self, entry: &TopologyEntry) -> Option<Arc<Layout>> {
        if entry.part() != Some(Part::Publisher) {
            return self.layout(entry.layout).cloned();
        }
        Some(Arc::new(self.entry(&entry.name)?.rebuild.as_ref()?.scope.publisher_layout(&entry.name)))
    }

    /// The task that keeps this partition of the state that `step` has under the name of the build `owner`.
    pub fn task_with_state(&self, owner: &Name, step: &Name, partition: u32) -> Option<TaskKey> {
        // Only after a rename does a build belong to a topology of another name.
        let namesake = self.entries.get(owner.split_build().0);
        let renamed = self.entries().filter(|entry| entry.renamed_from.is_some());
        let entries = namesake.into_iter().chain(renamed).flat_map(|entry| entry.with_nested());
        entries.filter(|entry| entry.storage().owner(step) == owner).find_map(|entry| {
            let stage = self.layout_of(entry)?.stages.values().position(|stage| stage.state.contains_key(step))?;
            Some(entry.key(stage, partition as usize))
        })
    }

    /// B9: the change that records that `deleted` is gone. It was the garbage of `topology`, which may have grown since.
    pub fn garbage_deleted(&self, topology: &Name, deleted: &Garbage) -> Option<CatalogChange> {
        let mut entry = TopologyEntry::clone(self.entry(topology)?);
        entry.garbage.changelogs.retain(|topic| !deleted.changelogs.contains(topic));
        entry.garbage.repartitions.retain(|topic| !deleted.repartitions.contains(topic));
        entry.garbage.progress.retain(|name| !deleted.progress.contains(name));
        Some(CatalogChange::Topology(Arc::new(entry)))
    }

    /// The changes that record that `entry`'s cleanup is done. After a purge they delete the entry and its layouts.
    pub fn cleanup_done(&self, entry: &TopologyEntry) -> Vec<CatalogChange> {
        if entry.cleanup.as_ref().and_then(|cleanup| cleanup.wipe) != Some(Wipe::Purge) {
            return vec![CatalogChange::Topology(Arc::new(TopologyEntry { cleanup: None, ..entry.clone() }))];
        }
        self.without_layouts_of(&entry.name)
            .chain([CatalogChange::Forget(format!("topology/{}", entry.name))])
            .collect()
    }

    /// Whether any instance has published a layout of `topology`, which need not have run.
    pub fn describes(&self, topology: &Name) -> bool {
        self.layouts.values().any(|layout| layout.topology == *topology)
    }

    /// The changes that forget every layout of `topology`, its history and its redrives.
    pub(super) fn without_layouts_of(&self, topology: &Name) -> impl Iterator<Item = CatalogChange> {
        let layouts = self.layouts.iter().filter(move |(_, layout)| layout.topology == *topology);
        let keys = layouts.flat_map(|(id, _)| [format!("layout/{id}"), format!("description/{id}")]);
        let redrives = self.redrives.contains_key(topology).then(|| format!("redrives/{topology}"));
        keys.chain(redrives).map(CatalogChange::Forget).chain(self.history.forget(topology))
    }
}

/// The indexes that `entry` takes up. That of an ended nested entry is not given out again while a member holds its tasks.
fn indexes_of(entry: &TopologyEntry) -> impl Iterator<Item = TopologyIndex> {
    entry.with_nested().map(|entry| entry.index).chain(entry.garbage.held_by.iter().copied())
}

impl CatalogChange {
    /// The record's key: a later record with the same one replaces it.
    pub fn key(&self) -> String {
        match self {
            Self::Layout(layout) => format!("layout/{}", layout.id()),
            Self::Description(description) => format!("description/{}", description.layout),
            Self::Topology(entry) => format!("topology/{}", entry.name),
            Self::History(record) => record.id.key(&record.topology),
            Self::Redrives(redrives) => format!("redrives/{}", redrives.topology),
            Self::Mixed(state) => state.key(),
            Self::Roster(_) => "roster".into(),
            Self::FormatLevel(_) => "format_level".into(),
            Self::Forget(key) => key.clone(),
        }
    }

    /// The record's value.
    pub fn encode(&self) -> Option<Vec<u8>> {
        let version = if let Self::FormatLevel(level) = self { level.0 } else { VERSION };
        let encode = || serde_json::to_vec(&Stored { version, record: self });
        (!matches!(self, Self::Forget(_))).then(|| encode().expect("every map here has text keys"))
    }

    pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Self, FormatError> {
        let Some(bytes) = value else { return Ok(Self::Forget(String::from_utf8_lossy(key).into_owned())) };
        let damaged = |cause: serde_json::Error| FormatError::Damaged { what: WHAT, cause: cause.to_string() };
        let stored: Stored<&serde_json::value::RawValue> = serde_json::from_slice(bytes).map_err(damaged)?;
        let known = FormatLevel::LATEST.0;
        if stored.version > known {
            return Err(FormatError::Newer { what: WHAT, found: stored.version, known });
        }
        serde_json::from_str(stored.record.get()).map_err(damaged)
    }
}
