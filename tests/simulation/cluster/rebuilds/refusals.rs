//! Edits that cannot end at the new file's answer without losing something, and the ways out (B2 and B3).

use super::checks::assert_same_rows;
use super::*;
use anabranch_coordination::ResetTo;

impl Shop<'_> {
    /// B2: `new` is refused, and the way out that the refusal names ends at the new file's answer.
    async fn assert_needs_on_edit(&mut self, old: &Topology, new: &Topology) {
        let reason = self.refusal_of(old, new).await;
        assert!(reason.contains("on_edit: rebuild"), "{reason}");
        let insisting = new.with("on_edit: rebuild");
        self.apply(&insisting).await;
        self.assert_fresh(&insisting).await;
        self.assert_nothing_left_over(&insisting).await;
    }
}

#[test]
fn b2_a_rebuild_is_not_faithful_after_an_edit_that_applied_from_then_on() {
    let first = shop_file(LARGE_REVENUE);
    let old = first.replacing(">= 10", ">= 50");
    in_shop(&first, async |shop| {
        shop.apply(&old).await;
        shop.trade(20).await;
        // The catalog remembers that edit, and no instance has to.
        for host in ["a", "b"] {
            shop.stop(host).await;
            shop.lose_disk(host);
        }
        shop.start_all(&["a", "b"]).await;
        shop.finish(&old).await;
        shop.assert_needs_on_edit(&old, &old.summing_gross()).await;
    });
}

#[test]
fn b2_a_rebuild_is_not_faithful_for_a_step_that_was_added_later() {
    let old = shop_file(REVENUE);
    in_shop(&shop_file(""), async |shop| {
        shop.apply(&old).await;
        shop.trade(20).await;
        shop.finish(&old).await;
        let expected = shop.revenue(|n, order| order["net"].as_u64().filter(|_| n >= 60));
        assert_same_rows("`revenue`", &shop.table("revenue").await, &expected);
        shop.assert_needs_on_edit(&old, &old.summing_gross()).await;
    });
}

#[test]
fn b2_a_rebuild_is_not_faithful_after_a_reset_to_a_position() {
    let old = shop_file(REVENUE);
    in_shop(&old, async |shop| {
        assert!(shop.ask("a", "shop", ControlAction::Reset(Some(ResetTo::Latest))).await);
        shop.trade(30).await;
        shop.finish(&old).await;
        let reason = shop.refusal_of(&old, &old.summing_gross()).await;
        assert!(reason.contains("reset") && reason.contains("on_edit"), "{reason}");
    });
}

#[test]
fn b2_a_rebuild_is_not_faithful_after_a_lookup_of_the_latest_row() {
    let old = shop_file(
        "
  revenue:
    from: orders
    steps:
      - lookup: {table: customers, as: buyer}
      - aggregate: {id: totals, by: value.buyer.country, fields: {total: sum(value.net)}}
    to: revenue",
    );
    in_shop(&old, async |shop| {
        shop.trade(30).await;
        shop.finish(&old).await;
        shop.assert_needs_on_edit(&old, &old.summing_gross()).await;
    });
}

#[test]
fn b2_idleness_makes_a_rebuild_unfaithful_only_once_it_has_made_a_record_late() {
    let first = shop_file(WINDOWS).replacing("idle_after: 1d", "idle_after: 1s");
    let old = first.summing_gross();
    let customer_in = |partition| {
        let mut customers = (0..CUSTOMERS).map(|number| format!("c{number}"));
        customers.find(|key| partition_for(key.as_bytes(), PARTITIONS) == partition).unwrap()
    };
    in_shop(&first, async |shop| {
        shop.pass(Duration::from_secs(4)).await;
        shop.apply(&old).await;
        shop.assert_fresh(&old).await;

        // Partition 0 goes 30 s ahead while partition 1 is idle, which then brings an order for a window that closed.
        for _ in 0..30 {
            shop.order(json!({"customer": customer_in(0)})).await;
        }
        shop.pass(Duration::from_secs(5)).await;
        shop.orders = 61;
        shop.order(json!({"customer": customer_in(1)})).await;
        shop.finish(&old).await;
        let reason = shop.refusal_of(&old, &old.replacing("sum(", "max(")).await;
        assert!(reason.contains("idle") && reason.contains("on_edit"), "{reason}");
    });
}

#[test]
fn b2_a_new_threshold_and_a_new_field_in_one_edit_need_on_edit() {
    let old = shop_file(LARGE_REVENUE);
    let new = old.replacing(">= 10", ">= 50").summing_gross();
    in_shop(&old, async |shop| shop.assert_needs_on_edit(&old, &new).await);
}

