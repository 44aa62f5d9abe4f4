//! A request to save a topology's file: its text, the files that go along, and the text that it means to replace.

use std::collections::BTreeMap;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ApiError, Code};
use crate::error::Error;
use anabranch_engine::definition::{Definition, Document, Variables, reference};
use anabranch_engine::plan::read_files;

/// The most that the body of a save with files may have.
pub const MAX_BUNDLE_BYTES: usize = 64 << 20;
const MAX_FILES: usize = 256;

type Parameters = Vec<(&'static str, String)>;

/// What [`Remote::save`](super::Remote::save) sends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Save {
    /// The topology's YAML or JSON.
    pub text: Vec<u8>,
    /// The tables and schemas that go along, by their paths as the text writes them.
    pub files: BTreeMap<String, Vec<u8>>,
    /// What the topology's file must have now.
    pub replaces: Replaces,
    /// Save on the instances that answer, even if others do not.
    pub partial: bool,
    /// Let `files` replace files that exist with other content.
    pub replace_files: bool,
}

/// The text that a save means to replace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Replaces {
    /// Whatever is there.
    #[default]
    Anything,
    /// The topology is new: `If-None-Match: *`.
    Nothing,
    /// A text with one of these entity tags, each with its quotes: `If-Match`.
    OneOf(Vec<String>),
}

/// A topology's file on one instance, as it is on disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct FileText {
    /// The instance's name.
    pub instance: String,
    /// The path in the watched folder that the file has, or would get.
    pub file: String,
    /// None if there is no such file.
    pub text: Option<String>,
    /// The entity tag of `text`, for `If-Match`.
    pub etag: Option<String>,
    /// Why the instance has not taken this text, if it has not.
    pub rejected: Option<String>,
    /// Why the instance cannot save the file, if it cannot.
    pub read_only: Option<String>,
}

/// The answer to `GET /v1/topologies/NAME/file`.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FileTexts {
    /// One for each instance that answered, beginning with the one that was asked.
    pub files: Vec<FileText>,
}

/// The body of a save with files.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Bundle {
    /// The topology's YAML or JSON.
    text: String,
    /// The content of each file in Base64, by its path as the text writes it.
    files: BTreeMap<String, String>,
}

impl Save {
    /// Saves `text` alone, over whatever is there.
    pub fn new(text: impl Into<Vec<u8>>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// Reads a topology's file, and the files in or below its folder that it refers to. One that cannot be read here or
    /// cannot be sent is left out, since the instance may have it. So are all, if the text has a mistake, which the instance
    /// will report.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let text = std::fs::read(path).map_err(|error| Error::io(format_args!("read {}", path.display()), error))?;
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let document = Document::from_bytes("", &text);
        let mut files = BTreeMap::new();
        if let Ok(definition) = document.and_then(|document| Definition::parse(&document, &Variables::default())) {
            let _ = read_files(&definition, &mut |written| {
                let path = reference::resolve(Path::new(""), written)?;
                let content = reference::read_within(folder, &path)?;
                if may_go_along(&path) {
                    files.insert(written.to_string_lossy().into_owned(), content.to_vec());
                }
                Ok(content)
            });
        }
        Ok(Self { files, ..Self::new(text) })
    }

    /// Takes the body of a request with `bundle=true`.
    pub(crate) fn from_bundle(body: &[u8]) -> Result<Self, ApiError> {
        let malformed =
            |error| Code::Invalid.because(format!("the body must be JSON with `text` and `files`: {error}"));
        let Bundle { text, files } = serde_json::from_slice(body).map_err(malformed)?;
        let decode = |(path, content): (String, String)| match BASE64.decode(content) {
            Ok(content) => Ok((path, content)),
            Err(error) => Err(Code::Invalid.because(format!("`{}` is not in Base64: {error}", path.escape_debug()))),
        };
        let save = Self { files: files.into_iter().map(decode).collect::<Result<_, _>>()?, ..Self::new(text) };
        save.check_size().map(|()| save)
    }

