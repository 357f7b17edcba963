//! A "guest" that is a network namespace, wired to a stack and a gateway.

#![allow(unsafe_code, reason = "taps and namespaces have no safe interface")]

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use slipway_net::{GUEST_MAC, Gateway, MTU, Network, Outside, Policy, ReceiveQueue, Settings, Stack};
use vm_memory::VolatileSlice;

pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// These are on the loopback interface of the test's namespace, which has no way out.
pub(crate) const PUBLIC: [u8; 4] = [11, 0, 0, 1];
pub(crate) const OTHER_PUBLIC: [u8; 4] = [11, 0, 0, 2];
pub(crate) const HOST: [u8; 4] = [11, 0, 0, 3];

fn ip(commands: &str) {
    let script = commands.split("; ").map(|command| format!("ip {command}")).collect::<Vec<_>>().join(" && ");
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success(), "{script}");
}

/// Runs the calling test again in a process with a network of its own.
pub(crate) fn isolated(test: impl FnOnce()) {
    if std::env::var_os("SLIPWAY_TEST_ISOLATED").is_some() {
        ip("link set lo up mtu 1400; address add 11.0.0.1/24 dev lo");
        return test();
    }
    let output = Command::new("unshare")
        .args(["--map-root-user", "--net"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env("SLIPWAY_TEST_ISOLATED", "1")
        .output()
        .expect("these tests need unshare, from util-linux");
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
}

/// Receive buffers of a page each, as a guest gives them.
pub(crate) struct Pages {
    slices: Vec<VolatileSlice<'static>>,
    pub(crate) frames: Vec<Vec<u8>>,
    /// How many frames the guest has room for.
    pub(crate) room: usize,
}

impl Pages {
    pub(crate) fn new(room: usize) -> Self {
        let slices = vec![0; 17 << 12].leak().chunks_mut(4096).map(VolatileSlice::from).collect();
        Self { slices, frames: Vec::new(), room }
    }
}

impl ReceiveQueue for Pages {
    fn reserve(&mut self, want: usize) -> &[VolatileSlice<'_>] {
        &self.slices[..if self.frames.len() < self.room { want.div_ceil(4096) } else { 0 }]
    }

    fn commit(&mut self, len: usize) {
        let mut frame = vec![0; len];
        for (page, slice) in frame.chunks_mut(4096).zip(&self.slices) {
            slice.copy_to(page);
        }
        self.frames.push(frame);
    }
}

fn tap() -> File {
    let tap =
        File::options().read(true).write(true).open("/dev/net/tun").expect("these tests need /dev/net/tun");
    let mut request = [0u8; 40];
    request[..4].copy_from_slice(b"eth0");
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as u16;
    request[16..18].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: `request` has the size and layout of an `ifreq`, and the others take an integer or point at one.
    unsafe {
        assert_eq!(libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()), 0);
        assert_eq!(libc::ioctl(tap.as_raw_fd(), libc::TUNSETVNETHDRSZ, &12i32), 0);
        let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4);
        assert_eq!(libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, offloads), 0);
    }
    rustix::io::ioctl_fionbio(&tap, true).unwrap();
    tap
}

pub(crate) fn network(settings: Settings) -> Network {
    let host_addresses = || Ok(vec![IpAddr::from(HOST)]);
    Network::new(settings, Outside { device: None, host_addresses, services: Vec::new() })
}

pub(crate) struct Guest {
    pub(crate) stack: Arc<Mutex<Stack>>,
    /// Unless it is zero, one frame in so many is lost, in each direction.
    pub(crate) loss: Arc<AtomicUsize>,
    gateway: Option<Gateway>,
    network: Network,
    namespace: File,
    runtime: tokio::runtime::Runtime,
}

impl Guest {
    pub(crate) fn new(settings: Settings, policy: Policy) -> Self {
        let make = || {
            // SAFETY: a new network namespace changes no descriptor and no memory.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
            let tap = tap();
            let mac = GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
            ip(&format!(
                "link set eth0 up address {mac} mtu {MTU}; address add 198.19.7.7/16 dev eth0; \
                 route add default via 198.19.0.1"
            ));
            (tap, File::open("/proc/thread-self/ns/net").unwrap())
        };
        let (tap, namespace) = thread::spawn(make).join().unwrap();
        let mut guest = Self {
            stack: Arc::new(Mutex::new(Stack::new().unwrap())),
            loss: Arc::default(),
            gateway: None,
            network: network(settings),
            namespace,
            runtime: tokio::runtime::Runtime::new().unwrap(),
        };
        guest.start_daemon(policy);
        let (stack, loss) = (guest.stack.clone(), guest.loss.clone());
        thread::spawn(move || device(tap, &stack, &loss));
        guest
    }

