//! Decides whether a request may be answered at all.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{Extensions, HeaderMap, HeaderValue, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use reqwest::Url;

use crate::http::{Caller, Code, Failure, PROCESS_HEADER, Role, Tokens};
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
    pub tokens: Option<Tokens>,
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

/// For every route but the probes and the page's own files: finds out who the [`Caller`] is.
pub async fn authenticated(State(guard): State<Arc<Guard>>, mut request: Request, next: Next) -> Response {
    let headers = request.headers();
    // A browser sends no `Origin` when it follows a link or loads an image, but it does send this header.
    if headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none") {
        return Code::Forbidden.failure("requests from other sites are refused").into_response();
    }
    let offered = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let offered = offered.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    let caller = match (&guard.tokens, offered) {
        (None, _) => Ok(Caller::anonymous(Role::Edit)),
        (Some(_), None) => Err("this instance needs its token, as `Authorization: Bearer TOKEN`"),
        (Some(tokens), Some(offered)) => tokens.identify(offered).ok_or("the token is wrong"),
    };
    match caller {
        Ok(caller) => {
            request.extensions_mut().insert(Arc::new(caller));
            next.run(request).await
        }
        Err(message) => {
            let challenge = [(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))];
            (challenge, Code::Unauthorized.failure(message)).into_response()
        }
    }
}

/// For each of those routes: refuses a caller below the role that it `needs`, before anything else is looked at.
pub async fn authorized(State(needs): State<Role>, request: Request, next: Next) -> Response {
    match require(&caller_of(request.extensions()), needs) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    }
}

/// A request that was never authenticated has the lowest role.
pub fn caller_of(extensions: &Extensions) -> Arc<Caller> {
    extensions.get().cloned().unwrap_or_else(|| Arc::new(Caller::anonymous(Role::Read)))
}

pub fn require(Caller { access, .. }: &Caller, needs: Role) -> Result<(), Failure> {
    if access.role >= needs {
        return Ok(());
    }
    let (name, role) = (access.name.as_deref().unwrap_or_default(), access.role);
    Err(Code::Forbidden.failure(format!("this needs the role {needs}, and the token `{name}` has the role {role}")))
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
        if self.tokens.is_some() || authority.is_some_and(|authority| is_own(authority.host())) {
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
