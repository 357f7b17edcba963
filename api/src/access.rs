//! What each route takes of a key and of a member, and the gate that every authenticated request goes through.
//!
//! A route that is not in the table takes a key that may do everything, so one that is forgotten is closed.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequestParts, MatchedPath, RawPathParams, Request};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures::{FutureExt, StreamExt, future, stream};
use slipway_control::teams::{EVERYTHING, Need, Target};
use slipway_control::{Caller, Control};

use crate::BASE_PATH;
use crate::error::{ApiError, Result};

const MAX_URI: usize = 16 << 10;
const ORG_HEADER: &str = "x-boat-org";
const OPERATOR: &str = "operator";
const MONITOR: &str = "monitor";
const ANY_KEY: &str = "any";

/// An action, then its routes. `S` is a sandbox, and `_` any parameter. After a route may come:
/// - `see`, `manage` or `creator`: what it takes of a member, if that is not the use of the sandbox;
/// - `stores`: it is refused to an owner who is over the limit on storage;
/// - `anywhere`: a key that is limited to some sandboxes or environments may call it, though it names none.
const TABLE: &[(&str, &[&str])] = &[
    (
        ANY_KEY,
        &[
            "GET /me anywhere",
            "GET /caller-address anywhere",
            "GET /daemon anywhere",
            "POST /dashboard/tickets anywhere",
            "POST /dashboard/sign-out anywhere",
            "GET /deletion-operations/_ anywhere",
        ],
    ),
    ("sandbox.create", &["POST /sandboxes"]),
    ("sandbox.fork", &["POST S/fork"]),
    ("sandbox.resume", &["POST S/resume", "POST S/recover"]),
    ("sandbox.stop", &["POST S/stop see", "POST S/pause"]),
    ("sandbox.delete", &["DELETE S manage"]),
    ("sandbox.update", &["PATCH S", "PUT S/network", "POST S/share creator", "POST S/unshare creator"]),
    (
        "sandbox.read",
        &[
            "GET /sandboxes see anywhere",
            "GET /changes anywhere",
            "GET S see",
            "GET S/wait see",
            "GET S/stops/_ see",
            "GET S/usage see",
            "GET S/network",
            "GET S/console",
            "GET S/setup",
            "GET S/processes",
            "GET /images",
        ],
    ),
    (
        "exec",
        &[
            "POST S/exec",
            "GET S/exec",
            "POST S/commands",
            "GET S/commands/_",
            "DELETE S/commands/_",
            "GET S/commands/_/stream",
            "POST S/commands/_/signal",
            "GET S/command-history",
            "GET S/command-history/_",
            "GET S/command-history/_/logs",
        ],
    ),
    (
        "file.read",
        &[
            "GET S/copy",
            "GET S/files",
            "GET S/files/list",
            "GET S/files/info",
            "GET S/files/search",
            "GET S/files/find",
            "GET S/artifacts",
            "POST S/files/download-url",
        ],
    ),
    (
        "file.write",
        &[
            "PUT S/copy",
            "PUT S/files",
            "DELETE S/files",
            "POST S/files/folder",
            "POST S/files/permissions",
            "POST S/files/move",
            "POST S/files/replace",
            "POST S/files/upload-url",
        ],
    ),
    ("ssh", &["POST S/sshkey", "POST S/ports/_/connect"]),
    ("host", &["GET S/host", "POST S/host", "DELETE S/host/_"]),
    (
        "snapshot.read",
        &[
            "GET /snapshots",
            "GET S/snapshots",
            "GET S/snapshots/latest",
            "GET /snapshots/_/tree",
            "GET /snapshots/_/files",
            "GET /snapshots/_/diff/_",
            "GET /saved-snapshots",
            "GET /saved-snapshots/_",
            "GET /saved-snapshots/_/shares",
            "GET /named-snapshots",
            "GET /named-snapshots/_",
        ],
    ),
    (
        "snapshot.write",
        &[
            "POST S/snapshots",
            "POST S/rollback",
            "DELETE S/snapshots manage",
            "DELETE /snapshots/_ manage",
            "POST /saved-snapshots stores",
            "DELETE /saved-snapshots/_",
            "POST /saved-snapshots/_/shares",
            "DELETE /saved-snapshots/_/shares/_",
            "POST /named-snapshots stores",
            "DELETE /named-snapshots/_",
        ],
    ),
    ("environment.read", &["GET /environments", "GET /environments/_", "GET /secrets"]),
    (
        "environment.write",
        &[
            "POST /environments",
            "PUT /environments/_",
            "PATCH /environments/_",
            "DELETE /environments/_",
            "POST /environments/_/upgrade",
            "PUT /environments/_/vars/_",
            "DELETE /environments/_/vars/_",
            "PUT /environments/_/secret-files",
            "DELETE /environments/_/secret-files",
            "POST /environments/_/repos",
            "DELETE /environments/_/repos/_",
            "POST /secrets",
        ],
    ),
    ("disk.read", &["GET /disks", "GET /disks/_", "GET /disks/_/snapshots", "GET /disks/_/image"]),
    (
        "disk.write",
        &[
            "POST /disks stores",
            "DELETE /disks/_",
            "POST /disks/_/snapshots",
            "POST /disks/_/session stores",
            "DELETE /disks/_/session",
            "POST /disks/_/session/connections",
            "PUT /disks/_/image stores",
            "PUT /images/_ stores",
            "POST /images/_/pull stores",
            "DELETE /images/_",
        ],
    ),
    (
        "account.read",
        &[
            "GET /limits anywhere",
            "GET /api-keys anywhere",
            "GET /usage",
            "GET /orgs",
            "GET /orgs/_/members",
            "GET /account/data-retention",
        ],
    ),
    (
        "account.admin",
        &[
            "POST /api-keys/scoped",
            "POST /api-keys/_/rotate",
            "DELETE /api-keys/_",
            "GET /api-keys/_/usage",
            "GET /audit",
            "PATCH /account/data-retention",
            "PATCH /orgs/active",
            "PATCH /orgs/_",
            "PUT /orgs/_/members/_",
            "DELETE /orgs/_/members/_",
            "GET /webhooks",
            "POST /webhooks",
            "GET /webhooks/_",
            "PATCH /webhooks/_",
            "DELETE /webhooks/_",
            "POST /webhooks/_/rotate",
        ],
    ),
    (MONITOR, &["GET /daemon/health", "GET /daemon/metrics"]),
    (
        OPERATOR,
        &[
            "GET /daemon/jail",
            "POST /daemon/stop",
            "PUT /daemon/spares",
            "PUT /daemon/edition",
            "GET /hosts",
            "POST /hosts/_/drain",
            "POST /hosts/_/undrain",
            "DELETE /hosts/_",
            "GET /store",
            "POST /store/check",
            "POST /store/gc",
            "POST /store/evict",
            "GET /wallets",
            "POST /accounts",
            "PATCH /accounts/_",
            "DELETE /accounts/_",
            "PATCH /accounts/_/wallet",
            "POST /orgs",
            "DELETE /orgs/_",
            "PATCH /orgs/_/wallet",
        ],
    ),
];

