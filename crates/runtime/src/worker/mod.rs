//! A worker: one thread's loop over the tasks that it owns.
//!
//! Each task that has work gets a bounded slice in turn. What the tasks have done is sealed into an epoch as soon as
//! the last one has ended, except that a task with a backlog lets its share grow first. A task is released only when
//! every epoch that holds it has ended, and nothing uncommitted outlives a lost tenure.

mod agenda;
mod backlog;
mod budget;
mod commit;
mod context;
mod errands;
mod intake;
mod jobs;
mod opening;
mod restore;
mod run;
mod schemas;
mod slot;
mod snapshots;
mod view;
mod vigil;

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;

use tokio::time::Instant;

use super::Node;
use super::board::Tenure;
use agenda::Agenda;
use anabranch_coordination::TaskKey;
use anabranch_engine::state::Store;
use anabranch_engine::task::Failure;
use budget::Budget;
use commit::{Committer, Ended};
use context::Context;
use intake::Intake;
use jobs::{Done, Jobs};
use slot::{Phase, Slot};

/// How many woken tasks work before the worker looks up again.
const TURNS_AT_ONCE: usize = 32;

pub struct Worker {
    node: Arc<Node>,
    number: u16,
    tenure: Tenure,
    store: Store,
    slots: BTreeMap<TaskKey, Slot>,
    agenda: Agenda,
    jobs: Jobs,
    intake: Intake,
    committer: Committer,
    budget: Budget,
    /// Tasks whose status has to be shown anew.
    stale: BTreeSet<TaskKey>,
    /// Tasks that are closed, which the board has yet to hear.
    released: Vec<TaskKey>,
    has_final_orders: bool,
}

impl Worker {
    pub fn new(node: Arc<Node>, number: u16) -> Self {
        let budget = Budget::of(&node.config);
        Self {
            committer: Committer::start(node.clone(), number),
            budget,
            intake: Intake::new(budget.input_bytes),
            store: node.pulse(number).store(),
            node,
            number,
            tenure: Tenure::default(),
            slots: BTreeMap::new(),
            agenda: Agenda::default(),
            jobs: Jobs::default(),
            stale: BTreeSet::new(),
            released: Vec::new(),
            has_final_orders: false,
        }
    }

    /// Ends when the instance has wound down.
    pub async fn run(mut self) {
        let mut timer = pin!(tokio::time::sleep_until(Instant::now()));
        while !(self.has_final_orders && self.slots.is_empty()) {
            let wake_at = self.agenda.next_timer();
            if let Some(at) = wake_at.filter(|at| *at != timer.deadline()) {
                timer.as_mut().reset(at);
            }
            let is_busy = self.may_work() || self.may_seal();
            tokio::select! {
                biased;
                () = self.node.board.bell(self.number) => self.follow_orders(),
                () = self.node.pulse(self.number).answer() => {}
                ended = self.committer.ended() => self.end_epoch(ended),
                (task, done) = self.jobs.next() => {
                    // A slice of a restore is as much work as any other, and many could follow one another.
                    let is_slice = matches!(done, Done::Followed(..));
                    self.with_slot(task, |slot, cx| slot.handle(done, cx));
                    if is_slice {
                        self.take_turns().await;
                    }
                }
                () = &mut timer, if wake_at.is_some() => {
                    self.agenda.expired(Instant::now()).into_iter().for_each(|task| self.with_slot(task, |_, _| {}));
                }
                () = std::future::ready(()), if is_busy => self.take_turns().await,
                () = self.node.errands[usize::from(self.number)].arrived() => tokio::task::coop::consume_budget().await,
            }
            self.share_memory();
            self.run_errands();
            self.report();
        }
    }

    fn share_memory(&mut self) {
        if self.budget.needs_sharing(self.agenda.state_bytes()) {
            self.budget.share(self.slots.values().flat_map(Slot::state_bytes).collect());
            for (task, slot) in &mut self.slots {
                slot.set_cache_bytes(self.budget.cache_bytes);
                self.agenda.note_state_bytes(*task, slot.state_bytes().sum());
            }
            self.budget.shared(self.agenda.state_bytes());
        }
    }

    async fn take_turns(&mut self) {
        self.work();
        self.seal();
        self.report();
        // The runtime stops answering a future that never yields.
        tokio::task::yield_now().await;
    }

