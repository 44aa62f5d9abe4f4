//! Keeps the latest events in the state directory, so that the timeline outlives a restart.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::state_dir::replace_file;
use anabranch_runtime::{Event, EventKind, EventLog};

const VERSION: u32 = 1;
/// The whole file is written each time, so events that come in a burst wait for one write.
const WRITE_AT_MOST_EVERY: Duration = Duration::from_millis(250);

/// The file that an instance's events are kept in.
#[derive(Clone)]
pub struct Timeline {
    /// None if a later release wrote the file, which is then left alone.
    path: Option<PathBuf>,
    event_log: Arc<EventLog>,
}

#[derive(Serialize, Deserialize)]
struct StoredTimeline {
    version: u32,
    /// Oldest first.
    events: Vec<StoredEvent>,
}

#[derive(Serialize, Deserialize)]
struct StoredEvent {
    #[serde(flatten)]
    event: Event,
    is_plain: bool,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

impl Timeline {
    /// Restores the events in `path`, and adds that `instance` has started. An unusable file only costs those events.
    pub fn open(path: PathBuf, event_log: &Arc<EventLog>, instance: &str) -> Self {
        let read = read(&path).inspect_err(|error| tracing::warn!("ignoring the timeline {}: {error}", path.display()));
        let is_newer = read.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::Unsupported);
        let events = read.unwrap_or_default();
        let is_start_or_stop = |event: &&Event| matches!(event.kind, EventKind::Started | EventKind::Stopped);
        let was_stopped = events.iter().rfind(is_start_or_stop).is_some_and(|last| last.kind == EventKind::Stopped);
        let after = if was_stopped || events.is_empty() { "" } else { ", after it had ended without a shutdown" };
        event_log.restore(events);
        event_log.emit_plain(EventKind::Started, None, format!("instance `{instance}` started{after}"), None);
        Self { path: (!is_newer).then_some(path), event_log: event_log.clone() }
    }

    /// Writes the file whenever there are new events.
    pub async fn keep(self) {
        let mut has_warned = false;
        loop {
            let (events, mut later) = self.event_log.recent_and_listen();
            if let Err(error) = tokio::task::block_in_place(|| self.write(events))
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!("cannot save the timeline, so a restart will lose it: {error}");
            }
            tokio::time::sleep(WRITE_AT_MOST_EVERY).await;
            later.recv().await;
        }
    }

    /// Adds that `instance` was shut down, and writes the file for the last time.
    pub fn close(self, instance: &str) {
        self.event_log.emit_plain(EventKind::Stopped, None, format!("instance `{instance}` was shut down"), None);
        // A failure has most likely been reported before, and must not fail the shutdown.
        let _ = self.write(self.event_log.recent_and_listen().0);
    }

    fn write(&self, events: Vec<Event>) -> io::Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let events = events.into_iter().map(|event| StoredEvent { is_plain: event.is_plain, event }).collect();
        replace_file(path, &serde_json::to_vec(&StoredTimeline { version: VERSION, events })?, false)
    }
}

fn read(path: &Path) -> io::Result<Vec<Event>> {
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        read => read?,
    };
    let damaged = |cause: serde_json::Error| io::Error::other(format!("it is damaged: {cause}"));
    let found = serde_json::from_slice::<Versioned>(&bytes).map_err(damaged)?.version;
    if found > VERSION {
        let message = format!("it has format version {found}, and this release reads version {VERSION}");
        return Err(io::Error::new(io::ErrorKind::Unsupported, message));
    }
    let restore = |StoredEvent { mut event, is_plain }| {
        event.is_plain = is_plain;
        event
    };
    Ok(serde_json::from_slice::<StoredTimeline>(&bytes).map_err(damaged)?.events.into_iter().map(restore).collect())
}

#[cfg(test)]
mod tests {
    use anabranch_log::clock::WallClock;

    use super::*;

    const VERSION_1: &str = concat!(
        r#"{"version":1,"events":[{"time":7,"kind":"steered","topology":"t","message":"paused `t`","by":"ann","#,
        r#""is_plain":true},{"time":8,"kind":"failed","topology":"t","message":"secret","by":null,"is_plain":false}]}"#
    );

    /// Opens and closes a timeline with this content. Gives its messages as a reader sees them, and the new content.
    fn reopen(content: &str) -> (Vec<String>, String) {
        let (dir, event_log) = (tempfile::tempdir().unwrap(), Arc::new(EventLog::new(WallClock::System)));
        let path = dir.path().join("timeline.json");
        std::fs::write(&path, content).unwrap();
        Timeline::open(path.clone(), &event_log, "a").close("a");
        let mut events = event_log.recent_and_listen().0;
        events.iter_mut().for_each(Event::redact);
        (events.into_iter().map(|event| event.message).collect(), std::fs::read_to_string(path).unwrap())
    }

    #[test]
    fn version_1_is_read_and_written_in_its_frozen_form() {
        let (messages, written) = reopen(VERSION_1);
        assert_eq!(messages[0], "paused `t`");
        assert!(messages[1].starts_with("failed: `t`; the details"));
        assert_eq!(messages[2], "instance `a` started, after it had ended without a shutdown");
        assert!(written.starts_with(VERSION_1.trim_end_matches("]}")), "{written}");
        assert_eq!(reopen(&written).0[4], "instance `a` started");
    }

    #[test]
    fn a_damaged_file_is_replaced_and_a_newer_one_is_left_alone() {
        let (messages, written) = reopen(&VERSION_1[..60]);
        assert!(messages.len() == 2 && written.contains("was shut down"));
        assert_eq!(reopen(r#"{"version":2}"#).1, r#"{"version":2}"#);
    }
}
