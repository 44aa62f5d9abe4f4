//! `diff`: runs the running version of a topology and an edited one in memory, over the same real input.
//!
//! 1. `input` copies the latest records from the log, which is only ever read.
//! 2. `run` takes each version through them, from empty state, and closes every window at the end.
//! 3. `compare` keeps digests of what comes out, and pairs the two versions' records by them.
//! 4. `examples` runs a version again to get the few records that are shown, so that no output is held in memory.
//!
//! An instance does one diff at a time, on a thread of its own, and gives it up when the caller stops waiting.

mod compare;
mod examples;
mod failures;
mod input;
mod report;
mod run;

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::oneshot;
use tracing::subscriber::NoSubscriber;

pub use report::{Diff, DiffExample, DiffFailures, DiffInput, DiffRange, FailedRecord, FieldDiff, OutputDiff};

use super::{Core, Error, ErrorKind, Instance, Result};
use anabranch_engine::definition::ErrorPolicy;
use anabranch_engine::plan::{DiffPlan, Plan, Topology};
use anabranch_log::clock::WallClock;
use anabranch_runtime::RuntimeContext;
use anabranch_types::Millis;
use compare::Outputs;
use failures::Failures;
use input::Inputs;

/// One diff under way.
struct Job<'a> {
    context: Arc<RuntimeContext>,
    io: tokio::runtime::Handle,
    range: DiffRange,
    /// The wall clock, which stands still so that both versions see the same.
    now: Millis,
    answer: &'a oneshot::Sender<Result<Diff>>,
}

/// What one version made of the input.
#[derive(Default)]
struct Results {
    outputs: Outputs,
    failures: Failures,
    /// Why a task stopped, for something other than a bad record.
    stop: Option<String>,
}

impl Instance {
    /// Runs the running version and `topology` over the latest real input, and says how their outputs differ. Both
    /// start with empty state, in memory, and nothing is written to the log.
    ///
    /// It is refused if the input, or what is computed from it, takes more than half as much memory as the instance's
    /// [budget](crate::InstanceBuilder::memory).
    pub async fn diff(&self, topology: Topology, range: DiffRange) -> Result<Diff> {
        if range == DiffRange::Last(0) {
            return Err(Error::new(ErrorKind::Invalid, "`last` must be at least 1"));
        }
        let turn = self.core.diffing.clone().lock_owned().await;
        let running = self.core.running_plan(topology.plan())?;
        let (context, io, (answer, answered)) = (self.core.context.clone(), self.core.io.clone(), oneshot::channel());
        let work = move || {
            let job = Job { context, io, range, now: WallClock::System.now(), answer: &answer };
            // The `log` steps and the warnings of these runs would look like those of the real topology.
            let diff = tracing::subscriber::with_default(NoSubscriber::new(), || {
                job.diff(running.as_deref(), topology.plan())
            });
            drop((answer.send(diff), turn));
        };
        // The stack is as large as a worker's, since the same expressions run on it.
        let thread = std::thread::Builder::new().name("diff".into()).stack_size(8 << 20);
        thread.spawn(work).map_err(|error| Error::io("start a thread", error))?;
        answered.await.map_err(|_| Error::new(ErrorKind::Unavailable, "the diff ended without an answer"))?
    }
}

impl Core {
    /// The version that `edited` would replace. During a rebuild, that is not the one which was saved last.
    fn running_plan(&self, edited: &Plan) -> Result<Option<Arc<Plan>>> {
        // B11: `renamed_from` acts only while the new name has no state.
        let is_known = self.context.catalog(|catalog| catalog.entry(edited.name()).is_some());
        let name = edited.description().renamed_from().filter(|_| !is_known).unwrap_or(edited.name());
        let placed = |catalog: &anabranch_coordination::Catalog| {
            catalog.entry(name).filter(|entry| entry.target.is_some()).map(|entry| entry.layout)
        };
        let Some(layout) = self.context.catalog(placed) else {
            return Ok(self.definitions.get(name).map(|held| held.topology.plan().clone()));
        };
        let plan = self.context.instance.lock().members.registry().version(name, layout).map(|it| it.plan.clone());
        plan.map(Some).ok_or_else(|| {
            let message = format!("this instance lacks the running version of `{name}`; ask one that has its file");
            Error::new(ErrorKind::Conflict, message)
        })
    }
}

