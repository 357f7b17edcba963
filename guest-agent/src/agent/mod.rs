//! The agent itself.
//!
//! It uses blocking threads, one for each operation under way, so that an operation stuck on a slow or
//! frozen disk holds up no other. When idle, every thread waits in the kernel with no timer set.

mod channel;
mod commands;
mod failure;
mod files;
mod machine;
mod processes;
mod relay;
mod server;
mod sys;
mod users;

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::protocol::Environment;

/// The binary's entry. What it does depends on the name that it was run by.
pub fn main() -> ExitCode {
    let program = std::env::args_os().next().unwrap_or_default();
    match Path::new(&program).file_name().and_then(|name| name.to_str()) {
        Some("init") if program == "/init" && std::process::id() == 1 => machine::boot(),
        Some(name @ ("reboot" | "poweroff" | "halt")) => machine::ask_for_power(name),
        _ => {
            eprintln!("slipway-agent runs only as /init of a slipway guest");
            ExitCode::from(2)
        }
    }
}

/// Serves commands, files and ports of this machine on `listener`, from background threads, for as long as
/// the process lives. Whatever would change the machine itself is refused, and no cgroups are used.
pub fn serve(listener: UnixListener, environment: Environment) -> std::io::Result<()> {
    let server = server::Server::new(listener.into(), commands::Commands::new(None), None)?;
    server.commands.set_environment(environment);
    server.add_worker()
}

/// A panic ends one operation, and must not take all later ones with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
