//! Boat's file operations. They run as the default user, within its home and `/tmp`.

use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use slipway_control::Guest;
use slipway_guest_agent::client::Files;
use slipway_guest_agent::protocol::Access;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Body, Path, Query, Who};
use crate::reply::{Reply, reply};
use crate::wire::*;

const MAX_CONTENT: usize = 5 << 20;
const MAX_REPLACED_FILES: usize = 100;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(read_file, write_file, delete_file))
        .routes(routes!(list_files))
        .routes(routes!(file_info))
        .routes(routes!(create_folder))
        .routes(routes!(set_permissions))
        .routes(routes!(move_file))
        .routes(routes!(search_files))
        .routes(routes!(find_in_files))
        .routes(routes!(replace_in_files))
}

pub(super) fn confined(guest: &Guest) -> Result<Files> {
    Ok(guest.agent()?.files(Access { user: None, confined: true }))
}

async fn files(control: &Api, caller: &Who, id: &str) -> Result<Files> {
    confined(&control.guest(caller, id).await?)
}

impl ContentEncoding {
    pub(super) fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Utf8 => String::from_utf8_lossy(bytes).into(),
            Self::Base64 => BASE64_STANDARD.encode(bytes),
        }
    }

    pub(super) fn decode(self, content: String) -> Result<Vec<u8>> {
        match self {
            Self::Utf8 => Ok(content.into_bytes()),
            Self::Base64 => (BASE64_STANDARD.decode(content.split_ascii_whitespace().collect::<String>()))
                .map_err(|error| {
                    ApiError::invalid("invalid_content", format!("the content is not base64: {error}"))
                }),
        }
    }
}

fn too_large(path: &str, way: &str) -> ApiError {
    let message = format!("{path} has more than {} MiB: ask for {way} URL", MAX_CONTENT >> 20);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "file_too_large", message)
}

fn parse_mode(mode: &str) -> Result<u32> {
    let bits = u32::from_str_radix(mode, 8).ok().filter(|&bits| bits <= 0o7777 && !mode.starts_with('+'));
    bits.ok_or_else(|| {
        ApiError::invalid("invalid_mode", format!("a mode is octal, like \"755\", not {mode:?}"))
    })
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ReadQuery {
    path: String,
    #[param(inline)]
    encoding: Option<ContentEncoding>,
}

/// A file of up to 5 MiB. A relative path starts at the user's home, here and below.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/files", params(("sandboxId" = String, Path), ReadQuery),
    responses((status = 200, body = Success<FileContent>)))]
async fn read_file(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<ReadQuery>,
) -> Result<Reply<FileContent>> {
    let (entry, mut download) = files(&control, &caller, &id).await?.read(&query.path).await?;
    let mut bytes = Vec::new();
    while let Some(piece) = download.next().await? {
        if entry.size > MAX_CONTENT as u64 || bytes.len() + piece.len() > MAX_CONTENT {
            return Err(too_large(&query.path, "a download"));
        }
        bytes.extend_from_slice(&piece);
    }
    let encoding = query.encoding.unwrap_or_default();
    let (size, content) = (bytes.len() as u64, Some(encoding.encode(&bytes)));
    Ok(reply("file.read", FileContent { success: true, path: entry.path, encoding, size, content }))
}

/// Writes a file of up to 5 MiB, and makes its folders.
#[utoipa::path(put, path = "/sandboxes/{sandboxId}/files", params(("sandboxId" = String, Path)),
    request_body = WriteFileRequest, responses((status = 200, body = Success<FileContent>)))]
