//! The settings of the Kafka client, under Java's names and librdkafka's.
//!
//! Every setting is used, warned about or refused. No message and no `Debug` output shows a secret.

mod jaas;
mod librdkafka;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use java_properties::{LineContent, PropertiesIter};

pub(super) use settings::{Login, Material, ScramHash, Settings, TlsSettings, TokenSource};

/// Where the brokers are and how to connect to them. The settings are checked when connecting.
///
/// ```
/// # use anabranch_log::kafka as anabranch;
/// let mut config = anabranch::KafkaConfig::new("kafka-1:9093,kafka-2:9093");
/// config.set("security.protocol", "SSL").set("ssl.ca.location", "ca.pem");
/// ```
#[derive(Clone)]
pub struct KafkaConfig {
    brokers: String,
    entries: BTreeMap<String, RawSetting>,
}

/// A properties file that cannot be read.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct KafkaConfigError(String);

#[derive(Clone)]
struct RawSetting {
    value: Secret,
    /// `file:line`, if the setting came from a file.
    place: Option<String>,
}

/// Text that has no `Display`, and whose `Debug` hides it.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Secret(String);

impl KafkaConfig {
    /// Starts from `HOST:PORT,..`. If that is empty, the setting `bootstrap.servers` names the brokers.
    pub fn new(brokers: &str) -> Self {
        Self { brokers: brokers.to_owned(), entries: BTreeMap::new() }
    }

    /// Adds the settings of a `client.properties` file, Java's or librdkafka's. They replace earlier ones of the same
    /// name.
    pub fn read_properties(&mut self, path: impl AsRef<Path>) -> Result<&mut Self, KafkaConfigError> {
        let file = path.as_ref().display();
        let text = anabranch_types::encoding::read_to_string(&path)
            .map_err(|error| KafkaConfigError(format!("cannot read {file}: {error}")))?;
        for line in PropertiesIter::new_with_encoding(librdkafka::to_java(&text).as_bytes(), encoding_rs::UTF_8) {
            let line = line.map_err(|error| {
                let line = error.line_number().unwrap_or(1);
                KafkaConfigError(format!("{file}:{line}: a `\\u` must be followed by a character in four hex digits"))
            })?;
            let place = Some(format!("{file}:{}", line.line_number()));
            if let LineContent::KVPair(key, value) = line.consume_content() {
                self.entries.insert(key, RawSetting { value: Secret(value), place });
            }
        }
        Ok(self)
    }

    /// Adds one setting, or replaces it.
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<String>) -> &mut Self {
        self.entries.insert(key.into(), RawSetting { value: Secret(value.into()), place: None });
        self
    }
}

impl fmt::Debug for KafkaConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings: Vec<_> = self.entries.keys().filter(|key| is_setting_name(key)).collect();
        f.debug_struct("KafkaConfig").field("brokers", &self.brokers).field("settings", &settings).finish()
    }
}

impl RawSetting {
    /// Names the setting in a message. When a line lacks its `\`, the "key" on the next may be part of a secret.
    fn name(&self, key: &str) -> String {
        match (&self.place, is_setting_name(key)) {
            (Some(place), true) => format!("`{key}` ({place})"),
            (Some(place), false) => format!("the setting at {place}"),
            (None, _) => format!("`{key}`"),
        }
    }
}

fn is_setting_name(key: &str) -> bool {
    let dotted = key.contains('.') && key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_'));
    dotted || matches!(key, "acks" | "debug" | "partitioner" | "retries")
}

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}
