//! Records each revision that reaches this instance in the catalog, and reads a topology's history back.
//!
//! An edit only adds to a queue here, and never waits for the log. Every instance gets the same edits, each in its own
//! time, so an instance records only those that the history does not have yet.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::RuntimeContext;
use super::backoff::Backoff;
use anabranch_coordination::{CatalogChange, Channel, HISTORY_ENTRIES, HistoryId, HistoryRecord};
use anabranch_engine::plan::Topology;
use anabranch_log::{Fetch, LogError, Recovery, Result};
use anabranch_types::{Millis, Name, Offset, Partition, Revision, Topic};

/// An entry is written this long after its edit, so that its commit does not delay those that the edit needs.
const WRITE_DELAY: Duration = Duration::from_millis(100);
/// A catalog record must fit into one batch, even if JSON doubles its length.
const MAX_TEXT_BYTES: usize = 256 << 10;
/// A fetch gives at least one batch, which is all that is needed to read one record.
const FETCH_BYTES: usize = 16 << 10;

type Offsets = BTreeMap<Topic, Vec<Option<Offset>>>;

/// The revisions that have reached this instance, and that the history may lack.
#[derive(Default)]
pub struct HistoryRecorder {
    arrivals: Mutex<BTreeMap<Name, Vec<ArrivedRevision>>>,
    arrived: Notify,
    /// For each topology, the number of the entry that this instance holds. It is locked while entries are written.
    held_numbers: tokio::sync::Mutex<BTreeMap<Name, u32>>,
}

#[derive(Clone)]
struct ArrivedRevision {
    topology: Topology,
    /// The revision that the instance had before, in this run or the last.
    previous: Option<Revision>,
    channel: Channel,
    time: Millis,
    /// `None` until the progress has been read.
    offsets: Option<Offsets>,
}

impl RuntimeContext {
    /// Queues `topology` for the history. It takes the place of the revision `previous` on this instance.
    pub fn note_revision(&self, topology: &Topology, previous: Option<Revision>, channel: Channel) {
        let arrival =
            ArrivedRevision { topology: topology.clone(), previous, channel, time: self.clock.now(), offsets: None };
        self.history.arrivals.lock().entry(topology.plan().name().clone()).or_default().push(arrival);
        self.history.arrived.notify_one();
    }

    /// The history of `topology`, oldest first.
    pub async fn history(&self, topology: &Name) -> Result<Vec<HistoryRecord>> {
        self.write_history().await?;
        self.refresh_catalog().await?;
        self.read_history(topology).await
    }

    /// Writes the queued revisions now, unless the format level forbids that.
    pub async fn write_history(&self) -> Result<()> {
        let mut held_numbers = self.history.held_numbers.lock().await;
        if self.history.arrivals.lock().is_empty() {
            return Ok(());
        }
        self.read_offsets().await?;
        self.refresh_catalog().await?;
        if !self.catalog(|catalog| catalog.format_level().keeps_history()) {
            // The wait for an upgrade has no bound, so the queue needs one.
            for queue in self.history.arrivals.lock().values_mut() {
                queue.drain(..queue.len().saturating_sub(HISTORY_ENTRIES));
            }
            return Ok(());
        }

        // The queue is copied, since it must stay as it is if the commit fails.
        let arrivals = self.history.arrivals.lock().clone();
        let (mut changes, mut numbers) = (Vec::new(), Vec::new());
        for (name, queue) in &arrivals {
            let number = self.history_changes(name, queue, held_numbers.get(name).copied(), &mut changes).await?;
            numbers.extend(number.map(|number| (name.clone(), number)));
        }
        if !changes.is_empty() {
            self.catalog.commit(&changes, Vec::new(), None).await?;
        }
        held_numbers.extend(numbers);
        self.history.arrivals.lock().retain(|name, queue| {
            queue.drain(..arrivals.get(name).map_or(0, Vec::len));
            !queue.is_empty()
        });
        Ok(())
    }

    /// Adds to `changes` what records `queue`. `held` is the number of the entry that the instance held before, and the
    /// result is that of the one which it holds now.
    async fn history_changes(
        &self,
        name: &Name,
        queue: &[ArrivedRevision],
        mut held: Option<u32>,
        changes: &mut Vec<CatalogChange>,
    ) -> Result<Option<u32>> {
        let is_defined = self.instance.lock().plan(name).is_some();
        let (mut ids, is_described, is_alone) = self.catalog(|catalog| {
            let ids: Vec<_> = catalog.history().of(name).iter().map(|(id, _)| *id).collect();
            (ids, catalog.describes(name), catalog.roster().keys().all(|process| *process == self.config.process))
        });
        // It has been purged since, and a purge leaves nothing.
        if !is_defined && !is_described {
            return Ok(None);
        }
        // B11: the history goes with the state to the new name.
        let renamed_from = queue.first().and_then(|first| first.topology.plan().description().renamed_from());
        if let Some(old) = renamed_from.filter(|_| ids.is_empty()) {
            for record in self.read_history(old).await? {
                ids.push(record.id);
                let former_name = Some(record.former_name.unwrap_or_else(|| old.clone())).filter(|it| it != name);
                changes.push(CatalogChange::History(Arc::new(HistoryRecord {
                    topology: name.clone(),
                    former_name,
                    ..record
                })));
            }
            changes.extend(self.catalog(|catalog| catalog.history().forget(old)));
        }
        for arrival in queue {
            let revision = arrival.topology.plan().revision();
            if let Some(number) = recorded_number(&ids, held, arrival.previous, revision, is_alone) {
                held = Some(number);
                continue;
            }
            let id = HistoryId { number: ids.last().map_or(1, |last| last.number + 1), revision };
            let text = &arrival.topology.document().text;
            changes.push(CatalogChange::History(Arc::new(HistoryRecord {
                topology: name.clone(),
                id,
                time: arrival.time,
                channel: arrival.channel,
                instance: self.config.name.clone(),
                former_name: None,
                offsets: arrival.offsets.clone().unwrap_or_default(),
                text: (text.len() <= MAX_TEXT_BYTES).then(|| text.clone()),
            })));
            ids.push(id);
            held = Some(id.number);
        }
        let dropped = &ids[..ids.len().saturating_sub(HISTORY_ENTRIES)];
        changes.extend(dropped.iter().map(|id| CatalogChange::Forget(id.key(name))));
        Ok(held)
    }

