//! Follows the watched folder, and compiles its files as they change.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot, watch};

use super::definitions::{FolderFiles, InvalidFile};
use super::{Core, Error, Result};
use crate::watch::{Snapshot, WatchError, Watcher};
use anabranch_engine::definition::reference::{self, Content};
use anabranch_engine::definition::{Definition, Document, Outline, Variables};
use anabranch_engine::plan::{Extensions, Read, Topology, read_files};
use anabranch_runtime::EventKind;

/// How often refused files are checked again. The reason for a refusal can go away, as when a topology is purged.
const RECONSIDER_EVERY: Duration = Duration::from_secs(2);

const READING: &str = "read the watched folder";

/// The watched folder, as the instance's calls use it.
pub struct Folder {
    pub path: PathBuf,
    pub variables: Variables,
    extensions: Extensions,
    rescans: mpsc::UnboundedSender<oneshot::Sender<()>>,
    /// Whether any file waits for its writer.
    is_waiting: watch::Receiver<bool>,
    /// Held from checking a definition until its file has been read back.
    pub saving: tokio::sync::Mutex<()>,
}

/// The task that compiles each snapshot of the folder, and applies it to the instance's definitions.
pub struct FolderLoader {
    watcher: Watcher,
    variables: Variables,
    extensions: Extensions,
    rescans: mpsc::UnboundedReceiver<oneshot::Sender<()>>,
    contents: BTreeMap<PathBuf, Content>,
    files: FolderFiles,
    /// By topology file: the paths that it asked for when it was compiled.
    references: BTreeMap<PathBuf, Vec<PathBuf>>,
    /// By topology file. It is known for all that are invalid, and for the others if there is an override to check.
    outlines: BTreeMap<PathBuf, Outline>,
    /// The overrides that have been reported as unused, and still are.
    unused: BTreeSet<String>,
    is_waiting: watch::Sender<bool>,
    is_readable: bool,
}

impl Folder {
    pub fn open(path: PathBuf, variables: Variables, extensions: Extensions) -> (Self, FolderLoader) {
        let (sender, rescans) = mpsc::unbounded_channel();
        let (overrides, (tell_waiting, is_waiting)) = (variables.clone(), watch::channel(false));
        let loader = FolderLoader {
            watcher: Watcher::start(&path, Arc::new(move |bytes, read| ask_for_references(bytes, &overrides, read))),
            variables: variables.clone(),
            extensions: extensions.clone(),
            rescans,
            contents: BTreeMap::new(),
            files: FolderFiles::default(),
            references: BTreeMap::new(),
            outlines: BTreeMap::new(),
            unused: BTreeSet::new(),
            is_waiting: tell_waiting,
            is_readable: false,
        };
        (Self { path, variables, extensions, rescans: sender, is_waiting, saving: Default::default() }, loader)
    }

    /// Compiles `text` as if it were `file`, with the files beside it as they are now, or as they are `attached`.
    pub fn compile(&self, file: &Path, text: &[u8], attached: &BTreeMap<PathBuf, Bytes>) -> Result<Topology> {
        compile(file, text, &self.variables, &self.extensions, |path| {
            attached.get(&path).cloned().map_or_else(|| reference::read_within(&self.path, &path), Ok)
        })
    }

    /// Returns once no file waits for its writer, and those that did have been taken in.
    pub async fn until_closed(&self) {
        // It fails only when the instance stops.
        let _ = self.is_waiting.clone().wait_for(|is_waiting| !is_waiting).await;
    }

    /// Returns once the folder as it is now has been taken in.
    pub async fn rescan(&self) -> Result<()> {
        let (done, scanned) = oneshot::channel();
        self.rescans.send(done).map_err(|_| Error::stopped())?;
        scanned.await.map_err(|_| Error::stopped())
    }
}

impl FolderLoader {
    pub async fn load(&mut self, core: &Core) {
        let first = self.watcher.next().await;
        self.take(core, first).await;
    }

