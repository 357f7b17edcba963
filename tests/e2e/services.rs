//! `base`, with systemd as its init.

use crate::assert_contains;
use crate::harness::shared;

const UNIT: &str = "[Service]\nExecStart=/bin/sh -c 'echo started >> /var/starts; trap \"echo ended >> /var/starts\" TERM; sleep infinity & wait'\n\
                    [Install]\nWantedBy=multi-user.target";

#[test]
fn systemd_starts_behind_the_first_commands_and_brings_services_back() {
    let host = shared();
    let sandbox = host.create("base", &["--no-auto-stop"]);
    // Neither waits for services first: each has to wait by itself.
    let early = "echo a > /tmp/early; echo b | sudo tee /run/early >/dev/null; docker info --format {{.OSType}} & systemctl is-active dbus.socket; wait";
    let mut answers: Vec<String> = sandbox.sh(early).lines().map(Into::into).collect();
    answers.sort();
    assert_eq!(answers, ["active", "linux"]);
    sandbox.verb("wait", &["--for", "services"]);
    assert_eq!(
        sandbox.sh("cat /proc/1/comm /tmp/early /run/early; systemctl --failed --plain --no-legend"),
        "systemd\na\nb"
    );
    assert_eq!(
        sandbox.sh("for tool in git python3 node cc curl ssh; do command -v $tool; done | wc -l"),
        "6"
    );

    sandbox.root(&format!(
        "cat > /etc/systemd/system/probe.service <<'END'\n{UNIT}\nEND\nsystemctl enable --now probe"
    ));
    let host_key =
        sandbox.sh("until [ -s /var/starts ]; do sleep 0.2; done; cat /etc/ssh/ssh_host_ed25519_key.pub");
    sandbox.stop();
    sandbox.resume();
    assert_eq!(sandbox.sh("systemctl is-active probe"), "active");
    assert_eq!(sandbox.sh("cat /etc/ssh/ssh_host_ed25519_key.pub"), host_key);

    sandbox.verb("stop", &["--shutdown"]);
    let fork = sandbox.fork();
    assert_contains!(fork.sh("cat /var/starts"), "started\nstarted\nended");
    assert_ne!(fork.sh("cat /etc/ssh/ssh_host_ed25519_key.pub; true"), host_key);
}
