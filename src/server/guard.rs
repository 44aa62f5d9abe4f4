//! Decides whether a request may be answered at all.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use reqwest::Url;

use crate::http::{Code, Failure, PROCESS_HEADER, Token};
use crate::instance::Instance;

/// Whatever an answer holds, no other site may embed or frame it, and it runs no script but the page's own.
const BROWSER_RULES: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
    ),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub struct Guard {
    pub token: Option<Token>,
    /// Where the instance says it is. A proxy in front of it may give it that name.
    pub advertised: Url,
}

/// For every route: refuses what a page of another site makes a browser send.
pub async fn same_site(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let mut response = match guard.check_host(request.headers()).and_then(|()| guard.check_origin(request.headers())) {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    for (name, value) in BROWSER_RULES {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// For every route but the probes and the page's own files.
pub async fn authorized(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    // A browser sends no `Origin` when it follows a link or loads an image, but it does send this header.
    if headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none") {
        return Code::Forbidden.failure("requests from other sites are refused").into_response();
    }
    let offered = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let offered = offered.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    let message = match (&guard.token, offered) {
        (Some(_), None) => "this instance needs its token, as `Authorization: Bearer TOKEN`",
        (Some(token), Some(offered)) if !token.matches(offered.as_bytes()) => "the token is wrong",
        _ => return next.run(request).await,
    };
    let challenge = [(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))];
    (challenge, Code::Unauthorized.failure(message)).into_response()
}

/// For the same routes: refuses what is meant for another instance.
pub async fn addressed(State(instance): State<Instance>, request: Request, next: Next) -> Response {
    let config = &instance.context().config;
    if request.headers().get(PROCESS_HEADER).is_none_or(|meant| *meant == config.process.to_string()) {
        return next.run(request).await;
    }
    let (name, app) = (&config.name, &config.app);
    let message =
        format!("its address leads to instance `{name}` of `{app}`: it has ended, or needs its own --advertise");
    Code::Unreachable.failure(message).into_response()
}

impl Guard {
    /// Stops DNS rebinding: a site can make its own name resolve to loopback, and so become the same origin. With a
    /// token the check is not needed, because the site cannot know the token.
    fn check_host(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let authority = text(headers, header::HOST).and_then(|host| host.parse::<Authority>().ok());
        let is_own = |host: &str| {
            is_loopback(host) || self.advertised.host_str().is_some_and(|own| own.eq_ignore_ascii_case(host))
        };
        if self.token.is_some() || authority.is_some_and(|authority| is_own(authority.host())) {
            return Ok(());
        }
        Err(Code::Forbidden.failure("without a token, the `Host` must be localhost or the advertised one"))
    }

    fn check_origin(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
        let origin = origin.to_str().unwrap_or_default();
        let is_host = |(_, authority): (&str, &str)| {
            text(headers, header::HOST).is_some_and(|host| host.eq_ignore_ascii_case(authority))
        };
        if origin.split_once("://").is_some_and(is_host) || origin == self.advertised.origin().ascii_serialization() {
            return Ok(());
        }
        Err(Code::Forbidden.failure("requests from other sites are refused"))
    }
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
}

fn text(headers: &HeaderMap, name: header::HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}
