//! The definition that each topology name has on this instance, and its origin: a file or a library call.
//!
//! Every change of a definition goes through here. It is checked, handed to the runtime, and saved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::capacity::GroupCapacity;
use super::definition_store::{DefinitionStore, SavedDefinition};
use super::review::admit;
use super::{Error, ErrorKind, Result};
use anabranch_coordination::Channel;
use anabranch_engine::definition::{Document, Variables};
use anabranch_engine::plan::{Extensions, Topology};
use anabranch_runtime::{DefinitionChange, EventKind, LOG_TIMEOUT, Rejected, RuntimeContext};
use anabranch_types::Name;

/// The topology files of a folder.
#[derive(Default)]
pub struct FolderFiles {
    pub compiled: BTreeMap<PathBuf, std::result::Result<Topology, InvalidFile>>,
    /// Those that wait for a writer, and so may not have been compiled yet.
    pub awaited: BTreeSet<PathBuf>,
}

/// A file that does not compile.
pub struct InvalidFile {
    pub error: String,
    /// The topology that it is meant to define, if that can be told.
    pub name: Option<Name>,
}

/// The definitions that this instance holds, and the files that it has rejected.
pub struct Definitions {
    /// Held throughout a change, so that each is checked against the outcome of the one before.
    change_lock: tokio::sync::Mutex<()>,
    table: Mutex<DefinitionTable>,
    definition_store: DefinitionStore,
}

#[derive(Default)]
struct DefinitionTable {
    held: BTreeMap<Name, HeldDefinition>,
    /// What the instance held when it last ran. An entry stays until a file or a call defines or removes its name.
    saved: BTreeMap<Name, HeldDefinition>,
    /// The error for each file that is rejected.
    rejected: BTreeMap<PathBuf, String>,
    /// The topology that each file is meant to define, if it is rejected and that can be told.
    meant: BTreeMap<PathBuf, Name>,
    /// The topology whose file a call or a request is saving just now.
    saving: Option<(Name, Channel)>,
}

/// A definition that this instance holds.
#[derive(Clone)]
pub struct HeldDefinition {
    pub topology: Topology,
    pub origin: Origin,
    /// The definition whose layout the cluster ran when this one arrived. It is needed to drain that layout, and
    /// runs on during a rebuild (B8).
    earlier: Option<Topology>,
    /// It has not changed since release 0.1.0 saved it. Once it is held, this stays set only if it is outdated.
    predates_upgrade: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Origin {
    File(PathBuf),
    Call,
}

/// The files that define the same topology name.
#[derive(Default)]
struct NameClaims<'a> {
    valid: Vec<(&'a PathBuf, &'a Topology)>,
    /// Invalid files count too, or a mistake in the current file would let a stale duplicate run.
    invalid: Vec<&'a PathBuf>,
}

impl Definitions {
    pub fn new(
        definition_store: DefinitionStore,
        variables: &Variables,
        extensions: &Extensions,
        has_folder: bool,
    ) -> Self {
        let compile = |document: Document| {
            let compiled = Topology::compile_with(document, variables, extensions);
            compiled.inspect_err(|mistake| tracing::warn!("ignoring the saved copy of {mistake}")).ok()
        };
        let saved = definition_store.load().into_iter().filter_map(|copy| {
            let (topology, earlier) = (compile(copy.document)?, copy.earlier.and_then(compile));
            let predates_upgrade = copy.predates_upgrade;
            let origin = copy.file.filter(|_| has_folder).map_or(Origin::Call, Origin::File);
            Some((topology.plan().name().clone(), HeldDefinition { topology, origin, earlier, predates_upgrade }))
        });
        Self {
            change_lock: Default::default(),
            table: Mutex::new(DefinitionTable { saved: saved.collect(), ..DefinitionTable::default() }),
            definition_store,
        }
    }

    pub fn get(&self, name: &Name) -> Option<HeldDefinition> {
        self.table.lock().held.get(name).cloned()
    }

    pub fn all(&self) -> Vec<Topology> {
        self.table.lock().held.values().map(|held| held.topology.clone()).collect()
    }

    /// The topology that `file` defines.
    pub fn name_in(&self, file: &Path) -> Option<Name> {
        let origin = Origin::File(file.to_owned());
        self.table.lock().held.iter().find(|(_, held)| held.origin == origin).map(|(name, _)| name.clone())
    }

