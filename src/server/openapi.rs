//! Makes the router and its OpenAPI description from one list, so that neither can lack a route of the other.

use axum::Router;
use axum::handler::Handler;
use axum::middleware::from_fn_with_state;
use axum::routing::{MethodFilter, on};
use schemars::JsonSchema;
use schemars::generate::{SchemaGenerator, SchemaSettings};
use serde_json::{Value, json};

use super::guard;
use crate::http::{Failure, Role};

pub struct Routes<S> {
    /// Those that need no token.
    pub open: Router<S>,
    pub guarded: Router<S>,
    paths: Value,
    schemas: SchemaGenerator,
}

/// The description of one route, while it is being written.
pub struct Operation<'a> {
    entry: &'a mut Value,
    schemas: &'a mut SchemaGenerator,
}

impl<S: Clone + Send + Sync + 'static> Routes<S> {
    pub fn new() -> Self {
        let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
        Self { open: Router::new(), guarded: Router::new(), paths: json!({}), schemas: settings.into_generator() }
    }

    /// Adds `route`, such as `GET /v1/status`, for the tokens that have at least `role`.
    pub fn add<H: Handler<T, S>, T: 'static>(
        &mut self,
        role: Role,
        route: &str,
        handler: H,
        summary: &str,
    ) -> Operation<'_> {
        let (method, path) = split(route);
        let guarded = on(method, handler).route_layer(from_fn_with_state(role, guard::authorized));
        self.guarded = std::mem::take(&mut self.guarded).route(path, guarded);
        let operation = self.describe(route, std::any::type_name::<H>(), summary);
        operation.entry["x-role"] = json!(role);
        operation
    }

    /// Adds a route that needs no token.
    pub fn add_open<H: Handler<T, S>, T: 'static>(&mut self, route: &str, handler: H, summary: &str) -> Operation<'_> {
        let (method, path) = split(route);
        self.open = std::mem::take(&mut self.open).route(path, on(method, handler));
        let operation = self.describe(route, std::any::type_name::<H>(), summary);
        operation.entry["security"] = json!([]);
        operation
    }

    fn describe(&mut self, route: &str, handler: &str, summary: &str) -> Operation<'_> {
        let (method, path) = route.split_once(' ').unwrap_or_default();
        let path = path.replace("{*", "{");
        let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
        let parameter = |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
        let failure = json!({"application/json": {"schema": self.schemas.subschema_for::<Failure>()}});
        let entry = &mut self.paths[&path][method.to_lowercase()];
        *entry = json!({
            "operationId": handler.rsplit("::").next(),
            "summary": summary,
            "parameters": names.map(parameter).collect::<Vec<_>>(),
            "responses": {"default": {"description": "Why it failed", "content": failure}},
        });
        Operation { entry, schemas: &mut self.schemas }
    }

    pub fn document(&mut self) -> Value {
        json!({
            "openapi": "3.1.0",
            "info": {"title": "anabranch", "version": env!("CARGO_PKG_VERSION")},
            "security": [{"token": []}, {}],
            "paths": self.paths,
            "components": {
                "schemas": self.schemas.take_definitions(true),
                "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            },
        })
    }
}

impl Operation<'_> {
    /// It takes the fields of `T` after the `?`.
    pub fn query<T: JsonSchema>(self) -> Self {
        let schema = T::json_schema(self.schemas).to_value();
        let is_required = |name: &str| schema["required"].as_array().is_some_and(|names| names.contains(&name.into()));
        let fields = schema["properties"].as_object().into_iter().flatten();
        let parameters = fields.map(|(name, field)| {
            let description = field["description"].as_str().unwrap_or_default();
            json!({"name": name, "in": "query", "required": is_required(name), "description": description, "schema": field})
        });
        if let Some(list) = self.entry["parameters"].as_array_mut() {
            list.extend(parameters);
        }
        self
    }

    pub fn body(self, media_type: &str) -> Self {
        self.entry["requestBody"] = json!({"required": true, "content": {media_type: {"schema": {"type": "string"}}}});
        self
    }

    /// With some parameter, the body is JSON instead.
    pub fn or_body<T: JsonSchema>(self) -> Self {
        self.entry["requestBody"]["content"]["application/json"] = json!({"schema": self.schemas.subschema_for::<T>()});
        self
    }

    /// It takes the headers that name the text which it replaces.
    pub fn conditional(self) -> Self {
        let headers = [
            ("If-Match", "The entity tags of the texts that it may replace. Otherwise the answer is 412."),
            ("If-None-Match", "With `*`, there must be no such topology yet. Otherwise the answer is 412."),
        ];
        let parameter =
            |(name, text)| json!({"name": name, "in": "header", "description": text, "schema": {"type": "string"}});
        if let Some(list) = self.entry["parameters"].as_array_mut() {
            list.extend(headers.map(parameter));
        }
        self
    }

    pub fn json<T: JsonSchema>(self) {
        self.answer::<T>("application/json", "Success");
    }

    pub fn events<T: JsonSchema>(self) {
        self.answer::<T>("text/event-stream", "Server-sent events. The data of each has this schema.");
    }

    pub fn text(self, media_type: &str) {
        self.answer::<String>(media_type, "Success");
    }

    fn answer<T: JsonSchema>(self, media_type: &str, description: &str) {
        let content = json!({media_type: {"schema": self.schemas.subschema_for::<T>()}});
        self.entry["responses"]["200"] = json!({"description": description, "content": content});
    }
}

fn split(route: &str) -> (MethodFilter, &str) {
    match route.split_once(' ') {
        Some(("GET", path)) => (MethodFilter::GET, path),
        Some(("PUT", path)) => (MethodFilter::PUT, path),
        Some(("POST", path)) => (MethodFilter::POST, path),
        Some(("DELETE", path)) => (MethodFilter::DELETE, path),
        _ => unreachable!("the list of routes is fixed"),
    }
}
