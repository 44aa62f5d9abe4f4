//! Keeps a suspended process (Ctrl-Z) from blocking the others.
//!
//! A process that is suspended while it holds SQLite's one write lock stops all writers. So a process can delay its own
//! suspension until it has no transaction open. `SIGSTOP` cannot be delayed; for that case, the other processes report
//! which process they are waiting for.

use std::path::Path;

use parking_lot::{RwLock, RwLockReadGuard};

/// The byte of the `-shm` file that SQLite locks in order to write, as its WAL format lays down.
#[cfg(target_os = "linux")]
const WRITE_LOCK_BYTE: u64 = 120;

/// Transactions share this lock, and a suspension takes it exclusively. It is global because a signal stops the whole
/// process.
static IN_USE: RwLock<()> = RwLock::new(());

/// Delays a suspension while it is held, which is throughout each transaction. Reads hold one too, because a read that
/// never ends lets the write-ahead log grow without bound. A thread must not hold two at once.
pub struct SuspendGuard(RwLockReadGuard<'static, ()>);

impl SuspendGuard {
    pub fn begin() -> Self {
        Self(IN_USE.read())
    }

    /// Whether the process is waiting to be suspended.
    pub fn should_pause(&self) -> bool {
        IN_USE.is_locked_exclusive()
    }

    /// Lets the waiting suspension happen. Call it only between transactions.
    pub fn pause(&mut self) {
        RwLockReadGuard::bump(&mut self.0);
    }
}

/// Runs `action` once no embedded log in this process has a transaction open. None begins until it returns.
pub fn between_transactions<T>(action: impl FnOnce() -> T) -> T {
    let _alone = IN_USE.write();
    action()
}

/// Says who has the write lock of the database whose `-shm` file is `index`, and what to do about it.
pub fn describe_holder(index: &Path) -> String {
    let Some(id) = holder(index) else {
        return "another process has kept it locked; that process may be suspended".to_owned();
    };
    // The name only: the arguments may hold secrets.
    let stat = std::fs::read_to_string(format!("/proc/{id}/stat")).unwrap_or_default();
    let name_and_rest = stat.split_once('(').and_then(|(_, rest)| rest.rsplit_once(") "));
    match name_and_rest {
        Some((name, rest)) if rest.starts_with(['T', 't']) => {
            format!(
                "process {id} ({name}) has it locked, and is suspended; resume it with `kill -CONT {id}`, or end it"
            )
        }
        Some((name, _)) => format!("process {id} ({name}) has kept it locked"),
        None => format!("process {id} has kept it locked"),
    }
}

/// The id of the process that holds the write lock. This never opens the file, because closing it again would release
/// this process's own locks on it.
#[cfg(target_os = "linux")]
fn holder(index: &Path) -> Option<u32> {
    use std::os::unix::fs::MetadataExt;
    let inode = format!(":{}", std::fs::metadata(index).ok()?.ino());
    for line in std::fs::read_to_string("/proc/locks").ok()?.lines() {
        if let [_, _, _, "WRITE", id, file, first, last] = line.split_whitespace().collect::<Vec<_>>()[..]
            && file.ends_with(&inode)
            && (first.parse().unwrap_or(u64::MAX)..=last.parse().unwrap_or(u64::MAX)).contains(&WRITE_LOCK_BYTE)
        {
            return id.parse().ok().filter(|id| *id != 0);
        }
    }
    None
}

#[cfg(not(target_os = "linux"))]
fn holder(_index: &Path) -> Option<u32> {
    None
}
