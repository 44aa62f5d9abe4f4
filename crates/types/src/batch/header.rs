//! The 61 bytes that open a batch.

use bytes::{Buf, BufMut};
use crc_fast::{CrcAlgorithm, Digest};

use super::{BatchError, BatchErrorKind, Compression};
use crate::{Millis, Offset};

pub const HEADER_BYTES: usize = 61;

/// The length field counts the bytes from here on.
const LENGTH_END: usize = 12;
/// Every message format has its version here.
const MAGIC_AT: usize = 16;
/// The checksum covers the bytes from here on.
const CHECKSUM_END: usize = 21;
const MAGIC: u8 = 2;

const CODEC_MASK: u16 = 0b111;
const LOG_APPEND_TIME: u16 = 1 << 3;
const TRANSACTIONAL: u16 = 1 << 4;
const CONTROL: u16 = 1 << 5;

/// The fields of a batch's header, as Kafka defines them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub base_offset: Offset,
    /// The epoch of the leader that appended it, or -1.
    pub leader_epoch: i32,
    pub compression: Compression,
    /// The broker's time, in `max_timestamp`, replaces every record's own.
    pub log_append_time: bool,
    pub transactional: bool,
    /// The batch holds a transaction marker, and no data.
    pub control: bool,
    /// Stays as it was written when compaction removes records.
    pub last_offset_delta: i32,
    pub base_timestamp: Millis,
    pub max_timestamp: Millis,
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub base_sequence: i32,
    pub record_count: u32,
}

/// The header fields that identify a batch's producer. They are filled in each time the batch is sent, because a batch
/// can outlive a producer epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerState {
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub base_sequence: i32,
    pub transactional: bool,
}

impl BatchHeader {
    /// The header of `record_count` uncompressed records that have not been sent.
    pub(super) fn unsent(record_count: u32, base_timestamp: Millis, max_timestamp: Millis) -> Self {
        Self {
            base_offset: Offset(0),
            leader_epoch: -1,
            compression: Compression::None,
            log_append_time: false,
            transactional: false,
            control: false,
            last_offset_delta: record_count as i32 - 1,
            base_timestamp,
            max_timestamp,
            producer_id: -1,
            producer_epoch: -1,
            base_sequence: -1,
            record_count,
        }
    }

    /// The offset after the batch, whether or not its last record is still there.
    pub fn next_offset(&self) -> Offset {
        Offset(self.base_offset.0.saturating_add(i64::from(self.last_offset_delta) + 1))
    }

    pub(super) fn with_producer(self, producer: ProducerState) -> Self {
        let ProducerState { producer_id, producer_epoch, base_sequence, transactional } = producer;
        Self { producer_id, producer_epoch, base_sequence, transactional, ..self }
    }

    /// Checks the batch at the start of `bytes`, and gives its header and the size of its body. `None` if it is cut
    /// off.
    pub(super) fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>, BatchError> {
        let Some(&magic) = bytes.get(MAGIC_AT) else { return Ok(None) };
        let mut fields = bytes;
        let base_offset = Offset(fields.get_i64());
        let error = |flaw| BatchError { offset: base_offset, flaw };
        match magic {
            ..MAGIC => return Err(error(BatchErrorKind::OldFormat(magic))),
            MAGIC => {}
            _ => return Err(error(BatchErrorKind::NewFormat(magic))),
        }
        let size = usize::try_from(fields.get_i32()).unwrap_or(0) + LENGTH_END;
        if size < HEADER_BYTES {
            return Err(error(BatchErrorKind::Damaged("it is shorter than a header")));
        }
        let Some(covered) = bytes.get(CHECKSUM_END..size) else { return Ok(None) };
        let leader_epoch = fields.get_i32();
        fields.advance(size_of_val(&MAGIC));
        if fields.get_u32() != crc_fast::crc32_iscsi(covered) {
            return Err(error(BatchErrorKind::Damaged("its checksum does not match")));
        }
        let attributes = fields.get_u16();
        let header = Self {
            base_offset,
            leader_epoch,
            compression: Compression::from_id(attributes & CODEC_MASK)
                .ok_or_else(|| error(BatchErrorKind::Damaged("it names an unknown compression codec")))?,
            log_append_time: attributes & LOG_APPEND_TIME != 0,
            transactional: attributes & TRANSACTIONAL != 0,
            control: attributes & CONTROL != 0,
            last_offset_delta: fields.get_i32(),
            base_timestamp: fields.get_i64(),
            max_timestamp: fields.get_i64(),
            producer_id: fields.get_i64(),
            producer_epoch: fields.get_i16(),
            base_sequence: fields.get_i32(),
            record_count: fields.get_u32(),
        };
        if base_offset.0 < 0 || i64::from(header.record_count) > i64::from(header.last_offset_delta) + 1 {
            return Err(error(BatchErrorKind::Damaged("its offsets do not fit its records")));
        }
        Ok(Some((header, size - HEADER_BYTES)))
    }

    /// Computes the checksum anew each time: at tens of gigabytes a second, that is cheaper than combining two.
    pub(super) fn encode(&self, body: &[u8]) -> [u8; HEADER_BYTES] {
        let flag = |set: bool, bit: u16| if set { bit } else { 0 };
        let mut bytes = [0; HEADER_BYTES];
        let (mut front, covered) = bytes.split_at_mut(CHECKSUM_END);

        let mut fields = &mut *covered;
        fields.put_u16(
            self.compression as u16
                | flag(self.log_append_time, LOG_APPEND_TIME)
                | flag(self.transactional, TRANSACTIONAL)
                | flag(self.control, CONTROL),
        );
        fields.put_i32(self.last_offset_delta);
        fields.put_i64(self.base_timestamp);
        fields.put_i64(self.max_timestamp);
        fields.put_i64(self.producer_id);
        fields.put_i16(self.producer_epoch);
        fields.put_i32(self.base_sequence);
        fields.put_u32(self.record_count);

        let mut checksum = Digest::new(CrcAlgorithm::Crc32Iscsi);
        checksum.update(covered);
        checksum.update(body);
        front.put_i64(self.base_offset.0);
        front.put_u32((HEADER_BYTES - LENGTH_END + body.len()) as u32);
        front.put_i32(self.leader_epoch);
        front.put_u8(MAGIC);
        front.put_u32(checksum.finalize() as u32);
        bytes
    }
}
