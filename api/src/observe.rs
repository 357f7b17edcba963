//! What is kept of each request: its count, its time, and a line in the log.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request};
use axum::http::{Method, StatusCode};
use slipway_control::Control;

use crate::BASE_PATH;

const METHODS: [Method; 5] = [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
/// What happens inside a sandbox is too frequent for the log, and is in the audit trail.
const INSIDE: [&str; 3] = ["/exec", "/commands", "/files"];

pub(crate) struct Observed {
    control: Arc<Control>,
    /// From a fixed set, whatever the request says.
    route: String,
    changes: bool,
    began: Instant,
}

impl Observed {
    pub(crate) fn begin(control: &Arc<Control>, request: &Request) -> Self {
        let method = request.method();
        let route = match request.extensions().get::<MatchedPath>().filter(|_| METHODS.contains(method)) {
            Some(path) => format!("{method} {}", path.as_str().trim_start_matches(BASE_PATH)),
            None => "other".into(),
        };
        let changes = !method.is_safe() && !INSIDE.iter().any(|part| route.contains(part));
        Self { control: control.clone(), route, changes, began: Instant::now() }
    }

    /// Call it in the request's span.
    pub(crate) fn end(self, status: StatusCode) {
        let (took, status) = (self.began.elapsed(), status.as_u16());
        self.control.metrics().answered(&self.route, status, took);
        let milliseconds = took.as_micros() as f64 / 1000.0;
        // A stranger must not be able to fill the log.
        if self.changes && status != 401 {
            tracing::info!(status, milliseconds, "answered");
        } else {
            tracing::debug!(status, milliseconds, "answered");
        }
    }
}
