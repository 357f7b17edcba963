//! What runs in a guest after a start, without delaying it: clones, the environment's start script and, once,
//! the sandbox's own script.
//!
//! All of it is one detached command with a fixed id. So a daemon that restarts finds it again, and no boot
//! runs it twice. Its text goes in on standard input, and touches neither the disk nor the list of processes.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use slipway_guest_agent::client::{self, Agent, Event};
use slipway_guest_agent::protocol::{Command, Exit, FailureKind, Offsets, Stdin};

use crate::dotenv::plain_text;
use crate::environments::{Blob, Supplies, guest_path};
use crate::{Caller, Control, Error, Guest, Result, Sandbox, Sealed, StartReport, describe};

const MAX_SCRIPT: usize = 64 << 10;
const MAX_FILES: usize = 32;
const MAX_FILE_BYTES: usize = 256 << 10;
/// How much of the end of each output is read from a guest, is stored, and goes into an error.
const READ: usize = 256 << 10;
const STORED: usize = 16 << 10;
const QUOTED: usize = 500;
const READ_LIMIT: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);
const CUT_OFF: &str = "the sandbox stopped before its setup had ended";

/// The folder may hold secret files already, so the clone is made in a corner of it, and its `.git` is moved
/// into place last.
const FUNCTIONS: &str = r#"clone() (
  cd && mkdir -p -- "$1" && cd -- "$1" || exit
  [ ! -e .git ] || exit 0
  rm -rf .cloning && GIT_TERMINAL_PROMPT=0 git clone --quiet --no-checkout ${3:+--branch "$3"} -- "$2" .cloning &&
    export GIT_DIR=.cloning/.git GIT_WORK_TREE=. && git reset --quiet &&
    git ls-files -z --deleted | git checkout-index --index -z --stdin && mv .cloning/.git . && rmdir .cloning
)
run() { printf %s "$1" | "${BASH:-/bin/sh}" /dev/fd/3 3<&0 </dev/null; }
"#;

/// What a create brings for the first start alone.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Given {
    script: String,
    pub(crate) files: BTreeMap<String, Blob>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SetupStatus {
    #[default]
    Pending,
    Running,
    Done,
    Failed,
}

/// The latest run.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Setup {
    pub status: SetupStatus,
    /// As a shell would report it.
    pub exit: Option<u8>,
    pub error: Option<String>,
    /// A [`Given`], until it has had its turn.
    pub(crate) given: Sealed,
    /// A [`SetupOutput`], once it has ended.
    output: Sealed,
}

/// With the sandbox's secrets blanked out.
#[derive(Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct SetupOutput {
    pub stdout: String,
    pub stderr: String,
}

pub(crate) fn checked_script(script: &str) -> Result<String> {
    if script.len() > MAX_SCRIPT || script.contains('\0') {
        let message = format!("a script is at most {} KiB of text, with no NUL", MAX_SCRIPT >> 10);
        return Err(Error::invalid("invalid_setup_script", message));
    }
    Ok(plain_text(script))
}

impl Given {
    pub fn new(script: &str, files: Vec<(String, Vec<u8>)>) -> Result<Self> {
        let refuse = |message: String| Err(Error::invalid("invalid_files", message));
        if files.len() > MAX_FILES
            || files.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() > MAX_FILE_BYTES
        {
            return refuse(format!(
                "a create takes at most {MAX_FILES} files, of {} KiB in all",
                MAX_FILE_BYTES >> 10
            ));
        }
        let mut given = Self { script: checked_script(script)?, files: BTreeMap::new() };
        for (path, contents) in files {
            let path = guest_path(&path, "invalid_files")?;
            if path.starts_with('/') && !path.starts_with("/tmp/") {
                return refuse(format!("{path} is outside the user's home and /tmp"));
            } else if given.files.insert(path.clone(), Blob(contents)).is_some() {
                return refuse(format!("{path} is given twice"));
            }
        }
        Ok(given)
    }
}

impl Setup {
    fn failed(why: impl Into<String>) -> Self {
        Self { status: SetupStatus::Failed, error: Some(why.into()), ..Self::default() }
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.status, SetupStatus::Done | SetupStatus::Failed)
    }
}

