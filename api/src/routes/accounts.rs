//! Accounts and the audit log.

use axum::http::{HeaderMap, StatusCode};
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Body, Path, Query, Who, bad_query, confirmed, paging};
use crate::reply::{Reply, reply};
use crate::wire::data_retention::*;
use crate::wire::teams::*;
use crate::wire::{PageInfo, Success};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(me))
        .routes(routes!(create_account))
        .routes(routes!(suspend_account, remove_account))
        .routes(routes!(get_data_retention, update_data_retention))
        .routes(routes!(audit_log))
}

#[utoipa::path(get, path = "/me", responses((status = 200, body = Success<OneAccount>)))]
async fn me(caller: Who) -> Reply<OneAccount> {
    reply("user.info", OneAccount { user: caller.person().clone() })
}

/// For the operator.
#[utoipa::path(post, path = "/accounts", request_body = AccountRequest, responses((status = 201, body = Success<OneAccount>)))]
async fn create_account(
    control: Api,
    caller: Who,
    Body(request): Body<AccountRequest>,
) -> Result<(StatusCode, Reply<OneAccount>)> {
    let user = control.create_account(&caller, &request.login, request.email.as_deref()).await?;
    Ok((StatusCode::CREATED, reply("account.created", OneAccount { user })))
}

/// For the operator. `account` is an id or a login.
#[utoipa::path(patch, path = "/accounts/{account}", params(("account" = String, Path)), request_body = SuspendRequest,
    responses((status = 200, body = Success<OneAccount>)))]
async fn suspend_account(
    control: Api,
    caller: Who,
    Path(account): Path<String>,
    Body(request): Body<SuspendRequest>,
) -> Result<Reply<OneAccount>> {
    let user = control.suspend_account(&caller, &account, request.suspended).await?;
    Ok(reply("account.updated", OneAccount { user }))
}

/// For the operator. Erases an account with all that it owns.
#[utoipa::path(delete, path = "/accounts/{account}",
    params(("account" = String, Path), ("X-Ascii-Confirm-Delete" = String, Header)),
    responses((status = 200, body = Success<OneAccount>)))]
async fn remove_account(
    control: Api,
    caller: Who,
    Path(account): Path<String>,
    headers: HeaderMap,
) -> Result<Reply<OneAccount>> {
    confirmed(&headers, &account)?;
    Ok(reply("account.deleted", OneAccount { user: control.remove_account(&caller, &account).await? }))
}

/// What the account keeps of its own sandboxes.
#[utoipa::path(get, path = "/account/data-retention", responses((status = 200, body = Success<DataRetention>)))]
async fn get_data_retention(caller: Who) -> Reply<DataRetention> {
    reply("data_retention.info", caller.person().data_policy.into())
}

/// Takes a key that may do everything. Enabling it erases the disks of the account's stopped sandboxes.
#[utoipa::path(patch, path = "/account/data-retention", request_body = DataRetentionRequest,
    responses((status = 200, body = Success<DataRetentionUpdated>)))]
async fn update_data_retention(
    control: Api,
    caller: Who,
    Body(request): Body<DataRetentionRequest>,
) -> Result<Reply<DataRetentionUpdated>> {
    let (policy, queued_sandboxes) = control.set_data_policy(&caller, request.into()).await?;
    let updated = DataRetentionUpdated {
        policy: policy.into(),
        queued_sandboxes,
        accepted_deletion_operations_irreversible: true,
    };
    Ok(reply("data_retention.updated", updated))
}

/// Who did what to the account or organization, newest first. `all` is for the operator.
#[utoipa::path(get, path = "/audit", responses((status = 200, body = Success<AuditLog>)), params(
    ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query), ("sort" = Option<String>, Query),
    ("all" = Option<bool>, Query)))]
async fn audit_log(
    control: Api,
    caller: Who,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<Reply<AuditLog>> {
    let ((paging, rest), mut everyone) = (paging(query)?, false);
    for (name, value) in rest {
        if name != "all" {
            return Err(ApiError::invalid("invalid_query", format!("this list has no filter {name:?}")));
        }
        everyone = value.parse().map_err(|_| bad_query(&name, &value, "true or false"))?;
    }
    let page = control.audit_log(&caller, everyone, &paging).await?;
    Ok(reply(
        "audit.list",
        AuditLog { entries: page.items, page_info: PageInfo::new(page.next, paging.limit) },
    ))
}
