//! `anabranch try`

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use anabranch::client::{ConvertError, Converter};
use anabranch::input::Reader;
use anabranch::testing::{Driver, DriverError};

use super::data_file::{self, Batch, ReadArgs};
use super::failure::{Failure, Outcome};
use super::logging;
use super::output::Output;
use super::progress::Progress;
use super::registry::RegistryArgs;
use super::sheet::Sheet;
use super::terminal::printable_line;
use super::variables::VariableArgs;
use super::wording::{counted, one_of};

/// So many records of a file are pushed one by one, which shows every update and the very line of a failure.
const SINGLE_RECORDS: usize = 10_000;

/// The rest goes in batches of this size, which is several times quicker.
const BATCH_BYTES: usize = 256 << 10;

/// How much of a value is shown with a failure.
const SHOWN_CHARS: usize = 300;

const EXAMPLES: &str = "\
Examples:
  anabranch try revenue.yaml --input orders=orders.csv --input refunds=refunds.jsonl
  anabranch try revenue.yaml --input orders.jsonl --var minimum=10 --values
  anabranch consume orders --max 1000 | anabranch try revenue.yaml --input - --records";

/// Run one topology in memory over data files, and print its output
///
/// Each file is one partition, read as `produce` reads it. Record times are 0 unless --records gives them. At the end
/// every window closes. The output is printed as `consume` prints it, and nothing is written anywhere else.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Try {
    /// The topology file
    file: PathBuf,
    /// A source or table and its data file, or - for standard input; may be repeated. With one source, DATA alone will do
    #[arg(long = "input", short, env = "ANABRANCH_INPUT", value_name = "NAME=DATA")]
    inputs: Vec<String>,
    /// The most records to take from each `generate` source that has no --input
    #[arg(long, env = "ANABRANCH_GENERATE", value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    generate: u64,
    /// Print only the values
    #[arg(long, env = "ANABRANCH_VALUES")]
    values: bool,
    /// Print CSV for a spreadsheet, with a column for each field of the values
    #[arg(long, env = "ANABRANCH_CSV")]
    csv: bool,
    #[command(flatten)]
    variables: VariableArgs,
    #[command(flatten)]
    read: ReadArgs,
    #[command(flatten)]
    registry: RegistryArgs,
}

/// One `--input`.
struct Input<'a> {
    source: &'a str,
    path: &'a Path,
}

/// A topology under way.
struct TryRun {
    driver: Driver,
    /// By output topic.
    converters: BTreeMap<String, Option<Converter>>,
    output: Output,
    only_values: bool,
    /// With `--csv`.
    sheet: Option<Sheet>,
    printed: usize,
}

impl Try {
    pub fn execute(self) -> Outcome {
        let topology = self.variables.load(&self.file)?;
        let driver = match self.registry.registry()? {
            Some(registry) => Driver::with_schema_registry(&topology, registry)?,
            None => Driver::new(&topology)?,
        };
        let sources: Vec<_> = driver.sources().map(str::to_owned).collect();
        let inputs = self.inputs(&sources)?;
        let (only_values, sheet) = (self.values, self.csv.then(|| Sheet::of_records(self.values)));
        let mut trial =
            TryRun { driver, converters: BTreeMap::new(), output: Output::new(), only_values, sheet, printed: 0 };
        let outcome = self.run(&sources, &inputs, &mut trial);
        // What came out before a failure is printed too.
        if let Some(sheet) = trial.sheet.as_mut().filter(|_| outcome.is_ok() || trial.printed > 0) {
            sheet.print(&mut trial.output)?;
        }
        outcome.and(trial.output.flush())
    }

    fn run(&self, sources: &[String], inputs: &[Input], trial: &mut TryRun) -> Outcome {
        // As in an instance, a table is loaded to its end before the first event can be looked up in it.
        let (tables, events): (Vec<_>, _) =
            inputs.iter().partition(|input| trial.driver.tables().any(|table| table == input.source));

        // Records on the same terminal would tear the bar, and show progress themselves.
        let progress = Progress::new(!trial.output.is_terminal());
        // All are opened first, so that a wrong name is found before any work.
        let open = |inputs: &[&Input]| -> Outcome<Vec<_>> {
            inputs.iter().map(|input| self.read.open(input.path, &progress)).collect()
        };
        let (table_readers, event_readers) = (open(&tables)?, open(&events)?);
        tables.iter().zip(table_readers).try_for_each(|(input, reader)| trial.read(input, reader, &progress))?;
        self.generate(sources, inputs, trial)?;
        // A step that depends on order merges the files in event time, as it would merge their topics.
        for input in &events {
            trial.driver.expect_more(input.source, true)?;
        }
        for (input, reader) in events.iter().zip(event_readers) {
            trial.read(input, reader, &progress)?;
            let ended = trial.driver.expect_more(input.source, false);
            trial.print(ended, format_args!("at the end of {}", input.path.display()))?;
        }
        progress.clear();

        let finished = trial.driver.finish();
        trial.print(finished, "at the end of the input")?;
        if trial.printed == 0 {
            logging::note("the topology wrote no records");
        }
        Ok(())
    }

