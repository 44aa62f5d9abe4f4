//! Loads tables first: an input waits until the tables that it looks up are loaded, and later gives way to their
//! changes. Otherwise a lookup could miss a row only because the table had not been read that far.
//!
//! A source is **loaded** once it has been read to where it ended when the task started. A repartition topic must also
//! have had an **announcement** from each sender that the sender's own inputs are loaded. A table that is looked up
//! without a repartition must also pass its [`PlacementCheck`].

use std::collections::BTreeSet;
use std::sync::Arc;

use super::input::InputPartition;
use super::{Task, TaskInput};
use crate::format::KeyFormat;
use crate::operator::table::{GlobalTables, PlacedTopic, PlacementCheck};
use crate::operator::{OperatorError, Port, TaskContext, TaskFailure, repartition};
use crate::plan::{EntryPoint, Plan, Stage, Target};
use anabranch_types::{Duty, Millis};

/// How often a task checks whether its global tables are loaded, and its placement checks have passed.
const GLOBAL_POLL_MS: Millis = 20;

/// Which of a task's inputs wait for which. Inputs are identified by their position in the task.
#[derive(Default)]
pub struct TableLoading {
    /// For each input: the inputs that go first.
    waits: Vec<Vec<usize>>,
    /// By input: the check of its topic, if that is a table's and others wait for it.
    checks: Vec<Option<Arc<PlacementCheck>>>,
    announcements: Vec<Announcement>,
    /// Set when an input that others wait for has no more records. The records that operators have buffered from it
    /// must then be flushed into the tables.
    pub needs_flush: bool,
    has_checked_stored_keys: bool,
}

/// A message for the readers of a repartition topic, to be written once `inputs` are loaded.
struct Announcement {
    /// An index into the outbox.
    output: usize,
    port: Port,
    inputs: Vec<usize>,
    is_written: bool,
}

impl TableLoading {
    pub fn new(
        plan: &Plan,
        stage: &Stage,
        inputs: &[InputPartition],
        globals: &GlobalTables,
        shared: &TaskContext,
    ) -> Self {
        // The check goes by the progress of the tasks that wait for it.
        let candidate = shared.duty.as_ref().filter(|duty| duty.duty == Duty::Candidate);
        let progress_name = candidate.map_or(plan.name(), |duty| &duty.build);
        let positions = |wanted: &BTreeSet<anabranch_types::Input>| {
            (0..inputs.len()).filter(|at| wanted.contains(&inputs[*at].key)).collect::<Vec<_>>()
        };
        let waits = inputs.iter().map(|input| plan.loading().waits.get(&input.key).map(positions).unwrap_or_default());
        let own = plan
            .loading()
            .senders
            .iter()
            .filter(|sender| sender.inputs.iter().all(|key| stage.entry_points.contains_key(key)));
        let announcements = own.filter_map(|sender| {
            let is_its = |target: &Target| matches!(target, Target::Repartition(id) if *id == sender.repartition);
            let output = stage.targets.iter().position(is_its)?;
            Some(Announcement { output, port: sender.port, inputs: positions(&sender.inputs), is_written: false })
        });
        let check = |input: &InputPartition| {
            let topic = input.key.topic().filter(|topic| plan.loading().in_place.contains(*topic))?.clone();
            let (TaskInput { start, table, .. }, (topic_id, partitions)) = (input.describe(), input.topic_shape());
            let of = PlacedTopic { topology: progress_name.clone(), topic, topic_id, partitions, start, table };
            (table.is_some() && partitions > 1).then(|| globals.placement().get(of))
        };
        let checks = inputs.iter().map(check).collect();
        Self {
            waits: waits.collect(),
            checks,
            announcements: announcements.collect(),
            needs_flush: false,
            has_checked_stored_keys: false,
        }
    }

    /// Forgets which announcements were written, because they may have been in the discarded epoch. Repeating one does
    /// no harm.
    pub fn rewind(&mut self) {
        self.announcements.iter_mut().for_each(|announcement| announcement.is_written = false);
    }

    /// Notes that `input` has nothing more to read for now.
    pub fn note_drained(&mut self, input: usize) {
        self.needs_flush |= self.waits.iter().any(|first| first.contains(&input));
    }
}

