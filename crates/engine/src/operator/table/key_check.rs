//! Stops a lookup that can never match because Kafka Connect has wrapped the keys of one side, as in `Struct{id=1}`.
//!
//! One task cannot tell: a single key in quotes may be ordinary text, and a wrapped key is not in the partition of its
//! id. So the tasks of an instance pool the first keys of both sides. They stop only if all three of these hold:
//!
//! - All keys of one side are wrapped.
//! - No key of the other side is wrapped in the same way.
//! - Some id is on both sides, or there are many wrapped keys.

use std::hash::BuildHasher;
use std::sync::{Arc, Weak};

use foldhash::HashSet;
use foldhash::fast::FixedState;
use parking_lot::Mutex;

use super::connect::Wrapping;
use super::{GlobalTable, ROWS, debezium, find_value};
use crate::operator::scan::SCAN_KEYS;
use crate::operator::{KeyExpr, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::record::{Value, excerpt};

/// How many keys of a side each task looks at.
const SAMPLE_KEYS: u32 = 10_000;
/// So many different keys are not all wrapped by chance.
const MANY_KEYS: usize = 20;

/// The indexes of the two sides in the arrays below.
const TABLE: usize = 0;
const RECORDS: usize = 1;

/// Where the keys of one side come from.
#[derive(Clone, Copy, PartialEq)]
pub enum KeyOrigin {
    /// They are as a producer wrote them.
    Text,
    /// A `key_format` has decoded them, so any quotes are the key's own.
    Decoded,
    /// The topology has made them.
    Computed,
}

/// One lookup's check, as one task holds it.
#[derive(Clone)]
pub struct KeyCheck {
    origins: [KeyOrigin; 2],
    /// Where the tasks find the pooled keys. The reference is weak, so that each run of a plan, such as each of its
    /// tests, begins with no keys.
    of_run: Arc<Mutex<Weak<Mutex<KeySamples>>>>,
    seen: Arc<Mutex<KeySamples>>,
    keys_left: [u32; 2],
}

/// The keys that the tasks have pooled.
#[derive(Default)]
struct KeySamples {
    sides: [Option<SideSample>; 2],
    has_common_id: bool,
    /// Whether the check has passed: one side has keys of two forms, or both sides have the same form, as they do after
    /// any match.
    has_passed: bool,
}

/// The keys of one side, which so far have one form.
struct SideSample {
    wrapping: Option<Wrapping>,
    example: String,
    has_change_events: bool,
    /// A `Struct{…}` of several fields has no id to compare, and is no ordinary text either.
    has_unreadable: bool,
    id_hashes: HashSet<u64>,
}

impl KeyCheck {
    pub fn new(table: KeyOrigin, records: KeyOrigin) -> Self {
        Self { origins: [table, records], of_run: Arc::default(), seen: Arc::default(), keys_left: [0; 2] }
    }

    /// The step for the table's changes. With `has_state`, it can also read the rows that are stored.
    pub fn of_table(&self, has_state: bool) -> impl Operator + use<> {
        KeySampler { check: self.clone(), side: TABLE, has_state, key: None, buffer: Vec::new() }
    }

    /// The step for the records of a lookup that does not call [`Self::note_lookup`] itself.
    pub fn of_records(&self, key: Option<KeyExpr>) -> impl Operator + use<> {
        KeySampler { check: self.clone(), side: RECORDS, has_state: false, key, buffer: Vec::new() }
    }

    /// Joins the pool of the plan's other tasks, or starts a new pool.
    pub fn open(&mut self) {
        let mut of_run = self.of_run.lock();
        self.seen = of_run.upgrade().unwrap_or_default();
        *of_run = Arc::downgrade(&self.seen);
        self.keys_left = [SAMPLE_KEYS; 2];
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.keys_left[RECORDS] == 0
    }

    /// Takes a key that is looked up in `global`, or else in the task's state.
    #[cold]
    pub fn note_lookup(
        &mut self,
        key: &[u8],
        global: Option<&GlobalTable>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        if self.keys_left[RECORDS] == SAMPLE_KEYS {
            match global {
                Some(table) => table
                    .some_keys(SAMPLE_KEYS as usize)
                    .iter()
                    .try_for_each(|key| self.note(TABLE, key, |_| table.get(key), cx))?,
                None => self.note_stored(cx)?,
            }
        }
        self.note(RECORDS, key, |_| None, cx)
    }

    fn note_stored(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        for stored in cx.state_mut().keys(&[ROWS], &[ROWS + 1], SCAN_KEYS)? {
            let key = &stored[1..];
            self.note(TABLE, key, |cx| find_value(key, &mut Vec::new(), cx.state_mut()).ok()?, cx)?;
        }
        Ok(())
    }

    fn note(
        &mut self,
        side: usize,
        key: &[u8],
        row: impl FnOnce(&mut OperatorContext<'_>) -> Option<Value>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        if self.keys_left[side] == 0 {
            return Ok(());
        }
        let mut seen = self.seen.lock();
        seen.add(side, key, || row(cx));
        if let Some(mismatch) = seen.mismatch(self.origins) {
            // Not an error of the record: `errors: skip` would drop them all.
            return Err(cx.stop(format_args!("{mismatch}")));
        }
        self.keys_left[side] -= 1;
        if seen.has_passed {
            self.keys_left = [0; 2];
        }
        Ok(())
    }
}

impl KeySamples {
    fn add(&mut self, side: usize, key: &[u8], row: impl FnOnce() -> Option<Value>) {
        let wrapping = Wrapping::of(key);
        let is_alike = |side: usize| self.sides[side].as_ref().map(|keys| keys.wrapping == wrapping);
        if self.has_passed || is_alike(side) == Some(false) || is_alike(1 - side) == Some(true) {
            *self = Self { has_passed: true, ..Self::default() };
            return;
        }
        let id = wrapping.and_then(|_| debezium::id_in(key));
        let hash = FixedState::default().hash_one(id.as_deref().unwrap_or(key));
        self.has_common_id |= self.sides[1 - side].as_ref().is_some_and(|other| other.id_hashes.contains(&hash));
        let keys = self.sides[side].get_or_insert_with(|| SideSample {
            wrapping,
            example: excerpt(&String::from_utf8_lossy(key)),
            has_change_events: wrapping.is_some() && row().is_some_and(|row| debezium::looks_like_change(&row)),
            has_unreadable: false,
            id_hashes: HashSet::default(),
        });
        keys.has_unreadable |= wrapping == Some(Wrapping::Struct) && id.is_none();
        keys.id_hashes.insert(hash);
    }

    fn mismatch(&self, origins: [KeyOrigin; 2]) -> Option<String> {
        let [Some(table), Some(records)] = &self.sides else { return None };
        let mut sides = [("table", table), ("source", records)].into_iter().zip(origins);
        let (side, keys, wrapping) = sides.find_map(|((side, keys), origin)| {
            let wrapping = keys.wrapping?;
            let is_producers =
                origin == KeyOrigin::Text || origin == KeyOrigin::Decoded && wrapping == Wrapping::Object;
            let is_certain = self.has_common_id || keys.has_unreadable || keys.id_hashes.len() >= MANY_KEYS;
            (is_producers && is_certain).then_some((side, keys, wrapping))
        })?;
        let advice = match (keys.has_change_events, side) {
            (true, _) => "`envelope: debezium`, since its values look like Debezium's change events".into(),
            (false, "table") => {
                format!("{}, or `envelope: debezium` if the topic holds Debezium's change events", wrapping.advice())
            }
            (false, _) => wrapping.advice().to_owned(),
        };
        Some(format!(
            "keys such as {} cannot match the table's, such as {}, since those of the {side} are wrapped as Kafka \
             Connect writes them; on the {side}, set {advice}; or set `key_format: bytes` to match such keys as they \
             are. With `on_state_loss: allow`, a table is then read again",
            records.example, table.example,
        ))
    }
}

/// The operator that gives the keys of one side to the check. It emits nothing.
#[derive(Clone)]
struct KeySampler {
    check: KeyCheck,
    side: usize,
    has_state: bool,
    key: Option<KeyExpr>,
    buffer: Vec<u8>,
}

impl Operator for KeySampler {
    fn prepare(&mut self, after: Needs) -> Needs {
        if let Some(key) = &self.key { after.reading(key.expr.reads()) } else { after }
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.check.open();
        if self.has_state { self.check.note_stored(cx) } else { Ok(()) }
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        if self.check.keys_left[self.side] == 0 || record.value.is_null() {
            return Ok(());
        }
        let key = match &self.key {
            // The lookup reports a key that fails.
            Some(key) => (key.write(&cx.env(record), &mut self.buffer) == Ok(true)).then_some(&self.buffer[..]),
            None => record.key,
        };
        let side = self.side;
        key.map_or(Ok(()), |key| {
            self.check.note(side, key, |_| record.value.to_value().ok().filter(|_| side == TABLE), cx)
        })
    }

    fn retire(&mut self, _: Port, _: &Record<'_>, _: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        Ok(())
    }
}