    fn follow_orders(&mut self) {
        // Before the orders, so that a handle that works never meets the tasks of a tenure that was cut short.
        self.store = self.node.pulse(self.number).store();
        let mut orders = self.node.board.update(|board| board.orders(self.number));
        self.has_final_orders = orders.are_final;
        if std::mem::replace(&mut self.tenure, orders.tenure) != orders.tenure {
            // The board has let go of them already. Dropped as they are, they write nothing more to the disk.
            self.slots.clear();
            (self.agenda, self.stale) = Default::default();
        }
        let held: Vec<_> = self.slots.keys().map(|task| (*task, orders.tasks.remove(task))).collect();
        let new: Vec<_> = orders.tasks.keys().copied().collect();
        self.slots.extend(orders.tasks.into_iter().map(|(task, order)| (task, Slot::new(order))));

        for (task, order) in held {
            if order.as_ref().is_none_or(|order| self.slots.get(&task).is_some_and(|slot| slot.order != *order)) {
                self.with_slot(task, |slot, cx| slot.obey(order, cx));
            }
        }
        new.into_iter().for_each(|task| self.with_slot(task, |_, _| {}));
    }

    fn is_full(&self) -> bool {
        self.agenda.unsealed_bytes() >= self.budget.epoch_bytes
    }

    fn may_work(&self) -> bool {
        self.agenda.has_work() && !self.is_full()
    }

    fn may_seal(&self) -> bool {
        self.committer.is_idle() && (self.agenda.has_due() || self.is_full())
    }

    fn work(&mut self) {
        if self.may_work() {
            for task in self.agenda.take_turns(TURNS_AT_ONCE) {
                // One slice can fill the epoch. The tasks that are passed over are queued again.
                let may_work = !self.is_full();
                self.with_slot(task, |slot, cx| {
                    if may_work {
                        slot.work(cx.now);
                    }
                });
                self.run_errands();
            }
        }
    }

    fn seal(&mut self) {
        if !self.may_seal() {
            return;
        }
        let mut parts = Vec::new();
        for task in self.agenda.to_seal(self.is_full()) {
            self.with_slot(task, |slot, cx| parts.extend(slot.seal(cx)));
        }
        if !parts.is_empty() {
            self.committer.commit(self.tenure, parts);
        }
    }

    fn end_epoch(&mut self, Ended { tenure, committed, ends, refused, pace }: Ended) {
        if let Some((bytes, took)) = pace {
            self.budget.note_commit(bytes, took, self.node.config.session_timeout);
        }
        // The tasks of another tenure are gone, and those here now may have the same keys.
        if tenure != self.tenure || tenure != self.node.board.lock().tenure(self.number) {
            return;
        }
        for part in committed {
            self.with_slot(part.task, |slot, cx| slot.committed(part, &ends, cx));
        }
        for (task, error) in refused {
            self.with_slot(task, |slot, cx| {
                slot.is_in_flight = false;
                slot.fail(Failure::new(error), cx);
            });
        }
    }

    /// Changes one slot, and then sees to whatever it needs.
    fn with_slot(&mut self, task: TaskKey, change: impl FnOnce(&mut Slot, &mut Context<'_>)) {
        let Some(slot) = self.slots.get_mut(&task) else { return };
        let Budget { fetch_bytes, cache_bytes, .. } = self.budget;
        let stride = self.budget.stride(self.node.company.has_live_beside(&slot.order.grant.id.topology));
        let (node, store, jobs, intake) = (&self.node, &self.store, &mut self.jobs, &self.intake);
        let mut cx =
            Context { node, store, jobs, intake, task, now: node.clock.now(), fetch_bytes, cache_bytes, stride };
        change(slot, &mut cx);
        let needs = slot.drive(&mut cx);
        // A task in the middle of its work is shown when it seals.
        if !(needs.work && needs.unsealed_bytes > 0 && matches!(slot.phase, Phase::Running(_))) {
            self.stale.insert(task);
        }
        self.agenda.set(task, needs);
        self.agenda.note_state_bytes(task, slot.state_bytes().sum());
        if needs.release {
            self.slots.remove(&task).into_iter().for_each(Slot::close);
            self.agenda.remove(task);
            self.released.push(task);
        }
    }

    fn report(&mut self) {
        if self.stale.is_empty() {
            return;
        }
        let acceptable_lag = self.node.config.warming.acceptable_lag;
        let view = |task| Some((task, self.slots.get(&task)?.view(acceptable_lag)));
        let views: Vec<_> = std::mem::take(&mut self.stale).into_iter().filter_map(view).collect();
        let mut board = self.node.board.lock();
        let is_news = views.into_iter().fold(false, |any, (task, view)| board.observe(self.number, task, view) || any);
        drop(board);
        if !self.released.is_empty() {
            self.node.board.update(|board| board.release(self.number, &std::mem::take(&mut self.released)));
        } else if is_news {
            self.node.board.update(|_| {});
        }
    }
}
