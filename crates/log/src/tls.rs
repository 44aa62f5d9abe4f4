//! TLS set-up shared by the Kafka client, the Schema Registry client, and both ends of the HTTP API.

use std::path::Path;
use std::sync::Arc;

use rustls::client::WantsClientCert;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore};

/// The cryptography for TLS. Each configuration is given it explicitly, so that a program which embeds anabranch can
/// still choose the default provider of its process.
#[expect(deprecated, reason = "it lacks post-quantum key exchange, but SCRAM needs ring anyway and the other is large")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A client configuration that trusts `authorities` and the system's authorities. Loading the system's takes time, so
/// that is skipped unless TLS `is_used`.
pub fn client(
    authorities: impl IntoIterator<Item = CertificateDer<'static>>,
    is_used: bool,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, String> {
    let mut roots = RootCertStore::empty();
    if is_used {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    roots.add_parsable_certificates(authorities);
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    Ok(builder.map_err(|error| error.to_string())?.with_root_certificates(roots))
}

/// The certificates in a PEM file. It is an error if the file has none.
pub fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let found = found.and_then(|found| if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) });
    found.map_err(|error| unreadable(file, "certificate", error))
}

pub fn private_key(file: &Path) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_file(file).map_err(|error| unreadable(file, "private key that is not encrypted", error))
}

/// The parser's own errors are left out, as they may quote a key.
fn unreadable(file: &Path, wanted: &str, error: pem::Error) -> String {
    let cause = if let pem::Error::Io(error) = error { error.to_string() } else { format!("it holds no PEM {wanted}") };
    format!("cannot read {}: {cause}", file.display())
}
