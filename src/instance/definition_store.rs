//! Saves the last good definition of each topology in the state directory, so that it survives a broken file and a
//! restart.
//!
//! Each topology has a JSON file with a checksum, so a damaged copy is never run. The files that topologies refer to
//! are stored once each in `files/`, under the digest of their content.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use base64::Engine;
use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::state_dir::replace_file;
use anabranch_engine::definition::Document;
use anabranch_types::Name;

const VERSION: u32 = 2;
const FILES_DIR: &str = "files";
/// Saving is part of an edit, so speed counts for more than size.
const ZSTD_LEVEL: i32 = 1;

/// The directory of saved definitions.
pub struct DefinitionStore {
    dir: PathBuf,
    /// By the path of each copy, the digests of the files that it needs.
    needed: Mutex<BTreeMap<PathBuf, BTreeSet<String>>>,
}

/// One topology's saved definition.
#[derive(Debug, PartialEq)]
pub struct SavedDefinition {
    /// The definition's path in the watched folder. None if a library call added it.
    pub file: Option<PathBuf>,
    pub document: Document,
    /// The definition whose layout the cluster ran when this one arrived. It is needed to drain that layout, and
    /// runs on during a rebuild (B8).
    pub earlier: Option<Document>,
    /// Release 0.1.0 saved it, or an earlier start has found it outdated since that release.
    pub predates_upgrade: bool,
}

/// The format on disk. It has types of its own, so that it is no part of the API and does not change with it.
#[derive(Serialize, Deserialize)]
struct Checked {
    version: u32,
    /// The digest of the text of `copy`.
    checksum: String,
    copy: Box<RawValue>,
}

/// The content of [`Checked::copy`]. In version 1 this was the whole file, with a `version` field.
#[derive(Serialize, Deserialize)]
struct StoredDefinition {
    file: Option<PathBuf>,
    document: StoredDocument,
    earlier: Option<StoredDocument>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    predates_upgrade: bool,
}

#[derive(Serialize, Deserialize)]
struct StoredDocument {
    file: String,
    text: String,
    /// The digest of each file. Version 1 had its content, in Base64.
    #[serde(default)]
    referenced: BTreeMap<PathBuf, String>,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

impl DefinitionStore {
    pub fn at(dir: PathBuf) -> Self {
        Self { dir, needed: Mutex::default() }
    }

    /// The saved definitions that are undamaged. Those that refer to the same content share it in memory.
    pub fn load(&self) -> Vec<SavedDefinition> {
        let (mut copies, mut contents) = (Vec::new(), BTreeMap::new());
        for path in list(&self.dir).filter(|path| path.extension().is_some_and(|extension| extension == "json")) {
            match self.read(&path, &mut contents) {
                Ok(copy) => copies.push(copy),
                Err(cause) => {
                    tracing::warn!(target: "anabranch::instance::copies", "ignoring the saved definition {}: {cause}", path.display())
                }
            }
        }
        // This takes damaged files away too, so that the next save writes them anew.
        self.delete_unneeded_files();
        copies
    }

    /// Saves a definition. A failure is only logged, because the topology can run without its saved copy.
    pub fn save(&self, name: &Name, copy: &SavedDefinition) {
        self.write_or_warn(&self.path_of(name), copy);
    }

    pub fn delete(&self, name: &Name) {
        let path = self.path_of(name);
        delete(&path);
        if self.needed.lock().remove(&path).is_some_and(|digests| !digests.is_empty()) {
            self.delete_unneeded_files();
        }
    }

    /// Puts `+` before each capital letter, because some file systems take `Sales` and `sales` for one name.
    fn path_of(&self, name: &Name) -> PathBuf {
        let marked = name.as_str().chars().flat_map(|c| c.is_ascii_uppercase().then_some('+').into_iter().chain([c]));
        self.dir.join(marked.chain(".json".chars()).collect::<String>())
    }

