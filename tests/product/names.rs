//! What a process keeps of topologies that have come and gone.

use std::fs;
use std::ops::Range;

use anabranch::TopologyState;

use crate::process::{Process, until};
use crate::sandbox::Sandbox;

const AT_ONCE: usize = 50;
/// Room for pools that start their threads and connections on demand. A leak for each name would be far more.
const SPARE_HANDLES: usize = 20;
/// Room for what the caches and the allocator hold at one moment.
const SPARE_KIB: usize = 24 << 10;

#[derive(Debug)]
struct Usage {
    series: usize,
    threads: usize,
    descriptors: usize,
    memory_kib: usize,
}

fn usage(process: &Process) -> Usage {
    let folder = format!("/proc/{}", process.pid().as_raw_nonzero());
    let count = |name| fs::read_dir(format!("{folder}/{name}")).unwrap().count();
    let status = fs::read_to_string(format!("{folder}/status")).unwrap();
    let memory = status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap();
    let series = process.ask("GET /metrics").lines().filter(|line| !line.starts_with('#')).count();
    Usage { series, threads: count("task"), descriptors: count("fd"), memory_kib: memory.parse().unwrap() }
}

/// Adds each topology, lets it run, removes it and purges it.
fn live(sandbox: &Sandbox, process: &Process, numbers: Range<usize>) {
    for first in numbers.step_by(AT_ONCE) {
        let names = Vec::from_iter((first..first + AT_ONCE).map(|number| format!("t{number}")));
        for name in &names {
            let flow = "{from: in, steps: [aggregate: {id: n, fields: {n: count()}}], to: out}";
            // The variable keeps it from being refused as a copy of the others (B11).
            let text =
                format!("{{name: {name}, vars: {{me: {name}}}, sources: {{in: {{topic: in}}}}, flows: {{f: {flow}}}}}");
            sandbox.save(&format!("a/{name}.yaml"), text);
        }
        let all_are = |state| process.status().topologies.iter().filter(|it| it.state == state).count() == AT_ONCE;
        until("all to run", || all_are(TopologyState::Running));
        std::thread::scope(|scope| {
            for name in &names {
                scope.spawn(move || {
                    process.ask(&format!("DELETE /v1/topologies/{name}"));
                    process.ask(&format!("POST /v1/topologies/{name}/purge"));
                });
            }
        });
    }
}

#[test]
fn series_threads_descriptors_and_memory_return_after_a_thousand_names() {
    let sandbox = Sandbox::new();
    sandbox.feed("produce in --key value.k", "{\"k\":1}\n").ok();
    fs::create_dir(sandbox.path().join("a")).unwrap();
    let process = sandbox.start("a --workers 1 --memory 32MiB");
    // The first half fills the caches.
    live(&sandbox, &process, 0..500);
    let before = usage(&process);
    live(&sandbox, &process, 500..1000);
    let after = usage(&process);
    assert!(
        after.series == before.series
            && after.threads <= before.threads + SPARE_HANDLES
            && after.descriptors <= before.descriptors + SPARE_HANDLES
            && after.memory_kib <= before.memory_kib + SPARE_KIB,
        "{before:?}, and then {after:?}"
    );
    assert_eq!(process.status().topologies, []);
    assert!(!sandbox.run("topics").ok().contains("changelog"));
}
