//! What the routes answer.

use std::collections::BTreeSet;

use anabranch::{RegistryConfig, SchemaRegistry, TaskState, Topology, Variables};
use serde_json::json;

use super::{APPEND, COUNTS, Served, lines};
use crate::process::until;
use crate::registry::Registry;
use crate::sandbox::Sandbox;

#[test]
fn the_openapi_document_and_the_manual_match_the_routes() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox, "a");
    let (document, manual) = (served.ask("GET /openapi.json").ok(), include_str!("../../../docs/http.md"));
    let mut ids = BTreeSet::new();
    for (path, operations) in document["paths"].as_object().unwrap() {
        let written = path.replace(['{', '}'], "");
        assert!(manual.to_lowercase().contains(&format!("{written}`")), "the manual lacks {path}");
        for method in ["get", "put", "post", "delete"] {
            // An unknown parameter ends a stream before it begins.
            let reply = served.ask(&format!("{} {written}?unknown=1", method.to_uppercase()));
            let is_routed = reply.status != 405 && !reply.body.contains("no such route");
            assert_eq!(is_routed, operations.get(method).is_some(), "{method} {path}: {reply:?}");
            if let Some(operation) = operations.get(method) {
                let is_refused = reply.status == 400 && reply.body.contains("unknown field `unknown`");
                assert!(is_refused || !path.starts_with("/v1/") || path.ends_with("{partition}"), "{path}: {reply:?}");
                assert!(operation["responses"]["200"].is_object() && ids.insert(operation["operationId"].to_string()));
            }
        }
    }
    let text = document.to_string();
    for reference in text.split("\"$ref\":\"#").skip(1).map(|rest| rest.split('"').next().unwrap()) {
        assert!(document.pointer(reference).is_some(), "{reference}");
    }
    let described: Vec<_> =
        document["components"]["schemas"]["Status"]["properties"].as_object().unwrap().keys().collect();
    assert_eq!(described, served.ask("GET /v1/status").ok().as_object().unwrap().keys().collect::<Vec<_>>());
    served.ask("GET /v1/nothing").fails(404, "no such route");
}

#[test]
fn a_definition_is_checked_planned_saved_and_deleted() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let (served, file) = (Served::start(&sandbox, "a"), sandbox.path().join("a/t.yaml"));
    let put = |query: &str, text: &str| served.send(&format!("PUT /v1/topologies/t{query}"), &[], text);
    let error = put("", &COUNTS.replace("filter", "fitler")).fails(400, "did you mean `filter`?");
    assert_eq!((&error["code"], &error["line"], &error["column"]), (&json!("invalid"), &json!(7), &json!(9)));
    put("", &COUNTS.replace("name: t", "name: u")).fails(400, "is of `u`");
    put("?dryrun=true", COUNTS).fails(400, "dryrun");
    assert_eq!(put("?dry_run=true", COUNTS).ok()["rebalances"], true);
    assert!(!file.exists());

    assert_eq!(put("", COUNTS).ok()["outcome"], "rebalanced");
    assert_eq!(put("", &format!("{COUNTS}# A comment.")).ok()["outcome"], "unchanged");
    let edited = COUNTS.replace(">= 0", ">= 1");
    let saved = put("", &edited).ok();
    assert_eq!(saved["outcome"], "updated");
    put("", &(COUNTS.replace("id: counts", "id: others") + "on_edit: forward\n")).fails(409, "on_state_loss");
    assert_eq!(std::fs::read_to_string(&file).unwrap(), edited);
    let shown = served.ask("GET /v1/topologies/t").ok();
    assert_eq!((&shown["text"], &shown["revision"]), (&json!(edited), &saved["revision"]));
    let nodes: Vec<_> = shown["graph"]["nodes"].as_array().unwrap().iter().map(|node| node["id"].clone()).collect();
    assert_eq!(nodes, ["s", "counted/filter #1", "counted/counts", "topic out"]);
    assert_eq!(served.ask("GET /v1/topologies").ok()["topologies"][0]["file"], "t.yaml");

    served.ask("POST /v1/topologies/t/purge").fails(409, "remove it");
    assert_eq!(served.ask("DELETE /v1/topologies/t").ok()["outcome"], "removed");
    assert!(!file.exists());
    served.ask("DELETE /v1/topologies/t").fails(404, "no topology");

    let own = Topology::from_yaml(&COUNTS.replace("name: t", "name: own")).unwrap();
    served.runtime.block_on(served.instance.add_named_topology(own)).unwrap();
    served.ask("DELETE /v1/topologies/own").fails(409, "added by the program");
}

