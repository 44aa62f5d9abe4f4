//! `lookup` in each of its forms, against maps and lists.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use super::tables::{Change, changes, latest, spread};
use super::*;
use crate::shuffle::{Inputs, events, rows, run_loaded, run_shuffled, seeds};
use anabranch::Document;
use anabranch::testing::Driver;

pub fn parse(text: &str) -> Topology {
    Topology::from_yaml(&format!("name: t\n{text}")).unwrap()
}

fn users(random: &mut Rng) -> Vec<Change> {
    changes(random, (150, 12), |_, n| json!({"rev": n}))
}

/// Each has a key and a `ref`, some of which no user has.
fn referring(random: &mut Rng, keys: u32) -> Vec<Change> {
    changes(random, (200, keys), |random, n| json!({"n": n, "ref": Some(random.u32(..16)).filter(|to| *to < 15)}))
}

fn clicks(random: &mut Rng) -> Vec<Change> {
    referring(random, 15).into_iter().filter(|(_, _, value)| !value.is_null()).collect()
}

fn joined(left: &Value, row: Option<&Value>, keeps_misses: bool) -> Option<String> {
    (row.is_some() || keeps_misses).then(|| json!({"n": left["n"], "ref": left["ref"], "user": row}).to_string())
}

fn wanted(key: &str, value: &Value, is_by_ref: bool) -> String {
    if is_by_ref { value["ref"].to_string() } else { key.to_owned() }
}

fn options(is_by_ref: bool, keeps_misses: bool) -> String {
    let key = if is_by_ref { "value.ref" } else { "key" };
    format!("id: l, as: user, key: {key}, kind: {}", if keeps_misses { "left" } else { "inner" })
}

#[test]
fn every_event_sees_the_whole_table_however_that_comes_about() {
    // The sections that give `users`, and whether their topic is placed as the clicks are.
    let shapes = [
        ("tables: {users: {topic: users}}\nflows:", true),
        ("tables: {users: {topic: users, repartition: true}}\nflows:", false),
        ("tables: {users: {topic: users, global: true}}\nflows:", false),
        ("tables: {all: {topic: users}}\nflows:\n  users: {from: all, steps: [map: {rev: value.rev}]}", true),
        (
            "tables: {all: {topic: users, repartition: true}}\nflows:
  users: {from: all, steps: [lookup: {table: all, key: value.rev % 12, as: peer, kind: left}, drop: [peer]]}",
            false,
        ),
    ];
    for (seed, (sections, is_placed)) in seeds(20).zip(shapes.into_iter().cycle()) {
        let (mut random, is_by_ref, keeps_misses) = (Rng::with_seed(seed), seed % 2 == 0, seed % 4 < 2);
        let (users, clicks) = (users(&mut random), clicks(&mut random));
        let topology = parse(&format!(
            "sources: {{clicks: {{topic: clicks}}}}\n{sections}
  out: {{from: clicks, steps: [lookup: {{table: users, {}}}], to: out}}",
            options(is_by_ref, keeps_misses)
        ));
        let inputs = Inputs::from([
            ("clicks", spread(&clicks, 3, true)),
            ("users", spread(&users, if is_placed { 3 } else { 2 }, is_placed)),
        ]);
        let table = latest(&users);
        let results = clicks.iter().filter_map(|(key, time, click)| {
            Some((key.clone(), *time, joined(click, table.get(&wanted(key, click, is_by_ref)), keeps_misses)?))
        });
        let mut expected: Vec<_> = results.collect();
        expected.sort();
        assert_eq!(events(&run_loaded(&topology, &inputs, "users", seed), "out"), expected, "seed {seed}");
    }
}

