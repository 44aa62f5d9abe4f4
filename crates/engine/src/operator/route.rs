//! `topic_from`: encodes each record into a topic that an expression picks.
//!
//! A task does no I/O, so it cannot look a new topic up. The task is blocked on a [`Request`] until its caller has
//! told it whether the topic exists.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Needs, Operator, OperatorContext, OperatorError, Port, Record, Request};
use crate::expr::{Expr, Pattern};
use crate::format::{self, Codec, KeyFormat};
use crate::record::{Value, ValueError, excerpt};
use anabranch_types::{Millis, Topic};

/// A task that keeps stopping for new topics still forgets a refusal after this long.
const MAX_REFUSAL_AGE_MS: Millis = 10_000;

/// A compiled `topic_from`.
pub struct RouteSpec {
    pub topic: Expr,
    pub allow: Arc<Pattern>,
    /// The topics that feed this flow.
    pub upstream: BTreeSet<Topic>,
    pub codec: Arc<dyn Codec>,
    pub key_format: KeyFormat,
}

/// What a task has been told of the topics that its records picked.
#[derive(Default)]
pub struct Routes {
    /// Indexes into the outbox.
    outputs: BTreeMap<Topic, usize>,
    refusals: BTreeMap<Topic, Refusal>,
}

/// Why a topic cannot be written.
struct Refusal {
    reason: &'static str,
    told_at: Millis,
    /// Whether a record has been rejected for this reason.
    is_used: bool,
}

impl Routes {
    /// Takes the index of `topic` in the outbox, or the reason that it cannot be written.
    pub fn learn(&mut self, topic: Topic, answer: Result<usize, &'static str>, now: Millis) {
        match answer {
            Ok(output) => drop(self.outputs.insert(topic, output)),
            Err(reason) => drop(self.refusals.insert(topic, Refusal { reason, told_at: now, is_used: false })),
        }
    }

    /// Ends an epoch. A missing topic may be created at any time, so used refusals are dropped and the next epoch asks
    /// again. They are kept if the task `is_stopped`, because its next record may need several answers at once.
    pub fn seal(&mut self, is_stopped: bool, now: Millis) {
        self.refusals
            .retain(|_, refusal| (is_stopped || !refusal.is_used) && now - refusal.told_at < MAX_REFUSAL_AGE_MS);
    }
}

#[derive(Clone)]
pub struct Route {
    spec: Arc<RouteSpec>,
    /// The names that this step has checked.
    outputs: foldhash::HashMap<smol_str::SmolStr, RouteTarget>,
    key: Vec<u8>,
    value: Vec<u8>,
}

/// A topic's index into the outbox, and the formats under its own subjects.
#[derive(Clone)]
struct RouteTarget {
    index: usize,
    codec: Arc<dyn Codec>,
    key_format: KeyFormat,
}

impl Route {
    pub fn new(spec: RouteSpec) -> Self {
        Self { spec: Arc::new(spec), outputs: Default::default(), key: Vec::new(), value: Vec::new() }
    }

    #[cold]
    fn resolve(&self, name: &str, cx: &mut OperatorContext<'_>) -> Result<usize, OperatorError> {
        let refuse = |reason| ValueError::new(format!("`topic_from` gave {}, which {reason}", excerpt(name))).into();
        let topic = match Topic::parse(name) {
            Err(_) => return Err(refuse("is not a valid topic name")),
            Ok(_) if !self.spec.allow.is_match(name) => return Err(refuse("does not match `allow`")),
            Ok(topic) if self.spec.upstream.contains(&topic) => return Err(refuse("feeds this very flow")),
            Ok(topic) => topic,
        };
        let routes = &mut cx.shared.outbox.routes;
        if let Some(refusal) = routes.refusals.get_mut(&topic) {
            refusal.is_used = true;
            return Err(refuse(refusal.reason));
        }
        routes.outputs.get(&topic).copied().ok_or_else(|| OperatorError::Blocked(Box::new(Request::Topic(topic))))
    }
}

impl Operator for Route {
    fn picks_topics(&self) -> bool {
        true
    }

    fn prepare(&mut self, after: Needs) -> Needs {
        after.reading(self.spec.topic.reads())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let name = match self.spec.topic.eval(&cx.env(record))? {
            Value::Text(name) => name,
            other => {
                return Err(ValueError::new(format!("`topic_from` must give text, not {}", other.type_name())).into());
            }
        };
        let output = match self.outputs.get(&name) {
            Some(output) => output,
            None => {
                let (mut codec, mut key_format) = (self.spec.codec.clone(), self.spec.key_format.clone());
                format::bind(&mut codec, &cx.shared.schemas, &name);
                key_format.bind(&cx.shared.schemas, &name);
                let output = RouteTarget { index: self.resolve(&name, cx)?, codec, key_format };
                &*self.outputs.entry(name).or_insert(output)
            }
        };
        let key = output.key_format.encode_read(record.key, record.wire_key, &mut self.key)?;
        let value = format::encode(&*output.codec, &record.value, &mut self.value)?;
        cx.write_to(output.index, record.time, key, value, record.headers)?;
        cx.shared.counters.records_out += 1;
        Ok(())
    }
}
