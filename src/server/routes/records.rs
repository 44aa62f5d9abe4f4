//! Records: in state, on their way through a flow, and into a source.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::Json;
use futures_util::future::select_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::instance::Sourced;
use super::{Body, Path, Query, Result, State};
use crate::client::{Client, ClientError, ConvertError, Converter};
use crate::http::{ApiError, Code};
use crate::instance::query::{self, Part, PartQuery, Rows};
use crate::server::stream::EventStream;
use anabranch_engine::definition::wording::unknown;
use anabranch_engine::format::{self, RegistryAccess, json};
use anabranch_engine::input::{FileFormat, InputRecord, ReadOptions, Reader, Stamp};
use anabranch_engine::operator::Sample;
use anabranch_engine::plan::{Graph, TopicEncoding};
use anabranch_engine::record;
use anabranch_types::{Input, Name};

const DEFAULT_TAP_RATE: u32 = 100;
const MAX_TAP_RATE: u32 = 1000;
const MAX_TAP_POINTS: usize = 256;
/// A small body may hold very many records, or be packed.
const MAX_APPENDED_BYTES: usize = 64 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TapParams {
    /// A source, a table, a flow, a step as `FLOW/STEP`, or an output as `topic NAME`; or several, with commas between
    /// them. The default is the last flow in the file.
    flow: Option<String>,
    /// The most records a second from each instance: 1 to 1,000, and 100 by default.
    rate: Option<u32>,
    /// Only the tasks of this instance.
    #[serde(default)]
    local: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AppendParams {
    /// An expression for each record's key.
    key: Option<String>,
    /// An expression for each record's timestamp. The default is now.
    time: Option<String>,
    /// Each line is a whole record, as `anabranch consume` prints it.
    #[serde(default)]
    records: bool,
    /// Which topic, if the source reads several.
    topic: Option<String>,
}

/// A record that a tap has sampled.
#[derive(Serialize, JsonSchema)]
pub struct Tapped {
    /// The source, flow or step that it left.
    flow: String,
    #[serde(flatten)]
    sample: Sample,
}

#[derive(Serialize, JsonSchema)]
pub struct Appended {
    topic: String,
    /// How many records were committed.
    records: u64,
}

pub async fn query(
    api: State,
    Path((name, id)): Path<(String, String)>,
    Query(query): Query<query::Query>,
) -> Result<Json<Rows>> {
    Ok(Json(api.instance.query(&name, &id, query).await?))
}

pub async fn query_part(
    api: State,
    Path((name, id, partition)): Path<(String, String, u32)>,
    Query(query): Query<PartQuery>,
) -> Result<Json<Part>> {
    Ok(Json(query::answer(&api.instance, &name, &id, partition, &query).await?))
}

pub async fn tap(api: State, Path(name): Path<String>, Query(params): Query<TapParams>) -> Result<EventStream> {
    let rate = Some(params.rate.unwrap_or(DEFAULT_TAP_RATE)).filter(|rate| (1..=MAX_TAP_RATE).contains(rate));
    let rate = rate.ok_or_else(|| Code::Invalid.because(format!("`rate` must be from 1 to {MAX_TAP_RATE}")))?;
    let points = match params.flow {
        // The definition may yet come, or differ here.
        Some(points) if params.local && !points.starts_with("topic ") => points.split(',').map(str::to_owned).collect(),
        wanted => points_of(&super::topologies::find(&api, &name, !params.local).await?.graph, wanted)?,
    };
    if points.len() > MAX_TAP_POINTS {
        return Err(Code::Invalid.failure(format!("a tap can sample at most {MAX_TAP_POINTS} flows")));
    }
    // Each point has its own part of the rate, so that a busy flow cannot hide a quiet one.
    let (context, allowance) = (api.instance.context(), (rate / points.len() as u32).max(1));
    let listen = |point: &String| context.taps.listen(Name::new(&name), point.clone(), allowance);
    let mut listeners: Vec<_> = points.iter().map(listen).collect();
    let (instance, flows) = (context.config.name.clone(), points.clone());
    let mut stream = EventStream::open(&api.shared.streams, |sender| async move {
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let next = async {
                let (sample, at, _) = select_all(listeners.iter_mut().map(|listener| Box::pin(listener.next()))).await;
                Tapped { flow: flows[at].clone(), sample }
            };
            tokio::select! {
                _ = seconds.tick() => listeners.iter().for_each(|listener| listener.renew()),
                item = next => sender.send(&Sourced { instance: instance.clone(), item }).await,
            }
        }
    })?;
    if !params.local {
        let query = vec![("flow", points.join(",")), ("rate", rate.to_string()), ("local", true.to_string())];
        stream.relay(api.instance.clone(), vec!["v1".into(), "topologies".into(), name, "tap".into()], query);
    }
    Ok(stream)
}

