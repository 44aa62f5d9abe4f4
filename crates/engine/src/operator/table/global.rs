//! `global: true`: one copy of all a table's rows, in memory, for all the tasks of an instance.
//!
//! The copy has no changelog, and is read from the table's topic again at each start. The runtime does the fetching. A
//! bad record is silently left out here, because the table's own stage reads the topic too and applies the error policy
//! exactly once.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use super::RowReader;
use super::change::{ChangeDetail, ChangeEffect, RowStore, release, resolve};
use super::placement::PlacementChecks;
use crate::definition::Start;
use crate::expr::{EvalBudget, Source};
use crate::format::Schemas;
use crate::operator::rows::{Page, Selection};
use crate::record::{Value, ValueError, level_guard};
use anabranch_types::batch::Chunk;
use anabranch_types::{Millis, Partition, TimestampTracker, Topic, WatermarkMove};

/// A compiled global table.
pub struct GlobalSpec {
    /// Equal for tables that have the same rows, which then share a copy.
    pub digest: u64,
    pub topics: Vec<Topic>,
    pub reader: RowReader,
    pub start: Start,
    pub ttl: Option<Millis>,
}

/// The global tables of one instance, and its checks of the other tables' topics. Clones share them.
#[derive(Clone, Default)]
pub struct GlobalTables(Arc<(Mutex<ByDigest>, Notify, PlacementChecks)>);

type ByDigest = BTreeMap<u64, Arc<GlobalTable>>;

impl GlobalTables {
    /// The copy of `spec`, which is empty and not loaded if it is new.
    pub fn get(&self, spec: &Arc<GlobalSpec>) -> Arc<GlobalTable> {
        let (tables, added, _) = &*self.0;
        let new = || {
            added.notify_one();
            Arc::new(GlobalTable { spec: spec.clone(), rows: RwLock::default(), is_loaded: AtomicBool::new(false) })
        };
        tables.lock().entry(spec.digest).or_insert_with(new).clone()
    }

    pub fn placement(&self) -> &PlacementChecks {
        &self.0.2
    }

    pub fn all(&self) -> Vec<Arc<GlobalTable>> {
        self.0.0.lock().values().cloned().collect()
    }

    /// Returns when a table may have been added. Only for one caller.
    pub async fn added(&self) {
        self.0.1.notified().await;
    }

    /// Forgets `table` unless someone other than the caller holds it, and returns whether it did.
    pub fn release(&self, table: &Arc<GlobalTable>) -> bool {
        let mut tables = self.0.0.lock();
        // The two references are the map's and the caller's.
        Arc::strong_count(table) <= 2 && tables.remove(&table.spec.digest).is_some()
    }
}

/// An instance's copy of one global table.
pub struct GlobalTable {
    pub spec: Arc<GlobalSpec>,
    rows: RwLock<GlobalRows>,
    is_loaded: AtomicBool,
}

#[derive(Default)]
struct GlobalRows {
    by_key: HashMap<Arc<[u8]>, (Millis, Value)>,
    /// Only with a ttl.
    by_time: BTreeSet<(Millis, Arc<[u8]>)>,
    /// The highest time in any partition.
    watermark: Option<Millis>,
    timestamps: BTreeMap<Partition, TimestampTracker>,
    /// Who owns each row.
    entries: HashMap<Vec<u8>, Vec<u8>>,
}

impl GlobalTable {
    #[inline]
    pub fn get(&self, key: &[u8]) -> Option<Value> {
        self.rows.read().by_key.get(key).map(|(_, value)| value.clone())
    }

    /// Up to `limit` of the rows' keys.
    pub fn some_keys(&self, limit: usize) -> Vec<Arc<[u8]>> {
        self.rows.read().by_key.keys().take(limit).cloned().collect()
    }

    pub fn pick(&self, selection: &Selection) -> Page {
        selection.pick(&self.rows.read().by_key, |(_, value)| value)
    }

    /// Whether every partition has been read to where it ended when the copy was begun.
    pub fn is_loaded(&self) -> bool {
        self.is_loaded.load(Ordering::Acquire)
    }

    pub fn set_loaded(&self) {
        self.is_loaded.store(true, Ordering::Release);
    }

    /// Empties it, to be loaded again. Tasks wait meanwhile.
    pub fn clear(&self) {
        self.is_loaded.store(false, Ordering::Release);
        *self.rows.write() = GlobalRows::default();
    }

