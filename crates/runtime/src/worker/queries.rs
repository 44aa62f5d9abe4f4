//! Answers queries of the state that a worker has open.

use super::Worker;
use super::task_handle::Phase;
use crate::query::{Answer, QueryError, QueryRequest};
use anabranch_coordination::Role;

/// At most this many queries are answered between two slices of work, so that queries cannot starve the tasks.
const QUERIES_AT_ONCE: usize = 4;

impl Worker {
    pub(super) fn answer_queries(&mut self) {
        for _ in 0..QUERIES_AT_ONCE {
            let Some(request) = self.runtime.query_queues[usize::from(self.number)].take() else { return };
            if !request.reply.is_closed() {
                let answer = self.answer(&request);
                // The caller may have timed out since.
                let _ = request.reply.send(answer);
            }
        }
    }

    fn answer(&mut self, request: &QueryRequest) -> Answer {
        let acceptable_lag = self.runtime.config.warmup_config.acceptable_lag;
        let handle =
            self.handles.get_mut(&request.task).ok_or_else(|| QueryError::Elsewhere("its task has closed".into()))?;
        let absent = |why: &str| QueryError::Elsewhere(format!("{} {why}", handle.desired.assigned.id));
        let (task, is_stale) = match &mut handle.phase {
            Phase::Running(run) => (&mut run.task, false),
            Phase::Restoring(restore) => {
                match (restore.lag().is_some_and(|lag| lag <= acceptable_lag), handle.desired.assigned.role) {
                    (true, _) if request.allows_stale => (&mut restore.task, true),
                    (_, Role::Active) | (false, _) => return Err(absent("is restoring its state")),
                    _ => return Err(absent("has only a standby that answers, which takes `stale`")),
                }
            }
            Phase::Closed(_) | Phase::Describing { .. } => return Err(absent("has not opened its state")),
        };
        match task.query(&request.step, &request.selection) {
            Ok(Some(page)) => Ok((page, is_stale)),
            Ok(None) => Err(QueryError::Unreadable(format!("`{}` keeps only what its own work needs", request.step))),
            Err(failure) => {
                let error = QueryError::Elsewhere(failure.to_string());
                // State that turned out to be unreadable has been given up, so the task cannot go on with it.
                if failure.transient {
                    self.with_task(request.task, |handle, cx| handle.fail(failure, cx));
                }
                Err(error)
            }
        }
    }
}
