//! Changes to the watched folder that a program or a request asks for. They take effect as any edit of a file does.

use std::path::PathBuf;
use std::sync::Arc;

use super::attachments::{Attachments, cannot, leaves, try_writing};
use super::definitions::Origin;
use super::folder::Folder;
use super::review::admit;
use super::{Core, Error, ErrorKind, Instance, Outcome, Result, parse_name};
use crate::http::{FileText, Replaces, Save, etag_of, text_of};
use anabranch_engine::definition::reference;
use anabranch_engine::definition::{Document, Outline};
use anabranch_engine::plan::Topology;
use anabranch_runtime::EventKind;
use anabranch_types::Name;

/// A definition that has been saved. Its tasks may not have followed yet.
#[derive(Clone)]
pub struct Written {
    pub topology: Topology,
    old: Option<Topology>,
    /// Whether the instance took the file when it read it back.
    taken_in: Result<()>,
}

impl Instance {
    /// Compiles `text`, YAML or JSON, as the file that defines `name` in the watched folder. Nothing is saved.
    pub async fn check_file(&self, name: &str, text: impl Into<Vec<u8>>) -> Result<Topology> {
        self.check_save(name, Arc::new(Save::new(text))).await
    }

    /// Compiles the text of `save` with its files. Nothing is saved.
    pub(crate) async fn check_save(&self, name: &str, save: Arc<Save>) -> Result<Topology> {
        let name = parse_name(name)?;
        self.call(|core| async move { tokio::task::block_in_place(|| Ok(core.compile(&name, &save)?.0)) }).await
    }

    /// Like [`Self::check_save`], and fails if a file that goes along could not be written.
    pub(crate) async fn try_save(&self, name: &str, save: Arc<Save>) -> Result<Topology> {
        let name = parse_name(name)?;
        self.call(|core| async move {
            tokio::task::block_in_place(|| {
                let (topology, _, attachments) = core.compile(&name, &save)?;
                attachments.check_writable(&core.folder()?.path).map(|()| topology)
            })
        })
        .await
    }

    /// Checks `text` and saves it into the watched folder, so that it outlives a restart. It replaces the file that
    /// defines `name`, or makes `NAME.yaml`.
    pub async fn save_file(&self, name: &str, text: impl Into<Vec<u8>>) -> Result<(Topology, Outcome)> {
        let written = self.write(name, Arc::new(Save::new(text))).await?;
        Ok((written.topology.clone(), self.until_in_effect(written).await?))
    }

    /// Checks `save`, writes its files into the watched folder, and returns when they have been read back.
    pub(crate) async fn write(&self, name: &str, save: Arc<Save>) -> Result<Written> {
        let (name, instance) = (parse_name(name)?, self.borrowed());
        self.call(|core| async move {
            let folder = core.folder()?;
            let _saving = folder.saving.lock().await;
            if save.replaces != Replaces::Anything {
                // A file that has only just appeared may define the name.
                folder.rescan().await?;
            }
            let (topology, file, attachments) = tokio::task::block_in_place(|| core.compile(&name, &save))?;
            let old = core.definitions.get(&name).map(|held| held.topology);
            core.check_replaces(&name, &save.replaces, Some(&save.text))?;
            let mut capacity = core.definitions.capacity_for(&core.context, &[&topology]).await;
            admit(&core.context, &mut capacity, old.as_ref(), &topology).await?;

            // Admitting it may have waited for the log, and an editor takes no lock.
            core.check_replaces(&name, &save.replaces, Some(&save.text))?;
            core.definitions.set_saving(Some((name.clone(), instance.channel())));
            let saved = tokio::task::block_in_place(|| attachments.write_with(&folder.path, &file, &save.text));
            let rescanned = match saved {
                Ok(()) => {
                    let message = format!("saved `{name}`: revision {}", topology.plan().revision());
                    instance.log_action(EventKind::Saved, &name, message);
                    Ok(folder.rescan().await)
                }
                Err(error) => Err(error),
            };
            core.definitions.set_saving(None);
            let refusal = || core.definitions.rejection_of(&file).map(|why| Error::new(ErrorKind::Refused, why));
            Ok(Written { topology, old, taken_in: rescanned?.and_then(|()| refusal().map_or(Ok(()), Err)) })
        })
        .await
    }

    pub(crate) async fn until_in_effect(&self, Written { topology, old, taken_in }: Written) -> Result<Outcome> {
        taken_in?;
        self.call(|core| async move { core.outcome(old.as_ref(), &topology).await }).await
    }

    /// Deletes the file that defines `name`, and returns when its tasks here have committed and closed.
    pub async fn delete_file(&self, name: &str) -> Result<()> {
        self.unlink(name, Replaces::Anything).await?;
        self.until_closed(name).await
    }

