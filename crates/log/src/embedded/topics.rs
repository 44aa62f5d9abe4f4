//! Creates, describes, changes and deletes topics.

use rusqlite::Connection;

use super::db_error::DbResult;
use super::policy::{Policy, kind_name};
use super::sql::Sql;
use super::transaction::Tx;
use super::wake::WatchKey;
use crate::{LogError, Recovery, TopicKind, TopicSpec};
use anabranch_types::{Partition, RecordRules, Retention, Topic, TopicId, TopicInfo};

/// Room for a value of 16 MiB with its key and headers.
pub const MAX_BATCH_BYTES: usize = 17 << 20;
const MAX_PARTITIONS: u32 = 10_000;

pub fn list(db: &Connection) -> DbResult<Vec<Topic>> {
    Ok(db.all("SELECT name FROM topics ORDER BY name", [], |row| row.get::<_, String>(0).map(Topic::new))?)
}

pub fn describe(db: &Connection, topic: &Topic) -> DbResult<TopicInfo> {
    Ok(find(db, topic)?.ok_or_else(|| missing(topic))?.0)
}

fn missing(topic: &Topic) -> LogError {
    LogError::new(Recovery::MissingTopic, format!("topic `{topic}` does not exist")).in_topic(topic)
}

fn find(db: &Connection, topic: &Topic) -> rusqlite::Result<Option<(TopicInfo, TopicKind)>> {
    db.first(
        "SELECT topic_id, partitions, kind, retention FROM topics JOIN partitions ON topic = name AND number = 0
         WHERE name = ?",
        [topic.as_str()],
        |row| {
            let kind = row.get(2)?;
            let info = TopicInfo {
                id: TopicId(row.get(0)?),
                partitions: row.get(1)?,
                max_batch_bytes: MAX_BATCH_BYTES,
                retention: Some(Retention::from_millis(row.get(3)?)),
                rules: RecordRules { needs_key: Policy::of(kind).compacts(), ..RecordRules::default() },
            };
            Ok((info, kind))
        },
    )
}

/// The topic, if it exists. One that cannot serve as `spec` is refused.
pub fn existing(db: &Connection, spec: &TopicSpec) -> DbResult<Option<TopicInfo>> {
    let Some((info, kind)) = find(db, &spec.topic)? else { return Ok(None) };
    let keeps_records = match spec.kind {
        TopicKind::Events | TopicKind::Rows => return Ok(Some(info)),
        TopicKind::Changelog | TopicKind::Control => Policy::of(kind).compacts(),
        TopicKind::Repartition => kind == TopicKind::Repartition,
    };
    if !keeps_records {
        let (is, needed) = (kind_name(kind), kind_name(spec.kind));
        return refuse(spec, format!("it exists as a topic of {is}, whose clean-up does not suit a {needed} topic"));
    }
    if info.partitions != spec.partitions {
        return refuse(spec, format!("it exists with {} partitions, and needs {}", info.partitions, spec.partitions));
    }
    Ok(Some(info))
}

/// Creates the topic if it is missing. A refusal comes before any write, so the transaction can go on with other
/// topics.
pub fn ensure(tx: &Tx, spec: &TopicSpec) -> DbResult<TopicInfo> {
    if let Some(info) = existing(tx, spec)? {
        return Ok(info);
    }
    let name = spec.topic.as_str();
    Topic::parse(name).map_err(|why| LogError::new(Recovery::Refused, why).in_topic(&spec.topic))?;
    if !(1..=MAX_PARTITIONS).contains(&spec.partitions) {
        return refuse(spec, format!("a topic has 1 to {MAX_PARTITIONS} partitions, not {}", spec.partitions));
    }
    let folded = name.replace('.', "_");
    if let Some(existing_name) =
        tx.first("SELECT name FROM topics WHERE folded_name = ?", [&folded], |row| row.get::<_, String>(0))?
    {
        return refuse(spec, format!("it collides with `{existing_name}`, because `.` and `_` count as the same"));
    }

    tx.run("INSERT INTO topics (name, folded_name, partitions) VALUES (?, ?, ?)", (name, folded, spec.partitions))?;
    let log_id: i64 = tx.query_row("SELECT id FROM log", [], |row| row.get(0))?;
    let id = (i128::from(log_id) << 64 | i128::from(tx.last_insert_rowid())).to_be_bytes();
    for number in 0..spec.partitions {
        tx.run(
            "INSERT INTO partitions (topic, number, topic_id, kind, retention) VALUES (?, ?, ?, ?, ?)",
            (name, number, id, kind_name(spec.kind), spec.retention.and_then(Retention::millis)),
        )?;
    }
    describe(tx, &spec.topic)
}

/// Sets the retention and makes the partitions due, so that the cleaner finds the batches that have now expired.
pub fn set_retention(tx: &Tx, topic: &Topic, retention: Retention) -> DbResult<()> {
    let (_, kind) = find(tx, topic)?.ok_or_else(|| missing(topic))?;
    if !matches!(kind, TopicKind::Events | TopicKind::Rows) {
        return Err(LogError::internal_retention(topic).into());
    }
    let change = (retention.millis(), tx.now, topic.as_str());
    tx.run("UPDATE partitions SET retention = ?, due_at = ? WHERE topic = ?", change)?;
    Ok(())
}

/// Frees the topic's name at once. The cleaner deletes the batches later.
pub fn delete(tx: &mut Tx, topic: &Topic, id: TopicId) -> DbResult<()> {
    let Some((info, _)) = find(tx, topic)?.filter(|(info, _)| info.id == id) else { return Ok(()) };
    tx.run("DELETE FROM topics WHERE name = ?", [topic.as_str()])?;
    tx.run(
        "UPDATE partitions SET topic = NULL, start_offset = end_offset, due_at = ? WHERE topic = ?",
        (tx.now, topic.as_str()),
    )?;
    (0..info.partitions).for_each(|index| tx.announce(WatchKey::partition(&Partition::new(topic, index))));
    Ok(())
}

fn refuse<T>(spec: &TopicSpec, why: String) -> DbResult<T> {
    Err(LogError::new(Recovery::Refused, format!("cannot use topic `{}`: {why}", spec.topic))
        .in_topic(&spec.topic)
        .into())
}
