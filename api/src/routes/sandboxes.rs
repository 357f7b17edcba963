//! Reading and updating sandboxes.

use axum::http::header;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde::de::value::{Error as ValueError, StrDeserializer};
use slipway_control::Filter;
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Body, Path, Query, Who, bad_query, paging};
use crate::reply::{Reply, reply};
use crate::wire::*;

const MAX_CONDITIONS: usize = 64;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(list)).routes(routes!(get, update)).routes(routes!(console))
}

#[utoipa::path(get, path = "/sandboxes", responses((status = 200, body = Success<SandboxList>)), params(
    ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query), ("sort" = Option<String>, Query),
    ("state" = Option<String>, Query), ("name" = Option<String>, Query), ("namePrefix" = Option<String>, Query),
    ("label" = Option<Vec<String>>, Query), ("stoppedBefore" = Option<String>, Query),
    ("dataExpired" = Option<bool>, Query), ("include" = Option<String>, Query)))]
async fn list(
    control: Api,
    caller: Who,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<Reply<SandboxList>> {
    let (paging, query) = paging(query)?;
    let (include, query): (Vec<_>, Vec<_>) = query.into_iter().partition(|(name, _)| name == "include");
    let page = control.list(&caller, &filter(query)?, &paging).await?;
    let sandboxes = page.items.into_iter().map(|sandbox| live(&control, sandbox)).collect();
    let mut list =
        SandboxList { sandboxes, page_info: PageInfo::new(page.next, paging.limit), deleted_cost: None };
    for word in
        include.iter().flat_map(|(_, words)| words.split(',')).collect::<std::collections::BTreeSet<_>>()
    {
        super::wallets::include(&control, &caller, word, &mut list).await?;
    }
    Ok(reply("sandbox.list", list))
}

/// With what its open disk says, beside what its record does.
fn live(control: &Api, sandbox: slipway_control::Sandbox) -> Sandbox {
    let safety = control.safety(&sandbox);
    let kernel_outdated = control.has_old_kernel(&sandbox);
    Sandbox {
        kernel_outdated,
        stored_up_to: safety.stored_up_to,
        save_error: safety.problem,
        ..sandbox.into()
    }
}

fn filter(query: Vec<(String, String)>) -> Result<Filter> {
    let mut filter = Filter::default();
    for (name, value) in query {
        match name.as_str() {
            "state" => {
                for word in value.split(',') {
                    let state = match word {
                        // No listed sandbox is ever in one of these.
                        "init" | "provisioned" | "running" | "cancelled" => Ok(State::Deleted),
                        word => State::deserialize(StrDeserializer::<ValueError>::new(word)),
                    };
                    filter.states.push(state.map_err(|_| bad_query(&name, word, "a sandbox's state"))?);
                }
            }
            "name" => filter.name = Some(value),
            "namePrefix" => filter.name_prefix = Some(value),
            "label" => {
                let (key, wanted) =
                    value.split_once('=').ok_or_else(|| bad_query(&name, &value, "KEY=VALUE"))?;
                filter.labels.push((key.into(), wanted.into()));
            }
            "dataExpired" => {
                filter.data_expired =
                    Some(value.parse().map_err(|_| bad_query(&name, &value, "true or false"))?);
            }
            "stoppedBefore" => {
                filter.stopped_before =
                    Some(value.parse().map_err(|_| bad_query(&name, &value, "an ISO 8601 time"))?);
            }
            _ => return Err(ApiError::invalid("invalid_query", format!("this list has no filter {name:?}"))),
        }
    }
    if filter.states.len() + filter.labels.len() > MAX_CONDITIONS {
        return Err(ApiError::invalid(
            "invalid_query",
            format!("a list takes at most {MAX_CONDITIONS} states and labels"),
        ));
    }
    Ok(filter)
}

/// `sandboxId` is an id or a name, here and in every other route.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}", params(("sandboxId" = String, Path)),
    responses((status = 200, body = Success<OneSandbox>)))]
async fn get(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<OneSandbox>> {
    Ok(reply("sandbox.info", OneSandbox { sandbox: live(&control, control.find(&caller, &id).await?) }))
}

/// A new `ttlSeconds` counts from now.
#[utoipa::path(patch, path = "/sandboxes/{sandboxId}", params(("sandboxId" = String, Path)),
    request_body = UpdateRequest, responses((status = 200, body = Success<OneSandbox>)))]
async fn update(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(request): Body<UpdateRequest>,
) -> Result<Reply<OneSandbox>> {
    let UpdateRequest { name, labels, subdomain, ttl_seconds } = request;
    let labels = labels.map(Option::unwrap_or_default);
    let update = slipway_control::Update { name, labels, subdomain, ttl: ttl_seconds.map(Into::into) };
    Ok(reply("sandbox.updated", OneSandbox { sandbox: control.update(&caller, &id, update).await?.into() }))
}

/// The end of what the present or last machine wrote to its serial console.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/console", params(("sandboxId" = String, Path)),
    responses((status = 200, content_type = "application/octet-stream")))]
async fn console(control: Api, caller: Who, Path(id): Path<String>) -> Result<impl IntoResponse> {
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], control.console(&caller, &id).await?))
}
