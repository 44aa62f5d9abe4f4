//! Requests and replies as bytes, and the versions of each that this client supports.

use std::io::{self, IoSlice};
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut, TryGetError};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::buf::ByteBuf;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, StrBytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use anabranch_types::varint::{self, MAX_BYTES_32, VarintError};

/// Below this, copying is cheaper than another entry in a vectored write.
const SHARED_BYTES: usize = 2 << 10;
/// Kafka numbers the tagged fields of each structure from 0, and none has this many.
const FIRST_UNKNOWN_TAG: u64 = 128;
/// In the older replies, a count looks like any other number. This is above every partition index and leader epoch, and
/// is 35 minutes of throttling.
const MAX_FIXED_WIDTH_NUMBER: usize = 1 << 21;

/// A request that this client sends.
pub trait Api: Encodable + HeaderVersion + Sync + 'static {
    type Response: Decodable + HeaderVersion + Send;
    const KEY: i16;
    const NAME: &str;
    /// Includes a version that Kafka 3.0 has, and that every Redpanda release with topic ids has.
    const SUPPORTED_VERSIONS: RangeInclusive<i16>;
    /// The version that selects the second transaction protocol, for requests that differ in it.
    const WITH_TRANSACTIONS_V2: Option<i16>;

    fn throttle_millis(response: &Self::Response) -> i32;
}

macro_rules! apis {
    ($($key:ident: $request:ident $response:ident $spoken:expr $(=> $v2:literal)? $(, $throttle:ident)?;)*) => {$(
        impl Api for $request {
            type Response = $response;
            const KEY: i16 = ApiKey::$key as i16;
            const NAME: &str = stringify!($request);
            const SUPPORTED_VERSIONS: RangeInclusive<i16> = $spoken;
            const WITH_TRANSACTIONS_V2: Option<i16> = [$(Some($v2),)? None][0];

            fn throttle_millis(_response: &Self::Response) -> i32 {
                [$(_response.$throttle,)? 0][0]
            }
        }
    )*};
}

// The request, its versions, after `=>` the one for the second transaction protocol, and its throttle field.
apis! {
    ApiVersions: ApiVersionsRequest ApiVersionsResponse 3..=3;
    SaslHandshake: SaslHandshakeRequest SaslHandshakeResponse 1..=1;
    SaslAuthenticate: SaslAuthenticateRequest SaslAuthenticateResponse 2..=2;
    Metadata: MetadataRequest MetadataResponse 10..=12, throttle_time_ms;
    FindCoordinator: FindCoordinatorRequest FindCoordinatorResponse 3..=3, throttle_time_ms;
    Fetch: FetchRequest FetchResponse 12..=13, throttle_time_ms;
    ListOffsets: ListOffsetsRequest ListOffsetsResponse 4..=7, throttle_time_ms;
    InitProducerId: InitProducerIdRequest InitProducerIdResponse 3..=4 => 5, throttle_time_ms;
    AddPartitionsToTxn: AddPartitionsToTxnRequest AddPartitionsToTxnResponse 3..=3, throttle_time_ms;
    AddOffsetsToTxn: AddOffsetsToTxnRequest AddOffsetsToTxnResponse 1..=3, throttle_time_ms;
    Produce: ProduceRequest ProduceResponse 7..=11 => 12, throttle_time_ms;
    TxnOffsetCommit: TxnOffsetCommitRequest TxnOffsetCommitResponse 3..=3 => 5, throttle_time_ms;
    EndTxn: EndTxnRequest EndTxnResponse 3..=3 => 5, throttle_time_ms;
    JoinGroup: JoinGroupRequest JoinGroupResponse 6..=9, throttle_time_ms;
    SyncGroup: SyncGroupRequest SyncGroupResponse 4..=5, throttle_time_ms;
    Heartbeat: HeartbeatRequest HeartbeatResponse 4..=4, throttle_time_ms;
    LeaveGroup: LeaveGroupRequest LeaveGroupResponse 4..=5, throttle_time_ms;
    OffsetCommit: OffsetCommitRequest OffsetCommitResponse 8..=8, throttle_time_ms;
    CreateTopics: CreateTopicsRequest CreateTopicsResponse 5..=7, throttle_time_ms;
    DeleteTopics: DeleteTopicsRequest DeleteTopicsResponse 6..=6, throttle_time_ms;
    DeleteRecords: DeleteRecordsRequest DeleteRecordsResponse 2..=2, throttle_time_ms;
    IncrementalAlterConfigs: IncrementalAlterConfigsRequest IncrementalAlterConfigsResponse 1..=1, throttle_time_ms;
    DescribeConfigs: DescribeConfigsRequest DescribeConfigsResponse 4..=4, throttle_time_ms;
}

/// Any of the protocol's string types.
pub fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}

