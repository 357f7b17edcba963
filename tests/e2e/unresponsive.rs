//! `recover`, when a machine hangs or is lost.

use crate::assert_contains;
use crate::harness::{eventually, shared};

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
