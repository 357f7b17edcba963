//! Docker in a guest.

use super::{WORLD, visit};
use crate::harness::eventually;

/// What `docker save` would write for an image that holds a static busybox and one page.
const IMAGE: &str = r#"mkdir -p image/root/www; cd image; cp "$(command -v busybox)" root; echo served >root/www/index.html
    tar -C root -cf layer.tar .
    echo '{"architecture": "amd64", "os": "linux", "config": {"Entrypoint": ["/busybox"]},
      "rootfs": {"type": "layers", "diff_ids": ["sha256:'$(sha256sum <layer.tar | cut -c-64)'"]}}' >config.json
    echo '[{"Config": "config.json", "RepoTags": ["web:1"], "Layers": ["layer.tar"]}]' >manifest.json
    tar -cf ../site/image.tar manifest.json config.json layer.tar; head -c 3000000 /dev/urandom >../site/large"#;

#[test]
fn a_container_serves_a_published_port_again_after_a_resume_and_in_a_fork() {
    let (files, sandbox) = (WORLD.url(), WORLD.host.create("base", &[]));
    WORLD.sh(IMAGE);
    sandbox.sh(&format!("curl -fsSO {files}/image.tar && docker load -i image.tar"));
    sandbox.sh("docker run -d --name web -p 8080:80 web:1 httpd -f -h /www");
    let fetched = sandbox.sh(&format!("docker exec web /busybox wget -qO- {files}/large | sha256sum"));
    assert_eq!(fetched, WORLD.sh("sha256sum <site/large"));
    let url = sandbox.verb("host", &["8080"]);
    assert_eq!(visit(&url, &[]), (200, "served".into()));
    std::fs::write(WORLD.host.folder.join("before_stop"), sandbox.verb("ssh", &["--config"])).unwrap();

    sandbox.stop();
    assert_eq!(visit(&url, &[]).0, 503);
    sandbox.resume();
    assert_eq!(
        WORLD.sh(&format!("ssh -F before_stop {} docker ps -a --format {{{{.Names}}}}", sandbox.id)),
        "web"
    );
    eventually("the container serves at the same URL", || visit(&url, &[]) == (200, "served".into()));

    let fork = sandbox.fork();
    drop(sandbox);
    assert_eq!(fork.verb("host", &[]), "");
    let url = fork.verb("host", &["8080"]);
    fork.verb("wait", &["--for", "services"]);
    eventually("the fork's container serves", || visit(&url, &[]) == (200, "served".into()));
}