/// A duration as the protocol states it.
pub fn millis(duration: Duration) -> i32 {
    duration.as_millis().try_into().unwrap_or(i32::MAX)
}

/// An encoded request, in pieces, so that record batches go out without being copied.
#[derive(Default)]
pub struct Frame {
    pieces: Vec<Bytes>,
    /// Where to write small things.
    pub tail: BytesMut,
    is_fixed_width: bool,
}

impl Frame {
    /// A frame that holds the request's header.
    pub fn begin<R: Api>(version: i16, correlation_id: i32, client_id: &StrBytes) -> io::Result<Self> {
        let mut frame = Self { is_fixed_width: !is_compact::<R>(version), ..Self::default() };
        RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(correlation_id)
            .with_client_id(Some(client_id.clone()))
            .encode(&mut frame.tail, R::header_version(version))
            .map_err(io::Error::other)?;
        Ok(frame)
    }

    pub fn put_shared(&mut self, bytes: Bytes) {
        if bytes.len() < SHARED_BYTES {
            return self.tail.put_slice(&bytes);
        }
        self.pieces.extend([self.tail.split().freeze(), bytes]);
    }

    /// The length of an array or of bytes.
    pub fn put_length(&mut self, length: usize) {
        if self.is_fixed_width {
            return self.tail.put_u32(length as u32);
        }
        varint::encode(length as u64 + 1, |byte| self.tail.put_u8(byte));
    }

    pub fn put_text(&mut self, text: &str) {
        if self.is_fixed_width {
            self.tail.put_u16(text.len() as u16);
        } else {
            self.put_length(text.len());
        }
        self.tail.put_slice(text.as_bytes());
    }

    /// Ends a structure, with no tagged fields.
    pub fn end_structure(&mut self) {
        if !self.is_fixed_width {
            self.tail.put_u8(0);
        }
    }

    pub async fn write(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let pieces = || self.pieces.iter().map(|piece| &piece[..]).chain([&self.tail[..]]);
        let size = (pieces().map(<[u8]>::len).sum::<usize>() as u32).to_be_bytes();
        let mut slices: Vec<_> = [&size[..]].into_iter().chain(pieces()).map(IoSlice::new).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            match stream.write_vectored(rest).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => IoSlice::advance_slices(&mut rest, written),
            }
        }
        stream.flush().await
    }
}

/// Reads the reply to `correlation_id`, from its header on.
pub async fn read_reply(
    stream: &mut (impl AsyncRead + Unpin),
    correlation_id: i32,
    max_bytes: usize,
) -> io::Result<Bytes> {
    let size = stream.read_u32().await? as usize;
    if !(size_of::<i32>()..=max_bytes).contains(&size) {
        let reason = match (size as u32).to_be_bytes() {
            [0x15 | 0x16, 0x03, ..] => "it speaks TLS, so `security.protocol` must be SSL or SASL_SSL".to_owned(),
            _ => format!("it announced a reply of {size} bytes, so it may not be a Kafka broker"),
        };
        return Err(io::Error::new(io::ErrorKind::InvalidData, reason));
    }
    let mut reply = Vec::with_capacity(size);
    let mut stream = stream.take(size as u64);
    while reply.len() < size {
        if stream.read_buf(&mut reply).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    if !reply.starts_with(&correlation_id.to_be_bytes()) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it answered a request that was not sent"));
    }
    Ok(reply.into())
}

pub fn decode_reply<R: Api>(bytes: Bytes, version: i16) -> io::Result<R::Response> {
    let mut bytes = Bounded::new(bytes, if is_compact::<R>(version) { usize::MAX } else { MAX_FIXED_WIDTH_NUMBER });
    ResponseHeader::decode(&mut bytes, R::Response::header_version(version))
        .and_then(|_| R::Response::decode(&mut bytes, version))
        .map_err(|error| {
            io::Error::new(io::ErrorKind::InvalidData, format!("its reply to a {} is damaged: {error}", R::NAME))
        })
}

/// Decodes a message of the old, fixed-width kind whose only 32-bit numbers are lengths.
pub fn decode<T: Decodable>(bytes: Bytes, version: i16) -> Option<T> {
    T::decode(&mut Bounded::new(bytes, 0), version).ok()
}

/// Whether lengths are varints and there are tagged fields, as in the later versions of each request.
fn is_compact<R: Api>(version: i16) -> bool {
    R::header_version(version) >= 2
}

/// A buffer that never yields a length far beyond its own size. The decoder allocates an array before it reads any
/// element, so a damaged count could otherwise ask for terabytes.
struct Bounded {
    bytes: Bytes,
    /// A 32-bit number above this is taken for a length.
    max_number: usize,
    /// The bits of a varint that the decoder, which reads byte by byte, has yet to get.
    varint: Option<u64>,
}

impl Bounded {
    fn new(bytes: Bytes, max_number: usize) -> Self {
        Self { bytes, max_number, varint: None }
    }

