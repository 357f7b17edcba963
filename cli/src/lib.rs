//! The `slipway` command. Every verb but `serve` and `doctor` is a client of the API and nothing else.
//!
//! What a verb makes or reports goes to standard output; progress and notices go to standard error.

mod bench;
mod bucket;
mod client;
mod copy;
mod create;
mod daemon;
mod dashboard;
mod disk;
mod doctor;
mod edition;
mod environment;
mod error;
mod exec;
mod hosts;
mod image;
mod lifecycle;
mod local;
mod log;
mod named;
mod network;
mod output;
mod recipe;
mod serve;
mod service;
mod show;
mod snapshot;
mod ssh;
mod store;
mod teams;
mod terminal;
mod visitors;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::error::{Error, Result};

/// `exec`, `run` and `shell` leave 1 and 2 to the command.
const OWN_FAILURE: u8 = 125;

/// Self-hosted Linux sandboxes that stop, resume and fork in an instant.
///
/// ID is a sandbox's id or its name.
#[derive(Parser)]
#[command(name = "slipway", version)]
enum Verb {
    /// Create a sandbox, run a command in it, and delete it
    Run(create::Run),
    /// Create a sandbox
    New(create::New),
    /// Run a command in a sandbox
    Exec(exec::Exec),
    /// Open a terminal in a sandbox
    Shell(exec::Shell),
    /// Log in with OpenSSH, or print an ssh_config entry
    Ssh(ssh::Ssh),
    /// Lead local ports to a sandbox's
    Forward(network::Forward),
    /// Give a sandbox's port an HTTPS address
    Host(network::Host),
    /// Show or change what a sandbox may reach
    Network(network::Network),
    /// Copy a file or a folder into or out of a sandbox
    Cp(copy::Copy),
    /// Print a sandbox's serial console, or a detached command's output
    Logs(show::Logs),
    /// List sandboxes
    Ls(show::List),
    /// Describe a sandbox
    Info(show::Info),
    /// Set when a sandbox stops by itself, counting from now
    Extend(lifecycle::Extend),
    /// Save a sandbox's disk and end its machine
    Stop(lifecycle::Stop),
    /// Stop a sandbox with its memory saved, so that its processes carry on at the next resume
    Pause(lifecycle::Pause),
    /// Start a stopped, paused or lost sandbox again
    Resume(create::Resume),
    /// Replace the machine of a sandbox that has stopped answering, keeping its disk
    Recover(create::Recover),
    /// Start a new sandbox from a copy of another's disk
    Fork(create::Fork),
    /// Take a sandbox's disk back to one of its snapshots, saving the present first
    Rollback(snapshot::Rollback),
    /// Take, list, read and name snapshots
    #[command(subcommand)]
    Snapshot(snapshot::Snapshot),
    /// Build the snapshots and start the sandboxes that slipway.toml declares
    Apply(recipe::Apply),
    /// Delete all that slipway.toml made
    Destroy(recipe::Destroy),
    /// Erase sandboxes with their disks and snapshots
    #[command(visible_alias = "rm")]
    Delete(lifecycle::Delete),
    /// Wait for a sandbox
    Wait(lifecycle::Wait),
    /// Keep variables, secret files, repositories and logins for sandboxes
    #[command(subcommand)]
    Env(environment::Env),
    /// List, import, pull or remove images, and update the kernel and the built-in ones
    #[command(subcommand)]
    Image(image::Image),
    /// Use disks without a machine: import, export, fork, and serve over NBD
    #[command(subcommand)]
    Disk(disk::Disk),
    /// Look after the block store
    #[command(subcommand)]
    Store(store::Store),
    /// Run the daemon in the foreground
    Serve(serve::Serve),
    /// Look at or stop the daemon
    #[command(subcommand)]
    Daemon(daemon::Daemon),
    /// List the hosts of a fleet, or drain one
    Hosts(hosts::Hosts),
    /// Print shell lines that point Boat's clients at this daemon
    Connect(daemon::Connect),
    /// Open the dashboard in a browser, signed in
    Dashboard(dashboard::Dashboard),
    #[command(flatten)]
    Teams(teams::Teams),
    /// Check that this machine can run sandboxes
    Doctor(doctor::Doctor),
    /// Time starts, commands and stops, beside Firecracker if there is one
    Bench(bench::Bench),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each verb into a folder
    #[command(hide = true)]
    Manual { folder: std::path::PathBuf },
}

impl Verb {
    async fn run(self) -> Result<ExitCode> {
        match self {
            Self::Run(verb) => return verb.run().await,
            Self::Exec(verb) => return verb.run().await,
            Self::Shell(verb) => return verb.run().await,
            Self::Doctor(verb) => return verb.run().await,
            Self::New(verb) => verb.run().await?,
            Self::Ssh(verb) => verb.run().await?,
            Self::Forward(verb) => verb.run().await?,
            Self::Host(verb) => verb.run().await?,
            Self::Network(verb) => verb.run().await?,
            Self::Cp(verb) => verb.run().await?,
            Self::Logs(verb) => verb.run().await?,
            Self::Ls(verb) => verb.run().await?,
            Self::Info(verb) => verb.run().await?,
            Self::Extend(verb) => verb.run().await?,
            Self::Stop(verb) => verb.run().await?,
            Self::Pause(verb) => verb.run().await?,
            Self::Resume(verb) => verb.run().await?,
            Self::Recover(verb) => verb.run().await?,
            Self::Fork(verb) => verb.run().await?,
            Self::Rollback(verb) => verb.run().await?,
            Self::Snapshot(verb) => verb.run().await?,
            Self::Apply(verb) => verb.run().await?,
            Self::Destroy(verb) => verb.run().await?,
            Self::Delete(verb) => verb.run().await?,
            Self::Wait(verb) => verb.run().await?,
            Self::Env(verb) => verb.run().await?,
            Self::Image(verb) => verb.run().await?,
            Self::Disk(verb) => verb.run().await?,
            Self::Store(verb) => verb.run().await?,
            Self::Serve(verb) => verb.run().await?,
            Self::Daemon(verb) => verb.run().await?,
            Self::Hosts(verb) => verb.run().await?,
            Self::Connect(verb) => verb.run().await?,
            Self::Dashboard(verb) => verb.run().await?,
            Self::Teams(verb) => verb.run().await?,
            Self::Bench(verb) => verb.run().await?,
            Self::Manual { folder } => clap_mangen::generate_to(Self::command(), &folder)
                .map_err(Error::io(format!("writing into {}", folder.display())))?,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "slipway", &mut script);
                output::bytes(&script)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub fn main() -> ExitCode {
    let passes_status = std::env::args_os()
        .nth(1)
        .is_some_and(|verb| ["exec", "run", "shell"].iter().any(|&own| verb == own));
    let verb = match Verb::try_parse() {
        Ok(verb) => verb,
        Err(usage) if passes_status && usage.use_stderr() => {
            let _ = usage.print();
            return OWN_FAILURE.into();
        }
        Err(usage) => usage.exit(),
    };
    if let Err(error) = service::adopt_settings() {
        return error.report(passes_status);
    }
    let mut runtime = match verb {
        Verb::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let outcome = runtime.enable_all().build().map_err(Error::io("starting")).and_then(|runtime| {
        let outcome = runtime.block_on(verb.run());
        // A thread may be waiting for input that nobody will type.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| error.report(passes_status))
}
