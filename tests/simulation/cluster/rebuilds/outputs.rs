//! What readers of the outputs see of a rebuild: events once (B5), and of rows only the difference (B6 and B7).

use super::checks::{assert_each_once, assert_same_rows, key_of, value_of};
use super::*;

impl Shop<'_> {
    /// The events of `topic` are those of a fresh run, in any order.
    pub async fn assert_same_events(&self, file: &Topology, topic: &str) {
        let events = |records: &[anabranch::OutputRecord]| {
            BTreeSet::from_iter(records.iter().map(|record| format!("{} {}", key_of(record), value_of(record))))
        };
        let (found, expected) = (self.records(topic).await.concat(), self.fresh_run(file, topic));
        let differing = Vec::from_iter(events(&found).symmetric_difference(&events(&expected)).cloned());
        assert_eq!((differing, found.len()), (Vec::new(), expected.len()), "the events of `{topic}`");
    }

    /// Closes the windows of all orders so far, and returns those orders as often as a final result covers each.
    pub async fn covered_by_finals(&mut self, file: &Topology) -> (Vec<u64>, std::ops::Range<u64>) {
        let orders = 0..self.orders;
        self.trade(80).await;
        self.finish(file).await;
        let results = self.read("finals").await.concat();
        let covered = results.iter().flat_map(|(_, result)| result["orders"].as_array().unwrap());
        (covered.map(|n| n.as_u64().unwrap()).filter(|n| orders.contains(n)).collect(), orders)
    }

    /// The order in each dead letter, in order of number.
    async fn dead_letters(&self) -> Vec<u64> {
        let letters = self.read("failed").await.concat();
        let mut orders = Vec::from_iter(letters.iter().map(|(_, order)| order["n"].as_u64().unwrap()));
        orders.sort_unstable();
        orders
    }
}

#[test]
fn b5_the_switch_is_at_one_offset_of_each_partition() {
    let old = shop_file(REVENUE);
    let new = old.summing_gross().replacing("version: 0", "version: 1");
    in_shop(&old, async |shop| {
        shop.save(&new);
        shop.finish_while(&new, async |shop| shop.trade(2).await).await;
        shop.assert_ends_at(&new).await;
        for copies in shop.read("copies").await {
            let versions = Vec::from_iter(copies.iter().map(|(_, copy)| copy["version"].as_u64().unwrap()));
            assert!(versions.is_sorted() && versions.first() < versions.last(), "{versions:?}");
        }
    });
}

#[test]
fn b5_each_order_is_in_the_final_results_of_exactly_one_version() {
    let old = shop_file(FINALS);
    let edits = [("fields: {", "fields: {sales: count(), "), ("by: value.country", "by: value.city"), ("20s", "5s")];
    for (from, to) in edits {
        let new = old.replacing(from, to);
        for orders_per_turn in [0, 1] {
            in_shop(&old, async |shop| {
                // The old window of the orders from 60 is open, and two of the shorter ones in it would be closed.
                shop.trade(15).await;
                shop.save(&new);
                shop.finish_while(&new, async |shop| shop.trade(orders_per_turn).await).await;
                let (covered, orders) = shop.covered_by_finals(&new).await;
                assert_each_once("`finals`", covered.into_iter(), orders);
                shop.assert_nothing_left_over(&new).await;
            });
        }
    }
}

#[test]
fn b5_a_longer_window_overlaps_only_the_one_that_spans_the_switch() {
    let old = shop_file(FINALS);
    let new = old.replacing("20s", "40s");
    in_shop(&old, async |shop| {
        shop.trade(15).await;
        shop.finish(&old).await;
        let warnings = shop.plan(&new).await.warnings;
        assert!(
            warnings.iter().any(|warning| warning.contains("`closed`") && warning.contains("overlap")),
            "{warnings:?}"
        );
        shop.apply(&new).await;
        let (covered, orders) = shop.covered_by_finals(&new).await;
        // The old version covered the orders up to 59, and the new window that is open begins with order 40.
        assert_each_once("`finals`", covered.into_iter(), orders.chain(40..60));
    });
}