/// The sources, flows and steps that `wanted` names, which are at least one. An output stands for the flows that write it.
fn points_of(graph: &Graph, wanted: Option<String>) -> Result<Vec<String>> {
    let wanted = wanted.or(graph.flows.last().cloned()).or_else(|| graph.points().next().map(str::to_owned));
    let mut points = BTreeSet::new();
    for point in wanted.unwrap_or_default().split(',') {
        match graph.nodes.iter().find(|node| node.id == point && !node.writers.is_empty()) {
            Some(output) => points.extend(output.writers.iter().cloned()),
            None if graph.points().any(|known| known == point) => points.extend([point.to_owned()]),
            None => return Err(Code::NotFound.failure(unknown("flow", point, graph.points()))),
        }
    }
    Ok(points.into_iter().collect())
}

pub async fn append(
    api: State,
    Path((name, source)): Path<(String, String)>,
    Query(params): Query<AppendParams>,
    Body(lines): Body,
) -> Result<Json<Appended>> {
    let topology = api.instance.topology(&name).ok_or_else(|| super::topologies::absent(&name))?;
    let sources = topology.plan().sources();
    let missing = || Code::NotFound.because(unknown("source", &source, sources.iter().map(|it| it.name.as_str())));
    let plan = sources.iter().find(|plan| plan.name.as_str() == source).ok_or_else(missing)?;
    let topics = plan.inputs.iter().filter_map(Input::topic).map(ToString::to_string);
    let topics: Vec<_> = topics.filter(|topic| params.topic.as_ref().is_none_or(|wanted| wanted == topic)).collect();
    let topic = match &topics[..] {
        [only] => only.clone(),
        [] if params.topic.is_some() => return Err(Code::Invalid.failure(format!("`{source}` has no such topic"))),
        [] => return Err(Code::Conflict.failure(format!("`{source}` reads no topic"))),
        _ => return Err(Code::Invalid.failure(format!("`{source}` reads several topics; choose one with `topic`"))),
    };
    let registry = api.instance.context().config.schema_registry.clone();
    let access = if registry.is_some() { RegistryAccess::Full } else { RegistryAccess::None };
    let converter = Converter::of(&topic, &plan.encoding, access, registry);
    let records = tokio::task::block_in_place(|| params.read(&lines, &plan.encoding, converter))?;
    let refusal = |error: ClientError| match error {
        ClientError::TooLarge(_) => Code::TooLarge.failure(error.to_string()),
        ClientError::Invalid(_) => Code::Invalid.failure(error.to_string()),
        _ => Code::Unavailable.failure(error.to_string()),
    };
    let count = records.len() as u64;
    let batches = Client::of(api.instance.context().log.clone()).batches(&topic, records).await.map_err(refusal)?;
    let committed = api.shared.appenders.clone().commit(batches).await;
    let committed = committed.ok_or_else(|| Code::Unavailable.because("the instance has stopped"))?;
    committed.map_err(|error| refusal(ClientError::of_commit(error)))?;
    Ok(Json(Appended { topic, records: count }))
}

impl AppendParams {
    fn read(&self, lines: &[u8], encoding: &TopicEncoding, converter: Converter) -> Result<Vec<InputRecord>> {
        let bad = |name: &str, error: &dyn std::fmt::Display| Code::Invalid.because(format!("{name}{error}"));
        let mut stamp = Stamp::default();
        if let Some(key) = &self.key {
            stamp = stamp.with_key(key).map_err(|error| bad("in `key`: ", &error))?;
        }
        if let Some(time) = &self.time {
            stamp = stamp.with_time(time, None).map_err(|error| bad("in `time`: ", &error))?;
        }
        let mut options = ReadOptions::default();
        (options.format, options.records) = (FileFormat::of_file(".jsonl"), self.records);
        let mut reader = Reader::new("body", lines, &options).map_err(|error| bad("", &error))?.stamped(stamp);
        let (mut converter, mut records, mut bytes) = (converter.taking(reader.content()), Vec::new(), 0);
        while let Some(record) = reader.next() {
            let line = u32::try_from(reader.line()).ok();
            let misfit = |error| match error {
                ConvertError::Registry(error) => Code::Unavailable.because(error.to_string()),
                error => ApiError { line, ..bad(&format!("body:{}: ", reader.line()), &error) },
            };
            let mut record = record.map_err(|error| bad("", &error))?;
            converter.encode(&mut record).map_err(misfit)?;
            if !self.records && !encoding.value.has_structure() {
                unquote(&mut record, encoding).map_err(|error| misfit(ConvertError::Record(error.to_string())))?;
            }
            let headers = record.headers.iter().map(|(name, value)| name.len() + value.as_ref().map_or(0, Vec::len));
            bytes += [&record.key, &record.value].into_iter().flatten().map(Vec::len).chain(headers).sum::<usize>();
            if bytes + records.len() * size_of::<InputRecord>() > MAX_APPENDED_BYTES {
                return Err(Code::TooLarge.failure("these are too many records for one request"));
            }
            records.push(record);
        }
        Ok(records)
    }
}

/// For `text` and `bytes`, a JSON string stands for its text.
fn unquote(record: &mut InputRecord, encoding: &TopicEncoding) -> std::result::Result<(), record::ValueError> {
    if let Some(json) = &record.value {
        let value = json::parse(json)?;
        record.value = format::encode(&*encoding.value, &record::Body::Owned(&value), &mut Vec::new())?.map(Vec::from);
    }
    Ok(())
}
