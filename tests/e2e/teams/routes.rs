//! Every route of the OpenAPI document, called by those who must not get through. A new route is called without
//! being named here, and one with a new kind of parameter fails until it is given something to aim at.

use serde_json::{Value, json};

use super::User;
use crate::harness::{eventually, shared};

const TOKENLESS: &[&str] = &[
    "GET /openapi.json",
    "GET /transfers",
    "PUT /transfers",
    "POST /dashboard/sign-in",
    "GET /health",
    "GET /health/live",
    "GET /health/ready",
];
/// The name is of something new, in the caller's own account.
const NAMES_ITS_OWN: &[&str] = &["PUT /images/{name}", "POST /images/{name}/pull", "PUT /disks/{disk}/image"];
const OPERATORS: &[&str] = &["/store", "/daemon/", "/wallets", "/accounts", "/hosts"];
/// Reads that a read-only key may not make, as they show secrets or take more than a look.
const NOT_MERE_READS: &[&str] =
    &["/environments", "/secrets", "/webhooks", "/audit", "/api-keys/", "/command", "/exec", "/host"];

#[test]
fn no_route_lets_the_wrong_caller_through() {
    let host = shared();
    let [ada, removed, other] =
        ["routes-ada", "routes-removed", "routes-other"].map(|login| User::new(&host, login));
    let org = host.ok(&["org", "create", "routes", "--owner", "routes-ada"]);
    ada.ok(&["org", "add", &org, "routes-removed"]);
    for member in [&ada, &removed] {
        member.ok(&["org", "switch", &org]);
    }
    let expired = ada.key(&["--ttl", "1s"]);
    let read_only = ada.key(&["--preset", "read-only"]);
    let text = |value: &Value| value.as_str().unwrap().to_owned();

    // The member who is about to be removed makes it all, and so once had every right to it.
    let sandbox = removed.minimal(&[]);
    let snapshot = removed.ok(&["snapshot", "take", &sandbox]);
    removed.ok(&["snapshot", "save", &sandbox, "routes-name"]);
    removed.ok(&["disk", "create", "routes-disk", "1M"]);
    let fork = removed.ok(&["fork", &sandbox]);
    let deletion =
        removed.request("DELETE", &format!("/sandboxes/{fork}")).header("X-Ascii-Confirm-Delete", &fork);
    let deletion = text(&deletion.send().unwrap().json::<Value>().unwrap()["operation"]["id"]);
    let targets = [
        ("sandboxId", sandbox.clone()),
        ("snapshotId", snapshot.clone()),
        ("name", "routes-name".into()),
        ("disk", "routes-disk".into()),
        ("operationId", deletion),
        (
            "environmentId",
            text(
                &removed.call("POST", "/environments", json!({"name": "routes"})).1["environments"][0]["id"],
            ),
        ),
        ("org", org.clone()),
        ("hostId", text(&host.json(&["hosts"])[0]["id"])),
        ("account", text(&ada.get("/me")["user"]["id"])),
        ("apiKeyId", text(&ada.json(&["token", "ls"])[0]["id"])),
        ("webhookId", ada.ok(&["webhook", "create", "https://localhost:1/"])),
    ];
    let bodies = [
        ("POST /sandboxes", json!({"from": "routes-name"})),
        ("POST /disks", json!({"name": "copy", "from": snapshot})),
        ("POST /saved-snapshots", json!({"name": "copy", "sandboxId": sandbox})),
        ("POST /named-snapshots", json!({"name": "copy", "sandboxId": sandbox})),
        ("POST /api-keys/scoped", json!({"preset": "admin", "sandboxIds": [sandbox]})),
        ("PUT /environments/{environmentId}/vars/{key}", json!({"value": "theirs"})),
        ("PUT /environments/{environmentId}/secret-files", json!({"path": "a", "contents": "theirs"})),
        ("POST /environments/{environmentId}/repos", json!({"repositoryId": "https://localhost:1/a.git"})),
        ("POST /orgs", json!({"name": "theirs"})),
        ("PATCH /orgs/active", json!({"org": org})),
    ];
    ada.ok(&["org", "remove", &org, "routes-removed"]);
    eventually("the key expires", || expired.call("GET", "/me", Value::Null).0 == 401);

    let (stranger, document) = (User::with_token(&host, "boat_unknown".into()), ada.get("/openapi.json"));
    let (mut wrong, mut routes) = (Vec::new(), 0);
    for (template, operations) in document["paths"].as_object().unwrap() {
        let parameters: Vec<&str> = template.split(['{', '}']).skip(1).step_by(2).collect();
        let target = parameters.first().map(|first| match targets.iter().find(|(name, _)| name == first) {
            Some((_, value)) => value.as_str(),
            None => panic!("give {template} something of the organization's as its {first}"),
        });
        let values = target.into_iter().chain(std::iter::repeat("a"));
        let fill = |path: String, (name, value): (&&str, &str)| path.replace(&format!("{{{name}}}"), value);
        let path = parameters.iter().zip(values).fold(template.clone(), fill);

        for method in operations.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let route = format!("{method} {template}");
            let body = bodies.iter().find(|(known, _)| *known == route).map(|(_, body)| body);
            let mut expect = |who: &str,
                              user: &User,
                              org: Option<&str>,
                              right: &dyn Fn(u16, &str) -> bool| {
                let request =
                    user.request(&method, &path).header("X-Ascii-Confirm-Delete", target.unwrap_or("none"));
                let request = request.query(&[("path", template.ends_with("/secret-files").then_some("a"))]);
                let request = org.into_iter().fold(request, |request, org| request.header("X-Boat-Org", org));
                let request = body.into_iter().fold(request, |request, body| request.json(body));
                let reply = request.header("Upgrade", "nbd").send().unwrap();
                let (status, reply) = (reply.status().as_u16(), reply.text().unwrap());
                if (status >= 500 && !template.starts_with("/health")) || !right(status, &reply) {
                    wrong.push(format!(
                        "{route} as {who}: {status} {}",
                        reply.chars().take(200).collect::<String>()
                    ));
                }
            };
            routes += 1;
            if TOKENLESS.contains(&route.as_str()) {
                expect("a stranger", &stranger, None, &|status, _| {
                    status >= 400 || template == "/openapi.json" || template.starts_with("/health")
                });
                continue;
            }
            expect("a stranger", &stranger, None, &|status, _| status == 401);
            expect("an expired key", &expired, None, &|status, _| status == 401);

            let is_operators = OPERATORS.iter().any(|start| template.starts_with(start));
            let only_reads = (method == "GET"
                || template.ends_with("/download-url")
                || template.starts_with("/dashboard/"))
                && !is_operators
                && !NOT_MERE_READS.iter().any(|part| template.contains(part));
            // That it finds them also shows that the targets are real.
            let found = |status| status != 404 || parameters.len() > 1;
            expect("a read-only key", &read_only, None, &|status, _| match only_reads {
                true => status != 401 && status != 403 && found(status),
                false => status == 403,
            });

            let aimed = (target.is_some() && !NAMES_ITS_OWN.contains(&route.as_str())) || body.is_some();
            for (who, user) in [("another account", &other), ("a removed member", &removed)] {
                expect(who, user, Some(org.as_str()), &|status, _| status == 403 || status == 404);
                expect(who, user, None, &|status, reply| match (is_operators, aimed) {
                    (true, _) => status == 403,
                    (_, true) => status == 403 || status == 404,
                    // It repeats the paths that this caller tried, and must show nobody else's.
                    _ if template == "/audit" => !reply.contains("routes-ada"),
                    // A host is nobody's, and the daemon's status names the one that answered.
                    _ => {
                        let mut owned = targets.iter().filter(|(name, _)| *name != "hostId");
                        status >= 400 || owned.all(|(_, value)| !reply.contains(value.as_str()))
                    }
                });
            }
        }
    }
    let after = ada.run(&["exec", &sandbox, "--", "true"]);
    host.ok(&["org", "rm", &org, "--yes"]);
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(routes > 100 && after.status.success(), "{routes} routes");
}
