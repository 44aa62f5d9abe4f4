//! Describes what each state and each output of rows is computed from, as the [`Logic`] that an edit is judged by.
//!
//! It follows the flows of the definition and not the graph of operators, which also has nodes that no edit is about,
//! such as repartitions. Names of sources and flows, `log` steps and the spelling of expressions are left out, since
//! they change no result. The digests go into layout ids, so what goes into them must never change.

mod digests;

use std::collections::{BTreeMap, BTreeSet};
use std::slice;

pub use digests::CompiledExprs;

use super::dependencies::SourceOrFlow;
use crate::definition::{
    Aggregate, Definition, Destination, Emit, ErrorPolicy, Flow, Lookup, LookupTime, OnStateLoss, Origin, Source,
    SourceKind, StepKind, WindowKind,
};
use anabranch_types::{FieldLogic, Layout, Logic, LogicDigest, Name, StepInput, StepLogic, TimeSpan, Topic};
use digests::Digests;

/// What the records at one point of a flow are computed from. Most fields become those of a [`StepLogic`].
#[derive(Clone, Default)]
struct Trace {
    /// Set if the records are rows.
    rows: Option<Rows>,
    before: LogicDigest,
    feed: LogicDigest,
    upstream: BTreeSet<Name>,
    topics: BTreeSet<Topic>,
    history: BTreeSet<Topic>,
    generator: Option<Name>,
    timing: Option<String>,
}

#[derive(Clone)]
struct Rows {
    /// The nearest step that stores them.
    holder: Name,
    /// How they are made from what that step stores.
    digest: LogicDigest,
    open_windows_of: BTreeSet<Name>,
    are_of_tables: bool,
}

/// Goes through a definition's sources and flows, each after all that it reads.
struct Tracer<'a> {
    definition: &'a Definition,
    layout: &'a Layout,
    digests: Digests<'a>,
    /// The output of each source, table and flow so far.
    traces: BTreeMap<&'a Name, Trace>,
    /// The topics that get events.
    event_outputs: BTreeSet<&'a Topic>,
    logic: Logic,
}

