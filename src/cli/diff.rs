//! `anabranch diff`

use std::path::PathBuf;

use anabranch::{DiffExample, DiffFailures, DiffRange, FieldDiff};

use super::failure::Outcome;
use super::output::Output;
use super::remote::RemoteArgs;
use super::terminal::{BAD, DOUBTFUL, GOOD, printable_line};
use super::topology_file::Upload;
use super::wording::counted;

const EXAMPLES: &str = "\
Examples:
  anabranch diff revenue.yaml
  anabranch diff revenue.yaml --last 500
  anabranch diff revenue.yaml --all --json";

/// Show how an edit would change a topology's output, on the latest real input
///
/// An instance runs the running version and FILE in memory, both from empty state, and writes nothing to the log. A
/// table that is looked up is always read whole.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Diff {
    /// The edited file
    file: PathBuf,
    /// Read this many of the latest records of each topic [default: 10000]
    #[arg(long, env = "ANABRANCH_LAST", value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    last: Option<u64>,
    /// Read every record
    #[arg(long, env = "ANABRANCH_ALL", conflicts_with = "last")]
    all: bool,
    /// Send only the text, and use the referenced files that the instance has
    #[arg(long, env = "ANABRANCH_NO_FILES")]
    no_files: bool,
    /// Print JSON instead of tables
    #[arg(long, env = "ANABRANCH_JSON")]
    json: bool,
    #[command(flatten)]
    remote: RemoteArgs,
}

impl Diff {
    pub async fn execute(self) -> Outcome {
        let range = if self.all { DiffRange::All } else { self.last.map_or_else(DiffRange::default, DiffRange::Last) };
        let diff = Upload::read(&self.file, self.no_files)?.diff(&self.remote.remote()?, range).await?;
        let mut output = Output::new();
        if self.json { output.json(&diff) } else { show(&diff, &mut output) }.and(output.flush())
    }
}

fn show(diff: &anabranch::Diff, output: &mut Output) -> Outcome {
    for (topic, input) in &diff.inputs {
        let part = if input.whole { "all" } else { "the last" };
        output.line(format_args!("read {part} {} of `{topic}`", counted(input.records, "record")))?;
    }
    let rows = diff.outputs.iter().map(|(topic, of)| {
        let [added, changed, dropped, same] = [of.added, of.changed, of.dropped, of.same].map(|it| it.to_string());
        [topic.clone(), if of.rows { "rows" } else { "events" }.to_owned(), added, changed, dropped, same]
    });
    output.line("")?;
    output.table(["OUTPUT", "OF", "ADDED", "CHANGED", "DROPPED", "SAME"], &rows.collect::<Vec<_>>())?;
    for (topic, of) in diff.outputs.iter().filter(|(_, of)| !of.examples.is_empty()) {
        output.line(format_args!("\n{topic}:"))?;
        of.examples.iter().try_for_each(|example| show_example(example, output))?;
    }
    show_failures(&diff.failures, output)?;
    if !diff.notes.is_empty() {
        output.line("")?;
    }
    diff.notes.iter().try_for_each(|note| output.labelled(DOUBTFUL, "note: ", note))
}

fn show_example(example: &DiffExample, output: &mut Output) -> Outcome {
    let (style, label) = match example.change.as_str() {
        "added" => (GOOD, "  added"),
        "dropped" => (BAD, "  dropped"),
        _ => (DOUBTFUL, "  changed"),
    };
    let key = example.key.as_ref().map(|key| format!(" key {key}")).unwrap_or_default();
    let origin = match (&example.input, example.time.map(jiff::Timestamp::from_millisecond)) {
        (Some(input), _) => format!(" from {input}"),
        (None, Some(Ok(time))) => format!(" at {time}"),
        _ => String::new(),
    };
    output.labelled(style, label, printable_line(&format!("{key}{origin}")))?;
    for FieldDiff { field, old, new, .. } in &example.fields {
        let [before, after] = [old, new].map(|value| value.as_deref().unwrap_or("(absent)"));
        let line = match example.change.as_str() {
            "added" => format!("    {field}: {after}"),
            "dropped" => format!("    {field}: {before}"),
            _ => format!("    {field}: {before} -> {after}"),
        };
        output.line(printable_line(&line))?;
    }
    Ok(())
}

fn show_failures(failures: &DiffFailures, output: &mut Output) -> Outcome {
    if failures.fixed > 0 {
        output.line("")?;
        output.labelled(
            GOOD,
            "fixes ",
            format_args!("{} of the running version", counted(failures.fixed, "failure")),
        )?;
    }
    if failures.count == 0 {
        return Ok(());
    }
    let stops = if failures.stops { "; under `errors: fail` the first one stops its task" } else { "" };
    output.line("")?;
    output.labelled(
        BAD,
        "would fail ",
        format_args!("{} ({} new){stops}", counted(failures.count, "time"), failures.new),
    )?;
    for failed in &failures.examples {
        let input = failed.input.as_ref().map(|input| format!("{input}: ")).unwrap_or_default();
        output.line(printable_line(&format!("  {input}{}", failed.message)))?;
        failed.value.iter().try_for_each(|value| output.line(printable_line(&format!("    {value}"))))?;
    }
    Ok(())
}
