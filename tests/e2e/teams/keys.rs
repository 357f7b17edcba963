//! Keys, the audit log, and the limits and encryption of the API itself.

use std::io::Read;

use serde_json::{Value, json};

use super::{User, each};
use crate::assert_contains;
use crate::harness::{Host, eventually, files_under, text};

#[test]
fn a_key_is_scoped_expires_rotates_and_is_revoked() {
    let host = Host::storage("");
    let ada = User::new(&host, "ada");
    let made = ada.json(&[
        "token",
        "create",
        "--name",
        "disks",
        "--action",
        "disk.read",
        "--action",
        "account.admin",
        "--ttl",
        "1h",
    ]);
    let (id, narrow) = (
        made["apiKey"]["id"].as_str().unwrap(),
        User::with_token(&host, made["secret"].as_str().unwrap().into()),
    );
    narrow.ok(&["disk", "ls"]);
    assert_contains!(narrow.fails(&["disk", "create", "d", "1M"]), "disk.write");
    assert_contains!(ada.fails(&["store", "stats"]), "only an operator");

    // It cannot make, or touch, a key that outranks it.
    let stronger = ada.json(&["token", "ls"])[0]["id"].as_str().unwrap().to_owned();
    for args in [
        &["token", "create", "--ttl", "1m"][..],
        &["token", "create", "--action", "disk.read", "--ttl", "2h"],
        &["token", "rotate", &stronger],
        &["token", "revoke", &stronger],
    ] {
        assert_contains!(narrow.fails(args), "no more, and last no longer");
    }
    for body in [
        json!({}),
        json!({"actions": []}),
        json!({"actions": ["exce"]}),
        json!({"preset": "ci", "sandboxIds": []}),
    ] {
        ada.is_refused("POST", "/api-keys/scoped", body, 400, "invalid_scope");
    }
    let brief = narrow.key(&["--action", "disk.read", "--ttl", "1s"]);
    eventually("the key expires", || brief.call("GET", "/disks", Value::Null).1["code"] == "api_key_expired");

    let rotated = User::with_token(&host, ada.ok(&["token", "rotate", id]));
    narrow.is_refused("GET", "/disks", Value::Null, 401, "unauthorized");
    rotated.get("/disks");
    let usage = ada.get(&format!("/api-keys/{id}/usage"));
    assert_eq!((&usage["expiresAt"], &usage["usage"]["requests"]), (&made["apiKey"]["expiresAt"], &json!(8)));
    ada.ok(&["token", "revoke", id]);
    rotated.is_refused("GET", "/disks", Value::Null, 401, "unauthorized");

    let local = host.json(&["token", "ls"])[0]["id"].as_str().unwrap().to_owned();
    assert_contains!(host.fails(1, &["token", "revoke", &local]), "daemon's home");
    host.ok(&["account", "suspend", "ada"]);
    ada.is_refused("GET", "/me", Value::Null, 403, "account_suspended");
    host.ok(&["account", "unsuspend", "ada"]);

    // What changes a key is in the log before it is answered.
    host.kill_daemon();
    let log = ada.json(&["audit"]);
    let has = |method: &str, path: &str, status: u16| {
        log.as_array().unwrap().iter().any(|entry| {
            json!([entry["login"], entry["method"], entry["path"], entry["status"]])
                == json!(["ada", method, path, status])
        })
    };
    assert!(has("DELETE", &format!("/api-keys/{id}"), 200) && has("POST", "/disks", 403), "{log:#}");
    assert_contains!(ada.fails(&["audit", "--all"]), "only an operator");
    host.ok(&["daemon", "stop"]);
    for file in
        files_under(&host.home).iter().filter_map(|name| std::fs::File::open(host.home.join(name)).ok())
    {
        let mut start = Vec::new();
        file.take(4 << 20).read_to_end(&mut start).unwrap();
        assert!(!text(&start).contains(&ada.token[9..]), "a secret is stored in the clear");
    }
}

#[test]
fn revoking_a_key_cuts_its_streams() {
    let host = Host::storage("");
    let ada = User::new(&host, "ada");
    ada.ok(&["disk", "create", "d", "1M"]);
    let mut session = ada.request("POST", "/disks/d/session").send().unwrap();
    assert_eq!(session.status(), 200);
    let keys = host.json(&["token", "ls", "--account", "ada"]);
    host.ok(&["token", "revoke", keys[0]["id"].as_str().unwrap()]);
    assert!(session.read_to_end(&mut Vec::new()).is_err(), "it ended as if it were whole");
}

#[test]
fn paths_bodies_and_rates_have_limits() {
    let host = Host::storage("[api]\nrequests_per_second = 1");
    let (ada, bob) = (User::new(&host, "ada"), User::new(&host, "bob"));
    ada.is_refused("GET", &format!("/sandboxes/{}", "a".repeat(20_000)), Value::Null, 414, "uri_too_long");
    let huge = ada.request("POST", "/disks").body(vec![b' '; (32 << 20) + 1]).send().unwrap();
    assert_eq!(huge.status(), 413);

    let codes: Vec<Value> = (0..200).map(|_| ada.call("GET", "/me", Value::Null).1["code"].clone()).collect();
    assert!(codes[..4].iter().all(Value::is_null) && codes.contains(&json!("rate_limited")), "{codes:?}");
    bob.get("/me");
    let operator = User::with_token(&host, host.ok(&["token", "create"]));
    (0..50).for_each(|_| drop(operator.get("/me")));
}

#[test]
fn the_api_speaks_tls_with_the_operators_certificate() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let host = Host::storage(&format!(
        "listen = \"127.0.0.1:{port}\"\n[api]\ncertificate = \"api.pem\"\nkey = \"api.key\""
    ));
    assert_contains!(host.fails(1, &["ls"]), "api.pem");
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    std::fs::write(host.home.join("api.pem"), made.cert.pem()).unwrap();
    std::fs::write(host.home.join("api.key"), made.signing_key.serialize_pem()).unwrap();
    let ada = User::new(&host, "ada");
    ada.ok(&["disk", "create", "d", "1M"]);

    let remote = |scheme: &str, trusted: bool| {
        let mut command = host.command(&["disk", "ls", "--json"]);
        command
            .env("SLIPWAY_URL", format!("{scheme}://127.0.0.1:{port}"))
            .env("SLIPWAY_TOKEN", &ada.token)
            .env("NO_PROXY", "*");
        command.envs(trusted.then(|| ("SSL_CERT_FILE", host.home.join("api.pem")))).output().unwrap()
    };
    let listed = remote("https", true);
    assert!(listed.status.success(), "{}", text(&listed.stderr));
    assert_eq!(each(&serde_json::from_slice(&listed.stdout).unwrap(), "name"), json!(["d"]));
    assert!(!remote("https", false).status.success() && !remote("http", true).status.success());
}
