//! Plans a table.

use std::sync::Arc;

use super::builder::{Builder, Role, Site};
use super::describe::shorten;
use super::source::is_debezium;
use super::stream::{Placer, Stream};
use super::{Result, SourcePlan};
use crate::definition::{self, KeyFormat, Located, Origin, SourceKind};
use crate::operator::handover::Respelling;
use crate::operator::repartition::Sender;
use crate::operator::table::{FileTable, GlobalSpec, Spread, Table, is_for_all};
use crate::operator::{FieldOrder, Port};
use anabranch_types::{Input, Millis, Name, StateSignature, digest_of};

/// A table that every instance holds whole.
#[derive(Clone)]
pub enum Shared {
    File(Arc<FileTable>, FieldOrder),
    /// It is also kept in partitions, from its `changes`, if a step must follow those or see its past.
    Global {
        index: usize,
        changes: Stream,
        site: Site,
    },
}

/// Where a table keeps its rows.
pub struct TableState {
    pub id: Name,
    /// Of its signature.
    pub digest: u64,
    pub is_repartitioned: bool,
}

fn ttl_of(table: &definition::Source) -> Option<Millis> {
    if let SourceKind::Table { ttl, .. } = table.kind { ttl } else { None }
}

impl Builder<'_> {
    /// Plans what follows the `source` of `table`, which gives its `changes`.
    pub fn table(
        &mut self,
        table: &definition::Source,
        source: &SourcePlan,
        changes: Stream,
        site: Site,
    ) -> Result<()> {
        if !matches!(table.kind, SourceKind::Table { global: true, .. }) || source.generator.is_some() {
            return self.partitioned(table, &changes, &site).map(drop);
        }
        self.shared.insert(table.name.clone(), Shared::Global { index: self.globals.len(), changes, site });
        self.globals.push(Arc::new(GlobalSpec {
            digest: digest_of(&(table, &self.definition.vars, &self.definition.files)),
            topics: source.inputs.iter().filter_map(Input::topic).cloned().collect(),
            reader: self.row_reader(table, &source.encoding)?,
            start: source.start,
            ttl: ttl_of(table),
        }));
        Ok(())
    }

    /// The records of the source, table or flow `name`, which has been planned.
    pub fn stream(&mut self, name: &Located<Name>) -> Result<Stream> {
        if let Some(stream) = self.streams.get(&name.value) {
            return Ok(stream.clone());
        }
        match (self.shared.get(&name.value).cloned(), self.definition.source(&name.value)) {
            (Some(Shared::Global { changes, site, .. }), Some(table)) => self.partitioned(table, &changes, &site),
            _ => Err(self.error(
                &name.at,
                format!("`{name}` is a table from a `file`, which has no changes to follow; it can only be looked up"),
            )),
        }
    }

    fn partitioned(&mut self, table: &definition::Source, changes: &Stream, site: &Site) -> Result<Stream> {
        let id = self.derived_id(&table.name, "table", &table.at)?;
        let has_owners = is_debezium(table) && table.key.is_some();
        let placed = match changes.placed_by {
            Some(_) => changes.clone(),
            None if has_owners => {
                let spread = self.then(changes, site, Spread::default())?;
                self.send(&spread, site, &id, Port::default(), Sender::broadcasting(is_for_all))?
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
        let rows = self.hold_rows(&placed, id.clone(), &origin, (ttl_of(table), has_owners), site)?;
        self.note_field_order(&rows, &placed, &rows.field_order);
        if is_debezium(table)
            && table.key.is_none()
            && matches!(table.key_format.value, KeyFormat::Text | KeyFormat::Bytes)
        {
            self.graph[rows.node].respelt = Some((Respelling::Unwrapped, id.clone()));
        }
        let digest = digest_of(&(&id, &rows.key, rows.placed_by.as_ref().map(Placer::to_string), origin));
        self.table_states
            .insert(table.name.clone(), TableState { id, digest, is_repartitioned: placed.node != changes.node });
        self.streams.insert(table.name.clone(), rows.clone());
        Ok(rows)
    }

    /// Keeps the rows of `placed`, which come from `origin`, in the state `id`.
    pub fn hold_rows(
        &mut self,
        placed: &Stream,
        id: Name,
        origin: &str,
        (ttl, has_owners): (Option<Millis>, bool),
        site: &Site,
    ) -> Result<Stream> {
        let signature = StateSignature {
            kind: "table".into(),
            keyed_by: shorten(format!("{} of {origin}", placed.key)),
            partitioned_by: placed.placement(),
            window: String::new(),
        };
        let role = Role::Stateful { id, signature, uses_time: ttl.is_some() };
        let rows = self.add(&[(placed, Port::default())], site, role, Table::new(ttl, has_owners))?;
        Ok(self.refilling(Stream { rows: true, ..rows }))
    }
}
