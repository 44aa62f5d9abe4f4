//! Moves that wait for warm state, and copies that do not say how far they are.

use super::HeldAs::{FailedWarmup, Releasing, Running, Standby, Starting, Warmup};
use super::script::{BEHIND, WARM, given};
use super::*;

#[test]
fn a5_a_task_stays_with_its_owner_until_the_target_is_within_the_acceptable_lag() {
    let mut cluster = given("2", &[("1", Running)]);
    assert!(!cluster.round(), "no round is planned: the copy asks for the next step itself");
    assert_eq!(cluster.roles("t"), "1 active, 2 warmup");
    cluster.hold("2", "t", Warmup(BEHIND));
    assert_eq!(cluster.next(), "1 active, 2 warmup");

    cluster.hold("2", "t", Warmup(WARM));
    assert_eq!(cluster.next(), "2 standby", "the copy stays open while the owner lets go");
    assert_eq!(cluster.next(), "2 active");
}

#[test]
fn a5_a_new_process_warms_up_before_it_takes_its_share() {
    let mut cluster = cluster(&[1]);
    cluster.inputs.warmup_config = WarmupConfig { max_warmups: 2, acceptable_lag: 0 };
    cluster.add(&[1], "t", 4);
    cluster.settle();
    cluster.start(2, 1);
    cluster.add(&[2], "t", 4);
    cluster.settle();
    assert_eq!(cluster.processes_of("t"), [1, 1, 1, 1]);
    cluster.subscriptions[1].held.values_mut().for_each(|hold| *hold = Warmup(Some(0)));
    cluster.settle();
    assert_eq!((cluster.count("t", 1), cluster.count("t", 2)), (2, 2));
}

#[test]
fn a5_a_full_budget_makes_a_move_wait_and_a_freed_slot_is_used_at_once() {
    let mut cluster = given("2", &[("1", Running)]).and("u", "3", &[("1", Running)]);
    cluster.inputs.warmup_config.max_warmups = 1;
    assert_eq!((cluster.next(), cluster.roles("u")), ("1 active, 2 warmup".into(), "1 active".into()));
    cluster.hold("2", "t", Warmup(WARM));
    assert_eq!((cluster.next(), cluster.roles("u")), ("2 standby".into(), "1 active, 3 warmup".into()));
}

#[test]
fn a5_a_warm_up_that_is_under_way_keeps_its_slot() {
    let mut cluster = given("2", &[("1", Running)]).and("u", "3", &[("1", Running), ("3", Warmup(BEHIND))]);
    cluster.inputs.warmup_config.max_warmups = 1;
    assert_eq!((cluster.next(), cluster.roles("u")), ("1 active".into(), "1 active, 3 warmup".into()));
}

#[test]
fn a5_with_no_warm_ups_a_task_moves_cold() {
    let mut cluster = given("2", &[("1", Running)]);
    cluster.inputs.warmup_config.max_warmups = 0;
    assert_eq!([cluster.next(), cluster.next()], ["", "2 active"]);
}

#[test]
fn a5_a_task_with_a_new_target_drops_its_old_warm_up_for_another() {
    let mut cluster = given("3", &[("1", Running), ("2", Warmup(BEHIND))]);
    cluster.inputs.warmup_config.max_warmups = 1;
    assert_eq!(cluster.next(), "1 active, 3 warmup");
}

#[test]
fn a5_a_lagging_standby_on_the_target_is_borrowed_and_takes_no_slot() {
    for copy in ["2", "2.1"] {
        let mut cluster = given("2 1", &[("1", Running), (copy, Standby(BEHIND))]).and("u", "3", &[("1", Running)]);
        cluster.inputs.warmup_config.max_warmups = 1;
        assert_eq!(cluster.next(), format!("1 active, {copy} promoting"));
        assert_eq!(cluster.roles("u"), "1 active, 3 warmup");
    }
}

#[test]
fn a5_a_borrowed_standby_stands_for_one_of_the_targets() {
    assert_eq!(given("2 3", &[("1", Running), ("2", Standby(BEHIND))]).next(), "1 active, 2 promoting");
}

#[test]
fn a5_a_warm_copy_on_the_targets_sibling_lets_the_task_move() {
    let mut cluster = given("2", &[("1", Running), ("2.1", Standby(WARM))]);
    assert_eq!(cluster.next(), "");
    cluster.store(2, "t");
    assert_eq!(cluster.next(), "2 active");
}

