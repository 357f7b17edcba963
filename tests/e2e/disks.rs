//! Disks without a machine, with the NBD clients that people use.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::{Child, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::assert_contains;
use crate::harness::{Host, eventually, files_under, noise, shared, text};
use crate::nbd::Nbd;

pub(crate) const MIB: usize = 1 << 20;
pub(crate) const BLOCK: usize = 4096;

/// A `disk serve` that is ready. Dropping it kills it.
pub(crate) struct Served {
    process: Child,
    pub(crate) socket: PathBuf,
    pub(crate) uri: String,
    notices: PathBuf,
    // A socket's path has to be short.
    _folder: tempfile::TempDir,
}

impl Served {
    #[track_caller]
    pub(crate) fn start(host: &Host, disk: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (socket, notices) = (folder.path().join("nbd.sock"), folder.path().join("notices"));
        let (process, uri) = Self::spawn(host, disk, &socket, &notices);
        Self { process, socket, uri, notices, _folder: folder }
    }

    #[track_caller]
    fn spawn(
        host: &Host,
        disk: &str,
        socket: &std::path::Path,
        notices: &std::path::Path,
    ) -> (Child, String) {
        let mut command = host.command(&["disk", "serve", disk, "--socket", socket.to_str().unwrap()]);
        let mut process =
            command.stdout(Stdio::piped()).stderr(File::create(notices).unwrap()).spawn().unwrap();
        let uri = BufReader::new(process.stdout.take().unwrap()).lines().next();
        (process, uri.unwrap_or_else(|| panic!("{}", text(&std::fs::read(notices).unwrap()))).unwrap())
    }

    /// Serves on the same path, once the last process has ended.
    #[track_caller]
    pub(crate) fn again(&mut self, host: &Host, disk: &str) {
        self.ended();
        self.process = Self::spawn(host, disk, &self.socket, &self.notices).0;
    }

    pub(crate) fn client(&self) -> Nbd {
        Nbd::connect(&self.socket).unwrap()
    }

    pub(crate) fn notices(&self) -> String {
        text(&std::fs::read(&self.notices).unwrap())
    }

    pub(crate) fn ended(&mut self) -> ExitStatus {
        self.process.wait().unwrap()
    }

    pub(crate) fn interrupt(&mut self) -> ExitStatus {
        signal(&self.process, "-INT");
        self.ended()
    }

    #[track_caller]
    pub(crate) fn stop(mut self) {
        assert!(self.interrupt().success(), "{}", self.notices());
        assert!(!self.socket.exists());
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ended_already = self.process.kill();
        self.ended();
    }
}

fn signal(process: &Child, name: &str) {
    assert!(
        std::process::Command::new("kill")
            .args([name, &process.id().to_string()])
            .status()
            .unwrap()
            .success()
    );
}

impl Host {
    /// Standard output of another program, which must succeed.
    #[track_caller]
    fn tool(&self, program: &str, args: &[&str]) -> String {
        let output =
            self.program(program, args).output().unwrap_or_else(|error| panic!("{program}: {error}"));
        assert!(output.status.success(), "{program}: {}\n{}", text(&output.stdout), text(&output.stderr));
        text(&output.stdout)
    }

    #[track_caller]
    pub(crate) fn import_disk(&self, name: &str, bytes: &[u8]) {
        std::fs::write(self.folder.join("import.raw"), bytes).unwrap();
        assert_eq!(self.ok(&["disk", "import", "import.raw", name]), name);
    }

    #[track_caller]
    pub(crate) fn disk_bytes(&self, source: &str) -> Vec<u8> {
        let output = self.run(&["disk", "export", source, "-"]);
        assert!(output.status.success(), "{}", text(&output.stderr));
        output.stdout
    }

    pub(crate) fn stat(&self, name: &str) -> usize {
        self.json(&["store", "stats"])[name].as_u64().unwrap() as usize
    }

