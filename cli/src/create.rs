//! The verbs that start a machine: `run`, `new`, `fork` and `resume`. Each returns when commands work.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use futures::StreamExt;
use slipway_api::wire::{Forked, Goal, OneSandbox, Pairs, Sandbox, SandboxType, StartRequest, Ttl};
use slipway_control::units::{GIB, MIB, parse_duration, parse_size};

use crate::client::{Call, Client};
use crate::environment::{given_file, read_env_file, read_text, setup_outcome};
use crate::exec::{Manner, attach};
use crate::lifecycle::delete;
use crate::output::{self, Format};
use crate::terminal::Signals;
use crate::{Error, Result, error};

const AT_ONCE: usize = 32;

pub(crate) fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write it as KEY=VALUE")
}

pub(crate) fn sandbox_type(text: &str) -> Result<SandboxType, &'static str> {
    let named = SandboxType::ALL.into_iter().find(|known| text.eq_ignore_ascii_case(known.name()));
    named.ok_or("the types are small, default, large and xlarge")
}

pub(crate) fn in_units(text: &str, unit: u64, name: &str) -> Result<u32, String> {
    let bytes = parse_size(text)?;
    if bytes % unit != 0 {
        return Err(format!("it must be a whole number of {name}, written like 2G"));
    }
    u32::try_from(bytes / unit).map_err(|_| "it is too large".into())
}

#[derive(clap::Args)]
#[group(multiple = false)]
pub(crate) struct AutoStop {
    /// Stop after this long [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Option<Duration>,
    /// Never stop by itself
    #[arg(long)]
    no_auto_stop: bool,
}

impl AutoStop {
    pub(crate) fn ttl(&self) -> Option<Ttl> {
        let seconds = |ttl: Duration| Ttl::Seconds(ttl.as_secs_f64().ceil() as u32);
        self.ttl.map(seconds).or(self.no_auto_stop.then_some(Ttl::Null))
    }
}

/// What any start may set.
#[derive(clap::Args)]
struct Launch {
    /// small (2 vCPUs, 4G), default (4, 8G), large (8, 16G) or xlarge (16, 32G)
    #[arg(long = "type", value_name = "TYPE", value_parser = sandbox_type)]
    sandbox_type: Option<SandboxType>,
    /// vCPUs, 1 to 16
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Memory, 128M to 32G
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| in_units(text, MIB, "MiB"))]
    memory: Option<u32>,
    /// Disk, up to 251G. It costs only what is written
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| in_units(text, GIB, "GiB"))]
    disk: Option<u32>,
    #[command(flatten)]
    auto_stop: AutoStop,
    /// Set a variable for every command
    #[arg(long, short, value_name = "K=V", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Read variables from a .env file. --env wins over it
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Take variables, secret files, repositories and logins from this environment
    #[arg(long, value_name = "NAME", conflicts_with = "no_env")]
    environment: Option<String>,
    /// Withhold all secrets but the variables given here, and remove logins that tools saved on the disk
    #[arg(long)]
    no_env: bool,
    /// With --no-env, keep those logins
    #[arg(long, requires = "no_env")]
    keep_files: bool,
    #[command(flatten)]
    egress: crate::network::Egress,
}

impl Launch {
    fn request(&self) -> Result<StartRequest> {
        let mut env = Pairs::new();
        for file in &self.env_file {
            env.extend(read_env_file(file)?);
        }
        env.extend(self.env.iter().cloned());
        Ok(StartRequest {
            sandbox_type: self.sandbox_type,
            vcpu: self.cpus,
            memory_mib: self.memory,
            disk_gib: self.disk,
            ttl_seconds: self.auto_stop.ttl(),
            env: Some(env).filter(|env| !env.is_empty()),
            environment: self.environment.clone(),
            no_env: self.no_env.then_some(true),
            keep_files: self.keep_files.then_some(true),
            network: self.egress.request()?,
            ..StartRequest::default()
        })
    }
}

/// What a new sandbox may set.
#[derive(clap::Args)]
struct Fresh {
    /// A name to use in place of its id
    #[arg(long)]
    name: Option<String>,
    #[arg(long, short, value_name = "K=V", value_parser = pair)]
    label: Vec<(String, String)>,
    /// Run this with bash, once, when services are up
    #[arg(long, value_name = "FILE")]
    setup_script: Option<PathBuf>,
    /// Write a small file before it is ready
    #[arg(long, value_name = "GUEST-PATH=FILE", value_parser = pair)]
    file: Vec<(String, String)>,
    /// In an organization: keep it to yourself
    #[arg(long)]
    private: bool,
    #[command(flatten)]
    launch: Launch,
}

impl Fresh {
    fn request(&self) -> Result<StartRequest> {
        Ok(StartRequest {
            name: self.name.clone(),
            unique_name: Some(self.name.is_some()),
            visibility: self.private.then_some(slipway_api::wire::teams::Visibility::Private),
            labels: Some(self.label.iter().cloned().collect()),
            setup_script: self.setup_script.as_deref().map(read_text).transpose()?,
            files: Some(self.file.iter().map(given_file).collect::<Result<_>>()?),
            ..self.launch.request()?
        })
    }
}

#[derive(clap::Args)]
struct Create {
    /// base (Debian with systemd, Docker and tools) or minimal [default: base]
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// A named snapshot, whose size is then the default, or a share code or an image
    #[arg(long, value_name = "NAME|CODE", conflicts_with = "image")]
    from: Option<String>,
    #[command(flatten)]
    fresh: Fresh,
}

impl Create {
    fn request(&self) -> Result<StartRequest> {
        Ok(StartRequest { image: self.image.clone(), from: self.from.clone(), ..self.fresh.request()? })
    }
}

