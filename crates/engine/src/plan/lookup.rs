//! Plans a `lookup`.

use std::sync::Arc;

use super::Result;
use super::builder::{Builder, Link, Role, Site};
use super::describe::describe_key;
use super::stream::{MadeOf, Placer, Stream};
use super::table::Shared;
use crate::definition::{KeyFormat, Lookup, LookupKind, LookupTime};
use crate::operator::lookup::foreign::{Match, Resolve, Subscribe};
use crate::operator::lookup::{ByOwnKey, InFile, Key, Latest, RECORDS, Rows, Spec, Swap, TABLE, Versioned};
use crate::operator::repartition::Sender;
use crate::operator::table::{FileTable, KeyCheck, KeyOrigin};
use crate::operator::{KeyExpr, Operator, Port};
use anabranch_types::{Millis, Name, StateSignature};

impl Builder<'_> {
    pub fn lookup(&mut self, input: &Stream, step: &Lookup, site: &Site) -> Result<Stream> {
        let key = self.optional_expr(step.key.as_ref(), &self.scope_of(input))?;
        let key = key.filter(|expr| expr.canonical() != "key");
        let (order, rows) = match self.shared.get(&step.table.value).cloned() {
            Some(Shared::File(_, order)) => (order, None),
            Some(Shared::Global { changes, .. }) => (changes.field_order.clone(), Some(changes)),
            None => self.rows_of(step).map(|rows| (rows.field_order.clone(), Some(rows)))?,
        };
        let check = rows.map(|rows| self.check_keys(input, &rows, step, key.is_none(), site)).transpose()?.flatten();
        if key.is_none() {
            self.order_own_keys(input, &order);
        }
        let key = key.map_or(Key::Own, |expr| Key::Computed(KeyExpr { expr, order }));
        let spec = Spec { key, field: step.field.as_str().into(), keeps_misses: step.kind == LookupKind::Left };
        let history = if let LookupTime::EventTime { history } = step.time { Some(history) } else { None };
        if input.rows && history.is_some() {
            let advice = "a lookup on rows follows both sides, so remove `at`, or put `changes` before it";
            return Err(self.error(&site.at, format!("`event_time` needs events; {advice}")));
        }
        if let Some(check) = check.as_ref().filter(|_| input.rows || history.is_some()) {
            let key = if let Key::Computed(key) = &spec.key { Some(key.clone()) } else { None };
            self.then(input, site, check.of_records(key))?;
        }
        match (self.shared.get(&step.table.value).cloned(), input.rows, history) {
            (Some(Shared::File(table, _)), true, _) => self.rows_in_file(input, step, spec, table, site),
            (Some(Shared::File(table, _)), false, _) => {
                self.then(input, site, Latest::new(spec, Rows::File { table, history }, None))
            }
            (Some(Shared::Global { index, .. }), false, None) => {
                let results = self.then(input, site, Latest::new(spec, Rows::Global(index), check))?;
                self.graph[results.node].role = Role::Global(index);
                Ok(results)
            }
            (_, true, _) if matches!(spec.key, Key::Own) => self.rows_by_own_key(input, step, spec, site),
            (_, true, _) => self.rows_by_foreign_key(input, step, spec, site),
            (_, false, _) => self.events(input, step, spec, history, check, site),
        }
    }

    fn events(
        &mut self,
        input: &Stream,
        step: &Lookup,
        spec: Spec,
        history: Option<Millis>,
        check: Option<KeyCheck>,
        site: &Site,
    ) -> Result<Stream> {
        let (id, is_own_key) = (&step.id.value, matches!(spec.key, Key::Own));
        let rows = self.rows_of(step)?;
        let stays = is_own_key && self.lines_up(input, &rows);
        let placed = if stays { rows.clone() } else { self.place_rows(&rows, step, site)? };
        let (events, spec) = if stays {
            (input.clone(), spec)
        } else if is_own_key {
            (self.place_by_own_key(input, id, site)?, spec)
        } else {
            let rekeyed = self.then(input, site, Swap::new(spec.clone()))?;
            (self.repartition(&rekeyed, site, id, Port::default())?, Spec { key: Key::Swapped, ..spec })
        };
        self.meet(&events, &placed, site);

        let results = match (history, &self.graph[placed.node].role) {
            (Some(history), _) => {
                let role =
                    stateful(id, "lookup at event time", describe_table(step, &placed), placed.placement(), true);
                let results =
                    self.beside(&events, (&placed, Some(TABLE)), site, role, Versioned::new(spec, history))?;
                self.note_field_order(&results, &events, &placed.field_order);
                results
            }
            // A table's own state has the rows as they are here, and is shared.
            (None, Role::Stateful { id: table, signature, .. }) if signature.kind == "table" => {
                let role = Role::Reader(table.clone());
                self.beside(&events, (&placed, None), site, role, Latest::new(spec, Rows::Local, check))?
            }
            (None, _) => {
                let copy = self.hold_rows(&placed, id.clone(), &format!("`{}`", step.table), (None, false), site)?;
                self.beside(
                    &events,
                    (&copy, None),
                    site,
                    Role::Reader(id.clone()),
                    Latest::new(spec, Rows::Local, check),
                )?
            }
        };
        let has_source = results.has_source && history.is_none();
        Ok(Stream { placed_by: results.placed_by.clone().filter(|_| is_own_key), has_source, ..results })
    }

    fn rows_by_own_key(&mut self, input: &Stream, step: &Lookup, spec: Spec, site: &Site) -> Result<Stream> {
        let (id, rows) = (&step.id.value, self.rows_of(step)?);
        let (left, right) = match self.lines_up(input, &rows) {
            true => (input.clone(), rows),
            false => (self.place_by_own_key(input, id, site)?, self.place_rows(&rows, step, site)?),
        };
        self.meet(&left, &right, site);
        let keyed_by = format!("{} in {}", input.key, describe_table(step, &right));
        let pairs_windows = (left.made_of, right.made_of) == (MadeOf::Windows, MadeOf::Windows);
        let made_of = if pairs_windows { MadeOf::Windows } else { left.made_of.with(right.made_of) };
        let role = stateful(id, "lookup on rows", keyed_by, left.placement(), pairs_windows);
        let operator = ByOwnKey::new(spec, made_of == MadeOf::Windows, pairs_windows);
        let results = self.add(&[(&left, RECORDS), (&right, TABLE)], site, role, operator)?;
        Ok(self.refilling(Stream { made_of, has_source: false, ..results }))
    }

    fn rows_by_foreign_key(&mut self, input: &Stream, step: &Lookup, spec: Spec, site: &Site) -> Result<Stream> {
        let (id, rows) = (&step.id.value, self.rows_of(step)?);
        let right = self.place_rows(&rows, step, site)?;
        let keyed_by = format!("{} in {}", describe_lookup(&spec, input), describe_table(step, &right));
        // The two halves hold the same subscriptions, so an edit must keep both or neither.
        let places = [input, &right]
            .map(|side| side.placed_by.as_ref().map_or("no key".into(), Placer::to_string))
            .join(" and ");
        let role = |id| stateful(id, "lookup by foreign key", keyed_by.clone(), places.clone(), false);

        let made_of = input.made_of.with(right.made_of);
        let subscribe = Subscribe::new(spec.clone(), made_of == MadeOf::Windows);
        let subscribed = self.add(&[(input, RECORDS)], site, role(id), subscribe)?;
        let left = self.repartition(&Stream { rows: false, ..subscribed.clone() }, site, id, Port::default())?;
        self.meet(&left, &right, site);
        let matches = self.derived_id(id, "matches", &site.at)?;
        let matched = self.add(&[(&left, RECORDS), (&right, TABLE)], site, role(&matches), Match::new(spec))?;
        self.note_field_order(&matched, &left, &right.field_order);
        let answers = self.send(&matched, site, &matches, Port::default(), Sender::replying())?;
        let results = self.beside(&answers, (&subscribed, None), site, Role::Reader(id.clone()), Resolve::default())?;
        self.graph[matched.node].refills = Some(results.node);
        Ok(self.refilling(Stream { rows: true, made_of, placed_by: input.placed_by.clone(), ..results }))
    }

    fn rows_in_file(
        &mut self,
        input: &Stream,
        step: &Lookup,
        spec: Spec,
        table: Arc<FileTable>,
        site: &Site,
    ) -> Result<Stream> {
        let role = stateful(
            &step.id.value,
            "lookup on rows in a file",
            describe_lookup(&spec, input),
            input.placement(),
            false,
        );
        let results = self.add(&[(input, RECORDS)], site, role, InFile::new(spec, table))?;
        Ok(self.refilling(Stream { has_source: false, ..results }))
    }

    /// Adds the check for wrapped keys to `rows`, unless neither side can have any, or one takes its keys as they are.
    fn check_keys(
        &mut self,
        input: &Stream,
        rows: &Stream,
        step: &Lookup,
        is_own_key: bool,
        site: &Site,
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
            Role::Stateful { id, signature, .. } if signature.kind == "table" => {
                let role = Role::Reader(id.clone());
                self.add(&[(rows, Port::default())], site, role, check.of_table(true))?
            }
            _ => self.then(rows, site, check.of_table(false))?,
        };
        Ok(Some(check))
    }

    /// Where the keys of the `rows` of `name` come from.
    fn origin_of_keys(&self, name: &Name, rows: &Stream) -> KeyOrigin {
        let mut name = name;
        while let Some(flow) = self.definition.flows.iter().find(|flow| flow.name == *name) {
            name = &flow.from[0].value;
        }
        let table = self.definition.source(name).filter(|table| table.key.is_none());
        match table.filter(|_| rows.made_of == MadeOf::Tables).map(|table| &table.key_format.value) {
            Some(KeyFormat::Text) => KeyOrigin::Text,
            Some(_) => KeyOrigin::Decoded,
            None => KeyOrigin::Computed,
        }
    }

    /// The rows that `step` looks up, in partitions.
    fn rows_of(&mut self, step: &Lookup) -> Result<Stream> {
        let rows = self.stream(&step.table)?;
        if !rows.rows {
            let advice = "`join` pairs events, and an `aggregate` makes rows of them";
            let message = format!("`lookup` needs rows, and `{}` carries events; {advice}", step.table);
            return Err(self.error(&step.table.at, message));
        }
        Ok(rows)
    }

    /// Puts `rows` where a repartition would send their keys.
    fn place_rows(&mut self, rows: &Stream, step: &Lookup, site: &Site) -> Result<Stream> {
        let id = self.derived_id(&step.id.value, "rows", &site.at)?;
        self.place_by_own_key(rows, &id, site)
    }

    fn place_by_own_key(&mut self, input: &Stream, id: &Name, site: &Site) -> Result<Stream> {
        if self.lines_up_with_repartition(input) {
            Ok(input.clone())
        } else {
            self.repartition(input, site, id, Port::default())
        }
    }

    fn meet(&mut self, records: &Stream, rows: &Stream, site: &Site) {
        self.require_aligned(records, rows, site);
        self.lookups.push((records.node, rows.node));
        if let Some(Placer::Topic(topic)) = &rows.placed_by {
            self.looked_up_in_place.insert(topic.clone());
        }
    }

    /// Adds a node that follows the watermark of `input` alone, in the stage of `side`. With a port, it also gets the
    /// records of `side`.
    fn beside(
        &mut self,
        input: &Stream,
        (side, port): (&Stream, Option<Port>),
        site: &Site,
        role: Role,
        operator: impl Operator + 'static,
    ) -> Result<Stream> {
        let results = self.add(&[(input, RECORDS)], site, role, operator)?;
        self.graph.add_edge(side.node, results.node, Link::Side(port));
        self.graph[side.node].gives_rows |= side.rows;
        Ok(results)
    }
}

fn describe_lookup(spec: &Spec, input: &Stream) -> String {
    match &spec.key {
        Key::Computed(key) => format!("{}, for {}", describe_key(&key.expr, &input.key), input.key),
        _ => input.key.clone(),
    }
}

fn stateful(id: &Name, kind: &str, keyed_by: String, partitioned_by: String, uses_time: bool) -> Role {
    let signature = StateSignature { kind: kind.into(), keyed_by, partitioned_by, window: String::new() };
    Role::Stateful { id: id.clone(), signature, uses_time }
}

fn describe_table(step: &Lookup, rows: &Stream) -> String {
    format!("{} of `{}`", rows.key, step.table)
}
