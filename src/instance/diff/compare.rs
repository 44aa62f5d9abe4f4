//! Pairs the records of two versions by their digests, and counts the pairs and the records that are left.
//!
//! A row is paired by its key. An event is paired with the one made from the same input record or, where that is not
//! known, with one of the same key and time.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use super::{OutputDiff, OutputDiffs};
use anabranch_engine::input::OutputRecord;
use anabranch_engine::operator::Label;
use anabranch_engine::plan::{DiffPlan, Plan};

/// How many examples of each kind of difference an output gets.
const EXAMPLES: usize = 3;

/// The digests of one event or row.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint {
    content: u64,
    /// Of the input record, or 0 if that is unknown.
    input: u64,
    /// Of the key and, for an event, the time.
    identity: u64,
}

/// A record, and how many the version had written before it.
type Numbered = (usize, Fingerprint);

/// All that one version has written.
#[derive(Default)]
pub struct Outputs {
    topics: BTreeMap<String, Output>,
    written: usize,
    kept: usize,
}

#[derive(Default)]
struct Output {
    has_rows: bool,
    events: Vec<Numbered>,
    /// By identity.
    rows: HashMap<u64, Numbered>,
}

/// A difference that is to be shown: a record of the running version, of the edited one, or of both.
pub struct Chosen {
    pub topic: String,
    pub old: Option<Fingerprint>,
    pub new: Option<Fingerprint>,
}

pub fn digest(data: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(data)
}

impl Fingerprint {
    pub fn of(record: &OutputRecord, label: &Label) -> Self {
        // A row's time is that of its last change, and no part of its content.
        let time = (*label != Label::Row).then_some(record.time);
        let identity = digest((&record.key, time));
        let input = if let Label::Input(place) = label { digest(place) } else { 0 };
        Self { content: digest((identity, &record.value, &record.headers)), input, identity }
    }
}

impl Outputs {
    /// Starts with every topic that `plan` names, so that one which gets no record is reported too.
    pub fn of(plan: &Plan) -> Self {
        let named = plan.layout().stages.keys().flat_map(|stage| plan.outputs(stage));
        let topics = named
            .filter(|output| output.topic.as_str() != DiffPlan::FAILURES)
            .map(|output| (output.topic.to_string(), Output { has_rows: output.rows, ..Output::default() }));
        Self { topics: topics.collect(), written: 0, kept: 0 }
    }

    pub fn add(&mut self, mut record: OutputRecord) {
        let label = Label::take(&mut record);
        let print = Fingerprint::of(&record, &label);
        let (output, numbered) = (self.topics.entry(record.topic).or_default(), (self.written, print));
        self.written += 1;
        output.has_rows |= label == Label::Row;
        match label {
            Label::Row if record.value.is_none() => drop(output.rows.remove(&print.identity)),
            Label::Row => self.kept += usize::from(output.rows.insert(print.identity, numbered).is_none()),
            _ => {
                output.events.push(numbered);
                self.kept += 1;
            }
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.kept * size_of::<Numbered>()
    }
}

/// The counts of each output, and the differences to show.
pub fn compare(mut before: Outputs, mut after: Outputs) -> (OutputDiffs, Vec<Chosen>) {
    let (mut diffs, mut chosen) = (OutputDiffs::new(), Vec::new());
    for topic in before.topics.keys() {
        after.topics.entry(topic.clone()).or_default();
    }
    for (topic, new) in after.topics {
        let old = before.topics.remove(&topic).unwrap_or_default();
        let mut pairing = Pairing { diff: OutputDiff::default(), changed: Vec::new() };
        pairing.diff.rows = (old.has_rows || new.has_rows) && old.events.is_empty() && new.events.is_empty();
        let [mut old, mut new] = [old, new].map(|mut output| {
            output.events.extend(output.rows.into_values());
            output.events
        });

        // The surest matches go first, so that they do not lose their partners to a guess.
        let known = |print: &Fingerprint| (print.input != 0).then_some(print.input);
        pairing.pair(&mut old, &mut new, |print| Some((known(print)?, print.content)));
        pairing.pair(&mut old, &mut new, |print| Some((known(print)?, print.identity)));
        pairing.pair(&mut old, &mut new, |print| Some((known(print)?, 0)));
        pairing.pair(&mut old, &mut new, |print| Some((print.content, 0)));
        if old.iter().chain(&new).any(|(_, print)| print.input == 0) {
            pairing.pair(&mut old, &mut new, |print| Some((print.identity, 0)));
        }

        let Pairing { mut diff, changed } = pairing;
        (diff.dropped, diff.added) = (old.len() as u64, new.len() as u64);
        let choose = |old, new| Chosen { topic: topic.clone(), old, new };
        chosen.extend(changed.into_iter().map(|(_, old, new)| choose(Some(old), Some(new))));
        chosen.extend(first_few(new).map(|new| choose(None, Some(new))));
        chosen.extend(first_few(old).map(|old| choose(Some(old), None)));
        diffs.insert(topic, diff);
    }
    (diffs, chosen)
}

fn first_few(mut records: Vec<Numbered>) -> impl Iterator<Item = Fingerprint> {
    records.sort_unstable_by_key(|(number, _)| *number);
    records.into_iter().take(EXAMPLES).map(|(_, print)| print)
}

struct Pairing {
    diff: OutputDiff,
    /// The changed pairs that were written first, since a second run finds those soonest.
    changed: Vec<(usize, Fingerprint, Fingerprint)>,
}

impl Pairing {
    /// Counts and removes the pairs that have the same `key`, by a sort-merge join. Records with equal keys are paired
    /// in the order in which they were written, and those without a key stay.
    fn pair(
        &mut self,
        old: &mut Vec<Numbered>,
        new: &mut Vec<Numbered>,
        key: impl Fn(&Fingerprint) -> Option<(u64, u64)>,
    ) {
        const PAIRED: usize = usize::MAX;
        old.sort_unstable_by_key(|(number, print)| (key(print), *number));
        new.sort_unstable_by_key(|(number, print)| (key(print), *number));
        let (mut in_old, mut in_new) = (0, 0);
        while let (Some(before), Some(after)) = (old.get_mut(in_old), new.get_mut(in_new)) {
            match key(&before.1).cmp(&key(&after.1)) {
                Ordering::Equal if key(&before.1).is_some() => {
                    self.count(after.0, before.1, after.1);
                    (before.0, after.0, in_old, in_new) = (PAIRED, PAIRED, in_old + 1, in_new + 1);
                }
                Ordering::Less | Ordering::Equal => in_old += 1,
                Ordering::Greater => in_new += 1,
            }
        }
        old.retain(|(number, _)| *number != PAIRED);
        new.retain(|(number, _)| *number != PAIRED);
    }

    fn count(&mut self, number: usize, old: Fingerprint, new: Fingerprint) {
        if old.content == new.content {
            self.diff.same += 1;
            return;
        }
        self.diff.changed += 1;
        let place = self.changed.partition_point(|(earlier, ..)| *earlier < number);
        self.changed.insert(place, (number, old, new));
        self.changed.truncate(EXAMPLES);
    }
}
