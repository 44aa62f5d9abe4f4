//! A sorted multiset of any size: a B-tree in which each link counts the items below it, so items can be found by rank.
//!
//! The root is stored inside its owner, so a small bag needs no key of its own. A change rewrites one page of each
//! level. Nothing scans the store, where deleted keys would cost time. Pages are freed when they empty, and never
//! merged.

use std::ops::ControlFlow::{self, Break, Continue};

use super::entry::{self, BagEntry, Direction};
use super::pages::Pages;
use crate::operator::OperatorError;
use crate::operator::aggregate::codec::{put, take};

/// A page is split when it has more entries than this, or more bytes than [`MAX_PAGE_BYTES`].
const MAX_PAGE_ENTRIES: usize = 32;
const MAX_PAGE_BYTES: usize = 8 << 10;
/// Each half of a page that is split has two entries at least.
pub const MIN_SPLIT_ENTRIES: usize = 4;

/// A multiset of entries. A clone shares its pages with the original, so a clone is only for reading or for a dry run.
#[derive(Clone, Debug, Default)]
pub struct Bag {
    root: Vec<BagEntry>,
    distinct: u64,
    count: u64,
}

impl Bag {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn distinct(&self) -> u64 {
        self.distinct
    }

    pub fn has_pages(&self) -> bool {
        !is_leaf(&self.root)
    }

    /// An entry that it holds or has held.
    pub fn sample(&self) -> Option<&BagEntry> {
        self.root.first()
    }

    /// Makes a bag with no pages hold just `entry`, or nothing.
    pub fn reset(&mut self, entry: Option<BagEntry>) {
        self.root.clear();
        self.root.reserve_exact(entry.iter().len());
        self.root.extend(entry.map(|entry| BagEntry { count: 1, ..entry }));
        (self.distinct, self.count) = (self.root.len() as u64, self.root.len() as u64);
    }

    /// Adds `earlier` to the arrival number of each entry. The bag must have no pages.
    pub fn shift_arrivals(&mut self, earlier: u64) {
        self.root.iter_mut().for_each(|entry| entry.arrival = entry.arrival.saturating_add(earlier));
    }

    pub fn insert(
        &mut self,
        entry: &BagEntry,
        direction: Direction,
        pages: &mut Pages<'_>,
    ) -> Result<(), OperatorError> {
        if self.root.is_empty() {
            self.root.reserve_exact(1);
        }
        self.count = self.count.saturating_add(entry.count);
        if insert(&mut self.root, entry, direction, pages)? {
            self.distinct += 1;
            // A full root moves into two new pages, and the tree grows by one level.
            if let Some(right) = split(&mut self.root, pages)? {
                let left = store(std::mem::take(&mut self.root), pages)?;
                self.root = left.into_iter().chain([right]).collect();
            }
        }
        Ok(())
    }

    /// Inserts `entry` if it is among the first `limit` items, and keeps no more than those.
    pub fn offer(
        &mut self,
        entry: &BagEntry,
        limit: u64,
        direction: Direction,
        pages: &mut Pages<'_>,
    ) -> Result<(), OperatorError> {
        if let (1, [best @ BagEntry { page: 0, .. }]) = (limit, &self.root[..]) {
            if entry.compare(best, direction).is_lt() {
                self.reset(Some(entry.clone()));
            }
            return Ok(());
        }
        if self.count >= limit && self.last(pages)?.is_some_and(|last| entry.compare(&last, direction).is_ge()) {
            return Ok(());
        }
        self.insert(entry, direction, pages)?;
        while self.count > limit
            && let Some(last) = self.last(pages)?
        {
            self.remove(&BagEntry { count: self.count - limit, ..last }, direction, pages)?;
        }
        Ok(())
    }

    /// Removes as many of `entry` as it counts, or as are there.
    pub fn remove(
        &mut self,
        entry: &BagEntry,
        direction: Direction,
        pages: &mut Pages<'_>,
    ) -> Result<(), OperatorError> {
        let (removed, is_gone) = remove(&mut self.root, entry, direction, pages)?;
        self.count = self.count.saturating_sub(removed);
        self.distinct = self.distinct.saturating_sub(is_gone.into());
        // A root with only one link is replaced by the page that it links to.
        while let [BagEntry { page: page @ 1.., .. }] = self.root[..] {
            self.root = pages.take(page)?;
            pages.write(page, Vec::new())?;
        }
        Ok(())
    }

    /// How many items sort before `entry`, and whether it is there itself.
    pub fn rank(
        &self,
        entry: &BagEntry,
        direction: Direction,
        pages: &mut Pages<'_>,
    ) -> Result<(u64, bool), OperatorError> {
        let mut rank = 0;
        self.descend(pages, |node| {
            if is_leaf(node) {
                let found = node.binary_search_by(|own| own.compare(entry, direction));
                return Break((rank + count(&node[..found.unwrap_or_else(|at| at)]), found.is_ok()));
            }
            let at = link_for(node, entry, direction);
            rank += count(&node[..at]);
            Continue(node[at].page)
        })
    }

