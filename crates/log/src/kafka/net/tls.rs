//! TLS, from PEM files, PEM text and PKCS#12 stores.

use std::fmt;
use std::io;
use std::path::Path;
use std::sync::Arc;

use p12_keystore::{KeyStore, Pkcs12Archive, Pkcs12ImportPolicy};
use pkcs8::{EncryptedPrivateKeyInfoRef, SecretDocument};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::{AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::kafka::config::{Material, Secret, TlsSettings};
use crate::tls;

const JKS_MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
const DER_SEQUENCE: u8 = 0x30;

type Result<T> = std::result::Result<T, String>;

pub struct Tls(TlsConnector);

enum Content {
    Pem(String),
    Pkcs12(Vec<u8>),
}

impl Tls {
    pub fn new(settings: &TlsSettings) -> Result<Self> {
        let provider = tls::provider();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &settings.trust {
            Some(trust) => authorities(trust, &settings.trust_password)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let verifier = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider.clone()).build();
        let verifier = verifier.map_err(|_| match &settings.trust {
            Some(trust) => format!("{trust} holds no certificate to trust"),
            None => "this system trusts no authority: set `ssl.truststore.location` or `ssl.ca.location`".to_owned(),
        })?;
        let versions =
            [(settings.allow_tls12, &rustls::version::TLS12), (settings.allow_tls13, &rustls::version::TLS13)];
        let versions: Vec<_> =
            versions.into_iter().filter_map(|(allowed, version)| allowed.then_some(version)).collect();
        let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(&versions);
        let builder = builder.map_err(|error| error.to_string())?;
        let builder = match settings.check_host_name {
            true => builder.with_webpki_verifier(verifier),
            false => builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyHostName(verifier))),
        };
        let config = match &settings.identity {
            None => builder.with_no_client_auth(),
            Some((chain, key)) => {
                let (certificates, private_key) = identity(chain, key, settings)?;
                let config = builder.with_client_auth_cert(certificates, private_key);
                config
                    .map_err(|error| format!("cannot use the key in {key} with the certificate in {chain}: {error}"))?
            }
        };
        Ok(Self(TlsConnector::from(Arc::new(config))))
    }

    pub async fn connect(&self, address: &str, socket: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).map_err(|e| io::Error::new(io::ErrorKind::InvalidData, e))?;
        self.0.connect(name, socket).await
    }
}

/// For a token endpoint, which may be vouched for by the system's authorities or by the brokers'.
pub fn for_https(settings: Option<&TlsSettings>) -> Result<ClientConfig> {
    let theirs = match settings {
        Some(TlsSettings { trust: Some(trust), trust_password, .. }) => authorities(trust, trust_password)?,
        _ => Vec::new(),
    };
    Ok(tls::client(theirs, true)?.with_no_client_auth())
}

pub fn describe(error: &rustls::Error) -> String {
    use AlertDescription::{BadCertificate, CertificateExpired, CertificateRequired, CertificateUnknown, UnknownCA};
    match error {
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            "its certificate is not trusted: put its authority in `ssl.truststore.location` or `ssl.ca.location`".into()
        }
        rustls::Error::InvalidCertificate(reason) => format!("its certificate is not valid: {reason}"),
        rustls::Error::AlertReceived(
            alert @ (BadCertificate | CertificateExpired | CertificateRequired | CertificateUnknown | UnknownCA),
        ) => format!("it wants a client certificate that it trusts, from `ssl.keystore.location` ({alert:?})"),
        rustls::Error::InvalidMessage(_) => "it does not speak TLS: check `security.protocol`".into(),
        other => format!("TLS failed: {other}"),
    }
}

fn authorities(trust: &Material, password: &Secret) -> Result<Vec<CertificateDer<'static>>> {
    if let Material::File(folder) = trust
        && folder.is_dir()
    {
        return Ok(rustls_native_certs::load_certs_from_paths(None, Some(folder)).certs);
    }
    match read(trust)? {
        Content::Pem(pem) => certificates(trust, &pem),
        Content::Pkcs12(store) => {
            let archive = Pkcs12Archive::from_pkcs12(&store, password.expose())
                .map_err(|error| format!("cannot open {trust}: check `ssl.truststore.password` ({error})"))?;
            Ok(archive.certs.iter().map(|bag| bag.cert.as_der().to_vec().into()).collect())
        }
    }
}

