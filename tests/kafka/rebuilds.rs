//! Three instances under load go through one rebuild after another, and lose a process in each phase.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anabranch::RebuildPhase::{self, Building, Publishing, Rederiving, Retiring, Switching};
use anabranch::{TopologyState, TopologyStatus};
use rustix::process::Signal;
use serde_json::Value;

use crate::process::{Process, until};
use crate::sandbox::Sandbox;
use crate::support::{address, kcat, output_of};

const FOLDERS: [&str; 3] = ["a", "b", "c"];
const PHASES: [RebuildPhase; 5] = [Building, Switching, Rederiving, Publishing, Retiring];
/// Each phase gets this many kills, which makes ten rebuilds.
const KILLS_PER_PHASE: usize = 2;
/// A short phase can pass between two looks at status. Its kill then takes another rebuild.
const MAX_REBUILDS: u64 = 30;
const ACCOUNTS: u64 = 300;
const RECORDS_AT_ONCE: u64 = 200;

#[test]
fn b8_ten_rebuilds_under_load_with_a_kill_in_each_phase_end_exact_and_leave_no_topic() {
    let sandbox = Sandbox::new();
    let mut fed = feed(&sandbox, 0, 20_000);
    save(&sandbox, 0);
    let mut processes = FOLDERS.map(|folder| start(&sandbox, folder));
    await_exact(0, fed);

    let (mut edit, mut kills_left) = (0, PHASES.repeat(KILLS_PER_PHASE));
    while let Some(&phase) = kills_left.last() {
        edit += 1;
        assert!(edit <= MAX_REBUILDS, "no instance was caught in {kills_left:?}");
        fed = under_load(&sandbox, fed, || {
            let last_build = build_of(&processes[0]);
            // Every other victim is the leader.
            let leader = processes.iter().position(|process| process.status().leader).unwrap_or_default();
            let victim = (leader + edit as usize % 2) % FOLDERS.len();
            save(&sandbox, edit);
            if reaches(&processes[victim], phase, last_build) {
                processes[victim].signal(Signal::KILL);
                kills_left.pop();
                processes[victim] = start(&sandbox, FOLDERS[victim]);
            }
            until("the rebuild to end", || {
                processes.iter().all(|process| {
                    let status = status_of(process);
                    status.rebuild.is_none() && status.state == TopologyState::Running && build_of(process) > last_build
                })
            });
        });
        await_exact(edit, fed);
    }

    let mut copied = Vec::from_iter(read("copy").into_iter().map(|(_, n)| n.unwrap()));
    copied.sort_unstable();
    assert_eq!((copied.len() as u64, (0..).zip(copied).find(|(due, n)| due != n)), (fed, None));
    let last = build_of(&processes[0]);
    let needed =
        ["accounts.table.changelog".into(), format!("sums.changelog-b{last}"), format!("sums.repartition-b{last}")];
    await_equal("the internal topics", internal_topics, &BTreeSet::from(needed));
}

/// Each edit needs a candidate for `sums` and a scan of `accounts`, and deletes rows of both outputs.
fn save(sandbox: &Sandbox, edit: u64) {
    let text = format!(
        "name: t
sources:
  in: {{topic: rebuilds-in}}
tables:
  accounts: {{topic: rebuilds-accounts}}
flows:
  copy: {{from: in, to: rebuilds-copy}}
  sums:
    from: in
    steps:
      - aggregate: {{id: sums, by: value.n % {}, fields: {{n: sum(value.n + {edit})}}}}
    to: rebuilds-sums
  balances:
    from: accounts
    steps:
      - filter: value.n % 7 != {}
      - map: {{n: value.n + {edit}}}
    to: rebuilds-balances
",
        groups(edit),
        edit % 7
    );
    FOLDERS.iter().for_each(|folder| sandbox.save(&format!("{folder}/t.yaml"), &text));
}

fn groups(edit: u64) -> u64 {
    1000 - 10 * edit
}

fn start(sandbox: &Sandbox, folder: &str) -> Process {
    sandbox.start(&format!("{folder} --app rebuilds --workers 1 --session-timeout 4s --brokers {}", address(0)))
}

fn status_of(process: &Process) -> TopologyStatus {
    process.status().topology("t").cloned().unwrap_or_default()
}

