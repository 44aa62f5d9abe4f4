//! Plans a flow: its merge, its stateless steps and its outputs. Each stateful step has a file of its own.

use std::sync::Arc;

use super::describe::{describe_key, digest_if_long};
use super::planner::{NodeRole, Planner, StepSite};
use super::stream::{RowOrigin, Stream};
use super::{Output, Result, Target};
use crate::definition::{self, Destination, FieldPath, Flow, StepKind};
use crate::operator::{
    Changes, FieldOrder, Filter, FlatMap, KeyBy, Log, Map, PassThrough, Port, SetFields, SetHeaders, Sink,
};
use crate::record::Path;
use anabranch_types::Name;

impl Planner<'_> {
    /// Plans `flow`. Every source, table and flow that it reads must have been planned already.
    pub fn flow(&mut self, flow: &Flow) -> Result<()> {
        let site = |step: String, at| StepSite { flow: Some(flow.name.clone()), step, at };
        let mut stream = self.merge(flow, &site("from".into(), flow.at))?;
        for (position, step) in (1..).zip(&flow.steps) {
            let name = super::graph::step_name(&step.kind, position);
            stream = self.step(&stream, &flow.name, &step.kind, &site(name.clone(), step.at))?;
            self.graph[stream.node].points.push(format!("{}/{name}", flow.name));
        }
        self.graph[stream.node].points.push(flow.name.to_string());
        for sink in &flow.to {
            self.sink(&stream, sink, &site("to".into(), sink.at))?;
        }
        self.streams.insert(flow.name.clone(), stream);
        Ok(())
    }

    /// Plans the flow's `from`. Several inputs are merged into one stream, which puts them in one stage.
    fn merge(&mut self, flow: &Flow, site: &StepSite) -> Result<Stream> {
        let inputs: Vec<_> = flow.from.iter().map(|name| self.stream(name)).collect::<Result<_>>()?;
        if let [only] = &inputs[..] {
            return Ok(only.clone());
        }
        if let Some((name, _)) = flow.from.iter().zip(&inputs).find(|(_, input)| input.rows) {
            return Err(self.error(&name.at, format!("`{name}` carries rows, and only events can be merged")));
        }
        let ports: Vec<_> = inputs.iter().map(|input| (input, Port::default())).collect();
        let merged = self.add(&ports, site, NodeRole::Plain, PassThrough)?;
        let mut keys: Vec<_> = inputs.iter().map(|input| input.key.as_str()).collect();
        keys.sort_unstable();
        keys.dedup();
        let ordered = inputs.iter().find(|input| input.field_order != FieldOrder::AsGiven);
        Ok(Stream {
            key: digest_if_long(keys.join(" or ")),
            field_order: ordered.map_or(FieldOrder::AsGiven, |input| input.field_order.clone()),
            key_nodes: inputs.iter().flat_map(|input| input.key_nodes.clone()).collect(),
            // The merged stream is partitioned by key only if one topic partitions all its inputs. Different topics may
            // have different partition counts, which are not known here.
            partitioning: merged
                .partitioning
                .clone()
                .filter(|_| inputs.iter().all(|input| input.partitioning == merged.partitioning)),
            has_source: inputs.iter().all(|input| input.has_source),
            ..merged
        })
    }

    /// Plans one step, and returns its output.
    fn step(&mut self, input: &Stream, flow: &Name, kind: &StepKind, site: &StepSite) -> Result<Stream> {
        let scope = self.scope_of(input);
        match kind {
            StepKind::FlatMap(_) | StepKind::KeyBy(_) if input.rows => Err(self.error(
                &site.at,
                format!("`{}` needs events, and here the flow carries rows, which keep their keys", kind.name()),
            )),
            StepKind::Filter(condition) => {
                self.append(input, site, Filter { condition: self.expr(condition, &scope)?, flow: flow.clone() })
            }
            StepKind::Map(shape) => self.append(input, site, Map::new(self.shape(shape, &scope)?)),
            StepKind::Set(fields) => {
                let changes =
                    fields.iter().map(|set| Ok((self.path(&set.name, site)?, Some(self.shape(&set.value, &scope)?))));
                self.append(input, site, SetFields::new(changes.collect::<Result<_>>()?))
            }
            StepKind::Drop(fields) => {
                let changes = fields.iter().map(|field| Ok((self.path(field, site)?, None)));
                self.append(input, site, SetFields::new(changes.collect::<Result<_>>()?))
            }
            StepKind::FlatMap(list) => self.append(input, site, FlatMap(self.expr(list, &scope)?)),
            StepKind::KeyBy(key) => {
                let expr = self.expr(key, &scope)?;
                let key = describe_key(&expr, &input.key);

                // A new key does not repartition by itself. The next step that needs partitioning by key does that.
                let partitioning = input.partitioning.clone().filter(|_| expr.canonical() == "key");
                let (field_order, is_same) = (self.field_order(FieldOrder::of(&expr)), expr.is_key());
                let keyed = Stream { key, partitioning, ..self.append(input, site, KeyBy::new(expr))? };
                Ok(if is_same { keyed } else { Stream { field_order, key_nodes: [keyed.node].into(), ..keyed } })
            }
            StepKind::SetHeaders(headers) => {
                let changes = headers.iter().map(|header| Ok((header.name.clone(), self.expr(&header.value, &scope)?)));
                self.append(input, site, SetHeaders::new(changes.collect::<Result<_>>()?))
            }
            StepKind::Log(shape) => {
                self.append(input, site, Log { shape: Arc::new(self.shape(shape, &scope)?), flow: flow.clone() })
            }
            StepKind::Aggregate(aggregate) => self.aggregate(input, aggregate, site),
            StepKind::Lookup(lookup) => self.lookup(input, lookup, site),
            StepKind::Changes if input.rows => {
                let changes = Changes { is_of_one_table: super::event_order::is_one_table(&self.graph, input.node) };
                Ok(Stream { rows: false, ..self.append(input, site, changes)? })
            }
            StepKind::Changes => Err(self.error(&site.at, "`changes` needs rows, and here the flow carries events")),
            StepKind::Join(join) => self.join(input, join, site),
            StepKind::Dedupe(dedupe) => self.dedupe(input, dedupe, site),
            StepKind::Fold(fold) => self.fold(input, fold, site),
            StepKind::Call(call) => self.call(input, call, site),
        }
    }

    fn path(&self, field: &FieldPath, site: &StepSite) -> Result<Path> {
        Path::parse(&field.to_string()).map_err(|error| self.error(&site.at, error.to_string()))
    }

    /// Plans one entry of the flow's `to`.
    fn sink(&mut self, input: &Stream, sink: &definition::Sink, site: &StepSite) -> Result<()> {
        let encoding = self.encoding(&sink.key_format, &sink.format, true)?;
        let (topic, partitions, retention) = match &sink.destination {
            Destination::Topic { topic, partitions, retention } => (topic.clone(), *partitions, *retention),
            Destination::Computed { topic_from, allow } => return self.route(input, topic_from, allow, encoding, site),
        };
        let operator = Sink::new(encoding.value.clone(), encoding.key.clone(), input.row_origin == RowOrigin::Windows);
        let output = Output { topic, partitions, retention, rows: input.rows, encoding: Some(encoding) };
        self.add(&[(input, Port::default())], site, NodeRole::Writer(Target::Topic(output)), operator).map(drop)
    }
}
