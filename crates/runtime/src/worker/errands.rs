//! Answers queries of the state that a worker has open.

use super::Worker;
use super::slot::Phase;
use crate::query::{Answer, Errand, QueryError};
use anabranch_coordination::Role;

/// So many go between two slices of work, however many wait.
const ERRANDS_AT_ONCE: usize = 4;

impl Worker {
    pub(super) fn run_errands(&mut self) {
        for _ in 0..ERRANDS_AT_ONCE {
            let Some(errand) = self.node.errands[usize::from(self.number)].take() else { return };
            if !errand.reply.is_closed() {
                let answer = self.answer(&errand);
                // Whoever asked may have gone since.
                let _ = errand.reply.send(answer);
            }
        }
    }

    fn answer(&mut self, errand: &Errand) -> Answer {
        let acceptable_lag = self.node.config.warming.acceptable_lag;
        let slot =
            self.slots.get_mut(&errand.task).ok_or_else(|| QueryError::Elsewhere("its task has closed".into()))?;
        let absent = |why: &str| QueryError::Elsewhere(format!("{} {why}", slot.order.grant.id));
        let (task, is_stale) = match &mut slot.phase {
            Phase::Running(run) => (&mut run.task, false),
            Phase::Restoring(restore) => {
                match (restore.lag().is_some_and(|lag| lag <= acceptable_lag), slot.order.grant.role) {
                    (true, _) if errand.allows_stale => (&mut restore.task, true),
                    (_, Role::Active) | (false, _) => return Err(absent("is restoring its state")),
                    _ => return Err(absent("has only a standby that answers, which takes `stale`")),
                }
            }
            Phase::Resting(_) | Phase::Describing { .. } => return Err(absent("has not opened its state")),
        };
        match task.query(&errand.step, &errand.selection) {
            Ok(Some(page)) => Ok((page, is_stale)),
            Ok(None) => Err(QueryError::Unreadable(format!("`{}` keeps only what its own work needs", errand.step))),
            Err(failure) => {
                let error = QueryError::Elsewhere(failure.to_string());
                // State that turned out to be unreadable has been given up, so the task cannot go on with it.
                if failure.transient {
                    self.with_slot(errand.task, |slot, cx| slot.fail(failure, cx));
                }
                Err(error)
            }
        }
    }
}
