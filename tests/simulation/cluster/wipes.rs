//! The resets and purges that a schedule has asked for, and where they can have left a topology's input.

use std::collections::BTreeSet;

use tokio::sync::oneshot::Receiver;

use super::World;
use anabranch_coordination::{ControlAction, ResetTo};

struct Wipe {
    action: ControlAction,
    /// How many records there were when it was asked for.
    produced: u64,
    /// It never comes if the instance that asked has crashed.
    answer: Option<Receiver<bool>>,
    is_granted: Option<bool>,
    /// The earlier ones that had been answered by then. Any other may take effect after it.
    follows: Vec<usize>,
}

#[derive(Default)]
pub struct Wipes(Vec<Wipe>);

impl Wipes {
    pub fn ask(&mut self, world: &mut World, host: &'static str, name: &str, action: ControlAction) {
        self.listen();
        let follows = (0..self.0.len()).filter(|at| self.0[*at].is_granted.is_some()).collect();
        let answer = Some(world.begin_asking(host, name, action));
        self.0.push(Wipe { action, produced: world.produced[name], answer, is_granted: None, follows });
    }

    fn listen(&mut self) {
        for wipe in &mut self.0 {
            if let Some(is_granted) = wipe.answer.as_mut().and_then(|answer| answer.try_recv().ok()) {
                (wipe.answer, wipe.is_granted) = (None, Some(is_granted));
            }
        }
    }

    /// An instance that hears of its reset only after a purge is told that the topology is gone, whatever came before.
    fn may_have_happened(&self, at: usize) -> bool {
        let hides_it = |other: &Wipe| {
            other.action == ControlAction::Purge && other.is_granted != Some(false) && !other.follows.contains(&at)
        };
        let wipe = &self.0[at];
        wipe.is_granted != Some(false) || (wipe.action != ControlAction::Purge && self.0.iter().any(hides_it))
    }

    /// What is wrong with the output of `name`, if anything.
    pub async fn flaw(&mut self, world: &World, name: &str) -> Option<String> {
        self.listen();
        let sure = Vec::from_iter(
            self.0.iter().filter(|wipe| wipe.is_granted == Some(true) && wipe.action != ControlAction::Purge),
        );
        let (mut starts, mut last_starts) = (BTreeSet::new(), BTreeSet::from_iter(sure.is_empty().then_some(0)));
        let possible = Vec::from_iter(self.0.iter().enumerate().filter(|(at, _)| self.may_have_happened(*at)));
        for (at, wipe) in &possible {
            let writes = world.writes[name].iter();
            let own: Vec<_> = match wipe.action {
                ControlAction::Reset(Some(ResetTo::Latest)) => {
                    writes.map(|(_, first)| *first).filter(|first| *first >= wipe.produced).collect()
                }
                ControlAction::Reset(Some(ResetTo::Time(to))) => {
                    writes.filter(|(time, _)| *time >= to).map(|(_, first)| *first).take(1).collect()
                }
                _ => vec![0],
            };
            starts.extend(&own);
            if sure.iter().all(|later| !later.follows.contains(at)) {
                last_starts.extend(own);
            }
        }
        world.flaw_from(name, possible.len(), &starts, &last_starts).await
    }
}