    pub fn rejected(&self) -> Vec<Rejected> {
        let table = self.table.lock();
        let rejected = |(file, error): (&PathBuf, &String)| {
            let mut rejected = Rejected::default();
            (rejected.file, rejected.error) = (file.display().to_string(), error.clone());
            rejected.topology = table.meant.get(file).map(Name::to_string);
            rejected
        };
        table.rejected.iter().map(rejected).collect()
    }

    /// The first rejected file that is meant to define `name`.
    pub fn rejected_file_of(&self, name: &Name) -> Option<PathBuf> {
        self.table.lock().meant.iter().find(|(_, meant)| *meant == name).map(|(file, _)| file.clone())
    }

    pub fn rejection_of(&self, file: &Path) -> Option<String> {
        self.table.lock().rejected.get(file).cloned()
    }

    /// Says which topology's file is being saved and for whom, so that the history does not take it for a plain edit.
    pub fn set_saving(&self, saving: Option<(Name, Channel)>) {
        self.table.lock().saving = saving;
    }

    pub async fn add(&self, context: &RuntimeContext, topology: Topology) -> Result<()> {
        let (_guard, name) = (self.change_lock.lock().await, topology.plan().name().clone());
        if let Some(held) = self.get(&name) {
            return Err(Error::new(ErrorKind::Conflict, held.origin.has_taken(&name)));
        }
        self.apply_call(context, name, topology).await
    }

    /// Returns the definition that was replaced.
    pub async fn replace(&self, context: &RuntimeContext, topology: Topology) -> Result<Topology> {
        let (_guard, name) = (self.change_lock.lock().await, topology.plan().name().clone());
        let old = self.added_by_call(&name)?;
        self.apply_call(context, name, topology).await.map(|()| old)
    }

    pub async fn remove(&self, context: &RuntimeContext, name: &Name) -> Result<()> {
        let _guard = self.change_lock.lock().await;
        self.added_by_call(name)?;
        self.apply(context, [(name.clone(), None)].into());
        Ok(())
    }

    fn added_by_call(&self, name: &Name) -> Result<Topology> {
        match self.get(name).ok_or_else(|| Error::not_found(name))? {
            HeldDefinition { origin: Origin::Call, topology, .. } => Ok(topology),
            HeldDefinition { origin, .. } => {
                Err(Error::new(ErrorKind::Conflict, format!("{}; change that file", origin.has_taken(name))))
            }
        }
    }

    async fn apply_call(&self, context: &RuntimeContext, name: Name, topology: Topology) -> Result<()> {
        let mut capacity = self.capacity_for(context, &[&topology]).await;
        admit(context, &mut capacity, self.last(&name).as_ref().map(|last| &last.topology), &topology).await?;
        self.apply(context, [(name, Some((topology, Origin::Call)))].into());
        Ok(())
    }

    /// The group's capacity for `candidates`, given all that this instance holds or held when it last ran.
    pub async fn capacity_for(&self, context: &RuntimeContext, candidates: &[&Topology]) -> GroupCapacity {
        let held = || {
            let table = self.table.lock();
            let saved_files = table.saved.values().filter(|saved| saved.origin != Origin::Call);
            saved_files.chain(table.held.values()).map(|held| held.topology.clone()).collect()
        };
        GroupCapacity::measure(context, held, candidates).await
    }

    fn last(&self, name: &Name) -> Option<HeldDefinition> {
        let table = self.table.lock();
        table.held.get(name).or_else(|| table.saved.get(name)).cloned()
    }

