//! Which file of a folder runs, and with which variables.

use std::fs;

use serde_json::{Value, json};

use crate::process::until;
use crate::sandbox::{Ended, Sandbox};

const RUN: &str = "run topologies --until-idle --listen 127.0.0.1:0 --workers 1";

/// A topology `orders` that writes `mark` for each record.
fn marking(mark: &str) -> String {
    format!(
        "name: orders\nsources: {{in: {{topic: in}}}}\nflows: {{f: {{from: in, steps: [map: \"'{mark}'\"], to: out}}}}\n"
    )
}

fn values(sandbox: &Sandbox, topic: &str) -> Vec<Value> {
    let output = sandbox.run(&format!("consume {topic} --values")).stdout;
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Runs the folder on one more record.
fn run_once(sandbox: &Sandbox) -> Ended {
    sandbox.feed("produce in", "{}").ok();
    sandbox.run(RUN)
}

#[cfg(target_os = "linux")]
mod open_files {
    use std::io::Write;

    use super::*;

    const FIRST_PART: &str = "name: export\nsources: {in: {topic: in}}\nflows:\n  f:\n    from: in\n    to: out\n";
    const LAST_PART: &str = "    steps: [drop: card]\n";

    fn with_payment() -> Sandbox {
        let sandbox = Sandbox::new();
        sandbox.feed("produce in", r#"{"id": 1, "card": "0000"}"#).ok();
        fs::create_dir(sandbox.path().join("topologies")).unwrap();
        sandbox
    }

    fn begin(sandbox: &Sandbox, file: &str, part: &str) -> fs::File {
        let mut file = fs::File::create(sandbox.path().join(file)).unwrap();
        file.write_all(part.as_bytes()).unwrap();
        file
    }

    fn finish(mut file: fs::File, part: &str) {
        file.write_all(part.as_bytes()).unwrap();
    }

    #[test]
    fn a_file_is_taken_only_once_its_writer_has_closed_it() {
        // Written in place, renamed into place while it is open, and written behind a link.
        for written in ["topologies/export.yaml", "topologies/export.tmp", "elsewhere.yaml"] {
            let sandbox = with_payment();
            let process = sandbox.start("topologies --workers 1");
            let file = begin(&sandbox, written, FIRST_PART);
            let (from, to) = (sandbox.path().join(written), sandbox.path().join("topologies/export.yaml"));
            match written {
                "elsewhere.yaml" => std::os::unix::fs::symlink(from, to).unwrap(),
                _ => fs::rename(from, to).unwrap(),
            }
            process.await_log("waiting for export.yaml");
            sandbox.save("topologies/other.yaml", marking("other").replace("to: out", "to: other"));
            until("the other file's output", || !values(&sandbox, "other").is_empty());
            assert!(process.status().topology("export").is_none() && process.status().rejected.is_empty());
            finish(file, LAST_PART);
            until("output", || !values(&sandbox, "out").is_empty());
            assert_eq!(values(&sandbox, "out"), [json!({"id": 1})], "{written}");
        }
    }

    #[test]
    fn a_file_that_is_open_at_the_start_is_waited_for_and_its_last_definition_runs_meanwhile() {
        let sandbox = with_payment();
        sandbox.write("topologies/export.yaml", [FIRST_PART, LAST_PART].concat());
        sandbox.run(RUN).ok();
        let file = begin(&sandbox, "topologies/export.yaml", FIRST_PART);
        sandbox.feed("produce in", r#"{"id": 2, "card": "0000"}"#).ok();
        let process = sandbox.start("topologies --workers 1 --until-idle");
        until("output", || values(&sandbox, "out").len() == 2);
        finish(file, LAST_PART);
        assert_eq!(process.ended(), Some(0));
        assert_eq!(values(&sandbox, "out"), [json!({"id": 1}), json!({"id": 2})]);
    }

    #[test]
    fn a_topology_waits_for_a_lookup_file_that_is_open() {
        let sandbox = with_payment();
        let topology = "{name: t, sources: {in: {topic: in}}, tables: {names: {file: names.csv, key: value.card}},
            flows: {f: {from: in, steps: [lookup: {table: names, key: value.card, as: who}, map: value.who.name], to: out}}}";
        sandbox.write("topologies/t.yaml", topology);
        let file = begin(&sandbox, "topologies/names.csv", "card,name\n0000,Ada");
        let process = sandbox.start("topologies --workers 1");
        process.await_log("waiting for names.csv");
        finish(file, " Lovelace\n");
        until("output", || !values(&sandbox, "out").is_empty());
        assert_eq!(values(&sandbox, "out"), ["Ada Lovelace"]);
    }

    #[test]
    fn a_reader_or_a_change_of_time_holds_no_file_back() {
        let sandbox = with_payment();
        let process = sandbox.start("topologies --workers 1");
        sandbox.write("topologies/export.yaml", [FIRST_PART, LAST_PART].concat());
        // Setting only this time fires the event of a write, with no close of a writer after it.
        let reader = fs::File::open(sandbox.path().join("topologies/export.yaml")).unwrap();
        reader.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
        drop(reader);
        let _reader = fs::File::open(sandbox.path().join("topologies/export.yaml")).unwrap();
        until("the topology", || process.revision("export").is_some());
    }
}

#[test]
fn of_two_files_with_one_name_the_one_that_was_running_wins_on_a_fresh_disk() {
    let sandbox = Sandbox::new();
    let forget_state = || fs::remove_dir_all(sandbox.path().join(".anabranch/state")).unwrap();
    sandbox.write("topologies/orders.yaml", marking("stale"));
    run_once(&sandbox).ok();
    sandbox.write("topologies/orders.yaml", marking("present"));
    run_once(&sandbox).ok();

    for twin in ["orders-old.yaml", "z.yaml"] {
        sandbox.write(&format!("topologies/{twin}"), marking("stale"));
        forget_state();
        run_once(&sandbox).fails(1, &format!("{twin}: `orders` is already defined by orders.yaml"));
    }
    assert_eq!(values(&sandbox, "out"), ["stale", "present", "present", "present"]);

    // A mistake in the present file does not hand its name to a stale one.
    fs::remove_file(sandbox.path().join("topologies/z.yaml")).unwrap();
    sandbox.write("topologies/orders.yaml", marking("present") + "{");
    forget_state();
    run_once(&sandbox).fails(1, "orders-old.yaml: `orders` is also defined by orders.yaml, and neither was running");
    assert_eq!(values(&sandbox, "out").len(), 4);
}

#[test]
fn two_new_files_with_one_name_are_both_rejected_until_one_goes() {
    let sandbox = Sandbox::new();
    sandbox.feed("produce in", "{}").ok();
    sandbox.write("topologies/orders.yaml", marking("present"));
    sandbox.write("topologies/orders-old.yaml", marking("stale"));
    let process = sandbox.start("topologies --workers 1");
    assert_eq!((process.status().rejected.len(), process.revision("orders")), (2, None));
    fs::remove_file(sandbox.path().join("topologies/orders-old.yaml")).unwrap();
    until("output", || !values(&sandbox, "out").is_empty());
    assert_eq!(values(&sandbox, "out"), ["present"]);
}

#[test]
fn a_renamed_file_keeps_its_name_against_a_stale_one() {
    let sandbox = Sandbox::new();
    sandbox.write("topologies/orders.yaml", marking("present"));
    run_once(&sandbox).ok();
    sandbox.write("topologies/a.yaml", marking("stale"));
    fs::rename(sandbox.path().join("topologies/orders.yaml"), sandbox.path().join("topologies/shop.yaml")).unwrap();
    run_once(&sandbox).fails(1, "a.yaml: `orders` is already defined by shop.yaml");
    assert_eq!(values(&sandbox, "out"), ["present", "present"]);
}

#[test]
fn a_damaged_copy_of_the_last_good_definition_does_not_run() {
    let sandbox = Sandbox::new();
    sandbox.write("topologies/orders.yaml", marking("good"));
    run_once(&sandbox).ok();
    sandbox.write("topologies/orders.yaml", "{");
    let copy = sandbox.path().join(".anabranch/state/anabranch/0/definitions/orders.json");
    fs::write(&copy, fs::read_to_string(&copy).unwrap().replace("good", "food")).unwrap();
    run_once(&sandbox).fails(1, "orders.json: it is damaged: its checksum does not match");
    assert_eq!(values(&sandbox, "out"), ["good"]);
}

const MASKED: &str = "
name: masked
vars: {salt: null}
errors: {dead_letter: rejects}
sources: {in: {topic: in}}
flows: {f: {from: in, steps: [map: vars.salt + 'x'], to: out}}
";

#[test]
fn a_file_is_rejected_without_a_variable_that_must_be_supplied() {
    let sandbox = Sandbox::new();
    let message = "masked.yaml:3:8: variable `salt` has no value; give it one with `--var salt=VALUE`";
    sandbox.write("topologies/masked.yaml", MASKED);
    sandbox.write("in.json", "{}");
    run_once(&sandbox).fails(1, message);
    assert!(values(&sandbox, "rejects").is_empty());
    sandbox.run("validate").fails(1, message);
    sandbox.run("try topologies/masked.yaml --input in.json").fails(1, message);
    Ended::of(sandbox.command(&["validate"]).env("ANABRANCH_VAR_SALT", "")).fails(1, message);
    assert!(anabranch::Topology::from_yaml(MASKED).unwrap_err().message.contains("`salt` has no value"));

    sandbox.run("validate --var salt=").fails(1, message);
    sandbox.run(&format!("{RUN} --var salt=s")).ok();
    assert_eq!(values(&sandbox, "out"), ["sx"]);
}

#[test]
fn a_test_may_supply_such_a_variable_itself_and_fails_without_it() {
    let sandbox = Sandbox::new();
    let own = "tests:\n- {name: own, vars: {salt: s}, input: [value: 1], expect: {out: [value: sx]}}\n";
    sandbox.write("own.yaml", [MASKED, own].concat());
    sandbox.run("test own.yaml").ok();
    sandbox.run("test own.yaml --var masked.salt=other").ok();

    sandbox.write("none.yaml", [MASKED, "tests: [{name: none, input: [value: 1], expect: {}}]"].concat());
    let ended = sandbox.run("test none.yaml").fails(1, "");
    assert!(ended.stdout.contains("variable `salt` has no value"), "{ended:?}");
    sandbox.run("test none.yaml --var salt=s").ok();
}

fn with_two_regions() -> Sandbox {
    let sandbox = Sandbox::new();
    for name in ["north", "south"] {
        let text = format!(
            "{{name: {name}, vars: {{minimum: 10}}, sources: {{in: {{topic: in}}}},
              flows: {{f: {{from: in, steps: [map: vars.minimum], to: {name}}}}},
              tests: [{{name: t, input: [value: 1], expect: {{}}}}]}}"
        );
        sandbox.write(&format!("topologies/{name}.yaml"), text);
    }
    sandbox.write("in.json", "{}");
    sandbox
}

