//! B11: `renamed_from`, by which a new name takes over the state and the progress of an old one.
//!
//! The old topology's tasks are revoked first. Once nobody holds them, one commit gives the new name an entry with the
//! old one's storage, and moves the progress. No topic is copied. If the new file differs in more than its name, that is
//! then an edit like any other.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::lifecycle::TopologyLifecycle;
use crate::{CatalogChange, ProgressMove, TopologyEntry};
use anabranch_types::{Description, FormatLevel, Layout, Name, Sizing, Storage};

impl<'a> TopologyLifecycle<'a> {
    /// The renames that files ask for and that have not happened, by new name.
    pub(super) fn pending_renames(&self) -> BTreeMap<&'a Name, &'a TopologyEntry> {
        let mut renames = BTreeMap::new();
        for (&name, layouts) in self.held {
            let described = layouts.iter().filter_map(|(id, _)| self.catalog.description(*id));
            let mut named = described.filter_map(|description| self.catalog.entry(description.renamed_from()?));
            // It acts once, and only if the new name has no state.
            let may_take = |old: &TopologyEntry| {
                let is_free = |own: &Arc<TopologyEntry>| {
                    own.renamed_to.is_some() && own.is_steady() && own.renamed_from.as_ref() != Some(&old.name)
                };
                old.renamed_to.is_none() && self.catalog.entry(name).is_none_or(is_free)
            };
            renames.extend(named.find(|old| may_take(old)).map(|old| (name, &**old)));
        }
        renames
    }

    /// Whether `old` can stop for a rename now. Otherwise the rename waits for what is under way.
    pub(super) fn may_stop(&self, old: &TopologyEntry) -> bool {
        self.catalog.format_level() >= FormatLevel::V2
            && old.cleanup.is_none()
            && old.next.as_ref().is_none_or(|next| next.wipe.is_none())
            && old.rebuild.as_ref().is_none_or(|rebuild| !rebuild.has_switched())
    }

    /// The changes that rename `old` to `name`, if nobody holds a task of `old` any more.
    pub(super) fn rename(&mut self, old: &TopologyEntry, name: &Name) -> Option<Vec<CatalogChange>> {
        let mut old = TopologyEntry { next: None, ..old.clone() };
        self.note_releases(&mut old);
        self.cancel_rebuild(&mut old);
        if !old.garbage.held_by.is_empty() || !self.group.holders_of_any(old.index).is_empty() {
            return None;
        }

        // The state belongs to the old layout under the new name, which is the new file's if nothing else has changed.
        let layout = Layout { topology: name.clone(), ..Layout::clone(self.catalog.layout(old.layout)?) };
        let (id, mut changes) = (layout.id(), Vec::new());
        if self.catalog.layout(id).is_none() {
            changes.push(CatalogChange::Layout(Arc::new(layout)));
            if let Some(description) = self.catalog.description(old.layout) {
                let mut description = Description::clone(description);
                description.layout = id;
                changes.push(CatalogChange::Description(Arc::new(description)));
            }
        }
        let sizing = Sizing::clone(&old.sizing);
        let earlier = self.catalog.entry(name);
        let new = TopologyEntry {
            storage: Some(old.storage()),
            target: old.target.clone(),
            retained_state: old.retained_state.clone(),
            retained_at: old.retained_at.clone(),
            unfinished: old.unfinished.clone(),
            kept_publisher: old.kept_publisher.clone(),
            start: old.start,
            controls: old.controls,
            garbage: old.garbage.clone(),
            // Staged rows and dead letters name a build by its number alone, so the numbers go on rising.
            last_build: earlier.and_then(|earlier| earlier.last_build).max(old.last_build),
            renamed_from: Some(old.name.clone()),
            ..TopologyEntry::new(name.clone(), self.incarnation(), self.new_index(), id, sizing.clone())
        };

        // The old entry gets storage of its own, so that a purge or a later topology of its name touches none of this.
        let unused = Storage::of(&self.new_build(&mut old));
        let held = self.held.get(&old.name).into_iter().flatten().map(|(id, _)| *id);
        let left = TopologyEntry {
            storage: Some(Arc::new(unused)),
            seen: old.seen.iter().copied().chain(held).collect(),
            last_build: old.last_build,
            renamed_from: old.renamed_from.clone(),
            renamed_to: Some(name.clone()),
            ..TopologyEntry::new(old.name.clone(), old.incarnation, old.index, old.layout, sizing)
        };
        self.moves.push(ProgressMove::Rename { from: old.name, to: name.clone() });
        changes.extend([left, new].map(|entry| CatalogChange::Topology(Arc::new(entry))));
        Some(changes)
    }
}
