//! Reads bodies, queries and paths, and refuses bad ones in the error envelope.

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use serde::de::DeserializeOwned;
use slipway_control::Paging;
use slipway_control::units::format_size;

use crate::error::{ApiError, Result};
use crate::wire::CONFIRM_HEADER;

/// Holds 5 MiB of file or of standard input, however JSON has to escape it.
pub(crate) const MAX_BODY: usize = 32 << 20;
const DEFAULT_PAGE: u32 = 50;
const MAX_PAGE: u32 = 200;

pub(crate) type Api = axum::extract::State<std::sync::Arc<slipway_control::Control>>;
pub(crate) type Who = axum::Extension<slipway_control::Caller>;

/// A JSON body. An empty one is `{}`, which is how Boat's clients send a request without fields.
/// A route that takes no token sets a small `MOST`.
pub(crate) struct Body<T, const MOST: usize = MAX_BODY>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync, const MOST: usize> FromRequest<S> for Body<T, MOST> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let bytes = whole(request.into_body(), MOST).await?;
        let parsed = axum::Json::from_bytes(if bytes.is_empty() { b"{}" } else { &bytes });
        parsed
            .map(|json| Self(json.0))
            .map_err(|refusal| ApiError::invalid("invalid_json", refusal.body_text()))
    }
}

pub(crate) async fn whole(body: axum::body::Body, most: usize) -> Result<Bytes> {
    axum::body::to_bytes(body, most).await.map_err(|error| {
        let most = format_size(most as u64);
        let message = format!("the body could not be read (it may have at most {most}): {error}");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
    })
}

pub(crate) struct Query<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let parsed = axum::extract::Query::try_from_uri(&parts.uri);
        parsed
            .map(|query| Self(query.0))
            .map_err(|refusal| ApiError::invalid("invalid_query", refusal.body_text()))
    }
}

pub(crate) struct Path<T>(pub(crate) T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let parsed = axum::extract::Path::from_request_parts(parts, state).await;
        parsed
            .map(|path| Self(path.0))
            .map_err(|refusal| ApiError::new(StatusCode::NOT_FOUND, "not_found", refusal.body_text()))
    }
}

/// Splits `limit`, `cursor` and `sort` from the rest of a list's query.
pub(crate) fn paging(query: Vec<(String, String)>) -> Result<(Paging, Vec<(String, String)>)> {
    let (mut paging, mut rest) =
        (Paging { limit: DEFAULT_PAGE, cursor: None, oldest_first: false }, Vec::new());
    for (name, value) in query {
        match name.as_str() {
            "limit" => {
                let limit = value.parse().ok().filter(|limit| (1..=MAX_PAGE).contains(limit));
                paging.limit = limit.ok_or_else(|| bad_query(&name, &value, &format!("1 to {MAX_PAGE}")))?;
            }
            "cursor" => paging.cursor = Some(value),
            "sort" if value == "asc" || value == "desc" => paging.oldest_first = value == "asc",
            "sort" => return Err(bad_query(&name, &value, "asc or desc")),
            _ => rest.push((name, value)),
        }
    }
    Ok((paging, rest))
}

pub(crate) fn bad_query(name: &str, value: &str, wanted: &str) -> ApiError {
    ApiError::invalid("invalid_query", format!("{name} is {wanted}, not {value:?}"))
}

/// A number in a query that runs from 1.
pub(crate) fn within(name: &str, value: u64, most: u64) -> Result<u64> {
    match (1..=most).contains(&value) {
        true => Ok(value),
        false => Err(bad_query(name, &value.to_string(), &format!("1 to {most}"))),
    }
}

/// A delete repeats what it deletes in a header.
pub(crate) fn confirmed(headers: &HeaderMap, id: &str) -> Result<()> {
    if headers.get(CONFIRM_HEADER).is_some_and(|value| value.as_bytes() == id.as_bytes()) {
        return Ok(());
    }
    let message = format!("to delete {id}, send it in the header {CONFIRM_HEADER} too");
    Err(ApiError::new(StatusCode::CONFLICT, "delete_confirmation_required", message))
}
