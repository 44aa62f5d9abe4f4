//! `anabranch validate`

use std::collections::BTreeMap;
use std::path::PathBuf;

use anabranch::{Document, Variables};

use super::failure::{Failure, Outcome};
use super::output::Output;
use super::search::{self, Found};
use super::terminal::GOOD;
use super::variables::VariableArgs;
use super::{DEFAULT_FOLDER, topology_file};

const EXAMPLES: &str = "\
Examples:
  anabranch validate
  anabranch validate revenue.yaml --var minimum=10";

/// Check topology files without running them
///
/// Finds what `run` would reject: mistakes in the YAML, unknown names, bad expressions, and one name used twice in a
/// folder.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Validate {
    /// Files, or folders of .yaml and .yml files
    #[arg(value_name = "PATH", default_value = DEFAULT_FOLDER)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    variables: VariableArgs,
}

/// The file that has each name, in each folder.
type Names = BTreeMap<(PathBuf, String), PathBuf>;

impl Validate {
    pub fn execute(self) -> Outcome {
        let (variables, files) = (self.variables.variables()?, search::find(&self.paths));
        let (mut output, mut names, mut printed) = (Output::new(), Names::new(), Ok(()));
        let (total, mut invalid) = (files.len() as u64, 0);
        let mut documents = Vec::new();
        for found in files {
            match found.and_then(|found| check(found, &variables, &mut names, &mut documents)) {
                // The status must tell of every file, even if nobody reads the output.
                Ok(line) => printed = printed.and_then(|()| output.labelled(GOOD, "ok", line).and(output.flush())),
                Err(failure) => {
                    failure.report();
                    invalid += 1;
                }
            }
        }
        match (invalid, total) {
            (0, _) => self.variables.refuse_unused(&documents).and(printed),
            (_, 1) => Err(Failure::Reported),
            _ => Err(Failure::failed(format!("{invalid} of {total} files failed the check"))),
        }
    }
}

/// What to print about a valid file.
fn check(
    Found { path, folder }: Found,
    variables: &Variables,
    names: &mut Names,
    documents: &mut Vec<Document>,
) -> Outcome<String> {
    let topology = topology_file::load_in(&path, &folder, variables)?;
    // Only the text: the files that it refers to may be large.
    documents.push(Document::new("", &topology.document().text));
    let (file, name) = (path.display(), topology.name());
    let owner = names.entry((folder, name.to_owned())).or_insert_with(|| path.clone());
    if *owner != path {
        return Err(Failure::failed(format!("{file}: the name `{name}` is already taken by {}", owner.display())));
    }
    Ok(format!(" {file} ({name})"))
}
