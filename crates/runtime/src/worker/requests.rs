//! Answers the [`Request`] that a running task is blocked on, for as long as that takes.
//!
//! Only that task waits, and it has not failed. If the Schema Registry does not answer, the task's status says so and
//! the request is repeated with a back-off.

use std::sync::Arc;

use super::context::WorkerContext;
use super::jobs::{Job, JobResult};
use super::opening;
use crate::backoff::Backoff;
use crate::registry::RegistryError;
use crate::{EventKind, RuntimeContext};
use anabranch_engine::task::{Reply, Request, Task, TaskFailure};
use anabranch_log::LogError;

/// One task's request, with its retries.
#[derive(Default)]
pub struct PendingRequest {
    /// The attempt under way, and what it asks.
    attempt: Option<(Request, Job)>,
    backoff: Backoff,
    /// Why the last attempt failed.
    trouble: Option<String>,
}

/// Why an attempt brought no reply.
pub enum RequestError {
    /// The task stays blocked, and the request is repeated.
    Registry(RegistryError),
    /// The task fails. The attempt has already waited out any outage of the log, so this is a refusal.
    Log(LogError),
}

impl PendingRequest {
    /// Drops an attempt that an edit has made needless, and starts one if `task` needs it. A task that `is_wanted` no
    /// more starts none: it could not use the reply now, and the reply might be out of date when the task resumes.
    pub fn drive(&mut self, task: &Task, is_wanted: bool, cx: &mut WorkerContext<'_>) {
        if self.attempt.as_ref().map(|(request, _)| request) != task.blocked_on() {
            *self = Self::default();
            if let Some(request) = task.blocked_on().filter(|_| is_wanted) {
                self.start(request.clone(), cx);
            }
        }
    }

    /// Takes the outcome of an attempt, and unblocks the task or tries again.
    pub fn ended(
        &mut self,
        outcome: Result<Reply, RequestError>,
        task: &mut Task,
        cx: &mut WorkerContext<'_>,
    ) -> Result<(), TaskFailure> {
        let Some((request, _)) = self.attempt.take() else { return Ok(()) };
        let id = task.id();
        let emit = |kind, message| cx.runtime.event_log.emit(kind, Some(&id.topology), message);
        match outcome {
            Ok(reply) => {
                if std::mem::take(self).trouble.is_some() {
                    emit(EventKind::Recovered, format!("task {id} has {request}, and goes on"));
                }
                task.unblock(reply, cx.now);
            }
            Err(RequestError::Registry(error)) => {
                let trouble = format!("waits for {request}: {error}");
                if self.trouble.is_none() {
                    emit(EventKind::Waiting, format!("task {id} {trouble}"));
                }
                self.trouble = Some(trouble);
                self.start(request, cx);
            }
            Err(RequestError::Log(error)) => return Err(TaskFailure::new(error)),
        }
        Ok(())
    }

    /// What keeps the task waiting, once an attempt has failed.
    pub fn trouble(&self) -> Option<&String> {
        self.trouble.as_ref()
    }

    fn start(&mut self, request: Request, cx: &mut WorkerContext<'_>) {
        let pause = self.trouble.is_some().then(|| self.backoff.next());
        let reply = answer(cx.runtime.clone(), request.clone());
        let job = cx.start(async move {
            if let Some(pause) = pause {
                tokio::time::sleep(pause).await;
            }
            JobResult::RequestEnded(reply.await)
        });
        self.attempt = Some((request, job));
    }
}

/// Makes one attempt.
async fn answer(runtime: Arc<RuntimeContext>, request: Request) -> Result<Reply, RequestError> {
    match request {
        Request::Schema(request) => {
            let answer = match &runtime.config.schema_registry {
                Some(registry) => registry.ask(&request).await,
                None => Err(RegistryError::unset()),
            };
            Ok(Reply::Schema(request, answer.map_err(RequestError::Registry)?))
        }
        Request::Topic(topic) => {
            let info = opening::probe(runtime, topic.clone()).await;
            Ok(Reply::Topic(topic, info.map_err(RequestError::Log)?))
        }
    }
}
