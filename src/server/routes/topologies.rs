//! The definitions that an instance holds.

use axum::Json;
use axum::http::header::ETAG;
use axum::response::{AppendHeaders, IntoResponse, Response};
use futures_util::future::select_ok;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{NoQuery, Path, Query, Result, State};
use crate::error::Error;
use crate::http::{Code, Failure, Role, etag_of};
use crate::instance::Instance;
use crate::instance::peers::{PEER_TIMEOUT, Peer};
use anabranch_engine::plan::{Graph, Topology};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScopeParams {
    /// Go to the other instances too.
    #[serde(default)]
    pub all: bool,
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
    /// The file as it was written, without overrides. Only the role edit gets it, the warnings, and each node's `detail`.
    text: Option<String>,
    /// The entity tag of `text`, for `If-Match`. The header `ETag` has it too.
    etag: Option<String>,
    warnings: Vec<String>,
    /// The topic that takes the records which fail, if `errors` names one.
    dead_letters: Option<String>,
    pub graph: Graph,
}

pub async fn list(api: State, _: NoQuery) -> Json<Listing> {
    Json(Listing { topologies: api.instance.topologies().iter().map(|it| summary(&api.instance, it)).collect() })
}

pub async fn show(api: State, Path(name): Path<String>, Query(params): Query<ScopeParams>) -> Result<Response> {
    let mut shown = find(&api, &name, params.all).await?;
    shown.etag = shown.text.as_deref().map(etag_of);
    if !api.has(Role::Edit) {
        // Every field is named, so that one which is added cannot reach a lower role unawares.
        let Shown { text, etag, warnings, graph, summary: _, instance: _, dead_letters: _ } = &mut shown;
        (*text, *etag, *warnings) = (None, None, Vec::new());
        graph.nodes.iter_mut().for_each(|node| node.detail.clear());
    }
    Ok((AppendHeaders(shown.etag.clone().map(|etag| (ETAG, etag))), Json(shown)).into_response())
}

/// This instance's definition of `name` or else, if it may look `anywhere`, another's.
pub async fn find(api: &State, name: &str, anywhere: bool) -> Result<Shown> {
    if let Some(topology) = api.instance.topology(name) {
        return Ok(Shown {
            summary: summary(&api.instance, &topology),
            instance: api.instance.context().config.name.clone(),
            text: Some(topology.document().text.clone()),
            etag: None,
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