    /// `contents` has the referenced files that have been read so far, by digest.
    fn read(&self, path: &Path, contents: &mut BTreeMap<String, Bytes>) -> io::Result<SavedDefinition> {
        let bytes = fs::read(path)?;
        let damaged = |cause: serde_json::Error| io::Error::other(format!("it is damaged: {cause}"));
        // The version comes first, since a newer format may have any other fields.
        match serde_json::from_slice::<Versioned>(&bytes).map_err(damaged)?.version {
            1 => {
                let copy =
                    serde_json::from_slice::<StoredDefinition>(&bytes).map_err(damaged)?.into_copy(|encoded| {
                        let content =
                            base64::engine::general_purpose::STANDARD.decode(encoded).map_err(io::Error::other)?;
                        Ok(contents.entry(digest(&content)).or_insert_with(|| content.into()).clone())
                    })?;
                // Upgrade the file now. It has no checksum, and would otherwise get none until its topology was edited.
                self.write_or_warn(path, &copy);
                Ok(SavedDefinition { predates_upgrade: true, ..copy })
            }
            VERSION => {
                let checked: Checked = serde_json::from_slice(&bytes).map_err(damaged)?;
                if checked.checksum != digest(checked.copy.get().as_bytes()) {
                    return Err(io::Error::other("it is damaged: its checksum does not match"));
                }
                let stored: StoredDefinition = serde_json::from_str(checked.copy.get()).map_err(damaged)?;
                let needed = stored.digests();
                let copy = stored.into_copy(|digest| match contents.get(&digest) {
                    Some(content) => Ok(content.clone()),
                    None => self.read_file(&digest).inspect(|content| drop(contents.insert(digest, content.clone()))),
                })?;
                self.needed.lock().insert(path.to_owned(), needed);
                Ok(copy)
            }
            found => Err(io::Error::other(format!(
                "it has format version {found}, and this release reads version {VERSION}"
            ))),
        }
    }

    fn read_file(&self, expected: &str) -> io::Result<Bytes> {
        let path = self.dir.join(FILES_DIR).join(expected);
        match fs::File::open(&path).and_then(zstd::decode_all) {
            Ok(content) if digest(&content) == expected => Ok(content.into_boxed_slice().into()),
            _ => Err(io::Error::other(format!("it needs {}, which is damaged or missing", path.display()))),
        }
    }

    fn write_or_warn(&self, path: &Path, copy: &SavedDefinition) {
        if let Err(error) = self.write(path, copy) {
            tracing::warn!(target: "anabranch::instance::copies", "cannot save the definition {}: {error}", path.display());
        }
    }

    fn write(&self, path: &Path, copy: &SavedDefinition) -> io::Result<()> {
        fs::create_dir_all(&self.dir)?;
        let stored = StoredDefinition {
            file: copy.file.clone(),
            document: self.store(&copy.document)?,
            earlier: copy.earlier.as_ref().map(|earlier| self.store(earlier)).transpose()?,
            predates_upgrade: copy.predates_upgrade,
        };
        let text = serde_json::value::to_raw_value(&stored)?;
        let checked = Checked { version: VERSION, checksum: digest(text.get().as_bytes()), copy: text };
        replace_file(path, &serde_json::to_vec(&checked)?, false)?;
        let before = self.needed.lock().insert(path.to_owned(), stored.digests());
        if before.is_some_and(|before| !before.is_subset(&stored.digests())) {
            self.delete_unneeded_files();
        }
        Ok(())
    }

    /// Writes the files that `document` refers to, unless they are there.
    fn store(&self, document: &Document) -> io::Result<StoredDocument> {
        let (dir, mut referenced) = (self.dir.join(FILES_DIR), BTreeMap::new());
        for (written, content) in &document.referenced {
            let digest = digest(content);
            if !dir.join(&digest).exists() {
                fs::create_dir_all(&dir)?;
                replace_file(&dir.join(&digest), &zstd::bulk::compress(content, ZSTD_LEVEL)?, false)?;
            }
            referenced.insert(written.clone(), digest);
        }
        Ok(StoredDocument { file: document.file.clone(), text: document.text.clone(), referenced })
    }

    fn delete_unneeded_files(&self) {
        let dir = self.dir.join(FILES_DIR);
        let needed: BTreeSet<_> = self.needed.lock().values().flatten().map(|digest| dir.join(digest)).collect();
        list(&dir).filter(|path| !needed.contains(path)).for_each(|path| delete(&path));
    }
}

impl StoredDefinition {
    fn digests(&self) -> BTreeSet<String> {
        let documents = std::iter::once(&self.document).chain(&self.earlier);
        documents.flat_map(|document| document.referenced.values().cloned()).collect()
    }

    /// `content` takes what is stored for a referenced file.
    fn into_copy(self, mut content: impl FnMut(String) -> io::Result<Bytes>) -> io::Result<SavedDefinition> {
        let mut document = |stored: StoredDocument| -> io::Result<Document> {
            let mut document = Document::new(stored.file, stored.text);
            for (path, entry) in stored.referenced {
                document.referenced.insert(path, content(entry)?);
            }
            Ok(document)
        };
        Ok(SavedDefinition {
            file: self.file,
            document: document(self.document)?,
            earlier: self.earlier.map(document).transpose()?,
            predates_upgrade: self.predates_upgrade,
        })
    }
}

fn digest(bytes: &[u8]) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(bytes))
}

