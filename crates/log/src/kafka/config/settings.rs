//! Turns named settings into typed ones. Each setting is consumed once, and whatever is left over is reported.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;

use super::jaas::{self, Jaas};
use super::{KafkaConfig, RawSetting, Secret};

const DEFAULT_PORT: u16 = 9092;
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_API_TIMEOUT: Duration = Duration::from_secs(30);

/// A setting that starts like this and is not understood could leave a connection less safe than its author meant.
const SECURITY_PREFIXES: [&str; 5] = ["security.", "ssl.", "sasl.", "enable.ssl.", "enable.sasl."];
/// The security settings that can be ignored: they only tune timing, or belong to a mechanism that is refused anyway.
const HARMLESS_PREFIXES: [&str; 5] =
    ["sasl.login.refresh.", "sasl.login.retry.", "sasl.login.connect.", "sasl.login.read.", "sasl.kerberos."];

type Result<T> = std::result::Result<T, String>;

#[derive(Debug)]
pub struct Settings {
    /// Each is `host:port`.
    pub bootstrap: Vec<String>,
    pub client_id: String,
    pub connect_timeout: Duration,
    /// How long one reply may take, beyond any wait that the request asks for.
    pub request_timeout: Duration,
    /// How long a call keeps retrying transient errors.
    pub api_timeout: Duration,
    /// For new topics. -1 is the broker's default.
    pub replication_factor: i16,
    /// The newest transaction protocol to use.
    pub transaction_version: i16,
    pub tls: Option<TlsSettings>,
    pub login: Option<Login>,
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub struct TlsSettings {
    /// The authorities to trust. Without any, the system's.
    pub trust: Option<Material>,
    pub trust_password: Secret,
    /// The client's own chain and key. Both may name one store.
    pub identity: Option<(Material, Material)>,
    pub store_password: Secret,
    pub key_password: Option<Secret>,
    pub check_host_name: bool,
    pub allow_tls12: bool,
    pub allow_tls13: bool,
}

/// Certificates or a key.
#[derive(Clone, Debug)]
pub enum Material {
    File(PathBuf),
    Inline { setting: String, pem: Secret },
}

#[derive(Debug)]
pub enum Login {
    Plain { username: String, password: Secret },
    Scram { hash: ScramHash, username: String, password: Secret, delegation_token: bool },
    OAuthBearer { source: TokenSource, extensions: Vec<(String, Secret)> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScramHash {
    Sha256,
    Sha512,
}

#[derive(Debug)]
pub enum TokenSource {
    /// The client credentials grant. The URL is secret because it may carry a password.
    Endpoint { url: Secret, client_id: String, client_secret: Secret, scope: Option<String> },
    /// A token that something else keeps fresh.
    File(PathBuf),
}

/// The settings that have not been used yet.
struct UnusedSettings {
    entries: BTreeMap<String, RawSetting>,
    warnings: Vec<String>,
}

/// One setting that was present.
struct Setting {
    /// As messages show it.
    name: String,
    value: Secret,
}

impl Settings {
    pub fn of(config: KafkaConfig) -> Result<Self> {
        let mut unused = UnusedSettings { entries: config.entries, warnings: Vec::new() };
        let protocol = unused.take(&["security.protocol"]);
        let (use_tls, use_sasl) = match &protocol {
            None => (false, false),
            Some(protocol) => protocol.one_of(&[
                ("PLAINTEXT", (false, false)),
                ("SSL", (true, false)),
                ("SASL_PLAINTEXT", (false, true)),
                ("SASL_SSL", (true, true)),
            ])?,
        };
        let mut settings = Self {
            bootstrap: unused.bootstrap(&config.brokers)?,
            client_id: unused.text(&["client.id"]).unwrap_or_else(|| "anabranch".to_owned()),
            connect_timeout: unused.millis(&["socket.connection.setup.timeout.ms"], DEFAULT_CONNECT_TIMEOUT)?,
            request_timeout: unused.millis(&["request.timeout.ms", "socket.timeout.ms"], DEFAULT_REQUEST_TIMEOUT)?,
            api_timeout: unused.millis(&["default.api.timeout.ms"], DEFAULT_API_TIMEOUT)?,
            replication_factor: unused.number(&["replication.factor"], -1, i16::MAX.into())?.map_or(-1, |n| n as i16),
            transaction_version: unused.number(&["transaction.version"], 1, 2)?.map_or(2, |n| n as i16),
            tls: use_tls.then(|| unused.tls()).transpose()?,
            login: use_sasl.then(|| unused.login()).transpose()?,
            warnings: Vec::new(),
        };
        // Nothing used the remaining settings. Refuse those that are about security, and warn about the others.
        for (key, entry) in unused.entries {
            let name = entry.name(&key);
            let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| key.starts_with(prefix));
            let layer_is_off =
                (!use_tls && starts(&["ssl.", "enable.ssl."])) || (!use_sasl && starts(&["sasl.", "enable.sasl."]));
            match &protocol {
                None if layer_is_off => {
                    return Err(format!("{name} is set but `security.protocol` is not, so it would protect nothing"));
                }
                Some(protocol) if layer_is_off => {
                    unused
                        .warnings
                        .push(format!("{name} has no effect, as `security.protocol` is {}", protocol.text()));
                }
                _ if starts(&SECURITY_PREFIXES) && !starts(&HARMLESS_PREFIXES) => {
                    return Err(format!("{name} is not supported here, and is not safe to ignore"));
                }
                _ => unused.warnings.push(format!("{name} is not supported, and has no effect")),
            }
        }
        settings.warnings = unused.warnings;
        Ok(settings)
    }
}

impl UnusedSettings {
    /// Takes a setting under any of its names, and warns if it has several.
    fn take(&mut self, keys: &[&str]) -> Option<Setting> {
        let mut present = keys.iter().filter_map(|key| self.entries.remove_entry(*key)).collect::<Vec<_>>();
        // What was set directly overrides a file, as it does under the same name.
        present.sort_by_key(|(_, entry)| entry.place.is_some());
        let mut present =
            present.into_iter().map(|(key, entry)| Setting { name: entry.name(&key), value: entry.value });
        let taken = present.next()?;
        self.warnings.extend(present.map(|other| format!("{} is overridden by {}", other.name, taken.name)));
        Some(taken)
    }

