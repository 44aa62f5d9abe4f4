//! What an aggregate knows of some records of one group, and its stored and exchanged forms.
//!
//! Summaries add up to the same result in any order and grouping. Their encoded size does not grow with the number of
//! records, since large bags keep their entries in [`Pages`].

mod accumulator;
mod bag;
mod condense;
mod entry;
mod function;
mod pages;
mod total;

pub use bag::{Bag, MIN_SPLIT_ENTRIES};
pub use entry::{Direction, Entry};
pub use function::Call;
pub use pages::{Pages, collect_garbage, count_arrivals};

use std::sync::Arc;

use super::codec::{put, take};
use crate::expr::Env;
use crate::operator::Fault;
use crate::record::{Value, ValueError, WireKey, binary, same_name};
use accumulator::Accumulator;
use anabranch_types::Millis;
use function::Function;

/// How much of what is added a summary keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// Only what its results need.
    Best,
    /// All, so that it can be subtracted again.
    All,
}

/// The default is only a placeholder: it has no accumulators.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// The values of the named `by` fields.
    pub by: Vec<Value>,
    /// The bytes of the first record's key, where that is the group. It is stored as one more of `by`.
    pub wire_key: Option<Arc<WireKey>>,
    /// The highest event time that was ever added.
    pub time: Millis,
    pub records: u64,
    /// One for each call.
    accumulators: Vec<Accumulator>,
    strangers: Vec<Stranger>,
}

/// The accumulator of a call that only another revision has.
///
/// Where records are taken back it is kept up like any other. Otherwise, once the call was known here, it could lose
/// what it was never given, or keep what has gone.
#[derive(Clone, Debug)]
struct Stranger {
    tag: Box<[u8]>,
    function: Function,
    accumulator: Accumulator,
}

impl Summary {
    pub fn empty(calls: &[Call]) -> Self {
        let accumulators = calls.iter().map(|call| Accumulator::empty(call.function)).collect();
        Self { time: Millis::MIN, accumulators, ..Self::default() }
    }

    /// Becomes the summary of one record, but for `by` and `wire_key`. It must have no pages. Returns whether it has only integers.
    #[inline]
    pub fn read(&mut self, calls: &[Call], env: &Env<'_>) -> Result<bool, ValueError> {
        (self.time, self.records) = (env.timestamp, 1);
        let mut is_all_plain = self.by.is_empty() && self.wire_key.is_none();
        for (call, accumulator) in calls.iter().zip(&mut self.accumulators) {
            let is_plain = match (&call.item, call.function) {
                (None, _) => accumulator.start_plain(1),
                (Some(item), Function::Sum | Function::Avg | Function::Min | Function::Max) => {
                    matches!(item.peek(env), Some(Value::Int(int)) if accumulator.start_plain(*int))
                }
                _ => false,
            };
            if is_plain {
                continue;
            }
            is_all_plain = false;
            let mut read = || {
                accumulator.clear();
                let item = match call.item.as_ref().map_or(Ok(Value::Bool(true)), |item| item.eval(env)) {
                    Err(error) if error.is_missing() && call.function == Function::Count => Value::Null,
                    item => item?,
                };
                if item.is_null() {
                    return Ok(());
                }
                match call.order.as_ref().map(|order| order.eval(env)).transpose()? {
                    Some(Value::Null) => Ok(()),
                    order => accumulator.start(call.function, item, order, env.timestamp),
                }
            };
            read().map_err(|error| call.blame(error))?;
        }
        Ok(is_all_plain)
    }

    /// Notes that `earlier` records arrived before its own. It must have no pages.
    pub fn stamp(&mut self, calls: &[Call], earlier: u64) {
        for (call, accumulator) in calls.iter().zip(&mut self.accumulators) {
            if let (true, Accumulator::Bag(bag)) = (call.function.goes_by_time(), accumulator) {
                bag.stamp(earlier);
            }
        }
    }

    #[inline]
    pub fn check(&self, other: &Self, calls: &[Call]) -> Result<(), ValueError> {
        let mut pairs = self.accumulators.iter().zip(&other.accumulators).zip(calls);
        pairs
            .try_for_each(|((ours, theirs), call)| ours.check(theirs, call.function).map_err(|error| call.blame(error)))
    }

    /// Whether a comparison that fails for one of the two would fail for the other.
    pub fn compares_like(&self, other: &Self, calls: &[Call]) -> bool {
        let mut pairs = self.accumulators.iter().zip(&other.accumulators).zip(calls);
        pairs.all(|((ours, theirs), call)| !call.function.compares() || ours.is_empty() == theirs.is_empty())
    }

