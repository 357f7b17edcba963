//! Debian's packages, through mmdebstrap: installed into a root tar, or only extracted to be run in place.
//!
//! The formatter and the emulator come this way too, so that their versions do not depend on the host's.

use std::collections::VecDeque;
use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, Stdio};

use reqwest::Url;
use tempfile::NamedTempFile;

use crate::Settings;
use crate::error::{At, Error};
use crate::progress::Task;
use crate::socks::Socks;

pub(crate) const SUITE: &str = "trixie";
/// The users of a build cannot enter a `TMPDIR` that is this user's alone.
const PUBLIC_TEMPORARY: &str = "/var/tmp";

/// The start of a line that mmdebstrap logs, what to call that phase, and how far along it is.
const PHASES: [(&str, &str, u8); 6] = [
    ("I: running apt-get update", "reading package lists", 2),
    ("I: downloading packages", "downloading packages", 10),
    ("I: extracting archives", "extracting packages", 20),
    ("I: installing essential", "installing essential packages", 25),
    ("I: installing remaining", "installing packages", 40),
    ("I: creating tarball", "collecting files", 90),
];

/// Extracts packages and their dependencies into a folder. None of their scripts run.
pub(crate) fn extract(settings: &Settings, packages: &str, into: &Path, task: &Task) -> Result<Tools, Error> {
    let (mut command, _kept) = mmdebstrap(settings)?;
    command
        .args(["--mode=chrootless", "--skip=check/chrootless", "--variant=extract", "--format=directory"])
        .args(["--aptopt=APT::Sandbox::User \"root\"", "--skip=setup/mknod", "--include", packages, SUITE])
        .arg(into)
        .args(&settings.mirror);
    run(command, task, |_| Ok(()))?;
    Ok(Tools(into.to_owned()))
}

/// Installs a system, runs `scripts` with its root as `$1`, and hands its tar to `consume`.
pub(crate) fn install(
    settings: &Settings,
    options: &[&str],
    scripts: &[&str],
    task: &Task,
    consume: impl FnOnce(&mut ChildStdout) -> Result<(), Error> + Send,
) -> Result<(), Error> {
    let (mut command, _kept) = mmdebstrap(settings)?;
    if !rustix::process::geteuid().is_root() {
        check_user_namespace()?;
        command.arg("--mode=unshare").env("TMPDIR", PUBLIC_TEMPORARY).current_dir("/");
    }
    command
        .args(options)
        .args(scripts.iter().map(|script| format!("--customize-hook={script}")))
        .args(["--format=tar", SUITE, "-"])
        .args(&settings.mirror);
    run(command, task, consume)
}

fn check_user_namespace() -> Result<(), Error> {
    let output =
        Command::new("mmdebstrap").args(["--unshare-helper", "true"]).output().map_err(not_started)?;
    if output.status.success() {
        return Ok(());
    }
    Err(Error::NoUserNamespace(String::from_utf8_lossy(&output.stderr).trim().to_owned()))
}

/// The second part must be kept until the command has run.
fn mmdebstrap(settings: &Settings) -> Result<(Command, impl Sized), Error> {
    let mut command = Command::new("mmdebstrap");
    command.env("LC_ALL", "C.UTF-8").arg("--architectures=amd64");
    let (proxy, socks) = tokio::runtime::Handle::current().block_on(proxy_for_apt(settings))?;
    if let Some(proxy) = &proxy {
        command.env("http_proxy", proxy).env("https_proxy", proxy).env("no_proxy", "localhost,127.0.0.1");
    }
    let authorities = settings.ca_file.as_deref().map(all_authorities).transpose()?;
    if let Some(file) = &authorities {
        command.arg(format!("--aptopt=Acquire::https::CaInfo \"{}\"", file.path().display()));
    }
    Ok((command, (authorities, socks)))
}

