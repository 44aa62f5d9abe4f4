//! `anabranch tap`

use serde::Deserialize;
use serde_json::value::RawValue;

use super::failure::{Failure, Outcome};
use super::output::Output;
use super::remote::RemoteArgs;
use super::{logging, signals};

const EXAMPLES: &str = "\
Examples:
  anabranch tap revenue
  anabranch tap revenue orders --values --max 10
  anabranch tap revenue 'hourly/filter #1'";

/// Watch a sample of the records that go by, on every instance
///
/// Each is one JSON object. They are seen before they are committed, and a tap never slows the flow.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Tap {
    /// The topology's name
    name: String,
    /// A flow, a source, a table, or a step as FLOW/STEP [default: the last flow in the file]
    flow: Option<String>,
    /// The most records a second from each instance
    #[arg(long, env = "ANABRANCH_RATE", value_name = "N", default_value_t = 100)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    rate: u32,
    /// Stop after this many records
    #[arg(long, env = "ANABRANCH_MAX", value_name = "N")]
    max: Option<u64>,
    /// Print only the values
    #[arg(long, env = "ANABRANCH_VALUES")]
    values: bool,
    #[command(flatten)]
    remote: RemoteArgs,
}

#[derive(Deserialize)]
struct Sample<'a> {
    #[serde(borrow)]
    value: &'a RawValue,
}

impl Tap {
    pub async fn execute(self) -> Outcome {
        let flow = self.flow.clone().map(|flow| ("flow", flow));
        let query: Vec<_> = flow.into_iter().chain([("rate", self.rate.to_string())]).collect();
        let mut samples = self.remote.remote()?.events(&["v1", "topologies", &self.name, "tap"], &query).await?;
        let (mut output, mut stop) = (Output::new(), std::pin::pin!(signals::stop_requested()?));
        logging::note(format!("tapping `{}`; Ctrl-C stops", self.name));
        for _ in 0..self.max.unwrap_or(u64::MAX) {
            let sample = tokio::select! {
                sample = samples.next() => sample.map_err(Failure::failed)?,
                () = &mut stop => break,
            };
            let line = if self.values { serde_json::from_str::<Sample<'_>>(&sample)?.value.get() } else { &sample };
            output.data(line.as_bytes()).and(output.flush())?;
        }
        Ok(())
    }
}
