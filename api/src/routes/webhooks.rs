//! Webhooks.

use axum::http::StatusCode;
use slipway_control::teams::WebhookChange;
use utoipa_axum::routes;

use super::Routes;
use crate::error::Result;
use crate::extract::{Api, Body, Path, Who};
use crate::reply::{Reply, reply};
use crate::wire::Success;
use crate::wire::teams::*;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_webhooks, create_webhook))
        .routes(routes!(get_webhook, update_webhook, delete_webhook))
        .routes(routes!(rotate_webhook))
}

#[utoipa::path(get, path = "/webhooks", responses((status = 200, body = Success<WebhookList>)))]
async fn list_webhooks(control: Api, caller: Who) -> Result<Reply<WebhookList>> {
    Ok(reply("webhook.list", WebhookList { webhooks: control.webhooks(&caller).await? }))
}

/// It hears of the sandboxes that the account creates. Its secret is shown this once.
#[utoipa::path(post, path = "/webhooks", request_body = WebhookRequest, responses((status = 201, body = Success<WebhookSecret>)))]
async fn create_webhook(
    control: Api,
    caller: Who,
    Body(request): Body<WebhookRequest>,
) -> Result<(StatusCode, Reply<WebhookSecret>)> {
    let (webhook, secret) =
        control.create_webhook(&caller, request.name, request.url, request.events).await?;
    Ok((StatusCode::CREATED, reply("webhook.created", WebhookSecret { webhook, secret })))
}

#[utoipa::path(get, path = "/webhooks/{webhookId}", params(("webhookId" = String, Path)),
    responses((status = 200, body = Success<OneWebhook>)))]
async fn get_webhook(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<OneWebhook>> {
    Ok(reply("webhook.info", OneWebhook { webhook: control.webhook(&caller, &id).await? }))
}

#[utoipa::path(patch, path = "/webhooks/{webhookId}", params(("webhookId" = String, Path)),
    request_body = WebhookUpdateRequest, responses((status = 200, body = Success<OneWebhook>)))]
async fn update_webhook(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(WebhookUpdateRequest { name, url, events }): Body<WebhookUpdateRequest>,
) -> Result<Reply<OneWebhook>> {
    let webhook = control.update_webhook(&caller, &id, WebhookChange { name, url, events }).await?;
    Ok(reply("webhook.updated", OneWebhook { webhook }))
}

/// Drops what is queued for it too.
#[utoipa::path(delete, path = "/webhooks/{webhookId}", params(("webhookId" = String, Path)),
    responses((status = 200, body = Success<OneId>)))]
async fn delete_webhook(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<OneId>> {
    control.delete_webhook(&caller, &id).await?;
    Ok(reply("webhook.deleted", OneId { id }))
}

#[utoipa::path(post, path = "/webhooks/{webhookId}/rotate", params(("webhookId" = String, Path)),
    responses((status = 200, body = Success<WebhookSecret>)))]
async fn rotate_webhook(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<WebhookSecret>> {
    let (webhook, secret) = control.rotate_webhook(&caller, &id).await?;
    Ok(reply("webhook.secret_rotated", WebhookSecret { webhook, secret }))
}
