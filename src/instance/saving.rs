//! Changes to the watched folder that a program or a request asks for. They take effect as any edit of a file does.

use std::path::{Path, PathBuf};

use super::definitions::Origin;
use super::folder::Folder;
use super::review::admit;
use super::state_dir::replace_file;
use super::{Core, Error, ErrorKind, Instance, Outcome, Result, parse_name};
use anabranch_coordination::Channel;
use anabranch_engine::definition::reference;
use anabranch_engine::definition::{Document, Outline};
use anabranch_engine::plan::Topology;
use anabranch_types::Name;

impl Instance {
    /// Compiles `text`, YAML or JSON, as the file that defines `name` in the watched folder. Nothing is saved.
    pub async fn check_file(&self, name: &str, text: impl Into<Vec<u8>>) -> Result<Topology> {
        let (name, text) = (parse_name(name)?, text.into());
        self.call(|core| async move {
            let (folder, file) = core.file_for(&name)?;
            tokio::task::block_in_place(|| compile_as(&name, &file, &text, folder))
        })
        .await
    }

    /// Checks `text` and saves it into the watched folder, so that it outlives a restart. It replaces the file that
    /// defines `name`, or makes `NAME.yaml`.
    pub async fn save_file(&self, name: &str, text: impl Into<Vec<u8>>) -> Result<(Topology, Outcome)> {
        self.save_file_via(name, text.into(), Channel::Library).await
    }

    pub(crate) async fn save_file_via(
        &self,
        name: &str,
        text: Vec<u8>,
        channel: Channel,
    ) -> Result<(Topology, Outcome)> {
        let name = parse_name(name)?;
        self.call(|core| async move {
            let saving = core.folder()?.saving.lock().await;
            let (folder, file) = core.file_for(&name)?;
            let topology = tokio::task::block_in_place(|| compile_as(&name, &file, &text, folder))?;
            let old = core.definitions.get(&name).map(|held| held.topology);
            let mut capacity = core.definitions.capacity_for(&core.context, &[&topology]).await;
            admit(&core.context, &mut capacity, old.as_ref(), &topology).await?;
            let path = folder.path.join(&file);
            core.definitions.set_saving(Some((name.clone(), channel)));
            let saved = tokio::task::block_in_place(|| {
                std::fs::create_dir_all(&folder.path).and_then(|()| replace_file(&path, &text, true))
            });
            let taken_in = match saved {
                Ok(()) => folder.rescan().await,
                Err(error) => Err(Error::io(format_args!("save {}", path.display()), error)),
            };
            core.definitions.set_saving(None);
            taken_in?;
            drop(saving);
            match core.definitions.rejection_of(&file) {
                Some(error) => Err(Error::new(ErrorKind::Refused, error)),
                None => core.outcome(old.as_ref(), &topology).await.map(|outcome| (topology, outcome)),
            }
        })
        .await
    }

    /// Deletes the file that defines `name`, and returns when its tasks here have committed and closed.
    pub async fn delete_file(&self, name: &str) -> Result<()> {
        let name = parse_name(name)?;
        self.call(|core| async move {
            let saving = core.folder()?.saving.lock().await;
            core.definitions.get(&name).ok_or_else(|| Error::not_found(&name))?;
            let (folder, file) = core.file_for(&name)?;
            let path = folder.path.join(file);
            if let Some(error) =
                std::fs::remove_file(&path).err().filter(|error| error.kind() != std::io::ErrorKind::NotFound)
            {
                return Err(Error::io(format_args!("delete {}", path.display()), error));
            }
            folder.rescan().await?;
            drop(saving);
            if let Some(Origin::File(other)) = core.definitions.get(&name).map(|held| held.origin) {
                let message =
                    format!("deleted {}, but {} defines `{name}` too, and now runs", path.display(), other.display());
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            core.until_removed(&name).await;
            Ok(())
        })
        .await
    }
}

impl Core {
    fn folder(&self) -> Result<&Folder> {
        self.folder.as_ref().ok_or_else(|| Error::new(ErrorKind::Conflict, "this instance watches no folder"))
    }

    /// The file that defines `name`, or would.
    fn file_for(&self, name: &Name) -> Result<(&Folder, PathBuf)> {
        let folder = self.folder()?;
        let conflict = |message| Err(Error::new(ErrorKind::Conflict, message));
        let file = match self.definitions.get(name).map(|held| held.origin) {
            Some(Origin::File(file)) => file,
            Some(origin) => return conflict(origin.has_taken(name)),
            None => PathBuf::from(format!("{name}.yaml")),
        };
        let path = folder.path.join(&file);
        let real = |path: &Path| std::fs::canonicalize(path).ok();
        if path.parent().and_then(real).zip(real(&folder.path)).is_some_and(|(parent, root)| !parent.starts_with(root))
        {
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

    /// A warning, if saving `name` would replace a rejected text, which the API never shows.
    pub(super) fn overwrite_warning(&self, name: &Name) -> Option<String> {
        let (_, file) = self.file_for(name).ok()?;
        let rejection = self.definitions.rejection_of(&file)?;
        Some(format!("saving replaces an edit of {} that was rejected: {rejection}", file.display()))
    }
}

fn compile_as(name: &Name, file: &Path, text: &[u8], folder: &Folder) -> Result<Topology> {
    let topology = folder.compile(file, text)?;
    if topology.plan().name() != name {
        return Err(Error::new(
            ErrorKind::Invalid,
            format!("the definition is of `{}`, not of `{name}`", topology.name()),
        ));
    }
    Ok(topology)
}
