//! Topics with settings of their own: what they refuse, how long they keep records, and what a hosted service allows.

use std::time::{SystemTime, UNIX_EPOCH};

use anabranch::client::Client;
use anabranch::{InputRecord, KafkaConfig, Location, TaskState};
use serde_json::{Value, json};

use crate::process::until;
use crate::sandbox::{Ended, Sandbox};
use crate::support::{address, tool};

const DAY: i64 = 86_400_000;
const AS_APP: &str =
    "-Xsecurity.protocol=SASL_PLAINTEXT -Xsasl.mechanism=PLAIN -Xsasl.username=app -Xsasl.password=plain-secret";

fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64
}

fn run(sandbox: &Sandbox, line: &str, input: &str) -> Ended {
    sandbox.feed(&format!("{line} --brokers {}", address(0)), input)
}

/// Creates a topic as an operator does, with the broker's defaults but for `settings`.
fn create(topic: &str, settings: &[&str]) {
    let settings: String = settings.iter().map(|setting| format!(" --config {setting}")).collect();
    tool(&address(0), "topics", &format!("--create --topic {topic}{settings}"));
}

fn numbers(sandbox: &Sandbox, topic: &str) -> Vec<Value> {
    run(sandbox, &format!("consume {topic} --values"), "").json_lines().iter().map(|value| value["n"].clone()).collect()
}

/// Writes records 1 to 4, which a compacted topic with bounds on time refuses, each for another reason, and then 5.
fn produce_misfits(sandbox: &Sandbox, topic: &str) {
    let records = [("a", now() + DAY), ("", now()), ("a", now() - 3 * DAY), ("a", -DAY), ("a", now())];
    let line = |(n, (id, at)): (u32, (&str, i64))| json!({"n": n, "id": (!id.is_empty()).then_some(id), "at": at});
    let lines: String = (1..).zip(records).map(|record| format!("{}\n", line(record))).collect();
    run(sandbox, &format!("produce {topic} --key value.id --time value.at"), &lines).ok();
}

/// Both bounds are set because Kafka 3 has none by default. The second is the default of Kafka 4.
const STRICT: [&str; 3] =
    ["cleanup.policy=compact", "message.timestamp.before.max.ms=86400000", "message.timestamp.after.max.ms=3600000"];

fn copy(name: &str, errors: &str, from: &str, to: &str) -> String {
    format!(
        "{{name: {name}, errors: {errors}, sources: {{s: {{topic: {from}}}}}, flows: {{f: {{from: s, to: {to}}}}}}}"
    )
}

#[test]
fn a_record_that_the_broker_refuses_meets_the_error_policy() {
    let (sandbox, app) = (Sandbox::new(), format!("refused-{}", fastrand::u32(..)));
    let [input, lettered, skipped, failed, rejects] =
        ["in", "a", "b", "c", "rejects"].map(|name| format!("{app}-{name}"));
    [&lettered, &skipped, &failed].into_iter().for_each(|topic| create(topic, &STRICT));
    create(&rejects, &[]);
    produce_misfits(&sandbox, &input);
    sandbox.write("files/a.yaml", copy("a", &format!("{{dead_letter: {rejects}}}"), &input, &lettered));
    sandbox.write("files/b.yaml", copy("b", "skip", &input, &skipped));
    sandbox.write("files/c.yaml", copy("c", "fail", &input, &failed));
    let process = sandbox.start(&format!("files --app {app} --workers 1 --brokers {}", address(0)));

    let causes = ["is over 1h ahead", "it has no key", "is over 1d ago", "is before 1970"];
    for (offset, cause) in causes.iter().enumerate() {
        until(cause, || {
            let error = process.status().topology("c").and_then(|topology| topology.error.clone());
            error.is_some_and(|error| error.contains(&format!("offset {offset}")) && error.contains(cause))
        });
        sandbox.run(&format!("skip c --url {}", process.url())).ok();
    }
    for topic in [&lettered, &skipped, &failed] {
        until("the record after them", || numbers(&sandbox, topic) == [5]);
    }
    let letters = run(&sandbox, &format!("consume {rejects}"), "").json_lines();
    assert_eq!(letters.len(), causes.len());
    for (letter, cause) in letters.iter().zip(causes) {
        assert!(letter["headers"]["error.message"].as_str().unwrap().contains(cause), "{letter}");
    }
}

