//! The root disk: waiting for it, making it the root, growing it and freezing it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::mount::{MountFlags, mount_bind, mount_move, mount_remount};
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::INITRAMFS;
use super::boot::set;
use crate::agent::channel::poll;
use crate::agent::failure::{Context, Result, invalid, log};
use crate::agent::{lock, sys};

const DEVICE: &str = "/dev/vda";
const STAGING: &str = "/sysroot";
const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);
/// Access times would make every read a change to be saved.
const FLAGS: MountFlags = MountFlags::NOATIME;
/// ext4 leaves out a last group that is too small for its own tables.
const NEGLIGIBLE_GROWTH: u64 = 8 << 20;

pub(super) struct Disk {
    sectors: File,
    freezes: Mutex<usize>,
}

impl Disk {
    pub(super) fn new() -> Result<Self> {
        fs::create_dir_all(STAGING).context("making a mount point")?;
        // The host's overlay takes writes in any order, so sorting requests only delays them.
        log(set("/sys/block/vda/queue/scheduler", "none"));
        Ok(Self {
            sectors: File::open("/sys/block/vda/size").context("finding the disk")?,
            freezes: Mutex::new(0),
        })
    }

    pub(super) fn size(&self) -> Result<u64> {
        let mut text = [0; 24];
        let length = self.sectors.read_at(&mut text, 0).context("reading the disk's size")?;
        let sectors = str::from_utf8(&text[..length]).ok().and_then(|text| text.trim().parse::<u64>().ok());
        Ok(sectors.ok_or_else(|| invalid("the disk's size is no number"))? * 512)
    }

    pub(super) fn wait_for(&self, bytes: u64) -> Result {
        if self.size()? >= bytes {
            return Ok(());
        }
        let events = rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            Some(KOBJECT_UEVENT),
        )
        .and_then(|socket| rustix::net::bind(&socket, &SocketAddrNetlink::new(0, 1)).map(|()| socket))
        .context("listening for the disk")?;
        let deadline = Instant::now() + ATTACH_TIMEOUT;
        while self.size()? < bytes {
            if !poll(&mut [PollFd::new(&events, PollFlags::IN)], Some(deadline))? {
                return Err(invalid(format!(
                    "the disk has {} bytes, not the expected {bytes}",
                    self.size()?
                )));
            }
            let _ = rustix::io::read(&events, &mut [0]);
        }
        Ok(())
    }

    /// Holds writes until the result, and every other like it, is dropped.
    pub(super) fn freeze(&self) -> Result<Freeze<'_>> {
        let mut freezes = lock(&self.freezes);
        match sys::set_frozen(root()?, true) {
            // An earlier freeze, or the guest's own, has done the work.
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
            other => other.context("freezing the file system")?,
        }
        *freezes += 1;
        Ok(Freeze(self))
    }

    /// Lets writes through whoever holds a freeze.
    pub(super) fn thaw(&self) {
        // It fails if nothing was frozen.
        let _ = root().map(|root| sys::set_frozen(root, false));
    }
}

pub(super) struct Freeze<'a>(&'a Disk);

impl Drop for Freeze<'_> {
    fn drop(&mut self) {
        let mut freezes = lock(&self.0.freezes);
        *freezes -= 1;
        if *freezes == 0 {
            self.0.thaw();
        }
    }
}

fn root() -> Result<File> {
    File::open("/").context("opening the root folder")
}

pub(super) fn sync() -> Result {
    rustix::fs::syncfs(root()?).context("writing to the disk")
}

/// Mounts the disk and makes it the root of every thread of the agent.
pub(super) fn enter() -> Result {
    // Unwritten blocks read as zeros, so inode tables need no clearing; and reading every bitmap ahead of
    // need would fetch blocks from all over the disk.
    let options = c"discard,noinit_itable,no_prefetch_block_bitmaps";
    rustix::mount::mount(DEVICE, STAGING, "ext4", FLAGS, options).context("mounting the disk as ext4")?;
    rustix::process::chdir(STAGING).context("entering the disk")?;
    for name in ["dev", "proc", "sys", "run"] {
        if !fs::symlink_metadata(name).is_ok_and(|metadata| metadata.is_dir()) {
            let _ = fs::remove_file(name);
            fs::create_dir(name).context(format_args!("making /{name}"))?;
        }
        mount_move(format!("/{name}"), name).context(format_args!("moving /{name} to the disk"))?;
    }
    mount_move(".", "/").and_then(|()| rustix::process::chroot(".")).context("making the disk the root")?;
    let modules = format!("/lib/modules/{}", rustix::system::uname().release().to_string_lossy());
    let shown = fs::create_dir_all(&modules)
        .and_then(|()| Ok(mount_bind(format!("{INITRAMFS}{modules}"), &modules)?));
    log(shown.context("mounting the kernel's modules"));
    Ok(())
}

/// Grows the file system to `bytes`, if it is smaller.
pub(super) fn grow(bytes: u64) -> Result {
    let mut superblock = [0; 1024];
    File::open(DEVICE)
        .and_then(|device| device.read_exact_at(&mut superblock, 1024))
        .context("reading the superblock")?;
    let field = |offset: usize| u64::from(u32::from_le_bytes(superblock.as_chunks().0[offset / 4]));
    let (blocks, block_size) = (field(0x150) << 32 | field(0x4), 1024 << field(0x18));
    if bytes < blocks * block_size + NEGLIGIBLE_GROWTH {
        return Ok(());
    }
    // Under `noinit_itable` a resize clears the new inode tables itself: gigabytes of writes.
    mount_remount("/", FLAGS, "init_itable").context("preparing to grow the file system")?;
    let grown = sys::resize_ext4(root()?, bytes / block_size);
    mount_remount("/", FLAGS, "noinit_itable").context("remounting the file system")?;
    grown.context(format_args!("growing the file system to {bytes} bytes"))
}
