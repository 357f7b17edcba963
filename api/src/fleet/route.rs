//! Which host carries out a call. A start goes where there is room, a call about a sandbox, a disk or a host goes
//! to the one that has it, and any other needs only the database and the bucket.
//!
//! Nothing is refused here for who is asking: a call whose subject cannot be found stays, for its route to refuse.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, MatchedPath, Query, RawPathParams, Request};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::Response;
use serde::Deserialize;
use slipway_control::teams::Need;
use slipway_control::{Caller, Control, Whereabouts, ids};

use super::Errand;
use super::relay::{Relayed, to_holder, to_host};
use crate::error::{ApiError, Result};
use crate::extract::{MAX_BODY, whole};
use crate::wire::ErrorBody;
use crate::{BASE_PATH, access};

/// Reads of a sandbox that its host could add nothing to.
const FROM_DATABASE: [&str; 5] = ["/snapshots", "/snapshots/latest", "/stops/{stopId}", "/usage", "/network"];
/// How long a look at a sandbox waits for what only its host knows, such as how far it has hydrated.
const LOOK_LIMIT: Duration = Duration::from_secs(5);

/// What bodies say about where they belong.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Hints {
    sandbox_id: Option<String>,
    from: Option<String>,
    live: Option<bool>,
    grant: Option<String>,
}

struct Call<'a> {
    control: &'a Arc<Control>,
    caller: Option<&'a Caller>,
    errand: Errand,
    parts: Parts,
}

/// Has a request answered by the host that it belongs to. `here` answers it on this one, and may be asked again.
pub(crate) async fn route<F: Future<Output = Response>>(
    control: &Arc<Control>,
    caller: Option<&Caller>,
    id: &str,
    request: Request,
    here: impl Fn(Request) -> F + Send + Sync,
) -> Result<Response> {
    if !control.is_in_fleet() {
        return Ok(here(request).await);
    }
    let errand = Errand::of(&request, false, id);
    let route = request.extensions().get::<MatchedPath>().cloned().filter(|_| errand.hops > 0);
    let Some(route) = route else { return Ok(here(request).await) };
    let route = route.as_str().trim_start_matches(BASE_PATH);
    let (mut parts, mut body) = request.into_parts();
    let asked_host = parts.headers.get(header::HOST).and_then(|host| host.to_str().ok());
    if errand.hops == Errand::HOPS && asked_host.is_some_and(|host| control.came_by_tls(host)) {
        parts.headers.insert("x-forwarded-proto", HeaderValue::from_static("https"));
    }
    let parameters = RawPathParams::from_request_parts(&mut parts, &()).await.ok();
    let (kind, name) = parameters.iter().flatten().next().unwrap_or_default();
    let (is_post, is_get) = (parts.method == Method::POST, parts.method == Method::GET);
    let call = Call { control, caller, errand, parts };
    let of_sandbox = route.strip_prefix("/sandboxes/{sandboxId}");

    if is_post && (route == "/sandboxes" || matches!(of_sandbox, Some("/fork" | "/resume" | "/recover"))) {
        let (bytes, hints) = read(body).await?;
        let source = match call.sandbox_named(name).await {
            Some(id) => control.whereabouts(&id).await?,
            None => Whereabouts::default(),
        };
        let is_copy = of_sandbox == Some("/fork") && hints.live != Some(true);
        return match source.holder.filter(|_| source.is_held && !is_copy) {
            Some(holder) => finish(call.send(Some(holder), bytes.into()).await?, false, here).await,
            None => call.place(source.last_host.as_deref(), bytes, here).await,
        };
    }
    let mut hints = Hints::default();
    if is_post && matches!(route, "/saved-snapshots" | "/named-snapshots" | "/disks") {
        let bytes;
        (bytes, hints) = read(body).await?;
        body = bytes.into();
    } else if route == "/transfers" {
        hints = Query::try_from_uri(&call.parts.uri).map(|query| query.0).unwrap_or_default();
    }
    let sandbox = match (kind, route) {
        _ if is_get && of_sandbox.is_some_and(|rest| FROM_DATABASE.contains(&rest)) => None,
        ("sandboxId", _) => call.sandbox_named(name).await,
        ("operationId", _) => control.target_of_deletion(name).await,
        (_, "/saved-snapshots" | "/named-snapshots") => {
            call.sandbox_named(&hints.sandbox_id.unwrap_or_default()).await
        }
        (_, "/transfers") => {
            control.granted(&hints.grant.unwrap_or_default()).await.ok().map(|grant| grant.sandbox)
        }
        _ => None,
    };
    let (relayed, can_stay) = match (sandbox, kind, route) {
        (Some(id), ..) if of_sandbox == Some("/console") => {
            let last_host = control.whereabouts(&id).await?.last_host;
            (call.send(last_host.filter(|host| control.is_up(host)), body).await?, false)
        }
        (Some(id), ..) if is_get && of_sandbox == Some("") => {
            let look = to_holder(control, &id, call.errand.clone(), call.request(Body::empty()));
            match tokio::time::timeout(LOOK_LIMIT, look).await {
                Ok(Ok(Relayed::Answered(reply))) if !reply.status().is_server_error() => return Ok(reply),
                _ => (Relayed::Here(call.request(body)), true),
            }
        }
        (Some(id), ..) => (to_holder(control, &id, call.errand.clone(), call.request(body)).await?, false),
        (_, "disk", _) => (call.send(call.host_of_disk(name).await, body).await?, is_get),
        (_, _, "/disks") => {
            (call.send(call.host_of_disk(&hints.from.unwrap_or_default()).await, body).await?, false)
        }
        (_, "hostId", _) if is_post => {
            (call.send(control.is_up(name).then(|| name.into()), body).await?, route.ends_with("/undrain"))
        }
        // A check must not run beside a collection, which would pass for damage.
        (_, _, "/store/gc" | "/store/check") => (call.send(control.steward(), body).await?, true),
        _ => (call.send(None, body).await?, true),
    };
    finish(relayed, can_stay, here).await
}

