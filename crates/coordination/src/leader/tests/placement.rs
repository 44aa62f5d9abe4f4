//! Adding, parking and removing, and an even, sticky target.

use std::collections::BTreeSet;

use super::*;

#[test]
fn p2_a_new_topology_is_placed_on_members_that_do_not_know_it() {
    let mut cluster = cluster(&[1, 1]);
    cluster.add(&[2], "t", 4);
    assert_eq!(cluster.settle(), 1);
    assert_eq!((cluster.count("t", 1), cluster.count("t", 2)), (2, 2));
}

#[test]
fn p2_a_placement_survives_a_missed_sync() {
    let mut cluster = cluster(&[1, 1]);
    cluster.add(&[1], "t", 4);
    cluster.settle();
    cluster.subscriptions[1].held.clear();
    cluster.settle();
    assert_eq!(cluster.count("t", 2), 2);
}

#[test]
fn a_topology_whose_topic_is_missing_is_not_placed_or_recorded() {
    let mut cluster = cluster(&[1]);
    cluster.add(&[1], "t", 4);
    cluster.inputs.partitions.clear();
    cluster.settle();
    assert_eq!(topics_to_size(&cluster.catalog, &cluster.subscriptions), [Topic::new("t")].into());
    assert!(cluster.catalog.entry(&Name::new("t")).is_none());
}

#[test]
fn p6_overdue_tasks_move_to_members_that_know_the_topology_and_do_not_come_back() {
    let mut cluster = cluster(&[1, 1]);
    cluster.add(&[1], "t", 4);
    cluster.settle();
    cluster.time_out(2, "t");
    cluster.settle();
    assert_eq!(cluster.processes_of("t"), [1, 1, 1, 1]);

    cluster.start(3, 1);
    cluster.settle();
    assert_eq!(cluster.processes_of("t"), [1, 1, 1, 1]);

    cluster.add(&[2], "t", 4);
    cluster.settle();
    assert_eq!((cluster.count("t", 1), cluster.count("t", 2)), (2, 2));
}

#[test]
fn p7_a_topology_that_nobody_knows_leaves_when_it_times_out_and_is_then_placed_anew() {
    let mut cluster = cluster(&[1, 1]);
    cluster.add(&[1], "t", 2);
    cluster.settle();
    cluster.remove(1, "t");
    cluster.settle();
    assert_eq!(cluster.processes_of("t").len(), 2, "the file may still come back");

    cluster.time_out(2, "t");
    cluster.settle();
    assert_eq!(cluster.processes_of("t"), [0; 0]);

    cluster.add(&[2], "t", 2);
    cluster.settle();
    assert_eq!((cluster.count("t", 1), cluster.count("t", 2)), (1, 1));
}

#[test]
fn p8_adding_or_removing_a_topology_moves_no_task_of_another() {
    let mut cluster = cluster(&[2, 1, 3]);
    for number in 0..12 {
        let before = cluster.owners();
        cluster.add(&[1, 2, 3], &format!("t{number}"), 1 + number % 5);
        assert_eq!(cluster.settle(), 1);
        assert!(before.iter().all(|(task, worker_id)| cluster.owners()[task] == *worker_id));
    }
    for name in ["t0", "t5", "t10", "t1", "t6"] {
        let (mut expected, index) = (cluster.owners(), cluster.index(name));
        expected.retain(|task, _| task.topology != index);
        for process in 1..=3 {
            cluster.remove(process, name);
            cluster.time_out(process, name);
        }
        cluster.settle();
        assert_eq!(cluster.owners(), expected);
    }
}

#[test]
fn a1_a_task_is_granted_only_after_its_release_is_reported() {
    let mut cluster = cluster(&[1]);
    cluster.add(&[1], "t", 2);
    cluster.settle();
    let both = cluster.subscriptions[0].held.clone();
    cluster.start(2, 1);
    cluster.add(&[2], "t", 2);
    for _ in 0..3 {
        cluster.subscriptions[0].held = both.clone();
        assert!(cluster.round(), "the holder is told to rejoin");
        assert_eq!((cluster.count("t", 1), cluster.count("t", 2)), (1, 0));
    }
    assert!(!cluster.round());
    assert_eq!((cluster.count("t", 1), cluster.count("t", 2)), (1, 1));
}

#[test]
fn a2_two_members_with_one_worker_id_never_share_a_task() {
    let mut cluster = cluster(&[2]);
    cluster.add(&[1], "t", 4);
    cluster.settle();
    cluster.start(1, 2);
    cluster.settle();
    assert_eq!(
        cluster.subscriptions.iter().map(|subscription| subscription.held.len()).collect::<Vec<_>>(),
        [2, 2, 0, 0]
    );
}

