//! The hosts of a fleet, for operators.

use axum::response::Response;
use slipway_control::Step;
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Path, Who};
use crate::reply::{Reply, lines, reply};
use crate::wire::{Drained, FleetHost, FleetHosts, Success, Update};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list))
        .routes(routes!(drain))
        .routes(routes!(undrain))
        .routes(routes!(remove))
}

#[utoipa::path(get, path = "/hosts", responses((status = 200, body = Success<FleetHosts>)))]
async fn list(control: Api, caller: Who) -> Result<Reply<FleetHosts>> {
    Ok(reply("host.list", FleetHosts { hosts: control.hosts(&caller).await? }))
}

/// Has nothing more start on a host, and moves its sandboxes to others. It goes on if the caller hangs up.
#[utoipa::path(post, path = "/hosts/{hostId}/drain", params(("hostId" = String, Path)),
    responses((status = 200, content_type = "application/x-ndjson", body = Update<Drained>)))]
async fn drain(control: Api, caller: Who, Path(id): Path<String>) -> Result<Response> {
    control.set_draining(&caller, &id, true).await?;
    Ok(lines(move |updates| {
        let steps = updates.clone();
        let progress = move |Step { what, doing, percent }| {
            // A client that reads slowly misses some.
            let _ = steps.try_send(Update::Progress { message: format!("{what}: {doing}"), percent });
        };
        let draining = tokio::spawn(control.0.drain(id, progress));
        async move {
            let last = match draining.await.map_err(Into::into).flatten() {
                Ok(result) => Update::Done { result },
                Err(error) => Update::Error { error: ApiError::from(error).problem() },
            };
            let _ = updates.send(last).await;
        }
    }))
}

/// Lets sandboxes start on a host again. None is moved back.
#[utoipa::path(post, path = "/hosts/{hostId}/undrain", params(("hostId" = String, Path)),
    responses((status = 200, body = Success<FleetHost>)))]
async fn undrain(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<FleetHost>> {
    Ok(reply("host.updated", FleetHost { host: control.set_draining(&caller, &id, false).await? }))
}

/// Forgets a host that is stopped or lost. Its sandboxes become stopped, and what it had not saved is given up.
#[utoipa::path(delete, path = "/hosts/{hostId}", params(("hostId" = String, Path)),
    responses((status = 200, body = Success<FleetHost>)))]
async fn remove(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<FleetHost>> {
    Ok(reply("host.removed", FleetHost { host: control.remove_host(&caller, &id).await? }))
}
