//! Create, fork, resume, stop and delete, which answer at once, and `wait`, which answers when they are done.

use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use serde::Deserialize;
use slipway_control::{Caller, Idempotency, Launch, NewSandbox, SizeRequest, Step};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::BASE_PATH;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Body, Path, Query, Who, confirmed};
use crate::reply::{Reply, lines, reply};
use crate::wire::*;

const MAX_COUNT: u32 = 1000;

type Accepted<T> = Result<(StatusCode, Reply<T>)>;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create))
        .routes(routes!(fork))
        .routes(routes!(resume))
        .routes(routes!(stop))
        .routes(routes!(pause))
        .routes(routes!(recover))
        .routes(routes!(get_stop))
        .routes(routes!(delete))
        .routes(routes!(get_deletion))
        .routes(routes!(wait))
}

/// Refuses the first of these fields that is set.
fn refuse(fields: &[(&str, bool)], why: &str) -> Result<()> {
    match fields.iter().find(|(_, set)| *set) {
        Some((field, _)) => Err(ApiError::invalid("unsupported_field", format!("{field} {why}"))),
        None => Ok(()),
    }
}

impl StartRequest {
    fn launch(&self, caller: &Caller) -> Result<Launch> {
        refuse(&[("a count above 1", self.count.is_some_and(|count| count != 1))], "needs from or live")?;
        Ok(Launch {
            size: SizeRequest {
                sandbox_type: self.sandbox_type,
                vcpus: self.vcpu,
                memory_mib: self.memory_mib,
                disk_gib: self.disk_gib,
            },
            ttl: self.ttl_seconds.map(Into::into),
            env: self.env.clone(),
            no_env: self.no_env.unwrap_or(false),
            keep_files: self.keep_files.unwrap_or(false),
            environment: self.environment.clone(),
            only_environments: caller.scope().only_environments(),
            network: self.network.as_ref().map(NetworkRequest::change).transpose()?,
        })
    }

    /// The caller, acting for whoever is to own what this creates.
    fn creator(&self, caller: &Caller) -> Result<Caller> {
        let named = self.org.as_ref().or(self.team_id.as_ref());
        let caller = named.map_or_else(|| Ok(caller.clone()), |org| caller.within(org))?;
        Ok(caller.creating(self.visibility.map(|visibility| visibility == teams::Visibility::Private))?)
    }

    fn copies(&self, caller: &Caller) -> Result<Vec<NewSandbox>> {
        let count = self.count.unwrap_or(1);
        if !(1..=MAX_COUNT).contains(&count) {
            return Err(ApiError::invalid(
                "invalid_count",
                format!("count is 1 to {MAX_COUNT}, not {count}"),
            ));
        }
        (1..=count).map(|number| self.one_of(number, count).new_sandbox(caller)).collect()
    }

    fn new_sandbox(&self, caller: &Caller) -> Result<NewSandbox> {
        let [snapshots, monitoring] = caller.keeps(self.snapshots, self.monitoring)?;
        Ok(NewSandbox {
            launch: self.launch(caller)?,
            name: self.name.clone(),
            unique_name: self.unique_name.unwrap_or(false),
            at: self.at.clone(),
            given: self.given()?,
            from: self.from.clone(),
            labels: self.labels.clone().unwrap_or_default(),
            hosted: self.hosted_ports.iter().flatten().cloned().map(Into::into).collect(),
            monitoring,
            ephemeral: snapshots == Some(false),
            idempotency: None,
        })
    }

    /// `source` is the sandbox that it forks.
    fn key(&self, caller: &Caller, headers: &HeaderMap, source: Option<&str>) -> Result<Option<Idempotency>> {
        let Some(key) = headers.get("idempotency-key") else { return Ok(None) };
        let request = serde_json::to_vec(&(source, self)).expect("wire types have string keys");
        Ok(Some(Idempotency::new(caller, key.as_bytes(), &request)?))
    }
}

/// Starts a new sandbox from an image, a named snapshot or a share code.
#[utoipa::path(post, path = "/sandboxes", params(("Idempotency-Key" = Option<String>, Header)),
    request_body = StartRequest, responses((status = 202, body = Success<Created>)))]