    fn inputs<'a>(&'a self, sources: &'a [String]) -> Outcome<Vec<Input<'a>>> {
        let mut inputs: Vec<Input> = Vec::new();
        for text in &self.inputs {
            let input = Input::parse(text, sources)?;
            if inputs.iter().any(|earlier| earlier.source == input.source) {
                return Err(Failure::usage(format!("--input names `{}` twice; a source takes one file", input.source)));
            }
            if data_file::is_standard_input(input.path) && inputs.iter().any(|earlier| earlier.path == input.path) {
                return Err(Failure::usage("only one --input can be standard input"));
            }
            inputs.push(input);
        }
        Ok(inputs)
    }

    /// Runs the generators among the sources that have no file, and tells of the others.
    fn generate(&self, sources: &[String], inputs: &[Input], trial: &mut TryRun) -> Outcome {
        let mut empty = Vec::new();
        for source in sources.iter().filter(|source| inputs.iter().all(|input| input.source != *source)) {
            let generated = trial.driver.generate(source, self.generate);
            match trial.print(generated, self.file.display())? {
                0 => empty.push(source),
                count if count == self.generate => {
                    logging::note(format!(
                        "took {} from `{source}`; --generate sets how many",
                        counted(count, "record")
                    ));
                }
                _ => {}
            }
        }
        if empty.len() == sources.len() {
            return Err(Failure::usage(format!("there is no data; give --input NAME=DATA for {}", one_of(sources))));
        }
        empty.iter().for_each(|source| logging::warning(format!("`{source}` has no --input, so it stays empty")));
        Ok(())
    }
}

impl<'a> Input<'a> {
    fn parse(text: &'a str, sources: &'a [String]) -> Outcome<Self> {
        let is_source = |name: &str| sources.iter().any(|source| source == name);
        match (text.split_once('='), sources) {
            (Some((source, "")), _) => Err(Failure::usage(format!("--input `{source}=` names no file"))),
            (Some((source, path)), _) if is_source(source) => Ok(Self { source, path: Path::new(path) }),
            // A path may hold a `=` too, as in `day=2025-03-01/orders.csv`.
            (Some((name, _)), _) if !Path::new(text).exists() => {
                Err(Failure::usage(format!("--input names the unknown source `{name}`; expected {}", one_of(sources))))
            }
            (_, [source]) => Ok(Self { source, path: Path::new(text) }),
            _ => Err(Failure::usage(format!("write --input NAME={text}, where NAME is {}", one_of(sources)))),
        }
    }
}

impl TryRun {
    fn read(&mut self, input: &Input, mut reader: Reader, progress: &Progress) -> Outcome {
        let (file, mut pushed) = (data_file::name_of(input.path), 0);
        let mut converter = self.driver.input_converter(input.source)?.taking_from(&mut reader)?;
        loop {
            let mut batch = Batch::read(&mut reader, if pushed < SINGLE_RECORDS { 1 } else { BATCH_BYTES }, progress)?;
            let place = match batch.lines[..] {
                [] => return Ok(()),
                [line] => format!("{file}:{line}"),
                [first, .., last] => format!("{file}, in lines {first} to {last}"),
            };
            let as_read = if let [only] = &batch.records[..] { only.value.clone() } else { None };
            batch.encode(&mut converter, &file)?;
            let outcome = self.driver.push_all(input.source, &batch.records);
            self.print(outcome.map_err(|error| with_value(&error, as_read)), place)?;
            pushed += batch.records.len();
        }
    }

    /// Prints what a call of the driver wrote, even if it then failed at `place`.
    fn print<T>(&mut self, outcome: Result<T, impl Display>, place: impl Display) -> Outcome<T> {
        let mut records = self.driver.take_output();
        for record in &mut records {
            let converter = self.converters.entry(record.topic.clone());
            match converter
                .or_insert_with_key(|topic| self.driver.output_converter(topic))
                .as_mut()
                .map(|own| own.decode(record))
            {
                // What JSON cannot hold, such as NaN, is printed as its bytes.
                None | Some(Err(ConvertError::Record(_))) => {}
                Some(outcome) => outcome?,
            }
            match &mut self.sheet {
                Some(sheet) => sheet.add_record(record)?,
                None => self.output.record(record, self.only_values)?,
            }
        }
        self.printed += records.len();
        if self.output.is_terminal() {
            self.output.flush()?;
        }
        outcome.map_err(|error| Failure::failed(format!("{place}: {error}")))
    }
}

/// A failure on one record, with that record's value, in which a column that is named or filled otherwise shows.
fn with_value(error: &DriverError, value: Option<Vec<u8>>) -> String {
    let Some(value) = value else { return error.to_string() };
    let text = String::from_utf8_lossy(&value);
    let shown: String = text.chars().take(SHOWN_CHARS).collect();
    let cut = if shown.len() < text.len() { "..." } else { "" };
    format!("{error}\n  that line was read as {}{cut}", printable_line(&shown))
}
