//! Named snapshots, under both of Boat's paths for them, and share codes.

use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::error::Result;
use crate::extract::{Api, Body, Path, Query, Who};
use crate::reply::{Reply, reply};
use crate::wire::*;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(save_saved_snapshot, list_saved_snapshots))
        .routes(routes!(get_saved_snapshot, delete_saved_snapshot))
        .routes(routes!(save_named_snapshot, list_named_snapshots))
        .routes(routes!(get_named_snapshot, delete_named_snapshot))
        .routes(routes!(create_snapshot_share, list_snapshot_shares))
        .routes(routes!(revoke_snapshot_share))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct NamedQuery {
    name: Option<String>,
    name_prefix: Option<String>,
}

type Saving = Result<(StatusCode, Reply<SavingNamed>)>;

/// Saves a sandbox's disk as it is now under a name. A name in use is swapped once the new disk is whole.
#[utoipa::path(post, path = "/saved-snapshots", request_body = SaveRequest,
    responses((status = 202, body = Success<SavingNamed>)))]
async fn save_saved_snapshot(control: Api, caller: Who, Body(request): Body<SaveRequest>) -> Saving {
    let SaveRequest { sandbox_id, name, labels, inherit_env, live, wait } = request;
    let (labels, inherit_env) = (labels.unwrap_or_default(), inherit_env.unwrap_or(true));
    let request = slipway_control::SaveRequest { name, labels, inherit_env, live: live == Some(true) };
    let (mut named, save) = control.save_named(&caller, &sandbox_id, request).await?;
    if wait == Some(true) {
        named = save.await.map_err(slipway_control::Error::from)??;
    }
    let snapshot = Named::from(named);
    Ok((
        StatusCode::ACCEPTED,
        reply("snapshot.saved.saving", SavingNamed { status: snapshot.status, snapshot }),
    ))
}

#[utoipa::path(get, path = "/saved-snapshots", params(NamedQuery), responses((status = 200, body = Success<NamedList>)))]
async fn list_saved_snapshots(
    control: Api,
    caller: Who,
    Query(query): Query<NamedQuery>,
) -> Result<Reply<NamedList>> {
    let wanted = |named: &Named| {
        query.name.as_ref().is_none_or(|name| *name == named.name)
            && named.name.starts_with(query.name_prefix.as_deref().unwrap_or_default())
    };
    let snapshots = control.all_named(&caller).await?.into_iter().map(Named::from).filter(wanted).collect();
    Ok(reply("snapshot.saved.list", NamedList { snapshots }))
}

#[utoipa::path(get, path = "/saved-snapshots/{name}", params(("name" = String, Path)),
    responses((status = 200, body = Success<OneNamed>)))]
async fn get_saved_snapshot(control: Api, caller: Who, Path(name): Path<String>) -> Result<Reply<OneNamed>> {
    Ok(reply("snapshot.saved.info", OneNamed { snapshot: control.named(&caller, &name).await?.into() }))
}

/// Removes a name and its share codes. Sandboxes that started from it are not touched.
#[utoipa::path(delete, path = "/saved-snapshots/{name}", params(("name" = String, Path)),
    responses((status = 200, body = Success<RemovedNamed>)))]
async fn delete_saved_snapshot(
    control: Api,
    caller: Who,
    Path(name): Path<String>,
) -> Result<Reply<RemovedNamed>> {
    control.remove_named(&caller, &name).await?;
    Ok(reply("snapshot.saved.deleted", RemovedNamed { name, status: "deleted".into() }))
}

/// The same reply as the older path gives it.
fn as_named<T>(mut reply: Reply<T>) -> Reply<T> {
    reply.kind = reply.kind.replace(".saved.", ".named.");
    reply
}

/// The same as `/saved-snapshots`, like the three below.
#[utoipa::path(post, path = "/named-snapshots", request_body = SaveRequest,
    responses((status = 202, body = Success<SavingNamed>)))]
async fn save_named_snapshot(control: Api, caller: Who, request: Body<SaveRequest>) -> Saving {
    save_saved_snapshot(control, caller, request).await.map(|(status, reply)| (status, as_named(reply)))
}

#[utoipa::path(get, path = "/named-snapshots", params(NamedQuery), responses((status = 200, body = Success<NamedList>)))]
async fn list_named_snapshots(
    control: Api,
    caller: Who,
    query: Query<NamedQuery>,
) -> Result<Reply<NamedList>> {
    list_saved_snapshots(control, caller, query).await.map(as_named)
}

#[utoipa::path(get, path = "/named-snapshots/{name}", params(("name" = String, Path)),
    responses((status = 200, body = Success<OneNamed>)))]
async fn get_named_snapshot(control: Api, caller: Who, name: Path<String>) -> Result<Reply<OneNamed>> {
    get_saved_snapshot(control, caller, name).await.map(as_named)
}

#[utoipa::path(delete, path = "/named-snapshots/{name}", params(("name" = String, Path)),
    responses((status = 200, body = Success<RemovedNamed>)))]
async fn delete_named_snapshot(control: Api, caller: Who, name: Path<String>) -> Result<Reply<RemovedNamed>> {
    delete_saved_snapshot(control, caller, name).await.map(as_named)
}

/// Makes a code that any account can give as `from`. It leads to whatever the name holds at the time.
#[utoipa::path(post, path = "/saved-snapshots/{name}/shares", params(("name" = String, Path)),
    responses((status = 201, body = Success<NewSnapshotShare>)))]
async fn create_snapshot_share(
    control: Api,
    caller: Who,
    Path(name): Path<String>,
) -> Result<(StatusCode, Reply<NewSnapshotShare>)> {
    let (share, share_code) = control.share_named(&caller, &name).await?;
    Ok((
        StatusCode::CREATED,
        reply("snapshot.share.created", NewSnapshotShare { name, share_code, share: share.into() }),
    ))
}

#[utoipa::path(get, path = "/saved-snapshots/{name}/shares", params(("name" = String, Path)),
    responses((status = 200, body = Success<SnapshotShares>)))]
async fn list_snapshot_shares(
    control: Api,
    caller: Who,
    Path(name): Path<String>,
) -> Result<Reply<SnapshotShares>> {
    let shares = control.shares(&caller, &name).await?.into_iter().map(SnapshotShare::from).collect();
    Ok(reply("snapshot.share.list", SnapshotShares { name, shares }))
}

#[utoipa::path(delete, path = "/saved-snapshots/{name}/shares/{shareId}",
    params(("name" = String, Path), ("shareId" = String, Path)), responses((status = 200, body = Success<OneSnapshotShare>)))]
async fn revoke_snapshot_share(
    control: Api,
    caller: Who,
    Path((name, share)): Path<(String, String)>,
) -> Result<Reply<OneSnapshotShare>> {
    let share = control.revoke_share(&caller, &name, &share).await?.into();
    Ok(reply("snapshot.share.revoked", OneSnapshotShare { name, share }))
}
