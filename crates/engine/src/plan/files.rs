//! The files that a definition refers to: lookup tables, schemas, and what those import.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::{Result, codec, key_codec};
use crate::definition::{Definition, Document, Origin};

/// Reads a file, given its path as the topology writes it. The error is only the cause: the caller adds the path.
pub type Read<'a> = &'a mut dyn FnMut(&Path) -> std::result::Result<Bytes, String>;

/// Reads every file that `definition` refers to, and returns the first mistake if there is one.
///
/// It goes on asking for files after one has failed, so that the caller learns all the files that it must watch.
pub fn read_files(definition: &Definition, read: Read<'_>) -> Result<BTreeMap<PathBuf, Bytes>> {
    let (mut files, mut mistakes) = (BTreeMap::<PathBuf, Bytes>::new(), Vec::new());
    let mut take = |path: &Path| {
        if !files.contains_key(path) {
            files.insert(
                path.to_owned(),
                read(path).map_err(|cause| format!("cannot use `{}`: {cause}", path.display()))?,
            );
        }
        Ok::<_, String>(files[path].clone())
    };
    for source in &definition.sources {
        if let Origin::File(path) = &source.origin.value {
            mistakes.extend(take(path).err().map(|message| (source.origin.at, message)));
        }
    }
    let sources = definition.sources.iter().map(|source| (&source.key_format, &source.format));
    let sinks = definition.flows.iter().flat_map(|flow| &flow.to).map(|sink| (&sink.key_format, &sink.format));
    // Only loading a schema shows what it imports.
    let mut text = |path: &Path| text_of(path, &take(path)?);
    for (key, value) in sources.chain(sinks) {
        mistakes.extend(key_codec(key, true, &mut text).err().map(|message| (key.at, message)));
        mistakes.extend(codec(value, true, &mut text).err().map(|message| (value.at, message)));
    }
    mistakes.into_iter().next().map_or(Ok(files), |(at, message)| Err(definition.diagnostic(&at, message)))
}

/// The content of a file that [`read_files`] has given to `definition`.
pub fn content<'a>(definition: &'a Definition, path: &Path) -> std::result::Result<&'a Bytes, String> {
    definition.files.get(path).ok_or_else(|| format!("`{}` was not read with the topology", path.display()))
}

/// Decodes a schema file, which may be in any character encoding that a topology file may be in.
pub fn text_of(path: &Path, bytes: &[u8]) -> std::result::Result<String, String> {
    let document = Document::from_bytes(path.display().to_string(), bytes).map_err(|mistake| mistake.to_string())?;
    Ok(document.text)
}
