//! Homes on a real S3 server: how it is reached, its key, and guests that run while it misbehaves.

use std::process::Stdio;
use std::sync::Arc;

use slipway_rig::{Fault, Proxy, Receiver, TestBucket};

use crate::assert_contains;
use crate::harness::{Host, Sandbox, eventually, text};

/// A home on `bucket` that can run guests.
pub(crate) fn host_on(bucket: &TestBucket, settings: &str, more: &[(&str, &str)]) -> Host {
    let env = bucket.env();
    let env = env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    Host::with_env(settings, &env.chain(more.iter().copied()).collect::<Vec<_>>())
}

/// A home on `bucket` whose daemon runs natively.
pub(crate) fn storage_on(bucket: &TestBucket, settings: &str) -> Host {
    host_on(bucket, settings, &[("SLIPWAY_HYPERVISOR", "none")])
}

/// Exports a home's key to a file of its own, and gives the path.
pub(crate) fn exported_key(host: &Host) -> String {
    let file = host.folder.join("exported-key");
    std::fs::write(&file, host.ok(&["store", "key", "export"])).unwrap();
    file.to_str().unwrap().into()
}

#[test]
fn a_bucket_without_credentials_is_refused_before_any_request() {
    let bucket = TestBucket::new();
    // Were the refusal to fail, the search for credentials would end at the proxy.
    let url = bucket.proxy.url();
    let env = [("AWS_ACCESS_KEY_ID", ""), ("AWS_SECRET_ACCESS_KEY", ""), ("AWS_METADATA_ENDPOINT", &url)];
    let host = host_on(&bucket, "", &env);
    for verb in [&["ls"][..], &["store", "restore"], &["store", "key", "export"]] {
        assert_contains!(host.fails(1, verb), "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    }
    assert!(bucket.proxy.seen().is_empty());

    let host = host_on(&bucket, "", &[("SLIPWAY_BUCKET", "ftp://somewhere")]);
    assert_contains!(host.fails(1, &["ls"]), "s3://BUCKET/PREFIX");
    let host = host_on(&bucket, "", &[("AWS_SECRET_ACCESS_KEY", "wrong"), ("SLIPWAY_HYPERVISOR", "none")]);
    assert_contains!(host.fails(1, &["ls"]), "SignatureDoesNotMatch");
}

#[test]
fn the_operators_proxy_carries_every_request() {
    let bucket = TestBucket::new();
    let operators = Proxy::start(bucket.server.address);
    let host = storage_on(&bucket, &format!("proxy = '{}'", operators.url()));
    host.ok(&["ls"]);
    host.ok(&["daemon", "stop"]);
    assert!(!bucket.list("records").is_empty());
    assert!(bucket.proxy.seen().is_empty());
    assert!(operators.seen().iter().all(|seen| seen.request.target.starts_with(&bucket.proxy.url())));
}

#[test]
fn a_bucket_behind_a_private_authority_needs_its_certificate() {
    let bucket = TestBucket::new();
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let tls =
        rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
    let tls = tokio_rustls::TlsAcceptor::from(Arc::new(
        tls.with_single_cert(vec![made.cert.der().clone()], key.into()).unwrap(),
    ));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (url, plain) = (format!("https://{}", listener.local_addr().unwrap()), bucket.proxy.address);
    runtime.spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let client = tls.accept(client);
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(
                    &mut client.await?,
                    &mut tokio::net::TcpStream::connect(plain).await?,
                )
                .await
            });
        }
    });

    let host = host_on(&bucket, "", &[("AWS_ENDPOINT_URL", &url), ("SLIPWAY_HYPERVISOR", "none")]);
    assert_contains!(host.fails(1, &["ls"]), "certificate");
    host.configure("ca_file = 'authority.pem'");
    std::fs::write(host.home.join("authority.pem"), "not a certificate").unwrap();
    assert_contains!(host.fails(1, &["ls"]), "authority.pem holds no PEM certificate");
    std::fs::write(host.home.join("authority.pem"), made.cert.pem()).unwrap();
    host.ok(&["ls"]);
    assert!(!bucket.list("owner").is_empty());
}

