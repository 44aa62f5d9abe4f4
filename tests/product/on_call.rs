//! The commands on a bad day: what `status` says, `status --check`, `skip --while-failing`, and tokens with roles.

use std::io::{BufRead, BufReader, Write};

use anabranch::TaskState;
use rustix::process::Signal;

use crate::process::{eventually, until};
use crate::sandbox::Sandbox;

const PRICED: &str = "\
name: priced
sources: {orders: {topic: orders}}
tables: {prices: {file: data/prices.csv, key: value.item}}
flows:
  f:
    from: orders
    steps:
      - lookup: {table: prices, key: value.item, as: price}
      - aggregate: {id: sums, by: value.item, fields: {total: sum(int(value.price.euros))}}
    to: sums
";

const COPIED: &str = "name: t\nsources: {s: {topic: in}}\nflows: {f: {from: s, steps: [map: value.n], to: out}}\n";

/// The cell under `title` in the row of `name`, of the overview.
fn cell(status: &str, name: &str, title: &str) -> Option<String> {
    let row = |start: &str| status.lines().find(|line| line.starts_with(&format!("{start} ")));
    let at = row("TOPOLOGY")?.split_whitespace().position(|word| word == title)?;
    Some(row(name)?.split_whitespace().nth(at)?.to_owned())
}

#[test]
fn status_shows_the_failed_record_and_check_fails_until_the_run_is_skipped() {
    let sandbox = Sandbox::new();
    sandbox.feed("produce in", "{\"n\":1}").ok();
    sandbox.write("topologies/t.yaml", COPIED);
    let process = sandbox.start("--workers 1");
    let run = |line: &str| sandbox.run(&format!("{line} --url {}", process.url()));
    process.await_tasks("t", 1, TaskState::Running);
    run("status --check").ok();

    let bad = r#"{"key":"k\u001b[2J","value":{"m":"oops"},"headers":{"origin":"till 4"}}"#;
    sandbox.feed("produce in --records", format!("{}{{\"value\":{{\"n\":2}}}}", format!("{bad}\n").repeat(50))).ok();
    until("the record", || run("status").ok().contains("\n  key: k\\u001b[2J\n  value: {\"m\":\"oops\"}\n"));
    until("the lag", || cell(&run("status").ok(), "t", "LAG").is_some_and(|lag| lag == "51"));
    until("its age", || cell(&run("status").ok(), "t", "BEHIND").is_some_and(|age| age != "0s"));
    assert!(run("status t").ok().contains("\n  header: origin=till 4\n"));
    run("status --check").fails(1, "1 failed");
    assert!(run("status t --check --json").fails(1, "1 failed").stdout.starts_with('{'));

    assert!(run("status").ok().contains("add `--while-failing`"));
    run("pause t").ok();
    until("the pause", || run("status").ok().contains("failed, paused"));
    run("skip t --while-failing").fails(1, "resume it first");
    run("resume t").ok();
    until("its end", || !run("status").ok().contains("paused"));
    assert_eq!(run("skip t --while-failing").ok(), "t: skipped 50 records\n");
    until("the good record", || sandbox.run("consume out --values").ok() == "1\n2\n");
    until("the check to pass", || run("status --check").status == Some(0));

    sandbox.save("topologies/broken.yaml", "name: [");
    until("the rejection", || run("status --check").stderr.contains("1 rejected"));
    run("remove t").ok();
    until("the removal", || cell(&run("status").ok(), "t", "STATE").is_some_and(|state| state == "removed"));
    assert!(!(run("status").ok() + &run("status t").ok()).contains("parked"));
}

#[test]
fn check_fails_when_an_instance_cannot_be_asked() {
    let sandbox = Sandbox::new();
    sandbox.write("topologies/t.yaml", COPIED);
    let [a, b] = [(); 2].map(|()| sandbox.start("--workers 1 --session-timeout 5m"));
    let check = |url: &str| sandbox.run(&format!("status --check --url {url}"));
    // A topology that waits for its topic is no fault.
    until("both instances", || check(&a.url()).ok().contains(&b.url()));
    let url = b.url();
    b.signal(Signal::KILL);
    b.ended();
    assert!(check(&a.url()).fails(1, "1 stuck").stdout.contains("unreachable"));
    sandbox.run(&format!("skip t --while-failing --url {}", a.url())).fails(1, "cannot reach");
    check(&url).fails(1, "cannot reach");
}

