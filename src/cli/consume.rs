//! `anabranch consume`

use std::time::Duration;

use anabranch::client::{Client, ClientError, ConsumeFrom, ConsumeOptions, Consumer, ConvertError, check_group_name};
use futures_util::FutureExt;

use super::failure::{Failure, Outcome};
use super::formats::FormatArgs;
use super::location::LocationArgs;
use super::output::Output;
use super::sheet::Sheet;
use super::wording::closest;
use super::{logging, signals, topics};

/// How often `--follow` looks for a topic that does not exist yet.
const TOPIC_POLL: Duration = Duration::from_millis(250);

/// How long Ctrl-C waits for a blocked pipe or an unreachable log.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

const EXAMPLES: &str = "\
Examples:
  anabranch consume orders --max 10
  anabranch consume alerts --follow --from latest --values
  anabranch consume alerts --follow --group pager
  anabranch consume revenue --csv > revenue.csv
  anabranch consume orders --partition 2 --from 1500 --max 1
  anabranch consume payments --schema-registry http://localhost:8081
  anabranch consume rejects | anabranch produce orders --records";

/// Print a topic's committed records, one JSON object a line
///
/// Each object has `topic`, `partition`, `offset`, `time` (in milliseconds), `key`, `value` and `headers`.
/// `produce --records` reads them back exactly. Without --follow, partitions are printed one after another, up to
/// where each ended when the command started.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Consume {
    /// The topic to read
    #[arg(value_parser = topics::name)]
    topic: String,
    /// Keep waiting for new records, and for the topic if it does not exist yet
    #[arg(long, short, env = "ANABRANCH_FOLLOW")]
    follow: bool,
    /// Print only the values
    #[arg(long, env = "ANABRANCH_VALUES")]
    values: bool,
    /// Print CSV for a spreadsheet, with a column for each field of the values
    #[arg(long, env = "ANABRANCH_CSV")]
    csv: bool,
    /// Stop after this many records
    #[arg(long, short = 'n', env = "ANABRANCH_MAX", value_name = "N")]
    max: Option<usize>,
    /// Read only this partition
    #[arg(long, env = "ANABRANCH_PARTITION", value_name = "P")]
    partition: Option<u32>,
    /// Where to start in each partition: an offset, `earliest` or `latest`
    #[arg(long, env = "ANABRANCH_FROM", value_name = "OFFSET", default_value = "earliest", value_parser = start)]
    from: ConsumeFrom,
    /// Keep the position under this name, and go on from it the next time. --from then applies only the first time
    #[arg(long, env = "ANABRANCH_GROUP", value_name = "NAME", value_parser = group)]
    group: Option<String>,
    #[command(flatten)]
    location: LocationArgs,
    #[command(flatten)]
    formats: FormatArgs,
}

impl Consume {
    pub async fn execute(self) -> Outcome {
        let (mut converter, mut has_warned) = (self.formats.converter(&self.topic)?, false);
        let mut consumer = self.open().await?;
        let (mut output, mut sheet) = (Output::new(), self.csv.then(|| Sheet::of_records(self.values)));
        let mut wanted = self.max.unwrap_or(usize::MAX);
        // Stopping between printing a record and storing its position would print it again the next time.
        let mut stop = match self.follow && self.group.is_some() {
            true => signals::stop_requested_within(STOP_TIMEOUT)?.boxed(),
            false => std::future::pending().boxed(),
        };
        while wanted > 0 {
            let next = tokio::select! {
                biased;
                () = &mut stop => None,
                next = consumer.next() => next?,
            };
            let Some(mut records) = next else { break };
            for record in records.iter_mut().take(wanted) {
                match converter.decode(record) {
                    Err(ConvertError::Record(_)) if has_warned => {}
                    Err(ConvertError::Record(cause)) => {
                        let place = format!("partition {} offset {}", record.partition, record.offset);
                        logging::warning(format!("{place}: {cause}; such records are printed as they are"));
                        has_warned = true;
                    }
                    outcome => outcome?,
                }
                match &mut sheet {
                    Some(sheet) => sheet.add_record(record)?,
                    None => output.record(record, self.values)?,
                }
                consumer.mark_done(record);
            }
            // A topic that is followed has no end to wait for, so its first records settle the columns.
            if let Some(sheet) = sheet.as_mut().filter(|_| self.follow && !records.is_empty()) {
                sheet.print(&mut output)?;
            }
            output.flush()?;
            // Only what has been printed counts as read, and a whole table is printed at the end.
            if self.follow || sheet.is_none() {
                consumer.commit().await?;
            }
            wanted = wanted.saturating_sub(records.len());
        }
        sheet.map_or(Ok(()), |mut sheet| sheet.print(&mut output))?;
        output.flush()?;
        Ok(consumer.commit().await?)
    }

    async fn open(&self) -> Outcome<Consumer> {
        let location = self.location.location()?;
        let missing = format!("there is no topic `{}` {}", self.topic, self.location.place());
        if self.location.is_absent() && !self.follow {
            return Err(Failure::failed(format!("{missing}, which does not exist")));
        }
        let client = Client::connect(&location).await?;
        let mut options = ConsumeOptions::default();
        (options.partition, options.from, options.follow) = (self.partition, self.from, self.follow);
        options.group.clone_from(&self.group);
        let mut waiting = false;
        loop {
            match client.consumer(&self.topic, &options).await {
                Err(ClientError::MissingTopic(_)) if self.follow => {}
                Err(ClientError::MissingTopic(_)) => return Err(Failure::failed(missing + &self.hint(&client).await)),
                opened => return Ok(opened?),
            }
            if !std::mem::replace(&mut waiting, true) {
                logging::note(format!("{missing} yet; waiting for it"));
            }
            // Whatever the topic holds when it is found was written after this command started.
            if options.from == ConsumeFrom::Latest {
                options.from = ConsumeFrom::Earliest;
            }
            tokio::time::sleep(TOPIC_POLL).await;
        }
    }

    async fn hint(&self, client: &Client) -> String {
        let topics = client.topics().await.unwrap_or_default();
        let advice = closest(&self.topic, topics.iter().map(|topic| &*topic.name));
        format!("; {}", advice.as_deref().unwrap_or("`anabranch topics` lists them"))
    }
}

fn group(text: &str) -> Result<String, ClientError> {
    check_group_name(text).map(|()| text.to_owned())
}

fn start(text: &str) -> Result<ConsumeFrom, &'static str> {
    match (text, text.parse()) {
        ("earliest", _) => Ok(ConsumeFrom::Earliest),
        ("latest", _) => Ok(ConsumeFrom::Latest),
        (_, Ok(offset @ 0..)) => Ok(ConsumeFrom::Offset(offset)),
        _ => Err("write an offset from 0 up, `earliest` or `latest`"),
    }
}
