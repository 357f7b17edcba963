//! The protocol of the bridge, a static program that runs on both sides of an emulated host.
//!
//! Outside it is the *keeper*, which owns QEMU and listens on a Unix socket. Inside it is the init. Each
//! connection to either becomes a byte stream to the other, and opens with one [`Request`].
//!
//! A message is a little-endian `u32` length, a `u32` [`VERSION`], then postcard.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// An emulated host outlives the slipway that started it, and may meet a later one.
pub const VERSION: u32 = 1;

/// In the keeper's folder: its socket, whose removal ends the emulated host.
pub const SOCKET: &str = "socket";
/// In the keeper's folder: locked until all its processes have ended.
pub const RUNNING_LOCK: &str = "running.lock";
/// In the keeper's folder: links to the programs that were run inside.
pub const PROGRAMS: &str = "programs";
/// In the keeper's folder: its [`Plan`].
pub const PLAN: &str = "plan";

/// Inside: a folder that exists nowhere else.
pub const INSIDE_FOLDER: &str = "/run/slipway-emulated-host";
/// Inside: the socket for requests to the keeper.
pub const INSIDE_SOCKET: &str = "/run/slipway-emulated-host/keeper";

/// The device toward QEMU's user-mode network. Its addresses are from the block that RFC 7335 sets aside
/// for links within one host, so they hide nothing that the outer machine can reach.
pub const UPLINK: &str = "eth0";
pub const UPLINK_NETWORK: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 0);
pub const UPLINK_PREFIX: u8 = 29;
pub const UPLINK_GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
pub const UPLINK_DNS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 3);
pub const UPLINK_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 4);

pub const HEADER: usize = 8;
const MAX_MESSAGE: usize = 16 << 20;

/// What the keeper runs.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    /// Gets its end of the link as standard input.
    pub qemu: Vec<OsString>,
    /// Each gets, as standard input, a socket that listens at the path.
    pub file_servers: Vec<(PathBuf, Vec<OsString>)>,
    pub ends_with_process: Option<u32>,
    pub temporary_home: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// For either side. Raw bytes follow, and the stream ends if nobody listens there.
    Connect(Address),
    /// For the keeper. Answered with a `SystemTime`.
    Time,
    /// For the keeper. Answered with [`local_addresses`].
    Addresses,
    /// For the init, as are the rest. Answered with `()`.
    Ping,
    /// Answered with `()`.
    Prepare { mounts: Vec<Mount>, files: Vec<(PathBuf, File)> },
    /// Leads connections to one address to the other from now on. Answered with `()`.
    Listen { inside: Address, outside: Address },
    /// Makes this stream the standard input, output or error of the `Spawn` with the same token.
    Stdio { token: u128, descriptor: u8 },
    /// Answered with the process's id, and then its wait status. Meanwhile each byte sent is a signal for
    /// it, and the end of the stream kills it.
    Spawn { token: u128, command: Command },
    /// For the keeper: leads connections from a free port of its own to `inside`, until this stream ends.
    /// Answered with that port's `SocketAddr`.
    Expose { outside: IpAddr, inside: SocketAddr },
}

/// How a [`Request`] is answered.
pub type Reply<T> = Result<T, String>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub tag: String,
    pub path: PathBuf,
    pub read_only: bool,
}

#[derive(Serialize, Deserialize)]
pub enum File {
    Regular {
        mode: u32,
        #[serde(with = "serde_bytes")]
        contents: Vec<u8>,
    },
    Symlink(PathBuf),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    pub program: OsString,
    pub name: OsString,
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub folder: Option<PathBuf>,
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER]).map_err(io::Error::other)?;
    let length = frame.len() - HEADER;
    frame[..4].copy_from_slice(&(within_limit(length)? as u32).to_le_bytes());
    frame[4..HEADER].copy_from_slice(&VERSION.to_le_bytes());
    Ok(frame)
}

/// How many bytes follow this header. Another version gives [`io::ErrorKind::Unsupported`].
pub fn body_length(&[a, b, c, d, version @ ..]: &[u8; HEADER]) -> io::Result<usize> {
    match u32::from_le_bytes(version) {
        VERSION => within_limit(u32::from_le_bytes([a, b, c, d]) as usize),
        other => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!("the other side speaks version {other} of the bridge's protocol, and this one {VERSION}"),
        )),
    }
}

fn within_limit(length: usize) -> io::Result<usize> {
    if length > MAX_MESSAGE {
        return Err(io::Error::other(format!("a message of {length} bytes is over the limit")));
    }
    Ok(length)
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(io::Error::other)
}

pub fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode(message)?)
}

pub fn receive<T: DeserializeOwned>(mut stream: impl Read) -> io::Result<T> {
    let mut header = [0; HEADER];
    stream.read_exact(&mut header)?;
    let mut body = vec![0; body_length(&header)?];
    stream.read_exact(&mut body)?;
    decode(&body)
}

/// Inside: puts one question to the keeper.
pub fn ask_keeper<T: DeserializeOwned>(request: &Request) -> io::Result<T> {
    let stream = std::os::unix::net::UnixStream::connect(INSIDE_SOCKET)?;
    send(&stream, request)?;
    receive::<Reply<T>>(&stream)?.map_err(io::Error::other)
}

/// The addresses of this network namespace's devices.
pub fn local_addresses() -> io::Result<Vec<IpAddr>> {
    let trie = fs::read_to_string("/proc/net/fib_trie")?;
    let mut addresses = Vec::new();
    let mut leaf = None;
    for line in trie.lines().map(str::trim) {
        if let Some(address) = line.strip_prefix("|-- ") {
            leaf = address.parse().ok();
        } else if line == "/32 host LOCAL" {
            addresses.extend(leaf.map(IpAddr::V4));
        }
    }
    // The file is missing where IPv6 is turned off.
    for line in fs::read_to_string("/proc/net/if_inet6").unwrap_or_default().lines() {
        let bits = line.get(..32).and_then(|digits| u128::from_str_radix(digits, 16).ok());
        addresses.extend(bits.map(|bits| IpAddr::V6(Ipv6Addr::from_bits(bits))));
    }
    addresses.sort_unstable();
    addresses.dedup();
    Ok(addresses)
}
