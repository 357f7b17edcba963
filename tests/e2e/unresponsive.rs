//! `recover` and `stop`, when a machine hangs or is lost.

use serde_json::json;

use crate::assert_contains;
use crate::harness::{eventually, shared, text};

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
fn a_stop_that_waits_for_a_hung_machine_can_be_called_off_or_ends_with_what_was_flushed() {
    let host = shared();
    let sandbox = host.minimal();
    sandbox.sh("echo flushed >file; sync; touch /dev/shm/alive");
    let vmm = sandbox.vmms()[0];
    let signal = |name: &str| host.on_machine(&format!("kill -{name} {vmm}"));
    let post = |verb: &str| host.call("POST", &format!("/sandboxes/{}/{verb}", sandbox.id), json!({})).0;

    signal("STOP");
    assert_eq!((post("stop"), post("resume")), (202, 202));
    signal("CONT");
    assert_eq!(sandbox.sh("echo more >>file; sync; ls /dev/shm"), "alive");
    assert_eq!(sandbox.vmms(), [vmm]);

    signal("STOP");
    let stop = host.run(&["stop", &sandbox.id]);
    assert_contains!(text(&stop.stderr), "had not flushed are lost");
    assert_eq!((sandbox.state(), sandbox.vmms()), ("archived".into(), Vec::new()));
    sandbox.resume();
    assert_eq!(sandbox.sh("cat file"), "flushed\nmore");
}
