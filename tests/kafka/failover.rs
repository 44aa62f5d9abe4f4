//! Static members, standbys, warm-ups and rebuilds, as real processes on the shared broker.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Stdio;
use std::sync::{Mutex, mpsc};

use anabranch::TaskState::Running;
use anabranch::extension::Extensions;
use anabranch::{Instance, KafkaConfig, Location, TaskRole, TaskStatus, Topology};

use crate::counting::{Counting, KEYS, TASKS};
use crate::process::{Process, until};
use crate::sandbox;
use crate::support::{address, kcat, output_of, tool};

/// The stateful half of the other process's share.
const STANDBYS: usize = TASKS / 4;

/// An application of its own, with the topology in the folder `files`.
fn counting(prefix: &str) -> Counting {
    let counting = Counting::new(&format!("{prefix}{}", fastrand::u16(..)), &format!("--brokers {}", address(0)));
    counting.give("files", &counting.text("first"));
    counting
}

/// The tasks that a process has told of as corrupted, for a cause that holds `cause`.
fn corrupted(process: &Process, cause: &str) -> Vec<String> {
    let task = |line: &str| Some(line.split_once(" is corrupted")?.0.rsplit(' ').next()?.to_owned());
    process.log().lines().filter(|line| line.contains(cause)).filter_map(task).collect()
}

/// Feeds one more of each key, and waits for the counts. Unlike the copies, a reset does not double them.
fn count_on(counting: &mut Counting) {
    counting.feed(KEYS);
    until("the counts", || {
        let counts = counting.read("counts").into_iter();
        let latest: BTreeMap<_, _> = counts.map(|row| (row["key"].to_string(), row["value"]["n"].as_u64())).collect();
        latest.into_values().flatten().sum::<u64>() == counting.fed
    });
}

fn in_role(process: &Process, role: TaskRole) -> Vec<TaskStatus> {
    let tasks = process.status().topologies.into_iter().flat_map(|topology| topology.tasks);
    tasks.filter(|task| task.role == role && task.state == Running).collect()
}

#[test]
fn a3_a_static_restart_moves_nothing_a_twin_ousts_it_and_standbys_take_over() {
    let mut counting = counting("static");
    let name = counting.name.clone();
    let start = |counting: &Counting, id: &str, more: &str| {
        counting.start("files", &format!("--instance-id {id} --standbys 1 --session-timeout 8s {more}"))
    };
    let await_shares = |processes: [&Process; 2]| {
        let has_share = |process: &Process| {
            (in_role(process, TaskRole::Active).len(), in_role(process, TaskRole::Standby).len())
                == (TASKS / 2, STANDBYS)
        };
        until("even shares", || processes.into_iter().all(has_share));
    };
    let ids = |process: &Process| Vec::from_iter(in_role(process, TaskRole::Active).into_iter().map(|task| task.id));
    // The others must hear of another address, which takes a rebalance.
    let listen = format!("--listen {}", address(7));
    let (a, b) = (start(&counting, "a", &listen), start(&counting, "b", ""));
    await_shares([&a, &b]);
    counting.assert_exact();

    let before = (a.status().generation, ids(&a), ids(&b));
    assert!(a.status().leader);
    drop(a);
    let a = start(&counting, "a", &listen);
    await_shares([&a, &b]);
    counting.assert_exact();
    assert_eq!((b.status().generation, ids(&a), ids(&b)), before);

    let twin = start(&counting, "a", "--data-dir elsewhere");
    a.await_log("another process has joined as instance `a`, so this one stops");
    assert_eq!(a.ended(), Some(1));
    counting.assert_exact();
    await_shares([&twin, &b]);

    let standbys = || in_role(&b, TaskRole::Standby);
    until("the standbys to follow", || standbys().iter().all(|task| task.restore_lag == Some(0)));
    let followed = standbys();
    drop(twin);
    b.await_tasks(&name, TASKS, Running);
    counting.assert_exact();
    let actives = in_role(&b, TaskRole::Active);
    for standby in followed {
        let active = actives.iter().find(|task| task.id == standby.id).unwrap();
        assert!(active.restored >= standby.restored, "{} was opened again", active.id);
    }
    assert_eq!(corrupted(&b, ""), [""; 0]);
}

#[test]
fn a5_a_new_instance_warms_up_and_f3_a_disk_that_missed_a_reset_is_rebuilt() {
    let mut counting = counting("warming");
    let name = counting.name.clone();
    let a = counting.start("files", "--data-dir a --acceptable-lag 10");
    counting.assert_exact();

    // A record that is no changelog's keeps every copy from catching up, so that the warm-ups can be seen.
    for partition in ["0", "1", "2", "3"] {
        counting.sandbox.write("foreign", "foreign\n".repeat(20));
        let mut kcat = kcat(&address(0), &format!("{name}.{name}.count.changelog"));
        output_of(kcat.args(["-P", "-k", "key", "-p", partition, "-l"]).arg(counting.sandbox.path().join("foreign")));
    }
    let b = counting.start("files", "--data-dir b");
    let warmups = || {
        let tasks = b.status().topologies.into_iter().flat_map(|topology| topology.tasks);
        tasks.filter(|task| task.role == TaskRole::Warmup && task.error.is_some()).count()
    };
    until("the warm-ups", || warmups() == TASKS / 4);
    counting.assert_exact();
    a.await_tasks(&name, TASKS - TASKS / 4, Running);

    a.stop();
    counting.sandbox.run(&format!("reset {name} --yes --url {}", b.url())).ok();
    b.await_tasks(&name, TASKS, Running);
    until("the input to be read again", || counting.read("copy").len() as u64 == 2 * counting.fed);
    count_on(&mut counting);
    let a = counting.start("files", "--data-dir a");
    a.await_tasks(&name, TASKS / 2, Running);
    a.await_log("its state is from an earlier topic");
    b.stop();
    a.await_tasks(&name, TASKS, Running);
    count_on(&mut counting);
}

