//! No record, file or connection takes an instance down.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;

use crate::process::{Process, until};
use crate::sandbox::Sandbox;

fn connect(process: &Process, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(process.url().trim_start_matches("http://")).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

fn first_line(stream: &TcpStream) -> String {
    BufReader::new(stream).lines().next().unwrap().unwrap()
}

fn put_declaring(bytes: u64) -> String {
    format!("PUT /v1/topologies/t HTTP/1.1\r\nHost: localhost\r\nContent-Length: {bytes}\r\n\r\n")
}

/// Whether the instance has not closed the connection, whatever it has sent on it.
fn is_open(mut stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    stream.read_to_end(&mut Vec::new()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

#[test]
fn silent_connections_give_way_to_a_probe_and_a_stream_does_not() {
    let sandbox = Sandbox::new();
    let process = sandbox.start("--workers 1");
    let events = connect(&process, "GET /v1/events HTTP/1.1\r\nHost: localhost\r\n\r\n");
    assert_eq!(first_line(&events), "HTTP/1.1 200 OK");
    let answered = "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n";
    for request in [put_declaring(100).as_str(), "", "GET /hea", answered] {
        let silent: Vec<_> = (0..530).map(|_| connect(&process, request)).collect();
        process.ask("GET /healthz");
        // A request whose time has run out is told so. One that gave way is not, so the probe has not waited for that.
        if request.starts_with("PUT") {
            for stream in &silent {
                stream.set_nonblocking(true).unwrap();
                assert_eq!(stream.peek(&mut [0]).unwrap_or(0), 0);
            }
        }
        let open = silent.iter().filter(|stream| is_open(stream)).count();
        assert!((400..512).contains(&open), "{open} are open after {request:?}");
    }
    assert!(is_open(&events));
}

#[test]
fn a_body_that_is_declared_too_large_is_refused_before_it_comes() {
    let sandbox = Sandbox::new();
    let process = sandbox.start("--workers 1");
    let head = put_declaring(10 << 30);
    for head in [head.replace("Host:", "Expect: 100-continue\r\nHost:"), head] {
        assert_eq!(first_line(&connect(&process, &head)), "HTTP/1.1 413 Payload Too Large");
    }
    // A client that reads only once it has sent everything gets the answer too.
    let mut stream = connect(&process, &put_declaring(20 << 20));
    stream.write_all(&vec![b' '; 20 << 20]).unwrap();
    assert_eq!(first_line(&stream), "HTTP/1.1 413 Payload Too Large");
}

#[test]
fn the_patterns_of_a_topology_share_one_limit() {
    let sandbox = Sandbox::new();
    let file = |flow: &dyn Fn(usize) -> String| {
        let flows: String = (0..150).map(|number| format!("  f{number}: {{from: in, {}}}\n", flow(number))).collect();
        sandbox.write("t.yaml", format!("name: t\nsources: {{in: {{topic: in}}}}\nflows:\n{flows}"));
        sandbox.run("validate t.yaml")
    };
    let limit = "the topology's patterns compile to more than the limit of 64 MiB";
    file(&|number| format!(r#"to: out, steps: [filter: 'key.matches(r"\pL{{30}}{number}")']"#)).fails(1, limit);
    file(&|number| format!(r"to: {{topic_from: key, allow: '\pL{{30}}{number}'}}")).fails(1, limit);
    file(&|_| r#"to: out, steps: [filter: 'key.matches(r"\pL{30}")']"#.to_owned()).ok();
    file(&|number| format!(r#"to: out, steps: [filter: 'key.matches(r"^\w+-{number}$")']"#)).ok();
}

/// It waits for a topic, so its `partitions` tasks count against the group and never have to run.
fn wide_topology(name: &str, partitions: u32) -> String {
    format!(
        "{{name: {name}, sources: {{wide: {{generate: {{every: 1h, value: '1', partitions: {partitions}}}}}, in: {{topic: absent}}}},
          flows: {{a: {{from: wide, to: out}}, b: {{from: in, to: out}}}}}}"
    )
}

#[test]
fn the_group_takes_as_many_topologies_together_as_one_by_one() {
    let names = Vec::from_iter((10..25).map(|number| format!("t{number}")));
    let [together, one_by_one] = [true, false].map(|is_together| {
        let sandbox = Sandbox::new();
        let save = |name: &String| sandbox.save(&format!("topologies/{name}.yaml"), wide_topology(name, 5000));
        std::fs::create_dir(sandbox.path().join("topologies")).unwrap();
        names.iter().filter(|_| is_together).for_each(save);
        let process = sandbox.start("topologies --workers 1");
        for name in names.iter().filter(|_| !is_together) {
            save(name);
            let is_rejected = || process.status().rejected.iter().any(|rejected| rejected.file.starts_with(name));
            until("a verdict", || process.revision(name).is_some() || is_rejected());
        }
        let rejected = process.status().rejected;
        assert!(rejected.iter().all(|rejected| rejected.error.contains("would outgrow 1 MiB")), "{rejected:?}");
        Vec::from_iter(rejected.into_iter().map(|rejected| rejected.file))
    });
    assert_eq!(together, ["t22.yaml", "t23.yaml", "t24.yaml"]);
    assert_eq!(together, one_by_one);
}

#[test]
fn one_topology_with_more_tasks_than_the_group_can_carry_is_rejected() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in --partitions 10000").ok();
    let steps: String = (0..7).map(|n| format!("key_by: key + '{n}', dedupe: {{id: d{n}, within: 1h}}, ")).collect();
    let text =
        format!("{{name: t, sources: {{in: {{topic: in}}}}, flows: {{f: {{from: in, steps: [{steps}], to: out}}}}}}");
    sandbox.write("topologies/t.yaml", text);
    sandbox.run("run --until-idle --listen 127.0.0.1:0").fails(1, "with 80000 more tasks the group's messages would");
}

#[cfg(target_os = "linux")]
mod on_linux {
    use std::fs::read_to_string;

    use rustix::process::Signal;

    use super::*;
    use crate::process::eventually;

    fn id(process: &Process) -> i32 {
        process.pid().as_raw_pid()
    }

    fn peak_mib(process: &Process) -> u64 {
        let status = read_to_string(format!("/proc/{}/status", id(process))).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
    }

    #[test]
    fn a_file_that_is_too_deep_or_too_wide_is_rejected_in_little_memory() {
        let sandbox = Sandbox::new();
        sandbox.write("topologies/deep.yaml", "- ".repeat(1_000_000));
        sandbox.write("topologies/keys.yaml", "? ".repeat(1_000_000));
        sandbox.write("topologies/wide.yaml", "-\n".repeat(2_000_000));
        let process = sandbox.start("topologies --workers 1");
        assert_eq!(process.status().rejected.len(), 3);
        assert!(peak_mib(&process) < 200, "{} MiB", peak_mib(&process));
    }

    /// An instance that writes to the embedded log all the time.
    fn busy_writer(sandbox: &Sandbox) -> Process {
        let source = "{generate: {every: 1ms, value: sequence}}";
        sandbox
            .write("busy/t.yaml", format!("{{name: t, sources: {{s: {source}}}, flows: {{f: {{from: s, to: out}}}}}}"));
        sandbox.start("busy --app busy --workers 1")
    }

    /// SQLite's write lock is byte 120 of its index.
    fn has_write_lock(process: &Process) -> bool {
        let own = format!("WRITE {} ", id(process));
        read_to_string("/proc/locks").unwrap().lines().any(|lock| lock.contains(&own) && lock.contains(" 120 "))
    }

    /// Sends `signal` just after the process was seen to be writing, and waits until all its threads have stopped.
    fn suspend_while_writing(process: &Process, signal: Signal) {
        until("a write", || (0..1000).any(|_| has_write_lock(process)));
        process.signal(signal);
        until("the process to stop", || {
            let mut threads = std::fs::read_dir(format!("/proc/{}/task", id(process))).unwrap().flatten();
            threads.all(|thread| read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T ")))
        });
    }

    #[test]
    fn ctrl_z_suspends_a_process_only_between_its_writes() {
        let sandbox = Sandbox::new();
        let process = busy_writer(&sandbox);
        for signal in [Signal::TSTP, Signal::TTIN, Signal::TTOU].repeat(4) {
            suspend_while_writing(&process, signal);
            assert!(!has_write_lock(&process));
            sandbox.feed("produce other", "{}").ok();
            process.signal(Signal::CONT);
        }
        process.stop();
    }

    #[test]
    fn status_names_a_process_that_was_stopped_in_the_middle_of_a_write() {
        let sandbox = Sandbox::new();
        std::fs::create_dir(sandbox.path().join("topologies")).unwrap();
        let (idle, writer) = (sandbox.start("--workers 1"), busy_writer(&sandbox));
        eventually("a stop inside a write", || {
            suspend_while_writing(&writer, Signal::STOP);
            has_write_lock(&writer).then_some(()).or_else(|| {
                writer.signal(Signal::CONT);
                None
            })
        });
        let named = format!("process {} (anabranch) has it locked, and is suspended", id(&writer));
        until(&named, || idle.status().troubles.iter().any(|trouble| trouble.contains(&named)));
        idle.await_log(&named);
        writer.signal(Signal::CONT);
        until("the trouble to end", || idle.status().troubles.is_empty());
    }
}