#[test]
fn the_key_is_asked_to_be_copied_and_is_never_replaced() {
    let bucket = TestBucket::new();
    let host = storage_on(&bucket, "");
    let start = || {
        let notices = text(&host.run(&["ls"]).stderr);
        host.ok(&["daemon", "stop"]);
        notices
    };
    assert_contains!(start(), "slipway store key export");
    assert_contains!(text(&host.run(&["doctor"]).stdout), "slipway store key export");
    let key = host.ok(&["store", "key", "export"]);
    assert!(key.len() == 64 && key.bytes().all(|digit| digit.is_ascii_hexdigit()));
    assert_eq!(start(), "");
    bucket.proxy.inject(|_| Some(Fault::SlowDown));
    assert_eq!(host.ok(&["store", "key", "export"]), key);
    bucket.proxy.mend();

    let file = host.home.join("key");
    std::fs::remove_file(&file).unwrap();
    assert_contains!(host.fails(1, &["ls"]), "is missing: put the exported key there");
    assert!(!file.exists());
    for (wrong, error) in
        [("ab".repeat(32), "is not the one that this bucket"), ("abc".into(), "64 hex digits")]
    {
        std::fs::write(&file, wrong).unwrap();
        assert_contains!(host.fails(1, &["ls"]), error);
        assert_contains!(host.fails(1, &["store", "key", "export"]), error);
        assert_contains!(text(&host.run(&["doctor"]).stdout), error);
    }
    std::fs::write(&file, key).unwrap();
    host.ok(&["ls"]);
}

fn faults(bucket: &TestBucket) -> usize {
    bucket.proxy.seen().iter().filter(|seen| seen.fault.is_some()).count()
}

/// Stops a sandbox and empties its host's cache.
fn chill(sandbox: &Sandbox) {
    sandbox.stop();
    sandbox.host.ok(&["store", "evict"]);
}

const HASH: &str = "dd if=data bs=1M iflag=direct status=none | md5sum; exit ${PIPESTATUS[0]}";

/// One home serves all of these, because its first sandbox is what takes the time.
#[test]
fn a_guest_is_safe_from_a_bucket_that_misbehaves() {
    let bucket = TestBucket::new();
    let receiver = Receiver::start(200);
    let settings =
        format!("spares = 0\nsave_every = '2s'\n[network]\nopen = ['127.0.0.1:{}']", receiver.port);
    let host = host_on(&bucket, &settings, &[]);
    let sandbox = host.minimal();
    let before = bucket.list("packs");
    // In one write, so that no save puts part of it in another pack.
    sandbox.sh(
        "head -c 8M /dev/urandom >/dev/shm/data; dd if=/dev/shm/data of=data bs=8M oflag=direct status=none",
    );
    let hash = sandbox.sh(HASH);
    sandbox.stop();
    let new = bucket.list("packs").into_iter().filter(|pack| !before.contains(pack));
    let (pack, _) = new.max_by_key(|(_, size)| *size).unwrap();

    a_missing_block_is_never_read_as_zeros(&bucket, &sandbox, &pack, &hash);
    work_goes_on_before_the_disk_has_arrived(&bucket, &sandbox, &pack, &hash);
    host.ok(&["webhook", "create", &format!("http://127.0.0.1:{}/", receiver.port)]);
    an_outage_delays_saves_and_refuses_a_stop(&bucket, &sandbox);
    for (event, has_reason) in [("sandbox.degraded", true), ("sandbox.recovered", false)] {
        let body: serde_json::Value = serde_json::from_str(&receiver.wait_for(event, 200).body).unwrap();
        assert!(
            body["data"]["sandbox"]["id"] == sandbox.id && body["data"]["reason"].is_string() == has_reason,
            "{body}"
        );
    }
    an_idle_sandbox_uploads_nothing(&bucket, &sandbox);
}

