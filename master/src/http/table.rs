//! Makes the router and the OpenAPI document from one table, so that the two cannot disagree.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::{FromRequestParts, Path, Query, Request, State};
use axum::http::Method;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use axum::{Json, Router};
use saltern_protocol::Command;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::App;
use super::access::{Access, Caller};
use super::error::{ApiError, Kind, Result};
use crate::api::{Answer, Api, Principal};

const MAX_BODY: usize = 64 << 10;
const BODY_DEADLINE: Duration = Duration::from_secs(10);

pub(super) struct Table {
    router: Router<App>,
    paths: Value,
    outputs: SchemaGenerator,
}

pub(super) struct Route {
    pub(super) method: Method,
    pub(super) path: &'static str,
    /// Anyone may use a route that has none.
    pub(super) access: Option<Access>,
    pub(super) summary: &'static str,
}

/// A request that has been let in.
pub(super) struct Call {
    pub(super) caller: Caller,
    /// What stands in the path's braces, if it has any.
    pub(super) name: String,
}

pub(super) trait Outcomes {
    fn hide_contents(&mut self);
}

impl Call {
    pub(super) fn api(&self) -> &Api {
        &self.caller.app.front.api
    }

    pub(super) async fn answer(&self, command: Command) -> Result<Answer> {
        Ok(self.api().call(Principal::Remote(self.caller.identity.name()), command, None).await?)
    }

    /// Carries out a command of the control protocol. A cluster's leader gives its answer as JSON.
    pub(super) async fn command<T: DeserializeOwned>(&self, command: Command) -> Result<T> {
        let answer = serde_json::to_value(self.answer(command).await?);
        answer.and_then(serde_json::from_value).map_err(|error| ApiError::new(Kind::Failed, error))
    }
}

/// Reads the query of a `GET`, and the body of anything else. An empty body is `{}`.
pub(super) async fn read_input<T: DeserializeOwned>(parts: &Parts, body: Body) -> Result<T> {
    if parts.method == Method::GET || parts.method == Method::HEAD {
        let query = Query::try_from_uri(&parts.uri)
            .map_err(|error| ApiError::invalid(error.body_text()))?;
        return Ok(query.0);
    }
    // A `?dry_run=true` that was ignored would do the real thing.
    if parts.uri.query().is_some_and(|query| !query.is_empty()) {
        return Err(ApiError::invalid(
            "this takes its arguments as JSON in the body, and no query",
        ));
    }
    let too_large = |_| ApiError::new(Kind::TooLarge, format!("a body may have {MAX_BODY} bytes"));
    let bytes = timeout(BODY_DEADLINE, to_bytes(body, MAX_BODY)).await;
    let bytes =
        bytes.map_err(|_| ApiError::invalid("the body did not arrive"))?.map_err(too_large)?;
    let json = if bytes.trim_ascii().is_empty() { b"{}" } else { &bytes[..] };
    serde_json::from_slice(json).map_err(|error| ApiError::invalid(format!("the body: {error}")))
}

/// Lets a request in, and only then reads what it asks for.
pub(super) async fn admit<In: DeserializeOwned>(
    app: App,
    request: Request,
    access: Access,
) -> Result<(Call, In)> {
    let (mut parts, body) = request.into_parts();
    let caller = Caller::admit(app, &parts, access).await?;
    let names = Path::<Vec<String>>::from_request_parts(&mut parts, &()).await;
    let name =
        names.map_err(|error| ApiError::invalid(error.body_text()))?.0.pop().unwrap_or_default();
    let input = read_input(&parts, body).await?;
    // A body may take its time.
    if caller.identity.role().is_some() && !caller.is_still_valid() {
        return Err(ApiError::new(Kind::Unauthenticated, "the token has been revoked"));
    }
    Ok((Call { caller, name }, input))
}

impl Table {
    pub(super) fn new() -> Self {
        let settings = SchemaSettings::draft2020_12().for_serialize().with(|settings| {
            settings.definitions_path = "/components/schemas".into();
        });
        Self { router: Router::new(), paths: json!({}), outputs: settings.into_generator() }
    }

