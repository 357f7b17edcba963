//! Homes, and sandboxes in them, driven as a user drives them.

use std::ffi::OsStr;
use std::io::Write;
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::{LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use serde_json::Value;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_slipway");
/// Each size costs a boot the first time, so tests keep to this one.
pub(crate) const SIZE: [&str; 4] = ["--cpus", "1", "--memory", "1G"];
/// In seconds. A program that hangs is ended by SIGALRM, and fails its test.
const LONGEST_PROGRAM: u32 = 600;

static SHARED: LazyLock<Host> = LazyLock::new(|| match std::env::var_os("TEST_ON_POSTGRESQL") {
    Some(_) => Host::with_env("", &[("SLIPWAY_DATABASE", &slipway_rig::TestDatabase::new().url())]),
    None => Host::new(""),
});
static TURNS: RwLock<()> = RwLock::new(());

/// A home. Its daemon starts with the first command, and is stopped when this is dropped or the tests end.
pub(crate) struct Host {
    /// For the test's own files. The home is inside it.
    pub(crate) folder: PathBuf,
    pub(crate) home: PathBuf,
    pub(crate) env: Vec<(String, String)>,
    cleaner: Child,
}

pub(crate) struct Turn<G>(G);

impl<G> Deref for Turn<G> {
    type Target = Host;

    fn deref(&self) -> &Host {
        &SHARED
    }
}

/// The home that tests share.
pub(crate) fn shared() -> Turn<RwLockReadGuard<'static, ()>> {
    Turn(TURNS.read().unwrap_or_else(PoisonError::into_inner))
}

/// The shared home, with no other test in it.
pub(crate) fn alone() -> Turn<RwLockWriteGuard<'static, ()>> {
    Turn(TURNS.write().unwrap_or_else(PoisonError::into_inner))
}

impl Host {
    /// A home of its own with this `config.toml`. Its first sandbox costs a boot or two.
    pub(crate) fn new(settings: &str) -> Self {
        Self::with_env(settings, &[])
    }

    /// A home whose daemon runs natively and serves storage and the API only.
    pub(crate) fn storage(settings: &str) -> Self {
        Self::with_env(settings, &[("SLIPWAY_HYPERVISOR", "none")])
    }

    pub(crate) fn with_env(settings: &str, env: &[(&str, &str)]) -> Self {
        crate::cache::fill();
        let folder =
            tempfile::Builder::new().prefix("e2e-").tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap().keep();
        let home = folder.join("home");
        std::fs::create_dir(&home).unwrap();
        std::fs::write(home.join("config.toml"), fenced(settings)).unwrap();
        let mut env: Vec<_> = env.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        env.insert(0, ("SLIPWAY_HOME".into(), home.to_str().unwrap().into()));
        // Its input closes however the tests end, even if they are killed.
        let script = r#"cat; timeout 60 "$0" daemon stop || kill -9 "$("$0" daemon status --json | tr -d ' ,' | sed -n 's/"pid"://p')"; rm -rf "$1""#;
        let mut cleaner = isolated("setsid", &env);
        cleaner.args(["sh", "-c", script, BINARY]).arg(&folder);
        let cleaner =
            cleaner.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        Self { folder, home, env, cleaner }
    }

    /// Replaces `config.toml`, for the next daemon.
    pub(crate) fn configure(&self, settings: &str) {
        std::fs::write(self.home.join("config.toml"), fenced(settings)).unwrap();
    }

    pub(crate) fn command(&self, args: &[&str]) -> Command {
        self.program(BINARY, args)
    }

    pub(crate) fn program(&self, program: impl AsRef<OsStr>, args: &[&str]) -> Command {
        let mut command = isolated(program, &self.env);
        command.args(args).current_dir(&self.folder).stdin(Stdio::null());
        #[expect(unsafe_code, reason = "an alarm outlasts exec, and is not passed on to a daemon")]
        // SAFETY: `alarm` may be called between a fork and an exec.
        unsafe {
            command.pre_exec(|| Ok(_ = libc::alarm(LONGEST_PROGRAM)));
        }
        command
    }

    pub(crate) fn run(&self, args: &[&str]) -> Output {
        self.command(args).output().unwrap()
    }