    /// Deletes the file that defines `name`, if it is what the caller expects.
    pub(crate) async fn unlink(&self, name: &str, replaces: Replaces) -> Result<()> {
        let (name, instance) = (parse_name(name)?, self.borrowed());
        self.call(|core| async move {
            let _saving = core.folder()?.saving.lock().await;
            core.definitions.get(&name).ok_or_else(|| Error::not_found(&name))?;
            core.check_replaces(&name, &replaces, None)?;
            let (folder, file) = core.file_for(&name)?;
            let path = folder.path.join(file);
            if let Some(error) =
                std::fs::remove_file(&path).err().filter(|error| error.kind() != std::io::ErrorKind::NotFound)
            {
                return Err(cannot("delete", &path, &error));
            }
            instance.log_action(EventKind::Saved, &name, format!("deleted the file of `{name}`"));
            folder.rescan().await?;
            if let Some(Origin::File(other)) = core.definitions.get(&name).map(|held| held.origin) {
                let message =
                    format!("deleted {}, but {} defines `{name}` too, and now runs", path.display(), other.display());
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            Ok(())
        })
        .await
    }

    /// Waits until the tasks of a topology that was removed have committed and closed.
    pub(crate) async fn until_closed(&self, name: &str) -> Result<()> {
        let name = parse_name(name)?;
        self.call(|core| async move {
            core.until_removed(&name).await;
            Ok(())
        })
        .await
    }

    /// The topology that `text` would define in the watched folder, whatever other mistakes it has.
    pub(crate) fn name_in(&self, text: &[u8]) -> Result<String> {
        let document = Document::from_bytes("", text)?;
        let variables = self.core.folder.as_ref().map(|folder| folder.variables.clone()).unwrap_or_default();
        Outline::of(&document, &variables).name.map_or_else(|| Ok(document.name()?), |name| Ok(name.to_string()))
    }

    /// The file that a save of `name` would replace, and whether it could.
    pub(crate) fn file_text(&self, name: &str) -> Result<FileText> {
        tokio::task::block_in_place(|| {
            let text = self.core.file_text(&parse_name(name)?)?;
            let refusal = try_writing(&self.core.folder()?.path.join(&text.file)).err();
            Ok(FileText { read_only: refusal.map(|error| error.to_string()), ..text })
        })
    }
}

impl Core {
    fn folder(&self) -> Result<&Folder> {
        self.folder.as_ref().ok_or_else(|| Error::new(ErrorKind::Conflict, "this instance watches no folder"))
    }

    /// The file that defines `name`, or is meant to, or would.
    fn file_for(&self, name: &Name) -> Result<(&Folder, PathBuf)> {
        let folder = self.folder()?;
        let conflict = |message| Err(Error::new(ErrorKind::Conflict, message));
        let file = match self.definitions.get(name).map(|held| held.origin) {
            Some(Origin::File(file)) => file,
            Some(origin) => return conflict(origin.has_taken(name)),
            None => self.definitions.rejected_file_of(name).unwrap_or_else(|| default_file(name)),
        };
        if leaves(&folder.path, &file) {
            return conflict(format!("a link leads {} out of the watched folder; change it there", file.display()));
        }
        // A file that was rejected defines nothing, but is somebody's work all the same.
        let written = self.definitions.rejection_of(&file).and_then(|_| {
            let bytes = reference::read_within(&folder.path, &file).ok()?;
            Outline::of(&Document::from_bytes("", &bytes).ok()?, &folder.variables).name
        });
        match self.definitions.name_in(&file).into_iter().chain(written).find(|other| other != name) {
            Some(other) => conflict(format!("{} exists, and defines `{other}`", file.display())),
            None => Ok((folder, file)),
        }
    }

    /// The definition that `save` gives, with its file and the files that go along.
    fn compile(&self, name: &Name, save: &Save) -> Result<(Topology, PathBuf, Attachments)> {
        let (folder, file) = self.file_for(name)?;
        let mut attachments = Attachments::of(save, &folder.path, &file);
        let topology = folder.compile(&file, &save.text, &attachments.0)?;
        if topology.plan().name() != name {
            let message = format!("the definition is of `{}`, not of `{name}`", topology.name());
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        attachments.keep_used(&topology);
        if !save.replace_files {
            attachments.check_replaces_none(&folder.path)?;
        }
        Ok((topology, file, attachments))
    }

    /// Reads the disk, and not what was last taken in, since the watcher may not have seen a change yet.
    fn file_text(&self, name: &Name) -> Result<FileText> {
        let (folder, file) = self.file_for(name)?;
        let text = match (reference::read_within(&folder.path, &file), self.definitions.get(name)) {
            (Ok(bytes), _) => Some(text_of(&bytes)),
            (Err(cause), _) if cause == reference::MISSING => None,
            // A link out of the folder is not followed here. A save replaces the link, and leaves its target as it is.
            (Err(_), Some(held)) if folder.path.join(&file).is_symlink() => Some(held.topology.document().text.clone()),
            (Err(cause), _) => return Err(Error::new(ErrorKind::Conflict, format!("{}: {cause}", file.display()))),
        };
        Ok(FileText {
            instance: self.context.config.name.clone(),
            file: file.display().to_string(),
            etag: text.as_deref().map(etag_of),
            text,
            rejected: self.definitions.rejection_of(&file),
            read_only: None,
        })
    }

    fn check_replaces(&self, name: &Name, replaces: &Replaces, new: Option<&[u8]>) -> Result<()> {
        match replaces {
            Replaces::Anything => Ok(()),
            _ => Error::unless_expected(name.as_str(), replaces, &[self.file_text(name)?], new),
        }
    }

    /// A warning, if saving `name` would replace a rejected text.
    pub(super) fn overwrite_warning(&self, name: &Name) -> Option<String> {
        let (_, file) = self.file_for(name).ok()?;
        let rejection = self.definitions.rejection_of(&file)?;
        Some(format!("saving replaces an edit of {} that was rejected: {rejection}", file.display()))
    }
}

fn default_file(name: &Name) -> PathBuf {
    PathBuf::from(format!("{name}.yaml"))
}
