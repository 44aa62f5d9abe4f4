//! Follows the watched folder, and compiles its files as they change.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::definitions::Files;
use super::{Core, Error, Result};
use crate::definition::{Definition, Document, Variables};
use crate::plan::{Extensions, Read, Topology, read_files};
use crate::watch::{Content, Snapshot, WatchError, Watcher, reference};

/// What a file was refused for can pass, as when a topology is purged.
const RECONSIDER_EVERY: Duration = Duration::from_secs(2);

const READING: &str = "read the watched folder";

pub struct Folder {
    pub path: PathBuf,
    variables: Variables,
    extensions: Extensions,
    rescans: mpsc::UnboundedSender<oneshot::Sender<()>>,
    /// Held from checking a definition until its file has been read back.
    pub saving: tokio::sync::Mutex<()>,
}

pub struct Follower {
    watcher: Watcher,
    variables: Variables,
    extensions: Extensions,
    rescans: mpsc::UnboundedReceiver<oneshot::Sender<()>>,
    contents: BTreeMap<PathBuf, Content>,
    files: Files,
    /// By topology file: the paths that it asked for when it was compiled.
    references: BTreeMap<PathBuf, Vec<PathBuf>>,
    is_readable: bool,
}

impl Folder {
    pub fn open(path: PathBuf, variables: Variables, extensions: Extensions) -> (Self, Follower) {
        let (sender, rescans) = mpsc::unbounded_channel();
        let overrides = variables.clone();
        let follower = Follower {
            watcher: Watcher::start(&path, Arc::new(move |bytes, read| ask_for_references(bytes, &overrides, read))),
            variables: variables.clone(),
            extensions: extensions.clone(),
            rescans,
            contents: BTreeMap::new(),
            files: Files::new(),
            references: BTreeMap::new(),
            is_readable: false,
        };
        (Self { path, variables, extensions, rescans: sender, saving: Default::default() }, follower)
    }

    /// Compiles `text` as if it were `file`, with the files beside it as they are now.
    pub fn compile(&self, file: &Path, text: &[u8]) -> Result<Topology> {
        compile(file, text, &self.variables, &self.extensions, |path| reference::read_within(&self.path, &path))
    }

    /// Returns once the folder as it is now has been taken in.
    pub async fn rescan(&self) -> Result<()> {
        let (done, scanned) = oneshot::channel();
        self.rescans.send(done).map_err(|_| Error::stopped())?;
        scanned.await.map_err(|_| Error::stopped())
    }
}

impl Follower {
    pub async fn load(&mut self, core: &Core) {
        let first = self.watcher.next().await;
        self.take(core, first).await;
    }

    pub async fn follow(mut self, core: Arc<Core>) {
        loop {
            let has_refusals = || {
                self.files
                    .iter()
                    .any(|(file, compiled)| compiled.is_ok() && core.definitions.rejection_of(file).is_some())
            };
            let may_change_its_mind = self.is_readable && has_refusals();
            tokio::select! {
                snapshot = self.watcher.next() => self.take(&core, snapshot).await,
                Some(done) = self.rescans.recv() => {
                    let snapshot = self.watcher.scan_now().await;
                    self.take(&core, snapshot).await;
                    // The caller may have gone.
                    let _ = done.send(());
                }
                () = tokio::time::sleep(RECONSIDER_EVERY), if may_change_its_mind => {
                    core.definitions.take_folder(&core.node, Some(&self.files)).await;
                }
            }
        }
    }

    async fn take(&mut self, core: &Core, snapshot: std::result::Result<Snapshot, WatchError>) {
        self.is_readable = snapshot.is_ok();
        match snapshot {
            Ok(snapshot) => {
                core.node.journal.recovered(READING);
                tokio::task::block_in_place(|| self.compile(snapshot));
            }
            Err(error) => core.node.journal.trouble(READING, error),
        }
        core.definitions.take_folder(&core.node, self.is_readable.then_some(&self.files)).await;
    }

    /// Compiles the files that have changed, or that refer to one that has.
    fn compile(&mut self, snapshot: Snapshot) {
        let is_same = |file: &PathBuf| snapshot.files.get(file) == self.contents.get(file);
        self.references.retain(|file, references| is_same(file) && references.iter().all(is_same));
        self.files.retain(|file, _| self.references.contains_key(file));
        for (file, content) in snapshot.files.iter().filter(|(file, _)| !snapshot.referenced.contains(*file)) {
            let references = self.references.entry(file.clone()).or_default();
            let read = |path: PathBuf| {
                let content = snapshot.files.get(&path).cloned();
                references.push(path);
                content.unwrap_or_else(|| Err(reference::MISSING.to_owned()))
            };
            self.files.entry(file.clone()).or_insert_with(|| match content {
                Ok(bytes) => {
                    compile(file, bytes, &self.variables, &self.extensions, read).map_err(|error| error.to_string())
                }
                Err(cause) => Err(format!("{}: {cause}", file.display())),
            });
        }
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

fn ask_for_references(bytes: &[u8], variables: &Variables, read: Read<'_>) -> Option<()> {
    let definition = Definition::parse(&Document::from_bytes("", bytes).ok()?, variables).ok()?;
    // What is wrong with them shows when it is compiled.
    let _ = read_files(&definition, read);
    Some(())
}
