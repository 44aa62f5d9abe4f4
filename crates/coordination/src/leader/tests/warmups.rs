//! Moves of many tasks that wait for warm state. The cases of a single task are in the scripts of A5 to A7.

use super::HeldAs::Warmup;
use super::*;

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