async fn create(
    control: Api,
    caller: Who,
    headers: HeaderMap,
    Body(request): Body<StartRequest>,
) -> Accepted<Created> {
    refuse(&[("at", request.at.is_some()), ("live", request.live.is_some())], "can be set only on a fork")?;
    let caller = request.creator(&caller)?;
    refuse(&[("image", request.image.is_some() && request.from.is_some())], "cannot be set with from")?;
    let wanted = match request.count.unwrap_or(1) {
        2.. if request.from.is_none() => {
            return Err(ApiError::invalid("count_requires_from", "a count above 1 needs from"));
        }
        2.. if request.fail_fast == Some(true) => {
            return Err(ApiError::invalid(
                "count_with_fail_fast",
                "a count above 1 cannot be set with failFast",
            ));
        }
        2.. if request.hosted_ports.as_ref().is_some_and(|ports| !ports.is_empty()) => {
            return Err(ApiError::invalid(
                "count_with_hosted_ports",
                "a count above 1 cannot be set with hostedPorts",
            ));
        }
        _ => request.copies(&caller)?,
    };
    let make = |mut wanted: Vec<NewSandbox>| {
        let (control, caller, image) = (&control, &caller, request.image.as_deref());
        async move {
            match wanted.len() {
                1 => Ok(vec![control.create(caller, image, wanted.remove(0)).await?]),
                _ => control.create_many(caller, wanted).await,
            }
        }
    };
    let made = control.once(&caller, request.key(&caller, &headers, None)?, wanted, make).await?;
    let ports =
        request.hosted_ports.iter().flatten().filter(|asked| made[0].hosted.contains_key(&asked.port));
    let hosted_ports = ports.map(|asked| super::network::hosted(&control, &made[0], asked.port)).collect();
    let made: Vec<Sandbox> = made.into_iter().map(Sandbox::from).collect();
    let sandbox = made[0].clone();
    let sandboxes = Some(made).filter(|made| made.len() > 1);
    // A request that is sent again may find its sandbox in any state, and clients know only these two.
    let status = if sandbox.state.is_starting() { State::Provisioning } else { State::Ready };
    let created = Created { status, ttl_seconds: sandbox.ttl_seconds, sandbox, hosted_ports, sandboxes };
    Ok((StatusCode::ACCEPTED, reply("sandbox.created", created)))
}

/// Starts a new sandbox from a copy of this one's disk as it is now.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/fork",
    params(("sandboxId" = String, Path), ("Idempotency-Key" = Option<String>, Header)),
    request_body = StartRequest, responses((status = 202, body = Success<Forked>)))]
async fn fork(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    headers: HeaderMap,
    Body(request): Body<StartRequest>,
) -> Accepted<Forked> {
    refuse(
        &[("image", request.image.is_some()), ("from", request.from.is_some())],
        "cannot be set on a fork",
    )?;
    refuse(&[("org", request.org.is_some() || request.team_id.is_some())], "cannot be set on a fork")?;
    let caller = request.creator(&caller)?;
    let live = request.live == Some(true);
    let wanted = if live { request.copies(&caller)? } else { vec![request.new_sandbox(&caller)?] };
    let make = |mut wanted: Vec<NewSandbox>| {
        let (control, caller, id) = (&control, &caller, &id);
        async move {
            match live {
                true => control.fork_live(caller, id, wanted).await,
                false => Ok(vec![control.fork(caller, id, wanted.remove(0)).await?]),
            }
        }
    };
    let copies = control.once(&caller, request.key(&caller, &headers, Some(&id))?, wanted, make).await?;
    let forked =
        Forked { action: copies[0].clone().into(), sandboxes: copies.into_iter().map(Into::into).collect() };
    Ok((StatusCode::ACCEPTED, reply("sandbox.forking", forked)))
}

/// Saves the memory with the disk, and ends the machine. A resume carries on with the processes alive.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/pause", params(("sandboxId" = String, Path)),
    responses((status = 202, body = Success<Action>)))]
async fn pause(control: Api, caller: Who, Path(id): Path<String>) -> Accepted<Action> {
    Ok((StatusCode::ACCEPTED, reply("sandbox.pausing", control.pause(&caller, &id).await?.into())))
}

/// Starts a stopped or lost sandbox again, or calls off its stop.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/resume", params(("sandboxId" = String, Path)),
    request_body = StartRequest, responses((status = 202, body = Success<Action>)))]
async fn resume(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(request): Body<StartRequest>,
) -> Accepted<Action> {
    let fixed = [
        ("image", request.image.is_some()),
        ("from", request.from.is_some()),
        ("name", request.name.is_some()),
        ("uniqueName", request.unique_name == Some(true)),
        ("at", request.at.is_some()),
        ("live", request.live.is_some()),
        ("org", request.org.is_some() || request.team_id.is_some()),
        ("visibility", request.visibility.is_some()),
        ("labels", request.labels.is_some()),
        ("monitoring", request.monitoring.is_some()),
        ("snapshots", request.snapshots.is_some()),
        ("setupScript", request.setup_script.is_some()),
        ("files", request.files.is_some()),
        ("hostedPorts", request.hosted_ports.is_some()),
    ];
    refuse(&fixed, "cannot be set on a resume")?;
    let sandbox = control.resume(&caller, &id, request.launch(&caller)?).await?;
    Ok((StatusCode::ACCEPTED, reply("sandbox.resuming", sandbox.into())))
}