    fn disk_names(&self) -> Vec<String> {
        self.json(&["disk", "ls"])
            .as_array()
            .unwrap()
            .iter()
            .map(|disk| disk["name"].as_str().unwrap().into())
            .collect()
    }
}

/// `image.raw`: 64 MiB and 512 bytes, with 3 MiB of data.
fn sparse_image(host: &Host) -> Vec<u8> {
    let file = File::create(host.folder.join("image.raw")).unwrap();
    for (offset, len) in [(0, MIB), (20 * MIB + 100, 2 * MIB), (64 * MIB, 512)] {
        file.write_all_at(&noise(&offset.to_string(), len), offset as u64).unwrap();
    }
    // Zeros that are written out must come back as a hole too.
    file.write_all_at(&vec![0; 8 * MIB], 30 * MIB as u64).unwrap();
    std::fs::read(host.folder.join("image.raw")).unwrap()
}

#[test]
fn import_and_export_keep_bytes_and_holes() {
    let host = Host::storage("");
    let image = sparse_image(&host);
    let imported = host.run(&["disk", "import", "image.raw", "dísk one"]);
    assert_eq!(text(&imported.stdout), "dísk one");
    assert_contains!(text(&imported.stderr), "importing image.raw");
    let stored = host.stat("storedBytes");
    assert!((3 * MIB..3 * MIB + MIB / 4).contains(&stored), "{stored}");

    host.ok(&["disk", "import", "image.raw", "twin"]);
    assert!(host.stat("storedBytes") < stored + MIB / 16);
    assert_eq!(host.stat("logicalBytes") / MIB, 6);
    host.ok(&["disk", "rm", "dísk one"]);
    host.ok(&["store", "gc"]);
    host.ok(&["store", "evict"]);
    assert_eq!((host.disk_names(), host.stat("cachedBytes")), (vec!["twin".into()], 0));

    let copy = host.folder.join("copy.raw");
    std::fs::write(&copy, vec![1; 70 * MIB]).unwrap();
    host.ok(&["disk", "export", "twin", "copy.raw"]);
    assert!(std::fs::read(&copy).unwrap() == image && host.disk_bytes("twin") == image);
    assert!(copy.metadata().unwrap().blocks() * 512 < 4 * MIB as u64);
}

#[test]
fn what_is_not_a_raw_image_is_named_and_refused() {
    let host = Host::storage("");
    std::fs::write(host.folder.join("a"), noise("a", 9000)).unwrap();
    for format in ["qcow2", "vmdk", "vdi", "vpc", "vhdx"] {
        host.tool("qemu-img", &["create", "-f", format, format, "4M"]);
    }
    host.tool("qemu-img", &["create", "-f", "vpc", "-o", "subformat=fixed", "fixed", "4M"]);
    host.tool("sh", &["-c", "gzip -k a; tar cf a.tar a; touch empty"]);
    let images = [
        ("qcow2", "qcow2"),
        ("vmdk", "VMDK"),
        ("vdi", "VDI"),
        ("vpc", "VHD"),
        ("fixed", "VHD"),
        ("vhdx", "VHDX"),
    ];
    let others = [
        ("a.gz", "gzip"),
        ("a.tar", "tar archive"),
        ("empty", "is empty"),
        (".", "neither"),
        ("no", "No such"),
    ];
    for (file, named) in images.into_iter().chain(others) {
        assert_contains!(host.fails(1, &["disk", "import", file, "disk"]), named);
    }
    assert!(host.disk_names().is_empty());
    host.ok(&["disk", "import", "a.gz", "disk", "--raw"]);
    assert_eq!(host.disk_bytes("disk"), std::fs::read(host.folder.join("a.gz")).unwrap());
}