    fn text(&mut self, keys: &[&str]) -> Option<String> {
        self.take(keys).map(|taken| taken.text().to_owned())
    }

    fn secret(&mut self, keys: &[&str]) -> Option<Secret> {
        self.take(keys).map(|taken| Secret::new(taken.text()))
    }

    fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        self.take(&[key]).map(|taken| taken.one_of(choices)).transpose()
    }

    fn number(&mut self, keys: &[&str], least: i32, most: i32) -> Result<Option<i32>> {
        let Some(taken) = self.take(keys) else { return Ok(None) };
        match taken.text().parse() {
            Ok(number) if (least..=most).contains(&number) => Ok(Some(number)),
            _ => Err(format!("{} must be a whole number from {least} to {most}", taken.name)),
        }
    }

    fn millis(&mut self, keys: &[&str], default: Duration) -> Result<Duration> {
        Ok(self.number(keys, 1, i32::MAX)?.map_or(default, |millis| Duration::from_millis(millis as u64)))
    }

    fn material(&mut self, file_keys: &[&str], inline_keys: &[&str]) -> Result<Option<Material>> {
        match (self.take(file_keys), self.take(inline_keys)) {
            (Some(file), Some(inline)) => Err(format!("{} and {} cannot both be set", file.name, inline.name)),
            (Some(file), None) => Ok(Some(Material::File(file.text().into()))),
            (None, inline) => Ok(inline.map(|inline| Material::Inline { setting: inline.name, pem: inline.value })),
        }
    }

    fn bootstrap(&mut self, given: &str) -> Result<Vec<String>> {
        let setting = self.take(&["bootstrap.servers", "metadata.broker.list"]);
        let list = match &setting {
            Some(setting) if given.trim().is_empty() => setting.text(),
            Some(setting) if setting.text() != given => {
                self.warnings.push(format!("{} is overridden by the brokers given, {given}", setting.name));
                given
            }
            _ => given,
        };
        let addresses = list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(address);
        let addresses = addresses.collect::<Result<Vec<_>>>()?;
        if addresses.is_empty() {
            return Err("no broker is named: give at least one HOST:PORT".to_owned());
        }
        Ok(addresses)
    }

