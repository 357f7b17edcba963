//! Debian's stock cloud kernel as an ELF, and the initramfs files that boot with it.
//!
//! An initramfs is an uncompressed newc archive with a static program as `/init` and the modules that it
//! must load, uncompressed and in order, in `/early`. A guest's also has `/lib/modules`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::Builder;
use crate::cache::fingerprint;
use crate::debian::{self, Tools};
use crate::error::{At, Error};
use crate::progress::Task;

static AGENT: &[u8] = include_bytes!(concat!(env!("EMBEDDED"), "/slipway-agent"));
static BRIDGE: &[u8] = include_bytes!(concat!(env!("EMBEDDED"), "/slipway-bridge"));
/// Runs commands in a Firecracker guest, and times a disk in any guest.
pub static RUNNER: &[u8] = include_bytes!(concat!(env!("EMBEDDED"), "/slipway-runner"));
static AGENT_ID: LazyLock<String> = LazyLock::new(|| fingerprint(&[AGENT]));

const PACKAGES: &str = "linux-image-cloud-amd64,kmod,xz-utils";
const GUEST_EARLY: &str = "virtio_blk vmw_vsock_virtio_transport virtio_net virtio_balloon virtio-rng";
const PEER_EARLY: &str = "virtio_mmio virtio_blk vmw_vsock_virtio_transport";
const HOST_EARLY: &str = "kvm-amd virtio_net tun";

/// The modules that a guest can load later, by the start of their paths: what containers, firewalls and
/// tunnels need. The rest would cost each guest 18 MiB of memory.
const LOADABLE: &str = "arch/x86/crypto/ crypto/ lib/ \
    drivers/block/loop drivers/block/nbd drivers/md/dm-mod drivers/md/dm-crypt \
    drivers/net/dummy drivers/net/ifb drivers/net/ipvlan/ drivers/net/macvlan drivers/net/tun \
    drivers/net/veth drivers/net/vxlan/ drivers/net/wireguard/ \
    fs/autofs/ fs/binfmt_misc fs/erofs/ fs/fat/ fs/isofs/ fs/overlayfs/ fs/squashfs/ \
    fs/nls/nls_ascii fs/nls/nls_cp437 fs/nls/nls_utf8 \
    net/8021q/ net/bridge/ net/ipv4/ net/ipv6/ net/netfilter/ net/netlink/ net/packet/ net/unix/ net/xfrm/ \
    net/sched/cls_ net/sched/act_bpf net/sched/act_mirred net/sched/sch_fq net/sched/sch_htb \
    net/sched/sch_ingress net/sched/sch_netem net/sched/sch_prio net/sched/sch_tbf";

/// What a guest boots.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kernel {
    pub vmlinux: PathBuf,
    pub initramfs: PathBuf,
    /// Changes whenever either file does.
    pub id: String,
    /// As `uname -r` prints it.
    pub release: String,
    /// The name of the edition that it is from.
    pub edition: Option<String>,
}

/// What runs an emulated host.
#[derive(Clone, Debug)]
pub struct Emulator {
    pub vmlinux: PathBuf,
    pub initramfs: PathBuf,
    /// The static program that is `/init` in the initramfs, for use outside it.
    pub bridge: PathBuf,
    /// The first words of each one's command line.
    pub qemu: Vec<PathBuf>,
    pub virtiofsd: Vec<PathBuf>,
}

impl Builder {
    pub(crate) fn kernel(&self, task: &Task) -> Result<Kernel, Error> {
        let (package, release) = self.kernel_package(task)?;
        let recipe = [package.as_os_str().as_encoded_bytes(), release.as_bytes(), AGENT_ID.as_bytes()];
        let entry = self.cache.entry("initramfs", &recipe, task, |out| {
            write_initramfs(&out.join("initramfs"), AGENT, &package.join("guest")).at("writing into", out)
        })?;
        let (vmlinux, initramfs) = (package.join("vmlinux"), entry.join("initramfs"));
        Ok(Kernel {
            vmlinux,
            initramfs,
            id: fingerprint(&recipe),
            release,
            edition: self.edition().map(Into::into),
        })
    }

