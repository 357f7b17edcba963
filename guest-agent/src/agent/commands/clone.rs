//! Starts a process with one `clone3`: in its cgroup from birth, and without copying the agent's memory.
//!
//! Until it has run its program the child borrows this thread's stack and the agent's heap, so it takes no
//! lock, allocates nothing and makes only direct system calls.
#![expect(unsafe_code, reason = "neither std nor libc can start a process in a cgroup without forking")]

use std::cell::Cell;
use std::convert::Infallible;
use std::ffi::{CString, c_char};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::agent::users::User;

const CLONE_INTO_CGROUP: u64 = 1 << 33;

pub(super) struct Plan<'a> {
    /// Files to try in turn, each with the name to run it by.
    pub(super) programs: Vec<(CString, CString)>,
    pub(super) arguments: Vec<CString>,
    pub(super) environment: Vec<CString>,
    /// Working folders to try in turn.
    pub(super) folders: Vec<CString>,
    /// `None` stays the agent's own user.
    pub(super) user: Option<&'a User>,
    pub(super) stdio: [BorrowedFd<'a>; 3],
    pub(super) is_terminal: bool,
    pub(super) cgroup: Option<BorrowedFd<'a>>,
    /// For a program whose start may be held up for long. Its failure then shows only in its exit status.
    pub(super) returns_before_exec: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Step {
    Setup,
    Folder,
    Program,
}

pub(super) struct Child {
    pub(super) pid: i32,
    pub(super) pidfd: OwnedFd,
}

struct Shared<'a> {
    plan: &'a Plan<'a>,
    argv: Vec<Cell<*const c_char>>,
    envp: Vec<*const c_char>,
    failure: Cell<Option<(Step, Errno)>>,
}

pub(super) fn start(plan: &Plan) -> Result<Child, (Step, io::Error)> {
    let arguments = plan.arguments.iter().map(|argument| argument.as_ptr());
    let shared = Shared {
        plan,
        argv: [null()].into_iter().chain(arguments).chain([null()]).map(Cell::new).collect(),
        envp: plan.environment.iter().map(|variable| variable.as_ptr()).chain([null()]).collect(),
        failure: Cell::new(None),
    };
    let mut pidfd: i32 = -1;
    // SAFETY: all its fields are integers.
    let mut how: libc::clone_args = unsafe { std::mem::zeroed() };
    how.flags = libc::CLONE_PIDFD as u64;
    how.pidfd = (&raw mut pidfd).expose_provenance() as u64;
    how.exit_signal = libc::SIGCHLD as u64;
    if !plan.returns_before_exec {
        how.flags |= (libc::CLONE_VM | libc::CLONE_VFORK) as u64;
    }
    if let Some(cgroup) = plan.cgroup {
        how.flags |= CLONE_INTO_CGROUP;
        how.cgroup = cgroup.as_raw_fd() as u64;
    }
    let result: i64;
    // SAFETY: the child never leaves this block: it calls a function that does not return, using only the
    // stack below this frame, which the block is allowed to clobber. Either it has its own copy of memory,
    // or this thread sleeps until the child has replaced or left the shared one.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {child}",
            "2:",
            child = sym child,
            inout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const how,
            in("rsi") size_of_val(&how),
            in("rdx") &raw const shared,
            out("rcx") _,
            out("r11") _,
        );
    }
    if result < 0 {
        return Err((Step::Setup, io::Error::from_raw_os_error(-result as i32)));
    }
    // SAFETY: the kernel opened this descriptor for the new process, and gave it to nobody else.
    let child = Child { pid: result as i32, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } };
    match shared.failure.get() {
        None => Ok(child),
        Some((step, errno)) => {
            let _ = child.reap();
            Err((step, errno.into()))
        }
    }
}

impl Child {
    pub(super) fn reap(&self) -> rustix::io::Result<Option<rustix::process::WaitIdStatus>> {
        use rustix::process::{WaitId, WaitIdOptions, waitid};
        use std::os::fd::AsFd;
        rustix::io::retry_on_intr(|| waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED))
    }
}

extern "C" fn child(shared: &Shared) -> ! {
    let Err((step, errno)) = become_program(shared);
    shared.failure.set(Some((step, errno)));
    // SAFETY: this ends the child alone, and runs no destructors on the shared memory.
    unsafe { libc::_exit(if errno == Errno::NOENT { 127 } else { 126 }) }
}

fn become_program(Shared { plan, argv, envp, .. }: &Shared) -> Result<Infallible, (Step, Errno)> {
    set_up(plan).map_err(|errno| (Step::Setup, errno))?;
    let mut entered = Ok(());
    for folder in &plan.folders {
        entered = rustix::process::chdir(folder.as_c_str());
        if entered.is_ok() {
            break;
        }
    }
    entered.map_err(|errno| (Step::Folder, errno))?;
    let mut reason = Errno::NOENT;
    for (path, name) in &plan.programs {
        argv[0].set(name.as_ptr());
        // SAFETY: both lists end in a null pointer, and point into `plan`, which outlives the call.
        unsafe { libc::execve(path.as_ptr(), argv.as_ptr().cast(), envp.as_ptr()) };
        match Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::NOEXEC) {
            Errno::NOENT | Errno::NOTDIR => {}
            // A folder in PATH that the user may not enter hides nothing that could have been run.
            Errno::ACCESS if plan.programs.len() > 1 && rustix::fs::stat(path.as_c_str()).is_err() => {}
            Errno::ACCESS => reason = Errno::ACCESS,
            other => return Err((Step::Program, other)),
        }
    }
    Err((Step::Program, reason))
}

fn set_up(plan: &Plan) -> rustix::io::Result<()> {
    // SAFETY: these are bare system calls on a set that lives through them, and install no handler.
    unsafe {
        // Rust ignores the first. Outside a guest, whoever started the agent may have ignored the others.
        let ignored = [libc::SIGPIPE, libc::SIGHUP, libc::SIGINT];
        for &signal in &ignored[..if plan.cgroup.is_some() { 1 } else { 3 }] {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
    }
    rustix::process::setsid()?;
    rustix::stdio::dup2_stdin(plan.stdio[0])?;
    rustix::stdio::dup2_stdout(plan.stdio[1])?;
    rustix::stdio::dup2_stderr(plan.stdio[2])?;
    if plan.is_terminal {
        rustix::process::ioctl_tiocsctty(plan.stdio[0])?;
    }
    if plan.returns_before_exec {
        // While it is held, it must not keep open the agent's streams, or the very gate that holds it.
        // SAFETY: the child has its own table of descriptors, and uses none but the first three from here on.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    }
    if plan.cgroup.is_some() {
        // In a guest the agent is exempt from the out-of-memory killer. Its commands must not be.
        let score =
            rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
        let _ = score.and_then(|score| rustix::io::write(score, b"0"));
    }
    if let Some(user) = plan.user {
        rustix::thread::set_thread_groups(&user.groups)?;
        rustix::thread::set_thread_res_gid(user.gid, user.gid, user.gid)?;
        rustix::thread::set_thread_res_uid(user.uid, user.uid, user.uid)?;
    }
    Ok(())
}
