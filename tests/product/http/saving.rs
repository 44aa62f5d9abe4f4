//! A save overwrites nobody's change, takes its files along, and does not wait for an instance that hangs.

use anabranch::TaskState;
use anabranch::http::{Credentials, Remote, Replaces, Save};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{APPEND, COUNTS, Reply, Served, lines};
use crate::process::until;
use crate::sandbox::Sandbox;

const PUT: &str = "PUT /v1/topologies/t?all=true";
const NEW: &str = "If-None-Match: *";
const LOOKUP: &str = "{name: t, sources: {s: {topic: in}}, tables: {x: {file: tables/x.csv, key: value.k}},
    flows: {f: {from: s, steps: [lookup: {id: find, table: x, as: found}], to: out}}}";

fn version(number: u32) -> String {
    COUNTS.replace(">= 0", &format!(">= {number}"))
}

/// The header that names the `etag` of each of `answers`.
fn if_match(answers: &[&Value]) -> String {
    format!("If-Match: {}", answers.iter().map(|it| it["etag"].as_str().unwrap()).collect::<Vec<_>>().join(", "))
}

fn on_disk(sandbox: &Sandbox, file: &str) -> String {
    std::fs::read_to_string(sandbox.path().join(file)).unwrap()
}

#[track_caller]
fn only_conflict(reply: Reply, message: &str) -> Value {
    let error = reply.fails(412, message);
    assert_eq!((&error["code"], error["conflicts"].as_array().unwrap().len()), (&json!("changed"), 1));
    error["conflicts"][0].clone()
}

#[test]
fn a_save_replaces_only_the_text_that_it_names() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let served = Served::start(&sandbox, "a");
    for put in [PUT, "PUT /v1/topologies/t"] {
        let first = served.send(put, &[NEW], &version(1)).ok();
        let shown = served.ask("GET /v1/topologies/t");
        assert!(shown.head.contains(&format!("etag: {}", first["etag"].as_str().unwrap())), "{shown:?}");
        assert_eq!(only_conflict(served.send(put, &[NEW], &version(2)), "exists already")["text"], version(1));

        // Another tab saves first. Repeating that save is no conflict.
        let second = [(); 2].map(|()| served.send(put, &[&if_match(&[&first])], &version(2)).ok());
        assert_eq!(only_conflict(served.send(put, &[&if_match(&[&first])], &version(3)), "t.yaml")["text"], version(2));

        // A comment changes no revision, and the watcher need not have seen it.
        let commented = version(2) + "# Mine.\n";
        sandbox.write("a/t.yaml", &commented);
        assert_eq!(only_conflict(served.send(put, &[&if_match(&[&second[1]])], &version(3)), "")["text"], commented);

        sandbox.save("a/t.yaml", "{broken");
        until("the rejection", || !served.instance.status().rejected.is_empty());
        let shown = if_match(&[&served.ask("GET /v1/topologies/t").ok()]);
        only_conflict(served.send("PUT /v1/topologies/t?dry_run=true", &[&shown], &version(3)), "");
        only_conflict(served.send(&put.replace("PUT", "DELETE"), &[&shown], ""), "");
        only_conflict(served.send("POST /v1/topologies/t/rollback", &[&shown], ""), "");
        let rejected = only_conflict(served.send(put, &[&shown], &version(3)), "");
        assert!(rejected["text"] == "{broken" && rejected["rejected"].is_string(), "{rejected}");
        let third = served.send(put, &[&if_match(&[&rejected])], &version(3)).ok();
        assert_eq!(on_disk(&sandbox, "a/t.yaml"), version(3));

        served.send(&put.replace("PUT", "DELETE"), &[&if_match(&[&third])], "").ok();
        let removed = only_conflict(served.send(put, &[&if_match(&[&third])], &version(4)), "has been removed");
        assert_eq!(removed["text"], Value::Null);
    }
    served.send(PUT, &["If-None-Match: \"1\""], COUNTS).fails(400, "If-None-Match: *");
}

