//! The least that a Firecracker guest needs in order to run a command, for `slipway bench`.
//!
//! As `/init` it mounts the disk, listens on vsock port 52 and then connects to the host's port 1. A request
//! is one line: a command for bash, `:services` or `:freeze`. The reply is the output, then `ok` or `failed`.
//! Run with `io FILE` it times a disk, in any guest.

mod disk;
mod sys;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::mount::{MountFlags, mount, mount_bind, mount_move};

const PORT: u32 = 52;
const USER: u32 = 1000;
const NOTIFY: &str = "runner";

fn main() -> io::Result<()> {
    if let [_, verb, file] = &std::env::args().collect::<Vec<_>>()[..]
        && verb == "io"
    {
        return disk::time(file);
    }
    // The kernel passes on words of its command line that it does not know, as variables.
    let with_init = std::env::var_os("runner_init").is_some();
    enter_disk(with_init)?;
    let services = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(NOTIFY)?)?;
    if with_init && sys::fork()? {
        return Err(Command::new("/sbin/init").env("NOTIFY_SOCKET", format!("@{NOTIFY}")).exec());
    }
    let listener = sys::listen(PORT)?;
    sys::ring_host(1)?;
    loop {
        let mut stream = File::from(rustix::net::accept_with(&listener, rustix::net::SocketFlags::CLOEXEC)?);
        let mut line = String::new();
        BufReader::new(&stream).read_line(&mut line)?;
        let succeeded = match line.trim_end() {
            ":services" => until_ready(&services).is_ok(),
            ":freeze" => sys::freeze(&File::open("/")?).is_ok(),
            line => {
                let mut bash = Command::new("/bin/bash");
                bash.args(["-c", line]).uid(USER).gid(USER).current_dir("/home/user").env("PATH", "/usr/bin");
                bash.stdin(Stdio::null())
                    .stdout(stream.try_clone()?)
                    .stderr(stream.try_clone()?)
                    .status()?
                    .success()
            }
        };
        stream.write_all(if succeeded { b"ok" } else { b"failed" })?;
    }
}

fn enter_disk(with_init: bool) -> io::Result<()> {
    let mut modules =
        fs::read_dir("/early")?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        match rustix::system::finit_module(File::open(module)?, c"", 0) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    let plain = MountFlags::empty();
    fs::create_dir("/disk")?;
    mount("dev", "/dev", "devtmpfs", plain, None)?;
    // As in slipway's guests.
    fs::create_dir_all("/sys")?;
    mount("sys", "/sys", "sysfs", plain, None)?;
    fs::write("/sys/block/vda/queue/scheduler", "none")?;
    mount("/dev/vda", "/disk", "ext4", MountFlags::NOATIME, c"noinit_itable")?;
    if std::env::var_os("runner_grow").is_some() {
        let bytes = io::Seek::seek(&mut File::open("/dev/vda")?, io::SeekFrom::End(0))?;
        sys::grow(&File::open("/disk")?, bytes / 4096)?;
        fs::copy("/init", "/disk/usr/local/bin/slipway-runner")?;
    }
    if with_init {
        fs::create_dir_all("/disk/usr/lib/modules")?;
        mount_bind("/lib/modules", "/disk/usr/lib/modules")?;
    }
    mount_move("/dev", "/disk/dev")?;
    mount("proc", "/disk/proc", "proc", plain, None)?;
    std::env::set_current_dir("/disk")?;
    mount_move(".", "/")?;
    std::os::unix::fs::chroot(".")
}

fn until_ready(notices: &UnixDatagram) -> io::Result<()> {
    let mut notice = [0; 4096];
    loop {
        let length = notices.recv(&mut notice)?;
        if notice[..length].split(|&byte| byte == b'\n').any(|line| line == b"READY=1") {
            return Ok(());
        }
    }
}
