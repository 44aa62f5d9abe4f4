//! What must hold of the shop's outputs and internal topics.

use super::*;
use anabranch::OutputRecord;
use anabranch_engine::in_memory::InMemoryTopology;
use anabranch_types::InternalTopics;

/// The rows that exist, by key.
pub type Table = BTreeMap<String, Value>;
/// The records of each topic, by partition.
pub type Outputs = BTreeMap<String, Vec<Vec<OutputRecord>>>;

pub fn key_of(record: &OutputRecord) -> String {
    String::from_utf8_lossy(record.key.as_deref().unwrap_or_default()).into_owned()
}

/// Null for a tombstone.
pub fn value_of(record: &OutputRecord) -> Value {
    record.value.as_ref().map_or(Value::Null, |bytes| serde_json::from_slice(bytes).unwrap())
}

pub fn table_of<'a>(records: impl IntoIterator<Item = &'a OutputRecord>) -> Table {
    let mut table = Table::from_iter(records.into_iter().map(|record| (key_of(record), value_of(record))));
    table.retain(|_, row| !row.is_null());
    table
}

/// The topics that `file` writes, each with whether it gets rows.
fn output_topics(file: &Topology) -> BTreeMap<String, bool> {
    let outputs = file.plan().layout().stages.keys().flat_map(|stage| file.plan().outputs(stage));
    outputs.map(|output| (output.topic.to_string(), output.rows)).collect()
}

pub fn row_topics(file: &Topology) -> Vec<String> {
    output_topics(file).into_iter().filter_map(|(topic, is_rows)| is_rows.then_some(topic)).collect()
}

fn differing_keys<'a>(one: &'a Table, other: &'a Table) -> BTreeSet<&'a String> {
    one.keys().chain(other.keys()).filter(|key| one.get(*key) != other.get(*key)).collect()
}

#[track_caller]
pub fn assert_same_rows(what: &str, found: &Table, expected: &Table) {
    let show = |table: &Table, key| table.get(key).map_or("no row".to_owned(), Value::to_string);
    let describe = |key| format!("  {key}: {}, and should be {}", show(found, key), show(expected, key));
    let wrong = Vec::from_iter(differing_keys(found, expected).into_iter().map(describe));
    assert!(wrong.is_empty(), "{what} has {} wrong rows of {}:\n{}", wrong.len(), expected.len(), wrong.join("\n"));
}

