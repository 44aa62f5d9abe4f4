//! Comparing an edit with the running version on real input.

use axum::Json;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Body, Path, Query, Result, State};
use crate::http::Code;
use crate::instance::{Diff, DiffRange};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiffParams {
    /// Read this many of the latest records of each topic. The default is 10000.
    last: Option<u64>,
    /// Read every record.
    #[serde(default)]
    all: bool,
}

pub async fn diff(
    api: State,
    Path(name): Path<String>,
    Query(params): Query<DiffParams>,
    Body(text): Body,
) -> Result<Json<Diff>> {
    let range = match params {
        DiffParams { last: Some(_), all: true } => return Err(Code::Invalid.failure("give `last` or `all`, not both")),
        DiffParams { all: true, .. } => DiffRange::All,
        DiffParams { last, .. } => last.map_or_else(DiffRange::default, DiffRange::Last),
    };
    let topology = api.instance.check_file(&name, text).await?;
    Ok(Json(api.instance.diff(topology, range).await?))
}
