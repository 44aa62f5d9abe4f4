//! The commands that need no running instance.

use std::io::{BufRead, BufReader, Read, Write};

use serde_json::json;

use crate::sandbox::{Ended, Sandbox};

const TOTALS: &str = "\
name: totals
vars: {minimum: 0}
sources:
  orders: {topic: orders, time: value.at}
flows:
  hourly:
    from: orders
    steps:
      - filter: int(value.total) > vars.minimum
      - aggregate:
          id: by_shop
          by: value.shop
          window: {tumbling: 1h}
          emit: final
          fields: {total: sum(int(value.total))}
      - map: value.total
    to: totals
";

const PASSING_TEST: &str = "\
tests:
  - name: adds up
    input:
      - {value: {shop: a, total: 2, at: 1}}
      - {value: {shop: a, total: 3, at: 2}}
    expect:
      totals: [{key: a, value: 5}]
";

const ORDERS: &str =
    "shop;total;at\r\na;2;2025-03-01 10:00:00\r\na;30;2025-03-01 10:59:00\r\na;7;2025-03-01 11:30:00\r\n";

/// More than `produce` reads ahead and more than a pipe holds.
fn many_lines() -> String {
    format!("{}\n", "x".repeat(10_000)).repeat(1000)
}

#[test]
fn eval_prints_json_and_takes_a_leading_minus() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.run(r#"eval [value.a*2,'b'] --value {"a":21}"#).ok(), "[42,\"b\"]\n");
    assert_eq!(sandbox.run("eval -1-2").ok(), "-3\n");
    assert_eq!(sandbox.run("eval -- -(4)").ok(), "-4\n");
    assert_eq!(sandbox.run("eval -value --value -5").ok(), "5\n");
    assert_eq!(sandbox.run("eval --1").ok(), "1\n");
    assert_eq!(sandbox.run("eval value.total --value {}").fails(1, "total").stdout, "");
    sandbox.run("eval 1+nope").fails(1, " 1 | 1+nope\n   |   ^");
}

#[test]
fn wrong_usage_exits_with_2_and_help_with_0() {
    let sandbox = Sandbox::new();
    sandbox.run("consme orders").fails(2, "consume");
    sandbox.run("produce orders --format xml").fails(2, "json, jsonl, csv, tsv and text");
    sandbox.run("produce orders --key value.").fails(2, "--key");
    sandbox.run("produce no/slashes").fails(2, "not a valid topic name");
    sandbox.run("topics create orders --partitions 0").fails(2, "--partitions");
    let help = sandbox.run("produce --help").ok();
    assert!(help.contains("ANABRANCH_PARTITIONS") && help.contains("Reads JSON Lines"), "{help}");
    assert_eq!(help, sandbox.run("produce -h").ok());
    sandbox.run("produce orders --time-unit s").fails(2, "--time <EXPR>");
    assert_eq!(sandbox.path().read_dir().unwrap().count(), 0);
    sandbox.write("orders.csv", "id\n1\n");
    sandbox.run("produce orders.csv").fails(2, "name the topic first");
}

#[test]
fn validate_reports_every_file_and_points_at_the_mistake() {
    let sandbox = Sandbox::new();
    sandbox.write("all/a.yaml", TOTALS.replace("filter", "fitler"));
    sandbox.write("all/b/good.yml", TOTALS);
    sandbox.write("all/c.yaml", TOTALS);
    sandbox.write("all/.hidden.yaml", "not a topology");
    sandbox.write("all/a.yaml~", "not a topology");
    let ended = sandbox.run("validate all").fails(1, "2 of 3 files");
    assert_eq!(ended.stdout, "ok all/b/good.yml (totals)\n");
    let ended = ended
        .fails(1, "all/a.yaml:9:9: ")
        .fails(1, " 9 |       - fitler: int(value.total) > vars.minimum\n   |         ^");
    ended.fails(1, "all/c.yaml: the name `totals` is already taken by all/b/good.yml");

    sandbox.run("validate all/b all/b/good.yml").ok();
    sandbox.run("validate absent.yaml all/b").fails(1, "absent.yaml");
    sandbox.run("validate all/c.yaml all/b/good.yml").ok();
    assert!(!sandbox.run("validate all --var s3cret").fails(2, "NAME=VALUE").stderr.contains("s3cret"));
    sandbox.write("empty/notes.txt", "");
    sandbox.run("validate empty").fails(1, "no .yaml or .yml file");
}