    /// Applies all of the next `chunk` of `partition`. If the chunk is damaged or needs a schema, applies none of it.
    pub fn apply(
        &self,
        partition: &Partition,
        chunk: &Chunk,
        schemas: &Schemas,
        now: Millis,
    ) -> Result<(), ValueError> {
        // The copy must have the same rows as the table's own stage, which reads them at this level.
        level_guard::within(self.spec.reader.spec.level, || self.apply_rows(partition, chunk, schemas, now))
            .unwrap_or_else(|| Err(ValueError::new("a row's key cannot be made until every instance is upgraded")))
    }

    fn apply_rows(
        &self,
        partition: &Partition,
        chunk: &Chunk,
        schemas: &Schemas,
        now: Millis,
    ) -> Result<(), ValueError> {
        // Decode the whole chunk before taking the write lock, so that lookups wait less and an error changes nothing.
        let (mut reader, budget, mut changes) = (self.spec.reader.clone(), EvalBudget::default(), Vec::new());
        reader.bind(schemas, partition.topic.as_str());
        let max_ahead = reader.spec.max_ahead;
        let mut timestamps = self.rows.read().timestamps.get(partition).copied().unwrap_or_default();
        for record in chunk.records() {
            let record = record.map_err(|error| ValueError::new(format!("{partition}: {error}")))?;
            let source =
                Source { topic: partition.topic.as_str(), partition: partition.index, offset: record.offset.0 };
            budget.reset();
            match reader.read(&record, source, &budget) {
                Ok(Some(change)) => {
                    let judge = || timestamps.judge(change.time, record.timestamp, now, max_ahead);
                    let watermark = if let Some(WatermarkMove::To(time)) = change.has_event_time.then(judge) {
                        Some(time)
                    } else {
                        None
                    };
                    let (key, mut detail): (Arc<[u8]>, _) = (change.key.into(), Vec::new());
                    change.detail.encode(&mut detail);
                    changes.extend(change.value.to_value().map(|value| (key, change.time, watermark, value, detail)));
                }
                Err(error) if error.needed_schema().is_some() => return Err(error),
                Ok(None) | Err(_) => {}
            }
        }
        let mut rows = self.rows.write();
        rows.timestamps.insert(partition.clone(), timestamps);
        for (key, time, watermark, value, detail) in changes {
            rows.watermark = rows.watermark.max(watermark);
            let Ok(effect) = match ChangeDetail::decode(&detail).filter(|detail| !detail.is_plain()) {
                Some(detail) => resolve(&key, value, &detail, &mut *rows),
                None => Ok(ChangeEffect { deleted: None, value: Some(value) }),
            };
            if let Some((deleted, _)) = effect.deleted {
                rows.put(deleted.into(), time, Value::Null, self.spec.ttl);
            }
            if let Some(value) = effect.value {
                rows.put(key, time, value, self.spec.ttl);
            }
        }
        Ok(())
    }
}

impl GlobalRows {
    fn put(&mut self, key: Arc<[u8]>, time: Millis, value: Value, ttl: Option<Millis>) {
        let is_delete = value.is_null();
        let old = if is_delete { self.by_key.remove(&key) } else { self.by_key.insert(key.clone(), (time, value)) };
        let Some(ttl) = ttl else { return };
        old.map(|(time, _)| self.by_time.remove(&(time, key.clone())));
        self.by_time.extend((!is_delete).then_some((time, key)));
        while self.by_time.first().is_some_and(|(time, _)| Some(time.saturating_add(ttl)) <= self.watermark) {
            if let Some((_, key)) = self.by_time.pop_first() {
                self.by_key.remove(&key);
                let Ok(_) = release(&key, None, self);
            }
        }
    }
}

impl RowStore for GlobalRows {
    type Error = Infallible;

    fn row(&mut self, key: &[u8]) -> Result<Option<Value>, Infallible> {
        Ok(self.by_key.get(key).map(|(_, value)| value.clone()))
    }

    fn entry(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>, Infallible> {
        Ok(self.entries.get(key).cloned())
    }

    fn set_entry(&mut self, key: &[u8], value: Option<Vec<u8>>) -> Result<(), Infallible> {
        match value {
            Some(value) => self.entries.insert(key.to_vec(), value),
            None => self.entries.remove(key),
        };
        Ok(())
    }
}