/// The entries of `dir` as it is now, or none if it is missing.
fn list(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    Vec::from_iter(fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())).into_iter()
}

fn delete(path: &Path) {
    if let Some(error) = fs::remove_file(path).err().filter(|error| error.kind() != io::ErrorKind::NotFound) {
        tracing::warn!(target: "anabranch::instance::copies", "cannot delete {}: {error}", path.display());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = concat!(
        r#"{"version":1,"file":"a.yaml","document":{"file":"a.yaml","text":"new","referenced":{"r.csv":"awo="}},"#,
        r#""earlier":{"file":"","text":"old","referenced":{}}}"#
    );
    const VERSION_2: &str = concat!(
        r#"{"version":2,"checksum":"6542afcd302f3484a28c33c299122211","copy":{"file":"a.yaml","document":{"file":"a.yaml","#,
        r#""text":"new","referenced":{"r.csv":"494d1779220fdf70de338727f8f1d0f8"}},"#,
        r#""earlier":{"file":"","text":"old","referenced":{}}}}"#
    );

    fn sample() -> SavedDefinition {
        let document = Document::new("a.yaml", "new").with_file("r.csv", "k\n");
        SavedDefinition {
            file: Some("a.yaml".into()),
            document,
            earlier: Some(Document::new("", "old")),
            predates_upgrade: false,
        }
    }

    fn load(dir: &Path) -> Vec<SavedDefinition> {
        DefinitionStore::at(dir.to_owned()).load()
    }

    #[test]
    fn a_copy_of_version_1_opens_and_becomes_the_frozen_form_of_version_2() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("a.json"), VERSION_1).unwrap();
        assert_eq!(load(dir.path()), [SavedDefinition { predates_upgrade: true, ..sample() }]);
        assert_eq!(fs::read_to_string(dir.path().join("a.json")).unwrap(), VERSION_2);
        assert_eq!(load(dir.path()), [sample()]);
    }

    #[test]
    fn a_copy_in_a_newer_format_is_refused_by_name_whatever_its_fields() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.json");
        fs::write(&path, r#"{"document": [], "version": 3}"#).unwrap();
        let refusal = DefinitionStore::at(dir.path().to_owned()).read(&path, &mut BTreeMap::new()).unwrap_err();
        assert_eq!(refusal.to_string(), "it has format version 3, and this release reads version 2");
    }

    #[test]
    fn no_flipped_bit_gives_another_definition() {
        let dir = tempfile::tempdir().unwrap();
        let (copies, path) = (DefinitionStore::at(dir.path().to_owned()), dir.path().join("a.json"));
        copies.write(&path, &sample()).unwrap();
        for file in list(&dir.path().join(FILES_DIR)).chain([path.clone()]) {
            let whole = fs::read(&file).unwrap();
            for bit in 0..whole.len() * 8 {
                let mut damaged = whole.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                fs::write(&file, damaged).unwrap();
                // Some bits of a packed file's header make no difference.
                let read = copies.read(&path, &mut BTreeMap::new());
                assert!(read.ok().is_none_or(|copy| file != path && copy == sample()), "bit {bit} of {file:?}");
            }
            fs::write(&file, whole).unwrap();
        }
    }

    #[test]
    fn a_referenced_file_is_kept_once_and_for_as_long_as_a_copy_needs_it() {
        let dir = tempfile::tempdir().unwrap();
        let (copies, files) =
            (DefinitionStore::at(dir.path().to_owned()), || list(&dir.path().join(FILES_DIR)).count());
        let save = |name, rows| {
            let document = Document::new("", name).with_file("r", rows);
            copies.save(&Name::new(name), &SavedDefinition { document, earlier: None, ..sample() });
        };
        save("a", "1");
        save("b", "1");
        assert_eq!(files(), 1);
        let places = load(dir.path());
        let places = Vec::from_iter(places.iter().map(|copy| copy.document.referenced[Path::new("r")].as_ptr()));
        assert_eq!(places, [places[0]; 2]);
        save("a", "2");
        assert_eq!(files(), 2);
        save("b", "2");
        copies.delete(&Name::new("a"));
        assert_eq!((files(), load(dir.path()).len()), (1, 1));
        copies.delete(&Name::new("b"));
        assert_eq!(files(), 0);
    }
}