impl Shop<'_> {
    /// All that `file` writes to `topic` when it runs from nothing over all input so far.
    pub fn fresh_run(&self, file: &Topology, topic: &str) -> Vec<OutputRecord> {
        self.fresh_outputs(file).into_iter().filter(|record| record.topic == topic).collect()
    }

    fn fresh_outputs(&self, file: &Topology) -> Vec<OutputRecord> {
        let mut run = InMemoryTopology::start(file.plan(), |_| PARTITIONS, true, self.clock.now()).unwrap();
        for (partition, record) in &self.input {
            run.produce(partition, [record]).unwrap();
        }
        run.settle().unwrap();
        run.output
    }

    pub async fn table(&self, topic: &str) -> Table {
        table_of(&self.records(topic).await.concat())
    }

    pub async fn outputs(&self, file: &Topology) -> Outputs {
        let mut outputs = Outputs::new();
        for topic in output_topics(file).into_keys() {
            let records = self.records(&topic).await;
            outputs.insert(topic, records);
        }
        outputs
    }

    /// The records of `topic` that came after `before` was read.
    pub async fn written_since(&self, before: &Outputs, topic: &str) -> Vec<OutputRecord> {
        let had = |partition: usize| before.get(topic).and_then(|topic| topic.get(partition)).map_or(0, Vec::len);
        let partitions = self.records(topic).await.into_iter().enumerate();
        partitions.flat_map(|(partition, records)| records.into_iter().skip(had(partition))).collect()
    }

    /// B1: every output of rows is what a fresh run of `file` gives.
    pub async fn assert_fresh(&self, file: &Topology) {
        let fresh = self.fresh_outputs(file);
        for topic in row_topics(file) {
            let expected = table_of(fresh.iter().filter(|record| record.topic == topic));
            assert_same_rows(&format!("`{topic}`"), &self.table(&topic).await, &expected);
        }
    }

    /// B6: with no input since `before`, each row that differs was written once, and nothing else was. Returns how many
    /// rows that is.
    pub async fn assert_only_the_difference(&self, before: &Outputs, file: &Topology) -> usize {
        let mut rows = 0;
        for (topic, is_rows) in output_topics(file) {
            let mut written = Vec::from_iter(self.written_since(before, &topic).await.iter().map(key_of));
            written.sort();
            if is_rows {
                let old = table_of(before.get(&topic).into_iter().flatten().flatten());
                let new = self.table(&topic).await;
                let differing = Vec::from_iter(differing_keys(&old, &new).into_iter().cloned());
                assert_eq!(written, differing, "the keys written to `{topic}`, and the keys whose rows differ");
                rows += written.len();
            } else if topic != "finals" {
                // A new window may close results that the old one had not covered.
                assert_eq!(written, [""; 0], "events were written to `{topic}` with no input");
            }
        }
        rows
    }

    /// B5: each order was copied exactly once.
    pub async fn assert_copied_once(&self) {
        let copies = self.read("copies").await.concat();
        assert_each_once("`copies`", copies.iter().map(|(_, copy)| copy["n"].as_u64().unwrap()), 0..self.orders);
    }

    /// B9: the log and the disks have only what `file` needs, and what is kept for removed steps.
    pub async fn assert_nothing_left_over(&mut self, file: &Topology) {
        // Topics are deleted in the background, and the disks are swept every five seconds.
        let end = Instant::now() + Duration::from_secs(15);
        loop {
            let left = self.left_over(file).await;
            if left.is_empty() {
                return;
            }
            assert!(Instant::now() < end, "left over: {left:#?}");
            self.watch(Duration::from_secs(1)).await;
        }
    }

    async fn left_over(&self, file: &Topology) -> Vec<String> {
        let (layout, internal) = (file.plan().layout(), InternalTopics::of(&Name::new("app")));
        let (topics, mut left) = (self.topics().await, Vec::new());

        // Each step and repartition has one topic, of whichever build.
        let entry = self.entry().unwrap();
        let changelogs = layout.steps().chain(entry.retained_state.keys()).map(|step| format!("{step}.changelog"));
        let mut needed =
            BTreeSet::from_iter(changelogs.chain(layout.repartitions().map(|id| format!("{id}.repartition"))));
        for topic in &topics {
            let Some((_, role)) = topic.strip_prefix("app.").and_then(|rest| rest.split_once('.')) else { continue };
            if !needed.remove(role.rsplit_once("-b").map_or(role, |(role, _)| role)) {
                left.push(format!("the topic {topic}"));
            }
        }

        let progress = self.records("app.progress").await.concat();
        let progress = BTreeMap::from_iter(progress.iter().map(|record| (key_of(record), record.value.is_some())));
        for (key, _) in progress.iter().filter(|(_, exists)| **exists) {
            let [owner, topic, _] = key.split('/').collect::<Vec<_>>()[..] else { panic!("the progress key {key}") };
            let topic = topic.rsplit(':').next().unwrap();
            let is_for_removed_step = entry.retained_at.values().any(|retained| retained.build.as_str() == owner);
            if owner != self.name.as_str() && !is_for_removed_step || !topics.iter().any(|existing| existing == topic) {
                left.push(format!("the progress {key}"));
            }
        }

        for host in self.running() {
            for (build, step, partition) in self.hosts[host].store.stored_states() {
                if !topics.contains(&internal.changelog(&build, &step).to_string()) {
                    left.push(format!("the state {build}/{step}/{partition} on {host}"));
                }
            }
        }
        left
    }

    /// How most scenarios end: the outputs are right, they stay right with more input, and nothing is left over.
    pub async fn assert_ends_at(&mut self, file: &Topology) {
        self.assert_fresh(file).await;
        self.trade(30).await;
        self.finish(file).await;
        self.assert_fresh(file).await;
        self.assert_copied_once().await;
        self.assert_nothing_left_over(file).await;
    }
}

/// Checks that `found` has each of the `expected` orders as often as it is listed, and no other.
#[track_caller]
pub fn assert_each_once(what: &str, found: impl Iterator<Item = u64>, expected: impl Iterator<Item = u64>) {
    let mut surplus = BTreeMap::<u64, i32>::new();
    expected.for_each(|n| *surplus.entry(n).or_default() -= 1);
    found.for_each(|n| *surplus.entry(n).or_default() += 1);
    let orders = |sign: i32| Vec::from_iter(surplus.iter().filter(|(_, by)| **by * sign > 0).map(|(n, _)| n));
    let (lost, doubled) = (orders(-1), orders(1));
    assert!(lost.is_empty() && doubled.is_empty(), "{what} lacks the orders {lost:?}, and has too many of {doubled:?}");
}
