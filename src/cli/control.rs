//! `anabranch pause`, `resume`, `restart`, `skip`, `rebuild`, `reset` and `purge`

use std::io::{self, BufRead, IsTerminal, Write};

use anabranch::http::Change;

use super::failure::{Failure, Outcome};
use super::output::Output;
use super::remote::RemoteArgs;
use super::terminal::printable_line;
use super::wording::counted;

#[derive(clap::Subcommand)]
pub enum Control {
    /// Stop a topology from taking records, on every instance, until `resume`
    #[command(after_help = "Examples:\n  anabranch pause revenue")]
    Pause(Target),
    /// End a pause
    #[command(after_help = "Examples:\n  anabranch resume revenue")]
    Resume(Target),
    /// Close a topology's tasks, and open them again from their committed progress
    #[command(after_help = "Examples:\n  anabranch restart revenue")]
    Restart(Target),
    /// Pass over the records at which a topology's tasks failed
    #[command(after_help = "Examples:\n  anabranch skip revenue\n  anabranch skip revenue --while-failing")]
    Skip {
        /// Also pass over the records that follow, until one succeeds, the input ends or 30 s have passed
        #[arg(long, env = "ANABRANCH_WHILE_FAILING")]
        while_failing: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Compute a topology's state again while it runs, and write the rows that differ
    #[command(after_help = "Examples:\n  anabranch rebuild revenue\n  anabranch rebuild revenue --force --yes")]
    Rebuild {
        /// Do it from what is left, even if input that the state was built from is gone
        #[arg(long, env = "ANABRANCH_FORCE")]
        force: bool,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        target: Target,
    },
    /// Empty a topology's state and move its inputs. What it has written stays
    #[command(
        after_help = "Examples:\n  anabranch reset revenue\n  anabranch reset revenue --to 2025-01-31T09:00:00Z --yes"
    )]
    Reset {
        /// `earliest`, `latest`, a time such as 2025-03-01T10:15Z, or milliseconds [default: each source's `start`]
        #[arg(long, env = "ANABRANCH_TO", value_name = "WHERE")]
        to: Option<String>,
        /// Do it even if input that the state was built from has expired
        #[arg(long, env = "ANABRANCH_FORCE")]
        force: bool,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        target: Target,
    },
    /// Delete the state, progress and internal topics that a removed topology left
    #[command(after_help = "Examples:\n  anabranch purge revenue --yes")]
    Purge {
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        target: Target,
    },
}

#[derive(clap::Args)]
pub struct Target {
    /// The topology's name
    name: String,
    #[command(flatten)]
    remote: RemoteArgs,
}

#[derive(clap::Args)]
pub struct Consent {
    /// Do not ask first
    #[arg(long, short, env = "ANABRANCH_YES")]
    yes: bool,
}

impl Control {
    pub async fn execute(self) -> Outcome {
        let mut query = Vec::new();
        let (action, target) = match self {
            Self::Pause(target) => ("pause", target),
            Self::Resume(target) => ("resume", target),
            Self::Restart(target) => ("restart", target),
            Self::Skip { while_failing, target } => {
                query.extend(while_failing.then(|| ("while_failing", "true".to_owned())));
                ("skip", target)
            }
            Self::Rebuild { force, consent, target } => {
                if force {
                    consent
                        .obtain(&format!("replaces the state of `{}` by what its input still gives", target.name))?;
                    query.push(("force", "true".to_owned()));
                }
                ("rebuild", target)
            }
            Self::Reset { to, force, consent, target } => {
                consent.obtain(&format!("empties the state of `{}` and moves its inputs", target.name))?;
                query.extend(to.map(|to| ("to", to)));
                query.extend(force.then(|| ("force", "true".to_owned())));
                ("reset", target)
            }
            Self::Purge { consent, target } => {
                consent.obtain(&format!("deletes the state and progress of `{}` for good", target.name))?;
                ("purge", target)
            }
        };
        let path = ["v1", "topologies", &target.name, action];
        let change: Change = target.remote.remote()?.call("POST", &path, &query, Vec::new()).await?;
        let mut output = Output::new();
        let records = change.skipped.map(|count| format!(" {}", counted(count, "record"))).unwrap_or_default();
        output.line(format_args!("{}: {}{records}", change.name, change.outcome.unwrap_or_default()))?;
        let printed = output.flush();
        change.error.map_or(printed, |error| Err(error.into()))
    }
}

impl Consent {
    /// `effect` completes "this ...".
    fn obtain(&self, effect: &str) -> Outcome {
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return Err(Failure::usage(format!("this {effect}; give --yes to go ahead")));
        }
        write!(io::stderr(), "This {}. Go ahead? [y/N] ", printable_line(effect))?;
        let mut answer = String::new();
        io::stdin().lock().read_line(&mut answer)?;
        let agrees = ["y", "yes"].iter().any(|yes| answer.trim().eq_ignore_ascii_case(yes));
        agrees.then_some(()).ok_or_else(|| Failure::failed("nothing was changed"))
    }
}
