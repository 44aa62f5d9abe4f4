//! Where standbys go, and what members that restart keep.

use super::HeldAs::{Running, Standby};
use super::*;

/// Processes of one worker, which all know `t`.
fn with_standbys(processes: u64, partitions: u32, standbys: u32) -> Cluster {
    let mut cluster = cluster(&vec![1; processes as usize]);
    cluster.inputs.warmup_config = WarmupConfig { max_warmups: 2, acceptable_lag: 0 };
    cluster.process(1).standbys = standbys;
    cluster.add(&Vec::from_iter(1..=processes), "t", partitions);
    cluster.settle();
    cluster
}

impl Cluster {
    fn standbys(&self) -> Vec<(TaskKey, u64)> {
        let held = self
            .subscriptions
            .iter()
            .flat_map(|subscription| subscription.held.iter().map(|held| (held, subscription.worker_id.process.0)));
        held.filter(|((_, hold), _)| matches!(hold, Standby(_))).map(|((task, _), process)| (*task, process)).collect()
    }
}

#[test]
fn a2_too_few_processes_mean_fewer_standbys() {
    let mut alone = cluster(&[4]);
    alone.process(1).standbys = 2;
    alone.add(&[1], "t", 4);
    alone.settle();
    assert_eq!(alone.standbys(), []);
    assert_eq!(with_standbys(2, 4, 2).standbys().len(), 4);
    assert_eq!(with_standbys(4, 4, 2).standbys().len(), 8);
}

#[test]
fn a3_a_process_that_comes_back_during_a_round_gets_the_same_tasks() {
    let mut cluster = with_standbys(3, 6, 1);
    let (owners, standbys) = (cluster.owners(), cluster.standbys());
    let stored = cluster.subscriptions[1].held.keys().copied().collect();
    cluster.subscriptions.iter_mut().flat_map(|subscription| subscription.held.values_mut()).for_each(|hold| {
        *hold = if hold.is_active() { Running } else { Standby(Some(0)) };
    });
    cluster.stop(2);
    cluster.start(2, 1);
    cluster.add(&[2], "t", 6);
    cluster.process(2).stored = stored;
    assert_eq!(cluster.settle(), 1);
    cluster.subscriptions.sort_by_key(|subscription| subscription.worker_id);
    assert_eq!((cluster.owners(), cluster.standbys()), (owners, standbys));
}

#[test]
fn a4_standbys_are_even_and_take_over_from_an_owner_that_has_gone() {
    let mut cluster = with_standbys(3, 6, 1);
    assert!(cluster.subscriptions.iter().all(|subscription| subscription.held.len() == 4));
    let (owners, standbys) = (cluster.owners(), cluster.standbys());
    cluster.stop(1);
    assert_eq!(cluster.settle(), 1);
    for (task, worker_id) in cluster.owners() {
        assert!(owners[&task] == worker_id || standbys.contains(&(task, worker_id.process.0)), "{task:?} started cold");
    }
}

#[test]
fn a4_a_task_keeps_its_standby_while_it_moves() {
    let mut cluster = with_standbys(2, 6, 1);
    let standbys = cluster.standbys();
    cluster.start(3, 1);
    cluster.add(&[3], "t", 6);
    cluster.settle();
    assert_eq!((cluster.standbys(), cluster.subscriptions[2].held.len()), (standbys, 2));
}

#[test]
fn a4_standbys_spread_to_new_processes() {
    for is_one_by_one in [false, true] {
        let mut cluster = with_standbys(2, 20, 1);
        for process in 3..=10 {
            cluster.start(process, 1);
            cluster.add(&[process], "t", 20);
            if is_one_by_one {
                cluster.catch_up();
            }
        }
        cluster.catch_up();
        let standbys = cluster.standbys();
        let counts = Vec::from_iter((1..=10).map(|process| standbys.iter().filter(|copy| copy.1 == process).count()));
        assert!(counts.iter().all(|count| (1..=3).contains(count)) && standbys.len() == 20, "{counts:?}");
    }
}

#[test]
fn a_file_may_ask_for_another_number_of_standbys() {
    let mut cluster = with_standbys(3, 2, 1);
    for wanted in [2, 0] {
        (1..=3).for_each(|process| cluster.process(process).standbys_of = [(layout("t").id(), wanted)].into());
        cluster.settle();
        assert_eq!(cluster.standbys().len(), 2 * wanted as usize);
    }
}
