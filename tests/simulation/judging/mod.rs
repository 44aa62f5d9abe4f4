//! What the judge decides for an edit, from the two files and the facts about the past.

mod switching;

use anabranch_engine::plan::{EditBaseline, EditCase, EditPlan, Fate, Topology};
use anabranch_types::{Description, Mixture, Name, ReplayFacts, Request, RetainedFacts, SizedLayout, Topic, Verdict};
use anabranch_types::{Version, judge};

const SUM: &str = "aggregate: {id: total, by: value.country, fields: {revenue: sum(value.net)}}";
const HOURLY: &str = "aggregate: {id: hourly, by: value.country, window: {tumbling: 1h}, fields: {n: sum(value.net)}}";
const DEDUPE: &str = "dedupe: {id: once, by: value.id, within: 1h}";
const COUNT_ROWS: &str = "aggregate: {id: count, by: {}, fields: {n: count()}}";

/// A file whose one flow has `steps`, and reads the source `orders`.
fn events(steps: &str) -> String {
    format!(
        "name: t\nvars: {{rate: 2}}\nsources: {{orders: {{topic: orders}}}}\nflows:\n  f: {{from: orders, to: out, steps: [{steps}]}}\n"
    )
}

/// The same, with the table `users` in place of the source.
fn rows(steps: &str) -> String {
    events(steps).replace("sources:", "tables:").replace("orders", "users")
}

fn with_users(file: &str) -> String {
    format!("{file}tables: {{users: {{topic: users}}}}\n")
}

fn gross(text: &str) -> String {
    text.replace("value.net", "value.gross")
}

fn verdict_on(old: &str, new: &str, facts: &ReplayFacts, request: Request) -> Verdict {
    let [old, new] = [old, new].map(|text| Topology::from_yaml(text).unwrap().plan().clone());
    let sizings = [&old, &new].map(|plan| plan.layout().size(|_| Some(2)).unwrap());
    let [was, is] = [(&old, &sizings[0]), (&new, &sizings[1])].map(|(plan, sizing)| Version {
        sized: SizedLayout { layout: plan.layout(), sizing },
        description: Some(&**plan.description()),
    });
    let verdict = judge(was, is, facts, request);
    let needs_leader = verdict.scope.is_some() || !verdict.lost.is_empty() || !verdict.retained.is_empty();
    assert!(
        request != Request::Edit || !needs_leader || old.layout_id() != new.layout_id(),
        "the leader would miss it"
    );
    verdict
}

/// The verdict in one line. A refusal is `refused` and its message.
fn outcome(verdict: &Verdict) -> String {
    if let Some(refusal) = &verdict.refusal {
        return format!("refused: {}", refusal.message);
    }
    fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
        items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
    }
    let scope = verdict.scope.clone().unwrap_or_default();
    let parts = [
        ("rebuilt", list(&scope.rebuilt)),
        ("resumed", list(&scope.resumed)),
        ("partial", list(scope.partial.keys())),
        ("scratch", list(&scope.scratch)),
        ("rescanned", list(&scope.rescanned)),
        ("rederived", list(&scope.rederived)),
        ("replaced", list(scope.replaces.values())),
        ("witnessed", list(&scope.witnessed)),
        ("outputs", list(&scope.outputs)),
        ("changed", list(verdict.changed.keys())),
        ("lost", list(verdict.lost.keys())),
        ("retained", list(&verdict.retained)),
    ];
    let parts = parts.iter().filter(|(_, items)| !items.is_empty()).map(|(what, items)| format!("{what}={items}"));
    parts.collect::<Vec<_>>().join(" ")
}