/// The logic of `definition`, which has been planned in the order of `parts` and has `layout`.
pub fn describe(definition: &Definition, parts: &[SourceOrFlow<'_>], layout: &Layout, exprs: &CompiledExprs) -> Logic {
    let dead_letters = match &definition.errors {
        ErrorPolicy::DeadLetter { topic, .. } => Some(&topic.value),
        ErrorPolicy::Fail | ErrorPolicy::Skip => None,
    };
    let logic = Logic {
        on_edit: definition.on_edit,
        allows_state_loss: definition.on_state_loss == OnStateLoss::Allow,
        renamed_from: definition.renamed_from.clone(),
        nameless: definition.nameless_digest(),
        dead_letters: dead_letters.cloned(),
        ..Logic::default()
    };
    let (digests, event_outputs) = (Digests::new(definition, exprs), dead_letters.into_iter().collect());
    let mut tracer = Tracer { definition, layout, digests, traces: BTreeMap::new(), event_outputs, logic };
    for part in parts {
        match part {
            SourceOrFlow::Source(source) => tracer.source(source),
            SourceOrFlow::Flow(flow) => tracer.flow(flow),
        }
    }
    for (topic, output) in tracer.logic.outputs.iter_mut().filter(|(topic, _)| tracer.event_outputs.contains(topic)) {
        output.obstacle = Some(format!("topic `{topic}` gets both rows and events"));
    }
    tracer.logic
}

impl<'a> Tracer<'a> {
    fn source(&mut self, source: &'a Source) {
        let mut trace = Trace::default();
        match &source.origin.value {
            Origin::Topics(topics) => trace.topics = topics.iter().map(|topic| topic.value.clone()).collect(),
            Origin::Generate(_) => trace.generator = Some(source.name.clone()),
            Origin::File(_) => {}
        }
        let reading = self.digests.reading(source);
        let key = self.digests.optional(source.key.as_ref());
        let start = self.digests.start(source);
        if let SourceKind::Table { ttl, .. } = source.kind {
            let (id, stores) = (Name::new(format!("{}.table", source.name)), LogicDigest::of(&(reading, key)));
            trace.feed = LogicDigest::of(&(stores, start, source.max_ahead, ttl));
            self.record(
                slice::from_ref(&id),
                &mut trace,
                StepLogic { input: StepInput::Table, stores, ..Default::default() },
            );
            let digest = LogicDigest::default();
            trace.rows = Some(Rows { holder: id, digest, open_windows_of: BTreeSet::new(), are_of_tables: true });
        } else {
            trace.before = LogicDigest::of(&(reading, start));
            trace.feed = LogicDigest::of(&(trace.before, key, source.max_ahead));
            trace.history = trace.topics.clone();
            self.logic.event_topics.extend(trace.topics.iter().cloned());
        }
        self.traces.insert(&source.name, trace);
    }

    fn flow(&mut self, flow: &'a Flow) {
        // The order of a merge's inputs makes no difference.
        let mut inputs: Vec<_> = flow.from.iter().map(|name| &self.traces[&name.value]).collect();
        inputs.sort_by_key(|input| (input.before, input.feed));
        let mut trace = inputs[0].clone();
        for other in &inputs[1..] {
            trace.take_in(other);
        }
        for step in &flow.steps {
            self.step(&step.kind, &mut trace);
        }
        for sink in &flow.to {
            let Some(rows) = &trace.rows else {
                if let Destination::Topic { topic, .. } = &sink.destination {
                    self.event_outputs.insert(topic);
                }
                continue;
            };
            let mut digest = LogicDigest::of(&(rows.digest, self.digests.formats(&sink.key_format, &sink.format)));
            let output = match &sink.destination {
                Destination::Topic { topic, .. } => self.logic.outputs.entry(topic.clone()).or_default(),
                Destination::Computed { topic_from, .. } => {
                    digest = LogicDigest::of(&(digest, self.digests.optional(Some(topic_from))));
                    let output = self.logic.outputs.entry(Topic::new("topic_from *")).or_default();
                    output.obstacle = Some("its rows go to the topics that `topic_from` picks".to_owned());
                    output
                }
            };
            output.writers.insert((rows.holder.clone(), digest));
        }
        self.traces.insert(&flow.name, trace);
    }

    fn step(&mut self, kind: &StepKind, trace: &mut Trace) {
        let own = self.digests.step(kind);
        match kind {
            StepKind::Log(_) => return,
            // A new key shows in the signatures of the steps after it, as a change of what they store.
            StepKind::KeyBy(_) => {}
            StepKind::Filter(_)
            | StepKind::Map(_)
            | StepKind::Set(_)
            | StepKind::Drop(_)
            | StepKind::FlatMap(_)
            | StepKind::SetHeaders(_) => match &mut trace.rows {
                Some(rows) => rows.digest = LogicDigest::of(&(rows.digest, own)),
                None => trace.before = LogicDigest::of(&(trace.before, own)),
            },
            StepKind::Changes => {
                (trace.rows, trace.history) = (None, trace.topics.clone());
                trace.timing = Some("`changes`".to_owned());
                self.logic.event_topics.extend(trace.topics.iter().cloned());
            }
            StepKind::Aggregate(aggregate) => self.aggregate(aggregate, trace),
            StepKind::Lookup(lookup) if trace.rows.is_some() => self.lookup_on_rows(lookup, own, trace),
            StepKind::Lookup(lookup) => self.lookup_on_events(lookup, own, trace),
            StepKind::Join(join) => {
                trace.take_in(&self.traces[&join.with.value]);
                trace.add_to_feed(&(own, join.grace));
                let span = Some(TimeSpan::Join { before: join.before, after: join.after, grace: join.grace });
                self.record_on_events(kind, &join.id, trace, StepLogic { span, ..StepLogic::default() });
                trace.add_to_feed(&join.field);
            }
            StepKind::Dedupe(dedupe) => {
                let span = Some(TimeSpan::Dedupe { within: dedupe.within });
                self.record_on_events(kind, &dedupe.id, trace, StepLogic { span, ..StepLogic::default() });
            }
            StepKind::Fold(fold) => {
                trace.add_to_feed(&fold.timeout);
                let fields = [("start", &fold.start), ("update", &fold.update)];
                let fields = fields.map(|(name, shape)| (name.to_owned(), self.digests.shape_field(shape))).into();
                self.record_on_events(kind, &fold.id, trace, StepLogic { fields, ..StepLogic::default() });
            }
            StepKind::Call(call) => {
                trace.timing = Some(format!("the call of `{}`", call.processor));
                // A processor's settings are to it what variables are to an expression.
                let fields = [("with".to_owned(), FieldLogic { resolved: own, ..FieldLogic::default() })].into();
                match &call.id {
                    Some(id) => self.record_on_events(kind, id, trace, StepLogic { fields, ..StepLogic::default() }),
                    None => trace.before = LogicDigest::of(&(trace.before, own)),
                }
            }
        }
        trace.add_to_feed(&own);
    }

    fn aggregate(&mut self, step: &Aggregate, trace: &mut Trace) {
        let id = &step.id.value;
        let span = step.window.as_ref().map(|window| match window.kind.clone() {
            WindowKind::Tumbling { size, zone } => TimeSpan::Fixed { size, every: size, zone, grace: window.grace },
            WindowKind::Hopping { size, every, zone } => TimeSpan::Fixed { size, every, zone, grace: window.grace },
            WindowKind::Session { gap } => TimeSpan::Session { gap, grace: window.grace },
            WindowKind::Sliding { size } => TimeSpan::Sliding { size, grace: window.grace },
        });
        trace.add_to_feed(&(step.window.as_ref().map(|window| window.grace), step.ttl));
        let open_windows_of: BTreeSet<_> = span.iter().map(|_| id.clone()).collect();
        let mut logic = StepLogic {
            fields: self.digests.accumulators(step),
            open_windows_of: open_windows_of.clone(),
            emits_final: step.emit == Emit::Final,
            span,
            ..StepLogic::default()
        };
        if let Some(rows) = trace.rows.take() {
            // Rows have one right total, so here a variable's value is part of the formula.
            logic.fields.values_mut().for_each(|field| field.formula = field.resolved);
            (logic.input, logic.stores, logic.holders) = (StepInput::Rows, rows.digest, [rows.holder].into());
            self.record(&[id.clone(), Name::new(format!("{id}.rows"))], trace, logic);
        } else {
            self.record(slice::from_ref(id), trace, logic);
        }
        trace.before = LogicDigest::of(&(trace.before, "aggregate"));
        let digest = self.digests.results(step);
        trace.rows = (step.emit == Emit::Updates).then(|| Rows {
            holder: id.clone(),
            digest,
            open_windows_of,
            are_of_tables: false,
        });
    }

    fn lookup_on_rows(&mut self, step: &Lookup, own: LogicDigest, trace: &mut Trace) {
        let (id, table) = (&step.id.value, self.traces[&step.table.value].clone());
        let Some((left, right)) = trace.rows.clone().zip(table.rows.clone()) else { return };
        let is_file = self.is_in_file(step);
        trace.take_in(&table);

        // This follows `RowOrigin`: a window's row is let go when it closes, unless the other side may still change it.
        let pairs_windows = step.key.is_none() && !left.open_windows_of.is_empty() && !right.open_windows_of.is_empty();
        let open_windows_of = match pairs_windows || right.are_of_tables {
            true => &left.open_windows_of | &right.open_windows_of,
            false => BTreeSet::new(),
        };
        // The step joins its rows again by itself when a file changes, so the file is only part of its feed.
        let holders = [Some(left.holder), (!is_file).then_some(right.holder)].into_iter().flatten().collect();
        let logic = StepLogic {
            input: StepInput::Rows,
            stores: LogicDigest::of(&(left.digest, right.digest, own)),
            holders,
            open_windows_of: open_windows_of.clone(),
            ..StepLogic::default()
        };
        self.record(&[id.clone(), Name::new(format!("{id}.matches"))], trace, logic);
        let are_of_tables = left.are_of_tables && right.are_of_tables;
        trace.rows = Some(Rows { holder: id.clone(), digest: LogicDigest::default(), open_windows_of, are_of_tables });
    }

    fn lookup_on_events(&mut self, step: &Lookup, own: LogicDigest, trace: &mut Trace) {
        let (id, mut table) = (&step.id.value, self.traces[&step.table.value].clone());
        let Some(rows) = table.rows.take() else { return };
        let (stores, holders) = (rows.digest, BTreeSet::from([rows.holder]));
        if self.is_in_file(step) {
            trace.before = LogicDigest::of(&(trace.before, table.feed));
            trace.add_to_feed(&table.feed);
        } else if let LookupTime::EventTime { history } = step.time {
            table.history = table.topics.clone();
            trace.take_in(&table);
            trace.add_to_feed(&history);
            self.record(slice::from_ref(id), trace, StepLogic { stores, holders, ..StepLogic::default() });
        } else {
            // The lookup has a state only if it needs its own copy of the rows.
            let open_windows_of = rows.open_windows_of;
            let copy = StepLogic { input: StepInput::Rows, stores, holders, open_windows_of, ..StepLogic::default() };
            self.record(slice::from_ref(id), &mut table, copy);
            // Every instance has a global table anyway, and no task reads it for this lookup.
            let kind = self.definition.source(&step.table.value).map(|table| (&table.kind, &table.origin.value));
            if matches!(kind, Some((SourceKind::Table { global: true, .. }, Origin::Topics(_)))) {
                table = Trace { feed: table.feed, ..Trace::default() };
            }
            trace.take_in(&table);
            trace.timing = Some(format!("the lookup of the latest row of `{}`", step.table));
        }
        trace.before = LogicDigest::of(&(trace.before, own));
    }

    fn is_in_file(&self, step: &Lookup) -> bool {
        self.definition.source(&step.table.value).is_some_and(|table| matches!(table.origin.value, Origin::File(_)))
    }

    fn record_on_events(&mut self, kind: &StepKind, id: &Name, trace: &mut Trace, logic: StepLogic) {
        self.record(slice::from_ref(id), trace, logic);
        trace.before = LogicDigest::of(&(trace.before, kind.name()));
    }

    /// Records those of the states `ids` of one step that the layout has. `trace` fills in what `logic` leaves out.
    fn record(&mut self, ids: &[Name], trace: &mut Trace, logic: StepLogic) {
        let ids: Vec<_> = ids.iter().filter(|id| self.layout.stage_with_state(id).is_some()).collect();
        for id in &ids {
            let twins = ids.iter().filter(|other| *other != id).map(|other| Name::clone(other));
            let step = StepLogic {
                before: trace.before,
                feed: trace.feed,
                upstream: trace.upstream.iter().cloned().chain(twins).collect(),
                topics: trace.topics.clone(),
                history: trace.history.clone(),
                generator: trace.generator.clone(),
                timing: trace.timing.clone(),
                ..logic.clone()
            };
            self.logic.steps.insert(Name::clone(id), step);
        }
        trace.upstream.extend(ids.into_iter().cloned());
    }
}

impl Trace {
    fn add_to_feed(&mut self, logic: &impl serde::Serialize) {
        self.feed = LogicDigest::of(&(self.feed, logic));
    }

    /// Adds a second input: of a merge, a join or a lookup.
    fn take_in(&mut self, other: &Self) {
        self.before = LogicDigest::of(&(self.before, other.before));
        self.add_to_feed(&other.feed);
        self.upstream.extend(other.upstream.iter().cloned());
        self.topics.extend(other.topics.iter().cloned());
        self.history.extend(other.history.iter().cloned());
        self.generator = self.generator.take().or(other.generator.clone());
        self.timing = self.timing.take().or(other.timing.clone());
    }
}
