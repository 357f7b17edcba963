//! Turns a [`Command`] into a running process: its program, environment, folder, and pipes or terminal.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags, fchown};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;

use super::clone::{self, Child, Plan, Step};
use crate::agent::failure::{Context, Result, failure, invalid};
use crate::agent::machine::{RUNTIME_FOLDER, USUAL_UID, waits_for_services};
use crate::agent::users::User;
use crate::protocol::{Command, Environment, Failure, FailureKind, Program, Stdin, WindowSize};

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SHELLS: [(&str, &str); 4] =
    [("/bin/bash", "bash"), ("/usr/bin/bash", "bash"), ("/usr/local/bin/bash", "bash"), ("/bin/sh", "sh")];

/// A process, and the agent's ends of its streams, none of which block.
pub(super) struct Launched {
    pub(super) child: Child,
    pub(super) stdin: Option<OwnedFd>,
    /// Standard output and error, or the terminal alone.
    pub(super) outputs: [Option<OwnedFd>; 2],
    pub(super) is_terminal: bool,
    /// The child's ends of its outputs. While they are open here, its exit is one event instead of three.
    pub(super) far_ends: Vec<OwnedFd>,
}

pub(super) fn launch(
    command: &Command,
    base: &Environment,
    user: &User,
    cgroup: Option<BorrowedFd>,
) -> Result<Launched> {
    let variables = variables(command, base, user)?;
    let (programs, arguments) = programs(&command.program, user, &variables["PATH"])?;
    let folders = folders(command, base, user);
    let (name, folder) = (programs[0].1.clone(), folders[0].clone());
    let streams = match command.terminal {
        Some(size) => Streams::terminal(size, user).context("opening a terminal")?,
        None => Streams::pipes(&command.stdin, user).context("making pipes")?,
    };
    let far = |index: usize| streams.far_ends[index.min(streams.far_ends.len() - 1)].as_fd();
    let plan = Plan {
        programs: programs
            .into_iter()
            .map(|(path, name)| Ok((text(path)?, text(name)?)))
            .collect::<Result<_>>()?,
        arguments: arguments.into_iter().map(text).collect::<Result<_>>()?,
        environment: variables
            .iter()
            .map(|(name, value)| text([name, "=", value].concat()))
            .collect::<Result<_>>()?,
        folders: folders.into_iter().map(text).collect::<Result<_>>()?,
        user: Some(user).filter(|user| cgroup.is_some() || user.uid != rustix::process::geteuid()),
        stdio: [far(2), far(0), far(1)],
        is_terminal: command.terminal.is_some(),
        cgroup,
        returns_before_exec: waits_for_services(&name),
    };
    let child = clone::start(&plan).map_err(|(step, error)| {
        let with_kind = |kind, doing: String| Failure { kind, ..failure(doing, &error) };
        match (step, failure("starting a process", &error)) {
            (Step::Setup, plain) | (_, plain @ Failure { kind: FailureKind::Exhausted, .. }) => plain,
            (Step::Folder, _) => with_kind(FailureKind::BadCwd, format!("entering {folder}")),
            (Step::Program, Failure { kind: FailureKind::NotFound, .. }) => {
                Failure::new(FailureKind::ProgramNotFound, format!("{name}: command not found"))
            }
            (Step::Program, _) => with_kind(FailureKind::CannotRun, format!("running {name}")),
        }
    })?;
    let Streams { stdin, outputs, mut far_ends } = streams;
    far_ends.truncate(2);
    Ok(Launched { child, stdin, outputs, is_terminal: command.terminal.is_some(), far_ends })
}

fn text(text: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(text)
        .map_err(|_| invalid("a command's arguments, variables and folder cannot hold a NUL byte"))
}

pub(in crate::agent) fn check_variables(variables: &[(String, String)]) -> Result {
    let is_bad = |(name, value): &&(String, String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    match variables.iter().find(is_bad) {
        Some((name, _)) => {
            Err(invalid(format!("the variable {name:?} has a bad name, or a NUL byte in its value")))
        }
        None => Ok(()),
    }
}

fn variables<'a>(
    command: &'a Command,
    base: &'a Environment,
    user: &User,
) -> Result<BTreeMap<&'a str, String>> {
    check_variables(&command.env)?;
    let path = match user.uid.is_root() {
        true => SYSTEM_PATH.to_owned(),
        false => format!("{SYSTEM_PATH}:{}/.local/bin", user.home.trim_end_matches('/')),
    };
    let mut variables = BTreeMap::from([
        ("HOME", user.home.clone()),
        ("LOGNAME", user.name.clone()),
        ("PATH", path),
        ("SHELL", user.shell.clone()),
        ("USER", user.name.clone()),
    ]);
    if user.uid.as_raw() == USUAL_UID {
        variables.insert("XDG_RUNTIME_DIR", RUNTIME_FOLDER.into());
    }
    if command.terminal.is_some() {
        variables.insert("TERM", "xterm-256color".into());
    }
    variables.extend(
        base.variables.iter().chain(&command.env).map(|(name, value)| (name.as_str(), value.clone())),
    );
    Ok(variables)
}

