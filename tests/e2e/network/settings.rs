//! The operator's name servers, proxy, authorities and mirror, as image builds, pulls and the bucket use them.
//! One server plays the mirror, the registry and the bucket. It notes who got through to it, and refuses them.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::{CERTIFICATES, listen, name_server, serve};
use crate::assert_contains;
use crate::harness::{Host, text};

type Log = Arc<Mutex<Vec<String>>>;

/// Runs the calling test again with a network that has only loopback, so that a client that ignores a setting
/// reaches nobody. False in that second run.
fn rerun_isolated() -> bool {
    if std::env::var_os("TEST_IS_ISOLATED").is_some() {
        return false;
    }
    crate::cache::fill();
    let output = std::process::Command::new("unshare")
        .args(["--map-root-user", "--net", "sh", "-c", r#"ip link set lo up && exec "$0" --exact "$1""#])
        .arg(std::env::current_exe().unwrap())
        .arg(std::thread::current().name().unwrap())
        .env("TEST_IS_ISOLATED", "1")
        .output()
        .unwrap();
    let said = text(&output.stdout) + &text(&output.stderr);
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
    true
}

fn head(request: impl BufRead) -> String {
    request.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
}

fn refusing_server(folder: &Path) -> (u16, Log) {
    let chain = vec![CertificateDer::from_pem_file(folder.join("site.pem")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(folder.join("site.key")).unwrap();
    let tls = Arc::new(
        rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap(),
    );
    let ((listener, port), log) = (listen(), Log::default());
    let heard = log.clone();
    serve(listener, move |stream| {
        let mut stream = rustls::StreamOwned::new(rustls::ServerConnection::new(tls.clone()).ok()?, stream);
        let request = head(BufReader::new(&mut stream));
        let path = request.split(' ').nth(1)?;
        heard.lock().unwrap().push(format!("{}{path}", stream.conn.server_name()?));
        stream.write_all(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").ok()
    });
    (port, log)
}

/// Connects whoever has the password to the one server.
fn proxy_to(server: u16) -> (u16, Log) {
    let ((listener, port), log) = (listen(), Log::default());
    let heard = log.clone();
    serve(listener, move |mut client| {
        let request = head(BufReader::new(&client));
        let target = request.strip_prefix("CONNECT ").filter(|_| request.contains("Basic bWU6c2VjcmV0"))?;
        heard.lock().unwrap().push(target.split(':').next()?.into());
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").ok()?;
        let server = TcpStream::connect(("127.0.0.1", server)).ok()?;
        std::thread::scope(|scope| {
            for (mut from, mut to) in [(&client, &server), (&server, &client)] {
                scope.spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
            }
        });
        Some(())
    });
    (port, log)
}

#[test]
fn builds_pulls_and_the_bucket_obey_one_set_of_settings() {
    if rerun_isolated() {
        return;
    }
    let mut host = Host::storage("");
    let made = host.program("bash", &["-euc", CERTIFICATES]).current_dir(&host.home).output().unwrap();
    assert!(made.status.success(), "{}", text(&made.stderr));
    let (port, served) = refusing_server(&host.home);
    let (proxy, proxied) = proxy_to(port);
    let url = |name: &str| format!("https://{name}.sandboxes.test:{port}");
    let (cache, endpoint, reference) = (host.folder.join("cache"), url("bucket"), url("registry") + "/app");
    let users = [
        (
            &["ls"][..],
            "mirror.sandboxes.test/debian/dists/trixie/InRelease",
            // The daemon's first step is to fetch the emulator's kernel.
            vec![("SLIPWAY_HYPERVISOR", "emulated"), ("SLIPWAY_CACHE", cache.to_str().unwrap())],
        ),
        (&["image", "pull", "app", &reference], "registry.sandboxes.test/v2/app/manifests/latest", vec![]),
        (
            &["ls"],
            "bucket.sandboxes.test/disks",
            vec![
                ("SLIPWAY_BUCKET", "s3://disks"),
                ("AWS_ENDPOINT_URL", &endpoint),
                ("AWS_ACCESS_KEY_ID", "key"),
                ("AWS_SECRET_ACCESS_KEY", "secret"),
            ],
        ),
    ];
    let common = format!(
        "mirror = '{}/debian'\n[network]\ndns = ['127.0.0.1:{}']",
        url("mirror"),
        name_server([127, 0, 0, 1])
    );
    let trusting = format!("ca_file = 'authority.pem'\n{common}");
    let behind_proxy = format!("proxy = 'http://me:secret@proxy.sandboxes.test:{proxy}'\n{trusting}");

    let usual = host.env.clone();
    for (verb, request, variables) in users {
        host.env.clone_from(&usual);
        host.env.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
        let attempt = |settings: &str| {
            host.configure(settings);
            let error = host.fails(1, verb);
            host.run(&["daemon", "stop"]);
            let [served, proxied] =
                [&served, &proxied].map(|log| std::mem::take(&mut *log.lock().unwrap()).join(" "));
            (error, served, proxied)
        };
        let (error, served, _) = attempt(&common);
        assert_contains!(error, "certificate");
        assert_eq!(served, "");

        let (error, served, proxied) = attempt(&trusting);
        assert_contains!(error, "403");
        assert_contains!(served, request);
        assert_eq!(proxied, "");

        let (_, served, proxied) = attempt(&behind_proxy);
        assert_contains!(served, request);
        assert_contains!(proxied, request.split('/').next().unwrap());
    }
}

#[test]
fn a_guest_reaches_a_public_address_through_the_proxy_with_no_variables() {
    if rerun_isolated() {
        return;
    }
    let (listener, port) = listen();
    serve(listener, |mut stream| stream.write_all(b"from beyond the proxy\n").ok());
    let (proxy, proxied) = proxy_to(port);
    let host = Host::new(&format!(
        "spares = 0\nproxy = 'http://me:secret@127.0.0.1:{proxy}'\n[network]\ndns = ['127.0.0.1:{}']",
        name_server([11, 0, 0, 1])
    ));
    assert_eq!(host.minimal().sh("head -n1 </dev/tcp/public.sandboxes.test/80"), "from beyond the proxy");
    assert_eq!(*proxied.lock().unwrap(), ["11.0.0.1"]);
}
