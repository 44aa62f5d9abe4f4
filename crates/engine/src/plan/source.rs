//! Plans the node that reads a source or a table, and works out how its records are keyed and partitioned.

use std::sync::Arc;

use super::describe::describe_key;
use super::planner::{NodeRole, Planner, StepSite};
use super::stream::{Partitioning, RowOrigin, Stream, WatermarkOrigin};
use super::{Plan, Result, SourcePlan, TopicEncoding};
use crate::definition::{self, Envelope, Origin, SourceKind, Tombstones};
use crate::expr::{self, Binding, Env, EvalBudget};
use crate::format::{Decoder, KeyFormat, Projection};
use crate::operator::table::{RowReader, TableSource};
use crate::operator::{FieldOrder, Generator, KeyExpr, Source, SourceSpec};
use crate::record::TimeUnit;
use anabranch_types::batch::WireRecord;
use anabranch_types::{Input, Millis, NO_TIMESTAMP, Partition};

impl Planner<'_> {
    pub fn source(&mut self, source: &definition::Source) -> Result<Arc<SourcePlan>> {
        let is_table = matches!(source.kind, SourceKind::Table { .. });
        let has_topic = matches!(source.origin.value, Origin::Topics(_));
        let encoding = self.encoding(&source.key_format, &source.format, has_topic)?;
        let (inputs, generator) = match &source.origin.value {
            Origin::Topics(topics) => (topics.iter().map(|topic| Input::Topic(topic.value.clone())).collect(), None),
            Origin::Generate(generator) => {
                let input = Input::Generator { source: source.name.clone(), partitions: generator.partitions };
                (vec![input], Some(self.generator(generator, &encoding)?))
            }
            Origin::File(_) => (Vec::new(), None),
        };
        let spec = self.source_spec(source, &encoding)?;

        // Describe the key. These texts go into state signatures, so they must not change.
        let wire_key = if matches!(encoding.key, KeyFormat::Plain) {
            "key".into()
        } else {
            format!("{} key", source.key_format.name())
        };
        let own_key = if is_debezium(source) { format!("Debezium {wire_key}") } else { wire_key.clone() };
        let key = spec.key.as_ref().map_or(own_key.clone(), |key| describe_key(&key.expr, &own_key));
        let field_order =
            spec.key.as_ref().filter(|_| key != own_key).map_or(FieldOrder::AsGiven, |key| key.order.clone());
        // The topic's partitioning is only usable if the steps see the key that the producer hashed. An Avro, Protobuf
        // or JSON key does not qualify, because equal keys can have different bytes. Nor do several topics, which may
        // have different partition counts.
        let keeps_partitioning =
            key == wire_key && !matches!(encoding.key, KeyFormat::Encoded(_)) && !source.repartition;
        let partitioning = match &inputs[..] {
            [Input::Topic(topic)] if keeps_partitioning => Some(Partitioning::Topic(topic.clone())),
            _ => None,
        };
        let watermark_origin = if inputs.len() == 1 { WatermarkOrigin::Partition } else { WatermarkOrigin::Mixed };
        let plan = Arc::new(SourcePlan {
            name: source.name.clone(),
            is_table,
            inputs,
            generator,
            encoding,
            start: source.start,
            idle_after: source.idle_after,
            advance_when_idle: source.advance_when_idle,
        });
        let step = format!("{} {}", if is_table { "table" } else { "source" }, source.name);
        let (site, role) = (StepSite { flow: None, step, at: source.at }, NodeRole::Source(plan.clone()));
        let node = match is_table {
            true => {
                self.add_node(&site, role, watermark_origin, TableSource::new(self.row_reader(source, &plan.encoding)?))
            }
            false => self.add_node(&site, role, watermark_origin, Source::new(spec)),
        };
        self.graph[node].points.push(source.name.to_string());
        let stream = Stream {
            node,
            rows: false,
            row_origin: RowOrigin::Tables,
            key,
            field_order,
            key_nodes: [node].into(),
            partitioning,
            has_binary_keys: self.has_binary_keys(source),
            has_source: true,
            watermark_origin,
            depth: 1,
        };
        if is_table {
            self.table(source, &plan, stream, site)?;
        } else {
            self.streams.insert(source.name.clone(), stream);
        }
        Ok(plan)
    }

    /// The reader that turns the records of `table` into changes of rows.
    pub fn row_reader(&self, table: &definition::Source, encoding: &TopicEncoding) -> Result<RowReader> {
        Ok(RowReader::new(self.source_spec(table, encoding)?, is_debezium(table)))
    }

    fn source_spec(&self, source: &definition::Source, encoding: &TopicEncoding) -> Result<SourceSpec> {
        let scope =
            self.scope.with(Binding::RECORD).with([Binding::Source]).with_binary_keys(self.has_binary_keys(source));
        let key = self.optional_expr(source.key.as_ref(), &scope)?;
        Ok(SourceSpec {
            level: self.level,
            codec: encoding.value.clone(),
            key_format: encoding.key.clone(),
            key: key.map(|expr| KeyExpr { order: self.field_order(FieldOrder::of(&expr)), expr }),
            time: self.optional_expr(source.time.as_ref(), &scope)?,
            time_unit: source.time_unit.map(|unit| match unit {
                definition::TimeUnit::Seconds => TimeUnit::Seconds,
                definition::TimeUnit::Millis => TimeUnit::Millis,
                definition::TimeUnit::Micros => TimeUnit::Micros,
                definition::TimeUnit::Nanos => TimeUnit::Nanos,
            }),
            keeps_tombstones: matches!(source.kind, SourceKind::Events { tombstones: Tombstones::Keep }),
            max_ahead: source.max_ahead,
        })
    }

    fn generator(&self, generator: &definition::Generator, encoding: &TopicEncoding) -> Result<Generator> {
        let scope = self.scope.with([Binding::Sequence, Binding::Timestamp]);
        Ok(Generator {
            every: generator.every,
            partitions: generator.partitions,
            count: generator.count,
            key: self.optional_expr(generator.key.as_ref(), &scope)?,
            value: self.shape(&generator.value, &scope)?,
            codec: encoding.value.clone(),
            key_format: encoding.key.clone(),
        })
    }

    /// Whether steps may read a key of `source` that is not UTF-8.
    fn has_binary_keys(&self, source: &definition::Source) -> bool {
        source.key_format.value == definition::KeyFormat::Bytes && self.level.has_lossless_values()
    }
}

