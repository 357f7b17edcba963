//! Real servers on loopback: PostgreSQL, and S3 behind a proxy that counts requests and adds delay and faults.
//!
//! Every client gets its endpoint and credentials from [`TestBucket::credentials`], so none has a reason to ask
//! a metadata service or the real S3.

mod cable;
mod door;
mod postgres;
mod proxy;
mod receiver;
mod seaweed;

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

pub use cable::Cable;
pub use postgres::TestDatabase;
pub use proxy::{Exchange, Fault, Proxy, Request};
pub use receiver::{Heard, Receiver};
pub use seaweed::{BUCKET, S3Server};

static SERVER: LazyLock<S3Server> = LazyLock::new(S3Server::start);

/// A program that `make test` installs: in `target/tools`, or else on the path.
pub fn tool(name: &str) -> PathBuf {
    let own = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/tools/usr/bin");
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut places = std::iter::once(own).chain(std::env::split_paths(&path)).map(|folder| folder.join(name));
    let missing = || panic!("{name} is not installed: run scripts/install-prerequisites test");
    places.find(|program| program.is_file()).unwrap_or_else(missing)
}

/// From below the range that the kernel hands out, so that it is not taken before a server binds it.
fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || (10_000 + std::process::id() % 1200 * 16 + TAKEN.fetch_add(1, Ordering::Relaxed)) as u16;
    let mut ports = std::iter::repeat_with(next).take(2000);
    ports.find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()).expect("no port is free")
}

/// An empty prefix on the server that this process shares, with a proxy of its own.
pub struct TestBucket {
    pub server: &'static S3Server,
    pub prefix: String,
    pub proxy: Proxy,
}

impl TestBucket {
    #[expect(clippy::new_without_default, reason = "it starts a server")]
    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let prefix = format!("store-{}", NEXT.fetch_add(1, Ordering::Relaxed));
        Self { server: &SERVER, prefix, proxy: Proxy::start(SERVER.address) }
    }

    pub fn url(&self) -> String {
        format!("s3://{BUCKET}/{}", self.prefix)
    }

    /// The `AWS_*` variables that reach it through the proxy.
    pub fn credentials(&self) -> Vec<(String, String)> {
        let variables = [
            ("AWS_ENDPOINT_URL", self.proxy.url()),
            ("AWS_ACCESS_KEY_ID", seaweed::ACCESS_KEY.into()),
            ("AWS_SECRET_ACCESS_KEY", seaweed::SECRET_KEY.into()),
            ("AWS_REGION", "us-east-1".into()),
            ("NO_PROXY", "127.0.0.1".into()),
            // For clients that prefer it to the variables above.
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
        ];
        variables.map(|(name, value)| (name.into(), value)).into()
    }

    /// The credentials, and `SLIPWAY_BUCKET`.
    pub fn env(&self) -> Vec<(String, String)> {
        self.credentials().into_iter().chain([("SLIPWAY_BUCKET".into(), self.url())]).collect()
    }

    /// The names and sizes of its objects under a folder, in order. This and the rest go around the proxy.
    pub fn list(&self, folder: &str) -> Vec<(String, u64)> {
        let within = |(name, size): (String, u64)| (name[self.prefix.len() + 1..].to_owned(), size);
        self.server.list(&self.key(folder)).into_iter().map(within).collect()
    }

    pub fn get(&self, name: &str) -> Vec<u8> {
        self.server.get(&self.key(name))
    }

    pub fn put(&self, name: &str, bytes: Vec<u8>) {
        self.server.put(&self.key(name), bytes);
    }

    pub fn delete(&self, name: &str) {
        self.server.delete(&self.key(name));
    }

    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix)
    }
}