    /// Makes the instance hold what `files` define, all in one change. `None` means that the folder could not be read.
    ///
    /// E1: a rejected file removes nothing: the topology that it defined before keeps running.
    pub async fn apply_folder(&self, context: &RuntimeContext, files: Option<&FolderFiles>) {
        let _guard = self.change_lock.lock().await;
        // The file that defined each name until now.
        let owners: BTreeMap<Name, (Topology, PathBuf)> = {
            let table = self.table.lock();
            let of_file = |(name, held): (&Name, &HeldDefinition)| match &held.origin {
                Origin::File(file) => Some((name.clone(), (held.topology.clone(), file.clone()))),
                Origin::Call => None,
            };
            table.saved.iter().chain(&table.held).filter_map(of_file).collect()
        };
        // Group the folder's files by the name that they define.
        let mut rejected = BTreeMap::new();
        let mut claims: BTreeMap<&Name, NameClaims<'_>> = BTreeMap::new();
        for (file, compiled) in files.into_iter().flat_map(|files| &files.compiled) {
            match compiled {
                Ok(topology) => claims.entry(topology.plan().name()).or_default().valid.push((file, topology)),
                Err(InvalidFile { error, name }) => {
                    rejected.insert(file.clone(), error.clone());
                    name.iter().for_each(|name| claims.entry(name).or_default().invalid.push(file));
                }
            }
        }
        claims.retain(|_, claims| !claims.valid.is_empty());
        let is_awaited = |file: &PathBuf| files.is_some_and(|files| files.awaited.contains(file));
        let candidates: Vec<_> = claims.values().flat_map(|claims| &claims.valid).map(|(_, it)| *it).collect();
        let mut capacity = self.capacity_for(context, &candidates).await;

        // Choose the holder of each name, and reject the other files that claim it. In order of precedence, the holder
        // is a library call, the previous file, the only file, or the file that the application last ran.
        let (mut changes, mut has_refreshed) = (BTreeMap::new(), false);
        for (&name, claims) in &claims {
            // The previous file keeps the name if it still defines it, is rejected, or is still being written.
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
                        // If the log is unreachable, the cached catalog has to do.
                        let _ = tokio::time::timeout(LOG_TIMEOUT, context.refresh_catalog()).await;
                    }
                    claims.running(context, name).map(|file| Origin::File(file.clone()))
                }
            };
            for &(file, topology) in &claims.valid {
                let admitted = match &holder {
                    Some(holder @ Origin::File(own)) if own == file => {
                        let admitted =
                            admit(context, &mut capacity, last.as_ref().map(|last| &last.topology), topology).await;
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
        // A name with no accepted file keeps its definition, unless its file has certainly gone or given the name up.
        for (name, (topology, file)) in owners {
            let stays =
                files.is_none() || rejected.contains_key(&file) || is_awaited(&file) || claims.contains_key(&name);
            changes.entry(name).or_insert_with(|| stays.then_some((topology, Origin::File(file))));
        }
        self.apply(context, changes);
        if let Some(files) = files {
            self.note_rejections(context, files, rejected);
        }
    }

    fn note_rejections(&self, context: &RuntimeContext, files: &FolderFiles, rejected: BTreeMap<PathBuf, String>) {
        let name_of = |file: &PathBuf| match files.compiled.get(file)? {
            Ok(topology) => Some(topology.plan().name().clone()),
            Err(invalid) => invalid.name.clone().or_else(|| self.name_in(file)),
        };
        let meant = rejected.keys().filter_map(|file| Some((file.clone(), name_of(file)?))).collect();
        let mut table = self.table.lock();
        for error in
            rejected.iter().filter(|(file, error)| table.rejected.get(*file) != Some(error)).map(|(_, error)| error)
        {
            context.event_log.emit(EventKind::Rejected, None, format!("rejected {error}"));
        }
        (table.rejected, table.meant) = (rejected, meant);
    }

    /// Sets or removes the definition of each name, tells the runtime, and updates the saved copies.
    fn apply(&self, context: &RuntimeContext, changes: BTreeMap<Name, Option<(Topology, Origin)>>) {
        let (mut amendments, mut changed) = (Vec::new(), Vec::new());
        let mut table = self.table.lock();
        for (name, change) in changes {
            let (held, saved) = (table.held.remove(&name), table.saved.remove(&name));
            let Some((topology, origin)) = change else {
                amendments.push(DefinitionChange::Remove(name.clone()));
                changed.push((name, None));
                continue;
            };
            let predates_upgrade = predates_upgrade(context, &topology, held.as_ref(), saved.as_ref());
            if held.as_ref().is_none_or(|held| held.topology.plan().revision() != topology.plan().revision()) {
                topology.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
                let previous = held.as_ref().or(saved.as_ref()).map(|last| last.topology.plan().revision());
                context.note_revision(&topology, previous, table.channel_of(&name, &origin));
                let define = if predates_upgrade { DefinitionChange::Outdated } else { DefinitionChange::Define };
                amendments.push(define(topology.plan().clone()));
            }
            let (is_first, last) = (held.is_none(), held.or(saved));
            let is_same = last
                .as_ref()
                .is_some_and(|last| last.origin == origin && last.topology.document() == topology.document());
            // Keep the older definition whose layout the cluster still runs, if there is one. After a restart the
            // runtime does not know that definition, so it is passed on as retired.
            let running = context.catalog(|catalog| catalog.entry(&name).map(|entry| entry.layout));
            let is_still_run = |old: &Topology| {
                let (old, new) = (old.plan(), topology.plan());
                running
                    .is_some_and(|id| old.has_layout(id) && new.layout_id() != id && old.revision() != new.revision())
            };
            let had_earlier = last.as_ref().is_some_and(|last| last.earlier.is_some());
            let earlier =
                last.into_iter().flat_map(|last| [Some(last.topology), last.earlier]).flatten().find(is_still_run);
            amendments
                .extend(earlier.iter().filter(|_| is_first).map(|old| DefinitionChange::Retire(old.plan().clone())));
            let is_same = is_same && had_earlier == earlier.is_some() && !(is_first && predates_upgrade);
            let held = HeldDefinition { topology, origin, earlier, predates_upgrade };
            changed.extend((!is_same).then(|| (name.clone(), Some(held.clone()))));
            table.held.insert(name, held);
        }
        drop(table);
        if !amendments.is_empty() {
            context.change_definitions(amendments);
        }
        for (name, held) in changed {
            let Some(HeldDefinition { topology, origin, earlier, predates_upgrade }) = held else {
                self.definition_store.delete(&name);
                continue;
            };
            let file = if let Origin::File(file) = origin { Some(file) } else { None };
            let (document, earlier) = (topology.document().clone(), earlier.map(|old| old.document().clone()));
            self.definition_store.save(&name, &SavedDefinition { file, document, earlier, predates_upgrade });
        }
    }
}

/// B8: whether `new` is an old file that this instance has brought along from before an upgrade, and so is no edit.
fn predates_upgrade(
    context: &RuntimeContext,
    new: &Topology,
    held: Option<&HeldDefinition>,
    saved: Option<&HeldDefinition>,
) -> bool {
    let plan = new.plan();
    let is_unchanged =
        held.or(saved).is_some_and(|last| last.predates_upgrade && last.topology.plan().revision() == plan.revision());
    if held.is_some() {
        return is_unchanged;
    }
    // A file that was removed here and is put back is an edit.
    context.predates_upgrade(plan, is_unchanged) && !context.instance.lock().members.registry().has_retired(plan.name())
}

impl DefinitionTable {
    fn channel_of(&self, name: &Name, origin: &Origin) -> Channel {
        match (origin, &self.saving) {
            (Origin::Call, _) => Channel::Library,
            (Origin::File(_), Some((saved, channel))) if saved == name => *channel,
            (Origin::File(_), _) => Channel::File,
        }
    }
}

impl<'a> NameClaims<'a> {
    fn files(&self) -> impl Iterator<Item = &'a PathBuf> {
        self.valid.iter().map(|(file, _)| *file).chain(self.invalid.iter().copied())
    }

    /// The file with the revision that the application last ran as `name`.
    fn running(&self, context: &RuntimeContext, name: &Name) -> Option<&'a PathBuf> {
        let description = context.catalog(|catalog| catalog.description(catalog.entry(name)?.wanted()).cloned())?;
        let same = Vec::from_iter(self.valid.iter().filter(|(_, it)| description.may_be_of(it.plan().description())));
        let revision = same.first()?.1.plan().revision();
        // A revision that another release recorded cannot be compared. A file that fits the rest of the description is
        // then taken only if no file with another or an unknown meaning could be the one.
        let has_no_rival = self.invalid.is_empty() && same.iter().all(|(_, it)| it.plan().revision() == revision);
        if !description.is_of(revision) && !has_no_rival {
            return None;
        }
        // Of exact copies, the one with the shorter name is more likely the one that is edited next.
        same.into_iter().map(|(file, _)| *file).min_by_key(|file| file.as_os_str().len())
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