fn a_missing_block_is_never_read_as_zeros(bucket: &TestBucket, sandbox: &Sandbox, pack: &str, hash: &str) {
    for fault in [Fault::NotFound, Fault::Empty, Fault::Altered] {
        chill(sandbox);
        bucket.proxy.take();
        let pack = pack.to_owned();
        bucket.proxy.inject(move |request| request.target.ends_with(&pack).then_some(fault));
        let line = format!(r#""$0" resume {0} && "$0" exec {0} -- bash -c '{HASH}'"#, sandbox.id);
        let mut reader = sandbox.host.program("sh", &["-c", &line, crate::harness::BINARY]);
        let output = reader.output().unwrap();
        assert!(faults(bucket) > 0);
        assert!(!output.status.success() || text(&output.stdout) == hash, "{fault:?} was read as data");

        bucket.proxy.mend();
        sandbox.resume();
        assert_eq!(sandbox.sh(HASH), hash, "after {fault:?}");
    }
}

fn work_goes_on_before_the_disk_has_arrived(bucket: &TestBucket, sandbox: &Sandbox, pack: &str, hash: &str) {
    chill(sandbox);
    // The middle of the file, and so none of what the file system needs.
    let pack = pack.to_owned();
    bucket.proxy.inject(move |request| {
        let range = request.range.as_deref().and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
        let (first, last): (u64, u64) =
            range.and_then(|(first, last)| Some((first.parse().ok()?, last.parse().ok()?)))?;
        (request.target.ends_with(&pack) && (first..=last).contains(&(3 << 20))).then_some(Fault::Reset)
    });
    sandbox.resume();
    sandbox.sh("echo written > early");
    let fork = sandbox.fork();
    assert_eq!(fork.sh("cat early"), "written");
    fork.stop();
    let info = sandbox.info();
    assert_eq!(info["hydrated"], false);
    assert!(info["hydrationPercent"].as_u64().unwrap() < 100);

    bucket.proxy.take();
    let mut reader = sandbox.host.command(&["exec", &sandbox.id, "--", "bash", "-c", HASH]);
    let mut reader = reader.stdout(Stdio::piped()).spawn().unwrap();
    eventually("the read has been retried", || faults(bucket) > 12);
    assert!(reader.try_wait().unwrap().is_none());
    bucket.proxy.mend();
    assert_eq!(text(&reader.wait_with_output().unwrap().stdout), hash);

    sandbox.verb("wait", &["--for", "hydrated"]);
    assert_eq!(sandbox.info()["hydrated"], true);
    assert_contains!(sandbox.verb("info", &[]), "100%");
}

fn an_outage_delays_saves_and_refuses_a_stop(bucket: &TestBucket, sandbox: &Sandbox) {
    bucket.proxy.inject(|_| Some(Fault::SlowDown));
    sandbox.sh("echo during > outage; sync");
    eventually("the failing save shows", || !sandbox.info()["saveError"].is_null());
    let saved = sandbox.info()["snapshotCompletedAt"].clone();
    assert_eq!(sandbox.sh("cat outage; cat /usr/bin/* > /dev/null 2>&1; true"), "during");
    bucket.proxy.mend();
    eventually("saves catch up", || {
        let info = sandbox.info();
        info["saveError"].is_null() && info["snapshotCompletedAt"] != saved
    });

    // The disk can be stored, but not the record that leads to it.
    bucket.proxy.inject(|request| request.target.contains("/records/sandboxes/").then_some(Fault::Reset));
    sandbox.sh("echo last >> outage");
    assert_contains!(sandbox.host.fails(1, &["stop", &sandbox.id]), "has not stopped");
    assert_eq!(sandbox.state(), "archiving");
    bucket.proxy.mend();
    eventually("the stop ends by itself", || sandbox.state() == "archived");
    sandbox.resume();
    assert_eq!(sandbox.sh("cat outage"), "during\nlast");
}

fn an_idle_sandbox_uploads_nothing(bucket: &TestBucket, sandbox: &Sandbox) {
    sandbox.root("sync");
    eventually("three save intervals pass with no request", || {
        bucket.proxy.take();
        std::thread::sleep(std::time::Duration::from_secs(6));
        bucket.proxy.seen().is_empty()
    });
    assert!(sandbox.is_up());
}

#[test]
fn the_bucket_and_its_key_bring_sandboxes_back() {
    let bucket = TestBucket::new();
    let old = host_on(&bucket, "spares = 0\nsave_every = '2s'", &[]);
    let token = old.ok(&["token", "create"]);
    let running = old.create("minimal", &["--name", "runner", "--label", "team=a"]);
    running.sh("echo saved > f; sync");
    let (stopped, deleted) = (running.fork(), running.fork());
    stopped.sh("echo last >> f");
    stopped.stop();
    deleted.sh("echo named >> f");
    old.ok(&["snapshot", "save", &deleted.id, "kept"]);
    deleted.verb("delete", &["--yes"]);
    let paused = running.fork();
    paused.sh("echo memory > /dev/shm/f");
    paused.verb("pause", &[]);
    let image = crate::images::busybox().file("f", "imported").bytes();
    assert!(old.run_with_input(&["image", "import", "own", "-"], &image).status.success());
    let limits = old.on_machine(&format!("grep 'file size' /proc/{}/limits", running.vmms()[0]));
    assert!(!limits.contains("unlimited"), "its overlay can grow without bound: {limits}");
    let key = exported_key(&old);
    // From here on the old home is cut off, as if its host had died.
    bucket.proxy.inject(|_| Some(Fault::Reset));

    let own = Proxy::start(bucket.server.address);
    let new = host_on(&bucket, "spares = 0", &[("AWS_ENDPOINT_URL", &own.url())]);
    let report = new.json(&["store", "restore", "--key", &key]);
    assert_eq!(
        ["sandboxes", "named_snapshots", "images"].map(|kind| report["recovered"][kind].clone()),
        [3, 1, 1]
    );
    new.ok(&["store", "gc"]);
    assert_eq!(report["wereRunning"].as_object().unwrap().keys().collect::<Vec<_>>(), [&running.id]);
    assert_eq!(new.json(&["ls", "--all", "--label", "team=a"])[0]["name"], "runner");
    assert_contains!(new.fails(1, &["info", &deleted.id]), "there is no sandbox");
    let listed = new.command(&["ls", "--all"]).env("SLIPWAY_TOKEN", token).output().unwrap();
    assert_contains!(text(&listed.stdout), stopped.id);
    for (id, contents) in [(&running.id, "saved"), (&stopped.id, "saved\nlast")] {
        new.ok(&["resume", id]);
        assert_eq!(new.ok(&["exec", id, "--", "cat", "f"]), contents);
    }
    new.ok(&["resume", &paused.id]);
    assert_eq!(new.ok(&["exec", &paused.id, "--", "cat", "/dev/shm/f"]), "memory");
    assert_eq!(crate::history::pull(&new, "kept", "/home/user/f"), "saved\nnamed");
    assert_contains!(new.ok(&["image", "ls"]), "own");

    // It comes back, and can change nothing.
    bucket.proxy.mend();
    bucket.proxy.take();
    running.sh("echo stale > f");
    assert_contains!(old.fails(1, &["stop", &running.id]), "has taken it over");
    assert_contains!(old.fails(1, &["delete", &stopped.id, "--yes"]), "has taken it over");
    assert!(bucket.proxy.seen().iter().all(|seen| ["GET", "HEAD"].contains(&seen.request.method.as_str())));
}