    /// A varint is a length or a tag, and only the decoder knows which. So a large one is lowered to a number that is
    /// still too long as a length, and still unknown as a tag.
    fn take_varint(&mut self) -> Result<u64, TryGetError> {
        let mut rest = &self.bytes[..];
        let number = match varint::take::<MAX_BYTES_32>(&mut rest) {
            // The decoder stops after five bytes too, whatever the fifth says.
            Ok(number) | Err(VarintError::TooLong(number)) => number,
            Err(VarintError::CutOff) => return Err(TryGetError { requested: 1, available: 0 }),
        };
        self.bytes.advance(self.bytes.len() - rest.len());
        Ok(number.min(self.bytes.len() as u64 + FIRST_UNKNOWN_TAG))
    }
}

impl Buf for Bounded {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.bytes.chunk()
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }

    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        let bits = match self.varint.take() {
            Some(bits) => bits,
            None => self.take_varint()?,
        };
        self.varint = Some(bits >> 7).filter(|rest| *rest > 0);
        Ok(if self.varint.is_some() { bits as u8 | 0x80 } else { bits as u8 })
    }

    fn try_get_i32(&mut self) -> Result<i32, TryGetError> {
        let number = self.bytes.try_get_i32()?;
        let (requested, available) = (number.max(0) as usize, self.bytes.len());
        if requested > available.max(self.max_number) { Err(TryGetError { requested, available }) } else { Ok(number) }
    }
}

impl ByteBuf for Bounded {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.bytes.slice(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.bytes.split_to(size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_beyond_the_reply_is_an_error_and_no_allocation() {
        let header_and_throttle = [0; 9];
        let brokers = [0xff, 0xff, 0xff, 0xff, 0x0f];
        let reply = Bytes::from([&header_and_throttle[..], &brokers].concat());
        assert!(decode_reply::<MetadataRequest>(reply, 12).unwrap_err().to_string().contains("damaged"));
        let mechanisms = Bytes::from_static(&[0, 0, 0, 0, 0, 0, 0x7f, 0xff, 0xff, 0xff]);
        assert!(decode_reply::<SaslHandshakeRequest>(mechanisms, 1).is_err());
    }

    #[test]
    fn an_unknown_tagged_field_is_skipped_whatever_its_number() {
        for tag in [100, 128, 10_000, 1 << 16, i32::MAX as usize] {
            let mut reply = Frame::default();
            // The header, no throttling, no brokers, no cluster id and a controller.
            reply.tail.put_slice(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0]);
            reply.put_length(2);
            for name in ["orders", "prices"] {
                reply.tail.put_i16(0);
                reply.put_text(name);
                // Its id, that it is not internal, no partitions, its operations and one tagged field.
                reply.tail.put_slice(&[&[7; 16][..], &[0, 1, 0, 0, 0, 0, 1]].concat());
                [tag, 200].into_iter().for_each(|number| reply.put_length(number - 1));
                reply.tail.put_bytes(0xff, 200);
            }
            reply.tail.put_u8(0);
            let topics = decode_reply::<MetadataRequest>(reply.tail.freeze(), 12).unwrap().topics;
            let names = topics.iter().map(|topic| topic.name.as_ref().unwrap().as_str());
            assert_eq!(Vec::from_iter(names), ["orders", "prices"]);
        }
    }

    #[test]
    fn a_number_in_a_reply_of_fixed_widths_is_not_taken_for_a_length() {
        let reply = Bytes::from([&[0; 4][..], &600_000_i32.to_be_bytes(), &[0; 2]].concat());
        assert_eq!(decode_reply::<AddOffsetsToTxnRequest>(reply, 1).unwrap().throttle_time_ms, 600_000);
    }

    #[test]
    fn no_reply_causes_a_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5_000 {
            let byte = |_| [0, 0, 0, 1, 2, 0xff, random.u8(..)][random.usize(..7)];
            let reply: Bytes = (0..120).map(byte).collect();
            let _ = decode_reply::<MetadataRequest>(reply.clone(), 12);
            let _ = decode_reply::<FetchRequest>(reply.clone(), 13);
            let _ = decode_reply::<ProduceRequest>(reply.clone(), 7);
            assert!(decode_reply::<JoinGroupRequest>(reply.slice(..12), 9).is_err());
        }
    }

    #[tokio::test]
    async fn what_is_not_kafka_is_told_apart() {
        let error = async |mut bytes: &[u8]| read_reply(&mut bytes, 7, 1 << 20).await.unwrap_err().to_string();
        assert!(error(b"\x15\x03\x03\x00\x02").await.contains("speaks TLS"));
        assert!(error(b"HTTP/1.1 400 Bad Request").await.contains("may not be a Kafka broker"));
        assert!(error(&[0, 0, 0, 4, 0, 0, 0, 8]).await.contains("was not sent"));
    }
}
