//! Reading, saving and deleting the files in the watched folder.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::extract::{Precondition, SaveBody};
use super::topologies::ScopeParams;
use super::{Body, NoQuery, Path, Query, Result, State};
use crate::http::{ApiError, Change, FileTexts, Save};
use crate::instance::everywhere;
use crate::instance::peers::Peer;
use anabranch_engine::plan::EditPlan;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SaveParams {
    /// Do it on every instance.
    #[serde(default)]
    all: bool,
    /// Only answer with the plan.
    #[serde(default)]
    dry_run: bool,
    /// With a precondition or files: save on the instances that answer, even if others do not.
    #[serde(default)]
    partial: bool,
    /// The body is JSON, with the text and the files that it refers to.
    #[serde(default)]
    #[expect(dead_code, reason = "`SaveBody` reads it")]
    bundle: bool,
    /// Let those files replace files that exist with other content.
    #[serde(default)]
    replace_files: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeleteParams {
    /// Do it on every instance.
    #[serde(default)]
    all: bool,
    /// With a precondition: delete on the instances that answer, even if others do not.
    #[serde(default)]
    partial: bool,
}

/// What was done or, with `dry_run`, what would be.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Saved {
    Done(Change),
    Planned(EditPlan),
}

/// What can be told of a text without checking it.
#[derive(Serialize, JsonSchema)]
pub struct Outlined {
    /// The topology that it defines.
    name: Option<String>,
    /// Why that cannot be told.
    error: Option<ApiError>,
}

pub async fn file_text(
    api: State,
    Path(name): Path<String>,
    Query(params): Query<ScopeParams>,
) -> Result<Json<FileTexts>> {
    let mut files = vec![api.instance.file_text(&name)?];
    if params.all {
        files.extend(everywhere::files_of(&name, &Peer::all(&api.instance)).await.into_iter().flatten());
    }
    Ok(Json(FileTexts { files }))
}

pub async fn outline(api: State, _: NoQuery, Body(text): Body) -> Json<Outlined> {
    let name = tokio::task::block_in_place(|| api.instance.name_in(&text));
    Json(Outlined { error: name.clone().err().map(ApiError::from), name: name.ok() })
}

pub async fn save(
    api: State,
    Path(name): Path<String>,
    Query(params): Query<SaveParams>,
    Precondition(replaces): Precondition,
    SaveBody(save): SaveBody,
) -> Result<Response> {
    let save = Save { replaces, partial: params.partial, replace_files: params.replace_files, ..save };
    save_or_plan(api, name, save, params.all, params.dry_run).await
}

pub async fn save_or_plan(api: State, name: String, save: Save, all: bool, dry_run: bool) -> Result<Response> {
    if dry_run {
        return Ok(Json(Saved::Planned(everywhere::plan(&api.instance, &name, save, all).await?)).into_response());
    }
    let saving = api.instance.to_the_end(|instance| async move {
        match all {
            true => everywhere::save_everywhere(&instance, &name, save).await,
            false => Ok(everywhere::save_here(&instance, &name, save).await?),
        }
    });
    Ok(answer(saving.await??))
}

pub async fn delete(
    api: State,
    Path(name): Path<String>,
    Query(DeleteParams { all, partial }): Query<DeleteParams>,
    Precondition(replaces): Precondition,
) -> Result<Response> {
    let deleting = api.instance.to_the_end(|instance| async move {
        match all {
            true => {
                everywhere::delete_everywhere(&instance, &name, &Save { replaces, partial, ..Save::default() }).await
            }
            false => everywhere::delete_here(&instance, &name, replaces).await,
        }
    });
    Ok(answer(deleting.await??))
}

/// Answers with a change that was made on every instance, under the status of the worst of their errors.
pub fn answer(change: Change) -> Response {
    (change.error.as_ref().map_or(StatusCode::OK, ApiError::status), Json(Saved::Done(change))).into_response()
}
