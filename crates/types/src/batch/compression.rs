//! Kafka's four codecs, framed as its Java client frames them.

use std::fmt;
use std::io::{self, Read, Write};

use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use super::BatchErrorKind;

/// Java's snappy stream opens with this magic, then its version and the oldest version that can read it.
const XERIAL_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const XERIAL_MAGIC_BYTES: usize = 8;
const XERIAL_BLOCK_BYTES: usize = 32 << 10;

/// How a batch's records are compressed. The numbers are Kafka's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Compression {
    pub(super) fn from_id(id: u16) -> Option<Self> {
        [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd].into_iter().find(|codec| *codec as u16 == id)
    }

    /// Returns `None` to leave the records uncompressed, which is also safe if a codec fails.
    pub(super) fn compress(self, plain: &[u8]) -> Option<Vec<u8>> {
        match self {
            Self::None => None,
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
                encoder.write_all(plain).ok()?;
                encoder.finish().ok()
            }
            Self::Snappy => compress_snappy(plain).ok(),
            Self::Lz4 => {
                let mut encoder =
                    FrameEncoder::with_frame_info(FrameInfo::new().block_size(BlockSize::Max64KB), Vec::new());
                encoder.write_all(plain).ok()?;
                encoder.finish().ok()
            }
            Self::Zstd => zstd::bulk::compress(plain, zstd::DEFAULT_COMPRESSION_LEVEL).ok(),
        }
    }

    pub(super) fn decompress(self, packed: &[u8], max_bytes: usize) -> Result<Vec<u8>, BatchErrorKind> {
        let plain = match self {
            Self::None => read_within(packed, max_bytes),
            Self::Gzip => read_within(flate2::bufread::MultiGzDecoder::new(packed), max_bytes),
            Self::Snappy => decompress_snappy(packed, max_bytes),
            Self::Lz4 => read_within(FrameDecoder::new(packed), max_bytes),
            Self::Zstd => zstd::Decoder::with_buffer(packed).and_then(|decoder| read_within(decoder, max_bytes)),
        };
        plain
            .map_err(|cause| BatchErrorKind::Undecodable(self, cause.to_string().into()))?
            .ok_or(BatchErrorKind::Oversized(max_bytes))
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Gzip => "gzip",
            Self::Snappy => "snappy",
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        })
    }
}

/// All of `reader`, or `None` if it has more than `max_bytes`.
fn read_within(reader: impl Read, max_bytes: usize) -> io::Result<Option<Vec<u8>>> {
    let mut plain = Vec::new();
    reader.take((max_bytes as u64).saturating_add(1)).read_to_end(&mut plain)?;
    Ok((plain.len() <= max_bytes).then_some(plain))
}

fn compress_snappy(plain: &[u8]) -> Result<Vec<u8>, snap::Error> {
    let mut encoder = snap::raw::Encoder::new();
    let mut scratch = vec![0; snap::raw::max_compress_len(plain.len().min(XERIAL_BLOCK_BYTES))];
    let mut packed = XERIAL_HEADER.to_vec();
    for block in plain.chunks(XERIAL_BLOCK_BYTES) {
        let length = encoder.compress(block, &mut scratch)?;
        packed.extend_from_slice(&(length as u32).to_be_bytes());
        packed.extend_from_slice(&scratch[..length]);
    }
    Ok(packed)
}

/// Java writes a stream of blocks, each after its length. librdkafka writes one bare block.
fn decompress_snappy(packed: &[u8], max_bytes: usize) -> io::Result<Option<Vec<u8>>> {
    let framed = packed.starts_with(&XERIAL_HEADER[..XERIAL_MAGIC_BYTES]);
    let mut rest = if framed { packed.get(XERIAL_HEADER.len()..).ok_or(io::ErrorKind::UnexpectedEof)? } else { packed };
    let mut plain = Vec::new();
    while !rest.is_empty() {
        let block =
            if framed { take_block(&mut rest).ok_or(io::ErrorKind::UnexpectedEof)? } else { std::mem::take(&mut rest) };
        let (start, length) = (plain.len(), snap::raw::decompress_len(block)?);
        if length > max_bytes - start {
            return Ok(None);
        }
        plain.resize(start + length, 0);
        snap::raw::Decoder::new().decompress(block, &mut plain[start..])?;
    }
    Ok(Some(plain))
}

fn take_block<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = input.split_first_chunk()?;
    *input = rest;
    input.split_off(..u32::from_be_bytes(*length) as usize)
}