#[derive(Clone, Copy)]
struct Rule {
    action: &'static str,
    need: Need,
    stores: bool,
    /// A key that is limited to some sandboxes may call it.
    limited: bool,
    /// So may one that is limited to some environments, which `control` then keeps to them.
    in_environments: bool,
}

const CLOSED: Rule =
    Rule { action: EVERYTHING, need: Need::Use, stores: false, limited: false, in_environments: false };

static RULES: LazyLock<HashMap<String, Rule>> = LazyLock::new(|| {
    let rule = |action: &'static str, line: &str| {
        let words: Vec<&str> = line.split(' ').collect();
        let need = [("see", Need::See), ("manage", Need::Manage), ("creator", Need::Creator)]
            .into_iter()
            .find(|(word, _)| words.contains(word));
        let rule = Rule {
            action,
            need: need.map_or(Need::Use, |(_, need)| need),
            stores: words.contains(&"stores"),
            // A fork would be a sandbox that the key is not for.
            limited: words.contains(&"anywhere") || (words[1].starts_with('S') && action != "sandbox.fork"),
            in_environments: matches!(action, "sandbox.create" | "sandbox.fork")
                || (action.starts_with("environment.") && line != "POST /environments"),
        };
        (format!("{} {}", words[0], words[1].replacen('S', "/sandboxes/_", 1)), rule)
    };
    TABLE.iter().flat_map(|&(action, lines)| lines.iter().map(move |&line| rule(action, line))).collect()
});

impl Rule {
    fn of(method: &Method, route: &str) -> Self {
        let segments = route.trim_start_matches(BASE_PATH).split('/');
        let plain: Vec<&str> =
            segments.map(|segment| if segment.starts_with('{') { "_" } else { segment }).collect();
        RULES.get(&format!("{method} {}", plain.join("/"))).copied().unwrap_or(CLOSED)
    }

    /// Gives what it takes of a member, for a key that may call it.
    fn check(self, caller: &Caller) -> Result<Need> {
        let refuse = |message: String| Err(ApiError::new(StatusCode::FORBIDDEN, "forbidden", message));
        let scope = caller.scope();
        let in_reach =
            !scope.is_limited() || self.limited || (self.in_environments && scope.environments.is_some());
        match self.action {
            OPERATOR => Ok(caller.require_operator().map(|()| self.need)?),
            _ if !in_reach => {
                refuse("this key works only on the sandboxes that it names, and in its environments".into())
            }
            action if action == ANY_KEY || scope.allows(action) => Ok(self.need),
            "sandbox.delete" if scope.allows("sandbox.delete-own") => Ok(Need::CreatingKey),
            action => refuse(format!("this takes a key with the action {action:?}")),
        }
    }