    pub(crate) fn stop_daemon(&mut self) {
        self.gateway = None;
    }

    pub(crate) fn start_daemon(&mut self, policy: Policy) {
        let _runtime = self.runtime.enter();
        let (gateway, link) = self.network.gateway(policy).unwrap();
        self.stack.lock().unwrap().relink(link).unwrap();
        self.gateway = Some(gateway);
    }

    pub(crate) fn set_policy(&self, policy: Policy) {
        let _runtime = self.runtime.enter();
        self.gateway.as_ref().unwrap().set_policy(policy);
    }

    pub(crate) fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            let kind = Some(LinkNameSpaceType::Network);
            rustix::thread::move_into_link_name_space(self.namespace.as_fd(), kind).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    pub(crate) fn ip(&self, commands: &str) {
        self.inside(|| ip(commands));
    }

    pub(crate) fn connect(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let stream = self.inside(|| TcpStream::connect_timeout(&to, PATIENCE))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(stream)
    }

    pub(crate) fn is_refused(&self, to: SocketAddr) -> bool {
        self.connect(to).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    }

    /// Sends one datagram and waits for one back.
    pub(crate) fn exchange(&self, to: SocketAddr, datagram: &[u8]) -> io::Result<Vec<u8>> {
        let socket = self.inside(|| UdpSocket::bind("0.0.0.0:0"))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.connect(to)?;
        socket.send(datagram)?;
        let mut reply = vec![0; 1 << 16];
        let len = socket.recv(&mut reply)?;
        Ok(reply[..len].to_vec())
    }
}

fn device(mut tap: File, stack: &Mutex<Stack>, loss: &AtomicUsize) {
    let events = stack.lock().unwrap().as_fd().try_clone_to_owned().unwrap();
    let (mut pages, mut buffer, mut draw) = (Pages::new(8), vec![0; 1 << 17], 1u64);
    let mut survives = || {
        draw = draw.wrapping_mul(6364136223846793005).wrapping_add(1);
        ((draw >> 33) as usize).checked_rem(loss.load(Relaxed)) != Some(0)
    };
    loop {
        let _ = poll(&mut [PollFd::new(&tap, PollFlags::IN), PollFd::new(&events, PollFlags::IN)], None);
        let mut stack = stack.lock().unwrap();
        loop {
            let read = || tap.read(&mut buffer).ok().map(|len| buffer[..len].to_vec());
            let mut frames: Vec<_> = std::iter::from_fn(read).filter(|_| survives()).collect();
            let frames: Vec<Vec<_>> = frames
                .iter_mut()
                .map(|frame| frame.chunks_mut(4000).map(VolatileSlice::from).collect())
                .collect();
            stack.transmit_all(frames.iter().map(Vec::as_slice));
            let progress = stack.process(&mut pages);
            for frame in pages.frames.drain(..).filter(|_| survives()) {
                tap.write_all(&frame).unwrap();
            }
            if progress == slipway_net::Progress::Idle {
                break;
            }
        }
    }
}

/// Serves each connection on a thread of its own.
pub(crate) fn server(address: [u8; 4], serve: impl Fn(TcpStream) + Clone + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind(SocketAddr::from((address, 0))).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for stream in listener.incoming() {
            let serve = serve.clone();
            thread::spawn(move || serve(stream.unwrap()));
        }
    });
    address
}

pub(crate) fn echo(stream: TcpStream) {
    let _ = io::copy(&mut &stream, &mut &stream);
}

pub(crate) fn udp_server(at: SocketAddr, answer: impl Fn(&[u8]) -> Vec<u8> + Send + 'static) -> SocketAddr {
    let socket = UdpSocket::bind(at).unwrap();
    let address = socket.local_addr().unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok((len, from)) = socket.recv_from(&mut buffer) {
            socket.send_to(&answer(&buffer[..len]), from).unwrap();
        }
    });
    address
}

pub(crate) fn assert_echoes(mut stream: &TcpStream) {
    stream.write_all(b"ping").unwrap();
    let mut reply = [0; 4];
    stream.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"ping");
}

pub(crate) fn assert_reset(mut stream: &TcpStream) {
    assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}
