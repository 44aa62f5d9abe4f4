//! The instance's event log: one plain line for each thing that happens to its topologies.
//!
//! Events go to `tracing` and to listeners, and the latest are kept in memory, for the caller to store.

use std::collections::{BTreeMap, VecDeque};

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::{self, error::RecvError};

use anabranch_log::clock::WallClock;
use anabranch_types::Name;

/// How far a listener may fall behind before it misses events.
const BACKLOG_EVENTS: usize = 1024;
/// A start or a rebalance makes an event for each topology, so those have a limit of their own, and push no others out.
const REMEMBERED_ROUTINE_EVENTS: usize = 200;
const REMEMBERED_OTHER_EVENTS: usize = 800;
/// The log has the whole message.
const MAX_MESSAGE_BYTES: usize = 2048;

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
    /// The name of the token with which it was asked for.
    pub by: Option<String>,
    /// The message is made only of fixed words, names and numbers, so it cannot quote a record.
    #[doc(hidden)]
    #[serde(skip)]
    pub is_plain: bool,
}

impl Event {
    /// Replaces the message, unless it is known to quote no key, value or file.
    #[doc(hidden)]
    pub fn redact(&mut self) {
        let Self { kind, topology, message, is_plain, time: _, by: _ } = self;
        if !*is_plain {
            let kind = serde_json::json!(kind);
            let of = topology.as_ref().map(|name| format!(": `{name}`")).unwrap_or_default();
            let kind = kind.as_str().unwrap_or_default();
            *message = format!("{kind}{of}; the details are shown only to the roles steer and edit");
        }
    }

    fn is_routine(&self) -> bool {
        use EventKind::{Added, Parked, Rebalanced, Unparked};
        matches!(self.kind, Added | Parked | Unparked | Rebalanced)
    }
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
    /// A topology's file was saved or deleted through the API or the library. Each instance that did it tells.
    Saved,
    /// Another instance has left the group. Every instance that remains tells.
    Left,
    /// This instance started.
    Started,
    /// This instance was shut down.
    Stopped,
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
    recent: Mutex<RecentEvents>,
    /// By the activity that is failing.
    troubles: Mutex<BTreeMap<&'static str, Trouble>>,
}

#[derive(Default)]
struct RecentEvents {
    /// Oldest first.
    events: VecDeque<Event>,
    /// How many of them are routine.
    routine: usize,
}

impl RecentEvents {
    fn push(&mut self, event: Event) {
        let is_routine = event.is_routine();
        self.events.push_back(event);
        self.routine += usize::from(is_routine);
        if (self.routine > REMEMBERED_ROUTINE_EVENTS || self.events.len() - self.routine > REMEMBERED_OTHER_EVENTS)
            && let Some(oldest) = self.events.iter().position(|event| event.is_routine() == is_routine)
        {
            self.events.remove(oldest);
            self.routine -= usize::from(is_routine);
        }
    }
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

    /// For a message that may quote anything. A caller who may see no record is shown only its kind and topology.
    pub fn emit(&self, kind: EventKind, topology: Option<&Name>, message: String) {
        self.publish(self.event(kind, topology, message));
    }

    /// For a message that is made only of fixed words, names and numbers, and so is shown to everybody. It must not have
    /// the text of any error. `by` says who asked for it.
    pub fn emit_plain(&self, kind: EventKind, topology: Option<&Name>, message: String, by: Option<&str>) {
        self.publish(Event { is_plain: true, by: by.map(str::to_owned), ..self.event(kind, topology, message) });
    }

    fn event(&self, kind: EventKind, topology: Option<&Name>, message: String) -> Event {
        let (time, topology) = (self.clock.now(), topology.map(Name::to_string));
        Event { time, kind, topology, message, by: None, is_plain: false }
    }

    fn publish(&self, mut event: Event) {
        let (message, by) = (&event.message, event.by.as_ref().map(|by| format!(", by `{by}`")).unwrap_or_default());
        match event.kind {
            EventKind::Rejected | EventKind::Failed | EventKind::Replaced | EventKind::Trouble => {
                tracing::error!(target: "anabranch::runtime::journal", "{message}");
            }
            EventKind::Migrated | EventKind::Corrupted | EventKind::Waiting => {
                tracing::warn!(target: "anabranch::runtime::journal", "{message}")
            }
            // The log has other lines that say as much.
            EventKind::Started | EventKind::Stopped | EventKind::Saved if by.is_empty() => {
                tracing::debug!(target: "anabranch::runtime::journal", "{message}")
            }
            _ => tracing::info!(target: "anabranch::runtime::journal", "{message}{by}"),
        }
        if event.message.len() > MAX_MESSAGE_BYTES {
            event.message = format!("{}..", &event.message[..event.message.floor_char_boundary(MAX_MESSAGE_BYTES)]);
        }
        // The lock is held through the send, so that `recent_and_listen` neither misses nor repeats an event.
        let mut recent = self.recent.lock();
        recent.push(event.clone());
        // Usually nobody listens.
        let _ = self.listeners.send(event);
    }

    /// Takes in the events of the instance's earlier runs, before any of this one.
    pub fn restore(&self, events: impl IntoIterator<Item = Event>) {
        let mut recent = self.recent.lock();
        events.into_iter().for_each(|event| recent.push(event));
    }

    pub fn listen(&self) -> Events {
        Events(self.listeners.subscribe())
    }

    /// The latest events, and a listener for those that follow them.
    pub fn recent_and_listen(&self) -> (Vec<Event>, Events) {
        let recent = self.recent.lock();
        (recent.events.iter().cloned().collect(), self.listen())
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
        self.emit_plain(EventKind::Recovered, None, format!("able to {activity} again"), None);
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

    #[test]
    fn routine_events_push_no_others_out() {
        let event_log = EventLog::new(WallClock::System);
        event_log.emit_plain(EventKind::Steered, None, "paused".into(), Some("ann"));
        (0..5000).for_each(|_| event_log.emit(EventKind::Added, None, String::new()));
        let (recent, _) = event_log.recent_and_listen();
        assert_eq!((recent.len(), recent[0].by.as_deref()), (201, Some("ann")));
        (0..5000).for_each(|_| event_log.emit(EventKind::Failed, None, "é".repeat(5000)));
        let (recent, _) = event_log.recent_and_listen();
        assert_eq!((recent.len(), recent[999].message.len()), (1000, MAX_MESSAGE_BYTES + 2));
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
