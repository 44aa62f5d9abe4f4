//! Partitions as requests and replies name them: by topic, and then by index.

use std::hash::Hash;

use foldhash::{HashMap, HashMapExt};

use anabranch_types::{Partition, Topic};

/// Groups items as requests do: by topic, in order of first appearance.
pub fn by_topic<K: Copy + Eq + Hash, T>(items: impl IntoIterator<Item = (K, T)>) -> Vec<(K, Vec<T>)> {
    let mut groups: Vec<(K, Vec<T>)> = Vec::new();
    let mut places = HashMap::new();
    for (topic, item) in items {
        let place = *places.entry(topic).or_insert(groups.len());
        if place == groups.len() {
            groups.push((topic, Vec::new()));
        }
        groups[place].1.push(item);
    }
    groups
}

/// A partition as a reply names it.
pub fn partition_named(topic: &str, index: i32) -> Partition {
    Partition { topic: Topic::new(topic), index: index as u32 }
}
