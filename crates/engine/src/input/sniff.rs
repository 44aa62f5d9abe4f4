//! What a file's first bytes tell: how it is packed, and whether it is text at all.

use std::io::{self, Cursor, Read};

use super::error::FileFault;

/// Files that are mistaken for text, by their first bytes.
const NOT_TEXT: [(&[u8], &str); 9] = [
    (b"PK\x03\x04", "this is a zip archive or an Excel workbook; unpack it, or save the sheet as CSV"),
    (b"\xd0\xcf\x11\xe0", "this is an Excel workbook; save the sheet as CSV"),
    (b"PAR1\x15", "this is a Parquet file; export it as JSON Lines or CSV"),
    (b"Obj\x01", "this is an Avro container file; export it as JSON Lines"),
    (b"\xfd7zXZ", "this file is packed with xz; unpack it, or use gzip or zstd"),
    (b"BZh91AY", "this file is packed with bzip2; unpack it, or use gzip or zstd"),
    (b"\xff\xfe\0\0", "this file is in UTF-32; save it as UTF-8"),
    (b"\0\0\xfe\xff", "this file is in UTF-32; save it as UTF-8"),
    (b"version https://git-lfs", "this is a Git LFS pointer, not the data; run `git lfs pull`"),
];

pub(super) type Source<'a> = Box<dyn Read + Send + 'a>;

/// The unpacked bytes of `source`, and the first few of them.
pub(super) fn open(source: Source<'_>) -> Result<(Source<'_>, Vec<u8>), FileFault> {
    let (head, source) = unpack(source).and_then(peek).map_err(|error| FileFault::whole(unreadable(&error)))?;
    match NOT_TEXT.iter().find(|(magic, _)| head.starts_with(magic)) {
        Some((_, what)) => Err(FileFault::whole(*what)),
        None => Ok((source, head)),
    }
}

pub(super) fn unreadable(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "the packed file is cut off".to_owned(),
        _ => format!("cannot read the file: {error}"),
    }
}

/// The first bytes of `source`, and a reader that still starts with them.
fn peek(mut source: Source<'_>) -> io::Result<(Vec<u8>, Source<'_>)> {
    let mut head = Vec::new();
    source.by_ref().take(32).read_to_end(&mut head)?;
    let start = Cursor::new(head.clone());
    // A terminal that has ended would wait for input if it were read again.
    let whole: Source = if head.len() < 32 { Box::new(start) } else { Box::new(start.chain(source)) };
    Ok((head, whole))
}

fn unpack(source: Source<'_>) -> io::Result<Source<'_>> {
    let (head, source) = peek(source)?;
    Ok(match head[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(source)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::new(source)?),
        _ => source,
    })
}