#[test]
fn add_takes_its_files_along_and_status_shows_the_measures() {
    let sandbox = Sandbox::new();
    sandbox.feed("produce orders", "{\"item\":\"tea\"}\n{\"item\":\"gold\"}\n{\"item\":\"tin\"}").ok();
    sandbox.write("work/priced.yaml", PRICED);
    sandbox.write("work/data/prices.csv", "item,euros\ntea,3\n");
    let [a, b] = ["a", "b"].map(|folder| {
        sandbox.write(&format!("{folder}/.keep"), "");
        sandbox.start(&format!("{folder} --workers 1 --session-timeout 5m"))
    });
    let run = |line: &str| sandbox.run(&format!("{line} --url {}", a.url()));
    let prices = |folder: &str| std::fs::read_to_string(sandbox.path().join(folder).join("data/prices.csv")).ok();
    until("both instances", || run("status").ok().contains(&b.url()));
    assert!(run("plan work").ok().contains("priced: a new topology"));
    assert_eq!(prices("a"), None);
    run("add work/priced.yaml --all").fails(0, "data/prices.csv");
    assert_eq!([prices("a"), prices("b")], [prices("work"), prices("work")]);

    let status = eventually("the measures", || {
        let status = run("status").ok();
        let is_measured = cell(&status, "priced", "MISSES")?.ends_with('2') && cell(&status, "priced", "DISK")? != "0";
        is_measured.then_some(status)
    });
    assert!(
        status.lines().skip_while(|line| !line.starts_with("TOPOLOGY")).take(2).all(|line| line.len() <= 80),
        "{status}"
    );

    // A sample in a checkout does not replace the table that the instances have.
    sandbox.write("sample/priced.yaml", PRICED);
    sandbox.write("sample/data/prices.csv", "item,euros\n");
    run("add sample/priced.yaml --all").fails(1, "`--replace-files` replaces it, and `--no-files` keeps it");
    assert!(run("add sample/priced.yaml --all --no-files").ok().contains("unchanged"));
    assert_ne!(run("plan sample --no-files").ok(), run("plan sample").stdout);
    assert_eq!([prices("a"), prices("b")], [prices("work"), prices("work")]);

    sandbox.write("sample/data/prices.csv", "item,euros\ntea,30\n");
    let changed = |flag: &str| {
        let diff = run(&format!("diff sample/priced.yaml --json{flag}")).ok();
        serde_json::from_str::<serde_json::Value>(&diff).unwrap()["outputs"]["sums"]["changed"].as_u64()
    };
    assert_eq!((changed(""), changed(" --no-files")), (Some(1), Some(0)));

    // Another topology's file of the same name is replaced only on request, too.
    sandbox.write("other/t.yaml", PRICED.replace("priced", "other").replace("to: sums", "to: others"));
    sandbox.write("other/data/prices.csv", "item,euros\ntea,4\n");
    run("add other/t.yaml").fails(1, "--replace-files");
    assert_eq!(prices("a"), prices("work"));
    run("add other/t.yaml --replace-files").ok();
    assert_eq!([prices("a"), prices("b")], [prices("other"), prices("work")]);

    b.signal(Signal::KILL);
    b.ended();
    sandbox.write("work/data/prices.csv", "item,euros\ntea,5\n");
    run("add work/priced.yaml --all --replace-files").fails(1, "--partial");
    assert_eq!(prices("a"), prices("other"));
    run("add work/priced.yaml --all --replace-files --partial").fails(1, "");
    assert_eq!(prices("a"), prices("work"));
}

#[test]
fn add_names_the_way_out_if_an_earlier_release_refuses_its_files() {
    let sandbox = Sandbox::new();
    sandbox.write("priced.yaml", PRICED);
    sandbox.write("data/prices.csv", "item,euros\n");
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let answering = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let mut request = BufReader::new(&stream);
        request.read_until(b'{', &mut Vec::new()).unwrap();
        let body = r#"{"error":{"code":"invalid","message":"Failed to deserialize query string: bundle: unknown field `bundle`, expected `all` or `dry_run`"}}"#;
        write!(stream, "HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        // Closing with a part of the request unread would reset the connection.
        let _ = std::io::copy(&mut stream, &mut std::io::sink());
    });
    sandbox.run(&format!("add priced.yaml --json --url {url}")).fails(1, "--no-files");
    answering.join().unwrap();
}

#[test]
fn a_command_says_which_role_it_needs_and_a_reader_sees_no_record() {
    let sandbox = Sandbox::new();
    sandbox.feed("produce in", "{\"card\":\"4111\"}").ok();
    sandbox.write("topologies/t.yaml", COPIED);
    sandbox.write("tokens", "scraper read reading-secret\non-call steer steering-secret\ndeploy edit editing-secret\n");
    sandbox.write("read", "reading-secret\n");
    sandbox.write("steer", "steering-secret\n");
    let mut instance = sandbox.spawn("run --workers 1 --listen 127.0.0.1:0 --token-file tokens");
    let mut log = std::io::BufRead::lines(std::io::BufReader::new(instance.0.stderr.take().unwrap()));
    let url =
        log.find_map(|line| Some(line.unwrap().split_once("listening on ")?.1.split(' ').next()?.to_owned())).unwrap();
    let run = |line: &str, file: &str| sandbox.run(&format!("{line} --url {url} --token-file {file}"));

    until("the record", || run("status t", "steer").stdout.contains("4111"));
    assert!(run("status t", "read").ok().contains("(at `f/map #1`)"));
    assert!(!run("status t --check", "read").fails(1, "1 failed").stdout.contains("4111"));
    sandbox.run(&format!("status --url {url}")).fails(1, "--token-file");
    run("skip t", "read").fails(1, "scraper").fails(1, "steer").fails(1, "--token-file");
    run("add topologies/t.yaml", "steer").fails(1, "edit").fails(1, "--token-file");
    run("skip t", "steer").ok();
    run("add topologies/t.yaml", "tokens").ok();
}
