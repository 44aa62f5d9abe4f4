//! How this instance and the others are doing.

use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Query, Result, State};
use crate::http::{Cluster, Code};
use crate::instance::peers;
use crate::server::metrics;
use crate::server::stream::EventStream;
use anabranch_runtime::Status;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StatusParams {
    /// Only this topology.
    topology: Option<String>,
    /// Leave out what tasks say of each step and flow.
    #[serde(default)]
    brief: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EventParams {
    /// The events of every instance.
    #[serde(default)]
    all: bool,
    /// Begin with the last 200 that have already happened.
    #[serde(default)]
    history: bool,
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
    Json(&api.description).into_response()
}

pub async fn metrics(api: State) -> impl IntoResponse {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], metrics::render(&api.instance))
}

pub async fn status(api: State, Query(params): Query<StatusParams>) -> Json<Status> {
    Json(params.apply(api.instance.status()))
}

pub async fn cluster(api: State, Query(params): Query<StatusParams>) -> Json<Cluster> {
    let topology = params.topology.clone().map(|name| ("topology", name));
    let query: Vec<_> = topology.into_iter().chain([("brief", params.brief.to_string())]).collect();
    Json(peers::cluster(&api.instance, params.apply(api.instance.status()), &query).await)
}

pub async fn events(api: State, Query(EventParams { all, history }): Query<EventParams>) -> Result<EventStream> {
    let context = api.instance.context();
    let ((past, mut news), instance) = (context.event_log.recent_and_listen(), context.config.name.clone());
    let mut stream = EventStream::open(&api.streams, |sender| async move {
        for item in past.into_iter().filter(|_| history) {
            sender.send(&Sourced { instance: instance.clone(), item }).await;
        }
        while let Some(item) = news.recv().await {
            sender.send(&Sourced { instance: instance.clone(), item }).await;
        }
    })?;
    if all {
        let query = vec![("history", history.to_string())];
        stream.relay(api.instance.clone(), vec!["v1".into(), "events".into()], query);
    }
    Ok(stream)
}

impl StatusParams {
    fn apply(&self, mut status: Status) -> Status {
        status.topologies.retain(|topology| self.topology.as_ref().is_none_or(|name| *name == topology.name));
        for task in status.topologies.iter_mut().flat_map(|topology| &mut topology.tasks).filter(|_| self.brief) {
            task.steps.clear();
            task.emitted.retain(|point, _| task.lags.contains_key(point));
        }
        status
    }
}
