//! The client against the agent's own handlers, served on a Unix socket. What needs a guest (starting,
//! cgroups, other users, power) is tested through the `slipway` binary.

mod commands;
mod files;
mod hostile;
mod ports;

use std::path::PathBuf;

use slipway_guest_agent::client::{Agent, Files, Finished};
use slipway_guest_agent::protocol::{Access, Command, Environment};
use tempfile::TempDir;
use tokio::net::UnixStream;

struct Served(TempDir);

impl Served {
    fn new() -> Self {
        let served = Self(tempfile::tempdir_in("/tmp").unwrap());
        let environment = Environment {
            user: Some(format!(
                "{}:{}",
                rustix::process::geteuid().as_raw(),
                rustix::process::getegid().as_raw()
            )),
            cwd: Some(served.path("")),
            variables: vec![("BASE".into(), "base".into()), ("HOME".into(), served.path(""))],
            secret_files: Vec::new(),
        };
        let listener = std::os::unix::net::UnixListener::bind(served.socket()).unwrap();
        slipway_guest_agent::agent::serve(listener, environment).unwrap();
        served
    }

    fn socket(&self) -> PathBuf {
        self.0.path().join(".agent")
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    async fn agent(&self) -> Agent {
        Agent::new(UnixStream::connect(self.socket()).await.unwrap())
    }

    async fn files(&self) -> Files {
        self.agent().await.files(Access::default())
    }

    async fn run(&self, command: Command) -> Finished {
        self.agent().await.run(command, usize::MAX).await.unwrap()
    }

    /// The output of a shell line that must succeed.
    async fn sh(&self, line: &str) -> String {
        let finished = self.run(Command::shell(line)).await;
        assert_eq!(finished.exit.shell_status(), 0, "{line}: {}", String::from_utf8_lossy(&finished.stderr));
        String::from_utf8(finished.stdout).unwrap()
    }
}

/// Xorshift: the same numbers in every run.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 >> 11) as usize % limit
    }

    fn bytes(&mut self, length: usize) -> Vec<u8> {
        (0..length).map(|_| self.below(256) as u8).collect()
    }
}