    /// The body of the request, and the parameter that describes it.
    pub(crate) fn to_request(&self) -> Result<(Vec<u8>, Parameters), ApiError> {
        if self.files.is_empty() {
            return Ok((self.text.clone(), Vec::new()));
        }
        self.check_size()?;
        let files = self.files.iter().map(|(path, content)| (path.clone(), BASE64.encode(content))).collect();
        let body = serde_json::to_vec(&Bundle { text: text_of(&self.text), files }).expect("a bundle has only text");
        Ok((body, vec![("bundle", true.to_string())]))
    }

    fn check_size(&self) -> Result<(), ApiError> {
        let encoded_bytes = self.text.len() + self.files.values().map(Vec::len).sum::<usize>() / 3 * 4;
        let message = match self.files.iter().find(|(_, content)| content.len() as u64 >= reference::LIMIT_BYTES) {
            Some((path, _)) => {
                format!("`{}` is too large: the limit is {} MiB", path.escape_debug(), reference::LIMIT_BYTES >> 20)
            }
            None if self.files.len() > MAX_FILES => format!("a save may take along at most {MAX_FILES} files"),
            None if encoded_bytes > MAX_BUNDLE_BYTES => {
                format!("a save with its files may have at most {} MiB in Base64", MAX_BUNDLE_BYTES >> 20)
            }
            None => return Ok(()),
        };
        Err(Code::TooLarge.because(format!("{message}; `--no-files` sends only the text")))
    }

    /// Whether every instance is checked before any saves. A plain save is not, as programs may rely on.
    pub(crate) fn is_checked_first(&self) -> bool {
        self.replaces != Replaces::Anything || !self.files.is_empty()
    }
}

impl Replaces {
    /// Exactly what `file` has.
    pub(crate) fn exactly(file: &FileText) -> Self {
        file.etag.clone().map_or(Self::Nothing, |etag| Self::OneOf(vec![etag]))
    }

    /// The `files` that are not what the caller expects. A file that has the `new` text already loses nothing, so a save can
    /// be repeated. Nor does an instance that has no file while another has.
    pub(crate) fn conflicts(&self, files: &[FileText], new: Option<&[u8]>) -> Vec<FileText> {
        let expected = match self {
            Self::Anything => return Vec::new(),
            Self::Nothing => &[][..],
            Self::OneOf(etags) => etags,
        };
        let new = new.map(|new| etag_of(&text_of(new)));
        let is_removed = files.iter().all(|file| file.etag.is_none()) && !expected.is_empty() && new.is_some();
        let is_other = |etag: &String| Some(etag) != new.as_ref() && expected.iter().all(|it| it != etag && it != "*");
        files.iter().filter(|file| file.etag.as_ref().map_or(is_removed, is_other)).cloned().collect()
    }

    pub(super) fn header(&self) -> Option<(&'static str, String)> {
        match self {
            Self::Anything => None,
            Self::Nothing => Some(("if-none-match", "*".to_owned())),
            Self::OneOf(etags) => Some(("if-match", etags.join(", "))),
        }
    }
}

/// Whether a save may write the file at `path` in the watched folder. A YAML file could be taken for a topology, and a
/// hidden one may belong to another program, such as Git.
pub fn may_go_along(path: &Path) -> bool {
    let is_hidden = path.iter().any(|part| part.as_encoded_bytes().starts_with(b"."));
    !(path.as_os_str().is_empty() || is_hidden || crate::watch::is_wanted(path))
}

/// The entity tag of a file's text, with its quotes. It is the same on every instance.
pub fn etag_of(text: &str) -> String {
    format!("\"{:032x}\"", xxhash_rust::xxh3::xxh3_128(text.as_bytes()))
}

/// The text of a topology's file, as far as it is text.
pub fn text_of(bytes: &[u8]) -> String {
    Document::from_bytes("", bytes).map_or_else(|_| String::from_utf8_lossy(bytes).into_owned(), |it| it.text)
}