#[test]
fn validate_and_test_take_the_folder_that_run_would() {
    let sandbox = Sandbox::new();
    sandbox.run("test").fails(1, "cannot read topologies");
    sandbox.run("init").ok();
    assert_eq!(sandbox.run("validate").ok(), "ok topologies/hello.yaml (hello)\n");
    assert!(sandbox.run("test").ok().ends_with("1 passed, 0 failed\n"));
}

#[test]
fn test_counts_and_fails_on_a_difference_a_broken_file_or_no_test() {
    let sandbox = Sandbox::new();
    sandbox.write("totals.yaml", format!("{TOTALS}{PASSING_TEST}"));
    assert_eq!(sandbox.run("test .").ok(), "ok   ./totals.yaml: adds up\n1 passed, 0 failed\n");

    let different = sandbox.run("test totals.yaml --var minimum=2").fails(1, "").stdout;
    assert!(different.starts_with("FAIL totals.yaml: adds up\n") && different.ends_with("\n0 passed, 1 failed\n"));
    sandbox.write("broken.yaml", "name: [");
    assert!(sandbox.run("test .").fails(1, "broken.yaml:").stdout.ends_with("1 passed, 1 failed\n"));
    sandbox.write("untested.yaml", TOTALS);
    assert_eq!(sandbox.run("test untested.yaml").fails(1, "no test was found").stdout, "0 passed, 0 failed\n");
}

#[test]
fn try_runs_a_file_to_its_last_window_and_leaves_nothing_behind() {
    let sandbox = Sandbox::new();
    sandbox.write("totals.yaml", TOTALS);
    sandbox.write("orders.csv", ORDERS);
    let records = sandbox.run("try totals.yaml --input orders=orders.csv").json_lines();
    let first = json!({"topic": "totals", "partition": 0, "offset": 0, "time": 1740826799999_i64, "key": "a", "value": 32, "headers": {}});
    assert_eq!((&records[0], &records[1]["value"], records.len()), (&first, &json!(7), 2));
    assert_eq!(sandbox.feed("try totals.yaml --input - --format csv --values", ORDERS).ok(), "32\n7\n");
    assert_eq!(sandbox.path().read_dir().unwrap().count(), 2);

    sandbox.run("try totals.yaml --input order=orders.csv").fails(2, "`orders`");
    sandbox.run("try totals.yaml --input orders=absent.csv").fails(1, "absent.csv");
    sandbox.feed("try totals.yaml --input - --format csv", "Shop,At\na,b").fails(1, r#"read as {"Shop":"a","At":"b"}"#);
    sandbox.write("bad.csv", format!("{ORDERS}a;many;2025-03-01 11:31:00\n"));
    assert_eq!(sandbox.run("try totals.yaml --input bad.csv --values").fails(1, "bad.csv:5: ").stdout, "32\n");
}

#[test]
fn variables_stand_in_for_flags_and_flags_win() {
    let sandbox = Sandbox::new();
    sandbox.write("totals.yaml", TOTALS);
    sandbox.write("orders.csv", ORDERS);
    let with_variables = |flags: &[&str]| {
        let mut command = sandbox.command(&["try", "totals.yaml"]);
        command.args(flags).env("ANABRANCH_INPUT", "orders=orders.csv").env("ANABRANCH_VALUES", "1");
        Ended::of(command.env("ANABRANCH_FORMAT", "").env("ANABRANCH_VAR_MINIMUM", "10")).ok()
    };
    assert_eq!(with_variables(&[]), "30\n");
    assert_eq!(with_variables(&["--var", "minimum=5"]), "30\n7\n");
}

#[cfg(unix)]
#[test]
fn a_folder_is_searched_through_links_without_going_round() {
    let sandbox = Sandbox::new();
    sandbox.write("all/..data/totals.yaml", TOTALS);
    sandbox.write("outside.yaml", "not a topology");
    for (target, link) in [("..data/totals.yaml", "totals.yaml"), (".", "again"), ("..", "up")] {
        std::os::unix::fs::symlink(target, sandbox.path().join("all").join(link)).unwrap();
    }
    assert_eq!(sandbox.run("validate all").ok(), "ok all/totals.yaml (totals)\n");
}

#[test]
fn try_takes_one_file_for_each_source_and_runs_the_generators() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "merge.yaml",
        "{name: merge, flows: {all: {from: [a, b, ticks], to: all}},
          sources: {a: {topic: a}, b: {topic: b}, ticks: {generate: {every: 1s, value: sequence}}}}",
    );
    sandbox.write("day=1/a.jsonl", "10\n");
    assert_eq!(
        sandbox.feed("try merge.yaml --values --generate 2 -i b=- -i a=day=1/a.jsonl", "20").ok(),
        "0\n1\n20\n10\n"
    );
    sandbox.run("try merge.yaml -i a=day=1/a.jsonl").fails(0, "`b` has no --input");
    sandbox.run("try merge.yaml -i day=1/a.jsonl").fails(2, "where NAME is `a` or `b`");
    sandbox.run("try merge.yaml -i a=x -i a=y").fails(2, "twice");
    sandbox.run("try merge.yaml -i a=- -i b=-").fails(2, "standard input");
}

