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

use super::page::{self, PageExtent};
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

/// A file's name. A new file gets a higher number than any file that exists, or that this process has used.
pub type FileNumber = u64;

/// The files of all the store's SSTables. Every page that is read has its checksum verified.
pub struct Files {
    backend: Backend,
    next: AtomicU64,
    is_closed: AtomicBool,
    /// Index pages have their own cache. Each saves more reads than a data block, but the blocks would crowd them out.
    index_pages: Pages,
    blocks: Pages,
}

enum Backend {
    Directory { runs_dir: PathBuf, lock: File, handles: Cache<FileNumber, Arc<File>> },
    Memory(Mutex<BTreeMap<FileNumber, Vec<u8>>>),
}

/// Which cache a page goes into once it has been read.
#[derive(Clone, Copy)]
pub enum CacheAs {
    Index,
    Block,
    Uncached,
}

type Pages = Cache<(FileNumber, u64), Bytes, BySize>;

#[derive(Clone)]
struct BySize;

impl Weighter<(FileNumber, u64), Bytes> for BySize {
    fn weight(&self, _: &(FileNumber, u64), page: &Bytes) -> u64 {
        (page.len() + PAGE_OVERHEAD_BYTES) as u64
    }
}

/// Whether `error` means damaged files, which a wipe and a restore can cure, rather than a disk that refuses I/O.
pub fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof | ErrorKind::NotFound)
}

pub fn damage(file: FileNumber) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("{RUNS_DIR}/{file} is incomplete or damaged"))
}

