//! The status of every instance, and each topology over all of them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use anabranch_runtime::{Attention, AttentionKind, Measures, Status, TopologyState, TopologyStatus};

/// The worst first.
const STATES: [TopologyState; 9] = {
    use TopologyState::{Failed, Outdated, Parked, Paused, Removed, Running, Starting, Unknown, Waiting};
    [Failed, Outdated, Waiting, Parked, Paused, Starting, Unknown, Running, Removed]
};

/// Every instance of an application.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Cluster {
    /// In order of name.
    pub instances: Vec<Member>,
    /// Each topology over all the instances that answered, in order of name.
    #[serde(default)]
    pub topologies: Vec<TopologySummary>,
    /// All that needs attention, the worst first. A topology has at most one entry.
    #[serde(default)]
    pub attention: Vec<Attention>,
}

/// One instance of a cluster. Of one that was not reached, only the name, the id and the address are known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Member {
    /// What it says of itself.
    #[serde(flatten)]
    pub status: Status,
    /// Whether it answered.
    pub reachable: bool,
    /// Why it did not.
    pub error: Option<String>,
}

/// One topology, over all instances.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct TopologySummary {
    /// The topology's name.
    pub name: String,
    /// The worst state that it has on any instance. It is `removed` only if none has its definition.
    pub state: TopologyState,
    /// Whether it is paused. Its `state` may say something worse, such as `failed`.
    pub paused: bool,
    /// The worst reason for an operator to look at it.
    pub attention: Option<Attention>,
    /// The `error` of an instance on which it has that state.
    pub error: Option<String>,
    /// The `reason` of that instance.
    pub reason: Option<String>,
    /// The sums over the instances. Times are the longest, and `worker_share` is of all workers.
    pub measures: Measures,
}

impl Cluster {
    /// Sums up and judges the statuses of `instances`.
    pub fn of(mut instances: Vec<Member>) -> Self {
        instances.sort_by(|a, b| (&a.status.instance, &a.status.process).cmp(&(&b.status.instance, &b.status.process)));
        mark_removed(&mut instances);
        let workers: f64 = instances.iter().map(|member| f64::from(member.status.workers)).sum();
        let (mut attention, mut parts) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        // An instance of an earlier release does not say when it started, and has neither measured nor judged.
        for member in instances.iter_mut().filter(|member| member.status.started == 0) {
            member.status.topologies.iter_mut().for_each(|topology| topology.measures.lag = topology.lag);
            member.status.judge();
        }
        for member in &instances {
            attention.extend(member.status.attention.iter().cloned().chain(member.silence()));
            let weight = f64::from(member.status.workers) / workers.max(1.0);
            member.status.topologies.iter().for_each(|it| parts.entry(&it.name).or_default().push((it, weight)));
        }
        let topologies: Vec<_> = parts.into_values().filter_map(|parts| summary(&parts)).collect();
        attention.extend(topologies.iter().filter_map(|topology| topology.attention.clone()));
        attention.sort();
        Self { instances, topologies, attention }
    }

    /// Whether anything is failed, stuck or rejected.
    pub fn has_fault(&self) -> bool {
        self.attention.iter().any(|attention| attention.kind.is_fault())
    }
}

impl Member {
    /// An instance that listens on no port is not meant to answer.
    fn silence(&self) -> Option<Attention> {
        (!self.reachable && self.status.url.is_some()).then(|| {
            let (mut attention, name) = (Attention::default(), &self.status.instance);
            (attention.kind, attention.instance) = (AttentionKind::Stuck, name.clone());
            attention.message = format!("instance `{name}` does not answer");
            attention
        })
    }
}

