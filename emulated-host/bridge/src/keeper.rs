//! The process outside that owns QEMU and its file servers, so that they outlive whoever started them.
//!
//! It runs in the emulated host's folder, with the listening socket as its standard input. However it ends,
//! the link closes, upon which the init powers off and the file servers exit.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, SystemTime};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify;
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, pidfd_open};
use slipway_bridge::{Address, PLAN, PROGRAMS, Plan, RUNNING_LOCK, Reply, Request, SOCKET};

use crate::link::{Link, Opener, Side};
use crate::{Context, connect, serve};

/// How long the machine gets to write out its files.
const POWER_OFF: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };

pub(crate) fn run() -> io::Result<()> {
    rustix::process::setsid()?;
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let plan: Plan = slipway_bridge::receive(File::open(PLAN)?)?;
    let lock = File::create(RUNNING_LOCK)?;
    lock.lock()?;

    let mut children = Vec::new();
    let result = keep(&plan, &mut children);
    for mut child in children {
        child.kill().and_then(|()| child.wait())?;
    }
    // The home may be gone already.
    let _ = fs::remove_dir_all(plan.temporary_home.unwrap_or(PROGRAMS.into()));
    result
}

fn keep(plan: &Plan, children: &mut Vec<Child>) -> io::Result<()> {
    for (socket, command) in &plan.file_servers {
        let _ = fs::remove_file(socket);
        children.push(spawn(command, UnixListener::bind(socket)?.into())?);
    }
    let (mut port, qemus_end) = UnixStream::pair()?;
    let qemu = spawn(&plan.qemu, qemus_end.into())?;
    let qemu_pid = Pid::from_child(&qemu);
    children.push(qemu);

    end_link_after(&port, socket_removed)?;
    if let Some(pid) = plan.ends_with_process.and_then(|pid| Pid::from_raw(pid as i32)) {
        end_link_after(&port, move || exited(pid, None))?;
    }
    port.read_exact(&mut [0]).context("waiting for the emulated host to boot")?;

    let (link, opener) = Link::new(port.try_clone()?.into(), Side::Keeper)?;
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(false)?;
    let inward = opener.clone();
    thread::spawn(move || {
        for client in listener.incoming() {
            match client {
                Ok(client) => opener.open(client.into(), Vec::new()),
                // Out of descriptors: streams must end first.
                Err(_) => thread::sleep(Duration::from_millis(100)),
            }
        }
    });
    let result = link.run(|request| match request {
        Request::Connect(address) => connect(&address),
        Request::Time => serve(|_| Ok(SystemTime::now())),
        Request::Addresses => serve(|_| slipway_bridge::local_addresses()),
        Request::Expose { outside, inside } => {
            let inward = inward.clone();
            serve(move |lease| expose(outside, inside, lease, &inward))
        }
        _ => Err(io::ErrorKind::InvalidInput.into()),
    });
    port.shutdown(Shutdown::Both)?;
    exited(qemu_pid, Some(&POWER_OFF))?;
    result
}

fn expose(outside: IpAddr, inside: SocketAddr, lease: &UnixStream, opener: &Opener) -> io::Result<()> {
    let listener = TcpListener::bind((outside, 0)).context(outside)?;
    listener.set_nonblocking(true)?;
    rustix::net::sockopt::set_tcp_nodelay(&listener, true)?;
    let request = slipway_bridge::encode(&Request::Connect(Address::Tcp(inside)))?;
    slipway_bridge::send(lease, &Reply::Ok(listener.local_addr()?))?;
    loop {
        let mut waits = [PollFd::new(lease, PollFlags::IN), PollFd::new(&listener, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut waits, None))?;
        if !waits[0].revents().is_empty() {
            return Ok(());
        }
        match listener.accept() {
            Ok((client, _)) => opener.open(client.into(), request.clone()),
            Err(_) => thread::sleep(Duration::from_millis(100)),
        }
    }
}

fn spawn(command: &[OsString], stdin: OwnedFd) -> io::Result<Child> {
    Command::new(&command[0]).args(&command[1..]).stdin(stdin).spawn().context(command[0].display())
}

fn end_link_after(
    port: &UnixStream,
    wait: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let port = port.try_clone()?;
    thread::spawn(move || {
        if let Err(error) = wait() {
            eprintln!("slipway-bridge: {error}");
        }
        port.shutdown(Shutdown::Both)
    });
    Ok(())
}

fn socket_removed() -> io::Result<()> {
    let watcher = inotify::init(inotify::CreateFlags::CLOEXEC).context("creating an inotify instance")?;
    inotify::add_watch(&watcher, ".", inotify::WatchFlags::DELETE).context("watching the folder")?;
    if fs::exists(SOCKET)? {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(watcher, &mut buffer);
        while events.next()?.file_name().is_none_or(|name| name.to_bytes() != SOCKET.as_bytes()) {}
    }
    Ok(())
}

fn exited(process: Pid, timeout: Option<&Timespec>) -> io::Result<()> {
    let process = pidfd_open(process, PidfdFlags::empty())?;
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], timeout))?;
    Ok(())
}
