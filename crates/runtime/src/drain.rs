//! Watches the repartition topics that an edit drops, and the queues of the steps that it removes, until they are empty.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::unread::Unread;
use super::{Board, EventKind, Node};
use anabranch_coordination::{Catalog, Drain, Entry};
use anabranch_log::Result;
use anabranch_types::{Input, InternalTopics, Name, Partition};

const LOOK_EVERY: Duration = Duration::from_millis(50);
const LOOK_WHEN_STALLED_EVERY: Duration = Duration::from_secs(2);

/// For each topology that is draining, what was last seen of it and since when. Only the leader looks.
#[derive(Default)]
pub struct Drains(Mutex<BTreeMap<Name, (Option<Unread>, Instant)>>);

impl Drains {
    /// The topologies whose drain has ended, one way or the other.
    pub async fn examine(&self, node: &Node) -> BTreeMap<Name, Drain> {
        let draining: BTreeMap<_, _> = node.catalog(|catalog| {
            catalog
                .entries()
                .filter_map(|entry| Some((entry.name.clone(), Remains::of(node, catalog, entry)?)))
                .collect()
        });
        self.0.lock().retain(|name, _| draining.contains_key(name));
        let mut ended = BTreeMap::new();
        for (name, remains) in draining {
            // What cannot be read is not known to be empty.
            let unread = remains.unread(node, &name).await.ok();
            let is_empty = unread.as_ref().is_some_and(Unread::is_empty);
            let mut seen = self.0.lock();
            let (last, since) = seen.entry(name.clone()).or_insert((None, Instant::now()));
            let is_paused = node.catalog(|catalog| catalog.entry(&name).is_some_and(|entry| entry.controls.paused));
            if *last != unread || is_paused {
                (*last, *since) = (unread, Instant::now());
            }
            if is_empty {
                ended.insert(name, Drain::Empty);
            } else if since.elapsed() >= node.config.park_timeout {
                ended.insert(name, Drain::Stalled);
            }
        }
        ended
    }
}

/// Starts a round when a drain has ended, and now and then while a deletion is left over.
pub async fn watch(node: &Node) {
    let mut told = BTreeMap::new();
    loop {
        let is_needed =
            |board: &Board| board.leads() && board.is_calm() && board.entries().any(|entry| !entry.is_steady());
        node.board.until(|board| is_needed(board).then_some(())).await;
        let ended = node.drains.examine(node).await;
        let is_left_over = node.catalog(|catalog| catalog.entries().any(|entry| entry.clearing.is_some()));
        let is_stalled = ended == told && !ended.is_empty() && ended.values().all(|drain| *drain == Drain::Stalled);
        if is_left_over || !is_stalled && !ended.is_empty() {
            node.board.update(Board::call_round);
        }
        for (name, _) in
            ended.iter().filter(|(name, drain)| **drain == Drain::Stalled && told.get(*name) != Some(drain))
        {
            let message = format!(
                "nothing has drained the repartition topics that the edit of `{name}` drops; their unread records are \
                 discarded if its file says `on_state_loss: allow`"
            );
            node.journal.tell(EventKind::Failed, Some(name), message);
        }
        told = ended;
        tokio::time::sleep(if is_stalled || is_left_over { LOOK_WHEN_STALLED_EVERY } else { LOOK_EVERY }).await;
    }
}

/// What an edit has to drain.
struct Remains {
    /// Those of the repartition topics that it drops.
    partitions: Vec<Partition>,
    /// The steps that must take the records that wait for them, and the inputs whose progress counts those records.
    steps: BTreeSet<Name>,
    inputs: Vec<Partition>,
}

impl Remains {
    fn of(node: &Node, catalog: &Catalog, entry: &Entry) -> Option<Self> {
        let diff = catalog.pending_diff(entry).filter(|diff| !diff.draining_stages.is_empty())?;
        let (mut partitions, mut inputs) = (Vec::new(), Vec::new());
        for (name, stage) in
            catalog.layout(entry.layout)?.stages.iter().filter(|it| diff.draining_stages.contains(it.0))
        {
            for input in &stage.inputs {
                let (topic, is_dropped) = match input {
                    Input::Repartition(id) => {
                        (node.config.topics().repartition(&entry.name, id), diff.dropped.contains(id))
                    }
                    Input::Topic(topic) => (topic.clone(), false),
                    Input::Generator { source, .. } => (InternalTopics::generator(source), false),
                };
                let own = (0..entry.sizing.tasks_of(name)).map(|index| Partition::new(&topic, index));
                if is_dropped { &mut partitions } else { &mut inputs }.extend(own);
            }
        }
        Some(Self { partitions, steps: diff.drained_steps, inputs })
    }

    /// Records that wait for any other step go on under the next layout.
    async fn unread(&self, node: &Node, topology: &Name) -> Result<Unread> {
        let mut unread = Unread::of(node, topology, &self.partitions).await?;
        unread.add_waiting(&node.progress.read(topology, &self.inputs).await?);
        Ok(unread.waiting_for(|step| self.steps.contains(step)))
    }
}
