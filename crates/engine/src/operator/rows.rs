//! Answers an interactive query with one bounded page of rows, from a step's state or from a table in memory.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::OperatorError;
use super::queryable::{QueryableState, StateRow};
use super::scan::{after, beyond};
use crate::record::{Timestamp, Value};
use crate::state::{MAX_KEY_BYTES, State};

/// A page ends with the row that takes it past this.
pub const MAX_PAGE_BYTES: usize = 1 << 20;
/// A page is read between two slices of the task's work, so it may look at only this many stored keys.
const MAX_VISITS: usize = 1024;
const MAX_BATCH_KEYS: usize = 64;

/// Which rows of one partition to read. Instances send it to each other, and refuse what they do not know.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    pub key: Option<String>,
    pub prefix: Option<String>,
    pub from: Option<String>,
    pub to: Option<String>,
    pub limit: usize,
    /// The lowest stored key to look at.
    pub start: Vec<u8>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Page {
    /// In order of place.
    pub rows: Vec<PageRow>,
    /// Where to go on, unless that was all.
    pub next: Option<Vec<u8>>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PageRow {
    /// Its stored key.
    pub place: Vec<u8>,
    pub key: String,
    #[schemars(with = "serde_json::Value")]
    pub value: Box<RawValue>,
}

/// What JSON cannot hold, such as NaN, is shown as the reason why not.
pub fn to_json(value: &Value) -> Box<RawValue> {
    let mut json = Vec::new();
    let written = value.to_printable().write_json(&mut json).map_err(|error| error.to_string());
    let raw = written.and_then(|()| serde_json::from_slice(&json).map_err(|error| error.to_string()));
    raw.or_else(|cause| serde_json::value::to_raw_value(&format!("(not JSON: {cause})"))).unwrap_or_default()
}

/// The group of a key that may be `KEY@START`.
pub fn group_of(key: &str) -> Option<&str> {
    key.rsplit_once('@').filter(|(_, start)| start.parse::<jiff::Timestamp>().is_ok()).map(|(group, _)| group)
}

/// The keys that a selection allows.
struct KeyRange<'a> {
    low: &'a [u8],
    prefix: &'a [u8],
    high: Option<&'a [u8]>,
}

impl KeyRange<'_> {
    fn is_past(&self, key: &[u8]) -> bool {
        self.high.is_some_and(|high| key > high) || key > self.prefix && !key.starts_with(self.prefix)
    }

    fn contains(&self, key: &[u8]) -> bool {
        key >= self.low && !self.is_past(key)
    }
}

impl Selection {
    fn key_span<'a>(&'a self, key: Option<&'a str>) -> KeyRange<'a> {
        let [prefix, from, to] = [&self.prefix, &self.from, &self.to].map(Option::as_deref);
        let (low, high) = (key.max(prefix).max(from), key.into_iter().chain(to).min());
        let [low, prefix] = [low, prefix].map(|text| text.unwrap_or_default().as_bytes());
        KeyRange { low, prefix, high: high.map(str::as_bytes) }
    }

