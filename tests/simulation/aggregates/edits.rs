//! State that outlives the revision that wrote it.

use fastrand::Rng;

use super::model::{self, FIELDS, Load, Reading, Shape};
use super::*;
use crate::shuffle::events;

const SHAPES: [Shape; 3] = [Shape::Hopping { size: 70, every: 15 }, Shape::Session(7), Shape::Sliding(40)];

#[test]
fn e8_the_shape_and_zone_are_in_the_signature_and_grace_emit_and_ttl_are_not() {
    let classes: [&[&str]; 8] = [
        &["", "ttl: 1h"],
        &["window: {tumbling: 1d}", "window: {tumbling: 1d, grace: 1h}, emit: final"],
        &["window: {tumbling: 1d, zone: Europe/Paris}"],
        &["window: {tumbling: 1d, zone: Asia/Tokyo}"],
        &["window: {hopping: 1d, every: 1h}", "window: {hopping: 1d, every: 1h}, emit: final"],
        &["window: {session: 1d}", "window: {session: 1d, grace: 0s}, emit: final"],
        &["window: {session: 1h}"],
        &["window: {sliding: 1d}", "window: {sliding: 1d, grace: 0s}, emit: final"],
    ];
    let layouts = classes
        .map(|class| Vec::from_iter(class.iter().map(|options| over_events(options).plan().layout().stages.clone())));
    for (at, class) in layouts.iter().enumerate() {
        assert!(class.iter().all(|layout| *layout == class[0]), "{:?}", classes[at]);
        assert!(layouts[..at].iter().all(|other| other[0] != class[0]), "{:?}", classes[at]);
    }
}

#[test]
fn e8_windows_keep_their_records_through_edits_of_emit() {
    for (shape, seed) in SHAPES.into_iter().flat_map(|shape| (0..4).map(move |seed| (shape, seed))) {
        let revisions =
            ["final", "updates"].map(|emit| over_events(&format!("{}, emit: {emit}, {FIELDS}", shape.option(25))));
        let (mut random, mut runner) = (Rng::with_seed(seed), start(&revisions[0]));
        let load = if seed < 2 { Load::Light } else { Load::LongNames };
        let all = model::readings(&mut random, (0, 1), 2, 120, load);
        let records = Vec::from_iter(all.iter().map(Reading::to_record));
        for some in records[..90].chunks(6) {
            swap(&mut runner, &revisions[random.usize(..2)]);
            feed(&mut runner, some);
        }
        swap(&mut runner, &revisions[seed as usize % 2]);
        feed(&mut runner, &records[90..]);
        end(&mut runner);

        let (windows, rows) = (shape.windows(25, false, &all), latest(&runner.output));
        let mut finals = events(&runner.output, "out");
        finals.retain(|(key, ..)| !key.contains('@'));
        assert!(finals.windows(2).all(|pair| pair[0] != pair[1]));
        for (key, time, value) in &finals {
            let window = windows.iter().find(|window| (&window.key, window.time) == (key, *time));
            assert_eq!(value.parse::<Json>().unwrap(), window.unwrap().value, "{shape:?}, seed {seed}");
        }
        for window in windows.iter().filter(|window| window.newest > all[89].watermark) {
            let is_final = finals.iter().any(|(key, time, _)| (key, *time) == (&window.key, window.time));
            assert!(is_final || rows.get(&window.row_key) == Some(&window.value), "{shape:?}, seed {seed}");
        }
        assert!(usage(&runner).live_keys <= 5, "{shape:?}, seed {seed}");
    }
}