    pub(crate) fn run_with_input(&self, args: &[&str], input: &[u8]) -> Output {
        let mut command = self.command(args);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().unwrap()
        })
    }

    /// Standard output, trimmed, of a verb that must succeed.
    #[track_caller]
    pub(crate) fn ok(&self, args: &[&str]) -> String {
        let output = self.run(args);
        assert!(
            output.status.success(),
            "slipway {args:?}: {}\n{}{}\n{}",
            output.status,
            text(&output.stdout),
            text(&output.stderr),
            self.log()
        );
        text(&output.stdout)
    }

    /// Standard error of a verb that must exit with `status`.
    #[track_caller]
    pub(crate) fn fails(&self, status: i32, args: &[&str]) -> String {
        let output = self.run(args);
        assert_eq!(
            output.status.code(),
            Some(status),
            "slipway {args:?}: {}{}",
            text(&output.stdout),
            text(&output.stderr)
        );
        text(&output.stderr)
    }

    #[track_caller]
    pub(crate) fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[args, &["--json"]].concat())).unwrap()
    }

    /// The end of the daemon's log.
    pub(crate) fn log(&self) -> String {
        let log = std::fs::read_to_string(self.home.join("daemon.log")).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(15)..].join("\n")
    }

    #[track_caller]
    pub(crate) fn minimal(&self) -> Sandbox<'_> {
        self.create("minimal", &[])
    }

    #[track_caller]
    pub(crate) fn create(&self, image: &str, more: &[&str]) -> Sandbox<'_> {
        self.sandbox(self.ok(&[&["new", "--image", image], &SIZE[..], more].concat()))
    }

    /// Takes charge of deleting a sandbox.
    pub(crate) fn sandbox(&self, id: impl Into<String>) -> Sandbox<'_> {
        Sandbox { host: self, id: id.into() }
    }

    /// A request to the API, with the operator's token. `path` starts with a slash.
    pub(crate) fn api(&self, method: &str, path: &str) -> reqwest::blocking::RequestBuilder {
        let connection = self.json(&["connect"]);
        let url = format!("{}{path}", connection["BOAT_API_BASE"].as_str().unwrap());
        let client =
            reqwest::blocking::Client::builder().tls_certs_only([]).no_proxy().timeout(None).build().unwrap();
        client.request(method.parse().unwrap(), url).bearer_auth(connection["BOAT_API_KEY"].as_str().unwrap())
    }

    /// The status and the body of a JSON call.
    pub(crate) fn call(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        let request = self.api(method, path);
        let response = if body.is_null() { request } else { request.json(&body) }.send().unwrap();
        (response.status().as_u16(), response.json().unwrap())
    }

    /// Runs a shell line on the machine that runs the VMMs: the emulated host, if there is one.
    #[track_caller]
    pub(crate) fn on_machine(&self, line: &str) -> String {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let output = runtime.block_on(async {
            match slipway_emulated_host::EmulatedHost::attach(&self.home).await.unwrap() {
                Some(host) => host
                    .output(&slipway_emulated_host::Command::new("/usr/bin/sh").args(["-c", line]))
                    .await
                    .unwrap(),
                None => Command::new("sh").args(["-c", line]).output().unwrap(),
            }
        });
        assert!(output.status.success(), "{line}: {}", text(&output.stderr));
        text(&output.stdout)
    }

    /// The processes on that machine that have a file open whose path matches a pattern within this home.
    pub(crate) fn holders(&self, pattern: &str) -> Vec<u32> {
        let line =
            format!("find /proc/[0-9]*/fd -lname '{}/{pattern}' 2>/dev/null; true", self.home.display());
        let mut pids: Vec<u32> = self
            .on_machine(&line)
            .lines()
            .map(|link| link.split('/').nth(2).unwrap().parse().unwrap())
            .collect();
        pids.sort_unstable();
        pids.dedup();
        pids
    }

    /// The daemon's process on that machine.
    pub(crate) fn daemon_pid(&self) -> u32 {
        let [pid] = self.holders("control.lock")[..] else { panic!("there is not exactly one daemon") };
        pid
    }

    /// Sends the daemon SIGKILL, and waits until it is gone.
    pub(crate) fn kill_daemon(&self) {
        let pid = self.json(&["daemon", "status"])["pid"].to_string();
        assert!(Command::new("kill").args(["-9", &pid]).status().unwrap().success());
        eventually("the daemon is gone", || !self.run(&["daemon", "status"]).status.success());
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        drop(self.cleaner.stdin.take());
        self.cleaner.wait().unwrap();
    }
}

