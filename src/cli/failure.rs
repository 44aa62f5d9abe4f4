//! How a command ends when it does not succeed.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use super::remote;
use super::terminal::printable;

pub type Outcome<T = ()> = Result<T, Failure>;

/// Why a command stopped early.
#[derive(Debug)]
pub enum Failure {
    /// The arguments did not parse, or asked for help.
    Arguments(clap::Error),
    /// The arguments parsed, but make no sense.
    Usage(String),
    Failed(String),
    /// The work failed, and the command has said why.
    Reported,
    /// Nobody reads the output any more, which is no error.
    PipeClosed,
}

impl Failure {
    pub fn usage(message: impl Display) -> Self {
        Self::Usage(message.to_string())
    }

    pub fn failed(message: impl Display) -> Self {
        Self::Failed(message.to_string())
    }

    pub fn unreadable(path: &Path, error: &io::Error) -> Self {
        Self::failed(format!("cannot read {}: {error}", path.display()))
    }

    /// Says what happened, and gives the exit status. A command that goes on after a failure calls it too.
    pub fn report(self) -> ExitCode {
        ExitCode::from(match self {
            Self::Arguments(error) => {
                // With standard error gone as well, the status is all that is left to tell.
                let _ = match error.use_stderr() {
                    true => io::stderr().write_all(printable(&error.to_string()).as_bytes()),
                    false => error.print(),
                };
                if error.use_stderr() { 2 } else { 0 }
            }
            Self::Usage(message) => {
                super::logging::error(&message);
                2
            }
            Self::Failed(message) => {
                super::logging::error(&message);
                1
            }
            Self::Reported => 1,
            Self::PipeClosed => 0,
        })
    }
}

impl<E: std::error::Error + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        let error: &dyn std::error::Error = &error;
        Self::Failed(error.downcast_ref().map_or_else(|| error.to_string(), remote::explain))
    }
}