#[test]
fn an_override_can_be_for_one_topology_and_then_wins() {
    let sandbox = with_two_regions();
    sandbox.run("produce in in.json").ok();
    let ended = sandbox.run(&format!("{RUN} --var north.MINIMUM=50 --var minimum=20"));
    assert!(!ended.stderr.contains("nothing uses"), "{ended:?}");
    ended.ok();
    assert_eq!([values(&sandbox, "north"), values(&sandbox, "south")], [[50], [20]]);
}

#[test]
fn run_warns_of_an_override_that_nothing_uses_and_other_commands_refuse_it() {
    let sandbox = with_two_regions();
    let mistyped =
        "nothing uses the override `minimun`: no topology has that name under `vars`; did you mean `minimum`?";
    let file = "topologies/north.yaml";
    let lines = ["validate", "test", "graph FILE", "try FILE --input in.json", "plan FILE --against FILE"];
    for line in lines.map(|line| line.replace("FILE", file)) {
        let ended = sandbox.run(&format!("{line} --var minimun=hunter2")).fails(2, mistyped);
        assert!(!ended.stderr.contains("hunter2"));
        sandbox.run(&format!("{line} --var north.minimum=1")).ok();
    }
    sandbox.run("validate --var nort.minimum=1").fails(2, "there is no topology `nort`; did you mean `north`?");
    sandbox.run("validate --var north.salt=1").fails(2, "`north` has no `salt` under `vars`");
    sandbox.run(&format!("plan {file} --var minimum=1")).fails(2, "--var needs --against");

    // The environment is shared with commands on other files, so only what looks like a slip is refused there.
    Ended::of(sandbox.command(&["validate"]).env("ANABRANCH_VAR_MINIMUN", "1")).fails(2, "did you mean `minimum`?");
    Ended::of(sandbox.command(&["validate"]).env("ANABRANCH_VAR_SALT", "1"))
        .fails(0, "nothing uses the override `SALT`");

    sandbox.run("produce in in.json").ok();
    sandbox.run(&format!("{RUN} --var minimun=1")).fails(0, mistyped);
}