#[test]
fn a_new_topology_meets_a_rejected_file_that_has_its_name() {
    let sandbox = Sandbox::new();
    let draft = COUNTS.replace("filter", "fitler");
    sandbox.write("a/draft.yaml", &draft);
    let served = Served::start(&sandbox, "a");
    let conflict = only_conflict(served.send(PUT, &[NEW], COUNTS), "draft.yaml");
    assert_eq!(served.ask("GET /v1/topologies/t/file").ok()["files"], json!([conflict]));
    served.send(PUT, &[&if_match(&[&conflict])], COUNTS).ok();
    assert_eq!(on_disk(&sandbox, "a/draft.yaml"), COUNTS);

    // Without a precondition, a save replaces whatever is there.
    sandbox.save("a/other.yaml", draft.replace("name: t", "name: u"));
    until("the rejection", || !served.instance.status().rejected.is_empty());
    let mended = COUNTS.replace("name: t", "name: u");
    served.send("PUT /v1/topologies/u", &[], &mended).ok();
    assert_eq!(on_disk(&sandbox, "a/other.yaml"), mended);
}

#[test]
fn a_text_that_is_saved_and_then_fails_is_passed_on_with_its_tag() {
    let sandbox = Sandbox::new();
    // Whichever of them is replaced, the other still claims the name.
    sandbox.write("a/one.yaml", version(1));
    sandbox.write("a/two.yaml", version(2));
    let [a, _b] = ["a", "b"].map(|folder| Served::start(&sandbox, folder));
    until("both to meet", || a.ask("GET /v1/cluster").ok()["instances"].as_array().unwrap().len() == 2);
    let file = &a.ask("GET /v1/topologies/t/file").ok()["files"][0];
    let reply = a.send(PUT, &[&if_match(&[file])], &version(3));
    assert!(reply.json()["etag"].is_string() && reply.json()["outcome"] == "saved", "{reply:?}");
    assert_eq!(reply.fails(409, "two.yaml")["instance"], a.instance.status().instance);
    assert_eq!([on_disk(&sandbox, "a/one.yaml"), on_disk(&sandbox, "b/t.yaml")], [version(3), version(3)]);
}

#[test]
fn no_file_is_saved_unless_all_can_be() {
    let sandbox = Sandbox::new();
    sandbox.write("b/tables", "This is no folder.");
    let [a, b] = ["a", "b"].map(|folder| Served::start(&sandbox, folder));
    until("both to meet", || a.ask("GET /v1/cluster").ok()["instances"].as_array().unwrap().len() == 2);
    let text = LOOKUP.replace("tables: {", "tables: {first: {file: first.csv, key: value.k}, ");
    let bundle = json!({"text": text, "files": {"first.csv": "awo=", "tables/x.csv": "awo="}}).to_string();
    a.send(&format!("{PUT}&bundle=true"), &[], &bundle).fails(500, "tables/x.csv");
    b.send("PUT /v1/topologies/t?bundle=true", &[], &bundle).fails(500, "tables/x.csv");
    let entries = |folder: &str| std::fs::read_dir(sandbox.path().join(folder)).unwrap().count();
    assert_eq!((entries("a"), entries("b")), (0, 1));
    // A plan needs no folder that can be written.
    b.send("PUT /v1/topologies/t?bundle=true&dry_run=true", &[], &bundle).ok();
}

#[test]
fn a_file_that_is_not_used_or_cannot_be_sent_is_left_to_the_instance() {
    let sandbox = Sandbox::new();
    let text = LOOKUP.replace("tables/", ".tables/");
    sandbox.write("a/.tables/x.csv", "k\n1\n");
    sandbox.write("mine/.tables/x.csv", "k\n2\n");
    sandbox.write("mine/t.yaml", &text);
    assert!(Save::from_file(sandbox.path().join("mine/t.yaml")).unwrap().files.is_empty());
    let served = Served::start(&sandbox, "a");
    let bundle = json!({"text": text, "files": {".tables/x.csv": "awo=", "unused.csv": "awo="}}).to_string();
    served.send("PUT /v1/topologies/t?bundle=true&replace_files=true", &[], &bundle).ok();
    assert!(on_disk(&sandbox, "a/.tables/x.csv") == "k\n1\n" && !sandbox.path().join("a/unused.csv").exists());
}

