//! Watching one host: health checks and metrics. Each answers for the host that was asked.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use slipway_control::{Caller, Check};
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Who};
use crate::wire::{Health, HealthCheck};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(health))
        .routes(routes!(liveness))
        .routes(routes!(readiness))
        .routes(routes!(daemon_health))
        .routes(routes!(metrics))
}

fn report(checks: Vec<Check>, with_problems: bool) -> Health {
    let ok = checks.iter().all(|check| check.problem.is_none());
    let shown = |Check { name, problem }| HealthCheck {
        name: name.into(),
        ok: problem.is_none(),
        problem: problem.filter(|_| with_problems),
    };
    Health { ok, checks: checks.into_iter().map(shown).collect() }
}

fn verdict(checks: Vec<Check>) -> (StatusCode, Json<Health>) {
    let health = report(checks, false);
    (if health.ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(health))
}

/// Any account can give a key the action `monitor`, but only an operator's counts.
fn require_monitor(caller: &Caller) -> Result<()> {
    let refusal = || ApiError::new(StatusCode::FORBIDDEN, "forbidden", "this takes a key of an operator");
    caller.person().operator.then_some(()).ok_or_else(refusal)
}

/// Whether this host answers calls and keeps disks safe. It takes no token.
#[utoipa::path(get, path = "/health", responses((status = 200, body = Health), (status = 503, body = Health)))]
async fn health(control: Api) -> (StatusCode, Json<Health>) {
    verdict(control.health().await)
}

/// Answers for as long as the daemon does. It takes no token.
#[utoipa::path(get, path = "/health/live", responses((status = 200, body = Health)))]
async fn liveness() -> (StatusCode, Json<Health>) {
    verdict(Vec::new())
}

/// Whether to send this host calls. It takes no token.
#[utoipa::path(get, path = "/health/ready", responses((status = 200, body = Health), (status = 503, body = Health)))]
async fn readiness(control: Api) -> (StatusCode, Json<Health>) {
    verdict(control.readiness().await)
}

/// Every check, with what is wrong.
#[utoipa::path(get, path = "/daemon/health", responses((status = 200, body = Health)))]
async fn daemon_health(control: Api, caller: Who) -> Result<Json<Health>> {
    require_monitor(&caller)?;
    Ok(Json(report(control.health().await, true)))
}

/// This host's metrics, for Prometheus.
#[utoipa::path(get, path = "/daemon/metrics",
    responses((status = 200, content_type = "application/openmetrics-text")))]
async fn metrics(control: Api, caller: Who) -> Result<impl IntoResponse> {
    require_monitor(&caller)?;
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], control.scrape().await?))
}