#[test]
fn an_event_sees_the_version_of_its_time_at_any_pace() {
    const HISTORY: Millis = 60;
    for seed in seeds(12) {
        let (mut random, is_by_ref, keeps_misses) = (Rng::with_seed(seed), seed % 2 == 0, seed % 4 < 2);
        let (users, mut clicks) = (users(&mut random), clicks(&mut random));
        // The timestamp -1 means that there is none.
        clicks.iter_mut().for_each(|(_, time, _)| *time = (*time - random.i64(0..90)).max(0));
        let (table, partitions) = [("", 3), ("repartition: true", 2), ("global: true", 3)][seed as usize % 3];
        let topology = parse(&format!(
            "sources: {{clicks: {{topic: clicks}}}}\ntables: {{users: {{topic: users, {table}}}}}\nflows:
  out: {{from: clicks, steps: [lookup: {{table: users, at: {{event_time: {HISTORY}ms}}, {}}}], to: out}}
  counts:
    from: out
    steps: [aggregate: {{id: c, by: {{}}, window: {{tumbling: 50ms, grace: 90ms}}, emit: final, fields: {{n: count()}}}}, map: value.n]
    to: counts",
            options(is_by_ref, keeps_misses)
        ));
        let inputs = Inputs::from([("clicks", spread(&clicks, 3, true)), ("users", spread(&users, partitions, true))]);

        let (mut expected, mut watermarks) = (Vec::new(), [Millis::MIN; 3]);
        for (key, time, click) in &clicks {
            let watermark = &mut watermarks[anabranch_types::partition_for(key.as_bytes(), 3) as usize];
            *watermark = (*watermark).max(*time);
            let version =
                users.iter().rfind(|(user, since, _)| *user == wanted(key, click, is_by_ref) && since <= time);
            let row = version.map(|(_, _, row)| row).filter(|row| !row.is_null() && time + HISTORY >= *watermark);
            expected.extend(joined(click, row, keeps_misses).map(|value| (key.clone(), *time, value)));
        }
        expected.sort();
        let output = run_shuffled(&topology, &inputs, seed);
        assert_eq!(events(&output, "out"), expected, "seed {seed}");
        let counted: usize = events(&output, "counts").iter().map(|(_, _, n)| n.parse::<usize>().unwrap()).sum();
        assert_eq!(counted, expected.len(), "an event that waited came late, with seed {seed}");
    }
}

#[test]
fn rows_follow_both_sides() {
    for seed in seeds(16) {
        let (mut random, is_by_ref, keeps_misses) = (Rng::with_seed(seed), seed % 2 == 0, seed % 4 < 2);
        let (users, accounts) = (users(&mut random), referring(&mut random, 20));
        let is_placed = seed % 8 < 4;
        let topology = parse(&format!(
            "tables: {{accounts: {{topic: accounts}}, users: {{topic: users, repartition: {}}}}}\nflows:
  out: {{from: accounts, steps: [lookup: {{table: users, {}}}], to: out}}
  even: {{from: out, steps: [filter: value.user != null && value.user.rev % 2 == 0], to: even}}",
            !is_placed,
            options(is_by_ref, keeps_misses)
        ));
        let inputs = Inputs::from([
            ("accounts", spread(&accounts, 3, is_placed || !is_by_ref)),
            ("users", spread(&users, if is_placed { 3 } else { 2 }, is_placed)),
        ]);
        let (output, table) = (run_shuffled(&topology, &inputs, seed), latest(&users));
        let results = latest(&accounts).into_iter().filter_map(|(key, account)| {
            joined(&account, table.get(&wanted(&key, &account, is_by_ref)), keeps_misses).map(|row| (key, row))
        });
        let mut expected: BTreeMap<_, _> = results.collect();
        assert_eq!(rows(&output, "out"), expected, "seed {seed}");
        expected.retain(|_, row| row.parse::<Value>().unwrap()["user"]["rev"].as_u64().is_some_and(|rev| rev % 2 == 0));
        assert_eq!(rows(&output, "even"), expected, "seed {seed}");

        let mut shown = BTreeMap::new();
        for record in &output {
            let n = record.value.as_ref().map(|row| serde_json::from_slice::<Value>(row).unwrap()["n"].as_u64());
            let before = shown.insert((&record.topic, &record.key), n).flatten();
            assert!(n.map_or(before.is_some(), |n| Some(n) >= before), "a needless delete or a stale row: seed {seed}");
        }
    }
}

