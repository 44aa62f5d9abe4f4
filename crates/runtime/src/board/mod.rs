//! What an instance knows, what it was granted and what its workers hold, and the rules that connect the three.
//!
//! The board does no I/O. Its rules look at how things stand and never at what just happened, so the order in which a
//! definition, an assignment and a closing task arrive cannot matter.
//!
//! Each worker has a [`Desk`]. The leader's answer puts a [`Grant`] there for each task. A grant whose definition is
//! here becomes an [`Order`], and any other is parked. An ordered task is [`Live`] until its worker releases it, and no
//! other worker here is ordered to open it meanwhile. One member, the *speaker*, reports for the whole process.

mod definitions;
mod input_lag;
mod lag;
mod orders;
mod rejoin;
mod report;
mod rounds;
mod stuck;
mod tenure;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;

pub use definitions::{Amendment, Arrival};
pub use input_lag::{Reader, Span, Watched};
pub use orders::{Grant, Halt, Order, TaskView};
pub use rejoin::Rejoin;
pub use tenure::Tenure;

use super::{Config, EventKind, Journal};
use anabranch_coordination::{Entry, Request, TaskKey, TopologyIndex};
use anabranch_engine::plan::Plan;
use anabranch_log::Membership;
use anabranch_types::{LayoutId, Name};
use definitions::Known;
use orders::Live;
use report::Sent;

pub struct Board {
    config: Arc<Config>,
    journal: Arc<Journal>,
    known: BTreeMap<Name, Known>,
    /// Definitions that were replaced or removed, while the cluster may still need them to drain with.
    retired: BTreeMap<Name, Vec<Arc<Plan>>>,
    /// The catalog as of the speaker's last assignment.
    entries: BTreeMap<Name, Arc<Entry>>,
    /// How many copies of each layout's tasks that catalog means this process to have.
    expected: BTreeMap<LayoutId, usize>,
    parked_since: BTreeMap<TopologyIndex, Instant>,
    /// The inputs as the log last showed them.
    measured: BTreeMap<Reader, Vec<Span>>,
    /// Not answered yet.
    requests: Vec<Request>,
    desks: Vec<Desk>,
    /// Tells each worker that its orders may have changed.
    bells: Arc<[Notify]>,
    /// The source of report serials and request ids.
    counter: u64,
    rebalances_requested: u64,
    life: Life,
    /// Why it stopped without being asked to.
    ousted: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Life {
    Working,
    WindingDown,
    Leaving,
}

/// One worker, and its member of the group.
#[derive(Default)]
struct Desk {
    tenure: Tenure,
    /// Of the last join. It fences commits from then on, since every task here was reported as held.
    membership: Option<Membership>,
    /// Of the last join, in any tenure.
    generation: Option<i32>,
    /// Counts its joins and its syncs.
    group_replies: u64,
    /// The generation of the last assignment.
    synced: i32,
    /// The report that has not been answered. With none, the member is between rebalances.
    sent: Option<Sent>,
    /// In this tenure.
    has_been_answered: bool,
    /// It led the last round that it joined.
    has_led: bool,
    /// Its worker does not answer, and its member has left the group.
    is_stuck: bool,
    must_rejoin: bool,
    /// These three are from the last assignment.
    rejoin_once_released: bool,
    acceptable_lag: u64,
    assigned: BTreeMap<TaskKey, Arc<Grant>>,
    /// What the worker has open, which it alone changes.
    live: BTreeMap<TaskKey, Live>,
}

/// The board behind its lock, with a way to wait for it to change.
pub struct SharedBoard {
    board: Mutex<Board>,
    changed: Notify,
    bells: Arc<[Notify]>,
}

impl SharedBoard {
    pub(super) fn new(config: &Arc<Config>, journal: &Arc<Journal>) -> Self {
        let bells: Arc<[Notify]> = (0..config.workers).map(|_| Notify::new()).collect();
        let board = Board {
            config: config.clone(),
            journal: journal.clone(),
            known: BTreeMap::new(),
            retired: BTreeMap::new(),
            entries: BTreeMap::new(),
            expected: BTreeMap::new(),
            parked_since: BTreeMap::new(),
            measured: BTreeMap::new(),
            requests: Vec::new(),
            desks: (0..config.workers).map(|_| Desk::default()).collect(),
            bells: bells.clone(),
            counter: config.boot,
            rebalances_requested: 0,
            life: Life::Working,
            ousted: None,
        };
        Self { board: Mutex::new(board), changed: Notify::new(), bells }
    }