    pub(crate) fn peer_initramfs(&self, task: &Task) -> Result<PathBuf, Error> {
        let (package, _) = self.kernel_package(task)?;
        let entry =
            self.cache.entry("runner", &[package.as_os_str().as_encoded_bytes(), RUNNER], task, |out| {
                write_initramfs(&out.join("initramfs"), RUNNER, &package.join("peer")).at("writing into", out)
            })?;
        Ok(entry.join("initramfs"))
    }

    pub(crate) fn emulator(&self, task: &Task) -> Result<Emulator, Error> {
        let (package, release) = self.kernel_package(&task.part(0..50))?;
        let tools = self.emulator_tools(&task.part(50..100))?;
        let recipe = [package.as_os_str().as_encoded_bytes(), release.as_bytes(), BRIDGE];
        let entry = self.cache.entry("bridge", &recipe, task, |out| {
            write_initramfs(&out.join("initramfs"), BRIDGE, &package.join("host"))
                .and_then(|()| write_program(&out.join("slipway-bridge"), BRIDGE))
                .at("writing into", out)
        })?;
        let mut qemu = tools.launcher("usr/bin/qemu-system-x86_64");
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            qemu.extend(["-L".into(), tools.0.join(firmware)]);
        }
        Ok(Emulator {
            vmlinux: package.join("vmlinux"),
            initramfs: entry.join("initramfs"),
            bridge: entry.join("slipway-bridge"),
            qemu,
            virtiofsd: tools.launcher("usr/libexec/virtiofsd"),
        })
    }

    pub(crate) fn emulator_tools(&self, task: &Task) -> Result<Tools, Error> {
        self.tools("qemu", "qemu-system-x86,virtiofsd", task)
    }

    pub(crate) fn fetched_release(&self) -> Option<String> {
        let entry = self.cache.folder.join(self.cache.fetched_name("kernel", &recipe()));
        fs::read_to_string(entry.join("release")).ok()
    }

    /// The folder with `vmlinux` and the trees `guest`, `peer` and `host`, and the kernel's release.
    pub(crate) fn kernel_package(&self, task: &Task) -> Result<(PathBuf, String), Error> {
        let entry = self.cache.fetched("kernel", &recipe(), task, |out| {
            let tools = debian::extract(&self.settings, PACKAGES, &out.join("packages"), &task.part(0..80))?;
            task.step("choosing kernel modules", 80);
            unpack(&tools, out)?;
            fs::remove_dir_all(&tools.0).at("removing", &tools.0)
        })?;
        let release = fs::read_to_string(entry.join("release")).at("reading the release in", &entry)?;
        Ok((entry, release))
    }
}

fn recipe() -> [&'static [u8]; 6] {
    [debian::SUITE, PACKAGES, GUEST_EARLY, PEER_EARLY, HOST_EARLY, LOADABLE].map(str::as_bytes)
}

