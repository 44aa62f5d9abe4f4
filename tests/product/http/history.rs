//! `history` and `rollback`.

use anabranch::{ErrorKind, Topology};
use serde_json::{Value, json};

use super::{APPEND, COUNTS, Served, lines};
use crate::process::until;
use crate::sandbox::Sandbox;

const HISTORY: &str = "GET /v1/topologies/t/history";

fn with_minimum(minimum: usize) -> String {
    COUNTS.replace(">= 0", &format!(">= {minimum}"))
}

/// One field of each entry, the newest first.
fn column(served: &Served, field: &str) -> Value {
    served.ask(HISTORY).ok()["revisions"].as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
}

fn revision(served: &Served) -> Option<String> {
    served.instance.status().topology("t")?.revision.clone()
}

#[test]
fn history_has_one_entry_for_an_edit_and_rollback_saves_it_everywhere() {
    let sandbox = Sandbox::new();
    let [a, b] = Served::pair(&sandbox, COUNTS);
    let first = revision(&a).unwrap();
    a.command(&sandbox, "rollback t").fails(1, "no earlier text");
    a.send(APPEND, &[], &lines(["x", "y", "z"])).ok();
    a.settle();
    b.settle();

    // `b` gets two edits only after `a` has recorded both.
    for (served, folder) in [(&a, "a"), (&b, "b")] {
        for minimum in [1, 2] {
            let before = revision(served);
            sandbox.write(&format!("{folder}/t.yaml"), with_minimum(minimum));
            until("the edit", || revision(served) != before);
        }
        assert_eq!(column(served, "via"), json!(["file", "file", "api"]));
    }
    let offsets = column(&b, "offsets");
    assert!(offsets[1]["in"].as_array().unwrap().iter().filter_map(Value::as_i64).sum::<i64>() >= 3, "{offsets}");
    assert_eq!(column(&b, "text"), json!([null, null, null]));
    let diff = b.command(&sandbox, "history t --diff").ok();
    let hunk =
        "@@ -5,5 +5,5 @@\n     from: s\n     steps:\n-      - filter: value.n >= 1\n+      - filter: value.n >= 2\n";
    assert!(diff.contains(hunk) && diff.contains("@@ -0,0 +1,9 @@\n+name: t\n"), "{diff}");

    let files = || ["a", "b"].map(|it| std::fs::read_to_string(sandbox.path().join(it).join("t.yaml")).unwrap());
    assert!(b.ask("POST /v1/topologies/t/rollback?dry_run=true").ok()["refusal"].is_null());
    assert_eq!(files(), [with_minimum(2), with_minimum(2)]);
    assert_eq!(b.command(&sandbox, "rollback t").ok().matches(": updated").count(), 2);
    assert_eq!(files(), [with_minimum(1), with_minimum(1)]);
    let change = a.runtime.block_on(a.instance.rollback("t", Some(&first[..8]))).unwrap();
    assert_eq!((change.revision, change.error), (Some(first), None));
    assert_eq!(files(), [COUNTS, COUNTS]);
    assert_eq!(a.command(&sandbox, "rollback t 1").ok().matches(": unchanged").count(), 2);
    assert_eq!(column(&a, "number"), json!([5, 4, 3, 2, 1]));
    assert_eq!(column(&b, "number"), json!([5, 4, 3, 2, 1]));
    assert_eq!(a.command(&sandbox, "history t").ok().lines().count(), 6);
    a.command(&sandbox, "rollback t 9").fails(1, "no revision `9`");

    a.command(&sandbox, "remove t --all").ok();
    assert_eq!(column(&a, "number")[0], 5);
    a.command(&sandbox, "purge t --yes").ok();
    b.ask(HISTORY).fails(404, "no topology `t`");
}

#[test]
fn history_keeps_twenty_revisions_and_outlives_the_disk() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let served = Served::start(&sandbox, "a");
    for minimum in 1..=23 {
        served.runtime.block_on(served.instance.save_file("t", with_minimum(minimum))).unwrap();
    }
    served.stop();
    std::fs::remove_dir_all(sandbox.path().join(".anabranch/state")).unwrap();

    let served = Served::start(&sandbox, "a");
    let history = served.runtime.block_on(served.instance.history("t")).unwrap();
    let kept = history.revisions.iter().map(|entry| (entry.number as usize, entry.text.clone().unwrap()));
    assert_eq!(Vec::from_iter(kept), Vec::from_iter((4..=23).rev().map(|number| (number, with_minimum(number)))));
    assert!(history.revisions.iter().all(|entry| entry.via == "library"));
}

#[test]
fn history_stores_no_override_and_notes_the_token() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let (token, bearer) = ("a-token-of-some-length", "Authorization: Bearer a-token-of-some-length");
    let served = Served::with(&sandbox, "a", |builder| {
        let mut variables = anabranch::Variables::default();
        variables.set("word", "swordfish");
        builder.variables(variables).token(anabranch::http::Token::new(token).unwrap())
    });
    let text = COUNTS.replace("value.n >= 0", "value.k != vars.word") + "vars: {word: none}\n";
    served.send("PUT /v1/topologies/t", &[bearer], &text).ok();
    let entry = &served.send(&format!("{HISTORY}?diff=true"), &[bearer], "").ok()["revisions"][0];
    assert_eq!((&entry["via"], &entry["has_token"], &entry["text"]), (&json!("api"), &json!(true), &json!(text)));
    let catalog = sandbox.run("consume anabranch.catalog").ok();
    assert!(catalog.contains("history/t/1-") && !catalog.contains("swordfish") && !catalog.contains(token));
}

#[test]
fn history_covers_a_topology_that_a_program_added_but_rollback_does_not() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let Served { instance, runtime, .. } = Served::start(&sandbox, "a");
    runtime.block_on(async {
        instance.add_named_topology(Topology::from_yaml(COUNTS).unwrap()).await.unwrap();
        instance.update_named_topology(Topology::from_yaml(&with_minimum(1)).unwrap()).await.unwrap();
        assert_eq!(instance.history("t").await.unwrap().revisions[1].text.as_deref(), Some(COUNTS));
        assert_eq!(instance.rollback("t", None).await.unwrap_err().kind(), ErrorKind::Conflict);
    });
}

#[test]
fn b11_history_goes_with_a_topology_to_its_new_name() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let served = Served::start(&sandbox, "a");
    served.send("PUT /v1/topologies/t", &[], COUNTS).ok();
    served.send("PUT /v1/topologies/t", &[], &with_minimum(1)).ok();
    sandbox.write("a/t.yaml", with_minimum(1).replace("name: t", "name: u\nrenamed_from: t"));
    until("the new name", || served.instance.topology("u").is_some());
    let history = served.runtime.block_on(served.instance.history("u")).unwrap();
    let names = Vec::from_iter(history.revisions.iter().map(|entry| (entry.number, entry.former_name.as_deref())));
    assert_eq!(names, [(3, None), (2, Some("t")), (1, Some("t"))]);
    served.command(&sandbox, "rollback u").fails(1, "its text defines `t`");
}
