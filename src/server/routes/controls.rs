//! Requests that hold on every instance.

use axum::Json;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{NoQuery, Path, Query, Result, State};
use crate::http::{Change, Code};
use anabranch_coordination::ResetTo;
use anabranch_engine::record::Timestamp;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reset {
    /// `earliest`, `latest`, an RFC 3339 time or milliseconds since the Unix epoch. Without it, each source's `start`.
    to: Option<String>,
    /// Reset it even if input that its state was built from has expired.
    #[serde(default)]
    force: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rebuild {
    /// Rebuild it from what is left, even if input that its state was built from is gone.
    #[serde(default)]
    force: bool,
}

pub async fn pause(api: State, Path(name): Path<String>, _: NoQuery) -> Result<Json<Change>> {
    api.instance.pause(&name).await?;
    Ok(done(name, "paused"))
}

pub async fn resume(api: State, Path(name): Path<String>, _: NoQuery) -> Result<Json<Change>> {
    api.instance.resume(&name).await?;
    Ok(done(name, "resumed"))
}

pub async fn restart(api: State, Path(name): Path<String>, _: NoQuery) -> Result<Json<Change>> {
    api.instance.restart(&name).await?;
    Ok(done(name, "restarted"))
}

pub async fn skip(api: State, Path(name): Path<String>, _: NoQuery) -> Result<Json<Change>> {
    api.instance.skip(&name).await?;
    Ok(done(name, "skipped"))
}

pub async fn rebuild(api: State, Path(name): Path<String>, Query(rebuild): Query<Rebuild>) -> Result<Json<Change>> {
    if rebuild.force {
        api.instance.force_rebuild(&name).await?;
    } else {
        api.instance.rebuild(&name).await?;
    }
    Ok(done(name, "rebuilding"))
}

pub async fn reset(api: State, Path(name): Path<String>, Query(reset): Query<Reset>) -> Result<Json<Change>> {
    let to = reset.to.as_deref().map(position).transpose()?;
    if reset.force {
        api.instance.force_reset(&name, to).await?;
    } else {
        api.instance.reset(&name, to).await?;
    }
    Ok(done(name, "reset"))
}

pub async fn purge(api: State, Path(name): Path<String>, _: NoQuery) -> Result<Json<Change>> {
    api.instance.purge(&name).await?;
    Ok(done(name, "purged"))
}

fn done(name: String, outcome: &str) -> Json<Change> {
    Json(Change { name, outcome: Some(outcome.to_owned()), ..Change::default() })
}

fn position(text: &str) -> Result<ResetTo> {
    match text {
        "earliest" => Ok(ResetTo::Earliest),
        "latest" => Ok(ResetTo::Latest),
        _ => Timestamp::parse_millis(text).map(ResetTo::Time).ok_or_else(|| {
            Code::Invalid.failure("`to` must be earliest, latest, a time like 2025-01-31T09:00:00Z, or milliseconds that do not spell a date")
        }),
    }
}
