//! The largest group that is promised to work.

use super::*;
use crate::size::{BROKERS_BYTES_PER_MEMBER, Growth};
use crate::{AssignmentTags, SubscriptionTags};
use anabranch_types::FormatLevel;

#[test]
fn a_thousand_topologies_on_twenty_instances_fit_in_one_record() {
    let (mut cluster, processes) = (cluster(&[8; 20]), Vec::from_iter(1..=20));
    let layouts = Vec::from_iter((0..1000).map(|number| layout(&format!("t{number}"))));
    layouts.iter().for_each(|layout| cluster.add(&[], layout.topology.as_str(), 8));
    let ids = Vec::from_iter(layouts.iter().map(Layout::id));
    for &process in &processes {
        *cluster.process(process) = ProcessSubscription {
            name: format!("anabranch-{process}"),
            url: Some(format!("http://anabranch-{process}.anabranch.production.svc.cluster.local:7420")),
            known: ids.iter().copied().collect(),
            standbys_of: ids.iter().map(|id| (*id, 1)).collect(),
            ..ProcessSubscription::default()
        };
    }
    assert!(!cluster.round());
    assert!(cluster.subscriptions.iter().all(|subscription| (99..=101).contains(&subscription.held.len())));

    // At its worst every copy is far behind, and every disk has had other tasks before.
    let stored = Vec::from_iter(cluster.owners().into_keys().rev().take(MAX_STORED_TASKS));
    processes.iter().for_each(|process| cluster.process(*process).stored.extend(&stored));
    let mut bytes = 0;
    for (subscription, assignment) in cluster.subscriptions.iter_mut().zip(&cluster.assignments) {
        subscription.held.values_mut().for_each(|hold| *hold = HeldAs::Standby(Some(100_000_000)));
        subscription.serial = u64::MAX;
        let assignment = Assignment { answers: Some(subscription.summary()), ..assignment.clone() };
        let level = FormatLevel::LATEST;
        let tags = SubscriptionTags { known_level: level, expects_older_member: true };
        bytes += subscription.encode_tagged(tags).len()
            + assignment.encode_tagged(AssignmentTags { oldest_level: level }).len()
            + BROKERS_BYTES_PER_MEMBER;
    }
    let estimate = group_bytes(&cluster.catalog, 0, Growth::default());
    assert!(bytes <= estimate && estimate <= bytes + bytes / 5, "{bytes} bytes, and {estimate} estimated");
    assert!(estimate <= MAX_GROUP_BYTES, "{estimate} bytes would be refused");
    assert!(group_bytes(&cluster.catalog, 3, Growth::default()) > MAX_GROUP_BYTES);
}