#[test]
fn a4_shares_follow_the_workers() {
    let mut cluster = cluster(&[1, 3]);
    cluster.add(&[1, 2], "t", 8);
    cluster.settle();
    assert!(cluster.subscriptions.iter().all(|subscription| subscription.held.len() == 2));
}

#[test]
fn a4_small_topologies_spread_to_a_new_process_and_the_old_ones_swap_nothing() {
    let mut cluster = cluster(&[1, 1]);
    let names: Vec<_> = (0..12).map(|number| format!("t{number}")).collect();
    names.iter().for_each(|name| cluster.add(&[1, 2], name, 1));
    cluster.settle();
    let before = cluster.owners();
    cluster.start(3, 1);
    names.iter().for_each(|name| cluster.add(&[3], name, 1));
    cluster.settle();
    assert!(cluster.subscriptions.iter().all(|subscription| subscription.held.len() == 4));
    assert!(cluster.owners().iter().all(|(task, worker_id)| before[task] == *worker_id || worker_id.process.0 == 3));
}

#[test]
fn a4_a_tie_goes_to_a_process_that_knows_the_topology() {
    let mut cluster = cluster(&[1, 1, 1]);
    cluster.add(&[2], "t", 1);
    cluster.settle();
    assert_eq!(cluster.processes_of("t"), [2]);
}

#[test]
fn a4_tasks_return_to_the_disk_that_has_their_state() {
    let mut cluster = cluster(&[1, 1]);
    cluster.add(&[1, 2], "t", 6);
    cluster.settle();
    let (before, stored) = (cluster.owners(), cluster.subscriptions[0].held.keys().copied().collect());
    cluster.stop(1);
    cluster.settle();
    cluster.start(1, 1);
    cluster.add(&[1], "t", 6);
    cluster.process(1).stored = stored;
    cluster.settle();
    assert_eq!(cluster.owners(), before);
}

#[test]
fn a_process_is_given_nothing_while_its_workers_are_still_joining() {
    let mut cluster = Cluster::default();
    cluster.start(1, 2);
    cluster.add(&[1], "t", 4);
    cluster.subscriptions.pop();
    assert!(cluster.round());
    assert!(cluster.owners().is_empty());
    assert!(!cluster.round(), "a worker that never comes holds nothing up");
    assert_eq!(cluster.count("t", 1), 4);
}

#[test]
fn a4_random_groups_stay_even_and_ignore_the_order_of_subscriptions() {
    for seed in 0..150 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut cluster, mut topologies) = (cluster(&[2]), Vec::new());
        for step in 2..14 {
            let processes: BTreeSet<_> =
                cluster.subscriptions.iter().map(|subscription| subscription.worker_id.process.0).collect();
            match random.u8(0..4) {
                0 if processes.len() > 1 => cluster.stop(*random.choice(&processes).unwrap()),
                1 => cluster.start(step, random.u16(1..5)),
                _ => topologies.push((format!("t{step}"), random.u32(1..13))),
            }
            let weights: BTreeMap<_, _> =
                cluster.subscriptions.iter().map(|r| (r.worker_id.process.0, r.workers as usize)).collect();
            for (name, partitions) in &topologies {
                cluster.add(&weights.keys().copied().collect::<Vec<_>>(), name, *partitions);
            }
            let mut shuffled = cluster.clone();
            random.shuffle(&mut shuffled.subscriptions);
            cluster.settle();
            shuffled.settle();
            assert_eq!((cluster.owners(), &cluster.catalog), (shuffled.owners(), &shuffled.catalog), "seed {seed}");

            for ((name, tasks), (process, weight)) in
                topologies.iter().flat_map(|t| weights.iter().map(move |w| (t, w)))
            {
                let (share, all) = (*tasks as usize * weight, cluster.subscriptions.len());
                let count = cluster.count(name, *process);
                assert!((share / all..=share.div_ceil(all)).contains(&count), "seed {seed}: {name} is uneven");
                assert_eq!(cluster.processes_of(name).len(), *tasks as usize, "seed {seed}");
            }
            let settled = cluster.owners();
            cluster.round();
            assert_eq!(cluster.owners(), settled, "seed {seed}: a round with no news moved a task");
        }
    }
}

#[test]
fn messages_round_trip_and_newer_ones_are_refused_by_name() {
    let mut cluster = cluster(&[1]);
    cluster.add(&[1], "t", 3);
    cluster.settle();
    let mut bytes = cluster.subscriptions[0].encode();
    assert_eq!(Subscription::decode(&bytes).unwrap(), cluster.subscriptions[0]);
    bytes[0] = 9;
    assert!(
        Subscription::decode(&bytes).unwrap_err().to_string().starts_with("a member's report has format version 9")
    );
    let newer = CatalogChange::decode(b"roster", Some(br#"{"version": 9, "record": {"other": 1}}"#)).unwrap_err();
    assert!(newer.to_string().starts_with("a catalog record has format version 9"));
}
