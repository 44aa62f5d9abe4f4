//! The instance's event log: one plain line for each thing that happens to its topologies.
//!
//! Events go to `tracing` and to listeners, and the latest are kept in memory. Nothing is stored.

use std::collections::{BTreeMap, VecDeque};

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::{self, error::RecvError};

use anabranch_log::clock::WallClock;
use anabranch_types::Name;

/// How far a listener may fall behind before it misses events.
const BACKLOG_EVENTS: usize = 1024;
const REMEMBERED_EVENTS: usize = 200;

/// Something that happened on an instance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Event {
    /// Milliseconds since the Unix epoch.
    pub time: i64,
    /// What happened.
    pub kind: EventKind,
    /// The topology that it happened to, if it concerns one.
    pub topology: Option<String>,
    /// The same in a sentence, as the log has it.
    pub message: String,
}

/// The kinds of [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EventKind {
    /// A definition arrived.
    Added,
    /// Tasks are waiting here for their definition.
    Parked,
    /// Parked tasks started, with no rebalance.
    Unparked,
    /// The group settled on a new generation.
    Rebalanced,
    /// A definition was replaced.
    Edited,
    /// A rebuild began, reached another phase, finished or was cancelled.
    Rebuild,
    /// A definition was not taken.
    Rejected,
    /// A definition went away.
    Removed,
    /// A topology was paused, resumed, restarted, reset or purged, or told to skip. The instance that was asked tells.
    Steered,
    /// A topology reads a topic that does not exist yet, or cannot get a schema.
    Waiting,
    /// A task stopped.
    Failed,
    /// A worker lost its tasks, and asks for them again.
    Migrated,
    /// A task's local state was of no use, and is rebuilt from its changelogs.
    Corrupted,
    /// Another process has taken this one's instance id, and this one has stopped.
    Replaced,
    /// The log, the disk or the folder cannot be used.
    Trouble,
    /// Such trouble is over.
    Recovered,
    /// A kind of a later release, read over HTTP.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

/// A listener to an instance's events, from `Instance::events`.
#[derive(Debug)]
pub struct Events(broadcast::Receiver<Event>);

impl Events {
    /// Waits for the next event. A listener that has fallen far behind misses the oldest. Cancel-safe.
    ///
    /// There is none once every handle to the instance has been dropped, and the remaining events have been read.
    pub async fn recv(&mut self) -> Option<Event> {
        loop {
            match self.0.recv().await {
                Ok(event) => return Some(event),
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return None,
            }
        }
    }

    #[doc(hidden)]
    pub fn try_recv(&mut self) -> Option<Event> {
        self.0.try_recv().ok()
    }
}

/// Logs events and passes them to listeners. It also tracks the instance's current *troubles*: activities that fail and
/// are being retried. Each trouble is logged once when it begins, and once when it ends.
pub struct EventLog {
    clock: WallClock,
    listeners: broadcast::Sender<Event>,
    recent: Mutex<VecDeque<Event>>,
    /// By the activity that is failing.
    troubles: Mutex<BTreeMap<&'static str, Trouble>>,
}

struct Trouble {
    message: String,
    /// How many [`RetryTracker`]s are failing at this activity.
    failing_loops: usize,
}

/// Reports the failures of one retry loop. Several loops may retry the same activity, and their trouble ends when the
/// last has succeeded or been dropped.
pub struct RetryTracker<'a> {
    event_log: &'a EventLog,
    activity: &'static str,
    has_failed: bool,
}

impl EventLog {
    pub fn new(clock: WallClock) -> Self {
        Self {
            clock,
            listeners: broadcast::Sender::new(BACKLOG_EVENTS),
            recent: Mutex::default(),
            troubles: Mutex::default(),
        }
    }

    pub fn emit(&self, kind: EventKind, topology: Option<&Name>, message: String) {
        match kind {
            EventKind::Rejected | EventKind::Failed | EventKind::Replaced | EventKind::Trouble => {
                tracing::error!(target: "anabranch::runtime::journal", "{message}");
            }
            EventKind::Migrated | EventKind::Corrupted | EventKind::Waiting => {
                tracing::warn!(target: "anabranch::runtime::journal", "{message}")
            }
            _ => tracing::info!(target: "anabranch::runtime::journal", "{message}"),
        }
        let event = Event { time: self.clock.now(), kind, topology: topology.map(Name::to_string), message };
        // The lock is held through the send, so that `recent_and_listen` neither misses nor repeats an event.
        let mut recent = self.recent.lock();
        if recent.len() == REMEMBERED_EVENTS {
            recent.pop_front();
        }
        recent.push_back(event.clone());
        // Usually nobody listens.
        let _ = self.listeners.send(event);
    }

