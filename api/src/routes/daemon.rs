//! The daemon itself.

use axum::extract::State;
use slipway_control::Control;
use utoipa_axum::routes;

use super::Routes;
use crate::error::Result;
use crate::extract::{Api, Body, Who};
use crate::reply::{Reply, reply};
use crate::server::App;
use crate::wire::{DaemonStatus, EditionRequest, Jail, SparesRequest, Success};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(daemon_status))
        .routes(routes!(stop_daemon))
        .routes(routes!(set_spares))
        .routes(routes!(use_edition))
        .routes(routes!(jail))
}

fn status_of(control: &Control) -> Result<DaemonStatus> {
    let status = control.status()?;
    Ok(DaemonStatus {
        version: env!("CARGO_PKG_VERSION").into(),
        host: status.host,
        hypervisor: status.hypervisor.name().into(),
        kernel: control.kernel_release(),
        running_sandboxes: status.running,
        spare_machines: status.spares,
        spares_per_template: status.spares_per_template,
        memory_available_bytes: status.memory_available,
        memory_reserve_bytes: status.memory_reserve,
    })
}

#[utoipa::path(get, path = "/daemon", responses((status = 200, body = Success<DaemonStatus>)))]
async fn daemon_status(control: Api) -> Result<Reply<DaemonStatus>> {
    Ok(reply("daemon.status", status_of(&control)?))
}

/// The layers of the VMMs' jail, as found by a process that is launched to see.
#[utoipa::path(get, path = "/daemon/jail", responses((status = 200, body = Success<Jail>)))]
async fn jail(control: Api, caller: Who) -> Result<Reply<Jail>> {
    caller.require_operator()?;
    Ok(reply("daemon.jail", control.jail().await?.into()))
}

/// Saves and stops every sandbox on this host, then ends the daemon. If a disk cannot be saved, it stays up.
#[utoipa::path(post, path = "/daemon/stop", responses((status = 200, body = Success<DaemonStatus>)))]
async fn stop_daemon(State(app): State<App>, caller: Who) -> Result<Reply<DaemonStatus>> {
    caller.require_operator()?;
    app.control.stop_all().await?;
    app.stopped.cancel();
    Ok(reply("daemon.stopped", status_of(&app.control)?))
}

/// Sets how many spare machines wait, until the daemon restarts. Answers once it has made or ended them.
#[utoipa::path(put, path = "/daemon/spares", request_body = SparesRequest, responses((status = 200, body = Success<DaemonStatus>)))]
async fn set_spares(
    control: Api,
    caller: Who,
    Body(request): Body<SparesRequest>,
) -> Result<Reply<DaemonStatus>> {
    caller.require_operator()?;
    control.set_spares(request.count.into()).await;
    Ok(reply("daemon.status", status_of(&control)?))
}

/// Has starts use another of the home's kernels and images. `slipway image update` and `rollback` call it.
#[utoipa::path(put, path = "/daemon/edition", request_body = EditionRequest, responses((status = 200, body = Success<DaemonStatus>)))]
async fn use_edition(
    control: Api,
    caller: Who,
    Body(request): Body<EditionRequest>,
) -> Result<Reply<DaemonStatus>> {
    control.use_edition(&caller, request.name.as_deref()).await?;
    Ok(reply("daemon.status", status_of(&control)?))
}
