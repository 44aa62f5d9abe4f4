//! Opens connections, and creates, checks or upgrades the database's format.

use std::path::Path;
use std::time::{Duration, Instant};

use rusqlite::{Connection, OpenFlags, TransactionBehavior};

use super::fault::{Fault, Outcome};

/// Covers the tables, and the encodings of a group's state and of a change's subjects.
pub const FORMAT_VERSION: i32 = 2;
/// Version 1 deleted all events after 7 days. Its topics get no retention, and so keep theirs.
const UPGRADE_FROM_1: &str = "ALTER TABLE partitions ADD COLUMN retention INTEGER";
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"ANAB");

/// Larger pages move big batches faster, and make small commits write more.
const PAGE_BYTES: i32 = 8192;
/// More than the module has statements, so that none is compiled twice.
const CACHED_STATEMENTS: usize = 64;
/// Readers wait only while another process creates, recovers or closes the database.
const OPEN_PATIENCE: Duration = Duration::from_secs(30);
const OPEN_RETRY: Duration = Duration::from_millis(5);
/// Long enough for other processes of this release, which start at the same time, to get out of the way.
const UPGRADE_PATIENCE: Duration = Duration::from_secs(3);

/// A connection to a database that [`open`] has checked.
pub fn connect(path: &Path) -> Outcome<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    // SQLite would take a relative path that starts with `file:` for a URI.
    let connection = Connection::open_with_flags(std::path::absolute(path)?, flags)?;
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    connection.busy_timeout(OPEN_PATIENCE)?;
    // A plain fsync on macOS does not reach the disk, and any connection may run the closing checkpoint.
    connection.execute_batch("PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY")?;
    Ok(connection)
}

/// Connects, and creates or upgrades the database unless another process gets there first.
pub fn open(path: &Path) -> Outcome<Connection> {
    let connection = open_any_version(path)?;
    if check(&connection)? == Some(FORMAT_VERSION) {
        return Ok(connection);
    }
    drop(connection);
    upgrade(path)?;
    open_any_version(path)
}

fn open_any_version(path: &Path) -> Outcome<Connection> {
    let deadline = Instant::now() + OPEN_PATIENCE;
    let mut connection = connect(path)?;
    loop {
        // When two processes switch to WAL at once, SQLite fails one of them instead of letting it wait.
        match prepare(&mut connection, fastrand::i64(..)) {
            Err(fault) if fault.is_busy() && Instant::now() < deadline => std::thread::sleep(OPEN_RETRY),
            outcome => return outcome.map(|()| connection),
        }
    }
}

/// Upgrades a database of version 1, unless it is in use: the release that wrote it would go on deleting events, and
/// could not open it again.
fn upgrade(path: &Path) -> Outcome<()> {
    let deadline = Instant::now() + UPGRADE_PATIENCE;
    while check(&connect(path)?)? == Some(1) {
        match upgrade_alone(connect(path)?) {
            Err(fault) if fault.is_busy() && Instant::now() < deadline => {
                std::thread::sleep(OPEN_RETRY * fastrand::u32(1..10));
            }
            Err(fault) if fault.is_busy() => {
                return Err(Fault::Unreadable(format!(
                    "another process has it open, so it cannot be upgraded to format version {FORMAT_VERSION}; stop \
                     every process of the earlier release first"
                )));
            }
            outcome => return outcome,
        }
    }
    Ok(())
}

/// Each open connection to a database in WAL mode has a shared lock on it, so any other makes this one busy.
fn upgrade_alone(mut connection: Connection) -> Outcome<()> {
    connection.busy_timeout(Duration::ZERO)?;
    connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Exclusive)?;
    if check(&transaction)? == Some(1) {
        transaction.execute_batch(UPGRADE_FROM_1)?;
        transaction.pragma_update(None, "user_version", FORMAT_VERSION)?;
    }
    Ok(transaction.commit()?)
}

pub fn open_in_memory() -> Outcome<Connection> {
    let mut connection = Connection::open_in_memory()?;
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    prepare(&mut connection, 1)?;
    Ok(connection)
}

/// Writes nothing to a database that exists, so that it opens on a full disk and a refused one stays as it is.
fn prepare(connection: &mut Connection, log_id: i64) -> Outcome<()> {
    let version = check(connection)?;
    connection.execute_batch(&format!("PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = WAL"))?;
    if version.is_some() {
        return Ok(());
    }
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Another process may have got the lock first.
    if check(&transaction)?.is_none() {
        transaction.execute_batch(include_str!("schema.sql"))?;
        transaction.execute("INSERT INTO log VALUES (?)", [log_id])?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", FORMAT_VERSION)?;
    }
    Ok(transaction.commit()?)
}

/// The database's format version, or `None` if it has no tables yet.
fn check(connection: &Connection) -> Outcome<Option<i32>> {
    let found: (i32, i32, i64) = connection.query_row(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| row.try_into(),
    )?;
    match found {
        (0, 0, 0) => Ok(None),
        (APPLICATION_ID, version @ 1..=FORMAT_VERSION, _) => Ok(Some(version)),
        (APPLICATION_ID, version, _) if version > FORMAT_VERSION => Err(Fault::Unreadable(format!(
            "it has format version {version}, and this release reads version {FORMAT_VERSION}; use a newer anabranch"
        ))),
        _ => Err(Fault::Unreadable("it is another program's database; use another data directory".into())),
    }
}
