//! An instance's state directory, `DATA/state/APP/N`, and how a restart finds its own again.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Error, ErrorKind, Result};
use anabranch_types::{Name, ProcessId};

const VERSION: u32 = 1;
const IDENTITY_FILE: &str = "identity.json";

/// A state directory, which stays locked until this is dropped or the process ends.
pub struct StateDir {
    pub process: ProcessId,
    /// The instance id, or else the host's name and the directory's number.
    pub name: String,
    dir: PathBuf,
    _lock: File,
}

/// The content of `identity.json`: the process id that survives restarts, and the folder that the instance watched.
#[derive(Serialize, Deserialize)]
struct StoredIdentity {
    version: u32,
    process: ProcessId,
    folder: Option<String>,
}

impl StateDir {
    /// Takes the directory of `instance_id`, or else the first unlocked one that was used for `folder`, or a new one.
    pub fn claim(data_dir: &Path, app: &Name, folder: Option<&Path>, instance_id: Option<&str>) -> Result<Self> {
        let root = data_dir.join("state").join(app.as_str());
        let folder = folder.map(|folder| absolute(folder).to_string_lossy().into_owned());
        if let Some(id) = instance_id {
            let dir = root.join(format!("id-{id}"));
            let taken = format!("another process is running as instance `{id}`, in {}", dir.display());
            return Self::try_claim(dir, id.to_owned(), folder, true)?
                .ok_or_else(|| Error::new(ErrorKind::Conflict, taken));
        }
        let entries = fs::read_dir(&root).into_iter().flatten().flatten();
        let mut used: Vec<u32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        used.sort_unstable();
        let host = host_name();
        for number in used.iter().copied().chain((0..).filter(|number| !used.contains(number))) {
            if let Some(state_dir) =
                Self::try_claim(root.join(number.to_string()), format!("{host}-{number}"), folder.clone(), false)?
            {
                return Ok(state_dir);
            }
        }
        unreachable!("there are more numbers than processes")
    }

    fn try_claim(dir: PathBuf, name: String, folder: Option<String>, any_folder: bool) -> Result<Option<Self>> {
        let failed = |error: io::Error| Error::io(format_args!("use the state directory {}", dir.display()), error);
        let path = dir.join(IDENTITY_FILE);
        let is_foreign = |identity: &StoredIdentity| !any_folder && identity.folder != folder;
        // Check before locking too. Otherwise the directory's own instance could start just then, find the directory
        // locked, and take a new one.
        if read_identity(&path)?.is_some_and(|identity| is_foreign(&identity)) {
            return Ok(None);
        }
        fs::create_dir_all(&dir).map_err(failed)?;
        let lock = File::options().create(true).append(true).open(dir.join("lock")).map_err(failed)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(failed(error)),
        }
        let process = match read_identity(&path)? {
            Some(identity) if is_foreign(&identity) => return Ok(None),
            Some(identity) => identity.process,
            None => {
                let identity = StoredIdentity { version: VERSION, process: ProcessId(fastrand::u64(..)), folder };
                replace_file(&path, &serde_json::to_vec(&identity).map_err(io::Error::from).map_err(failed)?, true)
                    .map_err(failed)?;
                identity.process
            }
        };
        Ok(Some(Self { process, name, dir, _lock: lock }))
    }

    pub fn store_dir(&self) -> PathBuf {
        self.dir.join("store")
    }

    pub fn timeline_file(&self) -> PathBuf {
        self.dir.join("timeline.json")
    }

    pub fn definitions_dir(&self) -> PathBuf {
        self.dir.join("definitions")
    }
}

/// None if the file is missing or damaged. The instance then gets a new identity, which costs only a rebalance.
fn read_identity(path: &Path) -> Result<Option<StoredIdentity>> {
    let Ok(json) = serde_json::from_slice::<serde_json::Value>(&fs::read(path).unwrap_or_default()) else {
        return Ok(None);
    };
    match json["version"].as_u64().filter(|version| *version > VERSION.into()) {
        None => Ok(serde_json::from_value(json).ok()),
        Some(found) => Err(Error::new(
            ErrorKind::Io,
            format!("{} has format version {found}, and this release reads version {VERSION}: upgrade", path.display()),
        )),
    }
}

/// Writes beside `path` under a name that watchers ignore, and renames, so that nobody sees half a file.
pub fn replace_file(path: &Path, content: &[u8], is_durable: bool) -> io::Result<()> {
    StagedFile::write(path, content, is_durable)?.rename()
}

/// New content for a file, under a hidden name beside it. It is deleted unless it is renamed.
pub struct StagedFile {
    path: PathBuf,
    temporary: Option<PathBuf>,
}

impl StagedFile {
    pub fn write(path: &Path, content: &[u8], is_durable: bool) -> io::Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let temporary = path.with_file_name(format!(".{name}.{:08x}", fastrand::u32(..)));
        let mut file = File::create_new(&temporary)?;
        let staged = Self { path: path.to_owned(), temporary: Some(temporary) };
        if let Ok(old) = fs::metadata(path) {
            file.set_permissions(old.permissions())?;
        }
        file.write_all(content)?;
        if is_durable {
            file.sync_all()?;
        }
        Ok(staged)
    }

    pub fn rename(mut self) -> io::Result<()> {
        self.temporary.iter().try_for_each(|temporary| fs::rename(temporary, &self.path))?;
        self.temporary = None;
        Ok(())
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        let _ = self.temporary.take().map(fs::remove_file);
    }
}

/// Links are not followed: a deployment may point one at each new release of the folder.
fn absolute(folder: &Path) -> PathBuf {
    std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned()).components().collect()
}

fn host_name() -> String {
    let name = gethostname::gethostname().to_string_lossy().into_owned();
    name.split('.').next().filter(|name| !name.is_empty()).unwrap_or("host").to_owned()
}
