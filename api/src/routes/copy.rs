//! Streams a file, or a folder as a tar, into or out of a sandbox. Nothing is held whole.

use axum::body::Body;
use axum::http::header;
use axum::response::IntoResponse;
use futures::StreamExt;
use slipway_control::Guest;
use slipway_guest_agent::client::{Download, Files, Upload};
use slipway_guest_agent::protocol::{Access, Entry};
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Path, Query, Who};
use crate::reply::{Reply, reply};
use crate::wire::{Copied, CopyQuery, KIND_HEADER, MODE_HEADER, Success};

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(copy_out, copy_in))
}

fn files(guest: &Guest, query: &CopyQuery) -> Result<Files> {
    Ok(guest.agent()?.files(Access { user: query.user.clone(), confined: false }))
}

/// A file's bytes or a folder's contents, as `x-slipway-kind` says. A failure on the way breaks the connection.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/copy", params(("sandboxId" = String, Path), CopyQuery),
    responses((status = 200, content_type = "application/octet-stream")))]
async fn copy_out(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<CopyQuery>,
) -> Result<impl IntoResponse> {
    let guest = control.guest(&caller, &id).await?;
    let (kind, (entry, download)) = match files(&guest, &query)?.stat(&query.path).await?.is_folder {
        true => ("folder", files(&guest, &query)?.pack(&query.path, None).await?),
        false => ("file", files(&guest, &query)?.read(&query.path).await?),
    };
    let about = [(KIND_HEADER, kind.to_owned()), (MODE_HEADER, entry.mode.to_string())];
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], about, body_of(download)))
}

/// Writes the body as a file, which appears only once it is whole, or unpacks it into a folder.
#[utoipa::path(put, path = "/sandboxes/{sandboxId}/copy", params(("sandboxId" = String, Path), CopyQuery),
    request_body(content_type = "application/octet-stream"), responses((status = 200, body = Success<Copied>)))]
async fn copy_in(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<CopyQuery>,
    body: Body,
) -> Result<Reply<Copied>> {
    let guest = control.guest(&caller, &id).await?;
    let mut path = query.path.clone();
    if let Some(name) = &query.name
        && (path.ends_with('/')
            || files(&guest, &query)?.stat(&path).await.is_ok_and(|entry| entry.is_folder))
    {
        path = format!("{}/{name}", path.trim_end_matches('/'));
    }
    let upload = match query.folder {
        Some(true) => files(&guest, &query)?.unpack(&path).await?,
        _ => files(&guest, &query)?.write(&path, query.mode).await?,
    };
    Ok(reply("file.copied", Copied { path: fill(upload, body).await?.path }))
}

pub(super) fn body_of(download: Download) -> Body {
    Body::from_stream(futures::stream::try_unfold(download, async |mut download| {
        download.next().await.map(|bytes| bytes.map(|bytes| (bytes, download)))
    }))
}

pub(super) async fn fill(mut upload: Upload, body: Body) -> Result<Entry> {
    let mut body = body.into_data_stream();
    while let Some(bytes) = body.next().await {
        let bytes = bytes
            .map_err(|error| ApiError::invalid("incomplete_body", format!("the body broke off: {error}")))?;
        upload.write(&bytes).await?;
    }
    Ok(upload.finish().await?)
}