impl Task {
    /// Whether the tables that `input` looks up are loaded.
    pub(super) fn may_read(&self, input: usize) -> bool {
        self.loading.waits[input].iter().all(|first| {
            let table = &self.inputs[*first];
            let is_moving =
                matches!(&table.key, anabranch_types::Input::Repartition(id) if self.graph.awaits_handover(id));
            self.has_loaded(*first, Some(&self.inputs[input].key)) && !is_moving && !self.awaits_check(*first)
        })
    }

    /// Whether `table` has yet to pass its placement check. A replay does not wait, because it must get as far as the
    /// epoch that it repeats.
    fn awaits_check(&self, table: usize) -> bool {
        self.loading.checks[table].as_ref().is_some_and(|check| !check.has_passed()) && !self.shared.replaying
    }

    /// Checks the placement of the first rows in a table's state. A table that nothing looked up has stored its rows
    /// unchecked, and an edit can add a lookup to it. A producer with another partitioner misplaces most keys, so a few
    /// are enough to tell.
    fn check_stored_keys(&mut self, input: usize) -> Result<(), OperatorError> {
        let (Some(check), Some(EntryPoint::Source { source, .. })) =
            (&self.loading.checks[input], self.stage.entry_points.get(&self.inputs[input].key))
        else {
            return Ok(());
        };
        let table = self.plan.table_state(&source.name).filter(|_| matches!(source.encoding.key, KeyFormat::Plain));
        let Some(state) = table.and_then(|table| self.stage.states.binary_search(&table.id).ok()) else {
            return Ok(());
        };
        let Some(key) = check.misplaced_row(self.shared.task.partition, &mut self.shared.states[state])? else {
            return Ok(());
        };
        Err(OperatorError::Stop(Box::new(TaskFailure::new(format!(
            "table {}: the stored key {key} belongs in another partition, so topic `{}` is not placed by murmur2 of its \
             keys; set `repartition: true` on this table, and then reset the topology",
            source.name, check.of.topic,
        )))))
    }

    /// When to look again, if records wait for a check.
    pub(super) fn placement_due_at(&self) -> Option<Millis> {
        let waits =
            |at: usize| self.before(at).any(|table| self.awaits_check(table)) && !self.inputs[at].is_exhausted();
        (0..self.inputs.len()).any(waits).then_some(self.shared.now + GLOBAL_POLL_MS)
    }

    /// Whether an input of this task or another waits for more of `input`.
    pub(super) fn is_being_loaded(&self, input: usize) -> bool {
        let announced = self.loading.announcements.iter().map(|announcement| &announcement.inputs);
        self.loading.waits.iter().chain(announced).any(|first| first.contains(&input))
            && !self.inputs[input].is_loaded()
    }

    /// Whether another input of this task waits until the table in `input` is loaded.
    pub fn awaits_table(&self, input: usize) -> bool {
        self.loading.waits.iter().any(|first| first.contains(&input)) && !self.inputs[input].is_loaded()
    }

    /// The inputs whose waiting records go before those of `input`.
    pub(super) fn before(&self, input: usize) -> impl Iterator<Item = usize> {
        self.loading.waits[input].iter().copied()
    }

    /// When to look again, if a global table is still being loaded. Until then the task does nothing.
    pub(super) fn globals_due_at(&self) -> Option<Millis> {
        self.awaits_globals().then_some(self.shared.now + GLOBAL_POLL_MS)
    }

    pub fn awaits_globals(&self) -> bool {
        self.shared.globals.iter().flatten().any(|table| !table.is_loaded())
    }

    pub(super) fn due_announcement(&self) -> Option<usize> {
        let is_due = |due: &Announcement| !due.is_written && due.inputs.iter().all(|at| self.has_loaded(*at, None));
        self.loading.announcements.iter().position(is_due)
    }

    /// Tells the readers of repartition topics what has been loaded. Every step must have flushed.
    pub(super) fn announce(&mut self) -> Result<(), OperatorError> {
        if !self.loading.has_checked_stored_keys {
            (0..self.inputs.len()).try_for_each(|input| self.check_stored_keys(input))?;
            self.loading.has_checked_stored_keys = true;
        }
        while let Some(due) = self.due_announcement().filter(|_| !self.has_due_work) {
            let announcement = &mut self.loading.announcements[due];
            repartition::announce_loaded(announcement.output, announcement.port, &mut self.shared)?;
            announcement.is_written = true;
        }
        Ok(())
    }
}
