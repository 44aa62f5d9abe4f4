//! `anabranch add` and `anabranch remove`

use std::path::PathBuf;

use anabranch::EditPlan;
use anabranch::http::Change;

use super::failure::{Failure, Outcome};
use super::output::Output;
use super::remote::RemoteArgs;
use super::topology_file::Upload;
use super::wording::first_few;
use super::{edit_effects, logging};

const ADD_EXAMPLES: &str = "\
Examples:
  anabranch add revenue.yaml
  anabranch add revenue.yaml --all";

const REMOVE_EXAMPLES: &str = "\
Examples:
  anabranch remove revenue --all";

/// Add or replace a topology, by saving its file into an instance's watched folder
///
/// The lookup tables and schemas that the file refers to are saved with it, if the instance lacks them.
#[derive(clap::Args)]
#[command(after_help = ADD_EXAMPLES)]
pub struct Add {
    /// The topology file
    file: PathBuf,
    /// Replace the referenced files that the instance has with other content. A rollback does not restore them
    #[arg(long, env = "ANABRANCH_REPLACE_FILES")]
    replace_files: bool,
    /// Send only the text, and use the referenced files that the instance has
    #[arg(long, env = "ANABRANCH_NO_FILES")]
    no_files: bool,
    /// With --all, save on the instances that answer even if another does not
    #[arg(long, env = "ANABRANCH_PARTIAL")]
    partial: bool,
    #[command(flatten)]
    args: ChangeArgs,
}

/// Remove a topology, by deleting its file from an instance's watched folder
///
/// Its state and progress stay until `purge`, so adding it again resumes.
#[derive(clap::Args)]
#[command(after_help = REMOVE_EXAMPLES)]
pub struct Remove {
    /// The topology's name
    name: String,
    #[command(flatten)]
    args: ChangeArgs,
}

#[derive(clap::Args)]
struct ChangeArgs {
    /// Do it on every instance. Repeating it is safe
    #[arg(long, env = "ANABRANCH_ALL")]
    all: bool,
    /// Print the instance's answer as JSON
    #[arg(long, env = "ANABRANCH_JSON")]
    json: bool,
    #[command(flatten)]
    remote: RemoteArgs,
}

impl Add {
    pub async fn execute(self) -> Outcome {
        if self.no_files && self.replace_files {
            return Err(Failure::usage("--no-files sends no file, so it cannot go with --replace-files"));
        }
        let mut upload = Upload::read(&self.file, self.no_files)?;
        (upload.save.partial, upload.save.replace_files) = (self.partial, self.replace_files);
        let remote = self.args.remote.remote()?;
        // Afterwards there would be no edit left to plan. If the plan fails, so does the save, which says why.
        let plan = if self.args.json { None } else { upload.plan(&remote).await.ok() };
        let change = match upload.put(&remote, self.args.all).await {
            Err(error) if error.code == "unreachable" && error.instance.is_some() => {
                return Err(Failure::failed(format!("{error}; --partial saves on the instances that answer")));
            }
            answer => answer.map_err(|error| upload.problem(&error))?,
        };
        if !upload.save.files.is_empty() {
            logging::note(format_args!("took along {}", first_few(&Vec::from_iter(upload.save.files.into_keys()))));
        }
        show_change(change, plan, self.args.json)
    }
}

impl Remove {
    pub async fn execute(self) -> Outcome {
        let (path, query) = (["v1", "topologies", &self.name], [("all", self.args.all.to_string())]);
        show_change(self.args.remote.remote()?.call("DELETE", &path, &query, Vec::new()).await?, None, self.args.json)
    }
}

/// Prints how a change went on each instance and what its `plan` does, and fails if it failed on any.
pub fn show_change(change: Change, plan: Option<EditPlan>, as_json: bool) -> Outcome {
    let mut output = Output::new();
    if as_json {
        output.json(&change)?;
    } else if change.instances.is_empty() {
        output.line(format_args!("{}: {}", change.name, change.outcome.as_deref().unwrap_or_default()))?;
    } else {
        for on in &change.instances {
            let failure = |error| format!("{}: {error}", on.outcome.as_deref().unwrap_or("failed"));
            let outcome = on.error.as_ref().map(failure).or(on.outcome.clone());
            output.line(format_args!("{} on {}: {}", change.name, on.instance, outcome.unwrap_or_default()))?;
        }
    }
    if !as_json && !change.waits_for.is_empty() {
        let instances = first_few(&change.waits_for);
        output.line(format_args!("it is saved, and takes effect once {instances} answers or has left the group"))?;
    }
    if let Some(plan) = plan
        .filter(|_| change.outcome.as_deref() != Some("saved"))
        .filter(|plan| change.revision.as_ref() == Some(&plan.revision))
    {
        edit_effects::show_made(&plan, &mut output)?;
    }
    let printed = output.flush();
    change.error.map_or(printed, |error| Err(error.into()))
}