#[test]
fn try_reads_tables_before_events() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "both.yaml",
        "{name: both, sources: {events: {topic: events}}, tables: {rows: {topic: rows, key: value}},
          flows: {a: {from: events, to: a}, b: {from: rows, to: b}}}",
    );
    sandbox.write("rows.jsonl", "1");
    assert_eq!(sandbox.feed("try both.yaml --values -i events=- -i rows=rows.jsonl", "2").ok(), "1\n2\n");
}

#[test]
fn try_shows_every_update_of_a_small_file_and_counts_all_of_a_large_one() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "count.yaml",
        "{name: count, sources: {in: {topic: in}},
          flows: {out: {from: in, steps: [aggregate: {id: all, by: {}, fields: {n: sum(value.n)}}], to: out}}}",
    );
    let lines = "{\"n\":1}\n".repeat(15_000);
    let totals = sandbox.feed("try count.yaml --input - --values", &lines).json_lines();
    assert_eq!(totals[..3], [json!({"n": 1}), json!({"n": 2}), json!({"n": 3})]);
    assert_eq!(totals.last(), Some(&json!({"n": 15_000})));
    sandbox.feed("try count.yaml --input -", lines + "{}").fails(1, " to 15001: ").fails(1, "offset 15000");
    sandbox.run("try count.yaml").fails(2, "--input NAME=DATA for `in`");
}

#[test]
fn produce_places_keys_as_kafka_does_and_consume_selects() {
    let sandbox = Sandbox::new();
    let lines = "{\"id\": \"foobar\", \"n\": 1.50}\n{\"id\":21,\"n\":2}\n{\"id\":\"21\",\"n\":3}\n";
    assert_eq!(sandbox.feed("produce orders --key value.id --time value.n --partitions 4", lines).ok(), "");
    // Java's murmur2 gives -973932308 for `21`, and -790332482 for `foobar`.
    let records = sandbox.run("consume orders").json_lines();
    let places: Vec<_> = records.iter().map(|r| json!([r["key"], r["partition"], r["offset"], r["time"]])).collect();
    assert_eq!(places, [json!(["21", 0, 0, 2]), json!(["21", 0, 1, 3]), json!(["foobar", 2, 0, 1])]);

    assert_eq!(sandbox.run("consume orders --values --partition 2").ok(), "{\"id\": \"foobar\", \"n\": 1.50}\n");
    assert_eq!(sandbox.run("consume orders --from 1").json_lines(), records[1..2]);
    assert_eq!(sandbox.run("consume orders --max 1").json_lines(), records[..1]);
    assert_eq!(sandbox.run("consume orders --from 99").ok(), "");
    sandbox.run("consume orders --partition 4").fails(1, "no partition 4");
    sandbox.run("consume ordres").fails(1, "did you mean `orders`?");
}

#[test]
fn consume_into_produce_copies_a_topic_exactly() {
    let sandbox = Sandbox::new();
    let records = [
        r#""time":1,"key":"/w==","key_encoding":"base64","value":"AP8=","value_encoding":"base64","headers":{}}"#,
        r#""time":2,"key":"gone","value":null,"headers":[{"name":"h","value":"1"},{"name":"h","value":null}]}"#,
        r#""time":3,"key":null,"value":"hi","value_encoding":"text","headers":{"h":"1"}}"#,
        r#""time":4,"key":"","value":"hi","headers":{}}"#,
    ];
    let line = |(offset, rest)| format!("{{\"topic\":\"t\",\"partition\":0,\"offset\":{offset},{rest}\n");
    let printed: String = records.into_iter().enumerate().map(line).collect();
    sandbox.feed("produce t --records", &printed).ok();
    assert_eq!(sandbox.run("consume t").ok(), printed);
    assert_eq!(sandbox.run("consume t --values --from 1").ok(), "null\nhi\n\"hi\"\n");
}

