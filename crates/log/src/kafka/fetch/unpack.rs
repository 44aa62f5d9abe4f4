//! Extracts the committed records from one partition's part of a fetch reply.
//!
//! A broker sends aborted batches too, with a list of where each aborted transaction begins. The client must drop that
//! producer's batches from there up to the producer's abort marker.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use kafka_protocol::messages::fetch_response::PartitionData;

use anabranch_types::batch::{self, BatchError, Chunk, Marker};
use anabranch_types::{Offset, TopicId};

/// No producer makes a batch this large, so one that expands beyond it is taken for damaged.
const MAX_PLAIN_BATCH_BYTES: usize = 256 << 20;

pub struct Unpacked {
    pub chunk: Chunk,
    /// The leader epoch of the last batch that was passed.
    pub last_epoch: i32,
    /// How many times larger decompression made the records, rounded down.
    pub expansion: usize,
}

/// Takes batches while they fit in `max_bytes` uncompressed, and at least one. A damaged batch is an error only if it
/// comes first, so that the records before it can still be read.
pub fn committed(
    topic_id: TopicId,
    from: Offset,
    max_bytes: usize,
    data: PartitionData,
) -> Result<Unpacked, BatchError> {
    let mut upcoming = data.aborted_transactions.unwrap_or_default();
    upcoming.sort_by_key(|aborted| Reverse(aborted.first_offset));
    // The producers that are inside an aborted transaction at the current offset.
    let mut aborting = BTreeSet::new();
    let mut chunk = Chunk { topic_id, from, next: from, end: from, batches: Vec::new() };
    let (mut last_epoch, mut wire_bytes, mut plain_bytes) = (-1, 0, 0);

    let walk = || {
        for batch in batch::split(data.records.unwrap_or_default()) {
            let batch = batch?;
            let header = *batch.header();
            while let Some(aborted) = upcoming.pop_if(|aborted| aborted.first_offset < header.next_offset().0) {
                aborting.insert(aborted.producer_id.0);
            }
            let is_aborted = header.transactional && aborting.contains(&header.producer_id);
            if batch.marker()? == Some(Marker::Abort) {
                aborting.remove(&header.producer_id);
            } else if !header.control && !is_aborted && header.record_count > 0 && header.next_offset() > from {
                let sent_bytes = batch.len_bytes();
                let batch = batch.decompress(MAX_PLAIN_BATCH_BYTES)?;
                if !chunk.batches.is_empty() && plain_bytes + batch.len_bytes() > max_bytes {
                    break;
                }
                wire_bytes += sent_bytes;
                plain_bytes += batch.len_bytes();
                chunk.batches.push(batch);
            }
            chunk.next = chunk.next.max(header.next_offset());
            last_epoch = header.leader_epoch;
        }
        Ok(())
    };
    match { walk }() {
        Err(error) if chunk.next == from => return Err(error),
        _ => {}
    }
    // A new leader's high watermark can lag behind what its predecessor has served.
    chunk.end = chunk.next.max(Offset(data.high_watermark));
    Ok(Unpacked { chunk, last_epoch, expansion: (plain_bytes / wire_bytes.max(1)).max(1) })
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::fetch_response::AbortedTransaction;

    use super::*;
    use anabranch_types::batch::{Batch, BatchWriter, Compression, HeadersBuf, ProducerState};

    fn batch(offset: i64, producer_id: i64, key: &[u8], compression: Compression) -> Batch {
        let mut writer = BatchWriter::new(compression, 1 << 20);
        writer.push(0, Some(key), Some(&[0; 1000]), HeadersBuf::default().as_wire()).unwrap();
        let stamp = ProducerState { producer_id, producer_epoch: 0, base_sequence: 0, transactional: true };
        let (header, body) = writer.finish()[0].at(Offset(offset)).encoded_with(stamp);
        batch::split([&header[..], &body].concat().into()).next().unwrap().unwrap()
    }

    fn bytes(batch: Batch) -> Vec<u8> {
        let (header, body) = batch.encoded();
        [&header[..], &body].concat()
    }

    fn record(offset: i64, producer_id: i64) -> Vec<u8> {
        bytes(batch(offset, producer_id, b"key", Compression::None))
    }

    fn marker(offset: i64, producer_id: i64, commit: bool) -> Vec<u8> {
        let mut bytes = bytes(batch(offset, producer_id, &[0, 0, 0, commit.into()], Compression::None));
        bytes[22] |= 1 << 5;
        let checksum = crc_fast::crc32_iscsi(&bytes[21..]);
        bytes[17..21].copy_from_slice(&checksum.to_be_bytes());
        bytes
    }

    /// The offsets that are read, and where to go on.
    fn read(log: &[Vec<u8>], aborted: &[(i64, i64)], max_bytes: usize) -> Result<(Vec<i64>, i64), BatchError> {
        let aborted = aborted.iter().map(|(producer, first)| {
            AbortedTransaction::default().with_producer_id((*producer).into()).with_first_offset(*first)
        });
        let data = PartitionData::default()
            .with_records(Some(log.concat().into()))
            .with_aborted_transactions(Some(aborted.collect()));
        let chunk = committed(TopicId::default(), Offset(0), max_bytes, data)?.chunk;
        assert!(chunk.end >= chunk.next);
        Ok((chunk.records().map(|record| record.unwrap().offset.0).collect(), chunk.next.0))
    }

    #[test]
    fn only_the_aborted_stretches_of_a_producer_are_left_out() {
        let log = [
            record(0, 7),
            record(1, 8),
            marker(2, 7, false),
            record(3, 7),
            marker(4, 7, true),
            record(5, 7),
            marker(6, 8, true),
            marker(7, 7, false),
        ];
        assert_eq!(read(&log, &[(7, 5), (7, 0)], 1 << 20), Ok((vec![1, 3], 8)));
    }

    #[test]
    fn gaps_emptied_batches_and_a_cut_off_end_are_passed() {
        let emptied = bytes(batch(9, 1, b"key", Compression::None).retain(|_| false).unwrap());
        assert_eq!(read(&[record(4, 1), emptied, record(10, 1)[..90].to_vec()], &[], 1 << 20), Ok((vec![4], 10)));
    }

    #[test]
    fn the_bound_counts_decompressed_bytes() {
        let log: Vec<_> = (0..5).map(|offset| bytes(batch(offset, 1, b"key", Compression::Zstd))).collect();
        assert_eq!(read(&log, &[], 2500), Ok((vec![0, 1], 2)));
        assert_eq!(read(&log, &[], 1), Ok((vec![0], 1)));
    }

    #[test]
    fn the_records_before_damage_are_read_first() {
        let mut damaged = record(1, 1);
        damaged[100] ^= 1;
        assert_eq!(read(&[record(0, 1), damaged.clone()], &[], 1 << 20), Ok((vec![0], 1)));
        assert_eq!(read(&[damaged], &[], 1 << 20).unwrap_err().offset, Offset(1));
    }
}
