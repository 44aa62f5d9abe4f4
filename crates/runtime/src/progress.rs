//! The progress topic: how far each topology has read each partition.
//!
//! A record's key is `TOPOLOGY/TOPIC/PARTITION`, and its value a version byte and a [`Progress`]. Where a
//! topology began to read past offset 0, a second record holds that offset: see [`first_read`].

use std::collections::BTreeMap;
use std::sync::Arc;

use super::partition_view::{PartitionView, Table};
use anabranch_coordination::{FormatError, decode_versioned, encode_versioned};
use anabranch_log::{Log, LogError, Recovery, Result, TopicKind, TopicSpec};
use anabranch_types::batch::{Batch, BatchWriter, Compression, WireHeaders};
use anabranch_types::partition_for;
use anabranch_types::{FormatLevel, InternalTopics, Millis, Name, Offset, Partition, Progress, Topic, TopicInfo};

const VERSION: u8 = 2;

/// A trade-off: an open transaction blocks every reader of its partition, but each further partition adds to a commit's
/// cost.
const PARTITIONS: u32 = 4;

/// All that is committed under one name, by input.
pub type ProgressMap = BTreeMap<Partition, Progress>;

/// Reads and encodes the progress records. All the records of one topology are in one partition.
pub struct ProgressTopic {
    views: Vec<PartitionView<Records>>,
    max_batch_bytes: usize,
}

/// The latest value of each key. Values stay encoded, because most are replaced before anyone here asks for them.
#[derive(Default)]
struct Records(BTreeMap<Vec<u8>, Vec<u8>>);

impl Table for Records {
    fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> std::result::Result<(), FormatError> {
        match (self.0.get_mut(key), value) {
            (Some(old), Some(value)) => value.clone_into(old),
            (None, Some(value)) => drop(self.0.insert(key.to_vec(), value.to_vec())),
            (_, None) => drop(self.0.remove(key)),
        }
        Ok(())
    }
}

impl ProgressTopic {
    pub fn spec(topic: Topic) -> TopicSpec {
        TopicSpec::new(topic, PARTITIONS, TopicKind::Control)
    }

    pub fn new(log: &Arc<dyn Log>, topic: &Topic, info: &TopicInfo) -> Self {
        let views = (0..PARTITIONS).map(|index| PartitionView::new(log, Partition::new(topic, index))).collect();
        Self { views, max_batch_bytes: info.max_batch_bytes }
    }

    /// A partition that is sure to exist, for a commit's fence to name.
    pub fn anchor(&self) -> &Partition {
        self.views[0].partition()
    }

    /// What `topology` has committed for each of `inputs`, as of now.
    pub async fn read(&self, topology: &Name, inputs: &[Partition]) -> Result<Vec<Option<Progress>>> {
        self.views[partition_of(topology)].catch_up().await?;
        self.last_read(topology, inputs)
    }

    /// Like [`Self::read`], but from the copy in memory, which may be out of date.
    pub fn last_read(&self, topology: &Name, inputs: &[Partition]) -> Result<Vec<Option<Progress>>> {
        let view = &self.views[partition_of(topology)];
        let records = view.table();
        let read = |input| records.0.get(key_of(topology, input).as_bytes()).map(|bytes| decode(bytes)).transpose();
        inputs.iter().map(|input| read(input).map_err(|error| view.unreadable(error))).collect()
    }

    /// Every partition that `topology` has progress in, as of now.
    pub async fn inputs_of(&self, topology: &Name) -> Result<Vec<Partition>> {
        let (view, prefix) = (&self.views[partition_of(topology)], format!("{topology}/").into_bytes());
        view.catch_up().await?;
        let records = view.table();
        let keys = records.0.range(prefix.clone()..).map_while(|(key, _)| key.strip_prefix(&prefix[..]));
        Ok(keys.filter_map(input_of).collect())
    }