#[test]
fn a5_a_move_within_a_process_needs_no_warm_up() {
    let mut cluster = given("1.1", &[("1", Running)]);
    assert_eq!([cluster.next(), cluster.next()], ["", "1.1 active"]);
}

#[test]
fn a5_an_owner_is_protected_only_while_it_runs_or_has_nearly_restored() {
    assert_eq!(given("2", &[("1", Starting(WARM))]).next(), "1 active, 2 warmup");
    for hold in [Starting(BEHIND), Releasing] {
        let mut cluster = given("2", &[("1", hold)]);
        assert_eq!([cluster.next(), cluster.next()], ["", "2 active"], "{hold:?}");
    }
}

#[test]
fn a5_a_warm_copy_elsewhere_runs_an_orphan_meanwhile() {
    let holds = [("1", Standby(WARM)), ("3", Standby(WARM))];
    assert_eq!(given("2 1", &holds).next(), "1 standby, 2 warmup, 3 active", "one that the target drops goes first");

    let mut cluster = given("2 1", &holds);
    cluster.store(2, "t");
    assert_eq!(cluster.next(), "1 standby, 2 active", "the disk of the last owner is taken as good");
}

#[test]
fn a5_a_warm_standby_beats_the_old_disk_of_a_new_target() {
    let mut cluster = cluster(&[1; 3]);
    cluster.inputs.warmup_config = WarmupConfig { max_warmups: 2, acceptable_lag: 0 };
    cluster.process(1).standbys = 1;
    cluster.add(&[1, 2, 3], "t", 6);
    cluster.settle();
    // Process 1 has both standbys of process 2, and room for only one of its tasks.
    let mut entry = cluster.entry("t").clone();
    let worker_ids = Vec::from_iter(cluster.subscriptions.iter().map(|subscription| subscription.worker_id));
    for placement in entry.target.iter_mut().flatten().flatten() {
        placement.standbys = vec![worker_ids[if placement.active == worker_ids[0] { 2 } else { 0 }]];
    }
    cluster.catalog.apply(CatalogChange::Topology(Arc::new(entry)));
    cluster.catch_up();
    cluster.process(3).stored = cluster.subscriptions[1].held.keys().copied().collect();

    cluster.stop(2);
    cluster.settle();
    assert_eq!((cluster.count("t", 1), cluster.count("t", 3)), (4, 2));
    cluster.catch_up();
    assert_eq!((cluster.count("t", 1), cluster.count("t", 3)), (3, 3));
}

#[test]
fn a5_a_warm_standby_beats_a_static_member_that_lost_its_disk() {
    let mut cluster = given("2 3", &[("3", Standby(WARM)), ("4", Starting(None))]).and("u", "3", &[("1", Running)]);
    cluster.hold("3", "u", Warmup(BEHIND));
    cluster.inputs.warmup_config.max_warmups = 1;
    cluster.stop(2);
    assert_eq!(cluster.next(), "3 standby", "it lets go, and has to wait for a slot");
    cluster.store(4, "t");
    assert_eq!(cluster.next(), "3 active", "what it had begun to restore does not count");
}

#[test]
fn a5_a_task_that_has_been_handed_over_is_left_to_start() {
    let mut cluster = given("2 3", &[("1", Running), ("3", Standby(WARM))]);
    assert_eq!(cluster.next(), "1 active, 2 warmup, 3 standby");
    cluster.hold("2", "t", Warmup(WARM));
    cluster.settle();
    cluster.hold("2", "t", Starting(None));
    assert_eq!(cluster.next(), "2 active, 3 standby");
}

#[test]
fn a5_a_running_task_is_not_revoked_for_a_target_that_lacks_the_definition() {
    let mut cluster = given("2", &[("1", Running), ("2", Warmup(BEHIND))]);
    cluster.remove(2, "t");
    assert_eq!(cluster.next(), "1 active, 2 warmup");
    cluster.time_out(2, "t");
    assert_eq!(cluster.next(), "1 active");
}

#[test]
fn f4_a_warm_up_that_has_failed_goes_on_trying_without_a_slot() {
    let mut cluster = given("2", &[("1", Running), ("2", FailedWarmup)]).and("u", "3", &[("1", Running)]);
    cluster.inputs.warmup_config.max_warmups = 1;
    assert_eq!((cluster.next(), cluster.roles("u")), ("1 active, 2 warmup".into(), "1 active, 3 warmup".into()));
}