/// The number of the last build that has ended.
fn build_of(process: &Process) -> u32 {
    status_of(process).last_rebuild.map_or(1, |outcome| outcome.build)
}

/// Waits until the instance is in `phase`. Returns false if the rebuild ended with no sight of it.
fn reaches(process: &Process, phase: RebuildPhase, last_build: u32) -> bool {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        let status = status_of(process);
        match (&status.rebuild, &status.last_rebuild) {
            (Some(rebuild), _) if rebuild.phase == phase => return true,
            (None, Some(outcome)) if outcome.build > last_build => return false,
            _ => assert!(Instant::now() < deadline, "the rebuild does not come to be {phase}: {status:#?}"),
        }
        // `until` would look too seldom for the phases around the switch.
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Writes the numbers from `from` as events, and each as the new row of an account. Returns the next number.
fn feed(sandbox: &Sandbox, from: u64, count: u64) -> u64 {
    let lines: String = (from..from + count).map(|n| format!("{{\"n\": {n}}}\n")).collect();
    for (topic, key) in [("in", "value.n".to_owned()), ("accounts", format!("value.n%{ACCOUNTS}"))] {
        let command = format!("produce rebuilds-{topic} --partitions 3 --key {key} --brokers {}", address(0));
        sandbox.feed(&command, &lines).ok();
    }
    from + count
}

/// Feeds for as long as `work` takes. Returns the next number.
fn under_load(sandbox: &Sandbox, mut fed: u64, work: impl FnOnce()) -> u64 {
    std::thread::scope(|scope| {
        // Dropping the sender ends the load, even if `work` panics.
        let (working, work_ended) = mpsc::channel::<()>();
        let load = scope.spawn(move || {
            while work_ended.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
                fed = feed(sandbox, fed, RECORDS_AT_ONCE);
            }
            fed
        });
        work();
        drop(working);
        load.join().unwrap()
    })
}

/// Each record's key, and the `n` of its value unless it is a tombstone.
fn read(topic: &str) -> Vec<(u64, Option<u64>)> {
    let parse = |line: &str| {
        let (key, value) = line.split_once(' ').unwrap();
        (
            key.parse().unwrap(),
            (!value.is_empty()).then(|| serde_json::from_str::<Value>(value).unwrap()["n"].as_u64().unwrap()),
        )
    };
    // Before the first commit the topic may not exist, and then there is no output.
    let output = kcat(&address(0), &format!("rebuilds-{topic}")).args(["-C", "-e", "-f", "%k %s\n"]).output().unwrap();
    String::from_utf8(output.stdout).unwrap().lines().map(parse).collect()
}

fn table(topic: &str) -> BTreeSet<(u64, u64)> {
    BTreeMap::from_iter(read(topic)).into_iter().filter_map(|(key, n)| Some((key, n?))).collect()
}

/// Waits until both tables are what the file of `edit` gives for the first `fed` numbers.
fn await_exact(edit: u64, fed: u64) {
    let mut sums = BTreeMap::new();
    (0..fed).for_each(|n| *sums.entry(n % groups(edit)).or_default() += n + edit);
    await_equal("the sums", || table("sums"), &sums.into_iter().collect());
    let balances = (fed - ACCOUNTS..fed).filter(|n| n % 7 != edit % 7).map(|n| (n % ACCOUNTS, n + edit));
    await_equal("the balances", || table("balances"), &balances.collect());
}

#[track_caller]
fn await_equal<T: Ord + std::fmt::Debug>(what: &str, read: impl Fn() -> BTreeSet<T>, expected: &BTreeSet<T>) {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let found = read();
        if found == *expected {
            return;
        }
        let [surplus, missing] =
            [found.difference(expected), expected.difference(&found)].map(|set| Vec::from_iter(set.take(20)));
        assert!(Instant::now() < deadline, "{what} have {surplus:?}, and lack {missing:?}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// Those of the topology, without its name.
fn internal_topics() -> BTreeSet<String> {
    let listed = output_of(Command::new("kcat").args(["-q", "-L", "-J", "-b", &address(0)]));
    let listed: Value = serde_json::from_str(&listed).unwrap();
    let names = listed["topics"].as_array().unwrap().iter().map(|topic| topic["topic"].as_str().unwrap());
    names.filter_map(|name| Some(name.strip_prefix("rebuilds.t.")?.to_owned())).collect()
}