#[test]
fn bad_requests_are_refused_and_change_nothing() {
    let host = Host::storage("");
    host.import_disk("one", &noise("one", 24 * MIB));
    for (verb, why) in [
        (&["create", "one", "1G"][..], "already a disk"),
        (&["import", "import.raw", "one"], "already a disk"),
        (&["fork", "one", "one"], "already a disk"),
        (&["create", "two", "0"], "size of 0"),
        (&["create", "two", "17T"], "16 TiB"),
        (&["create", "dk_two", "1G"], "reads as an id"),
        (&["fork", "none", "two"], "no disk or snapshot \"none\""),
        (&["export", "none", "import.raw"], "no disk or snapshot"),
        (&["export", "one", "no/such/file"], "No such file"),
        (&["snapshot", "none"], "no disk"),
        (&["rm", "none"], "no disk"),
        (&["serve", "none", "--socket", "s"], "no disk"),
        (&["serve", "one", "--socket", "import.raw"], "not a socket"),
    ] {
        assert_contains!(host.fails(1, &[&["disk"], verb].concat()), why);
    }
    assert_contains!(host.fails(2, &["disk", "create", "two", "big"]), "not a size");
    assert_eq!(host.disk_names(), ["one"]);
    assert!(std::fs::read(host.folder.join("import.raw")).unwrap() == noise("one", 24 * MIB));
    assert!(files_under(&host.folder).iter().all(|file| !file.contains(".slipway-")));
}

#[test]
fn an_interrupted_import_leaves_nothing() {
    let host = Host::storage("collect_after = '1s'");
    let (body, mut writer) = std::io::pipe().unwrap();
    let request =
        host.api("PUT", "/disks/half/image?sizeBytes=1000000000").body(reqwest::blocking::Body::new(body));
    let sending = std::thread::spawn(|| request.send().unwrap());
    for piece in 0..20 {
        let (offset, len) = (piece * 4 * MIB as u64, 4 * MIB as u32);
        writer.write_all(&[&offset.to_be_bytes()[..], &len.to_be_bytes()].concat()).unwrap();
        writer.write_all(&noise(&piece.to_string(), 4 * MIB)).unwrap();
    }
    let packs = || files_under(&host.home.join("bucket/packs"));
    eventually("a pack is stored", || !packs().is_empty());
    assert!(host.disk_names().is_empty());

    drop(writer);
    assert_eq!(sending.join().unwrap().json::<Value>().unwrap()["code"], "incomplete_body");
    eventually("it is collected", || packs().is_empty() && host.stat("storedBytes") == 0);
    host.ok(&["disk", "create", "half", "1M"]);
}

