//! What each role may do and see, and the timeline of who did what.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};

use anabranch::http::Tokens;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{APPEND, COUNTS, Served, Stream, open};
use crate::process::until;
use crate::sandbox::Sandbox;

const TOKENS: &str = "grafana read r-token\nbob steer s-token\nann edit e-token\n";
const READ: &str = "Authorization: Bearer r-token";
const STEER: &str = "Authorization: Bearer s-token";
const EDIT: &str = "Authorization: Bearer e-token";

/// The lowest role of every route: 0 needs no token, and then come read, steer and edit.
const ROUTES: [(&str, usize); 34] = [
    ("GET /", 0),
    ("GET /page/{file}", 0),
    ("GET /healthz", 0),
    ("GET /readyz", 0),
    ("GET /metrics", 1),
    ("GET /openapi.json", 1),
    ("GET /v1/access", 1),
    ("GET /v1/schema", 1),
    ("GET /v1/status", 1),
    ("GET /v1/cluster", 1),
    ("GET /v1/measures", 1),
    ("GET /v1/events", 1),
    ("GET /v1/topologies", 1),
    ("GET /v1/topologies/{name}", 1),
    ("GET /v1/topologies/{name}/history", 1),
    ("POST /v1/topologies/{name}/pause", 2),
    ("POST /v1/topologies/{name}/resume", 2),
    ("POST /v1/topologies/{name}/restart", 2),
    ("POST /v1/topologies/{name}/skip", 2),
    ("POST /v1/topologies/{name}/rebuild", 2),
    ("POST /v1/topologies/{name}/reset", 2),
    ("POST /v1/topologies/{name}/purge", 2),
    ("POST /v1/topologies/{name}/redrive", 2),
    ("GET /v1/topologies/{name}/state/{id}", 2),
    ("GET /v1/topologies/{name}/state/{id}/{partition}", 2),
    ("GET /v1/topologies/{name}/tap", 2),
    ("GET /v1/topologies/{name}/history?diff=true", 3),
    ("GET /v1/topologies/{name}/file", 3),
    ("PUT /v1/topologies/{name}", 3),
    ("DELETE /v1/topologies/{name}", 3),
    ("POST /v1/topologies/{name}/diff", 3),
    ("POST /v1/topologies/{name}/rollback", 3),
    ("POST /v1/topologies/{name}/sources/{source}", 3),
    ("POST /v1/outline", 3),
];

fn with_tokens(sandbox: &Sandbox, folder: &str, tokens: &str) -> Served {
    Served::with(sandbox, folder, |builder| builder.tokens(Tokens::parse(tokens).unwrap()))
}

fn pair(sandbox: &Sandbox, other_tokens: &str) -> [Served; 2] {
    sandbox.run("topics create in --partitions 4").ok();
    let pair = [with_tokens(sandbox, "a", TOKENS), with_tokens(sandbox, "b", other_tokens)];
    until("both to meet", || pair[0].send("GET /v1/cluster", &[READ], "").ok()["instances"][1]["reachable"] == true);
    pair
}

fn events(served: &Served, token: &str) -> Stream {
    Stream(BufReader::new(open(&served.url, "GET /v1/events?all=true&history=true", &[token], "")))
}

#[test]
fn every_route_is_refused_to_every_role_below_its_own() {
    let sandbox = Sandbox::new();
    let served = with_tokens(&sandbox, "a", TOKENS);
    let document = served.send("GET /openapi.json", &[READ], "").ok();
    let mut described = BTreeSet::new();
    for (path, operations) in document["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let roles = [Value::Null, "read".into(), "steer".into(), "edit".into()];
            let role = roles.iter().position(|role| *role == operation["x-role"]).unwrap();
            described.insert((format!("{} {path}", method.to_uppercase()), role));
        }
    }
    let listed = ROUTES.iter().filter(|(route, _)| !route.contains('?'));
    assert_eq!(described, listed.map(|(route, role)| (route.to_string(), *role)).collect(), "give each route its role");

    for (route, lowest) in ROUTES {
        let route = route.replace("{partition}", "0").replace(['{', '}'], "");
        let head = route.strip_prefix("GET").map(|path| format!("HEAD{path}"));
        for route in head.iter().chain([&route]) {
            for (role, token) in ["X-Token: none", READ, STEER, EDIT].into_iter().enumerate() {
                let mut line = String::new();
                BufReader::new(open(&served.url, route, &[token], "")).read_line(&mut line).unwrap();
                let refusal = Some(&line[9..12]).filter(|status| ["401", "403"].contains(status));
                assert_eq!(
                    refusal,
                    (role < lowest).then_some(if role == 0 { "401" } else { "403" }),
                    "{route}, {token}"
                );
            }
        }
    }
    assert_eq!(served.send("GET /v1/access", &[STEER], "").ok(), json!({"name": "bob", "role": "steer"}));
    served.send("PUT /v1/topologies/t", &[STEER], COUNTS).fails(403, "needs the role edit, and the token `bob` has");
}