#[test]
fn a5_owner_and_standby_swap_roles_in_place() {
    let mut cluster = given("2 1", &[("1", Running), ("2", Standby(WARM))]);
    assert_eq!(cluster.next(), "1 standby, 2 standby");
    cluster.hold("1", "t", Releasing);
    assert_eq!(cluster.next(), "1 standby, 2 standby", "the release has yet to be reported");
    assert_eq!(cluster.next(), "1 standby, 2 active");
}

#[test]
fn a5_a_task_whose_target_leaves_stays_where_it_is() {
    let mut cluster = given("2", &[("1", Running), ("2", Warmup(BEHIND))]);
    cluster.stop(2);
    assert_eq!(cluster.next(), "1 active");
}

#[test]
fn a6_a_copy_that_reports_no_progress_is_not_promoted() {
    assert_eq!(given("2", &[("1", Running), ("2", Warmup(None))]).next(), "1 active, 2 warmup");
    assert_eq!(given("2 1", &[("1", Running), ("2", Standby(None))]).next(), "1 active, 2 promoting");
    assert_eq!(given("2", &[("3", Warmup(None))]).next(), "2 active");
}

#[test]
fn a6_an_owner_that_reports_no_progress_is_not_protected() {
    let mut cluster = given("2", &[("1", Starting(None))]);
    assert_eq!([cluster.next(), cluster.next()], ["", "2 active"]);
}

#[test]
fn a6_the_progress_of_a_member_that_missed_the_round_does_not_count() {
    for (generation, roles) in [(2, "2 standby"), (3, "1 active, 2 warmup")] {
        let mut cluster = given("2", &[("1", Running), ("2", Warmup(WARM))]);
        assert_eq!(cluster.member("2").generation, Some(1));
        cluster.member("2").discount_if_stale(generation);
        assert_eq!(cluster.next(), roles);
    }
}

#[test]
fn a7_a_standby_of_unknown_lag_runs_an_orphan_while_its_target_warms_up_and_is_then_demoted() {
    let mut cluster = given("2 3", &[("3", Standby(None))]);
    assert_eq!(cluster.next(), "2 warmup, 3 active");
    cluster.hold("2", "t", Warmup(BEHIND));
    assert_eq!(cluster.next(), "2 warmup, 3 active");
    cluster.hold("2", "t", Warmup(WARM));
    assert_eq!([cluster.next(), cluster.next()], ["2 standby, 3 standby", "2 active, 3 standby"]);
}

#[test]
fn a7_not_if_the_standby_reports_being_behind() {
    assert_eq!(given("2 3", &[("3", Standby(BEHIND))]).next(), "2 active, 3 standby");
}

#[test]
fn a7_not_if_the_target_drops_the_standby() {
    assert_eq!(given("2 4", &[("3", Standby(None))]).next(), "2 active, 3 standby, 4 warmup");
}

#[test]
fn a7_not_if_the_target_owner_cannot_warm_up() {
    let mut cluster = given("2 3", &[("3", Standby(None))]);
    cluster.remove(2, "t");
    assert_eq!(cluster.next(), "2 active, 3 standby", "it lacks the definition");

    let mut cluster = given("2 3", &[("3", Standby(None))]);
    cluster.inputs.warmup_config.max_warmups = 0;
    assert_eq!(cluster.next(), "2 active, 3 standby", "warm-ups are off");
}

#[test]
fn a7_not_if_the_target_owner_has_state() {
    let mut cluster = given("2 3", &[("3", Standby(None))]);
    cluster.store(2, "t");
    assert_eq!(cluster.next(), "2 active, 3 standby");
    assert_eq!(given("2 3", &[("2", Warmup(BEHIND)), ("3", Standby(None))]).next(), "2 active, 3 standby");
}

#[test]
fn a7_not_if_somebody_holds_the_task_as_active() {
    assert_eq!(given("2 3", &[("1", Running), ("3", Standby(None))]).next(), "1 active, 2 warmup, 3 standby");
    for hold in [Starting(None), Releasing] {
        assert_eq!(given("2 3", &[("1", hold), ("3", Standby(None))]).next(), "3 standby", "{hold:?}");
    }
}

#[test]
fn a7_not_if_the_standby_lacks_the_definition() {
    let mut cluster = given("2 3", &[("3", Standby(None))]);
    cluster.remove(3, "t");
    assert_eq!(cluster.next(), "2 active, 3 standby");
}
