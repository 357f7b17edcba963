//! A sandbox's network policy, and the ways in: forwarded ports, SSH and public URLs.

use std::net::SocketAddr;

use axum::extract::{ConnectInfo, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use slipway_control::{Control, NetworkChange, NetworkRules, Policy};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Body, Path, Query, Who};
use crate::reply::{Reply, reply};
use crate::wire::*;

const FROM_CLIENT: usize = 64 << 10;
const FROM_GUEST: usize = 256 << 10;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(get_network, set_network))
        .routes(routes!(connect))
        .routes(routes!(ssh_key))
        .routes(routes!(caller_address))
        .routes(routes!(host_port, list_hosted_ports))
        .routes(routes!(unhost_port))
}

impl NetworkRequest {
    pub(super) fn change(&self) -> Result<NetworkChange> {
        let invalid = |message: String| ApiError::invalid("invalid_network_policy", message);
        if self.inbound_allow.iter().chain(&self.inbound_allow_add).any(|list| !list.is_empty()) {
            return Err(invalid(
                "a list of inbound addresses is not supported: use the host's firewall".into(),
            ));
        }
        let allow = self.allow.as_deref().unwrap_or_default();
        let outbound = match (self.mode.as_deref(), allow) {
            (Some("allow"), _) => {
                let rules = allow.iter().map(|rule| rule.parse()).collect::<Result<_, _>>();
                Some(Policy::Allow(rules.map_err(|error| invalid(format!("{error}")))?))
            }
            (_, [_, ..]) => return Err(invalid("an allow list needs the mode `allow`".into())),
            (Some("open"), _) => Some(Policy::Open),
            (Some("deny"), _) => Some(Policy::Deny),
            (Some("environment") | None, _) => None,
            (Some(mode), _) => {
                return Err(invalid(format!("the modes are open, deny and allow, not {mode:?}")));
            }
        };
        Ok(NetworkChange {
            outbound,
            inherit: self.mode.as_deref() == Some("environment"),
            inbound_closed: self.inbound.map(|inbound| inbound == Inbound::BoatOnly),
        })
    }
}

impl From<NetworkRules> for Network {
    fn from(rules: NetworkRules) -> Self {
        let (mode, allow) = match rules.outbound {
            Policy::Open => (NetworkMode::Open, Vec::new()),
            Policy::Deny => (NetworkMode::Deny, Vec::new()),
            Policy::Allow(list) => (NetworkMode::Allow, list.into_iter().map(String::from).collect()),
        };
        Self {
            mode,
            allow,
            inbound_allow: Vec::new(),
            inbound: if rules.inbound_closed { Inbound::BoatOnly } else { Inbound::Open },
            status: if mode == NetworkMode::Open && !rules.inbound_closed { "none" } else { "enforced" }
                .into(),
            updated_at: rules.updated_at,
        }
    }
}

impl From<HostRequest> for slipway_control::HostRequest {
    fn from(HostRequest { port, public, localhost, title }: HostRequest) -> Self {
        Self { port, public: public.unwrap_or(false), localhost: localhost.unwrap_or(false), title }
    }
}

/// `port` is one that the sandbox hosts.
pub(super) fn hosted(control: &Control, sandbox: &slipway_control::Sandbox, port: u16) -> HostedPort {
    let hosted = &sandbox.hosted[&port];
    HostedPort {
        port,
        url: control.url_of(sandbox, hosted),
        is_protected: !hosted.request.public,
        access: if hosted.request.public { "public" } else { "private" }.into(),
        localhost: hosted.request.localhost,
        title: hosted.request.title.clone(),
    }
}

fn all_hosted(control: &Control, sandbox: &slipway_control::Sandbox) -> HostedPorts {
    HostedPorts { hosted_ports: sandbox.hosted.keys().map(|&port| hosted(control, sandbox, port)).collect() }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Include {
    /// It is in the reply anyway.
    #[param(inline)]
    #[expect(dead_code, reason = "it is read to refuse anything else")]
    include: Option<Included>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) enum Included {
    InboundAllow,
}

#[utoipa::path(get, path = "/sandboxes/{sandboxId}/network", params(("sandboxId" = String, Path), Include),
    responses((status = 200, body = Success<OneNetwork>)))]
async fn get_network(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    _: Query<Include>,
) -> Result<Reply<OneNetwork>> {
    Ok(reply("network.info", OneNetwork { network: control.find(&caller, &id).await?.network.into() }))
}

/// Answers once the connections that the new policy forbids have been cut.
#[utoipa::path(put, path = "/sandboxes/{sandboxId}/network", params(("sandboxId" = String, Path), Include),
    request_body = NetworkRequest, responses((status = 200, body = Success<OneNetwork>)))]
