//! The numbered files of one store, in a directory or in memory, and a cache of their pages.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::page::{self, Place};
use crate::state::StateError;

pub const FORMAT_VERSION: u32 = 1;
const VERSION_FILE: &str = "format-version";
const RUNS_DIR: &str = "runs";
const MAX_OPEN_FILES: usize = 96;
/// A smaller file is not worth a descriptor, since its few pages are soon cached.
const SMALL_FILE_BYTES: u64 = 32 << 10;
const IN_MEMORY_CACHE_BYTES: usize = 4 << 20;
const USUAL_PAGE_BYTES: usize = 4 << 10;
const PAGE_OVERHEAD_BYTES: usize = 512;
/// `EIO`, which has no `ErrorKind`.
const BAD_SECTOR: i32 = 5;
/// Freeing a larger file takes longer than a worker should wait.
const SLOW_TO_FREE_BYTES: u64 = 16 << 20;

/// A file's name. A new file has a higher one than any that exists, or that this process has used.
pub type Number = u64;

pub struct Files {
    medium: Medium,
    next: AtomicU64,
    is_closed: AtomicBool,
    /// Apart from the blocks, which would crowd them out though each saves more.
    guides: Pages,
    blocks: Pages,
}

enum Medium {
    Directory { runs: PathBuf, lock: File, handles: Cache<Number, Arc<File>> },
    Memory(Mutex<BTreeMap<Number, Vec<u8>>>),
}

/// Where a page is kept once it has been read.
#[derive(Clone, Copy)]
pub enum Keep {
    AsGuide,
    AsBlock,
    Nowhere,
}

type Pages = Cache<(Number, u64), Bytes, BySize>;

#[derive(Clone)]
struct BySize;

impl Weighter<(Number, u64), Bytes> for BySize {
    fn weight(&self, _: &(Number, u64), page: &Bytes) -> u64 {
        (page.len() + PAGE_OVERHEAD_BYTES) as u64
    }
}

/// Tells files that are damaged from a disk that refuses, where wiping would not help.
pub fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof | ErrorKind::NotFound)
}

pub fn damage(file: Number) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("{RUNS_DIR}/{file} is incomplete or damaged"))
}

