//! Disks without a machine. `{disk}` is a name or an id.

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Body, Path, Query, Who, confirmed, paging};
use crate::reply::{Reply, lines, reply};
use crate::wire::*;

const RELAY_BYTES: usize = 256 << 10;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_disks, create_disk))
        .routes(routes!(get_disk, delete_disk))
        .routes(routes!(list_disk_snapshots, snapshot_disk))
        .routes(routes!(serve_disk, stop_disk))
        .routes(routes!(connect_disk))
}

pub(super) fn one(kind: &str, disk: slipway_control::Disk) -> Reply<DiskReply> {
    reply(kind, DiskReply { disk: disk.into() })
}

fn page_only(query: Vec<(String, String)>) -> Result<slipway_control::Paging> {
    let (paging, rest) = paging(query)?;
    match rest.first() {
        Some((name, _)) => {
            Err(ApiError::invalid("invalid_query", format!("this list has no filter {name:?}")))
        }
        None => Ok(paging),
    }
}

impl From<slipway_control::Snapshot> for DiskSnapshot {
    fn from(
        slipway_control::Snapshot { id, reason, stored_bytes, created_at, .. }: slipway_control::Snapshot,
    ) -> Self {
        Self { id, reason, stored_bytes, created_at }
    }
}

#[utoipa::path(get, path = "/disks", responses((status = 200, body = Success<DiskList>)),
    params(("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query), ("sort" = Option<String>, Query)))]
async fn list_disks(
    control: Api,
    caller: Who,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<Reply<DiskList>> {
    let paging = page_only(query)?;
    let page = control.list_disks(&caller, &paging).await?;
    let disks = page.items.into_iter().map(Into::into).collect();
    Ok(reply("disk.list", DiskList { disks, page_info: PageInfo::new(page.next, paging.limit) }))
}

/// Makes a disk of zeros, or a fork.
#[utoipa::path(post, path = "/disks", request_body = DiskRequest, responses((status = 201, body = Success<DiskReply>)))]
async fn create_disk(
    control: Api,
    caller: Who,
    Body(request): Body<DiskRequest>,
) -> Result<(StatusCode, Reply<DiskReply>)> {
    let disk = match (request.size_bytes, &request.from) {
        (Some(size), None) => control.create_disk(&caller, &request.name, size).await?,
        (None, Some(source)) => control.fork_disk(&caller, source, &request.name).await?,
        _ => return Err(ApiError::invalid("invalid_request", "give either sizeBytes or from")),
    };
    Ok((StatusCode::CREATED, one("disk.created", disk)))
}

#[utoipa::path(get, path = "/disks/{disk}", params(("disk" = String, Path)), responses((status = 200, body = Success<DiskReply>)))]
async fn get_disk(control: Api, caller: Who, Path(disk): Path<String>) -> Result<Reply<DiskReply>> {
    Ok(one("disk.info", control.find_disk(&caller, &disk).await?))
}

/// Erases a disk and its snapshots. `X-Ascii-Confirm-Delete` repeats `{disk}`.
#[utoipa::path(delete, path = "/disks/{disk}", params(("disk" = String, Path)), responses((status = 200, body = Success<DiskReply>)))]
async fn delete_disk(
    control: Api,
    caller: Who,
    Path(disk): Path<String>,
    headers: HeaderMap,
) -> Result<Reply<DiskReply>> {
    confirmed(&headers, &disk)?;
    Ok(one("disk.deleted", control.delete_disk(&caller, &disk).await?))
}

#[utoipa::path(get, path = "/disks/{disk}/snapshots", responses((status = 200, body = Success<DiskSnapshotList>)), params(
    ("disk" = String, Path), ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query), ("sort" = Option<String>, Query)))]
async fn list_disk_snapshots(
    control: Api,
    caller: Who,
    Path(disk): Path<String>,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<Reply<DiskSnapshotList>> {
    let paging = page_only(query)?;
    let page = control.disk_snapshots(&caller, &disk, &paging).await?;
    let snapshots = page.items.into_iter().map(Into::into).collect();
    Ok(reply(
        "disk.snapshots",
        DiskSnapshotList { snapshots, page_info: PageInfo::new(page.next, paging.limit) },
    ))
}

#[utoipa::path(post, path = "/disks/{disk}/snapshots", params(("disk" = String, Path)),
    responses((status = 201, body = Success<DiskSnapshotReply>)))]
async fn snapshot_disk(
    control: Api,
    caller: Who,
    Path(disk): Path<String>,
) -> Result<(StatusCode, Reply<DiskSnapshotReply>)> {
    let snapshot = control.snapshot_disk(&caller, &disk).await?.into();
    Ok((StatusCode::CREATED, reply("disk.snapshot", DiskSnapshotReply { snapshot })))
}

/// Serves the disk for as long as this reply is read. A disk has one session at a time.
#[utoipa::path(post, path = "/disks/{disk}/session", params(("disk" = String, Path)),
    responses((status = 200, body = SessionEvent, content_type = "application/x-ndjson")))]
async fn serve_disk(control: Api, caller: Who, Path(disk): Path<String>) -> Result<Response> {
    let serving = control.serve_disk(&caller, &disk).await?;
    Ok(lines(async move |events| {
        let session = serving.session();
        let (secret, handover) = (session.secret.clone(), session.handover.clone());
        let mut event = SessionEvent::Serving { disk: session.disk().clone().into(), secret, handover };
        let mut known = None;
        while let last = matches!(event, SessionEvent::Saved | SessionEvent::Error { .. })
            && events.send(event).await.is_ok()
            && !last
        {
            event = tokio::select! {
                message = session.trouble(known.clone()) => {
                    known.clone_from(&message);
                    SessionEvent::Trouble { message }
                }
                outcome = session.ended() => match outcome {
                    Ok(()) => SessionEvent::Saved,
                    Err(error) => SessionEvent::Error { error: ApiError::from(error).problem() },
                },
            };
        }
    }))
}

/// Ends the disk's session, and returns once the disk is saved.
#[utoipa::path(delete, path = "/disks/{disk}/session", params(("disk" = String, Path)),
    responses((status = 200, body = Success<DiskReply>)))]
async fn stop_disk(control: Api, caller: Who, Path(disk): Path<String>) -> Result<Reply<DiskReply>> {
    Ok(one("disk.stopped", control.stop_disk(&caller, &disk).await?))
}

/// Becomes an NBD connection. Send `Upgrade: nbd`, and the session's secret as `x-slipway-session`.
#[utoipa::path(post, path = "/disks/{disk}/session/connections", params(("disk" = String, Path)), responses((status = 101)))]
async fn connect_disk(
    control: Api,
    caller: Who,
    Path(disk): Path<String>,
    mut request: Request,
) -> Result<Response> {
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != NBD_PROTOCOL) {
        let message = format!("send `Connection: upgrade` and `Upgrade: {NBD_PROTOCOL}`");
        return Err(ApiError::new(StatusCode::UPGRADE_REQUIRED, "upgrade_required", message));
    }
    let secret = request
        .headers()
        .get(SESSION_HEADER)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
        .to_owned();
    let mut server = control.connect_disk(&caller, &disk, &secret).await?;
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        let mut client = TokioIo::new(upgrade.await.ok()?);
        tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, RELAY_BYTES, RELAY_BYTES)
            .await
            .ok()
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, NBD_PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}