#[derive(clap::Args)]
struct Many {
    /// Start this many. Names get -1, -2 and so on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    count: Option<u32>,
    #[command(flatten)]
    format: Format,
}

impl Many {
    /// Starts them, and prints those that came up.
    async fn start(&self, path: &[&str], request: StartRequest) -> Result<()> {
        let client = Client::connect().await?;
        let count = self.count.unwrap_or(1);
        // Live copies come from one instant, so one call makes them all.
        let mut together = Vec::new();
        if request.live == Some(true) {
            let request = StartRequest { count: Some(count), ..request.clone() };
            together = client.post(path).json(&request).read::<Forked>().await?.sandboxes;
        }
        let one = async |number: u32| {
            let id = match together.get(number as usize - 1) {
                Some(sandbox) => sandbox.id.clone(),
                None => {
                    client
                        .post(path)
                        .json(&request.one_of(number, count))
                        .read::<OneSandbox>()
                        .await?
                        .sandbox
                        .id
                }
            };
            let outcome = ready(&client, &id).await;
            // It never ran a command, and nobody has its id.
            if outcome.as_ref().is_err_and(|error| error.code() == Some("sandbox_not_ready")) {
                delete(&client, &id).await?;
            }
            outcome.map_err(never_started)
        };
        let mut started = Vec::new();
        let outcomes: Vec<Result<Sandbox>> =
            futures::stream::iter(1..=count).map(one).buffered(AT_ONCE).collect().await;
        let outcomes =
            outcomes.into_iter().map(|outcome| outcome.map(|sandbox| started.push(sandbox))).collect();
        match (self.count, started.first()) {
            (None, Some(sandbox)) => self.format.print(sandbox, |sandbox| sandbox.id.clone())?,
            (None, None) => {}
            _ => self.format.print(&started, |all| {
                all.iter().map(|one| one.id.as_str()).collect::<Vec<_>>().join("\n")
            })?,
        }
        error::all(outcomes)
    }
}

/// Drops the advice to resume from the error of a sandbox that has been deleted.
fn never_started(error: Error) -> Error {
    match error {
        Error::Api(mut problem) => {
            problem.message = problem.message.trim_end_matches(". Resume it to try again").into();
            Error::Api(problem)
        }
        error => error,
    }
}

async fn ready(client: &Client, id: &str) -> Result<Sandbox> {
    let sandbox = client.wait(id, Goal::Ready).await?;
    sandbox.last_start.iter().flat_map(|start| &start.warnings).for_each(|warning| output::notice(warning));
    Ok(sandbox)
}

#[derive(clap::Args)]
pub(crate) struct New {
    #[command(flatten)]
    create: Create,
    #[command(flatten)]
    many: Many,
}

impl New {
    pub(crate) async fn run(self) -> Result<()> {
        self.many.start(&["sandboxes"], self.create.request()?).await
    }
}

#[derive(clap::Args)]
pub(crate) struct Fork {
    id: String,
    /// Copy this snapshot of it, and not its disk as it is now
    #[arg(long, value_name = "SNAPSHOT")]
    at: Option<String>,
    /// Copy its memory too, so that its processes carry on in each copy
    #[arg(long, conflicts_with = "at")]
    live: bool,
    #[command(flatten)]
    fresh: Fresh,
    #[command(flatten)]
    many: Many,
}

impl Fork {
    pub(crate) async fn run(self) -> Result<()> {
        self.many
            .start(
                &["sandboxes", &self.id, "fork"],
                StartRequest { at: self.at, live: self.live.then_some(true), ..self.fresh.request()? },
            )
            .await
    }
}

#[derive(clap::Args)]
pub(crate) struct Resume {
    id: String,
    #[command(flatten)]
    launch: Launch,
    #[command(flatten)]
    format: Format,
}

impl Resume {
    pub(crate) async fn run(self) -> Result<()> {
        let (request, client) = (self.launch.request()?, Client::connect().await?);
        let resumed: OneSandbox =
            client.post(&["sandboxes", &self.id, "resume"]).json(&request).read().await?;
        self.format.print(&ready(&client, &resumed.sandbox.id).await?, |_| String::new())
    }
}

#[derive(clap::Args)]
pub(crate) struct Recover {
    id: String,
    #[command(flatten)]
    format: Format,
}

impl Recover {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        let begun: OneSandbox = client.post(&["sandboxes", &self.id, "recover"]).read().await?;
        self.format.print(&ready(&client, &begun.sandbox.id).await?, |_| String::new())
    }
}

#[derive(clap::Args)]
pub(crate) struct Run {
    #[command(flatten)]
    create: Create,
    #[command(flatten)]
    manner: Manner,
    /// Run on a terminal
    #[arg(long, short)]
    tty: bool,
    /// The program and its arguments. No shell reads them
    #[arg(last = true, required = true, value_name = "CMD")]
    argv: Vec<String>,
}

impl Run {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let (request, client) = (self.create.request()?, Client::connect().await?);
        // From here on a signal must not end this process before it has deleted what it made.
        let mut signals = Signals::new()?;
        let id = client.post(&["sandboxes"]).json(&request).read::<OneSandbox>().await?.sandbox.id;
        let command = self.manner.request(self.argv, Vec::new(), self.tty);
        let set_up = async {
            match ready(&client, &id).await?.setup_status {
                Some(_) => setup_outcome(&client.wait(&id, Goal::Setup).await?),
                None => Ok(()),
            }
        };
        let outcome = match signals.or(set_up).await {
            Ok(()) => attach(&client, &id, &command, &mut signals).await,
            Err(error) => Err(never_started(error)),
        };
        match signals.or(delete(&client, &id)).await {
            Err(error) if error.code() != Some("not_found") => {
                output::notice(&format!("{id} may be left over: {error}"))
            }
            _ => {}
        }
        outcome
    }
}
