//! Nine ordinary edits. Saving the file is all that each takes to end at the new file's answer.

use super::*;

/// Makes the edit twice: while no input comes, to see exactly what is written, and then under load.
fn check(flows: &str, from: &str, to: &str) {
    let old = shop_file(flows);
    let new = old.replacing(from, to);
    in_shop(&old, async |shop| {
        shop.assert_fresh(&old).await;
        let before = shop.outputs(&old).await;
        shop.apply(&new).await;
        shop.assert_fresh(&new).await;
        assert_ne!(shop.assert_only_the_difference(&before, &new).await, 0, "the edit changes no row");
        shop.assert_ends_at(&new).await;
    });
    in_shop(&old, async |shop| {
        shop.record("this time, input goes on during the edit");
        shop.save(&new);
        shop.finish_while(&new, async |shop| shop.trade(1).await).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b1_the_argument_of_a_sum() {
    check(REVENUE, "sum(value.net)", "sum(value.gross)");
}

#[test]
fn b1_a_new_field() {
    check(REVENUE, "total: sum(value.net)", "total: sum(value.net), sales: count()");
}

#[test]
fn b1_the_function_of_a_field() {
    check(REVENUE, "sum(value.net)", "max(value.net)");
}

#[test]
fn b1_what_an_aggregate_groups_by() {
    check(REVENUE, "by: value.country", "by: value.city");
}

#[test]
fn b1_the_window() {
    check(WINDOWS, "tumbling: 10s", "tumbling: 20s");
}

#[test]
fn b1_a_map_after_an_aggregate() {
    let flows = REVENUE.replace("}}]}", "}}, map: {cents: value.total * 10}]}");
    check(&flows, "value.total * 10", "value.total * 100");
}

#[test]
fn b1_a_map_on_a_table() {
    check(CREDITS, "{credit: value.credit}", "{credit: value.credit, tier: value.tier}");
}

#[test]
fn b1_a_filter_on_a_table() {
    check(CREDITS, "value.credit >= 20", "value.credit < 60");
}

#[test]
fn b1_a_filter_before_a_total_of_rows() {
    let flows = "
  exposure:
    from: customers
    steps:
      - filter: value.credit >= 20
      - aggregate: {id: by_tier, by: value.tier, fields: {total: sum(value.credit), accounts: count()}}
    to: exposure";
    check(flows, "value.credit >= 20", "value.credit >= 60");
}
