//! Round trips, other producers' batches, and damaged input.

use kafka_protocol::records as other;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::writer::TooLarge;
use super::*;

const CODECS: [Compression; 5] =
    [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];
const BOUND_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
struct Owned {
    timestamp: i64,
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

impl Owned {
    fn of(record: WireRecord<'_>) -> Self {
        let own = |bytes: Option<&[u8]>| bytes.map(<[u8]>::to_vec);
        let headers = record.headers.iter().map(|(name, value)| (name.to_vec(), own(value))).collect();
        Self { timestamp: record.timestamp, key: own(record.key), value: own(record.value), headers }
    }

    fn valued(value: impl Into<Vec<u8>>) -> Self {
        Self { value: Some(value.into()), ..Self::default() }
    }

    fn push(&self, writer: &mut BatchWriter) -> Result<(), TooLarge> {
        let mut headers = HeadersBuf::default();
        self.headers.iter().for_each(|(name, value)| headers.push(name, value.as_deref()));
        writer.push(self.timestamp, self.key.as_deref(), self.value.as_deref(), headers.as_wire())
    }
}

/// Values repeat themselves, so that most batches are worth compressing.
fn records() -> impl Strategy<Value = Vec<Owned>> {
    let short = || vec(any::<u8>(), 0..4);
    let timestamp = prop_oneof![any::<i64>(), -9..9_i64, Just(i64::MIN), Just(i64::MAX)];
    let value = (short(), 0..60_usize).prop_map(|(bytes, times)| bytes.repeat(times));
    let record = (timestamp, option::of(short()), option::of(value), vec((short(), option::of(short())), 0..3));
    vec(record.prop_map(|(timestamp, key, value, headers)| Owned { timestamp, key, value, headers }), 1..12)
}

fn written(codec: Compression, max_batch_bytes: usize, records: &[Owned]) -> Vec<Batch> {
    let mut writer = BatchWriter::new(codec, max_batch_bytes);
    records.iter().for_each(|record| record.push(&mut writer).unwrap());
    writer.finish()
}

fn one_batch(codec: Compression, records: &[Owned]) -> Batch {
    written(codec, usize::MAX, records).remove(0)
}

fn encode(batches: &[Batch]) -> Vec<u8> {
    batches.iter().map(Batch::encoded).flat_map(|(header, body)| [&header[..], &body].concat()).collect()
}

fn decode(bytes: impl Into<Bytes>) -> Result<Vec<Owned>, BatchError> {
    let mut read = Vec::new();
    for batch in split(bytes.into()) {
        let batch = batch?.decompress(BOUND_BYTES)?;
        assert!(batch.body.len() <= BOUND_BYTES);
        for record in batch.records() {
            read.push(Owned::of(record?));
        }
    }
    Ok(read)
}

/// Reads `bytes` in every way that there is. The ways must agree on whether a batch's records are sound.
fn read_in_every_way(bytes: Vec<u8>) {
    for batch in split(bytes.into()).flatten().filter_map(|batch| batch.decompress(BOUND_BYTES).ok()) {
        let records: Result<Vec<_>, _> = batch.records().collect();
        assert_eq!(batch.retain(|_| true).is_ok(), records.is_ok());
        assert!(batch.marker().is_ok() || batch.header.control);
        let range = batch.header.base_offset..=batch.header.next_offset();
        for record in records.into_iter().flatten() {
            assert!(range.contains(&record.offset));
            assert_eq!(record.headers.iter().count(), record.headers.count);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn records_come_back_in_every_codec_from_batches_within_the_limit(
        records in records(), codec in select(&CODECS[..]), limit in 300..2000_usize,
    ) {
        let batches = written(codec, limit, &records);
        prop_assert!(batches.iter().all(|batch| batch.len_bytes() <= limit));
        prop_assert_eq!(decode(encode(&batches)), Ok(records));
    }

    #[test]
    fn input_that_is_cut_off_gives_the_whole_batches_before_the_cut(
        records in records(), codec in select(&CODECS[..]), cut: Index,
    ) {
        let batches = written(codec, 300, &records);
        let mut bytes = encode(&batches);
        bytes.truncate(cut.index(bytes.len()));
        let whole = (0..batches.len()).take_while(|count| encode(&batches[..=*count]).len() <= bytes.len()).count();
        prop_assert_eq!(split(bytes.into()).collect::<Result<Vec<_>, _>>(), Ok(batches[..whole].to_vec()));
    }

    #[test]
    fn a_flipped_bit_never_gives_other_records(
        records in records(), codec in select(&CODECS[..]), at: Index, bit in 0..8_u8,
    ) {
        let mut bytes = encode(&[one_batch(codec, &records)]);
        *at.get_mut(&mut bytes) ^= 1 << bit;
        if let Ok(read) = decode(bytes) {
            prop_assert!(read.is_empty() || read == records);
        }
    }

    #[test]
    fn a_body_that_is_cut_off_behind_a_valid_checksum_never_gives_fewer_records(
        records in records(), codec in select(&CODECS[..]), cut: Index,
    ) {
        let mut batch = one_batch(codec, &records);
        batch.body.truncate(cut.index(batch.body.len()));
        if let Ok(read) = decode(encode(&[batch])) {
            prop_assert_eq!(read, records);
        }
    }
}

#[test]
fn damage_behind_a_valid_checksum_never_panics() {
    const CHECKSUM: std::ops::Range<usize> = 17..21;
    let record = |number: u8| Owned { headers: vec![(vec![number], None)], ..Owned::valued([number; 40]) };
    let samples = CODECS.map(|codec| encode(&[one_batch(codec, &[record(1), record(2), record(3)])]));
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..20_000 {
        let mut bytes = samples[round % samples.len()].clone();
        for _ in 0..random.usize(1..4) {
            // Runs of these make the largest and the most negative lengths and counts.
            let (at, byte) = (random.usize(..bytes.len()), [0, 1, 0x7f, 0x80, 0xff, random.u8(..)][random.usize(..6)]);
            bytes[at..].iter_mut().take(random.usize(1..10)).for_each(|old| *old = byte);
        }
        let checksum = crc_fast::crc32_iscsi(&bytes[CHECKSUM.end..]);
        bytes[CHECKSUM].copy_from_slice(&checksum.to_be_bytes());
        read_in_every_way(bytes);
    }
}

#[test]
fn each_codec_is_used_and_stops_at_the_bound() {
    let records = [Owned::valued("abc".repeat(100_000))];
    let plain = one_batch(Compression::None, &records);
    for codec in &CODECS[1..] {
        let packed = one_batch(*codec, &records);
        assert_eq!(packed.header.compression, *codec);
        assert!(packed.len_bytes() < plain.len_bytes() / 10, "{codec}");
        assert!(packed.clone().decompress(plain.body.len()) == Ok(plain.clone()), "{codec}");
        let bound = plain.body.len() - 1;
        assert_eq!(packed.decompress(bound).unwrap_err().flaw, BatchErrorKind::Oversized(bound), "{codec}");
    }
}

#[test]
fn a_size_that_is_only_claimed_is_not_allocated() {
    let four_gib = [0xff, 0xff, 0xff, 0xff, 0x0f, 0];
    assert_eq!(Compression::Snappy.decompress(&four_gib, BOUND_BYTES), Err(BatchErrorKind::Oversized(BOUND_BYTES)));
    let window_of_a_tib = [0x28, 0xb5, 0x2f, 0xfd, 0, 30 << 3, 1, 0, 0];
    assert!(matches!(
        Compression::Zstd.decompress(&window_of_a_tib, BOUND_BYTES),
        Err(BatchErrorKind::Undecodable(..))
    ));

    let mut batch = one_batch(Compression::None, &[Owned::valued("a")]);
    (batch.header.record_count, batch.header.last_offset_delta) = (i32::MAX as u32, i32::MAX);
    assert_eq!(decode(encode(&[batch])).unwrap_err().flaw, BatchErrorKind::Damaged("one of its records is malformed"));
}

#[test]
fn snappy_is_also_read_as_librdkafka_writes_it() {
    let records = [Owned::valued("abc".repeat(100))];
    let mut batch = one_batch(Compression::None, &records);
    batch.header.compression = Compression::Snappy;
    batch.body = snap::raw::Encoder::new().compress_vec(&batch.body).unwrap().into();
    assert_eq!(decode(encode(&[batch])).unwrap(), records);
}

#[test]
fn another_implementation_writes_the_same_bytes() {
    let record = |index: i32, key: Option<&'static str>, value: Option<&'static str>| other::Record {
        transactional: true,
        control: false,
        delete_horizon: false,
        partition_leader_epoch: -1,
        producer_id: 9,
        producer_epoch: 3,
        timestamp_type: other::TimestampType::Creation,
        offset: 100 + i64::from(index),
        sequence: 20 + index,
        timestamp: 1_700_000_000_000 + 500 * i64::from(index),
        key: key.map(Bytes::from),
        value: value.map(Bytes::from),
        headers: [("h".into(), value.map(Bytes::from))].into_iter().collect(),
    };
    let mut theirs = Vec::new();
    let options = other::RecordEncodeOptions { version: 2, compression: other::Compression::None };
    other::RecordBatchEncoder::encode(&mut theirs, &[record(0, None, Some("v")), record(1, Some("k"), None)], &options)
        .unwrap();

    let read = decode(theirs.clone()).unwrap();
    assert_eq!((read[0].value.as_deref(), read[1].key.as_deref()), (Some(&b"v"[..]), Some(&b"k"[..])));
    let stamp = ProducerState { producer_id: 9, producer_epoch: 3, base_sequence: 20, transactional: true };
    let (header, body) = one_batch(Compression::None, &read).at(Offset(100)).encoded_with(stamp);
    assert_eq!([&header[..], &body].concat(), theirs);
}

#[test]
fn other_message_formats_are_refused_by_name() {
    let mut bytes = encode(&[one_batch(Compression::None, &[Owned::valued("a")]).at(Offset(7))]);
    for (magic, words) in [(1, "v1, from before Kafka 0.11"), (3, "v3, which is newer than this release")] {
        bytes[16] = magic;
        let message = format!("the record batch at offset 7 is in message format {words}; only v2 can be read");
        assert_eq!(decode(bytes.clone()).unwrap_err().to_string(), message);
    }
}

#[test]
fn a_record_that_is_too_large_leaves_the_writer_as_it_was() {
    let (small, large) = (Owned::valued("a"), Owned::valued([0; 100]));
    let bytes = one_batch(Compression::None, std::slice::from_ref(&large)).len_bytes();
    let mut writer = BatchWriter::new(Compression::Zstd, bytes - 1);
    small.push(&mut writer).unwrap();
    assert_eq!(large.push(&mut writer), Err(TooLarge { bytes, limit: bytes - 1 }));
    assert_eq!(decode(encode(&writer.finish())).unwrap(), [small]);
    assert_eq!(large.push(&mut BatchWriter::new(Compression::None, bytes)), Ok(()));
}

#[test]
fn a_compacted_batch_keeps_its_offsets_and_a_chunk_shows_only_its_range() {
    let batch = one_batch(Compression::None, &["a", "b", "c", "d", "e"].map(Owned::valued)).at(Offset(10));
    let thinned = batch.retain(|record| ![12, 14].contains(&record.offset.0)).unwrap();
    let emptied = batch.at(Offset(15)).retain(|_| false).unwrap();
    let batches = split(encode(&[thinned, emptied, batch.at(Offset(20))]).into()).map(Result::unwrap).collect();
    let chunk = Chunk { topic_id: Default::default(), from: Offset(11), next: Offset(22), end: Offset(25), batches };
    assert_eq!(chunk.batches[0].header().next_offset(), Offset(15));
    assert_eq!(chunk.records().map(|record| record.unwrap().offset.0).collect::<Vec<_>>(), [11, 13, 20, 21]);
}

#[test]
fn the_brokers_time_replaces_the_records_own() {
    let mut batch = one_batch(Compression::None, &["a", "b"].map(Owned::valued));
    (batch.header.log_append_time, batch.header.max_timestamp) = (true, 77);
    assert_eq!(decode(encode(&[batch])).unwrap().iter().map(|record| record.timestamp).collect::<Vec<_>>(), [77, 77]);
}

#[test]
fn a_control_batch_says_how_its_transaction_ended() {
    let marker = |key: &[u8], control| {
        let mut batch = one_batch(Compression::None, &[Owned { key: Some(key.into()), ..Owned::default() }]);
        batch.header.control = control;
        batch.marker().ok()
    };
    assert_eq!(marker(&[0, 0, 0, 0], true), Some(Some(Marker::Abort)));
    assert_eq!(marker(&[0, 0, 0, 1], true), Some(Some(Marker::Commit)));
    assert_eq!([marker(&[0, 0, 0, 2], true), marker(&[0, 0, 0, 1], false)], [Some(None); 2]);
    assert_eq!(marker(&[0], true), None);
}
