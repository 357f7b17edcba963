//! OpenSSH, scp and rsync.

use serde_json::json;

use super::{BASE, WORLD};
use crate::assert_contains;
use crate::harness::{Host, noise, text};

#[test]
fn ssh_scp_and_rsync_work_through_the_printed_entry() {
    let (host, id) = (&WORLD.host, &BASE.id);
    let output =
        host.run_with_input(&["ssh", id, "--", "whoami; echo $SLIPWAY_SANDBOX; cat; exit 7"], b"piped");
    assert_eq!(text(&output.stdout), format!("user\n{id}\npiped"), "{}", text(&output.stderr));
    assert_eq!(output.status.code(), Some(7));

    let bytes = noise("ssh", 1 << 20);
    std::fs::write(host.folder.join("ssh_config"), BASE.verb("ssh", &["--config"])).unwrap();
    std::fs::write(host.folder.join("sent"), &bytes).unwrap();
    WORLD.sh(&format!(
        "unset SLIPWAY_HOME; scp -F ssh_config sent {id}:; rsync -e 'ssh -F ssh_config' {id}:sent returned"
    ));
    assert!(std::fs::read(host.folder.join("returned")).unwrap() == bytes);
    assert_eq!(BASE.sh("sort .ssh/authorized_keys | uniq -d"), "");
}

/// A guest of four vCPUs would take most of the CPU that the other tests here share.
#[test]
fn boats_client_creates_a_default_sandbox_and_logs_in() {
    crate::sdk::pytest(&Host::new(""), "defaults");
}

#[test]
fn a_sandbox_without_a_server_or_closed_to_it_says_so() {
    let (host, sandbox) = (&WORLD.host, WORLD.host.minimal());
    assert_contains!(host.fails(1, &["ssh", &sandbox.id]), "SSH");
    host.call("PUT", &format!("/sandboxes/{}/network", sandbox.id), json!({"inbound": "boat-only"}));
    assert_contains!(host.fails(1, &["ssh", &sandbox.id]), "network policy");
}