    /// Whether it has only numbers and single values, which never need pages to keep the best.
    #[inline]
    pub fn is_flat(&self) -> bool {
        self.strangers.is_empty() && !self.accumulators.iter().any(|own| matches!(own, Accumulator::Bag(_)))
    }

    #[inline]
    pub fn add(&mut self, other: &Self, calls: &[Call], keep: Keep, pages: &mut Pages<'_>) -> Result<(), Fault> {
        if self.by.len() < other.by.len() {
            self.by.clone_from(&other.by);
        }
        if other.wire_key.is_some() && self.wire_key.is_none() {
            self.wire_key.clone_from(&other.wire_key);
        }
        self.time = self.time.max(other.time);
        self.records = self.records.saturating_add(other.records);
        for ((ours, theirs), call) in self.accumulators.iter_mut().zip(&other.accumulators).zip(calls) {
            ours.add(theirs, call.function, (keep == Keep::Best).then_some(call.limit), pages)?;
        }
        match keep {
            Keep::Best if self.strangers.is_empty() => Ok(()),
            Keep::Best => self.strangers.drain(..).try_for_each(|stranger| discard(&stranger.accumulator, pages)),
            Keep::All => other.strangers.iter().try_for_each(|theirs| {
                self.stranger_like(theirs).add(&theirs.accumulator, theirs.function, None, pages)
            }),
        }
    }

    /// Takes back what was added with [`Keep::All`].
    pub fn subtract(&mut self, other: &Self, calls: &[Call], pages: &mut Pages<'_>) -> Result<(), Fault> {
        self.records = self.records.saturating_sub(other.records);
        for ((ours, theirs), call) in self.accumulators.iter_mut().zip(&other.accumulators).zip(calls) {
            ours.subtract(theirs, call.function, pages)?;
        }
        for theirs in &other.strangers {
            self.stranger_like(theirs).subtract(&theirs.accumulator, theirs.function, pages)?;
        }
        self.strangers.retain(|stranger| !stranger.accumulator.is_empty());
        Ok(())
    }

    fn stranger_like(&mut self, theirs: &Stranger) -> &mut Accumulator {
        let at = self.strangers.iter().position(|ours| ours.tag == theirs.tag).unwrap_or_else(|| {
            let Stranger { tag, function, .. } = theirs;
            let accumulator = Accumulator::empty(*function);
            self.strangers.push(Stranger { tag: tag.clone(), function: *function, accumulator });
            self.strangers.len() - 1
        });
        &mut self.strangers[at].accumulator
    }

    /// The result of the call at `at`.
    pub fn result(&self, calls: &[Call], at: usize, pages: &mut Pages<'_>) -> Result<Value, Fault> {
        self.accumulators[at].result(&calls[at], pages)
    }

    /// Empties the accumulator with this tag.
    pub fn forget(&mut self, tag: &[u8], calls: &[Call], pages: &mut Pages<'_>) -> Result<(), Fault> {
        for (call, accumulator) in calls.iter().zip(&mut self.accumulators).filter(|(call, _)| call.tag == tag) {
            discard(&std::mem::replace(accumulator, Accumulator::empty(call.function)), pages)?;
        }
        let mut strangers = self.strangers.extract_if(.., |stranger| *stranger.tag == *tag);
        strangers.try_for_each(|stranger| discard(&stranger.accumulator, pages))
    }

