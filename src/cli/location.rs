//! The flags that say where the data is.

use std::path::PathBuf;

use anabranch::{KafkaConfig, Location};

use super::failure::{Failure, Outcome};

#[derive(clap::Args)]
#[command(next_help_heading = "Where the data is")]
pub struct LocationArgs {
    /// The directory of the embedded log, and of the state that `run` keeps
    #[arg(long, global = true, env = "ANABRANCH_DATA_DIR", value_name = "DIR", default_value = ".anabranch")]
    pub data_dir: PathBuf,

    /// Use Kafka instead of the embedded log
    #[arg(long, global = true, env = "ANABRANCH_BROKERS", value_name = "HOST:PORT,..")]
    brokers: Option<String>,

    /// A `client.properties` file for Kafka, with Java's names or librdkafka's
    #[arg(long, global = true, env = "ANABRANCH_KAFKA_CONFIG", value_name = "FILE")]
    kafka_config: Option<PathBuf>,

    /// One Kafka setting, which overrides the file's (repeatable; one a line in the variable)
    #[arg(short = 'X', long, global = true, value_name = "KEY=VALUE")]
    #[arg(env = "ANABRANCH_KAFKA_SETTINGS", hide_env_values = true, value_delimiter = '\n')]
    kafka_settings: Vec<String>,
}

impl LocationArgs {
    pub fn location(&self) -> Outcome<Location> {
        if !self.names_kafka() {
            return Ok(Location::Embedded(self.data_dir.clone()));
        }
        let mut config = KafkaConfig::new(self.brokers.as_deref().unwrap_or_default());
        if let Some(file) = &self.kafka_config {
            config.read_properties(file)?;
        }
        for setting in self.kafka_settings.iter().filter(|setting| !setting.is_empty()) {
            // The argument is not repeated, as it may be a secret.
            let (key, value) = setting.split_once('=').ok_or_else(|| Failure::usage("`-X` takes KEY=VALUE"))?;
            config.set(key.trim(), value);
        }
        Ok(Location::Kafka(config))
    }

    /// Whether this names an embedded log that was never made. A command that only reads should not make it.
    pub fn is_absent(&self) -> bool {
        !self.names_kafka() && matches!(self.data_dir.try_exists(), Ok(false))
    }

    /// `in .anabranch`, for messages.
    pub fn place(&self) -> String {
        if self.names_kafka() { "on these brokers".to_owned() } else { format!("in {}", self.data_dir.display()) }
    }

    /// Any Kafka flag selects Kafka, even without `--brokers`. Otherwise the data could silently go to the local disk.
    fn names_kafka(&self) -> bool {
        self.brokers.is_some() || self.kafka_config.is_some() || !self.kafka_settings.is_empty()
    }
}
