//! The lag that `status` shows, against Kafka's own `kafka-consumer-groups`.

use std::collections::BTreeMap;

use anabranch::TaskState;

use crate::process::{Process, eventually, until};
use crate::sandbox::Sandbox;
use crate::support::{address, tool};

const PARTITIONS: usize = 4;

fn copying(name: &str, settings: &str) -> String {
    format!(
        "name: {name}
settings: {{{settings}}}
sources: {{s: {{topic: lag-in}}}}
flows: {{f: {{from: s, steps: [filter: 'vars.name != \"failed\" || value.n >= 0'], to: lag-{name}}}}}
vars: {{name: {name}}}"
    )
}

/// The sum of each topology's column `LAG`, where the tool has a row for every partition.
fn kafkas_lags(names: &[&str]) -> BTreeMap<String, u64> {
    let groups: String = names.iter().map(|name| format!(" --group lag.{name}")).collect();
    let mut lags: BTreeMap<String, Vec<u64>> = BTreeMap::new();
    for line in tool(&address(0), "groups", &format!("--describe{groups}")).lines() {
        if let [group, "lag-in", _, _, _, lag, ..] = Vec::from_iter(line.split_whitespace())[..] {
            lags.entry(group["lag.".len()..].to_owned()).or_default().extend(lag.parse::<u64>());
        }
    }
    println!("Kafka's lags by partition: {lags:?}");
    let complete = lags.into_iter().filter(|(_, lags)| lags.len() == PARTITIONS);
    complete.map(|(name, lags)| (name, lags.iter().sum())).collect()
}

fn our_lags(processes: &[Process], names: &[&str]) -> BTreeMap<String, u64> {
    let statuses = Vec::from_iter(processes.iter().map(Process::status));
    let lag = |name: &str| statuses.iter().filter_map(|status| status.topology(name)).map(|it| it.lag).sum();
    names.iter().map(|name| (name.to_string(), lag(name))).collect()
}

#[test]
fn lag_agrees_with_kafka_for_a_running_a_paused_a_failed_and_a_parked_topology() {
    let (sandbox, brokers) = (Sandbox::new(), format!("--brokers {}", address(0)));
    sandbox.run(&format!("topics create lag-in --partitions {PARTITIONS} {brokers}")).ok();
    // Records with no key go to each partition in turn.
    let produce = |lines: String| sandbox.feed(&format!("produce lag-in {brokers}"), lines).ok();
    let processes = ["a", "b"].map(|folder| {
        sandbox.save(&format!("{folder}/slow.yaml"), copying("slow", "max_records_per_second: 4"));
        for name in ["running", "paused", "failed"] {
            sandbox.save(&format!("{folder}/{name}.yaml"), copying(name, ""));
        }
        sandbox.start(&format!("{folder} --app lag --workers 1 --park-timeout 1h {brokers}"))
    });
    let [a, b] = &processes;
    processes.iter().for_each(|process| process.await_tasks("paused", PARTITIONS / 2, TaskState::Running));
    sandbox.save("a/parked.yaml", copying("parked", ""));
    b.await_tasks("parked", PARTITIONS / 2, TaskState::Parked);

    // Only two partitions get a record before the trouble begins, so the other two have no progress.
    produce("{\"n\":1}\n".repeat(2));
    until("the first records", || sandbox.run(&format!("consume lag-paused {brokers}")).stdout.lines().count() == 2);
    a.ask("POST /v1/topologies/paused/pause");
    processes.iter().for_each(|process| process.await_tasks("paused", PARTITIONS / 2, TaskState::Paused));
    produce("{}\n".repeat(4000));
    processes.iter().for_each(|process| process.await_tasks("failed", PARTITIONS / 2, TaskState::Failed));

    let still = ["running", "paused", "failed", "parked"];
    let lags = eventually("the lags to agree", || {
        let (kafkas, ours) = (kafkas_lags(&still), our_lags(&processes, &still));
        println!("our lags: {ours:?}");
        (kafkas == ours && ours["running"] == 0 && ours["parked"] < 4000 && ours["paused"] >= 4000).then_some(ours)
    });
    // Each partition also has the markers of up to two transactions.
    assert!((4004..=4006).contains(&lags["paused"]) && (4004..=4006).contains(&lags["failed"]), "{lags:?}");
    assert!((2002..=2006).contains(&lags["parked"]), "{lags:?}");

    // The lag of a topology that works through a backlog only falls, so Kafka's figure must lie between two of ours.
    let before = our_lags(&processes, &["slow"])["slow"];
    let kafkas = eventually("Kafka's figure", || kafkas_lags(&["slow"]).remove("slow").filter(|lag| *lag <= before));
    let after = our_lags(&processes, &["slow"])["slow"];
    assert!(0 < after && after <= kafkas, "{before}, {kafkas}, {after}");
}