impl Files {
    /// Locks `dir` for this process. The SSTables there are deleted unless the directory has a valid format version.
    pub fn open(dir: &Path, cache_bytes: usize) -> Result<Self, StateError> {
        let refused = |error: io::Error| StateError::Disk { action: "open", dir: dir.into(), cause: error.to_string() };
        let (runs_dir, version_file) = (dir.join(RUNS_DIR), dir.join(VERSION_FILE));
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
                ignore_not_found(fs::remove_dir_all(&runs_dir)).map_err(refused)?;
                fs::write(&version_file, format!("{FORMAT_VERSION}\n")).map_err(refused)?;
            }
        }
        fs::create_dir_all(&runs_dir).map_err(refused)?;
        let files = Self::on(Backend::Directory { runs_dir, lock, handles: Cache::new(MAX_OPEN_FILES) }, cache_bytes);
        let last = files.list().map_err(refused)?.into_iter().max();
        files.next.store(last.map_or(0, |last| last.saturating_add(1)), Ordering::Relaxed);
        Ok(files)
    }

    pub fn in_memory() -> Self {
        Self::on(Backend::Memory(Mutex::default()), IN_MEMORY_CACHE_BYTES)
    }

    fn on(backend: Backend, cache_bytes: usize) -> Self {
        let cache = |bytes: usize| Cache::with_weighter(bytes / USUAL_PAGE_BYTES + 1, bytes as u64, BySize);
        let (index_pages, blocks) = (cache(cache_bytes / 8 * 7), cache(cache_bytes / 8));
        Self { backend, next: AtomicU64::new(0), is_closed: AtomicBool::new(false), index_pages, blocks }
    }

    pub fn list(&self) -> io::Result<Vec<FileNumber>> {
        match self.backend()? {
            Backend::Directory { runs_dir, .. } => {
                let names =
                    fs::read_dir(runs_dir)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
                Ok(names.iter().filter_map(|name| name.to_str()?.parse().ok()).collect())
            }
            Backend::Memory(files) => Ok(files.lock().keys().copied().collect()),
        }
    }

    pub fn create(&self) -> io::Result<FileNumber> {
        let file = self.next.fetch_add(1, Ordering::Relaxed);
        match self.backend()? {
            Backend::Directory { runs_dir, handles, .. } => {
                // Somebody may have deleted the directory.
                fs::create_dir_all(runs_dir)?;
                handles.insert(file, Arc::new(options().create_new(true).open(runs_dir.join(file.to_string()))?));
            }
            Backend::Memory(files) => drop(files.lock().insert(file, Vec::new())),
        }
        Ok(file)
    }

    pub fn append(&self, file: FileNumber, bytes: &[u8]) -> io::Result<()> {
        self.with(file, true, |mut file| file.write_all(bytes), |all| all.write_all(bytes))
    }

    pub fn sync(&self, file: FileNumber) -> io::Result<()> {
        self.with(file, true, File::sync_data, |_| Ok(()))
    }

    /// Makes the names of new files survive a power loss.
    pub fn sync_names(&self) -> io::Result<()> {
        if let Backend::Directory { runs_dir, .. } = self.backend()? {
            File::open(runs_dir)?.sync_all()
        } else {
            Ok(())
        }
    }

    pub fn len(&self, file: FileNumber) -> io::Result<u64> {
        self.with(file, false, |file| Ok(file.metadata()?.len()), |all| Ok(all.len() as u64))
    }

    /// The content of a page, after its checksum has been verified.
    pub fn page(&self, file: FileNumber, extent: PageExtent, cache_as: CacheAs) -> io::Result<Bytes> {
        let cache = match cache_as {
            CacheAs::Index => Some(&self.index_pages),
            CacheAs::Block => Some(&self.blocks),
            CacheAs::Uncached => None,
        };
        if let Some(page) = cache.and_then(|cache| cache.get(&(file, extent.at))) {
            return Ok(page);
        }
        let read = |file: &File| {
            let mut bytes = vec![0; extent.len as usize];
            file.read_exact_at(&mut bytes, extent.at).map(|()| bytes)
        };
        let copy = |all: &mut Vec<u8>| Ok(all.get(extent.at as usize..extent.end() as usize).unwrap_or(&[]).to_vec());
        let is_lost = |error: &io::Error| is_damage(error) || error.raw_os_error() == Some(BAD_SECTOR);
        let read = self
            .with(file, extent.at >= SMALL_FILE_BYTES, read, copy)
            .map_err(|error| if is_lost(&error) { damage(file) } else { error })?;
        let page = page::verify(read.into()).ok_or_else(|| damage(file))?;
        cache.inspect(|cache| cache.insert((file, extent.at), page.clone()));
        Ok(page)
    }

    /// Closes the file's handle. The next use opens it again.
    pub fn close_handle(&self, file: FileNumber) {
        if let Backend::Directory { handles, .. } = &self.backend {
            handles.remove(&file);
        }
    }

    pub fn evict_index(&self, file: FileNumber, extent: PageExtent) {
        self.index_pages.remove(&(file, extent.at));
    }

    pub fn remove(&self, file: FileNumber) -> io::Result<()> {
        match self.backend()? {
            Backend::Directory { runs_dir, handles, .. } => {
                // The system frees a file when its last handle closes. Keep one open, so that a large file can be freed
                // on another thread.
                let path = runs_dir.join(file.to_string());
                let last = File::open(&path).ok();
                ignore_not_found(fs::remove_file(path))?;
                handles.remove(&file);
                if let Some(last) = last.filter(|last| last.metadata().is_ok_and(|is| is.len() > SLOW_TO_FREE_BYTES)) {
                    drop(std::thread::Builder::new().spawn(move || drop(last)));
                }
            }
            Backend::Memory(files) => drop(files.lock().remove(&file)),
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
        if let Backend::Directory { lock, handles, .. } = &self.backend {
            handles.clear();
            // If this fails, the lock is released when the process ends.
            let _ = lock.unlock();
        }
    }

    fn backend(&self) -> io::Result<&Backend> {
        if self.is_closed() { Err(io::Error::other("it has been closed")) } else { Ok(&self.backend) }
    }

    fn with<T>(
        &self,
        file: FileNumber,
        stays_open: bool,
        on_disk: impl FnOnce(&File) -> io::Result<T>,
        in_memory: impl FnOnce(&mut Vec<u8>) -> io::Result<T>,
    ) -> io::Result<T> {
        match self.backend()? {
            Backend::Directory { runs_dir, handles, .. } => {
                let open = || options().open(runs_dir.join(file.to_string())).map(Arc::new);
                let handle = match stays_open {
                    true => handles.get_or_insert_with(&file, open)?,
                    false => handles.get(&file).map_or_else(open, Ok)?,
                };
                on_disk(&handle)
            }
            Backend::Memory(files) => in_memory(files.lock().get_mut(&file).ok_or_else(|| damage(file))?),
        }
    }
}

fn options() -> fs::OpenOptions {
    File::options().read(true).append(true).to_owned()
}

fn ignore_not_found(removal: io::Result<()>) -> io::Result<()> {
    removal.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
