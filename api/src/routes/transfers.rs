//! Files as raw bytes, of any size: artifacts, and the signed URLs that need no token.

use std::time::Duration;

use axum::body::Body as Bytes;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use slipway_control::{Guest, Transfer};
use slipway_guest_agent::protocol::FailureKind;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use super::copy::{body_of, fill};
use super::files::{PathQuery, confined};
use crate::BASE_PATH;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Body, Path, Query, Who};
use crate::reply::{Reply, reply};
use crate::wire::*;

const DEFAULT_SECONDS: u32 = 900;
const MAX_SECONDS: u32 = 3600;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(artifact))
        .routes(routes!(download_url))
        .routes(routes!(upload_url))
        .routes(routes!(download, upload))
}

/// The bytes are the guest's, so a browser must not take them for a page of this origin.
async fn attachment(guest: &Guest, path: &str) -> Result<Response> {
    let (_, download) = confined(guest)?.read(path).await?;
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::CONTENT_DISPOSITION, "attachment"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    Ok((headers, body_of(download)).into_response())
}

/// A file's bytes. A failure on the way breaks the connection.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/artifacts", params(("sandboxId" = String, Path), PathQuery),
    responses((status = 200, content_type = "application/octet-stream")))]
async fn artifact(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<PathQuery>,
) -> Result<Response> {
    attachment(&control.guest(&caller, &id).await?, &query.path).await
}

/// Where the caller reached the API.
fn origin(control: &Api, headers: &HeaderMap) -> Result<String> {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    let host = host.ok_or_else(|| ApiError::invalid("invalid_request", "send a Host header"))?;
    let secure = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
    Ok(format!("{}://{host}", if secure || control.came_by_tls(host) { "https" } else { "http" }))
}

async fn sign(
    (control, caller): (Api, Who),
    id: &str,
    headers: &HeaderMap,
    request: FileUrlRequest,
    upload: bool,
) -> Result<FileUrl> {
    let seconds = request.ttl_seconds.unwrap_or(DEFAULT_SECONDS);
    if !(1..=MAX_SECONDS).contains(&seconds) {
        return Err(ApiError::invalid(
            "invalid_ttl",
            format!("ttlSeconds is 1 to {MAX_SECONDS}, not {seconds}"),
        ));
    }
    let sandbox = control.find(&caller, id).await?.id;
    let guest = control.guest(&caller, &sandbox).await?;
    let path = match confined(&guest)?.stat(&request.path).await {
        Ok(entry) if entry.is_folder => {
            return Err(ApiError::invalid("invalid_path", format!("{} is a folder", entry.path)));
        }
        Ok(entry) => entry.path,
        Err(error) if upload && error.kind() == Some(FailureKind::NotFound) => {
            let home = confined(&guest)?.stat("").await?.path;
            let path = request.path.strip_prefix("~/").unwrap_or(&request.path);
            std::path::Path::new(&home).join(path).to_string_lossy().into()
        }
        Err(error) => return Err(error.into()),
    };
    let expires_at = jiff::Timestamp::now() + Duration::from_secs(seconds.into());
    let transfer = Transfer { sandbox, path, upload, expires_at };
    // In the query, which is not logged.
    let url = format!(
        "{}{BASE_PATH}/transfers?grant={}",
        origin(&control, headers)?,
        control.grant(&transfer).await?
    );
    Ok(FileUrl { url, method: if upload { "PUT" } else { "GET" }.into(), path: transfer.path, expires_at })
}

#[utoipa::path(post, path = "/sandboxes/{sandboxId}/files/download-url", params(("sandboxId" = String, Path)),
    request_body = FileUrlRequest, responses((status = 200, body = Success<FileUrl>)))]
async fn download_url(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    headers: HeaderMap,
    Body(request): Body<FileUrlRequest>,
) -> Result<Reply<FileUrl>> {
    Ok(reply("file.download_url", sign((control, caller), &id, &headers, request, false).await?))
}

#[utoipa::path(post, path = "/sandboxes/{sandboxId}/files/upload-url", params(("sandboxId" = String, Path)),
    request_body = FileUrlRequest, responses((status = 200, body = Success<FileUrl>)))]
async fn upload_url(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    headers: HeaderMap,
    Body(request): Body<FileUrlRequest>,
) -> Result<Reply<FileUrl>> {
    Ok(reply("file.upload_url", sign((control, caller), &id, &headers, request, true).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct GrantQuery {
    grant: String,
}

/// Where a download URL leads.
#[utoipa::path(get, path = "/transfers", params(GrantQuery),
    responses((status = 200, content_type = "application/octet-stream")))]
async fn download(control: Api, Query(query): Query<GrantQuery>) -> Result<Response> {
    let (guest, path) = control.redeem(&query.grant, false).await?;
    attachment(&guest, &path).await
}

/// Where an upload URL leads. The file appears only once it is whole.
#[utoipa::path(put, path = "/transfers", params(GrantQuery), request_body(content_type = "application/octet-stream"),
    responses((status = 200, body = Success<FileEntry>)))]
async fn upload(control: Api, Query(query): Query<GrantQuery>, body: Bytes) -> Result<Reply<FileEntry>> {
    let (guest, path) = control.redeem(&query.grant, true).await?;
    let upload = confined(&guest)?.write(&path, None).await?;
    Ok(reply("file.uploaded", fill(upload, body).await?.into()))
}
