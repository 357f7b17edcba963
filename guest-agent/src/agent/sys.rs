//! System calls that have no safe wrapper, each behind one.
#![expect(
    unsafe_code,
    reason = "ioctls, signals, fanotify and vsock addresses are reached only through libc"
)]

use std::ffi::CStr;
use std::io;
use std::mem::zeroed;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use libc::{c_int, c_ulong};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

const FIFREEZE: c_ulong = 0xc004_5877;
const FITHAW: c_ulong = 0xc004_5878;
const EXT4_IOC_RESIZE_FS: c_ulong = 0x4008_6610;
const RNDADDENTROPY: c_ulong = 0x4008_5203;
const RNDRESEEDCRNG: c_ulong = 0x5207;

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// # Safety
/// `T` must be what `request` reads or writes.
unsafe fn ioctl<T>(fd: impl AsFd, request: c_ulong, argument: &mut T) -> io::Result<()> {
    // SAFETY: the caller vouches for the type, and the reference outlives the call.
    check(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request, std::ptr::from_mut(argument)) }).map(drop)
}

/// Appends one read of at most `limit` bytes to `buffer`, within its capacity.
pub(super) fn read_onto(source: BorrowedFd, buffer: &mut Vec<u8>, limit: usize) -> rustix::io::Result<usize> {
    let spare = buffer.spare_capacity_mut();
    let limit = limit.min(spare.len());
    let length = rustix::io::read(source, &mut spare[..limit])?.0.len();
    // SAFETY: the read initialised that many bytes of the spare capacity.
    unsafe { buffer.set_len(buffer.len() + length) };
    Ok(length)
}

pub(super) fn matches_glob(glob: &CStr, name: &CStr) -> bool {
    // SAFETY: both are terminated strings that outlive the call.
    unsafe { libc::fnmatch(glob.as_ptr(), name.as_ptr(), 0) == 0 }
}

/// Like `kill`, for any signal number, real-time ones included.
pub(super) fn kill(pid: i32, signal: i32) -> io::Result<()> {
    // SAFETY: no memory is involved.
    check(unsafe { libc::kill(pid, signal) }).map(drop)
}

pub(super) fn set_frozen(root: impl AsFd, frozen: bool) -> io::Result<()> {
    // SAFETY: both requests ignore their argument.
    unsafe { ioctl(root, if frozen { FIFREEZE } else { FITHAW }, &mut 0) }
}

pub(super) fn resize_ext4(root: impl AsFd, mut blocks: u64) -> io::Result<()> {
    // SAFETY: the request reads one u64.
    unsafe { ioctl(root, EXT4_IOC_RESIZE_FS, &mut blocks) }
}

/// Mixes `seed` into the kernel's pool, and makes every generator take a new key from it at once.
pub(super) fn reseed(random: impl AsFd, seed: [u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        bits: c_int,
        length: c_int,
        bytes: [u8; 32],
    }
    // SAFETY: this is `rand_pool_info` followed by `length` bytes; the second request ignores its argument.
    unsafe {
        ioctl(&random, RNDADDENTROPY, &mut PoolInfo { bits: 256, length: 32, bytes: seed })?;
        ioctl(&random, RNDRESEEDCRNG, &mut 0)
    }
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(u8::cast_signed));
    libc::sockaddr { sa_family: libc::AF_INET as u16, sa_data }
}

fn change_interface(
    socket: impl AsFd,
    name: &CStr,
    request: c_ulong,
    value: libc::__c_anonymous_ifr_ifru,
) -> io::Result<()> {
    let mut change = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: value };
    change.ifr_name.iter_mut().zip(name.to_bytes()).for_each(|(to, from)| *to = from.cast_signed());
    // SAFETY: every request that this module passes here takes an `ifreq`.
    unsafe { ioctl(socket, request, &mut change) }
}

pub(super) fn bring_up(socket: impl AsFd, interface: &CStr) -> io::Result<()> {
    let ifru_flags = (libc::IFF_UP | libc::IFF_MULTICAST) as i16;
    change_interface(socket, interface, libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags })
}

/// Replaces the interface's address, which drops the routes through the old one.
pub(super) fn set_address(
    socket: impl AsFd,
    interface: &CStr,
    address: Ipv4Addr,
    mask: Ipv4Addr,
) -> io::Result<()> {
    let value = |address| libc::__c_anonymous_ifr_ifru { ifru_addr: socket_address(address) };
    change_interface(&socket, interface, libc::SIOCSIFADDR, value(address))?;
    change_interface(&socket, interface, libc::SIOCSIFNETMASK, value(mask))
}

