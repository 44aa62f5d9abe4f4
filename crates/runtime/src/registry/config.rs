//! The address and credentials of a Schema Registry.

use std::fmt;
use std::path::PathBuf;

use rustls::ClientConfig;

use anabranch_log::tls;

/// How to reach a Schema Registry. `Debug` shows no credential.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct RegistryConfig {
    /// Its URL, which may hold `USER:PASSWORD@`. Several, with commas between them, are tried in turn.
    pub url: String,
    /// `USER:PASSWORD`, for basic authentication.
    pub user: Option<String>,
    /// A file with a bearer token. It is read for each request, so the token can be renewed.
    pub token_file: Option<PathBuf>,
    /// A PEM file of authorities to trust beside the system's.
    pub ca_file: Option<PathBuf>,
    /// A PEM file with a client certificate and its chain.
    pub certificate_file: Option<PathBuf>,
    /// A PEM file with that certificate's key, unless it is in the same file. It must not be encrypted.
    pub key_file: Option<PathBuf>,
}

impl RegistryConfig {
    /// The registry at `url`, with no credentials but those in it.
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), ..Self::default() }
    }

    pub(super) fn tls(&self, is_used: bool) -> Result<ClientConfig, String> {
        let authorities = self.ca_file.as_deref().map(tls::certificates).transpose()?;
        let builder = tls::client(authorities.unwrap_or_default(), is_used)?;
        let chain = match (&self.certificate_file, &self.key_file) {
            (None, None) => return Ok(builder.with_no_client_auth()),
            (None, Some(key)) => return Err(format!("the key in {} needs its certificate", key.display())),
            (Some(chain), _) => chain,
        };
        let file = self.key_file.as_ref().unwrap_or(chain);
        let key = tls::private_key(file)?;
        let config = builder.with_client_auth_cert(tls::certificates(chain)?, key);
        config.map_err(|error| format!("cannot use the key in {}: {error}", file.display()))
    }
}

impl fmt::Debug for RegistryConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegistryConfig").finish_non_exhaustive()
    }
}