#[test]
fn a_reader_sees_no_key_or_value_on_any_instance_and_only_an_editor_sees_the_text() {
    const SECRET: &str = "hunter2";
    let sandbox = Sandbox::new();
    let [a, b] = pair(&sandbox, TOKENS);
    let text = COUNTS.replace("value.n >= 0", "int(value.k) >= 0 && value.k != 'in-the-file'");
    a.send("PUT /v1/topologies/t?all=true", &[EDIT], &text).ok();
    a.send(APPEND, &[EDIT], &(0..20).map(|k| format!("{{\"k\":\"{SECRET}-{k}\"}}\n")).collect::<String>()).ok();
    sandbox.save("b/other.yaml", format!("{{name: other, {SECRET}: 1}}"));
    for served in [&a, &b] {
        until("the failures", || served.instance.status().topologies[0].tasks.iter().any(|task| task.record.is_some()));
    }
    until("the rejection", || !b.instance.status().rejected.is_empty());
    let seen = a.send("GET /v1/cluster", &[STEER], "").ok()["instances"][1].clone();
    let task = &seen["topologies"][0]["tasks"][0];
    for shown in [&seen["rejected"], &seen["topologies"][0]["error"], &task["error"], &task["record"]] {
        assert!(shown.to_string().contains(SECRET), "the test needs it in {shown}");
    }

    let readable = ROUTES.iter().filter(|(route, role)| *role == 1 && !route.ends_with("events"));
    let more = ["GET /metrics?detail=true", "GET /v1/measures?all=true", "GET /v1/topologies/t?all=true"];
    for route in readable.map(|(route, _)| route.replace("{name}", "t")).chain(more.map(String::from)) {
        let reply = a.send(&route, &[READ], "");
        assert!(reply.status == 200 && !reply.body.contains(SECRET), "{route}: {reply:?}");
        assert!(!a.send(&route, &[STEER], "").body.contains("in-the-file"), "{route}");
    }
    assert_eq!(a.send("GET /v1/cluster", &[READ], "").ok()["topologies"][0]["attention"]["kind"], "failed");
    assert_eq!(a.send("GET /v1/topologies/t", &[EDIT], "").ok()["text"], text);

    let (mut stream, mut kinds) = (events(&a, READ), BTreeSet::new());
    stream.find(|event| {
        assert!(!event.to_string().contains(SECRET), "{event}");
        if event["kind"] == "failed" || event["kind"] == "rejected" {
            kinds.insert(format!("{} {}", event["instance"], event["kind"]));
        }
        kinds.len() == 3
    });
    events(&a, STEER).find(|event| event["kind"] == "failed" && event["message"].to_string().contains(SECRET));
}

#[test]
fn a_request_that_is_passed_on_keeps_its_callers_name_and_role() {
    let sandbox = Sandbox::new();
    let [a, b] = pair(&sandbox, &format!("{}root edit other-token", TOKENS.replace("ann edit", "ann steer")));
    a.send("PUT /v1/topologies/t?all=true", &[EDIT], COUNTS).fails(403, "the token `ann` has the role steer");
    assert!(b.instance.topologies().is_empty());

    let sandbox = Sandbox::new();
    let [a, b] = pair(&sandbox, &format!("root edit other-token\n{TOKENS}"));
    b.send("PUT /v1/topologies/t?all=true", &[EDIT], COUNTS).ok();
    let here = a.instance.status().instance;
    assert_eq!(events(&a, READ).find(|event| event["kind"] == "saved" && event["instance"] == here)["by"], "ann");
}

#[test]
fn the_timeline_says_who_did_what_and_outlives_a_restart() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let served = with_tokens(&sandbox, "a", TOKENS);
    served.send("PUT /v1/topologies/t", &[EDIT], COUNTS).ok();
    served.send("POST /v1/topologies/t/pause", &[STEER], "").ok();
    let started = served.instance.status().started;
    served.stop();

    let served = with_tokens(&sandbox, "a", TOKENS);
    assert!(served.instance.status().started > started);
    let mut stream = events(&served, READ);
    assert_eq!(stream.find(|event| event["kind"] == "saved")["by"], "ann");
    let paused = stream.find(|event| event["kind"] == "steered");
    assert_eq!((&paused["message"], &paused["by"]), (&json!("paused `t`"), &json!("bob")));
    stream.find(|event| event["kind"] == "stopped");
    assert!(stream.find(|event| event["kind"] == "started")["message"].as_str().unwrap().ends_with("` started"));
}

#[test]
fn an_instance_that_dies_is_in_the_timeline_of_the_others_and_in_its_own() {
    let sandbox = Sandbox::new();
    let (a, b) = (Served::start(&sandbox, "a"), sandbox.start("b --workers 1 --session-timeout 2s"));
    let (mut events, name) = (a.stream("/v1/events?history=true"), b.status().instance);
    events.find(|event| event["message"].as_str().unwrap().contains("instances: 2"));
    until("its timeline", || sandbox.path().join(".anabranch/state/anabranch/1/timeline.json").exists());
    b.signal(Signal::KILL);
    b.ended();
    events.find(|event| event["kind"] == "left" && event["message"].as_str().unwrap().contains(&name));
    let _b = sandbox.start("b --workers 1");
    let unclean = format!("instance `{name}` started, after it had ended without a shutdown");
    a.stream("/v1/events?all=true&history=true").find(|event| event["message"] == unclean);
}