#[test]
fn a_refusal_is_the_records_error_even_if_the_topics_settings_are_closed() {
    let sandbox = Sandbox::new();
    let [input, output, rejects] = ["shop-in-closed", "shop-out-closed", "shop-out-closed-rejects"];
    [output, rejects].into_iter().for_each(|topic| create(topic, &STRICT));
    produce_misfits(&sandbox, input);
    sandbox.write("files/t.yaml", copy("t", &format!("{{dead_letter: {rejects}}}"), input, output));
    // The user `app` may write to both, and no more.
    let _process = sandbox.start(&format!("files --app shop-closed --workers 1 --brokers {} {AS_APP}", address(4)));
    until("the record after them", || numbers(&sandbox, output) == [5]);
    assert_eq!(numbers(&sandbox, rejects), [1, 2, 3, 4]);
}

#[test]
fn a_time_before_1970_is_refused_only_where_the_broker_would_fail_on_it() {
    let (sandbox, app) = (Sandbox::new(), format!("ancient-{}", fastrand::u32(..)));
    let [input, packed, plain] = ["in", "packed", "plain"].map(|name| format!("{app}-{name}"));
    create(&packed, &["compression.type=gzip"]);
    let lines = format!("{}\n{}\n", json!({"n": 1, "at": -DAY}), json!({"n": 2, "at": now()}));
    run(&sandbox, &format!("produce {input} --time value.at"), &lines).ok();
    sandbox.write("files/t.yaml", copy("t", "skip", &input, &format!("[{packed}, {plain}]")));
    let _process = sandbox.start(&format!("files --app {app} --workers 1 --brokers {}", address(0)));
    until("the record after it", || numbers(&sandbox, &packed) == [2]);
    until("both records", || numbers(&sandbox, &plain) == [1, 2]);
}

#[test]
fn an_application_starts_where_a_policy_forbids_some_settings() {
    // See `Peer.Hosted`.
    let (sandbox, app) = (Sandbox::new(), format!("hosted-{}", fastrand::u32(..)));
    let [input, output] = ["in", "out"].map(|name| format!("{app}-{name}"));
    run(&sandbox, &format!("produce {input} --time value.at"), &json!({"n": 1, "at": now() + DAY}).to_string()).ok();
    sandbox.write("files/t.yaml", copy("t", "fail", &input, &format!("{{topic: {output}, retention: 2d}}")));
    run(&sandbox, &format!("run files --app {app} --until-idle --listen 127.0.0.1:0"), "").ok();
    assert_eq!(numbers(&sandbox, &output), [1]);
    let described = tool(&address(0), "topics", &format!("--describe --topic {app}.*"));
    assert!(
        described.contains("segment.bytes=52428800") && described.contains("retention.ms=172800000"),
        "{described}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_at_the_latest_gets_all_of_a_transaction_that_is_open() {
    let (sandbox, app) = (Sandbox::new(), format!("latest-{}", fastrand::u32(..)));
    let [input, output] = ["in", "out"].map(|name| format!("{app}-{name}"));
    let client = Client::connect(&Location::Kafka(KafkaConfig::new(&address(0)))).await.unwrap();
    let mut producer = client.producer(&input, 1).await.unwrap();
    // Enough for the producer to send some before its commit.
    let record = InputRecord {
        value: Some(json!({"n": 1, "pad": "x".repeat(900_000)}).to_string().into()),
        ..InputRecord::default()
    };
    for _ in 0..6 {
        producer.send(&record).await.unwrap();
    }
    let source = format!("{input}, start: latest");
    sandbox.write("files/t.yaml", copy("t", "fail", &source, &format!("{output}, steps: [drop: pad]")));
    let process = sandbox.start(&format!("files --app {app} --workers 1 --brokers {}", address(0)));
    process.await_tasks("t", 1, TaskState::Running);
    producer.commit().await.unwrap();
    until("the whole transaction", || numbers(&sandbox, &output).len() == 6);
}
