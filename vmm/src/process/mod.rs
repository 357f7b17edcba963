//! The warm parent: one thread that has asked KVM its questions, and forks a process for each machine.
//!
//! A fork is far cheaper than starting a large program. The parent never sees a guest's data.
#![allow(unsafe_code, reason = "sets up descriptors, signals and the allocator")]

mod server;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use rustix::process::{Resource, Rlimit};
use slipway_ipc::NO_DESCRIPTORS;

use self::server::Server;
use crate::error::{During, Result};
use crate::jail::{Forked, Jail};
use crate::machine::Host;
use crate::protocol::{Fork, Launched, VERSION};

/// The entry point of `PROGRAM vmm`, which a [`Launcher`](crate::Launcher) starts.
///
/// Call it first thing in `main`: it forks and closes descriptors, so no other thread or open file may exist.
pub fn main() -> ExitCode {
    run(Jail::new)
}

/// As [`main`], with no jail. It is for the benchmark of the jail's cost, and `slipway` does not contain it.
#[doc(hidden)]
pub fn main_without_jail() -> ExitCode {
    run(Jail::absent)
}

fn run(jail: fn() -> Result<Jail>) -> ExitCode {
    // SAFETY: this early, nothing in the process owns a descriptor. Any that is open was leaked by an ancestor,
    // and must not reach a machine.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    match serve_launcher(jail) {
        Ok(()) | Err(slipway_ipc::Error::Closed) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: `vmm` is started by the daemon, with a channel as its input: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Returns in the parent when the launcher has gone, and in a child when its machine is done.
fn serve_launcher(jail: fn() -> Result<Jail>) -> Result<(), slipway_ipc::Error> {
    let (mut sender, mut receiver) = slipway_ipc::split(io::stdin().as_fd().try_clone_to_owned()?);
    let (Fork, kvm) = receiver.recv()?;
    sender.send(&VERSION, NO_DESCRIPTORS)?;
    let (host, mut jail) = match descriptors(kvm).and_then(|[kvm]| prepare(kvm, jail)) {
        Ok((host, jail)) => (host, Some(jail)),
        Err(error) => loop {
            let (Fork, _) = receiver.recv()?;
            sender.send(&Launched::Err(error.clone()), NO_DESCRIPTORS)?;
        },
    };
    loop {
        let (Fork, passed) = receiver.recv()?;
        match descriptors(passed).and_then(|passed| Ok((passed, Jail::fork(&mut jail)?))) {
            Ok((passed, Forked::Child(cell))) => {
                drop((sender, receiver));
                Server::run(&host, cell, passed);
                return Ok(());
            }
            Ok((_, Forked::Parent { pid, pidfd })) => sender.send(&Launched::Ok(pid), &[pidfd.as_fd()])?,
            Err(error) => sender.send(&Launched::Err(error), NO_DESCRIPTORS)?,
        }
    }
}

/// Does once what every machine would otherwise do for itself.
fn prepare(kvm: OwnedFd, jail: fn() -> Result<Jail>) -> Result<(Host, Jail)> {
    let step = "preparing to fork machines";
    // Out of reach of the terminal's signals, and holding nothing of the launcher's but standard error.
    rustix::process::setsid().during(step)?;
    rustix::stdio::dup2_stdin(io::stdout()).during(step)?;
    let files = rustix::process::getrlimit(Resource::Nofile);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).during(step)?;
    // SAFETY: neither call takes a pointer. The first has the kernel reap children; the second keeps each
    // vCPU thread from making an arena of its own.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    // The first process of a namespace ignores any signal that it does not handle.
    extern "C" fn terminate(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: this may be called from a signal handler.
        unsafe { libc::_exit(128 + libc::SIGTERM) }
    }
    vmm_sys_util::signal::register_signal_handler(libc::SIGTERM, terminate).during(step)?;
    Ok((Host::new(kvm)?, jail()?))
}

fn descriptors<T: From<OwnedFd>, const N: usize>(passed: Vec<OwnedFd>) -> Result<[T; N]> {
    let passed: [OwnedFd; N] = passed
        .try_into()
        .map_err(|_| io::Error::from(ErrorKind::InvalidInput))
        .during("counting descriptors")?;
    Ok(passed.map(T::from))
}
