//! A build beside the running version: how it starts, waits, fails, is cancelled and survives (B4, B8, B9 and B11).

use super::checks::assert_same_rows;
use super::*;
use Phase::{Building, Closing, Publishing, Rederiving, Retiring, Switching};

impl Shop<'_> {
    fn leader(&self) -> &'static str {
        self.running().into_iter().find(|host| self.status(host).leader).unwrap_or("a")
    }

    /// Sends an order that only the old file can count, and saves `new`, whose build then fails.
    async fn fail_to_build(&mut self, new: &Topology) {
        self.order(json!({"gross": "?"})).await;
        self.settle().await;
        self.save(new);
        self.until_phase(Building).await;
        self.trade(20).await;
        self.pass(Duration::from_secs(2)).await;
    }
}

#[test]
fn b4_the_old_version_writes_and_answers_queries_until_the_switch() {
    let old = shop_file(REVENUE);
    let new = old.summing_gross().replacing("version: 0", "version: 1");
    in_shop(&old, async |shop| {
        shop.begin_on_one_instance(&new).await;
        shop.trade(30).await;
        shop.settle().await;
        let shown = shop.status_on("a").unwrap().rebuild.unwrap();
        assert!(shown.phase.to_string() == "building" && shown.done < 1.0, "{shown:?}");
        shop.assert_fresh(&old).await;
        shop.assert_same_events(&old, "copies").await;
        assert_same_rows("the query", &shop.served("totals").await, &shop.table("revenue").await);
        shop.apply(&new).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b4_the_standbys_of_the_new_version_are_warm_at_the_switch() {
    let old = shop_file(REVENUE);
    let new = old.summing_gross();
    in_empty_shop(1, async |shop| {
        shop.settings.standbys = 1;
        shop.open(&["a", "b"], &old).await;
        shop.save(&new);
        shop.until_phase(Switching).await;
        for host in ["a", "b"] {
            let tasks = shop.status_on(host).unwrap().rebuild.map(|rebuild| rebuild.tasks).unwrap_or_default();
            assert!(tasks.iter().any(|task| task.role == TaskRole::Standby), "{tasks:?}");
            assert!(tasks.iter().all(|task| task.restore_lag <= Some(10)), "{tasks:?}");
        }
        shop.finish(&new).await;
        let copies = shop.served_by(&["b"], "totals", true).await;
        assert_same_rows("the copies on one instance", &copies, &shop.table("revenue").await);
    });
}

#[test]
fn b4_a_pause_holds_a_rebuild() {
    let old = shop_file(REVENUE);
    let new = old.summing_gross();
    in_shop(&old, async |shop| {
        shop.begin_on_one_instance(&new).await;
        assert!(shop.ask("a", "shop", ControlAction::Pause).await);
        shop.save(&new);
        shop.pass(PARK_TIMEOUT * 2).await;
        shop.assert_fresh(&old).await;
        assert!(shop.ask("b", "shop", ControlAction::Resume).await);
        shop.finish(&new).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b8_an_instance_that_holds_the_old_text_is_outdated_and_cancels_nothing() {
    let old = shop_file(REVENUE);
    let new = old.summing_gross();
    in_shop(&old, async |shop| {
        shop.begin_on_one_instance(&new).await;
        shop.give("c", &[&old]);
        shop.start("c").await;
        shop.pass(PARK_TIMEOUT * 4).await;
        assert_eq!(["b", "c"].map(|host| shop.state(host, "shop")), [Some(TopologyState::Outdated); 2]);
        shop.assert_fresh(&new).await;
        shop.apply(&new).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b8_if_every_copy_of_the_old_file_is_lost_the_switch_is_at_its_last_commit() {
    let old = shop_file(REVENUE);
    let new = old.summing_gross();
    in_shop(&old, async |shop| {
        for host in ["a", "b"] {
            shop.crash(host);
            shop.lose_disk(host);
            shop.give(host, &[&new]);
        }
        shop.trade(20).await;
        shop.start("a").await;
        shop.start("b").await;
        shop.finish(&new).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b8_a_rebuild_survives_the_loss_of_the_leader_and_its_disk_in_each_phase() {
    let old = shop_file(&format!("{REVENUE}{CREDITS}"));
    let new = old.replacing("by: value.country", "by: value.city").replacing(">= 20", ">= 50");
    for phase in [Building, Switching, Closing, Rederiving, Publishing, Retiring] {
        in_shop(&old, async |shop| {
            // With slower requests, each phase lasts long enough to be seen.
            shop.network.0.lock().max_delay_ms = 10;
            shop.save(&new);
            shop.trade(10).await;
            shop.until_phase(phase).await;
            let leader = shop.leader();
            shop.crash(leader);
            shop.lose_disk(leader);
            shop.trade(10).await;
            shop.start(leader).await;
            shop.finish(&new).await;
            shop.assert_ends_at(&new).await;
        });
    }
}

#[test]
fn b9_when_the_new_version_fails_the_old_one_runs_on_and_the_old_file_cancels_the_build() {
    let old = shop_file(REVENUE);
    in_shop(&old, async |shop| {
        let topics = shop.topics().await;
        shop.fail_to_build(&old.summing_gross()).await;
        shop.assert_fresh(&old).await;
        shop.assert_copied_once().await;
        let error = ["a", "b"].iter().find_map(|host| shop.status_on(host)?.rebuild?.error).unwrap();
        assert!(error.contains("topic `orders` partition") && error.contains("totals"), "{error}");
        assert_eq!(shop.state("a", "shop"), Some(TopologyState::Running));

        let before = shop.outputs(&old).await;
        shop.apply(&old).await;
        assert_eq!(shop.assert_only_the_difference(&before, &old).await, 0);
        shop.assert_ends_at(&old).await;
        assert_eq!(shop.topics().await, topics);
    });
}

#[test]
fn b9_a_third_file_replaces_the_build() {
    let old = shop_file(REVENUE);
    let third = old.replacing("sum(", "max(");
    in_shop(&old, async |shop| {
        shop.fail_to_build(&old.summing_gross()).await;
        let before = shop.outputs(&old).await;
        shop.apply(&third).await;
        shop.assert_only_the_difference(&before, &third).await;
        shop.assert_ends_at(&third).await;
    });
}

#[test]
fn b9_a_file_that_is_saved_after_the_switch_is_not_forgotten() {
    let old = shop_file(REVENUE);
    in_shop(&old, async |shop| {
        shop.network.0.lock().max_delay_ms = 10;
        shop.save(&old.summing_gross());
        shop.until_phase(Publishing).await;
        shop.apply(&old).await;
        shop.assert_ends_at(&old).await;
    });
}

#[test]
fn b9_when_an_edit_of_rows_fails_on_a_stored_row_the_old_version_runs_on() {
    let old = shop_file(&format!("{REVENUE}{CREDITS}"));
    let edits = [
        ("}}]}", "}}, map: value.FIELD]}", "total"),
        ("value.credit >= 20", "value.credit < 20 || value.FIELD > 40", "credit"),
        ("map: {credit: value.credit}", "aggregate: {id: all, by: {}, fields: {n: sum(value.FIELD)}}", "credit"),
    ];
    for (from, to, field) in edits {
        let [failing, mended] = ["typo", field].map(|field| old.replacing(from, &to.replace("FIELD", field)));
        in_shop(&old, async |shop| {
            shop.save(&failing);
            shop.until("the failure", |world| world.has_logged("so the old one runs on")).await;
            shop.trade(20).await;
            shop.pass(PARK_TIMEOUT * 2).await;
            shop.assert_fresh(&old).await;
            shop.assert_copied_once().await;
            let error = ["a", "b"].iter().find_map(|host| shop.status_on(host)?.rebuild?.error).unwrap();
            assert!(error.contains("typo") && error.contains("in the stored row"), "{error}");
            assert_eq!(shop.state("a", "shop"), Some(TopologyState::Running));

            shop.apply(&mended).await;
            shop.assert_ends_at(&mended).await;
        });
    }
}

#[test]
fn b9_an_edit_of_rows_goes_ahead_once_the_row_that_it_failed_on_has_changed() {
    let old = shop_file(REVENUE);
    let new = old.replacing("}}]}", "}}, map: 1 / (value.total + 7)]}");
    in_shop(&old, async |shop| {
        shop.order(json!({"country": "nowhere", "net": -7})).await;
        shop.settle().await;
        shop.save(&new);
        shop.until("the failure", |world| world.has_logged("nowhere")).await;
        shop.order(json!({"country": "nowhere", "net": 8})).await;
        shop.finish(&new).await;
        assert_eq!(shop.table("revenue").await.len(), shop.served("totals").await.len());
        assert!(shop.table("revenue").await.values().all(|row| !row.to_string().contains("total")));
    });
}

#[test]
fn b9_any_edit_replaces_a_rebuild_that_fails_after_the_switch() {
    let old = shop_file(REVENUE);
    // No dry run gets past the second aggregate.
    let again = "aggregate: {id: again, by: value.total, fields: {total: count()}}";
    let failing = old.replacing("}}]}", &format!("}}}}, {again}, map: value.totl]}}"));
    // The last two leave rows to delete, for which only the failed rebuild has gathered the claims.
    let (few, by_city) =
        (old.replacing("}}]}", "}}, filter: value.total < 0]}"), old.replacing("value.country", "value.city"));
    for mended in [old.clone(), failing.replacing("totl", "total"), old.summing_gross(), few, by_city] {
        in_shop(&old, async |shop| {
            shop.save(&failing);
            shop.until_phase(Rederiving).await;
            shop.until("a failed task", |world| world.has_logged("totl")).await;
            shop.trade(20).await;
            shop.apply(&mended).await;
            shop.assert_ends_at(&mended).await;
        });
    }
}

#[test]
fn b9_the_rows_that_a_failed_rebuild_had_staged_are_never_written() {
    let old = shop_file(CREDITS);
    // This stages the rows that the old filter hides, and fails in another flow, after an aggregate.
    let count =
        "{from: customers, to: count, steps: [aggregate: {id: all, by: {}, fields: {n: count()}}, map: value.m]}";
    let failing = shop_file(&format!("{}\n  count: {count}", CREDITS.replace(">= 20", "< 20")));
    let mended = old.replacing("value.credit >= 20", "value.credit >= 40");
    in_shop(&old, async |shop| {
        shop.save(&failing);
        shop.until_phase(Rederiving).await;
        shop.until("a failed task", |world| world.has_logged("flow `count`")).await;
        shop.apply(&mended).await;
        shop.assert_ends_at(&mended).await;
    });
}

#[test]
fn b9_an_edit_mends_an_old_version_that_has_failed() {
    let old = shop_file(REVENUE);
    let new = old.summing_gross();
    in_shop(&old, async |shop| {
        shop.order(json!({"net": "?"})).await;
        shop.trade(20).await;
        shop.settle().await;
        assert!(shop.has_logged("failed"));
        shop.apply(&new).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b11_renamed_from_carries_state_and_progress_to_the_new_name() {
    let first = shop_file(&format!("{REVENUE}{CREDITS}"));
    let old = first.summing_gross();
    let new = old.replacing("name: shop", "name: store").with("renamed_from: shop");
    in_shop(&first, async |shop| {
        shop.apply(&old).await;
        shop.expire_orders_before(55).await;
        shop.name = Name::new("store");
        // `b` still has the old name's file, which must not run beside the new one.
        shop.take("a", "shop");
        shop.give("a", &[&new]);
        for _ in 0..40 {
            shop.trade(1).await;
            shop.tick().await;
        }
        shop.apply(&new).await;
        shop.assert_fresh(&new).await;
        shop.assert_copied_once().await;

        // It acts once: the key is still in the file when the instances start again.
        shop.take("b", "shop");
        for host in ["a", "b"] {
            shop.stop(host).await;
        }
        shop.start_all(&["a", "b"]).await;
        shop.finish(&new).await;
        shop.assert_ends_at(&new).await;
    });
}

#[test]
fn b11_a_later_topology_under_the_old_name_shares_no_state_with_the_renamed_one() {
    let old = shop_file(REVENUE);
    let new = old.replacing("name: shop", "name: store").with("renamed_from: shop");
    let later = old.summing_gross().replacing("to: revenue", "to: gross").replacing("to: copies", "to: others");
    in_shop(&old, async |shop| {
        ["a", "b"].into_iter().for_each(|host| shop.take(host, "shop"));
        shop.name = Name::new("store");
        shop.apply(&new).await;
        shop.name = Name::new("shop");
        shop.apply(&later).await;
        shop.trade(20).await;
        shop.finish(&later).await;
        shop.assert_fresh(&later).await;
        shop.assert_fresh(&new).await;
        shop.assert_copied_once().await;
    });
}

#[test]
fn b11_the_same_file_under_a_new_name_is_refused_until_it_takes_a_way_out() {
    let old = shop_file(REVENUE);
    let copy = old.replacing("name: shop", "name: store");
    in_shop(&old, async |shop| {
        assert!(shop.plan(&copy).await.refusal.unwrap().contains("renamed_from: shop"));
        ["a", "b"].into_iter().for_each(|host| shop.take(host, "shop"));
        shop.settle().await;
        assert!(shop.plan(&copy).await.refusal.is_some(), "a removed topology counts too");

        assert_eq!(shop.plan(&copy.with("renamed_from: shop")).await.refusal, None);
        assert_eq!(shop.plan(&copy.replacing("topic: orders", "topic: orders, start: latest")).await.refusal, None);
        assert!(shop.ask("a", "shop", ControlAction::Purge).await);
        assert_eq!(shop.plan(&copy).await.refusal, None);
    });
}