/// The tasks of a removed topology stay parked for a while, and one instance cannot tell that from a file that is only
/// missing there.
fn mark_removed(instances: &mut [Member]) {
    if instances.iter().any(|member| !member.reachable) {
        return;
    }
    let all = instances.iter().flat_map(|member| &member.status.topologies);
    let defined = all.filter(|topology| topology.revision.is_some()).map(|topology| topology.name.clone());
    let defined: std::collections::BTreeSet<_> = defined.collect();
    for topology in instances.iter_mut().flat_map(|member| &mut member.status.topologies) {
        if topology.state == TopologyState::Parked && !defined.contains(&topology.name) {
            (topology.state, topology.reason, topology.attention) = (TopologyState::Removed, None, None);
        }
    }
}

/// Each of `parts` is the topology on one instance, with that instance's share of the workers.
fn summary(parts: &[(&TopologyStatus, f64)]) -> Option<TopologySummary> {
    let all = || parts.iter().map(|(topology, _)| *topology);
    let judged = all().filter_map(|it| Some((it.attention.as_ref()?, it.measures.lag_seconds)));
    let attention = judged.min_by(|a, b| a.0.kind.cmp(&b.0.kind).then(b.1.total_cmp(&a.1)));
    // The error is shown beside the attention, so it should be of the same instance.
    let is_named = |it: &TopologyStatus| it.attention.as_ref() == attention.map(|(attention, _)| attention);
    let rank =
        |it: &&TopologyStatus| (STATES.iter().position(|state| *state == it.state), !is_named(it), it.reason.is_none());
    let worst = all().min_by_key(rank)?;
    let mut measures = Measures::default();
    parts.iter().for_each(|(topology, weight)| measures.add(&topology.measures, *weight));
    Some(TopologySummary {
        name: worst.name.clone(),
        state: worst.state,
        paused: all().any(|topology| topology.paused),
        attention: attention.map(|(attention, _)| attention.clone()),
        error: worst.error.clone(),
        reason: worst.reason.clone(),
        measures,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn member(name: &str, workers: u16, mut topology: Value) -> Member {
        topology["name"] = "t".into();
        from_value(json!({"instance": name, "reachable": true, "workers": workers, "topologies": [topology]})).unwrap()
    }

    #[test]
    fn measures_are_summed_and_the_worst_instance_is_named() {
        let part = |lag: u64, share: f64| json!({"state": "running", "revision": "1", "lag": lag, "measures": {"lag_seconds": lag, "worker_share": share}});
        let cluster = Cluster::of(vec![member("a", 1, part(20, 1.0)), member("b", 3, part(50, 0.0))]);
        let Measures { lag, lag_seconds, worker_share, .. } = cluster.topologies[0].measures;
        assert_eq!((lag, lag_seconds, worker_share), (70, 50.0, 0.25));
        let [attention] = &cluster.attention[..] else { panic!("{cluster:?}") };
        assert_eq!((attention.kind, &*attention.instance, cluster.has_fault()), (AttentionKind::Lagging, "b", false));
    }

    #[test]
    fn the_error_is_of_the_instance_that_the_attention_names() {
        let part = |error: &str, lag: u64| json!({"state": "failed", "revision": "1", "error": error, "measures": {"lag_seconds": lag}});
        let cluster = Cluster::of(vec![member("a", 1, part("of a", 1)), member("b", 1, part("of b", 2))]);
        assert_eq!((&*cluster.attention[0].instance, cluster.topologies[0].error.as_deref()), ("b", Some("of b")));
    }

    #[test]
    fn a_topology_is_removed_only_if_no_instance_can_have_its_file() {
        let state = |other: Member| {
            let cluster = Cluster::of(vec![member("a", 1, json!({"state": "parked"})), other]);
            (cluster.topologies[0].state, cluster.has_fault())
        };
        let silent = from_value(json!({"instance": "b", "reachable": false, "url": "http://b"})).unwrap();
        assert_eq!(state(member("b", 1, json!({"state": "parked"}))), (TopologyState::Removed, false));
        assert_eq!(state(member("b", 1, json!({"state": "running", "revision": "1"}))), (TopologyState::Parked, false));
        assert_eq!(state(silent), (TopologyState::Parked, true));
    }
}