    /// For reading, and for changes that nobody waits for.
    pub fn lock(&self) -> MutexGuard<'_, Board> {
        self.board.lock()
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Board) -> T) -> T {
        let result = change(&mut self.board.lock());
        self.changed.notify_waiters();
        result
    }

    /// Waits until `condition` gives something. Cancel-safe.
    pub async fn until<T>(&self, mut condition: impl FnMut(&Board) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = condition(&self.board.lock()) {
                return found;
            }
            changed.await;
        }
    }

    /// Waits until `worker` should look at its orders again. Cancel-safe.
    pub(super) async fn bell(&self, worker: u16) {
        self.bells[usize::from(worker)].notified().await;
    }
}

impl Board {
    /// Tells the workers to commit and close every task.
    pub(super) fn wind_down(&mut self) {
        self.life = self.life.max(Life::WindingDown);
        self.ring();
    }

    pub(super) fn is_vacant(&self) -> bool {
        self.desks.iter().all(|desk| desk.live.is_empty())
    }

    /// Tells the members to leave, and the workers to drop what they could not close.
    pub(super) fn leave(&mut self) {
        self.life = Life::Leaving;
        (0..self.config.workers).for_each(|worker| self.desk_mut(worker).end_tenure());
        self.ring();
    }

    /// Stops for good, since another process has taken this one's place in the group.
    pub(super) fn give_way(&mut self) {
        let message = format!(
            "another process has joined as instance `{}`, so this one stops; give each its own `--instance-id`",
            self.config.instance_id.as_deref().unwrap_or_default()
        );
        if self.ousted.replace(message.clone()).is_none() {
            self.journal.tell(EventKind::Replaced, None, message);
        }
        self.leave();
    }

    pub fn ousted(&self) -> Option<&str> {
        self.ousted.as_deref()
    }

    pub fn is_leaving(&self) -> bool {
        self.life == Life::Leaving
    }

    fn ring(&self) {
        self.bells.iter().for_each(Notify::notify_one);
    }

    fn desk(&self, worker: u16) -> &Desk {
        &self.desks[usize::from(worker)]
    }

    fn desk_mut(&mut self, worker: u16) -> &mut Desk {
        &mut self.desks[usize::from(worker)]
    }

    fn next_id(&mut self) -> u64 {
        self.counter = self.counter.wrapping_add(1);
        self.counter
    }

    fn grants(&self) -> impl Iterator<Item = (TaskKey, &Grant)> {
        self.desks.iter().flat_map(|desk| &desk.assigned).map(|(task, grant)| (*task, &**grant))
    }

    /// The topologies whose tasks have been parked for the park timeout.
    fn overdue(&self, now: Instant) -> BTreeSet<TopologyIndex> {
        let is_overdue = |since: Instant| since + self.config.park_timeout <= now;
        self.parked_since.iter().filter(|(_, since)| is_overdue(**since)).map(|(topology, _)| *topology).collect()
    }
}

/// The part of `tasks` that belongs to one topology.
fn of_topology<T>(tasks: &BTreeMap<TaskKey, T>, topology: TopologyIndex) -> impl Iterator<Item = (&TaskKey, &T)> {
    let first = TaskKey { topology, stage: 0, partition: 0 };
    tasks.range(first..).take_while(move |(task, _)| task.topology == topology)
}
