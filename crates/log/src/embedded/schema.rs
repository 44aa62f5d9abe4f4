//! Opens connections, and creates, checks or upgrades the database's format.

use std::path::Path;
use std::time::{Duration, Instant};

use rusqlite::{Connection, OpenFlags, TransactionBehavior};

use super::db_error::{DbError, DbResult};

/// Covers the tables, and the encodings of a group's state and of the `changes` table's watch keys.
pub const FORMAT_VERSION: i32 = 2;
/// Version 1 deleted all events after 7 days. An upgraded topic has no retention, and so keeps its events.
const UPGRADE_FROM_1: &str = "ALTER TABLE partitions ADD COLUMN retention INTEGER";
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"ANAB");

/// Larger pages move big batches faster, and make small commits write more.
const PAGE_BYTES: i32 = 8192;
/// More than the module has statements, so that none is compiled twice.
const CACHED_STATEMENTS: usize = 64;
/// Readers wait only while another process creates, recovers or closes the database.
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
const OPEN_RETRY: Duration = Duration::from_millis(5);

/// A connection to a database that [`open`] has checked.
pub fn connect(path: &Path) -> DbResult<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    // SQLite would take a relative path that starts with `file:` for a URI.
    let connection = Connection::open_with_flags(std::path::absolute(path)?, flags)?;
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    connection.busy_timeout(OPEN_TIMEOUT)?;
    // A plain fsync on macOS does not reach the disk, and any connection may run the closing checkpoint.
    connection.execute_batch("PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY")?;
    Ok(connection)
}

/// Connects, and creates or upgrades the database unless another process gets there first.
pub fn open(path: &Path) -> DbResult<Connection> {
    let mut connection = open_any_version(path)?;
    if check(&connection)? == Some(FORMAT_VERSION) {
        return Ok(connection);
    }
    add_retention(&mut connection)?;
    drop(connection);
    match raise_version(connect(path)?) {
        // Another process has the log open, and may be of the earlier release. A later open tries again.
        Err(db_error) if db_error.is_busy() => {}
        outcome => outcome?,
    }
    open_any_version(path)
}

/// Gives a database of version 1 the tables of version 2. The earlier release passes over the new column, so it can go
/// on using the database during a rolling upgrade.
fn add_retention(connection: &mut Connection) -> DbResult<()> {
    let is_missing = |db: &Connection| {
        let query = "SELECT count(*) = 0 FROM pragma_table_info('partitions') WHERE name = 'retention'";
        db.query_row(query, [], |row| row.get::<_, bool>(0))
    };
    if is_missing(connection)? {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // Another process may have got the lock first.
        if is_missing(&transaction)? {
            transaction.execute_batch(UPGRADE_FROM_1)?;
        }
        transaction.commit()?;
    }
    Ok(())
}

/// Shuts the earlier release out, because it would go on deleting events after 7 days. Every open connection in WAL
/// mode holds a shared lock, so this fails as busy if any other connection is open.
fn raise_version(mut connection: Connection) -> DbResult<()> {
    connection.busy_timeout(Duration::ZERO)?;
    connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Exclusive)?;
    if check(&transaction)? == Some(1) {
        transaction.pragma_update(None, "user_version", FORMAT_VERSION)?;
    }
    Ok(transaction.commit()?)
}

fn open_any_version(path: &Path) -> DbResult<Connection> {
    let deadline = Instant::now() + OPEN_TIMEOUT;
    let mut connection = connect(path)?;
    loop {
        // When two processes switch to WAL at once, SQLite fails one of them instead of letting it wait.
        match prepare(&mut connection, fastrand::i64(..)) {
            Err(db_error) if db_error.is_busy() && Instant::now() < deadline => std::thread::sleep(OPEN_RETRY),
            outcome => return outcome.map(|()| connection),
        }
    }
}

pub fn open_in_memory() -> DbResult<Connection> {
    let mut connection = Connection::open_in_memory()?;
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    prepare(&mut connection, 1)?;
    Ok(connection)
}

/// Creates the tables if there are none. It writes nothing to an existing database, so that one opens on a full disk,
/// and one that is refused stays as it is.
fn prepare(connection: &mut Connection, log_id: i64) -> DbResult<()> {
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
fn check(connection: &Connection) -> DbResult<Option<i32>> {
    let found: (i32, i32, i64) = connection.query_row(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| row.try_into(),
    )?;
    match found {
        (0, 0, 0) => Ok(None),
        (APPLICATION_ID, version @ 1..=FORMAT_VERSION, _) => Ok(Some(version)),
        (APPLICATION_ID, version, _) if version > FORMAT_VERSION => Err(DbError::Unreadable(format!(
            "it has format version {version}, and this release reads version {FORMAT_VERSION}; use a newer anabranch"
        ))),
        _ => Err(DbError::Unreadable("it is another program's database; use another data directory".into())),
    }
}