#[test]
fn the_deepest_expression_can_be_put() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox, "a");
    let put = |levels: usize| {
        let text = COUNTS.replace("value.n", &format!("{}value.n{}", "abs(".repeat(levels), ")".repeat(levels)));
        served.send("PUT /v1/topologies/t", &[], &text)
    };
    put(60).ok();
    served.ask("GET /v1/topologies/t").ok();
    put(2000).fails(400, "64");
}

#[test]
fn a_change_for_all_tells_of_each_instance_and_a_stalled_one_is_marked() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in --partitions 4").ok();
    let a = Served::start(&sandbox, "a");
    let b = sandbox.start("b --workers 1 --session-timeout 10m");
    let mut events = a.stream("/v1/events?all=true&history=true");
    let outcomes = |change: serde_json::Value| [0, 1].map(|at| change["instances"][at]["outcome"].clone());
    assert_eq!(outcomes(a.send("PUT /v1/topologies/t?all=true", &[], COUNTS).ok()), ["rebalanced", "unparked"]);
    assert_eq!(events.find(|event| event["kind"] == "unparked")["instance"], b.status().instance);
    assert_eq!(outcomes(a.ask("DELETE /v1/topologies/t?all=true").ok()), ["removed", "removed"]);
    assert_eq!(outcomes(a.ask("DELETE /v1/topologies/t?all=true").ok()), ["absent", "absent"]);

    a.send("PUT /v1/topologies/t?all=true", &[], COUNTS).ok();
    // Stopped rather than killed, so that its port stays its own.
    b.await_tasks("t", 2, TaskState::Running);
    b.signal(rustix::process::Signal::STOP);
    // The signal stops the threads one by one, so `b` may still answer once.
    until("only `b` to be marked", || {
        let cluster = a.ask("GET /v1/cluster").ok();
        [0, 1].map(|at| cluster["instances"][at]["reachable"].as_bool()) == [Some(true), Some(false)]
    });
}

#[test]
fn a_change_for_all_gives_502_if_an_instance_cannot_be_asked() {
    let sandbox = Sandbox::new();
    let a = Served::start(&sandbox, "a");
    let deaf = anabranch::Instance::builder("anabranch").embedded(sandbox.path().join(".anabranch")).workers(1);
    let deaf = a.runtime.block_on(deaf.start()).unwrap();
    until("both to meet", || a.ask("GET /v1/cluster").ok()["instances"].as_array().unwrap().len() == 2);
    let reply = a.send("PUT /v1/topologies/t?all=true", &[], COUNTS);
    assert_eq!(reply.json()["instances"][0]["outcome"], "rebalanced");
    reply.fails(502, &format!("`{}` does not listen", deaf.status().instance));
}

#[test]
fn a_tap_hears_every_instance_and_outlives_an_edit() {
    let sandbox = Sandbox::new();
    let [a, b] = Served::pair(&sandbox, COUNTS);
    a.ask("GET /v1/topologies/t/tap?flow=countde").fails(404, "did you mean `counted`?");
    let (mut tap, other) = (a.stream("/v1/topologies/t/tap?flow=counted"), b.instance.status().instance);
    std::thread::scope(|scope| {
        let heard = scope.spawn(|| {
            tap.find(|sample| sample["instance"] == other && sample["value"]["n"].is_u64());
            a.send("PUT /v1/topologies/t?all=true", &[], &COUNTS.replace("n: count()", "n: count(), m: count()")).ok();
            tap.find(|sample| sample["instance"] == other && sample["value"]["m"].is_u64());
            tap.find(|sample| sample["instance"] != other && sample["value"]["m"].is_u64());
        });
        until("the samples", || a.send(APPEND, &[], &lines(0..8)).ok()["records"] == 8 && heard.is_finished());
    });
}