    /// Shows `visit` up to `wanted` items one by one, from the one at `rank`.
    pub fn read(
        &self,
        mut rank: u64,
        wanted: u64,
        pages: &mut Pages<'_>,
        mut visit: impl FnMut(&BagEntry),
    ) -> Result<(), OperatorError> {
        let end = self.count.min(rank.saturating_add(wanted));
        while rank < end {
            let read = self.with_leaf(rank, pages, |entries, mut passed| {
                let mut read = 0;
                for entry in entries {
                    let items = (entry.count - std::mem::take(&mut passed)).min(end - rank - read);
                    (0..items).for_each(|_| visit(entry));
                    read += items;
                }
                read
            })?;
            rank = if read == 0 { end } else { rank + read };
        }
        Ok(())
    }

    pub fn nth(&self, rank: u64, pages: &mut Pages<'_>) -> Result<Option<BagEntry>, OperatorError> {
        self.with_leaf(rank, pages, |entries, _| entries.first().cloned())
    }

    pub fn last(&self, pages: &mut Pages<'_>) -> Result<Option<BagEntry>, OperatorError> {
        self.nth(self.count.saturating_sub(1), pages)
    }

    /// Calls `action` once for each distinct entry. It may change other bags.
    #[inline]
    pub fn for_each(
        &self,
        pages: &mut Pages<'_>,
        mut action: impl FnMut(&BagEntry, &mut Pages<'_>) -> Result<(), OperatorError>,
    ) -> Result<(), OperatorError> {
        walk(&self.root, pages, &mut action)
    }

    /// Leaves the bag's pages to the garbage collector. The bag must not be used again.
    pub fn discard(&self, pages: &mut Pages<'_>) -> Result<(), OperatorError> {
        Ok(pages.discard(&self.root)?)
    }

    /// Finds the entry that holds the item at `rank`. Calls `look` with the leaf from that entry on, and with the
    /// number of that entry's items that come before `rank`.
    fn with_leaf<T>(
        &self,
        mut rank: u64,
        pages: &mut Pages<'_>,
        mut look: impl FnMut(&[BagEntry], u64) -> T,
    ) -> Result<T, OperatorError> {
        self.descend(pages, |mut node| {
            while let Some(passed) = node.first().filter(|entry| entry.count <= rank) {
                (rank, node) = (rank - passed.count, &node[1..]);
            }
            if is_leaf(node) { Break(look(node, rank)) } else { Continue(node[0].page) }
        })
    }

    fn descend<T>(
        &self,
        pages: &mut Pages<'_>,
        mut step: impl FnMut(&[BagEntry]) -> ControlFlow<T, u64>,
    ) -> Result<T, OperatorError> {
        let mut next = step(&self.root);
        loop {
            match next {
                Break(found) => return Ok(found),
                Continue(page) => next = step(pages.read(page)?),
            }
        }
    }

    pub fn heap_bytes(&self) -> usize {
        entry::heap_bytes(&self.root)
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        put(&self.distinct, out);
        entry::encode(&self.root, out);
    }

    pub fn decode(input: &mut &[u8]) -> Option<Self> {
        let (distinct, root) = (take(input)?, entry::decode(input)?);
        Some(Self { count: count(&root), root, distinct })
    }
}

fn is_leaf(node: &[BagEntry]) -> bool {
    node.first().is_none_or(|entry| entry.page == 0)
}

fn count(node: &[BagEntry]) -> u64 {
    node.iter().map(|entry| entry.count).fold(0, u64::saturating_add)
}

/// The link under which `entry` belongs. The first link takes all that sorts before the second, whatever its own key
/// is.
fn link_for(node: &[BagEntry], entry: &BagEntry, direction: Direction) -> usize {
    node[1..].partition_point(|link| link.compare(entry, direction).is_le())
}

/// Returns whether the entry is new.
fn insert(
    node: &mut Vec<BagEntry>,
    entry: &BagEntry,
    direction: Direction,
    pages: &mut Pages<'_>,
) -> Result<bool, OperatorError> {
    if is_leaf(node) {
        let found = node.binary_search_by(|own| own.compare(entry, direction));
        match found {
            Ok(at) => node[at].count = node[at].count.saturating_add(entry.count),
            Err(at) => node.insert(at, entry.clone()),
        }
        return Ok(found.is_err());
    }
    let at = link_for(node, entry, direction);
    let mut child = pages.take(node[at].page)?;
    let is_new = insert(&mut child, entry, direction, pages)?;
    if is_new && let Some(right) = split(&mut child, pages)? {
        node.insert(at + 1, right);
    }
    node[at].count = count(&child);
    pages.write(node[at].page, child).map(|()| is_new)
}

/// Moves the upper half of a full node to a new page, and gives the link to that.
fn split(node: &mut Vec<BagEntry>, pages: &mut Pages<'_>) -> Result<Option<BagEntry>, OperatorError> {
    let is_heavy =
        || node.len() >= MIN_SPLIT_ENTRIES && node.iter().map(BagEntry::weight).sum::<usize>() > MAX_PAGE_BYTES;
    if !matches!(pages, Pages::Stored(_)) || (node.len() <= MAX_PAGE_ENTRIES && !is_heavy()) {
        return Ok(None);
    }
    let upper = node.split_off(node.len() / 2);
    node.shrink_to_fit();
    store(upper, pages)
}

fn store(node: Vec<BagEntry>, pages: &mut Pages<'_>) -> Result<Option<BagEntry>, OperatorError> {
    let Some(page) = pages.allocate()? else { return Ok(None) };
    let link = BagEntry { count: count(&node), page, ..node[0].clone() };
    pages.write(page, node).map(|()| Some(link))
}

/// Returns how many items were removed, and whether they were the entry's last.
fn remove(
    node: &mut Vec<BagEntry>,
    entry: &BagEntry,
    direction: Direction,
    pages: &mut Pages<'_>,
) -> Result<(u64, bool), OperatorError> {
    let (at, removed, is_gone) = if is_leaf(node) {
        let Ok(at) = node.binary_search_by(|own| own.compare(entry, direction)) else { return Ok((0, false)) };
        (at, entry.count.min(node[at].count), entry.count >= node[at].count)
    } else {
        let at = link_for(node, entry, direction);
        let mut child = pages.take(node[at].page)?;
        let (removed, is_gone) = remove(&mut child, entry, direction, pages)?;
        pages.write(node[at].page, child)?;
        (at, removed, is_gone)
    };
    node[at].count = node[at].count.saturating_sub(removed);
    if node[at].count == 0 {
        node.remove(at);
    }
    Ok((removed, is_gone))
}

fn walk(
    node: &[BagEntry],
    pages: &mut Pages<'_>,
    action: &mut impl FnMut(&BagEntry, &mut Pages<'_>) -> Result<(), OperatorError>,
) -> Result<(), OperatorError> {
    for entry in node {
        match entry.page {
            0 => action(entry, pages)?,
            page => {
                let child = pages.read(page)?.to_vec();
                walk(&child, pages, action)?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::aggregate::codec::PAGES;
    use crate::record::Value;
    use crate::state::{State, Store};
    use anabranch_types::{Name, TopicId};

    fn levels(bag: &Bag, pages: &mut Pages<'_>) -> usize {
        let mut levels = 0;
        let go_left = |node: &[BagEntry]| {
            levels += 1;
            if is_leaf(node) { Break(()) } else { Continue(node[0].page) }
        };
        bag.descend(pages, go_left).unwrap();
        levels
    }

    /// Fills a bag with `count` random items and empties it again, beside a sorted list. Returns its most levels.
    fn follows_a_sorted_list(count: usize, item_bytes: usize) -> usize {
        let id = (Name::new("shop"), Name::new("totals"), 0);
        let mut state = State::open(&Store::in_memory(), id, TopicId::default()).unwrap();
        let (pages, direction) = (&mut Pages::Stored(&mut state), Direction::Ascending);
        let (mut bag, mut sorted, mut random) = (Bag::default(), Vec::new(), fastrand::Rng::with_seed(1));
        let item = Value::text("x".repeat(item_bytes));
        let entry = |number: i64| BagEntry { item: item.clone(), ..BagEntry::of(Value::Int(number)) };
        let number_of = |entry: &BagEntry| entry.order.to_whole().unwrap();

        for _ in 0..count {
            let number = random.i64(0..2 * count as i64);
            let rank = sorted.partition_point(|other| *other < number);
            let is_there = sorted.get(rank) == Some(&number);
            assert_eq!(bag.rank(&entry(number), direction, pages).unwrap(), (rank as u64, is_there));
            bag.insert(&entry(number), direction, pages).unwrap();
            sorted.insert(rank, number);
        }
        let mut all = Vec::new();
        bag.read(0, u64::MAX, pages, |entry| all.push(number_of(entry))).unwrap();
        assert_eq!(all, sorted);
        assert_eq!(bag.distinct(), sorted.chunk_by(PartialEq::eq).count() as u64);
        let most_levels = levels(&bag, pages);

        while !sorted.is_empty() {
            let rank = random.usize(..sorted.len());
            assert_eq!(bag.nth(rank as u64, pages).unwrap().as_ref().map(number_of), Some(sorted[rank]));
            bag.remove(&entry(sorted.remove(rank)), direction, pages).unwrap();
        }
        assert_eq!((bag.count(), bag.distinct(), bag.has_pages()), (0, 0, false));
        assert!(state.keys(&[PAGES], &[PAGES + 1], 1).unwrap().is_empty(), "every page is freed");
        most_levels
    }

    #[test]
    fn many_items_make_a_deep_tree() {
        assert_eq!(follows_a_sorted_list(2000, 1), 3);
    }

    #[test]
    fn a_few_large_items_make_a_deep_tree() {
        assert!(follows_a_sorted_list(200, MAX_PAGE_BYTES / MIN_SPLIT_ENTRIES) >= 5);
    }
}
