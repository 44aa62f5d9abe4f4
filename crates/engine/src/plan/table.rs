//! Plans how the rows of a table are stored: partitioned over the tasks, or as a full copy on every instance.

use std::sync::Arc;

use super::describe::digest_if_long;
use super::planner::{NodeRole, Planner, StepSite};
use super::source::is_debezium;
use super::stream::{Partitioning, Stream};
use super::{Result, SourcePlan};
use crate::definition::{self, KeyFormat, Located, Origin, SourceKind};
use crate::operator::handover::KeyChange;
use crate::operator::repartition::RepartitionSender;
use crate::operator::table::{FileTable, GlobalSpec, NotifyOldKeyOwners, Table, is_broadcast};
use crate::operator::{FieldOrder, Port};
use anabranch_types::{Input, Millis, Name, StateSignature, digest_of};

/// A table of which every instance holds a full copy.
#[derive(Clone)]
pub enum ReplicatedTable {
    File(Arc<FileTable>, FieldOrder),
    /// A table with `global: true`. If a step needs its changes or its history, it is also stored in partitions, from
    /// the stream `changes`.
    Global {
        index: usize,
        changes: Stream,
        site: StepSite,
    },
}

/// The state that stores the rows of a partitioned table.
pub struct TableState {
    pub id: Name,
    /// A digest of what the state depends on: its id, key, partitioning and topics.
    pub digest: u64,
    pub is_repartitioned: bool,
}

fn ttl_of(table: &definition::Source) -> Option<Millis> {
    if let SourceKind::Table { ttl, .. } = table.kind { ttl } else { None }
}

impl Planner<'_> {
    /// Plans the storage of `table`. `changes` is the output of its source node.
    pub fn table(
        &mut self,
        table: &definition::Source,
        source: &SourcePlan,
        changes: Stream,
        site: StepSite,
    ) -> Result<()> {
        if !matches!(table.kind, SourceKind::Table { global: true, .. }) || source.generator.is_some() {
            return self.partitioned_table(table, &changes, &site).map(drop);
        }
        self.shared.insert(table.name.clone(), ReplicatedTable::Global { index: self.globals.len(), changes, site });
        self.globals.push(Arc::new(GlobalSpec {
            digest: self.replicated_table_digest(self.definition.source_digest(table)),
            topics: source.inputs.iter().filter_map(Input::topic).cloned().collect(),
            reader: self.row_reader(table, &source.encoding)?,
            start: source.start,
            ttl: ttl_of(table),
        }));
        Ok(())
    }

    /// The output of the source, table or flow `name`, which must have been planned. A global table gets its
    /// partitioned copy here, the first time that a step asks for one.
    pub fn stream(&mut self, name: &Located<Name>) -> Result<Stream> {
        if let Some(stream) = self.streams.get(&name.value) {
            return Ok(stream.clone());
        }
        match (self.shared.get(&name.value).cloned(), self.definition.source(&name.value)) {
            (Some(ReplicatedTable::Global { changes, site, .. }), Some(table)) => {
                self.partitioned_table(table, &changes, &site)
            }
            _ => Err(self.error(
                &name.at,
                format!("`{name}` is a table from a `file`, which has no changes to follow; it can only be looked up"),
            )),
        }
    }

    /// Stores the rows of `table` in a state that is partitioned by their keys.
    fn partitioned_table(&mut self, table: &definition::Source, changes: &Stream, site: &StepSite) -> Result<Stream> {
        let id = self.derived_id(&table.name, "table", &table.at)?;

        // A Debezium table with its own `key` is keyed by something other than its primary key. A change may then not
        // tell which key the row had before, and such a change is broadcast to every task.
        let tracks_primary_keys = is_debezium(table) && table.key.is_some();
        let partitioned = match changes.partitioning {
            Some(_) => changes.clone(),
            None if tracks_primary_keys => {
                let spread = self.append(changes, site, NotifyOldKeyOwners::default())?;
                self.repartition_with(
                    &spread,
                    site,
                    &id,
                    Port::default(),
                    RepartitionSender::broadcasting(is_broadcast),
                )?
            }
            None => self.repartition(changes, site, &id, Port::default())?,
        };
        let origin = match &table.origin.value {
            Origin::Topics(topics) => {
                let mut topics: Vec<_> = topics.iter().map(|topic| topic.as_str()).collect();
                topics.sort_unstable();
                topics.join(", ")
            }
            _ => "a generator".into(),
        };
        let rows = self.materialize(&partitioned, id.clone(), &origin, (ttl_of(table), tracks_primary_keys), site)?;
        self.mark_key_migration(&rows, &partitioned, &rows.field_order);

        // An earlier release stored these keys as Kafka Connect had wrapped them.
        if is_debezium(table)
            && self.level.resolves_debezium_changes()
            && table.key.is_none()
            && matches!(table.key_format.value, KeyFormat::Text | KeyFormat::Bytes)
        {
            self.graph[rows.node].key_migration = Some((KeyChange::Unwrapped, id.clone()));
        }
        let digest = digest_of(&(&id, &rows.key, rows.partitioning.as_ref().map(Partitioning::to_string), origin));
        self.table_states
            .insert(table.name.clone(), TableState { id, digest, is_repartitioned: partitioned.node != changes.node });
        self.streams.insert(table.name.clone(), rows.clone());
        Ok(rows)
    }

    /// Stores the rows of a partitioned stream in the state `id`. `origin` says where they come from, for the
    /// signature.
    pub fn materialize(
        &mut self,
        partitioned: &Stream,
        id: Name,
        origin: &str,
        (ttl, tracks_primary_keys): (Option<Millis>, bool),
        site: &StepSite,
    ) -> Result<Stream> {
        let signature = StateSignature {
            kind: "table".into(),
            keyed_by: digest_if_long(format!("{} of {origin}", partitioned.key)),
            partitioned_by: partitioned.describe_partitioning(),
            window: String::new(),
        };
        let role = NodeRole::Stateful { id, signature, uses_time: ttl.is_some() };
        let rows = self.add(&[(partitioned, Port::default())], site, role, Table::new(ttl, tracks_primary_keys))?;
        Ok(self.mark_backfill_source(Stream { rows: true, ..rows }))
    }
}
