//! Which definition each name has on this instance, and whose it is: a file's or a call's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::copies::Copies;
use super::review::{PATIENCE, admit};
use super::room::Room;
use super::{Error, ErrorKind, Result};
use anabranch_engine::definition::{Document, Variables};
use anabranch_engine::plan::{Extensions, Topology};
use anabranch_runtime::{Amendment, EventKind, Node, Rejected};
use anabranch_types::Name;

/// The topology files of a folder.
#[derive(Default)]
pub struct Files {
    pub compiled: BTreeMap<PathBuf, std::result::Result<Topology, Invalid>>,
    /// Those that wait for a writer, and so may not have been compiled yet.
    pub awaited: BTreeSet<PathBuf>,
}

/// A file that does not compile.
pub struct Invalid {
    pub error: String,
    /// The topology that it is meant to define, if that can be told.
    pub name: Option<Name>,
}

pub struct Definitions {
    /// Held throughout a change, so that each is checked against the outcome of the one before.
    turn: tokio::sync::Mutex<()>,
    book: Mutex<Book>,
    copies: Copies,
}

#[derive(Default)]
struct Book {
    held: BTreeMap<Name, Held>,
    /// What the instance held when it last ran, until a file or a call takes the name up.
    saved: BTreeMap<Name, Held>,
    rejected: BTreeMap<PathBuf, String>,
}

#[derive(Clone)]
pub struct Held {
    pub topology: Topology,
    pub origin: Origin,
    /// The definition whose layout the cluster ran when this one came.
    earlier: Option<Topology>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Origin {
    File(PathBuf),
    Call,
}

/// The files that have one `name`.
#[derive(Default)]
struct Claims<'a> {
    valid: Vec<(&'a PathBuf, &'a Topology)>,
    /// They count too, or a mistake in the present file would let a stale one run.
    invalid: Vec<&'a PathBuf>,
}

impl Definitions {
    pub fn new(copies: Copies, variables: &Variables, extensions: &Extensions, has_folder: bool) -> Self {
        let compile = |document: Document| {
            let compiled = Topology::compile_with(document, variables, extensions);
            compiled.inspect_err(|mistake| tracing::warn!("ignoring the saved copy of {mistake}")).ok()
        };
        let saved = copies.load().into_iter().filter_map(|copy| {
            let (topology, earlier) = (compile(copy.document)?, copy.earlier.and_then(compile));
            let origin = copy.file.filter(|_| has_folder).map_or(Origin::Call, Origin::File);
            Some((topology.plan().name().clone(), Held { topology, origin, earlier }))
        });
        Self { turn: Default::default(), book: Mutex::new(Book { saved: saved.collect(), ..Book::default() }), copies }
    }

    pub fn get(&self, name: &Name) -> Option<Held> {
        self.book.lock().held.get(name).cloned()
    }

    pub fn all(&self) -> Vec<Topology> {
        self.book.lock().held.values().map(|held| held.topology.clone()).collect()
    }

    /// The topology that `file` defines.
    pub fn name_in(&self, file: &Path) -> Option<Name> {
        let origin = Origin::File(file.to_owned());
        self.book.lock().held.iter().find(|(_, held)| held.origin == origin).map(|(name, _)| name.clone())
    }

    pub fn rejected(&self) -> Vec<Rejected> {
        let rejected = |(file, error): (&PathBuf, &String)| {
            let mut rejected = Rejected::default();
            (rejected.file, rejected.error) = (file.display().to_string(), error.clone());
            rejected
        };
        self.book.lock().rejected.iter().map(rejected).collect()
    }

    pub fn rejection_of(&self, file: &Path) -> Option<String> {
        self.book.lock().rejected.get(file).cloned()
    }

    pub async fn add(&self, node: &Node, topology: Topology) -> Result<()> {
        let (_turn, name) = (self.turn.lock().await, topology.plan().name().clone());
        if let Some(held) = self.get(&name) {
            return Err(Error::new(ErrorKind::Conflict, held.origin.has_taken(&name)));
        }
        self.take_call(node, name, topology).await
    }

    /// Returns the definition that was replaced.
    pub async fn replace(&self, node: &Node, topology: Topology) -> Result<Topology> {
        let (_turn, name) = (self.turn.lock().await, topology.plan().name().clone());
        let old = self.added_by_call(&name)?;
        self.take_call(node, name, topology).await.map(|()| old)
    }