fn unpack(tools: &Tools, out: &Path) -> Result<(), Error> {
    let modules = tools.0.join("usr/lib/modules");
    let release = fs::read_dir(&modules).at("listing", &modules)?.flatten().next();
    let release = release.and_then(|entry| entry.file_name().into_string().ok());
    let release = release.ok_or_else(|| Error::Kernel("it has no modules".into()))?;
    fs::write(out.join("release"), &release).at("writing into", out)?;
    write_elf(&tools.0.join(format!("boot/vmlinuz-{release}")), &out.join("vmlinux"))?;

    let depmod = |base: &Path| {
        debian::output("depmod", tools.command("usr/sbin/depmod").arg("-b").arg(base).arg(&release))
    };
    depmod(&tools.0.join("usr"))?;
    let all = modules.join(&release);
    let table = fs::read_to_string(all.join("modules.dep")).at("reading modules.dep in", &all)?;
    let needs: BTreeMap<_, _> = table.lines().filter_map(|line| line.split_once(':')).collect();
    // A line names every module that its own needs, the one to load first at its end.
    let with_needs = |module| needs[module].split_whitespace().rev().chain([module]);

    for (tree, names) in [("guest", GUEST_EARLY), ("peer", PEER_EARLY), ("host", HOST_EARLY)] {
        let mut order = Vec::new();
        for name in names.split_whitespace() {
            let module = needs.keys().find(|path| path.ends_with(&format!("/{name}.ko.xz")));
            let module = module.ok_or_else(|| Error::Kernel(format!("it has no module {name}")))?;
            for module in with_needs(*module) {
                if !order.contains(&module) {
                    order.push(module);
                }
            }
        }
        for (position, module) in order.into_iter().enumerate() {
            let name = module.rsplit('/').next().unwrap_or(module).trim_end_matches(".xz");
            let plain = debian::output("xz", tools.command("usr/bin/xz").arg("-dc").arg(all.join(module)))?;
            write_with_parents(&out.join(format!("{tree}/early/{position:02}-{name}")), &plain)?;
        }
    }

    let wanted = |path: &&str| {
        let path = path.trim_start_matches("kernel/");
        LOADABLE.split_whitespace().any(|start| path.starts_with(start))
    };
    let kept: BTreeSet<_> = needs.keys().copied().filter(wanted).flat_map(with_needs).collect();
    let loadable = out.join("guest/lib/modules").join(&release);
    for file in kept.into_iter().chain(["modules.order", "modules.builtin", "modules.builtin.modinfo"]) {
        write_with_parents(&loadable.join(file), &fs::read(all.join(file)).at("reading", all.join(file))?)?;
    }
    depmod(&out.join("guest")).map(drop)
}

/// Decompresses a bzImage's payload, which its setup header locates (the x86 boot protocol, 2.08).
fn write_elf(bzimage: &Path, elf: &Path) -> Result<(), Error> {
    let image = fs::read(bzimage).at("reading", bzimage)?;
    let field = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let payload = || {
        let start = (usize::from(*image.get(0x1f1)?) + 1) * 512 + field(0x248)?;
        // The last four bytes give the decompressed size.
        image.get(start..start + field(0x24c)?.checked_sub(4)?)
    };
    let payload = payload().ok_or_else(|| Error::Kernel("vmlinuz is not a bzImage".into()))?;
    zstd::stream::copy_decode(payload, File::create(elf).at("creating", elf)?).at("decompressing", bzimage)
}

fn write_with_parents(path: &Path, contents: &[u8]) -> Result<(), Error> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, contents))
        .at("writing", path)
}

/// Has a child write the file. Were it open for writing here, another thread's fork could hold that
/// descriptor for a moment, and running the program would fail with ETXTBSY.
fn write_program(path: &Path, contents: &[u8]) -> io::Result<()> {
    let source = path.with_extension("source");
    fs::write(&source, contents)?;
    let status = std::process::Command::new("install").arg(&source).arg(path).status()?;
    fs::remove_file(source)?;
    if status.success() { Ok(()) } else { Err(io::Error::other(format!("install: {status}"))) }
}

fn write_initramfs(path: &Path, init: &[u8], tree: &Path) -> io::Result<()> {
    const FOLDER: u32 = 0o040_755;
    let mut archive = BufWriter::new(File::create(path)?);
    let mut add = |entry: cpio::NewcBuilder, contents: &[u8]| {
        let mut writer = entry.write(&mut archive, contents.len().try_into().map_err(io::Error::other)?);
        writer.write_all(contents)?;
        writer.finish().map(drop)
    };
    let entry = |name: &str, mode| cpio::NewcBuilder::new(name).mode(mode);
    add(entry("init", 0o100_755), init)?;
    add(entry("dev", FOLDER), &[])?;
    add(entry("dev/console", 0o020_600).rdev_major(5).rdev_minor(1), &[])?;
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        for child in fs::read_dir(tree.join(&folder))? {
            let child = child?;
            let name = folder.join(child.file_name());
            if child.file_type()?.is_dir() {
                add(entry(&name.to_string_lossy(), FOLDER), &[])?;
                folders.push(name);
            } else {
                add(entry(&name.to_string_lossy(), 0o100_644), &fs::read(child.path())?)?;
            }
        }
    }
    cpio::newc::trailer(archive)?.flush()
}