#[test]
fn b3_where_input_is_gone_only_a_forced_rebuild_goes_ahead() {
    let old = shop_file(REVENUE);
    in_shop(&old, async |shop| {
        shop.expire_orders_before(25).await;
        for new in [old.summing_gross(), old.summing_gross().with("on_edit: rebuild")] {
            let reason = shop.refusal_of(&old, &new).await;
            assert!(reason.contains("`orders`"), "{reason}");
        }
        assert!(!shop.rebuild(false).await);
        shop.finish(&old).await;
        shop.assert_fresh(&old).await;

        assert!(shop.rebuild(true).await);
        shop.finish(&old).await;
        let rest = shop.revenue(|n, order| order["net"].as_u64().filter(|_| n >= 25));
        assert_same_rows("`revenue`", &shop.table("revenue").await, &rest);
        shop.assert_copied_once().await;
        shop.assert_nothing_left_over(&old).await;
    });
}

#[test]
fn b3_input_that_expires_during_a_build_does_not_shrink_the_state() {
    let old = shop_file(REVENUE);
    in_shop(&old, async |shop| {
        shop.begin_on_one_instance(&old.summing_gross()).await;
        shop.expire_orders_before(25).await;
        shop.give("b", &[&old.summing_gross()]);
        shop.pass(PARK_TIMEOUT * 2).await;
        shop.assert_fresh(&old).await;
        let error = shop.status_on("b").unwrap().rebuild.unwrap().error.unwrap();
        assert!(error.contains("were deleted unread"), "{error}");
        shop.apply(&old).await;
        shop.assert_ends_at(&old).await;
    });
}

#[test]
fn b3_compacted_events_count_as_gone() {
    let old = shop_file(REVENUE);
    in_empty_shop(1, async |shop| {
        shop.create_topic("orders", TopicKind::Rows).await;
        shop.open(&["a", "b"], &old).await;
        let reason = shop.refusal_of(&old, &old.summing_gross().with("on_edit: rebuild")).await;
        assert!(reason.contains("compacted"), "{reason}");
    });
}

#[test]
fn b3_rows_are_derived_again_with_no_input_at_all() {
    let old = shop_file(&REVENUE.replace("}}]}", "}}, map: {cents: value.total * 10}]}"));
    let new = old.replacing("* 10", "* 100");
    in_shop(&old, async |shop| {
        shop.expire_orders_before(55).await;
        shop.apply(&new).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b3_windows_whose_input_is_whole_are_computed_again_and_older_ones_stay() {
    let old = shop_file(WINDOWS);
    let new = old.summing_gross();
    in_shop(&old, async |shop| {
        // The window of the orders 20 to 29 loses half of its input.
        shop.expire_orders_before(25).await;
        let mut expected = shop.table("windows").await;
        shop.apply(&new).await;
        let first_whole = jiff::Timestamp::from_millisecond(OPENING + 30_000).unwrap().to_string();
        let is_whole = |row: &Value| row["window_start"].as_str().unwrap() >= first_whole.as_str();
        expected.extend(table_of(&shop.fresh_run(&new, "windows")).into_iter().filter(|(_, row)| is_whole(row)));
        assert_same_rows("`windows`", &shop.table("windows").await, &expected);
    });
}

#[test]
fn b3_input_is_still_gone_after_a_rebuild_of_the_whole_windows() {
    let first = shop_file(WINDOWS);
    let old = first.summing_gross();
    in_shop(&first, async |shop| {
        shop.expire_orders_before(25).await;
        shop.apply(&old).await;
        let before = shop.table("windows").await;
        assert!(shop.rebuild(false).await);
        shop.finish(&old).await;
        assert_same_rows("`windows`", &shop.table("windows").await, &before);
        let reason = shop.refusal_of(&old, &old.replacing("tumbling: 10s", "tumbling: 20s")).await;
        assert!(reason.contains("`orders`"), "{reason}");
    });
}

#[test]
fn b3_a_window_is_not_rebuilt_if_an_open_one_is_not_whole_or_its_shape_changes() {
    let old = shop_file(WINDOWS);
    in_shop(&old, async |shop| {
        shop.expire_orders_before(25).await;
        let reason = shop.refusal_of(&old, &old.replacing("tumbling: 10s", "tumbling: 20s")).await;
        assert!(reason.contains("`orders`"), "{reason}");
        shop.expire_orders_before(55).await;
        let reason = shop.refusal_of(&old, &old.summing_gross()).await;
        assert!(reason.contains("`orders`"), "{reason}");
    });
}

#[test]
fn b3_on_state_loss_allow_starts_a_step_empty_where_the_edit_would_be_refused() {
    let old = shop_file(REVENUE);
    let new = old.replacing("by: value.country", "by: value.city").with("on_state_loss: allow");
    in_shop(&old, async |shop| {
        shop.expire_orders_before(25).await;
        shop.apply(&new).await;
        shop.order(json!({"city": "lyon", "net": 7})).await;
        shop.finish(&new).await;
        assert_eq!(shop.served("totals").await, Table::from([("lyon".into(), json!({"total": 7}))]));
    });
}