    /// Gives each queued revision that has no offsets yet the present ones.
    async fn read_offsets(&self) -> Result<()> {
        self.progress.follow().await?;
        let names: Vec<_> = self.history.arrivals.lock().keys().cloned().collect();
        for name in names {
            let sizing = self.catalog(|catalog| catalog.entry(&name).map(|entry| entry.sizing.clone()));
            let mut offsets = Offsets::new();
            for (topic, &count) in sizing.iter().flat_map(|sizing| &sizing.topics) {
                let partitions: Vec<_> = (0..count).map(|index| Partition::new(topic, index)).collect();
                let progress = self.progress.last_read(&name, &partitions)?;
                offsets.insert(topic.clone(), progress.into_iter().map(|it| it.map(|it| it.next)).collect());
            }
            for arrival in self.history.arrivals.lock().get_mut(&name).into_iter().flatten() {
                arrival.offsets.get_or_insert_with(|| offsets.clone());
            }
        }
        Ok(())
    }

    async fn read_history(&self, topology: &Name) -> Result<Vec<HistoryRecord>> {
        let mut records = Vec::new();
        for (id, offset) in self.catalog(|catalog| catalog.history().of(topology).to_vec()) {
            records.extend(self.read_entry(&id.key(topology), offset).await?);
        }
        Ok(records.split_off(records.len().saturating_sub(HISTORY_ENTRIES)))
    }

    /// `None` if the record has been replaced or deleted, and then compacted away, since the catalog was read.
    async fn read_entry(&self, key: &str, from: Offset) -> Result<Option<HistoryRecord>> {
        let view = &self.catalog.view;
        let fetch = Fetch { partition: view.partition().clone(), from, max_bytes: FETCH_BYTES, wait: true };
        let chunk = self.log.fetch(fetch).await?;
        let first = chunk.records().next().transpose().map_err(|error| view.unreadable(error))?;
        let Some(record) = first.filter(|record| record.key == Some(key.as_bytes())) else { return Ok(None) };
        match CatalogChange::decode(key.as_bytes(), record.value).map_err(|error| view.unreadable(error))? {
            CatalogChange::History(record) => Ok(Some(Arc::unwrap_or_clone(record))),
            CatalogChange::Forget(_) => Ok(None),
            _ => Err(LogError::new(Recovery::Refused, format!("the catalog's record {key} is no history"))),
        }
    }
}

/// Writes the entries as revisions arrive.
pub async fn record(context: &RuntimeContext) {
    loop {
        context.history.arrived.notified().await;
        let mut backoff = Backoff::default();
        loop {
            // The offsets are read at once, before the new revision has committed much. A failure shows again below.
            let _ = context.read_offsets().await;
            tokio::time::sleep(WRITE_DELAY).await;
            match context.write_history().await {
                Ok(()) if context.history.arrivals.lock().is_empty() => break,
                Ok(()) if context.upgrade.level().keeps_history() => {}
                // The format level is too low. The instance's state changes when the level rises.
                Ok(()) => tokio::select! {
                    biased;
                    () = context.instance.until(|_| context.upgrade.level().keeps_history().then_some(())) => {}
                    () = context.history.arrived.notified() => {}
                },
                Err(error) => {
                    tracing::warn!(target: "anabranch::runtime::history", "cannot record the history: {error}; trying again");
                    backoff.wait().await;
                }
            }
        }
    }
}

/// The number of the entry in `ids` that already stands for an instance's change from `previous` to `revision`. `held`
/// is the number of the entry for `previous`, if the instance has got that since it started.
fn recorded_number(
    ids: &[HistoryId],
    held: Option<u32>,
    previous: Option<Revision>,
    revision: Revision,
    is_alone: bool,
) -> Option<u32> {
    let last = ids.last()?;
    if last.revision == revision {
        return Some(last.number);
    }
    let last_of = |revision| ids.iter().rfind(|id| id.revision == revision).map(|id| id.number);
    match held.or_else(|| last_of(previous.filter(|previous| *previous != revision)?)) {
        // An instance that lags behind goes through the edits that the others have recorded.
        Some(held) => ids.iter().find(|id| id.number > held && id.revision == revision).map(|id| id.number),
        // An instance that starts with an old file changes nothing while others run the latest.
        None => last_of(revision).filter(|_| !is_alone),
    }
}