    fn is_audited(self) -> bool {
        !matches!(self.action, ANY_KEY | MONITOR | "sandbox.read" | "account.read")
    }
}

pub(crate) fn check_uri(uri: &Uri) -> Result<()> {
    if uri.path_and_query().is_some_and(|all| all.as_str().len() > MAX_URI) {
        let message = format!("a path and its query have at most {} KiB", MAX_URI >> 10);
        return Err(ApiError::new(StatusCode::URI_TOO_LONG, "uri_too_long", message));
    }
    Ok(())
}

/// The organization that a request names. It is taken out of the query, so that no route has to know of it.
pub(crate) fn take_org(parts: &mut Parts) -> Option<String> {
    let header =
        parts.headers.get(ORG_HEADER).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
    let names_org = |pair: &&str| pair.starts_with("org=") || pair.starts_with("teamId=");
    let (mut named, rest): (Vec<&str>, Vec<&str>) =
        parts.uri.query().unwrap_or_default().split('&').partition(names_org);
    named.sort_unstable();
    let Some(pair) = named.first() else { return header };
    let uri =
        |path: &str, query: &str| format!("{path}?{query}").parse::<Uri>().expect("it was part of a URI");
    let decoded = axum::extract::Query::<Vec<(String, String)>>::try_from_uri(&uri("/", pair));
    let org = decoded.ok().and_then(|mut query| query.0.pop()).map(|(_, org)| org);
    parts.uri = uri(parts.uri.path(), &rest.join("&"));
    org
}

/// The caller as the route is to see them.
async fn permit(control: &Control, caller: &Caller, rule: Rule, parts: &mut Parts) -> Result<Caller> {
    let need = rule.check(caller)?;
    let mut caller = match take_org(parts) {
        Some(org) => caller.within(&org)?.needing(need),
        None => caller.clone().needing(need),
    };
    let parameters = RawPathParams::from_request_parts(parts, &()).await.ok();
    let target = parameters.iter().flatten().next().and_then(|(name, value)| match name {
        "sandboxId" => Some(Target::Sandbox(value)),
        "snapshotId" => Some(Target::Snapshot(value)),
        "operationId" => Some(Target::Deletion(value)),
        _ => None,
    });
    if let Some(target) = target {
        caller = control.aim(caller, target).await?;
    }
    if rule.stores {
        control.check_storage(&caller).await?;
    }
    Ok(caller)
}

/// Runs a request's route if its caller may, and records what came of it.
pub(crate) async fn guard(
    control: &Arc<Control>,
    mut caller: Caller,
    id: &str,
    request: Request,
    next: Next,
) -> Response {
    control.count_request(&caller);
    let Some(route) = request.extensions().get::<MatchedPath>() else { return next.run(request).await };
    let rule = Rule::of(request.method(), route.as_str());
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let (mut parts, body) = request.into_parts();
    let response = match permit(control, &caller, rule, &mut parts).await {
        Ok(permitted) => {
            caller = permitted;
            parts.extensions.insert(caller.clone());
            next.run(Request::from_parts(parts, body)).await
        }
        Err(refusal) => refusal.into_response(),
    };
    if rule.is_audited() || response.status() == StatusCode::FORBIDDEN {
        control.audit(
            &caller,
            id,
            method.as_str(),
            path.trim_start_matches(BASE_PATH),
            response.status().as_u16(),
        );
    }
    if !method.is_safe()
        && matches!(rule.action, OPERATOR | "account.admin")
        && response.status().is_success()
    {
        control.flush_journal().await;
    }
    match response.body().size_hint().exact() {
        Some(_) => response,
        None => response.map(|body| cut(body, control.clone().lapsed(caller))),
    }
}

/// Breaks a stream off at `end`, in a way that no client takes for its whole.
fn cut(body: Body, end: impl Future<Output = ()> + Send + 'static) -> Body {
    let data = body.into_data_stream().map(Some).chain(stream::iter([None]));
    let end = end.map(|()| Some(Err(axum::Error::new("the caller's access has ended")))).into_stream();
    Body::from_stream(stream::select(data, end).scan((), |(), item| future::ready(item)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_names_known_actions_and_each_route_once() {
        let known = [slipway_control::teams::ACTIONS, &[ANY_KEY, OPERATOR]].concat();
        assert!(TABLE.iter().all(|(action, _)| known.contains(action)));
        assert_eq!(RULES.len(), TABLE.iter().map(|(_, lines)| lines.len()).sum::<usize>());
        assert_eq!(Rule::of(&Method::GET, "/api/v1/sandboxes/{sandboxId}/copy").action, "file.read");
        assert_eq!(Rule::of(&Method::GET, "/api/v1/sandboxes/{sandboxId}/unheard-of").action, EVERYTHING);
    }
}