#[test]
fn f3_a_disk_that_is_behind_the_start_of_one_changelog_keeps_the_rest() {
    let mut counting = counting("trimmed");
    let (name, brokers) = (counting.name.clone(), address(0));
    let changelog = format!("{name}.{name}.count.changelog");
    let a = counting.start("files", "--data-dir a");
    counting.assert_exact();
    a.stop();

    let b = counting.start("files", "--data-dir b");
    counting.assert_exact();
    let ends = tool(&brokers, "offsets", &format!("--topic {changelog}"));
    let ends = ends.lines().filter_map(|line| line.strip_prefix(&format!("{changelog}:"))?.split_once(':'));
    let (partition, end) = ends.max_by_key(|(_, end)| end.parse::<u64>().unwrap()).unwrap();
    // Every key is written again, so that the trim loses nothing.
    counting.assert_exact();
    b.stop();
    let set_policy = |policy| {
        tool(&brokers, "configs", &format!("--alter --topic {changelog} --add-config cleanup.policy={policy}"));
    };
    set_policy("[compact,delete]");
    let trim = format!(r#"{{"partitions": [{{"topic": "{changelog}", "partition": {partition}, "offset": {end}}}]}}"#);
    counting.sandbox.write("trim.json", trim);
    let file = counting.sandbox.path().join("trim.json");
    tool(&brokers, "org.apache.kafka.tools.DeleteRecordsCommand", &format!("--offset-json-file {}", file.display()));
    set_policy("compact");

    let a = counting.start("files", "--data-dir a");
    counting.assert_exact();
    assert_eq!(corrupted(&a, ""), [format!("{name}/count/{partition}")]);
    assert_eq!(corrupted(&a, &format!("which holds {end} to")).len(), 1);
}

#[test]
fn the_leader_ends_the_open_transaction_of_a_process_that_has_gone() {
    let mut counting = counting("departed");
    let (name, brokers) = (counting.name.clone(), address(0));
    let [a, b] = [(); 2].map(|()| counting.start("files", "--session-timeout 15s"));
    b.await_tasks(&name, TASKS / 2, Running);
    counting.assert_exact();
    let writer = format!("transactional.id={name}-{}-0", b.status().process);
    drop(b);

    // It stands for the dead process's writer, with a timeout far beyond the patience of this test.
    let copies = || kcat(&brokers, &format!("{name}-copy"));
    let mut left_open = copies();
    left_open.args(["-P", "-p", "0", "-X", &writer, "-X", "transaction.timeout.ms=600000"]).stdin(Stdio::piped());
    let mut left_open = sandbox::Running(left_open.stderr(Stdio::null()).spawn().unwrap());
    left_open.0.stdin.as_mut().unwrap().write_all("uncommitted\n".repeat(2000).as_bytes()).unwrap();
    until("the open transaction", || {
        output_of(copies().args(["-C", "-e", "-X", "isolation.level=read_uncommitted"])).contains("uncommitted")
    });

    a.await_tasks(&name, TASKS, Running);
    counting.feed(40);
    until("the output behind the transaction", || counting.read("copy").len() as u64 == counting.fed);
    counting.assert_exact();
}

#[test]
fn a_stuck_static_worker_loses_its_tasks_to_its_sibling_and_rejoins_when_it_wakes() {
    let (mut counting, runtime) = (counting("stuck"), tokio::runtime::Runtime::new().unwrap());
    let (wake, woken) = mpsc::channel::<()>();
    let once = Mutex::new(Some(woken));
    let extensions = Extensions::new().function("hang_at", move |is_now: bool| {
        let woken = once.lock().unwrap().take_if(|_| is_now);
        Ok(woken.map(|woken| woken.recv().is_ok()))
    });
    let text = counting.text("first").replace("vars.mark", "hang_at(value.n == 35)");
    let builder = Instance::builder(&counting.name).location(Location::Kafka(KafkaConfig::new(&address(0))));
    let builder = builder.data_dir(counting.sandbox.path()).instance_id("a").workers(2);
    let instance = runtime.block_on(builder.start()).unwrap();
    runtime.block_on(instance.add_named_topology(Topology::from_yaml_with(&text, &extensions).unwrap())).unwrap();
    let shares = || {
        let tasks = instance.status().topologies.remove(0).tasks;
        let of = |worker| tasks.iter().filter(|task| task.worker == worker && task.state == Running).count();
        [of(0).min(of(1)), of(0).max(of(1))]
    };
    counting.assert_exact();
    assert_eq!(shares(), [TASKS / 2; 2]);

    counting.feed(10);
    until("the sibling to take every task", || shares() == [0, TASKS]);
    counting.assert_exact();
    wake.send(()).unwrap();
    until("even shares", || shares() == [TASKS / 2; 2]);
    counting.assert_exact();
    runtime.block_on(instance.shutdown()).unwrap();
}
