//! Both filters bind only the thread that applies them, so each test tries them on a thread of its own.

use std::fs::File;
use std::io::{ErrorKind, IoSlice, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Command, Stdio};
use std::thread;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SendFlags, SocketAddrUnix, SocketType};

use crate::jail::{Filter, forbid_paths};

#[test]
fn the_filter_leaves_only_what_was_passed() {
    let folder = tempfile::tempdir().unwrap();
    let (overlay, socket) = (folder.path().join("overlay"), folder.path().join("socket"));
    std::fs::write(&overlay, "another sandbox's").unwrap();
    let _listener = UnixListener::bind(&socket).unwrap();
    let address = SocketAddrUnix::new(&socket).unwrap();
    let unconnected = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
    let (mut passed, mut peer) = UnixStream::pair().unwrap();
    let mut neighbour = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let pid = neighbour.id();

    let jailed = thread::spawn(move || {
        Filter::new().unwrap().apply().unwrap();
        assert_eq!(File::open(&overlay).unwrap_err().kind(), ErrorKind::Unsupported);
        assert_eq!(std::fs::metadata(&overlay).unwrap_err().kind(), ErrorKind::Unsupported);
        assert_eq!(
            rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).err(),
            Some(Errno::NOSYS)
        );
        assert_eq!(rustix::net::connect(&unconnected, &address), Err(Errno::NOSYS));
        assert_eq!(rustix::net::sendto(&passed, b"x", SendFlags::empty(), &address), Err(Errno::NOSYS));
        let fast_open = SendFlags::from_bits_retain(libc::MSG_FASTOPEN as u32);
        let sent = rustix::net::sendmsg(&passed, &[IoSlice::new(b"x")], &mut Default::default(), fast_open);
        assert_eq!(sent, Err(Errno::NOSYS));
        assert!(Command::new("true").status().is_err());
        assert!(slipway_blockstore::Disk::new().is_err(), "a second ring was made");
        // SAFETY: signal 0 only asks whether a signal could be sent.
        assert_eq!(unsafe { libc::syscall(libc::SYS_tgkill, pid, pid, 0) }, -1);
        thread::spawn(move || passed.write_all(b"passed").unwrap()).join().unwrap();
    });
    jailed.join().unwrap();
    neighbour.wait().unwrap();
    let mut heard = String::new();
    peer.read_to_string(&mut heard).unwrap();
    assert_eq!(heard, "passed");
}

#[test]
fn landlock_alone_forbids_every_path() {
    if slipway_emulated_host::rerun_test_inside() {
        return;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_owned();
    let jailed = thread::spawn(move || forbid_paths().map(|()| File::open(path).unwrap_err().kind()));
    assert_eq!(jailed.join().unwrap(), Ok(ErrorKind::PermissionDenied));
}