#[test]
fn records_are_appended_all_or_not_at_all() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox, "a");
    served.send("PUT /v1/topologies/t", &[], &COUNTS.replace("topic: in", "topic: in, key_format: long")).ok();
    served.send(APPEND, &[], &format!("{}{{oops\n", lines([1]))).fails(400, "body:2");
    served.send(APPEND, &[], &lines(["1", "x"])).fails(400, "key_format: long");
    served.send("POST /v1/topologies/t/sources/z", &[], "1").fails(404, "unknown source");
    assert_eq!(served.send(APPEND, &[], &lines([7, 7])).ok(), json!({"topic": "in", "records": 2}));
    served.await_all(TaskState::Running);
    served.settle();
    assert_eq!(
        served.ask("GET /v1/topologies/t/state/counts").ok(),
        json!({"rows": [{"key": "7", "value": {"n": 2}}]})
    );
}

#[test]
fn metrics_count_by_step_and_go_away_with_their_topology() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let served = Served::start(&sandbox, "a");
    served.send("PUT /v1/topologies/t", &[], &format!("{COUNTS}errors: skip")).ok();
    served.send(APPEND, &[], &format!("{}{{\"k\":1,\"n\":-1}}\n{{\"k\":1}}", lines(0..3))).ok();
    served.settle();
    let metrics = served.ask("GET /metrics?detail=true").body + &served.ask("GET /metrics").body;
    for line in [
        r#"anabranch_records_in_total{topology="t",task="t/s/0"} 5"#,
        r#"anabranch_errors_skipped_total{topology="t",task="t/s/0"} 1"#,
        r#"anabranch_step_records_total{topology="t",task="t/s/0",step="counted/filter #1"} 3"#,
        r#"anabranch_tasks{topology="t",state="parked"} 0"#,
        r#"anabranch_records_in_total{topology="t"} 5"#,
        "anabranch_rebalances_requested_total 1",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} is not in\n{metrics}");
    }
    assert!(!metrics.contains("anabranch_commit_duration_seconds_count 0"));
    let manual = include_str!("../../../docs/http.md");
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE anabranch_")?.split(' ').next()) {
        assert!(manual.contains(&format!("`{name}`")), "the manual lacks {name}");
    }
    served.stop();
    let served = Served::with(&sandbox, "a", |builder| builder.park_timeout(std::time::Duration::from_millis(50)));
    served.ask("DELETE /v1/topologies/t").ok();
    until("its series to go", || !served.ask("GET /metrics").body.contains("topology=\"t\""));
}

#[test]
fn a_definition_is_shown_without_its_overrides() {
    let (sandbox, mut variables) = (Sandbox::new(), Variables::default());
    variables.set("word", "hunter2");
    let served = Served::with(&sandbox, "a", |builder| builder.variables(variables));
    let text = COUNTS.replace("to: out", "to: 'out-${word}'").replace("value.n >= 0", "value.n != vars.word");
    served.send("PUT /v1/topologies/t", &[], &format!("{text}vars: {{word: x}}")).ok();
    let shown = served.ask("GET /v1/topologies/t").ok().to_string();
    assert!(shown.contains("topic out-${word}") && !shown.contains("hunter2"), "{shown}");
}

#[test]
fn only_the_instance_that_is_meant_answers_another() {
    let (sandbox, elsewhere) = (Sandbox::new(), Sandbox::new());
    elsewhere.write("a/t.yaml", COUNTS);
    let (a, stranger) = (Served::start(&sandbox, "a"), Served::start(&elsewhere, "a"));
    let _b = Served::with(&sandbox, "b", |builder| builder.advertise(&a.url));
    let _c = Served::with(&sandbox, "c", |builder| builder.advertise(&stranger.url));
    until("all to meet", || a.ask("GET /v1/cluster").ok()["instances"].as_array().unwrap().len() == 3);
    for route in ["PUT /v1/topologies/t?all=true", "DELETE /v1/topologies/t?all=true"] {
        let reply = a.send(route, &[], &format!("{COUNTS}# Ours."));
        assert_eq!([1, 2].map(|at| reply.json()["instances"][at]["error"]["code"].clone()), ["unreachable"; 2]);
        reply.fails(502, "its address leads to instance");
        assert_eq!(std::fs::read_to_string(elsewhere.path().join("a/t.yaml")).unwrap(), COUNTS);
    }
}

