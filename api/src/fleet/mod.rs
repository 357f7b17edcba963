//! Any host answers any call: `route` picks the host that has to carry one out, and `relay` takes it there.
//!
//! A call travels as it came, token included, and the host that carries it out checks and logs it like any other.
//! What one host adds for another is believed only on a link.

mod relay;
mod route;

use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use axum::response::IntoResponse;
use hyper::body::Incoming;
use hyper::service::Service;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use slipway_control::{Control, Link};

pub(crate) use self::relay::{Relayed, to_holder};
pub(crate) use self::route::route;
use crate::hosting::Visit;

const ERRAND: HeaderName = HeaderName::from_static("slipway-errand");
/// On a reply: the host holds the sandbox that the errand named.
const HELD: HeaderName = HeaderName::from_static("slipway-held");

/// What a host says of a request that it passes on. On arrival it becomes an extension of the request.
#[derive(Clone, Default)]
pub(crate) struct Errand {
    /// It is for a public URL, and not for the API.
    pub(crate) visitor: bool,
    /// How many more times it may be passed on.
    hops: u8,
    sandbox: String,
    /// The request's id, or the visitor's address.
    pub(crate) about: String,
}

impl Errand {
    /// One hop by what a host remembers, and one by the database.
    const HOPS: u8 = 2;

    /// The one that a request came with, or else a new one.
    pub(crate) fn of(request: &Request, visitor: bool, about: &str) -> Self {
        let new = || Self { visitor, hops: Self::HOPS, sandbox: String::new(), about: about.into() };
        request.extensions().get().cloned().unwrap_or_else(new)
    }

    fn write(&self, headers: &mut HeaderMap) {
        let Self { visitor, hops, sandbox, about } = self;
        let text = format!("{visitor},{},{sandbox},{about}", hops.saturating_sub(1));
        headers.insert(ERRAND, text.try_into().expect("ids and addresses are plain"));
    }

    fn take(headers: &mut HeaderMap) -> Option<Self> {
        let text = headers.remove(ERRAND)?;
        let [visitor, hops, sandbox, about] = text.to_str().ok()?.split(',').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            visitor: visitor.parse().ok()?,
            hops: hops.parse().ok()?,
            sandbox: sandbox.into(),
            about: about.into(),
        })
    }
}

/// Serves what another host sends on one link.
pub(crate) async fn serve(control: Arc<Control>, api: Router, link: Link) {
    let (visit, api) = (Arc::new(Visit::new(control.clone(), None)), TowerToHyperService::new(api));
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        let (control, visit, api) = (control.clone(), visit.clone(), api.clone());
        async move {
            let mut request = request.map(Body::new);
            let errand = Errand::take(request.headers_mut()).unwrap_or_default();
            request.extensions_mut().insert(errand.clone());
            let mut response = match errand.visitor {
                true => visit.answer(request).await.into_response(),
                false => api.call(request).await?,
            };
            match control.holds(&errand.sandbox) {
                true => response.headers_mut().insert(HELD, HeaderValue::from_static("1")),
                false => response.headers_mut().remove(HELD),
            };
            Ok::<_, Infallible>(response)
        }
    });
    let server = hyper::server::conn::http1::Builder::new();
    let _ = server.serve_connection(TokioIo::new(link), service).with_upgrades().await;
}
