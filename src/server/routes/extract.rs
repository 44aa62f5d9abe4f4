//! The parts of a request. Unlike axum's own extractors, these fail as every route does.

use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use bytes::Bytes;
use futures_util::StreamExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Result;
use crate::http::{Code, Failure};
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
        let too_large = || Code::TooLarge.failure(format!("a body may have at most {} MiB", MAX_BODY_BYTES >> 20));
        if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let activity = request.extensions().get::<Activity>().cloned();
        let read = async {
            activity.iter().for_each(Activity::await_client);
            let (mut chunks, mut body) = (request.into_body().into_data_stream(), Vec::new());
            while let Some(chunk) = chunks.next().await {
                body.extend(chunk.map_err(|error| Code::Invalid.failure(format!("cannot read the body: {error}")))?);
                if body.len() > MAX_BODY_BYTES {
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