    fn tls(&mut self) -> Result<TlsSettings> {
        // A store's content tells its type. Java, too, reads PKCS#12 from a store that is declared as JKS.
        for key in ["ssl.truststore.type", "ssl.keystore.type"] {
            self.choice(key, &[("PEM", ()), ("PKCS12", ()), ("JKS", ())])?;
        }
        self.choice("enable.ssl.certificate.verification", &[("true", ())])?;
        let trust = self
            .material(&["ssl.truststore.location", "ssl.ca.location"], &["ssl.truststore.certificates", "ssl.ca.pem"])?
            .filter(|trust| !matches!(trust, Material::File(path) if path.as_os_str() == "probe"));

        let store = self.material(&["ssl.keystore.location"], &[])?;
        let chain =
            self.material(&["ssl.certificate.location"], &["ssl.keystore.certificate.chain", "ssl.certificate.pem"])?;
        let key = self.material(&["ssl.key.location"], &["ssl.keystore.key", "ssl.key.pem"])?;
        let identity = match (store, chain, key) {
            (None, None, None) => None,
            (Some(store), None, None) => Some((store.clone(), store)),
            (None, Some(chain), Some(key)) => Some((chain, key)),
            _ => return Err("mutual TLS needs either `ssl.keystore.location`, or a certificate and its key".to_owned()),
        };

        let newest_is_13 = self.choice("ssl.protocol", &[("TLSv1.3", true), ("TLS", true), ("TLSv1.2", false)])?;
        let enabled = self.text(&["ssl.enabled.protocols"]).filter(|list| !list.is_empty());
        let enabled = |version| enabled.as_ref().is_none_or(|list| list.split(',').any(|item| item.trim() == version));
        let (allow_tls12, allow_tls13) = (enabled("TLSv1.2"), enabled("TLSv1.3") && newest_is_13 != Some(false));
        if !allow_tls12 && !allow_tls13 {
            return Err("`ssl.enabled.protocols` and `ssl.protocol` must allow TLSv1.2 or TLSv1.3".to_owned());
        }
        let host_name_checks = [("https", true), ("none", false), ("", false)];
        Ok(TlsSettings {
            trust,
            trust_password: self.secret(&["ssl.truststore.password"]).unwrap_or_default(),
            identity,
            store_password: self.secret(&["ssl.keystore.password"]).unwrap_or_default(),
            key_password: self.secret(&["ssl.key.password"]),
            check_host_name: self.choice("ssl.endpoint.identification.algorithm", &host_name_checks)?.unwrap_or(true),
            allow_tls12,
            allow_tls13,
        })
    }

    fn login(&mut self) -> Result<Login> {
        #[derive(Clone, Copy)]
        enum Mechanism {
            Plain,
            Scram(ScramHash),
            OAuthBearer,
        }
        let mechanism = self
            .take(&["sasl.mechanism", "sasl.mechanisms"])
            .ok_or("`sasl.mechanism` must be set: its default, GSSAPI (Kerberos), is not supported")?
            .one_of(&[
                ("PLAIN", Mechanism::Plain),
                ("SCRAM-SHA-256", Mechanism::Scram(ScramHash::Sha256)),
                ("SCRAM-SHA-512", Mechanism::Scram(ScramHash::Sha512)),
                ("OAUTHBEARER", Mechanism::OAuthBearer),
            ])?;
        let mut jaas = self.jaas()?;
        let login = match mechanism {
            Mechanism::Plain => {
                let (username, password) = self.credentials(&mut jaas)?;
                Login::Plain { username, password }
            }
            Mechanism::Scram(hash) => {
                let (username, password) = self.credentials(&mut jaas)?;
                let delegation_token = jaas.options.remove("tokenauth").is_some_and(|flag| flag.expose() == "true");
                Login::Scram { hash, username, password, delegation_token }
            }
            Mechanism::OAuthBearer => self.oauth(&mut jaas)?,
        };
        match jaas.options.into_keys().next() {
            Some(option) => Err(format!("the option `{option}` in `sasl.jaas.config` is not supported here")),
            None => Ok(login),
        }
    }

