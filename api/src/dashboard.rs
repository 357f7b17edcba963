//! Serves the dashboard's files, which are in `api/dashboard` and are the same for everybody. The pages are a client
//! of the API, and sign their requests with a token as any client does. There are no cookies: a browser would send
//! them to every port of this host, a guest's forwarded ones included.

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, header};
use axum::middleware::map_request;
use axum::response::Redirect;
use axum::routing::get;

use crate::DASHBOARD_PATH;

/// Nothing inline, nothing from elsewhere, and no way for a script to turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 5] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-cache"),
    (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
];

/// A WebSocket's subprotocol that starts with this is a token.
const BEARER_PROTOCOL: &str = "bearer.";

macro_rules! files {
    ($($kind:literal: $($name:literal)+;)+) => {
        &[$($(($name, $kind, include_str!(concat!("../dashboard/", $name))),)+)+]
    };
}

/// Each file's name, type and contents.
const FILES: &[(&str, &str, &str)] = files! {
    "text/html; charset=utf-8": "index.html";
    "text/css; charset=utf-8": "style/base.css" "style/pages.css" "style/parts.css" "style/terminal.css";
    "image/svg+xml": "icon.svg";
    "text/javascript; charset=utf-8":
        "actions.js" "api.js" "dialog.js" "diff.js" "dom.js" "format.js" "live.js" "main.js" "parts.js"
        "pages/compare.js" "pages/files.js" "pages/hosts.js" "pages/named.js" "pages/sandbox.js"
        "pages/sandboxes.js" "pages/sign-in.js" "pages/timeline.js" "pages/usage.js"
        "terminal/emulator.js" "terminal/keys.js" "terminal/parser.js" "terminal/screen.js" "terminal/shell.js"
        "terminal/style.js" "terminal/view.js";
};

/// Puts the files beside the API's routes, outside its check for a token.
pub(crate) fn around(api: Router) -> Router {
    let home = get(async || Redirect::to(DASHBOARD_PATH));
    let api = api.layer(map_request(bearer_from_protocol));
    let api = api.route("/", home.clone()).route(DASHBOARD_PATH.trim_end_matches('/'), home);
    FILES.iter().fold(api, |router, &(name, kind, contents)| {
        let path = format!("{DASHBOARD_PATH}{}", name.trim_end_matches("index.html"));
        router.route(&path, get(async move || (HEADERS, [(header::CONTENT_TYPE, kind)], contents)))
    })
}

/// A browser cannot give a WebSocket any header but its subprotocols, and a token in the URL would be logged.
async fn bearer_from_protocol(mut request: Request) -> Request {
    let offered = request.headers().get(header::SEC_WEBSOCKET_PROTOCOL).and_then(|all| all.to_str().ok());
    let token =
        offered.and_then(|all| all.split(',').find_map(|one| one.trim().strip_prefix(BEARER_PROTOCOL)));
    if let Some(bearer) = token.and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok()) {
        request.headers_mut().insert(header::AUTHORIZATION, bearer);
    }
    request
}
