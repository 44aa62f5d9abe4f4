//! `anabranch redrive`

use super::failure::Outcome;
use super::output::Output;
use super::remote::RemoteArgs;
use super::wording::counted;

const EXAMPLES: &str = "\
Examples:
  anabranch redrive revenue";

/// Feed a topology's dead letters back to it, each once, at the step where it failed
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Redrive {
    /// The topology's name
    name: String,
    /// Leave for good the dead letters whose step the topology no longer has
    #[arg(long, env = "ANABRANCH_FORCE")]
    force: bool,
    /// Print the instance's answer as JSON
    #[arg(long, env = "ANABRANCH_JSON")]
    json: bool,
    #[command(flatten)]
    remote: RemoteArgs,
}

impl Redrive {
    pub async fn execute(self) -> Outcome {
        let (path, query) = (["v1", "topologies", &self.name, "redrive"], [("force", self.force.to_string())]);
        let done: anabranch::Redrive = self.remote.remote()?.call("POST", &path, &query, Vec::new()).await?;
        let mut output = Output::new();
        if self.json {
            return output.json(&done).and_then(|()| output.flush());
        }
        output.line(format_args!("{}: redrove {}", done.name, counted(done.redriven, "dead letter")))?;
        if done.passed_over > 0 {
            output.line(format_args!(
                "{} passed over: a rebuild has read their records again. Only another rebuild counts those that failed there too",
                done.passed_over
            ))?;
        }
        for left in &done.left {
            output.line(format_args!("{} left: {}", left.count, left.cause))?;
        }
        output.flush()
    }
}