#[test]
fn b5_a_join_with_a_new_bound_sends_no_pair_twice() {
    let old = shop_file(
        "
  paid:
    from: orders
    steps:
      - join: {id: pairs, with: payments, key: value.n, with_key: value.order, within: 5s, kind: left, as: payment}
    to: paid",
    );
    let new = old.replacing("within: 5s", "within: 2s");
    in_shop(&old, async |shop| {
        shop.save(&new);
        shop.finish_while(&new, async |shop| shop.trade(1).await).await;
        shop.assert_ends_at(&new).await;
        // A payment has the time of its order, so both bounds give the same pairs.
        shop.assert_same_events(&new, "paid").await;
    });
}

#[test]
fn b5_what_skip_passed_over_stays_skipped() {
    let old = shop_file(REVENUE);
    let new = old.summing_gross();
    in_shop(&old, async |shop| {
        // The new file could count this order, but a fresh run is not given it.
        shop.write("orders", "c0", Some(json!({"n": 0, "country": "fr", "net": "?", "gross": 1000}).to_string())).await;
        shop.until("the failure", |world| {
            ["a", "b"].iter().any(|host| world.states(host, "shop").contains(&TaskState::Failed))
        })
        .await;
        assert!(shop.ask("a", "shop", ControlAction::Skip).await);
        shop.trade(10).await;
        shop.finish(&old).await;
        shop.apply(&new).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b5_the_new_version_judges_failed_records_afresh_and_sends_only_its_new_dead_letters() {
    let old = shop_file(REVENUE).with("errors: {dead_letter: failed}");
    let new = old.summing_gross();
    in_shop(&old, async |shop| {
        for fields in [json!({"net": "?"}), json!({"gross": "?"}), json!({"net": "?", "gross": "?"})] {
            shop.order(fields).await;
        }
        shop.finish(&old).await;
        assert_eq!(shop.dead_letters().await, [60, 62]);
        shop.begin_on_one_instance(&new).await;
        assert_eq!(shop.dead_letters().await, [60, 62], "before the switch");
        shop.apply(&new).await;
        assert_eq!(shop.dead_letters().await, [60, 61, 62]);
        assert_eq!(shop.status_on("b").unwrap().last_rebuild.unwrap().new_failures, 1);
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b6_an_edit_that_changes_one_row_writes_one_row() {
    let old = shop_file(&REVENUE.replace("value.country", "value.customer"));
    let new = old.replacing("sum(value.net)", "\"sum(value.customer == 'c3' ? 0 : value.net)\"");
    in_shop(&old, async |shop| {
        let before = shop.outputs(&old).await;
        shop.apply(&new).await;
        assert_eq!(shop.assert_only_the_difference(&before, &new).await, 1);
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b6_under_load_every_row_is_complete_and_none_overwrites_a_newer_one() {
    let old = shop_file(&REVENUE.replace("fields: {", "fields: {sales: count(), "));
    let new = old.replacing("sum(value.net)", "sum(value.net + 1)");
    for seed in 0..4 {
        in_empty_shop(seed, async |shop| {
            shop.network.0.lock().max_delay_ms = 1 + seed * 5;
            shop.open(&["a", "b"], &old).await;
            let (before, rows) = (shop.outputs(&old).await, shop.table("revenue").await);
            shop.save(&new);
            shop.finish_while(&new, async |shop| shop.order(json!({"country": "fr"})).await).await;
            let written = shop.written_since(&before, "revenue").await;
            for (country, row) in rows {
                let later = written.iter().filter(|record| key_of(record) == country).map(value_of);
                let rows = Vec::from_iter(std::iter::once(row).chain(later));
                let numbers = Vec::from_iter(rows.iter().map(|row| (row["sales"].as_u64(), row["total"].as_u64())));
                assert!(numbers.is_sorted(), "`{country}` went back: {numbers:?}");
                assert!(country == "fr" || rows.len() == 2, "`{country}` had no input, and went through {rows:?}");
            }
            shop.assert_ends_at(&new).await;
        });
    }
}

#[test]
fn b6_the_difference_makes_no_events_in_changes() {
    let notices = |from: &str| format!("\n  {from}_notices: {{from: {from}, to: {from}-notices, steps: [changes]}}");
    let old = shop_file(&format!("{REVENUE}{CREDITS}{}{}", notices("revenue"), notices("credits")));
    let new = old.summing_gross().replacing("{credit: value.credit}", "{credit: value.credit + 1}");
    in_shop(&old, async |shop| {
        let before = shop.outputs(&old).await;
        shop.apply(&new).await;
        assert_ne!(shop.assert_only_the_difference(&before, &new).await, 0);

        shop.order(json!({"country": "fr"})).await;
        shop.finish(&new).await;
        let notices = shop.written_since(&before, "revenue-notices").await;
        assert_eq!(Vec::from_iter(notices.iter().map(value_of)), [shop.table("revenue").await["fr"].clone()]);
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b6_plan_names_a_topology_that_would_take_the_difference_for_events() {
    let old = shop_file(REVENUE);
    let reader = "{name: alerts, sources: {totals: {topic: revenue}}, flows: {all: {from: totals, to: alerts}}}";
    in_shop(&old, async |shop| {
        shop.give_all(&Topology::from_yaml(reader).unwrap()).await;
        let warnings = shop.plan(&old.summing_gross()).await.warnings;
        assert!(warnings.iter().any(|warning| warning.contains("`alerts`")), "{warnings:?}");
    });
}

#[test]
fn b7_a_row_that_another_writer_wrote_last_is_not_deleted() {
    let old = shop_file(REVENUE);
    let new = old.replacing("by: value.country", "by: value.city");
    in_shop(&old, async |shop| {
        // The topology has written `fr` too, and never `uk`.
        let foreign = Table::from(["fr", "uk"].map(|key| (key.to_owned(), json!({"total": -1}))));
        for (key, row) in &foreign {
            shop.write("revenue", key, Some(row.to_string())).await;
        }
        shop.apply(&new).await;
        let mut expected = table_of(&shop.fresh_run(&new, "revenue"));
        expected.extend(foreign);
        assert_same_rows("`revenue`", &shop.table("revenue").await, &expected);
        let outcome = shop.status_on("a").unwrap().last_rebuild.unwrap();
        assert_eq!((outcome.rows_written, outcome.rows_deleted, outcome.rows_left), (6, 3, 2));
    });
}

#[test]
fn b7_the_spaces_and_escapes_of_a_tables_rows_make_no_difference() {
    let old = shop_file("\n  credits: {from: customers, to: credits, steps: [filter: value.credit >= 100]}");
    let new = old.replacing(">= 100", ">= 200");
    in_shop(&old, async |shop| {
        for (key, credit) in [("gone", 150), ("stays", 250)] {
            let row = format!(r#"{{ "name": "Zo\u00eb \/",  "credit": {credit}, "rate": 1.50 }}"#);
            shop.write("customers", key, Some(row)).await;
        }
        shop.finish(&old).await;
        let before = shop.outputs(&old).await;
        shop.apply(&new).await;
        assert_eq!(Vec::from_iter(shop.table("credits").await.into_keys()), ["stays"]);
        assert_eq!(shop.written_since(&before, "credits").await.len(), 1);
    });
}

#[test]
fn b7_the_closed_windows_of_a_removed_step_are_deleted_when_other_rows_take_their_output() {
    let old = shop_file(&format!("{WINDOWS}{CREDITS}"));
    let new = shop_file(CREDITS).replacing("to: credits", "to: [credits, windows]");
    in_shop(&old, async |shop| {
        shop.apply(&new).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b7_a_filter_on_a_table_deletes_only_this_topologys_rows() {
    let old = shop_file(CREDITS);
    let new = old.replacing(">= 20", ">= 1000");
    in_shop(&old, async |shop| {
        let key = shop.table("credits").await.into_keys().next().unwrap();
        shop.write("credits", &key, Some("-1".into())).await;
        shop.apply(&new).await;
        assert_eq!(shop.table("credits").await, Table::from([(key, json!(-1))]));
    });
}

#[test]
fn b1_windows_take_in_the_history_of_a_topic_that_the_edit_adds() {
    let flows = WINDOWS.replace("sum(value.net)", "count()").replace("value.country", "key");
    let old = shop_file(&flows);
    for from in ["from: [orders, payments]", "from: payments"] {
        let new = shop_file(&flows.replace("from: orders", from)).with("on_edit: rebuild");
        in_shop(&old, async |shop| {
            shop.apply(&new).await;
            shop.assert_ends_at(&new).await;
        });
    }
}