/// Keeps guests from every address but loopback's, and from this machine's name servers.
fn fenced(settings: &str) -> String {
    const FENCE: &str = "[network]\ndns = ['127.0.0.1:9']\nclosed = ['0.0.0.0/2', '64.0.0.0/3', '96.0.0.0/4', \
                         '112.0.0.0/5', '120.0.0.0/6', '124.0.0.0/7', '126.0.0.0/8', '128.0.0.0/1']";
    if settings.contains("dns =") {
        settings.into()
    } else if settings.contains("[network]") {
        settings.replacen("[network]", FENCE, 1)
    } else {
        format!("{settings}\n{FENCE}\n")
    }
}

/// A command that inherits no settings but the cache's place, and no way to reach a real service.
fn isolated(program: impl AsRef<OsStr>, env: &[(String, String)]) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars() {
        let own = name.starts_with("SLIPWAY_") && !["SLIPWAY_CACHE", "SLIPWAY_LOG"].contains(&name.as_str());
        if own || name.starts_with("AWS_") || name.starts_with("BOAT_") {
            command.env_remove(name);
        }
    }
    command.envs(env.iter().cloned());
    command
}

/// A sandbox that is deleted when this is dropped.
pub(crate) struct Sandbox<'a> {
    pub(crate) host: &'a Host,
    pub(crate) id: String,
}

impl<'a> Sandbox<'a> {
    /// Standard output of a shell line that must succeed, as `user`.
    #[track_caller]
    pub(crate) fn sh(&self, line: &str) -> String {
        self.host.ok(&["exec", &self.id, "--", "bash", "-c", line])
    }

    #[track_caller]
    pub(crate) fn root(&self, line: &str) -> String {
        self.host.ok(&["exec", &self.id, "--user", "root", "--", "bash", "-c", line])
    }

    /// Runs a verb that takes the id first.
    #[track_caller]
    pub(crate) fn verb(&self, verb: &str, more: &[&str]) -> String {
        self.host.ok(&[&[verb, &self.id], more].concat())
    }

    #[track_caller]
    pub(crate) fn stop(&self) {
        self.verb("stop", &[]);
    }

    #[track_caller]
    pub(crate) fn resume(&self) {
        self.verb("resume", &[]);
    }

    #[track_caller]
    pub(crate) fn fork(&self) -> Sandbox<'a> {
        self.host.sandbox(self.verb("fork", &[]))
    }

    #[track_caller]
    pub(crate) fn info(&self) -> Value {
        self.host.json(&["info", &self.id])
    }

    #[track_caller]
    pub(crate) fn state(&self) -> String {
        self.info()["state"].as_str().unwrap().into()
    }

    pub(crate) fn is_up(&self) -> bool {
        ["ready", "idle"].contains(&self.state().as_str())
    }

    /// The VMMs that write its console.
    pub(crate) fn vmms(&self) -> Vec<u32> {
        self.host.holders(&format!("consoles/{}*", self.id))
    }

    #[track_caller]
    pub(crate) fn kill_vmm(&self) {
        let [pid] = self.vmms()[..] else { panic!("{} has not exactly one VMM", self.id) };
        self.host.on_machine(&format!("kill -9 {pid}"));
    }
}

impl Drop for Sandbox<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let look = "ps -eo pid,stat,time,wchan:20,args | grep -v ' \\['; journalctl -qp warning -n 10";
            let inside = ["exec", &self.id, "--user", "root", "--timeout", "30s", "--", "sh", "-c", look];
            for args in [&["logs", &self.id], &inside[..]] {
                eprintln!("{} of {}:\n{}", args[0], self.id, text(&self.host.run(args).stdout));
            }
        }
        self.host.run(&["delete", &self.id, "--yes"]);
    }
}

pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim().into()
}

/// Waits for something that has no event to wait on.
#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// Bytes that neither compress nor repeat, and are the same for the same seed.
pub(crate) fn noise(seed: &str, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// Every file under a folder, by its path within it.
pub(crate) fn files_under(folder: &Path) -> Vec<String> {
    let found =
        Command::new("find").arg(folder).args(["-not", "-type", "d", "-printf", "%P\n"]).output().unwrap();
    let mut files: Vec<String> = text(&found.stdout).lines().map(Into::into).collect();
    files.sort();
    files
}

#[macro_export]
macro_rules! assert_contains {
    ($text:expr, $part:expr) => {{
        let (text, part) = (&$text, &$part);
        assert!(text.contains(&part[..]), "expected {part:?} in:\n{text}");
    }};
}
