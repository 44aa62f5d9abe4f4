//! Records on their way into a topic and out of one.

use anabranch_types::Partition;
use anabranch_types::batch::WireRecord;

/// A record to write to a topic or to push into a test driver.
///
/// These are all the parts that a Kafka record has, so no field will be added, and it can be written as a literal.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InputRecord {
    /// The key's bytes, which also choose the partition.
    pub key: Option<Vec<u8>>,
    /// The value's bytes. `None` is a tombstone.
    pub value: Option<Vec<u8>>,
    /// Milliseconds since the Unix epoch. Without one, a producer uses the present and a test driver uses 0.
    pub time: Option<i64>,
    /// In order. A name may repeat.
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

/// A record as it stands in a topic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutputRecord {
    /// The topic's name.
    pub topic: String,
    /// The partition's number, from 0.
    pub partition: u32,
    /// The record's position in its partition.
    pub offset: i64,
    /// Milliseconds since the Unix epoch.
    pub time: i64,
    /// The key's bytes.
    pub key: Option<Vec<u8>>,
    /// The value's bytes. `None` is a tombstone.
    pub value: Option<Vec<u8>>,
    /// In order. A name may repeat.
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

pub fn output_record(partition: &Partition, record: &WireRecord<'_>) -> OutputRecord {
    let headers = record.headers.iter();
    OutputRecord {
        topic: partition.topic.to_string(),
        partition: partition.index,
        offset: record.offset.0,
        time: record.timestamp,
        key: record.key.map(Vec::from),
        value: record.value.map(Vec::from),
        headers: headers.map(|(name, value)| (String::from_utf8_lossy(name).into(), value.map(Vec::from))).collect(),
    }
}