#[test]
fn a_failed_produce_writes_nothing() {
    let sandbox = Sandbox::new();
    sandbox.feed("produce t", "{}\n{\"a\": }\n").fails(1, "standard input:2: invalid JSON");
    assert_eq!(sandbox.run("topics --json").ok(), "[]\n");

    sandbox.feed("produce t", "1").ok();
    sandbox.write("big.txt", [many_lines().as_bytes(), b"\xff\n"].concat());
    sandbox.run("produce t big.txt").fails(1, "big.txt:1001: ").fails(1, "nothing was written");
    sandbox.feed("produce t", "2").ok();
    assert_eq!(sandbox.run("consume t --values").ok(), "1\n2\n");
}

#[cfg(unix)]
#[test]
fn an_interrupted_produce_writes_nothing() {
    use rustix::process::{Pid, Signal, kill_process};
    let sandbox = Sandbox::new();
    let mut producer = sandbox.spawn("produce t --format text");
    // Once it has taken in all of this, it is past its first batch and inside its transaction.
    producer.0.stdin.as_mut().unwrap().write_all(many_lines().repeat(3).as_bytes()).unwrap();
    kill_process(Pid::from_child(&producer.0), Signal::TERM).unwrap();
    let mut said = String::new();
    producer.0.stderr.take().unwrap().read_to_string(&mut said).unwrap();
    assert_eq!(
        (producer.0.wait().unwrap().code(), said.as_str()),
        (Some(1), "error: interrupted (nothing was written)\n")
    );
    assert_eq!(sandbox.run("consume t").ok(), "");
}

#[test]
fn topics_are_created_once_and_listed() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.run("topics").ok(), "");
    assert!(!sandbox.path().join(".anabranch").exists());
    sandbox.run("topics create orders --partitions 3 --data-dir d").ok();
    sandbox.run("topics --data-dir d create orders --partitions 3").ok();
    sandbox.run("topics create orders --partitions 2 --data-dir d").fails(1, "exists with 3 partitions");
    sandbox.feed("produce orders --data-dir d", "1\n2\n").ok();
    assert_eq!(sandbox.run("topics --data-dir d").ok(), "TOPIC   PARTITIONS  OFFSETS\norders  3           2\n");
    let listed = sandbox.run("topics --data-dir d --json").json_lines();
    assert_eq!(listed, [json!([{"name": "orders", "partitions": 3, "offsets": 2}])]);
}

#[test]
fn follow_waits_for_the_topic_and_then_for_each_record() {
    let sandbox = Sandbox::new();
    let mut follower = sandbox.spawn("consume t --follow --values --max 2");
    let mut notes = BufReader::new(follower.0.stderr.take().unwrap()).lines();
    assert!(notes.next().unwrap().unwrap().contains("waiting"));
    let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines();
    for value in ["1", "2"] {
        sandbox.feed("produce t --partitions 2", value).ok();
        assert_eq!(lines.next().unwrap().unwrap(), value);
    }
    assert!(follower.0.wait().unwrap().success());
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    let sandbox = Sandbox::new();
    sandbox.feed("produce t --format text", many_lines()).ok();
    let mut consumer = sandbox.spawn("consume t");
    consumer.0.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    let mut said = String::new();
    consumer.0.stderr.take().unwrap().read_to_string(&mut said).unwrap();
    assert_eq!((consumer.0.wait().unwrap().code(), said.as_str()), (Some(0), ""));
}

#[test]
fn messages_hold_no_control_sequences_and_can_be_json() {
    let sandbox = Sandbox::new();
    for ended in [sandbox.feed("produce t", "\x1b[2J\u{9b}"), sandbox.run("\x1b[2J\u{9b}")] {
        assert!(ended.stderr.contains("\\u009b") && !ended.stderr.contains(['\x1b', '\u{9b}']), "{ended:?}");
    }
    let event: serde_json::Value =
        serde_json::from_str(&sandbox.feed("produce t --log-format json", "1").stderr).unwrap();
    assert_eq!((&event["level"], &event["message"]), (&json!("info"), &json!("wrote 1 record to `t`")));
    assert_eq!(sandbox.feed("produce t --log warn", "1").stderr, "");
}

#[test]
fn consume_keeps_the_position_of_a_group() {
    crate::groups::check_all("--data-dir data");
    Sandbox::new().run("consume t --group a/b").fails(2, "a group's name is");
}
