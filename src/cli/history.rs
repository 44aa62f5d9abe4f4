//! `anabranch history` and `anabranch rollback`

use anabranch::http::Change;
use anabranch::{History, HistoryEntry};
use clap::builder::styling::Style;

use super::change::show_change;
use super::failure::Outcome;
use super::logging;
use super::output::Output;
use super::remote::RemoteArgs;
use super::terminal::{BAD, GOOD};

/// A topic with more partitions is shown by the sum of its offsets.
const MAX_LISTED_PARTITIONS: usize = 8;

const HISTORY_EXAMPLES: &str = "\
Examples:
  anabranch history revenue
  anabranch history revenue --diff";

const ROLLBACK_EXAMPLES: &str = "\
Examples:
  anabranch rollback revenue
  anabranch rollback revenue 6e18a63d";

/// Show a topology's last 20 revisions, the newest first
#[derive(clap::Args)]
#[command(after_help = HISTORY_EXAMPLES)]
pub struct ShowHistory {
    /// The topology's name
    name: String,
    /// Show how each revision changed the text
    #[arg(long, env = "ANABRANCH_DIFF")]
    diff: bool,
    /// Print JSON instead of a table
    #[arg(long, env = "ANABRANCH_JSON")]
    json: bool,
    #[command(flatten)]
    remote: RemoteArgs,
}

/// Save an earlier text of a topology on every instance, as an edit like any other
#[derive(clap::Args)]
#[command(after_help = ROLLBACK_EXAMPLES)]
pub struct Rollback {
    /// The topology's name
    name: String,
    /// A number or a revision from `history` [default: the last one with another text]
    revision: Option<String>,
    /// Print the instance's answer as JSON
    #[arg(long, env = "ANABRANCH_JSON")]
    json: bool,
    #[command(flatten)]
    remote: RemoteArgs,
}

impl ShowHistory {
    pub async fn execute(self) -> Outcome {
        let path = ["v1", "topologies", &self.name, "history"];
        let history: History = self.remote.remote()?.get(&path, &[("diff", self.diff.to_string())]).await?;
        let mut output = Output::new();
        if self.json {
            output.json(&history)?;
        } else if self.diff {
            history.revisions.iter().try_for_each(|entry| show_diff(entry, &mut output))?;
        } else {
            let rows: Vec<_> = history.revisions.iter().map(cells).collect();
            output.table(["NUMBER", "REVISION", "TIME", "VIA", "INSTANCE", "FROM OFFSETS"], &rows)?;
        }
        output.flush()
    }
}

impl Rollback {
    pub async fn execute(self) -> Outcome {
        let path = ["v1", "topologies", &self.name, "rollback"];
        let query = Vec::from_iter(self.revision.map(|revision| ("revision", revision)));
        let (remote, dry_run) = (self.remote.remote()?, [&query[..], &[("dry_run", true.to_string())]].concat());
        let plan = if self.json { None } else { remote.call("POST", &path, &dry_run, Vec::new()).await.ok() };
        let change: Change = remote.call("POST", &path, &query, Vec::new()).await?;
        if let Some(revision) = change.revision.as_ref().filter(|_| !self.json) {
            logging::note(format_args!("saved revision {revision}"));
        }
        show_change(change, plan, self.json)
    }
}

fn show_diff(entry: &HistoryEntry, output: &mut Output) -> Outcome {
    output.line(cells(entry).join("  ").trim_end())?;
    match entry.diff.as_deref() {
        None => output.line("This text or the one before was too large to keep.")?,
        Some("") => output.line("The text is the same. An override or a file that it refers to has changed.")?,
        Some(diff) => {
            for line in diff.lines() {
                let (mark, rest) = line.split_at_checked(1).unwrap_or_default();
                match mark {
                    "+" => output.labelled(GOOD, "+", rest)?,
                    "-" => output.labelled(BAD, "-", rest)?,
                    _ => output.labelled(Style::new(), "", line)?,
                }
            }
        }
    }
    output.line("")
}

fn cells(entry: &HistoryEntry) -> [String; 6] {
    let time = jiff::Timestamp::from_second(entry.time / 1000).map_or(entry.time.to_string(), |time| time.to_string());
    let via = if entry.has_token { format!("{} with token", entry.via) } else { entry.via.clone() };
    let offsets = Vec::from_iter(entry.offsets.iter().map(|(topic, offsets)| offsets_in(topic, offsets)));
    [entry.number.to_string(), entry.revision.clone(), time, via, entry.instance.clone(), offsets.join("; ")]
}

fn offsets_in(topic: &str, offsets: &[Option<i64>]) -> String {
    if offsets.len() > MAX_LISTED_PARTITIONS {
        return format!("{topic}: {} in {} partitions", offsets.iter().flatten().sum::<i64>(), offsets.len());
    }
    let each = offsets.iter().map(|offset| offset.map_or("-".to_owned(), |offset| offset.to_string()));
    format!("{topic}: {}", Vec::from_iter(each).join(" "))
}