/// At least one file to try, each with the name to run it by.
type Candidates = Vec<(String, String)>;

fn programs<'a>(program: &'a Program, user: &User, search_path: &str) -> Result<(Candidates, Vec<&'a str>)> {
    Ok(match program {
        Program::Shell(line) => {
            (SHELLS.map(|(path, name)| (path.into(), name.into())).into(), vec!["-c", line])
        }
        Program::Login => {
            let own = Some(user.shell.as_str())
                .filter(|shell| !shell.ends_with("/nologin") && !shell.ends_with("/false"));
            let shells = own.into_iter().chain(SHELLS.map(|(path, _)| path));
            (
                shells
                    .map(|path| (path.into(), format!("-{}", path.rsplit('/').next().unwrap_or(path))))
                    .collect(),
                vec![],
            )
        }
        Program::Argv(argv) => {
            let Some((name, arguments)) = argv.split_first().filter(|(name, _)| !name.is_empty()) else {
                return Err(invalid("the command names no program"));
            };
            let within = |folder: &str| format!("{}/{name}", if folder.is_empty() { "." } else { folder });
            let paths = if name.contains('/') {
                vec![name.clone()]
            } else {
                search_path.split(':').map(within).collect()
            };
            (
                paths.into_iter().map(|path| (path, name.clone())).collect(),
                arguments.iter().map(String::as_str).collect(),
            )
        }
    })
}

/// A folder that was asked for must work. A default that was deleted must not lock every command out.
fn folders(command: &Command, base: &Environment, user: &User) -> Vec<String> {
    let default = base.cwd.as_deref().filter(|cwd| !cwd.is_empty()).unwrap_or(&user.home);
    match &command.cwd {
        Some(cwd) => vec![Path::new(default).join(cwd).to_string_lossy().into_owned()],
        None => vec![default.into(), user.home.clone(), "/".into()],
    }
}

/// The user owns each pipe and terminal, or opening `/dev/stdout` would be refused.
struct Streams {
    stdin: Option<OwnedFd>,
    outputs: [Option<OwnedFd>; 2],
    /// Output, error and input; or one terminal for all three.
    far_ends: Vec<OwnedFd>,
}

impl Streams {
    fn pipes(stdin: &Stdin, user: &User) -> std::io::Result<Self> {
        let pipe = |agent_reads: bool| {
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
            let (near, far) = if agent_reads { (reader, writer) } else { (writer, reader) };
            rustix::io::ioctl_fionbio(&near, true)?;
            fchown(&far, Some(user.uid), None).map(|()| (Some(near), far))
        };
        let ((stdout, far_stdout), (stderr, far_stderr)) = (pipe(true)?, pipe(true)?);
        let (stdin, far_stdin) = match stdin {
            Stdin::Null => {
                (None, rustix::fs::open(c"/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?)
            }
            _ => pipe(false)?,
        };
        Ok(Self { stdin, outputs: [stdout, stderr], far_ends: vec![far_stdout, far_stderr, far_stdin] })
    }

    fn terminal(size: WindowSize, user: &User) -> std::io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let near = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&near)?;
        let far = rustix::pty::ioctl_tiocgptpeer(&near, flags)?;
        fchown(&far, Some(user.uid), None)?;
        let mut settings = rustix::termios::tcgetattr(&far)?;
        settings.input_modes |= rustix::termios::InputModes::IUTF8;
        rustix::termios::tcsetattr(&far, rustix::termios::OptionalActions::Now, &settings)?;
        resize(near.as_fd(), size)?;
        rustix::io::ioctl_fionbio(&near, true)?;
        Ok(Self { stdin: Some(near.try_clone()?), outputs: [Some(near), None], far_ends: vec![far] })
    }
}

pub(super) fn resize(terminal: BorrowedFd, size: WindowSize) -> rustix::io::Result<()> {
    rustix::termios::tcsetwinsize(
        terminal,
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
    )
}