    pub async fn remove(&self, node: &Node, name: &Name) -> Result<()> {
        let _turn = self.turn.lock().await;
        self.added_by_call(name)?;
        self.apply(node, [(name.clone(), None)].into());
        Ok(())
    }

    fn added_by_call(&self, name: &Name) -> Result<Topology> {
        match self.get(name).ok_or_else(|| Error::not_found(name))? {
            Held { origin: Origin::Call, topology, .. } => Ok(topology),
            Held { origin, .. } => {
                Err(Error::new(ErrorKind::Conflict, format!("{}; change that file", origin.has_taken(name))))
            }
        }
    }

    async fn take_call(&self, node: &Node, name: Name, topology: Topology) -> Result<()> {
        let mut room = self.room_for(node, &[&topology]).await;
        admit(node, &mut room, self.last(&name).as_ref().map(|last| &last.topology), &topology).await?;
        self.apply(node, [(name, Some((topology, Origin::Call)))].into());
        Ok(())
    }

    /// The room that the group has for `candidates`, beside all that this instance holds or held when it last ran.
    pub async fn room_for(&self, node: &Node, candidates: &[&Topology]) -> Room {
        let held = || {
            let book = self.book.lock();
            let saved_files = book.saved.values().filter(|saved| saved.origin != Origin::Call);
            saved_files.chain(book.held.values()).map(|held| held.topology.clone()).collect()
        };
        Room::survey(node, held, candidates).await
    }

    fn last(&self, name: &Name) -> Option<Held> {
        let book = self.book.lock();
        book.held.get(name).or_else(|| book.saved.get(name)).cloned()
    }

    /// Makes the instance hold what `files` define, all in one change. With none, the folder could not be read.
    ///
    /// A file that is rejected takes nothing away: what it defined before runs on.
    pub async fn take_folder(&self, node: &Node, files: Option<&Files>) {
        let _turn = self.turn.lock().await;
        let owners: BTreeMap<Name, (Topology, PathBuf)> = {
            let book = self.book.lock();
            let of_file = |(name, held): (&Name, &Held)| match &held.origin {
                Origin::File(file) => Some((name.clone(), (held.topology.clone(), file.clone()))),
                Origin::Call => None,
            };
            book.saved.iter().chain(&book.held).filter_map(of_file).collect()
        };
        let mut rejected = BTreeMap::new();
        let mut claims: BTreeMap<&Name, Claims<'_>> = BTreeMap::new();
        for (file, compiled) in files.into_iter().flat_map(|files| &files.compiled) {
            match compiled {
                Ok(topology) => claims.entry(topology.plan().name()).or_default().valid.push((file, topology)),
                Err(Invalid { error, name }) => {
                    rejected.insert(file.clone(), error.clone());
                    name.iter().for_each(|name| claims.entry(name).or_default().invalid.push(file));
                }
            }
        }
        claims.retain(|_, claims| !claims.valid.is_empty());
        let is_awaited = |file: &PathBuf| files.is_some_and(|files| files.awaited.contains(file));
        let candidates: Vec<_> = claims.values().flat_map(|claims| &claims.valid).map(|(_, it)| *it).collect();
        let mut room = self.room_for(node, &candidates).await;

        let (mut changes, mut has_refreshed) = (BTreeMap::new(), false);
        for (&name, claims) in &claims {
            // A file keeps its name for as long as it has not given it up.
            let last = self.last(name);
            let own = owners.get(name).map(|(_, file)| file).filter(|own| {
                rejected.contains_key(*own) || is_awaited(own) || claims.valid.iter().any(|(file, _)| file == own)
            });
            let holder = match (self.get(name).map(|held| held.origin), own) {
                (Some(Origin::Call), _) => Some(Origin::Call),
                (_, Some(own)) => Some(Origin::File(own.clone())),
                _ if claims.files().count() == 1 => Some(Origin::File(claims.valid[0].0.clone())),
                _ => {
                    if !std::mem::replace(&mut has_refreshed, true) {
                        // With the log away, what was last known has to do.
                        let _ = tokio::time::timeout(PATIENCE, node.refresh_catalog()).await;
                    }
                    claims.running(node, name).map(|file| Origin::File(file.clone()))
                }
            };
            for &(file, topology) in &claims.valid {
                let admitted = match &holder {
                    Some(holder @ Origin::File(own)) if own == file => {
                        let admitted = admit(node, &mut room, last.as_ref().map(|last| &last.topology), topology).await;
                        admitted.map(|()| holder.clone()).map_err(|error| error.to_string())
                    }
                    Some(holder) => Err(holder.has_taken(name)),
                    None => Err(claims.ambiguity(name, file)),
                };
                match admitted {
                    Ok(origin) => drop(changes.insert(name.clone(), Some((topology.clone(), origin)))),
                    Err(error) => drop(rejected.insert(file.clone(), format!("{}: {error}", file.display()))),
                }
            }
        }
        for (name, (topology, file)) in owners {
            let stays =
                files.is_none() || rejected.contains_key(&file) || is_awaited(&file) || claims.contains_key(&name);
            changes.entry(name).or_insert_with(|| stays.then_some((topology, Origin::File(file))));
        }
        self.apply(node, changes);
        if files.is_some() {
            self.note_rejections(node, rejected);
        }
    }

