//! Passing a request to another host, and its reply back. Bodies stream both ways, and upgrades pass through.
//!
//! Links are kept for the next request, and so is where each sandbox was last found, so a command through another
//! host costs one round trip and no query.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, Version};
use axum::response::Response;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use slipway_control::{Control, Error, Result, ids};

use super::{Errand, HELD};

const IDLE_LINKS: usize = 8;
const REMEMBERED: usize = 200_000;
const BUFFER: usize = 64 << 10;

/// The API and public URLs share these, and a process is one host.
static KEPT: LazyLock<Mutex<Kept>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Kept {
    /// By host.
    idle: HashMap<String, Vec<SendRequest<Body>>>,
    /// By sandbox. A host that turns out not to have it passes the request on.
    holders: HashMap<String, String>,
}

fn kept() -> MutexGuard<'static, Kept> {
    KEPT.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) enum Relayed {
    /// It is for this host.
    Here(Request),
    Answered(Response),
    /// The host has not heard of it.
    Unsent(Request, Error),
}

/// Passes a request to the host that holds a sandbox. After an error, that host may have carried it out.
pub(crate) async fn to_holder(
    control: &Arc<Control>,
    sandbox: &str,
    errand: Errand,
    mut request: Request,
) -> Result<Relayed> {
    // Visitors are served through an outage of the database.
    if !errand.visitor {
        control.confirm_slot(sandbox).await?;
    }
    if errand.hops == 0 || !control.is_in_fleet() || !ids::is_sandbox(sandbox) || control.holds(sandbox) {
        return Ok(Relayed::Here(request));
    }
    let errand = Errand { sandbox: sandbox.into(), ..errand };
    let remembered = kept().holders.get(sandbox).cloned();
    let mut failed = None;
    if let Some(host) = remembered.filter(|host| errand.hops == Errand::HOPS && control.is_up(host)) {
        match to_host(control, &host, &errand, request).await? {
            Relayed::Unsent(unsent, error) => (request, failed) = (unsent, Some((host, error))),
            relayed => return Ok(relayed),
        }
    }
    match (control.whereabouts(sandbox).await?.holder, failed) {
        (Some(holder), Some((host, error))) if holder == host => Ok(Relayed::Unsent(request, error)),
        (Some(holder), _) => to_host(control, &holder, &errand, request).await,
        (None, _) => Ok(Relayed::Here(request)),
    }
}

pub(super) async fn to_host(
    control: &Control,
    host: &str,
    errand: &Errand,
    mut request: Request,
) -> Result<Relayed> {
    if host == control.host_id() {
        return Ok(Relayed::Here(request));
    }
    errand.write(request.headers_mut());
    let (version, upgrade) =
        (request.version(), request.extensions().get::<hyper::upgrade::OnUpgrade>().cloned());
    *request.version_mut() = Version::HTTP_11;
    let mut response = loop {
        let idle = kept().idle.get_mut(host).and_then(Vec::pop);
        let is_new = idle.is_none();
        let link = match idle {
            Some(link) => Ok(link),
            None => connect(control, host).await,
        };
        let mut link = match link {
            Ok(link) => link,
            Err(error) => {
                kept().holders.remove(&errand.sandbox);
                request.headers_mut().remove(super::ERRAND);
                *request.version_mut() = version;
                return Ok(Relayed::Unsent(request, error));
            }
        };
        match link.try_send_request(request).await {
            Ok(response) => {
                tokio::spawn(keep(host.to_owned(), link));
                break response;
            }
            Err(mut error) => {
                let unsent = error.take_message().filter(|_| !is_new);
                request = unsent.ok_or_else(|| Error::host_unreachable(host, &error.into_error()))?;
            }
        }
    };
    remember(&errand.sandbox, response.headers_mut().remove(HELD).map(|_| host));
    *response.version_mut() = version;
    if let Some(client) = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        let (server, lost) = (hyper::upgrade::on(&mut response), control.host_lost(host));
        let join = async move {
            let (client, server) = tokio::try_join!(client, server).ok()?;
            let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
            tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER, BUFFER).await.ok()
        };
        spawn_until(lost, join);
    }
    Ok(Relayed::Answered(response.map(Body::new)))
}

fn spawn_until(end: impl Future<Output = ()> + Send + 'static, work: impl Future + Send + 'static) {
    tokio::spawn(async move {
        tokio::select! {
            _ = work => {}
            () = end => {}
        }
    });
}

async fn connect(control: &Control, host: &str) -> Result<SendRequest<Body>> {
    let link = TokioIo::new(control.link_to(host).await?);
    let (sender, connection) =
        handshake(link).await.map_err(|error| Error::host_unreachable(host, &error))?;
    spawn_until(control.host_lost(host), connection.with_upgrades());
    Ok(sender)
}

/// A link is free again once its reply has been read to the end.
async fn keep(host: String, mut link: SendRequest<Body>) {
    if link.ready().await.is_ok() {
        let mut kept = kept();
        let idle = kept.idle.entry(host).or_default();
        idle.retain(|link| !link.is_closed());
        if idle.len() < IDLE_LINKS {
            idle.push(link);
        }
    }
}

fn remember(sandbox: &str, holder: Option<&str>) {
    let holders = &mut kept().holders;
    if holders.len() >= REMEMBERED {
        holders.clear();
    }
    match holder {
        Some(holder) => holders.insert(sandbox.into(), holder.into()),
        None => holders.remove(sandbox),
    };
}