    /// Adds a route that answers with JSON. `request` is a method and a path.
    pub(super) fn add<In, Out, Work>(
        &mut self,
        request: &'static str,
        access: Access,
        summary: &'static str,
        handler: impl Fn(Call, In) -> Work + Copy + Send + Sync + 'static,
    ) where
        In: DeserializeOwned + JsonSchema + Send + 'static,
        Out: Serialize + JsonSchema + Outcomes + Send + 'static,
        Work: Future<Output = Result<Out>> + Send + 'static,
    {
        let serve = move |app, request| async move {
            let (call, input) = admit(app, request, access).await?;
            let sees_contents = call.caller.sees_contents();
            let mut output = handler(call, input).await?;
            if !sees_contents {
                output.hide_contents();
            }
            Ok(Json(output).into_response())
        };
        self.add_raw::<In, Out, _>(
            Route::new(request, Some(access), summary),
            "application/json",
            serve,
        );
    }

    /// Adds a route whose handler lets the request in, and makes the response, by itself.
    pub(super) fn add_raw<In: JsonSchema, Out: JsonSchema, Work>(
        &mut self,
        route: Route,
        content_type: &str,
        serve: impl Fn(App, Request) -> Work + Copy + Send + Sync + 'static,
    ) where
        Work: Future<Output = Result<Response>> + Send + 'static,
    {
        let filter =
            if route.method == Method::GET { MethodFilter::GET } else { MethodFilter::POST };
        let handler = move |State(app): State<App>, request: Request| serve(app, request);
        self.router = std::mem::take(&mut self.router).route(route.path, on(filter, handler));

        let mut operation = describe_input::<In>(&route);
        let output = json!({ content_type: { "schema": self.outputs.subschema_for::<Out>() } });
        let error =
            json!({ "application/json": { "schema": self.outputs.subschema_for::<ApiError>() } });
        operation["responses"] = json!({
            "200": { "description": "The answer.", "content": output },
            "default": { "description": "An error.", "content": error },
        });
        self.paths[route.path][route.method.as_str().to_lowercase()] = operation;
    }

    pub(super) fn into_router(self) -> Router<App> {
        self.router
    }

    pub(super) fn document(&self) -> Value {
        json!({
            "openapi": "3.1.0",
            "info": { "title": "saltern", "version": env!("CARGO_PKG_VERSION") },
            "security": [{ "token": [] }],
            "paths": self.paths,
            "components": {
                "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
                "schemas": self.outputs.definitions(),
            },
        })
    }
}

impl Route {
    pub(super) fn new(
        request: &'static str,
        access: Option<Access>,
        summary: &'static str,
    ) -> Self {
        let (method, path) = match request.strip_prefix("GET ") {
            Some(path) => (Method::GET, path),
            None => (Method::POST, request.trim_start_matches("POST ")),
        };
        Self { method, path, access, summary }
    }
}

fn describe_input<In: JsonSchema>(route: &Route) -> Value {
    let settings = SchemaSettings::draft2020_12().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let input = settings.into_generator().into_root_schema_for::<In>().to_value();
    let mut operation = json!({ "summary": route.summary });
    match route.access {
        Some(Access::Role(role) | Access::RoleOrSaltRight(role)) => {
            operation["x-role"] = json!(role);
        }
        None => operation["security"] = json!([]),
    }

    let in_path =
        route.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let text = json!({ "type": "string" });
    let describe = |name| json!({ "name": name, "in": "path", "required": true, "schema": text });
    let mut parameters: Vec<_> = in_path.map(describe).collect();
    if route.method == Method::GET {
        let fields = input["properties"].as_object().into_iter().flatten();
        parameters.extend(
            fields.map(|(name, schema)| json!({ "name": name, "in": "query", "schema": schema })),
        );
    } else {
        operation["requestBody"] =
            json!({ "content": { "application/json": { "schema": input } } });
    }
    operation["parameters"] = parameters.into();
    operation
}
