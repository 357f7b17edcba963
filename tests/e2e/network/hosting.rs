//! Public URLs and forwarded ports.

use std::sync::Once;

use reqwest::{Certificate, Url};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{BASE, Forward, WORLD, visit};
use crate::assert_contains;
use crate::harness::{Host, noise, text};

/// Starts `server.py`, which has a port for each test.
fn serve() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let script = r#"read -r line < <(python3 -c "$0" 2>/tmp/server.log); [ "$line" = listening ]"#;
        BASE.verb("exec", &["--", "bash", "-c", script, include_str!("server.py")]);
    });
}

#[test]
fn a_private_url_wants_its_token_and_never_shows_it_to_the_guest() {
    serve();
    let url = BASE.verb("host", &["8001"]);
    assert_eq!(BASE.verb("host", &["8001"]), url);
    let (bare, token) = url.split_once("/?_token=").unwrap();
    assert!(!BASE.verb("host", &[]).contains(token));
    let api_token = format!("Authorization: Bearer {}", WORLD.sh("cat home/token"));
    assert_eq!(visit(bare, &[]).0, 401);
    assert_eq!(visit(&format!("{bare}/?_token=wrong"), &["-H", &api_token]).0, 401);

    let (status, seen) = visit(&format!("{bare}/a?b=1&_token={token}&c=2"), &["-H", &api_token, "-c", "jar"]);
    assert_eq!((status, seen.lines().next()), (200, Some("/a?b=1&c=2")));
    assert_contains!(seen, "x-forwarded-proto: https");
    assert!(!seen.contains("boat_"), "{seen}");
    let (status, seen) = visit(bare, &["-b", "jar", "-b", "mine=1", "-H", &format!("Origin: {bare}")]);
    assert!(status == 200 && seen.contains("cookie: mine=1") && !seen.contains(token), "{seen}");
    assert_eq!(visit(bare, &["-b", "jar", "-H", "Origin: https://bx-22222222-80.sandboxes.test"]).0, 401);
    let embedded = ["-b", "jar", "-H", "Sec-Fetch-Site: same-site", "-H", "Sec-Fetch-Dest: script"];
    assert_eq!(visit(bare, &embedded).0, 401);
    assert_eq!(visit(&url, &["-H", "Sec-Fetch-Dest: iframe"]).0, 302);
    let (status, head) = visit(&url, &["-i", "-H", "Sec-Fetch-Dest: document"]);
    assert!(status == 302 && head.contains(&format!("location: {bare}/\r")), "{head}");

    let other = BASE.verb("host", &["8009"]);
    assert_eq!(visit(&other, &[]).0, 502);
    assert_eq!(visit(&format!("{}={token}", other.split_once('=').unwrap().0), &[]).0, 401);
    BASE.verb("host", &["8001", "--remove"]);
    assert_eq!(visit(&url, &[]).0, 404);
    assert_ne!(BASE.verb("host", &["8001"]), url);
    assert_eq!(visit(&url, &[]).0, 401);
}

#[test]
fn a_public_url_streams_and_carries_websockets() {
    serve();
    let url: Url = BASE.verb("host", &["8002", "--public"]).parse().unwrap();
    // The guest trusts the operator's authority, and the API is not at this origin.
    assert_contains!(BASE.sh(&format!("curl -fsS {url}api/v1/sandboxes")), "/api/v1/sandboxes");

    let authority =
        Certificate::from_pem(&std::fs::read(WORLD.host.home.join("authority.pem")).unwrap()).unwrap();
    let client = reqwest::Client::builder().tls_certs_only([authority]).no_proxy();
    let client = client.resolve(url.domain().unwrap(), ([127, 0, 0, 1], 0).into()).build().unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        // The server holds back the rest until it gets a POST.
        let mut stream = client.get(url.join("stream").unwrap()).send().await.unwrap();
        assert_eq!(stream.chunk().await.unwrap().unwrap(), "first");
        let body = noise("post", 2 << 20);
        let echo = client.post(url.clone()).body(body.clone()).send().await.unwrap();
        assert!(echo.bytes().await.unwrap() == body);
        assert_eq!(stream.text().await.unwrap(), "last");

        let request = client.get(url).header("Connection", "upgrade").header("Upgrade", "websocket");
        let response = request.header("Sec-WebSocket-Key", "dGhlIHNhbXBsZSBub25jZQ==").send().await.unwrap();
        assert_eq!(response.headers()["sec-websocket-accept"], "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
        let (mut socket, mut reply) = (response.upgrade().await.unwrap(), Vec::new());
        socket.write_all(b"\x81\x82\0\0\0\0hi").await.unwrap();
        socket.read_to_end(&mut reply).await.unwrap();
        assert_eq!(reply, b"\x81\x02hi");
    });
}

#[test]
fn a_forwarded_port_carries_bytes_both_ways() {
    serve();
    let (forward, body) = (Forward::to(&BASE, 8003), noise("forward", 2 << 20));
    let client =
        reqwest::blocking::Client::builder().tls_certs_only([]).no_proxy().timeout(None).build().unwrap();
    let echo = client.post(format!("http://{}", forward.address)).body(body.clone()).send().unwrap();
    assert!(echo.bytes().unwrap() == body);
    assert!(client.get(format!("http://{}", Forward::to(&BASE, 8009).address)).send().is_err());
    assert_contains!(
        WORLD.host.fails(1, &["forward", &BASE.id, &format!("{}:1", forward.address)]),
        "in use"
    );
}

#[test]
fn without_settings_a_local_authority_serves_localhost_on_a_port_that_lasts() {
    let host = Host::storage("");
    let mut port = None;
    for _ in 0..2 {
        host.ok(&["ls"]);
        let port = port.get_or_insert_with(|| {
            std::fs::copy(host.home.join("authority-slipway.localhost.pem"), host.folder.join("trusted"))
                .unwrap();
            std::fs::read_to_string(host.home.join("hosting-port")).unwrap()
        });
        let url = format!("https://bx-22222222-80.slipway.localhost:{port}");
        let options = ["-sS", "--noproxy", "*", "--connect-to", "::127.0.0.1:", "--cacert", "trusted", &url];
        let output = host.program("curl", &options).output().unwrap();
        assert_eq!(text(&output.stdout), "No sandbox is hosted at this address.", "{}", text(&output.stderr));
        host.ok(&["daemon", "stop"]);
    }
}
