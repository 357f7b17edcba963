//! `recover`, and the history of commands, when a machine hangs or the daemon dies.

use serde_json::{Value, json};

use crate::assert_contains;
use crate::harness::{alone, eventually, shared};

#[test]
fn recover_replaces_a_hung_machine_and_keeps_what_it_had_flushed() {
    let host = shared();
    let sandbox = host.minimal();
    sandbox.sh("echo flushed >file; sync");
    assert_contains!(host.fails(1, &["recover", &sandbox.id]), "answers");

    let hung = sandbox.vmms();
    host.on_machine(&format!("kill -STOP {}", hung[0]));
    sandbox.verb("recover", &[]);
    assert_eq!(sandbox.sh("cat file"), "flushed");
    assert!(!sandbox.vmms().contains(&hung[0]));

    sandbox.kill_vmm();
    eventually("the machine is known to be lost", || sandbox.state() == "error");
    sandbox.verb("recover", &[]);
    assert_eq!(sandbox.sh("cat file"), "flushed");
}

#[test]
fn a_detached_command_is_recorded_across_a_daemons_death() {
    let host = alone();
    let sandbox = host.minimal();
    sandbox.sh("mkfifo gate");
    let request = json!({"command": "echo before; read <gate; echo after", "detached": true});
    let (_, started) = host.call("POST", &format!("/sandboxes/{}/commands", sandbox.id), request);
    let route =
        format!("/sandboxes/{}/command-history/{}/logs", sandbox.id, started["commandId"].as_str().unwrap());
    let logs = || host.call("GET", &route, Value::Null).1;
    eventually("its first line is stored", || logs()["data"] == "before\n");

    host.kill_daemon();
    sandbox.sh("echo >gate");
    eventually("its end is stored", || logs()["done"] == true);
    assert_eq!(logs()["data"], "before\nafter\n");
}
