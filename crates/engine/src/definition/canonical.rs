//! The canonical form of a definition, which its revision is a digest of.
//!
//! The form is JSON with sorted keys, as the types of this module serialize. It has the variables resolved, and leaves
//! out positions, the description, the tests, and every option that is at its default. So editing a comment is not a
//! new revision, and neither is upgrading to a release that has one more option.
//!
//! To add an option, give its field `#[serde(skip_serializing_if = "is_default")]`, and choose a default that behaves
//! as the releases without the option did. Renaming a field or a variant, or changing a default, changes what existing
//! revisions mean. That needs a new [`Description::DIGEST_VERSION`].

use std::collections::BTreeMap;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde::{Serialize, Serializer};
use sha2::{Digest, Sha256};

use super::{Definition, Located, Origin, Source, SourceKind, Start};
use anabranch_types::{Description, LogicDigest, Revision, digest_of};

impl Definition {
    /// The digest of everything that affects how the topology behaves. That includes formats, settings, error policies,
    /// the values of variables and the content of referenced files (E4), and excludes comments and tests (E2).
    pub fn revision(&self) -> Revision {
        Revision(canonical_digest(self))
    }

    /// B11: the revision without the name, and without the keys that only say how an edit is applied. `None` if every
    /// topic of events is read from `start: latest`, since a copy of such a topology sends nothing a second time.
    pub fn nameless_digest(&self) -> Option<LogicDigest> {
        let is_latest = |source: &Source| source.start == Start::Latest;
        let reads_old_events = |source: &Source| {
            matches!((&source.kind, &source.origin.value), (SourceKind::Events { .. }, Origin::Topics(_)))
                && !is_latest(source)
        };
        if self.sources.iter().any(is_latest) && !self.sources.iter().any(reads_old_events) {
            return None;
        }
        let Self { vars, sources, flows, errors, settings, files, .. } = self;
        Some(LogicDigest(canonical_digest(&(vars, sources, flows, errors, settings, file_digests(files)))))
    }

    /// A digest of `source` and of all that it can refer to. It is not stored, and may change between releases.
    pub fn source_digest(&self, source: &Source) -> u64 {
        canonical_digest(&(source, &self.vars, file_digests(&self.files)))
    }
}

/// The fields go in with their names. Without the names, two options that are each left out in turn could look alike.
fn canonical_digest(data: &impl Serialize) -> u64 {
    let mut form = serde_json::to_value(data).expect("every key of a definition is text");
    form.sort_all_objects();
    digest_of(&(Description::DIGEST_VERSION, form.to_string()))
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub(super) fn is_located_default<T: Default + PartialEq>(located: &Located<T>) -> bool {
    is_default(&located.value)
}

/// A file can be many megabytes, so the form has only its digest.
pub(super) fn serialize_files<S: Serializer>(files: &BTreeMap<PathBuf, Bytes>, to: S) -> Result<S::Ok, S::Error> {
    file_digests(files).serialize(to)
}

fn file_digests(files: &BTreeMap<PathBuf, Bytes>) -> BTreeMap<String, String> {
    let digest = |content: &Bytes| BASE64_STANDARD.encode(Sha256::digest(content));
    files.iter().map(|(path, content)| (path.display().to_string(), digest(content))).collect()
}
