//! `anabranch query`

use anabranch::Rows;
use clap::ArgMatches;
use clap::parser::ValueSource;

use super::failure::Outcome;
use super::logging;
use super::output::Output;
use super::remote::RemoteArgs;
use super::sheet::Sheet;

const EXAMPLES: &str = "\
Examples:
  anabranch query revenue by_country FR
  anabranch query revenue customers --prefix 7 --limit 20
  anabranch query revenue by_country --csv > revenue.csv";

const PAGE_ROWS: usize = 1000;

/// Print the committed rows of a step or table, from whichever instances have them
///
/// Each row is one JSON object, with `key` and `value`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Query {
    /// The topology's name
    name: String,
    /// A step's id, or a table's name
    id: String,
    /// Only this key, with all its windows
    key: Option<String>,
    /// Only keys that start so
    #[arg(long, env = "ANABRANCH_PREFIX", value_name = "TEXT")]
    prefix: Option<String>,
    /// Only this key and those after it
    #[arg(long, env = "ANABRANCH_FROM_KEY", value_name = "KEY")]
    from_key: Option<String>,
    /// Only this key and those before it
    #[arg(long, env = "ANABRANCH_TO_KEY", value_name = "KEY")]
    to_key: Option<String>,
    /// Stop after this many rows
    #[arg(long, env = "ANABRANCH_LIMIT", value_name = "N")]
    limit: Option<usize>,
    /// Let a standby answer, which may be behind
    #[arg(long, env = "ANABRANCH_STALE")]
    stale: bool,
    /// Print only the values
    #[arg(long, env = "ANABRANCH_VALUES")]
    values: bool,
    /// Print `{"rows": [..]}`, as the API does
    #[arg(long, env = "ANABRANCH_JSON")]
    json: bool,
    /// Print CSV for a spreadsheet, with a column for each field of the values
    #[arg(long, env = "ANABRANCH_CSV")]
    csv: bool,
    #[command(flatten)]
    remote: RemoteArgs,
}

impl Query {
    /// Settles between `--json` and the other forms: a flag goes before a variable, and otherwise `--json` loses.
    pub fn choose_output(&mut self, given: &ArgMatches) {
        let is_flag = |id| given.value_source(id) == Some(ValueSource::CommandLine);
        let yields = |is_set: bool, id| !is_set || is_flag("json") && !is_flag(id);
        self.json &= yields(self.values, "values") && yields(self.csv, "csv");
        self.csv &= !self.json;
    }

    pub async fn execute(self) -> Outcome {
        let (remote, path) = (self.remote.remote()?, ["v1", "topologies", &self.name, "state", &self.id]);
        let (mut output, mut all, mut left) = (Output::new(), Rows::default(), self.limit.unwrap_or(usize::MAX));
        let (mut cursor, mut sheet) = (None, self.csv.then(|| Sheet::of_rows(self.values)));
        while left > 0 {
            let (limit, stale) = (Some(left.min(PAGE_ROWS).to_string()), Some(self.stale.to_string()));
            let given = [("key", &self.key), ("prefix", &self.prefix), ("from", &self.from_key), ("to", &self.to_key)];
            let given = given.into_iter().chain([("limit", &limit), ("stale", &stale), ("cursor", &cursor)]);
            let query: Vec<_> = given.filter_map(|(name, value)| Some((name, value.clone()?))).collect();
            let page: Rows = remote.get(&path, &query).await?;
            (left, cursor) = (left.saturating_sub(page.rows.len()), page.cursor);
            all.stale |= page.stale;
            for row in page.rows {
                match (self.json, self.values) {
                    _ if let Some(sheet) = &mut sheet => sheet.add_row(&row)?,
                    (true, _) => all.rows.push(row),
                    (_, true) => output.json(&row.value)?,
                    _ => output.json(&row)?,
                }
            }
            if cursor.is_none() {
                break;
            }
        }
        sheet.map_or(Ok(()), |mut sheet| sheet.print(&mut output))?;
        if self.json {
            output.json(&all)?;
        } else if self.limit.unwrap_or(usize::MAX) == left {
            logging::note("no committed row matches");
        }
        output.flush()
    }
}
