//! How this instance and the others are doing.

use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{NoQuery, Query, Result, State};
use crate::http::{Access, Cluster, Code, Role};
use crate::instance::peers::{self, PEER_TIMEOUT, Peer};
use crate::server::metrics;
use crate::server::stream::EventStream;
use anabranch_runtime::{Event, MeasureHistory, Status};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StatusParams {
    /// Only this topology.
    topology: Option<String>,
    /// Leave out what tasks say of each step and flow. Without `topology`, leave out failed records too.
    #[serde(default)]
    brief: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EventParams {
    /// The events of every instance.
    #[serde(default)]
    all: bool,
    /// Begin with up to 1,000 that have already happened, also before a restart.
    #[serde(default)]
    history: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MeasureParams {
    /// Merge those of every instance that answers.
    #[serde(default)]
    all: bool,
    /// Only these topologies, with commas between them.
    topology: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct MetricsParams {
    /// Series for each task and step, in place of their sums.
    #[serde(default)]
    detail: bool,
    /// Only this topology.
    topology: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Sourced{T}")]
pub struct Sourced<T> {
    /// The instance that it comes from.
    pub instance: String,
    #[serde(flatten)]
    pub item: T,
}

pub async fn health() -> &'static str {
    "ok\n"
}

pub async fn readiness(api: State) -> Result<&'static str> {
    api.instance.is_ready().then_some("ok\n").ok_or_else(|| Code::Unavailable.failure("not a member of the group"))
}

pub async fn description(api: State) -> impl IntoResponse {
    Json(&api.shared.description).into_response()
}

pub async fn access(api: State, _: NoQuery) -> Json<Access> {
    Json(api.caller.access.clone())
}

pub async fn schema(_: NoQuery) -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], crate::json_schema())
}

pub async fn metrics(api: State, Query(MetricsParams { detail, topology }): Query<MetricsParams>) -> impl IntoResponse {
    let status = StatusParams { topology, brief: false }.status(&api);
    let text = metrics::render(api.instance.context(), &status, detail);
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

pub async fn measures(
    api: State,
    Query(MeasureParams { all, topology }): Query<MeasureParams>,
) -> Json<MeasureHistory> {
    let only = topology.as_ref().map(|names| names.split(',').collect::<Vec<_>>());
    let own = api.instance.context().measure_history(only.as_deref());
    let peers = if all { Peer::all(&api.instance) } else { Vec::new() };
    let query = Vec::from_iter(topology.clone().map(|names| ("topology", names)));
    let others = join_all(peers.iter().map(|peer| peer.call(PEER_TIMEOUT, ("GET", &["v1", "measures"]), &query, &[])));
    Json(MeasureHistory::merge([own].into_iter().chain(others.await.into_iter().flatten()).collect()))
}

pub async fn status(api: State, Query(params): Query<StatusParams>) -> Json<Status> {
    Json(params.status(&api))
}

pub async fn cluster(api: State, Query(params): Query<StatusParams>) -> Json<Cluster> {
    let topology = params.topology.clone().map(|name| ("topology", name));
    let query: Vec<_> = topology.into_iter().chain([("brief", params.brief.to_string())]).collect();
    Json(peers::cluster(&api.instance, params.status(&api), &query).await)
}

pub async fn events(api: State, Query(EventParams { all, history }): Query<EventParams>) -> Result<EventStream> {
    let context = api.instance.context();
    let ((past, mut news), instance) = (context.event_log.recent_and_listen(), context.config.name.clone());
    let sees_records = api.has(Role::Steer);
    let sourced = move |mut item: Event| {
        if !sees_records {
            item.redact();
        }
        Sourced { instance: instance.clone(), item }
    };
    let mut stream = EventStream::open(&api.shared.streams, |sender| async move {
        for item in past.into_iter().filter(|_| history) {
            sender.send(&sourced(item)).await;
        }
        while let Some(item) = news.recv().await {
            sender.send(&sourced(item)).await;
        }
    })?;
    if all {
        let query = vec![("history", history.to_string())];
        stream.relay(api.instance.clone(), vec!["v1".into(), "events".into()], query);
    }
    Ok(stream)
}

impl StatusParams {
    /// The only way by which a route gets the status, so that a reader's is always redacted.
    fn status(&self, api: &State) -> Status {
        let mut status = api.instance.status();
        if !api.has(Role::Steer) {
            status.redact();
        }
        status.topologies.retain(|topology| self.topology.as_ref().is_none_or(|name| *name == topology.name));
        for task in status.topologies.iter_mut().flat_map(|topology| &mut topology.tasks).filter(|_| self.brief) {
            task.steps.clear();
            task.record.take_if(|_| self.topology.is_none());
            task.emitted.retain(|point, _| task.lags.contains_key(point));
        }
        status
    }
}
