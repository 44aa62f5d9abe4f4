//! What can go wrong inside a transaction, and the recovery that each case needs.

use std::path::Path;

use rusqlite::{ErrorCode, ffi};

use crate::{LogError, Recovery};

/// The result of work on the database. An error rolls its transaction back.
pub type DbResult<T> = Result<T, DbError>;

/// An error that does not yet name the database's file.
#[derive(Debug, thiserror::Error)]
pub enum DbError {
    /// The request itself was at fault, and the error is complete.
    #[error(transparent)]
    Request(#[from] LogError),
    #[error("{}", describe(.0))]
    Sqlite(#[from] rusqlite::Error),
    /// The write lock did not come free. The text says who has it.
    #[error("{0}")]
    Locked(String),
    /// A `COMMIT` failed when it may already have reached the disk.
    #[error("a commit may or may not have happened: {}", describe(.0))]
    InDoubt(rusqlite::Error),
    #[error("{0}")]
    Io(#[from] std::io::Error),
    /// The file holds something that this release cannot use.
    #[error("{0}")]
    Unreadable(String),
}

impl DbError {
    /// Classifies a failed `COMMIT`. SQLite writes the commit frame last, so after a failed write the transaction has
    /// certainly not committed. After a later failure, such as a failed sync, it may have.
    pub fn of_commit(error: rusqlite::Error) -> Self {
        match error.sqlite_extended_error_code() {
            Some(ffi::SQLITE_FULL | ffi::SQLITE_IOERR_WRITE | ffi::SQLITE_BUSY) => Self::Sqlite(error),
            _ => Self::InDoubt(error),
        }
    }

    pub fn is_busy(&self) -> bool {
        matches!(self, Self::Locked(_)) || matches!(self, Self::Sqlite(error) if is_busy(error))
    }

    /// Converts to the caller's error, which names the database at `path` and says how to recover.
    pub fn at(self, path: &Path) -> LogError {
        let recovery = match self {
            Self::Request(error) => return error,
            Self::Sqlite(ref error) if is_busy(error) || is_short_of_resources(error) => Recovery::Retry,
            Self::Io(ref error) if error.kind() == std::io::ErrorKind::StorageFull => Recovery::Retry,
            Self::Locked(_) => Recovery::Retry,
            Self::InDoubt(_) => Recovery::Unknown,
            Self::Sqlite(_) | Self::Io(_) | Self::Unreadable(_) => Recovery::Refused,
        };
        LogError::new(recovery, format!("the embedded log `{}`: {self}", path.display()))
    }
}

pub fn is_busy(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseBusy | ErrorCode::FileLockingProtocolFailed))
}

fn is_short_of_resources(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure | ErrorCode::OutOfMemory))
}

fn describe(error: &rusqlite::Error) -> String {
    match error.sqlite_extended_error_code() {
        Some(ffi::SQLITE_FULL) => "the disk is full".into(),
        Some(ffi::SQLITE_IOERR_WRITE | ffi::SQLITE_IOERR_SHMSIZE | ffi::SQLITE_IOERR_FSYNC) => {
            "a write failed: the disk is full, over a quota or size limit, or faulty".into()
        }
        _ if is_busy(error) => "another process has kept it locked; that process may be suspended".into(),
        _ => error.to_string(),
    }
}
