//! systemd and Docker in a guest. Each start of them is slow, so one test makes the most of three.

use super::{WORLD, visit};
use crate::assert_contains;
use crate::harness::{Sandbox, eventually};
use crate::history::{newest, pull};

/// What `docker save` would write for an image that holds a static busybox and one page.
const IMAGE: &str = r#"mkdir -p image/root/www; cd image; cp "$(command -v busybox)" root; echo served >root/www/index.html
    tar -C root -cf layer.tar .
    echo '{"architecture": "amd64", "os": "linux", "config": {"Entrypoint": ["/busybox"]},
      "rootfs": {"type": "layers", "diff_ids": ["sha256:'$(sha256sum <layer.tar | cut -c-64)'"]}}' >config.json
    echo '[{"Config": "config.json", "RepoTags": ["web:1"], "Layers": ["layer.tar"]}]' >manifest.json
    tar -cf ../site/image.tar manifest.json config.json layer.tar; head -c 3000000 /dev/urandom >../site/large"#;

const UNIT: &str = "[Service]\nExecStart=/bin/sh -c 'echo started >> /var/starts; trap \"echo ended >> /var/starts\" TERM; sleep infinity & wait'\n\
                    [Install]\nWantedBy=multi-user.target";

/// One for each restart policy but `web`'s, and one that is never started.
const IDLE_CONTAINERS: &str = "idle='--network none --stop-signal KILL web:1 sleep 9999'
    for policy in always unless-stopped on-failure; do docker run -d --name $policy --restart $policy $idle || exit; done
    docker run -d --name temporary --rm $idle && docker create --name unstarted $idle";
const HOST_KEY: &str = "cat /etc/ssh/ssh_host_ed25519_key.pub";

fn systemd_starts_behind_the_first_commands(sandbox: &Sandbox) {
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
}

#[track_caller]
fn assert_all_is_back(sandbox: &Sandbox, url: &str) {
    sandbox.verb("wait", &["--for", "services"]);
    let format = "{{.State.Running}} {{.HostConfig.RestartPolicy.Name}} {{.HostConfig.AutoRemove}}";
    let names = "web always unless-stopped on-failure temporary unstarted";
    assert_eq!(
        sandbox.sh(&format!("systemctl is-active probe; docker inspect -f '{format}' {names}")),
        "active\ntrue no false\ntrue always false\ntrue unless-stopped false\ntrue on-failure false\n\
         true no true\nfalse no false"
    );
    eventually("the container serves", || visit(url, &[]) == (200, "served".into()));
}

#[test]
fn containers_and_services_come_back_after_a_resume_and_in_a_fork() {
    let (files, sandbox) = (WORLD.url(), WORLD.host.create("base", &[]));
    systemd_starts_behind_the_first_commands(&sandbox);
    sandbox.root(&format!(
        "cat > /etc/systemd/system/probe.service <<'END'\n{UNIT}\nEND\nsystemctl enable --now probe"
    ));
    let host_key = sandbox.sh(&format!("until [ -s /var/starts ]; do sleep 0.2; done; {HOST_KEY}"));
    WORLD.sh(IMAGE);
    sandbox.sh(&format!("curl -fsSO {files}/image.tar && docker load -i image.tar"));
    sandbox.sh(IDLE_CONTAINERS);
    sandbox.sh("docker run -d --name web --stop-signal KILL -p 8080:80 web:1 httpd -f -h /www");
    let fetched = sandbox.sh(&format!("docker exec web /busybox wget -qO- {files}/large | sha256sum"));
    assert_eq!(fetched, WORLD.sh("sha256sum <site/large"));
    let url = sandbox.verb("host", &["8080"]);
    assert_eq!(visit(&url, &[]), (200, "served".into()));
    std::fs::write(WORLD.host.folder.join("before_stop"), sandbox.verb("ssh", &["--config"])).unwrap();

    sandbox.stop();
    assert_eq!(visit(&url, &[]).0, 503);
    sandbox.resume();
    assert_eq!(
        WORLD.sh(&format!(
            "ssh -F before_stop {} docker ps -a -f name=web --format {{{{.Names}}}}",
            sandbox.id
        )),
        "web"
    );
    assert_all_is_back(&sandbox, &url);
    assert_eq!(sandbox.sh(HOST_KEY), host_key);

    let fork = sandbox.fork();
    // The held program is the command itself here, and not a shell's child.
    assert_contains!(
        fork.verb("exec", &["--tty", "--", "systemctl", "--no-pager", "is-active", "probe"]),
        "active"
    );
    drop(sandbox);
    assert_eq!(fork.verb("host", &[]), "");
    assert_all_is_back(&fork, &fork.verb("host", &["8080"]));
    assert_ne!(fork.sh(HOST_KEY), host_key);
    fork.verb("stop", &["--shutdown"]);
    assert_contains!(pull(&WORLD.host, &newest(&fork), "/var/starts"), "started\nstarted\nstarted\nended");
}
