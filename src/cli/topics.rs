//! `anabranch topics`

use anabranch::client::{self, Client, ClientError, TopicSummary};

use super::failure::Outcome;
use super::location::LocationArgs;
use super::logging;
use super::output::Output;
use super::wording::counted;

const EXAMPLES: &str = "\
Examples:
  anabranch topics
  anabranch topics --json
  anabranch topics create orders --partitions 4";

/// List topics, or create one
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
    /// Create a topic. It is no error if it exists with that many partitions
    Create {
        /// 1 to 249 letters, digits, `.`, `_` or `-`
        #[arg(value_parser = name)]
        name: String,
        /// How many partitions it gets, which is how many tasks can share its work
        #[arg(long, env = "ANABRANCH_PARTITIONS", value_name = "N", default_value_t = 1)]
        #[arg(value_parser = clap::value_parser!(u32).range(1..))]
        partitions: u32,
        /// Keep each key's latest record for ever, as a table needs, instead of deleting records by age
        #[arg(long, env = "ANABRANCH_COMPACT")]
        compact: bool,
    },
}

impl Topics {
    pub async fn execute(self) -> Outcome {
        let mut output = Output::new();
        match &self.action {
            None | Some(Action::List) => self.list(&mut output).await?,
            Some(Action::Create { name, partitions, compact }) => {
                let client = Client::connect(&self.location.location()?).await?;
                let created = client.create_topic(name, *partitions, *compact).await?;
                if self.json {
                    output.json(&serde_json::json!({"name": name, "partitions": partitions, "created": created}))?;
                } else {
                    let outcome = if created { "was created" } else { "already exists" };
                    logging::note(format!("topic `{name}` {outcome} with {}", counted(*partitions, "partition")));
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
            [topic.name.clone(), topic.partitions.to_string(), offsets]
        };
        output.table(["TOPIC", "PARTITIONS", "OFFSETS"], &topics.iter().map(row).collect::<Vec<_>>())
    }
}

/// Parses an argument that names a topic.
pub fn name(text: &str) -> Result<String, ClientError> {
    client::check_topic_name(text).map(|()| text.to_owned())
}
