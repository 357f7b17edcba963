//! Bad requests get a clear error at once, and leave nothing behind.

use serde_json::{Value, json};

use crate::assert_contains;
use crate::harness::{Host, SIZE, shared};

#[test]
fn an_impossible_request_names_its_cause_and_creates_nothing() {
    let host = shared();
    let cases: [(i32, &[&str], &str); 11] = [
        (1, &["--image", "ubuntu"], "there is no image \"ubuntu\""),
        (1, &["--cpus", "17"], "1 to 16 vCPUs"),
        (1, &["--cpus", "0"], "1 to 16 vCPUs"),
        (1, &["--memory", "33G"], "MiB of memory"),
        (1, &["--memory", "1M"], "MiB of memory"),
        (1, &["--disk", "252G"], "1 to 251 GiB"),
        (1, &["--disk", "1G"], "at least 2 GiB"),
        (1, &["--ttl", "31d"], "30 days"),
        (1, &["--env", "A B=secret"], "\"A B\""),
        (2, &["--memory", "512"], "whole number of MiB"),
        (2, &["--type", "huge"], "small, default"),
    ];
    for (status, flags, cause) in cases {
        assert_contains!(host.fails(status, &[&["new", "--label", "test=refused"], flags].concat()), cause);
    }
    let missing =
        [&["run", "--image", "minimal", "--label", "test=refused"], &SIZE[..], &["--", "no-such-program"]]
            .concat();
    assert_contains!(host.fails(127, &missing), "no-such-program");
    assert_eq!(host.json(&["ls", "--all", "--label", "test=refused"]), json!([]));

    for verb in ["info", "stop", "resume", "fork", "logs", "wait"] {
        assert_contains!(host.fails(1, &[verb, "bx_22222222"]), "there is no sandbox \"bx_22222222\"");
    }
    assert_contains!(
        host.fails(125, &["exec", "nameless", "--", "true"]),
        "there is no sandbox \"nameless\""
    );
}

#[test]
fn the_api_wants_a_token_and_refuses_in_boats_envelope() {
    let host = Host::storage("");
    let url = host.json(&["connect"])["BOAT_API_BASE"].as_str().unwrap().to_owned();
    let list = |token: Option<&str>| {
        let request =
            reqwest::blocking::Client::builder().no_proxy().build().unwrap().get(format!("{url}/sandboxes"));
        token.into_iter().fold(request, |request, token| request.bearer_auth(token)).send().unwrap()
    };
    assert_eq!([list(None), list(Some("boat_wrong"))].map(|reply| reply.status().as_u16()), [401, 401]);
    assert_eq!(list(Some(&host.ok(&["token", "create"]))).status(), 200);

    let cases = [
        ("POST", "/sandboxes", json!({"colour": "red"}), 400, "invalid_json"),
        ("POST", "/sandboxes", Value::Null, 503, "no_hypervisor"),
        ("GET", "/sandboxes?colour=red", Value::Null, 400, "invalid_query"),
        ("GET", "/sandboxes?limit=0", Value::Null, 400, "invalid_query"),
        ("DELETE", "/sandboxes/bx_22222222", Value::Null, 409, "delete_confirmation_required"),
        ("GET", "/nowhere", Value::Null, 404, "not_found"),
    ];
    for (method, path, body, status, code) in cases {
        let (got, reply) = host.call(method, path, body);
        assert_eq!(
            json!([got, reply["ok"], reply["code"], reply["error"]["status"]]),
            json!([status, false, code, status]),
            "{reply}"
        );
        assert!(reply["requestId"].as_str().unwrap().starts_with("req_"));
    }
}

#[test]
fn a_mistake_in_the_settings_is_named_with_its_line() {
    let host = Host::storage("\u{feff}spares = 1\r\nsave_evry = \"1m\"\r\n");
    let error = host.fails(1, &["ls"]);
    assert!(
        error.contains("config.toml") && error.contains("line 2") && error.contains("save_evry"),
        "{error}"
    );
    assert_eq!(host.run(&["doctor"]).status.code(), Some(1));

    host.configure("\u{feff}spares = 1\r\nsave_every = \"2 minutes\"\r\n");
    assert_contains!(host.fails(1, &["serve", "--listen", "0.0.0.0:0"]), "insecure_http");
    host.ok(&["ls"]);
    host.ok(&["doctor"]);
}
