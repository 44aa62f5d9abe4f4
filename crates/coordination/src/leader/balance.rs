//! Distributes tasks over weighted bins, moving as few tasks as it can.
//!
//! The assignor uses this twice: over processes, weighted by their workers, and then over each process's members.

use std::cmp::Ordering;

/// A process or a member.
#[derive(Clone, Copy)]
struct Bin {
    weight: usize,
    /// The number of tasks that the bin has, over all stages.
    load: usize,
}

/// The tasks of one stage, and the bins that may have them.
pub struct StageTasks {
    /// Each task's bin. [`balance`] fills every gap.
    pub owners: Vec<Option<usize>>,
    /// One for each bin. At least one must be open.
    pub eligibility: Vec<Eligibility>,
    /// Pairs of task and bin where the task's state already is, the freshest first.
    pub stored: Vec<(usize, usize)>,
}

/// What a bin may be given of one stage.
#[derive(Clone, Copy, Default)]
pub struct Eligibility {
    /// The bin may be given tasks that have no owner.
    pub open: bool,
    /// The bin may take tasks from another bin, to even the stage out.
    pub may_take: bool,
    /// The bin wins a tie that nothing else breaks.
    pub preferred: bool,
}

/// A4: gives every task an owner and makes each stage even. With `spread`, it then evens out the bins' whole loads, as
/// far as that keeps each stage even.
pub fn balance(weights: &[usize], stages: &mut [StageTasks], spread: bool) {
    let mut bins: Vec<_> = weights.iter().map(|&weight| Bin { weight, load: 0 }).collect();
    for owner in stages.iter().flat_map(|stage| stage.owners.iter().flatten()) {
        bins[*owner].load += 1;
    }
    for stage in stages.iter_mut() {
        let mut balancer = StageBalancer::of(stage, &mut bins);
        balancer.place_unowned();
        balancer.even_out();
    }
    if spread {
        for stage in stages {
            StageBalancer::of(stage, &mut bins).spread();
        }
    }
}

/// Balances one stage. The stage is even when each bin's `count` is between its `least` and its `most`, which are the
/// bin's exact share rounded down and up.
struct StageBalancer<'a> {
    stage: &'a mut StageTasks,
    bins: &'a mut [Bin],
    count: Vec<usize>,
    least: Vec<usize>,
    most: Vec<usize>,
}

impl<'a> StageBalancer<'a> {
    fn of(stage: &'a mut StageTasks, bins: &'a mut [Bin]) -> Self {
        let mut count = vec![0; bins.len()];
        for owner in stage.owners.iter().flatten() {
            count[*owner] += 1;
        }
        let takes_part = |bin: usize| stage.eligibility[bin].open || count[bin] > 0;
        let weights: Vec<_> = (0..bins.len()).map(|bin| if takes_part(bin) { bins[bin].weight } else { 0 }).collect();
        let (tasks, whole) = (stage.owners.len(), weights.iter().sum::<usize>().max(1));
        let least = weights.iter().map(|weight| tasks * weight / whole).collect();
        let most = weights.iter().map(|weight| (tasks * weight).div_ceil(whole)).collect();
        Self { stage, bins, count, least, most }
    }

    /// Gives an owner to each task that has none.
    fn place_unowned(&mut self) {
        // Tasks with state go first, so that a task without state does not fill the bin that holds another's state.
        for (task, bin) in self.stage.stored.clone() {
            if self.stage.owners[task].is_none()
                && self.stage.eligibility[bin].open
                && self.count[bin] < self.least[bin]
            {
                self.give(task, bin);
            }
        }
        for task in 0..self.stage.owners.len() {
            if self.stage.owners[task].is_some() {
                continue;
            }
            let key = |bin: &usize| {
                let staleness = self.stage.stored.iter().position(|pair| *pair == (task, *bin)).unwrap_or(usize::MAX);
                (self.fullness(*bin), staleness, self.load_with(*bin, 1), !self.stage.eligibility[*bin].preferred)
            };
            if let Some(bin) = self.indexes().filter(|bin| self.stage.eligibility[*bin].open).min_by_key(key) {
                self.give(task, bin);
            }
        }
    }

    /// Moves tasks from the fullest bins to the emptiest, until the stage is even or no eligible bin has room.
    fn even_out(&mut self) {
        while let Some(to) = self.takers().min_by_key(|bin| (self.fullness(*bin), self.load_with(*bin, 1))) {
            // A bin below its share may take from any bin that can spare a task. Any other takes only from a bin that
            // is over its share, or the two would pass a task back and forth.
            let limit = if self.count[to] < self.least[to] { &self.least } else { &self.most };
            let givers = self.indexes().filter(|bin| self.count[*bin] > limit[*bin]);
            match givers.max_by_key(|bin| (self.fullness(*bin), self.load_with(*bin, 0))) {
                Some(from) => self.shift(from, to),
                None => return,
            }
        }
    }

    /// Evens out the bins' total loads, within each bin's share of this stage. Only a bin above the mean load gives,
    /// and only one below it takes, so no task moves twice.
    fn spread(&mut self) {
        let mean = Ratio(self.bins.iter().map(|bin| bin.load).sum(), self.bins.iter().map(|bin| bin.weight).sum());
        loop {
            let givers = self.indexes().filter(|bin| self.count[*bin] > self.least[*bin]);
            let from = givers.filter(|bin| self.load_with(*bin, 0) > mean).max_by_key(|bin| self.load_with(*bin, 0));
            let to =
                self.takers().filter(|bin| self.load_with(*bin, 0) < mean).min_by_key(|bin| self.load_with(*bin, 1));
            match (from, to) {
                (Some(from), Some(to)) if self.load_with(to, 1) < self.load_with(from, 0) => self.shift(from, to),
                _ => return,
            }
        }
    }

    fn indexes(&self) -> impl Iterator<Item = usize> + use<> {
        0..self.bins.len()
    }

    fn takers(&self) -> impl Iterator<Item = usize> {
        self.indexes().filter(|bin| self.stage.eligibility[*bin].may_take && self.count[*bin] < self.most[*bin])
    }

    /// Ranks a bin: 0 if it is below its share, 1 if it has room, and more the further it is over its share.
    fn fullness(&self, bin: usize) -> usize {
        match self.count[bin] {
            count if count < self.least[bin] => 0,
            count if count < self.most[bin] => 1,
            count => 2 + count - self.most[bin],
        }
    }

    fn load_with(&self, bin: usize, more: usize) -> Ratio {
        Ratio(self.bins[bin].load + more, self.bins[bin].weight)
    }

    /// Moves one task between bins, if possible one whose state is already in `to`.
    fn shift(&mut self, from: usize, to: usize) {
        let owned = (0..self.stage.owners.len()).filter(|task| self.stage.owners[*task] == Some(from));
        let task = owned.max_by_key(|task| self.stage.stored.contains(&(*task, to))).expect("a giver has a task");
        self.count[from] -= 1;
        self.bins[from].load -= 1;
        self.give(task, to);
    }

    fn give(&mut self, task: usize, bin: usize) {
        self.stage.owners[task] = Some(bin);
        self.count[bin] += 1;
        self.bins[bin].load += 1;
    }
}

/// A fraction, compared exactly.
#[derive(Clone, Copy)]
pub struct Ratio(pub usize, pub usize);

impl Ord for Ratio {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.0 * other.1).cmp(&(other.0 * self.1))
    }
}

impl PartialOrd for Ratio {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ratio {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ratio {}
