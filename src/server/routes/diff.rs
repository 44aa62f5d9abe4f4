//! Comparing an edit with the running version on real input.

use std::sync::Arc;

use axum::Json;
use schemars::JsonSchema;
use serde::Deserialize;

use super::extract::SaveBody;
use super::{Path, Query, Result, State};
use crate::http::{Code, Save};
use crate::instance::{Diff, DiffRange};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiffParams {
    /// Read this many of the latest records of each topic. The default is 10000.
    last: Option<u64>,
    /// Read every record.
    #[serde(default)]
    all: bool,
    /// The body is JSON, with the text and the files that it refers to.
    #[serde(default)]
    #[expect(dead_code, reason = "`SaveBody` reads it")]
    bundle: bool,
}

pub async fn diff(
    api: State,
    Path(name): Path<String>,
    Query(params): Query<DiffParams>,
    SaveBody(save): SaveBody,
) -> Result<Json<Diff>> {
    let range = match params {
        DiffParams { last: Some(_), all: true, .. } => {
            return Err(Code::Invalid.failure("give `last` or `all`, not both"));
        }
        DiffParams { all: true, .. } => DiffRange::All,
        DiffParams { last, .. } => last.map_or_else(DiffRange::default, DiffRange::Last),
    };
    // Nothing is saved, so the files may differ from those in the folder.
    let topology = api.instance.check_save(&name, Arc::new(Save { replace_files: true, ..save })).await?;
    Ok(Json(api.instance.diff(topology, range).await?))
}
