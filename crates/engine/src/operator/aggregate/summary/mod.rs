//! A **summary** is the partial aggregate of some records of one group: one accumulator for each aggregate call.
//!
//! Summaries add up to the same result in any order and grouping, which is what allows pre-aggregation and slices. A
//! summary's encoded size does not grow with the number of records, because large bags keep their entries in [`Pages`].

mod accumulator;
mod bag;
mod condense;
mod entry;
mod function;
mod pages;
mod total;

pub use bag::{Bag, MIN_SPLIT_ENTRIES};
pub use entry::{BagEntry, Direction};
pub use function::CompiledCall;
pub use pages::{Pages, collect_garbage, count_arrivals};

use std::sync::Arc;

use super::codec::{put, take};
use crate::expr::Env;
use crate::operator::OperatorError;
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

/// The partial aggregate of some records. The default is only a placeholder: it has no accumulators.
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
    foreign_accumulators: Vec<ForeignAccumulator>,
}

/// The accumulator of a call that only another revision has.
///
/// During an edit, the two halves of an aggregate can run different revisions. Where records are retracted, such an
/// accumulator is kept up to date like any other. Otherwise, once this task learned of the call, it could subtract what
/// was never added, or keep what had been retracted.
#[derive(Clone, Debug)]
struct ForeignAccumulator {
    tag: Box<[u8]>,
    function: Function,
    accumulator: Accumulator,
}

impl Summary {
    pub fn empty(calls: &[CompiledCall]) -> Self {
        let accumulators = calls.iter().map(|call| Accumulator::empty(call.function)).collect();
        Self { time: Millis::MIN, accumulators, ..Self::default() }
    }