    fn jaas(&mut self) -> Result<Jaas> {
        let Some(taken) = self.take(&["sasl.jaas.config"]) else { return Ok(Jaas::default()) };
        let jaas = jaas::parse(taken.text()).map_err(|reason| format!("{} cannot be read: {reason}", taken.name))?;
        match jaas.module.as_str() {
            "PlainLoginModule" | "ScramLoginModule" | "OAuthBearerLoginModule" => Ok(jaas),
            _ => Err(format!(
                "{} names a login module that is not supported: use PlainLoginModule, ScramLoginModule or \
                 OAuthBearerLoginModule",
                taken.name
            )),
        }
    }

    /// A value that may be a setting or a JAAS option. The setting wins.
    fn either(&mut self, keys: &[&str], jaas: &mut Jaas, option: &str) -> Result<Secret> {
        let from_jaas = jaas.options.remove(option);
        let missing = || format!("`{}` must be set, or `{option}` in `sasl.jaas.config`", keys[0]);
        self.secret(keys).or(from_jaas).ok_or_else(missing)
    }

    fn credentials(&mut self, jaas: &mut Jaas) -> Result<(String, Secret)> {
        Ok((self.either(&["sasl.username"], jaas, "username")?.0, self.either(&["sasl.password"], jaas, "password")?))
    }

    fn oauth(&mut self, jaas: &mut Jaas) -> Result<Login> {
        const HANDLER: &str = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler";
        const OLD_HANDLER: &str =
            "org.apache.kafka.common.security.oauthbearer.secured.OAuthBearerLoginCallbackHandler";
        const URL: &str = "sasl.oauthbearer.token.endpoint.url";
        const ID: [&str; 2] = ["sasl.oauthbearer.client.id", "sasl.oauthbearer.client.credentials.client.id"];
        const SECRET: [&str; 2] =
            ["sasl.oauthbearer.client.secret", "sasl.oauthbearer.client.credentials.client.secret"];

        self.choice("sasl.login.callback.handler.class", &[(HANDLER, ()), (OLD_HANDLER, ())])?;
        self.choice("sasl.oauthbearer.method", &[("oidc", ())])?;
        let url = self.secret(&[URL]).ok_or_else(|| format!("OAUTHBEARER needs `{URL}`"))?;
        let parsed = Url::parse(url.expose()).map_err(|error| format!("`{URL}` is not a URL: {error}"))?;
        let source = match parsed.scheme() {
            "http" | "https" => TokenSource::Endpoint {
                url,
                client_id: self.either(&ID, jaas, "clientId")?.0,
                client_secret: self.either(&SECRET, jaas, "clientSecret")?,
                scope: self.either(&["sasl.oauthbearer.scope"], jaas, "scope").ok().map(|scope| scope.0),
            },
            "file" => TokenSource::File(parsed.to_file_path().map_err(|()| format!("`{URL}` names no local file"))?),
            _ => return Err(format!("`{URL}` must start with https:, http: or file:")),
        };

        let from_jaas = jaas.options.extract_if(.., |name, _| name.starts_with("extension_"));
        let mut extensions: Vec<_> =
            from_jaas.map(|(name, value)| (name["extension_".len()..].to_owned(), value)).collect();
        for pair in self.text(&["sasl.oauthbearer.extensions"]).iter().flat_map(|list| list.split_terminator(',')) {
            let (name, value) = pair.split_once('=').ok_or("`sasl.oauthbearer.extensions` must be name=value,..")?;
            extensions.push((name.trim().to_owned(), Secret::new(value.trim())));
        }
        Ok(Login::OAuthBearer { source, extensions })
    }
}

impl Setting {
    /// Without surrounding space, as Java's client takes every value.
    fn text(&self) -> &str {
        self.value.expose().trim()
    }

    fn one_of<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(self.text()));
        chosen.map(|(_, value)| *value).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).filter(|name| !name.is_empty()).collect();
            format!("{} has a value that is not supported: use {}", self.name, names.join(" or "))
        })
    }
}

/// Normalises an address to `host:port`. Both clients allow a listener's name in front, and librdkafka needs no port.
fn address(text: &str) -> Result<String> {
    let address = text.split_once("://").map_or(text, |(_, address)| address);
    if address.contains('@') {
        return Err("a broker's address cannot hold a user or a password: use the `sasl.` settings".to_owned());
    }
    match address.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(address.to_owned()),
        Some(_) if !address.ends_with(']') => Err(format!("`{text}` is not a broker's address: use HOST:PORT")),
        _ => Ok(format!("{address}:{DEFAULT_PORT}")),
    }
}