#[test]
fn e8_emit_can_be_edited_back_while_slices_are_being_spread() {
    let fields = "fields: {n: count(), v: count_distinct(value)}";
    let [finals, updates] = ["final", "updates"]
        .map(|emit| over_events(&format!("window: {{hopping: 40ms, every: 10ms}}, emit: {emit}, {fields}")));
    let each = |value: &str| Vec::from_iter((0..400).map(|key| record(&key.to_string(), 0, value)));
    let mut runner = start(&finals);
    feed(&mut runner, &each("1"));
    swap(&mut runner, &updates);
    runner.tasks[0].work(runner.now);
    let sealed = runner.tasks[0].seal(runner.now).unwrap();
    runner.commit(0, sealed).unwrap();
    assert!((1..4 * 400).contains(&drain(&mut runner).len()));

    swap(&mut runner, &finals);
    feed(&mut runner, &[each("1"), each("2")].concat());
    end(&mut runner);
    let results = drain(&mut runner);
    assert!(results.len() == 4 * 400 && results.iter().all(|result| result.ends_with(r#""n":3,"v":2}"#)));
    assert!(usage(&runner).live_keys <= 5);
}

#[test]
fn e3_a_longer_grace_reopens_no_window_of_any_kind() {
    for shape in SHAPES {
        let [short, long] = [0, 5000].map(|grace| over_events(&format!("{}, emit: final", shape.option(grace))));
        let mut runner = start(&short);
        send(&mut runner, &[("a", 0, "1"), ("b", 1000, "1")]);
        assert!(!drain(&mut runner).is_empty());
        swap(&mut runner, &long);
        send(&mut runner, &[("a", 1, "1")]);
        end(&mut runner);
        assert!(drain(&mut runner).iter().all(|result| result.starts_with('b')), "{shape:?}");
        assert_eq!(runner.tasks[0].report().counters.late["a"], 1);
    }
}

#[test]
fn e8_a_row_takes_back_what_it_gave_under_an_earlier_argument() {
    let [before, after] =
        ["value", "value * 100"].map(|v| over_rows(&format!("by: {{}}, fields: {{v: sum({v}), w: max({v})}}")));
    let mut runner = start(&before);
    send(&mut runner, &[("a", 0, "1"), ("b", 0, "2")]);
    swap(&mut runner, &after);
    send(&mut runner, &[("b", 0, "3")]);
    send(&mut runner, &[("b", 0, "")]);
    assert_eq!(drain(&mut runner), [r#"all {"v":3,"w":2}"#, r#"all {"v":301,"w":300}"#, r#"all {"v":1,"w":1}"#]);
}

#[test]
fn e8_retractions_stay_exact_while_the_halves_of_a_step_know_different_fields() {
    let revisions = ["", ", v: sum(value), w: max(value), x: count_distinct(value)"]
        .map(|more| over_rows(&format!("by: {{}}, fields: {{n: count(){more}}}")));
    let (mut random, mut runner) = (Rng::with_seed(1), start(&revisions[0]));
    for time in 0..12 {
        for task in &mut runner.tasks {
            task.swap(revisions[random.usize(..2)].plan().clone(), &runner.topics, runner.now).unwrap();
        }
        let mut change = |_| record(&random.u8(..20).to_string(), time, &random.u8(..).to_string());
        feed(&mut runner, &Vec::from_iter((0..10).map(&mut change)));
    }
    swap(&mut runner, &revisions[1]);
    send(&mut runner, &[("kept", 20, "-5")]);
    feed(&mut runner, &Vec::from_iter((0..20).map(|key| record(&key.to_string(), 20, ""))));
    assert_eq!(drain(&mut runner).last().unwrap(), r#"all {"n":1,"v":-5,"w":-5,"x":1}"#);
}

#[test]
fn e8_a_field_that_is_dropped_and_added_again_starts_empty() {
    let windows = ["tumbling: 1s", "hopping: 2s, every: 1s", "session: 1s", "sliding: 1s"];
    let windowed = windows
        .into_iter()
        .flat_map(|shape| ["updates", "final"].map(|emit| format!("window: {{{shape}}}, emit: {emit},")));
    for options in windowed.chain([String::new()]) {
        let [with, without] = [", v: sum(value), d: count_distinct(value)", ""]
            .map(|more| over_events(&format!("{options} fields: {{n: count(){more}}}")));
        let mut runner = start(&with);
        feed(&mut runner, &Vec::from_iter((0..200).map(|n| record("a", 0, &n.to_string()))));
        for revision in [&without, &with] {
            swap(&mut runner, revision);
            send(&mut runner, &[]);
        }
        runner.restart().unwrap();
        drain(&mut runner);
        send(&mut runner, &[("a", 0, "5")]);
        runner.restart().unwrap();
        send(&mut runner, &[("a", 0, "6")]);
        end(&mut runner);
        assert!(drain(&mut runner).last().unwrap().ends_with(r#""n":202,"v":11,"d":2}"#), "{options}");
        assert!(usage(&runner).live_keys <= 5, "{options}");
    }
}

#[test]
fn e8_a_field_that_is_added_again_takes_back_only_what_rows_gave_it_since() {
    let [with, without] = [", v: sum(value), w: max(value)", ""]
        .map(|more| over_rows(&format!("by: {{}}, fields: {{n: count(){more}}}")));
    let mut runner = start(&with);
    send(&mut runner, &[("a", 0, "100"), ("b", 0, "200")]);
    for revision in [&without, &with] {
        swap(&mut runner, revision);
        send(&mut runner, &[]);
    }
    drain(&mut runner);
    for (key, value) in [("a", "1"), ("b", ""), ("a", "2")] {
        send(&mut runner, &[(key, 0, value)]);
        runner.restart().unwrap();
    }
    assert_eq!(
        drain(&mut runner),
        [r#"all {"n":2,"v":1,"w":1}"#, r#"all {"n":1,"v":1,"w":1}"#, r#"all {"n":1,"v":2,"w":2}"#]
    );
}

#[test]
fn e8_an_open_window_keeps_its_records_when_a_field_is_added() {
    for shape in SHAPES {
        let [before, after] = ["", ", v: sum(value)"]
            .map(|more| over_events(&format!("{}, emit: final, fields: {{n: count(){more}}}", shape.option(0))));
        let mut runner = start(&before);
        send(&mut runner, &[("a", 0, "1"); 3]);
        swap(&mut runner, &after);
        send(&mut runner, &[("a", 0, "7")]);
        end(&mut runner);
        let results = drain(&mut runner);
        assert!(!results.is_empty() && results.iter().all(|result| result.ends_with(r#""n":4,"v":7}"#)), "{results:?}");
    }
}

#[test]
fn e8_a_ttl_that_an_edit_adds_also_covers_older_groups() {
    let [lasting, fleeting] = ["", "ttl: 100ms,"].map(|ttl| over_events(&format!("{ttl} fields: {{n: count()}}")));
    let mut runner = start(&fleeting);
    send(&mut runner, &[("a", 0, "1")]);
    swap(&mut runner, &lasting);
    send(&mut runner, &[("b", 10, "1"), ("c", 500, "1")]);
    drain(&mut runner);
    swap(&mut runner, &fleeting);
    send(&mut runner, &[]);
    assert_eq!(drain(&mut runner), ["a null", "b null"]);
}

#[test]
fn the_pages_of_a_removed_field_are_freed() {
    let mut runner = start(&over_events("fields: {v: count_distinct(value)}"));
    feed(&mut runner, &Vec::from_iter((0..200).map(|n| record("a", 0, &n.to_string()))));
    assert!(usage(&runner).live_keys > 5);
    swap(&mut runner, &over_events("fields: {n: count()}"));
    send(&mut runner, &[("a", 0, "1")]);
    assert_eq!(usage(&runner).live_keys, 3);
}
