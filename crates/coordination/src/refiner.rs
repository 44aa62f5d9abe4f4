//! Holds a stateful task, or its standby, back from its target until the state there is warm.

use std::collections::BTreeSet;

use super::assignor::Placing;
use super::group::{Group, Holding};
use super::reconciler::Wish;
use super::{Entry, Hold, Place, Role, Seat, TaskKey, Warming};

/// A copy that needs a warm-up slot. Actives go before standbys, and of each those under way go first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Move {
    is_of_standby: bool,
    is_new: bool,
    /// The place of its task among the wishes.
    wish: usize,
    seat: Seat,
    has_failed: bool,
}

/// Where each task should be for now. When every task is at its target, that is the target.
pub fn refine(placings: &mut [Placing<'_>], group: &Group<'_>, warming: Warming) -> Vec<Wish> {
    let (mut wishes, mut moves) = (Vec::new(), Vec::new());
    for Placing { entry, layout, .. } in placings {
        let is_stateful: Vec<_> = layout.stages.values().map(|stage| !stage.state.is_empty()).collect();
        let first = wishes.len();
        for (task, place) in entry.places() {
            let case = Case { entry, task, place, holders: group.holders(task), group, warming };
            let may_wait = warming.max_warmups > 0 && is_stateful[task.stage as usize];
            let stand_in = may_wait.then(|| case.stand_in()).flatten();
            let mut wish = Wish { task, active: stand_in.unwrap_or(place.active), copies: Vec::new() };
            let standbys = place.standbys.iter().filter(|seat| seat.process != wish.active.process);
            wish.copies.extend(standbys.map(|seat| (*seat, Role::Standby)));
            match stand_in.map(|_| case.copy_beside(place.active)) {
                None => {}
                Some(Some(Holding { seat, hold: Hold::Standby(_), .. })) => case.borrow(&mut wish, seat),
                Some(_) => moves.push(case.move_to(place.active, wishes.len())),
            }
            if may_wait {
                moves.extend(case.keep_standbys(&mut wish).into_iter().map(|seat| case.move_to(seat, wishes.len())));
            }
            wishes.push(wish);
        }
        for (place, wish) in entry.target.iter_mut().flatten().flatten().zip(&wishes[first..]) {
            place.is_pending = wish.active != place.active;
        }
    }
    // One that has failed goes on trying, but holds up no other. The rest wait for a slot where they are.
    moves.sort();
    let (failed, sound): (Vec<_>, Vec<_>) = moves.into_iter().partition(|to| to.has_failed);
    for Move { wish, seat, .. } in sound.into_iter().take(warming.max_warmups).chain(failed) {
        wishes[wish].copies.push((seat, Role::Warmup));
    }
    wishes
}

/// One task, with its place in the target and those who hold it now.
struct Case<'a> {
    entry: &'a Entry,
    task: TaskKey,
    place: &'a Place,
    holders: &'a [Holding],
    group: &'a Group<'a>,
    warming: Warming,
}

impl Case<'_> {
    /// The member that should run the task while its target warms up, if there is one.
    fn stand_in(&self) -> Option<Seat> {
        let target = self.group.process(self.place.active.process)?;
        let owner = self.counted().find(|holding| holding.hold.is_active() && holding.hold != Hold::Releasing);
        let copy = self.copy_beside(self.place.active);
        if copy.is_some_and(|copy| self.is_warm(&copy)) {
            return None;
        }
        if let Some(owner) = owner.filter(|owner| self.is_warm(owner)) {
            return Some(owner.seat).filter(|seat| seat.process != target.id);
        }
        // Without the definition it cannot warm up. It parks the task, as it would a new one.
        if !target.knows(self.entry) {
            return None;
        }
        // A process that had been handed the task has just restarted, or is passing it between its members.
        let has_state = owner.map_or_else(|| target.stores(self.task), |owner| owner.seat.process == target.id);
        if has_state && !self.place.is_pending {
            return None;
        }
        let is_kept = |copy: &Holding| self.place.standbys.iter().any(|seat| seat.process == copy.seat.process);
        let copies = || self.counted().filter(|holding| !holding.hold.is_active());
        if let Some(warm) = copies().filter(|copy| self.is_warm(copy)).min_by_key(is_kept) {
            return Some(warm.seat);
        }
        // A standby that does not say how far it is beats a target that is known to have nothing.
        let is_orphan = self.holders.iter().all(|holding| !holding.hold.is_active());
        let silent = copies().find(|copy| copy.hold.lag().is_none() && is_kept(copy));
        silent.filter(|_| is_orphan && !has_state && copy.is_none()).map(|copy| copy.seat)
    }

    /// The holders that count for their seats and that have the definition.
    fn counted(&self) -> impl Iterator<Item = Holding> {
        self.holders.iter().copied().filter(|holding| {
            self.group.member(holding.seat).is_some_and(|(member, _)| member == holding.member)
                && self.group.process(holding.seat.process).is_some_and(|process| process.knows(self.entry))
        })
    }

    /// The passive copy in the process of `seat`.
    fn copy_beside(&self, seat: Seat) -> Option<Holding> {
        self.counted().find(|holding| !holding.hold.is_active() && holding.seat.process == seat.process)
    }

    fn move_to(&self, seat: Seat, wish: usize) -> Move {
        let copy = self.copy_beside(seat);
        Move {
            is_of_standby: seat != self.place.active,
            is_new: copy.is_none(),
            wish,
            seat: copy.map_or(seat, |copy| copy.seat),
            has_failed: copy.is_some_and(|copy| copy.hold == Hold::FailedWarmup),
        }
    }

    /// Keeps a holder that the target drops in the place of each standby that is cold. Returns the seats of those.
    fn keep_standbys(&self, wish: &mut Wish) -> Vec<Seat> {
        let is_warmup = |holding: &Holding| matches!(holding.hold, Hold::Warmup(_) | Hold::FailedWarmup);
        let is_dropped = |holding: &Holding| {
            self.place.seats().chain([wish.active]).all(|seat| seat.process != holding.seat.process)
        };
        let mut dropped: Vec<_> = self.counted().filter(|holding| is_dropped(holding) && !is_warmup(holding)).collect();
        dropped.sort_by_key(|holding| (holding.hold.is_active(), holding.hold.lag().unwrap_or(u64::MAX)));
        let mut seen = BTreeSet::new();
        dropped.retain(|holding| seen.insert(holding.seat.process));

        let is_cold = |seat: Seat| {
            let mut there = self.holders.iter().filter(|holding| holding.seat.process == seat.process);
            there.all(|holding| is_warmup(holding) && !self.is_warm(holding))
        };
        let cold = wish.copies.iter_mut().filter(|(seat, role)| *role == Role::Standby && is_cold(*seat));
        dropped.into_iter().zip(cold).map(|(holding, (seat, _))| std::mem::replace(seat, holding.seat)).collect()
    }

    fn is_warm(&self, holding: &Holding) -> bool {
        holding.hold.lag().is_some_and(|lag| lag <= self.warming.acceptable_lag)
    }

    /// Lets the target's own standby do the warming. It stands for one of the target's standbys meanwhile.
    fn borrow(&self, wish: &mut Wish, seat: Seat) {
        if wish.copies.len() >= self.place.standbys.len().max(1) {
            let has_copy = |at: &usize| self.holders.iter().any(|holding| holding.seat == wish.copies[*at].0);
            let spare = (0..wish.copies.len()).min_by_key(has_copy);
            spare.map(|spare| wish.copies.remove(spare));
        }
        wish.copies.push((seat, Role::Heir));
    }
}
