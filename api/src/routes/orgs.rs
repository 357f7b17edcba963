//! Organizations, their members, and sharing a sandbox with them. `org` is an id or a name.

use axum::http::{HeaderMap, StatusCode};
use slipway_control::Caller;
use utoipa_axum::routes;

use super::Routes;
use crate::error::Result;
use crate::extract::{Api, Body, Path, Who, confirmed};
use crate::reply::{Reply, reply};
use crate::wire::Success;
use crate::wire::teams::*;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_orgs, create_org))
        .routes(routes!(set_active_org))
        .routes(routes!(update_org, remove_org))
        .routes(routes!(list_members))
        .routes(routes!(set_member, remove_member))
        .routes(routes!(share_sandbox))
        .routes(routes!(unshare_sandbox))
}

/// The account itself, then its organizations.
fn wallets(caller: &Caller, active: Option<&str>) -> Vec<Org> {
    let person = caller.person();
    let mut all = vec![Org {
        id: person.id.clone(),
        name: "personal".into(),
        kind: OwnerKind::Personal,
        role: Role::Owner,
        member_count: 1,
        active: false,
        new_sandboxes_private: true,
    }];
    all.extend(caller.orgs().iter().map(|org| Org {
        id: org.id.clone(),
        name: org.name.clone(),
        kind: OwnerKind::Org,
        role: org.role,
        member_count: org.members,
        active: false,
        new_sandboxes_private: org.new_sandboxes_private,
    }));
    let chosen = all.iter().position(|org| Some(org.id.as_str()) == active);
    all[chosen.unwrap_or(0)].active = true;
    all
}

#[utoipa::path(get, path = "/orgs", responses((status = 200, body = Success<OrgList>)))]
async fn list_orgs(caller: Who) -> Reply<OrgList> {
    let active = caller.person().active_owner.as_deref();
    reply("org.list", OrgList { active_wallet_chosen: active.is_some(), orgs: wallets(&caller, active) })
}

/// For the operator.
#[utoipa::path(post, path = "/orgs", request_body = OrgRequest, responses((status = 201, body = Success<OneId>)))]
async fn create_org(
    control: Api,
    caller: Who,
    Body(request): Body<OrgRequest>,
) -> Result<(StatusCode, Reply<OneId>)> {
    let id = control.create_org(&caller, &request.name, request.owner.as_deref()).await?;
    Ok((StatusCode::CREATED, reply("org.created", OneId { id })))
}

/// Chooses the wallet that the account's requests act for when they name none.
#[utoipa::path(patch, path = "/orgs/active", request_body = ActiveOrgRequest, responses((status = 200, body = Success<ActiveOrg>)))]
async fn set_active_org(
    control: Api,
    caller: Who,
    Body(request): Body<ActiveOrgRequest>,
) -> Result<Reply<ActiveOrg>> {
    let caller = caller.within(request.org.as_deref().unwrap_or("personal"))?;
    control.set_active_owner(&caller).await?;
    let active = wallets(&caller, Some(&caller.account)).into_iter().find(|org| org.active);
    Ok(reply("org.active_updated", ActiveOrg { active: active.expect("one is always active") }))
}

/// For an owner.
#[utoipa::path(patch, path = "/orgs/{org}", params(("org" = String, Path)), request_body = OrgUpdateRequest,
    responses((status = 200, body = Success<OrgUpdated>)))]
async fn update_org(
    control: Api,
    caller: Who,
    Path(org): Path<String>,
    Body(request): Body<OrgUpdateRequest>,
) -> Result<Reply<OrgUpdated>> {
    let (name, new_sandboxes_private) =
        control.update_org(&caller, &org, request.name.as_deref(), request.new_sandboxes_private).await?;
    Ok(reply("org.updated", OrgUpdated { success: true, name, new_sandboxes_private }))
}

/// For the operator. Erases an organization with all that it owns.
#[utoipa::path(delete, path = "/orgs/{org}", params(("org" = String, Path), ("X-Ascii-Confirm-Delete" = String, Header)),
    responses((status = 200, body = Success<OneId>)))]
async fn remove_org(
    control: Api,
    caller: Who,
    Path(org): Path<String>,
    headers: HeaderMap,
) -> Result<Reply<OneId>> {
    confirmed(&headers, &org)?;
    Ok(reply("org.deleted", OneId { id: control.remove_org(&caller, &org).await? }))
}

#[utoipa::path(get, path = "/orgs/{org}/members", params(("org" = String, Path)), responses((status = 200, body = Success<MemberList>)))]
async fn list_members(control: Api, caller: Who, Path(org): Path<String>) -> Result<Reply<MemberList>> {
    Ok(reply("org.members", MemberList { members: control.members(&caller, &org).await? }))
}

/// For an owner. Adds a member, and so a seat, or changes their role.
#[utoipa::path(put, path = "/orgs/{org}/members/{account}", params(("org" = String, Path), ("account" = String, Path)),
    request_body = MemberRequest, responses((status = 200, body = Success<MemberList>)))]
async fn set_member(
    control: Api,
    caller: Who,
    Path((org, account)): Path<(String, String)>,
    Body(request): Body<MemberRequest>,
) -> Result<Reply<MemberList>> {
    let members = control.set_member(&caller, &org, &account, request.role.or(Some(Role::Member))).await?;
    Ok(reply("org.members", MemberList { members }))
}

/// For an owner, or a member who leaves. What they created stays with the organization.
#[utoipa::path(delete, path = "/orgs/{org}/members/{account}", params(("org" = String, Path), ("account" = String, Path)),
    responses((status = 200, body = Success<MemberList>)))]
async fn remove_member(
    control: Api,
    caller: Who,
    Path((org, account)): Path<(String, String)>,
) -> Result<Reply<MemberList>> {
    Ok(reply("org.members", MemberList { members: control.set_member(&caller, &org, &account, None).await? }))
}

/// Lets every member use it as it is, with its files and variables.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/share", params(("sandboxId" = String, Path)),
    responses((status = 200, body = Success<Reshared>)))]
async fn share_sandbox(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<Reshared>> {
    let sandbox = control.set_private(&caller, &id, false).await?.into();
    Ok(reply("sandbox.shared", Reshared { sandbox, restart_required: false }))
}

/// Other members can then only see it and stop it.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/unshare", params(("sandboxId" = String, Path)),
    responses((status = 200, body = Success<Reshared>)))]
async fn unshare_sandbox(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<Reshared>> {
    let sandbox = control.set_private(&caller, &id, true).await?.into();
    Ok(reply("sandbox.unshared", Reshared { sandbox, restart_required: false }))
}
