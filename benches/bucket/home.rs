//! A home on a bucket of its own, driven through the binary.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::Value;
use slipway_rig::TestBucket;
use tempfile::TempDir;

use crate::DELAY;
use crate::nbd::Nbd;

pub(crate) struct Home {
    pub(crate) bucket: TestBucket,
    pub(crate) folder: TempDir,
    hypervisor: &'static str,
}

/// Standard output of a program that must succeed.
pub(crate) fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{:?}: {error}", command.get_program()));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().into()
}

impl Home {
    pub(crate) fn new(hypervisor: &'static str) -> Self {
        Self { bucket: TestBucket::new(), folder: tempfile::tempdir().unwrap(), hypervisor }
    }

    /// A native home with this image as the disk `name`.
    pub(crate) fn with_disk(name: &str, image: &Path) -> Self {
        let home = Self::new("none");
        home.ok(&["disk", "import", image.to_str().unwrap(), name]);
        home
    }

    /// A program that can reach this bucket, and no other.
    pub(crate) fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        let kept = ["PATH", "HOME", "XDG_CACHE_HOME", "SLIPWAY_CACHE"];
        command.env_clear().envs(std::env::vars().filter(|(name, _)| kept.contains(&name.as_str())));
        command.envs(self.bucket.env()).current_dir(&self.folder).stdin(Stdio::null());
        command
    }

    fn command(&self, args: &[&str]) -> Command {
        let binary = std::env::var("SLIPWAY_BENCH_BINARY").unwrap_or(env!("CARGO_BIN_EXE_slipway").into());
        let mut command = self.program(binary);
        command.env("SLIPWAY_HOME", self.path("home")).env("SLIPWAY_HYPERVISOR", self.hypervisor);
        command.env("SLIPWAY_LOG", "warn,slipway_reads=trace").args(args);
        command
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn ok(&self, args: &[&str]) -> String {
        run(&mut self.command(args))
    }

    pub(crate) fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[args, &["--json"]].concat())).unwrap()
    }

    /// Calls the API with a method and a path, without the cost of a process each time.
    pub(crate) fn api(&self) -> impl Fn(&str, &str) -> Value + use<> {
        let connection = self.json(&["connect"]);
        let client =
            reqwest::blocking::Client::builder().tls_certs_only([]).no_proxy().timeout(None).build().unwrap();
        move |method, path| {
            let url = format!("{}{path}", connection["BOAT_API_BASE"].as_str().unwrap());
            let request = client.request(method.parse().unwrap(), url);
            let response = request.bearer_auth(connection["BOAT_API_KEY"].as_str().unwrap()).send();
            response.unwrap().error_for_status().unwrap().json().unwrap()
        }
    }

    /// Makes this a host that has nothing of any disk, in its cache or in memory, far from its bucket.
    pub(crate) fn chill(&self) {
        self.bucket.proxy.delay(Duration::ZERO);
        self.ok(&["store", "evict"]);
        self.ok(&["daemon", "stop"]);
        self.ok(&["daemon", "start"]);
        self.bucket.proxy.delay(DELAY);
        self.bucket.proxy.take();
    }

    pub(crate) fn serve(&self, disk: &str) -> Served<'_> {
        let socket = self.path("nbd.sock");
        let mut command = self.command(&["disk", "serve", disk, "--socket", socket.to_str().unwrap()]);
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        BufReader::new(process.stdout.take().unwrap()).lines().next().expect("it serves").unwrap();
        Served { home: self, disk: disk.into(), process, client: Nbd::connect(&socket).unwrap() }
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        self.bucket.proxy.delay(Duration::ZERO);
        let _stopped = self.command(&["daemon", "stop"]).output();
    }
}

/// A disk that is served. Dropping this saves it.
pub(crate) struct Served<'a> {
    home: &'a Home,
    disk: String,
    process: Child,
    pub(crate) client: Nbd,
}

impl Drop for Served<'_> {
    fn drop(&mut self) {
        let _stopped = self.home.command(&["disk", "stop", &self.disk]).output();
        let _ended = self.process.wait();
    }
}
