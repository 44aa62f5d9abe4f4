//! Writes a state's changes to its changelog topic, and restores the state from that topic.
//!
//! A record's key is the key in the state. Its value is a version byte and the stored value, or a tombstone for a
//! delete.

use crate::operator::TaskFailure;
use crate::state::{Blob, MAX_KEY_BYTES, State};
use anabranch_types::batch::{Batch, BatchWriter, Chunk, Compression, WireHeaders};
use anabranch_types::{FormatLevel, Millis, Partition, TopicInfo};

/// Version 2 added forms of values, and reads those of version 1 as they are.
const FORMAT_VERSION: u8 = 2;
/// A step adds a few bytes to the key that it derives from a record.
const MAX_STORED_KEY_BYTES: usize = MAX_KEY_BYTES + (16 << 10);

/// The changelog partition of one state.
pub struct Changelog {
    pub partition: Partition,
    pub info: TopicInfo,
}

impl Changelog {
    /// Appends the batches for one epoch's `changes` to `writes`.
    pub fn write(
        &self,
        changes: &[(Blob, Option<Blob>)],
        level: FormatLevel,
        compression: Compression,
        now: Millis,
        writes: &mut Vec<(Partition, Batch)>,
    ) -> Result<(), TaskFailure> {
        let (mut writer, mut buffer) =
            (BatchWriter::new(compression, self.info.max_batch_bytes), vec![level.changelog_version()]);
        for (key, value) in changes {
            buffer.truncate(1);
            buffer.extend_from_slice(value.as_deref().unwrap_or_default());
            writer.push(now, Some(key), value.is_some().then_some(&buffer), WireHeaders::default()).map_err(
                |error| TaskFailure::new(format!("the state of one key is too large for {}: {error}", self.partition)),
            )?;
        }
        writes.extend(writer.finish().into_iter().map(|batch| (self.partition.clone(), batch)));
        Ok(())
    }

    pub fn restore(&self, chunk: &Chunk, state: &mut State) -> Result<(), TaskFailure> {
        let fail = |offset, cause: String| TaskFailure {
            record: Some((self.partition.clone(), offset)),
            ..TaskFailure::new(cause)
        };
        for record in chunk.records() {
            let record = record.map_err(|error| fail(error.offset, error.to_string()))?;
            match (record.key.filter(|key| key.len() <= MAX_STORED_KEY_BYTES), record.value) {
                (Some(key), None) => state.restore(key, None),
                (Some(key), Some([1..=FORMAT_VERSION, value @ ..])) => state.restore(key, Some(value)),
                (Some(_), Some([version, ..])) if *version > FORMAT_VERSION => {
                    let cause = format!(
                        "the changelog record has format version {version}, and this release reads up to version {FORMAT_VERSION}"
                    );
                    return Err(fail(record.offset, cause));
                }
                _ => {
                    let cause = "this is not a changelog record; does something else write to the topic?";
                    return Err(fail(record.offset, cause.into()));
                }
            }
        }
        Ok(state.advance_to(chunk.next)?)
    }
}
