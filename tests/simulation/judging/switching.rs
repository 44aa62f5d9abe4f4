//! B5: an edit whose switch would lose results is refused, and `plan` names every repeat.

use super::*;

const FINAL: &str = "aggregate: {id: w, window: {tumbling: 1h, grace: 1s}, emit: final, fields: {n: sum(value.net)}}";
const JOIN: &str = "join: {id: j, with: payments, within: {after: 1m}, kind: left, as: paid}";
const FOLD: &str = "fold: {id: s, start: 0, update: state + value.net, as: c, timeout: 1h, on_timeout: state}";
const REBUILD: &str = "on_edit: rebuild\n";

/// Like `events`, with a second source.
fn with_payments(steps: &str) -> String {
    events(steps).replace("{topic: orders}", "{topic: orders}, payments: {topic: payments}")
}

/// Each case is the old file, the new file, and whether a warning has `words`. None may be refused.
fn check_warning(facts: &ReplayFacts, words: &str, cases: &[(String, String, bool)]) {
    for (old, new, is_expected) in cases {
        let Verdict { refusal, warnings, .. } = verdict_on(old, new, facts, Request::Edit);
        let is_found = warnings.iter().any(|warning| warning.contains(words));
        assert_eq!((refusal, is_found), (None, *is_expected), "{old}--- to\n{new}{warnings:?}");
    }
}

#[test]
fn b1_an_added_topic_whose_history_can_be_late_is_refused_or_named() {
    let added = |steps: &str| with_payments(steps).replace("from: orders", "from: [orders, payments]");
    let (copied, summed) =
        ("  g: {from: payments, to: copy}\n", format!("  g: {{from: payments, to: sums, steps: [{SUM}]}}\n"));
    let (old, facts) = (events(HOURLY), ReplayFacts::default());
    check(&facts, &[(old.clone(), gross(&added(HOURLY)) + copied, "refused: the steps or sources before it change")]);
    check_warning(
        &facts,
        "topic `payments` is read only after the switch",
        &[
            (old.clone(), added(HOURLY) + copied + REBUILD, true),
            (events(FINAL), added(FINAL) + REBUILD, true),
            (old.clone(), added(HOURLY) + REBUILD, false),
            (old, added(HOURLY) + &summed + REBUILD, false),
            (events(SUM), added(SUM) + copied + REBUILD, false),
        ],
    );
}

#[test]
fn b5_an_edit_that_would_lose_results_needs_on_edit_rebuild() {
    let joined = |after: &str| with_payments(&format!("{JOIN}{after}"));
    let (direct, deduped) = (joined(""), joined(", dedupe: {id: once, within: 1h}"));
    let (moved, summed) =
        (with_users(&joined(", key_by: value.id, lookup: {table: users, as: user}")), joined(&format!(", {SUM}")));
    let (inner, folded) = (deduped.replace("kind: left", "kind: inner"), events(FOLD));
    let cases = [
        (deduped.clone(), deduped.replace("1m", "2m"), true),
        (moved.clone(), moved.replace("1m", "2m"), true),
        (direct.clone(), direct.replace("within", "key: value.id, with_key: value.order, within"), true),
        (folded.clone(), gross(&folded).replace("1h", "1m"), true),
        (direct.clone(), direct.replace("1m", "2m"), false),
        (summed.clone(), summed.replace("1m", "2m"), false),
        (inner.clone(), inner.replace("1m", "2m"), false),
        (deduped.clone(), deduped.replace("1m", "1s"), false),
        (folded.clone(), gross(&folded).replace("1h", "2h"), false),
    ];
    for (old, new, loses) in &cases {
        let found = outcome(&verdict_on(old, new, &ReplayFacts::default(), Request::Edit));
        let is_refused = found.contains("sent by neither version") && found.contains("set `on_edit: rebuild`");
        assert!(if *loses { is_refused } else { found.starts_with("rebuilt=") }, "{new}{found}");
    }
    let chosen = cases.map(|(old, new, loses)| (old, new + REBUILD, loses));
    check_warning(&ReplayFacts::default(), "can lose results", &chosen);
}

#[test]
fn b5_the_plan_names_results_that_can_be_sent_again() {
    let (direct, moved) = (events(FINAL), events(&format!("{FINAL}, {DEDUPE}")));
    let (folded, facts) = (events(&format!("{FOLD}, {DEDUPE}")), ReplayFacts::default());
    check_warning(
        &facts,
        "for events that it has covered already",
        &[
            (moved.clone(), gross(&moved).replace("1s", "1m"), true),
            (folded.clone(), gross(&folded).replace("1h", "2h"), true),
            (direct.clone(), direct.replace("id: w", "id: w, by: value.city"), true),
            (direct.clone(), gross(&direct).replace("1s", "1m"), false),
            (moved.clone(), gross(&moved), false),
        ],
    );
    let sessions = direct.replace("tumbling", "session");
    let cases = [(direct.clone(), sessions.clone(), true), (sessions.clone(), sessions.replace("1h", "1m"), true)];
    check_warning(&facts, "can overlap", &cases);
    let cases = [(events(""), direct.clone() + REBUILD, true), (direct.clone(), gross(&direct), false)];
    check_warning(&facts, "its whole history", &cases);

    let lettered = events(SUM) + "errors: {dead_letter: dead}\n";
    check_warning(
        &facts,
        "goes there again",
        &[
            (lettered.clone(), gross(&lettered).replace("  f:", "  g:"), true),
            (lettered.clone(), gross(&lettered) + "renamed_from: earlier", true),
            (lettered.clone(), gross(&lettered), false),
        ],
    );
}

#[test]
fn b5_the_plan_says_what_a_returning_step_does_not_make_up_for() {
    let filtered = |least: u8| events(&format!("filter: value.net > {least}, {DEDUPE}"));
    let (topology, once) = (Topology::from_yaml(&filtered(1)).unwrap(), Name::new("once"));
    let retained = RetainedFacts {
        signature: topology.plan().layout().stage_with_state(&once).unwrap().1.clone(),
        tasks: 2,
        logic: topology.plan().description().logic.as_ref().unwrap().steps.get(&once).cloned(),
        offsets: Some(1),
        gone: None,
    };
    let facts = ReplayFacts { retained: [(once, retained)].into(), ..ReplayFacts::default() };
    check_warning(&facts, "does not pass them on as events", &[(events(""), filtered(1), true)]);
    check_warning(&facts, "keeps the old logic", &[(events(""), filtered(2), true), (events(""), filtered(1), false)]);
}

#[test]
fn a_reason_is_in_the_terms_of_the_file() {
    let (joined, totalled) = (with_payments(JOIN), events(&format!("{HOURLY}, {COUNT_ROWS}")));
    for (old, (from, to), step, expected) in [
        (&joined, ("1m", "2m"), "j", "its window changes from `0s before, 1m after` to `0s before, 2m after`"),
        (&totalled, ("country", "city"), "count", "the rows that it takes are keyed or partitioned in another way"),
    ] {
        let verdict = verdict_on(old, &old.replace(from, to), &ReplayFacts::default(), Request::Edit);
        assert_eq!(verdict.reasons[&Name::new(step)], expected);
    }
}