/// Each case is the old file, the new file and the outcome. For a refusal, that is `refused: ` and a part of its message.
fn check(facts: &ReplayFacts, cases: &[(String, String, &str)]) {
    let mut wrong = Vec::new();
    for (old, new, expected) in cases {
        let found = outcome(&verdict_on(old, new, facts, Request::Edit));
        let is_right = match expected.strip_prefix("refused: ") {
            Some(words) => found.starts_with("refused: ") && found.contains(words),
            None => found == *expected,
        };
        if !is_right {
            wrong.push(format!("{old}--- to\n{new}expected: {expected}\n   found: {found}\n"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn plan(old: &str, new: &str) -> EditPlan {
    Topology::from_yaml(new).unwrap().plan_against(&Topology::from_yaml(old).unwrap())
}

fn gone(topic: &str) -> ReplayFacts {
    ReplayFacts { gone: [(Topic::new(topic), "it has lost offsets".to_owned())].into(), ..ReplayFacts::default() }
}

fn mixed(step: &str, cause: Mixture) -> ReplayFacts {
    ReplayFacts { mixed: [(Name::new(step), cause)].into(), ..ReplayFacts::default() }
}

#[test]
fn b1_each_of_nine_ordinary_edits_makes_its_table_anew() {
    let (sum, rebuilt) = (events(SUM), "rebuilt=total outputs=out");
    let table = "rescanned=users.table outputs=out";
    check(
        &ReplayFacts::default(),
        &[
            (sum.clone(), gross(&sum), rebuilt),
            (sum.clone(), sum.replace("net)", "net), n: count()"), rebuilt),
            (sum.clone(), sum.replace("sum(", "max("), rebuilt),
            (sum.clone(), sum.replace("value.country", "value.city"), rebuilt),
            (events(HOURLY), events(&HOURLY.replace("1h", "1d")), "rebuilt=hourly witnessed=hourly outputs=out"),
            (sum.clone(), events(&format!("{SUM}, map: value.revenue")), "rescanned=total outputs=out"),
            (rows("map: value.a"), rows("map: value.b"), table),
            (rows("filter: value.a > 1"), rows("filter: value.a > 2"), table),
            (
                rows(COUNT_ROWS),
                rows(&format!("filter: value.a > 1, {COUNT_ROWS}")),
                "rescanned=users.table rederived=count,count.rows outputs=out",
            ),
        ],
    );
}

#[test]
fn each_kind_of_edit_is_named_and_only_some_need_new_tasks() {
    use EditCase::*;
    let (sum, finals) = (events(SUM), HOURLY.replace("fields", "emit: final, fields"));
    let rated = sum.replace("value.net", "value.net * vars.rate");
    let filtered = |least: u8| events(&format!("filter: value.net > {least}, {SUM}"));
    for (old, new, case, rebalances, expected) in [
        (events("map: value.a"), events("map: value.b"), Events, false, ""),
        (events(&finals), events(&format!("{finals}, drop: [n]")), Events, false, ""),
        (sum.clone(), events(&format!("log: value, {}", SUM.replace("value.net", "value .net"))), Events, false, ""),
        (sum.clone(), sum.replace("  f:", "  renamed:") + "errors: skip", Events, false, ""),
        (filtered(1), filtered(2), BeforeState, false, "changed=total"),
        (rated.clone(), rated.replace("rate: 2", "rate: 3"), BeforeState, false, "changed=total"),
        (events(HOURLY), events(&HOURLY.replace("1h}", "1h, grace: 1s}")), BeforeState, false, "changed=hourly"),
        (sum.clone(), events(&format!("{DEDUPE}, {SUM}")), BeforeState, true, "changed=total"),
        (sum.clone(), sum.replace("net)", "net) * 2"), Rows, true, "rescanned=total outputs=out"),
        (sum.clone(), sum.replace("to: out", "to: [out, copy]"), Rows, true, "rescanned=total outputs=copy"),
        (
            rows("map: vars.rate"),
            rows("map: vars.rate").replace(": 2", ": 3"),
            Rows,
            true,
            "rescanned=users.table outputs=out",
        ),
        (sum.clone(), sum.replace("id: total", "id: all"), Stored, true, "rebuilt=all replaced=total outputs=out"),
        (events(DEDUPE), events(&DEDUPE.replace("1h", "2h")), Stored, true, "rebuilt=once"),
        (
            rows(""),
            rows("").replace("topic: users", "topic: users, format: text"),
            Stored,
            true,
            "rebuilt=users.table outputs=out",
        ),
        (events(DEDUPE), events(""), Removal, true, "retained=once"),
    ] {
        let plan = plan(&old, &new);
        assert_eq!((&plan.cases[..], plan.rebalances), (&[case][..], rebalances), "{new}");
        check(&ReplayFacts::default(), &[(old, new, expected)]);
    }
}

#[test]
fn on_edit_and_on_state_loss_choose_where_the_defaults_cannot() {
    let filtered = |least: u8| events(&format!("filter: value.net > {least}, {SUM}"));
    let (old, both, by_city) = (filtered(1), gross(&filtered(2)), filtered(1).replace("country", "city"));
    let (rebuild, forward, allow) = ("on_edit: rebuild\n", "on_edit: forward\n", "on_state_loss: allow\n");
    let cases = [
        (both.clone(), "refused: set `on_edit: rebuild`. To keep the state and apply the edit from now on"),
        (both.clone() + rebuild, "rebuilt=total outputs=out"),
        (both.clone() + forward, "changed=total"),
        (both + allow, "lost=total"),
        (filtered(2) + rebuild, "rebuilt=total outputs=out"),
        (old.clone() + rebuild, ""),
        (by_city.clone() + allow, "rebuilt=total outputs=out"),
        (by_city.clone() + forward, "refused: would lose the state of `total`"),
        (by_city + forward + allow, "lost=total"),
        (old.replace("sum(", "max(") + forward, "refused: changes its function from `sum` to `max`"),
        (old.replace("net)", "net), n: count()") + forward, "changed=total"),
        (old.replace("}}]", "}}, map: value.revenue]") + forward, "rescanned=total outputs=out"),
    ];
    check(&ReplayFacts::default(), &cases.map(|(new, expected)| (old.clone(), new, expected)));
}

#[test]
fn b2_a_step_is_not_replayed_with_other_options_than_its_kept_state_had() {
    let join = "join: {id: paid, with: payments, within: 1h, as: payment}";
    let inner = events(&format!("{join}, {SUM}")).replace("sources: {", "sources: {payments: {topic: payments}, ");
    let left = inner.replace("as: payment", "kind: left, as: payment");
    check(
        &ReplayFacts::default(),
        &[
            (inner.clone(), gross(&inner), "rebuilt=total scratch=paid outputs=out"),
            (inner.clone(), gross(&left), "refused: its options change"),
            (inner.clone(), gross(&left) + "on_edit: rebuild", "rebuilt=paid,total outputs=out"),
        ],
    );
}

#[test]
fn b2_a_rebuild_that_is_not_faithful_needs_on_edit_rebuild() {
    let sum = events(SUM);
    for cause in [Mixture::Edited, Mixture::AddedLater, Mixture::Reset, Mixture::Idleness, Mixture::EarlierRelease] {
        let cases = [
            (sum.clone(), gross(&sum), &*format!("refused: for `total`, {cause}")),
            (sum.clone(), gross(&sum) + "on_edit: rebuild", "rebuilt=total outputs=out"),
            (sum.clone(), events(&format!("{SUM}, map: value.revenue")), "rescanned=total outputs=out"),
        ];
        check(&mixed("total", cause), &cases);
    }

    let looked_up = |options: &str| with_users(&events(&format!("lookup: {{table: users, as: user{options}}}, {SUM}")));
    let (latest, versioned, changes) =
        (looked_up(""), looked_up(", at: {event_time: 1h}"), rows(&format!("changes, {SUM}")));
    let deduped = events(&format!("{DEDUPE}, {SUM}"));
    check(
        &mixed("once", Mixture::Edited),
        &[
            (latest.clone(), gross(&latest), "refused: the lookup of the latest row of `users`"),
            (changes.clone(), gross(&changes), "refused: because of `changes`"),
            (versioned.clone(), gross(&versioned), "rebuilt=total scratch=users,users.table outputs=out"),
            (deduped.clone(), gross(&deduped), "refused: for `once`, an earlier edit"),
        ],
    );
}

#[test]
fn b2_nothing_is_assumed_of_what_release_0_1_0_stored() {
    let old = Topology::from_yaml(&events(SUM)).unwrap().plan().without_logic().unwrap();
    let description = Description::new(old.layout_id(), old.revision(), old.description().accumulators.clone());
    let (sizing, facts) = (old.layout().size(|_| Some(2)).unwrap(), ReplayFacts::default());
    let edit_to = |text: &str| {
        let old =
            Version { sized: SizedLayout { layout: old.layout(), sizing: &sizing }, description: Some(&description) };
        let baseline = EditBaseline { old, new_sizing: &sizing, facts: &facts };
        EditPlan::of(Some(baseline), Topology::from_yaml(text).unwrap().plan())
    };
    let same = edit_to(&events(SUM));
    assert_eq!((same.steps[0].fate, same.rebuilds, same.warnings, same.refusal), (Fate::Kept, false, vec![], None));
    assert!(edit_to(&gross(&events(SUM))).refusal.unwrap().contains("an earlier release computed its state"));
    let asked = edit_to(&(events(SUM) + "on_edit: rebuild"));
    assert_eq!((asked.steps[0].fate, asked.refusal), (Fate::Rebuilt, None));
}

#[test]
fn b3_nothing_is_rebuilt_from_less_input_than_it_has_had() {
    let (sum, text) = (events(SUM), rows("").replace("topic: users", "topic: users, format: text"));
    check(
        &gone("orders"),
        &[
            (sum.clone(), gross(&sum), "refused: for `total`, it has lost offsets"),
            (sum.clone(), gross(&sum) + "on_edit: rebuild", "refused: `anabranch rebuild --force`"),
            (sum.clone(), events(&format!("{SUM}, map: value.revenue")), "rescanned=total outputs=out"),
        ],
    );
    let rebuild = |file: &str, force| outcome(&verdict_on(file, file, &gone("orders"), Request::Rebuild { force }));
    assert!(rebuild(&sum, false).contains("`--force` rebuilds from the input that is left"));
    assert_eq!(rebuild(&sum, true), "rebuilt=total outputs=out");
    let generated = sum.replace("topic: orders", "generate: {value: {net: sequence}}");
    assert!(rebuild(&generated, true).contains("the generator `orders` does not keep its records"));

    // A table needs only its present rows, unless a lookup needs its versions.
    let versioned = with_users(&events(&format!("lookup: {{table: users, as: user, at: {{event_time: 1h}}}}, {SUM}")));
    check(
        &ReplayFacts { compacted: [Topic::new("users")].into(), ..ReplayFacts::default() },
        &[
            (rows(""), text, "rebuilt=users.table outputs=out"),
            (versioned.clone(), gross(&versioned), "refused: topic `users` is compacted"),
        ],
    );
}

#[test]
fn b3_whole_windows_are_computed_again_unless_their_shape_changes_or_a_step_accumulates_them() {
    let (hourly, totalled) = (events(HOURLY), events(&format!("{HOURLY}, {COUNT_ROWS}")));
    check(
        &ReplayFacts { whole_from: [(Name::new("hourly"), 0)].into(), ..gone("orders") },
        &[
            (hourly.clone(), gross(&hourly), "rebuilt=hourly partial=hourly witnessed=hourly outputs=out"),
            (hourly.clone(), hourly.replace("1h", "2h"), "refused: it has lost offsets"),
            (totalled.clone(), gross(&totalled), "refused: it has lost offsets"),
        ],
    );
    check(&gone("orders"), &[(hourly.clone(), gross(&hourly), "refused: it has lost offsets")]);
}

#[test]
fn closed_windows_are_rebuilt_for_an_edit_of_their_rows_only_if_that_is_faithful() {
    let (hourly, mapped) = (events(HOURLY), events(&format!("{HOURLY}, map: value.n")));
    let totalled = |least: u8| events(&format!("{HOURLY}, filter: value.n > {least}, {COUNT_ROWS}"));
    check(
        &ReplayFacts::default(),
        &[
            (hourly.clone(), mapped.clone(), "rebuilt=hourly witnessed=hourly outputs=out"),
            (totalled(1), totalled(2), "rebuilt=count,count.rows,hourly outputs=out"),
        ],
    );
    let facts = mixed("hourly", Mixture::Edited);
    check(
        &facts,
        &[
            (hourly.clone(), mapped.clone(), "rescanned=hourly outputs=out"),
            // The count would forget every closed window.
            (totalled(1), totalled(2), "refused: for `hourly`, an earlier edit"),
        ],
    );
    let warnings = verdict_on(&hourly, &mapped, &facts, Request::Edit).warnings;
    assert!(warnings[0].starts_with("the closed windows of `hourly` stay as they are"), "{warnings:?}");
}

#[test]
fn b5_the_plan_names_an_overlap_of_final_windows() {
    let finals = |size: &str| events(&HOURLY.replace("1h", size).replace("fields", "emit: final, fields"));
    for (size, overlaps) in [("1d", true), ("25m", true), ("30m", false)] {
        let plan = plan(&finals("1h"), &finals(size));
        assert_eq!(plan.reads, ["orders"]);
        assert_eq!(plan.warnings.iter().any(|warning| warning.contains("overlap")), overlaps, "{size}");
    }
}

#[test]
fn b6_an_output_that_cannot_get_the_difference_refuses_the_edit() {
    let routed = |steps: &str| rows(steps).replace("to: out", "to: {topic_from: value.to, allow: 'out-.*'}");
    let shared = |steps: &str| rows(steps) + "  g: {from: users, steps: [changes], to: out}\n";
    check(
        &ReplayFacts::default(),
        &[
            (routed(""), routed("drop: [a]"), "refused: `on_edit: forward`"),
            (routed(""), routed("drop: [a]") + "on_edit: forward", ""),
            (shared(""), shared("drop: [a]"), "refused: topic `out` gets both rows and events"),
        ],
    );
}

#[test]
fn b10_only_the_steps_that_an_edit_affects_are_made_anew() {
    let other = format!("  g: {{from: orders, to: hours, steps: [{}]}}\n", HOURLY.replace("value.net", "value.tax"));
    let chain = events(&format!("{DEDUPE}, {SUM}, {COUNT_ROWS}")) + &other;
    let joined =
        |steps: &str| with_users(&events(&format!("{SUM}, lookup: {{id: named, table: users, as: user}}{steps}")));
    check(
        &ReplayFacts::default(),
        &[
            (chain.clone(), gross(&chain), "rebuilt=count,count.rows,total scratch=once outputs=out"),
            (
                chain.clone(),
                chain.replace("within: 1h", "within: 2h"),
                "rebuilt=count,count.rows,once,total outputs=out",
            ),
            (
                chain.clone(),
                chain.replace("n: count()", "n: max(value.revenue)"),
                "rescanned=total rederived=count,count.rows outputs=out",
            ),
            (joined(""), gross(&joined("")), "rebuilt=named,total scratch=users.table outputs=out"),
            (joined(""), joined(", drop: [user]"), "rescanned=named outputs=out"),
        ],
    );
}

#[test]
fn a_step_that_returns_catches_up_unless_its_input_is_gone() {
    let looked_up = with_users(&events(&format!("lookup: {{table: users, as: user}}, {SUM}")));
    let without = with_users(&events("lookup: {table: users, as: user}"));
    for (with, without, expected) in [
        (events(SUM), events(""), "rebuilt=total resumed=total rescanned=total outputs=out"),
        (looked_up, without, "rebuilt=total resumed=total scratch=users.table rescanned=total outputs=out"),
    ] {
        let (topology, total) = (Topology::from_yaml(&with).unwrap(), Name::new("total"));
        let kept = |gone: Option<&str>| {
            let retained = RetainedFacts {
                signature: topology.plan().layout().stage_with_state(&total).unwrap().1.clone(),
                tasks: 2,
                logic: topology.plan().description().logic.as_ref().unwrap().steps.get(&total).cloned(),
                offsets: Some(1),
                gone: gone.map(str::to_owned),
            };
            // What was lost before the removal does not matter.
            ReplayFacts { retained: [(total.clone(), retained)].into(), ..self::gone("orders") }
        };
        check(
            &kept(None),
            &[(without.clone(), with.clone(), expected), (without.clone(), gross(&with), "refused: lost offsets")],
        );
        check(&kept(Some("it has lost more")), &[(without, with, "refused: it has lost more")]);
    }
}

#[test]
fn b11_a_new_name_for_the_same_definition_is_refused_unless_it_says_what_it_means() {
    let (old, copy) = (events(SUM), events(SUM).replace("name: t", "name: u"));
    let refusal = plan(&old, &copy).refusal.unwrap();
    assert!(["`renamed_from: t`", "purge t", "`start: latest`"].iter().all(|way| refusal.contains(way)), "{refusal}");
    assert_eq!(plan(&old, &copy.replace("to: out", "to: other")).refusal, None);
    let [late, late_copy] = [&old, &copy].map(|file| file.replace("topic: orders", "topic: orders, start: latest"));
    assert_eq!(plan(&late, &late_copy).refusal, None);

    let renamed = plan(&old, &(copy.clone() + "renamed_from: t"));
    assert_eq!((renamed.renames.as_deref(), renamed.steps[0].fate, renamed.refusal), (Some("t"), Fate::Kept, None));
    assert!(plan(&old, &(gross(&copy) + "renamed_from: t")).refusal.unwrap().contains("Save the rename first"));
    let mistake = Topology::from_yaml(&(old + "renamed_from: t")).unwrap_err();
    assert!(mistake.line == 6 && mistake.message.contains("earlier name"), "{mistake}");
}

#[test]
fn b5_a_step_that_is_removed_beside_a_rebuild_is_drained_first() {
    let (old, new) = (events(&format!("{DEDUPE}, {SUM}")), format!("{}on_edit: rebuild\n", events(SUM)));
    let verdict = verdict_on(&old, &new, &ReplayFacts::default(), Request::Edit);
    assert_eq!(outcome(&verdict), "rebuilt=total outputs=out retained=once");
    assert_eq!(verdict.scope.unwrap().drained, [Name::new("once")].into());
}
