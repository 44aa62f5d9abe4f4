//! Watches the repartition topics that an edit drops, until they are empty.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::unread::Unread;
use super::{Board, EventKind, Node};
use crate::cluster::{Catalog, Drain, Entry};
use crate::model::{Name, Partition};

const LOOK_EVERY: Duration = Duration::from_millis(50);
const LOOK_WHEN_STALLED_EVERY: Duration = Duration::from_secs(2);

/// For each topology that is draining, what was last seen of it and since when. Only the leader looks.
#[derive(Default)]
pub struct Drains(Mutex<BTreeMap<Name, (Option<Unread>, Instant)>>);

impl Drains {
    /// The topologies whose drain has ended, one way or the other.
    pub async fn examine(&self, node: &Node) -> BTreeMap<Name, Drain> {
        let draining: BTreeMap<_, _> = node.catalog(|catalog| {
            catalog.entries().filter_map(|entry| Some((entry.name.clone(), dropped(node, catalog, entry)?))).collect()
        });
        self.0.lock().retain(|name, _| draining.contains_key(name));
        let mut ended = BTreeMap::new();
        for (name, (partitions, steps)) in draining {
            // What cannot be read is not known to be empty.
            let unread = Unread::of(node, &name, &partitions).await.ok();
            // Records that wait for any other step go on under the next layout.
            let unread = unread.map(|unread| unread.waiting_for(|step| steps.contains(step)));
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

/// The partitions that `entry` has to drain, if it has any, and the steps that must take their waiting records.
fn dropped(node: &Node, catalog: &Catalog, entry: &Entry) -> Option<(Vec<Partition>, BTreeSet<Name>)> {
    let (diff, layout) =
        (catalog.pending_diff(entry).filter(|diff| !diff.dropped.is_empty())?, catalog.layout(entry.layout)?);
    let partitions = diff.dropped.iter().flat_map(|id| {
        let topic = node.config.topics().repartition(&entry.name, id);
        let count = layout.reader_of(id).map_or(0, |stage| entry.sizing.tasks_of(stage));
        (0..count).map(move |index| Partition::new(&topic, index))
    });
    Some((partitions.collect(), diff.drained_steps))
}