impl Job<'_> {
    fn diff(&self, running: Option<&Plan>, edited: &Plan) -> Result<Diff> {
        let (old, new) = (running.map(DiffPlan::of).transpose()?, DiffPlan::of(edited)?);
        let versions = Vec::from_iter(old.iter().chain([&new]));
        let shows_records = versions.iter().all(|version| !version.may_write_overrides);
        let inputs = Inputs::read(self, &versions)?;
        let mut notes = inputs.notes(self, &versions);

        let before = old.as_ref().map(|old| self.results(old, &inputs, &Results::default())).transpose()?;
        let before = before.unwrap_or_default();
        let after = self.results(&new, &inputs, &before)?;
        let shown = |cause: &String| if shows_records { cause.clone() } else { failures::HIDDEN_CAUSE.to_owned() };
        if let Some(cause) = &after.stop {
            return Err(Error::new(ErrorKind::Refused, format!("the edited version would stop: {}", shown(cause))));
        }
        if old.is_none() {
            notes.push(format!("no version of `{}` is running, so all its output counts as added", edited.name()));
        }
        if let Some(cause) = &before.stop {
            notes.push(format!("the running version stops, so some of its output is missing: {}", shown(cause)));
        }
        if before.failures.late != after.failures.late {
            let (before, after) = (before.failures.late, after.failures.late);
            notes.push(format!("the number of records that are left out as late goes from {before} to {after}"));
        }

        let (mut outputs, chosen) = compare::compare(before.outputs, after.outputs);
        if shows_records {
            examples::add(self, &inputs, (old.as_ref(), &new), &chosen, &mut outputs)?;
        } else {
            notes.push("no records are shown, because they could reveal an overridden variable".to_owned());
        }
        let converters = shows_records.then_some(self);
        let mut failures = after.failures.report(&before.failures, &new.plan, converters);
        failures.stops = failures.count > 0 && new.errors == ErrorPolicy::Fail;
        Ok(Diff { name: edited.name().to_string(), inputs: inputs.summary(), outputs, failures, notes })
    }

    /// Runs one version. `earlier` has the results of the other, which take memory too.
    fn results(&self, version: &DiffPlan, inputs: &Inputs, earlier: &Results) -> Result<Results> {
        let (mut outputs, mut failures) = (Outputs::of(&version.plan), Failures::default());
        let earlier_bytes = earlier.outputs.size_bytes() + earlier.failures.size_bytes();
        let stop = run::run(self, version, inputs, &mut |record| {
            if record.topic == DiffPlan::FAILURES {
                failures.add(record, &version.plan, &earlier.failures);
            } else {
                outputs.add(record);
            }
            run::Next::GoOn { kept_bytes: earlier_bytes + outputs.size_bytes() + failures.size_bytes() }
        })?;
        Ok(Results { outputs, failures, stop })
    }

    /// The most that the input may take, and also the most that may be computed from it: half the memory budget each.
    fn limit_bytes(&self) -> usize {
        // The runtime is given three quarters of the budget, and the store has the rest.
        self.context.config.memory_bytes / 3 * 2
    }

    fn too_large(&self, what: &str, way_out: &str) -> Error {
        let limit = self.limit_bytes() >> 20;
        let message = format!("{what} more than {limit} MiB, which is half of the instance's `--memory`; {way_out}");
        Error::new(ErrorKind::Refused, message)
    }

    /// Fails if nobody waits for the answer any more.
    fn check_wanted(&self) -> Result<()> {
        let is_over = self.answer.is_closed() || self.context.instance.lock().is_leaving();
        if is_over { Err(Error::stopped()) } else { Ok(()) }
    }

    /// Has the instance's I/O threads make a request, and waits for it on this thread.
    fn ask<T: Send + 'static>(&self, request: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);
        self.check_wanted()?;
        let request = self.io.spawn(async { tokio::time::timeout(TIMEOUT, request).await });
        let late = |_| Error::new(ErrorKind::Log, format!("the log gave no answer in {} s", TIMEOUT.as_secs()));
        self.io.block_on(request).map_err(|_| Error::stopped())?.map_err(late)?
    }
}

/// The differences, by topic.
type OutputDiffs = BTreeMap<String, OutputDiff>;
