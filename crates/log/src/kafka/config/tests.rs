use std::io::Write;
use std::time::Duration;

use super::*;

const SECRET: &str = "hunter2";

fn config_of(properties: impl AsRef<[u8]>) -> KafkaConfig {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(properties.as_ref()).unwrap();
    KafkaConfig::new("localhost:9092").read_properties(file.path()).unwrap().clone()
}

fn settings_of(properties: impl AsRef<[u8]>) -> std::result::Result<Settings, String> {
    Settings::of(config_of(properties))
}

#[test]
fn reads_a_java_file_with_its_comments_continuations_and_escapes() {
    let settings = settings_of(
        "# a comment\r\n! another\r\nsecurity.protocol : SASL_SSL  \r\nsasl.mechanism SCRAM-SHA-512\r\n\
         sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \\\r\n\
         \x20   username='al\\u00efce' \\\n    password=\"a\\\\\"b; c=d\";\n\
         ssl.endpoint.identification.algorithm=\nrequest.timeout.ms=1500\n",
    )
    .unwrap();
    let Some(Login::Scram { hash: ScramHash::Sha512, username, password, .. }) = &settings.login else { panic!() };
    assert_eq!((username.as_str(), password.expose()), ("alïce", "a\"b; c=d"));
    assert!(!settings.tls.unwrap().check_host_name);
    assert_eq!(settings.request_timeout, Duration::from_millis(1500));
    assert_eq!(settings.warnings, [""; 0]);
}

#[test]
fn reads_a_file_in_utf16_by_its_mark() {
    let file: Vec<_> = "\u{feff}client.id=é\n# end".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(settings_of(file).unwrap().client_id, "é");
}

#[test]
fn reads_librdkafkas_names() {
    let file = "security.protocol=sasl_plaintext\nsasl.mechanisms=PLAIN\nsasl.username=bob\nsasl.password=é";
    let login = settings_of(file).unwrap().login;
    assert!(matches!(login, Some(Login::Plain { password, .. }) if password.expose() == "é"));
}

#[test]
fn a_backslash_in_a_librdkafka_file_is_a_backslash() {
    for secret in [r"pa\ss\tword", r"two\\", r"C:\users", r"ends\", r"=\ #\u0041"] {
        for line_end in ["\n", "\r\n"] {
            let lines = [
                "security.protocol=sasl_ssl".to_owned(),
                format!("ssl.key.password={secret}"),
                format!("  sasl.password={secret}"),
                r"sasl.username=SHOP\tom".to_owned(),
                r"ssl.ca.location=C:\users\ca.pem".to_owned(),
                "sasl.mechanism=PLAIN".to_owned(),
            ];
            let settings = settings_of(lines.join(line_end)).unwrap();
            let (Some(Login::Plain { username, password }), Some(tls)) = (settings.login, settings.tls) else {
                panic!()
            };
            assert_eq!((username.as_str(), password.expose()), (r"SHOP\tom", secret));
            assert_eq!(tls.key_password.unwrap().expose(), secret);
            assert!(matches!(tls.trust, Some(Material::File(path)) if path == Path::new(r"C:\users\ca.pem")));
        }
    }
}

#[test]
fn a_setting_that_both_clients_have_is_read_as_the_rest_of_its_file() {
    for (other, expected) in [
        ("", r"a\b"),
        ("ssl.truststore.location=ca.p12", r"a\b"),
        ("ssl.truststore.location=ca.p12\nsocket.timeout.ms=1", r"a\b"),
        ("# ssl.ca.location=ca.pem", r"a\b"),
        ("ssl.ca.location=ca.pem", r"a\\b"),
        ("metadata.broker.list=a:1", r"a\\b"),
    ] {
        let settings = settings_of(format!("security.protocol=SSL\nssl.keystore.password=a\\\\b\n{other}")).unwrap();
        assert_eq!(settings.tls.unwrap().store_password.expose(), expected, "{other}");
    }
}

#[test]
fn a_certificate_may_take_several_lines_in_either_kind_of_file() {
    let tls = settings_of("security.protocol=SSL\nssl.ca.pem=-----BEGIN\\n\\\n  MII").unwrap().tls.unwrap();
    assert!(matches!(tls.trust, Some(Material::Inline { pem, .. }) if pem.expose() == "-----BEGIN\nMII"));
}

#[test]
fn both_spellings_of_oauth_give_the_same_login() {
    let common = "security.protocol=SASL_SSL\nsasl.mechanism=OAUTHBEARER\n\
                  sasl.oauthbearer.token.endpoint.url=https://localhost/token\n";
    let java = "sasl.jaas.config=a.OAuthBearerLoginModule required clientId=app clientSecret=s scope=kafka \
                extension_pool=\"p1\";";
    let librdkafka = "sasl.oauthbearer.method=oidc\nsasl.oauthbearer.client.id=app\nsasl.oauthbearer.client.secret=s\n\
                      sasl.oauthbearer.scope=kafka\nsasl.oauthbearer.extensions=pool=p1";
    for own in [java, librdkafka] {
        let login = settings_of(format!("{common}{own}")).unwrap().login;
        let Some(Login::OAuthBearer { source, extensions }) = login else { panic!() };
        let TokenSource::Endpoint { client_id, client_secret, scope, .. } = source else { panic!() };
        assert_eq!((client_id.as_str(), client_secret.expose(), scope.as_deref()), ("app", "s", Some("kafka")));
        assert_eq!(extensions, [("pool".to_owned(), Secret::new("p1"))]);
    }
}