impl Plan {
    /// The event time that its source gives `record` of `input`. `None` if that cannot be told without a task, as for a
    /// format whose schemas come from the registry.
    pub fn event_time_of(&self, input: &Partition, record: &WireRecord<'_>) -> Option<Millis> {
        let (definition, extensions) = self.compiled_from();
        let source = self.source_of(&input.topic)?;
        let planner = Planner::new(self.level(), definition, extensions).ok()?;
        let spec = planner.source_spec(definition.source(&source.name)?, &source.encoding).ok()?;
        let Some(time) = &spec.time else { return (record.timestamp != NO_TIMESTAMP).then_some(record.timestamp) };

        let (mut decoder, key_format) =
            (Decoder::new(spec.codec.clone(), &Projection::whole()), spec.key_format.clone());
        let (budget, mut key) = (EvalBudget::default(), Vec::new());
        let env = Env {
            key: key_format.decode(record.key, &mut key).ok()?,
            value: &decoder.decode(record.value).ok()?,
            timestamp: record.timestamp,
            headers: record.headers,
            source: expr::Source { topic: input.topic.as_str(), partition: input.index, offset: record.offset.0 },
            ..Env::new(&budget)
        };
        time.eval(&env).ok()?.to_event_time(spec.time_unit).ok()
    }
}

pub fn is_debezium(source: &definition::Source) -> bool {
    matches!(source.kind, SourceKind::Table { envelope: Some(Envelope::Debezium), .. })
}
