//! The `--var` flag.

use std::path::Path;

use anabranch::{Document, Topology, Variables};

use super::failure::{Failure, Outcome};
use super::{logging, topology_file};

#[derive(clap::Args)]
pub struct VariableArgs {
    /// Override one of the `vars` of every topology, or with TOPOLOGY.NAME of one; may be repeated. The variable
    /// ANABRANCH_VAR_<NAME> does the same
    #[arg(long = "var", env = "ANABRANCH_VAR", value_name = "NAME=VALUE")]
    overrides: Vec<String>,
}

impl VariableArgs {
    /// The environment's overrides, and the flags' over those.
    pub fn variables(&self) -> Outcome<Variables> {
        let mut variables = Variables::from_env();
        for pair in &self.overrides {
            // Not checked by clap, whose message would show what may be a secret.
            let named = pair.split_once('=').filter(|(name, _)| !name.is_empty());
            let (name, value) = named.ok_or_else(|| Failure::usage("--var takes NAME=VALUE"))?;
            variables.set(name, value);
        }
        Ok(variables)
    }

    /// Refuses an override that none of the command's `documents` declares, since it is most likely mistyped.
    pub fn refuse_unused<'a>(&self, documents: impl IntoIterator<Item = &'a Document>) -> Outcome {
        for unused in self.variables()?.unused(documents) {
            match unused.may_be_for_others {
                true => logging::warning(unused),
                false => return Err(Failure::usage(unused)),
            }
        }
        Ok(())
    }

    /// Whether `--var` is on the command line, rather than in the environment or nowhere.
    pub fn is_given(&self) -> bool {
        let inherited = std::env::var("ANABRANCH_VAR").ok();
        self.overrides.iter().any(|pair| Some(pair) != inherited.as_ref())
    }

    /// Compiles the one file that a command works on.
    pub fn load(&self, file: &Path) -> Outcome<Topology> {
        let topology = topology_file::load(file, &self.variables()?)?;
        self.refuse_unused([topology.document()])?;
        Ok(topology)
    }
}
