//! The last good definition of each topology, kept with the state so that it outlives a broken file and a restart.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::home::replace_file;
use crate::definition::Document;
use crate::model::Name;

const VERSION: u32 = 1;

pub struct Copies {
    dir: PathBuf,
}

#[derive(Debug, PartialEq)]
pub struct Copy {
    /// Its path in the watched folder. With none, a call added it.
    pub file: Option<PathBuf>,
    pub document: Document,
    /// The definition whose layout the cluster ran when this one came, to drain with.
    pub earlier: Option<Document>,
}

/// The format on disk. It has types of its own, so that it is no part of the API and does not change with it.
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    file: Option<PathBuf>,
    document: StoredDocument,
    earlier: Option<StoredDocument>,
}

#[derive(Serialize, Deserialize)]
struct StoredDocument {
    file: String,
    text: String,
    #[serde(default, with = "in_base64")]
    referenced: BTreeMap<PathBuf, Bytes>,
}

impl Copies {
    pub fn at(dir: PathBuf) -> Self {
        Self { dir }
    }

    pub fn load(&self) -> Vec<Copy> {
        let paths = fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let read = |path: PathBuf| {
            let copy = fs::read(&path).map_err(|error| error.to_string()).and_then(|bytes| Copy::decode(&bytes));
            copy.inspect_err(|cause| tracing::warn!("ignoring the saved definition {}: {cause}", path.display())).ok()
        };
        paths.filter(|path| path.extension().is_some_and(|extension| extension == "json")).filter_map(read).collect()
    }

    /// The topology runs whether or not this works.
    pub fn save(&self, name: &Name, file: Option<PathBuf>, document: Document, earlier: Option<Document>) {
        let (path, copy) = (self.path_of(name), Copy { file, document, earlier });
        let saved = fs::create_dir_all(&self.dir).and_then(|()| replace_file(&path, &copy.encode()?, false));
        if let Err(error) = saved {
            tracing::warn!("cannot save a copy of `{name}` in {}: {error}", path.display());
        }
    }

    pub fn delete(&self, name: &Name) {
        let path = self.path_of(name);
        if let Some(error) = fs::remove_file(&path).err().filter(|error| error.kind() != std::io::ErrorKind::NotFound) {
            tracing::warn!("cannot delete {}: {error}", path.display());
        }
    }

    /// Some file systems take `Sales` and `sales` for one name.
    fn path_of(&self, name: &Name) -> PathBuf {
        let marked = name.as_str().chars().flat_map(|c| c.is_ascii_uppercase().then_some('+').into_iter().chain([c]));
        self.dir.join(marked.chain(".json".chars()).collect::<String>())
    }
}

impl Copy {
    fn encode(self) -> serde_json::Result<Vec<u8>> {
        let stored = |Document { file, text, referenced }| StoredDocument { file, text, referenced };
        let (document, earlier) = (stored(self.document), self.earlier.map(stored));
        serde_json::to_vec(&Stored { version: VERSION, file: self.file, document, earlier })
    }

    /// The version comes first, since a newer format may have any other fields.
    fn decode(bytes: &[u8]) -> Result<Self, String> {
        let json: serde_json::Value = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        if let Some(found) = json["version"].as_u64().filter(|version| *version > VERSION.into()) {
            return Err(format!("it has format version {found}, and this release reads version {VERSION}"));
        }
        let stored: Stored = serde_json::from_value(json).map_err(|error| error.to_string())?;
        let document = |StoredDocument { file, text, referenced }| Document { file, text, referenced };
        Ok(Self { file: stored.file, document: document(stored.document), earlier: stored.earlier.map(document) })
    }
}

mod in_base64 {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use serde::{Deserialize, Deserializer, Serializer, de};

    use super::{BTreeMap, Bytes, PathBuf};

    pub fn serialize<S: Serializer>(files: &BTreeMap<PathBuf, Bytes>, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(files.iter().map(|(path, content)| (path, STANDARD.encode(content))))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<PathBuf, Bytes>, D::Error> {
        let decode =
            |(path, text): (PathBuf, String)| Ok((path, STANDARD.decode(text).map_err(de::Error::custom)?.into()));
        BTreeMap::deserialize(from)?.into_iter().map(decode).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_of_a_copy_is_frozen() {
        let stored = concat!(
            r#"{"version":1,"file":"a.yaml","document":{"file":"a.yaml","text":"new","referenced":{"r.csv":"awo="}},"#,
            r#""earlier":{"file":"","text":"old","referenced":{}}}"#
        );
        let document = Document::new("a.yaml", "new").with_file("r.csv", "k\n");
        let copy = Copy { file: Some("a.yaml".into()), document, earlier: Some(Document::new("", "old")) };
        assert_eq!(Copy::decode(stored.as_bytes()).unwrap(), copy);
        assert_eq!(copy.encode().unwrap(), stored.as_bytes());
    }

    #[test]
    fn a_copy_in_a_newer_format_is_refused_by_name_whatever_its_fields() {
        let refusal = Copy::decode(br#"{"document": [], "version": 2}"#).unwrap_err();
        assert_eq!(refusal, "it has format version 2, and this release reads version 1");
    }
}