    /// Overwrites this with the summary of one record, apart from `by` and `wire_key`. The summary must have no pages.
    /// Returns whether it holds only integers, and so is known to be small.
    #[inline]
    pub fn read(&mut self, calls: &[CompiledCall], env: &Env<'_>) -> Result<bool, ValueError> {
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
            read().map_err(|error| call.in_field(error))?;
        }
        Ok(is_all_plain)
    }

    /// Shifts the arrival numbers, because `earlier` records arrived before this summary's. It must have no pages.
    pub fn shift_arrivals(&mut self, calls: &[CompiledCall], earlier: u64) {
        for (call, accumulator) in calls.iter().zip(&mut self.accumulators) {
            if let (true, Accumulator::Bag(bag)) = (call.function.goes_by_time(), accumulator) {
                bag.shift_arrivals(earlier);
            }
        }
    }

    #[inline]
    pub fn check(&self, other: &Self, calls: &[CompiledCall]) -> Result<(), ValueError> {
        let mut pairs = self.accumulators.iter().zip(&other.accumulators).zip(calls);
        pairs.try_for_each(|((ours, theirs), call)| {
            ours.check(theirs, call.function).map_err(|error| call.in_field(error))
        })
    }

    /// Whether a comparison that fails for one of the two would fail for the other.
    pub fn compares_like(&self, other: &Self, calls: &[CompiledCall]) -> bool {
        let mut pairs = self.accumulators.iter().zip(&other.accumulators).zip(calls);
        pairs.all(|((ours, theirs), call)| !call.function.compares() || ours.is_empty() == theirs.is_empty())
    }

    /// Whether it has only numbers and single values, which never need pages to keep the best.
    #[inline]
    pub fn is_flat(&self) -> bool {
        self.foreign_accumulators.is_empty() && !self.accumulators.iter().any(|own| matches!(own, Accumulator::Bag(_)))
    }

    #[inline]
    pub fn add(
        &mut self,
        other: &Self,
        calls: &[CompiledCall],
        keep: Keep,
        pages: &mut Pages<'_>,
    ) -> Result<(), OperatorError> {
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
            Keep::Best if self.foreign_accumulators.is_empty() => Ok(()),
            Keep::Best => {
                self.foreign_accumulators.drain(..).try_for_each(|foreign| discard(&foreign.accumulator, pages))
            }
            Keep::All => other.foreign_accumulators.iter().try_for_each(|theirs| {
                self.foreign_accumulator_for(theirs).add(&theirs.accumulator, theirs.function, None, pages)
            }),
        }
    }

    /// Takes back what was added with [`Keep::All`].
    pub fn subtract(
        &mut self,
        other: &Self,
        calls: &[CompiledCall],
        pages: &mut Pages<'_>,
    ) -> Result<(), OperatorError> {
        self.records = self.records.saturating_sub(other.records);
        for ((ours, theirs), call) in self.accumulators.iter_mut().zip(&other.accumulators).zip(calls) {
            ours.subtract(theirs, call.function, pages)?;
        }
        for theirs in &other.foreign_accumulators {
            self.foreign_accumulator_for(theirs).subtract(&theirs.accumulator, theirs.function, pages)?;
        }
        self.foreign_accumulators.retain(|foreign| !foreign.accumulator.is_empty());
        Ok(())
    }

    fn foreign_accumulator_for(&mut self, theirs: &ForeignAccumulator) -> &mut Accumulator {
        let at = self.foreign_accumulators.iter().position(|ours| ours.tag == theirs.tag).unwrap_or_else(|| {
            let ForeignAccumulator { tag, function, .. } = theirs;
            let accumulator = Accumulator::empty(*function);
            self.foreign_accumulators.push(ForeignAccumulator { tag: tag.clone(), function: *function, accumulator });
            self.foreign_accumulators.len() - 1
        });
        &mut self.foreign_accumulators[at].accumulator
    }

    /// The result of the call at `at`.
    pub fn result(&self, calls: &[CompiledCall], at: usize, pages: &mut Pages<'_>) -> Result<Value, OperatorError> {
        self.accumulators[at].result(&calls[at], pages)
    }

    /// Empties the accumulator with this tag.
    pub fn forget(&mut self, tag: &[u8], calls: &[CompiledCall], pages: &mut Pages<'_>) -> Result<(), OperatorError> {
        for (call, accumulator) in calls.iter().zip(&mut self.accumulators).filter(|(call, _)| call.tag == tag) {
            discard(&std::mem::replace(accumulator, Accumulator::empty(call.function)), pages)?;
        }
        let mut foreign_accumulators = self.foreign_accumulators.extract_if(.., |foreign| *foreign.tag == *tag);
        foreign_accumulators.try_for_each(|foreign| discard(&foreign.accumulator, pages))
    }

    /// Summaries with no pages that add up to this one, each small enough to send.
    pub fn split(&self, calls: &[CompiledCall], pages: &mut Pages<'_>) -> Result<Vec<Self>, OperatorError> {
        const PIECE_BYTES: usize = 8 << 10;
        let functions =
            || calls.iter().map(|call| call.function).chain(self.foreign_accumulators.iter().map(|own| own.function));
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
                bytes += size_of::<BagEntry>() + entry.weight();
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
        self.accumulators.iter_mut().chain(self.foreign_accumulators.iter_mut().map(|foreign| &mut foreign.accumulator))
    }

    /// Leaves the summary's pages to the garbage collector. Whoever deletes a stored summary must call this.
    pub fn discard(&self, pages: &mut Pages<'_>) -> Result<(), OperatorError> {
        self.all().try_for_each(|accumulator| discard(accumulator, pages))
    }

    fn all(&self) -> impl Iterator<Item = &Accumulator> {
        self.accumulators.iter().chain(self.foreign_accumulators.iter().map(|foreign| &foreign.accumulator))
    }

    pub fn size_bytes(&self) -> usize {
        let by: usize = self.by.iter().map(|value| size_of::<Value>() + value.weight()).sum();
        let foreign_accumulators: usize =
            self.foreign_accumulators.iter().map(|foreign| foreign.accumulator.size_bytes()).sum();
        let key = self.wire_key.as_deref().map_or(0, WireKey::memory_bytes);
        by + key + foreign_accumulators + self.accumulators.iter().map(Accumulator::size_bytes).sum::<usize>()
    }

    /// Empty accumulators are left out.
    pub fn encode(&self, calls: &[CompiledCall], out: &mut Vec<u8>) {
        let known = self.accumulators.iter().filter(|own| !own.is_empty()).count();
        let foreign_count = self.foreign_accumulators.iter().filter(|foreign| !foreign.accumulator.is_empty()).count();
        put(
            &(self.time, self.records, self.by.len() + usize::from(self.wire_key.is_some()), known + foreign_count),
            out,
        );
        WireKey::write(self.wire_key.as_deref(), out);
        self.by.iter().for_each(|value| binary::write(value, out));
        let mut write = |tag: &[u8], accumulator: &Accumulator| {
            if !accumulator.is_empty() {
                out.extend_from_slice(tag);
                accumulator.encode(out);
            }
        };
        calls.iter().zip(&self.accumulators).for_each(|(call, accumulator)| write(&call.tag, accumulator));
        self.foreign_accumulators.iter().for_each(|foreign| write(&foreign.tag, &foreign.accumulator));
    }

    /// Decodes into this summary, which must have no pages. A call with no encoded accumulator gets an empty one.
    pub fn decode(&mut self, calls: &[CompiledCall], input: &mut &[u8]) -> Option<()> {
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
        self.foreign_accumulators.clear();
        // Accumulators are normally written in the order of the calls, so each search starts after the last match.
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
                    self.foreign_accumulators.extend(Function::numbered(number).map(|function| ForeignAccumulator {
                        tag,
                        function,
                        accumulator,
                    }));
                }
            }
        }
        Some(())
    }

    pub fn decoded(calls: &[CompiledCall], input: &mut &[u8]) -> Option<Self> {
        let mut summary = Self::empty(calls);
        summary.decode(calls, input).map(|()| summary)
    }
}

fn discard(accumulator: &Accumulator, pages: &mut Pages<'_>) -> Result<(), OperatorError> {
    if let Accumulator::Bag(bag) = accumulator { bag.discard(pages) } else { Ok(()) }
}
