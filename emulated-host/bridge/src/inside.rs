//! The inner end of the link: answers requests from outside, and keeps the clock right.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use rustix::mount::{MountFlags, mount};
use rustix::time::{ClockId, clock_settime};
use slipway_bridge::{Address, File, INSIDE_FOLDER, INSIDE_SOCKET, Mount, Request};

use crate::link::{Link, Opener, Side};
use crate::{Context, commands, connect, serve};

/// The clock stands still while the outer machine sleeps. It is checked when the link is in use, so that
/// an idle machine stays idle.
const CLOCK_CHECK: Duration = Duration::from_secs(20);

static MOUNTED: Mutex<Vec<Mount>> = Mutex::new(Vec::new());
static LISTENING: Mutex<Vec<Address>> = Mutex::new(Vec::new());

pub(crate) fn run() -> io::Result<()> {
    let mut port = open_port()?;
    // This waits until the port is connected. Before that, a read would look like the end of the link.
    port.write_all(&[0])?;
    let (link, opener) = Link::new(port.into(), Side::Init)?;
    fs::create_dir(INSIDE_FOLDER)?;
    let requests = UnixListener::bind(INSIDE_SOCKET)?;
    relay(move || Ok(requests.accept()?.0.into()), &opener, Vec::new());

    // Every API call passes through this thread, and must not queue behind the guests' vCPUs.
    rustix::process::setpriority_process(None, -10)?;
    let mut clock_checked = Instant::now();
    link.run(|request| {
        if clock_checked.elapsed() > CLOCK_CHECK {
            clock_checked = Instant::now();
            thread::Builder::new().spawn(correct_clock)?;
        }
        let opener = opener.clone();
        match request {
            Request::Connect(address) => connect(&address),
            Request::Ping => serve(|_| Ok(())),
            Request::Prepare { mounts, files } => serve(|_| prepare(mounts, files)),
            Request::Listen { inside, outside } => serve(move |_| listen(inside, outside, &opener)),
            Request::Stdio { token, descriptor } => commands::pipe(token, descriptor),
            Request::Spawn { token, command } => serve(move |control| commands::run(token, command, control)),
            Request::Time | Request::Addresses | Request::Expose { .. } => {
                Err(io::ErrorKind::InvalidInput.into())
            }
        }
    })
}

/// The driver adds ports from a work queue, normally long before this runs.
fn open_port() -> io::Result<fs::File> {
    for _ in 0..1000 {
        if let Some(port) = fs::read_dir("/sys/class/virtio-ports")?.next() {
            let path = Path::new("/dev").join(port?.file_name());
            if let Ok(port) = OpenOptions::new().read(true).write(true).open(path) {
                return Ok(port);
            }
        }
        thread::sleep(Duration::from_millis(10));
    }
    Err(io::Error::other("the virtio serial port did not appear"))
}

fn correct_clock() -> io::Result<()> {
    let asked = Instant::now();
    let outside: SystemTime = slipway_bridge::ask_keeper(&Request::Time)?;
    let uncertainty = asked.elapsed() / 2;
    let estimate = outside + uncertainty;
    let error = SystemTime::now().duration_since(estimate).unwrap_or_else(|behind| behind.duration());
    if error > uncertainty + Duration::from_millis(10) {
        let since_1970 = estimate.duration_since(SystemTime::UNIX_EPOCH).map_err(io::Error::other)?;
        clock_settime(ClockId::Realtime, since_1970.try_into().map_err(io::Error::other)?)?;
    }
    Ok(())
}

fn prepare(mounts: Vec<Mount>, files: Vec<(PathBuf, File)>) -> io::Result<()> {
    let mut mounted = MOUNTED.lock().expect("no holder panics");
    if mounted.is_empty() {
        for Mount { tag, path, read_only } in &mounts {
            let flags = if *read_only { MountFlags::RDONLY } else { MountFlags::NOATIME };
            fs::create_dir_all(path).context(path.display())?;
            mount(tag, path, "virtiofs", flags, None).context(path.display())?;
        }
        *mounted = mounts;
    } else if let Some(new) = mounts.iter().find(|new| !mounted.iter().any(|old| old.path == new.path)) {
        let path = new.path.display();
        return Err(io::Error::other(format!(
            "it was started without {path}: run `slipway daemon stop`, then try again"
        )));
    } else {
        // Forget what was read, since it may have been changed outside.
        fs::write("/proc/sys/vm/drop_caches", "3")?;
    }
    for (path, file) in files {
        put(&path, file).context(path.display())?;
    }
    correct_clock()
}

fn put(path: &Path, file: File) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let _ = fs::remove_file(path);
    match file {
        File::Symlink(target) => symlink(target, path),
        File::Regular { mode, contents } => {
            OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(&contents)
        }
    }
}

fn listen(inside: Address, outside: Address, opener: &Opener) -> io::Result<()> {
    let mut listening = LISTENING.lock().expect("no holder panics");
    if listening.contains(&inside) {
        return Ok(());
    }
    let request = slipway_bridge::encode(&Request::Connect(outside))?;
    match &inside {
        Address::Tcp(address) => {
            let listener = TcpListener::bind(address).context(address)?;
            // Connections inherit this.
            rustix::net::sockopt::set_tcp_nodelay(&listener, true)?;
            relay(move || Ok(listener.accept()?.0.into()), opener, request);
        }
        Address::Unix(path) => {
            let listener = UnixListener::bind(path).context(path.display())?;
            relay(move || Ok(listener.accept()?.0.into()), opener, request);
        }
    }
    listening.push(inside);
    Ok(())
}

fn relay(accept: impl Fn() -> io::Result<OwnedFd> + Send + 'static, opener: &Opener, opening: Vec<u8>) {
    let opener = opener.clone();
    thread::spawn(move || {
        while let Ok(client) = accept().inspect_err(|error| eprintln!("slipway-bridge: accepting: {error}")) {
            opener.open(client, opening.clone());
        }
    });
}
