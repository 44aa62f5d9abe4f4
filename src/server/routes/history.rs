//! A topology's history, going back in it, and redriving its dead letters.

use axum::Json;
use axum::response::Response;
use schemars::JsonSchema;
use serde::Deserialize;

use super::controls::steer;
use super::extract::Precondition;
use super::files::{answer, save_or_plan};
use super::{Path, Query, Result, State};
use crate::http::{Replaces, Role, Save};
use crate::instance::{History, Redrive};
use crate::server::guard::require;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HistoryParams {
    /// Include each revision's text, and how it differs from the one before. It needs the role edit.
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
    /// With a precondition: save on the instances that answer, even if others do not.
    #[serde(default)]
    partial: bool,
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
    if params.diff {
        require(&api.caller, Role::Edit)?;
    }
    let mut history = api.instance.history(&name).await?;
    if !params.diff {
        history.revisions.iter_mut().for_each(|entry| (entry.text, entry.diff) = (None, None));
    }
    Ok(Json(history))
}

pub async fn rollback(
    api: State,
    Path(name): Path<String>,
    Query(params): Query<RollbackParams>,
    Precondition(replaces): Precondition,
) -> Result<Response> {
    let revision = params.revision.as_deref();
    if replaces == Replaces::Anything && !params.dry_run {
        return Ok(answer(api.instance.rollback(&name, revision).await?));
    }
    let text = api.instance.rollback_text(&name, revision).await?;
    save_or_plan(api, name, Save { replaces, partial: params.partial, ..Save::new(text) }, true, params.dry_run).await
}

pub async fn redrive(
    api: State,
    Path(name): Path<String>,
    Query(params): Query<RedriveParams>,
) -> Result<Json<Redrive>> {
    let redriving = steer(&api, |instance| async move {
        if params.force { instance.force_redrive(&name).await } else { instance.redrive(&name).await }
    });
    redriving.await.map(Json)
}
