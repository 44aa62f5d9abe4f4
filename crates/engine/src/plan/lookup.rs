//! Plans a `lookup`: a join of a flow with a table.
//!
//! | The flow carries | The table is | In Kafka Streams | Planned by |
//! |---|---|---|---|
//! | events | a file, or global | stream with global table | `lookup` itself, with no state |
//! | events | partitioned | stream with table | `lookup_events` |
//! | rows | a file | | `lookup_rows_in_file` |
//! | rows | partitioned, by the rows' key | table with table | `lookup_rows_by_own_key` |
//! | rows | partitioned, by another key | foreign-key join | `lookup_rows_by_foreign_key` |
//!
//! A global table counts as partitioned for a lookup on rows or at event time, which needs its changes or its history.

use std::sync::Arc;

use super::Result;
use super::describe::describe_key;
use super::planner::{Edge, NodeRole, Planner, StepSite};
use super::stream::{Partitioning, RowOrigin, Stream};
use super::table::ReplicatedTable;
use crate::definition::{KeyFormat, Lookup, LookupKind, LookupTime};
use crate::operator::lookup::foreign::{Match, Resolve, Subscribe};
use crate::operator::lookup::{
    ByOwnKey, InFile, Latest, LookupKey, LookupSpec, RECORDS, RowSource, SwapKey, TABLE, Versioned,
};
use crate::operator::repartition::RepartitionSender;
use crate::operator::table::{FileTable, KeyCheck, KeyOrigin};
use crate::operator::{KeyExpr, Operator, Port};
use anabranch_types::{Millis, Name, StateSignature};