/// Replaces a machine that has stopped answering, or was lost. The disk keeps every write that it had flushed.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/recover", params(("sandboxId" = String, Path)),
    responses((status = 200, body = Success<Recovering>)))]
async fn recover(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<Recovering>> {
    let sandbox = control.recover_sandbox(&caller, &id).await?.into();
    Ok(reply("sandbox.recovering", Recovering { status: "recovering".into(), sandbox }))
}

/// Saves the disk and ends the machine.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/stop", params(("sandboxId" = String, Path)), request_body = StopRequest,
    responses((status = 202, body = Success<Stopping>), (status = 200, body = Success<Stopping>)))]
async fn stop(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(request): Body<StopRequest>,
) -> Accepted<Stopping> {
    let forced = request.force.unwrap_or(false);
    let (shutdown, restart) = (request.shutdown.unwrap_or(false), request.restart.unwrap_or(false));
    let request = slipway_control::StopRequest { force: forced, shutdown, restart };
    let action = Action::from(control.stop(&caller, &id, request).await?);
    let status = if action.status == State::Archived { StatusCode::OK } else { StatusCode::ACCEPTED };
    let operation = action.sandbox.stop.clone();
    let status_url =
        operation.as_ref().map(|stop| format!("{BASE_PATH}/sandboxes/{}/stops/{}", action.id, stop.id));
    Ok((status, reply("sandbox.stopping", Stopping { action, operation, status_url, forced })))
}

/// One of a sandbox's last eight stops.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/stops/{stopId}",
    params(("sandboxId" = String, Path), ("stopId" = String, Path)), responses((status = 200, body = Success<OneStop>)))]
async fn get_stop(
    control: Api,
    caller: Who,
    Path((id, stop)): Path<(String, String)>,
) -> Result<Reply<OneStop>> {
    let sandbox = control.find(&caller, &id).await?;
    let found = sandbox.stops.into_iter().find(|known| known.id == stop);
    let stop = found.ok_or_else(|| slipway_control::Error::not_found("stop", &stop))?;
    Ok(reply("stop.status", OneStop { id: sandbox.id, stop }))
}

/// Erases a sandbox with its disk and snapshots. Its forks are not touched.
#[utoipa::path(delete, path = "/sandboxes/{sandboxId}",
    params(("sandboxId" = String, Path), ("X-Ascii-Confirm-Delete" = String, Header)),
    responses((status = 202, body = Success<OneDeletion>)))]
async fn delete(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Accepted<OneDeletion> {
    confirmed(&headers, &id)?;
    Ok((StatusCode::ACCEPTED, reply("sandbox.deleting", control.delete(&caller, &id).await?.into())))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct DeletionQuery {
    /// Answers only once it has completed.
    wait: Option<bool>,
}

#[utoipa::path(get, path = "/deletion-operations/{operationId}", params(("operationId" = String, Path), DeletionQuery),
    responses((status = 200, body = Success<OneDeletion>)))]
async fn get_deletion(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<DeletionQuery>,
) -> Result<Reply<OneDeletion>> {
    let deletion = match query.wait {
        Some(true) => control.wait_for_deletion(&caller, &id).await?,
        _ => control.deletion(&caller, &id).await?,
    };
    Ok(reply("deletion.operation", deletion.into()))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct WaitQuery {
    #[serde(rename = "for")]
    #[param(inline)]
    goal: Goal,
    /// For `stopped`: fail if this stop is called off, rather than wait for a later one.
    stop: Option<String>,
}

/// Streams progress until the sandbox gets there, or no longer can.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/wait", params(("sandboxId" = String, Path), WaitQuery),
    responses((status = 200, content_type = "application/x-ndjson", body = Update<Sandbox>)))]
async fn wait(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<WaitQuery>,
) -> Result<Response> {
    let sandbox = control.find(&caller, &id).await?;
    Ok(lines(async move |updates| {
        let progress = |step: Step| {
            // A client that reads slowly misses some.
            let _ = updates.try_send(Update::Progress {
                message: format!("{}: {}", step.what, step.doing),
                percent: step.percent,
            });
        };
        let last = match control.wait(sandbox, query.goal, query.stop, progress).await {
            Ok(sandbox) => Update::Done { result: Sandbox::from(sandbox) },
            Err(error) => Update::Error { error: ApiError::from(error).problem() },
        };
        let _ = updates.send(last).await;
    }))
}