    /// Reads one page of `step`, whose state is `state`.
    pub fn read(&self, step: &dyn QueryableState, state: &mut State) -> Result<Page, OperatorError> {
        let (range_of, wanted) = (step.key_range(), self.key.as_deref());
        let group = wanted.and_then(group_of).filter(|_| step.has_windows());
        let wanted_start =
            wanted.and_then(|key| key.rsplit_once('@')?.1.parse().ok()).map(jiff::Timestamp::as_millisecond);
        let (key_span, mut page, mut bytes) = (self.key_span(group.or(wanted)), Page::default(), 0);
        if key_span.low.len() > MAX_KEY_BYTES || self.start.len() > MAX_KEY_BYTES + 1024 {
            return Ok(page);
        }
        // Adds a row to the page, and returns whether there is room for more.
        let mut take = |stored: &[u8], key: &[u8], state: &mut State| {
            if let Some(StateRow { value, start }) = step.row(stored, state)? {
                let is_wanted = group.is_none() || start == wanted_start;
                let start = start.and_then(|start| Timestamp::from_millis(start).ok());
                let key =
                    format!("{}{}", String::from_utf8_lossy(key), start.map(|at| format!("@{at}")).unwrap_or_default());
                if is_wanted {
                    let value = to_json(&value);
                    bytes += key.len() + value.get().len();
                    page.rows.push(PageRow { place: stored.to_vec(), key, value });
                }
            }
            Ok::<_, OperatorError>(page.rows.len() < self.limit && bytes < MAX_PAGE_BYTES)
        };
        if let (Some(key), None) = (wanted.map(str::as_bytes), range_of) {
            // One key is read directly, because a scan would make the state sort all its recent changes first.
            let places = step.tags().iter().map(|tag| [&[*tag], key].concat());
            for stored in places.filter(|stored| key_span.contains(key) && *stored >= self.start) {
                take(&stored, key, state)?;
            }
            return Ok(page);
        }

        // Scan in batches that double while keys match, and that shrink to one key after each skip.
        let (first, count) = (step.tags()[0], step.tags().len() as u8);
        let (mut from, end) = (self.start.clone().max(vec![first]), [first + count]);
        let (mut visits, mut batch) = (0, 1);
        let next = 'scan: loop {
            let keys = state.keys(&from, &end, batch)?;
            visits += keys.len();
            let mut is_last = keys.len() < batch;
            batch = (2 * batch).min(MAX_BATCH_KEYS);
            for stored in keys {
                let range = range_of.map(|find| find(&stored)).filter(|range| stored.get(range.clone()).is_some());
                let range = range.unwrap_or(1..stored.len());
                let (head, key) = (&stored[..range.start], &stored[range]);
                from = after(&stored);
                if !key_span.contains(key) {
                    // Keys are sorted within each window, so seek to the first match or past the window.
                    from = if key < key_span.low { from.max([head, key_span.low].concat()) } else { beyond(head) };
                    (batch, is_last) = (1, false);
                    break;
                }
                if !take(&stored, key, state)? {
                    break 'scan Some(from).filter(|from| !matches!(state.keys(from, &end, 1).as_deref(), Ok([])));
                }
            }
            if is_last || visits >= MAX_VISITS {
                break (!is_last).then_some(from);
            }
        };
        Ok(Page { next, ..page })
    }

    /// Reads one page of a table that is in memory.
    pub fn pick<K, R>(&self, table: &foldhash::HashMap<K, R>, value_of: fn(&R) -> &Value) -> Page
    where
        K: std::borrow::Borrow<[u8]> + std::hash::Hash + Eq,
    {
        let one = self.key.as_ref().and_then(|key| table.get_key_value(key.as_bytes()));
        let all = self.key.is_none().then_some(table).into_iter().flatten();
        let rows =
            one.into_iter().chain(all).map(|(key, row)| (<K as std::borrow::Borrow<[u8]>>::borrow(key), value_of(row)));
        self.pick_among(rows.filter(|(_, value)| !value.is_null()), Cow::Borrowed)
    }

    /// Reads one page of `rows`, which come in any order. Only those on the page are given to `value_of`.
    pub fn pick_among<'a, R>(
        &self,
        rows: impl Iterator<Item = (&'a [u8], R)>,
        value_of: impl Fn(R) -> Cow<'a, Value>,
    ) -> Page {
        let key_span = self.key_span(self.key.as_deref());
        let matches = rows.filter(|(key, _)| key_span.contains(key) && **key >= *self.start);
        let mut rows = Vec::new();
        for row in matches {
            rows.push(row);
            // Only the lowest keys can be on the page.
            if rows.len() / 4 > self.limit {
                rows.select_nth_unstable_by_key(self.limit, |(key, _)| *key);
                rows.truncate(self.limit + 1);
            }
        }
        let next = (rows.len() > self.limit).then(|| rows.select_nth_unstable_by_key(self.limit, |(key, _)| *key).1.0);
        rows.truncate(self.limit);
        rows.sort_unstable_by_key(|(key, _)| *key);
        let (mut page, mut bytes) = (Page { rows: Vec::new(), next: next.map(<[u8]>::to_vec) }, 0);
        for (key, value) in rows {
            if bytes >= MAX_PAGE_BYTES {
                return Page { next: Some(key.to_vec()), ..page };
            }
            let value = to_json(&value_of(value));
            bytes += key.len() + value.get().len();
            page.rows.push(PageRow { place: key.to_vec(), key: String::from_utf8_lossy(key).into_owned(), value });
        }
        page
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::operator::queryable::KeyFinder;
    use crate::state::Store;
    use anabranch_types::{Name, Offset, TopicId};

    /// Rows under the tag 1, after one byte of window if it is windowed.
    struct Marks {
        is_windowed: bool,
    }

    impl QueryableState for Marks {
        fn tags(&self) -> &[u8] {
            &[1]
        }

        fn key_range(&self) -> Option<KeyFinder> {
            self.is_windowed.then_some(|stored| 2..stored.len())
        }

        fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, OperatorError> {
            let slot = state.find(stored, |_| Some(()))?;
            Ok(state.get::<()>(slot).map(|()| Value::Null.into()))
        }
    }

    fn toggle(key: &[u8], state: &mut State) {
        let slot = state.find(key, |_| Some(())).unwrap();
        if state.take::<()>(slot).is_none() {
            state.put(slot, ());
        }
    }

    #[test]
    fn pages_hold_exactly_the_committed_rows_that_match() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let step = Marks { is_windowed: random.bool() };
            let text =
                |random: &mut fastrand::Rng| (0..random.usize(..4)).map(|_| random.char('a'..='c')).collect::<String>();
            let id = (Name::new("t"), Name::new("s"), 0);
            let (mut state, mut committed) =
                (State::open(&Store::in_memory(), id, TopicId::default()).unwrap(), BTreeSet::new());
            // On disk, committed in memory, sealed, and open.
            for epoch in 0..4 {
                for _ in 0..60 {
                    let window = [0, 7, 255][random.usize(..3)];
                    let head = [random.u8(0..3), window];
                    let key = [&head[..1 + usize::from(step.is_windowed)], text(&mut random).as_bytes()].concat();
                    toggle(&key, &mut state);
                    if epoch < 2 && !committed.remove(&key) {
                        committed.insert(key);
                    }
                }
                if epoch < 3 {
                    state.seal(state.encode_open());
                }
                if epoch < 2 {
                    state.commit(Offset(epoch + 1)).unwrap();
                }
            }
            let [key, prefix, from, to] = [(); 4].map(|()| (random.u8(..4) == 0).then(|| text(&mut random)));
            let mut selection = Selection { key, prefix, from, to, limit: random.usize(1..8), start: Vec::new() };
            committed.retain(|stored| {
                let key = str::from_utf8(&stored[1 + usize::from(step.is_windowed)..]).unwrap();
                stored[0] == 1
                    && selection.key.as_deref().is_none_or(|wanted| key == wanted)
                    && selection.prefix.as_deref().is_none_or(|prefix| key.starts_with(prefix))
                    && selection.from.as_deref().is_none_or(|from| key >= from)
                    && selection.to.as_deref().is_none_or(|to| key <= to)
            });
            let (open, mut found) = (state.encode_open(), Vec::new());
            loop {
                let page = selection.read(&step, state.committed().state).unwrap();
                assert!(page.rows.len() <= selection.limit);
                found.extend(page.rows.into_iter().map(|row| row.place));
                let Some(next) = page.next else { break };
                selection.start = next;
            }
            assert_eq!(found, Vec::from_iter(committed), "seed {seed}: {selection:?}");
            assert_eq!(state.encode_open(), open, "a query must leave the open epoch alone");
        }
    }
}