impl Files {
    /// Takes `dir` for this process. What is there is deleted unless it says which version it is.
    pub fn open(dir: &Path, cache_bytes: usize) -> Result<Self, StateError> {
        let refused = |error: io::Error| StateError::Disk { action: "open", dir: dir.into(), cause: error.to_string() };
        let (runs, version_file) = (dir.join(RUNS_DIR), dir.join(VERSION_FILE));
        fs::create_dir_all(dir).map_err(refused)?;
        let lock = File::options().create(true).append(true).open(&version_file).map_err(refused)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => refused(io::Error::other("another process is using it")),
            TryLockError::Error(error) => refused(error),
        })?;
        match String::from_utf8_lossy(&fs::read(&version_file).map_err(refused)?).trim().parse() {
            Ok(FORMAT_VERSION) => {}
            Ok(found) if found > FORMAT_VERSION => return Err(StateError::Newer { dir: dir.into(), found }),
            _ => {
                gone(fs::remove_dir_all(&runs)).map_err(refused)?;
                fs::write(&version_file, format!("{FORMAT_VERSION}\n")).map_err(refused)?;
            }
        }
        fs::create_dir_all(&runs).map_err(refused)?;
        let files = Self::on(Medium::Directory { runs, lock, handles: Cache::new(MAX_OPEN_FILES) }, cache_bytes);
        let last = files.list().map_err(refused)?.into_iter().max();
        files.next.store(last.map_or(0, |last| last.saturating_add(1)), Ordering::Relaxed);
        Ok(files)
    }

    pub fn in_memory() -> Self {
        Self::on(Medium::Memory(Mutex::default()), IN_MEMORY_CACHE_BYTES)
    }

    fn on(medium: Medium, cache_bytes: usize) -> Self {
        let cache = |bytes: usize| Cache::with_weighter(bytes / USUAL_PAGE_BYTES + 1, bytes as u64, BySize);
        let (guides, blocks) = (cache(cache_bytes / 8 * 7), cache(cache_bytes / 8));
        Self { medium, next: AtomicU64::new(0), is_closed: AtomicBool::new(false), guides, blocks }
    }

    pub fn list(&self) -> io::Result<Vec<Number>> {
        match self.medium()? {
            Medium::Directory { runs, .. } => {
                let names = fs::read_dir(runs)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
                Ok(names.iter().filter_map(|name| name.to_str()?.parse().ok()).collect())
            }
            Medium::Memory(files) => Ok(files.lock().keys().copied().collect()),
        }
    }

    pub fn create(&self) -> io::Result<Number> {
        let file = self.next.fetch_add(1, Ordering::Relaxed);
        match self.medium()? {
            Medium::Directory { runs, handles, .. } => {
                // Somebody may have deleted it.
                fs::create_dir_all(runs)?;
                handles.insert(file, Arc::new(options().create_new(true).open(runs.join(file.to_string()))?));
            }
            Medium::Memory(files) => drop(files.lock().insert(file, Vec::new())),
        }
        Ok(file)
    }

    pub fn append(&self, file: Number, bytes: &[u8]) -> io::Result<()> {
        self.with(file, true, |mut file| file.write_all(bytes), |all| all.write_all(bytes))
    }

    pub fn sync(&self, file: Number) -> io::Result<()> {
        self.with(file, true, File::sync_data, |_| Ok(()))
    }

    /// Makes the names of new files survive a power loss.
    pub fn sync_names(&self) -> io::Result<()> {
        if let Medium::Directory { runs, .. } = self.medium()? { File::open(runs)?.sync_all() } else { Ok(()) }
    }

    pub fn len(&self, file: Number) -> io::Result<u64> {
        self.with(file, false, |file| Ok(file.metadata()?.len()), |all| Ok(all.len() as u64))
    }

    /// The content of a page, once its checksum is found right.
    pub fn page(&self, file: Number, place: Place, keep: Keep) -> io::Result<Bytes> {
        let cache = match keep {
            Keep::AsGuide => Some(&self.guides),
            Keep::AsBlock => Some(&self.blocks),
            Keep::Nowhere => None,
        };
        if let Some(page) = cache.and_then(|cache| cache.get(&(file, place.at))) {
            return Ok(page);
        }
        let read = |file: &File| {
            let mut bytes = vec![0; place.len as usize];
            file.read_exact_at(&mut bytes, place.at).map(|()| bytes)
        };
        let copy = |all: &mut Vec<u8>| Ok(all.get(place.at as usize..place.end() as usize).unwrap_or(&[]).to_vec());
        let is_lost = |error: &io::Error| is_damage(error) || error.raw_os_error() == Some(BAD_SECTOR);
        let read = self
            .with(file, place.at >= SMALL_FILE_BYTES, read, copy)
            .map_err(|error| if is_lost(&error) { damage(file) } else { error })?;
        let page = page::verify(read.into()).ok_or_else(|| damage(file))?;
        cache.inspect(|cache| cache.insert((file, place.at), page.clone()));
        Ok(page)
    }

    /// Closes it until it is used again.
    pub fn rest(&self, file: Number) {
        if let Medium::Directory { handles, .. } = &self.medium {
            handles.remove(&file);
        }
    }

    pub fn forget_guide(&self, file: Number, place: Place) {
        self.guides.remove(&(file, place.at));
    }

    pub fn remove(&self, file: Number) -> io::Result<()> {
        match self.medium()? {
            Medium::Directory { runs, handles, .. } => {
                // A file is freed when its last handle closes.
                let path = runs.join(file.to_string());
                let last = File::open(&path).ok();
                gone(fs::remove_file(path))?;
                handles.remove(&file);
                if let Some(last) = last.filter(|last| last.metadata().is_ok_and(|is| is.len() > SLOW_TO_FREE_BYTES)) {
                    drop(std::thread::Builder::new().spawn(move || drop(last)));
                }
            }
            Medium::Memory(files) => drop(files.lock().remove(&file)),
        }
        Ok(())
    }

    pub fn refuse_use(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    pub fn unlock(&self) {
        if let Medium::Directory { lock, handles, .. } = &self.medium {
            handles.clear();
            // At worst it ends with the process.
            let _ = lock.unlock();
        }
    }

    fn medium(&self) -> io::Result<&Medium> {
        if self.is_closed() { Err(io::Error::other("it has been closed")) } else { Ok(&self.medium) }
    }

    fn with<T>(
        &self,
        file: Number,
        stays_open: bool,
        on_disk: impl FnOnce(&File) -> io::Result<T>,
        in_memory: impl FnOnce(&mut Vec<u8>) -> io::Result<T>,
    ) -> io::Result<T> {
        match self.medium()? {
            Medium::Directory { runs, handles, .. } => {
                let open = || options().open(runs.join(file.to_string())).map(Arc::new);
                let handle = match stays_open {
                    true => handles.get_or_insert_with(&file, open)?,
                    false => handles.get(&file).map_or_else(open, Ok)?,
                };
                on_disk(&handle)
            }
            Medium::Memory(files) => in_memory(files.lock().get_mut(&file).ok_or_else(|| damage(file))?),
        }
    }
}

fn options() -> fs::OpenOptions {
    File::options().read(true).append(true).to_owned()
}

fn gone(removal: io::Result<()>) -> io::Result<()> {
    removal.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
