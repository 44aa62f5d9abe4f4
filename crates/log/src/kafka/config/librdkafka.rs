//! Reads the properties files of librdkafka's tools, in which a backslash is an ordinary character.
//!
//! In Java's files a backslash begins an escape or continues the line. The names of the settings tell the two kinds of
//! file apart.

/// Settings that only librdkafka has.
const OWN: [&str; 16] = [
    "enable.ssl.certificate.verification",
    "metadata.broker.list",
    "sasl.mechanisms",
    "sasl.oauthbearer.client.id",
    "sasl.oauthbearer.client.secret",
    "sasl.oauthbearer.extensions",
    "sasl.oauthbearer.method",
    "sasl.password",
    "sasl.username",
    "socket.timeout.ms",
    "ssl.ca.location",
    "ssl.ca.pem",
    "ssl.certificate.location",
    "ssl.certificate.pem",
    "ssl.key.location",
    "ssl.key.pem",
];
/// librdkafka has no setting that starts like this.
const JAVA_PREFIXES: [&str; 5] =
    ["sasl.jaas.", "ssl.truststore.", "ssl.keystore.type", "ssl.keystore.key", "ssl.keystore.certificate."];
/// Settings that both clients have, and whose values may hold a backslash.
const SHARED: [&str; 4] = ["client.id", "ssl.key.password", "ssl.keystore.location", "ssl.keystore.password"];

/// Escapes the backslashes in librdkafka's settings, so that a reader of Java's files gives them back.
pub fn to_java(text: &str) -> String {
    let names = || text.lines().filter_map(name);
    let is_java = names().any(|name| JAVA_PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
    let is_librdkafka = !is_java && names().any(|name| OWN.contains(&name));
    // PEM has no backslash of its own, and needs escapes for its lines.
    let is_literal =
        |name: &str| (OWN.contains(&name) && !name.ends_with(".pem")) || (is_librdkafka && SHARED.contains(&name));
    let mut java = String::new();
    for line in text.split_inclusive('\n') {
        match name(line).is_some_and(is_literal) {
            true => java.push_str(&line.replace('\\', r"\\")),
            false => java.push_str(line),
        }
    }
    java
}

/// librdkafka's tools know only `name=value`.
fn name(line: &str) -> Option<&str> {
    Some(line.split_once('=')?.0.trim())
}
