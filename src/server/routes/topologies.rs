//! Reading, saving and deleting definitions.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::future::select_ok;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Api, Body, NoQuery, Path, Query, Result, State};
use crate::error::Error;
use crate::http::{ApiError, Change, Code, Failure};
use crate::instance::Instance;
use crate::instance::everywhere::{everywhere, saved};
use crate::instance::peers::{PEER_TIMEOUT, Peer};
use anabranch_engine::plan::{EditPlan, Graph, Topology};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SaveParams {
    /// Do it on every instance.
    #[serde(default)]
    all: bool,
    /// Only answer with the plan.
    #[serde(default)]
    dry_run: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScopeParams {
    /// Go to the other instances too.
    #[serde(default)]
    all: bool,
}

/// What was done or, with `dry_run`, what would be.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Saved {
    Done(Change),
    Planned(EditPlan),
}

#[derive(Serialize, JsonSchema)]
pub struct Listing {
    /// In order of name.
    topologies: Vec<Summary>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Summary {
    name: String,
    description: Option<String>,
    revision: String,
    layout: String,
    /// Its path in the watched folder, unless a program added it.
    file: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Shown {
    #[serde(flatten)]
    summary: Summary,
    /// The instance that holds this definition.
    instance: String,
    /// The file as it was written, without overrides.
    text: String,
    warnings: Vec<String>,
    /// The topic that takes the records which fail, if `errors` names one.
    dead_letters: Option<String>,
    pub graph: Graph,
}

pub async fn list(api: State, _: NoQuery) -> Json<Listing> {
    Json(Listing { topologies: api.instance.topologies().iter().map(|it| summary(&api.instance, it)).collect() })
}

pub async fn show(api: State, Path(name): Path<String>, Query(params): Query<ScopeParams>) -> Result<Json<Shown>> {
    find(&api, &name, params.all).await.map(Json)
}

/// This instance's definition of `name` or else, if it may look `anywhere`, another's.
pub async fn find(api: &Api, name: &str, anywhere: bool) -> Result<Shown> {
    if let Some(topology) = api.instance.topology(name) {
        return Ok(Shown {
            summary: summary(&api.instance, &topology),
            instance: api.instance.context().config.name.clone(),
            text: topology.document().text.clone(),
            warnings: topology.warnings().iter().map(ToString::to_string).collect(),
            dead_letters: dead_letter_topic(&topology),
            graph: tokio::task::block_in_place(|| topology.graph()).map_err(Error::from)?,
        });
    }
    let (peers, path) = (Peer::all(&api.instance), ["v1", "topologies", name]);
    if !anywhere || peers.is_empty() {
        return Err(absent(name));
    }
    let calls: Vec<_> = peers.iter().map(|peer| Box::pin(peer.call(PEER_TIMEOUT, ("GET", &path), &[], &[]))).collect();
    select_ok(calls).await.map(|(shown, _)| shown).map_err(|_| absent(name))
}

fn dead_letter_topic(topology: &Topology) -> Option<String> {
    let plan = topology.plan();
    let mut outputs = plan.layout().stages.keys().flat_map(|stage| plan.outputs(stage));
    outputs.find(|output| output.encoding.is_none()).map(|output| output.topic.to_string())
}

pub fn absent(name: &str) -> Failure {
    Code::NotFound.failure(format!("there is no definition of `{}` here", name.escape_debug()))
}

fn summary(instance: &Instance, topology: &Topology) -> Summary {
    Summary {
        name: topology.name().to_owned(),
        description: topology.description().map(str::to_owned),
        revision: topology.plan().revision().to_string(),
        layout: topology.plan().layout_id().to_string(),
        file: instance.file_of(topology.name()).map(|file| file.display().to_string()),
    }
}

pub async fn save(
    api: State,
    Path(name): Path<String>,
    Query(params): Query<SaveParams>,
    Body(text): Body,
) -> Result<Response> {
    if params.dry_run {
        let topology = api.instance.check_file(&name, text).await?;
        return Ok(Json(Saved::Planned(api.instance.plan(topology).await?)).into_response());
    }
    let here = api.instance.save_file_via(&name, text.to_vec(), api.channel).await.map(saved).map_err(ApiError::from);
    match here {
        // The other instances would refuse it too.
        Err(error) if error.is(Code::Invalid) || error.is(Code::Refused) => Err(error.into()),
        // This instance goes first, so that the others find their tasks parked, and share its one rebalance.
        here if params.all => Ok(answer(everywhere(&api.instance, &name, here, Some(&text[..])).await)),
        here => Ok(Json(Saved::Done(here?)).into_response()),
    }
}

pub async fn delete(api: State, Path(name): Path<String>, Query(params): Query<ScopeParams>) -> Result<Response> {
    let removed = Change { name: name.clone(), outcome: Some("removed".to_owned()), ..Change::default() };
    match api.instance.delete_file(&name).await.map(|()| removed).map_err(ApiError::from) {
        Err(error) if error.is(Code::Invalid) => Err(error.into()),
        here if params.all => Ok(answer(everywhere(&api.instance, &name, here, None).await)),
        here => Ok(Json(here?).into_response()),
    }
}

/// Answers with a change that was made on every instance, under the status of the worst of their errors.
pub fn answer(change: Change) -> Response {
    (change.error.as_ref().map_or(StatusCode::OK, ApiError::status), Json(change)).into_response()
}
