//! The routes. Each is a thin call of the library, and each failure has the same JSON body.

mod controls;
mod diff;
mod extract;
mod files;
mod history;
mod instance;
mod records;
mod topologies;

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::guard::{self, Guard};
use super::openapi::Routes;
use super::stream::MAX_STREAMS;
use crate::http::Role::{Edit, Read, Steer};
use crate::http::{Access, Bundle, Caller, Change, Cluster, Code, Failure, FileTexts, Role};
use crate::instance::Instance;
use crate::instance::query::{self, Part, PartQuery, Rows};
use anabranch_runtime::{Appenders, Event, MeasureHistory, Status};
use extract::{Body, NoQuery, Path, Query};

type Result<T> = std::result::Result<T, Failure>;

/// What a route works with.
pub struct State {
    /// It acts in the caller's name.
    instance: Instance,
    caller: Arc<Caller>,
    shared: Arc<Api>,
}

impl FromRequestParts<Arc<Api>> for State {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, shared: &Arc<Api>) -> Result<Self> {
        let caller = guard::caller_of(&parts.extensions);
        Ok(Self { instance: shared.instance.acting_for(caller.clone()), caller, shared: shared.clone() })
    }
}

impl State {
    fn has(&self, role: Role) -> bool {
        self.caller.access.role >= role
    }
}

/// What the routes share.
pub struct Api {
    instance: Instance,
    streams: Arc<Semaphore>,
    description: Value,
    appenders: Arc<Appenders>,
    _background: JoinSet<()>,
}

pub fn router(instance: Instance, guard: Guard) -> Router {
    let (guard, mut routes) = (Arc::new(guard), Routes::new());
    #[cfg(feature = "web")]
    of_page(&mut routes);
    of_instance(&mut routes);
    of_topologies(&mut routes);
    of_files(&mut routes);
    of_history(&mut routes);
    of_records(&mut routes);
    let (appenders, mut background) = (Arc::new(Appenders::new(instance.context())), JoinSet::new());
    let starting = appenders.clone();
    background.spawn(async move { starting.end_earlier_transactions().await });
    let (streams, description) = (Arc::new(Semaphore::new(MAX_STREAMS)), routes.document());
    let api = Api { instance, streams, description, appenders, _background: background };
    let wrong_method = async || Code::MethodNotAllowed.failure("this route takes other methods");
    (routes.guarded.fallback(async || Code::NotFound.failure("there is no such route; /openapi.json lists them")))
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(api.instance.clone(), guard::addressed))
        .layer(from_fn_with_state(guard.clone(), guard::authenticated))
        .merge(routes.open.method_not_allowed_fallback(wrong_method))
        .layer(from_fn_with_state(guard, guard::same_site))
        .with_state(Arc::new(api))
}

/// Not on `ApiError` itself, which would make axum's version part of the public API.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.error.status(), Json(self)).into_response()
    }
}

#[cfg(feature = "web")]
fn of_page(routes: &mut Routes<Arc<Api>>) {
    use super::page::*;
    routes.add_open("GET /", index, "The web page").text("text/html");
    routes.add_open("GET /page/{*file}", file, "One of the web page's files").text("*/*");
}

#[rustfmt::skip]
fn of_instance(routes: &mut Routes<Arc<Api>>) {
    use instance::*;
    routes.add_open("GET /healthz", health, "Whether the process is alive").text("text/plain");
    routes.add_open("GET /readyz", readiness, "Whether it has joined the group; 503 if not").text("text/plain");
    routes.add(Read, "GET /metrics", metrics, "This instance's metrics, for Prometheus")
        .query::<MetricsParams>().text("text/plain");
    routes.add(Read, "GET /openapi.json", description, "This document").json::<Value>();
    routes.add(Read, "GET /v1/access", access, "The name and the role of the caller's token").json::<Access>();
    routes.add(Read, "GET /v1/schema", schema, "The JSON Schema of a topology's file").json::<Value>();
    routes.add(Read, "GET /v1/status", status, "This instance, with its topologies and tasks")
        .query::<StatusParams>().json::<Status>();
    routes.add(Read, "GET /v1/cluster", cluster, "The status of every instance, with unreachable ones marked")
        .query::<StatusParams>().json::<Cluster>();
    routes.add(Read, "GET /v1/measures", measures, "The last ten minutes of each topology's measures")
        .query::<MeasureParams>().json::<MeasureHistory>();
    routes.add(Read, "GET /v1/events", events, "What happens to topologies and tasks")
        .query::<EventParams>().events::<Sourced<Event>>();
}

