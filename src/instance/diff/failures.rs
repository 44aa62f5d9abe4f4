//! Counts the dead letters of a version, which in a diff stand for all its failures and late records.

use std::collections::HashMap;

use super::compare::digest;
use super::examples::{decode, excerpt};
use super::{DiffFailures, FailedRecord, Job};
use anabranch_engine::input::OutputRecord;
use anabranch_engine::operator::LATE_MESSAGE;
use anabranch_engine::plan::{Plan, SourcePlan};
use anabranch_types::Topic;

pub const HIDDEN_CAUSE: &str = "(the cause is hidden: it could show an overridden variable)";

const EXAMPLES: usize = 5;

#[derive(Default)]
pub struct Failures {
    /// How often each record failed, by a digest of what identifies it.
    records: HashMap<u64, u64>,
    /// The first dead letters of records that the other version processes, and the first of the rest.
    new: Vec<OutputRecord>,
    known: Vec<OutputRecord>,
    pub late: u64,
}

impl Failures {
    pub fn add(&mut self, letter: OutputRecord, plan: &Plan, earlier: &Self) {
        if header(&letter, "error.message").is_some_and(|message| message.starts_with(LATE_MESSAGE)) {
            self.late += 1;
            return;
        }
        // The offsets in a repartition topic are not the same in both versions.
        let id = place(&letter, plan).map_or_else(|| digest((&letter.key, letter.time)), digest);
        *self.records.entry(id).or_default() += 1;
        let examples = if earlier.records.contains_key(&id) { &mut self.known } else { &mut self.new };
        if examples.len() < EXAMPLES {
            examples.push(letter);
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.records.capacity() * size_of::<(u64, u64)>()
    }

    /// The examples have contents and causes only if there is a `job` to decode them.
    pub fn report(self, earlier: &Self, plan: &Plan, job: Option<&Job<'_>>) -> DiffFailures {
        let only_in = |one: &Self, other: &Self| -> u64 {
            one.records.iter().filter(|(id, _)| !other.records.contains_key(id)).map(|(_, count)| count).sum()
        };
        let (count, new, fixed) = (self.records.values().sum(), only_in(&self, earlier), only_in(earlier, &self));
        let letters = self.new.into_iter().chain(self.known).take(EXAMPLES);
        let examples = letters.map(|letter| describe(letter, plan, job)).collect();
        DiffFailures { count, new, fixed, stops: false, examples }
    }
}

fn describe(mut letter: OutputRecord, plan: &Plan, job: Option<&Job<'_>>) -> FailedRecord {
    let step = header(&letter, "error.step").unwrap_or_default();
    let step = header(&letter, "error.flow").map_or(step.to_owned(), |flow| format!("flow `{flow}`, step `{step}`"));
    let input = place(&letter, plan);
    let Some(job) = job else {
        return FailedRecord { input, message: format!("{step}: {HIDDEN_CAUSE}"), key: None, value: None };
    };
    let message = format!("{step}: {}", header(&letter, "error.message").unwrap_or_default());
    if let Some((topic, source)) = source(&letter, plan) {
        decode(job, topic.as_str(), &source.encoding, &mut letter);
    }
    FailedRecord {
        input,
        message,
        key: letter.key.as_deref().map(excerpt),
        value: letter.value.as_deref().map(excerpt),
    }
}

fn header<'a>(letter: &'a OutputRecord, name: &str) -> Option<&'a str> {
    str::from_utf8(letter.headers.iter().find(|(own, _)| own == name)?.1.as_deref()?).ok()
}

/// The topic and the source that the record was read from, unless it has crossed a repartition.
fn source<'a>(letter: &OutputRecord, plan: &'a Plan) -> Option<(Topic, &'a SourcePlan)> {
    let topic = Topic::new(header(letter, "error.topic")?);
    plan.source_of(&topic).map(|source| (topic, source))
}

fn place(letter: &OutputRecord, plan: &Plan) -> Option<String> {
    let (topic, _) = source(letter, plan)?;
    Some(format!("{topic}/{}@{}", header(letter, "error.partition")?, header(letter, "error.offset")?))
}
