//! Requests that hold on every instance.

use axum::Json;
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::files::answer;
use super::{NoQuery, Path, Query, Result, State};
use crate::error::Error;
use crate::http::{Change, Code};
use crate::instance::peers::unless_hung;
use crate::instance::{Instance, ResetPlan};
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
    /// Only answer with what would be read and written again.
    #[serde(default)]
    dry_run: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rebuild {
    /// Rebuild it from what is left, even if input that its state was built from is gone.
    #[serde(default)]
    force: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Skip {
    /// Go on skipping until a record succeeds, the input ends, or 30 seconds have passed.
    #[serde(default)]
    while_failing: bool,
    /// With `while_failing`: only the tasks of this instance.
    #[serde(default)]
    local: bool,
}

/// What was done or, with `dry_run`, what would be.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum ResetAnswer {
    Done(Change),
    Planned(ResetPlan),
}

pub async fn pause(api: State, Path(name): Path<String>, _: NoQuery) -> Result<Json<Change>> {
    let answer = Change::done(&name, "paused");
    steer(&api, |instance| async move { instance.pause(&name).await }).await.map(|()| Json(answer))
}

pub async fn resume(api: State, Path(name): Path<String>, _: NoQuery) -> Result<Json<Change>> {
    let answer = Change::done(&name, "resumed");
    steer(&api, |instance| async move { instance.resume(&name).await }).await.map(|()| Json(answer))
}

pub async fn restart(api: State, Path(name): Path<String>, _: NoQuery) -> Result<Json<Change>> {
    let answer = Change::done(&name, "restarted");
    steer(&api, |instance| async move { instance.restart(&name).await }).await.map(|()| Json(answer))
}

pub async fn skip(api: State, Path(name): Path<String>, Query(skip): Query<Skip>) -> Result<Response> {
    if skip.local && !skip.while_failing {
        return Err(Code::Invalid.failure("`local` needs `while_failing`"));
    }
    if skip.local {
        return Ok(answer(api.instance.skip_runs_here(&name).await?));
    }
    let skipping = steer(&api, |instance| async move {
        match skip.while_failing {
            true => instance.skip_while_failing(&name).await,
            false => instance.skip(&name).await.map(|()| Change::done(&name, "skipped")),
        }
    });
    skipping.await.map(answer)
}

pub async fn rebuild(api: State, Path(name): Path<String>, Query(rebuild): Query<Rebuild>) -> Result<Json<Change>> {
    let answer = Change::done(&name, "rebuilding");
    let rebuilding = steer(&api, |instance| async move {
        if rebuild.force { instance.force_rebuild(&name).await } else { instance.rebuild(&name).await }
    });
    rebuilding.await.map(|()| Json(answer))
}

pub async fn reset(api: State, Path(name): Path<String>, Query(reset): Query<Reset>) -> Result<Json<ResetAnswer>> {
    let to = reset.to.as_deref().map(position).transpose()?;
    if reset.dry_run {
        return Ok(Json(ResetAnswer::Planned(api.instance.plan_reset(&name, to).await?)));
    }
    let answer = ResetAnswer::Done(Change::done(&name, "reset"));
    let resetting = steer(&api, |instance| async move {
        if reset.force { instance.force_reset(&name, to).await } else { instance.reset(&name, to).await }
    });
    resetting.await.map(|()| Json(answer))
}

pub async fn purge(api: State, Path(name): Path<String>, _: NoQuery) -> Result<Json<Change>> {
    let answer = Change::done(&name, "purged");
    steer(&api, |instance| async move { instance.purge(&name).await }).await.map(|()| Json(answer))
}

/// Makes a request that needs every instance. If one hangs, the caller is told, and the request goes on waiting.
pub async fn steer<T, F>(api: &State, request: impl FnOnce(Instance) -> F) -> Result<T>
where
    T: Send + 'static,
    F: Future<Output = std::result::Result<T, Error>> + Send + 'static,
{
    let outcome = unless_hung(&api.instance, api.instance.to_the_end(request)).await.map_err(|names| {
        Code::Unavailable.failure(format!(
            "the request waits for `{}`, which does not answer. It takes effect once that instance answers, or its session \
             has timed out",
            names.join("`, `")
        ))
    });
    Ok(outcome???)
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