    fn note_rejections(&self, node: &Node, rejected: BTreeMap<PathBuf, String>) {
        let mut book = self.book.lock();
        for error in
            rejected.iter().filter(|(file, error)| book.rejected.get(*file) != Some(error)).map(|(_, error)| error)
        {
            node.journal.tell(EventKind::Rejected, None, format!("rejected {error}"));
        }
        book.rejected = rejected;
    }

    /// Gives each name its definition, or takes it away.
    fn apply(&self, node: &Node, changes: BTreeMap<Name, Option<(Topology, Origin)>>) {
        let (mut amendments, mut changed) = (Vec::new(), Vec::new());
        let mut book = self.book.lock();
        for (name, change) in changes {
            let (held, saved) = (book.held.remove(&name), book.saved.remove(&name));
            let Some((topology, origin)) = change else {
                amendments.push(Amendment::Remove(name.clone()));
                changed.push((name, None));
                continue;
            };
            if held.as_ref().is_none_or(|held| held.topology.plan().revision() != topology.plan().revision()) {
                topology.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
                amendments.push(Amendment::Define(topology.plan().clone()));
            }
            let (is_first, last) = (held.is_none(), held.or(saved));
            let is_same = last
                .as_ref()
                .is_some_and(|last| last.origin == origin && last.topology.document() == topology.document());
            let running = node.catalog(|catalog| catalog.entry(&name).map(|entry| entry.layout));
            let is_still_run = |old: &Topology| {
                Some(old.plan().layout_id()) == running && running != Some(topology.plan().layout_id())
            };
            let earlier =
                last.into_iter().flat_map(|last| [Some(last.topology), last.earlier]).flatten().find(is_still_run);
            amendments.extend(earlier.iter().filter(|_| is_first).map(|old| Amendment::Retire(old.plan().clone())));
            let held = Held { topology, origin, earlier };
            changed.extend((!is_same).then(|| (name.clone(), Some(held.clone()))));
            book.held.insert(name, held);
        }
        drop(book);
        if !amendments.is_empty() {
            node.amend(amendments);
        }
        for (name, held) in changed {
            let Some(Held { topology, origin, earlier }) = held else {
                self.copies.delete(&name);
                continue;
            };
            let file = if let Origin::File(file) = origin { Some(file) } else { None };
            self.copies.save(&name, file, topology.document().clone(), earlier.map(|old| old.document().clone()));
        }
    }
}

impl<'a> Claims<'a> {
    fn files(&self) -> impl Iterator<Item = &'a PathBuf> {
        self.valid.iter().map(|(file, _)| *file).chain(self.invalid.iter().copied())
    }

    /// The file with the revision that the application last ran as `name`.
    fn running(&self, node: &Node, name: &Name) -> Option<&'a PathBuf> {
        let description = node.catalog(|catalog| catalog.description(catalog.entry(name)?.wanted()).cloned())?;
        let same = self.valid.iter().filter(|(_, topology)| description.is_of(topology.plan().revision()));
        // Of exact copies, the one with the shorter name is more likely the one that is edited next.
        same.map(|(file, _)| *file).min_by_key(|file| file.as_os_str().len())
    }

    /// Why `file` is rejected, when none of the files is the one that was running.
    fn ambiguity(&self, name: &Name, file: &Path) -> String {
        let other = self.files().find(|other| *other != file).map_or(file, PathBuf::as_path).display();
        format!("`{name}` is also defined by {other}, and neither was running; delete one, or give it another `name`")
    }
}

impl Origin {
    pub fn has_taken(&self, name: &Name) -> String {
        match self {
            Self::File(file) => format!("`{name}` is already defined by {}", file.display()),
            Self::Call => format!("`{name}` was added by the program that this instance runs in"),
        }
    }
}