#[test]
fn a_rejected_file_is_not_overwritten_unawares() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox, "a");
    let reject = |text: String, cause: &str| {
        sandbox.save("a/t.yaml", text);
        until("the rejection", || served.instance.status().rejected.iter().any(|file| file.error.contains(cause)));
    };
    let billing = COUNTS.replace("name: t", "name: billing");
    for (text, cause) in [(billing.replace("filter", "fitler"), "fitler"), (format!("{billing}x: ["), "invalid YAML")] {
        reject(text, cause);
        served.send("PUT /v1/topologies/t", &[], COUNTS).fails(409, "t.yaml exists, and defines `billing`");
    }
    reject(COUNTS.replace("filter", "flitre"), "flitre");
    let warnings = || served.send("PUT /v1/topologies/t?dry_run=true", &[], COUNTS).ok()["warnings"].to_string();
    assert!(warnings().contains("saving replaces an edit of t.yaml that was rejected"));
    served.send("PUT /v1/topologies/t", &[], COUNTS).ok();
    assert_eq!(warnings(), "[]");
}

#[test]
fn a_file_in_a_linked_folder_is_left_alone() {
    let sandbox = Sandbox::new();
    sandbox.write("elsewhere/t.yaml", COUNTS);
    std::fs::create_dir(sandbox.path().join("a")).unwrap();
    std::os::unix::fs::symlink("../elsewhere", sandbox.path().join("a/team")).unwrap();
    let served = Served::start(&sandbox, "a");
    for method in ["PUT", "DELETE"] {
        served.send(&format!("{method} /v1/topologies/t"), &[], COUNTS).fails(409, "out of the watched folder");
    }
}

#[test]
fn steering_leaves_events_and_takes_no_dry_run() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let served = Served::start(&sandbox, "a");
    served.send("PUT /v1/topologies/t", &[], COUNTS).ok();
    let mut events = served.stream("/v1/events");
    served.ask("POST /v1/topologies/t/restart?dry_run=true").fails(400, "dry_run");
    served.ask("POST /v1/topologies/t/skip").fails(409, "nothing was skipped");
    served.command(&sandbox, "skip t").fails(1, "nothing was skipped");
    for (action, message) in [("pause", "paused `t`"), ("resume", "resumed `t`"), ("reset", "reset `t`")] {
        served.ask(&format!("POST /v1/topologies/t/{action}")).ok();
        assert_eq!(events.find(|event| event["kind"] == "steered")["message"], message);
    }
}

#[test]
fn appended_records_are_framed_as_produce_frames_them() {
    let (sandbox, registry) = (Sandbox::new(), Registry::start());
    sandbox.write("a/n.avsc", r#""long""#);
    registry.add("latest-value", r#""long""#);
    let client = SchemaRegistry::new(&RegistryConfig::new(&registry.url)).unwrap();
    let served = Served::with(&sandbox, "a", |builder| builder.schema_registry(client));
    let text = "{name: t, flows: {f: {from: [latest, local, text]}}, sources: {latest: {topic: latest, format: avro},
        local: {topic: local, format: {avro: {schema: n.avsc}}}, text: {topic: text, format: text}}}";
    served.send("PUT /v1/topologies/t", &[], text).ok();
    for (name, json, bytes) in
        [("latest", "1", "\0\0\0\0\x01\x02"), ("local", "1", "\0\0\0\0\x02\x02"), ("text", "\"a\"", "a")]
    {
        served.send(&format!("POST /v1/topologies/t/sources/{name}"), &[], json).ok();
        assert_eq!(sandbox.run(&format!("consume {name}")).json_lines()[0]["value"], bytes);
    }
}