#[test]
fn nothing_is_saved_unless_every_instance_would_take_it() {
    let sandbox = Sandbox::new();
    let [a, b] = Served::pair(&sandbox, COUNTS);
    let shown = a.ask("GET /v1/topologies/t").ok();
    sandbox.save("b/t.yaml", version(7));
    let theirs = only_conflict(a.send(PUT, &[&if_match(&[&shown])], &version(1)), &b.instance.status().instance);
    assert_eq!(theirs["text"], version(7));

    let both = if_match(&[&shown, &theirs]);
    sandbox.write("a/x.csv", "k\n1\n");
    let with_table = format!("{COUNTS}tables: {{x: {{file: x.csv, key: value.k}}}}");
    a.send(PUT, &[&both], &with_table).fails(400, &format!("on {}: t.yaml", b.instance.status().instance));
    assert_eq!((on_disk(&sandbox, "a/t.yaml"), on_disk(&sandbox, "b/t.yaml")), (COUNTS.to_owned(), version(7)));

    let saved = a.send(PUT, &[&both], &version(1)).ok();
    assert_eq!(on_disk(&sandbox, "b/t.yaml"), version(1));
    // An instance without the file has nothing to lose.
    a.ask("DELETE /v1/topologies/t").ok();
    a.send(PUT, &[&if_match(&[&saved])], &version(2)).ok();
    assert_eq!([on_disk(&sandbox, "a/t.yaml"), on_disk(&sandbox, "b/t.yaml")], [version(2), version(2)]);
}

/// Its session lasts longer than the test waits for any answer.
#[test]
fn an_instance_that_hangs_is_named_and_holds_up_no_answer() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in --partitions 4").ok();
    let (a, b) = (Served::start(&sandbox, "a"), sandbox.start("b --workers 1 --session-timeout 10m"));
    let (saved, name) = (a.send(PUT, &[NEW], COUNTS).ok(), b.status().instance);
    b.await_tasks("t", 2, TaskState::Running);
    a.settle();
    // Holding the log's write lock while it is stopped keeps it from being stopped with that lock.
    let log = rusqlite::Connection::open(sandbox.path().join(".anabranch/log.sqlite")).unwrap();
    log.execute_batch("BEGIN IMMEDIATE").unwrap();
    b.signal(Signal::STOP);
    rustix::process::waitpid(Some(b.pid()), rustix::process::WaitOptions::UNTRACED).unwrap();
    drop(log);

    let cluster = a.ask("GET /v1/cluster").ok();
    assert_eq!(cluster["attention"][0]["message"], format!("instance `{name}` does not answer"));
    a.send(PUT, &[&if_match(&[&saved])], &version(1)).fails(502, &format!("on {name}: cannot reach"));
    assert_eq!(on_disk(&sandbox, "a/t.yaml"), COUNTS);
    let partial = a.send(&format!("{PUT}&partial=true"), &[&if_match(&[&saved])], &version(1));
    assert!(partial.json()["etag"].is_string() && on_disk(&sandbox, "a/t.yaml") == version(1));
    partial.fails(502, &name);

    let pending = a.send("PUT /v1/topologies/u?all=true", &[], &COUNTS.replace("name: t", "name: u"));
    assert_eq!((&pending.json()["outcome"], &pending.json()["waits_for"]), (&json!("pending"), &json!([name])));
    pending.fails(502, &name);
    a.ask("POST /v1/topologies/t/pause").fails(503, &format!("waits for `{name}`"));
    b.signal(Signal::CONT);
    a.await_all(TaskState::Paused);
}

#[test]
fn a_save_takes_along_the_files_that_its_text_refers_to() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let [a, b] = ["a", "b"].map(|folder| Served::start(&sandbox, folder));
    until("both to meet", || a.ask("GET /v1/cluster").ok()["instances"].as_array().unwrap().len() == 2);
    let remote = Remote::new(&a.url, Credentials::default()).unwrap();
    let save = |name: &str, rows: &str, change: fn(&mut Save)| {
        sandbox.write(
            "mine/t.yaml",
            LOOKUP.replace("name: t", &format!("name: {name}")).replace("to: out", &format!("to: {name}-out")),
        );
        sandbox.write("mine/tables/x.csv", rows);
        let mut save = Save::from_file(sandbox.path().join("mine/t.yaml")).unwrap();
        change(&mut save);
        a.runtime.block_on(remote.plan(name, &save))?;
        a.runtime.block_on(remote.save(name, &save)).map(|change| assert_eq!(change.error, None))
    };
    save("t", "k\n1\n", |save| save.replaces = Replaces::Nothing).unwrap();
    assert_eq!(save("t", "k\n2\n", |_| {}).unwrap_err().code, "conflict");
    save("t", "k\n2\n", |save| save.replace_files = true).unwrap();
    assert_eq!(b.ask("GET /v1/topologies/t/state/x").ok()["rows"][0]["key"], "2");

    assert!(save("u", "k\n3\n", |_| {}).unwrap_err().message.contains("tables/x.csv exists on the instance"));
    assert!(!sandbox.path().join("a/u.yaml").exists());
    save("u", "k\n2\n", |_| {}).unwrap();
    save("u", "k\n3\n", |save| save.replace_files = true).unwrap();
    assert_eq!(on_disk(&sandbox, "b/tables/x.csv"), "k\n3\n");
}

