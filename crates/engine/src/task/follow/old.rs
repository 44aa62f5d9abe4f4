//! What a candidate or witness takes from the committed progress of the version that it follows.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_types::{CatchUp, Millis, Name, Offset, OpenWork, Partition, Progress, digest_of};

/// The old version's progress, by source partition and by step.
pub struct OldProgress {
    /// Identifies all of the following but `failed`. Tasks with the same round follow the same progress.
    pub round: u64,
    /// For each source partition: the next offset, and the ranges that were skipped.
    pub sources: BTreeMap<Partition, (Offset, Vec<(Offset, Offset)>)>,
    /// The source partitions that cannot catch up for the switch, because their tasks have failed.
    pub failed: BTreeSet<Partition>,
    /// The highest watermark of any source partition.
    pub newest: Millis,
    /// By step and then by task. A task whose step has no watermark yet is left out.
    watermarks: BTreeMap<Name, BTreeMap<u32, Millis>>,
    open: BTreeMap<Name, BTreeMap<u32, OpenWork>>,
}

/// Where the old version stands at one step, in one task or in the task that is furthest behind.
#[derive(Clone, Copy)]
pub struct OldStep {
    pub watermark: Millis,
    /// [`OpenWork::from`], if every task has reported it.
    pub open_from: Option<Millis>,
    pub first_waiting: Option<Millis>,
}

impl OldProgress {
    pub fn of(progress: &BTreeMap<Partition, Progress>) -> Self {
        let mut watermarks = BTreeMap::<_, BTreeMap<_, _>>::new();
        let (mut sources, mut open, mut newest) = (BTreeMap::new(), BTreeMap::<_, BTreeMap<_, _>>::new(), Millis::MIN);
        for (partition, progress) in progress {
            // Only a repartition topic has upstream tasks.
            if progress.upstream.is_empty() {
                sources.insert(partition.clone(), (progress.next, progress.skipped.clone()));
                newest = newest.max(progress.watermark.unwrap_or(Millis::MIN));
            }
            // An input that was its task's first under an earlier layout may have older watermarks.
            for (step, time) in &progress.steps {
                let known = watermarks.entry(step.clone()).or_default().entry(partition.index).or_insert(*time);
                *known = (*known).max(*time);
            }
            for work in &progress.open {
                open.entry(work.step.clone()).or_default().insert(partition.index, work.clone());
            }
        }
        let offsets = Vec::from_iter(sources.iter().map(|(at, read)| (at.topic.as_str(), at.index, read)));
        let failed =
            progress.iter().filter(|(at, it)| sources.contains_key(*at) && it.catch_up == Some(CatchUp::Failed));
        let failed = failed.map(|(partition, _)| partition.clone()).collect();
        Self { round: digest_of(&(offsets, &watermarks, &open)), sources, failed, newest, watermarks, open }
    }

    pub fn has_watermark(&self, step: &Name, task: u32) -> bool {
        self.watermarks.get(step).is_some_and(|tasks| tasks.contains_key(&task))
    }

    pub fn first_waiting(&self, step: &Name, task: u32) -> Option<Millis> {
        self.open.get(step)?.get(&task)?.first_waiting
    }

    /// The state of `step` in `task`, or with None the least advanced among its tasks.
    pub fn step(&self, step: &Name, task: Option<u32>) -> OldStep {
        let is_meant = |at: &u32| task.is_none_or(|task| task == *at);
        let watermarks = || self.watermarks.get(step).into_iter().flatten().filter(|(at, _)| is_meant(at));
        let open = self.open.get(step);
        OldStep {
            watermark: watermarks().map(|(_, time)| *time).min().unwrap_or(Millis::MIN),
            open_from: watermarks().map(|(at, _)| Some(open?.get(at)?.from)).min().flatten(),
            first_waiting: open
                .into_iter()
                .flatten()
                .filter(|(at, _)| is_meant(at))
                .filter_map(|(_, work)| work.first_waiting)
                .min(),
        }
    }
}
