//! `anabranch produce`

use std::path::{Path, PathBuf};

use anabranch::ExpressionError;
use anabranch::client::{Client, ClientError, Converter, Producer};
use anabranch::input::{FileFormat, Reader, Stamp};
use tokio::sync::mpsc;

use super::data_file::{self, Batch, ReadArgs};
use super::failure::{Failure, Outcome};
use super::formats::FormatArgs;
use super::location::LocationArgs;
use super::progress::Progress;
use super::wording::counted;
use super::{excerpt, logging, signals, topics};

/// How much is read ahead of the log. A file that is wrong within this much does not even leave its topic behind.
const BATCH_BYTES: usize = 8 << 20;

const EXAMPLES: &str = r#"Examples:
  anabranch produce orders orders.jsonl --key value.id --partitions 4
  anabranch produce trips trips.csv.gz --time value.started_at
  anabranch produce payments payments.csv --value-format payment.avsc
  echo '{"id": 1, "total": 30}' | anabranch produce orders
  anabranch consume rejects | anabranch produce orders --records"#;

/// Write a file's records to a topic, all or nothing
///
/// Reads JSON Lines, a JSON array, CSV, TSV or text lines, also packed with gzip or zstd. A table's rows become JSON
/// objects of text cells. The records appear together once the input has ended; after a mistake in it, none does.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Produce {
    /// The topic to write to, which is created if it is missing
    #[arg(value_parser = topics::name)]
    topic: String,
    /// The file to read, or - for standard input [default: -]
    file: Option<PathBuf>,
    /// An expression for each record's key, which chooses its partition
    #[arg(long, env = "ANABRANCH_KEY", value_name = "EXPR")]
    key: Option<String>,
    /// An expression for each record's time: text such as 2025-03-01 10:15, a timestamp or a number [default: now]
    #[arg(long, env = "ANABRANCH_TIME", value_name = "EXPR")]
    time: Option<String>,
    /// What a number from --time counts [default: ms]
    #[arg(long, env = "ANABRANCH_TIME_UNIT", value_name = "UNIT", value_parser = ["s", "ms", "us", "ns"])]
    #[arg(requires = "time")]
    time_unit: Option<String>,
    /// How many partitions a new topic gets [default: 1]
    #[arg(long, env = "ANABRANCH_PARTITIONS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    partitions: Option<u32>,
    #[command(flatten)]
    read: ReadArgs,
    #[command(flatten)]
    location: LocationArgs,
    #[command(flatten)]
    formats: FormatArgs,
}

impl Produce {
    pub async fn execute(self) -> Outcome {
        if self.file.is_none() && FileFormat::of_file(&self.topic).is_some() && Path::new(&self.topic).is_file() {
            let name = &self.topic;
            return Err(Failure::usage(format!(
                "`{name}` is a file; name the topic first, as in `produce TOPIC {name}`, or add `-` to write standard \
                 input to a topic of that name"
            )));
        }
        let (stamp, location) = (self.stamp()?, self.location.location()?);
        let progress = Progress::new(true);
        let (converter, file) = (self.formats.converter(&self.topic)?, data_file::name_of(self.file()));
        let mut reader = self.read.open(self.file(), &progress)?.stamped(stamp);
        let converter = converter.taking_from(&mut reader).map_err(|error| nothing_written(error.into()))?;
        let mut batches = Batches { reader, converter, file, progress: progress.clone() };
        let first = batches.read().map_err(nothing_written)?;

        let client = Client::connect(&location).await?;
        let mut producer = client.producer(&self.topic, self.partitions.unwrap_or(1)).await?;
        if self.partitions.is_some_and(|wanted| wanted != producer.partitions()) {
            let has = counted(producer.partitions(), "partition");
            logging::warning(format!("topic `{}` exists with {has}, so --partitions has no effect", self.topic));
        }
        let sent = self.send_all(&mut producer, first, read_ahead(batches)).await;
        progress.clear();
        if let Err(failure) = sent {
            // If this fails too, the transaction times out instead, and the first error is the one to tell.
            let _ = producer.abort().await;
            return Err(nothing_written(failure));
        }
        let written = producer.commit().await?;
        logging::note(format!("wrote {} to `{}`", counted(written, "record"), self.topic));
        Ok(())
    }

    fn file(&self) -> &Path {
        self.file.as_deref().unwrap_or(Path::new("-"))
    }

    fn stamp(&self) -> Outcome<Stamp> {
        let invalid = |flag: &str, expression: &str, error: &ExpressionError| {
            Failure::usage(format!("invalid {flag}: {}", excerpt::of_expression(expression, error)))
        };
        let mut stamp = Stamp::default();
        if let Some(key) = &self.key {
            stamp = stamp.with_key(key).map_err(|error| invalid("--key", key, &error))?;
        }
        if let Some(time) = &self.time {
            let timed = stamp.with_time(time, self.time_unit.as_deref());
            stamp = timed.map_err(|error| invalid("--time", time, &error))?;
        }
        Ok(stamp)
    }

    /// A signal is taken only between batches, where the transaction can still be aborted.
    async fn send_all(
        &self,
        producer: &mut Producer,
        first: Batch,
        mut rest: mpsc::Receiver<Outcome<Batch>>,
    ) -> Outcome {
        let mut stop = std::pin::pin!(signals::stop_requested()?);
        let mut batch = first;
        loop {
            for (line, record) in batch.lines.iter().zip(&batch.records) {
                producer.send(record).await.map_err(|error| match error {
                    ClientError::TooLarge(_) | ClientError::Invalid(_) => {
                        Failure::failed(format!("{}:{line}: {error}", data_file::name_of(self.file())))
                    }
                    error => error.into(),
                })?;
            }
            if batch.is_last {
                return Ok(());
            }
            batch = tokio::select! {
                // Ctrl-C also ends whatever feeds standard input, which must not pass for the end of the data.
                biased;
                () = &mut stop => return Err(Failure::failed("interrupted")),
                next = rest.recv() => next.ok_or_else(|| Failure::failed("the reading thread stopped"))??,
            };
        }
    }
}

/// The file's records, in the topic's formats.
struct Batches {
    reader: Reader<'static>,
    converter: Converter,
    file: String,
    progress: Progress,
}

impl Batches {
    fn read(&mut self) -> Outcome<Batch> {
        let mut batch = Batch::read(&mut self.reader, BATCH_BYTES, &self.progress)?;
        batch.encode(&mut self.converter, &self.file).map(|()| batch)
    }
}

/// Reads on a thread of its own, which is left behind if the command ends while it waits for input.
fn read_ahead(mut batches: Batches) -> mpsc::Receiver<Outcome<Batch>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        loop {
            let batch = batches.read();
            let has_more = batch.as_ref().is_ok_and(|batch| !batch.is_last);
            if sender.blocking_send(batch).is_err() || !has_more {
                return;
            }
        }
    });
    receiver
}

fn nothing_written(failure: Failure) -> Failure {
    match failure {
        Failure::Failed(message) => Failure::Failed(message + " (nothing was written)"),
        other => other,
    }
}