#[test]
fn a_file_that_goes_along_stays_in_the_folder_and_within_the_limits() {
    let sandbox = Sandbox::new();
    sandbox.write("outside/kept", "");
    let served = Served::start(&sandbox, "a");
    std::os::unix::fs::symlink("../outside", sandbox.path().join("a/linked")).unwrap();
    let put = |text: &str, files: Value| {
        served.send("PUT /v1/topologies/t?bundle=true", &[], &json!({"text": text, "files": files}).to_string())
    };
    let absolute = sandbox.path().join("outside/x.csv");
    for (path, cause) in [
        ("../outside/x.csv", "may not leave"),
        (absolute.to_str().unwrap(), "must be a path relative"),
        ("linked/new/x.csv", "no such file"),
        ("other.YAML", "no such file"),
        (".git/x.csv", "no such file"),
    ] {
        put(&LOOKUP.replace("tables/x.csv", path), json!({path: "awo="})).fails(400, cause);
    }
    put(LOOKUP, json!({"tables/x.csv": "k,v"})).fails(400, "not in Base64");
    put(LOOKUP, Value::from_iter((0..257).map(|n| (format!("{n}.csv"), "")))).fails(413, "at most 256 files");
    let huge = super::open(&served.url, "PUT /v1/topologies/t?bundle=true", &[], &" ".repeat((64 << 20) + 1));
    Reply::read(huge).fails(413, "64 MiB");
    let entries = |folder: &str| std::fs::read_dir(sandbox.path().join(folder)).unwrap().count();
    assert_eq!((entries("outside"), entries("a")), (1, 1));
}

#[test]
fn an_editor_is_told_a_texts_name_and_the_schema() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox, "a");
    let outline = |text: &str| served.send("POST /v1/outline", &[], text).ok();
    for text in ["{\"name\": \"t\", \"flows\": 1}", "description: |\n  name: u\n'name': >-\n  t\n"] {
        assert_eq!(outline(text), json!({"name": "t", "error": null}));
    }
    assert_eq!(outline("\n'name': a b")["error"]["line"], 2);
    assert_eq!(served.ask("GET /v1/schema").body, anabranch::json_schema());
}

#[test]
fn a_reset_says_beforehand_what_it_writes_again() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in --partitions 2").ok();
    let served = Served::start(&sandbox, "a");
    served.send(PUT, &[], &format!("{COUNTS}  copied: {{from: s, to: copies}}")).ok();
    served.send(APPEND, &[], &lines(0..5)).ok();
    served.settle();
    served.ask("POST /v1/topologies/t/pause").ok();
    served.send(APPEND, &[], &lines(0..5)).ok();
    assert_eq!(
        served.ask("POST /v1/topologies/t/reset?dry_run=true").ok()["summary"],
        "It empties the state of `counts`. It reads 5 records of `in` again. Their events are written to `copies` a second \
         time. The rows in `out` are written again, starting from empty state. What is in the outputs stays there."
    );
    let latest = served.ask("POST /v1/topologies/t/reset?dry_run=true&to=latest").ok();
    assert_eq!(latest["inputs"], json!([{"topic": "in", "again": 0, "passed_over": 5}]));
    assert_eq!(served.ask("GET /v1/topologies/t/state/counts").ok()["rows"].as_array().unwrap().len(), 5);
}

#[test]
fn a_tap_of_an_output_hears_every_flow_that_writes_it_on_every_instance() {
    let sandbox = Sandbox::new();
    let text = "{name: t, sources: {s: {topic: in}}, flows: {
        even: {from: s, steps: [filter: int(value.k) % 2 == 0], to: out},
        odd: {from: s, steps: [filter: int(value.k) % 2 == 1], to: out}}}";
    let [a, _b] = Served::pair(&sandbox, text);
    let (mut tap, mut heard) = (a.stream("/v1/topologies/t/tap?flow=topic%20out"), std::collections::BTreeSet::new());
    std::thread::scope(|scope| {
        let hearing = scope.spawn(|| {
            tap.find(|sample| heard.insert(format!("{} {}", sample["instance"], sample["flow"])) && heard.len() == 4)
        });
        until("the samples", || a.send(APPEND, &[], &lines(0..24)).ok()["records"] == 24 && hearing.is_finished());
    });
}
