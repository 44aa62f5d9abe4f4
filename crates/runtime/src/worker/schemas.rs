//! Fetches what a running task awaits from the Schema Registry, for as long as that takes.

use super::context::WorkerContext;
use super::jobs::{Job, JobResult};
use crate::EventKind;
use crate::backoff::Backoff;
use crate::registry::RegistryError;
use anabranch_engine::format::Answer;
use anabranch_engine::record::SchemaRequest;
use anabranch_engine::task::Task;

/// One task's request to the Schema Registry, with its retries.
#[derive(Default)]
pub struct SchemaFetch {
    /// The attempt under way, and what it asks.
    attempt: Option<(SchemaRequest, Job)>,
    backoff: Backoff,
    /// Why the last attempt failed.
    trouble: Option<String>,
}

impl SchemaFetch {
    /// Starts an attempt if `task` needs one, and drops one that an edit has made needless.
    pub fn drive(&mut self, task: &Task, cx: &mut WorkerContext<'_>) {
        if self.attempt.as_ref().map(|(request, _)| request) != task.awaited() {
            *self = Self::default();
            self.start(task, cx);
        }
    }

    pub fn ended(&mut self, outcome: Result<Answer, RegistryError>, task: &mut Task, cx: &mut WorkerContext<'_>) {
        let Some((request, _)) = self.attempt.take() else { return };
        let id = task.id();
        let emit = |kind, message| cx.runtime.event_log.emit(kind, Some(&id.topology), message);
        match outcome {
            Ok(answer) => {
                if std::mem::take(self).trouble.is_some() {
                    emit(EventKind::Recovered, format!("task {id} has {request}, and goes on"));
                }
                task.supply(answer);
            }
            Err(error) => {
                let trouble = format!("waits for {request}: {error}");
                if self.trouble.is_none() {
                    emit(EventKind::Waiting, format!("task {id} {trouble}"));
                }
                self.trouble = Some(trouble);
                self.start(task, cx);
            }
        }
    }

    /// What keeps the task waiting, once an attempt has failed.
    pub fn trouble(&self) -> Option<&String> {
        self.trouble.as_ref()
    }

    fn start(&mut self, task: &Task, cx: &mut WorkerContext<'_>) {
        let Some(request) = task.awaited().cloned() else { return };
        let (registry, asked) = (cx.runtime.config.schema_registry.clone(), request.clone());
        let pause = self.trouble.is_some().then(|| self.backoff.next());
        let attempt = async move {
            if let Some(pause) = pause {
                tokio::time::sleep(pause).await;
            }
            registry.ok_or_else(RegistryError::unset)?.ask(&asked).await
        };
        self.attempt = Some((request, cx.start(async { JobResult::SchemaAnswered(attempt.await) })));
    }
}