impl Sandbox {
    /// Not that of a sandbox whose memory this one has, and far below the times that name other commands.
    fn setup_command(&self) -> u64 {
        let hash = blake3::hash(self.id.as_bytes());
        1 << 32 | u64::from(u32::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at])))
    }

    fn sets_up_each_start(&self) -> bool {
        self.environment.as_ref().is_some_and(|pin| pin.outline.has_setup)
    }

    pub(crate) fn plan_setup(&mut self, given: Sealed) {
        let wanted = !given.is_empty() || (self.sets_up_each_start() && self.memory.is_none());
        self.setup = wanted.then(|| Setup { given, ..Setup::default() });
    }

    /// Part of becoming ready. `unwritten` says why a given file is missing.
    pub(crate) fn begin_setup(&mut self, report: &mut StartReport, unwritten: Option<String>) {
        let is_boot = !["memory", "kept"].contains(&report.machine.as_str());
        let again = self.sets_up_each_start() && report.machine != "memory";
        self.scrub = false;
        match (self.setup.as_ref().map(|setup| setup.status), unwritten) {
            (_, Some(why)) => self.setup = Some(Setup::failed(why)),
            (Some(SetupStatus::Pending), _) => {}
            (Some(SetupStatus::Running), _) if !is_boot => {}
            (Some(SetupStatus::Running), _) => {
                report.warnings.push(CUT_OFF.into());
                self.setup = Some(if again { Setup::default() } else { Setup::failed(CUT_OFF) });
            }
            _ if again => self.setup = Some(Setup::default()),
            _ => {}
        }
    }

    /// As callers see it: a run has failed once its processes are gone.
    pub fn setup(&self) -> Option<Setup> {
        let is_gone = self.stopped_at.is_some() && self.saved_memory().is_none();
        match self.setup.as_ref()? {
            Setup { status: SetupStatus::Running, .. } if is_gone => Some(Setup::failed(CUT_OFF)),
            setup => Some(setup.clone()),
        }
    }
}

/// The shell text of a run. It ends at the first step that fails.
fn program(Supplies { contents, given }: &Supplies) -> Option<String> {
    let step = |function: &str, words: &[&str]| {
        let quoted: String = words.iter().map(|word| format!(" '{}'", word.replace('\'', r"'\''"))).collect();
        format!("{function}{quoted} || exit\n")
    };
    let clones = contents.repositories.iter().map(|(folder, repository)| {
        step("clone", &[folder, &repository.url, repository.branch.as_deref().unwrap_or_default()])
    });
    let scripts = [&contents.start_script, &given.script].into_iter().filter(|script| !script.is_empty());
    let steps: String = clones.chain(scripts.map(|script| step("run", &[script]))).collect();
    (!steps.is_empty()).then(|| format!("{FUNCTIONS}{steps}"))
}

/// The ends of its two outputs and, once it has ended, its exit.
async fn read(
    agent: Agent,
    command: u64,
    follow: bool,
) -> Result<([VecDeque<u8>; 2], Option<Exit>), client::Error> {
    let (_, mut output) = agent.attach(command, Offsets::default(), follow).await?;
    let mut ends = [VecDeque::new(), VecDeque::new()];
    loop {
        let (end, bytes) = match output.next().await? {
            Some(Event::Stdout(bytes)) => (&mut ends[0], bytes),
            Some(Event::Stderr(bytes)) => (&mut ends[1], bytes),
            Some(Event::Exit(exit)) => return Ok((ends, Some(exit))),
            None => return Ok((ends, None)),
        };
        end.extend(&bytes[..]);
        end.drain(..end.len().saturating_sub(READ));
    }
}

async fn hide(supplies: Supplies, [stdout, stderr]: [VecDeque<u8>; 2]) -> Result<SetupOutput> {
    let hide = move || SetupOutput {
        stdout: supplies.hide_in(&Vec::from(stdout)),
        stderr: supplies.hide_in(&Vec::from(stderr)),
    };
    Ok(tokio::task::spawn_blocking(hide).await?)
}