fn identity(
    chain: &Material,
    key: &Material,
    settings: &TlsSettings,
) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    match (read(chain)?, read(key)?) {
        (Content::Pem(chain_pem), Content::Pem(key_pem)) => {
            Ok((certificates(chain, &chain_pem)?, private_key(key, &key_pem, settings.key_password.as_ref())?))
        }
        (Content::Pkcs12(store), Content::Pkcs12(same)) if store == same => {
            let store = KeyStore::from_pkcs12(&store, settings.store_password.expose(), Pkcs12ImportPolicy::Strict)
                .map_err(|error| format!("cannot open {key}: check `ssl.keystore.password` ({error})"))?;
            let (_, entry) = store.private_key_chain().ok_or_else(|| format!("{key} holds no private key"))?;
            let chain = entry.certs().iter().map(|certificate| certificate.as_der().to_vec().into()).collect();
            Ok((chain, PrivatePkcs8KeyDer::from(entry.key().as_der().to_vec()).into()))
        }
        _ => Err(format!("{chain} and {key} must both be PEM")),
    }
}

fn read(material: &Material) -> Result<Content> {
    let path: &Path = match material {
        Material::Inline { pem, .. } => return Ok(Content::Pem(pem.expose().to_owned())),
        Material::File(path) => path,
    };
    match std::fs::read(path).map_err(|error| format!("cannot read {material}: {error}"))? {
        bytes if bytes.starts_with(&JKS_MAGIC) => Err(format!(
            "{material} is a JKS store, which is not supported: convert it with `keytool -importkeystore -srckeystore \
             {material} -destkeystore store.p12 -deststoretype PKCS12`"
        )),
        bytes if bytes.first() == Some(&DER_SEQUENCE) && str::from_utf8(&bytes).is_err() => Ok(Content::Pkcs12(bytes)),
        bytes => Ok(Content::Pem(String::from_utf8_lossy(&bytes).into_owned())),
    }
}

/// Each section's label, and the section with its usual line breaks. In a properties file they are mostly lost.
fn sections(pem: &str) -> impl Iterator<Item = (&str, String)> {
    pem.split("-----BEGIN ").skip(1).filter_map(|section| {
        let (label, rest) = section.split_once("-----")?;
        let body: Vec<_> = rest.split_once("-----END")?.0.chars().filter(|c| !c.is_whitespace()).collect();
        let lines: String = body.chunks(64).flat_map(|line| line.iter().chain(&['\n'])).collect();
        Some((label, format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")))
    })
}

fn certificates(material: &Material, pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found = sections(pem).filter(|(label, _)| *label == "CERTIFICATE");
    let found = found.map(|(_, section)| CertificateDer::from_pem_slice(section.as_bytes()).ok());
    let found = found.collect::<Option<Vec<_>>>().ok_or_else(|| format!("a certificate in {material} is damaged"))?;
    if found.is_empty() { Err(format!("{material} holds no PEM certificate")) } else { Ok(found) }
}

/// The parsers' own errors are left out, as they may quote the key.
fn private_key(material: &Material, pem: &str, password: Option<&Secret>) -> Result<PrivateKeyDer<'static>> {
    let found = sections(pem).find(|(label, _)| label.ends_with("PRIVATE KEY"));
    let (label, section) = found.ok_or_else(|| format!("{material} holds no PEM private key"))?;
    let damaged = || format!("the private key in {material} is damaged");
    if pem.contains("Proc-Type:") {
        return Err(format!(
            "the key in {material} is encrypted in OpenSSL's old way: convert it with `openssl pkcs8 -topk8`"
        ));
    }
    if label != "ENCRYPTED PRIVATE KEY" {
        return PrivateKeyDer::from_pem_slice(section.as_bytes()).map_err(|_| damaged());
    }
    let password = password.ok_or_else(|| format!("the key in {material} is encrypted: set `ssl.key.password`"))?;
    let (_, document) = SecretDocument::from_pem(&section).map_err(|_| damaged())?;
    let encrypted = EncryptedPrivateKeyInfoRef::try_from(document.as_bytes()).map_err(|_| damaged())?;
    let key = encrypted.decrypt(password.expose()).map_err(|_| {
        format!("cannot decrypt the key in {material}: check `ssl.key.password`, and that its scheme is PBES2")
    })?;
    Ok(PrivatePkcs8KeyDer::from(key.as_bytes().to_vec()).into())
}

impl fmt::Display for Material {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Inline { setting, .. } => f.write_str(setting),
        }
    }
}

/// Checks all but the name, which is what an empty `ssl.endpoint.identification.algorithm` asks for.
#[derive(Debug)]
struct AnyHostName(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for AnyHostName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> std::result::Result<ServerCertVerified, rustls::Error> {
        // The name is checked last, so this error means that the chain is good.
        match self.0.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) => Ok(ServerCertVerified::assertion()),
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
