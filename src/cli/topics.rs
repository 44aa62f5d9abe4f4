//! `anabranch topics`

use std::time::Duration;

use anabranch::client::{self, Client, ClientError, Retention, TopicSummary};

use super::failure::Outcome;
use super::location::LocationArgs;
use super::output::Output;
use super::wording::counted;
use super::{logging, units};

const EXAMPLES: &str = "\
Examples:
  anabranch topics
  anabranch topics --json
  anabranch topics create orders --partitions 4
  anabranch topics alter orders --retention 30d";

/// List topics, or create or change one
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Topics {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON instead of a table
    #[arg(long, global = true, env = "ANABRANCH_JSON")]
    json: bool,
    #[command(flatten)]
    location: LocationArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List all topics (the default)
    List,
    /// Create a topic. It is no error if it exists with these partitions and this retention
    Create {
        /// 1 to 249 letters, digits, `.`, `_` or `-`
        #[arg(value_parser = name)]
        name: String,
        /// How many partitions it gets, which is how many tasks can share its work
        #[arg(long, env = "ANABRANCH_PARTITIONS", value_name = "N", default_value_t = 1)]
        #[arg(value_parser = clap::value_parser!(u32).range(1..))]
        partitions: u32,
        /// Keep each key's latest record and drop its earlier ones, as a table needs
        #[arg(long, env = "ANABRANCH_COMPACT")]
        compact: bool,
        /// Delete records at this age, such as `7d` [default: `forever`, or on Kafka the broker's]
        #[arg(long, env = "ANABRANCH_RETENTION", value_name = "AGE", value_parser = retention)]
        retention: Option<Retention>,
    },
    /// Change how long a topic keeps its records
    Alter {
        /// The topic's name
        #[arg(value_parser = name)]
        name: String,
        /// Delete records at this age, such as `7d`, also those that it has now. `forever` keeps them
        #[arg(long, env = "ANABRANCH_RETENTION", value_name = "AGE", value_parser = retention)]
        retention: Retention,
    },
}

impl Topics {
    pub async fn execute(self) -> Outcome {
        let mut output = Output::new();
        match &self.action {
            None | Some(Action::List) => self.list(&mut output).await?,
            Some(Action::Create { name, partitions, compact, retention }) => {
                let client = Client::connect(&self.location.location()?).await?;
                let created = match retention {
                    Some(retention) => {
                        client.create_topic_with_retention(name, *partitions, *compact, *retention).await?
                    }
                    None => client.create_topic(name, *partitions, *compact).await?,
                };
                if self.json {
                    output.json(&serde_json::json!({"name": name, "partitions": partitions, "created": created}))?;
                } else {
                    let outcome = if created { "was created" } else { "already exists" };
                    logging::note(format!("topic `{name}` {outcome} with {}", counted(*partitions, "partition")));
                }
            }
            Some(Action::Alter { name, retention }) => {
                let location = self.location.location()?;
                if self.location.is_absent() {
                    return Err(ClientError::MissingTopic(name.clone()).into());
                }
                Client::connect(&location).await?.set_retention(name, *retention).await?;
                if self.json {
                    let age = if let Retention::For(age) = retention { Some(age.as_millis()) } else { None };
                    output.json(&serde_json::json!({"name": name, "retention_ms": age}))?;
                } else {
                    logging::note(format!("topic `{name}` now has a retention of {retention}"));
                }
            }
        }
        output.flush()
    }

    async fn list(&self, output: &mut Output) -> Outcome {
        let location = self.location.location()?;
        let topics =
            if self.location.is_absent() { Vec::new() } else { Client::connect(&location).await?.topics().await? };
        if self.json {
            return output.json(&topics);
        }
        if topics.is_empty() {
            logging::note(format!("there are no topics {}", self.location.place()));
            return Ok(());
        }
        let row = |topic: &TopicSummary| {
            let offsets = topic.offsets.map_or("?".to_owned(), |offsets| offsets.to_string());
            let retention = topic.retention_ms.map(|age| Retention::For(Duration::from_millis(age)).to_string());
            [topic.name.clone(), topic.partitions.to_string(), offsets, retention.unwrap_or("-".to_owned())]
        };
        let rows = topics.iter().map(row);
        if topics.iter().any(|topic| topic.retention_ms.is_some()) {
            return output.table(["TOPIC", "PARTITIONS", "OFFSETS", "RETENTION"], &rows.collect::<Vec<_>>());
        }
        let rows: Vec<_> = rows.map(|[name, partitions, offsets, _]| [name, partitions, offsets]).collect();
        output.table(["TOPIC", "PARTITIONS", "OFFSETS"], &rows)
    }
}

fn retention(text: &str) -> Result<Retention, String> {
    if text == "forever" {
        return Ok(Retention::Forever);
    }
    units::duration(text).map(Retention::For).map_err(|error| format!("{error}, or `forever`"))
}

/// Parses an argument that names a topic.
pub fn name(text: &str) -> Result<String, ClientError> {
    client::check_topic_name(text).map(|()| text.to_owned())
}