fn end_of(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}

impl Control {
    /// Sees a ready sandbox's setup through, and then waits for ever. It may be dropped and called again.
    pub(crate) async fn see_to_setup(self: &Arc<Self>, record: &Sandbox, guest: &Guest) -> Infallible {
        let (mut is_due, mut retry) =
            (record.setup.as_ref().is_some_and(|setup| !setup.has_ended()), FIRST_RETRY);
        while is_due {
            let attempt = async {
                let ended = match self.run_setup(record, guest).await {
                    Err(error @ (Error::Agent(client::Error::Failed(_)) | Error::Refused { .. })) => {
                        Setup::failed(describe(&error))
                    }
                    outcome => outcome?,
                };
                self.apply_held(&record.id, record.epoch, |sandbox| sandbox.setup = Some(ended))
                    .await
                    .map(drop)
            };
            match attempt.await {
                Ok(()) => is_due = false,
                // Most often the machine is ending, and this is about to be dropped.
                Err(error) => {
                    tokio::time::sleep(retry).await;
                    retry = LAST_RETRY.min(retry * 2);
                    tracing::warn!(sandbox = record.id, "following its setup again: {}", describe(&error));
                }
            }
        }
        std::future::pending().await
    }

    async fn run_setup(self: &Arc<Self>, record: &Sandbox, guest: &Guest) -> Result<Setup> {
        let supplies = self.supplies(record).await?;
        let done = Setup { status: SetupStatus::Done, exit: Some(0), ..Setup::default() };
        let Some(program) = program(&supplies) else { return Ok(done) };
        guest.agent()?.wait_services().await?;
        // Recorded first, so that a later boot never runs the sandbox's own script again.
        let running = |sandbox: &mut Sandbox| {
            sandbox.setup.iter_mut().for_each(|setup| setup.status = SetupStatus::Running)
        };
        self.apply_held(&record.id, record.epoch, running).await?;
        let stdin = Stdin::Bytes(program.into_bytes());
        let command =
            Command { id: Some(record.setup_command()), stdin, ..Command::shell(r#"eval "$(cat)""#) };
        match guest.agent()?.spawn(command).await {
            Err(error) if error.kind() != Some(FailureKind::AlreadyExists) => return Err(error.into()),
            _ => {}
        }
        let (ends, exit) = read(guest.agent()?, record.setup_command(), true).await?;
        let exit = exit.ok_or(client::Error::Closed)?.shell_status();
        let SetupOutput { stdout, stderr } = hide(supplies, ends).await?;
        let ended = match end_of(stderr.trim(), QUOTED) {
            _ if exit == 0 => done,
            "" => Setup::failed(format!("exit code {exit}")),
            last => Setup::failed(format!("exit code {exit}: {last}")),
        };
        let output =
            SetupOutput { stdout: end_of(&stdout, STORED).into(), stderr: end_of(&stderr, STORED).into() };
        Ok(Setup { exit: Some(exit), output: self.seal(&output).await?, ..ended })
    }

    /// What the latest run has printed: from the guest while it runs, and otherwise what was stored.
    pub async fn setup_output(&self, caller: &Caller, id: &str) -> Result<(Setup, SetupOutput)> {
        let sandbox = self.find(caller, id).await?;
        let none = || Error::conflict("no_setup", format!("{} has no setup script", sandbox.id));
        let setup = sandbox.setup().ok_or_else(none)?;
        let guest = self.slot(&sandbox.id).and_then(|slot| slot.read(|held| held.guest.clone()));
        let output = match guest.filter(|_| setup.status == SetupStatus::Running) {
            Some(guest) => match guest
                .ask("show its output", READ_LIMIT, |agent| read(agent, sandbox.setup_command(), false))
                .await
            {
                Err(Error::Agent(error)) if error.kind() == Some(FailureKind::UnknownCommand) => {
                    Default::default()
                }
                outcome => hide(self.supplies(&sandbox).await?, outcome?.0).await?,
            },
            None => self.unseal(&setup.output).await?,
        };
        Ok((setup, output))
    }
}