    pub fn listen(&self) -> Events {
        Events(self.listeners.subscribe())
    }

    /// The latest events, and a listener for those that follow them.
    pub fn recent_and_listen(&self) -> (Vec<Event>, Events) {
        let recent = self.recent.lock();
        (recent.iter().cloned().collect(), self.listen())
    }

    /// Reports that an activity is failing, until [`Self::recovered`] is called. `activity` completes "cannot ...".
    pub fn trouble(&self, activity: &'static str, cause: impl std::fmt::Display) {
        self.record_trouble(activity, &cause, 0);
    }

    fn record_trouble(&self, activity: &'static str, cause: &dyn std::fmt::Display, more_loops: usize) {
        let message = format!("cannot {activity}: {cause}");
        let mut troubles = self.troubles.lock();
        let known = troubles.get(activity).map(|known| known.failing_loops);
        troubles.insert(activity, Trouble { message: message.clone(), failing_loops: known.unwrap_or(0) + more_loops });
        drop(troubles);
        if known.is_none() {
            self.emit(EventKind::Trouble, None, format!("{message}; trying again"));
        }
    }

    /// Use this in place of [`Self::trouble`] if several loops may attempt the activity at once, or a loop may be
    /// cancelled.
    pub fn track_retries(&self, activity: &'static str) -> RetryTracker<'_> {
        RetryTracker { event_log: self, activity, has_failed: false }
    }

    pub fn recovered(&self, activity: &'static str) {
        if self.troubles.lock().remove(activity).is_some() {
            self.emit_recovered(activity);
        }
    }

    fn emit_recovered(&self, activity: &str) {
        self.emit(EventKind::Recovered, None, format!("able to {activity} again"));
    }

    pub fn troubles(&self) -> Vec<String> {
        self.troubles.lock().values().map(|trouble| trouble.message.clone()).collect()
    }
}

impl RetryTracker<'_> {
    pub fn fail(&mut self, cause: impl std::fmt::Display) {
        let is_first = !std::mem::replace(&mut self.has_failed, true);
        self.event_log.record_trouble(self.activity, &cause, is_first.into());
    }

    pub fn succeed(&mut self) {
        if self.withdraw() {
            self.event_log.emit_recovered(self.activity);
        }
    }

    /// Stops counting this loop as failing. Returns whether that ended the trouble.
    fn withdraw(&mut self) -> bool {
        if !std::mem::take(&mut self.has_failed) {
            return false;
        }
        let mut troubles = self.event_log.troubles.lock();
        let Some(trouble) = troubles.get_mut(self.activity) else { return false };
        trouble.failing_loops = trouble.failing_loops.saturating_sub(1);
        trouble.failing_loops == 0 && troubles.remove(self.activity).is_some()
    }
}

impl Drop for RetryTracker<'_> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_slow_listener_misses_the_oldest_events_and_goes_on() {
        let event_log = EventLog::new(WallClock::System);
        let mut events = event_log.listen();
        (0..BACKLOG_EVENTS + 5).for_each(|number| event_log.emit(EventKind::Added, None, number.to_string()));
        assert_eq!(events.recv().await.unwrap().message, "5");
    }

    #[tokio::test]
    async fn a_trouble_ends_with_the_last_retry_loop_even_if_that_is_given_up() {
        let event_log = EventLog::new(WallClock::System);
        let [mut first, mut second] = [(); 2].map(|()| event_log.track_retries("read"));
        first.fail("away");
        first.fail("away");
        second.fail("still away");
        first.succeed();
        assert_eq!(event_log.troubles(), ["cannot read: still away"]);
        drop(second);
        assert!(event_log.troubles().is_empty());

        first.fail("away again");
        first.succeed();
        let kinds: Vec<_> = event_log.recent_and_listen().0.iter().map(|event| event.kind).collect();
        assert_eq!(kinds, [EventKind::Trouble, EventKind::Trouble, EventKind::Recovered]);
    }
}