    pub async fn follow(mut self, core: Arc<Core>) {
        loop {
            let has_refusals = || {
                self.files
                    .compiled
                    .iter()
                    .any(|(file, compiled)| compiled.is_ok() && core.definitions.rejection_of(file).is_some())
            };
            let should_recheck = self.is_readable && has_refusals();
            tokio::select! {
                snapshot = self.watcher.next() => self.take(&core, snapshot).await,
                Some(done) = self.rescans.recv() => {
                    let snapshot = self.watcher.scan_now().await;
                    self.take(&core, snapshot).await;
                    // The caller may have gone.
                    let _ = done.send(());
                }
                () = tokio::time::sleep(RECONSIDER_EVERY), if should_recheck => {
                    core.definitions.apply_folder(&core.context, Some(&self.files)).await;
                }
            }
        }
    }

    async fn take(&mut self, core: &Core, snapshot: std::result::Result<Snapshot, WatchError>) {
        self.is_readable = snapshot.is_ok();
        match snapshot {
            Ok(snapshot) => {
                core.context.event_log.recovered(READING);
                for file in snapshot.awaited.difference(&self.files.awaited) {
                    let file = file.display();
                    let message = format!("waiting for {file}: it, or a file that it refers to, is open for writing");
                    core.context.event_log.emit(EventKind::Waiting, None, message);
                }
                tokio::task::block_in_place(|| self.compile(snapshot));
                self.warn_of_unused_overrides();
            }
            Err(error) => core.context.event_log.trouble(READING, error),
        }
        core.definitions.apply_folder(&core.context, self.is_readable.then_some(&self.files)).await;
        self.is_waiting.send_replace(self.is_readable && !self.files.awaited.is_empty());
    }

    /// An unused override is only a warning, since the file that declares the variable may be still to come.
    fn warn_of_unused_overrides(&mut self) {
        if !self.files.awaited.is_empty() {
            return;
        }
        let unused = self.variables.unused_by(self.outlines.values());
        for each in unused.iter().filter(|each| !self.unused.contains(&each.name)) {
            tracing::warn!("{each}");
        }
        self.unused = unused.into_iter().map(|each| each.name).collect();
    }

    /// Compiles the files that have changed, or that refer to one that has.
    fn compile(&mut self, snapshot: Snapshot) {
        let is_same = |file: &PathBuf| snapshot.files.get(file) == self.contents.get(file);
        self.references.retain(|file, references| is_same(file) && references.iter().all(is_same));
        self.files.compiled.retain(|file, _| self.references.contains_key(file));
        self.outlines.retain(|file, _| self.references.contains_key(file));
        for (file, content) in &snapshot.files {
            if snapshot.referenced.contains(file) || self.files.compiled.contains_key(file) {
                continue;
            }
            let references = self.references.entry(file.clone()).or_default();
            let read = |path: PathBuf| {
                let content = snapshot.files.get(&path).cloned();
                references.push(path);
                content.unwrap_or_else(|| Err(reference::MISSING.to_owned()))
            };
            let compiled = match content {
                Ok(bytes) => {
                    compile(file, bytes, &self.variables, &self.extensions, read).map_err(|error| error.to_string())
                }
                Err(cause) => Err(format!("{}: {cause}", file.display())),
            };
            if (compiled.is_err() || !self.variables.is_empty())
                && let Some(document) = content.as_ref().ok().and_then(|bytes| Document::from_bytes("", bytes).ok())
            {
                self.outlines.insert(file.clone(), Outline::of(&document, &self.variables));
            }
            let invalid = |error| InvalidFile { error, name: self.outlines.get(file).and_then(|it| it.name.clone()) };
            self.files.compiled.insert(file.clone(), compiled.map_err(invalid));
        }
        self.files.awaited = snapshot.awaited;
        self.contents = snapshot.files;
    }
}

/// `read` takes a path relative to the folder, as `file` is.
fn compile(
    file: &Path,
    bytes: &[u8],
    variables: &Variables,
    extensions: &Extensions,
    mut read: impl FnMut(PathBuf) -> Content,
) -> Result<Topology> {
    let document = Document::from_bytes(file.display().to_string(), bytes)?;
    Ok(Topology::compile_reading(document, variables, extensions, &mut |written| {
        read(reference::resolve(file, written)?)
    })?)
}

/// Calls `read` for each file that the topology in `bytes` refers to. None if the topology does not parse.
fn ask_for_references(bytes: &[u8], variables: &Variables, read: Read<'_>) -> Option<()> {
    let definition = Definition::parse(&Document::from_bytes("", bytes).ok()?, variables).ok()?;
    // Errors in those files are reported when the topology is compiled.
    let _ = read_files(&definition, read);
    Some(())
}
