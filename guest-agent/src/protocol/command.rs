//! Messages about commands.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Program {
    /// A program, looked up in `PATH`, and its arguments. No shell is involved.
    Argv(Vec<String>),
    /// A line for bash, or for sh where there is no bash.
    Shell(String),
    /// The user's login shell.
    Login,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    pub program: Program,
    /// Names the command in later requests. Without one the agent takes the time in milliseconds, so that
    /// an id from before a stop never names a command from after it.
    pub id: Option<u64>,
    pub user: Option<String>,
    /// A relative one starts at the default.
    pub cwd: Option<String>,
    pub env: Vec<(String, String)>,
    /// When it passes, the command and all its descendants are killed.
    pub timeout: Option<Duration>,
    pub stdin: Stdin,
    /// Runs the command on a terminal, all of whose output arrives as standard output.
    pub terminal: Option<WindowSize>,
}

impl Command {
    pub fn new(program: Program) -> Self {
        Self {
            program,
            id: None,
            user: None,
            cwd: None,
            env: Vec::new(),
            timeout: None,
            stdin: Stdin::Null,
            terminal: None,
        }
    }

    pub fn shell(line: impl Into<String>) -> Self {
        Self::new(Program::Shell(line.into()))
    }

    pub fn argv(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(Program::Argv(argv.into_iter().map(Into::into).collect()))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Stdin {
    Null,
    /// These bytes, then the end of input.
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Whatever the stream brings.
    Stream,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// What the host may send beside standard input while a command runs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Control {
    CloseStdin,
    /// For the command's process group.
    Signal(i32),
    Resize(WindowSize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Started {
    pub id: u64,
    pub pid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
    TimedOut,
}

impl Exit {
    /// The status as a shell reports it: 128 + N for signal N, and 124 for a timeout.
    pub fn shell_status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
            Self::TimedOut => 124,
        }
    }
}

/// A position in each of a command's two outputs, in bytes from their beginning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offsets {
    pub stdout: u64,
    pub stderr: u64,
}

/// A detached command at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub pid: u32,
    /// `None` while it runs.
    pub exit: Option<Exit>,
    /// The oldest output that is still kept.
    pub kept_from: Offsets,
    /// How much it has written.
    pub written: Offsets,
}

/// What the agent sends between pieces of a command's output.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Progress {
    /// The output that follows starts here, because what lay between is no longer kept.
    Skipped(Offsets),
    /// The last message. It has no exit if the command still runs and was not to be followed.
    End(Option<Exit>),
}