#[rustfmt::skip]
fn of_topologies(routes: &mut Routes<Arc<Api>>) {
    use {controls::*, topologies::*};
    routes.add(Read, "GET /v1/topologies", list, "The definitions that this instance holds").json::<Listing>();
    routes.add(Read, "GET /v1/topologies/{name}", show, "A definition, with its graph, and its text for the role edit")
        .query::<ScopeParams>().json::<Shown>();
    routes.add(Steer, "POST /v1/topologies/{name}/pause", pause, "Commit, and take no more records").json::<Change>();
    routes.add(Steer, "POST /v1/topologies/{name}/resume", resume, "End a pause").json::<Change>();
    routes.add(Steer, "POST /v1/topologies/{name}/restart", restart, "Close every task and open it again").json::<Change>();
    routes.add(Steer, "POST /v1/topologies/{name}/skip", skip, "Pass over the records that tasks failed at")
        .query::<Skip>().json::<Change>();
    routes.add(Steer, "POST /v1/topologies/{name}/rebuild", rebuild, "Begin to compute the state again from the input")
        .query::<Rebuild>().json::<Change>();
    routes.add(Steer, "POST /v1/topologies/{name}/reset", reset, "Empty the state, and move the inputs")
        .query::<Reset>().json::<ResetAnswer>();
    routes.add(Steer, "POST /v1/topologies/{name}/purge", purge, "Delete all that a removed topology left").json::<Change>();
}

#[rustfmt::skip]
fn of_files(routes: &mut Routes<Arc<Api>>) {
    use files::*;
    routes.add(Edit, "GET /v1/topologies/{name}/file", file_text, "A topology's file as it is on disk, even if it was rejected")
        .query::<topologies::ScopeParams>().json::<FileTexts>();
    routes.add(Edit, "PUT /v1/topologies/{name}", save, "Check a definition, YAML or JSON, and save it into the folder")
        .query::<SaveParams>().conditional().body("application/yaml").or_body::<Bundle>().json::<Saved>();
    routes.add(Edit, "DELETE /v1/topologies/{name}", delete, "Delete a topology's file; its state stays until `purge`")
        .query::<DeleteParams>().conditional().json::<Change>();
    routes.add(Edit, "POST /v1/topologies/{name}/diff", diff::diff, "Compare a definition with the running one on real input")
        .query::<diff::DiffParams>().body("application/yaml").or_body::<Bundle>().json::<crate::Diff>();
    routes.add(Edit, "POST /v1/outline", outline, "The name of the topology that a text defines")
        .body("application/yaml").json::<Outlined>();
}

#[rustfmt::skip]
fn of_history(routes: &mut Routes<Arc<Api>>) {
    use history::*;
    routes.add(Read, "GET /v1/topologies/{name}/history", history, "The last 20 revisions, the newest first")
        .query::<HistoryParams>().json::<crate::History>();
    routes.add(Edit, "POST /v1/topologies/{name}/rollback", rollback, "Save an earlier revision's text on every instance")
        .query::<RollbackParams>().conditional().json::<files::Saved>();
    routes.add(Steer, "POST /v1/topologies/{name}/redrive", redrive, "Feed the topology's dead letters back to it, each once")
        .query::<RedriveParams>().json::<crate::Redrive>();
}

#[rustfmt::skip]
fn of_records(routes: &mut Routes<Arc<Api>>) {
    use records::*;
    routes.add(Steer, "GET /v1/topologies/{name}/state/{id}", query, "Committed rows of a step or table, wherever they are")
        .query::<query::Query>().json::<Rows>();
    routes.add(Steer, "GET /v1/topologies/{name}/state/{id}/{partition}", query_part, "How instances ask each other for rows")
        .query::<PartQuery>().json::<Part>();
    routes.add(Steer, "GET /v1/topologies/{name}/tap", tap, "A sample of the records that leave a source, flow or step")
        .query::<TapParams>().events::<instance::Sourced<Tapped>>();
    routes.add(Edit, "POST /v1/topologies/{name}/sources/{source}", append, "Append to a source's topic, all or nothing")
        .query::<AppendParams>().body("application/jsonl").json::<Appended>();
}
