//! Taps: live samples of the records that pass a point of a topology.
//!
//! A task never waits for a listener, and copies only as many records as the listener has given credit for. So a tap
//! cannot slow a topology much, and it may miss records.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::RwLock;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;
use tokio::sync::mpsc;

use super::Record;
use super::rows::to_json;
use anabranch_types::{Millis, Name, TaskId};

const MAX_VALUE_BYTES: usize = 16 << 10;
const MAX_TEXT_BYTES: usize = 1 << 10;
const MAX_HEADERS: usize = 16;

/// A record on its way through a topology. It is not committed yet.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Sample {
    task: String,
    /// Milliseconds since the Unix epoch.
    time: Millis,
    /// Cut at 1 KiB, as are the first 16 headers.
    key: Option<String>,
    #[schemars(with = "serde_json::Value")]
    value: Option<Box<RawValue>>,
    headers: BTreeMap<String, Option<String>>,
    /// Why the value is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    omitted: Option<String>,
}

/// The open taps of an instance. They know a topology by its name alone, so they outlive edits. Clones share them.
#[derive(Clone, Default)]
pub struct Taps(Arc<RwLock<Vec<Arc<Tap>>>>);

/// The sending end of a tap, which tasks offer records to.
pub struct Tap {
    topology: Name,
    /// A source, a flow, or `FLOW/STEP`.
    point: String,
    credit: AtomicU32,
    samples: mpsc::Sender<Sample>,
}

/// The receiving end of a tap. Dropping it closes the tap.
pub struct TapListener {
    taps: Taps,
    tap: Arc<Tap>,
    allowance: u32,
    samples: mpsc::Receiver<Sample>,
}

impl Taps {
    /// Opens a tap that takes `allowance` samples, and as many again after each `TapListener::renew`.
    pub fn listen(&self, topology: Name, point: String, allowance: u32) -> TapListener {
        let (sender, samples) = mpsc::channel(allowance.max(1) as usize);
        let tap = Arc::new(Tap { topology, point, credit: allowance.into(), samples: sender });
        self.0.write().push(tap.clone());
        TapListener { taps: self.clone(), tap, allowance, samples }
    }

    pub fn of(&self, topology: &Name) -> Vec<Arc<Tap>> {
        self.0.read().iter().filter(|tap| tap.topology == *topology).cloned().collect()
    }
}

impl Tap {
    /// Samples `record` if the tap has credit and watches one of the `points` that the record is leaving.
    pub fn offer(&self, points: &[String], task: &TaskId, record: &Record<'_>) {
        let spend = || self.credit.try_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)).is_ok();
        if self.credit.load(Ordering::Relaxed) > 0
            && points.contains(&self.point)
            && spend()
            && let Ok(permit) = self.samples.try_reserve()
        {
            permit.send(Sample::of(task, record));
        }
    }
}

impl TapListener {
    /// Cancel-safe.
    pub async fn next(&mut self) -> Sample {
        self.samples.recv().await.expect("the listener holds its own tap")
    }

    pub fn renew(&self) {
        self.tap.credit.store(self.allowance, Ordering::Relaxed);
    }
}

impl Drop for TapListener {
    fn drop(&mut self) {
        self.tap.credit.store(0, Ordering::Relaxed);
        self.taps.0.write().retain(|tap| !Arc::ptr_eq(tap, &self.tap));
    }
}

impl Sample {
    fn of(task: &TaskId, record: &Record<'_>) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT_BYTES)]).into_owned();
        let small = Some(record.value)
            .filter(|body| body.encoded_bytes() <= MAX_VALUE_BYTES)
            .and_then(|body| body.to_value().ok());
        let json = small.filter(|value| value.weight() <= MAX_VALUE_BYTES).map(|value| to_json(&value));
        Self {
            task: task.to_string(),
            time: record.time,
            key: record.key.map(text),
            omitted: json.is_none().then(|| format!("the value is larger than {} KiB", MAX_VALUE_BYTES >> 10)),
            value: json,
            headers: record
                .headers
                .iter()
                .take(MAX_HEADERS)
                .map(|(name, value)| (text(name), value.map(text)))
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Body, Value};

    #[test]
    fn a_listener_that_reads_nothing_holds_no_more_than_its_allowance() {
        let (taps, name, points) = (Taps::default(), Name::new("t"), ["f".to_owned()]);
        let task = TaskId { topology: name.clone(), stage: name.clone(), partition: 0 };
        let (mut listener, huge) = (taps.listen(name.clone(), "f".into(), 3), Value::text("x".repeat(1 << 20)));
        for _ in 0..100 {
            taps.of(&name)[0].offer(&points, &task, &Record { value: Body::Owned(&huge), ..Record::default() });
            listener.renew();
        }
        assert_eq!(listener.samples.len(), 3);
        assert!(listener.samples.try_recv().is_ok_and(|sample| sample.value.is_none() && sample.omitted.is_some()));
        drop(listener);
        assert!(taps.of(&name).is_empty());
    }
}
