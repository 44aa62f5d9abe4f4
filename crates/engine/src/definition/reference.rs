//! The files that topologies refer to. No path or symbolic link may lead out of the folder of topologies.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

/// A file's bytes, or why they cannot be read.
pub type Content = Result<Bytes, String>;

/// A referenced file of this size or more is not read.
pub const LIMIT_BYTES: u64 = 32 << 20;

pub const MISSING: &str = "there is no such file; a path is relative to the topology file";

/// Finds the files that a topology file refers to. It takes the topology file's content, and calls the function with
/// each path as written. It returns `None` if the topology file is invalid.
pub type References = Arc<dyn Fn(&[u8], &mut dyn FnMut(&Path) -> Content) -> Option<()> + Send + Sync>;

/// Where the path `written` leads from the topology file `from`. Both `from` and the result are relative to the folder.
pub fn resolve(from: &Path, written: &Path) -> Result<PathBuf, String> {
    let mut path = from.parent().map(Path::to_owned).unwrap_or_default();
    for part in written.components() {
        match part {
            Component::Normal(name) => path.push(name),
            Component::CurDir => {}
            Component::ParentDir if path.pop() => {}
            _ => return Err("a path may not leave the folder of topologies".to_owned()),
        }
    }
    Ok(path)
}

/// Reads the file at `path` within `folder`.
pub fn read_within(folder: &Path, path: &Path) -> Content {
    let read = fs::canonicalize(folder).and_then(|root| {
        let location = root.join(path);
        read_inside(&root, &location, &fs::metadata(&location)?)
    });
    read.unwrap_or_else(|error| match error.kind() {
        ErrorKind::NotFound => Err(MISSING.to_owned()),
        _ => Err(format!("cannot read the file: {error}")),
    })
}

/// Reads the file at `location`, unless a link leads out of `root`. The caller has resolved the links in `root`.
pub fn read_inside(root: &Path, location: &Path, metadata: &Metadata) -> io::Result<Content> {
    let target = fs::canonicalize(location)?;
    if !target.starts_with(root) {
        return Ok(Err("a link may not lead out of the folder of topologies".to_owned()));
    }
    read(&target, metadata, LIMIT_BYTES)
}

/// Reads a regular file that is smaller than `limit_bytes`. Nothing else is opened, since opening a pipe would wait
/// for a writer.
pub fn read(location: &Path, metadata: &Metadata, limit_bytes: u64) -> io::Result<Content> {
    if !metadata.is_file() {
        return Ok(Err("this is not a regular file".to_owned()));
    }
    if metadata.len() < limit_bytes {
        let mut bytes = Vec::with_capacity(metadata.len() as usize);
        // The file may have grown since its metadata was read.
        if (File::open(location)?.take(limit_bytes).read_to_end(&mut bytes)? as u64) < limit_bytes {
            return Ok(Ok(bytes.into()));
        }
    }
    Ok(Err(format!("the file is too large: the limit is {} MiB", limit_bytes >> 20)))
}