async fn set_network(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    _: Query<Include>,
    Body(request): Body<NetworkRequest>,
) -> Result<Reply<OneNetwork>> {
    let sandbox = control.set_network(&caller, &id, request.change()?).await?;
    Ok(reply("network.updated", OneNetwork { network: sandbox.network.into() }))
}

/// Becomes a raw stream to a TCP port in the guest. Send `Upgrade: slipway-tcp`.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/ports/{port}/connect",
    params(("sandboxId" = String, Path), ("port" = u16, Path)), responses((status = 101)))]
async fn connect(
    control: Api,
    caller: Who,
    Path((id, port)): Path<(String, u16)>,
    request: Request,
) -> Result<Response> {
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != TCP_PROTOCOL) {
        let message = format!("send `Connection: upgrade` and `Upgrade: {TCP_PROTOCOL}`");
        return Err(ApiError::new(StatusCode::UPGRADE_REQUIRED, "upgrade_required", message));
    }
    let (mut guest, cut) = control.forward(&caller, &id, port).await?;
    let upgrade = hyper::upgrade::on(request);
    tokio::spawn(async move {
        let Ok(mut client) = upgrade.await.map(TokioIo::new) else { return };
        tokio::select! {
            _ = tokio::io::copy_bidirectional_with_sizes(&mut client, &mut guest, FROM_CLIENT, FROM_GUEST) => {}
            () = cut => {}
            () = control.0.lapsed(caller.0) => {}
        }
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, TCP_PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct SshQuery {
    /// It adds something only for a sandbox with a list of inbound addresses, which none has.
    #[param(inline)]
    #[expect(dead_code, reason = "it is read to refuse anything else")]
    include: Option<SshIncluded>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
enum SshIncluded {
    Caller,
}

/// Authorizes a key for the sandbox's default user, and answers when its SSH server does.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/sshkey", params(("sandboxId" = String, Path), SshQuery),
    request_body = SshKeyRequest, responses((status = 200, body = Success<SshAccess>)))]
async fn ssh_key(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    _: Query<SshQuery>,
    Body(request): Body<SshKeyRequest>,
) -> Result<Reply<SshAccess>> {
    let access = control.authorize_key(&caller, &id, &request.key, request.endpoint.unwrap_or(true)).await?;
    let join = |(host, port): (String, u16)| {
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    };
    let ssh_endpoint = access.endpoint.map(join);
    Ok(reply(
        "sshkey.added",
        SshAccess { id: access.sandbox, ssh_user: access.user, host_key: access.host_key, ssh_endpoint },
    ))
}

/// The address that this request comes from. It is null for a caller on the host itself, such as a proxy.
#[utoipa::path(get, path = "/caller-address", responses((status = 200, body = Success<CallerAddress>)))]
async fn caller_address(request: Request) -> Reply<CallerAddress> {
    let peer = request.extensions().get::<ConnectInfo<SocketAddr>>().map(|peer| peer.0.ip().to_canonical());
    let address = peer.filter(|ip| !ip.is_loopback()).map(|ip| ip.to_string());
    reply("caller.address", CallerAddress { address })
}

/// Gives a port an HTTPS address, which is the same at each call and across resumes.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/host", params(("sandboxId" = String, Path)),
    request_body = HostRequest, responses((status = 200, body = Success<HostedPort>)))]
async fn host_port(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(request): Body<HostRequest>,
) -> Result<Reply<HostedPort>> {
    let port = request.port;
    let sandbox = control.host_port(&caller, &id, request.into()).await?;
    Ok(reply("port.hosted", hosted(&control, &sandbox, port)))
}

#[utoipa::path(get, path = "/sandboxes/{sandboxId}/host", params(("sandboxId" = String, Path)),
    responses((status = 200, body = Success<HostedPorts>)))]
async fn list_hosted_ports(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<HostedPorts>> {
    Ok(reply("port.list", all_hosted(&control, &control.find(&caller, &id).await?)))
}

/// Takes a port's address away, and answers with those that are left.
#[utoipa::path(delete, path = "/sandboxes/{sandboxId}/host/{port}",
    params(("sandboxId" = String, Path), ("port" = u16, Path)), responses((status = 200, body = Success<HostedPorts>)))]
async fn unhost_port(
    control: Api,
    caller: Who,
    Path((id, port)): Path<(String, u16)>,
) -> Result<Reply<HostedPorts>> {
    Ok(reply("port.list", all_hosted(&control, &control.unhost_port(&caller, &id, port).await?)))
}
