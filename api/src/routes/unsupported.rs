//! The parts of Boat that slipway does not have. Each answers 501, and says which part it is.

use axum::http::{Method, StatusCode};
use axum::routing::{MethodFilter, on};

use super::Routes;
use crate::error::ApiError;

const PARTS: &[(&str, &[&str])] = &[
    (
        "the integrated agent",
        &[
            "POST /sandboxes/{sandboxId}/prompt",
            "GET /sandboxes/{sandboxId}/prompts/{promptId}",
            "GET /sandboxes/{sandboxId}/events",
            "GET /sandboxes/{sandboxId}/events/stream",
            "GET /sandboxes/{sandboxId}/conversations",
            "POST /sandboxes/{sandboxId}/steer",
            "POST /sandboxes/{sandboxId}/interrupt",
        ],
    ),
    ("the desktop", &["POST /sandboxes/{sandboxId}/desktop"]),
    (
        "AI credentials",
        &[
            "GET POST /credential-profiles",
            "PUT DELETE /credential-profiles/{profile}",
            "PUT DELETE /credential-profiles/{profile}/keys/{credential}",
            "PUT DELETE /credential-profiles/{profile}/custom-apis/{name}",
            "GET POST /credential-profiles/{profile}/accounts/{credential}",
            "PUT /credential-profiles/{profile}/accounts/{credential}/{account}/active",
            "DELETE /credential-profiles/{profile}/accounts/{credential}/{account}",
        ],
    ),
    (
        "the AI proxy",
        &[
            "GET PUT /ai-proxy",
            "GET /ai-usage",
            "GET /sandboxes/{sandboxId}/ai-usage",
            "PUT /sandboxes/{sandboxId}/ai-access",
        ],
    ),
    (
        "GitHub Actions runners",
        &[
            "GET /ci",
            "POST /ci/connect",
            "POST /ci/public",
            "GET /ci/jobs/{jobId}",
            "GET /ci/jobs/{jobId}/logs",
        ],
    ),
    ("GitHub repository selection", &["GET POST /repos"]),
    ("telemetry", &["GET PUT DELETE /telemetry"]),
    ("downloads of a snapshot's chunks", &["GET /snapshots/{snapshotId}/download"]),
];

/// They are left out of the OpenAPI document, which describes what works.
pub(super) fn routes() -> Routes {
    let mut routes = Routes::new();
    for &(part, lines) in PARTS {
        for line in lines {
            let (methods, path) = line.rsplit_once(' ').expect("a line is methods and a path");
            for method in methods.split(' ') {
                let method =
                    method.parse::<Method>().ok().and_then(|method| MethodFilter::try_from(method).ok());
                let refuse = move || async move {
                    ApiError::new(
                        StatusCode::NOT_IMPLEMENTED,
                        "not_implemented",
                        format!("slipway does not have {part}"),
                    )
                };
                routes = routes.route(path, on(method.expect("it is an HTTP method"), refuse));
            }
        }
    }
    routes
}
