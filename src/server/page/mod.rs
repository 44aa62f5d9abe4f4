//! The web page's files, which are part of the binary. The page loads nothing from elsewhere and needs no build.

use axum::extract::Path;
use axum::http::header::CONTENT_TYPE;
use axum::response::{Html, IntoResponse, Response};

use crate::http::Code;

macro_rules! files {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!($name))),*] };
}

const FILES: &[(&str, &str)] = &files![
    "access.js",
    "address.js",
    "api.js",
    "app.js",
    "attention.js",
    "cluster.js",
    "code.js",
    "completion.js",
    "conflict.js",
    "controls.js",
    "difference.js",
    "dom.js",
    "drafts.js",
    "editor.js",
    "figures.js",
    "graph.js",
    "highlight.js",
    "history.js",
    "icon.svg",
    "overview.js",
    "plan.js",
    "rebuild.js",
    "records.js",
    "selection.js",
    "steering.js",
    "style.css",
    "tasks.js",
    "timeline.js",
    "topology.js",
    "views.css",
    "vendor/codemirror.LICENSE",
    "vendor/codemirror.js",
    "vendor/dagre.LICENSE",
    "vendor/dagre.js",
];

pub async fn index() -> Html<&'static str> {
    Html(include_str!("index.html"))
}

pub async fn file(Path(wanted): Path<String>) -> Response {
    let Some((name, text)) = FILES.iter().find(|(name, _)| *name == wanted) else {
        return Code::NotFound.failure("the page has no such file").into_response();
    };
    let media_type = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    ([(CONTENT_TYPE, media_type)], *text).into_response()
}
