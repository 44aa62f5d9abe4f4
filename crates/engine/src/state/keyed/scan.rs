//! Range scans over all layers, and a view of only the committed state for queries.

use super::State;
use crate::state::cache::{Cache, WARM_KEYS};
use crate::state::layer::Layer;
use crate::state::{Blob, StateError};

/// Holds a state's uncommitted layers aside until it is dropped.
pub struct CommittedView<'a> {
    pub state: &'a mut State,
    cache: Cache,
    sealed: Layer,
}

impl CommittedView<'_> {
    fn swap(&mut self) {
        std::mem::swap(&mut self.state.cache, &mut self.cache);
        std::mem::swap(&mut self.state.sealed, &mut self.sealed);
    }
}

impl Drop for CommittedView<'_> {
    fn drop(&mut self) {
        self.swap();
    }
}

impl State {
    /// The first `limit` keys in `from..to` that have a value, in order.
    ///
    /// Deleted keys cost time until the disk compacts them, so a caller that deletes as it goes must move `from` on.
    pub fn keys(&mut self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<Blob>, StateError> {
        self.dirty_keys.sort();
        let (mut from, to) = (Blob::from(from), Blob::from(to));
        let mut found = Vec::new();
        while found.len() < limit && from < to {
            // Take a page of keys from the disk. If the page is full, it covers only the range up to its last key.
            let page = self.persistent.keys(&from, &to, limit)?;
            let until = match page.last() {
                Some(last) if page.len() == limit => Blob::fused(last, &[0]),
                _ => to.clone(),
            };
            // Merge in the dirty keys of that range. The upper layers may have deleted keys of the page, so one page
            // may not be enough.
            self.collect_live(self.dirty_keys.range(&from, &until), false, limit, &mut found);
            self.collect_live(page.iter(), true, limit, &mut found);
            found.sort();
            found.dedup();
            from = until;
        }
        found.truncate(limit);
        Ok(found)
    }

    /// Adds to `found` the first `limit` of `keys` that have a value. `on_disk` is the answer for a key that no layer
    /// above the disk knows.
    fn collect_live<'k>(
        &self,
        keys: impl Iterator<Item = &'k Blob> + Clone,
        on_disk: bool,
        limit: usize,
        found: &mut Vec<Blob>,
    ) {
        let (warms, mut ahead) = (self.is_large() && limit >= WARM_KEYS, keys.clone().map(|key| &**key));
        let has_value = |(at, key): &(usize, &Blob)| {
            if warms && at % WARM_KEYS == 0 {
                self.cache.warm(&[], ahead.by_ref().take(WARM_KEYS));
            }
            match self.cache.find(key) {
                Some(slot) => self.cache.entry(slot).value.is_some(),
                None => self.encoded(key).map_or(on_disk, |change| change.value().is_some()),
            }
        };
        found.extend(keys.enumerate().filter(has_value).take(limit).map(|(_, key)| key.clone()));
    }

    /// The state without its open and sealed epochs, to read from. Slots do not carry over in either direction.
    pub fn committed(&mut self) -> CommittedView<'_> {
        let mut view = CommittedView { state: self, cache: Cache::default(), sealed: Layer::default() };
        view.swap();
        view
    }
}
