//! What each kind of edit does by default, and what `on_edit` and `rebuild` change about that.

use super::checks::assert_same_rows;
use super::*;

/// Revenue by customer, with no repartition.
const SPENDING: &str = "
  spending:
    from: orders
    steps:
      - filter: value.net >= 20
      - aggregate: {id: spent, fields: {most: max(value.net), sales: count()}}
    to: spending";

impl Shop<'_> {
    /// The revenue of each country, if each order adds what `amount` gives for its number and its value.
    pub fn revenue(&self, amount: impl Fn(u64, &Value) -> Option<u64>) -> Table {
        let mut totals = BTreeMap::<String, u64>::new();
        for (_, record) in self.input.iter().filter(|(partition, _)| partition.topic.as_str() == "orders") {
            let order: Value = serde_json::from_slice(record.value.as_ref().unwrap()).unwrap();
            if let Some(amount) = amount(order["n"].as_u64().unwrap(), &order) {
                *totals.entry(order["country"].as_str().unwrap().to_owned()).or_default() += amount;
            }
        }
        totals.into_iter().map(|(country, total)| (country, json!({"total": total}))).collect()
    }
}

#[test]
fn b1_queries_give_the_new_files_rows_even_after_every_disk_is_lost() {
    let old = shop_file(REVENUE);
    let new = old.summing_gross();
    in_shop(&old, async |shop| {
        shop.apply(&new).await;
        let gross = shop.revenue(|_, order| order["gross"].as_u64());
        assert_same_rows("the query", &shop.served("totals").await, &gross);
        for host in ["a", "b"] {
            shop.crash(host);
            shop.lose_disk(host);
        }
        shop.start_all(&["a", "b"]).await;
        shop.finish(&new).await;
        assert_same_rows("the query", &shop.served("totals").await, &gross);
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b1_one_rebuild_follows_another_and_a_revert_is_one_too() {
    let first = shop_file(REVENUE);
    let second = first.summing_gross();
    let third = second.replacing("by: value.country", "by: value.city");
    in_shop(&first, async |shop| {
        for file in [&second, &third, &first] {
            shop.apply(file).await;
            shop.assert_ends_at(file).await;
        }
    });
}

#[test]
fn b1_a_new_output_of_rows_gets_the_rows_that_exist() {
    let old = shop_file(&format!("{REVENUE}{CREDITS}"));
    let new = old.replacing("to: revenue", "to: [revenue, mirror]").replacing("to: credits", "to: [credits, limits]");
    in_shop(&old, async |shop| {
        let before = shop.outputs(&old).await;
        shop.apply(&new).await;
        shop.assert_only_the_difference(&before, &new).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b1_a_map_after_windows_reaches_the_closed_ones() {
    let old = shop_file(&WINDOWS.replace("\n    to:", "\n      - map: {cents: value.total * 10}\n    to:"));
    let new = old.replacing("* 10", "* 100");
    in_shop(&old, async |shop| {
        shop.apply(&new).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b1_a_new_id_is_rebuilt() {
    let old = shop_file(REVENUE);
    let new = old.replacing("id: totals", "id: sums");
    in_shop(&old, async |shop| {
        let before = shop.outputs(&old).await;
        shop.apply(&new).await;
        assert_eq!(shop.assert_only_the_difference(&before, &new).await, 0);
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn an_edit_of_events_with_no_state_after_them_applies_in_place_even_with_on_edit_rebuild() {
    for on_edit in ["", "on_edit: rebuild"] {
        let old = shop_file(REVENUE).with(on_edit);
        let new = old.replacing("version: 0", "version: 1");
        in_shop(&old, async |shop| {
            let generation = shop.generation();
            shop.apply(&new).await;
            shop.assert_ends_at(&new).await;
            assert_eq!(shop.generation(), generation);
        });
    }
}

#[test]
fn a_new_threshold_applies_from_now_on() {
    let old = shop_file(LARGE_REVENUE);
    in_shop(&old, async |shop| {
        let (generation, edited_at) = (shop.generation(), shop.orders);
        shop.apply(&old.replacing(">= 10", ">= 50")).await;
        shop.trade(30).await;
        shop.settle().await;
        let expected =
            shop.revenue(|n, order| order["net"].as_u64().filter(|net| *net >= if n < edited_at { 10 } else { 50 }));
        assert_same_rows("`revenue`", &shop.table("revenue").await, &expected);
        assert_eq!(shop.generation(), generation);
    });
}

#[test]
fn a_new_rate_does_not_rewrite_the_past() {
    let old = shop_file(REVENUE).with("vars: {rate: 2}").replacing("value.net", "value.net * vars.rate");
    in_shop(&old, async |shop| {
        let edited_at = shop.orders;
        shop.apply(&old.replacing("rate: 2", "rate: 3")).await;
        shop.trade(30).await;
        shop.settle().await;
        let expected = shop.revenue(|n, order| Some(order["net"].as_u64()? * if n < edited_at { 2 } else { 3 }));
        assert_same_rows("`revenue`", &shop.table("revenue").await, &expected);
    });
}

#[test]
fn on_edit_rebuild_applies_a_new_threshold_to_the_past() {
    let old = shop_file(LARGE_REVENUE);
    let new = old.replacing(">= 10", ">= 50").with("on_edit: rebuild");
    let newer = new.replacing(">= 50", ">= 99");
    in_shop(&old, async |shop| {
        for file in [&new, &newer] {
            shop.apply(file).await;
            shop.assert_ends_at(file).await;
        }
    });
}

#[test]
fn on_edit_forward_reads_no_input_again() {
    let old = shop_file(REVENUE);
    let new = old.summing_gross().with("on_edit: forward");
    in_shop(&old, async |shop| {
        let (before, edited_at) = (shop.outputs(&old).await, shop.orders);
        shop.apply(&new).await;
        assert_eq!(shop.assert_only_the_difference(&before, &new).await, 0);
        shop.trade(30).await;
        shop.settle().await;
        let expected = shop.revenue(|n, order| order[if n < edited_at { "net" } else { "gross" }].as_u64());
        assert_same_rows("`revenue`", &shop.table("revenue").await, &expected);
    });
}

#[test]
fn on_state_loss_allow_does_not_empty_a_step_that_can_be_rebuilt() {
    let old = shop_file(REVENUE).with("on_state_loss: allow");
    let new = old.replacing("by: value.country", "by: value.city");
    in_shop(&old, async |shop| {
        shop.apply(&new).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn a_rebuild_with_no_edit_ends_a_mixture() {
    let old = shop_file(LARGE_REVENUE);
    let new = old.replacing(">= 10", ">= 50");
    in_shop(&old, async |shop| {
        shop.apply(&new).await;
        let before = shop.outputs(&new).await;
        assert!(shop.rebuild(false).await);
        shop.finish(&new).await;
        assert_ne!(shop.assert_only_the_difference(&before, &new).await, 0);
        shop.assert_ends_at(&new).await;

        // The state is now what a replay gives, so the next edit is faithful.
        shop.apply(&new.summing_gross()).await;
        shop.assert_ends_at(&new.summing_gross()).await;
    });
}

#[test]
fn a_removed_step_catches_up_when_it_returns() {
    let (with, without) = (shop_file(&format!("{REVENUE}{SPENDING}")), shop_file(SPENDING));
    in_shop(&with, async |shop| {
        let (revenue, removed_at) = (shop.table("revenue").await, shop.orders);
        shop.apply(&without).await;
        shop.trade(30).await;
        shop.finish(&without).await;
        assert_eq!(shop.table("revenue").await, revenue);

        // Only the state that was kept can account for these orders now.
        shop.expire_orders_before(removed_at).await;
        shop.apply(&with).await;
        shop.assert_ends_at(&with).await;
    });
}

#[test]
fn a_window_that_returns_writes_the_closed_windows_that_were_deleted_meanwhile() {
    let with = shop_file(REVENUE).replacing("by: value.country,", "by: value.country, window: {tumbling: 10s},");
    let without = shop_file("\n  revenue: {from: customers, to: revenue, steps: [map: value.credit]}");
    in_shop(&with, async |shop| {
        shop.apply(&without).await;
        shop.assert_fresh(&without).await;
        shop.apply(&with).await;
        shop.assert_ends_at(&with).await;
    });
}

#[test]
fn b2_a_step_that_returns_behind_another_filter_is_not_faithful() {
    let (with, without) = (shop_file(&format!("{REVENUE}{SPENDING}")), shop_file(REVENUE));
    let filtered = with.replacing(">= 20", ">= 90");
    // The first has the layout under which the step was removed, and the second has not.
    for returned in [filtered.clone(), filtered.replacing(", sales: count()", "")] {
        in_shop(&with, async |shop| {
            shop.apply(&without).await;
            shop.trade(30).await;
            shop.apply(&returned).await;
            let refusal = shop.plan(&returned.replacing("max(value.net)", "max(value.gross)")).await.refusal;
            assert!(refusal.unwrap().contains("for `spent`, an earlier edit"));
        });
    }
}

#[test]
fn a_removed_step_cannot_return_once_the_input_that_it_missed_is_gone() {
    let (with, without) = (shop_file(&format!("{REVENUE}{SPENDING}")), shop_file(SPENDING));
    in_shop(&with, async |shop| {
        shop.apply(&without).await;
        shop.trade(30).await;
        shop.finish(&without).await;
        shop.expire_orders_before(80).await;
        let reason = shop.refusal_of(&without, &with).await;
        assert!(reason.contains("`totals`") && reason.contains("orders"), "{reason}");
    });
}

#[test]
fn a_purge_deletes_the_state_of_removed_steps_and_of_every_build() {
    let first = shop_file(&format!("{REVENUE}{SPENDING}"));
    in_shop(&first, async |shop| {
        shop.apply(&first.summing_gross()).await;
        shop.apply(&shop_file(SPENDING)).await;
        ["a", "b"].into_iter().for_each(|host| shop.take(host, "shop"));
        assert!(shop.ask("a", "shop", ControlAction::Purge).await);
        shop.settle().await;
        let internal = Vec::from_iter(shop.topics().await.into_iter().filter(|topic| topic.starts_with("app.shop")));
        assert_eq!(internal, [""; 0]);
    });
}

#[test]
fn b10_a_step_that_the_edit_does_not_affect_keeps_its_state() {
    let first = shop_file(&format!("{REVENUE}{SPENDING}"));
    // After this edit a replay would give `spent` other rows, so it shows if there is one.
    let old = first.replacing(">= 20", ">= 90");
    let new = old.summing_gross();
    in_shop(&first, async |shop| {
        shop.apply(&old).await;
        let before = shop.outputs(&old).await;
        shop.apply(&new).await;
        assert_eq!(shop.written_since(&before, "spending").await, []);
        assert_same_rows("`spent`", &shop.served("spent").await, &table_of(&shop.fresh_run(&first, "spending")));
        assert_same_rows("`revenue`", &shop.table("revenue").await, &table_of(&shop.fresh_run(&new, "revenue")));
        shop.assert_nothing_left_over(&new).await;
    });
}

#[test]
fn b10_a_step_that_feeds_a_rebuilt_one_is_replayed_into_scratch_state() {
    let old = shop_file(
        "
  firsts: {from: orders, to: firsts, steps: [dedupe: {id: seen, within: 15s}]}
  revenue: {from: firsts, to: revenue, steps: [aggregate: {id: totals, by: value.country, fields: {total: sum(value.net)}}]}",
    );
    let new = old.summing_gross();
    in_shop(&old, async |shop| {
        shop.save(&new);
        shop.finish_while(&new, async |shop| shop.trade(1).await).await;
        shop.assert_ends_at(&new).await;
        shop.assert_same_events(&new, "firsts").await;
        assert!(shop.topics().await.contains(&"app.shop.seen.changelog".to_owned()));
    });
}

#[test]
fn b10_a_build_does_not_wait_for_input_that_leads_to_no_rebuilt_step() {
    let lookup = "
  buyers: {from: orders, to: buyers, steps: [lookup: {table: customers, key: value.city, as: buyer, kind: left}]}
  local: {from: orders, to: local, steps: [lookup: {id: local, table: customers, as: buyer, kind: left}]}";
    let old = shop_file(&format!("{REVENUE}{lookup}"));
    let new = old.summing_gross();
    in_shop(&old, async |shop| {
        shop.apply(&new).await;
        assert!(shop.rebuild(false).await);
        shop.finish(&new).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b1_a_join_with_a_new_source_pairs_the_past_too() {
    let join = "join: {id: paid, with: payments, key: value.n, with_key: value.order, within: 3s, as: payment}";
    let joined = WINDOWS.replace("steps:", &format!("steps:\n      - {join}"));
    // With an output of events of their own, the payments are read only after the switch.
    let events = "\n  notices: {from: payments, to: notices}";
    for flows in [joined.clone(), joined + events] {
        let new = shop_file(&flows).with("on_edit: rebuild");
        in_shop(&shop_file(WINDOWS), async |shop| {
            shop.apply(&new).await;
            shop.assert_ends_at(&new).await;
            shop.assert_same_events(&new, "notices").await;
        });
    }
}