    /// All the progress of `topology`, as of one moment that is no earlier than this call.
    pub async fn all_of(&self, topology: &Name) -> Result<ProgressMap> {
        let (view, prefix) = (&self.views[partition_of(topology)], format!("{topology}/").into_bytes());
        view.catch_up().await?;
        let mut all = ProgressMap::new();
        for (key, value) in view.table().0.range(prefix.clone()..) {
            let Some(key) = key.strip_prefix(&prefix[..]) else { break };
            if let Some(input) = input_of(key) {
                all.insert(input, decode(value).map_err(|error| view.unreadable(error))?);
            }
        }
        Ok(all)
    }

    /// Reads the new records, so that a task which moves here later has little left to read.
    pub async fn follow(&self) -> Result<()> {
        futures_util::future::try_join_all(self.views.iter().map(PartitionView::catch_up)).await.map(drop)
    }

    /// Encodes `records` as batches for a transaction. A record without progress is a deletion.
    pub fn batches<'a>(
        &self,
        records: impl Iterator<Item = (&'a Name, &'a Partition, Option<&'a Progress>)>,
        level: FormatLevel,
        now: Millis,
    ) -> Result<Vec<(Partition, Batch)>> {
        let writer = |_| BatchWriter::new(Compression::None, self.max_batch_bytes);
        let mut writers: Vec<_> = self.views.iter().map(writer).collect();
        for (topology, input, progress) in records {
            let (key, value) = (key_of(topology, input), progress.map(|progress| encode(progress, level)));
            let pushed = writers[partition_of(topology)].push(
                now,
                Some(key.as_bytes()),
                value.as_deref(),
                WireHeaders::default(),
            );
            pushed.map_err(|error| {
                LogError::new(Recovery::Refused, format!("cannot record the progress of {key}: {error}"))
            })?;
        }
        let finished =
            self.views.iter().zip(writers).flat_map(|(view, mut writer)| {
                writer.finish().into_iter().map(|batch| (view.partition().clone(), batch))
            });
        Ok(finished.collect())
    }
}

pub fn encode(progress: &Progress, level: FormatLevel) -> Vec<u8> {
    let Progress { topic_id, next, watermark, upstream, steps, loaded, table, .. } = progress;
    match level.progress_version() {
        1 => encode_versioned(1, &(topic_id, next, watermark, upstream, steps, loaded, table)),
        version => encode_versioned(version, progress),
    }
}

pub fn decode(bytes: &[u8]) -> std::result::Result<Progress, FormatError> {
    const WHAT: &str = "a progress record";
    if bytes.first() != Some(&1) {
        return decode_versioned(WHAT, VERSION, bytes);
    }
    // Version 1 had only these fields.
    let (topic_id, next, watermark, upstream, steps, loaded, table) = decode_versioned(WHAT, 1, bytes)?;
    Ok(Progress { topic_id, next, watermark, upstream, steps, loaded, table, ..Progress::default() })
}

/// The record which says that a topology began to read `input` at `start`, unless that is offset 0. Records that had
/// expired by then never reached its state, so a reset does not miss them.
pub fn first_read(input: &Partition, start: Offset) -> Option<(Partition, Progress)> {
    (start > Offset(0)).then(|| (first_read_key(input), Progress { next: start, ..Progress::default() }))
}

/// Stands for `input` in the record of [`first_read`].
pub fn first_read_key(input: &Partition) -> Partition {
    Partition::new(&InternalTopics::first_read(&input.topic), input.index)
}

fn partition_of(topology: &Name) -> usize {
    partition_for(topology.as_str().as_bytes(), PARTITIONS) as usize
}

fn key_of(topology: &Name, input: &Partition) -> String {
    format!("{topology}/{}/{}", input.topic, input.index)
}

/// The input in a key, from which the topology's name has been removed.
fn input_of(key: &[u8]) -> Option<Partition> {
    let (topic, index) = str::from_utf8(key).ok()?.rsplit_once('/')?;
    Some(Partition::new(&Topic::new(topic), index.parse().ok()?))
}
