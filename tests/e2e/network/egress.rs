//! What a guest reaches, and what its policy keeps from it.

use std::io::{ErrorKind, Read, Write};

use serde_json::{Value, json};

use super::{WORLD, listen, queries_for};
use crate::assert_contains;
use crate::harness::{Host, Sandbox, eventually};

fn connects(sandbox: &Sandbox, host: &str, port: u16) -> bool {
    sandbox.sh(&format!("if : </dev/tcp/{host}/{port}; then echo yes; fi")) == "yes"
}

/// How many of two lookups succeed, one over UDP and one over TCP.
fn lookups(sandbox: &Sandbox, name: &str) -> usize {
    sandbox.sh(&format!("getent hosts {name}; RES_OPTIONS=use-vc getent hosts {name}; true")).lines().count()
}

#[test]
fn a_policy_binds_connections_and_lookups_and_changes_while_the_sandbox_runs() {
    let (host, web) = (&WORLD.host, WORLD.web_port);
    let sandbox = host.create("minimal", &["--network", "deny"]);
    assert_eq!(lookups(&sandbox, "denied.example.test"), 0);
    assert_eq!(queries_for("denied"), 0);
    assert!(!connects(&sandbox, "198.19.0.1", web));

    assert_eq!(sandbox.verb("network", &["--allow", "*.Allowed.test"]), "allow *.allowed.test");
    assert!(!connects(&sandbox, "198.19.0.1", web), "no allowed name has led to this address yet");
    assert_eq!((lookups(&sandbox, "www.allowed.test"), queries_for("allowed")), (2, 2));
    assert!(connects(&sandbox, "www.allowed.test", web));
    let fork = sandbox.fork();
    assert_eq!((lookups(&fork, "unlisted.example.test"), queries_for("unlisted")), (0, 0));
    assert!(connects(&fork, "allowed.test", web));
    assert_ne!(fork.info()["ip"], sandbox.info()["ip"]);

    for (range, reaches) in [("198.19.0.0/31", true), ("198.19.0.2/31", false)] {
        sandbox.verb("network", &["--allow", range]);
        assert_eq!(connects(&sandbox, "198.19.0.1", web), reaches, "{range}");
    }

    sandbox.verb("network", &["open"]);
    let datagrams = &WORLD.datagrams;
    let ask = format!(
        "exec 3<>/dev/udp/host.slipway.internal/{}; echo ping >&3; head -n1 <&3",
        datagrams.local_addr().unwrap().port()
    );
    std::thread::scope(|scope| {
        let answer = scope.spawn(|| sandbox.sh(&ask));
        let mut heard = [0; 5];
        datagrams.set_read_timeout(Some(std::time::Duration::from_secs(300))).unwrap();
        datagrams.send_to(b"pong\n", datagrams.recv_from(&mut heard).unwrap().1).unwrap();
        assert_eq!((&heard, answer.join().unwrap().as_str()), (b"ping\n", "pong"));
    });
    let (closed, closed_port) = listen();
    assert!(!connects(&sandbox, "host.slipway.internal", closed_port));
    closed.set_nonblocking(true).unwrap();
    assert_eq!(closed.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    let spare = WORLD.spare.local_addr().unwrap().port();
    let echo = format!("cat <>/dev/tcp/host.slipway.internal/{spare} >&0 2>/tmp/cut");
    sandbox.verb("exec", &["--detach", "--", "bash", "-c", &echo]);
    let (mut stream, _) = WORLD.spare.accept().unwrap();
    stream.write_all(b"!").unwrap();
    stream.read_exact(&mut [0]).unwrap();
    let (status, reply) =
        host.call("PUT", &format!("/sandboxes/{}/network", sandbox.id), json!({"mode": "deny"}));
    assert_eq!((status, &reply["network"]["status"]), (200, &json!("enforced")));
    assert!(!matches!(stream.read(&mut [0]), Ok(1..)));
    eventually("the guest sees the reset", || sandbox.sh("cat /tmp/cut").contains("reset"));
}

#[test]
fn bad_policies_and_settings_are_refused_with_the_reason() {
    let host = &WORLD.host;
    assert_contains!(host.fails(1, &["new", "--allow", "https://example.test"]), "is not a domain");
    assert_contains!(host.fails(2, &["new", "--network", "open", "--allow", "a.test"]), "--allow");
    let many: Vec<_> = (0..101).map(|n| format!("n{n}.test")).collect();
    let policies = [
        json!({"mode": "allow"}),
        json!({"mode": "shut"}),
        json!({"mode": "deny", "allow": ["a.test"]}),
        json!({"mode": "allow", "allow": many}),
    ];
    for network in policies {
        let (status, reply): (u16, Value) = host.call("POST", "/sandboxes", json!({"network": network}));
        assert_eq!((status, reply["code"].as_str()), (400, Some("invalid_network_policy")), "{network}");
    }
    for (settings, reason) in [
        ("[network]\nopen = ['10.0.0.0/40']", "CIDR range"),
        ("[hosting]\ncertificate = 'absent.pem'\nkey = 'absent.key'", "absent.pem"),
    ] {
        assert_contains!(Host::storage(settings).fails(1, &["ls"]), reason);
    }
}
