//! The commands with `--brokers`.

use crate::process::until;
use crate::sandbox::{Ended, Sandbox};
use crate::support::{address, kcat, output_of, tool};

#[test]
fn what_is_produced_is_listed_consumed_and_read_by_kcat() {
    let (sandbox, brokers) = (Sandbox::new(), address(0));
    let topic = format!("commands-{}", fastrand::u32(..));
    let run = |line: String, input| sandbox.feed(&format!("{line} --brokers {brokers}"), input);
    let records = "{\"id\":\"a\"}\n{\"id\":\"b\"}\n";
    run(format!("produce {topic} --key value.id"), records).ok();
    assert_eq!(run(format!("consume {topic} --values"), "").ok(), records);
    assert_eq!(output_of(kcat(&brokers, &topic).args(["-C", "-e"])), records);
    let listed = run("topics".into(), "").ok();
    assert!(listed.contains(&topic) && !listed.contains("__consumer_offsets"), "{listed}");
    run(format!("consume {topic}-absent"), "").fails(1, "there is no topic");
    assert!(!sandbox.path().join(".anabranch").exists());
}

#[test]
fn settings_alone_select_kafka_and_a_flag_overrides_the_file() {
    let sandbox = Sandbox::new();
    sandbox.write("client.properties", format!("bootstrap.servers={}\nlinger.ms=5\n", address(9)));
    sandbox.run("topics --kafka-config client.properties").fails(1, &address(9));
    let overridden =
        sandbox.run(&format!("topics --kafka-config client.properties -X bootstrap.servers={}", address(0)));
    overridden.fails(0, "`linger.ms` (client.properties:2) is not supported");
    let settings = format!("client.id=a,b\nbootstrap.servers={}\n", address(0));
    Ended::of(sandbox.command(&["topics"]).env("ANABRANCH_KAFKA_SETTINGS", settings)).fails(0, "");
    sandbox.run("topics -X client.id=a").fails(1, "no broker is named");
    assert!(!sandbox.run("topics -X hunter2").fails(2, "KEY=VALUE").stderr.contains("hunter2"));
}

#[test]
fn consume_keeps_the_position_of_a_group_and_makes_no_consumer_group() {
    crate::groups::check_all(&format!("--brokers {}", address(0)));

    let (sandbox, topic) = (Sandbox::new(), format!("remade-{}", fastrand::u32(..)));
    let run = |line: String, input| sandbox.feed(&format!("{line} --brokers {}", address(0)), input);
    let consume = || run(format!("consume {topic} --values --group {topic}"), "");
    run(format!("produce {topic}"), "1\n").ok();
    assert_eq!(consume().ok(), "1\n");
    assert!(!tool(&address(0), "groups", "--list").contains(&topic));

    // The old position is within the new topic, so only the topic's id tells them apart.
    tool(&address(0), "topics", &format!("--delete --topic {topic}"));
    until("the topic to go", || !run("topics".into(), "").ok().contains(&topic));
    run(format!("produce {topic}"), "2\n3\n").ok();
    assert_eq!(consume().fails(0, "made anew").stdout, "2\n3\n");
}
