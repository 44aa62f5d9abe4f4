//! The flags that say which instance to talk to.

use std::path::PathBuf;

use anabranch::http::{ApiError, Credentials, Remote, Tokens};

use super::failure::{Failure, Outcome};

#[derive(clap::Args)]
#[command(next_help_heading = "Which instance to ask")]
pub struct RemoteArgs {
    /// The address of any instance of the application
    #[arg(long, env = "ANABRANCH_URL", value_name = "URL", default_value = "http://127.0.0.1:7420")]
    url: String,
    /// A file with a bearer token. Of several in one file, the one with the highest role is used
    #[arg(long, env = "ANABRANCH_TOKEN_FILE", value_name = "PATH")]
    token_file: Option<PathBuf>,
    /// Authorities, in PEM, that vouch for its certificate, beside the system's
    #[arg(long, env = "ANABRANCH_TLS_CA", value_name = "PATH")]
    tls_ca: Option<PathBuf>,
}

impl RemoteArgs {
    pub fn remote(&self) -> Outcome<Remote> {
        let tokens = self.token_file.as_ref().map(Tokens::from_file).transpose()?;
        let token = tokens.map(|tokens| tokens.strongest().clone());
        let credentials = self.tls_ca.iter().try_fold(Credentials::new(token), Credentials::trusting)?;
        let scheme = if self.url.contains("://") { "" } else { "http://" };
        Remote::new(&format!("{scheme}{}", self.url), credentials).map_err(Failure::usage)
    }
}

/// An instance's message, with the flag that would help.
pub fn explain(error: &ApiError) -> String {
    match &*error.code {
        "unauthorized" => "the instance needs a valid token; give a file that has one with --token-file".to_owned(),
        "forbidden" if error.message.contains("role") => format!("{error}; give another token with --token-file"),
        _ => error.to_string(),
    }
}
