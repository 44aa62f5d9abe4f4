//! `validate`, `test` and `plan` as a build runs them: on folders, with `--json`, and with annotations.

use serde_json::{Value, json};

use crate::process::until;
use crate::sandbox::{Ended, Sandbox};

fn summing(name: &str, argument: &str) -> String {
    format!(
        "name: {name}
sources: {{s: {{topic: in}}}}
flows:
  f:
    from: s
    steps:
      - aggregate: {{id: totals, by: value.k, fields: {{n: \"sum({argument})\"}}}}
    to: out-{name}
"
    )
}

fn document(ended: &Ended) -> Value {
    serde_json::from_str(&ended.stdout).unwrap_or_else(|error| panic!("{error}: {ended:?}"))
}

/// The lines that GitHub's runner would obey.
fn commands(ended: &Ended) -> Vec<&str> {
    let lines = ended.stdout.lines().chain(ended.stderr.lines());
    lines.filter(|line| line.trim_start().starts_with("::") || line.contains("##[")).collect()
}

#[test]
fn validate_places_each_mistake_in_json_and_in_an_annotation() {
    let sandbox = Sandbox::new();
    sandbox.write("jobs/all/a,b.yaml", summing("a", "value.n").replace("aggregate", "agregate"));
    sandbox.write("jobs/all/good.yaml", summing("good", "value.n"));
    let mut command = sandbox.command(&["validate", "./all", "absent.yaml", "--json", "--annotate", "github"]);
    let ended = Ended::of(command.current_dir(sandbox.path().join("jobs")).env("GITHUB_WORKSPACE", sandbox.path()))
        .fails(1, "- agregate:");

    let message = "unknown step `agregate`; did you mean `aggregate`?";
    let report = document(&ended);
    assert_eq!((&report["version"], &report["ok"]), (&json!(1), &json!(false)));
    let problem = json!({"severity": "error", "line": 7, "column": 9, "message": message});
    assert_eq!(report["files"][0], json!({"file": "./all/a,b.yaml", "name": null, "ok": false, "problems": [problem]}));
    assert_eq!(report["files"][1], json!({"file": "./all/good.yaml", "name": "good", "ok": true, "problems": []}));
    assert_eq!(report["files"][2]["problems"][0]["line"], Value::Null);
    let commands = commands(&ended);
    assert_eq!(
        commands[0],
        format!("::error file=jobs/all/a%2Cb.yaml,line=7,col=9,title=anabranch validate::{message}")
    );
    assert!(commands[1].starts_with("::error file=jobs/absent.yaml,title=anabranch validate::cannot read"));
    assert_eq!(commands.len(), 2);

    let mistyped = sandbox.run("validate jobs/all/good.yaml --json --var nope=1").fails(2, "nope");
    assert_eq!(document(&mistyped)["ok"], false);
}

#[test]
fn test_places_each_difference_and_a_file_cannot_give_the_runner_commands() {
    let sandbox = Sandbox::new();
    let tests = "\
tests:
  - name: passes
    input: [{value: {k: a, n: 2}}]
    expect: {out-t: [{key: a, value: {n: 2}}]}
  - name: '50%, ##[error]forged'
    input: [{value: {k: a, n: 2}}]
    expect: {out-t: [{key: a, value: {n: 3}}]}
";
    sandbox.write("t.yaml", summing("t", "value.n") + tests);
    let report = document(&sandbox.run("test t.yaml --json").fails(1, ""));
    assert_eq!([&report["passed"], &report["failed"], &report["ok"]], [&json!(1), &json!(1), &json!(false)]);
    let tests = &report["files"][0]["tests"];
    assert_eq!(tests[0], json!({"name": "passes", "ok": true, "problems": []}));
    assert_eq!((&tests[1]["ok"], &tests[1]["problems"][0]["line"]), (&json!(false), &json!(15)));

    sandbox.write("x\n::warning::forged.yaml", "name: [");
    let ended = sandbox.run("test . --annotate github").fails(1, "");
    let commands = commands(&ended);
    assert_eq!(commands.len(), 2, "{ended:?}");
    assert!(commands[0].starts_with("::error file=t.yaml,line=15,col="), "{commands:?}");
    assert!(commands[0].contains(",title=anabranch test%3A 50%25%2C ##[error]forged::in topic `out-t`"));
    assert!(commands[1].starts_with("::error file=x%0A%3A%3Awarning%3A%3Aforged.yaml,line="), "{commands:?}");
}

/// `old` has four topologies. `new` keeps one, edits one, renames one, drops one and adds one.
fn two_folders() -> Sandbox {
    let sandbox = Sandbox::new();
    for (name, argument) in [("same", "value.a"), ("edited", "value.b"), ("before", "value.c"), ("gone", "value.d")] {
        sandbox.write(&format!("old/{name}.yaml"), summing(name, argument));
    }
    sandbox.write("new/moved/same.yaml", summing("same", "value.a"));
    sandbox.write("new/edited.yaml", summing("edited", "value.b * 2"));
    sandbox.write(
        "new/after.yaml",
        summing("before", "value.c").replace("name: before", "name: after\nrenamed_from: before"),
    );
    sandbox.write("new/added.yaml", summing("added", "value.e"));
    sandbox
}

fn check_plans_of_a_folder(sandbox: &Sandbox, against: &str) {
    let shown = sandbox.run(&format!("plan new {against}")).ok();
    for line in [
        "added: a new topology",
        "it takes over the state and progress of `before`",
        "edited: a rebuild",
        "no file here defines `gone`;",
        "4 files: 3 changed, 1 unchanged, 0 refused or invalid\n",
    ] {
        assert!(shown.contains(line) && !shown.contains("same"), "{line}: {shown}");
    }
    let annotated = commands(&sandbox.run(&format!("plan new {against} --annotate github"))).join("\n");
    assert!(annotated.contains("::warning file=new,title=anabranch plan::no file here defines `gone`"), "{annotated}");

    sandbox
        .write("new/edited.yaml", summing("edited", "value.b").replace("id: totals", "id: n") + "on_edit: forward\n");
    sandbox.write("new/added.yaml", summing("added", "value.e").replace("from: s", "from: z"));
    let ended = sandbox.run(&format!("plan new {against} --json --annotate github")).fails(1, "new/added.yaml:5:");
    let report = document(&ended);
    let oks = Vec::from_iter(report["files"].as_array().unwrap().iter().map(|file| file["ok"].as_bool().unwrap()));
    assert_eq!(oks, [false, true, false, true], "{report}");
    assert_eq!(report["files"][3]["plan"]["changes_nothing"], true);
    let commands = commands(&ended);
    assert!(
        commands[0].starts_with("::error file=new/added.yaml,line=5,col=11,title=anabranch plan::"),
        "{commands:?}"
    );
    assert!(commands[1].starts_with("::notice file=new/after.yaml,"), "{commands:?}");
    assert!(commands.iter().any(|it| it.starts_with("::error file=new/edited.yaml,") && it.contains("on_state_loss")));

    // The plan of a single file is also at the top, where scripts have always found it.
    let single = document(&sandbox.run(&format!("plan new/moved/same.yaml {against} --json")));
    assert_eq!(
        [&single["name"], &single["changes_nothing"], &single["ok"]],
        [&json!("same"), &json!(true), &json!(true)]
    );
}

#[test]
fn plan_compares_a_folder_with_a_folder() {
    let sandbox = two_folders();
    sandbox.write("old/broken.yaml", "name: [");
    check_plans_of_a_folder(&sandbox, "--against old");
    sandbox.run("plan new --against absent").fails(1, "cannot read absent");
}

#[test]
fn plan_compares_a_folder_with_the_running_application() {
    let sandbox = two_folders();
    sandbox.run("topics create in").ok();
    let process = sandbox.start("old --workers 1");
    for name in ["same", "edited", "before", "gone"] {
        process.await_tasks(name, 2, anabranch::TaskState::Running);
    }
    let url = format!("--url {}", process.url());
    check_plans_of_a_folder(&sandbox, &url);
    process.stop();
    assert_eq!(sandbox.run(&format!("plan new {url}")).fails(1, "cannot reach").stderr.lines().count(), 1);
}

#[test]
fn add_and_rollback_say_that_they_start_a_rebuild() {
    let sandbox = Sandbox::new();
    sandbox.feed("produce in", r#"{"k":"a","n":4}"#).ok();
    sandbox.write("topologies/t.yaml", summing("t", "value.n"));
    let process = sandbox.start("--workers 1");
    let run = |line: &str| sandbox.run(&format!("{line} --url {}", process.url()));
    let has_total = |total: &str| {
        let is_rebuilding = process.status().topology("t").is_none_or(|it| it.rebuild.is_some());
        !is_rebuilding && run("query t totals --values").stdout == format!("{{\"n\":{total}}}\n")
    };
    until("the total", || has_total("4"));
    sandbox.write("t.yaml", summing("t", "value.n * 2"));
    for (line, total) in [("add t.yaml", "8"), ("rollback t", "4")] {
        let shown = run(line).ok();
        assert!(
            shown.contains("this starts a rebuild") && shown.contains("writes the difference to: out-t"),
            "{shown}"
        );
        until("the rebuild", || has_total(total) && run("history t").ok().lines().count() > 2);
    }
    assert_eq!(run("add topologies/t.yaml").ok(), "t: unchanged\n");
}

#[test]
fn a_misspelt_log_filter_is_pointed_out() {
    let sandbox = Sandbox::new();
    sandbox.run("eval 1 --log dbug").fails(2, "did you mean `debug`?");
    sandbox.run("eval 1 --log anabranch::runtime=dbug").fails(2, "invalid --log");
    sandbox.run("eval 1 --log error,anabranch::runtme=debug").fails(0, "did you mean `anabranch::runtime`?");
    for filter in ["WARN", "anabranch", "info,anabranch::log::kafka=trace,rustls=warn", "hyper=debug"] {
        assert_eq!(sandbox.run(&format!("eval 1 --log {filter}")).stderr, "");
    }
}