#[test]
fn a_setting_made_directly_overrides_the_file_under_any_name() {
    let mut config = config_of("request.timeout.ms=1\nclient.id=a");
    config.set("socket.timeout.ms", "2").set("client.id", "b");
    let settings = Settings::of(config).unwrap();
    assert_eq!((settings.request_timeout, settings.client_id.as_str()), (Duration::from_millis(2), "b"));
    assert!(settings.warnings[0].ends_with("is overridden by `socket.timeout.ms`"), "{:?}", settings.warnings);
}

#[test]
fn an_unsupported_setting_is_named_in_a_warning() {
    let warnings = settings_of("linger.ms=5\nsecurity.protocol=PLAINTEXT\nssl.ca.location=ca.pem").unwrap().warnings;
    assert!(warnings[0].starts_with("`linger.ms` (") && warnings[0].contains(":1) is not supported"), "{warnings:?}");
    assert!(warnings[1].starts_with("`ssl.ca.location`") && warnings[1].ends_with("is PLAINTEXT"), "{warnings:?}");
}

#[test]
fn what_bears_on_security_is_refused_by_name_and_without_its_value() {
    let plain = "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.jaas.config=";
    let cases = [
        (format!("sasl.password={SECRET}"), "`security.protocol` is not"),
        (format!("security.protocol={SECRET}"), "use PLAINTEXT or SSL"),
        (format!("security.protocol=SSL\nssl.cipher.suites={SECRET}"), "`ssl.cipher.suites`"),
        ("security.protocol=SSL\nenable.ssl.certificate.verification=false".into(), "use true"),
        ("security.protocol=SSL\nssl.enabled.protocols=TLSv1.1".into(), "must allow TLSv1.2"),
        (format!("security.protocol=SSL\nssl.key.pem={SECRET}"), "a certificate and its key"),
        ("security.protocol=SASL_SSL".into(), "GSSAPI"),
        ("security.protocol=SASL_SSL\nsasl.mechanism=AWS_MSK_IAM".into(), "use PLAIN or SCRAM-SHA-256"),
        (format!("{plain}a.PlainLoginModule required username=a password=\"{SECRET};"), "a quote is not closed"),
        (format!("{plain}a.PlainLoginModule required username=a\npassword={SECRET};"), "must end with `;`"),
        (format!("{plain}a.PlainLoginModule required username=a password=a {SECRET};"), "name=\"value\""),
        (format!("{plain}a.PlainLoginModule required password={SECRET};"), "`sasl.username` must be set"),
        (format!("{plain}a.PlainLoginModule required username=a password=b pin={SECRET};"), "option `pin`"),
        (format!("{plain}a.Krb5LoginModule required keyTab={SECRET};"), "login module that is not supported"),
    ];
    for (properties, expected) in cases {
        let error = settings_of(&properties).unwrap_err();
        assert!(error.contains(expected) && !error.contains(SECRET), "{properties}: {error}");
    }
}

#[test]
fn secrets_stay_out_of_debug_output_and_warnings() {
    let config = config_of(format!(
        "security.protocol=SASL_SSL\nsasl.mechanism=PLAIN\nsasl.username=a\nsasl.password={SECRET}\n\
         ssl.key.pem={SECRET}\nssl.certificate.pem=-----BEGIN\nMII{SECRET}\nssl.key.password={SECRET}"
    ));
    let shown = format!("{config:?} {:?}", Settings::of(config.clone()).unwrap());
    assert!(shown.contains("sasl.password") && shown.contains("the setting at") && !shown.contains(SECRET), "{shown}");
}

#[test]
fn brokers_are_checked() {
    let bootstrap = |brokers| Settings::of(KafkaConfig::new(brokers)).map(|settings| settings.bootstrap);
    assert_eq!(bootstrap("a:1, SSL://b:2,c,[::1],").unwrap(), ["a:1", "b:2", "c:9092", "[::1]:9092"]);
    assert_eq!(bootstrap("a:http").unwrap_err(), "`a:http` is not a broker's address: use HOST:PORT");
    assert!(bootstrap(" ").unwrap_err().starts_with("no broker"));
    assert!(!bootstrap("me:hunter2@a:1").unwrap_err().contains(SECRET));
}

#[test]
fn a_file_that_cannot_be_read_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("client.properties");
    let error = || KafkaConfig::new("a:1").read_properties(&path).unwrap_err().to_string();
    assert!(error().starts_with(&format!("cannot read {}", path.display())));
    std::fs::write(&path, "a.b=c\nssl.truststore.location=C:\\users\\ca.pem").unwrap();
    assert!(error().contains("client.properties:2: "), "{}", error());
    std::fs::write(&path, b"a.b=c\nsasl.password=\xe9").unwrap();
    assert!(error().contains("line 2 is not valid UTF-8"), "{}", error());
}
