//! Passes a visitor's requests to a guest's port. Bodies stream both ways, and upgrades pass through.
//!
//! The guest sees neither the port's token nor a token of the API.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper_util::rt::{TokioIo, TokioTimer};
use slipway_control::{Control, Error, HostedPort, TOKEN_PARAMETER};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Mutex;

use crate::fleet::{Errand, Relayed, to_holder};

const COOKIE: &str = "_port_auth";
/// Partitioned, so that a page can be framed by the site that was given its token, and by no other.
const COOKIE_ATTRIBUTES: &str = "Path=/; Secure; HttpOnly; SameSite=None; Partitioned";

/// What a visitor is told. It says nothing of the host.
type Refusal = (StatusCode, &'static str);

const UNKNOWN: Refusal = (StatusCode::NOT_FOUND, "No sandbox is hosted at this address.\n");
const PRIVATE: Refusal =
    (StatusCode::UNAUTHORIZED, "This address is private: open the URL that has its token.\n");
const STOPPED: Refusal = (StatusCode::SERVICE_UNAVAILABLE, "This sandbox is not running.\n");
const SILENT: Refusal = (StatusCode::BAD_GATEWAY, "Nothing in the sandbox answers HTTP on this port.\n");
const BROKEN: Refusal = (StatusCode::INTERNAL_SERVER_ERROR, "This address could not be looked up.\n");

pub(crate) struct Visit {
    control: Arc<Control>,
    from: Option<IpAddr>,
    /// The connection to the guest that the last request used, with the host that it serves.
    upstream: Mutex<Option<(String, SendRequest<Body>)>>,
}

/// Serves one visitor's connection, whose TLS has been taken off.
pub async fn serve(
    control: Arc<Control>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    from: Option<IpAddr>,
) {
    let visit = Arc::new(Visit::new(control, from));
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        let visit = visit.clone();
        async move { Ok::<_, Infallible>(visit.answer(request.map(Body::new)).await.into_response()) }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    let _ =
        server.timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// Splits a list of `name=value` pairs into the values of `name` and all else.
fn take<'a>(pairs: impl Iterator<Item = &'a str>, name: &str) -> (Vec<String>, Vec<&'a str>) {
    let (mut values, mut rest) = (Vec::new(), Vec::new());
    for pair in pairs {
        match pair.split_once('=') {
            Some((key, value)) if key == name => values.push(value.to_owned()),
            _ => rest.push(pair),
        }
    }
    (values, rest)
}

fn take_query_tokens(uri: &mut Uri) -> Vec<String> {
    let (tokens, rest) = take(uri.query().into_iter().flat_map(|query| query.split('&')), TOKEN_PARAMETER);
    let mark = if rest.is_empty() { "" } else { "?" };
    *uri = format!("{}{mark}{}", uri.path(), rest.join("&")).parse().unwrap_or_default();
    tokens
}

fn take_cookie_tokens(headers: &mut HeaderMap) -> Vec<String> {
    let lines = headers.get_all(header::COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
    let all = lines.collect::<Vec<_>>().join(";");
    let (tokens, rest) = take(all.split(';').map(str::trim).filter(|pair| !pair.is_empty()), COOKIE);
    headers.remove(header::COOKIE);
    if let (false, Ok(rest)) = (rest.is_empty(), rest.join("; ").try_into()) {
        headers.insert(header::COOKIE, rest);
    }
    tokens
}

/// Says where a request came from, in place of whatever the visitor claims.
fn describe(headers: &mut HeaderMap, from: Option<IpAddr>) {
    let is_api_token =
        |value: &HeaderValue| value.as_bytes().split(|&c| c == b' ').any(|word| word.starts_with(b"boat_"));
    if headers.get_all(header::AUTHORIZATION).iter().any(is_api_token) {
        headers.remove(header::AUTHORIZATION);
    }
    headers.remove(header::FORWARDED);
    headers.remove("x-forwarded-for");
    if let Some(Ok(from)) = from.map(|from| from.to_string().try_into()) {
        headers.insert("x-forwarded-for", from);
    }
    headers.insert("x-forwarded-host", headers[header::HOST].clone());
    headers.insert("x-forwarded-proto", HeaderValue::from_static("https"));
}

impl Visit {
    pub(crate) fn new(control: Arc<Control>, from: Option<IpAddr>) -> Self {
        Self { control, from, upstream: Mutex::default() }
    }

    pub(crate) async fn answer(&self, request: Request<Body>) -> Result<Response, Refusal> {
        let hosting = self.control.hosting();
        let host = text(request.headers(), header::HOST).ok_or(UNKNOWN)?.to_owned();
        let (subdomain, port) = hosting.parse_host(&host).ok_or(UNKNOWN)?;
        let sandbox = self.control.sandbox_at(&subdomain).await.map_err(|_| BROKEN)?.ok_or(UNKNOWN)?;
        let errand = Errand::of(&request, true, &self.from.map(|from| from.to_string()).unwrap_or_default());
        let from = errand.about.parse().ok();
        let mut request = match to_holder(&self.control, &sandbox, errand, request).await {
            Ok(Relayed::Here(request)) => request,
            Ok(Relayed::Answered(response)) => return Ok(response),
            Ok(Relayed::Unsent(..)) | Err(_) => return Err(STOPPED),
        };
        let hosted = self.control.hosted_port(&sandbox, port).await.map_err(|_| BROKEN)?.ok_or(UNKNOWN)?;
        // On a public port a parameter of this name is the guest's own.
        let given = if hosted.request.public { Vec::new() } else { take_query_tokens(request.uri_mut()) };
        let given = given.into_iter().find(|token| hosted.accepts(token));
        let remembered = take_cookie_tokens(request.headers_mut()).iter().any(|token| hosted.accepts(token));
        // To a browser all sandboxes are one site, so it would send the cookie for any of their pages.
        let headers = request.headers();
        let is_own = |name: header::HeaderName| {
            let host = text(headers, name).and_then(|url| url.strip_prefix("https://")?.split('/').next());
            host.and_then(|host| hosting.parse_host(host)).is_some_and(|(other, _)| other == subdomain)
        };
        // Scripts, images and frames are asked for with no `Origin`.
        let own_page = if headers.contains_key(header::ORIGIN) {
            is_own(header::ORIGIN)
        } else {
            text(headers, "sec-fetch-site") != Some("same-site")
                || text(headers, "sec-fetch-dest") == Some("document")
                || is_own(header::REFERER)
        };
        if !(hosted.request.public || given.is_some() || remembered && own_page) {
            return Err(PRIVATE);
        }
        let opens_page = request.method() == Method::GET
            && matches!(text(headers, "sec-fetch-dest"), Some("document" | "iframe" | "frame"));
        let mut response = if given.is_some() && opens_page {
            // Takes the token out of the address bar, where the page's scripts and links would find it.
            let location = format!("https://{host}{}", request.uri());
            (StatusCode::FOUND, [(header::LOCATION, location)]).into_response()
        } else {
            describe(request.headers_mut(), from);
            self.forward(&sandbox, &hosted, request).await?
        };
        if let Some(Ok(cookie)) =
            given.map(|token| format!("{COOKIE}={token}; {COOKIE_ATTRIBUTES}").try_into())
        {
            response.headers_mut().append(header::SET_COOKIE, cookie);
        }
        Ok(response)
    }

    async fn forward(
        &self,
        sandbox: &str,
        hosted: &HostedPort,
        mut request: Request<Body>,
    ) -> Result<Response, Refusal> {
        let (visitor, version) = (hyper::upgrade::on(&mut request), request.version());
        let mut response = self.send(sandbox, hosted, request).await?;
        *response.version_mut() = version;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let guest = hyper::upgrade::on(&mut response);
            tokio::spawn(async move {
                let (visitor, guest) = tokio::try_join!(visitor, guest).ok()?;
                tokio::io::copy_bidirectional(&mut TokioIo::new(visitor), &mut TokioIo::new(guest)).await.ok()
            });
        } else {
            response.headers_mut().remove(header::CONNECTION);
            response.headers_mut().remove("keep-alive");
        }
        Ok(response.map(Body::new))
    }

    async fn send(
        &self,
        sandbox: &str,
        hosted: &HostedPort,
        mut request: Request<Body>,
    ) -> Result<hyper::Response<Incoming>, Refusal> {
        // Not by its name, which may pass to another sandbox while the visitor stays connected.
        let target = format!("{sandbox} {} {}", hosted.request.port, hosted.request.localhost);
        let mut upstream = self.upstream.lock().await;
        if let Some((_, sender)) = upstream.as_mut().filter(|(served, _)| *served == target)
            && sender.ready().await.is_ok()
        {
            match sender.try_send_request(request).await {
                Ok(response) => return Ok(response),
                Err(mut error) => request = error.take_message().ok_or(SILENT)?,
            }
        }
        let stream = self.control.connect_hosted(sandbox, hosted).await;
        let stream =
            stream.map_err(|error| if matches!(error, Error::Agent(_)) { SILENT } else { STOPPED })?;
        let (sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(|_| SILENT)?;
        tokio::spawn(connection.with_upgrades());
        upstream.insert((target, sender)).1.send_request(request).await.map_err(|_| SILENT)
    }
}