/// Runs qemu, libnbd and fio against a served disk.
fn use_with_real_clients(host: &Host, name: &str, fio_size: &str) -> String {
    let image = sparse_image(host);
    host.ok(&["disk", "create", name, &image.len().to_string()]);
    let served = Served::start(host, name);
    let uri = served.uri.as_str();
    let export =
        &serde_json::from_str::<Value>(&host.tool("nbdinfo", &["--json", uri])).unwrap()["exports"][0];
    for feature in
        ["can_flush", "can_fua", "can_trim", "can_zero", "can_fast_zero", "can_multi_conn", "can_df"]
    {
        assert_eq!(export[feature], true, "{feature}");
    }
    assert_eq!(served.socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let job = [
        "--name=verify",
        "--ioengine=nbd",
        "--rw=randwrite",
        "--bsrange=512-128k",
        "--iodepth=16",
        "--fsync=64",
    ];
    let (target, size) = (format!("--uri={uri}"), format!("--size={fio_size}"));
    host.tool("fio", &[&job[..], &["--verify=crc32c", "--verify_fatal=1", &target, &size]].concat());
    host.tool("nbdcopy", &["--connections=4", "--threads=4", "--flush", "image.raw", uri]);
    host.tool("qemu-img", &["compare", "-f", "raw", "-F", "raw", "image.raw", uri]);
    let data_bytes = || {
        let map: Vec<Value> =
            serde_json::from_str(&host.tool("qemu-img", &["map", "--output=json", "-f", "raw", uri]))
                .unwrap();
        map.iter()
            .filter(|run| run["data"] == true)
            .map(|run| run["length"].as_u64().unwrap() as usize)
            .sum::<usize>()
    };
    assert_eq!(data_bytes() / MIB, 3);
    host.tool("nbdcopy", &[uri, "back.raw"]);
    assert!(std::fs::read(host.folder.join("back.raw")).unwrap() == image);

    host.tool("qemu-io", &["-f", "raw", "-c", "discard 0 1M", "-c", "read -P 0 0 1M", uri]);
    assert_eq!(data_bytes() / MIB, 2);
    host.tool("qemu-img", &["convert", "-n", "-f", "raw", "-O", "raw", "image.raw", uri]);
    let notices = served.notices();
    served.stop();
    host.ok(&["store", "evict"]);
    host.ok(&["disk", "export", name, "back.raw"]);
    assert!(std::fs::read(host.folder.join("back.raw")).unwrap() == image);
    notices
}

#[test]
fn qemu_libnbd_and_fio_use_a_served_disk_directly() {
    assert_eq!(use_with_real_clients(&Host::storage("save_every = '1s'"), "disk", "32m"), "");
}

#[test]
fn a_daemon_in_an_emulated_host_serves_through_its_api() {
    let host = Host::with_env("spares = 0", &[("SLIPWAY_HYPERVISOR", "emulated")]);
    assert_contains!(use_with_real_clients(&host, "disk", "2m"), "relayed");
}

#[test]
fn a_sandboxs_snapshot_can_be_forked_as_a_disk_and_read() {
    let host = shared();
    let sandbox = host.minimal();
    sandbox.sh("echo from the guest > note");
    let snapshot = host.ok(&["snapshot", "take", &sandbox.id]);
    host.ok(&["disk", "fork", &snapshot, "from-a-sandbox"]);
    drop(sandbox);
    let served = Served::start(&host, "from-a-sandbox");
    assert_eq!(served.client().read(1080, 2).unwrap(), [0x53, 0xef], "ext4's magic number");
    served.stop();
    host.ok(&["disk", "rm", "from-a-sandbox"]);
}

#[test]
fn snapshots_and_forks_hold_their_instant() {
    let host = Host::storage("");
    host.ok(&["disk", "create", "disk", "1M"]);
    let blank = host.ok(&["disk", "snapshot", "disk"]);
    let served = Served::start(&host, "disk");
    let mut client = served.client();
    client.write(0, b"one").unwrap();
    let first = host.ok(&["disk", "snapshot", "disk"]);
    client.write(0, b"two").unwrap();
    host.ok(&["disk", "fork", "disk", "present"]);
    host.ok(&["disk", "fork", &first, "past"]);
    client.write(0, b"new").unwrap();
    assert_eq!(&host.disk_bytes("disk")[..3], b"new");
    let fork = Served::start(&host, "past");
    fork.client().write(1, b"w").unwrap();
    assert_eq!(client.read(0, 3).unwrap(), b"new");
    client.write(0, b"end").unwrap();
    served.stop();
    fork.stop();

    let starts = [blank.as_str(), &first, "present", "past", "disk"]
        .map(|source| host.disk_bytes(source)[..3].to_vec());
    assert_eq!(starts, [b"\0\0\0", b"one", b"two", b"owe", b"end"]);
    assert_eq!(host.json(&["disk", "history", "disk"])[1]["id"], json!(first));
    host.ok(&["disk", "rm", "disk"]);
    host.ok(&["store", "gc"]);
    assert_contains!(host.fails(1, &["disk", "export", &first, "-"]), "no disk or snapshot");
    assert_eq!(&host.disk_bytes("present")[..3], b"two");
}

#[test]
fn a_served_disk_has_one_writer_and_is_saved_on_time_and_at_the_end() {
    let host = Host::storage("save_every = '1s'");
    host.ok(&["disk", "create", "disk", "1M"]);
    let mut served = Served::start(&host, "disk");
    assert_contains!(host.fails(1, &["disk", "serve", "disk", "--socket", "other"]), "being served");
    assert_contains!(host.fails(1, &["disk", "rm", "disk"]), "being served");
    let upgrade = host.api("POST", "/disks/disk/session/connections").header("connection", "upgrade");
    assert_eq!(
        upgrade.header("upgrade", "nbd").send().unwrap().status(),
        409,
        "it has not the session's secret"
    );
    assert_eq!(host.json(&["disk", "ls"])[0]["state"], "served");
    assert_eq!(host.json(&["disk", "history", "disk"]), json!([]));
    served.client().write(0, b"1").unwrap();
    eventually("it is saved", || host.json(&["disk", "history", "disk"])[0]["reason"] == "minute");

    for (end, byte) in [(&["disk", "stop", "disk"][..], b"2"), (&["daemon", "stop"], b"3")] {
        let mut client = served.client();
        client.write(0, byte).unwrap();
        host.ok(end);
        assert!(client.flush().is_err() && served.ended().success(), "{}", served.notices());
        assert_eq!(files_under(&host.home.join("store/overlays")), [""; 0]);
        assert_eq!(&host.disk_bytes("disk")[..1], byte);
        served.again(&host, "disk");
    }
}

#[test]
fn flushed_writes_survive_kills_under_load() {
    const BLOCKS: usize = 1024;
    let host = Host::storage("save_every = '1s'\nunsaved_limit = '1M'\ncollect_after = '0s'");
    host.ok(&["disk", "create", "disk", "4M"]);
    // Write number `n` goes to a block that depends on it, and says which write it is.
    let place = |n: usize| n * 389 % BLOCKS;
    let data = |n: usize| [&n.to_le_bytes()[..], &noise(&n.to_string(), BLOCK - 8)].concat();
    let (mut served, mut model, mut next) = (Served::start(&host, "disk"), vec![0; BLOCKS], 1);
    for round in 0..6 {
        let (flushed, mut client) = (AtomicUsize::new(0), served.client());
        let last = std::thread::scope(|scope| {
            let writes = scope.spawn(|| {
                let mut write = |n| {
                    client.write(place(n) * BLOCK, &data(n))?;
                    if n % 40 == 0 {
                        client.flush().map(|()| flushed.store(n, Ordering::SeqCst))
                    } else {
                        Ok(())
                    }
                };
                (next..).find(|&n| write(n).is_err()).unwrap()
            });
            eventually("there is load", || {
                flushed.load(Ordering::SeqCst) > next + 300 || writes.is_finished()
            });
            assert!(!writes.is_finished(), "{}", host.log());
            if round % 3 == 0 {
                signal(&served.process, "-KILL")
            } else {
                host.kill_daemon()
            }
            writes.join().unwrap()
        });
        assert!(!served.ended().success());
        let exported = (round % 3 == 1).then(|| host.disk_bytes("disk"));
        served.again(&host, "disk");
        let disk = served.client().read(0, BLOCKS * BLOCK).unwrap();
        assert!(exported.is_none_or(|exported| exported == disk));

        (next..=flushed.into_inner()).for_each(|n| model[place(n)] = n);
        for (block, (bytes, least)) in disk.chunks(BLOCK).zip(&mut model).enumerate() {
            let n = usize::from_le_bytes(bytes[..8].try_into().unwrap());
            assert!(
                (*least..=last).contains(&n),
                "round {round}: block {block} has write {n}, and {least} was flushed"
            );
            assert!(
                if n == 0 { bytes == [0; BLOCK] } else { place(n) == block && bytes == data(n) },
                "write {n} is torn"
            );
            *least = n;
        }
        next = last + 1;
    }
    served.stop();
    host.ok(&["store", "check"]);
}
