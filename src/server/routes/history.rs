//! A topology's history, going back in it, and redriving its dead letters.

use axum::Json;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Deserialize;

use super::topologies::{Saved, answer};
use super::{Path, Query, Result, State};
use crate::instance::{History, Redrive};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HistoryParams {
    /// Include each revision's text, and how it differs from the one before.
    #[serde(default)]
    diff: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RollbackParams {
    /// An entry's number, or the start of its revision. Without it, the last entry whose text differs from the newest.
    revision: Option<String>,
    /// Only answer with the plan.
    #[serde(default)]
    dry_run: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RedriveParams {
    /// Leave for good the dead letters whose step the topology no longer has.
    #[serde(default)]
    force: bool,
}

pub async fn history(
    api: State,
    Path(name): Path<String>,
    Query(params): Query<HistoryParams>,
) -> Result<Json<History>> {
    let mut history = api.instance.history(&name).await?;
    if !params.diff {
        history.revisions.iter_mut().for_each(|entry| (entry.text, entry.diff) = (None, None));
    }
    Ok(Json(history))
}

pub async fn rollback(api: State, Path(name): Path<String>, Query(params): Query<RollbackParams>) -> Result<Response> {
    let (instance, revision) = (&api.instance, params.revision.as_deref());
    if params.dry_run {
        let topology = instance.check_file(&name, instance.rollback_text(&name, revision).await?).await?;
        return Ok(Json(Saved::Planned(instance.plan(topology).await?)).into_response());
    }
    Ok(answer(instance.rollback_via(&name, revision, api.channel).await?))
}

pub async fn redrive(
    api: State,
    Path(name): Path<String>,
    Query(params): Query<RedriveParams>,
) -> Result<Json<Redrive>> {
    Ok(Json(if params.force { api.instance.force_redrive(&name).await? } else { api.instance.redrive(&name).await? }))
}
