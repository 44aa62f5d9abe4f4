//! The parts of a request. Unlike axum's own extractors, these fail as every route does.

use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::header::{IF_MATCH, IF_NONE_MATCH};
use axum::http::request::Parts;
use bytes::Bytes;
use futures_util::StreamExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Result;
use crate::http::{Code, Failure, MAX_BUNDLE_BYTES, Replaces, Save};
use crate::server::connections::Activity;

const MAX_BODY_BYTES: usize = 8 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// The parameters in the path.
pub struct Path<T>(pub T);

/// The parameters after the `?`.
pub struct Query<T>(pub T);

/// Refuses any parameter, so that one such as `dry_run` is never ignored.
pub type NoQuery = Query<Nothing>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// The whole body, whatever its `Content-Type` says.
pub struct Body(pub Bytes);

/// The body of a save: a text, or a bundle of a text and its files.
pub struct SaveBody(pub Save);

/// What `If-Match` or `If-None-Match` says.
pub struct Precondition(pub Replaces);

impl<S: Send + Sync> FromRequestParts<S> for Precondition {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let list = |name| {
            let lines = parts.headers.get_all(name).into_iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
            let lines: Vec<_> = lines.collect();
            (!lines.is_empty()).then(|| lines.join(","))
        };
        // A proxy that compresses an answer marks its tag as weak, and a shell takes the quotes away.
        let etag = |written: &str| match written.trim().trim_start_matches("W/").trim_matches('"') {
            "*" => "*".to_owned(),
            digest => format!("\"{digest}\""),
        };
        match (list(IF_MATCH), list(IF_NONE_MATCH).as_deref().map(str::trim)) {
            (None, None) => Ok(Self(Replaces::Anything)),
            (Some(etags), None) => Ok(Self(Replaces::OneOf(etags.split(',').map(etag).collect()))),
            (None, Some("*")) => Ok(Self(Replaces::Nothing)),
            _ => Err(Code::Invalid.failure("give either `If-Match` with entity tags, or `If-None-Match: *`")),
        }
    }
}

impl<S: Send + Sync> FromRequest<S> for SaveBody {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        /// The route checks its other parameters.
        #[derive(Deserialize)]
        struct Params {
            bundle: bool,
        }
        if !axum::extract::Query::<Params>::try_from_uri(request.uri()).is_ok_and(|params| params.bundle) {
            return Ok(Self(Save::new(Body::read(request, MAX_BODY_BYTES).await?.0)));
        }
        let Body(bundle) = Body::read(request, MAX_BUNDLE_BYTES).await?;
        Ok(Self(tokio::task::block_in_place(|| Save::from_bundle(&bundle))?))
    }
}

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|rejection| Code::Invalid.failure(rejection.body_text()))
    }
}

impl<T: DeserializeOwned, S: Send + Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        query.map(|query| Self(query.0)).map_err(|rejection| Code::Invalid.failure(rejection.body_text()))
    }
}

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        Self::read(request, MAX_BODY_BYTES).await
    }
}

impl Body {
    async fn read(request: Request, max_bytes: usize) -> Result<Self> {
        let too_large = || Code::TooLarge.failure(format!("a body may have at most {} MiB", max_bytes >> 20));
        if request.body().size_hint().lower() > max_bytes as u64 {
            return Err(too_large());
        }
        let activity = request.extensions().get::<Activity>().cloned();
        let read = async {
            activity.iter().for_each(Activity::await_client);
            let (mut chunks, mut body) = (request.into_body().into_data_stream(), Vec::new());
            while let Some(chunk) = chunks.next().await {
                body.extend(chunk.map_err(|error| Code::Invalid.failure(format!("cannot read the body: {error}")))?);
                if body.len() > max_bytes {
                    return Err(too_large());
                }
                activity.iter().for_each(Activity::await_client);
            }
            activity.iter().for_each(Activity::serve);
            Ok(Self(body.into()))
        };
        let late = |_| Code::Invalid.failure(format!("the body took more than {} s", BODY_TIMEOUT.as_secs()));
        tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(late)?
    }
}