/// With the operator's name servers, apt must be left no name to look up.
async fn proxy_for_apt(settings: &Settings) -> Result<(Option<String>, Option<Socks>), Error> {
    if settings.resolver.servers.is_empty() {
        return Ok((settings.proxy.clone(), None));
    }
    let Some(proxy) = &settings.proxy else {
        let socks = Socks::start(settings.resolver.clone()).await.at("listening for", "apt")?;
        return Ok((Some(format!("socks5h://{}", socks.address)), Some(socks)));
    };
    let mut proxy = Url::parse(proxy).map_err(io::Error::other).at("reading the setting", "proxy")?;
    let host = proxy.host_str().unwrap_or_default();
    let addresses = settings.resolver.look_up(host).await.at("looking up the proxy", host)?;
    // It fails only for a URL that has no host, and then so has the lookup.
    let _ = proxy.set_ip_host(addresses[0]);
    Ok((Some(proxy.into()), None))
}

/// apt takes one file in place of the system's, and reads it as another user.
fn all_authorities(extra: &Path) -> Result<NamedTempFile, Error> {
    let system = fs::read("/etc/ssl/certs/ca-certificates.crt").unwrap_or_default();
    let all = [system, fs::read(extra).at("reading", extra)?].join(&b'\n');
    let file = NamedTempFile::new_in(PUBLIC_TEMPORARY).at("creating a file in", PUBLIC_TEMPORARY)?;
    fs::write(&file, all)
        .and_then(|()| fs::set_permissions(&file, Permissions::from_mode(0o644)))
        .at("writing", &file)?;
    Ok(file)
}

fn not_started(source: io::Error) -> Error {
    match source.kind() {
        io::ErrorKind::NotFound => Error::NoMmdebstrap,
        _ => Error::Io { doing: "starting", path: "mmdebstrap".into(), source },
    }
}

fn run(
    mut command: Command,
    task: &Task,
    consume: impl FnOnce(&mut ChildStdout) -> Result<(), Error> + Send,
) -> Result<(), Error> {
    task.step("starting", 0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(not_started)?;
    let mut stdout = child.stdout.take().expect("it is piped");
    let log = BufReader::new(child.stderr.take().expect("it is piped"));
    let mut last_lines = VecDeque::new();
    let consumed = std::thread::scope(|scope| {
        let consumer = scope.spawn(move || {
            let consumed = consume(&mut stdout);
            // Read to the end even after a failure, so that mmdebstrap finishes and cleans up.
            io::copy(&mut stdout, &mut io::sink()).at("reading from", "mmdebstrap").and(consumed)
        });
        let mut reached = 0;
        for line in log.split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line).into_owned();
            if let Some(&(_, doing, percent)) = PHASES.iter().find(|phase| line.starts_with(phase.0)) {
                reached = percent.max(reached);
                task.step(doing, reached);
            }
            if !line.starts_with("I: ") {
                last_lines.push_back(line);
                last_lines.drain(..last_lines.len().saturating_sub(15));
            }
        }
        consumer.join().expect("the consumer does not panic")
    });
    if !child.wait().at("waiting for", "mmdebstrap")?.success() {
        return Err(Error::Program { program: "mmdebstrap", output: Vec::from(last_lines).join("\n") });
    }
    consumed
}

/// A folder of extracted packages, whose programs run on their own libraries.
pub(crate) struct Tools(pub(crate) PathBuf);

impl Tools {
    /// The words that start the program at this path in the folder.
    pub(crate) fn launcher(&self, program: &str) -> Vec<PathBuf> {
        let libraries = self.0.join("usr/lib/x86_64-linux-gnu");
        vec![libraries.join("ld-linux-x86-64.so.2"), "--library-path".into(), libraries, self.0.join(program)]
    }

    pub(crate) fn command(&self, program: &str) -> Command {
        let launcher = self.launcher(program);
        let mut command = Command::new(&launcher[0]);
        command.args(&launcher[1..]).env_clear();
        command
    }
}

/// Runs a program to its end, for its standard output.
pub(crate) fn output(program: &'static str, command: &mut Command) -> Result<Vec<u8>, Error> {
    checked(program, command.output().at("running", program)?)
}

pub(crate) fn checked(program: &'static str, output: std::process::Output) -> Result<Vec<u8>, Error> {
    if output.status.success() {
        return Ok(output.stdout);
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(Error::Program { program, output: format!("{} ({})", said.trim(), output.status) })
}