#[test]
fn a_row_with_very_many_subscribers_reaches_them_all_in_bounded_slices() {
    let topology = parse(
        "tables: {in: {topic: in}}\nflows: {out: {from: in, steps: [lookup: {table: in, key: value.boss, as: b}, map: value.b.v], to: out}}",
    );
    let mut runner = start(&topology, 1);
    let staff: Vec<_> = (0..2500).map(|n| n.to_string()).collect();
    send(&mut runner, 0, &staff.iter().map(|key| (key.as_str(), 0, r#"{"boss": "x"}"#)).collect::<Vec<_>>());
    runner.settle().unwrap();
    send(&mut runner, 0, &[("x", 1, r#"{"boss": null, "v": 1}"#), ("x", 2, r#"{"boss": null, "v": 2}"#)]);
    (0..runner.tasks[0].inputs().len()).for_each(|input| runner.fetch(0, input, u32::MAX));
    runner.tasks[0].work(runner.now);
    let sealed = runner.tasks[0].seal(runner.now).unwrap();
    let written: usize = sealed.writes.iter().map(|(_, batch)| batch.records().count()).sum();
    assert!((1..1200).contains(&written), "{written}");
    runner.commit(0, sealed).unwrap();
    restart(&mut runner);
    runner.settle().unwrap();
    assert_eq!(rows(&runner.output, "out"), staff.into_iter().map(|key| (key, "2".to_owned())).collect());
}

#[test]
fn what_can_no_longer_matter_is_freed() {
    let entries_after = |text: &str, rounds: Millis| {
        let dir = tempfile::tempdir().unwrap();
        let mut driver = Driver::on_disk(&parse(text), dir.path(), 64 << 20).unwrap();
        for time in (0..rounds).map(|round| round * 10) {
            let (new, old) = (time.to_string(), (time - 10).to_string());
            let (row, delete) =
                (format!(r#"{{"ref": {time}}}"#), InputRecord { value: None, ..record(&old, time, "") });
            for source in ["b", "a"] {
                driver
                    .push_all(source, &[record(&new, time, &row), record("same", time, &row), delete.clone()])
                    .unwrap();
            }
        }
        assert!(driver.take_output().len() as Millis >= rounds);
        driver.stored_entries().unwrap()
    };
    for (left, options) in [
        ("sources: {a: {topic: a}}\ntables: {", "at: {event_time: 30ms}"),
        ("tables: {a: {topic: a}, ", "key: key"),
        ("tables: {a: {topic: a}, ", "key: value.ref"),
    ] {
        let text = format!(
            "{left}b: {{topic: b}}}}\nflows: {{f: {{from: a, steps: [lookup: {{table: b, as: b, {options}}}], to: out}}}}"
        );
        assert_eq!(entries_after(&text, 10), entries_after(&text, 30), "{options}");
    }
}

fn enriching(source: &str, table: &str, options: &str) -> Topology {
    parse(&format!(
        "sources: {{in: {{topic: in, {source}}}}}\ntables: {{users: {{topic: users, {table}}}}}\nerrors: skip
flows: {{out: {{from: in, steps: [lookup: {{table: users, as: user, {options}}}, map: value.user], to: out}}}}"
    ))
}

/// Gives every key a row and then an event, and counts the matches.
fn matches(topology: &Topology, events: (u32, bool), users: (u32, bool)) -> Result<usize, String> {
    let counts = |topic: &Topic| if topic.as_str() == "in" { events.0 } else { users.0 };
    let mut runner =
        InMemoryTopology::start(topology.plan(), counts, true, NOW).map_err(|failure| failure.to_string())?;
    let changes: Vec<_> = (0..30).map(|key| (key.to_string(), 0, json!({"id": key}))).collect();
    for (topic, (count, by_murmur2)) in [("in", events), ("users", users)] {
        for (index, records) in (0..).zip(spread(&changes, count, by_murmur2)) {
            runner.produce(&Partition::new(&Topic::new(topic), index), &records).unwrap();
        }
    }
    runner.settle().map(|()| runner.output.len()).map_err(|failure| failure.to_string())
}

#[test]
fn unequal_counts_and_foreign_placement_are_refused_and_the_advice_works() {
    let (plain, moved) = (enriching("", "", ""), "repartition: true");
    assert_eq!(
        matches(&plain, (6, true), (1, true)).unwrap_err(),
        "step `users` would miss matches: topic `in` has 6 partitions and topic `users` has 1; set `repartition: true` \
         where topic `users` is read"
    );
    assert_eq!(matches(&enriching("", moved, ""), (6, true), (1, true)), Ok(30));
    assert_eq!(matches(&enriching("", "", "key: value.id"), (6, false), (1, true)), Ok(30));

    for (events, users, topic) in [(false, true, "topic `in`"), (true, false, "topic `users`")] {
        let refusal = matches(&plain, (4, events), (4, users)).unwrap_err();
        assert!(refusal.contains(topic) && refusal.contains(moved), "{refusal}");
    }
    assert!(matches(&enriching("", "", "key: value.id"), (4, true), (4, false)).unwrap_err().contains(moved));
    assert_eq!(matches(&enriching(moved, moved, ""), (4, false), (4, false)), Ok(30));
}

#[test]
fn keys_that_were_hashed_as_numbers_meet_keys_that_were_hashed_as_text() {
    let mut runner = InMemoryTopology::start(enriching("", "key_format: long", "").plan(), |_| 4, true, NOW).unwrap();
    for id in 0..30_i64 {
        for (topic, key) in [("users", id.to_be_bytes().to_vec()), ("in", id.to_string().into())] {
            let partition = Partition::new(&Topic::new(topic), anabranch_types::partition_for(&key, 4));
            runner.produce(&partition, [&InputRecord { key: Some(key), ..record("", 0, "{}") }]).unwrap();
        }
    }
    runner.settle().unwrap();
    assert_eq!(runner.output.len(), 30);
}

#[test]
fn waiting_changes_go_first_numbers_keep_their_digits_and_misses_are_counted() {
    let row = r#"{"a":228930314431312345,"b":10.0,"c":0.99999999999999999}"#;
    for table in ["", "repartition: true", "global: true"] {
        let mut runner = start(&enriching("", table, "key: value.id"), 1);
        runner.produce(&Partition::new(&Topic::new("users"), 0), [&record("228930314431312345", 0, row)]).unwrap();
        runner.settle().unwrap();
        runner.store = anabranch_engine::state::Store::in_memory();
        restart(&mut runner);
        send(
            &mut runner,
            0,
            &[228930314431312345_u64, 228930314431312344]
                .map(|id| format!(r#"{{"id":{id}}}"#))
                .each_ref()
                .map(|value| ("k", 0, value.as_str())),
        );
        runner.settle().unwrap();
        assert_eq!(values(&runner, "out"), [row]);
        assert_eq!(runner.tasks.iter().flat_map(|task| task.report().counters.misses.into_values()).sum::<u64>(), 1);
    }
    let mut runner = start(&enriching("", "", ""), 1);
    for n in 1..=3 {
        send(&mut runner, 0, &[("k", 0, "{}")]);
        runner.produce(&Partition::new(&Topic::new("users"), 0), [&record("k", 0, &n.to_string())]).unwrap();
        runner.settle().unwrap();
    }
    assert_eq!(values(&runner, "out"), ["1", "2", "3"]);
}

#[test]
fn an_idle_table_lets_events_go_and_an_empty_one_does_not_hold_windows_open() {
    let mut runner = start(&enriching("", "idle_after: 5s", "at: {event_time: 1h}"), 1);
    runner.produce(&Partition::new(&Topic::new("users"), 0), [&record("k", 10, "1")]).unwrap();
    send(&mut runner, 0, &[("k", 20, "{}")]);
    wait(&mut runner, 4000);
    assert_eq!(values(&runner, "out"), [""; 0]);
    wait(&mut runner, 1500);
    assert_eq!(values(&runner, "out"), ["1"]);

    let mut runner = start(
        &parse(
            "sources: {in: {topic: in}}\ntables: {users: {topic: users}}\nflows:
  out: {from: in, to: out, steps: [lookup: {table: users, as: user, kind: left},
    aggregate: {id: n, window: {tumbling: 1s, grace: 0s}, emit: final, fields: {n: count()}}, map: value.n]}",
        ),
        1,
    );
    send(&mut runner, 0, &[("k", 0, "{}"), ("k", 1000, "{}")]);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["1"]);
}

#[test]
fn a_global_table_forgets_rows_after_its_ttl() {
    let mut runner = start(&enriching("", "global: true, ttl: 100ms", ""), 1);
    let changes =
        [record("a", 0, "1"), record("b", 0, "2"), record("b", 1, "3"), record("bad", 0, "{"), record("c", 100, "4")];
    runner.produce(&Partition::new(&Topic::new("users"), 0), &changes).unwrap();
    send(&mut runner, 0, &[("a", 0, "{}"), ("b", 0, "{}"), ("c", 0, "{}")]);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["3", "4"]);
}

fn with_file(sections: &str, steps: &str, content: &str) -> Result<Topology, String> {
    let text = format!(
        "name: t\n{sections}rates: {{file: r.csv, key: value.code, time: int(value.since)}}}}\nflows: {{f: {{{steps}, to: out}}}}"
    );
    Topology::compile(Document::new("t.yaml", text).with_file("r.csv", content), &Default::default())
        .map_err(|error| error.to_string())
}

const SOURCE: &str = "sources: {in: {topic: in}}\ntables: {";
const RATES: &str = "code,since,rate\na,20,3\na,10,2\nb,0,5\n";

#[test]
fn a_file_gives_its_last_row_or_that_of_the_time() {
    for (at, expected) in [("latest", &["2", "2", "2"][..]), ("{event_time: 1h}", &["2", "3"])] {
        let steps = format!("from: in, steps: [lookup: {{table: rates, as: r, at: {at}}}, map: int(value.r.rate)]");
        let mut runner = start(&with_file(SOURCE, &steps, RATES).unwrap(), 1);
        send(&mut runner, 0, &[("a", 9, "{}"), ("a", 19, "{}"), ("a", 20, "{}")]);
        runner.settle().unwrap();
        assert_eq!(values(&runner, "out"), expected);
    }
}

#[test]
fn events_and_rows_see_a_file_as_they_would_a_map() {
    let table: BTreeMap<_, _> = (0..12).map(|id| (id.to_string(), json!({"id": id}))).collect();
    let file: String = table.values().map(|row| format!("{row}\n")).collect();
    for seed in seeds(8) {
        let (mut random, is_by_ref, keeps_misses) = (Rng::with_seed(seed), seed % 2 == 0, seed % 4 < 2);
        let (clicks, accounts) = (clicks(&mut random), referring(&mut random, 20));
        let lookup = format!("lookup: {{table: users, {}}}", options(is_by_ref, keeps_misses));
        let text = format!(
            "name: t\nsources: {{clicks: {{topic: clicks}}}}
tables: {{accounts: {{topic: accounts}}, users: {{file: users.jsonl, key: value.id}}}}\nflows:
  events: {{from: clicks, steps: [{}], to: events}}
  rows: {{from: accounts, steps: [{lookup}], to: rows}}",
            lookup.replace("id: l", "id: e")
        );
        let document = Document::new("t.yaml", text).with_file("users.jsonl", file.as_str());
        let inputs = Inputs::from([("clicks", spread(&clicks, 3, true)), ("accounts", spread(&accounts, 2, true))]);
        let output = run_shuffled(&Topology::compile(document, &Default::default()).unwrap(), &inputs, seed);

        let result = |key: &str, left: &Value| joined(left, table.get(&wanted(key, left, is_by_ref)), keeps_misses);
        let results = clicks.iter().filter_map(|(key, time, click)| Some((key.clone(), *time, result(key, click)?)));
        let mut expected: Vec<_> = results.collect();
        expected.sort();
        assert_eq!(events(&output, "events"), expected, "seed {seed}");
        let results = latest(&accounts).into_iter().filter_map(|(key, row)| result(&key, &row).map(|row| (key, row)));
        assert_eq!(rows(&output, "rows"), results.collect(), "seed {seed}");
    }
}

#[test]
fn e4_editing_a_file_is_a_new_revision_that_updates_just_the_rows_concerned() {
    let steps = "from: in, steps: [lookup: {table: rates, key: value.code, as: r}, map: int(value.r.rate)]";
    let [before, after] = [RATES, "code,since,rate\na,10,2\nc,0,7\n"]
        .map(|rates| with_file("tables: {in: {topic: in}, ", steps, rates).unwrap());
    assert!(
        before.plan().layout_id() == after.plan().layout_id() && before.plan().revision() != after.plan().revision()
    );
    let mut runner = start(&before, 1);
    send(&mut runner, 0, &[("1", 0, r#"{"code":"a"}"#), ("2", 0, r#"{"code":"b"}"#), ("3", 0, r#"{"code":"c"}"#)]);
    runner.settle().unwrap();
    swap(&mut runner, &after);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["2", "5", "null", "7"]);
}

#[test]
fn mistakes_with_files_and_rows_are_found_at_load() {
    let lookup = "from: in, steps: [lookup: {table: rates, as: r}]";
    for (steps, content, words) in [
        (lookup, "code,since\na,1\nb,soon\n", "t.yaml:3:18: r.csv:3: in `time`"),
        (lookup, "name,since\na,1\n", "r.csv:2: in `key`"),
        (lookup, "", "r.csv is empty"),
        (lookup, "Rates\ncode,since\na,1\n", "only column; use `skip_lines: 1`"),
        ("from: rates", RATES, "can only be looked up"),
        ("from: in, steps: [changes]", RATES, "`changes` needs rows"),
        ("from: in}, g: {from: in, steps: [lookup: {table: f, as: r}]", RATES, "`f` carries events"),
    ] {
        let mistake = with_file(SOURCE, steps, content).unwrap_err();
        assert!(mistake.contains(words), "{mistake}");
    }
}