    /// Summaries with no pages that add up to this one, each small enough to send.
    pub fn split(&self, calls: &[Call], pages: &mut Pages<'_>) -> Result<Vec<Self>, Fault> {
        const PIECE_BYTES: usize = 8 << 10;
        let functions = || calls.iter().map(|call| call.function).chain(self.strangers.iter().map(|own| own.function));
        let mut blank = Self { records: 0, ..self.clone() };
        blank.all_mut().zip(functions()).for_each(|(own, function)| *own = Accumulator::empty(function));

        let mut pieces = vec![self.clone()];
        for (at, (accumulator, function)) in self.all().zip(functions()).enumerate() {
            let Accumulator::Bag(bag) = accumulator else { continue };
            if !bag.has_pages() {
                continue;
            }
            let (mut bags, mut bytes) = (Vec::<Bag>::new(), PIECE_BYTES);
            bag.for_each(pages, |entry, _| {
                if bytes >= PIECE_BYTES {
                    bags.push(Bag::default());
                    bytes = 0;
                }
                bytes += size_of::<Entry>() + entry.weight();
                bags.last_mut().map_or(Ok(()), |last| last.insert(entry, function.direction(), &mut Pages::Absent))
            })?;
            pieces[0].all_mut().skip(at).take(1).for_each(|own| *own = Accumulator::empty(function));
            for bag in bags {
                let mut piece = blank.clone();
                if let Some(own) = piece.all_mut().nth(at) {
                    *own = Accumulator::Bag(bag);
                }
                pieces.push(piece);
            }
        }
        Ok(pieces)
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut Accumulator> {
        self.accumulators.iter_mut().chain(self.strangers.iter_mut().map(|stranger| &mut stranger.accumulator))
    }

    /// Gives up its pages, as every stored summary must when it goes.
    pub fn discard(&self, pages: &mut Pages<'_>) -> Result<(), Fault> {
        self.all().try_for_each(|accumulator| discard(accumulator, pages))
    }

    fn all(&self) -> impl Iterator<Item = &Accumulator> {
        self.accumulators.iter().chain(self.strangers.iter().map(|stranger| &stranger.accumulator))
    }

    pub fn size_bytes(&self) -> usize {
        let by: usize = self.by.iter().map(|value| size_of::<Value>() + value.weight()).sum();
        let strangers: usize = self.strangers.iter().map(|stranger| stranger.accumulator.size_bytes()).sum();
        let key = self.wire_key.as_deref().map_or(0, WireKey::memory_bytes);
        by + key + strangers + self.accumulators.iter().map(Accumulator::size_bytes).sum::<usize>()
    }

    /// Empty accumulators are left out.
    pub fn encode(&self, calls: &[Call], out: &mut Vec<u8>) {
        let known = self.accumulators.iter().filter(|own| !own.is_empty()).count();
        let strange = self.strangers.iter().filter(|stranger| !stranger.accumulator.is_empty()).count();
        put(&(self.time, self.records, self.by.len() + usize::from(self.wire_key.is_some()), known + strange), out);
        WireKey::write(self.wire_key.as_deref(), out);
        self.by.iter().for_each(|value| binary::write(value, out));
        let mut write = |tag: &[u8], accumulator: &Accumulator| {
            if !accumulator.is_empty() {
                out.extend_from_slice(tag);
                accumulator.encode(out);
            }
        };
        calls.iter().zip(&self.accumulators).for_each(|(call, accumulator)| write(&call.tag, accumulator));
        self.strangers.iter().for_each(|stranger| write(&stranger.tag, &stranger.accumulator));
    }

    /// Reads over one that has no pages. An accumulator that is missing is empty.
    pub fn decode(&mut self, calls: &[Call], input: &mut &[u8]) -> Option<()> {
        let (by, written): (usize, usize);
        (self.time, self.records, by, written) = take(input)?;
        self.by.clear();
        self.wire_key = None;
        for _ in 0..by {
            match WireKey::read(input)? {
                Some(key) => self.wire_key = Some(key.into()),
                None => self.by.push(binary::read(input).ok()?),
            }
        }
        self.accumulators.iter_mut().for_each(Accumulator::clear);
        self.strangers.clear();
        let mut usual = 0;
        for _ in 0..written {
            match (usual..calls.len())
                .chain(0..usual)
                .find(|at| input.get(..calls[*at].tag.len()).is_some_and(|tag| same_name(tag, &calls[*at].tag)))
            {
                Some(at) => {
                    *input = &input[calls[at].tag.len()..];
                    self.accumulators[at].decode_over(input)?;
                    usual = at + 1;
                }
                None => {
                    let tagged = *input;
                    let (number, ..): (u8, usize, &str) = take(input)?;
                    let (tag, accumulator) = (tagged[..tagged.len() - input.len()].into(), Accumulator::decode(input)?);
                    self.strangers.extend(Function::numbered(number).map(|function| Stranger {
                        tag,
                        function,
                        accumulator,
                    }));
                }
            }
        }
        Some(())
    }

    pub fn decoded(calls: &[Call], input: &mut &[u8]) -> Option<Self> {
        let mut summary = Self::empty(calls);
        summary.decode(calls, input).map(|()| summary)
    }
}

fn discard(accumulator: &Accumulator, pages: &mut Pages<'_>) -> Result<(), Fault> {
    if let Accumulator::Bag(bag) = accumulator { bag.discard(pages) } else { Ok(()) }
}
