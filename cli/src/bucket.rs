//! `store key`, `restore`, `move` and `move-database`. They work on the home itself, since they are needed when no
//! daemon can start.

use std::path::PathBuf;

use serde_json::json;
use slipway_blockstore::ErrorKind;
use slipway_control::home::read_if_present;
use slipway_control::units::format_size;
use slipway_control::{Config, Restored, describe};

use crate::local::{self, Claim};
use crate::output::{self, Format, Progress, moment, table};
use crate::{Error, Result};

#[derive(clap::Subcommand)]
pub(crate) enum Bucket {
    /// Work with the master key, without which an encrypted bucket cannot be read
    #[command(subcommand)]
    Key(Key),
    /// Rebuild this home from the bucket, and take the bucket over
    Restore(Restore),
    /// Copy the store to another bucket, and stop using this one
    Move(Move),
    /// Move this home's state from SQLite into the empty PostgreSQL database that SLIPWAY_DATABASE names
    MoveDatabase {
        /// Do not ask before stopping running sandboxes
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(clap::Subcommand)]
pub(crate) enum Key {
    /// Print it, to be kept away from this host
    Export(Format),
}

#[derive(clap::Args)]
pub(crate) struct Restore {
    /// What `store key export` printed [default: the home's key file]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Set aside the sandboxes and disks that this home has
    #[arg(long)]
    replace: bool,
    /// Delete the records that cannot be read, so that their disks are collected
    #[arg(long)]
    forget_lost: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub(crate) struct Move {
    /// s3://BUCKET/PREFIX or a folder, holding no store yet
    destination: String,
    /// Do not ask before stopping running sandboxes
    #[arg(long, short)]
    yes: bool,
}

impl Bucket {
    pub(crate) async fn run(self) -> Result<()> {
        let mut config = local::own_config().await?;
        match self {
            Self::Key(Key::Export(format)) => export(&config, format).await,
            Self::Restore(verb) => verb.run(&config).await,
            Self::Move(verb) => verb.run(&mut config).await,
            Self::MoveDatabase { yes } => move_database(&config, yes).await,
        }
    }
}

async fn export(config: &Config, format: Format) -> Result<()> {
    let key = match (config.master_key().await, read_if_present(&config.key_file)?) {
        (Ok(key), _) => key,
        // An outage must not keep anyone from copying the key.
        (Err(slipway_control::Error::Store(error)), Some(key)) if error.kind() == ErrorKind::Unavailable => {
            output::notice(&format!(
                "this key could not be checked against the bucket: {}",
                describe(&error)
            ));
            key.trim().into()
        }
        (Err(error), _) => return Err(error.into()),
    };
    format.print(&json!({ "key": key }), |_| key.clone())?;
    Ok(config.key_was_exported()?)
}

impl Restore {
    async fn run(self, config: &Config) -> Result<()> {
        config.home.create()?;
        if local::find_in(&config.home).await.is_some() {
            return Err(Error::Daemon(
                "this home's daemon is running: `slipway daemon stop` it first".into(),
            ));
        }
        let _claim = Claim::take(&config.home).await?;
        let mut progress = Progress::default();
        progress.show(&format!("reading {}", config.bucket), 0);
        let restored =
            slipway_control::restore(config, self.key.as_deref(), self.replace, self.forget_lost).await?;
        drop(progress);
        self.format.print(&restored, report)?;
        match restored.lost.len() {
            0 => Ok(()),
            count => Err(Error::Daemon(format!(
                "the bucket is now this home's, but {count} of its items did not come back whole"
            ))),
        }
    }
}

fn report(restored: &Restored) -> String {
    let counts = restored.recovered.iter().map(|(table, count)| [table.replace('_', " "), count.to_string()]);
    let running = restored.were_running.iter().map(|(id, saved)| {
        let as_of = saved.map_or("it was made".into(), |at| format!("its last save, at {}", moment(at)));
        ["was running".into(), format!("{id} is stopped, as of {as_of}")]
    });
    let lost =
        restored.lost.iter().map(|loss| ["NOT RECOVERED".into(), format!("{}: {}", loss.what, loss.why)]);
    let folder = restored.set_aside.iter().map(|folder| folder.display().to_string());
    let schema = restored.set_aside_schema.iter().map(|name| format!("the database's schema {name:?}"));
    let aside = folder.chain(schema).map(|place| ["set aside".into(), place]);
    table(counts.chain(running).chain(lost).chain(aside))
}

impl Move {
    async fn run(self, config: &mut Config) -> Result<()> {
        let destination = match self.destination.contains("://") {
            true => self.destination,
            false => std::path::absolute(&self.destination)
                .map_err(Error::io("resolving the folder"))?
                .display()
                .to_string(),
        };
        config.check_destination(&destination)?;
        let _claim = vacate(config, "move the store", self.yes).await?;
        let mut progress = Progress::default();
        let show = |done: u64, total: u64| {
            progress.show(&format!("copying {}", format_size(total)), (done * 100 / total.max(1)) as u8)
        };
        config.move_store(&destination, show).await?;
        drop(progress);
        output::notice(&format!(
            "moved: set SLIPWAY_BUCKET={destination} from now on. {} is no longer used, and can be deleted",
            config.bucket
        ));
        config.bucket = destination;
        config.key_warning().inspect(|warning| output::notice(warning));
        Ok(())
    }
}

/// Stops the home's sandboxes and its daemon, and keeps another from starting.
async fn vacate(config: &Config, purpose: &str, yes: bool) -> Result<Claim> {
    if local::has_machines(&config.home) {
        output::confirm(&format!("stop every running sandbox, then {purpose}"), yes)?;
    }
    if local::has_machines(&config.home) || local::find_in(&config.home).await.is_some() {
        crate::daemon::Daemon::Stop.run().await?;
    }
    Claim::take(&config.home).await
}

async fn move_database(config: &Config, yes: bool) -> Result<()> {
    let url = config.database_destination()?;
    if local::has_machines(&config.home) && local::find_in(&config.home).await.is_none() {
        return Err(Error::Daemon(
            "sandboxes run with no daemon: first run `SLIPWAY_DATABASE= slipway daemon stop`".into(),
        ));
    }
    config.check_database_destination().await?;
    let _claim = vacate(config, "move the database", yes).await?;
    config.move_database().await?;
    output::notice(&format!(
        "moved to {url}: keep SLIPWAY_DATABASE set from now on. {}.moved is no longer used, and can be deleted",
        config.home.database().display()
    ));
    Ok(())
}
