//! The OpenAPI document: what the routes declare, and what all of them have in common.

use std::sync::LazyLock;

use axum::http::header;
use axum::response::IntoResponse;
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa_axum::routes;

use super::{Routes, TOKENLESS};
use crate::BASE_PATH;
use crate::wire::ErrorBody;

static DOCUMENT: LazyLock<String> = LazyLock::new(|| describe().to_string());

#[derive(OpenApi)]
#[openapi(components(schemas(ErrorBody)))]
struct Common;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(document))
}

/// This document.
#[utoipa::path(get, path = "/openapi.json", responses((status = 200, body = Object)))]
async fn document() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], DOCUMENT.as_str())
}

fn describe() -> Value {
    let mut document = json!(Common::openapi().merge_from(super::all().into_openapi()));
    document["info"] = json!({ "title": "slipway", "version": env!("CARGO_PKG_VERSION") });
    document["servers"] = json!([{ "url": BASE_PATH }]);
    document["security"] = json!([{ "token": [] }]);
    document["components"]["securitySchemes"] = json!({ "token": { "type": "http", "scheme": "bearer" } });
    document["components"]["responses"]["Error"] = json!({
        "description": "A refusal or a failure. `code` is its stable name.",
        "content": { "application/json": { "schema": { "$ref": "#/components/schemas/ErrorBody" } } },
    });
    for (path, operations) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in operations.as_object_mut().into_iter().flatten() {
            // The names of handlers are unique only within their module.
            let words = path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
            operation["operationId"] = words.fold(method.clone(), |id, word| format!("{id}_{word}")).into();
            for class in ["4XX", "5XX"] {
                operation["responses"][class] = json!({ "$ref": "#/components/responses/Error" });
            }
            if TOKENLESS.contains(&path.as_str()) {
                operation["security"] = json!([]);
            }
        }
    }
    document
}