async fn finish<F: Future<Output = Response>>(
    relayed: Relayed,
    can_stay: bool,
    here: impl Fn(Request) -> F,
) -> Result<Response> {
    match relayed {
        Relayed::Answered(response) => Ok(response),
        Relayed::Unsent(_, error) if !can_stay => Err(error.into()),
        Relayed::Here(request) | Relayed::Unsent(request, _) => Ok(here(request).await),
    }
}

async fn read(body: Body) -> Result<(Bytes, Hints)> {
    let bytes = whole(body, MAX_BODY).await?;
    Ok((bytes.clone(), serde_json::from_slice(&bytes).unwrap_or_default()))
}

impl Call<'_> {
    /// The caller, acting for the owner among whose things a name is looked up.
    fn owner(&self) -> Option<Caller> {
        let caller = self.caller?.clone().needing(Need::See);
        match access::take_org(&mut self.parts.clone()) {
            Some(org) => caller.within(&org).ok(),
            None => Some(caller),
        }
    }

    async fn sandbox_named(&self, name: &str) -> Option<String> {
        match name {
            "" => None,
            id if ids::is_sandbox(id) => Some(id.into()),
            name => Some(self.control.find(&self.owner()?, name).await.ok()?.id),
        }
    }

    async fn host_of_disk(&self, name: &str) -> Option<String> {
        self.control.host_of_disk(&self.owner().filter(|_| !name.is_empty())?, name).await
    }

    fn request(&self, body: Body) -> Request {
        Request::from_parts(self.parts.clone(), body)
    }

    /// The host that it is sent to does not pass it on.
    async fn send(&self, host: Option<String>, body: Body) -> Result<Relayed> {
        let request = self.request(body);
        let Some(host) = host else { return Ok(Relayed::Here(request)) };
        Ok(to_host(self.control, &host, &Errand { hops: 0, ..self.errand.clone() }, request).await?)
    }

    /// Offers a start to one host after another, until one has room.
    async fn place<F: Future<Output = Response>>(
        &self,
        preferred: Option<&str>,
        body: Bytes,
        here: impl Fn(Request) -> F + Send + Sync,
    ) -> Result<Response> {
        let (mut hosts, mut refusals) = (self.control.placement(preferred), Vec::new());
        let is_closed = hosts.is_empty();
        if is_closed {
            // The request may be wrong in itself, or have been carried out before.
            hosts.push(self.control.host_id().into());
        }
        for host in hosts {
            let response = match self.send(Some(host.clone()), body.clone().into()).await? {
                Relayed::Here(request) => here(request).await,
                Relayed::Answered(response) => response,
                Relayed::Unsent(_, _) => {
                    refusals.push((host, "the daemon does not answer".into()));
                    continue;
                }
            };
            if response.status() != StatusCode::SERVICE_UNAVAILABLE {
                return Ok(response);
            }
            let (parts, body) = response.into_parts();
            let body = whole(body, MAX_BODY).await?;
            match serde_json::from_slice::<ErrorBody>(&body) {
                Ok(refusal) if ["out_of_capacity", "no_hypervisor"].contains(&refusal.code.as_str()) => {
                    refusals.extend((!is_closed).then_some((host, refusal.message)));
                }
                _ => return Ok(Response::from_parts(parts, body.into())),
            }
        }
        Err(ApiError::from(self.control.fleet_is_full(&refusals)))
    }
}
