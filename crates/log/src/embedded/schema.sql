-- Times are wall-clock milliseconds. An id marked AUTOINCREMENT is never used twice.

-- One row. It makes this log's topic ids differ from those of a log that was deleted.
CREATE TABLE log (id INTEGER NOT NULL) STRICT;

CREATE TABLE topics (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    folded_name TEXT NOT NULL UNIQUE, -- with `_` for `.`
    partitions INTEGER NOT NULL
) STRICT;

CREATE TABLE partitions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    topic TEXT, -- NULL once the topic is deleted, until its batches are gone too
    number INTEGER NOT NULL,
    topic_id BLOB NOT NULL,
    kind TEXT NOT NULL,
    start_offset INTEGER NOT NULL DEFAULT 0,
    end_offset INTEGER NOT NULL DEFAULT 0,
    clean_offset INTEGER NOT NULL DEFAULT 0, -- no key comes twice before it
    clean_bytes INTEGER NOT NULL DEFAULT 0,
    dirty_bytes INTEGER NOT NULL DEFAULT 0,
    due_at INTEGER, -- when there is next something to clean up
    leased_until INTEGER NOT NULL DEFAULT 0, -- one process is cleaning it up until then
    retention INTEGER, -- the age at which a batch is deleted, or NULL for never
    UNIQUE (topic, number)
) STRICT;
CREATE INDEX partitions_by_due_at ON partitions (due_at) WHERE due_at IS NOT NULL;

-- Committed batches. Their bytes are kept apart, so that a large transaction can write those beforehand.
CREATE TABLE batches (
    partition INTEGER NOT NULL,
    next_offset INTEGER NOT NULL,
    base_offset INTEGER NOT NULL,
    max_timestamp INTEGER NOT NULL,
    written_at INTEGER NOT NULL,
    tombstones_until INTEGER, -- set by the first compaction that finds one here
    bytes INTEGER NOT NULL,
    body INTEGER NOT NULL,
    PRIMARY KEY (partition, next_offset)
) STRICT, WITHOUT ROWID;

CREATE TABLE bodies (id INTEGER PRIMARY KEY, header BLOB NOT NULL, records BLOB NOT NULL) STRICT;

-- A writer without a row is fenced.
CREATE TABLE writers (
    epoch INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    staging INTEGER, -- the serial number of its open transaction, if that has staged bodies
    expires_at INTEGER NOT NULL
) STRICT;

-- Bodies that are not committed. They are garbage unless their writer is still staging that transaction.
CREATE TABLE staged (
    epoch INTEGER NOT NULL,
    serial INTEGER NOT NULL,
    body INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    PRIMARY KEY (epoch, serial, body)
) STRICT, WITHOUT ROWID;

CREATE TABLE groups (name TEXT PRIMARY KEY, state BLOB NOT NULL) STRICT, WITHOUT ROWID;

-- Kept apart from the state, which every heartbeat rewrites.
CREATE TABLE group_messages (
    group_name TEXT NOT NULL,
    generation INTEGER NOT NULL,
    member TEXT NOT NULL,
    subscription BLOB NOT NULL,
    assignment BLOB NOT NULL DEFAULT x'',
    UNIQUE (group_name, generation, member)
) STRICT;

-- What the latest transactions changed, so that other processes know whom to wake.
CREATE TABLE changes (serial INTEGER PRIMARY KEY, origin INTEGER NOT NULL, subjects BLOB NOT NULL) STRICT;
