//! The flags that name a Schema Registry.

use std::path::PathBuf;

use anabranch::{RegistryConfig, SchemaRegistry};

use super::failure::{Failure, Outcome};

#[derive(clap::Args)]
#[command(next_help_heading = "Schema Registry")]
pub struct RegistryArgs {
    /// A Confluent-compatible Schema Registry, or several with commas between them
    #[arg(long, env = "ANABRANCH_SCHEMA_REGISTRY", value_name = "URL")]
    schema_registry: Option<String>,
    /// For basic authentication. Prefer the variable, which other users cannot list
    #[arg(long, env = "ANABRANCH_SCHEMA_REGISTRY_USER", value_name = "USER:PASSWORD", requires = "schema_registry")]
    schema_registry_user: Option<String>,
    /// A file with a bearer token, which is read for each request
    #[arg(long, env = "ANABRANCH_SCHEMA_REGISTRY_TOKEN_FILE", value_name = "PATH", requires = "schema_registry")]
    schema_registry_token_file: Option<PathBuf>,
    /// A PEM file of authorities to trust beside the system's
    #[arg(long, env = "ANABRANCH_SCHEMA_REGISTRY_CA", value_name = "PATH", requires = "schema_registry")]
    schema_registry_ca: Option<PathBuf>,
    /// A PEM file with a client certificate
    #[arg(long, env = "ANABRANCH_SCHEMA_REGISTRY_CERT", value_name = "PATH", requires = "schema_registry")]
    schema_registry_cert: Option<PathBuf>,
    /// A PEM file with that certificate's key [default: the certificate's file]
    #[arg(long, env = "ANABRANCH_SCHEMA_REGISTRY_KEY", value_name = "PATH", requires = "schema_registry_cert")]
    schema_registry_key: Option<PathBuf>,
}

impl RegistryArgs {
    /// An empty URL is none, so that one command can do without the variable's.
    pub fn registry(&self) -> Outcome<Option<SchemaRegistry>> {
        let Some(url) = self.schema_registry.as_ref().filter(|url| !url.is_empty()) else { return Ok(None) };
        let mut config = RegistryConfig::new(url);
        config.user = self.schema_registry_user.clone();
        config.token_file = self.schema_registry_token_file.clone();
        config.ca_file = self.schema_registry_ca.clone();
        config.certificate_file = self.schema_registry_cert.clone();
        config.key_file = self.schema_registry_key.clone();
        SchemaRegistry::new(&config).map(Some).map_err(Failure::usage)
    }
}
