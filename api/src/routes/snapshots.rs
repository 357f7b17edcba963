//! A sandbox's history, and the files in a snapshot.

use std::ops::Range;

use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse};
use serde::Deserialize;
use slipway_control::{Page, Paging, ids};
use slipway_ext4::Kind;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Body, Path, Query, Who, confirmed, paging};
use crate::reply::{Reply, reply};
use crate::wire::*;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_snapshots))
        .routes(routes!(list_sandbox_snapshots, take_snapshot, delete_sandbox_snapshots))
        .routes(routes!(latest_snapshot))
        .routes(routes!(rollback))
        .routes(routes!(delete_snapshot))
        .routes(routes!(snapshot_tree))
        .routes(routes!(snapshot_file))
        .routes(routes!(snapshot_diff))
}

fn only_paging(query: Vec<(String, String)>) -> Result<Paging> {
    let (paging, rest) = paging(query)?;
    match rest.first() {
        Some((name, _)) => {
            Err(ApiError::invalid("invalid_query", format!("this list has no filter {name:?}")))
        }
        None => Ok(paging),
    }
}

fn listed(page: Page<slipway_control::Snapshot>, paging: &Paging) -> Reply<SnapshotList> {
    let snapshots = page.items.into_iter().map(Snapshot::from).collect();
    reply("snapshot.list", SnapshotList { snapshots, page_info: PageInfo::new(page.next, paging.limit) })
}

/// The snapshots of all the caller's sandboxes.
#[utoipa::path(get, path = "/snapshots", responses((status = 200, body = Success<SnapshotList>)),
    params(("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query), ("sort" = Option<String>, Query)))]
async fn list_snapshots(
    control: Api,
    caller: Who,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<Reply<SnapshotList>> {
    let paging = only_paging(query)?;
    Ok(listed(control.snapshots(&caller, &paging).await?, &paging))
}

#[utoipa::path(get, path = "/sandboxes/{sandboxId}/snapshots", responses((status = 200, body = Success<SnapshotList>)),
    params(("sandboxId" = String, Path),
        ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query), ("sort" = Option<String>, Query)))]
async fn list_sandbox_snapshots(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<Reply<SnapshotList>> {
    let (paging, sandbox) = (only_paging(query)?, control.find(&caller, &id).await?);
    Ok(listed(control.history_of(&sandbox.id, &paging).await?, &paging))
}

#[utoipa::path(get, path = "/sandboxes/{sandboxId}/snapshots/latest", params(("sandboxId" = String, Path)),
    responses((status = 200, body = Success<LatestSnapshot>)))]
async fn latest_snapshot(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<LatestSnapshot>> {
    let newest = Paging { limit: 16, cursor: None, oldest_first: false };
    let newest = control.history_of(&control.find(&caller, &id).await?.id, &newest).await?.items;
    let snapshot = newest.into_iter().find(|snapshot| snapshot.reason != slipway_control::STRANDED);
    Ok(reply("snapshot.latest", LatestSnapshot { snapshot: snapshot.map(Snapshot::from) }))
}

/// Saves the disk now, and answers when it is stored. An unchanged disk gives its newest snapshot.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/snapshots", params(("sandboxId" = String, Path)),
    responses((status = 200, body = Success<OneSnapshot>)))]
async fn take_snapshot(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<OneSnapshot>> {
    Ok(reply("snapshot.taken", OneSnapshot { snapshot: control.take_snapshot(&caller, &id).await?.into() }))
}

/// Saves the disk, then takes it back to one of its snapshots. A running sandbox is starting again by the answer.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/rollback", params(("sandboxId" = String, Path)),
    request_body = RollbackRequest, responses((status = 200, body = Success<RolledBack>)))]
async fn rollback(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(request): Body<RollbackRequest>,
) -> Result<Reply<RolledBack>> {
    let done = control.rollback(&caller, &id, &request.snapshot_id).await?;
    Ok(reply("sandbox.rolled_back", RolledBack { action: done.sandbox.into(), undo_snapshot_id: done.undo }))
}

/// A stopped sandbox that loses its newest snapshot goes back to the one before.
#[utoipa::path(delete, path = "/snapshots/{snapshotId}", responses((status = 202, body = Success<OneDeletion>)),
    params(("snapshotId" = String, Path), ("X-Ascii-Confirm-Delete" = String, Header)))]
async fn delete_snapshot(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Result<(StatusCode, Reply<OneDeletion>)> {
    confirmed(&headers, &id)?;
    let of = control.snapshot(&caller, &id).await?.of;
    let deleted = if ids::is_sandbox(&of) {
        control.delete_snapshots(&caller, &of, Some(&id)).await?.pop()
    } else {
        None
    };
    let deleted = deleted.ok_or_else(|| slipway_control::Error::not_found("snapshot of a sandbox", &id))?;
    Ok((StatusCode::ACCEPTED, reply("snapshot.deleting", deleted.into())))
}

/// A stopped sandbox cannot be resumed after this. Named snapshots are not touched.
#[utoipa::path(delete, path = "/sandboxes/{sandboxId}/snapshots", responses((status = 202, body = Success<Deletions>)),
    params(("sandboxId" = String, Path), ("X-Ascii-Confirm-Delete" = String, Header)))]
