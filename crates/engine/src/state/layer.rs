//! The in-memory layers of encoded changes between the cache and the disk, and a sorted index of their keys.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::Blob;

/// A place in a table that may be half empty, and what sorting it for a write takes.
const CHANGE_OVERHEAD_BYTES: usize = 96;
const DIRTY_KEY_OVERHEAD_BYTES: usize = 32;

/// The latest change of one key in a layer.
pub enum Change {
    /// `is_new` says that no lower layer has the key, so a later delete needs no tombstone.
    Put {
        value: Blob,
        is_new: bool,
    },
    Delete,
}

impl Change {
    pub fn of(value: Option<Blob>, is_new: bool) -> Self {
        value.map_or(Self::Delete, |value| Self::Put { value, is_new })
    }

    pub fn value(&self) -> Option<&Blob> {
        if let Self::Put { value, .. } = self { Some(value) } else { None }
    }
}

/// A set of changes, like an LSM tree's memtable but unordered: the changes are sorted only when they are written.
#[derive(Default)]
pub struct Layer {
    changes: HashMap<Blob, Change>,
    size_bytes: usize,
}

impl Layer {
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    #[inline]
    pub fn get(&self, key: &[u8]) -> Option<&Change> {
        self.changes.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Blob, Option<&Blob>)> {
        self.changes.iter().map(|(key, change)| (key, change.value()))
    }

    pub fn reserve(&mut self, changes: usize) {
        self.changes.reserve(changes);
    }

    /// Applies `change` on top of this layer. Deleting a key that `is_new` leaves no trace. Returns whether the layer
    /// had no change of the key before.
    pub fn apply(&mut self, key: Blob, mut change: Change) -> bool {
        let key_bytes = CHANGE_OVERHEAD_BYTES + key.len();
        let size = |change: &Change| key_bytes + change.value().map_or(0, |value| value.len());
        let mut earlier = match self.changes.entry(key) {
            Entry::Occupied(earlier) => earlier,
            Entry::Vacant(place) => {
                self.size_bytes += size(place.insert(change));
                return true;
            }
        };
        self.size_bytes -= size(earlier.get());
        let was_new = matches!(earlier.get(), Change::Put { is_new: true, .. });
        match &mut change {
            Change::Delete if was_new => {
                earlier.remove();
                return false;
            }
            Change::Delete => {}
            Change::Put { is_new, .. } => *is_new = was_new,
        }
        self.size_bytes += size(&change);
        earlier.insert(change);
        false
    }

    /// Moves all its changes onto the layer beneath.
    pub fn drain_into(&mut self, beneath: &mut Self) {
        for (key, change) in std::mem::take(self).changes {
            beneath.apply(key, change);
        }
    }
}

/// The keys whose values may differ from the disk's. They are sorted only when a range scan needs them.
#[derive(Default)]
pub struct DirtyKeys {
    sorted: BTreeSet<Blob>,
    unsorted: Vec<Blob>,
    size_bytes: usize,
}

impl DirtyKeys {
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    #[inline]
    pub fn add(&mut self, key: Blob) {
        self.size_bytes += DIRTY_KEY_OVERHEAD_BYTES + key.len();
        self.unsorted.push(key);
    }

    pub fn sort(&mut self) {
        // Building a tree at once is several times quicker for each key than adding to it.
        if self.unsorted.len() > self.sorted.len() / 4 {
            self.sorted.append(&mut BTreeSet::from_iter(std::mem::take(&mut self.unsorted)));
        } else {
            self.unsorted.sort_unstable();
            self.sorted.extend(self.unsorted.drain(..));
        }
    }

    /// Drops the keys that were added since the last [`Self::sort`].
    pub fn forget_unsorted(&mut self) {
        self.size_bytes -= self.unsorted.drain(..).map(|key| DIRTY_KEY_OVERHEAD_BYTES + key.len()).sum::<usize>();
    }

    /// The keys in `from..to`, among those that were there at the last [`Self::sort`].
    pub fn range(&self, from: &Blob, to: &Blob) -> impl Iterator<Item = &Blob> + Clone {
        self.sorted.range::<Blob, _>(from..to)
    }
}

impl FromIterator<Blob> for DirtyKeys {
    fn from_iter<I: IntoIterator<Item = Blob>>(keys: I) -> Self {
        let mut dirty_keys = Self::default();
        keys.into_iter().for_each(|key| dirty_keys.add(key));
        dirty_keys
    }
}