impl Planner<'_> {
    pub fn lookup(&mut self, input: &Stream, step: &Lookup, site: &StepSite) -> Result<Stream> {
        // Work out the lookup key. If it is an object, its fields must be in the order that the table's keys have.
        let key = self.optional_expr(step.key.as_ref(), &self.scope_of(input))?;
        let key = key.filter(|expr| expr.canonical() != "key");
        let (order, rows) = match self.shared.get(&step.table.value).cloned() {
            Some(ReplicatedTable::File(_, order)) => (order, None),
            Some(ReplicatedTable::Global { changes, .. }) => (changes.field_order.clone(), Some(changes)),
            None => self.table_rows(step).map(|rows| (rows.field_order.clone(), Some(rows)))?,
        };
        let rows = rows.filter(|_| self.level.resolves_debezium_changes());
        let check = rows.map(|rows| self.check_keys(input, &rows, step, key.is_none(), site)).transpose()?.flatten();
        if key.is_none() {
            self.sort_key_fields(input, &order);
        }
        let key = key.map_or(LookupKey::Own, |expr| LookupKey::Computed(KeyExpr { expr, order }));
        let spec = LookupSpec { key, field: step.field.as_str().into(), keeps_misses: step.kind == LookupKind::Left };
        let history = if let LookupTime::EventTime { history } = step.time { Some(history) } else { None };
        if input.rows && history.is_some() {
            let advice = "a lookup on rows follows both sides, so remove `at`, or put `changes` before it";
            return Err(self.error(&site.at, format!("`event_time` needs events; {advice}")));
        }

        // Only a lookup of events in the latest rows runs the key check itself. The others get a branch that runs it.
        if let Some(check) = check.as_ref().filter(|_| input.rows || history.is_some()) {
            let key = if let LookupKey::Computed(key) = &spec.key { Some(key.clone()) } else { None };
            self.append(input, site, check.of_records(key))?;
        }
        match (self.shared.get(&step.table.value).cloned(), input.rows, history) {
            (Some(ReplicatedTable::File(table, _)), true, _) => {
                self.lookup_rows_in_file(input, step, spec, table, site)
            }
            (Some(ReplicatedTable::File(table, _)), false, _) => {
                self.append(input, site, Latest::new(spec, RowSource::File { table, history }, None))
            }
            (Some(ReplicatedTable::Global { index, .. }), false, None) => {
                let results = self.append(input, site, Latest::new(spec, RowSource::Global(index), check))?;
                self.graph[results.node].role = NodeRole::Global(index);
                Ok(results)
            }
            (_, true, _) if matches!(spec.key, LookupKey::Own) => self.lookup_rows_by_own_key(input, step, spec, site),
            (_, true, _) => self.lookup_rows_by_foreign_key(input, step, spec, site),
            (_, false, _) => self.lookup_events(input, step, spec, history, check, site),
        }
    }

    /// Plans a lookup of events in a partitioned table. `history` is set for a lookup at event time.
    fn lookup_events(
        &mut self,
        input: &Stream,
        step: &Lookup,
        spec: LookupSpec,
        history: Option<Millis>,
        check: Option<KeyCheck>,
        site: &StepSite,
    ) -> Result<Stream> {
        let (id, is_own_key) = (&step.id.value, matches!(spec.key, LookupKey::Own));
        let rows = self.table_rows(step)?;

        // Bring the events and the rows to the same tasks. An event with a computed lookup key is repartitioned under
        // that key, and carries its own key along.
        let stays = is_own_key && self.are_copartitioned(input, &rows);
        let partitioned = if stays { rows.clone() } else { self.partition_table_rows(&rows, step, site)? };
        let (events, spec) = if stays {
            (input.clone(), spec)
        } else if is_own_key {
            (self.partition_by_own_key(input, id, site)?, spec)
        } else {
            let rekeyed = self.append(input, site, SwapKey::new(spec.clone()))?;
            (self.repartition(&rekeyed, site, id, Port::default())?, LookupSpec { key: LookupKey::Swapped, ..spec })
        };
        self.register_lookup(&events, &partitioned, site);

        let results = match (history, &self.graph[partitioned.node].role) {
            // A lookup at event time stores the versions of each row in a state of its own.
            (Some(history), _) => {
                let role = stateful(
                    id,
                    "lookup at event time",
                    describe_table(step, &partitioned),
                    partitioned.describe_partitioning(),
                    true,
                );
                let results = self.add_with_side_input(
                    &events,
                    (&partitioned, Some(TABLE)),
                    site,
                    role,
                    Versioned::new(spec, history),
                )?;
                self.mark_key_migration(&results, &events, &partitioned.field_order);
                results
            }
            // The rows come straight from a table's state in this stage, so the lookup reads that state.
            (None, NodeRole::Stateful { id: table, signature, .. }) if signature.kind == "table" => {
                let role = NodeRole::Reader(table.clone());
                self.add_with_side_input(
                    &events,
                    (&partitioned, None),
                    site,
                    role,
                    Latest::new(spec, RowSource::Local, check),
                )?
            }

            // The rows were repartitioned or computed, so the lookup needs its own copy of them.
            (None, _) => {
                let copy =
                    self.materialize(&partitioned, id.clone(), &format!("`{}`", step.table), (None, false), site)?;
                self.add_with_side_input(
                    &events,
                    (&copy, None),
                    site,
                    NodeRole::Reader(id.clone()),
                    Latest::new(spec, RowSource::Local, check),
                )?
            }
        };
        let has_source = results.has_source && history.is_none();
        Ok(Stream { partitioning: results.partitioning.clone().filter(|_| is_own_key), has_source, ..results })
    }

    /// Plans a join of two tables on their keys. A change on either side updates the result.
    fn lookup_rows_by_own_key(
        &mut self,
        input: &Stream,
        step: &Lookup,
        spec: LookupSpec,
        site: &StepSite,
    ) -> Result<Stream> {
        let (id, rows) = (&step.id.value, self.table_rows(step)?);
        let (left, right) = match self.are_copartitioned(input, &rows) {
            true => (input.clone(), rows),
            false => (self.partition_by_own_key(input, id, site)?, self.partition_table_rows(&rows, step, site)?),
        };
        self.register_lookup(&left, &right, site);
        let keyed_by = format!("{} in {}", input.key, describe_table(step, &right));
        let pairs_windows = (left.row_origin, right.row_origin) == (RowOrigin::Windows, RowOrigin::Windows);
        let row_origin =
            if pairs_windows { RowOrigin::Windows } else { left.row_origin.after_lookup_in(right.row_origin) };
        let role = stateful(id, "lookup on rows", keyed_by, left.describe_partitioning(), pairs_windows);
        let operator = ByOwnKey::new(spec, row_origin == RowOrigin::Windows, pairs_windows);
        let results = self.add(&[(&left, RECORDS), (&right, TABLE)], site, role, operator)?;
        Ok(self.mark_backfill_source(Stream { row_origin, has_source: false, ..results }))
    }

    /// Plans a foreign-key join, as a round trip through two repartition topics.
    ///
    /// Each left row subscribes at the task that owns the right row. That task answers whenever either row changes, and
    /// the answer returns to the task of the left row.
    fn lookup_rows_by_foreign_key(
        &mut self,
        input: &Stream,
        step: &Lookup,
        spec: LookupSpec,
        site: &StepSite,
    ) -> Result<Stream> {
        let (id, rows) = (&step.id.value, self.table_rows(step)?);
        let right = self.partition_table_rows(&rows, step, site)?;
        let keyed_by = format!("{} in {}", describe_lookup(&spec, input), describe_table(step, &right));
        // Both ends store the same subscriptions. They get the same signature, so an edit keeps both or neither.
        let partitioned_by = [input, &right]
            .map(|side| side.partitioning.as_ref().map_or("no key".into(), Partitioning::to_string))
            .join(" and ");
        let role = |id| stateful(id, "lookup by foreign key", keyed_by.clone(), partitioned_by.clone(), false);

        // The way out: subscriptions go to the tasks of the right rows.
        let row_origin = input.row_origin.after_lookup_in(right.row_origin);
        let subscribe = Subscribe::new(spec.clone(), row_origin == RowOrigin::Windows);
        let subscribed = self.add(&[(input, RECORDS)], site, role(id), subscribe)?;
        let left = self.repartition(&Stream { rows: false, ..subscribed.clone() }, site, id, Port::default())?;
        self.register_lookup(&left, &right, site);
        let matches = self.derived_id(id, "matches", &site.at)?;
        let matched = self.add(&[(&left, RECORDS), (&right, TABLE)], site, role(&matches), Match::new(spec))?;
        self.mark_key_migration(&matched, &left, &right.field_order);

        // The way back. The side input puts the last node in the stage of the first, whose state it shares.
        let answers =
            self.repartition_with(&matched, site, &matches, Port::default(), RepartitionSender::replying())?;
        let results = self.add_with_side_input(
            &answers,
            (&subscribed, None),
            site,
            NodeRole::Reader(id.clone()),
            Resolve::default(),
        )?;
        self.graph[matched.node].backfill_outlet = Some(results.node);
        Ok(self.mark_backfill_source(Stream {
            rows: true,
            row_origin,
            partitioning: input.partitioning.clone(),
            ..results
        }))
    }

    /// Plans a lookup of rows in a table from a file. Every task has the whole file, so nothing is repartitioned.
    fn lookup_rows_in_file(
        &mut self,
        input: &Stream,
        step: &Lookup,
        spec: LookupSpec,
        table: Arc<FileTable>,
        site: &StepSite,
    ) -> Result<Stream> {
        let role = stateful(
            &step.id.value,
            "lookup on rows in a file",
            describe_lookup(&spec, input),
            input.describe_partitioning(),
            false,
        );
        let results = self.add(&[(input, RECORDS)], site, role, InFile::new(spec, table))?;
        Ok(self.mark_backfill_source(Stream { has_source: false, ..results }))
    }

    /// Adds the table's half of the check for keys that Kafka Connect has wrapped, which could never match.
    ///
    /// There is no check if the topology computes the keys of both sides, or if a side has `key_format: bytes`.
    fn check_keys(
        &mut self,
        input: &Stream,
        rows: &Stream,
        step: &Lookup,
        is_own_key: bool,
        site: &StepSite,
    ) -> Result<Option<KeyCheck>> {
        let of_table = self.origin_of_keys(&step.table.value, rows);
        let of_records = match input.key.as_str() {
            "key" if is_own_key => KeyOrigin::Text,
            "json key" | "avro key" | "protobuf key" if is_own_key => KeyOrigin::Decoded,
            _ => KeyOrigin::Computed,
        };
        let takes_bytes = rows.has_binary_keys || is_own_key && input.has_binary_keys;
        if takes_bytes || [of_table, of_records] == [KeyOrigin::Computed; 2] {
            return Ok(None);
        }
        let check = KeyCheck::new(of_table, of_records);
        match &self.graph[rows.node].role {
            NodeRole::Stateful { id, signature, .. } if signature.kind == "table" => {
                let role = NodeRole::Reader(id.clone());
                self.add(&[(rows, Port::default())], site, role, check.of_table(true))?
            }
            _ => self.append(rows, site, check.of_table(false))?,
        };
        Ok(Some(check))
    }

    /// Where the keys of `rows`, the output of the table or flow `name`, come from.
    fn origin_of_keys(&self, name: &Name, rows: &Stream) -> KeyOrigin {
        let mut name = name;
        while let Some(flow) = self.definition.flows.iter().find(|flow| flow.name == *name) {
            name = &flow.from[0].value;
        }
        let table = self.definition.source(name).filter(|table| table.key.is_none());
        match table.filter(|_| rows.row_origin == RowOrigin::Tables).map(|table| &table.key_format.value) {
            Some(KeyFormat::Text) => KeyOrigin::Text,
            Some(_) => KeyOrigin::Decoded,
            None => KeyOrigin::Computed,
        }
    }

    /// The partitioned rows that `step` looks up.
    fn table_rows(&mut self, step: &Lookup) -> Result<Stream> {
        let rows = self.stream(&step.table)?;
        if !rows.rows {
            let advice = "`join` pairs events, and an `aggregate` makes rows of them";
            let message = format!("`lookup` needs rows, and `{}` carries events; {advice}", step.table);
            return Err(self.error(&step.table.at, message));
        }
        Ok(rows)
    }

    /// Repartitions the table's `rows`, unless they are already partitioned as a repartition would do it.
    fn partition_table_rows(&mut self, rows: &Stream, step: &Lookup, site: &StepSite) -> Result<Stream> {
        let id = self.derived_id(&step.id.value, "rows", &site.at)?;
        self.partition_by_own_key(rows, &id, site)
    }

    fn partition_by_own_key(&mut self, input: &Stream, id: &Name, site: &StepSite) -> Result<Stream> {
        if self.is_partitioned_like_repartition(input) {
            Ok(input.clone())
        } else {
            self.repartition(input, site, id, Port::default())
        }
    }

    /// Records what a lookup needs at run time: equal partition counts, its table loaded first, and a check of the
    /// table's partitioning if a producer chose that.
    fn register_lookup(&mut self, records: &Stream, rows: &Stream, site: &StepSite) {
        self.require_copartitioned(records, rows, site);
        self.lookups.push((records.node, rows.node));
        if let Some(Partitioning::Topic(topic)) = &rows.partitioning {
            self.looked_up_in_place.insert(topic.clone());
        }
    }

    /// Adds a node in the same stage as `side` that follows only the watermark of `input`. With a port, the node also
    /// receives the records of `side`.
    fn add_with_side_input(
        &mut self,
        input: &Stream,
        (side, port): (&Stream, Option<Port>),
        site: &StepSite,
        role: NodeRole,
        operator: impl Operator + 'static,
    ) -> Result<Stream> {
        let results = self.add(&[(input, RECORDS)], site, role, operator)?;
        self.graph.add_edge(side.node, results.node, Edge::Side(port));
        self.graph[side.node].emits_rows |= side.rows;
        Ok(results)
    }
}

fn describe_lookup(spec: &LookupSpec, input: &Stream) -> String {
    match &spec.key {
        LookupKey::Computed(key) => format!("{}, for {}", describe_key(&key.expr, &input.key), input.key),
        _ => input.key.clone(),
    }
}

fn stateful(id: &Name, kind: &str, keyed_by: String, partitioned_by: String, uses_time: bool) -> NodeRole {
    let signature = StateSignature { kind: kind.into(), keyed_by, partitioned_by, window: String::new() };
    NodeRole::Stateful { id: id.clone(), signature, uses_time }
}

fn describe_table(step: &Lookup, rows: &Stream) -> String {
    format!("{} of `{}`", rows.key, step.table)
}