async fn delete_sandbox_snapshots(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Result<(StatusCode, Reply<Deletions>)> {
    confirmed(&headers, &id)?;
    let deleted = control.delete_snapshots(&caller, &id, None).await?;
    let operations = deleted.into_iter().map(|deletion| OneDeletion::from(deletion).operation).collect();
    Ok((StatusCode::ACCEPTED, reply("snapshot.deleting", Deletions { operations })))
}

/// The files on the disk, the image's included. `snapshotId` may be a named snapshot's name, here and below.
#[utoipa::path(get, path = "/snapshots/{snapshotId}/tree", params(("snapshotId" = String, Path), TreeQuery),
    responses((status = 200, body = Success<SnapshotTree>)))]
async fn snapshot_tree(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<TreeQuery>,
) -> Result<Reply<SnapshotTree>> {
    let snapshot = control.snapshot(&caller, &id).await?;
    let listed = control
        .snapshot_files(&snapshot, &query.path.unwrap_or_default(), query.recursive.unwrap_or(true))
        .await?;
    let entries: Vec<TreeEntry> = listed.items.into_iter().map(TreeEntry::from).collect();
    let sizes = || entries.iter().filter_map(|entry| entry.size);
    let tree = SnapshotTree {
        snapshot_id: snapshot.id,
        sandbox_id: snapshot.of,
        generation: snapshot.generation,
        tree_available: true,
        truncated: listed.truncated,
        file_count: sizes().count() as u64,
        total_size_bytes: sizes().sum(),
        entries,
    };
    Ok(reply("snapshot.tree", tree))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct FileQuery {
    /// From the root of the disk, which is the default.
    path: Option<String>,
}

/// The one range of bytes that a request asks for. A header that says anything else is ignored, as HTTP allows.
fn asked_range(headers: &HeaderMap, size: u64) -> Option<Range<u64>> {
    let (first, last) = headers.get(header::RANGE)?.to_str().ok()?.strip_prefix("bytes=")?.split_once('-')?;
    Some(match (first, last) {
        ("", count) => size.saturating_sub(count.parse().ok()?)..size,
        (first, "") => first.parse().ok()?..size,
        (first, last) => first.parse().ok()?..size.min(last.parse::<u64>().ok()?.saturating_add(1)),
    })
}

/// A file's bytes, or a folder as a tar. A failure on the way breaks the connection.
#[utoipa::path(get, path = "/snapshots/{snapshotId}/files", params(("snapshotId" = String, Path), FileQuery), responses(
    (status = 200, content_type = "application/octet-stream"), (status = 206, content_type = "application/octet-stream")))]
async fn snapshot_file(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<FileQuery>,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    let snapshot = control.snapshot(&caller, &id).await?;
    let inode = control.pullable(&snapshot, &query.path.unwrap_or_default()).await?;
    let (is_file, size) = (inode.kind == Kind::File, inode.size);
    let mut about = vec![
        (HeaderName::from_static("x-snapshot-entry-kind"), if is_file { "file" } else { "dir" }.to_owned()),
        (HeaderName::from_static(KIND_HEADER), if is_file { "file" } else { "folder" }.to_owned()),
        (HeaderName::from_static(MODE_HEADER), inode.mode.to_string()),
    ];
    let (status, range) = match asked_range(&headers, size).filter(|_| is_file) {
        None => (StatusCode::OK, 0..size),
        Some(range) if range.is_empty() => {
            let message = format!("the range is outside the file's {size} bytes");
            return Err(ApiError::new(StatusCode::RANGE_NOT_SATISFIABLE, "invalid_range", message));
        }
        Some(range) => {
            about.push((header::CONTENT_RANGE, format!("bytes {}-{}/{size}", range.start, range.end - 1)));
            (StatusCode::PARTIAL_CONTENT, range)
        }
    };
    about.extend(is_file.then(|| (header::CONTENT_LENGTH, (range.end - range.start).to_string())));
    let mut bytes = control.pull(&snapshot, inode, range)?;
    let body =
        axum::body::Body::from_stream(futures::stream::poll_fn(move |context| bytes.poll_recv(context)));
    Ok((status, [(header::CONTENT_TYPE, "application/octet-stream")], AppendHeaders(about), body))
}

/// The files that were added, changed and removed on the way from one snapshot to another.
#[utoipa::path(get, path = "/snapshots/{snapshotId}/diff/{otherSnapshotId}",
    params(("snapshotId" = String, Path), ("otherSnapshotId" = String, Path)),
    responses((status = 200, body = Success<SnapshotDiff>)))]
async fn snapshot_diff(
    control: Api,
    caller: Who,
    Path((before, after)): Path<(String, String)>,
) -> Result<Reply<SnapshotDiff>> {
    let (before, after) =
        (control.snapshot(&caller, &before).await?, control.snapshot(&caller, &after).await?);
    let listed = control.snapshot_diff(&before, &after).await?;
    let changes = listed.items.into_iter().map(ChangedFile::from).collect();
    Ok(reply("snapshot.diff", SnapshotDiff { changes, truncated: listed.truncated }))
}
