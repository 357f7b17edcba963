//! What a process reaches from inside the whole jail, with a real disk, and what the same process reaches without.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use io_uring::{IoUring, opcode, types};
use slipway_blockstore::{Bucket, Config, Disk, Domain, MemoryCatalog, Root, SaveOptions, Store, Volume};

use crate::jail::{Forked, Jail};

const DISK_BYTES: usize = 64 << 10;
/// The size of a disk's ring, which a second view of it must know.
const RING_ENTRIES: u32 = 256;
/// A saved block of the jailed disk, an unsaved one of another sandbox in its domain, and a saved one of another
/// domain. Each is a block full of its byte.
const MARKS: [(&str, u8); 3] = [("its own block", 0xa1), ("an overlay", 0xa2), ("another domain", 0xa3)];

fn holds(bytes: &[u8], mark: u8) -> bool {
    bytes.chunks_exact(4096).any(|block| block.iter().all(|&byte| byte == mark))
}

/// Journals are long and mostly holes, so this reads the end of a file, where its blocks are.
fn end_of(file: BorrowedFd<'_>) -> Vec<u8> {
    let size = rustix::fs::seek(file, rustix::fs::SeekFrom::End(0)).unwrap_or(0);
    let mut bytes = vec![0; 1 << 20];
    let start = size.saturating_sub(bytes.len() as u64) / 4096 * 4096;
    let read = rustix::io::pread(file, &mut bytes, start).unwrap_or(0);
    bytes[..read].to_vec()
}

fn file_with(folder: &Path, mark: u8) -> Option<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).find_map(|path| match path.is_dir() {
        true => file_with(&path, mark),
        false => holds(&end_of(File::open(&path).unwrap().as_fd()), mark).then_some(path),
    })
}

async fn written(store: &Store, name: &str, domain: &str, mark: u8) -> (Volume, Disk) {
    let empty = Root::empty(DISK_BYTES as u64).unwrap();
    let (volume, link) = store.attach(name, Domain::named(domain), empty).await.unwrap();
    let mut disk = Disk::attach(link).unwrap();
    disk.write_at(0, &[mark; 4096]).and_then(|()| disk.flush()).unwrap();
    (volume, disk)
}

/// Saves it, and reads it back so that it is in the cache.
async fn saved(store: &Store, name: &str, mark: u8) -> Root {
    let (volume, disk) = written(store, name, name, mark).await;
    drop(disk);
    volume.status().wait_for(|status| !status.linked).await.unwrap();
    let saved = volume.save(SaveOptions::NOW).await.unwrap();
    let root = saved.root();
    saved.committed().await.unwrap();
    Disk::attach(volume.link().await.unwrap()).unwrap().read_at(0, &mut [0; 4096]).unwrap();
    root
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_jailed_process_reaches_its_own_disk_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let config =
        Config::new(folder.path().join("store"), Bucket::folder(&folder.path().join("bucket")).unwrap());
    let store = Store::open(config, Arc::new(MemoryCatalog::default())).await.unwrap();
    let root = saved(&store, "ours", MARKS[0].1).await;
    let _neighbour = written(&store, "neighbour", "ours", MARKS[1].1).await;
    saved(&store, "theirs", MARKS[2].1).await;
    let [overlay, blocks] = [("overlays", MARKS[1].1), ("cache", MARKS[2].1)]
        .map(|(place, mark)| file_with(&folder.path().join("store").join(place), mark).unwrap());
    let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let _unix = UnixListener::bind(folder.path().join("socket")).unwrap();
    let paths = [folder.path(), &overlay, &blocks].map(|path| path.to_str().unwrap());
    let addresses = [tcp.local_addr(), udp.local_addr()].map(|address| address.unwrap().to_string());

    let reached = async |jail| {
        let (_volume, link) = store.attach(jail, Domain::named("ours"), root).await.unwrap();
        let words = [&["reach", jail][..], &paths, &[&addresses[0], &addresses[1]]].concat();
        super::warm_parent(&words, link.into())
    };
    assert_eq!(reached("real").await, "its own block\n");
    tcp.set_nonblocking(true).unwrap();
    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert!(!folder.path().join("new").exists());

    // So each of those attempts would have worked.
    let everything = "the overlay's file\nthe cache's file\na folder\na new file\nTCP\nUDP\na Unix socket\na program\n\
                      its own block\nan overlay\nanother domain\n";
    assert_eq!(reached("absent").await, everything);
}

/// Prints what a machine's process can reach. Its input is the link to its disk.
pub(super) fn play(words: &[&str]) {
    let &[jail, folder, overlay, blocks, tcp, udp] = words else { panic!("{words:?}") };
    let mut jail = Some(if jail == "real" { Jail::new() } else { Jail::absent() }.unwrap());
    let Forked::Child(cell) = Jail::fork(&mut jail).unwrap() else {
        let (_, status) = rustix::process::wait(rustix::process::WaitOptions::empty()).unwrap().unwrap();
        return assert_eq!(status.exit_status(), Some(0));
    };
    let link = io::stdin().as_fd().try_clone_to_owned().unwrap();
    let mut disk = Disk::new().unwrap();
    let layout = IoUring::new(RING_ENTRIES).unwrap().params().clone();
    cell.close().unwrap();
    disk.relink(link).unwrap();
    disk.read_at(0, &mut [0; DISK_BYTES]).unwrap();

    let files = [File::open(overlay), File::open(blocks)];
    let attempts = [
        ("the overlay's file", files[0].is_ok()),
        ("the cache's file", files[1].is_ok()),
        ("a folder", fs::read_dir(folder).is_ok()),
        ("a new file", File::create(format!("{folder}/new")).is_ok()),
        ("TCP", TcpStream::connect(tcp).is_ok()),
        ("UDP", UdpSocket::bind("127.0.0.1:0").and_then(|socket| socket.send_to(b"x", udp)).is_ok()),
        ("a Unix socket", UnixStream::connect(format!("{folder}/socket")).is_ok()),
        ("a program", Command::new("true").status().is_ok()),
    ];
    // SAFETY: a number that is not open only makes the calls on it fail.
    let held: Vec<_> = (0..256).map(|number| end_of(unsafe { BorrowedFd::borrow_raw(number) })).collect();
    let marks = MARKS.map(|(whose, mark)| (whose, held.iter().any(|bytes| holds(bytes, mark))));
    attempts.iter().chain(&marks).filter(|(_, reached)| *reached).for_each(|(what, _)| println!("{what}"));

    // Seccomp does not see what goes through a ring.
    // SAFETY: it is a ring of that layout, and the process ends before either owner closes it.
    let mut ring: IoUring = unsafe { IoUring::from_fd(disk.as_fd().as_raw_fd(), layout) }.unwrap();
    let path = std::ffi::CString::new(overlay).unwrap();
    let open = opcode::OpenAt::new(types::Fd(libc::AT_FDCWD), path.as_ptr()).build();
    for entry in [open, opcode::Socket::new(libc::AF_UNIX, libc::SOCK_STREAM, 0).build()] {
        // SAFETY: the path outlives the operation.
        unsafe { ring.submission().push(&entry.user_data(u64::MAX)) }.unwrap();
        let done = loop {
            ring.submit_and_wait(1).unwrap();
            if let Some(done) = ring.completion().find(|done| done.user_data() == u64::MAX) {
                break done;
            }
        };
        assert_eq!(done.result(), -libc::EACCES);
    }
    std::process::exit(0);
}