async fn write_file(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(request): Body<WriteFileRequest>,
) -> Result<Reply<FileContent>> {
    let encoding = request.encoding.unwrap_or_default();
    let bytes = encoding.decode(request.content)?;
    if bytes.len() > MAX_CONTENT {
        return Err(too_large(&request.path, "an upload"));
    }
    let mut upload = files(&control, &caller, &id).await?.write(&request.path, None).await?;
    upload.write(&bytes).await?;
    let (path, size) = (upload.finish().await?.path, bytes.len() as u64);
    Ok(reply("file.written", FileContent { success: true, path, encoding, size, content: None }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct DeleteQuery {
    path: String,
    /// Deletes a folder that is not empty.
    recursive: Option<bool>,
}

#[utoipa::path(delete, path = "/sandboxes/{sandboxId}/files", params(("sandboxId" = String, Path), DeleteQuery),
    responses((status = 200, body = Success<FileDeleted>)))]
async fn delete_file(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<DeleteQuery>,
) -> Result<Reply<FileDeleted>> {
    let path =
        files(&control, &caller, &id).await?.delete(&query.path, query.recursive == Some(true)).await?;
    Ok(reply("file.deleted", FileDeleted { path }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ListQuery {
    /// The home, by default.
    path: Option<String>,
}

/// One level of a folder.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/files/list", params(("sandboxId" = String, Path), ListQuery),
    responses((status = 200, body = Success<FileList>)))]
async fn list_files(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<ListQuery>,
) -> Result<Reply<FileList>> {
    let listing = files(&control, &caller, &id).await?.list(&query.path.unwrap_or_default()).await?;
    let files = listing.items.into_iter().map(FileEntry::from).collect();
    Ok(reply("file.list", FileList { path: listing.path, files, truncated: listing.truncated }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct PathQuery {
    pub(super) path: String,
}

#[utoipa::path(get, path = "/sandboxes/{sandboxId}/files/info", params(("sandboxId" = String, Path), PathQuery),
    responses((status = 200, body = Success<FileEntry>)))]
async fn file_info(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<PathQuery>,
) -> Result<Reply<FileEntry>> {
    Ok(reply("file.info", files(&control, &caller, &id).await?.stat(&query.path).await?.into()))
}

#[utoipa::path(post, path = "/sandboxes/{sandboxId}/files/folder", params(("sandboxId" = String, Path)),
    request_body = FolderRequest, responses((status = 200, body = Success<FileEntry>)))]
async fn create_folder(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(request): Body<FolderRequest>,
) -> Result<Reply<FileEntry>> {
    let mode = request.mode.as_deref().map(parse_mode).transpose()?;
    let folder = files(&control, &caller, &id).await?.make_folder(&request.path, mode).await?;
    Ok(reply("folder.created", folder.into()))
}

#[utoipa::path(post, path = "/sandboxes/{sandboxId}/files/permissions", params(("sandboxId" = String, Path)),
    request_body = PermissionsRequest, responses((status = 200, body = Success<FileEntry>)))]
async fn set_permissions(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(request): Body<PermissionsRequest>,
) -> Result<Reply<FileEntry>> {
    let mode = parse_mode(&request.mode)?;
    let entry = files(&control, &caller, &id).await?.set_mode(&request.path, mode).await?;
    Ok(reply("file.permissions_set", entry.into()))
}

#[utoipa::path(post, path = "/sandboxes/{sandboxId}/files/move", params(("sandboxId" = String, Path)),
    request_body = MoveFileRequest, responses((status = 200, body = Success<FileMoved>)))]
async fn move_file(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(request): Body<MoveFileRequest>,
) -> Result<Reply<FileMoved>> {
    let guest = control.guest(&caller, &id).await?;
    let path = confined(&guest)?.stat(&request.source).await?.path;
    let moved =
        confined(&guest)?.rename(&request.source, &request.destination, request.overwrite == Some(true));
    Ok(reply("file.moved", FileMoved { path, destination: moved.await?.path }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct SearchQuery {
    /// A glob for the last part of a path.
    pattern: String,
    path: Option<String>,
}

/// Finds files and folders by name.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/files/search", params(("sandboxId" = String, Path), SearchQuery),
    responses((status = 200, body = Success<FoundFiles>)))]
async fn search_files(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<SearchQuery>,
) -> Result<Reply<FoundFiles>> {
    let path = query.path.unwrap_or_default();
    let found = files(&control, &caller, &id).await?.search(&path, &query.pattern).await?;
    Ok(reply("file.search", FoundFiles { files: found.items, truncated: found.truncated }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct FindQuery {
    /// Literal text, unless `regex` is set.
    pattern: String,
    path: Option<String>,
    regex: Option<bool>,
}

/// Finds lines in text files.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/files/find", params(("sandboxId" = String, Path), FindQuery),
    responses((status = 200, body = Success<FoundLines>)))]
async fn find_in_files(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<FindQuery>,
) -> Result<Reply<FoundLines>> {
    let (path, regex) = (query.path.unwrap_or_default(), query.regex == Some(true));
    let found = files(&control, &caller, &id).await?.find(&path, &query.pattern, regex).await?;
    let lines = found.items.into_iter();
    let matches =
        lines.map(|found| FoundLine { file: found.path, line: found.line, content: found.text }).collect();
    Ok(reply("file.find", FoundLines { matches, truncated: found.truncated }))
}

/// Replaces every occurrence of a text. Each file succeeds or fails by itself.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/files/replace", params(("sandboxId" = String, Path)),
    request_body = ReplaceRequest, responses((status = 200, body = Success<Replacements>)))]
async fn replace_in_files(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(request): Body<ReplaceRequest>,
) -> Result<Reply<Replacements>> {
    let ReplaceRequest { paths, pattern, new_value } = request;
    if !(1..=MAX_REPLACED_FILES).contains(&paths.len()) || pattern.is_empty() {
        let message = format!("send 1 to {MAX_REPLACED_FILES} paths, and a pattern that is not empty");
        return Err(ApiError::invalid("invalid_request", message));
    }
    let replaced = files(&control, &caller, &id).await?.replace(paths, &pattern, &new_value).await?;
    let results = replaced.into_iter().map(|replaced| Replacement {
        file: replaced.path,
        success: replaced.outcome.is_ok(),
        replacements: replaced.outcome.as_ref().ok().copied(),
        error: replaced.outcome.err().map(|failure| failure.message),
    });
    Ok(reply("file.replaced", Replacements { results: results.collect() }))
}