pub(super) fn add_default_route(socket: impl AsFd, gateway: Ipv4Addr) -> io::Result<()> {
    // SAFETY: zero is valid for each field, and a null device lets the kernel choose.
    let mut route: libc::rtentry = unsafe { zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = socket_address(gateway);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: the request reads an `rtentry`.
    unsafe { ioctl(socket, libc::SIOCADDRT, &mut route) }
}

type AddressCall = unsafe extern "C" fn(c_int, *const libc::sockaddr, libc::socklen_t) -> c_int;

fn vsock(call: AddressCall, svm_cid: u32, svm_port: u32) -> io::Result<OwnedFd> {
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let svm_family = libc::AF_VSOCK as u16;
    let address = libc::sockaddr_vm { svm_family, svm_reserved1: 0, svm_port, svm_cid, svm_zero: [0; 4] };
    // SAFETY: `bind` and `connect` only read the address, whose true size is passed.
    check(unsafe { call(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32) })?;
    Ok(socket)
}

pub(super) fn listen_on_vsock(port: u32) -> io::Result<OwnedFd> {
    let socket = vsock(libc::bind, libc::VMADDR_CID_ANY, port)?;
    rustix::net::listen(&socket, 4096)?;
    Ok(socket)
}

pub(super) fn connect_to_host(port: u32) -> io::Result<OwnedFd> {
    vsock(libc::connect, libc::VMADDR_CID_HOST, port)
}

/// Returns true in the child. Panics if the process has a second thread.
pub(super) fn fork() -> io::Result<bool> {
    assert_eq!(std::fs::read_dir("/proc/self/task")?.count(), 1, "forking with threads");
    // SAFETY: there is no other thread whose locks the child could inherit.
    Ok(check(unsafe { libc::fork() })? == 0)
}

/// While on, the kernel reaps this process's children by itself.
pub(super) fn set_automatic_reaping(on: bool) {
    // SAFETY: neither disposition runs code.
    unsafe { libc::signal(libc::SIGCHLD, if on { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

/// Keeps all threads on one heap, which never shrinks by itself: a page that stays mapped is a fault saved.
pub(super) fn tune_allocator() {
    // SAFETY: these only set thresholds.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// Maps all of the program's code and constants, which a forked process would fault in piece by piece.
pub(super) fn map_own_program() {
    unsafe extern "C" {
        static __executable_start: u8;
        static _edata: u8;
    }
    let (start, end) = (&raw const __executable_start, &raw const _edata);
    // SAFETY: the linker defines both addresses, and this advice changes no contents.
    unsafe { libc::madvise(start.cast_mut().cast(), end.addr() - start.addr(), libc::MADV_POPULATE_READ) };
}

/// Signals that no longer act on this thread, or on those that it starts later, but are read from here.
pub(super) struct Signals(pub(super) OwnedFd);

impl Signals {
    pub(super) fn take_over(signals: &[c_int]) -> io::Result<Self> {
        // SAFETY: a zeroed set is empty, the calls only use it, and the new descriptor has no other owner.
        unsafe {
            let mut set = zeroed();
            for &signal in signals {
                libc::sigaddset(&mut set, signal);
            }
            check(libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut()))?;
            Ok(Self(OwnedFd::from_raw_fd(check(libc::signalfd(-1, &set, libc::SFD_CLOEXEC))?)))
        }
    }

    /// The next signal and its sender's pid.
    pub(super) fn next(&self) -> io::Result<(c_int, u32)> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.0, &mut info)?;
        let words = info.as_chunks().0;
        Ok((c_int::from_ne_bytes(words[0]), u32::from_ne_bytes(words[3])))
    }
}

/// Holds up every attempt to run certain files. Dropping it lets them all through.
pub(super) struct ExecGate(pub(super) OwnedFd);

pub(super) struct HeldExec {
    pub(super) pid: i32,
    file: OwnedFd,
}

impl ExecGate {
    pub(super) fn new() -> io::Result<Self> {
        let flags = libc::FAN_CLASS_CONTENT | libc::FAN_CLOEXEC;
        // SAFETY: no memory is involved, and the new descriptor has no other owner.
        unsafe {
            let gate = check(libc::fanotify_init(flags, (libc::O_RDONLY | libc::O_CLOEXEC) as u32))?;
            Ok(Self(OwnedFd::from_raw_fd(gate)))
        }
    }

    pub(super) fn add(&self, path: &CStr) -> io::Result<()> {
        let (gate, mask) = (self.0.as_raw_fd(), libc::FAN_OPEN_EXEC_PERM);
        // SAFETY: the path is a terminated string that outlives the call.
        check(unsafe { libc::fanotify_mark(gate, libc::FAN_MARK_ADD, mask, libc::AT_FDCWD, path.as_ptr()) })
            .map(drop)
    }

    pub(super) fn next(&self) -> io::Result<HeldExec> {
        let mut event = [0; size_of::<libc::fanotify_event_metadata>()];
        rustix::io::read(&self.0, &mut event)?;
        let words = event.as_chunks().0;
        let (file, pid) = (RawFd::from_ne_bytes(words[4]), i32::from_ne_bytes(words[5]));
        if file < 0 {
            return Err(io::Error::other("too many programs are waiting"));
        }
        // SAFETY: the kernel opened this descriptor for the event, and gave it to nobody else.
        Ok(HeldExec { pid, file: unsafe { OwnedFd::from_raw_fd(file) } })
    }

    pub(super) fn allow(&self, held: HeldExec) -> io::Result<()> {
        let response = [held.file.as_raw_fd().to_ne_bytes(), libc::FAN_ALLOW.to_ne_bytes()];
        Ok(rustix::io::write(&self.0, response.as_flattened()).map(drop)?)
    }
}
