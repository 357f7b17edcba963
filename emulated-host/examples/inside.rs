//! Runs one command in an emulated host, which sees the current folder.
//!
//!     cargo run --release --example inside -- ls -l /dev/kvm
//!
//! It joins the emulated host of `SLIPWAY_HOME` if that has one, and otherwise boots its own.

use std::env;
use std::path::Path;
use std::process::ExitCode;

use slipway_emulated_host::{Command, Config, EmulatedHost, Share};
use slipway_images::{Images, Progress, Settings, default_cache};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let mut words = env::args_os().skip(1);
    let command = Command::new(words.next().ok_or("give a command")?).args(words).envs(env::vars_os());
    let status = if let Some(home) = env::var_os("SLIPWAY_HOME")
        && let Some(host) = EmulatedHost::attach(Path::new(&home)).await?
    {
        host.run(&command).await?
    } else {
        let home = tempfile::tempdir()?;
        let shares = vec![Share::Cached(env::current_dir()?)];
        let config = Config { shares, outlives_caller: false, ..Config::new(home.path()) };
        let images = Images::new(default_cache()?, Settings::default());
        let host = EmulatedHost::start(config, &images, Progress::new(|step| eprintln!("{step}"))).await?;
        let status = host.run(&command.current_dir(env::current_dir()?)).await?;
        host.stop().await?;
        status
    };
    Ok(ExitCode::from(status.code().map_or(128, |code| code as u8)))
}
