//! API keys.

use axum::http::StatusCode;
use jiff::Timestamp;
use serde::Deserialize;
use slipway_control::teams::{self, ACTIONS, DEFAULT_KEY_DAYS, Lifetime, MAX_KEY_DAYS, PRESETS, Scope};
use slipway_control::units::parse_duration;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Body, Path, Query, Who};
use crate::reply::{Reply, reply};
use crate::wire::Success;
use crate::wire::teams::*;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_keys))
        .routes(routes!(create_key))
        .routes(routes!(rotate_key))
        .routes(routes!(revoke_key))
        .routes(routes!(key_usage))
}

fn catalog() -> KeyCatalog {
    let preset =
        |&(name, actions): &(&str, &str)| (name.to_owned(), actions.split(' ').map(String::from).collect());
    KeyCatalog {
        actions: ACTIONS.iter().map(|&action| action.into()).collect(),
        presets: PRESETS.iter().map(preset).collect(),
        default_ttl: format!("{DEFAULT_KEY_DAYS}d"),
        max_ttl: format!("{MAX_KEY_DAYS}d"),
        scoped_creation_enabled: true,
    }
}

async fn keys(control: &Api, caller: &Who, account: Option<&str>) -> Result<Vec<Key>> {
    Ok(control.keys(caller, account).await?.into_iter().map(Key::from).collect())
}

async fn with_secret(control: &Api, caller: &Who, (key, secret): (teams::Key, String)) -> Result<KeyCreated> {
    Ok(KeyCreated { api_key: key.into(), secret, api_keys: keys(control, caller, None).await? })
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct KeyQuery {
    /// For the operator: whose keys.
    account: Option<String>,
}

/// The keys that have not been revoked. It is empty for a key that may not do everything.
#[utoipa::path(get, path = "/api-keys", params(KeyQuery), responses((status = 200, body = Success<KeyList>)))]
async fn list_keys(control: Api, caller: Who, Query(query): Query<KeyQuery>) -> Result<Reply<KeyList>> {
    let api_keys = keys(&control, &caller, query.account.as_deref()).await?;
    Ok(reply("api_key.list", KeyList { api_keys, catalog: catalog() }))
}

/// Makes a key. Its secret is shown this once.
#[utoipa::path(post, path = "/api-keys/scoped", request_body = KeyRequest, responses((status = 201, body = Success<KeyCreated>)))]
async fn create_key(
    control: Api,
    caller: Who,
    Body(request): Body<KeyRequest>,
) -> Result<(StatusCode, Reply<KeyCreated>)> {
    let actions = match (request.preset, request.actions) {
        (Some(preset), None) => catalog().presets.remove(&preset),
        (None, actions) => actions,
        _ => None,
    };
    let actions = actions.ok_or_else(|| {
        let presets = PRESETS.iter().map(|preset| preset.0).collect::<Vec<_>>().join(", ");
        ApiError::invalid(
            "invalid_scope",
            format!("a key has either actions or one of the presets {presets}"),
        )
    })?;
    let lifetime = match request.ttl.as_deref() {
        None => Lifetime::Default,
        Some("never") => Lifetime::Endless,
        Some(ttl) => Lifetime::For(parse_duration(ttl).map_err(|why| ApiError::invalid("invalid_ttl", why))?),
    };
    let (name, scope) = (
        request.name.as_deref().unwrap_or("token"),
        Scope { actions, sandboxes: request.sandbox_ids, environments: request.environment_ids },
    );
    let made = control.create_key(&caller, request.account.as_deref(), name, scope, lifetime).await?;
    Ok((StatusCode::CREATED, reply("api_key.created", with_secret(&control, &caller, made).await?)))
}

/// Replaces a key's secret at once, and keeps its scope and its expiry.
#[utoipa::path(post, path = "/api-keys/{apiKeyId}/rotate", params(("apiKeyId" = String, Path)),
    responses((status = 200, body = Success<KeyCreated>)))]
async fn rotate_key(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<KeyCreated>> {
    Ok(reply(
        "api_key.rotated",
        with_secret(&control, &caller, control.rotate_key(&caller, &id).await?).await?,
    ))
}

/// Ends a key at once, with the streams that it has open.
#[utoipa::path(delete, path = "/api-keys/{apiKeyId}", params(("apiKeyId" = String, Path)),
    responses((status = 200, body = Success<KeyList>)))]
async fn revoke_key(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<KeyList>> {
    control.revoke_key(&caller, &id).await?;
    Ok(reply(
        "api_key.revoked",
        KeyList { api_keys: keys(&control, &caller, None).await?, catalog: catalog() },
    ))
}

/// Boat's client takes no null here, so `sandboxId` is empty and a key that was never used has 1970 as `lastUsedAt`.
#[utoipa::path(get, path = "/api-keys/{apiKeyId}/usage", params(("apiKeyId" = String, Path)),
    responses((status = 200, body = Success<KeyUsage>)))]
async fn key_usage(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<KeyUsage>> {
    let (key, made) = control.key_usage(&caller, &id).await?;
    let last_used_at = key.last_used_at.or(Some(Timestamp::UNIX_EPOCH));
    let resource = |slipway_control::Sandbox { id, name, state, created_at, .. }| CreatedResource {
        kind: "sandbox".into(),
        id,
        name,
        state,
        created_at,
    };
    let key = Key { sandbox_id: Some(String::new()), last_used_at, ..key.into() };
    Ok(reply("api_key.usage", KeyUsage { key, created_resources: made.into_iter().map(resource).collect() }))
}
