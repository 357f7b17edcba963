//! A real emulated host, used as the daemon's outer process uses it.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{env, fs, thread};

use slipway_emulated_host::{Child, Command, Config, EmulatedHost, Error, Share};
use slipway_images::{BuiltIn, Images, Progress, Settings};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

fn images() -> Images {
    Images::new(slipway_images::default_cache().unwrap(), Settings::default())
}

async fn start(home: &Path, shares: Vec<Share>) -> Result<EmulatedHost, Error> {
    let config = Config { shares, memory: Some(1 << 30), outlives_caller: false, ..Config::new(home) };
    EmulatedHost::start(config, &images(), Progress::none()).await
}

fn shell(script: &str) -> Command {
    Command::new("sh").args(["-ec", script])
}

async fn stdout(host: &EmulatedHost, command: Command) -> String {
    let output = host.output(&command).await.unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

async fn wait_for_line(child: &mut Child, wanted: &str) {
    let mut lines = BufReader::new(&mut child.stdout).lines();
    while !lines.next_line().await.unwrap().expect("the line never came").ends_with(wanted) {}
}

fn pattern(length: usize, seed: usize) -> Vec<u8> {
    (0..length).map(|i| (i * 31 + i / 251 + seed) as u8).collect()
}

/// Answers each connection only after its end, with what it brought.
fn echo_after_end(listener: std::net::TcpListener) {
    for client in listener.incoming() {
        thread::spawn(move || {
            let (mut client, mut bytes) = (client?, Vec::new());
            client.read_to_end(&mut bytes)?;
            client.write_all(&bytes)
        });
    }
}

fn assert_echoes(mut stream: std::net::TcpStream) {
    let (sent, mut received) = (pattern(1 << 20, 7), Vec::new());
    stream.write_all(&sent).unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    stream.read_to_end(&mut received).unwrap();
    assert!(sent == received);
}

#[tokio::test]
async fn it_shares_only_what_it_is_given_and_outlives_its_handle() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let home = at(&"a home, with a path too long for a socket ".repeat(3));
    fs::create_dir(at("real-bucket")).unwrap();
    std::os::unix::fs::symlink("real-bucket", at("bucket")).unwrap();
    fs::write(at("key"), "first").unwrap();
    fs::write(at("private"), "").unwrap();
    let shares = || vec![Share::Folder(at("bucket")), Share::Copy(at("key"))];
    let here = |script: &str| shell(script).current_dir(folder.path()).env("HOME", &home);

    assert!(EmulatedHost::attach(&home).await.unwrap().is_none());
    let host = start(&home, shares()).await.unwrap();
    assert_eq!(fs::metadata(home.join("emulated-host")).unwrap().permissions().mode() & 0o777, 0o700);
    let script = r#"test -c /dev/kvm -a -f /sys/fs/cgroup/cgroup.procs -a ! -e private -a ! -w /usr
        echo old >"$HOME/file"; cat "$HOME/file" >bucket/object; cat key"#;
    assert_eq!(stdout(&host, here(script)).await, "first");
    assert_eq!(fs::read_to_string(at("real-bucket/object")).unwrap(), "old\n");
    assert_eq!(fs::metadata(at("bucket/object")).unwrap().uid(), rustix::process::geteuid().as_raw());

    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let (before, inside, after) = (now(), stdout(&host, shell("date +%s.%N")).await, now());
    assert!((before - 0.5..after + 0.5).contains(&inside.parse().unwrap()), "{before} {inside} {after}");

    // Dropping a child kills it, but not what it started.
    let script = "sleep 1000 >/dev/null & echo $! >/tmp/orphan; echo started; exec sleep 1000";
    let mut daemon = host.spawn(&shell(script)).await.unwrap();
    wait_for_line(&mut daemon, "started").await;
    let pid = daemon.id();
    drop((daemon, host));
    let host = EmulatedHost::attach(&home).await.unwrap().unwrap();
    let script = format!("while test -e /proc/{pid}; do sleep 0.1; done; kill -0 $(cat /tmp/orphan)");
    stdout(&host, shell(&script)).await;

    fs::write(home.join("file"), "changed ").unwrap();
    fs::write(at("key"), "second").unwrap();
    let host = start(&home, shares()).await.unwrap();
    assert_eq!(stdout(&host, here(r#"test -e /tmp/orphan; cat "$HOME/file" key"#)).await, "changed second");
    let refused = start(&home, vec![Share::Folder(at("other"))]).await.err().unwrap().to_string();
    assert!(refused.contains("other") && refused.contains("daemon stop"), "{refused}");

    // A rebuilt program is seen at once.
    for build in ["one", "two"] {
        fs::write(at("new"), format!("#!/bin/sh\necho {build}")).unwrap();
        fs::set_permissions(at("new"), fs::Permissions::from_mode(0o755)).unwrap();
        fs::rename(at("new"), at("program")).unwrap();
        assert_eq!(stdout(&host, Command::new(at("program"))).await, build);
    }

    host.stop().await.unwrap();
    assert!(EmulatedHost::attach(&home).await.unwrap().is_none());
    assert!(matches!(host.output(&shell("true")).await, Err(Error::Stopped)));
    let kept = home.join("emulated-host");
    let folders =
        fs::read_dir("/proc").unwrap().flatten().flat_map(|entry| entry.path().join("cwd").read_link());
    assert!(folders.filter(|folder| *folder == kept).count() <= 1, "more than the exiting keeper is left");
}

#[tokio::test]
async fn commands_and_connections_cross_both_ways() {
    if let Ok(outer) = env::var("OUTER_SERVERS") {
        return play_the_daemon(&outer).await;
    }
    let home = tempfile::tempdir().unwrap();
    let host = start(home.path(), Vec::new()).await.unwrap();

    let Child { mut stdin, stdout: mut out, mut stderr, mut process } =
        host.spawn(&shell("cat; echo done >&2; exit 3")).await.unwrap();
    let (sent, mut received, mut said) = (pattern(3 << 20, 0), Vec::new(), String::new());
    let send = async { stdin.write_all(&sent).await.and(stdin.shutdown().await) };
    tokio::try_join!(send, out.read_to_end(&mut received), stderr.read_to_string(&mut said)).unwrap();
    assert!(sent == received);
    assert_eq!((said.as_str(), process.wait().await.unwrap().code()), ("done\n", Some(3)));
    let missing = host.spawn(&Command::new("no-such-program")).await.unwrap_err().to_string();
    assert!(missing.contains("no-such-program"), "{missing}");

    // Nobody reads this one's output, which must hold up nothing else.
    let mut flood = host.spawn(&Command::new("yes")).await.unwrap();

    let outer_server = |address: Ipv4Addr| {
        let listener = std::net::TcpListener::bind((address, 0)).unwrap();
        let address = listener.local_addr().unwrap();
        thread::spawn(|| echo_after_end(listener));
        address
    };
    let (relayed, direct) = (outer_server(Ipv4Addr::LOCALHOST), outer_server([127, 0, 0, 9].into()));
    let datagrams = std::net::UdpSocket::bind(direct).unwrap();
    thread::spawn(move || datagrams.send_to(b"pong", datagrams.recv_from(&mut [0; 16])?.1));
    host.relay_inward(relayed).await.unwrap();
    host.relay_inward(relayed).await.unwrap();
    let addresses = serde_json::to_string(&slipway_emulated_host::host_addresses().unwrap()).unwrap();
    let daemon = Command::new(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", "commands_and_connections_cross_both_ways"])
        .env("OUTER_SERVERS", format!("{relayed} {direct} {addresses}"))
        .env("SLIPWAY_CACHE", images().cache());
    let mut daemon = host.spawn(&daemon).await.unwrap();
    let mut stderr = std::mem::replace(&mut daemon.stderr, tokio::net::UnixStream::pair().unwrap().0);
    tokio::spawn(async move { tokio::io::copy(&mut stderr, &mut tokio::io::stderr()).await });
    wait_for_line(&mut daemon, "listening").await;

    let relay = async |inside: &str| {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, host, inside) = (listener.local_addr().unwrap(), host.clone(), inside.parse().unwrap());
        tokio::spawn(async move { host.relay_outward(listener, inside).await });
        address
    };
    let (api, closed) = (relay("127.0.0.1:80").await, relay("127.0.0.1:81").await);
    let burst = (0..50).map(|seed| async move {
        let (sent, mut received) = (pattern(if seed == 0 { 3 << 20 } else { seed * 1000 }, seed), Vec::new());
        let mut stream = TcpStream::connect(api).await.unwrap();
        stream.write_all(&sent).await.and(stream.shutdown().await).unwrap();
        stream.read_to_end(&mut received).await.unwrap();
        assert!(sent == received, "connection {seed}");
    });
    burst.collect::<JoinSet<_>>().join_all().await;
    assert_eq!(TcpStream::connect(closed).await.unwrap().read(&mut [0]).await.unwrap_or(0), 0);

    flood.signal(rustix::process::Signal::TERM.as_raw()).await.unwrap();
    assert_eq!(flood.wait().await.unwrap().signal(), Some(15));
    daemon.kill().await.unwrap();
    drop((flood, daemon));
    let sockets = "while [ $(ls -l /proc/$(cut -d' ' -f1 /proc/1/task/1/children)/fd | wc -l) -gt 20 ]; do sleep 0.1; done";
    tokio::time::timeout(Duration::from_secs(60), stdout(&host, shell(sockets)))
        .await
        .expect("streams leaked");

    // It ends with its home.
    let running = fs::File::open(home.path().join("emulated-host/running.lock")).unwrap();
    home.close().unwrap();
    running.lock().unwrap();
}

async fn play_the_daemon(outer: &str) {
    let [relayed, direct, addresses] = outer.split(' ').collect::<Vec<_>>()[..] else { panic!("{outer}") };
    assert_echoes(std::net::TcpStream::connect(relayed).unwrap());

    let direct: SocketAddr = direct.parse().unwrap();
    assert!(std::net::TcpStream::connect(direct).is_err(), "the inner loopback is the emulated host's own");
    let uplink = slipway_emulated_host::uplink().map(str::as_bytes);
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind_device(uplink).unwrap();
    let stream = socket.connect(direct).await.unwrap().into_std().unwrap();
    stream.set_nonblocking(false).unwrap();
    assert_echoes(stream);
    let socket = tokio::net::UdpSocket::bind("0.0.0.0:0").await.unwrap();
    socket.bind_device(uplink).unwrap();
    socket.send_to(b"ping", direct).await.unwrap();
    assert_eq!(socket.recv_from(&mut [0; 16]).await.unwrap(), (4, direct));

    let known = slipway_emulated_host::host_addresses().unwrap();
    let outer: Vec<std::net::IpAddr> = serde_json::from_str(addresses).unwrap();
    assert!(!outer.is_empty() && outer.iter().all(|address| known.contains(address)), "{known:?}");

    // Nothing has this recipe here, so the outer process must answer, by its own.
    let settings = Settings { mirror: Some("file:///nowhere".into()), ..Settings::default() };
    let disk =
        Images::new(images().cache(), settings).built_in_disk(BuiltIn::Minimal, Progress::none()).await;
    assert!(disk.unwrap().is_file());

    let listener = std::net::TcpListener::bind("127.0.0.1:80").unwrap();
    println!("listening");
    echo_after_end(listener);
}

#[tokio::test]
async fn too_little_memory_is_refused() {
    let home = tempfile::tempdir().unwrap();
    let config = Config { memory: Some(1 << 20), ..Config::new(home.path()) };
    let refused = EmulatedHost::start(config, &images(), Progress::none()).await;
    assert!(matches!(refused, Err(Error::TooLittleMemory { given: 1, .. })));
}

#[test]
fn a_rerun_test_has_kvm() {
    if slipway_emulated_host::rerun_test_inside() {
        return;
    }
    fs::File::options().read(true).write(true).open("/dev/kvm").unwrap();
}
